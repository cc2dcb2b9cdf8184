//! Applies scales that are on the device already, to quantise or to dequantise.

use cubecl::prelude::*;
use wavetile::{
    Distribution, Error, Format, Grid, Target, View, launch,
    quant::{Block, InverseScales, ScalesView, Scheme},
};

use super::{
    Amax,
    arrange::{Operands, needs_transposing},
    check_apart,
    tiling::{Tiling, assumed_of_scales},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Rescaling {
    Divide,
    /// The scales are the reciprocals.
    Multiply,
    /// Saturates in the first format, and then converts to the second.
    Dequantize(Format, Format),
}

/// An output that runs down the columns, and the distribution in which it is stored.
#[derive(CubeType, CubeLaunch)]
struct Transposed {
    destination: View,
    #[cube(comptime)]
    written: Distribution,
}

#[cube(launch, address_type = "dynamic")]
fn rescale(
    source: &View,
    scales: &ScalesView,
    direct: &mut ComptimeOption<View>,
    transposed: &mut ComptimeOption<Transposed>,
    amax: &mut ComptimeOption<View>,
    grid: &Grid,
    #[comptime] held: Distribution,
    #[comptime] how: Rescaling,
) {
    let (origin, scheme) = (grid.origin(), scales.scheme());
    let scales = scales.load(held, &origin);
    let tile = source.window(held, &origin).load().unmasked();
    #[comptime]
    if let ComptimeOption::Some(amax) = amax {
        amax.block_window(held, &origin, Block::Tensor)
            .store_max(&tile.amax(Block::Tensor));
    }
    let result = match how {
        Rescaling::Divide => tile.quantize_with(&scales, scheme),
        Rescaling::Multiply => tile.quantize_by(&InverseScales::new(&scales.values()), scheme),
        Rescaling::Dequantize(range, format) => tile.dequantize(&scales, range).convert(format),
    };
    #[comptime]
    if let ComptimeOption::Some(destination) = direct {
        destination.window(held, &origin).store(&result);
    }
    #[comptime]
    if let ComptimeOption::Some(transposed) = transposed {
        let window = transposed.destination.window(transposed.written, &origin);
        window.store(&result.redistribute(transposed.written));
    }
}

/// The `scheme` is that from before the `operands` were arranged.
pub(super) fn run(
    client: &Client,
    (operands, scheme): (&Operands, Scheme),
    amax: Option<Amax<'_>>,
    rescaling: Rescaling,
) -> Result<(), Error> {
    let (source, block) = (&operands.source, operands.block);
    let tensor = match rescaling {
        Rescaling::Dequantize(..) => operands.tensor(source, scheme)?,
        _ => operands.tensor(&operands.destinations[0], scheme)?,
    };
    let target = Target::of(client)?;
    let (transposed, direct): (Vec<_>, Vec<_>) = operands
        .destinations
        .iter()
        .partition(|it| needs_transposing(it));
    if let ([first, second], _) | (_, [first, second]) = (&direct[..], &transposed[..]) {
        // The kernel has one output of each kind.
        let outputs: Vec<_> = [*first, *second]
            .into_iter()
            .chain(amax.map(Amax::view))
            .collect();
        let mut inputs = tensor.parts().skip(1).chain([source]);
        inputs.try_for_each(|input| check_apart(target, input, &outputs))?;
        let only = |destination| Operands::of(source, &[destination], &tensor);
        run(client, (&only(first), scheme), amax, rescaling)?;
        return run(client, (&only(second), scheme), None, rescaling);
    }

    let (direct, transposed) = (direct.first().copied(), transposed.first().copied());
    let tiling = match transposed {
        None => Tiling::streaming(&target, source, direct),
        Some(destination) => Tiling::transposing(&target, source, direct, (destination, block)),
    };
    let mut plan = tiling.plan(client, &target)?;
    let (input, scales) = (
        tiling.shared(plan.input(source)?, source),
        plan.scales_input(&tensor)?
            .assuming(assumed_of_scales(block)),
    );
    let direct = direct.map(|view| plan.output(view).map(|it| tiling.shared(it, view)));
    let direct = direct.transpose()?.into();
    let transposed = match transposed.zip(tiling.along_columns(&plan)?) {
        Some((destination, written)) => {
            Some(TransposedLaunch::new(plan.output(destination)?, written))
        }
        None => None,
    };
    let amax = amax.map(|it| it.bind(&mut plan, it.view())).transpose()?;
    let amax = amax.map(|it| it.per_block(Block::Tensor));
    let (grid, held) = (
        plan.grid(source.descriptor().lengths())?,
        tiling.along_rows(&plan)?,
    );
    let (transposed, amax) = (transposed.into(), amax.into());
    launch!(
        plan,
        rescale(
            input, scales, direct, transposed, amax, grid, held, rescaling
        )
    )
}
