//! Grids: one workgroup for each tile of a tensor.

use std::sync::{Arc, atomic::Ordering::Relaxed};

use cubecl::{
    prelude::*,
    std::{FastDivmod, FastDivmodExpand},
};

use super::{
    Plan, Stamp, StampKey,
    scalars::{self, Scalars},
    stamp::{Count, NARROW_LIMIT},
};
use crate::algebra::{arch::build::PerKernel, memory::notes::Notes};
use crate::{
    Error, Origin,
    algebra::{
        emit::{
            coordinate::Spacing,
            emitter::Emitter,
            index::{Facts, Index},
        },
        memory::origin::OriginExpand,
    },
};

kernel_type! {
    /// The tiles of a tensor, one for each workgroup. It is a kernel parameter, which
    /// [`Plan::grid`] supplies.
    Grid => GridExpand {
        tile: [usize; 2],
        step: [usize; 2],
        /// The tiles along each axis but the first. In bands, the rows and the columns count as
        /// one axis.
        counts: Vec<FastDivmodExpand<usize>>,
        bands: Option<BandsExpand>,
    }
}

impl IntoMut for GridExpand {
    fn into_mut(self, _: &Scope) -> Self {
        self
    }
}

#[cube]
fn workgroup_number() -> usize {
    (CUBE_POS_Y * CUBE_COUNT_X + CUBE_POS_X) as usize
}

/// A grid that is too long for one axis of a launch may get a few workgroups too many. They end at
/// once, since they could store to a view that has no axis on which they lie outside.
#[cube]
fn end_spare_workgroups(tiles: usize) {
    if workgroup_number() >= tiles {
        terminate!();
    }
}

/// The rows of tiles of a matrix, in bands that are equally high, apart from the last.
#[derive(Clone, CubeType)]
#[expand(derive(Clone))]
struct Bands {
    /// The tiles in one band.
    tiles: FastDivmod<usize>,
    /// The tiles down one band, as a number and as a divisor.
    rows: usize,
    height: FastDivmod<usize>,
    /// The number of the last band, and the tiles down it.
    last: usize,
    last_height: FastDivmod<usize>,
}

/// The row and the column of tile `number` of a matrix.
#[cube]
fn place_in_bands(bands: &Bands, number: usize) -> (usize, usize) {
    let (band, within) = bands.tiles.div_mod(number);
    let (column, row) = bands.height.div_mod(within);
    let (last_column, last_row) = bands.last_height.div_mod(within);
    let is_last = band == bands.last;
    (
        band * bands.rows + select(is_last, last_row, row),
        select(is_last, last_column, column),
    )
}

#[cube]
impl Grid {
    /// Where the running workgroup's tile starts.
    pub fn origin(&self) -> Origin {
        intrinsic!(|scope| {
            let mut outer = workgroup_number::expand(scope);
            let mut numbers = Vec::new();
            for count in self.counts.iter().rev() {
                let (quotient, inner) = count.__expand_div_mod_method(scope, outer);
                numbers.insert(0, inner);
                outer = quotient;
            }
            numbers.insert(0, outer);
            if let Some(bands) = &self.bands {
                let number = numbers.pop().expect("a grid has an axis");
                let (row, column) = place_in_bands::expand(scope, bands, number);
                numbers.extend([row, column]);
            }
            let index = |number: &NativeExpand<usize>| {
                Index::variable(number.read_value(scope), Facts::multiple_of(1))
            };
            let (emitter, rows) = (Emitter::new(scope), numbers.len() - 2);
            let mut coordinates: Vec<_> = numbers.iter().map(index).collect();
            for (axis, start) in coordinates[rows..].iter_mut().enumerate() {
                let (tile, step) = (self.tile[axis], self.step[axis]);
                *start = emitter.mul(*start, step.into());
                start.note_non_negative(scope, Some(Spacing { tile, step }));
            }
            let overlapping = (0..2).filter(|&axis| self.step[axis] < self.tile[axis]);
            Notes::with(scope, |notes| notes.overlapping_axes = overlapping.count());
            OriginExpand::new(scope, coordinates)
        })
    }
}

/// The launch argument for a [`Grid`].
#[derive(Clone, Debug)]
pub struct GridArg {
    stamp: Arc<Stamp>,
    tile: [usize; 2],
    step: [usize; 2],
    counts: Vec<usize>,
    /// The most tiles down a band, and the rows and columns of tiles in a matrix.
    bands: Option<(usize, [usize; 2])>,
    launched: [u32; 2],
    /// The number of tiles, if there are some and more workgroups are launched.
    fewer_tiles: Option<usize>,
}

