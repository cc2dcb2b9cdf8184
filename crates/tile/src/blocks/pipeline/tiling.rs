//! A GEMM's tile sizes, and how its tiles are assigned to workgroups.

use crate::{
    Family, Format, Product, Target,
    isa::{GroupInstruction, MatrixInstruction, Operation},
    lds::Boxes,
};

/// The tile size, the waves and the pipeline stages of a GEMM.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Tiling {
    /// The rows and columns of the result that a workgroup computes at a time. With a
    /// [gate](crate::EpilogueSpec::gated), the columns count both halves.
    pub tile: [usize; 2],
    /// The grid of waves that share a tile, as rows and columns.
    ///
    /// Hopper's `wgmma` needs `[n, 1]` or `[1, n]`, where n is a multiple of four. With `[1, n]`,
    /// it computes the transpose of the result. That suits few rows, and lets B be fp8 or quantised
    /// when A is not.
    pub waves: [usize; 2],
    /// The length along K of one step of the main loop.
    pub depth: usize,
    /// The pipeline stages, each of which holds one step in LDS. The [minimum](Self::least_stages)
    /// is 1 or 2.
    pub stages: usize,
}

impl Tiling {
    /// A tiling for a large product of A and B in these `formats`. On AMD it may take all the LDS.
    pub fn new(target: &Target, formats: [Format; 2]) -> Self {
        let compact = Self::compact(target, formats);
        let instruction = Product::instruction_for(target, formats);
        let (tile, waves) = match target.family().filter(|_| instruction.arch.is_some()) {
            // Only half of this chip's registers can hold accumulators.
            Some(Family::Cdna1) => ([256, 128], [4, 2]),
            // A lane has 128 accumulators, which leaves no room for operands of eight words.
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

    /// A tiling that leaves LDS free for reductions and for your own use. On AMD its tile is
    /// smaller than that of [`new`](Self::new). Elsewhere the two are the same.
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

    /// The nearest tiling in which each lane accumulates the same columns of a
    /// [gate](crate::EpilogueSpec::gated) and of `up`, with this `instruction`. Any other tiling
    /// works too, but the epilogue must then move the accumulators between lanes.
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

/// The threads in a compact workgroup without `wgmma`. AMD's large tiling has twice as many.
const LANES: usize = 256;

/// How the tiles of a GEMM are assigned to workgroups.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Schedule {
    /// The split-K factor. Each part of each tile goes to its own workgroup. With more than one
    /// part, the result has an extra first axis of this length.
    pub parts: usize,
    /// `Some(n)` makes the kernel persistent: n workgroups stay on each CU, and each computes one
    /// tile after another. With `None`, a pipeline with tensor copies keeps one workgroup on each
    /// CU, and any other pipeline launches a workgroup for each tile.
    pub resident: Option<usize>,
    /// `[2, 1]` pairs the workgroups of two tiles that are neighbours along M, and fetches B once
    /// for both. `[1, 2]` pairs them along N, and fetches A once. This field is ignored without
    /// tensor copies, or if the result has only one tile along that axis.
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
