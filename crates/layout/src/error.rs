//! Why a descriptor, plan or launch was refused.

use std::fmt::Display;

use crate::{Arch, Format};

/// Why a call was rejected, with the numbers involved and the remedy.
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

    #[error("this device cannot run as {arch}: {reason}")]
    RunAs { arch: Arch, reason: String },

    #[error("{arch} has no matrix instruction, and so no accumulator")]
    NoAccumulator { arch: Arch },

    #[error("a descriptor has 1 to 6 axes, counting each part of an uneven merge; this has {rank}")]
    Rank { rank: usize },

    #[error("{found} {what} were given for {rank} axes")]
    RankMismatch {
        what: &'static str,
        found: usize,
        rank: usize,
    },

    #[error("{descriptor} counts or spans more than {limit} elements")]
    TooLarge { descriptor: String, limit: usize },

    #[error("cannot {action} {descriptor}: {reason}")]
    Transform {
        action: &'static str,
        descriptor: String,
        reason: String,
    },

    #[error("invalid distribution: {reason}")]
    Distribution { reason: String },

    #[error("unsuitable tiling: {reason}")]
    Tiling { reason: String },

    #[error("unsuitable workspace: {reason}")]
    Workspace { reason: String },

    #[error("unsupported attention: {reason}")]
    Attention { reason: String },

    #[error("unsupported matrix product: {reason}")]
    Product { reason: String },

    #[error("{reason}")]
    Layout { reason: String },

    #[error("invalid swizzle: {reason}")]
    Swizzle { reason: String },

    #[error("the LDS layout {layout} {reason}")]
    LdsLayout { layout: String, reason: String },

    #[error("the view {view} needs {needed} bytes, but its buffer has {held}")]
    BeyondBuffer {
        view: String,
        needed: usize,
        held: usize,
    },

    #[error("the CubeCL tensor {reason}")]
    ForeignTensor { reason: String },

    #[error("the output {output} may put two elements in one place; give it strides that nest")]
    OverlapsItself { output: String },

    #[error("the output {output} overlaps {other}; give it memory of its own")]
    Overlap { output: String, other: String },

    #[error("a workgroup has 1 wave to {limit} threads here, not {waves} waves of {wave_size}")]
    Workgroup {
        waves: usize,
        wave_size: usize,
        limit: usize,
    },

    #[error(
        "{taken} + {more} = {total} bytes of LDS are more than the device's {limit} for a \
         workgroup; use a smaller tile, share one block, or tell a pipeline what you need with \
         `PipelineSpec::reserving`"
    )]
    TooMuchLds {
        taken: usize,
        more: usize,
        total: usize,
        limit: usize,
    },

    #[error(
        "moving the tile to its new distribution takes at least {needed} bytes of LDS, but \
         {available} are available; lend it more, or use a smaller tile"
    )]
    LdsTooSmall { needed: usize, available: usize },

    #[error("{workgroups} workgroups are more than the {limit} of one launch; use a larger tile")]
    GridTooLarge { workgroups: usize, limit: usize },

    #[error("the kernel `{kernel}` cannot be launched: {reason}")]
    Launch {
        kernel: &'static str,
        reason: String,
    },

    #[error("cannot read the tensor {view}: {reason}")]
    Read { view: String, reason: String },

    #[error("unsupported quantisation scheme: {reason}")]
    Quantization { reason: String },

    #[error("the {what} has the format {found}, but needs {expected}")]
    Format {
        what: &'static str,
        found: Format,
        expected: String,
    },

    #[error(
        "the {what} ({view}) is updated atomically, so it must start at a multiple of {bytes} bytes"
    )]
    Alignment {
        what: &'static str,
        view: String,
        bytes: usize,
    },

    #[error("the {what} has the lengths {found:?}, but needs {expected:?}")]
    Lengths {
        what: &'static str,
        found: Vec<usize>,
        expected: Vec<usize>,
    },
}

impl Error {
    /// The error for a `name` of some `kind` that is not among the `known` ones.
    pub fn unknown_name<T: Display>(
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
