//! Why a descriptor, plan or launch was refused.

use std::fmt::Display;

/// A refusal, with the numbers that caused it and the remedy.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message explains its variant and fields")]
pub enum Error {
    #[error("unknown {kind} `{name}`; use one of {known}")]
    UnknownName {
        kind: &'static str,
        name: String,
        known: String,
    },

    #[error(
        "the device's waves have from {min} to {max} lanes; wavetile needs a device whose wave \
         size is one fixed power of two"
    )]
    WaveSizeNotFixed { min: u32, max: u32 },
}

impl Error {
    pub(crate) fn unknown_name<T: Display>(
        kind: &'static str,
        name: &str,
        known: impl IntoIterator<Item = T>,
    ) -> Self {
        let known: Vec<_> = known.into_iter().map(|item| item.to_string()).collect();
        Error::UnknownName {
            kind,
            name: name.to_owned(),
            known: known.join(", "),
        }
    }
}
