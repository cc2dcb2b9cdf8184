//! Grids: which workgroup takes which tiles of a tensor.

use std::{
    mem::replace,
    sync::{Arc, atomic::Ordering::Relaxed},
};

use cubecl::{prelude::*, std::FastDivmodExpand};

use super::{
    Plan, Stamp, StampKey,
    order::{BandsExpand, bands, number_by_chiplet, place_in_bands, push_bands},
    scalars::{self, Scalars},
    stamp::{Count, NARROW_LIMIT},
};
use crate::algebra::{
    arch::{
        build::{PerKernel, refuse},
        team::{Role, Split},
    },
    memory::{
        notes::Notes,
        stream::{Streams, await_stores},
    },
};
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
    /// The tiles of a tensor, shared among workgroups. It is a kernel parameter, which
    /// [`Plan::grid`] supplies.
    Grid => GridExpand {
        tile: [usize; 2],
        step: [usize; 2],
        /// The number of tiles along each axis except the first. With bands, the rows and the
        /// columns count as one axis.
        counts: Vec<FastDivmodExpand<usize>>,
        bands: Option<BandsExpand>,
        /// If the tiles are ordered by chiplet: the number of chiplets, and the number of groups of
        /// tiles.
        chiplets: Option<(usize, NativeExpand<usize>)>,
        /// The rows and columns of tiles in a cluster. The counts are those of such groups of tiles.
        cluster: [usize; 2],
        /// If the grid is persistent: the number of clusters launched, and the number of groups of
        /// tiles.
        persistent: Option<[NativeExpand<usize>; 2]>,
    }
}

kernel_type! {
    /// The origins of a workgroup's tiles, for a `for` loop. See [`Grid::tiles`].
    Origins => OriginsExpand {
        grid: GridExpand,
    }
}

never_unrolled!(OriginExpand);

impl IntoMut for OriginsExpand {
    fn into_mut(self, _: &Scope) -> Self {
        self
    }
}

impl Iterator for Origins {
    type Item = Origin;

    fn next(&mut self) -> Option<Origin> {
        cubecl::unexpanded!()
    }
}

impl Iterable for OriginsExpand {
    type Item = OriginExpand;

    fn expand(self, scope: &Scope, body: &mut dyn FnMut(&Scope, OriginExpand)) {
        let (grid, emitter) = (&self.grid, Emitter::new(scope));
        // A producer's loop stores nothing.
        let has_streams = grid.persistent.is_some()
            && Streams::with(scope, |it| !it.all.is_empty())
            && Split::of(scope).role != Role::Producer;
        let was_awaited = Streams::with(scope, |it| {
            replace(&mut it.is_awaited_later, grid.persistent.is_some())
        });
        let mut run = |scope: &Scope, number| {
            body(scope, grid.origin_of(scope, number));
            if has_streams && scope.expand_state().may_return {
                let reason = "`terminate!` in a loop over tiles could end a wave while tensor copies \
                              still read its LDS; use `if` or `break` instead";
                refuse(scope, reason);
            }
        };
        match grid.persistent {
            Some([clusters, groups]) => {
                let first = emitter.div(emitter.workgroup(), grid.cluster[0] * grid.cluster[1]);
                range_stepped::expand(scope, emitter.expand(first), groups, clusters)
                    .expand(scope, &mut run);
            }
            None => run(scope, workgroup_number::expand(scope)),
        }
        Streams::with(scope, |it| it.is_awaited_later = was_awaited);
        if has_streams {
            await_stores(scope);
        }
    }

