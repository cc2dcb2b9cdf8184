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
/// A peak of this magnitude is *huge*. Rounding a smaller peak to f32 changes it by at most 8. That
/// multiplies all the weights of its row by the same number, and they still fit f16.
const HUGE: f32 = (1 << 28) as f32;

/// How products of queries and keys become scores.
#[derive(CubeLaunch, CubeType)]
pub struct Scoring<F: ScoreFunction> {
    pub rules: Rules,
    pub function: ComptimeOption<F>,
}

/// Where the result and its log-sum-exp go. If the keys are split, each split has one tile of
/// columns in `result`, and one column in each of the others.
#[derive(CubeLaunch, CubeType)]
pub struct Outputs {
    pub result: View,
    pub log_sum_exp: ComptimeOption<View>,
    /// If present, this takes each row's peak, and `log_sum_exp` takes only the rest. Their sum
    /// would round away the number of keys that share a huge peak.
    pub peaks: ComptimeOption<View>,
}

#[cube]
impl Outputs {
    /// The rows of the outputs that belong to `tile`.
    pub fn of(&self, tile: &QueryTile) -> Outputs {
        Outputs {
            result: tile.rows_of(&self.result),
            log_sum_exp: rows_of_any(&self.log_sum_exp, tile),
            peaks: rows_of_any(&self.peaks, tile),
        }
    }
}

#[cube]
fn rows_of_any(output: &ComptimeOption<View>, tile: &QueryTile) -> ComptimeOption<View> {
    #[comptime]
    match output {
        ComptimeOption::Some(view) => ComptimeOption::new_Some(tile.rows_of(view)),
        ComptimeOption::None => ComptimeOption::new_None(),
    }
}

/// The running state of the online softmax, for the rows of one tile.
#[derive(CubeType)]
pub struct Softmax {
    /// The scale of the products.
    scale: f32,
    /// A score's weight is `exp2(score * factor - peak)`, with one factor and one peak for each row.
    /// The peak is the row's running maximum times [its factor](factor_for).
    factor: Tile,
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

/// The factor of a row whose `greatest` score is this. It is the `usual` one, unless that gives a
/// [huge](HUGE) peak.
///
/// Every other f32 score then has a weight under 2^-16, so only the scores that equal the greatest
/// count. The factor becomes the power of two that gives a peak between 2^32 and 2^33. That peak
/// needs no rounding, so those scores get the weight 1, and the others get 0.
#[cube]
fn factor_for(greatest: f32, usual: f32) -> f32 {
    let binade = u32::reinterpret(greatest) & 0x7f80_0000;
    let exact = f32::reinterpret(comptime!((2 * 127 + 32_u32) << 23) - binade);
    select((greatest * usual).abs() < HUGE, usual, exact)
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
    pub fn new(scale: f32, #[comptime] form: Form) -> Softmax {
        let held = comptime!(form.products[0].accumulators());
        Softmax {
            scale,
            factor: Tile::splat(comptime!(held.reduced(Axis::Columns)), 1.0),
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
                    product * self.scale,
                    scoring,
                    work,
                    row,
                    key,
                    comptime!(form.packed),
                )
            })
        }
    }

    /// The part of the scale that [`scores`](Self::scores) has not applied.
    fn folded_scale(&self) -> f32 {
        select(comptime!(self.form.folds_scale), self.scale, 1.0)
    }

    /// The base-2 logarithms of the weights of `scores`. Each takes one multiply-add.
    fn exponents(&self, scores: &Tile) -> Tile {
        let (held, values) = (scores.distribution(), scores.registers());
        let factors = self.factor.broadcast(held).registers();
        let peaks = self.peak.broadcast(held).registers();
        let mut exponents = Sequence::<f32>::new();
        #[unroll]
        for number in 0..values.len() {
            exponents.push(fma(values[number], factors[number], -peaks[number]));
        }
        Tile::from_registers(held, &exponents)
    }

    /// Takes one step's masked scores, and returns their weights. The caller must then
    /// [rescale](Self::shrunk) the sums of the earlier steps.
    #[allow(
        clippy::redundant_closure,
        reason = "`#[cube]` can expand only a closure here"
    )]
    pub fn update(&mut self, scores: &Tile) -> Tile {
        // This maximum drops NaN, which is cheaper. A NaN still reaches the result through its weight.
        let greatest = folded(scores, Reduction::Max);
        self.has_risen = is_any_above(&self.exponents(&greatest), HEADROOM);
        if self.has_risen {
            let greatest = greatest.reduce(Axis::Columns, Reduction::Max);
            // Two peaks can be compared only if they have the same factor.
            let raised = self.peak.max(&greatest * &self.factor);
            self.decay = (&self.peak - &raised).exp2();
            self.totals = &self.totals * &self.decay;
            let (rises, usual) = (raised.greater(&self.peak), self.folded_scale() * LOG2_E);
            let factor = greatest.map(|it| factor_for(it, usual));
            self.peak = rises.select(&greatest * &factor, &self.peak);
            self.factor = rises.select(&factor, &self.factor);
        }
        let weights = self.exponents(scores).map(|it| approximate_exp2(it));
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
        let factor = total.map(|total| select(total == 0.0, 0.0, scale / total));
        // A row that sees no key is zero, even if the values that other rows see are infinite.
        let result = (sums.unmasked()).zip(&factor, |sum, it| select(it == 0.0, 0.0, sum * it));
        (outputs.result.window(result.distribution(), origin)).stream(&result);
        #[comptime]
        if let ComptimeOption::Some(view) = &outputs.log_sum_exp {
            let split = origin.column() / comptime!(self.form.depths[1]);
            let (held, at) = (total.distribution(), origin.with(origin.row(), split));
            let peak = &self.peak / &self.factor * self.folded_scale();
            #[comptime]
            match &outputs.peaks {
                ComptimeOption::Some(peaks) => {
                    peaks.window(held, &at).store(&peak);
                    view.window(held, &at).store(&total.ln());
                }
                ComptimeOption::None => view.window(held, &at).store(&(total.ln() + peak)),
            }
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
