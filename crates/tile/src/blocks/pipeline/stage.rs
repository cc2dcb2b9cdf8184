//! One step's operands in LDS, and their product.

#![allow(missing_docs, reason = "`#[cube]` adds items with no docs")]

use cubecl::prelude::*;

use crate::{
    Lds, LdsExpand, PendingProduct, Staging, Tile, View, Window, isa::sync_lds, sync_operands,
};

/// The LDS that holds A and B for one step of a main loop. Copy the operands to its two windows,
/// [`sync`](Self::sync), and [start their product](Self::start_product).
#[derive(CubeType, Clone)]
#[expand(derive(Clone))]
pub struct Stage {
    a: View,
    b: View,
    #[cube(comptime)]
    staging: Staging,
}

#[cube]
impl Lds {
    /// Stage `number` of the stages that lie one after another in this block of LDS. It must be
    /// provable from the expression for `number` that the stage fits, as it is for `step % 2`.
    pub fn stage(&self, #[comptime] staging: Staging, number: usize) -> Stage {
        let start = number * comptime!(staging.bytes());
        let b_start = start + comptime!(staging.layouts[0].bytes());
        Stage {
            a: self.view_at(comptime!(staging.layouts[0]), start),
            b: self.view_at(comptime!(staging.layouts[1]), b_start),
            staging,
        }
    }
}

#[cube]
impl Stage {
    /// Where A's tile goes, in the distribution [`Staging::a`].
    pub fn a(&self) -> Window {
        self.a.first_window(comptime!(self.staging.a()))
    }

    /// Where B's tile goes, in the distribution [`Staging::b`].
    pub fn b(&self) -> Window {
        self.b.first_window(comptime!(self.staging.b()))
    }

    /// Waits at a barrier until the workgroup has filled this stage.
    pub fn sync(&self) {
        if comptime!(self.staging.is_asynchronous()) {
            sync_operands();
        } else {
            sync_lds();
        }
    }

    /// Starts to add the product of this stage's operands to `sums`, which must have the
    /// distribution [`Product::accumulators`](crate::Product::accumulators). The whole workgroup
    /// must call this.
    pub fn start_product(&self, sums: &Tile) -> PendingProduct {
        sums.start_product(&self.a, &self.b, comptime!(self.staging.product()))
    }
}
