//! Chooses the tiling of a problem, and the number of splits: the workgroups that share a tile's keys.

use std::ops::Range;

use num_integer::gcd;
use wavetile::{Axis, Error, Family, Product, TensorView, isa::GroupInstruction};

use super::{
    design::{AttentionTiling, Class, DESIGNS, Form},
    problem::Problem,
};

/// The rows of one matrix instruction, and so the fewest that a wave can take.
const ROWS_OF_WAVE: usize = 16;
/// The fewest keys in a split. With fewer, starting the split and storing its result would cost too much.
const LEAST_SPLIT: usize = 128;
/// The most waves that a CU is assumed to hold, however much LDS is free.
const RESIDENT_WAVES: usize = 8;
/// The speed-up for each score in a tile of several warpgroups over a tile of one, at depths of 64
/// and 128.
const GAINS_OF_TALL_TILES: [f32; 2] = [1.22, 1.1];
/// The smallest page for tensor copies. Each page needs its own copies, and the producers could not
/// keep up with more.
const LEAST_COPIED_PAGE: usize = 16;
const MOST_MERGED_HEADS: usize = 16;
const MOST_STAGES: usize = 8;
/// The scales that the softmax can [fold](Form::folds_scale). With a smaller or a greater one, its
/// factors could leave the range of f32.
const FOLDED_SCALES: Range<f32> = 1e-30..1e30;

