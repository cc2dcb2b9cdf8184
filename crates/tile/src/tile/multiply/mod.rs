//! Adds the product of two matrices to a tile, synchronously or asynchronously.

#![allow(missing_docs, reason = "`#[cube]` adds a module with no docs")]

mod awaited;
mod factors;
mod grouped;
mod instruction;
mod layouts;
mod product;
mod scaled;
mod zeros;

use cubecl::{prelude::*, unexpanded};
pub use factors::TileOrView;
use factors::{Factors, Source};
use grouped::{Running, promote};
pub use instruction::matrix_multiply;
use pliron::value::Value;
pub use product::Product;
pub use scaled::MxOperands;

use super::{contents::Contents, place::Place};
use crate::{
    Axis, Operand, Tile, TileExpand,
    algebra::arch::{
        build::{PerKernel, refuse},
        group,
    },
};

kernel_type! {
    /// A product that [`Tile::start_product`] began. Its operands in LDS may be written again after
    /// [`finish`](Self::finish) and then a barrier.
    #[must_use = "only `finish` gives the sums"]
    PendingProduct => PendingProductExpand {
        /// The accumulators before the product.
        before: Contents,
        work: Work,
    }
}

/// If a lane has at most this many sums, scaling all the sums is cheaper than one multiplication
/// for each pair of codes.
const FEW_SUMS: usize = 16;

/// The work that is left for `finish`.
#[derive(Clone)]
enum Work {
    /// Wait for the running instruction. If there are scales, one for each accumulator, the
    /// instruction started from zero.
    Wait(Box<Running>, Option<Vec<Value>>),
    /// Compute the whole product. A scaled product has one scale for each accumulator.
    Multiply(Box<Factors>, Option<Vec<Value>>),
    /// The kernel has been refused.
    Nothing,
}

impl IntoMut for PendingProductExpand {
    fn into_mut(self, _: &Scope) -> Self {
        self
    }
}

/// Whether the kernel has called [`sync_operands()`].
#[derive(Default)]
struct SyncsOperands(bool);

impl PerKernel for SyncsOperands {}

/// A barrier like `sync_cube`, after which [`Tile::start_product`] sees everything that the
/// workgroup has written to LDS. On Hopper it includes the fence that `wgmma` needs.
#[cube]
pub fn sync_operands() {
    intrinsic!(|scope| {
        SyncsOperands::with(scope, |it| it.0 = true);
        group::fence(scope);
        sync_cube::expand(scope);
    })
}

#[allow(unused_variables, reason = "only the expanded forms run")]
impl Tile {
    /// Adds the product of `a`, which is M x K, and `b`, which is K x N, to this tile, in f32. This
    /// tile must have the distribution [`Product::accumulators`]. K may be any multiple of the
    /// instruction's K.
    ///
    /// Each operand is a [`Tile`] or a [`View`](crate::View) of LDS, in any float format. It may
    /// also be a [`Quantized`](crate::quant::Quantized) tile, which is dequantised to the format of
    /// the product's instruction, one slice of K at a time. On gfx950,
    /// [two MX tiles](Product::mx_operands) go to the instruction without dequantisation. A tile in
    /// another distribution than [`Product::a`] or [`Product::b`] is
    /// [redistributed](Self::redistribute).
    ///
    /// Put a barrier between the stores to a view and this call.
    ///
    /// Elements beyond an operand's edges along K add nothing, whatever their values are. If the
    /// other operand is a tile that is longer along K, its extra elements add nothing either. The
    /// sums do not inherit the operands' edges, so call [`Window::mask`](crate::Window::mask) or
    /// [`unmasked`](Self::unmasked) on them before a reduction.
    ///
    /// All lanes of a wave must call it. If an operand is in LDS or is redistributed through LDS,
    /// the whole workgroup must call it.
    pub fn multiply_accumulate(
        &mut self,
        a: &impl TileOrView,
        b: &impl TileOrView,
        product: Product,
    ) {
        unexpanded!()
    }

    /// Starts the product that [`multiply_accumulate`](Self::multiply_accumulate) computes, but
    /// leaves this tile unchanged. [`PendingProduct::finish`] returns the sums. If the product
    /// [is asynchronous](Product::is_asynchronous), it runs while the kernel does other work.
    ///
    /// Put [`sync_operands()`] between the stores to its operands and this call. A kernel that has
    /// only `sync_cube` before its first product gets a fence at the start of the product instead.
    pub fn start_product(
        &self,
        a: &impl TileOrView,
        b: &impl TileOrView,
        product: Product,
    ) -> PendingProduct {
        unexpanded!()
    }

    /// As [`start_product`](Self::start_product), but the product is multiplied by `scales` before
    /// it is added. The scales are broadcast, so they may have one value for each row, column or
    /// block. This is one step of a GEMM whose operands have a scale for each block of K.
    pub fn start_scaled_product(
        &self,
        a: &impl TileOrView,
        b: &impl TileOrView,
        scales: &Tile,
        product: Product,
    ) -> PendingProduct {
        unexpanded!()
    }
}

