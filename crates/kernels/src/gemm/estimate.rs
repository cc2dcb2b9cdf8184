//! Estimates how long a GEMM takes with one tuning, so that the best can be chosen without timing.
//!
//! The times are in microseconds. They were fitted to `wavetile-bench gemm --tune` on an H100.
//! Other devices use them only to rank their tilings. A *line* is 128 bytes of an operand.

use wavetile::{Activation, Schedule, Tiling, WIDEST_ACCESS, lds::Boxes};

use super::{Problem, Tuning, source::Source};

/// One multiply-add of a CU, on 16-bit operands and on fp8.
const MULTIPLY_ADD: [f32; 2] = [0.252e-6, 0.123e-6];
/// The cost of `wgmma` reading its first operand, expressed as extra columns of the tile.
const EXTRA_COLUMNS: f32 = 30.0;
/// Each wait for a product, and what block scales add to a step.
const LATENCY: [f32; 2] = [0.085, 0.114];
/// The time for each element in registers: to widen it, to load it alone because its operand is not
/// contiguous along K, and to dequantise it.
const IN_REGISTERS: [f32; 3] = [3.5e-6, 36e-6, 26e-6];
/// Dequantising one element, in a kernel without producers.
const DEQUANTIZING: f32 = 18e-6;
/// A tensor copy's time for a line inside its tensor, and for one outside.
const LINE: [f32; 2] = [0.72e-3, 1.95e-3];
/// The time that each line adds for the whole device, through its use of the cache and of power.
const SHARED_LINE: f32 = 1.5e-6;
/// The extra cost of a line, as a fraction of its time: if it spans two cache lines, and if it also
/// cuts sectors.
const MISALIGNED: [f32; 2] = [0.88, 0.69];
/// The fixed time of a tile's epilogue.
const TILE: f32 = 0.6;
/// The epilogue's time for each element. Then the extra time for an activation, for a store without
/// a tensor copy, and for misaligned rows.
const ELEMENT: [f32; 4] = [45e-6, 27e-6, 22e-6, 43e-6];
/// The fraction of the epilogue's time that remains when other waves multiply during it.
const OVERLAPPED: f32 = 0.7;
/// Reading or writing one byte of global memory.
const BYTE: f32 = 0.344e-6;
/// Starting clusters.
const CLUSTER: f32 = 0.8;
/// The kernel that adds the parts: its start, each part, and each byte.
const SUM: [f32; 3] = [2.2, 0.035, 0.5e-6];
/// The kernel that repacks an operand: its start, and each byte that it reads or writes.
const REPACK: [f32; 2] = [2.0, 0.35e-6];
/// Without producers: filling the stages, copying a line, and the latency of `cp.async`.
const WINDOWS: [f32; 3] = [2.0, 1.75e-3, 1.1];
/// Without producers: the extra cost of a line that spans two cache lines, and the factor for a
/// line that the waves must realign, transpose or convert for `wgmma`.
const SLOW_WINDOWS: [f32; 2] = [0.4, 4.0];
/// The factor for a line that AMD's waves must realign. It is a guess, from the loop's instruction counts.
const REALIGNED_ON_AMD: f32 = 2.0;
/// The factor on the time when all the waves gather, for 16-bit operands and for fp8. It decides
/// between gathering in the main loop and gathering into the workspace first.
const WITHOUT_PRODUCERS: [f32; 2] = [0.95, 1.15];

/// The most accumulators that a lane can keep in registers, and how much slower a step is with more.
const SPILLS: (usize, f32) = (128, 10.0);

/// The time of jobs that overlap: a little more than the longest.
fn together<const N: usize>(times: [f32; N]) -> f32 {
    times
        .iter()
        .map(|time| time.powi(4))
        .sum::<f32>()
        .sqrt()
        .sqrt()
}

/// The sum of those `times` that apply.
fn sum_of<const N: usize>(times: [f32; N], apply: [bool; N]) -> f32 {
    times
        .into_iter()
        .zip(apply)
        .filter(|it| it.1)
        .map(|it| it.0)
        .sum()
}

