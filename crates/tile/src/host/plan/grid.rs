//! Grids: one workgroup for each tile of a tensor.

use std::sync::{Arc, atomic::Ordering::Relaxed};

use cubecl::{prelude::*, std::FastDivmodExpand};

use super::{Divisor, DivisorKey, Plan, Stamp, StampKey, stamp::NARROW_LIMIT};
use crate::algebra::{arch::build::PerKernel, memory::notes::Notes};
use crate::{
    Error, Origin,
    algebra::{
        arch::kernel_type,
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
        /// The tiles down a band.
        band: Option<NativeExpand<usize>>,
        /// The tiles along each axis but the first. In bands, the rows count bands, and a last
        /// axis counts down one.
        counts: Vec<FastDivmodExpand<usize>>,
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

#[cube]
fn row_in_band(band: usize, height: usize, within: usize) -> usize {
    band * height + within
}

#[cube]
impl Grid {
    /// Where the running workgroup's tile starts. A very large or banded grid may have a few
    /// workgroups to spare; their origins lie beyond the tensor, where windows do nothing.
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
            if let Some(height) = self.band {
                let (within, band) = (numbers.remove(numbers.len() - 1), numbers.len() - 2);
                numbers[band] = row_in_band::expand(scope, numbers[band], height, within);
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
    band: Option<usize>,
    launched: [u32; 2],
}

/// All of a grid that is in its kernel's JIT key.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct GridKey {
    stamp: StampKey,
    tile: [usize; 2],
    step: [usize; 2],
    divisors: Vec<DivisorKey>,
    is_banded: bool,
}

impl std::hash::Hash for GridKey {
    fn hash<H: std::hash::Hasher>(&self, state: &mut H) {
        let GridKey {
            stamp,
            tile,
            step,
            divisors,
            is_banded,
        } = self;
        wavetile_layout::hash::in_one_piece((stamp, tile, step, divisors, is_banded), state);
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
        let band = band.map(|most| {
            // Bands of nearly equal height leave few workgroups to spare.
            let bands = counts[rows].div_ceil(most.max(1));
            let height = counts[rows].div_ceil(bands.max(1));
            counts[rows] = bands;
            counts.push(height);
            height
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
        if *plan.stamp.launched.get_or_init(|| launched) != launched {
            plan.stamp.grids_differ.store(true, Relaxed);
        }
        Ok(GridArg {
            stamp: plan.stamp.clone(),
            tile: plan.tile,
            step,
            counts,
            band,
            launched,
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
        let divisors = arg.counts[1..]
            .iter()
            .map(|&count| Divisor::register(count.max(1), launcher));
        let divisors = divisors.collect();
        if let Some(height) = arg.band {
            <usize as LaunchArg>::register(height, launcher);
        }
        GridKey {
            stamp: arg.stamp.key(),
            tile: arg.tile,
            step: arg.step,
            divisors,
            is_banded: arg.band.is_some(),
        }
    }

    fn expand(key: &GridKey, builder: &mut KernelBuilder) -> GridExpand {
        key.stamp.check(&builder.scope);
        GridExpand {
            tile: key.tile,
            step: key.step,
            counts: key
                .divisors
                .iter()
                .map(|key| Divisor::expand(key, builder))
                .collect(),
            band: key
                .is_banded
                .then(|| <usize as LaunchArg>::expand(&(), builder)),
        }
    }
}
