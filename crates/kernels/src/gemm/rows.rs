//! The short list of tilings for each kind of device.

use wavetile::Arch;

use super::{Problem, source::Source};

/// A tile, its waves, the bytes along K in a step, the most stages, and the workgroups on a CU.
pub(super) type Row = ([usize; 2], [usize; 2], usize, usize, usize);

/// For Hopper with tensor copies, on 16-bit operands.
const COPIES: &[Row] = &[
    ([128, 256], [8, 1], 128, 4, 1),
    ([128, 224], [8, 1], 128, 4, 1),
    ([128, 192], [8, 1], 128, 5, 1),
    ([128, 160], [8, 1], 128, 5, 1),
    ([256, 128], [16, 1], 128, 4, 1),
    ([128, 128], [8, 1], 128, 6, 1),
    ([128, 128], [4, 1], 128, 3, 2),
    ([128, 96], [8, 1], 128, 7, 1),
    ([128, 64], [8, 1], 128, 8, 1),
    ([64, 64], [4, 1], 128, 6, 2),
    ([64, 128], [1, 8], 128, 8, 1),
    ([32, 128], [1, 8], 128, 10, 1),
    ([32, 64], [1, 4], 256, 4, 2),
    ([16, 64], [1, 4], 256, 5, 2),
];
/// For tensor copies on fp8, whose partial sums must be added to separate f32 accumulators.
const COPIES_FP8: &[Row] = &[
    ([256, 128], [8, 1], 128, 4, 1),
    ([128, 224], [8, 1], 128, 4, 1),
    ([128, 192], [8, 1], 128, 5, 1),
    ([192, 128], [12, 1], 128, 5, 1),
    ([128, 128], [8, 1], 128, 6, 1),
    ([128, 96], [8, 1], 128, 7, 1),
    ([128, 64], [8, 1], 128, 8, 1),
    ([64, 64], [4, 1], 128, 6, 2),
    ([32, 128], [1, 8], 128, 5, 2),
    ([32, 64], [1, 4], 128, 8, 2),
    ([16, 64], [1, 4], 128, 10, 2),
];
/// For tensor copies, where A has 16 bits and B is widened from fp8 in registers. With M and N
/// swapped, these suit an fp8 A.
const WIDENING: &[Row] = &[
    ([256, 128], [1, 8], 128, 5, 1),
    ([192, 128], [1, 8], 128, 6, 1),
    ([128, 128], [1, 8], 256, 4, 1),
    ([64, 128], [1, 8], 256, 3, 2),
    ([32, 128], [1, 8], 256, 4, 2),
    ([16, 64], [1, 4], 256, 4, 4),
];
/// For tensor copies, where B is dequantised in registers. With few rows, more stages are slower.
const DEQUANTIZING: &[Row] = &[
    ([256, 128], [1, 8], 128, 5, 1),
    ([224, 128], [1, 8], 128, 5, 1),
    ([192, 128], [1, 8], 128, 6, 1),
    ([160, 128], [1, 8], 128, 6, 1),
    ([128, 128], [1, 8], 256, 4, 1),
    ([64, 128], [1, 8], 256, 4, 2),
    ([64, 64], [1, 4], 512, 2, 2),
    ([32, 128], [1, 8], 512, 3, 2),
    ([32, 64], [1, 4], 512, 3, 2),
    ([16, 64], [1, 4], 1024, 2, 2),
    ([16, 64], [1, 4], 512, 3, 3),
    ([8, 64], [1, 4], 1024, 2, 2),
];
/// For tensor copies and a gate. Each lane accumulates the same columns of both halves.
const GATED: &[Row] = &[
    ([128, 256], [8, 1], 128, 4, 1),
    ([128, 192], [8, 1], 128, 5, 1),
    ([192, 128], [12, 1], 128, 5, 1),
    ([128, 128], [8, 1], 128, 6, 1),
    ([64, 256], [1, 8], 128, 5, 1),
    ([64, 128], [4, 1], 128, 4, 2),
    ([32, 128], [1, 4], 128, 5, 2),
    ([16, 256], [1, 8], 128, 6, 1),
    ([16, 128], [1, 4], 128, 5, 2),
];
/// For tensor copies and a gate, where B is widened from fp8.
const GATED_WIDENING: &[Row] = &[
    ([128, 256], [1, 8], 256, 3, 1),
    ([64, 256], [1, 8], 256, 4, 1),
    ([32, 128], [1, 4], 256, 4, 2),
    ([16, 256], [1, 8], 256, 5, 1),
    ([16, 128], [1, 4], 256, 5, 2),
];
/// For tensor copies and a gate, where B is dequantised.
const GATED_DEQUANTIZING: &[Row] = &[
    ([128, 256], [1, 8], 256, 4, 1),
    ([64, 128], [1, 4], 512, 2, 2),
    ([32, 128], [1, 4], 512, 2, 2),
    ([16, 128], [1, 4], 512, 2, 3),
];
/// For Hopper without tensor copies.
const HOPPER: &[Row] = &[
    ([128, 256], [8, 1], 128, 4, 1),
    ([128, 128], [4, 1], 128, 2, 3),
    ([64, 128], [4, 1], 128, 8, 1),
    ([64, 64], [4, 1], 128, 6, 2),
    ([16, 64], [1, 4], 256, 5, 2),
];
/// For Hopper without tensor copies, where an operand is dequantised in registers.
const HOPPER_DEQUANTIZING: &[Row] = &[
    ([128, 128], [1, 8], 128, 4, 1),
    ([64, 64], [1, 4], 256, 3, 2),
    ([32, 64], [1, 4], 512, 2, 3),
    ([16, 64], [1, 4], 512, 2, 4),
];
/// For Hopper without tensor copies, with a gate on block-scaled fp8. A step is one scale block,
/// and a lane has a second set of accumulators.
const HOPPER_SCALED_GATE: &[Row] = &[
    ([128, 256], [8, 1], 128, 4, 1),
    ([128, 128], [8, 1], 128, 6, 1),
    ([64, 128], [4, 1], 128, 4, 2),
    ([16, 128], [1, 4], 128, 5, 2),
];
/// For Hopper, if no other tiling suits an output's scale blocks. These tiles grow to hold whole blocks.
const LAST_RESORT: &[Row] = &[
    ([64, 256], [4, 1], 128, 2, 1),
    ([256, 64], [4, 1], 128, 2, 1),
    ([64, 64], [4, 1], 128, 2, 1),
    ([32, 32], [2, 2], 128, 2, 1),
];
/// For AMD's MFMA. A step is a whole cache line of each row, so a large tile may have a single stage.
const CDNA: &[Row] = &[
    ([256, 256], [2, 4], 128, 2, 1),
    ([256, 128], [4, 2], 128, 3, 1),
    ([128, 128], [2, 2], 128, 2, 2),
    ([128, 128], [4, 2], 128, 2, 2),
    ([64, 128], [2, 2], 128, 3, 2),
    ([64, 64], [2, 2], 128, 3, 2),
    ([32, 32], [2, 2], 128, 3, 2),
];
/// For AMD's WMMA. A single stage lets more workgroups share a WGP, and has constant addresses.
const RDNA: &[Row] = &[
    ([256, 256], [4, 4], 128, 1, 1),
    ([128, 128], [2, 4], 128, 1, 1),
    ([64, 128], [2, 4], 128, 1, 1),
    ([64, 64], [2, 2], 128, 2, 1),
    ([32, 32], [2, 2], 128, 2, 1),
];
/// For `mma.sync`, and for devices with no matrix instruction.
const GENERAL: &[Row] = &[
    ([128, 128], [2, 4], 64, 2, 1),
    ([64, 128], [2, 4], 64, 2, 1),
    ([64, 64], [2, 2], 64, 2, 1),
    ([32, 32], [2, 2], 128, 2, 1),
];

