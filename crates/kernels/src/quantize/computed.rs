//! Quantises under scales that the call computes: in one read where a workgroup holds whole blocks.

use cubecl::prelude::*;
use wavetile::{
    Axis, Distribution, Error, Format, Grid, Overflow, Target, TensorView, View, launch,
    quant::{Block, QuantizedTensor, QuantizedView, Scheme},
};

use super::{
    Amax,
    arrange::{Operands, needs_transposing, runs_down},
    check_apart, maxima,
    rescale::{self, Rescaling},
    tensor_scale,
    tiling::{Tiling, has_small_matrices},
};
use crate::convert;

/// A further output, which runs along the rows.
#[derive(CubeType, CubeLaunch)]
struct Direct {
    view: QuantizedView,
    /// The rows of a tile that are quantised at a time.
    #[cube(comptime)]
    rows: usize,
}

/// Quantises each tile into `output`, which is stored as `written` if it runs down the columns.
/// If there is a `direct` output, the tile is first stored to that in the distribution `read`.
#[cube(launch, address_type = "dynamic")]
fn quantize_tile(
    source: &View,
    direct: &mut ComptimeOption<Direct>,
    output: &mut QuantizedView,
    grid: &Grid,
    #[comptime] read: Distribution,
    #[comptime] written: Option<Distribution>,
) {
    let origin = grid.origin();
    // The zeros beyond the edges raise no amax, so they need no mask.
    let tile = source.window(read, &origin).load().unmasked();
    #[comptime]
    if let ComptimeOption::Some(direct) = direct {
        #[unroll]
        for part in 0..comptime!(read.shape()[0] / direct.rows) {
            let top = comptime!(part * direct.rows);
            let origin = origin.with(origin.row() + top, origin.column());
            direct
                .view
                .store(&tile.slice(Axis::Rows, top, direct.rows), &origin);
        }
    }
    output.store(
        &tile.redistribute(comptime!(written.unwrap_or(read))),
        &origin,
    );
}

/// How one tensor is quantised. It is chosen before any kernel is queued, since choosing may fail.
enum Way {
    OneRead(Tiling, Operands),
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
        let unmerged = || Operands::of(source, &[codes], output);
        let arranged = unmerged().arranged()?;
        let scheme = output.scheme();
        let follows_from_amax = !scheme.has_zero_points() && !scheme.has_tensor_scale();
        if source.descriptor().elements() > 0 {
            let down = (&arranged.destinations[0], arranged.block);
            let tiling = match needs_transposing(down.0) {
                true => Tiling::transposing_blocks(target, &arranged.source, None, down),
                false => Tiling::holding(target, &arranged),
            };
            if let Some(tiling) = tiling {
                return Ok(Way::OneRead(tiling, arranged));
            }
            // Two reads would be faster than one across memory, but these scales cannot hold an amax.
            if scales.format() != Format::F32 || !follows_from_amax {
                let fitted = unmerged().with_fitted_block()?.into_one_row();
                let transposed = fitted.clone().transposed().ok();
                for it in [unmerged(), fitted].into_iter().chain(transposed) {
                    if let Some(tiling) = Tiling::holding(target, &it) {
                        return Ok(Way::OneRead(tiling, it));
                    }
                }
            }
        }
        if !follows_from_amax {
            return Err(Error::Quantization {
                reason: format!(
                    "zero points and NVFP4's block scales are computed in one read, but a workgroup \
                     cannot hold a block (`{block}`) of {source}; use smaller blocks, such as 1x128"
                ),
            });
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
            Way::OneRead(tiling, it) => in_one_read(client, target, *tiling, None, (it, scheme)),
            Way::TwoReads(it) => in_two_reads(client, target, it, scheme.with_block(it.block)?),
            Way::Empty => Ok(()),
        }
    }
}

/// The arranged views of one output, and its scheme from before they were arranged.
type Output<'a> = (&'a Operands, Scheme);

