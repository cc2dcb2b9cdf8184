//! The pipeline of a main loop: how a product's operands pass through LDS.

#![allow(
    missing_docs,
    reason = "`#[cube]` and `CubeType` add items with no docs"
)]
#![allow(dead_code, reason = "the loops call only the expanded forms")]

mod argument;
mod copies;
mod form;
mod groups;
mod loops;
mod order;
mod pieces;
mod scales;
mod spec;
mod stage;
mod staging;
mod tiling;
mod windows;

pub use argument::PipelineArg;
use argument::Shared;
use copies::Copies;
use cubecl::prelude::*;
use loops::Progress;
pub use loops::{Steps, StepsExpand, Tiles, TilesExpand};
pub use spec::PipelineSpec;
pub use stage::{Stage, StageExpand};
pub use staging::Staging;
pub use tiling::{Schedule, Tiling};
use windows::Rows;

use crate::{Distribution, Lds, Origin, PendingProduct, Tile, View, quant::Scales};

/// Brings the operands of a GEMM to LDS, one step of K after another, while the kernel multiplies.
/// It is a kernel parameter, which [`PipelineSpec::plan`] supplies.
///
/// ```
/// use cubecl::prelude::*;
/// use wavetile::{Epilogue, Pipeline, Tile};
///
/// #[cube(launch, address_type = "dynamic")]
/// fn gemm(pipeline: &Pipeline, epilogue: &mut Epilogue) {
///     for tile in pipeline.tiles() {
///         let mut sums = Tile::splat(tile.accumulators(), 0.0);
///         for step in tile.steps() {
///             step.accumulate(&mut sums);
///         }
///         epilogue.store(&sums, &tile.origin(), &tile.lds());
///     }
/// }
/// # fn main() {}
/// ```
///
/// The two loops hold all the barriers and waits. Each must appear once, outside any branch, and
/// neither may be left by `break` or `terminate!`. Anything else is an error on every device.
#[derive(CubeType, Clone)]
#[expand(derive(Clone))]
pub struct Pipeline {
    shared: Shared,
    /// The barriers of the stages, if producers fill them.
    ring: ComptimeOption<Copies>,
    #[cube(comptime)]
    progress: Progress,
}

/// One tile of the result, or one part of its K, in a loop over [`Pipeline::tiles`].
#[derive(CubeType, Clone)]
#[expand(derive(Clone))]
pub struct PipelineTile {
    pipeline: Pipeline,
    origin: Origin,
    /// Its rows of A, if windows copy them and the device chooses them.
    rows: ComptimeOption<Rows>,
    /// Whether this wave multiplies. It need not if all its rows lie beyond the end of their group.
    is_busy: bool,
    /// The number of its first step along K, and how many it has. There is at least one.
    first: usize,
    count: usize,
    #[cube(comptime)]
    progress: Progress,
}

/// One step of K whose operands are in LDS, in a loop over [`PipelineTile::steps`].
#[derive(CubeType, Clone)]
#[expand(derive(Clone))]
pub struct Step {
    tile: PipelineTile,
    /// Its place among the tile's steps.
    number: usize,
    /// The operands of the product that the hardware computes.
    left: View,
    right: View,
    /// The scales of those that are quantised.
    scales: Sequence<Scales>,
    #[cube(comptime)]
    progress: Progress,
}

#[cube]
impl Pipeline {
    /// The workgroup's tiles, as in `for tile in pipeline.tiles()`.
    pub fn tiles(&self) -> Tiles {
        intrinsic!(|_| TilesExpand {
            owner: self.clone()
        })
    }

    /// The distribution of the sums of a tile.
    pub fn accumulators(&self) -> comptime_type!(Distribution) {
        intrinsic!(|_| self.shared.form.accumulators())
    }

    /// The K of one step.
    pub fn depth(&self) -> comptime_type!(usize) {
        intrinsic!(|_| self.shared.form.tiling.depth)
    }

    /// Whether products read their operands straight from LDS, which leaves registers for
    /// [`Epilogue::start`](crate::Epilogue::start).
    pub fn is_asynchronous(&self) -> comptime_type!(bool) {
        intrinsic!(|_| self.shared.form.is_asynchronous)
    }
}

