//! Quantises under scales that the call computes: in one read where a workgroup holds whole blocks.

use cubecl::prelude::*;
use wavetile::{
    Distribution, Error, Format, Grid, Target, TensorView, View,
    quant::{Block, Scheme},
};

use super::{
    Amax, Scaled,
    arrange::{Operands, needs_turning, runs_down},
    check_apart, maxima, refuse,
    rescale::{self, Rescaling},
    tiling::{Tiling, has_small_matrices},
};

#[cube(launch, address_type = "dynamic")]
fn quantize_direct(
    source: &View,
    elements: &mut View,
    scales: &mut View,
    grid: &Grid,
    #[comptime] held: Distribution,
    #[comptime] scheme: Scheme,
) {
    let origin = grid.origin();
    // The zeros beyond the edges raise no amax, so they need no mask.
    let tile = source.window(held, &origin).load().unmasked();
    tile.quantize(scheme).store(elements, scales, &origin);
}

/// Where a quantised tile goes.
#[derive(CubeType, CubeLaunch)]
struct Output {
    elements: View,
    scales: View,
    #[cube(comptime)]
    scheme: Scheme,
}

#[cube(launch, address_type = "dynamic")]
fn quantize_turning(
    source: &View,
    staging: &mut View,
    direct: &mut ComptimeOption<Output>,
    turned: &mut Output,
    grid: &Grid,
    #[comptime] along_rows: Distribution,
    #[comptime] along_columns: Distribution,
) {
    let origin = grid.origin();
    let tile = source.window(along_rows, &origin).load().unmasked();
    staging.first_window(along_rows).store(&tile);
    #[comptime]
    if let ComptimeOption::Some(direct) = direct {
        let quantized = tile.quantize(direct.scheme);
        quantized.store(&mut direct.elements, &mut direct.scales, &origin);
    }
    sync_cube();
    let quantized = staging
        .first_window(along_columns)
        .load()
        .quantize(turned.scheme);
    quantized.store(&mut turned.elements, &mut turned.scales, &origin);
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
        output: Scaled<'_>,
        block: Block,
    ) -> Result<Self, Error> {
        let Scaled { elements, scales } = output;
        if scales.descriptor().elements() == 0 {
            return Ok(Way::Empty);
        }
        let arranged = Operands::new(source, &[elements], scales, block)?;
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
                let unmerged = || Operands::unmerged(source, &[elements], scales, block);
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
            return refuse(format!(
                "a workgroup cannot hold a block (`{block}`) of {source}, so its amax is gathered in \
                 its scale; use f32 scales"
            ));
        }
        scales.check_atomic("tensor of scales")?;
        Ok(Way::TwoReads(arranged))
    }

    fn run(&self, client: &Client, target: Target, scheme: Scheme) -> Result<(), Error> {
        match self {
            Way::Direct(tiling, it) => {
                straight(client, target, *tiling, it, scheme.with_block(it.block)?)
            }
            Way::Turning(tiling, it) => turning(client, *tiling, None, it, scheme),
            Way::TwoReads(it) => in_two_reads(client, it, scheme.with_block(it.block)?),
            Way::Empty => Ok(()),
        }
    }
}

pub(super) fn one(
    client: &Client,
    source: &TensorView,
    output: Scaled<'_>,
    scheme: Scheme,
) -> Result<(), Error> {
    let target = Target::of(client)?;
    Way::choose(&target, source, output, scheme.block())?.run(client, target, scheme)
}

fn straight(
    client: &Client,
    target: Target,
    tiling: Tiling,
    operands: &Operands,
    scheme: Scheme,
) -> Result<(), Error> {
    let (source, elements, scales) = (
        &operands.source,
        &operands.destinations[0],
        &operands.scales,
    );
    let mut plan = tiling.plan(target)?;
    let input = plan.input(source)?;
    let [elements, scales] = plan.quantized_output(scheme, elements, scales)?;
    let (grid, held) = (
        plan.grid(source.descriptor().lengths())?,
        tiling.along_rows(&plan)?,
    );
    let (count, size, addresses) = (grid.cube_count(), plan.cube_dim(), plan.address_type());
    quantize_direct::launch(
        client, count, size, addresses, input, elements, scales, grid, held, scheme,
    );
    Ok(())
}

pub(super) fn both(
    client: &Client,
    source: &TensorView,
    output: Scaled<'_>,
    transposed: Scaled<'_>,
    scheme: Scheme,
) -> Result<(), Error> {
    let (target, block, swapped) = (Target::of(client)?, scheme.block(), source.transpose()?);
    let mut sides = [(source, output), (&swapped, transposed)];
    if runs_down(source) {
        sides.reverse();
    }
    let [direct, turned] = sides.map(|(source, output)| {
        Operands::unmerged(source, &[output.elements], output.scales, block)
    });
    let plain = !runs_down(output.elements)
        && !runs_down(transposed.elements)
        && !has_small_matrices(source);
    let turned = turned.transposed()?;
    let down = (&turned.destinations[0], turned.block);
    let tiling = Tiling::turning_blocks(&target, source.format(), Some(block), down);
    if let Some(tiling) = tiling.filter(|_| plain && source.descriptor().elements() > 0) {
        return turning(client, tiling, Some(&direct), &turned, scheme);
    }
    let outputs = [output, transposed].map(|it| [it.elements, it.scales]);
    check_apart(target, source, outputs.as_flattened())?;
    let ways = [
        Way::choose(&target, source, output, block)?,
        Way::choose(&target, &swapped, transposed, block)?,
    ];
    ways.iter()
        .try_for_each(|way| way.run(client, target, scheme))
}

fn turning(
    client: &Client,
    tiling: Tiling,
    direct: Option<&Operands>,
    turned: &Operands,
    scheme: Scheme,
) -> Result<(), Error> {
    let (mut plan, source) = (tiling.plan(Target::of(client)?)?, &turned.source);
    let (input, staging) = (
        plan.input(source)?,
        tiling.staging(&mut plan, source.format())?,
    );
    let mut bind = |it: &Operands| {
        let scheme = scheme.with_block(it.block)?;
        let [elements, scales] = plan.quantized_output(scheme, &it.destinations[0], &it.scales)?;
        Ok::<_, Error>(OutputLaunch::new(elements, scales, scheme))
    };
    let (direct, turned) = (direct.map(&mut bind).transpose()?, bind(turned)?);
    let grid = plan.grid(source.descriptor().lengths())?;
    quantize_turning::launch(
        client,
        grid.cube_count(),
        plan.cube_dim(),
        plan.address_type(),
        input,
        staging,
        direct.into(),
        turned,
        grid,
        tiling.along_rows(&plan)?,
        tiling.along_columns(&plan)?,
    );
    Ok(())
}

/// Each amax is gathered in the place of its scale, so nothing is allocated.
fn in_two_reads(client: &Client, operands: &Operands, scheme: Scheme) -> Result<(), Error> {
    let Operands {
        source,
        scales,
        block,
        ..
    } = operands;
    check_apart(
        Target::of(client)?,
        source,
        &[&operands.destinations[0], scales],
    )?;
    maxima::run(client, source, Amax::Reset(scales), *block)?;
    maxima::into_scales(client, scales, scheme)?;
    rescale::run(client, operands, None, Rescaling::Divide(scheme))
}