/// The most accumulators in a lane on AMD with block scales. The lane also holds the unscaled
/// product, and a scale for each row.
const SCALED_SUMS: usize = 32;

impl Problem<'_> {
    /// The list for this device and these operands.
    pub(super) fn rows(&self, source: Source, is_last_resort: bool) -> &'static [Row] {
        // The largest tile leaves no registers for a second set of sums, or for operands in f32.
        let crowded = usize::from(self.is_block_scaled || self.instruction.arch.is_none());
        let promotes = usize::from(self.instruction.formats[0].bytes() == 1);
        let has_codes = source.has_codes.contains(&true);
        match (source.has_producers, source.bits) {
            _ if is_last_resort && self.has_warpgroups() => LAST_RESORT,
            (true, _) if has_codes => {
                [DEQUANTIZING, GATED_DEQUANTIZING][self.epilogue.halves() - 1]
            }
            (true, [a, b]) if self.epilogue.halves() > 1 => {
                [GATED_WIDENING, GATED][usize::from(a == b)]
            }
            (true, [8, 8]) => COPIES_FP8,
            (true, [16, 16]) => COPIES,
            (true, _) => WIDENING,
            // A gate would double the largest tile, which then spills.
            _ if self.has_warpgroups() && has_codes => {
                &HOPPER_DEQUANTIZING[self.epilogue.halves() - 1..]
            }
            // With a gate, the largest tile is two halves, and each half is small enough for block
            // scales or fp8.
            _ if self.has_warpgroups() && self.epilogue.halves() > 1 => {
                // With block scales and fp8 together, it spills under the LLVM back end, which has
                // no tensor copies.
                let spills = usize::from(!self.target.has_tensor_copies);
                [HOPPER, &HOPPER_SCALED_GATE[spills..]][crowded.min(promotes)]
            }
            _ if self.has_warpgroups() => &HOPPER[crowded.max(promotes)..],
            _ => match self.instruction.arch.map(Arch::family) {
                Some(family) if family.is_amd() => {
                    let rows = if family.is_cdna() { CDNA } else { RDNA };
                    let most = self.most_sums();
                    &rows[rows.partition_point(|row| self.sums(row.0, row.1) > most)..]
                }
                _ => &GENERAL[crowded..],
            },
        }
    }

    /// The accumulators that each lane has for `tile`.
    fn sums(&self, tile: [usize; 2], waves: [usize; 2]) -> usize {
        tile[0] * tile[1] / (waves[0] * waves[1] * self.target.wave_size)
    }

    /// On AMD, the most accumulators that a lane has registers for.
    pub(super) fn most_sums(&self) -> usize {
        if !self.is_amd() {
            return usize::MAX;
        }
        if self.is_block_scaled {
            return SCALED_SUMS;
        }
        let usual = self.pipeline.usual_tiling(&self.target, self.epilogue);
        self.sums(usual.tile, usual.waves)
    }
}