impl Problem<'_> {
    /// The compile-time parameters of the kernel. `changes_scores` says whether there is a score function.
    pub fn form(&self, changes_scores: bool) -> Result<Form, Error> {
        let tiling = self.attention.tiling.unwrap_or_else(|| self.usual_tiling());
        let least = self.least_stages();
        if !(least..=MOST_STAGES).contains(&tiling.stages) {
            return Err(Error::Tiling {
                reason: format!("{tiling:?} needs {least} to {MOST_STAGES} stages on this device"),
            });
        }
        let class = Class {
            target: self.target,
            tiling,
            depths: self.depths(),
            operands: (self.operands.each_ref()).map(|it| (it.format(), it.runs_along())),
            can_copy: self.can_copy(),
        };
        let design = DESIGNS.get(&class)?;
        Ok(Form {
            design,
            packed: match design.boxes {
                Some(_) => self.packed_for_copies(),
                None => self.packed(tiling.queries),
            },
            key_multiple: (design.boxes.and(self.page())).map_or(1, |page| gcd(page, tiling.keys)),
            has_window: self.attention.window[0] < usize::MAX,
            folds_scale: !changes_scores
                && self.cache_scales.is_none()
                && FOLDED_SCALES.contains(&self.scale),
        })
    }

    /// The depth of a tile of keys, and that of a tile of values.
    fn depths(&self) -> [usize; 2] {
        let [q, _, v] = &self.operands;
        [q, v].map(|it| it.matrix_lengths()[1].next_power_of_two().max(64))
    }

    /// How many query heads that share their keys can be packed into a tile of `rows`.
    fn packed(&self, rows: usize) -> usize {
        let fitting = (1..=self.group.min(rows)).rfind(|&it| self.group.is_multiple_of(it));
        fitting.filter(|_| self.can_pack).unwrap_or(1)
    }

    /// How many query heads are packed into a tile that tensor copies fill. Packing helps with
    /// packed sequences, some of which may have only a few queries. A tensor map can merge 2, 4, 8
    /// or 16 heads into its rows.
    fn packed_for_copies(&self) -> usize {
        match self.can_pack && self.has_packed_queries() {
            true => gcd(self.group, MOST_MERGED_HEADS),
            false => 1,
        }
    }

    /// Whether tensor copies can load all three tensors, and there are enough queries to fill their tiles.
    fn can_copy(&self) -> bool {
        let format = self.operands[0].format();
        let along = [Axis::Columns, Axis::Rows, Axis::Columns];
        let suits = |(it, along): (&TensorView, _)| {
            it.format() == format && it.line_alignment(along).is_some()
        };
        self.target.has_tensor_copies
            && self
                .page()
                .is_none_or(|page| page.is_multiple_of(LEAST_COPIED_PAGE))
            && self.cache_scales.is_none()
            && self.queries.saturating_mul(self.packed_for_copies()) > 4 * ROWS_OF_WAVE
            && self.operands.iter().zip(along).all(suits)
    }

    /// An fp8 cache is widened in registers, which then hold the next step.
    fn least_stages(&self) -> usize {
        match self.operands[1..].iter().all(|it| it.format().bytes() == 1) {
            true => 1,
            false => wavetile::Tiling::least_stages(&self.target),
        }
    }

    /// The cost of one head in tiles of `rows`, as a number of scores. It includes the masked
    /// scores in those tiles. It also counts the last round of tiles as if it filled all the
    /// `resident` workgroups.
    fn cost(&self, rows: usize, resident: usize) -> f32 {
        let packed = self.packed_for_copies();
        let ([_, heads, ..], height) = (self.packed_lengths(packed), rows / packed);
        let covered = self.queries.next_multiple_of(height);
        let tiles = (self.sequences * heads * (covered / height)).max(1);
        let workgroups = resident * self.target.compute_units.unwrap_or(1);
        let (hidden, slots) = match self.is_causal() {
            true => (
                (2 * self.queries).saturating_sub(covered + height) / 2,
                tiles.max(workgroups),
            ),
            false => (0, tiles.next_multiple_of(workgroups)),
        };
        let keys = self.keys.saturating_sub(hidden).max(1);
        covered as f32 * keys as f32 * slots as f32 / tiles as f32
    }

    /// Whether tiles of `rows` are faster than tiles of one warpgroup, of which a CU holds two.
    fn suits_tall_tiles(&self, rows: usize, gain: f32) -> bool {
        self.cost(rows, 1) < gain * self.cost(64, 2)
    }

    fn usual_tiling(&self) -> AttentionTiling {
        let rows = self.queries.saturating_mul(self.packed(usize::MAX));
        let (depth, least) = (
            self.depths().into_iter().fold(0, usize::max),
            self.least_stages(),
        );
        let instruction = Product::instruction_for(&self.target, [self.operands[0].format(); 2]);
        let family = self.target.family().filter(|_| instruction.arch.is_some());
        let has_warpgroups = self
            .target
            .instruction_set()
            .is_some_and(GroupInstruction::exists_on);
        let (can_copy, is_rdna) = (self.can_copy(), family.is_some_and(Family::is_rdna));
        let (queries, keys, waves, stages) = match depth {
            // With so few lanes to copy a step, RDNA has no registers for a longer one. RDNA 3
            // holds each operand twice, and needs a second wave to share the copies.
            _ if rows <= 2 * ROWS_OF_WAVE && family == Some(Family::Rdna3) => (32, 16, 2, 2),
            _ if rows <= ROWS_OF_WAVE && is_rdna => (16, 16, 1, 2),
            _ if rows <= 4 * ROWS_OF_WAVE && is_rdna => (64, 16, 4, 2),
            // This case is memory-bound, so use many one-wave workgroups, each with its own loads
            // in flight.
            _ if rows <= ROWS_OF_WAVE => (16, 32, 1, 2 * least - 1),
            64 if can_copy && self.suits_tall_tiles(192, GAINS_OF_TALL_TILES[0]) => {
                (192, 128, 12, 3)
            }
            64 if can_copy => (64, 128, 4, 2),
            128 if can_copy && self.suits_tall_tiles(128, GAINS_OF_TALL_TILES[1]) => {
                (128, 128, 8, 2)
            }
            256 if can_copy => (128, 64, 8, 2),
            _ if has_warpgroups => (64, 64, 4, least),
            ..=128 if is_rdna => (128, 32, 8, 2),
            ..=128 if rows > 64 && family.is_some() => (128, 64, 8, least),
            _ => (64, 32, 4, least),
        };
        AttentionTiling {
            queries,
            keys,
            waves,
            stages,
        }
    }

    /// The tiles of queries along the grid's rows.
    pub fn tiles(&self, form: Form) -> usize {
        let rows = self.operands[0].matrix_lengths()[0];
        match self.has_packed_queries() {
            true => rows / form.queries() + self.sequences,
            false => rows.div_ceil(form.queries()),
        }
    }

    /// Whether some queries do not see the last key.
    pub fn is_causal(&self) -> bool {
        self.attention.window[1] < self.queries
    }

    /// The workgroups that a CU holds at once.
    pub fn resident(&self, form: Form) -> usize {
        (self.target.lds_limit / form.lds_bytes())
            .min(RESIDENT_WAVES / form.tiling.waves)
            .max(1)
    }

    /// How many workgroups must share the keys of a tile to fill the device.
    pub fn splits(&self, form: Form) -> usize {
        let [batch, heads, ..] = self.packed_lengths(form.packed);
        // The grid for packed queries has spare tiles. They exit at once, so they do not count here.
        let tiles = self.queries.div_ceil(form.queries()) * self.sequences.max(batch) * heads;
        let room = self.resident(form) * self.target.compute_units.unwrap_or(1);
        let [before, _] = self.attention.window;
        let keys = self.keys.min(before.saturating_add(self.queries));
        let most = keys / LEAST_SPLIT.max(2 * form.tiling.keys);
        let splits = (room / tiles.max(1)).min(most).max(1);
        // A split is a whole number of steps, so fewer splits of that length may cover the keys.
        let steps = keys.div_ceil(form.tiling.keys).max(1);
        steps.div_ceil(steps.div_ceil(splits))
    }
}
