//! Applies scales that are on the device already, to quantise or to dequantise.

use cubecl::prelude::*;
use wavetile::{
    Distribution, Error, Format, Grid, Target, View, launch,
    quant::{Block, InverseScales, Scales, Scheme},
};

use super::{
    Amax,
    arrange::{Operands, needs_turning},
    check_apart,
    tiling::Tiling,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Rescaling {
    Divide(Scheme),
    Multiply(Scheme),
    Dequantize(Format),
}

impl Rescaling {
    fn format(self) -> Format {
        match self {
            Rescaling::Divide(scheme) | Rescaling::Multiply(scheme) => scheme.format(),
            Rescaling::Dequantize(format) => format,
        }
    }
}

/// An output that runs down the columns, and the way there.
#[derive(CubeType, CubeLaunch)]
struct Turned {
    staging: View,
    destination: View,
    #[cube(comptime)]
    along_columns: Distribution,
}

#[cube(launch, address_type = "dynamic")]
fn rescale(
    source: &View,
    scales: &View,
    direct: &mut ComptimeOption<View>,
    turned: &mut ComptimeOption<Turned>,
    amax: &mut ComptimeOption<View>,
    grid: &Grid,
    #[comptime] held: Distribution,
    #[comptime] how: (Block, Rescaling),
) {
    let (origin, block) = (grid.origin(), comptime!(how.0));
    let values = scales.block_window(held, &origin, block).load();
    let tile = source.window(held, &origin).load().unmasked();
    #[comptime]
    if let ComptimeOption::Some(amax) = amax {
        amax.block_window(held, &origin, Block::Tensor)
            .store_max(&tile.amax(Block::Tensor));
    }
    let result = match comptime!(how.1) {
        Rescaling::Divide(scheme) => tile.quantize_with(&Scales::new(&values, block), scheme),
        Rescaling::Multiply(scheme) => tile.quantize_by(&InverseScales::new(&values), scheme),
        Rescaling::Dequantize(format) => tile.dequantize(&Scales::new(&values, block), format),
    };
    #[comptime]
    if let ComptimeOption::Some(destination) = direct {
        destination.window(held, &origin).store(&result);
    }
    #[comptime]
    if let ComptimeOption::Some(turned) = turned {
        turned.staging.first_window(held).store(&result);
        sync_cube();
        let result = turned.staging.first_window(turned.along_columns).load();
        turned
            .destination
            .window(turned.along_columns, &origin)
            .store(&result);
    }
}

pub(super) fn run(
    client: &Client,
    operands: &Operands,
    amax: Option<Amax<'_>>,
    rescaling: Rescaling,
) -> Result<(), Error> {
    let Operands {
        source,
        scales,
        block,
        ..
    } = operands;
    let (target, format) = (Target::of(client)?, rescaling.format());
    let (turned, direct): (Vec<_>, Vec<_>) = operands
        .destinations
        .iter()
        .partition(|it| needs_turning(it));
    if let ([first, second], _) | (_, [first, second]) = (&direct[..], &turned[..]) {
        // The kernel has one output of each kind.
        let outputs: Vec<_> = [*first, *second]
            .into_iter()
            .chain(amax.map(Amax::view))
            .collect();
        check_apart(target, source, &outputs)?;
        check_apart(target, scales, &outputs)?;
        let only = |destination| Operands::unmerged(source, &[destination], scales, *block);
        run(client, &only(first), amax, rescaling)?;
        return run(client, &only(second), None, rescaling);
    }

    let tiling = match turned.first() {
        None => Tiling::streaming(&target, source, format.bytes()),
        Some(destination) => Tiling::turning(source.format(), destination, *block),
    };
    let mut plan = tiling.plan(client, &target)?;
    let (input, scales) = (plan.input(source)?, plan.input(scales)?);
    let direct = direct.first().map(|it| plan.output(it)).transpose()?;
    let turned = turned.first().map(|destination| {
        let (staging, output) = (
            tiling.staging(&mut plan, format)?,
            plan.output(destination)?,
        );
        Ok::<_, Error>(TurnedLaunch::new(
            staging,
            output,
            tiling.along_columns(&plan)?,
        ))
    });
    let turned = turned.transpose()?;
    let maximum = amax.map(|it| it.bind(&mut plan, it.view())).transpose()?;
    let (grid, held) = (
        plan.grid(source.descriptor().lengths())?,
        tiling.along_rows(&plan)?,
    );
    let (direct, turned, maximum, how) = (
        direct.into(),
        turned.into(),
        maximum.into(),
        (*block, rescaling),
    );
    launch!(
        plan,
        rescale(input, scales, direct, turned, maximum, grid, held, how)
    )
}