    fn expand_unroll(self, scope: &Scope, body: &mut dyn FnMut(&Scope, OriginExpand)) {
        self.expand(scope, body);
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

/// A grid that is too long for one axis of a launch may get a few extra workgroups. They exit at
/// once. Masks alone would not stop their stores, since a view may lack the axis on which they are
/// out of range.
#[cube]
fn end_spare_workgroups(tiles: usize) {
    if workgroup_number() >= tiles {
        terminate!();
    }
}

#[cube]
impl Grid {
    /// Where the running workgroup's tile starts. A persistent grid has no single tile, so use
    /// [`tiles`](Self::tiles) there.
    pub fn origin(&self) -> Origin {
        intrinsic!(|scope| {
            if self.persistent.is_some() {
                let reason = "a workgroup of a persistent grid has many tiles; write \
                              `for origin in grid.tiles()`, and not `grid.origin()`";
                refuse(scope, reason);
            }
            self.origin_of(scope, workgroup_number::expand(scope))
        })
    }

    /// The origins of all the running workgroup's tiles, as in `for origin in grid.tiles()`. There
    /// is only one origin, unless the grid is [persistent](Plan::persistent_grid). In a cluster,
    /// the last tiles of a workgroup may lie outside the tensor.
    pub fn tiles(&self) -> Origins {
        intrinsic!(|_| OriginsExpand { grid: self.clone() })
    }
}

impl GridExpand {
    /// Where the running workgroup's tile starts, in group `outer` of tiles.
    fn origin_of(&self, scope: &Scope, mut outer: NativeExpand<usize>) -> OriginExpand {
        if let Some((chiplets, groups)) = self.chiplets {
            outer = number_by_chiplet::expand(scope, outer, groups, chiplets);
        }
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
            if self.cluster[axis] > 1 {
                let own = emitter.rem(emitter.workgroup(), self.cluster[axis]);
                *start = emitter.add(emitter.mul(*start, self.cluster[axis].into()), own);
            }
            *start = emitter.mul(*start, step.into());
            start.note_non_negative(scope, Some(Spacing { tile, step }));
        }
        let overlapping = (0..2).filter(|&axis| self.step[axis] < self.tile[axis]);
        Notes::with(scope, |notes| notes.overlapping_axes = overlapping.count());
        OriginExpand::new(scope, coordinates)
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
    /// The number of chiplets, each of which gets one range of consecutive tiles; or 1 for the
    /// plain order.
    chiplets: usize,
    launched: [u32; 2],
    /// The number of tiles, if it is not zero and more workgroups than that are launched.
    fewer_tiles: Option<usize>,
    cluster: [usize; 2],
    /// If the grid is persistent: the number of clusters launched, and the number of groups of
    /// tiles.
    persistent: Option<[usize; 2]>,
}

/// The part of a grid that goes into the JIT key.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct GridKey {
    stamp: StampKey,
    tile: [usize; 2],
    step: [usize; 2],
    divisors: usize,
    is_banded: bool,
    chiplets: usize,
    has_spare: bool,
    cluster: [usize; 2],
    is_persistent: bool,
}

impl std::hash::Hash for GridKey {
    fn hash<H: std::hash::Hasher>(&self, state: &mut H) {
        let GridKey {
            stamp,
            tile,
            step,
            divisors,
            is_banded,
            chiplets,
            has_spare,
            cluster,
            is_persistent,
        } = self;
        let key = (
            stamp,
            tile,
            step,
            divisors,
            is_banded,
            chiplets,
            has_spare,
            cluster,
            is_persistent,
        );
        wavetile_layout::hash::in_one_piece(key, state);
    }
}

impl GridArg {
    pub(super) fn new(
        plan: &Plan,
        mut counts: Vec<usize>,
        band: Option<usize>,
        most_workgroups: Option<usize>,
    ) -> Result<Self, Error> {
        if plan.refuses_grids {
            return Err(Error::Tiling {
                reason: "this plan has its grid already; in a kernel with a pipeline, take each \
                         origin from `tile.origin()`"
                    .into(),
            });
        }
        let cluster = plan.cluster[0] * plan.cluster[1];
        if most_workgroups == Some(0) || cluster > 1 && most_workgroups.is_none() {
            return Err(Error::Tiling {
                reason: "a persistent grid needs one resident workgroup or more, and only a \
                         persistent grid can have clusters"
                    .into(),
            });
        }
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
            *count = count.div_ceil(plan.cluster[axis]);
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
        let across = across.min(u32::MAX as usize / plan.threads());
        let limit = across
            .saturating_mul(down)
            .min(NARROW_LIMIT - down.min(1 << 16));
        if workgroups.max(1) > limit {
            return Err(Error::GridTooLarge { workgroups, limit });
        }
        let persistent = most_workgroups.map(|most| {
            [
                (most.min(across) / cluster).min(workgroups).max(1),
                workgroups,
            ]
        });
        let total = persistent.map_or(workgroups, |[clusters, _]| clusters * cluster);
        let y = total.div_ceil(across).max(1);
        let launched = [total.div_ceil(y).max(1) as u32, y as u32];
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
            chiplets: band.map_or(1, |_| plan.target.chiplets()),
            launched,
            fewer_tiles: (y > 1 && !workgroups.is_multiple_of(y)).then_some(workgroups),
            cluster: plan.cluster,
            persistent,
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
        for number in arg.persistent.into_iter().flatten() {
            scalars.push(number);
        }
        for &count in &arg.counts[1..] {
            scalars.push_divisor(count);
        }
        if let Some((most, matrix)) = arg.bands {
            push_bands(&mut scalars, most, matrix);
        }
        if arg.chiplets > 1 {
            scalars.push(arg.counts.iter().product());
        }
        GridKey {
            stamp: arg.stamp.key(),
            tile: arg.tile,
            step: arg.step,
            divisors: arg.counts.len() - 1,
            is_banded: arg.bands.is_some(),
            chiplets: arg.chiplets,
            has_spare: arg.fewer_tiles.is_some(),
            cluster: arg.cluster,
            is_persistent: arg.persistent.is_some(),
        }
    }

    fn expand(key: &GridKey, builder: &mut KernelBuilder) -> GridExpand {
        key.stamp.check(&builder.scope);
        if key.has_spare {
            let tiles = scalars::number(builder);
            end_spare_workgroups::expand(&builder.scope, tiles);
        }
        GridExpand {
            cluster: key.cluster,
            persistent: key
                .is_persistent
                .then(|| [(); 2].map(|()| scalars::number(builder))),
            tile: key.tile,
            step: key.step,
            counts: Vec::from_iter((0..key.divisors).map(|_| scalars::divisor(builder))),
            bands: key.is_banded.then(|| bands(builder)),
            chiplets: (key.chiplets > 1).then(|| (key.chiplets, scalars::number(builder))),
        }
    }
}
