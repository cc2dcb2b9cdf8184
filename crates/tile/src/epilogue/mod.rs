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
    kernel::{
        emitter::{Condition, Emitter},
        index::Index,
        kernel_type,
    },
};

type Float = NativeExpand<f32>;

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
    /// The whole workgroup must call it.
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
            let strip = self.terms.strip(held);
            let starts = (0..held.shape()[1]).step_by(strip.shape()[1]);
            let [row, column] = origin.corner();
            let load = |start| {
                Strip::load(
                    scope,
                    &self.terms,
                    strip,
                    origin.replaced([row, column.plus(start)]),
                )
            };
            PendingEpilogueExpand {
                terms: self.terms.clone(),
                held,
                strips: starts.map(load).collect(),
            }
        })
    }
}

#[cube]
impl PendingEpilogue {
    /// The rest of [`Epilogue::store`].
    pub fn finish(&self, accumulators: &Tile, lds: &Lds) {
        intrinsic!(|scope| self.finish(scope, accumulators, lds, |_, d| d))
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
        self.__expand_store_with_method(scope, accumulators, origin, lds, |_, d| d);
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
            .finish(scope, accumulators, lds, function);
    }
}

impl PendingEpilogueExpand {
    fn finish(
        &self,
        scope: &Scope,
        accumulators: &TileExpand,
        lds: &LdsExpand,
        function: impl Fn(&Scope, Float) -> Float,
    ) {
        if accumulators.distribution != self.held {
            return scope.push_error(format!(
                "an epilogue that was started for accumulators held as {} is finished with ones held as {}",
                self.held, accumulators.distribution
            ));
        }
        let (emitter, output) = (Emitter::new(scope), &self.terms.outputs[0].0);
        let columns = Index::of(scope, output.__expand_length_method(scope, Axis::Columns));
        for (number, strip) in self.strips.iter().enumerate() {
            let sums = accumulators.part(scope, strip.held, number * strip.held.shape()[1]);
            // Without the branch, a compiler computes every strip before it stores the first.
            let wanted = match number {
                0 => Condition::Always,
                _ => emitter.less(strip.origin.corner()[1], columns),
            };
            emitter.when(wanted, |&Emitter { scope, .. }| {
                Site { scope, strip, lds }.finish(&self.terms, &sums, &function)
            });
        }
    }
}
