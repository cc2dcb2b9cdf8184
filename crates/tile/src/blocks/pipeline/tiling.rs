//! How a GEMM is cut up, and how its tiles are shared out among workgroups.

use crate::{Format, Product, Target, isa::GroupInstruction, lds::Boxes};

/// How a GEMM is cut up.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Tiling {
    /// The rows and columns of the result that a workgroup computes at a time.
    pub tile: [usize; 2],
    /// The rows and columns of waves that share them. Hopper's `wgmma` needs `[n, 1]` or `[1, n]`,
    /// for a multiple of four. With `[1, n]` it computes the transpose, which suits few rows, and
    /// lets B be fp8 when A is not.
    pub waves: [usize; 2],
    /// The K of one step of the main loop.
    pub depth: usize,
    /// The steps that LDS holds: 2 or more.
    pub stages: usize,
}

impl Tiling {
    /// One that suits a large product of A and B in these `formats`.
    pub fn new(target: &Target, formats: [Format; 2]) -> Self {
        let instruction = Product::instruction_for(target, formats);
        let size = instruction.formats[0]
            .bytes()
            .max(instruction.formats[1].bytes());
        let (tile, waves, bytes, stages) = match instruction.arch {
            Some(arch) if GroupInstruction::exists_on(arch) => match formats.map(Format::bytes) {
                [1, 1] if !target.has_tensor_copies => ([128, 128], [4, 1], Boxes::LINE, 2),
                [1, 1] => ([256, 128], [8, 1], Boxes::LINE, 4),
                [1, _] => ([256, 128], [8, 1], 2 * Boxes::LINE, 3),
                [_, 1] => ([128, 256], [1, 8], 2 * Boxes::LINE, 3),
                _ => ([128, 256], [8, 1], Boxes::LINE, 4),
            },
            Some(_) => ([128, 128], [2, LANES / 2 / target.wave_size], 64, 2),
            None => ([64, 128], [2, LANES / 2 / target.wave_size], 64, 2),
        };
        let depth = (bytes / size).max(instruction.shape[2]);
        Tiling {
            tile,
            waves,
            depth,
            stages,
        }
    }
}

/// The lanes of a workgroup that has no `wgmma`.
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
