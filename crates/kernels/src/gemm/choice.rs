//! The tunings that suit a problem, from a short list for each kind of device.

use wavetile::{Arch, Error, Operand, Schedule, Tiling, isa::GroupInstruction};

use super::{Problem, SCALE_BLOCK, Tuning, workspace};

/// A tile, its waves, the bytes along K in a step, the most stages, and the workgroups on a CU.
type Row = ([usize; 2], [usize; 2], usize, usize, usize);

/// For Hopper's producers, on 16-bit operands.
const COPIES: &[Row] = &[
    ([128, 256], [8, 1], 128, 4, 1),
    ([128, 224], [8, 1], 128, 4, 1),
    ([128, 192], [8, 1], 128, 5, 1),
    ([128, 160], [8, 1], 128, 5, 1),
    ([256, 144], [8, 1], 128, 4, 1),
    ([256, 128], [16, 1], 128, 4, 1),
    ([128, 128], [8, 1], 128, 6, 1),
    ([128, 128], [4, 1], 128, 3, 2),
    ([256, 64], [8, 1], 128, 5, 1),
    ([128, 96], [8, 1], 128, 7, 1),
    ([128, 64], [8, 1], 128, 8, 1),
    ([64, 64], [4, 1], 128, 6, 2),
    ([32, 64], [1, 4], 256, 4, 2),
    ([16, 64], [1, 4], 256, 5, 2),
];
/// The same on fp8, whose sums need promotion.
const COPIES_FP8: &[Row] = &[
    ([256, 128], [8, 1], 128, 4, 1),
    ([128, 224], [8, 1], 128, 4, 1),
    ([128, 192], [8, 1], 128, 5, 1),
    ([128, 160], [8, 1], 128, 5, 1),
    ([192, 128], [12, 1], 128, 5, 1),
    ([128, 128], [8, 1], 128, 6, 1),
    ([256, 64], [8, 1], 128, 5, 1),
    ([128, 96], [8, 1], 128, 7, 1),
    ([128, 64], [8, 1], 128, 8, 1),
    ([64, 64], [4, 1], 128, 6, 2),
    ([32, 64], [1, 4], 128, 8, 2),
    ([16, 64], [1, 4], 128, 10, 2),
];
/// The same where A is 16-bit and B is widened from fp8 in registers. Exchanged, they suit a narrow A.
const WIDENING: &[Row] = &[
    ([128, 256], [1, 8], 256, 3, 1),
    ([256, 128], [1, 8], 128, 5, 1),
    ([128, 128], [1, 8], 256, 4, 1),
    ([64, 128], [1, 8], 256, 3, 2),
    ([32, 128], [1, 8], 256, 4, 2),
    ([16, 128], [1, 8], 256, 5, 2),
    ([16, 64], [1, 4], 256, 4, 4),
];
/// For Hopper where all the waves copy. Those with a step of 128 bytes take `wgmma`.
const HOPPER: &[Row] = &[
    ([128, 256], [8, 1], 128, 4, 1),
    ([128, 128], [8, 1], 128, 3, 2),
    ([128, 128], [4, 1], 128, 2, 3),
    ([64, 128], [4, 1], 128, 8, 1),
    ([64, 64], [4, 1], 128, 6, 2),
    ([32, 32], [2, 2], 256, 6, 2),
    ([16, 32], [1, 4], 256, 6, 3),
];
const CDNA: &[Row] = &[
    ([128, 128], [2, 2], 64, 2, 1),
    ([64, 128], [2, 2], 64, 2, 1),
    ([64, 64], [2, 2], 128, 2, 1),
    ([32, 32], [2, 2], 128, 2, 1),
];
const GENERAL: &[Row] = &[
    ([128, 128], [2, 4], 64, 2, 1),
    ([64, 128], [2, 4], 64, 2, 1),
    ([64, 64], [2, 2], 64, 2, 1),
    ([32, 32], [2, 2], 128, 2, 1),
];

/// What the producers of a CU leave of its LDS.
const EPILOGUE_LDS: usize = 19 << 10;

/// How the operands reach the main loop, once any of them have been repacked.
#[derive(Clone, Copy)]
pub(super) struct Source {
    pub repacks: [bool; 2],
    /// The bytes in an element of A and of B.
    pub sizes: [usize; 2],
    /// Whether each is contiguous along K.
    pub along_k: [bool; 2],
    /// Whether both have rows that 16-byte copies can move.
    pub is_aligned: bool,
    /// Whether producers copy them.
    pub has_producers: bool,
}

