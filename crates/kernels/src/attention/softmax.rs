//! The online softmax: from a step's scores to its weights, and from the sums to the result.

use std::f32::consts::LOG2_E;

use cubecl::prelude::*;
use wavetile::{Axis, Distribution, Origin, Reduction, Tile, View, isa::approximate_exp2};

use super::{
    design::Form,
    scores::{Pair, ScoreFunction, ScoreFunctionExpand},
    sequences::QueryTile,
    work::{Rules, Work},
};

/// A row's *peak*, its running maximum, is updated only when a score exceeds it by this many powers
/// of two. Most steps then need no reduction across lanes, and do not rescale the accumulators.
const HEADROOM: f32 = 2.0;
/// A row's weights normally add up to between 1 and 4 times its number of keys. With huge scores,
/// the rounding of the peak can make the weights vanish or overflow. A row whose total is outside
/// these two bounds becomes NaN.
const LEAST_TOTAL: f32 = 1e-3;
const MOST_TOTAL: f32 = 1e20;

/// How products of queries and keys become scores.
#[derive(CubeLaunch, CubeType)]
pub struct Scoring<F: ScoreFunction> {
    pub rules: Rules,
    pub function: ComptimeOption<F>,
}

/// Where the result and its log-sum-exp go. If the keys are split, each split has one tile of
/// columns in `result`, and one column in `log_sum_exp`.
#[derive(CubeLaunch, CubeType)]
pub struct Outputs {
    pub result: View,
    pub log_sum_exp: ComptimeOption<View>,
}

#[cube]
impl Outputs {
    /// The rows of both outputs that belong to `tile`.
    pub fn of(&self, tile: &QueryTile) -> Outputs {
        #[comptime]
        let log_sum_exp = match &self.log_sum_exp {
            ComptimeOption::Some(view) => ComptimeOption::new_Some(tile.rows_of(view)),
            ComptimeOption::None => ComptimeOption::new_None(),
        };
        Outputs {
            result: tile.rows_of(&self.result),
            log_sum_exp,
        }
    }
}

/// The running state of the online softmax, for the rows of one tile.
#[derive(CubeType)]
pub struct Softmax {
    /// The value that is subtracted from each score, measured in [`unit`]s. No score exceeds it by
    /// more than [`HEADROOM`].
    peak: Tile,
    /// The sum of the weights. Each lane keeps a partial sum, and a row's lanes add them only at
    /// the end.
    totals: Tile,
    /// Whether the latest step raised any peak of the wave. `decay` is the factor that then
    /// rescales each row.
    has_risen: bool,
    decay: Tile,
    #[cube(comptime)]
    form: Form,
}

/// The factor from a peak to a power of two. A score function may add a mask such as -1e9, which
/// must cancel exactly. With such a function, the peak is therefore one of the scores, and not a
/// rounded multiple of one.
fn unit(form: Form) -> f32 {
    if form.has_function { LOG2_E } else { 1.0 }
}

/// Whether any element that the wave holds is above `limit`.
#[cube]
fn is_any_above(tile: &Tile, limit: f32) -> bool {
    let values = tile.registers();
    let mut greatest = values[0];
    #[unroll]
    for number in 1..values.len() {
        greatest = max(greatest, values[number]);
    }
    plane_any(greatest > limit)
}

#[cube]
impl Softmax {
    pub fn new(#[comptime] form: Form) -> Softmax {
        let held = comptime!(form.products[0].accumulators());
        Softmax {
            // A finite start keeps NaN out of the rows that see no key.
            peak: Tile::splat(comptime!(held.reduced(Axis::Columns)), f32::MIN),
            totals: Tile::splat(comptime!(narrowest(held)), 0.0),
            has_risen: false,
            decay: Tile::splat(comptime!(held.reduced(Axis::Columns)), 1.0),
            form,
        }
    }

    /// The scores of step `step`, from its `products`. If the kernel [folds the
    /// scale](Form::folds_scale), the scores are not yet multiplied by the scale.
    pub fn scores<F: ScoreFunction>(
        &self,
        products: &Tile,
        scale: f32,
        scoring: &Scoring<F>,
        work: &Work,
        step: usize,
    ) -> Tile {
        let form = comptime!(self.form);
        if comptime!(form.folds_scale) {
            products.unmasked()
        } else {
            let corner = Origin::at(0, work.key_of(step, form));
            products.unmasked().map_at(&corner, |product, row, key| {
                score::<F>(
                    product * scale,
                    scoring,
                    work,
                    row,
                    key,
                    comptime!(form.packed),
                )
            })
        }
    }

