//! The epilogue: from a GEMM's accumulators to scaled, activated and quantised outputs.

mod activation;
mod argument;
mod fragments;
mod shuffle;
mod spec;
mod strip;

use cubecl::{prelude::*, unexpanded};

pub use activation::Activation;
pub use argument::EpilogueArg;
use argument::Terms;
pub use fragments::{Fragments, FragmentsExpand};
pub use spec::{EpilogueSpec, Output};
use strip::{Site, Strip};

use crate::{
    Axis, Distribution, Lds, LdsExpand, Origin, OriginExpand, Tile, TileExpand, ViewExpand,
    algebra::{
        arch::{build::refuse, kernel_type},
        emit::{
            emitter::{Condition, Emitter},
            index::Index,
        },
    },
};

type Float = NativeExpand<f32>;
type Function<'a> = &'a dyn Fn(&Scope, Float) -> Float;

kernel_type! {
    /// All that follows a GEMM's main loop. It is a kernel parameter, which
    /// [`Plan::epilogue`](crate::Plan::epilogue) makes from an [`EpilogueSpec`].
    Epilogue => EpilogueExpand {
        terms: Terms<ViewExpand, Float>,
    }
}

kernel_type! {
    /// The epilogue of one tile, which [`Epilogue::start`] began.
    #[must_use = "only `finish` stores the tile"]
    PendingEpilogue => PendingEpilogueExpand {
        terms: Terms<ViewExpand, Float>,
        held: Distribution,
        strips: Vec<Strip>,
    }
}

impl IntoMut for PendingEpilogueExpand {
    fn into_mut(self, _: &Scope) -> Self {
        self
    }
}

impl IntoMut for EpilogueExpand {
    fn into_mut(self, _: &Scope) -> Self {
        self
    }
}

#[allow(unused_variables, reason = "only the expanded forms run")]
impl Epilogue {
    /// Finishes and stores the tile at `origin`, whose `accumulators` may have any distribution.
    /// The whole workgroup must call it. The plan's tile may be stored in parts, if each holds
    /// whole blocks of any computed scales.
    ///
    /// Lanes store 16 bytes at a time. Unless they hold that much of a row already, the tile
    /// passes through `lds`, in several passes if that is small. There are barriers round that, so
    /// the main loop's LDS will do, once no [asynchronous copy](crate::PendingCopy) is under way.
    pub fn store(&mut self, accumulators: &Tile, origin: &Origin, lds: &Lds) {
        unexpanded!()
    }

    /// As [`store`](Self::store), with a `function` of the caller's own after the activation.
    pub fn store_with(
        &mut self,
        accumulators: &Tile,
        origin: &Origin,
        lds: &Lds,
        function: impl Fn(f32) -> f32,
    ) {
        unexpanded!()
    }
}

#[cube]
impl Epilogue {
    /// Starts to load the scales and biases of the tile at `origin`, for accumulators that will be
    /// `held` so. Called before a short main loop, it hides their latency, at a cost in registers.
    pub fn start(&mut self, #[comptime] held: Distribution, origin: &Origin) -> PendingEpilogue {
        intrinsic!(|scope| {
            self.terms.check_part(scope, held.shape());
            let strip = self.terms.strip(held);
            let [row, column] = origin.corner(scope);
            let load = |[down, across]: [usize; 2]| {
                Strip::load(
                    scope,
                    &self.terms,
                    strip,
                    origin.replaced(scope, [row.plus(down), column.plus(across)]),
                )
            };
            PendingEpilogueExpand {
                terms: self.terms.clone(),
                held,
                strips: corners(held, strip).map(load).collect(),
            }
        })
    }
}

#[cube]
impl PendingEpilogue {
    /// Accumulators for the main loop to start from, instead of zeros. Where no scale comes
    /// before the bias they hold it, and [`finish`](Self::finish) does not add it again.
    pub fn initial_sums(&mut self) -> Tile {
        intrinsic!(|scope| {
            let mut biases = Vec::new();
            if self.terms.alpha.is_none() && self.terms.scales.iter().all(Option::is_none) {
                biases = Strip::load(scope, &self.terms, self.held, self.strips[0].origin.clone())
                    .biases;
                self.strips
                    .iter_mut()
                    .for_each(|strip| strip.biases.clear());
            }
            // Adding to -0 changes no value. Without that addition, NVIDIA's compiler takes some 50
            // more registers, and a workgroup fewer fits a CU.
            let zero: f32 = if biases.is_empty() { 0.0 } else { -0.0 };
            strip::plus(
                scope,
                Tile::__expand_splat(scope, self.held, zero.into()),
                &biases,
            )
        })
    }

    /// The rest of [`Epilogue::store`].
    pub fn finish(&self, accumulators: &Tile, lds: &Lds) {
        intrinsic!(|scope| self.finish(scope, accumulators, lds, None))
    }
}

#[doc(hidden)]
impl EpilogueExpand {
    pub fn __expand_store_method(
        &mut self,
        scope: &Scope,
        accumulators: &TileExpand,
        origin: &OriginExpand,
        lds: &LdsExpand,
    ) {
        self.__expand_start_method(scope, accumulators.distribution, origin)
            .finish(scope, accumulators, lds, None);
    }

    pub fn __expand_store_with_method(
        &mut self,
        scope: &Scope,
        accumulators: &TileExpand,
        origin: &OriginExpand,
        lds: &LdsExpand,
        function: impl Fn(&Scope, Float) -> Float,
    ) {
        self.__expand_start_method(scope, accumulators.distribution, origin)
            .finish(scope, accumulators, lds, Some(&function));
    }
}

impl PendingEpilogueExpand {
    fn finish(
        &self,
        scope: &Scope,
        accumulators: &TileExpand,
        lds: &LdsExpand,
        function: Option<Function<'_>>,
    ) {
        if accumulators.distribution != self.held {
            return refuse(
                scope,
                format!(
                    "an epilogue that was started for accumulators held as {} is finished with ones held as {}",
                    self.held, accumulators.distribution
                ),
            );
        }
        let (emitter, output) = (Emitter::new(scope), &self.terms.outputs[0].0);
        for (corner, strip) in corners(self.held, self.strips[0].held).zip(&self.strips) {
            let sums = accumulators.part(scope, strip.held, corner);
            let is_inside = |axis: Axis| {
                let length = Index::of(scope, output.__expand_length_method(scope, axis));
                let start = strip.origin.corner(scope)[axis.index()];
                let hangs_over =
                    emitter.starts_before_zero(start, strip.held.shape()[axis.index()]);
                emitter.less(emitter.select_index(hangs_over, 0.into(), start), length)
            };
            // Without the branch, a compiler computes every strip before it stores the first.
            let wanted = match corner {
                [0, 0] => Condition::Always,
                _ => emitter.both(is_inside(Axis::Rows), is_inside(Axis::Columns)),
            };
            emitter.when(wanted, |&Emitter { scope, .. }| {
                Site { scope, strip, lds }.finish(&self.terms, &sums, function)
            });
        }
    }
}

/// Where each `strip` starts in a tile that is `held` so.
fn corners(held: Distribution, strip: Distribution) -> impl Iterator<Item = [usize; 2]> {
    let [rows, columns] = [0, 1].map(|axis| (0..held.shape()[axis]).step_by(strip.shape()[axis]));
    rows.flat_map(move |row| columns.clone().map(move |column| [row, column]))
}
