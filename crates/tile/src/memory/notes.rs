//! Facts about a kernel's memory that are recorded during expansion.

use std::collections::HashMap;

use cubecl::prelude::*;

use pliron::value::Value;

use super::{space::Memory, view::ViewExpand};
use crate::{Axis, algebra::arch::build::PerKernel};

#[derive(Default)]
pub(in crate::algebra) struct Notes {
    /// The buffer of each view of global memory, in the order of the kernel's parameters.
    pub buffers: Vec<Memory>,
    /// Along how many axes the tiles of the kernel's grid overlap.
    pub overlapping_axes: usize,
    /// The most axes that any view has.
    pub greatest_rank: usize,
    /// The elements in one step of a window, for each axis and length of window.
    pub strides: HashMap<(Axis, usize), usize>,
    /// The arrays of LDS that tensor copies fill.
    pub filled_by_copies: Vec<Value>,
}

impl PerKernel for Notes {}

impl Notes {
    /// Notes that the kernel has a view of `rank` axes.
    pub fn note_rank(scope: &Scope, rank: usize) {
        Self::with(scope, |it| it.greatest_rank = it.greatest_rank.max(rank));
    }
}

impl ViewExpand {
    /// Whether the view lies in a block of LDS that tensor copies fill. Nothing else may store to
    /// such a block.
    pub(in crate::algebra) fn is_filled_by_copies(&self, scope: &Scope) -> bool {
        Notes::with(scope, |it| it.filled_by_copies.contains(&self.memory.array))
    }
}
