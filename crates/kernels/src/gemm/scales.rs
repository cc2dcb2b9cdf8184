//! The main loop of a GEMM whose operands have a scale for each block of K.
//!
//! Several lanes hold accumulators of the same row of a tile. With an asynchronous product, each of
//! those lanes loads the row's scale for a different block of K. One load thus serves a *run* of
//! consecutive blocks, and a shuffle then gives each block's scale to all the lanes. The next run
//! is loaded while the current one is used, so no product waits for its scales.

use cubecl::prelude::*;
use wavetile::{
    Axis, Digit, Distribution, Format, Origin, PipelineTile, Tile, View, Window, isa::keep_order,
};

use super::SCALE_BLOCK;

/// The scales of A's 1x128 blocks, if it has any, and of B's 128x128 blocks.
#[derive(CubeLaunch, CubeType)]
pub(super) struct BlockScales {
    a: ComptimeOption<View>,
    b: View,
    /// The indices of the rows of A's scales, if A is gathered.
    indices: ComptimeOption<View>,
}

/// Which lanes hold which scales of a run.
#[derive(Clone, Copy, Debug)]
struct Run {
    /// The blocks in a run. `distance` is the distance between two lanes that hold consecutive blocks.
    blocks: usize,
    distance: usize,
    /// One value for each of the tile's rows.
    rows: Distribution,
    /// One value for each row and block. `of_b` has one value for each block.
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
    /// Adds all the steps of `tile` to `sums`. Each half of the tile lies within one block of B's columns.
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

    /// Loads the scales at each step. With the operands in registers, holding two runs of scales
    /// would lower the occupancy.
    fn step_by_step(&self, sums: &mut Tile, tile: &PipelineTile) {
        let (held, origin) = (self.scaled(tile), tile.origin());
        let (run, halves) = (comptime!(Run::of_one_block(held)), tile.halves());
        let gathered = self.gathered(run, &origin);
        for step in tile.steps() {
            let block = step.start() / SCALE_BLOCK;
            let of_a = self.of_a(&gathered, run, &origin, block);
            let factors = &of_a * &self.of_b(run, &origin, block, false);
            if comptime!(halves == 1) {
                step.accumulate_scaled(sums, &factors);
            } else {
                let of_up = &of_a * &self.of_b(run, &origin, block, true);
                step.accumulate_scaled(sums, &side_by_side(&factors, &of_up, held));
            }
        }
    }

    fn in_runs(&self, sums: &mut Tile, tile: &PipelineTile) {
        let (held, halves) = (self.scaled(tile), tile.halves());
        let (run, origin) = (comptime!(Run::new(held)), tile.origin());
        let (blocks, is_gated) = (comptime!(run.blocks), comptime!(halves > 1));
        let gathered = self.gathered(run, &origin);
        let mut loaded = tile.start() / SCALE_BLOCK;
        let mut of_a = self.of_a(&gathered, run, &origin, loaded);
        let mut of_b = self.of_b(run, &origin, loaded, false);
        let mut of_up = if is_gated {
            self.of_b(run, &origin, loaded, true)
        } else {
            of_b.clone()
        };
        let mut factors = Tile::splat(comptime!(run.of_a), 0.0);
        let mut up_factors = factors.clone();
        for step in tile.steps() {
            let block = step.start() / SCALE_BLOCK;
            if block == loaded {
                factors = &of_a * &of_b;
                // Without this, the next loads go to other registers, and the moves out of those
                // registers wait for the loads.
                keep_order(&factors.registers());
                if is_gated {
                    up_factors = &of_a * &of_up;
                    keep_order(&up_factors.registers());
                    of_up = self.of_b(run, &origin, loaded + blocks, true);
                }
                loaded += blocks;
                of_a = self.of_a(&gathered, run, &origin, loaded);
                of_b = self.of_b(run, &origin, loaded, false);
            }
            let number = block + blocks - loaded;
            let scales = column(&factors, number, run);
            if is_gated {
                let both = side_by_side(&scales, &column(&up_factors, number, run), held);
                step.accumulate_scaled(sums, &both);
            } else {
                step.accumulate_scaled(sums, &scales);
            }
        }
    }

    /// The distribution of the tile's sums, or of one row of them if all rows have the same scales.
    fn scaled(&self, tile: &PipelineTile) -> comptime_type!(Distribution) {
        let held = tile.accumulators();
        comptime!(match self.a.is_some() {
            true => held,
            false => held.reduced(Axis::Rows),
        })
    }

    /// If A's scales are gathered, the window of the first run. It loads the indices once for the tile.
    fn gathered(&self, #[comptime] run: Run, origin: &Origin) -> ComptimeOption<Window> {
        #[comptime]
        match &self.indices {
            ComptimeOption::Some(indices) => {
                let rows = self.a.as_ref().unwrap().indexed(indices);
                let corner = origin.with(origin.row(), 0);
                ComptimeOption::new_Some(rows.window(comptime!(run.of_a), &corner))
            }
            ComptimeOption::None => ComptimeOption::new_None(),
        }
    }

    /// A's scales for the run that starts at `block`.
    fn of_a(
        &self,
        gathered: &ComptimeOption<Window>,
        #[comptime] run: Run,
        origin: &Origin,
        block: usize,
    ) -> Tile {
        if comptime!(self.a.is_none()) {
            Tile::splat(comptime!(run.of_a), 1.0)
        } else {
            #[comptime]
            let window = match gathered {
                ComptimeOption::Some(first) => first.moved(0, block),
                ComptimeOption::None => {
                    let corner = origin.with(origin.row(), block);
                    self.a
                        .as_ref()
                        .unwrap()
                        .window(comptime!(run.of_a), &corner)
                }
            };
            window.load_as(Format::F32).unmasked()
        }
    }

    /// B's scales for the run that starts at `block`. With `is_up`, they are those of the second
    /// half of a gated B.
    fn of_b(
        &self,
        #[comptime] run: Run,
        origin: &Origin,
        block: usize,
        #[comptime] is_up: bool,
    ) -> Tile {
        let column = if is_up {
            origin.column() / SCALE_BLOCK + self.b.length(Axis::Columns) / 2
        } else {
            origin.column() / SCALE_BLOCK
        };
        let window = self
            .b
            .transposed()
            .window(comptime!(run.of_b), &origin.with(column, block));
        window.load_as(Format::F32).unmasked()
    }
}

/// Joins the row scales of the `gate` and of `up` into one tile, for gated accumulators of the
/// distribution `held`.
#[cube]
fn side_by_side(gate: &Tile, up: &Tile, #[comptime] held: Distribution) -> Tile {
    let halves = comptime!(
        held.per_block([1, held.shape()[1] / 2])
            .expect("a lane's columns repeat in both halves")
    );
    Tile::coordinates(halves, Axis::Columns, &Origin::at(0, 0)).select(up, gate)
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
