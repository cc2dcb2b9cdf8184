//! The GEMM kernel: a pipelined main loop, and then the epilogue.

use cubecl::prelude::*;
use wavetile::{Epilogue, Pipeline, PipelineTile, Tile, quant::ScalesView};

use super::scales::BlockScales;

/// The epilogue loads its terms before the main loop if they take no more registers than this.
const EARLY_REGISTERS: usize = 16;

#[cube(launch, address_type = "dynamic")]
pub(super) fn gemm(
    pipeline: &Pipeline,
    scales: &ComptimeOption<BlockScales>,
    tensor_scales: &Sequence<ScalesView>,
    epilogue: &mut Epilogue,
) {
    let (held, is_asynchronous) = (pipeline.accumulators(), pipeline.is_asynchronous());
    let (registers, count) = (epilogue.registers(held), tensor_scales.len());
    for tile in pipeline.tiles() {
        if comptime!(is_asynchronous && registers <= EARLY_REGISTERS && count == 0) {
            let mut pending = epilogue.start(held, &tile.origin());
            let sums = sum(&pending.initial_sums(), &tile, scales, is_asynchronous);
            pending.finish(&sums, &tile.lds());
        } else {
            let mut sums = sum(&Tile::splat(held, 0.0), &tile, scales, is_asynchronous);
            #[unroll]
            for number in 0..count {
                sums = tensor_scales[number].apply_tensor_scale(&sums, &tile.origin());
            }
            epilogue.store(&sums, &tile.origin(), &tile.lds());
        }
    }
}

/// The main loop.
#[cube]
fn sum(
    initial: &Tile,
    tile: &PipelineTile,
    scales: &ComptimeOption<BlockScales>,
    #[comptime] is_asynchronous: bool,
) -> Tile {
    let mut sums = initial.unmasked();
    #[comptime]
    match scales {
        ComptimeOption::None => {
            for step in tile.steps() {
                step.accumulate(&mut sums);
            }
        }
        ComptimeOption::Some(scales) => scales.accumulate(&mut sums, tile, is_asynchronous),
    }
    sums
}
