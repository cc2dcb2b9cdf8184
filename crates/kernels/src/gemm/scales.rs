//! The main loop of a GEMM whose operands have a scale for each block of K.
//!
//! Several lanes sum each row of a tile. Where the product is asynchronous, each of them loads that
//! row's scale for another block, so one load serves a *run* of blocks, and a shuffle hands them out.
//! The next run is loaded while this one is used, so no product waits for its scales.

use cubecl::prelude::*;
use wavetile::{
    Axis, Digit, Distribution, Format, Origin, PipelineTile, Tile, View, isa::keep_order,
};

use super::SCALE_BLOCK;

/// The scales of A's 1x128 blocks and of B's 128x128 blocks.
#[derive(CubeLaunch, CubeType)]
pub(super) struct BlockScales {
    a: View,
    b: View,
}

/// Which lanes hold which scales of a run.
#[derive(Clone, Copy, Debug)]
struct Run {
    /// The blocks in a run, and the distance between lanes that hold neighbouring ones.
    blocks: usize,
    distance: usize,
    /// One value for each of the tile's rows.
    rows: Distribution,
    /// One for each row and block, and one for each block.
    of_a: Distribution,
    of_b: Distribution,
}

impl Run {
    fn of_one_block(held: Distribution) -> Self {
        let rows = held.reduced(Axis::Columns);
        Run {
            blocks: 1,
            distance: 1,
            rows,
            of_a: rows,
            of_b: rows.reduced(Axis::Rows),
        }
    }

    fn new(held: Distribution) -> Self {
        let rows = held.reduced(Axis::Columns);
        let (mut lanes, mut blocks, mut distance) = (rows.lane_digits(), 1, 1);
        for digit in &mut lanes {
            if digit.axis.is_none() {
                (blocks, *digit) = (digit.size, Digit::columns(digit.size, 1));
                break;
            }
            distance *= digit.size;
        }
        let of_a = Distribution::new(&rows.register_digits(), &lanes, &rows.wave_digits());
        let of_a = of_a.expect("lanes that held copies of a row now span its columns");
        Run {
            blocks,
            distance,
            rows,
            of_a,
            of_b: of_a.reduced(Axis::Rows),
        }
    }
}

#[cube]
impl BlockScales {
    /// Adds all the steps of `tile` to `sums`. The tile lies within one block of B's columns.
    pub fn accumulate(
        &self,
        sums: &mut Tile,
        tile: &PipelineTile,
        #[comptime] is_asynchronous: bool,
    ) {
        if comptime!(is_asynchronous) {
            self.in_runs(sums, tile);
        } else {
            self.step_by_step(sums, tile);
        }
    }

    /// With operands in registers, the scales of two runs would cost a CU some of its waves.
    fn step_by_step(&self, sums: &mut Tile, tile: &PipelineTile) {
        let (held, origin) = (tile.accumulators(), tile.origin());
        let run = comptime!(Run::of_one_block(held));
        for step in tile.steps() {
            let block = step.start() / SCALE_BLOCK;
            let factors = &self.of_a(run, &origin, block) * &self.of_b(run, &origin, block);
            step.accumulate_scaled(sums, &factors);
        }
    }

    fn in_runs(&self, sums: &mut Tile, tile: &PipelineTile) {
        let held = tile.accumulators();
        let (run, origin) = (comptime!(Run::new(held)), tile.origin());
        let blocks = comptime!(run.blocks);
        let mut loaded = tile.start() / SCALE_BLOCK;
        let mut of_a = self.of_a(run, &origin, loaded);
        let mut of_b = self.of_b(run, &origin, loaded);
        let mut factors = Tile::splat(comptime!(run.of_a), 0.0);
        for step in tile.steps() {
            let block = step.start() / SCALE_BLOCK;
            if block == loaded {
                factors = &of_a * &of_b;
                // Otherwise the next loads go to other registers, and the moves from those wait for them.
                keep_order(&factors.registers());
                loaded += blocks;
                of_a = self.of_a(run, &origin, loaded);
                of_b = self.of_b(run, &origin, loaded);
            }
            step.accumulate_scaled(sums, &column(&factors, block + blocks - loaded, run));
        }
    }

    /// A's scales for the run that starts at `block`.
    fn of_a(&self, #[comptime] run: Run, origin: &Origin, block: usize) -> Tile {
        let window = self
            .a
            .window(comptime!(run.of_a), &origin.with(origin.row(), block));
        window.load_as(Format::F32).unmasked()
    }

    fn of_b(&self, #[comptime] run: Run, origin: &Origin, block: usize) -> Tile {
        let corner = origin.with(origin.column() / SCALE_BLOCK, block);
        let window = self.b.transposed().window(comptime!(run.of_b), &corner);
        window.load_as(Format::F32).unmasked()
    }
}

/// The scale of each row in block `number` of a run.
#[cube]
fn column(factors: &Tile, number: usize, #[comptime] run: Run) -> Tile {
    let lane = UNIT_POS as usize % comptime!(run.rows.workgroup().wave_size);
    let (blocks, distance) = (comptime!(run.blocks), comptime!(run.distance));
    let holder = lane - lane / distance % blocks * distance + number * distance;
    let (own, mut values) = (factors.registers(), Sequence::new());
    #[unroll]
    for register in 0..own.len() {
        values.push(plane_shuffle(own[register], holder as u32));
    }
    Tile::from_registers(comptime!(run.rows), &values)
}
