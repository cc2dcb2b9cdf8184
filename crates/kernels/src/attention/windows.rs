//! The kernel in which all the waves copy the keys and values through windows. It runs on every
//! device, and takes packed sequences, pages, fp8 and any strides.

use cubecl::prelude::*;
use wavetile::{
    Axis, Grid, Lds, Origin, PendingCopy, Tile, View,
    isa::{await_copies, commit_copies, keep_order, sync_lds},
    sync_operands,
};

use super::{
    design::{Form, Queries, in_lds},
    scores::ScoreFunction,
    sequences::Sequences,
    softmax::{Outputs, Scoring, Softmax},
    work::Work,
};

/// The keys or the values, and one scale for each of their heads.
#[derive(CubeLaunch, CubeType)]
pub struct Cache {
    all: View,
    scales: ComptimeOption<View>,
}

#[cube(launch, address_type = "dynamic")]
pub fn attend<F: ScoreFunction>(
    q: &View,
    k: &Cache,
    v: &Cache,
    sequences: &Sequences,
    scale: f32,
    scoring: &Scoring<F>,
    outputs: &Outputs,
    lds: &Lds,
    grid: &Grid,
    #[comptime] form: Form,
) {
    let (origin, rows) = (grid.origin(), q.length(Axis::Rows));
    // Under a causal mask the last tiles take longest, so they go first.
    let row = if comptime!(sequences.query_offsets.is_some()) {
        origin.row()
    } else {
        let last = rows.div_ceil(comptime!(form.queries() * form.packed)) - 1;
        last * comptime!(form.tiling.queries) - origin.row()
    };
    let tile = sequences.tile_at(&origin.with(row, 0), rows, form);
    let head = scoring.rules.key_head(&origin);
    let (keys, values) = (
        sequences.keys_of(&k.all, tile.sequence, head),
        sequences.keys_of(&v.all, tile.sequence, head),
    );
    if sequences.has(&tile) {
        let work = (scoring.rules).work(&origin, &tile, keys.length(Axis::Rows), form);
        // The sliced views load zeros for every key outside the range, whatever its slot holds.
        let source = Source {
            queries: tile.rows_of(q),
            keys: (keys.slice(Axis::Rows, work.first_key, work.end_key)).transposed(),
            values: values.slice(Axis::Rows, work.first_key, work.end_key),
            lds: lds.clone(),
            form,
        };
        let mut softmax = Softmax::new(scale * k.scale(head), form);
        let sums = source.sum::<F>(&origin.with(0, 0), &mut softmax, scoring, &work);
        let outputs = outputs.of(&tile);
        softmax.store(
            &sums,
            v.scale(head),
            &outputs,
            &origin.with(0, origin.column()),
        );
    }
}

#[cube]
impl Cache {
    fn scale(&self, head: usize) -> f32 {
        #[comptime]
        match &self.scales {
            ComptimeOption::None => 1.0f32,
            ComptimeOption::Some(scales) => scales.load_scalar(&Origin::at(0, head)),
        }
    }
}

/// The queries, the transposed keys and the values of one workgroup, and the LDS of its stages.
#[derive(CubeType)]
struct Source {
    queries: View,
    keys: View,
    values: View,
    lds: Lds,
    #[cube(comptime)]
    form: Form,
}

#[cube]
impl Source {
    /// The main loop, for the queries at `origin`. It gives the weighted sums of the values.
    fn sum<F: ScoreFunction>(
        &self,
        origin: &Origin,
        softmax: &mut Softmax,
        scoring: &Scoring<F>,
        work: &Work,
    ) -> Tile {
        let form = comptime!(self.form);
        let second = comptime!(form.products[1]);
        let stages = comptime!(form.tiling.stages);
        let lead = comptime!(stages.max(2) - 1);

        for step in 0..lead {
            let (keys, values) = self.fetch(step);
            keys.finish();
            values.finish();
        }
        let queries = Queries {
            held: self.load_queries(origin),
            lds: self.lds.clone(),
            form,
        };
        let mut sums = Tile::splat(second.accumulators(), 0.0);
        for step in 0..work.steps {
            await_copies(comptime!(lead - 1));
            if comptime!(form.is_asynchronous) {
                sync_operands();
            } else {
                sync_lds();
            }
            let (next_keys, next_values) = self.fetch(step + lead);
            // Without this, `ptxas` saves registers by delaying these loads until their values are needed.
            keep_order(&Sequence::new());
            let products = queries.start(step).finish();
            let mut scores = softmax.scores::<F>(&products, scoring, work, step);
            if work.needs_mask(step, form) {
                scores = scoring.rules.masked(&scores, work, step, form);
            }
            let weights = softmax.update(&scores.unmasked());
            let values = in_lds(&self.lds, 2usize, step, form);
            sums = (softmax
                .shrunk(&sums)
                .start_product(&weights, &values, second))
            .finish();
            if comptime!(stages == 1) {
                sync_lds();
            }
            next_keys.finish();
            next_values.finish();
        }
        await_copies(0usize);
        sums
    }

    /// Starts to copy the keys and values of `step`, as one group. Beyond the last step they are zeros.
    fn fetch(&self, step: usize) -> (PendingCopy, PendingCopy) {
        let form = comptime!(self.form);
        let (keys, values) = (
            in_lds(&self.lds, 1usize, step, form),
            in_lds(&self.lds, 2usize, step, form),
        );
        let first = step * comptime!(self.form.tiling.keys);
        let (of_keys, of_values) = (
            comptime!(self.form.copiers[1]),
            comptime!(self.form.copiers[2]),
        );
        let from_keys = self.keys.window(of_keys, &Origin::at(0, first));
        let from_values = self.values.window(of_values, &Origin::at(first, 0));
        let copies = (
            from_keys.start_copy(&keys.first_window(of_keys)),
            from_values.start_copy(&values.first_window(of_values)),
        );
        commit_copies();
        copies
    }

    /// Loads the queries at `origin`. Returns them, unless they are kept in LDS.
    fn load_queries(&self, origin: &Origin) -> ComptimeOption<Tile> {
        let form = comptime!(self.form);
        if comptime!(form.has_queries_in_lds) {
            let (copier, to) = (
                comptime!(form.copiers[0]),
                in_lds(&self.lds, 0usize, 0usize, form),
            );
            to.first_window(copier)
                .store(&self.queries.window(copier, origin).load());
            ComptimeOption::new_None()
        } else {
            let window = self.queries.window(comptime!(form.products[0].a()), origin);
            ComptimeOption::new_Some(window.load().unmasked())
        }
    }
}
