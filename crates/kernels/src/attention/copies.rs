//! The Hopper kernel, in which producer waves load the queries, keys and values by tensor copies.
//! Its workgroups are persistent, and each step's softmax overlaps the previous step's product with V.

use cubecl::{prelude::*, unexpanded};
use wavetile::{
    Axis, Distribution, Grid, Lds, Origin, PendingProduct, Ring, TensorMap, Tile, View,
    isa::in_turns, produce,
};

use super::{
    design::{Form, Queries, in_lds},
    schedule::Schedule,
    scores::ScoreFunction,
    sequences::{QueryTile, Sequences},
    softmax::{Outputs, Scoring, Softmax},
    work::{Rules, Work},
};

/// The queries, the transposed keys and the values.
#[derive(CubeLaunch, CubeType)]
pub struct Maps {
    queries: TensorMap,
    keys: TensorMap,
    values: TensorMap,
}

#[derive(CubeType)]
struct Rings {
    queries: Ring,
    keys: Ring,
    values: Ring,
    lds: Lds,
    #[cube(comptime)]
    form: Form,
    /// Whether the copies can bring keys from beyond the end of a sequence.
    #[cube(comptime)]
    cuts_keys: bool,
}

#[cube(launch, address_type = "dynamic")]
pub fn attend_by_copies<F: ScoreFunction>(
    maps: &Maps,
    sequences: &Sequences,
    schedule: &Schedule,
    scale: f32,
    scoring: &Scoring<F>,
    outputs: &Outputs,
    lds: &Lds,
    grid: &Grid,
    #[comptime] form: Form,
) {
    let (workgroup, stages) = (
        comptime!(form.products[0].a().workgroup()),
        comptime!(form.tiling.stages),
    );
    let cuts_keys = sequences.cuts_keys();
    let rings = Rings {
        queries: Ring::new(1usize, workgroup, 1usize),
        keys: Ring::new(stages, workgroup, 1usize),
        values: Ring::new(stages, workgroup, 1usize),
        lds: lds.clone(),
        form,
        cuts_keys,
    };
    produce(|| rings.fill(maps, sequences, schedule, &scoring.rules, grid));

    let mut tiles = 0usize;
    let mut done = 0usize;
    for slot in grid.tiles() {
        for turn in 0..schedule.tiles_in(&slot, form) {
            let origin = schedule.tile(&slot, turn, form);
            let (tile, _, work) = schedule.work(sequences, &scoring.rules, &origin, form);
            if sequences.has(&tile) {
                let mut softmax = Softmax::new(scale, form);
                let queries = rings.queries(sequences, &tile, tiles);
                let sums = rings.sum::<F>(&queries, &mut softmax, scoring, &work, (tiles, done));
                if sequences.is_cut(&tile, form) {
                    let corner = origin.with(0, origin.column());
                    softmax.store(&sums, 1.0, &outputs.of(&tile), &corner);
                } else {
                    let corner = origin.with(tile.mapped_row(), origin.column());
                    softmax.store(&sums, 1.0, outputs, &corner);
                }
                tiles += 1;
                done += max(work.steps, 1);
            }
        }
    }
}

/// Clears the rows of a stage from `row` on.
#[cube]
fn clear_from(stage: &View, row: usize, #[comptime] held: Distribution) {
    let beyond = stage.slice(Axis::Rows, row, comptime!(held.shape()[0]));
    beyond.first_window(held).clear();
}

/// Runs `work`, and does so [in turns](in_turns()) if `takes_turns`.
#[allow(dead_code, unused_variables, reason = "only the expanded form runs")]
fn in_turns_if<T>(takes_turns: bool, work: impl FnOnce() -> T) -> T {
    unexpanded!()
}

mod in_turns_if {
    use super::{Scope, in_turns};

    pub fn expand<T>(scope: &Scope, takes_turns: bool, work: impl FnOnce(&Scope) -> T) -> T {
        match takes_turns {
            true => in_turns::expand(scope, work),
            false => work(scope),
        }
    }
}

/// What the producer does.
#[cube]
impl Rings {
    /// Copies the operands of all the workgroup's tiles, in the order in which the consumers multiply.
    fn fill(
        &self,
        maps: &Maps,
        sequences: &Sequences,
        schedule: &Schedule,
        rules: &Rules,
        grid: &Grid,
    ) {
        let form = comptime!(self.form);
        let mut tiles = 0usize;
        let mut done = 0usize;
        for slot in grid.tiles() {
            for turn in 0..schedule.tiles_in(&slot, form) {
                let origin = schedule.tile(&slot, turn, form);
                let (tile, start, work) = schedule.work(sequences, rules, &origin, form);
                if sequences.has(&tile) {
                    let corner = origin.with(tile.mapped_row(), 0);
                    self.load(&self.queries, &maps.queries, &corner, 0usize, tiles);
                    let (keys, values) = (
                        sequences.map_of(&maps.keys, tile.sequence),
                        sequences.map_of(&maps.values, tile.sequence),
                    );
                    let head = origin
                        .with_batch(0usize, sequences.key_batch(tile.sequence))
                        .with_batch(1usize, rules.key_head(&origin));
                    let steps = max(work.steps, 1);
                    for step in 0..steps + 1 {
                        let first = start + work.key_of(step, form);
                        if step < steps {
                            self.load(&self.keys, &keys, &head.with(0, first), 1usize, done + step);
                        }
                        if step > 0 {
                            let corner = head.with(first - comptime!(form.tiling.keys), 0);
                            self.load(&self.values, &values, &corner, 2usize, done + step - 1);
                        }
                    }
                    tiles += 1;
                    done += steps;
                }
            }
        }
    }

