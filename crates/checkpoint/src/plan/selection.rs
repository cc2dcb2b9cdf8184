//! Applies the user's patterns to the names of tensors.

use std::collections::BTreeMap;

use glob::Pattern;

use super::{Notes, Quantize};
use crate::{
    file::{Tensor, Tensors},
    layers::Role,
};

/// A pattern may name a tensor, or the layer whose weight it is.
fn matches(pattern: &Pattern, name: &str) -> bool {
    pattern.matches(name)
        || name
            .strip_suffix(".weight")
            .is_some_and(|it| pattern.matches(it))
}

impl Quantize {
    /// Whether the patterns take `tensor` or leave it. `None` is for the defaults to decide.
    pub(super) fn choice(&self, tensor: &Tensor) -> Option<bool> {
        let is_named = || self.only.iter().any(|it| matches(it, &tensor.name));
        match self.is_named_by_skip(tensor) {
            true => Some(false),
            false => (!self.only.is_empty()).then(is_named),
        }
    }

    pub(super) fn is_named_by_skip(&self, tensor: &Tensor) -> bool {
        self.skip.iter().any(|it| matches(it, &tensor.name))
    }

    /// A sentence for each pattern that matches none of `all`.
    pub(super) fn idle_patterns(&self, all: &Tensors) -> Vec<String> {
        let only = self.only.iter().map(|pattern| ("--only", pattern));
        let patterns = only.chain(self.skip.iter().map(|pattern| ("--skip", pattern)));
        (patterns.filter(|(_, pattern)| !all.keys().any(|name| matches(pattern, name))))
            .map(|(option, pattern)| format!("{option} {:?} matches no tensor", pattern.as_str()))
            .collect()
    }

    /// Says why each of the float matrices in `left` is not quantised.
    pub(super) fn note_left<'a>(&self, left: impl Iterator<Item = &'a Tensor>, notes: &mut Notes) {
        let mut kinds = BTreeMap::<_, Vec<_>>::new();
        for tensor in left {
            let role = self.choice(tensor).is_none().then(|| Role::of(tensor));
            kinds.entry(role).or_default().push(tensor);
        }
        for (role, tensors) in kinds {
            let kind = role.map_or("as --only or --skip asks", Role::plural);
            notes.tensors(&format!("note: left as they are, {kind}"), tensors);
        }
    }
}
