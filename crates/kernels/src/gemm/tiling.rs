//! Chooses a GEMM's tile and pipeline, from a short list for each kind of device.

use wavetile::{Arch, EpilogueSpec, Error, Product, Target};

use super::{Problem, SCALE_BLOCK};

/// How a GEMM is cut up.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct GemmTiling {
    /// The rows and columns of the result that a workgroup computes.
    pub tile: [usize; 2],
    /// The rows and columns of waves that share them.
    pub waves: [usize; 2],
    /// The K of one step of the main loop.
    pub depth: usize,
    /// The steps that LDS holds: 2 or more.
    pub stages: usize,
}

/// A tile, its waves, the bytes along K in a step, and the stages.
type Row = ([usize; 2], [usize; 2], usize, usize);

/// Those with a step of 128 bytes take `wgmma`.
const HOPPER: &[Row] = &[
    ([128, 256], [8, 1], 128, 4),
    ([128, 128], [8, 1], 128, 3),
    ([64, 128], [4, 1], 128, 8),
    ([64, 64], [4, 1], 128, 6),
    ([64, 32], [4, 1], 256, 4),
    ([32, 32], [2, 2], 256, 6),
    ([16, 32], [1, 4], 256, 6),
];
/// Three or more workgroups fit a CU, and hide each other's loads and epilogues.
const HOPPER_SHORT: &[Row] = &[
    ([128, 128], [4, 1], 128, 2),
    ([64, 128], [4, 1], 128, 2),
    ([32, 32], [2, 2], 256, 2),
];
const HOPPER_FP8: &[Row] = &[
    ([128, 128], [4, 2], 128, 3),
    ([64, 128], [2, 2], 128, 4),
    ([32, 32], [2, 2], 128, 6),
];
const CDNA: &[Row] = &[
    ([128, 128], [2, 2], 64, 2),
    ([64, 128], [2, 2], 64, 2),
    ([64, 64], [2, 2], 128, 2),
    ([32, 32], [2, 2], 128, 2),
];
const GENERAL: &[Row] = &[
    ([128, 128], [2, 4], 64, 2),
    ([64, 128], [2, 4], 64, 2),
    ([64, 64], [2, 2], 64, 2),
    ([32, 32], [2, 2], 128, 2),
];

/// Fetching a row or a column of a tile costs about as much as summing this many elements.
const FETCH_COST: usize = 32;
/// Up to this K, much of the time is outside the main loop.
const SHORT_K: usize = 512;

impl GemmTiling {
    /// Of those that can launch, the one under which the busiest CU has the least to do.
    pub(super) fn choose(
        target: &Target,
        problem: &Problem,
        epilogue: &EpilogueSpec,
    ) -> Result<Self, Error> {
        let instruction = Product::instruction_for(target, problem.formats);
        let size = instruction.formats[0]
            .bytes()
            .max(instruction.formats[1].bytes());
        let rows = match (instruction.arch, target.instruction_set()) {
            (Some(Arch::Sm90), _) if instruction.formats[0].fp8_family().is_some() => HOPPER_FP8,
            (Some(Arch::Sm90), _) if problem.depth <= SHORT_K => HOPPER_SHORT,
            (Some(Arch::Sm90), _) => HOPPER,
            (_, Some(Arch::Gfx90a | Arch::Gfx942 | Arch::Gfx950)) => CDNA,
            _ => GENERAL,
        };
        let multiple = epilogue.tile_multiple();
        // The largest tile leaves no registers for a second set of sums, or for operands in f32.
        let crowded = problem.block_scaled || instruction.arch.is_none();
        let tiling = |&(tile, waves, bytes, stages): &Row| {
            let tile = [0, 1].map(|axis| {
                let least = tile[axis].max(instruction.shape[axis] * waves[axis]);
                num_integer::lcm(least, multiple[axis])
            });
            // An eighth is left for the epilogue's reductions across waves.
            let fitting = target.lds_limit / 8 * 7 / bytes / tile[0].saturating_add(tile[1]);
            let tiling = GemmTiling {
                tile,
                waves,
                depth: bytes / size,
                stages: stages.min(fitting),
            };
            // The epilogue deals a tile out to lanes by halves, which would cut other blocks.
            let launches = multiple.into_iter().all(usize::is_power_of_two)
                && waves[0] * waves[1] * target.wave_size <= target.max_threads
                && tiling.fault(problem).is_none()
                && epilogue.check_tile(tile).is_ok();
            launches.then_some(tiling)
        };
        let cost = |tiling: &GemmTiling| {
            let ([batch, m, n], [rows, columns]) = (problem.result, tiling.tile);
            let tiles = batch
                .saturating_mul(m.div_ceil(rows))
                .saturating_mul(n.div_ceil(columns));
            let each = rows
                .saturating_add(FETCH_COST)
                .saturating_mul(columns.saturating_add(FETCH_COST));
            tiles
                .div_ceil(target.compute_units.unwrap_or(1).max(1))
                .saturating_mul(each)
        };
        let tilings = rows[usize::from(crowded)..].iter().filter_map(tiling);
        tilings.min_by_key(cost).ok_or_else(|| Error::Tiling {
            reason: "no tiling of the GEMM both fits this device and suits the blocks of the \
                     output's scales; use smaller blocks whose sides are powers of two, such as \
                     1x128, or store the result unscaled and call `quantize`"
                .into(),
        })
    }

    /// Checks what a plan, a product and a staging do not.
    pub(super) fn check(self, problem: &Problem) -> Result<(), Error> {
        match self.fault(problem) {
            None => Ok(()),
            Some(fault) => Err(Error::Tiling {
                reason: format!("{self:?} {fault}"),
            }),
        }
    }

    fn fault(self, problem: &Problem) -> Option<&'static str> {
        let divides = |length| SCALE_BLOCK.is_multiple_of(length);
        if self.stages < 2 {
            Some("needs at least 2 stages")
        } else if problem.block_scaled && !(divides(self.depth) && divides(self.tile[1])) {
            Some("must have a depth and a tile width that divide 128, for block scales")
        } else {
            None
        }
    }
}
