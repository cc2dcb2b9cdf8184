//! Refuses a run that destroyed values, before its output is committed.

use anyhow::{Result, bail};

use super::{Change, Loss, Operation};
use crate::plan::{Notes, listed};

/// A kind of value that an operation cannot keep.
struct Kind {
    count: fn(&Loss) -> usize,
    /// What such a value is called, in the singular and in the plural.
    nouns: [&'static str; 2],
    effect: &'static str,
}

const NOT_FINITE: Kind = Kind {
    count: |loss| loss.not_finite,
    nouns: ["NaN or infinity", "NaNs or infinities"],
    effect: "would destroy the other values that share a scale",
};

/// The values that a format may be unable to hold, each with the warning for when that is allowed.
const OUT_OF_RANGE: [(Kind, &str); 3] = [
    (
        Kind {
            count: |loss| loss.overflowed,
            nouns: ["finite value", "finite values"],
            effect: "would overflow the new type",
        },
        "warning: finite values overflowed",
    ),
    (
        Kind {
            count: |loss| loss.lost_infinities,
            nouns: ["infinity", "infinities"],
            effect: "would become the largest finite value, as the new type has no infinity",
        },
        "warning: infinity became the largest finite value",
    ),
    (
        Kind {
            count: |loss| loss.lost_nans,
            nouns: ["NaN", "NaNs"],
            effect: "would become finite, as the new type has no NaN",
        },
        "warning: NaN became a finite value",
    ),
];

/// Returns an error if `changes` destroyed values, and otherwise the warnings about them.
///
/// `overflow_remedy` is the advice for a value that the new format cannot hold. With `None`, the user
/// has allowed such values, and they only get a warning.
pub fn check(changes: &[Change], overflow_remedy: Option<&str>) -> Result<Notes> {
    let (quantised, cast): (Vec<_>, Vec<_>) =
        (changes.iter()).partition(|it| it.operation == Operation::Quantize);
    NOT_FINITE.refuse(
        &quantised,
        "repair the input, or leave the tensor unquantised with --skip",
    )?;

    let mut notes = Notes::default();
    for (kind, warning) in &OUT_OF_RANGE {
        if let Some(remedy) = overflow_remedy {
            kind.refuse(&cast, remedy)?;
        }
        notes.names(warning, kind.affected(&cast).map(|it| &it.name));
    }
    Ok(notes)
}

impl Kind {
    fn affected<'a>(&self, changes: &[&'a Change]) -> impl Iterator<Item = &'a Change> {
        (changes.iter().copied()).filter(|it| (self.count)(&it.loss) > 0)
    }

    /// Fails if any of `changes` has values of this kind. The error names those tensors.
    fn refuse(&self, changes: &[&Change], remedy: &str) -> Result<()> {
        let mut affected = self.affected(changes);
        let Some(Change { name, loss, .. }) = affected.next() else {
            return Ok(());
        };
        let (count, effect) = ((self.count)(loss), self.effect);
        let noun = self.nouns[usize::from(count > 1)];
        let others = match listed(affected.map(|it| &it.name)) {
            names if names.is_empty() => names,
            names => format!(", and there are more in {names}"),
        };
        bail!("{name:?} has {count} {noun} that {effect}{others}; {remedy}")
    }
}
