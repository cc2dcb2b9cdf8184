//! Tells the user of tensors that a plan treats specially, in one line for each kind.

use std::collections::BTreeSet;

use crate::file::Tensor;

#[derive(Debug, Default)]
pub struct Notes(pub Vec<String>);

/// Quotes a few of the names. Of names that differ only in their layer number, it gives only the
/// first.
pub fn listed(all: impl IntoIterator<Item = impl AsRef<str>>) -> String {
    const NAMED: usize = 12;
    let (mut seen, mut names, mut more) = (BTreeSet::new(), Vec::new(), 0);
    for name in all {
        let name = name.as_ref();
        if names.len() < NAMED && seen.insert(name.replace(char::is_numeric, "")) {
            names.push(format!("{name:?}"));
        } else {
            more += 1;
        }
    }
    if more > 0 {
        names.push(format!("and {more} more"));
    }
    names.join(", ")
}

impl Notes {
    pub fn add(&mut self, line: impl Into<String>) {
        self.0.push(line.into());
    }

    /// With no names it adds nothing.
    pub fn names(&mut self, text: &str, names: impl IntoIterator<Item = impl AsRef<str>>) {
        let names = listed(names);
        if !names.is_empty() {
            self.add(format!("{text}: {names}"));
        }
    }

    pub fn tensors<'a>(&mut self, text: &str, tensors: impl IntoIterator<Item = &'a Tensor>) {
        self.names(text, tensors.into_iter().map(|tensor| &tensor.name));
    }

    /// Notes each tensor that holds floats of a type that wavetile lacks.
    pub fn unknown_floats<'a>(&mut self, tensors: impl IntoIterator<Item = &'a Tensor>) {
        for Tensor { name, dtype, .. } in tensors.into_iter().filter(|it| it.is_unknown_float()) {
            self.add(format!(
                "note: {name:?} stays {dtype}, which wavetile does not convert"
            ));
        }
    }
}
