//! How a GEMM is cut up, and how its tiles are shared out among workgroups.

use crate::{
    Family, Format, Product, Target,
    isa::{GroupInstruction, MatrixInstruction, Operation},
    lds::Boxes,
};

/// How a GEMM is cut up.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Tiling {
    /// The rows and columns of the result that a workgroup computes at a time. With a
    /// [gate](crate::EpilogueSpec::gated), the columns count both halves.
    pub tile: [usize; 2],
    /// The rows and columns of waves that share them. Hopper's `wgmma` needs `[n, 1]` or `[1, n]`,
    /// for a multiple of four. With `[1, n]` it computes the transpose, which suits few rows, and
    /// lets B be fp8 or quantised when A is not.
    pub waves: [usize; 2],
    /// The K of one step of the main loop.
    pub depth: usize,
    /// The steps that LDS holds: [at least](Self::least_stages) 1 or 2.
    pub stages: usize,
}

impl Tiling {
    /// One that suits a large product of A and B in these `formats`. On AMD it may take all the LDS.
    pub fn new(target: &Target, formats: [Format; 2]) -> Self {
        let compact = Self::compact(target, formats);
        let instruction = Product::instruction_for(target, formats);
        let (tile, waves) = match target.family().filter(|_| instruction.arch.is_some()) {
            // Only half of its registers can hold sums.
            Some(Family::Cdna1) => ([256, 128], [4, 2]),
            // A lane has 128 sums. Beside those it has no room for operands of eight words.
            Some(family) if family.is_amd() && instruction.operand_words()[0] <= 4 => {
                ([256, 256], [2 * LANES / 4 / target.wave_size, 4])
            }
            _ => return compact,
        };
        Tiling {
            tile,
            waves,
            ..compact
        }
    }

    /// One that leaves LDS for reductions and for blocks of your own. On AMD it is smaller than that
    /// of [`new`](Self::new), and elsewhere it is the same.
    pub fn compact(target: &Target, formats: [Format; 2]) -> Self {
        let instruction = Product::instruction_for(target, formats);
        let size = instruction.formats[0]
            .bytes()
            .max(instruction.formats[1].bytes());
        let halves = [2, LANES / 2 / target.wave_size];
        let (tile, waves, bytes, stages) = match instruction.arch {
            Some(arch) if GroupInstruction::exists_on(arch) => match formats.map(Format::bytes) {
                [1, 1] if !target.has_tensor_copies => ([128, 128], [4, 1], Boxes::LINE, 2),
                [1, 1] => ([256, 128], [8, 1], Boxes::LINE, 4),
                [1, _] => ([256, 128], [8, 1], 2 * Boxes::LINE, 3),
                [_, 1] => ([128, 256], [1, 8], 2 * Boxes::LINE, 3),
                _ => ([128, 256], [8, 1], Boxes::LINE, 4),
            },
            Some(arch) if arch.is_amd() => {
                ([128, 128], halves, Boxes::LINE, Self::least_stages(target))
            }
            Some(_) => ([128, 128], halves, 64, 2),
            None => ([64, 128], halves, 64, 2),
        };
        let depth = (bytes / size).max(instruction.shape[2]);
        Tiling {
            tile,
            waves,
            depth,
            stages,
        }
    }

    /// The nearest tiling in which each lane sums the same columns of a [gate](crate::EpilogueSpec::gated)
    /// and of `up`, with this `instruction`. Any other tiling works too, but the sums then change lanes.
    #[must_use]
    pub fn for_gate(mut self, instruction: MatrixInstruction) -> Self {
        let (all, rows) = (
            self.waves[0].saturating_mul(self.waves[1]),
            instruction.shape[0],
        );
        let has_warpgroups = instruction.arch.is_some_and(GroupInstruction::exists_on);
        if has_warpgroups && self.waves[0] == 1 {
            self.tile[1] = self.tile[1].max(all.saturating_mul(2 * rows));
        } else if self.tile[0].is_multiple_of(all.saturating_mul(rows)) {
            self.waves = [all, 1];
        }
        self
    }

    /// The fewest stages that a pipeline can have. One is enough where registers hold the next step,
    /// but not on NVIDIA or gfx950, whose copies go straight to LDS.
    pub fn least_stages(target: &Target) -> usize {
        let copies = [
            Operation::StartCopy { cached: false },
            Operation::DirectLoad,
        ];
        let has_one = |arch| copies.iter().any(|it| it.exists_on(arch));
        1 + usize::from(target.instruction_set().is_some_and(has_one))
    }
}

/// The lanes of a compact workgroup that has no `wgmma`. A large one on AMD has twice as many.
const LANES: usize = 256;

/// How the tiles of a GEMM are shared out among workgroups.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Schedule {
    /// How many parts K is split into. Each part of each tile goes to a workgroup of its own, and
    /// the result has a first axis of this length unless it is 1.
    pub parts: usize,
    /// With a number, so many workgroups stay on each CU and take tiles in turn. Without one, a
    /// pipeline with tensor copies keeps one on each CU, and any other launches one for each tile.
    pub resident: Option<usize>,
    /// `[2, 1]` runs workgroups in pairs, on tiles above each other, and fetches B once for both.
    /// `[1, 2]` does the same for A. Only tensor copies can do that, so other pipelines ignore it,
    /// as does one whose result has a single tile along that axis.
    pub cluster: [usize; 2],
}

impl Default for Schedule {
    fn default() -> Self {
        Schedule {
            parts: 1,
            resident: None,
            cluster: [1; 2],
        }
    }
}