/// All of a grid that is in its kernel's JIT key.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct GridKey {
    stamp: StampKey,
    tile: [usize; 2],
    step: [usize; 2],
    divisors: usize,
    is_banded: bool,
    has_spare: bool,
}

impl std::hash::Hash for GridKey {
    fn hash<H: std::hash::Hasher>(&self, state: &mut H) {
        let GridKey {
            stamp,
            tile,
            step,
            divisors,
            is_banded,
            has_spare,
        } = self;
        let key = (stamp, tile, step, divisors, is_banded, has_spare);
        wavetile_layout::hash::in_one_piece(key, state);
    }
}

impl GridArg {
    pub(super) fn new(
        plan: &Plan,
        mut counts: Vec<usize>,
        band: Option<usize>,
    ) -> Result<Self, Error> {
        while counts.len() < 2 {
            counts.insert(0, 1);
        }
        let (rows, mut step) = (counts.len() - 2, plan.step);
        for (axis, count) in counts[rows..].iter_mut().enumerate() {
            plan.stamp.reach(*count);
            *count = count.div_ceil(step[axis]);
            // A single tile has no neighbour to overlap.
            if *count <= 1 {
                step[axis] = plan.tile[axis];
            }
        }
        let bands = band.map(|most| {
            let matrix = [counts[rows], counts[rows + 1]];
            counts.pop();
            counts[rows] = matrix[0].saturating_mul(matrix[1]);
            (most, matrix)
        });
        let workgroups = counts
            .iter()
            .fold(1_usize, |all, &count| all.saturating_mul(count));
        // HIP counts the threads along an axis in 32 bits.
        let [across, down, _] = plan.target.max_grid;
        let across = across.min(u32::MAX as usize / plan.workgroup().threads());
        let limit = across
            .saturating_mul(down)
            .min(NARROW_LIMIT - down.min(1 << 16));
        if workgroups.max(1) > limit {
            return Err(Error::GridTooLarge { workgroups, limit });
        }
        let y = workgroups.div_ceil(across).max(1);
        let launched = [workgroups.div_ceil(y).max(1) as u32, y as u32];
        let count = Count {
            workgroups: launched,
            is_empty: workgroups == 0,
        };
        if *plan.stamp.launched.get_or_init(|| count) != count {
            plan.stamp.grids_differ.store(true, Relaxed);
        }
        Ok(GridArg {
            stamp: plan.stamp.clone(),
            tile: plan.tile,
            step,
            counts,
            bands,
            launched,
            fewer_tiles: (y > 1 && !workgroups.is_multiple_of(y)).then_some(workgroups),
        })
    }

    /// The launch's cube count.
    pub fn cube_count(&self) -> CubeCount {
        CubeCount::Static(self.launched[0], self.launched[1], 1)
    }
}

impl LaunchArg for Grid {
    type RuntimeArg = GridArg;
    type CompilationArg = GridKey;

    fn register(arg: GridArg, launcher: &mut KernelLauncher) -> GridKey {
        let mut scalars = Scalars::new(launcher);
        if let Some(tiles) = arg.fewer_tiles {
            scalars.push(tiles);
        }
        for &count in &arg.counts[1..] {
            scalars.push_divisor(count);
        }
        if let Some((most, [rows, columns])) = arg.bands {
            let rows = rows.max(1);
            // Bands of nearly equal height leave no thin one at the end.
            let height = rows.div_ceil(rows.div_ceil(most.max(1)));
            let last = (rows - 1) / height;
            scalars.push_divisor(height * columns);
            scalars.push(height);
            scalars.push_divisor(height);
            scalars.push(last);
            scalars.push_divisor(rows - last * height);
        }
        GridKey {
            stamp: arg.stamp.key(),
            tile: arg.tile,
            step: arg.step,
            divisors: arg.counts.len() - 1,
            is_banded: arg.bands.is_some(),
            has_spare: arg.fewer_tiles.is_some(),
        }
    }

    fn expand(key: &GridKey, builder: &mut KernelBuilder) -> GridExpand {
        key.stamp.check(&builder.scope);
        if key.has_spare {
            let tiles = scalars::number(builder);
            end_spare_workgroups::expand(&builder.scope, tiles);
        }
        GridExpand {
            tile: key.tile,
            step: key.step,
            counts: Vec::from_iter((0..key.divisors).map(|_| scalars::divisor(builder))),
            bands: key.is_banded.then(|| BandsExpand {
                tiles: scalars::divisor(builder),
                rows: scalars::number(builder),
                height: scalars::divisor(builder),
                last: scalars::number(builder),
                last_height: scalars::divisor(builder),
            }),
        }
    }
}
