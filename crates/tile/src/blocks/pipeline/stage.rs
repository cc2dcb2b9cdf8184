//! One step's operands in LDS, and their product.

use cubecl::prelude::*;
use pliron::value::Value;

use crate::algebra::memory::notes::Notes;
use crate::{
    Lds, LdsExpand, Origin, Staging, Tile, TileExpand, View, ViewExpand, Window,
    algebra::{
        arch::{GroupInstruction, build::PerKernel, kernel_type},
        emit::{emitter::Emitter, index::Index},
        tile::contents::Contents,
    },
};

kernel_type! {
    /// The LDS that holds A and B for one step of a main loop. Copy the operands to its two
    /// windows, [`sync`](Self::sync), and [start their product](Self::start_product).
    Stage => StageExpand {
        views: [ViewExpand; 2],
        staging: Staging,
    }
}

kernel_type! {
    /// A product that [`Stage::start_product`] began. Its stage may be written again after
    /// [`finish`](Self::finish) and then a barrier.
    #[must_use = "only `finish` gives the sums"]
    PendingProduct => PendingProductExpand {
        stage: StageExpand,
        /// The f32 accumulators, which `wgmma` may be at work on.
        sums: Vec<Value>,
    }
}

impl IntoMut for StageExpand {
    fn into_mut(self, _: &Scope) -> Self {
        self
    }
}

impl IntoMut for PendingProductExpand {
    fn into_mut(self, _: &Scope) -> Self {
        self
    }
}

#[cube]
impl Lds {
    /// Stage `number` of those that lie end to end in this block. It must be plain from the
    /// expression that the stage fits, as with `step % 2`.
    pub fn stage(&self, #[comptime] staging: Staging, number: usize) -> Stage {
        intrinsic!(|scope| {
            let start = Emitter::new(scope).mul(Index::of(scope, number), staging.bytes().into());
            let [a, b] = staging.operands.map(|operand| operand.layout);
            let views = [
                self.view(scope, &a, start),
                self.view(scope, &b, start.plus(a.bytes())),
            ];
            StageExpand { views, staging }
        })
    }
}

#[cube]
impl Stage {
    /// Where A's tile goes, held as [`Staging::a`].
    pub fn a(&self) -> Window {
        intrinsic!(|scope| self.views[0].__expand_first_window_method(scope, self.staging.a()))
    }

    /// Where B's tile goes, held as [`Staging::b`].
    pub fn b(&self) -> Window {
        intrinsic!(|scope| self.views[1].__expand_first_window_method(scope, self.staging.b()))
    }

    /// Waits at a barrier until the workgroup has filled this stage. `sync_cube` will not do,
    /// since `wgmma` needs a fence as well.
    pub fn sync(&self) {
        intrinsic!(|scope| match self.staging.group {
            Some(_) => GroupInstruction::barrier(scope),
            None => sync_cube::expand(scope),
        })
    }

    /// Starts to add the product of its operands to `sums`, which are held as
    /// [`Product::accumulators`](crate::Product::accumulators). The whole workgroup must call it.
    pub fn start_product(&self, sums: &Tile) -> PendingProduct {
        intrinsic!(|scope| PendingProductExpand {
            stage: self.clone(),
            sums: self.start(scope, sums)
        })
    }
}

impl StageExpand {
    fn places(&self) -> Vec<(Value, Index)> {
        self.views
            .iter()
            .filter_map(|view| view.memory.lds_place())
            .collect()
    }

    fn start(&self, scope: &Scope, sums: &TileExpand) -> Vec<Value> {
        let held = self.staging.product.accumulators();
        let is_right =
            crate::algebra::tile::multiply::check_held(scope, sums, "accumulators", held);
        let sums = if is_right {
            sums.read(scope).floats(scope)
        } else {
            vec![0.0.into(); held.registers()]
        };
        let sums: Vec<_> = sums.iter().map(|sum| sum.value(scope)).collect();
        let Some(group) = self.staging.group else {
            // The product is computed in `finish`. An early write would then be no race, so the
            // emulator's checker could not report it.
            Notes::with(scope, |notes| notes.awaited_lds.extend(self.places()));
            return sums;
        };
        let (emitter, workgroup) = (Emitter::new(scope), held.workgroup());
        let block = emitter.div(
            emitter.thread(workgroup.threads()),
            GroupInstruction::WAVES * workgroup.wave_size,
        );
        let [a, b] = self.views.each_ref().map(|view| view.memory);
        let (b, groups) = (
            b.chunk_before_swizzle(&emitter, 0.into()),
            workgroup.waves / GroupInstruction::WAVES,
        );
        let start = |(repeat, sums): (usize, &[Value])| {
            let offset = emitter.mul(block.plus(repeat * groups), GroupInstruction::BLOCK.into());
            group.start(scope, [a.chunk_before_swizzle(&emitter, offset), b], sums)
        };
        sums.chunks(group.accumulators())
            .enumerate()
            .flat_map(start)
            .collect()
    }
}

#[cube]
impl PendingProduct {
    /// The sums, with the stage's product added.
    pub fn finish(&self) -> Tile {
        intrinsic!(|scope| {
            let StageExpand {
                views: [a, b],
                staging,
            } = &self.stage;
            let places = self.stage.places();
            Notes::with(scope, |notes| {
                notes.awaited_lds.retain(|it| !places.contains(it))
            });
            let tile = |sums: Vec<Value>| {
                let sums = sums.into_iter().map(Into::into).collect();
                Contents::from_floats(scope, staging.product.accumulators(), sums).tile(scope)
            };
            match staging.group {
                Some(group) => {
                    let repeats = self.sums.chunks(group.accumulators());
                    tile(repeats.flat_map(|sums| group.finish(scope, sums)).collect())
                }
                None => by_slices::expand(scope, &tile(self.sums.clone()), a, b, *staging),
            }
        })
    }
}

#[cube]
fn by_slices(before: &Tile, a: &View, b: &View, #[comptime] staging: Staging) -> Tile {
    let product = comptime!(staging.product);
    let mut sums = before.unmasked();
    #[unroll]
    for slice in 0..comptime!(staging.depth() / product.depth()) {
        let k = comptime!(slice * product.depth());
        let left = a.window(comptime!(product.a()), &Origin::at(0, k)).load();
        let right = b.window(comptime!(product.b()), &Origin::at(k, 0)).load();
        sums.multiply_accumulate(&left, &right, product);
    }
    sums
}
