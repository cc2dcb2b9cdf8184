//! The second kernel of split-KV: combines the results of the workgroups that shared a query's keys.

use cubecl::prelude::*;
use wavetile::{
    Assume, Axis, Descriptor, Distribution, Error, Format, Grid, Origin, Plan, Reduction,
    TensorView, Tile, View, launch, quant::Block,
};

use super::{
    design::Form,
    problem::Problem,
    sequences::bounds,
    softmax::{Outputs, OutputsLaunch},
};
use crate::gemm::workspace;

/// The usual tile: the splits and the columns that a workgroup takes at a time.
const WIDE: [usize; 2] = [8, 128];
/// The tile for few rows with many splits. It spreads the work over more CUs.
const TALL: [usize; 2] = [128, 16];
/// This many rows keep a device busy, with one workgroup for each row.
const MANY_ROWS: usize = 512;
const THREADS: usize = 128;

/// The f32 results of the splits, in a workspace: `[batch, heads, rows, splits, depth]`, and their
/// log-sum-exps and [peaks](Outputs::peaks), which lack the last axis.
pub struct Parts([Descriptor; 3]);

impl Parts {
    pub fn new(problem: &Problem, form: Form, splits: usize) -> Result<Self, Error> {
        let [batch, heads, rows, _] = problem.packed_lengths(form.packed);
        let results = Descriptor::dense(&[batch, heads, rows, splits, form.depths[1]])?;
        let per_row = Descriptor::dense(&[batch, heads, rows, splits])?;
        let sums = per_row.offset_by(results.span())?;
        Ok(Parts([results, sums, per_row.offset_by(sums.span())?]))
    }

    pub fn bytes(&self) -> usize {
        self.0[2].span() * Format::F32.bytes()
    }

    /// The results, their log-sum-exps and their peaks, as views of `workspace`.
    pub fn within(&self, workspace: &TensorView) -> Result<[TensorView; 3], Error> {
        let start = workspace::start(workspace);
        let [results, sums, peaks] = self.0.map(|it| {
            workspace.reinterpreted(Format::F32, it.offset_by(start / Format::F32.bytes())?)
        });
        Ok([results?, sums?, peaks?])
    }
}

/// Checks the launch that combines the parts into `result` and any `log_sum_exp`. Returns a closure
/// that queues it.
pub fn prepare(
    client: &Client,
    [results, sums, peaks]: &[TensorView; 3],
    (result, log_sum_exp): (&TensorView, Option<&TensorView>),
    offsets: Option<&TensorView>,
    packed: usize,
) -> Result<impl FnOnce() -> Result<(), Error> + use<>, Error> {
    let mut lengths = Vec::from_iter(results.descriptor().lengths());
    let is_wide = lengths[3] <= WIDE[0] || lengths[..3].iter().product::<usize>() >= MANY_ROWS;
    let tile = if is_wide { WIDE } else { TALL };
    (lengths[3], lengths[4]) = (1, result.matrix_lengths()[1]);
    let waves = THREADS / wavetile::Target::of(client)?.wave_size;
    let mut plan = Plan::new(client, tile, waves.max(1))?;
    let results = plan.input(results)?.assuming(Assume::Vectors);
    let mut per_row = |tensor: &TensorView| {
        let column = plan.input(&tensor.broadcast(4, 1)?)?;
        Ok::<_, Error>(column.assuming(Assume::Nothing).per_block(Block::Row))
    };
    let (sums, peaks) = (per_row(sums)?, per_row(peaks)?);
    let offsets = offsets.map(|it| plan.input(it)).transpose()?;
    let log_sum_exp = log_sum_exp.map(|it| plan.output(it)).transpose()?;
    let log_sum_exp = log_sum_exp.map(|it| it.assuming(Assume::Nothing));
    let result = plan.output(result)?.assuming(Assume::Vectors);
    let outputs = OutputsLaunch::new(result, log_sum_exp.into(), None.into());
    let (grid, held) = (plan.grid(lengths)?, plan.raked(4)?);
    let offsets = offsets.map(|it| it.assuming(Assume::Nothing)).into();
    Ok(move || {
        launch!(
            plan,
            join(results, sums, peaks, offsets, packed, outputs, grid, held)
        )
    })
}

#[cube(launch, address_type = "dynamic")]
fn join(
    results: &View,
    log_sum_exps: &View,
    peaks: &View,
    offsets: &ComptimeOption<View>,
    packed: usize,
    outputs: &Outputs,
    grid: &Grid,
    #[comptime] held: Distribution,
) {
    let origin = grid.origin();
    let row = origin.batch(2usize);
    // A row that belongs to no sequence has no parts.
    #[comptime]
    if let ComptimeOption::Some(offsets) = offsets {
        let (sequence, _) = offsets.group_of(row / packed);
        let (start, end) = bounds(offsets, sequence, results.batch_length(2usize) / packed);
        if row / packed < start || row / packed >= end {
            terminate!();
        }
    }
    let height = comptime!(held.shape()[0]);
    let steps = results.length(Axis::Rows).div_ceil(height);
    // Each lane keeps its own running maximum, so that all of a step's loads can be in flight together.
    let mut greatest = Tile::splat(comptime!(held.reduced(Axis::Columns)), f32::MIN);
    let mut totals = Tile::splat(greatest.distribution(), 0.0);
    let mut sums = Tile::splat(held, 0.0);
    for step in 0..steps {
        let at = origin.with(step * height, origin.column());
        let parts = results.window(held, &at).load().unmasked();
        let logarithms = log_sum_exps.block_window(held, &at, Block::Row).load();
        let logarithms = logarithms.fill(f32::NEG_INFINITY);
        let own = peaks.block_window(held, &at, Block::Row).load();
        let own = own.fill(f32::MIN);
        let raised = greatest.max(&own);
        let decay = (&greatest - &raised).exp();
        let weights = (own - &raised + logarithms).exp();
        sums = &sums * &decay + parts * &weights;
        totals = &totals * decay + weights;
        greatest = raised;
    }
    let peak = greatest.reduce(Axis::Rows, Reduction::Max);
    let decay = (&greatest - &peak).exp();
    let total = (&totals * &decay).reduce(Axis::Rows, Reduction::Sum);
    let result = ((&sums * decay).reduce(Axis::Rows, Reduction::Sum))
        .zip(&total, |sum, total| select(total == 0.0, 0.0, sum / total));
    let at = Origin::at(row, origin.column())
        .in_batch(origin.batch(1usize))
        .in_batch(origin.batch(0usize));
    outputs
        .result
        .window(result.distribution(), &at)
        .store(&result);
    #[comptime]
    if let ComptimeOption::Some(view) = &outputs.log_sum_exp {
        // The log-sum-exp has one column, so only the first workgroup of a row stores it.
        view.window(total.distribution(), &at)
            .store(&(total.ln() + peak));
    }
}
