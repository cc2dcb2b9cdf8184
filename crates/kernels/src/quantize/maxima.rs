//! Computes the amax (the largest magnitude) of each block. If a block spans several workgroups,
//! they combine their results with an atomic maximum.

use cubecl::prelude::*;
use wavetile::{
    Assume, Distribution, Error, Format, Grid, Target, TensorView, View, launch,
    quant::{Block, Scales, Scheme, tensor_scales},
};

use super::{
    Amax,
    arrange::Operands,
    check_apart, check_block,
    tiling::{Tiling, assumed_of_scales},
};

#[cube(launch, address_type = "dynamic")]
fn gather_amax(
    source: &View,
    amax: &mut View,
    grid: &Grid,
    is_atomic: u32,
    #[comptime] held: Distribution,
    #[comptime] block: Block,
) {
    let origin = grid.origin();
    let tile = source.window(held, &origin).load().unmasked();
    let window = amax.block_window(held, &origin, block);
    let greatest = tile.amax(block);
    if is_atomic != 0 {
        window.store_max(&greatest);
    } else {
        window.store(&greatest);
    }
}

/// Replaces each amax with the scale computed from it. For NVFP4, that is the tensor scale.
#[cube(launch, address_type = "dynamic")]
fn scale_amax(
    amax: &mut View,
    grid: &Grid,
    #[comptime] held: Distribution,
    #[comptime] scheme: Scheme,
) {
    let window = amax.window(held, &grid.origin());
    if comptime!(scheme.has_tensor_scale()) {
        window.store(&tensor_scales(&window.load(), scheme));
    } else {
        window.store(&Scales::from_amax(&window.load(), scheme).values());
    }
}

pub(super) fn check(source: &TensorView, amax: Amax<'_>, block: Block) -> Result<(), Error> {
    if source.format().is_integer() {
        source.check_format("source", &Format::ALL)?;
    }
    amax.view().check_format("amax", &[Format::F32])?;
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
    parts.iter().try_for_each(|part| gather(client, part, amax))
}

/// Writes the amax of each block to `operands.scales`, which is a view of all or part of `amax`.
fn gather(client: &Client, operands: &Operands, amax: Amax<'_>) -> Result<(), Error> {
    let (target, source, block) = (Target::of(client)?, &operands.source, operands.block);
    let tiling = Tiling::streaming(&target, source, None);
    // Only one workgroup writes the amax of a block that fits in one tile. It can use a plain
    // store, so the output does not have to be zeroed first.
    let is_within = |axis: usize| {
        let length = source.matrix_lengths()[axis];
        let side = block.lengths()[axis].unwrap_or(length).min(length);
        (1..=tiling.tile[axis]).contains(&side)
    };
    let has_one_writer = block != Block::Tensor && is_within(0) && is_within(1);
    let is_atomic = !has_one_writer || matches!(amax, Amax::Accumulate(_));

    let mut plan = tiling.plan(client, &target)?;
    let input = tiling.shared(plan.input(source)?, source);
    let output = match is_atomic {
        true => amax.bind(&mut plan, &operands.scales)?,
        false => plan.output(&operands.scales)?,
    };
    let (grid, held) = (
        plan.grid(source.descriptor().lengths())?,
        tiling.along_rows(&plan)?,
    );
    launch!(
        plan,
        gather_amax(
            input,
            output.per_block(block).assuming(assumed_of_scales(block)),
            grid,
            is_atomic.into(),
            held,
            block
        )
    )
}

pub(super) fn into_scales(client: &Client, amax: &TensorView, scheme: Scheme) -> Result<(), Error> {
    let (target, amax) = (
        Target::of(client)?,
        &Operands::new(amax, &[], amax, Block::Tensor)?.source,
    );
    let tiling = Tiling::streaming(&target, amax, Some(amax));
    let mut plan = tiling.plan(client, &target)?;
    let (view, grid) = (
        plan.output(amax)?.assuming(Assume::Alignment),
        plan.grid(amax.descriptor().lengths())?,
    );
    launch!(
        plan,
        scale_amax(view, grid, tiling.along_rows(&plan)?, scheme)
    )
}