    /// Takes one step's masked scores, and returns their weights. The caller must then
    /// [rescale](Self::shrunk) the sums of the earlier steps.
    pub fn update(&mut self, scores: &Tile, scale: f32) -> Tile {
        let unit = comptime!(unit(self.form));
        let factor =
            select(comptime!(self.form.folds_scale), scale, 1.0) * comptime!(LOG2_E / unit);
        // This maximum drops NaN, which is cheaper. A NaN still reaches the result through its weight.
        let greatest = folded(scores, Reduction::Max) * factor;
        self.has_risen = is_any_above(&(&greatest - &self.peak), comptime!(HEADROOM / unit));
        if self.has_risen {
            let peak = self
                .peak
                .max(greatest.reduce(Axis::Columns, Reduction::Max));
            self.decay = ((&self.peak - &peak) * unit).exp2();
            self.totals = &self.totals * &self.decay;
            self.peak = peak;
        }
        let weights = scores.zip(&self.peak, |it, peak| {
            approximate_exp2(fma(it, factor, -peak) * unit)
        });
        self.totals = &self.totals + folded(&weights.unmasked(), Reduction::Sum);
        weights.unmasked()
    }

    /// The `sums` of the earlier steps, rescaled to the peaks of the latest step.
    pub fn shrunk(&self, sums: &Tile) -> Tile {
        let mut shrunk = sums.unmasked();
        if self.has_risen {
            shrunk = (&shrunk * &self.decay).unmasked();
        }
        shrunk.unmasked()
    }

    /// Stores the tile at `origin`, given its weighted `sums` of values and the values' `scale`.
    pub fn store(&self, sums: &Tile, scale: f32, outputs: &Outputs, origin: &Origin) {
        let total = self.totals.reduce(Axis::Columns, Reduction::Sum);
        let total = total.zip(&self.peak, |total, peak| {
            let is_sound = (total > LEAST_TOTAL || peak == f32::MIN) && total < MOST_TOTAL;
            select(is_sound, total, f32::NAN)
        });
        let factor = total.map(|total| select(total == 0.0, 0.0, scale / total));
        // A row that sees no key is zero, even if the values that other rows see are infinite.
        let result = (sums.unmasked()).zip(&factor, |sum, it| select(it == 0.0, 0.0, sum * it));
        (outputs.result.window(result.distribution(), origin)).stream(&result);
        #[comptime]
        if let ComptimeOption::Some(view) = &outputs.log_sum_exp {
            let split = origin.column() / comptime!(self.form.depths[1]);
            view.window(total.distribution(), &origin.with(origin.row(), split))
                .store(&(total.ln() + &self.peak * comptime!(unit(self.form) / LOG2_E)));
        }
    }
}

/// The score for a `row` of the tile and a `key`: the `scaled` product, after any score function.
#[cube]
fn score<F: ScoreFunction>(
    scaled: f32,
    scoring: &Scoring<F>,
    work: &Work,
    row: usize,
    key: usize,
    #[comptime] packed: usize,
) -> f32 {
    #[comptime]
    match &scoring.function {
        ComptimeOption::None => scaled,
        ComptimeOption::Some(function) => {
            let query = work.first_query + row / packed;
            let position = query + work.lengths.keys - work.lengths.queries;
            let pair = Pair {
                sequence: work.sequence,
                head: work.head * packed + row % packed,
                query,
                key,
                distance: i32::reinterpret((position - key) as u32),
            };
            function.apply(scaled, &pair)
        }
    }
}

/// The narrowest slice of the columns of `held` that moves nothing between lanes.
fn narrowest(held: Distribution) -> Distribution {
    let lanes = |it: &Distribution| (it.lane_digits(), it.wave_digits());
    let width = held.shape()[1];
    let slices = (1..width).filter(|&it| width.is_multiple_of(it));
    slices
        .filter_map(|length| held.sliced(Axis::Columns, length).ok())
        .find(|slice| lanes(slice) == lanes(&held))
        .unwrap_or(held)
}

/// The sum or the maximum of the [narrowest] slices of `tile`.
#[cube]
fn folded(tile: &Tile, #[comptime] how: Reduction) -> Tile {
    let held = tile.distribution();
    let width = comptime!(narrowest(held).shape()[1]);
    let mut folded = tile.slice(Axis::Columns, 0usize, width);
    #[unroll]
    for number in 1..comptime!(held.shape()[1] / width) {
        let slice = tile.slice(Axis::Columns, comptime!(number * width), width);
        folded = folded.zip(&slice, |a, b| {
            if comptime!(how == Reduction::Sum) {
                a + b
            } else {
                max(a, b)
            }
        });
    }
    folded
}