/// Computes the scales of the blocks, and first any tensor scale unless that `is_supplied`.
pub(super) fn one(
    client: &Client,
    source: &TensorView,
    output: &QuantizedTensor,
    is_supplied: bool,
) -> Result<(), Error> {
    let target = Target::of(client)?;
    let way = Way::choose(&target, source, output)?;
    if let Some(tensor_scale) = output.tensor_scale().filter(|_| !is_supplied) {
        check_apart(target, source, &Vec::from_iter(output.parts()))?;
        tensor_scale::compute(client, source, tensor_scale)?;
    }
    way.run(client, &target, output.scheme())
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
    let [direct, down_columns] = sides.map(|(source, it)| Operands::of(source, &[it.codes()], it));
    let plain =
        !runs_down(output.codes()) && !runs_down(transposed.codes()) && !has_small_matrices(source);
    let down_columns = down_columns.transposed()?;
    let down = (&down_columns.destinations[0], down_columns.block);
    let first = Some((&direct.destinations[0], direct.block));
    let tiling = Tiling::transposing_blocks(&target, &direct.source, first, down);
    let outputs = || {
        Vec::from_iter(
            [output, transposed]
                .into_iter()
                .flat_map(QuantizedTensor::parts),
        )
    };
    let compute_tensor_scales = || {
        for (source, scale) in sides
            .iter()
            .filter_map(|it| Some((it.0, it.1.tensor_scale()?)))
        {
            check_apart(target, source, &outputs())?;
            tensor_scale::compute(client, source, scale)?;
        }
        Ok::<_, Error>(())
    };
    if let Some(tiling) = tiling.filter(|_| plain && source.descriptor().elements() > 0) {
        compute_tensor_scales()?;
        let (direct, down_columns) = ((&direct, schemes[0]), (&down_columns, schemes[1]));
        return in_one_read(client, &target, tiling, Some(direct), down_columns);
    }
    check_apart(target, source, &outputs())?;
    let [first, second] = sides.map(|(source, output)| Way::choose(&target, source, output));
    let ways = [first?, second?];
    compute_tensor_scales()?;
    if let [Way::TwoReads(_), Way::TwoReads(_)] = ways
        && schemes[0] == schemes[1]
        && schemes[0].block() == Block::Tensor
    {
        // The two have the same scale and the same codes.
        let (scale, copy) = (output.scales(), transposed.codes().transpose()?);
        let operands = Operands::new(source, &[output.codes(), &copy], scale, Block::Tensor)?;
        in_two_reads(client, &target, &operands, schemes[0])?;
        return convert(client, scale, transposed.scales(), Overflow::Saturate);
    }
    let mut ways = ways.into_iter().zip(schemes);
    ways.try_for_each(|(way, scheme)| way.run(client, &target, scheme))
}

fn in_one_read(
    client: &Client,
    target: &Target,
    tiling: Tiling,
    direct: Option<Output<'_>>,
    output: Output<'_>,
) -> Result<(), Error> {
    let (mut plan, source) = (tiling.plan(client, target)?, &output.0.source);
    let (read, written) = (tiling.along_rows(&plan)?, tiling.along_columns(&plan)?);
    let input = tiling.shared(plan.input(source)?, source);
    let mut bind = |(it, scheme): Output<'_>, is_transposed| {
        let view = &it.destinations[0];
        let mut argument = plan.quantized_output(&it.tensor(view, scheme)?)?;
        let codes = argument.codes_mut();
        *codes = match is_transposed {
            true => tiling.shared_transposed(codes.clone()),
            false => tiling.shared(codes.clone(), view),
        };
        Ok::<_, Error>(argument)
    };
    let direct = direct.map(|it| {
        let rows = tiling.rows_at_a_time(&it.0.destinations[0], it.0.block);
        bind(it, false).map(|argument| DirectLaunch::new(argument, rows))
    });
    let (direct, output) = (direct.transpose()?.into(), bind(output, written.is_some())?);
    let grid = plan.grid(source.descriptor().lengths())?;
    launch!(
        plan,
        quantize_tile(input, direct, output, grid, read, written)
    )
}

/// Each amax is accumulated in the memory of its scale, so nothing is allocated.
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
    rescale::run(client, (operands, scheme), None, Rescaling::Divide)
}
