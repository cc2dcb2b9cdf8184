//! The amax of blocks that span workgroups, gathered atomically.

use cubecl::prelude::*;
use wavetile::{
    Distribution, Error, Format, Grid, Target, TensorView, Tile, View,
    quant::{Block, Scales, Scheme},
};

use super::{Amax, arrange::Operands, check_block, refuse, tiling::Tiling};

#[cube(launch, address_type = "dynamic")]
fn gather_amax(
    source: &View,
    amax: &mut View,
    grid: &Grid,
    #[comptime] held: Distribution,
    #[comptime] block: Block,
) {
    let origin = grid.origin();
    let tile = source.window(held, &origin).load().unmasked();
    amax.block_window(held, &origin, block)
        .store_max(&tile.amax(block));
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
    let Operands {
        source,
        scales,
        block,
        ..
    } = Operands::new(source, &[], amax.view(), block)?;
    let target = Target::of(client)?;
    let tiling = Tiling::streaming(&target, &source, source.format().bytes());
    let mut plan = tiling.plan(target)?;
    let (input, output) = (plan.input(&source)?, plan.output(&scales)?);
    let (grid, held) = (
        plan.grid(source.descriptor().lengths())?,
        tiling.along_rows(&plan)?,
    );
    prepare(client, amax)?;
    if source.descriptor().elements() > 0 {
        let (count, size, addresses) = (grid.cube_count(), plan.cube_dim(), plan.address_type());
        gather_amax::launch(
            client, count, size, addresses, input, output, grid, held, block,
        );
    }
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
