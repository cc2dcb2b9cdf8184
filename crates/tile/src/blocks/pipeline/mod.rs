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

/// Copies the operands of a GEMM to LDS, one step of K after another, while the kernel multiplies.
/// It is a kernel parameter, and [`PipelineSpec::plan`] makes its argument.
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
/// The two loops contain all the barriers and waits. Each loop must appear exactly once, outside
/// any branch, and must not be left by `break` or `terminate!`. Breaking these rules is an error on
/// every device.
#[derive(CubeType, Clone)]
#[expand(derive(Clone))]
pub struct Pipeline {
    shared: Shared,
    /// The barriers of the stages, if producers fill them.
    ring: ComptimeOption<Copies>,
    #[cube(comptime)]
    progress: Progress,
}

/// One tile of the result, in a loop over [`Pipeline::tiles`]. With split-K, it covers one part of K.
#[derive(CubeType, Clone)]
#[expand(derive(Clone))]
pub struct PipelineTile {
    pipeline: Pipeline,
    origin: Origin,
    /// The tile's rows of A, if they are grouped or gathered, and copied through windows.
    rows: ComptimeOption<Rows>,
    /// Whether this wave multiplies. It need not if all its rows lie beyond the end of the tile's group.
    is_busy: bool,
    /// The number of the tile's first step along K. `count` is its number of steps, which is at
    /// least 1.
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
    /// The step's number within its tile.
    number: usize,
    /// The operands of the product that the hardware computes.
    left: View,
    right: View,
    /// The scales of the quantised operands.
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

    /// The distribution of a tile's accumulators.
    pub fn accumulators(&self) -> comptime_type!(Distribution) {
        intrinsic!(|_| self.shared.form.accumulators())
    }

    /// The length of one step along K.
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
    /// Where the tile starts in the result.
    ///
    /// With split-K, the first batch coordinate is the part's number. If the rows are [in
    /// groups](PipelineSpec::grouped), that coordinate is the group's number, and the tile may
    /// start at any row of the result.
    pub fn origin(&self) -> Origin {
        self.origin.clone()
    }

    /// The distribution of the tile's accumulators.
    pub fn accumulators(&self) -> comptime_type!(Distribution) {
        intrinsic!(|_| self.pipeline.shared.form.accumulators())
    }

    /// 2 if the accumulators hold a [gate's](crate::EpilogueSpec::gated) columns and then those of
    /// `up`, and otherwise 1.
    pub fn halves(&self) -> comptime_type!(usize) {
        intrinsic!(|_| self.pipeline.shared.form.halves)
    }

    /// Where along K the tile's first step starts.
    pub fn start(&self) -> usize {
        self.first * self.pipeline.depth()
    }

    /// The tile's steps, as in `for step in tile.steps()`. Beyond the end of K, the operands are zeros.
    pub fn steps(&self) -> Steps {
        intrinsic!(|_| StepsExpand {
            owner: self.clone()
        })
    }

    /// The LDS to pass to the epilogue. Call this after the loop over the steps.
    ///
    /// It is normally the LDS of the pipeline's stages. With tensor copies, the producers are
    /// already refilling the stages for the next tile. The result is then empty, and the epilogue
    /// uses LDS of its own.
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
    /// Where along K the step starts.
    pub fn start(&self) -> usize {
        (self.tile.first + self.number) * self.tile.pipeline.depth()
    }

    /// The step's part of A in LDS, with the tile's rows and the step's range of K. The view is
    /// read-only. If A is [quantised](PipelineSpec::quantized), the view holds its codes.
    pub fn a(&self) -> View {
        if comptime!(self.tile.pipeline.shared.form.is_swapped) {
            self.right.transposed()
        } else {
            self.left.clone()
        }
    }

    /// The step's part of B in LDS, with the step's range of K and the tile's columns.
    pub fn b(&self) -> View {
        if comptime!(self.tile.pipeline.shared.form.is_swapped) {
            self.left.transposed()
        } else {
            self.right.clone()
        }
    }

    /// Adds the product of the step's operands to `sums`, which must have the distribution
    /// [`PipelineTile::accumulators`]. The sums of rows beyond the end of a
    /// [group](PipelineSpec::grouped) are unspecified.
    pub fn accumulate(&self, sums: &mut Tile) {
        if self.tile.is_busy {
            let before = self.oriented(&*sums);
            self.finish(
                &self.start_product(&before, ComptimeOption::new_None()),
                sums,
            );
        }
    }

    /// As [`accumulate`](Step::accumulate), but multiplies the product by `scales` first. The
    /// scales are broadcast, so they may have one value for each row, column or block.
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

    /// Transposes `tile` if the hardware computes the transpose of the result.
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
