//! Re-encodes OCP fp8 as FNUZ: the same codes under doubled scales.

use cubecl::prelude::*;
use wavetile::{
    Distribution, Error, Format, Grid, Plan, Target, TensorView, View, launch,
    quant::{Block, QuantizedTensor},
};

use super::{arrange::Operands, check_lengths, tiling::Tiling};

#[cube(launch, address_type = "dynamic")]
fn reencode(source: &View, destination: &mut View, grid: &Grid, #[comptime] held: Distribution) {
    let (origin, format) = (grid.origin(), source.format());
    let (tile, window) = (
        source.window(held, &origin).load(),
        destination.window(held, &origin),
    );
    if comptime!(format.fp8_family().is_some()) {
        window.store(&tile.halved_to_fnuz());
    } else {
        window.store(&tile.map(|scale| scale * 2.0));
    }
}

pub(super) fn run(
    client: &Client,
    source: &QuantizedTensor,
    output: &QuantizedTensor,
) -> Result<(), Error> {
    let (codes, scales) = (source.codes(), source.scales());
    codes.check_format("source", &[Format::E4m3, Format::E5m2])?;
    (output.codes()).check_format("output", &[codes.format().sibling()])?;
    if output.scales().format() != Format::F32 {
        (output.scales()).check_format("output's tensor of scales", &[scales.format()])?;
    }
    let [from, to] = [source, output].map(|it| it.scheme().block());
    if from != to {
        return Err(Error::Quantization {
            reason: format!("re-encoding keeps the blocks (`{from}`), but the output has `{to}`"),
        });
    }
    let target = Target::of(client)?;
    let pairs = [[codes, output.codes()], [scales, output.scales()]];
    // Both kernels' memory is checked before the first one writes.
    let mut plan = Plan::for_target(target, [1, 1], 1)?;
    for [source, output] in pairs {
        check_lengths(source, output)?;
        plan.elementwise_input(source)?;
        plan.output(output)?;
    }
    pairs
        .into_iter()
        .try_for_each(|pair| reencode_one(client, target, pair))
}

fn reencode_one(
    client: &Client,
    target: Target,
    [source, output]: [&TensorView; 2],
) -> Result<(), Error> {
    if source.descriptor().elements() == 0 {
        return Ok(());
    }
    // Under one block for the whole tensor the scales take no part, so any view stands for them.
    let Operands {
        source,
        destinations,
        ..
    } = Operands::new(source, &[output], source, Block::Tensor)?;
    let tiling = Tiling::streaming(&target, &source, Some(&destinations[0]));
    let mut plan = tiling.plan(client, &target)?;
    let (input, output) = (
        plan.elementwise_input(&source)?,
        plan.output(&destinations[0])?,
    );
    let (grid, held) = (
        plan.grid(source.descriptor().lengths())?,
        tiling.along_rows(&plan)?,
    );
    launch!(
        plan,
        reencode(
            tiling.shared(input, &source),
            tiling.shared(output, &destinations[0]),
            grid,
            held
        )
    )
}
