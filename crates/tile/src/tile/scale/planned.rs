//! Checks that a kernel stores the quantisation that its plan bound the views for.

use cubecl::prelude::*;

use crate::{
    ViewExpand,
    algebra::{
        arch::build::refuse,
        memory::{
            scheme::{Part, Planned},
            space::Space,
        },
    },
    quant::{Block, Scheme},
};

/// What a kernel is about to store in a view.
pub(super) struct Stored {
    pub part: Part,
    pub block: Block,
    /// The scheme that computed the scales, if one did.
    pub scheme: Option<Scheme>,
    /// The shape of the tile, if the scales come from the amax of that tile alone.
    pub measured: Option<[usize; 2]>,
    /// Whether only a view from [`Plan::quantized_output`] will do.
    pub needs_plan: bool,
}

impl Stored {
    /// Fails the kernel unless this is what `view` was bound for.
    pub fn check(&self, scope: &Scope, view: &ViewExpand) {
        if let Some(reason) = self.fault(view) {
            refuse(scope, reason);
        }
    }

    fn fault(&self, view: &ViewExpand) -> Option<String> {
        let (what, block) = (self.part.name(), self.block);
        let Some(Planned { scheme, tile, part }) = view.planned else {
            // Only the host knows the lengths of a tensor, and so whether the blocks fit them.
            let is_global = matches!(view.memory.space, Space::Global { .. });
            let spans_axis = self.measured.is_some() && block.lengths().contains(&None);
            return (is_global && (self.needs_plan || spans_axis)).then(|| {
                format!(
                    "the {what} of one tile are stored in a view that was not checked for their \
                     blocks (`{block}`); bind the codes and the scales with \
                     `Plan::quantized_output`, or if a block is larger than the tile, gather its \
                     amax with `accumulate_by`"
                )
            });
        };
        let cuts_blocks = |shape: &[usize; 2]| {
            (0..2).any(|axis| block.lengths()[axis].is_none() && shape[axis] < tile[axis])
        };
        if part != self.part {
            Some(format!(
                "the {what} are stored in the view that was bound for the {}; check the order of \
                 the arguments",
                part.name()
            ))
        } else if block != scheme.block() {
            Some(format!(
                "the output was planned for the blocks `{}`, but the kernel uses `{block}`; give \
                 the plan and the kernel the same scheme",
                scheme.block()
            ))
        } else if let Some(used) = self.scheme.filter(|&used| used != scheme) {
            let [planned, used] = match used.format() == scheme.format() {
                true => [scheme, used].map(|it| format!("{:?}", it.recipe())),
                false => [scheme, used].map(|it| it.format().to_string()),
            };
            Some(format!(
                "the output was planned for {planned}, but the kernel uses {used}; give the plan \
                 and the kernel the same scheme"
            ))
        } else {
            self.measured.filter(cuts_blocks).map(|shape| {
                format!(
                    "the scales come from a part of {shape:?} of the plan's tile of {tile:?}, but only \
                     the whole tile is sure to hold whole blocks (`{block}`); quantise the whole \
                     tile at once, or gather the amax of its parts with `accumulate_by`"
                )
            })
        }
    }
}