impl Problem<'_> {
    /// The estimated microseconds for `tuning`, with `resident` workgroups on a CU.
    pub(super) fn estimate(&self, source: Source, tuning: &Tuning, resident: usize) -> f32 {
        let (Tiling { tile, depth, .. }, Schedule { parts, cluster, .. }) =
            (tuning.tiling, tuning.schedule);
        let in_cluster = cluster[0] * cluster[1];
        let tiles = self
            .tiles([0, 1].map(|axis| tile[axis] * cluster[axis]))
            .saturating_mul(in_cluster * parts);
        let rounds = tiles.div_ceil(self.target.compute_units.unwrap_or(1).max(1));
        let (steps, busy) = (
            self.depth.div_ceil(depth).div_ceil(parts) as f32,
            resident.min(rounds).max(1),
        );
        let epilogue = self.epilogue_time(tuning, busy, rounds);
        let [of_cu, shared] = if source.has_producers {
            let [usual, slowest, lines] = self.step_times(source, tuning, busy);
            let of_cu =
                rounds as f32 * (steps * usual + epilogue) + steps * (slowest - usual).max(0.0);
            [of_cu, tiles as f32 * steps * lines * SHARED_LINE]
        } else {
            let step = self.step_time_of_windows(source, tuning.tiling, busy);
            [
                rounds as f32 * (steps * step + epilogue + WINDOWS[0] / busy as f32),
                0.0,
            ]
        };

        // A gather may take a row many times, but reads it from memory only once.
        let mut read = self
            .pipeline
            .operands()
            .each_ref()
            .map(|it| it.descriptor().elements() as f32);
        let mut repacked = read;
        if self.is_gathered {
            repacked[0] = self.matrix()[0] as f32 * self.depth as f32;
            read[0] = read[0].min(repacked[0]);
        }
        let [a, b] = [0, 1].map(|side| [read, repacked][usize::from(source.repacks[side])][side]);
        let result = self.lengths.iter().map(|&it| it as f32).product::<f32>();
        let bytes = a * source.size(0)
            + b * self.busy_share() * source.size(1)
            + result * self.result_size as f32 / self.epilogue.halves() as f32;
        let mut time = together([of_cu, bytes * BYTE]) + shared + CLUSTER * (in_cluster - 1) as f32;
        if parts > 1 {
            time += SUM[0] + parts as f32 * (SUM[1] + 4.0 * result * SUM[2]);
        }
        for side in (0..2).filter(|&side| source.repacks[side]) {
            let size = self.pipeline.operands()[side].format().bits() as f32 / 8.0;
            let moved = read[side] * size + repacked[side] * source.size(side);
            time += REPACK[0] + moved * REPACK[1];
        }
        if self.is_gathered && self.target.has_tensor_copies && !source.has_producers {
            time *= WITHOUT_PRODUCERS[usize::from(source.bits == [8, 8])];
        }
        time
    }

    fn multiply_add(&self) -> f32 {
        MULTIPLY_ADD[usize::from(self.instruction.formats[0].bytes() == 1)]
    }

    /// The time of a step whose operands all the waves copy.
    fn step_time_of_windows(&self, source: Source, tiling: Tiling, busy: usize) -> f32 {
        let Tiling {
            tile, waves, depth, ..
        } = tiling;
        let weights = source.alignments.map(|alignment| {
            if self.is_amd() && alignment == 0 {
                REALIGNED_ON_AMD
            } else if !self.has_warpgroups() {
                1.0
            } else if source.is_aligned && source.is_direct.contains(&true) {
                1.0 + SLOW_WINDOWS[0] * (1.0 - alignment as f32 / Boxes::LINE as f32)
            } else {
                SLOW_WINDOWS[1]
            }
        });
        let [rows, columns] = tile.map(|side| side as f32);
        let (mut lines, mut product) = (0.0, rows * columns * depth as f32 * self.multiply_add());
        for (side, length) in [rows, columns].into_iter().enumerate() {
            let (elements, mut size) = (
                length * depth as f32,
                self.instruction.formats[0].bytes() as f32,
            );
            if source.has_codes[side] {
                size = source.size(side);
                product += elements * DEQUANTIZING;
            }
            lines += elements * size * weights[side] / Boxes::LINE as f32;
        }
        let lanes = waves[0] * waves[1] * self.target.wave_size;
        let spills = rows * columns > (lanes * SPILLS.0) as f32;
        let in_flight = busy * (tiling.stages - 1);
        let latency = if self.has_warpgroups() {
            WINDOWS[2] / in_flight as f32
        } else {
            0.0
        };
        together([product, lines * WINDOWS[1], latency]) * if spills { SPILLS.1 } else { 1.0 }
    }

    /// The time of a step in a typical tile, the time of a step in the last tile, which crosses the
    /// edges, and the lines that a typical step fetches.
    fn step_times(&self, source: Source, tuning: &Tuning, busy: usize) -> [f32; 3] {
        let (
            Tiling {
                tile, waves, depth, ..
            },
            cluster,
        ) = (tuning.tiling, tuning.schedule.cluster);
        // The side that is the first operand of `wgmma`.
        let first = usize::from(waves[0] == 1);
        let elements = (tile[first] * depth) as f32;
        let product = elements * (tile[1 - first] as f32 + EXTRA_COLUMNS) * self.multiply_add();
        let is_narrow = source.bits[first] < source.bits[1 - first];
        let is_bytewise = source.bits[first] <= 8 && !source.along_k[first];
        let loads = elements
            * sum_of(
                IN_REGISTERS,
                [is_narrow, is_bytewise, source.has_codes[first]],
            );
        // In fp8, a warpgroup waits once for every 64 rows, to add their partial sums to the f32
        // accumulators.
        let groups = waves[first] / 4;
        let waits = if source.bits == [8, 8] {
            tile[first] / 64 / groups
        } else {
            1
        };
        let latency = waits as f32 * LATENCY[0]
            + if self.is_block_scaled {
                LATENCY[1]
            } else {
                0.0
            };
        let alone = (latency + (product + loads) / groups as f32) / busy as f32;

        let (mut copies, mut fetched) = ([0.0; 2], 0.0);
        for (side, length) in self.matrix().into_iter().enumerate() {
            // A short line of codes takes as long as a whole one.
            let least = Boxes::LINE * usize::from(source.has_codes[side]);
            let lines = (tile[side] * (depth * source.bits[side] / 8).max(least)
                / Boxes::LINE
                / cluster[1 - side]) as f32;
            let alignment = source.alignments[side];
            let weight = 1.0
                + MISALIGNED[0] * (1.0 - alignment as f32 / Boxes::LINE as f32)
                + if alignment == WIDEST_ACCESS {
                    MISALIGNED[1]
                } else {
                    0.0
                };
            let covered = length.max(1).next_multiple_of(tile[side] * cluster[side]);
            let in_last = length.saturating_sub(covered - tile[side]);
            let inside = [
                length as f32 / covered as f32,
                in_last as f32 / tile[side] as f32,
            ];
            for (time, inside) in copies.iter_mut().zip(inside) {
                *time += lines * (inside * weight * LINE[0] + (1.0 - inside) * LINE[1]);
            }
            fetched += lines * inside[0] * weight;
        }
        let [usual, slowest] =
            copies.map(|copies| together([product + loads / 2.0, alone, copies]));
        [usual, slowest, fetched]
    }

    fn epilogue_time(&self, tuning: &Tuning, busy: usize, rounds: usize) -> f32 {
        let (Tiling { tile, waves, .. }, is_whole) = (tuning.tiling, tuning.schedule.parts == 1);
        let applies = [
            true,
            is_whole && self.epilogue.activation_function() != Activation::None,
            waves[0] == 1 || is_whole && !self.has_aligned_result(),
            is_whole && !self.has_aligned_result(),
        ];
        let each = sum_of(ELEMENT, applies);
        let overlaps = busy > 1 || waves[0] * waves[1] >= 16 && rounds > 1;
        (TILE + tile[0] as f32 * tile[1] as f32 * each) * if overlaps { OVERLAPPED } else { 1.0 }
    }
}
