//! Carries a pipeline into the kernel, and starts its producers there.

use cubecl::prelude::*;

use super::{
    Pipeline, PipelineExpand, copies,
    form::Form,
    groups::{Cursor, Groups, Place},
    loops::Progress,
    pieces::Piece,
};
use crate::{Grid, Lds, Origin, TensorMap, View, quant::ScalesView};

/// The waves that issue one `wgmma` together.
const WARPGROUP: usize = 4;

/// The two operands of the hardware's product, if all the waves copy them through windows.
#[derive(CubeLaunch, CubeType, Clone)]
#[expand(derive(Clone))]
pub struct Views {
    pub(super) left: View,
    pub(super) right: View,
    /// The second half of a gated B. `left` or `right` then holds only the first half.
    pub(super) up: ComptimeOption<View>,
    /// The indices of A's rows, if they are gathered.
    pub(super) indices: ComptimeOption<View>,
}

/// The two operands of the hardware's product, if tensor copies load them.
#[derive(CubeLaunch, CubeType, Clone)]
#[expand(derive(Clone))]
pub struct Maps {
    pub(super) left: TensorMap,
    pub(super) right: TensorMap,
    pub(super) up: ComptimeOption<TensorMap>,
}

#[cube]
impl Views {
    /// The tensor that `piece` comes from.
    pub(super) fn of(&self, #[comptime] piece: Piece) -> View {
        if comptime!(piece.is_up) {
            self.up.clone().unwrap()
        } else if comptime!(piece.side == 0) {
            self.left.clone()
        } else {
            self.right.clone()
        }
    }
}

#[cube]
impl Maps {
    /// The tensor that `piece` comes from.
    pub(super) fn of(&self, #[comptime] piece: Piece) -> TensorMap {
        if comptime!(piece.is_up) {
            self.up.clone().unwrap()
        } else if comptime!(piece.side == 0) {
            self.left.clone()
        } else {
            self.right.clone()
        }
    }
}

/// Where `piece` starts in global memory, given the corners of the `left` and the `right` operand.
#[cube]
pub(super) fn corner(left: &Origin, right: &Origin, #[comptime] piece: Piece) -> Origin {
    let own = if comptime!(piece.side == 0) {
        left.clone()
    } else {
        right.clone()
    };
    if comptime!(piece.from == [0, 0]) {
        own
    } else {
        own.with(
            own.row() + comptime!(piece.from[0]),
            own.column() + comptime!(piece.from[1]),
        )
    }
}

/// What both the producers and the consumers know.
#[derive(CubeLaunch, CubeType, Clone)]
#[expand(derive(Clone))]
pub struct Shared {
    pub(super) views: ComptimeOption<Views>,
    pub(super) maps: ComptimeOption<Maps>,
    pub(super) lds: Lds,
    pub(super) grid: Grid,
    pub(super) groups: ComptimeOption<Groups>,
    /// One for each quantised operand, or for each half of a gated one.
    pub(super) scales: Sequence<ScalesView>,
    /// The number of steps in all of K. `steps_in_part` is the number in each split-K part but the last.
    steps: usize,
    steps_in_part: usize,
    #[cube(comptime)]
    pub(super) form: Form,
}

#[cube]
impl Shared {
    /// The cursor that a loop over the grid passes to [`place`](Self::place). The producers and the
    /// consumers each make their own.
    pub(super) fn cursor(&self) -> ComptimeOption<Cursor> {
        #[comptime]
        match &self.groups {
            ComptimeOption::Some(groups) => groups.cursor(),
            ComptimeOption::None => ComptimeOption::new_None(),
        }
    }

    /// The tile that the grid has at `slot`.
    pub(super) fn place(&self, slot: &Origin, cursor: &ComptimeOption<Cursor>) -> Place {
        #[comptime]
        match &self.groups {
            ComptimeOption::Some(groups) => groups.place(slot, cursor),
            ComptimeOption::None => Place {
                origin: slot.clone(),
                end: 0usize,
                exists: true,
            },
        }
    }

    /// Whether this wave's warpgroup has any row inside the group of the tile at `place`. Without
    /// tensor copies the answer is always yes, because the product then contains barriers that
    /// every wave must reach.
    pub(super) fn is_busy(&self, place: &Place) -> bool {
        let (waves, wave_size) = (
            comptime!(self.form.tiling.waves[0]),
            comptime!(self.form.accumulators().workgroup().wave_size),
        );
        if comptime!(self.groups.is_some() && self.maps.is_some() && waves > WARPGROUP) {
            // After a shuffle, the compiler knows that all the lanes agree.
            let number = plane_shuffle(UNIT_POS / comptime!((WARPGROUP * wave_size) as u32), 0u32);
            let rows = comptime!(WARPGROUP * self.form.product.instruction().shape[0]);
            place.origin.row() + number as usize * rows < place.end
        } else {
            true.runtime()
        }
    }

    /// The first step of the tile at `origin`, and its number of steps. A split-K part that lies
    /// beyond K gets one step of zeros, so that no loop has to handle zero steps.
    pub(super) fn steps_at(&self, origin: &Origin) -> (usize, usize) {
        if comptime!(self.form.is_split) {
            let first = origin.batch(0usize) * self.steps_in_part;
            (
                first,
                min(max(self.steps, first + 1) - first, self.steps_in_part),
            )
        } else {
            (0usize, max(self.steps, 1))
        }
    }

    /// Where the left and the right operand of `step` start, for the tile at `origin`.
    pub(super) fn corners(&self, origin: &Origin, step: usize) -> (Origin, Origin) {
        let k = step * comptime!(self.form.tiling.depth);
        if comptime!(self.form.is_swapped) {
            (
                origin.with(origin.column(), k),
                origin.with(k, origin.row()),
            )
        } else {
            (
                origin.with(origin.row(), k),
                origin.with(k, origin.column()),
            )
        }
    }

    /// The first byte of the stage that the `count`th step takes.
    pub(super) fn stage_start(&self, count: usize) -> usize {
        count % comptime!(self.form.tiling.stages) * comptime!(self.form.stage_bytes())
    }

    /// The LDS of the left and the right operand, in that stage.
    pub(super) fn stage(&self, count: usize) -> (View, View) {
        let start = self.stage_start(count);
        let right = start + comptime!(self.form.layouts[0].bytes());
        (
            self.lds.view_at(comptime!(self.form.layouts[0]), start),
            self.lds.view_at(comptime!(self.form.layouts[1]), right),
        )
    }
}

/// The launch argument for a [`Pipeline`], from [`PipelineSpec::plan`](crate::PipelineSpec::plan).
pub struct PipelineArg(pub(super) SharedLaunch);

impl LaunchArg for Pipeline {
    type RuntimeArg = PipelineArg;
    type CompilationArg = <Shared as LaunchArg>::CompilationArg;

    fn register(arg: PipelineArg, launcher: &mut KernelLauncher) -> Self::CompilationArg {
        Shared::register(arg.0, launcher)
    }

    fn expand(key: &Self::CompilationArg, builder: &mut KernelBuilder) -> PipelineExpand {
        let shared = Shared::expand(key, builder);
        // The producers branch off here, before any of the user's code.
        let ring = copies::start::expand(&builder.scope, &shared);
        PipelineExpand {
            shared,
            ring,
            progress: Progress::expecting_tiles(&builder.scope),
        }
    }
}
