//! Quantises under scales that the call computes: in one read where a workgroup holds whole blocks.

use cubecl::prelude::*;
use wavetile::{
    Distribution, Error, Format, Grid, Plan, Target, TensorView, View, launch,
    quant::{QuantizedArg, QuantizedTensor, QuantizedView, Scheme},
};

use super::{
    Amax,
    arrange::{Operands, needs_turning, runs_down},
    check_apart, maxima,
    rescale::{self, Rescaling},
    tiling::{Tiling, has_small_matrices},
};

#[cube(launch, address_type = "dynamic")]
fn quantize_direct(
    source: &View,
    output: &mut QuantizedView,
    grid: &Grid,
    #[comptime] held: Distribution,
) {
    let origin = grid.origin();
    // The zeros beyond the edges raise no amax, so they need no mask.
    output.store(&source.window(held, &origin).load().unmasked(), &origin);
}

#[cube(launch, address_type = "dynamic")]
fn quantize_turning(
    source: &View,
    staging: &mut View,
    direct: &mut ComptimeOption<QuantizedView>,
    turned: &mut QuantizedView,
    grid: &Grid,
    #[comptime] along_rows: Distribution,
    #[comptime] along_columns: Distribution,
) {
    let origin = grid.origin();
    let tile = source.window(along_rows, &origin).load().unmasked();
    staging.first_window(along_rows).store(&tile);
    #[comptime]
    if let ComptimeOption::Some(direct) = direct {
        direct.store(&tile, &origin);
    }
    sync_cube();
    turned.store(&staging.first_window(along_columns).load(), &origin);
}

/// How one tensor is quantised. It is chosen before anything is queued, since it may be refused.
enum Way {
    Direct(Tiling, Operands),
    Turning(Tiling, Operands),
    TwoReads(Operands),
    Empty,
}

impl Way {
    fn choose(
        target: &Target,
        source: &TensorView,
        output: &QuantizedTensor,
    ) -> Result<Self, Error> {
        let (codes, scales, block) = (output.codes(), output.scales(), output.scheme().block());
        if scales.descriptor().elements() == 0 {
            return Ok(Way::Empty);
        }
        let arranged = Operands::new(source, &[codes], scales, block)?;
        if source.descriptor().elements() > 0 {
            let down = (&arranged.destinations[0], arranged.block);
            if needs_turning(down.0) {
                if let Some(tiling) = Tiling::turning_blocks(target, source.format(), None, down) {
                    return Ok(Way::Turning(tiling, arranged));
                }
            } else if let Some(tiling) = Tiling::holding(target, &arranged.source, arranged.block) {
                return Ok(Way::Direct(tiling, arranged));
            }
            // Two reads would be faster than one across memory, but these scales cannot hold an amax.
            if scales.format() != Format::F32 {
                let unmerged = || Operands::unmerged(source, &[codes], scales, block);
                let fitted = unmerged().with_fitted_block()?.into_one_row();
                let turned = fitted.clone().transposed().ok();
                for it in [unmerged(), fitted].into_iter().chain(turned) {
                    if let Some(tiling) = Tiling::holding(target, &it.source, it.block) {
                        return Ok(Way::Direct(tiling, it));
                    }
                }
            }
        }
        if scales.format() != Format::F32 {
            return Err(Error::Format {
                what: "tensor of scales",
                found: scales.format(),
                expected: format!(
                    "f32: a workgroup cannot hold a block (`{block}`) of {source}, so its amax is \
                     gathered in its scale"
                ),
            });
        }
        scales.check_atomic("tensor of scales")?;
        Ok(Way::TwoReads(arranged))
    }

    fn run(&self, client: &Client, target: &Target, scheme: Scheme) -> Result<(), Error> {
        match self {
            Way::Direct(tiling, it) => {
                let mut plan = tiling.plan(client, target)?;
                let (input, output) = (plan.input(&it.source)?, bind(&mut plan, (it, scheme))?);
                let grid = plan.grid(it.source.descriptor().lengths())?;
                let held = tiling.along_rows(&plan)?;
                launch!(plan, quantize_direct(input, output, grid, held))
            }
            Way::Turning(tiling, it) => turning(client, target, *tiling, None, (it, scheme)),
            Way::TwoReads(it) => in_two_reads(client, target, it, scheme.with_block(it.block)?),
            Way::Empty => Ok(()),
        }
    }
}