impl Problem<'_> {
    /// The candidate with the best estimate, among those that need at most `room` bytes of workspace.
    pub fn best(&self, room: usize) -> Result<Tuning, Error> {
        let mut best: Option<(f32, Tuning)> = None;
        self.each_candidate(room, |time, tuning| {
            if best.is_none_or(|best| time < best.0) {
                best = Some((time, tuning));
            }
        });
        best.map(|it| it.1).ok_or_else(|| Error::Tiling {
            reason: "no tiling of the GEMM both fits this device and suits the blocks of the \
                     output's scales; use smaller blocks whose sides are powers of two, such as \
                     1x128, or store the result unscaled and call `quantize`"
                .into(),
        })
    }

    /// All those candidates, the best first.
    pub fn ranked(&self, room: usize) -> Vec<Tuning> {
        let mut all = Vec::new();
        self.each_candidate(room, |time, tuning| {
            if all.iter().all(|&(_, other)| other != tuning) {
                all.push((time, tuning));
            }
        });
        all.sort_by(|a, b| a.0.total_cmp(&b.0));
        all.into_iter().map(|it| it.1).collect()
    }

    fn each_candidate(&self, room: usize, mut visit: impl FnMut(f32, Tuning)) {
        let multiple = self.epilogue.tile_multiple();
        // The epilogue shares a tile out among lanes by halves, which would cut other blocks.
        if !multiple.into_iter().all(usize::is_power_of_two) {
            return;
        }
        for source in self.sources(room > 0) {
            for &row in self.rows(source) {
                let Some(tuning) = self.tuning(source, row, multiple) else {
                    continue;
                };
                for parts in self.splits(&tuning, row.4, room > 0) {
                    for cluster in self.clusters(source, tuning.tiling) {
                        let schedule = Schedule {
                            parts,
                            cluster,
                            ..tuning.schedule
                        };
                        let tuning = Tuning { schedule, ..tuning };
                        if workspace::needed(self, &tuning) <= room {
                            visit(self.estimate(source, &tuning, row.4), tuning);
                        }
                    }
                }
            }
        }
    }

    pub fn has_groups(&self) -> bool {
        self.instruction
            .arch
            .is_some_and(GroupInstruction::exists_on)
    }

    /// The operands as they are, and with those repacked that `wgmma` cannot take at full speed.
    fn sources(&self, may_repack: bool) -> impl Iterator<Item = Source> {
        let formats = self.instruction.formats;
        let facts = Operand::BOTH.map(|operand| {
            let tensor = &self.operands[operand.index()];
            let along = tensor.runs_along();
            (
                tensor.format(),
                along == operand.k_axis(),
                tensor.has_tensor_map_along(along),
            )
        });
        let is_fp8 = formats[0].bytes() == 1;
        let unfit = facts.map(|(_, along_k, is_aligned)| !is_aligned || is_fp8 && !along_k);
        let narrow = [0, 1].map(|side| unfit[side] || facts[side].0 != formats[side]);
        let source = move |repacks: [bool; 2]| {
            let [a, b] = [0, 1].map(|side| {
                if repacks[side] {
                    (formats[side], true, true)
                } else {
                    facts[side]
                }
            });
            let is_aligned = a.2 && b.2;
            let has_right =
                a.0 == formats[0] && (a.1 || !is_fp8) || b.0 == formats[1] && (b.1 || !is_fp8);
            Source {
                repacks,
                sizes: [a.0.bytes(), b.0.bytes()],
                along_k: [a.1, b.1],
                is_aligned,
                has_producers: self.target.has_tensor_copies
                    && self.has_groups()
                    && is_aligned
                    && has_right,
            }
        };
        let may_repack =
            may_repack && self.has_groups() && self.depth > 0 && !self.lengths.contains(&0);
        let mut choices = vec![[false; 2]];
        if may_repack {
            // Only one operand of fp8 has to lie along K, if the other passes through registers.
            choices.extend([[unfit[0], false], [false, unfit[1]], unfit, narrow]);
            choices.sort_unstable();
            choices.dedup();
        }
        choices.into_iter().map(source)
    }

    fn rows(&self, source: Source) -> &'static [Row] {
        // The largest tile leaves no registers for a second set of sums, or for operands in f32.
        let crowded = usize::from(self.is_block_scaled || self.instruction.arch.is_none());
        match (source.has_producers, source.sizes) {
            (true, [1, 1]) => COPIES_FP8,
            (true, [2, 2]) => COPIES,
            (true, _) => WIDENING,
            _ if self.has_groups() => &HOPPER[crowded..],
            _ => match self.target.instruction_set() {
                Some(Arch::Gfx90a | Arch::Gfx942 | Arch::Gfx950) => &CDNA[crowded..],
                _ => &GENERAL[crowded..],
            },
        }
    }

    /// The tuning of a row, if it can launch. It has one part and no cluster.
    fn tuning(&self, source: Source, row: Row, multiple: [usize; 2]) -> Option<Tuning> {
        let (mut tile, mut waves, bytes, stages, resident) = row;
        let (target, instruction) = (&self.target, self.instruction);
        let size = instruction.formats[0]
            .bytes()
            .max(instruction.formats[1].bytes());
        let (depth, mut sizes) = (bytes / size, [size; 2]);
        if source.has_producers {
            // `wgmma` takes only its first operand through registers.
            let is_direct =
                |side: usize| source.sizes[side] == size && (source.along_k[side] || size > 1);
            if !is_direct(usize::from(waves[0] > 1)) {
                tile.reverse();
                waves.reverse();
            }
            sizes = source.sizes;
            let is_boxes = |side: usize| {
                let is_one_box = source.along_k[side] && depth * sizes[side] <= 128;
                let is_wide = source.along_k[side] || waves[side] > 1 || tile[side] * size >= 128;
                tile[side].is_multiple_of(multiple[side])
                    && is_wide
                    && (is_one_box || !source.along_k[side] || tile[side].is_power_of_two())
            };
            (is_boxes(0) && is_boxes(1)).then_some(())?;
        } else {
            tile = [0, 1].map(|axis| {
                let least = tile[axis].max(instruction.shape[axis] * waves[axis]);
                num_integer::lcm(least, multiple[axis])
            });
        }
        // The rest is left for the epilogue.
        let room = match source.has_producers {
            true => target.lds_limit / resident - EPILOGUE_LDS / resident,
            false => target.lds_limit / 8 * 7,
        };
        // Lines along M or N take the room of a power of two.
        let padded = |side: usize| {
            if source.along_k[side] {
                tile[side]
            } else {
                tile[side].next_power_of_two()
            }
        };
        let step =
            (padded(0).saturating_mul(sizes[0])).saturating_add(padded(1).saturating_mul(sizes[1]));
        let tuning = Tuning {
            tiling: Tiling {
                tile,
                waves,
                depth,
                stages: stages.min(room / depth / step),
            },
            schedule: Schedule {
                resident: source.has_producers.then_some(resident),
                ..Schedule::default()
            },
            repacks: source.repacks,
        };
        let launches = waves[0] * waves[1] * target.wave_size <= target.max_threads
            && tuning.tiling.stages >= 2
            && self.suits_scales(tuning.tiling)
            && self.epilogue.check_tile(tile).is_ok();
        launches.then_some(tuning)
    }

    /// One part, and the numbers of parts that fill the device once or twice.
    fn splits(
        &self,
        tuning: &Tuning,
        resident: usize,
        may_split: bool,
    ) -> impl Iterator<Item = usize> {
        let (tiles, steps) = (
            self.tiles(tuning.tiling.tile),
            self.depth.div_ceil(tuning.tiling.depth),
        );
        let units = self
            .target
            .compute_units
            .filter(|_| may_split && self.lengths.len() < wavetile::MAX_RANK - 1);
        let filling = [1, resident.max(2)].map(|times| {
            let parts = (times * units.unwrap_or(0) / tiles.max(1)).clamp(1, steps.max(1));
            steps.div_ceil(steps.div_ceil(parts).max(1))
        });
        std::iter::once(1).chain(filling.into_iter().filter(|&parts| parts > 1))
    }

    /// No cluster, and those that share an operand whose tile can be halved.
    fn clusters(&self, source: Source, tiling: Tiling) -> impl Iterator<Item = [usize; 2]> {
        let [m, n] = self.matrix();
        let suits = move |axis: usize| source.has_producers && [m, n][axis] > tiling.tile[axis];
        let pairs = [[2, 1], [1, 2]]
            .into_iter()
            .enumerate()
            .filter(move |it| suits(it.0));
        std::iter::once([1, 1]).chain(pairs.map(|it| it.1))
    }

    /// M and N.
    pub fn matrix(&self) -> [usize; 2] {
        *self
            .lengths
            .last_chunk()
            .expect("a result has rows and columns")
    }

    /// The tiles of this shape that cover the result.
    pub fn tiles(&self, tile: [usize; 2]) -> usize {
        let ([m, n], batch) = (self.matrix(), &self.lengths[..self.lengths.len() - 2]);
        let counts = [m.div_ceil(tile[0]), n.div_ceil(tile[1])];
        batch
            .iter()
            .chain(&counts)
            .fold(1, |all, &it| all.saturating_mul(it))
    }

    /// Checks what a pipeline does not check of a caller's tuning.
    pub fn check(&self, tuning: Tuning) -> Result<Tuning, Error> {
        match self.suits_scales(tuning.tiling) {
            true => Ok(tuning),
            false => Err(Error::Tiling {
                reason: format!(
                    "{:?} must have a depth and a tile width that divide 128, for block scales",
                    tuning.tiling
                ),
            }),
        }
    }

    fn suits_scales(&self, tiling: Tiling) -> bool {
        !self.is_block_scaled
            || SCALE_BLOCK.is_multiple_of(tiling.depth)
                && SCALE_BLOCK.is_multiple_of(tiling.tile[1])
    }
}
