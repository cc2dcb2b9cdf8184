//! Tells the user of tensors that a command treats specially, in one line for each kind.

use std::collections::BTreeSet;

use safetensors::Dtype;

use super::Tensor;
use crate::note;

/// Names a few tensors, and of numbered layers only the first. With none it prints nothing.
pub fn note_tensors<'a>(text: &str, tensors: impl IntoIterator<Item = &'a Tensor>) {
    const NAMED: usize = 12;
    let (mut seen, mut names, mut more) = (BTreeSet::new(), Vec::new(), 0);
    for Tensor { name, .. } in tensors {
        if names.len() < NAMED && seen.insert(name.replace(char::is_numeric, "")) {
            names.push(format!("{name:?}"));
        } else {
            more += 1;
        }
    }
    if more > 0 {
        names.push(format!("and {more} more"));
    }
    if !names.is_empty() {
        note(format_args!("{text}: {}", names.join(", ")));
    }
}

/// Notes each tensor that holds floats of a type that wavetile lacks.
pub fn note_unknown_floats<'a>(tensors: impl IntoIterator<Item = &'a Tensor>) {
    for Tensor { name, dtype, .. } in tensors.into_iter().filter(|it| it.is_unknown_float()) {
        note(format_args!(
            "note: {name:?} stays {dtype}, which wavetile does not convert"
        ));
    }
}

impl Tensor {
    /// Whether it holds floats of a type that wavetile lacks.
    pub fn is_unknown_float(&self) -> bool {
        use Dtype::{C64, F4, F6_E2M3, F6_E3M2, F64};
        matches!(self.dtype, F64 | C64 | F4 | F6_E2M3 | F6_E3M2)
    }
}