/// The arranged views of one output, and its scheme from before they were arranged.
type Output<'a> = (&'a Operands, Scheme);

fn bind(plan: &mut Plan, (it, scheme): Output<'_>) -> Result<QuantizedArg, Error> {
    let scheme = scheme.with_block(it.block)?;
    plan.quantized_output(&QuantizedTensor::new(
        &it.destinations[0],
        &it.scales,
        scheme,
    )?)
}

pub(super) fn one(
    client: &Client,
    source: &TensorView,
    output: &QuantizedTensor,
) -> Result<(), Error> {
    let target = Target::of(client)?;
    Way::choose(&target, source, output)?.run(client, &target, output.scheme())
}

pub(super) fn both(
    client: &Client,
    source: &TensorView,
    output: &QuantizedTensor,
    transposed: &QuantizedTensor,
) -> Result<(), Error> {
    let (target, swapped) = (Target::of(client)?, source.transpose()?);
    let mut sides = [(source, output), (&swapped, transposed)];
    if runs_down(source) {
        sides.reverse();
    }
    let schemes = sides.map(|(_, output)| output.scheme());
    let [direct, turned] = sides.map(|(source, it)| {
        Operands::unmerged(source, &[it.codes()], it.scales(), it.scheme().block())
    });
    let plain =
        !runs_down(output.codes()) && !runs_down(transposed.codes()) && !has_small_matrices(source);
    let turned = turned.transposed()?;
    let down = (&turned.destinations[0], turned.block);
    let tiling = Tiling::turning_blocks(&target, source.format(), Some(direct.block), down);
    if let Some(tiling) = tiling.filter(|_| plain && source.descriptor().elements() > 0) {
        let (direct, turned) = ((&direct, schemes[0]), (&turned, schemes[1]));
        return turning(client, &target, tiling, Some(direct), turned);
    }
    let outputs = [output, transposed].map(|it| [it.codes(), it.scales()]);
    check_apart(target, source, outputs.as_flattened())?;
    let [first, second] = sides.map(|(source, output)| Way::choose(&target, source, output));
    let mut ways = [first?, second?].into_iter().zip(schemes);
    ways.try_for_each(|(way, scheme)| way.run(client, &target, scheme))
}

fn turning(
    client: &Client,
    target: &Target,
    tiling: Tiling,
    direct: Option<Output<'_>>,
    turned: Output<'_>,
) -> Result<(), Error> {
    let (mut plan, source) = (tiling.plan(client, target)?, &turned.0.source);
    let (input, staging) = (
        plan.input(source)?,
        tiling.staging(&mut plan, source.format())?,
    );
    let direct = direct.map(|it| bind(&mut plan, it)).transpose()?.into();
    let (turned, grid) = (
        bind(&mut plan, turned)?,
        plan.grid(source.descriptor().lengths())?,
    );
    let (rows, columns) = (tiling.along_rows(&plan)?, tiling.along_columns(&plan)?);
    launch!(
        plan,
        quantize_turning(input, staging, direct, turned, grid, rows, columns)
    )
}

/// Each amax is gathered in the place of its scale, so nothing is allocated.
fn in_two_reads(
    client: &Client,
    target: &Target,
    operands: &Operands,
    scheme: Scheme,
) -> Result<(), Error> {
    let Operands {
        source,
        scales,
        block,
        ..
    } = operands;
    check_apart(*target, source, &[&operands.destinations[0], scales])?;
    maxima::run(client, source, Amax::Reset(scales), *block)?;
    maxima::into_scales(client, scales, scheme)?;
    rescale::run(client, operands, None, Rescaling::Divide(scheme))
}