    fn load(
        &self,
        ring: &Ring,
        map: &TensorMap,
        origin: &Origin,
        #[comptime] operand: usize,
        step: usize,
    ) {
        let form = comptime!(self.form);
        ring.reserve(step, comptime!(form.layouts[operand].bytes()));
        ring.load(step, map, origin, &in_lds(&self.lds, operand, step, form));
    }
}

/// What the consumers do.
#[cube]
impl Rings {
    /// Waits for the queries of `tile`, which is the workgroup's `count`th tile. If the queries are
    /// then loaded to registers, their LDS is released at once.
    fn queries(&self, sequences: &Sequences, tile: &QueryTile, count: usize) -> Queries {
        let form = comptime!(self.form);
        let view = in_lds(&self.lds, 0usize, count, form);
        self.queries.acquire(count);
        // All rows of a wave update their running maxima together, so another sequence's queries
        // would change the rounding.
        if sequences.is_cut(tile, form) {
            clear_from(&view, tile.rows(), comptime!(form.copiers[0]));
        }
        let held = if comptime!(form.has_queries_in_lds) {
            ComptimeOption::new_None()
        } else {
            let held = view.first_window(comptime!(form.products[0].a())).load();
            self.queries.release(count);
            ComptimeOption::new_Some(held)
        };
        Queries {
            held,
            lds: self.lds.clone(),
            form,
        }
    }

    /// The main loop, which returns the weighted sums of the values. `earlier` counts the tiles and
    /// the steps that the workgroup has finished before this tile.
    fn sum<F: ScoreFunction>(
        &self,
        queries: &Queries,
        softmax: &mut Softmax,
        scoring: &Scoring<F>,
        work: &Work,
        earlier: (usize, usize),
    ) -> Tile {
        let (form, second) = (comptime!(self.form), comptime!(self.form.products[1]));
        let format = comptime!(form.layouts[0].format());
        // Two warpgroups are fastest taking turns at the softmax, and three at the first product.
        let softmax_takes_turns = comptime!(form.tiling.waves <= 8);
        let (tiles, done) = earlier;
        let steps = max(work.steps, 1);

        self.keys.acquire(done);
        let products = self.finish(&queries.start(done), tiles, done, steps == 1);
        let scores = softmax.scores::<F>(&products, scoring, work, 0usize);
        let masked = scoring.rules.masked(&scores, work, 0usize, form);
        let mut weights =
            in_turns_if(softmax_takes_turns, || softmax.update(&masked)).convert(format);
        let mut sums = Tile::splat(second.accumulators(), 0.0);
        if steps > 1 {
            self.keys.acquire(done + 1);
        }
        // `ptxas` moves the wait for a product up to the nearest branch. Work that should overlap a
        // product is therefore put inside a branch, or before the wait for the next operand.
        for step in 1..steps {
            let (count, is_last) = (done + step, step + 1 == steps);
            let (products, shrunk) = in_turns_if(comptime!(!softmax_takes_turns), || {
                let pending = queries.start(count);
                let shrunk = softmax.shrunk(&sums);
                self.values.acquire(count - 1);
                (self.finish(&pending, tiles, count, is_last), shrunk)
            });
            let values = in_lds(&self.lds, 2usize, count - 1, form);
            let pending = shrunk.start_product(&weights.unmasked(), &values, second);
            let scores = softmax.scores::<F>(&products, scoring, work, step);
            // Each branch has its own softmax, because `ptxas` would copy the scores where the
            // branches join.
            let next = in_turns_if(softmax_takes_turns, || {
                if work.needs_mask(step, form) {
                    softmax.update(&scoring.rules.masked(&scores, work, step, form))
                } else {
                    softmax.update(&scores)
                }
            });
            if step + 1 < steps {
                self.keys.acquire(count + 1);
            }
            sums = pending.finish();
            self.values.release(count - 1);
            weights = next.convert(format);
        }

        let last = done + steps - 1;
        sums = softmax.shrunk(&sums);
        self.values.acquire(last);
        let values = in_lds(&self.lds, 2usize, last, form);
        if comptime!(self.cuts_keys) {
            // Values beyond the sequence have a weight of zero, but zero times NaN would still be NaN.
            let own = (work.lengths.keys).saturating_sub(work.key_of(steps - 1, form));
            if own < comptime!(form.tiling.keys) {
                clear_from(&values, own, comptime!(form.copiers[2]));
            }
        }
        sums.multiply_accumulate(&weights.unmasked(), &values, second);
        self.values.release(last);
        sums
    }

    /// Waits for the product of tile number `tile` with the keys of `step`. `is_last` marks the
    /// tile's last step.
    fn finish(&self, pending: &PendingProduct, tile: usize, step: usize, is_last: bool) -> Tile {
        let products = pending.finish();
        self.keys.release(step);
        if comptime!(self.form.has_queries_in_lds) && is_last {
            self.queries.release(tile);
        }
        products
    }
}