#[cube]
impl PipelineTile {
    /// Where it starts in the result. If K is split, the first batch coordinate is the part. If the
    /// rows are [in groups](PipelineSpec::grouped), it is the group, and the row is any of the result's.
    pub fn origin(&self) -> Origin {
        self.origin.clone()
    }

    /// The distribution of its sums.
    pub fn accumulators(&self) -> comptime_type!(Distribution) {
        intrinsic!(|_| self.pipeline.shared.form.accumulators())
    }

    /// 2 if its sums are a [gate's](crate::EpilogueSpec::gated) columns and then those of `up`, or else 1.
    pub fn halves(&self) -> comptime_type!(usize) {
        intrinsic!(|_| self.pipeline.shared.form.halves)
    }

    /// Where along K its first step starts.
    pub fn start(&self) -> usize {
        self.first * self.pipeline.depth()
    }

    /// Its steps, as in `for step in tile.steps()`. Beyond the end of K the operands are zeros.
    pub fn steps(&self) -> Steps {
        intrinsic!(|_| StepsExpand {
            owner: self.clone()
        })
    }

    /// The LDS to lend to the epilogue. Ask for it after the loop over the steps.
    ///
    /// It is that of the stages, unless producers are filling those for the next tile. Then it is
    /// empty, and the epilogue has LDS of its own.
    pub fn lds(&self) -> Lds {
        self.check_steps_are_over();
        if comptime!(self.pipeline.ring.is_some()) {
            Lds::new(0usize)
        } else {
            self.pipeline.shared.lds.clone()
        }
    }
}

#[cube]
impl Step {
    /// Where along K it starts.
    pub fn start(&self) -> usize {
        (self.tile.first + self.number) * self.tile.pipeline.depth()
    }

    /// Its part of A, in LDS: the tile's rows by the step's K. You can load from it, but not store.
    /// If the operand is [quantised](PipelineSpec::quantized), these are its codes.
    pub fn a(&self) -> View {
        if comptime!(self.tile.pipeline.shared.form.is_swapped) {
            self.right.transposed()
        } else {
            self.left.clone()
        }
    }

    /// Its part of B, in LDS: the step's K by the tile's columns.
    pub fn b(&self) -> View {
        if comptime!(self.tile.pipeline.shared.form.is_swapped) {
            self.left.transposed()
        } else {
            self.right.clone()
        }
    }

    /// Adds the product of its operands to `sums`, which have the distribution
    /// [`PipelineTile::accumulators`]. Rows beyond the end of a [group](PipelineSpec::grouped) may get any sums.
    pub fn accumulate(&self, sums: &mut Tile) {
        if self.tile.is_busy {
            let before = self.oriented(&*sums);
            self.finish(
                &self.start_product(&before, ComptimeOption::new_None()),
                sums,
            );
        }
    }

    /// As [`accumulate`](Step::accumulate), but the product is multiplied by `scales` first. They
    /// are broadcast, so they may have one value for each row, column or block.
    pub fn accumulate_scaled(&self, sums: &mut Tile, scales: &Tile) {
        if self.tile.is_busy {
            let (before, scales) = (self.oriented(&*sums), self.oriented(scales));
            self.finish(
                &self.start_product(&before, ComptimeOption::new_Some(scales)),
                sums,
            );
        }
    }

    fn finish(&self, product: &PendingProduct, sums: &mut Tile) {
        self.look_ahead();
        assign(sums, self.oriented(&product.finish()));
    }

    /// A tile of the result as one of the product that the hardware computes, or the other way round.
    fn oriented(&self, tile: &Tile) -> Tile {
        if comptime!(self.tile.pipeline.shared.form.is_swapped) {
            tile.transposed()
        } else {
            tile.clone()
        }
    }
}

#[cube]
#[allow(unused_variables, reason = "they are used as the kernel is expanded")]
fn assign(sums: &mut Tile, value: Tile) {
    intrinsic!(|scope| sums.__expand_assign_method(scope, value))
}
