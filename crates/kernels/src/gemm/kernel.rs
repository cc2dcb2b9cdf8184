//! The GEMM kernel: a pipelined main loop, and then the epilogue.

use cubecl::prelude::*;
use wavetile::{Axis, Distribution, Epilogue, Format, Origin, Pipeline, PipelineTile, Tile, View};

use super::SCALE_BLOCK;

/// The epilogue loads its terms before the main loop if they take no more registers than this.
const EARLY_REGISTERS: usize = 16;

/// The scales of A's 1x128 blocks and of B's 128x128 blocks.
#[derive(CubeLaunch, CubeType)]
pub(super) struct BlockScales {
    a: View,
    b: View,
}

#[cube(launch, address_type = "dynamic")]
pub(super) fn gemm(
    pipeline: &Pipeline,
    scales: &ComptimeOption<BlockScales>,
    epilogue: &mut Epilogue,
) {
    let (held, is_asynchronous) = (pipeline.accumulators(), pipeline.is_asynchronous());
    let registers = epilogue.registers(held);
    for tile in pipeline.tiles() {
        if comptime!(is_asynchronous && registers <= EARLY_REGISTERS) {
            let mut pending = epilogue.start(held, &tile.origin());
            let sums = sum(&pending.initial_sums(), &tile, scales, pipeline.depth());
            pending.finish(&sums, &tile.lds());
        } else {
            let sums = sum(&Tile::splat(held, 0.0), &tile, scales, pipeline.depth());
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
    #[comptime] depth: usize,
) -> Tile {
    let (held, origin) = (initial.distribution(), tile.origin());
    let mut sums = initial.unmasked();
    #[comptime]
    match scales {
        ComptimeOption::None => {
            for step in tile.steps() {
                step.accumulate(&mut sums);
            }
        }
        ComptimeOption::Some(scales) => {
            // The scales are loaded a step ahead, so that no product waits for them.
            let mut of_rows = scales.of_rows(held, &origin, tile.start());
            let mut of_columns = scales.of_columns(held, &origin, tile.start());
            for step in tile.steps() {
                let factors = of_rows.broadcast(held) * &of_columns;
                of_rows = scales.of_rows(held, &origin, step.start() + depth);
                of_columns = scales.of_columns(held, &origin, step.start() + depth);
                step.accumulate_scaled(&mut sums, &factors);
            }
        }
    }
    sums
}

#[cube]
impl BlockScales {
    /// The scale at `k` of each row of the tile at `origin`.
    fn of_rows(&self, #[comptime] held: Distribution, origin: &Origin, k: usize) -> Tile {
        let corner = origin.with(origin.row(), k / SCALE_BLOCK);
        let window = self
            .a
            .window(comptime!(held.reduced(Axis::Columns)), &corner);
        window.load_as(Format::F32).unmasked()
    }

    /// The scale at `k` of each block of its columns.
    fn of_columns(&self, #[comptime] held: Distribution, origin: &Origin, k: usize) -> Tile {
        let blocks = comptime!({
            let [rows, columns] = held.shape();
            held.per_block([rows, columns.min(SCALE_BLOCK)])
                .expect("the tiling has been checked")
        });
        let corner = origin
            .with(k, origin.column())
            .per_block(SCALE_BLOCK, SCALE_BLOCK);
        self.b
            .window(blocks, &corner)
            .load_as(Format::F32)
            .unmasked()
    }
}
