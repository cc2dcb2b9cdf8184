//! An epilogue that has loaded its scales and biases, and waits for the accumulators.

use cubecl::prelude::*;

use super::{
    Epilogue, load_lines,
    strip::{Function, Strip, plus},
};
use crate::{Axis, Distribution, Lds, Tile, refuse};

kernel_type! {
    /// The epilogue of one tile, which [`Epilogue::start`] began.
    #[must_use = "only `finish` stores the tile"]
    PendingEpilogue => PendingEpilogueExpand {
        pub(super) started: StartedExpand,
    }
}

// A derived `IntoMut` would turn the origins into runtime variables, which loses their known alignment.
impl IntoMut for PendingEpilogueExpand {
    fn into_mut(self, _: &Scope) -> Self {
        self
    }
}

#[derive(CubeType)]
#[expand(derive(Clone))]
pub(super) struct Started {
    epilogue: Epilogue,
    strips: Sequence<Strip>,
    #[cube(comptime)]
    held: Distribution,
    /// Whether the accumulators started from the bias.
    #[cube(comptime)]
    has_bias: bool,
}

#[cube]
impl PendingEpilogue {
    pub(super) fn new(
        epilogue: Epilogue,
        strips: Sequence<Strip>,
        #[comptime] held: Distribution,
    ) -> PendingEpilogue {
        intrinsic!(|_| PendingEpilogueExpand {
            started: StartedExpand {
                epilogue,
                strips,
                held,
                has_bias: false
            }
        })
    }

    /// The initial accumulators for the main loop, to use instead of zeros. If the epilogue has no
    /// `alpha`, scales or gate, they hold the bias, and [`finish`](Self::finish) does not add it again.
    pub fn initial_sums(&mut self) -> Tile {
        self.hand_over_bias();
        self.started().initial_sums()
    }

    /// Finishes and stores the tile, as [`Epilogue::store`] does.
    pub fn finish(&self, accumulators: &Tile, lds: &Lds) {
        self.started().finish(accumulators, lds, comptime!(None));
    }

    fn started(&self) -> Started {
        intrinsic!(|_| self.started.clone())
    }

    fn hand_over_bias(&mut self) {
        intrinsic!(|_| {
            let epilogue = &self.started.epilogue;
            let has_biases = epilogue.halves.iter_cloned().any(|it| it.biases.len() > 0);
            self.started.has_bias = epilogue.form.may_start_from_bias && has_biases;
        })
    }
}

#[cube]
impl Started {
    fn initial_sums(&self) -> Tile {
        let held = comptime!(self.held);
        if comptime!(self.has_bias) {
            let biases = load_lines(
                &self.epilogue.halves.index(0usize).biases,
                held,
                &self.strips.index(0usize).origin,
            );
            // Adding to -0 changes no value. Without this addition, NVIDIA's compiler uses about 50
            // more registers, and a CU holds one workgroup fewer.
            plus(&Tile::splat(held, comptime!(-0.0_f32).runtime()), &biases)
        } else {
            Tile::splat(held, 0.0)
        }
    }

    /// The accumulators as one tile. With a gate they are two tiles of the same distribution: the
    /// gate and `up`.
    fn halves(&self, accumulators: &Tile, lds: &Lds) -> Sequence<Tile> {
        let (sums, mut halves) = (accumulators.unmasked(), Sequence::new());
        if comptime!(self.epilogue.form.is_gated) {
            let paired = sums.redistribute_in(comptime!(self.epilogue.form.paired(self.held)), lds);
            let width = comptime!(self.epilogue.form.tile[1]);
            halves.push(paired.slice(Axis::Columns, 0usize, width));
            halves.push(paired.slice(Axis::Columns, width, width));
        } else {
            halves.push(sums);
        }
        halves
    }

    pub fn finish(
        &self,
        accumulators: &Tile,
        lds: &Lds,
        #[comptime] function: Option<Function<'_>>,
    ) {
        let (started, given) = (comptime!(self.held), accumulators.distribution());
        if comptime!(started != given) {
            refuse(comptime!(format!(
                "an epilogue that was started for accumulators held as {started} is finished with \
                 ones held as {given}"
            )));
        } else {
            let halves = self.halves(accumulators, lds);
            #[unroll]
            for number in 0..self.strips.len() {
                let (strip, has_bias) = (&self.strips[number], comptime!(self.has_bias));
                let is_first = comptime!(number == 0);
                // Without the branch, a compiler computes every strip before it stores the first.
                if is_first || strip.meets(&self.epilogue.outputs.index(0usize).view) {
                    strip.finish(&self.epilogue, &halves, lds, has_bias, function);
                }
            }
        }
    }
}
