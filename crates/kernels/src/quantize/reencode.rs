//! Re-encodes OCP fp8 as FNUZ: the same codes under doubled scales.

use cubecl::prelude::*;
use wavetile::{Distribution, Error, Format, Grid, Plan, Target, TensorView, View, quant::Block};

use super::{Scaled, arrange::Operands, check_lengths, refuse, tiling::Tiling};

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

pub(super) fn run(client: &Client, source: Scaled<'_>, output: Scaled<'_>) -> Result<(), Error> {
    let (from, to) = (source.elements.format(), output.elements.format());
    if !matches!(from, Format::E4m3 | Format::E5m2) || to != from.sibling() {
        return refuse(format!(
            "re-encoding takes e4m3 to e4m3fnuz or e5m2 to e5m2fnuz, not {from} to {to}; \
             dequantise first"
        ));
    }
    let (from, to) = (source.scales.format(), output.scales.format());
    if from.fp8_family().is_some() || (to != from && to != Format::F32) {
        return refuse(format!(
            "scales are f32, f16, bf16 or e8m0, and keep that format or become f32, not {from} \
             to {to}"
        ));
    }
    let target = Target::of(client)?;
    let pairs = [
        [source.elements, output.elements],
        [source.scales, output.scales],
    ];
    // Both kernels' memory is checked before the first one writes.
    let mut plan = Plan::for_target(target, [1, 1], 1)?;
    for [source, output] in pairs {
        check_lengths(source, output)?;
        plan.elementwise_input(source)?;
        plan.output(output)?;
    }
    pairs
        .into_iter()
        .try_for_each(|pair| launch(client, target, pair))
}

fn launch(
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
    let tiling = Tiling::streaming(&target, &source, output.format().bytes());
    let mut plan = tiling.plan(target)?;
    let (input, output) = (
        plan.elementwise_input(&source)?,
        plan.output(&destinations[0])?,
    );
    let (grid, held) = (
        plan.grid(source.descriptor().lengths())?,
        tiling.along_rows(&plan)?,
    );
    let (count, size, addresses) = (grid.cube_count(), plan.cube_dim(), plan.address_type());
    reencode::launch(client, count, size, addresses, input, output, grid, held);
    Ok(())
}