#[doc(hidden)]
impl TileExpand {
    pub fn __expand_multiply_accumulate_method(
        &mut self,
        scope: &Scope,
        a: Source,
        b: Source,
        product: Product,
    ) {
        let sources = [a.read(scope), b.read(scope)];
        if let Some(before) = self.read_to_update(scope) {
            let pending =
                PendingProductExpand::start(scope, before, sources, None, &product, false);
            self.assign(scope, &pending.sums(scope));
        }
    }

    pub fn __expand_start_product_method(
        &self,
        scope: &Scope,
        a: Source,
        b: Source,
        product: Product,
    ) -> PendingProductExpand {
        let sources = [a.read(scope), b.read(scope)];
        let is_fenced = SyncsOperands::with(scope, |it| it.0);
        PendingProductExpand::start(scope, self.read(scope), sources, None, &product, is_fenced)
    }

    pub fn __expand_start_scaled_product_method(
        &self,
        scope: &Scope,
        a: Source,
        b: Source,
        scales: &TileExpand,
        product: Product,
    ) -> PendingProductExpand {
        let sources = [a.read(scope), b.read(scope)];
        let scales = scales.__expand_broadcast_method(scope, self.distribution);
        let scales = Some(values(scope, &scales.read(scope)));
        let is_fenced = SyncsOperands::with(scope, |it| it.0);
        PendingProductExpand::start(
            scope,
            self.read(scope),
            sources,
            scales,
            &product,
            is_fenced,
        )
    }
}

#[cube]
impl PendingProduct {
    /// Waits for the product, and returns the accumulators with the product added.
    pub fn finish(&self) -> Tile {
        intrinsic!(|scope| self.sums(scope).tile(scope))
    }
}

impl PendingProductExpand {
    fn start(
        scope: &Scope,
        mut before: Contents,
        sources: [Source; 2],
        scales: Option<Vec<Value>>,
        product: &Product,
        is_fenced: bool,
    ) -> Self {
        // The rows of the result are those of A, and its columns are those of B.
        for axis in Operand::BOTH.map(Operand::index) {
            if sources[axis].may_hang_over(scope, axis) {
                before.places[axis] = before.places[axis].shared(Place::Lost);
            }
        }
        let (held, needed) = (before.distribution, product.accumulators());
        let factors = match held == needed {
            true => Factors::new(
                scope,
                product,
                sources,
                scales.is_none() && held.registers() <= FEW_SUMS,
            ),
            false => product::refuse(format!(
                "the accumulators have the distribution {held}, but the product needs {needed}; \
                 make them with `Product::accumulators`, after any `Product::chain`"
            )),
        };
        let row_scales = factors.as_ref().ok().and_then(|it| it.row_scales.as_ref());
        let row_scales = row_scales.map(|tile| {
            let rows = tile.__expand_redistribute_method(scope, held.reduced(Axis::Columns));
            values(
                scope,
                &rows.__expand_broadcast_method(scope, held).read(scope),
            )
        });
        let work = match factors.map(|factors| (factors.group(scope), factors)) {
            Ok((Some(group), factors)) => {
                if !is_fenced && !factors.views().all(|view| view.is_filled_by_copies(scope)) {
                    group::fence(scope);
                }
                let sums = (
                    values(scope, &before),
                    before.is_zero(scope) || row_scales.is_some(),
                );
                Work::Wait(
                    Box::new(Running::start(scope, &factors, group, sums, scales)),
                    row_scales,
                )
            }
            Ok((None, factors)) => {
                factors.views().for_each(|view| view.begin_wait(scope));
                Work::Multiply(Box::new(factors), scales.or(row_scales))
            }
            Err(error) => {
                refuse(scope, error);
                Work::Nothing
            }
        };
        PendingProductExpand { before, work }
    }

    fn sums(&self, scope: &Scope) -> Contents {
        let sums = match &self.work {
            Work::Wait(running, None) => running.clone().finish(scope),
            Work::Wait(running, scales) => {
                let mut sums = values(scope, &self.before);
                promote(
                    scope,
                    &mut sums,
                    &running.clone().finish(scope),
                    scales.as_deref(),
                );
                sums
            }
            Work::Multiply(factors, scales) => {
                factors.views().for_each(|view| view.end_wait(scope));
                let mut sums = values(scope, &self.before);
                if scales.is_some() {
                    let zero = NativeExpand::<f32>::from(0.0).value(scope);
                    let mut partial = vec![zero; sums.len()];
                    factors.add_to(scope, &mut partial);
                    promote(scope, &mut sums, &partial, scales.as_deref());
                } else {
                    factors.add_to(scope, &mut sums);
                }
                sums
            }
            Work::Nothing => values(scope, &self.before),
        };
        let sums = sums.into_iter().map(Into::into).collect();
        self.before.with_floats(scope, sums)
    }
}

/// A lane's elements of `tile`, as f32.
fn values(scope: &Scope, tile: &Contents) -> Vec<Value> {
    Vec::from_iter(tile.floats(scope).iter().map(|it| it.value(scope)))
}
