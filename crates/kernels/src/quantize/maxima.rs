//! The amax of each block. Where a block spans workgroups, it is gathered atomically.

use cubecl::prelude::*;
use wavetile::{
    Distribution, Error, Format, Grid, Target, TensorView, Tile, View,
    quant::{Block, Scales, Scheme},
};

use super::{Amax, arrange::Operands, check_apart, check_block, refuse, tiling::Tiling};

#[cube(launch, address_type = "dynamic")]
fn gather_amax(
    source: &View,
    amax: &mut View,
    grid: &Grid,
    #[comptime] held: Distribution,
    #[comptime] block: Block,
    #[comptime] is_atomic: bool,
) {
    let origin = grid.origin();
    let tile = source.window(held, &origin).load().unmasked();
    let window = amax.block_window(held, &origin, block);
    if is_atomic {
        window.store_max(&tile.amax(block));
    } else {
        window.store(&tile.amax(block));
    }
}

/// With no scheme it clears each amax, and with one it puts the scale in its place.
#[cube(launch, address_type = "dynamic")]
fn replace_amax(
    amax: &mut View,
    grid: &Grid,
    #[comptime] held: Distribution,
    #[comptime] scheme: Option<Scheme>,
) {
    let window = amax.window(held, &grid.origin());
    if comptime!(scheme.is_some()) {
        window.store(&Scales::from_amax(&window.load(), comptime!(scheme.unwrap())).values());
    } else {
        window.store(&Tile::splat(held, 0.0));
    }
}

pub(super) fn check(source: &TensorView, amax: Amax<'_>, block: Block) -> Result<(), Error> {
    if amax.view().format() != Format::F32 {
        return refuse(format!("amax is f32, not {}", amax.view().format()));
    }
    amax.view().check_atomic("amax")?;
    check_block(block)?;
    block.check_scales(source, amax.view())
}

pub(super) fn run(
    client: &Client,
    source: &TensorView,
    amax: Amax<'_>,
    block: Block,
) -> Result<(), Error> {
    let operands = Operands::new(source, &[], amax.view(), block)?;
    let Some(parts) = operands.narrow_blocks_as_rows() else {
        return gather(client, &operands, amax);
    };
    check_apart(Target::of(client)?, source, &[amax.view()])?;
    parts.iter().try_for_each(|part| {
        let amax = match amax {
            Amax::Reset(_) => Amax::Reset(&part.scales),
            Amax::Accumulate(_) => Amax::Accumulate(&part.scales),
        };
        gather(client, part, amax)
    })
}

/// `amax` has the same elements as the scales of `operands`.
fn gather(client: &Client, operands: &Operands, amax: Amax<'_>) -> Result<(), Error> {
    let (target, source, block) = (Target::of(client)?, &operands.source, operands.block);
    let tiling = Tiling::streaming(&target, source, source.format().bytes());
    let mut plan = tiling.plan(target)?;
    let (input, output) = (plan.input(source)?, plan.output(&operands.scales)?);
    let (grid, held) = (
        plan.grid(source.descriptor().lengths())?,
        tiling.along_rows(&plan)?,
    );
    if source.descriptor().elements() == 0 {
        return prepare(client, amax);
    }
    // A block that lies within one tile has one writer, so its amax needs no clearing.
    let is_within = |axis: usize| {
        let length = source.matrix_lengths()[axis];
        block.lengths()[axis].unwrap_or(length).min(length) <= tiling.tile[axis]
    };
    let has_one_writer = block != Block::Tensor && is_within(0) && is_within(1);
    let is_atomic = !has_one_writer || matches!(amax, Amax::Accumulate(_));
    if is_atomic {
        prepare(client, amax)?;
    }
    let (count, size, addresses) = (grid.cube_count(), plan.cube_dim(), plan.address_type());
    gather_amax::launch(
        client, count, size, addresses, input, output, grid, held, block, is_atomic,
    );
    Ok(())
}

/// Makes it ready for atomic maxima.
pub(super) fn prepare(client: &Client, amax: Amax<'_>) -> Result<(), Error> {
    match amax {
        Amax::Reset(view) => replace(client, view, None),
        Amax::Accumulate(_) => Ok(()),
    }
}

pub(super) fn into_scales(client: &Client, amax: &TensorView, scheme: Scheme) -> Result<(), Error> {
    replace(client, amax, Some(scheme))
}

fn replace(client: &Client, amax: &TensorView, scheme: Option<Scheme>) -> Result<(), Error> {
    if amax.descriptor().elements() == 0 {
        return Ok(());
    }
    let (target, amax) = (
        Target::of(client)?,
        &Operands::new(amax, &[], amax, Block::Tensor)?.source,
    );
    let tiling = Tiling::streaming(&target, amax, amax.format().bytes());
    let mut plan = tiling.plan(target)?;
    let (view, grid) = (plan.output(amax)?, plan.grid(amax.descriptor().lengths())?);
    let (count, size, addresses) = (grid.cube_count(), plan.cube_dim(), plan.address_type());
    replace_amax::launch(
        client,
        count,
        size,
        addresses,
        view,
        grid,
        tiling.along_rows(&plan)?,
        scheme,
    );
    Ok(())
}
