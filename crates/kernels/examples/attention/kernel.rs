//! The kernel and its launch.

use std::f32::consts::LOG2_E;

use cubecl::prelude::*;
use wavetile::{
    Axis, Distribution, Error, Grid, Operand, Origin, Plan, Product, Reduction, TensorView, Tile,
    View,
    isa::{await_copies, commit_copies},
    launch, sync_operands,
};

/// One input (the queries, the keys or the values), the LDS for one tile of it, and the
/// distribution that copies that tile.
#[derive(CubeLaunch, CubeType)]
struct Input {
    all: View,
    tile: View,
    #[cube(comptime)]
    copier: Distribution,
}

#[derive(CubeLaunch, CubeType)]
struct Inputs {
    q: Input,
    k: Input,
    v: Input,
    /// The scale of the scores, times log2(e) because the kernel uses `exp2`.
    scale: f32,
    /// Query `n` sees the keys before `n + reach`.
    reach: usize,
}

/// Waits for the earlier copies, and then starts to copy the tile at `origin` to LDS.
#[cube]
fn then_fetch(input: &Input, origin: &Origin) {
    await_copies(0usize);
    sync_operands();
    let (from, to) = (&input.all, input.tile.first_window(input.copier));
    from.window(input.copier, origin).start_copy(&to).finish();
    commit_copies();
}

#[cube(launch, address_type = "dynamic")]
fn attend(it: &Inputs, output: &mut View, grid: &Grid, #[comptime] products: [Product; 2]) {
    let (first, second) = comptime!((products[0], products[1]));
    let (height, width) = comptime!((first.a().shape()[0], second.depth()));
    let (origin, keys) = (grid.origin(), it.k.all.length(Axis::Rows));
    let group = it.q.all.batch_length(1usize) / it.k.all.batch_length(1usize);
    let head = origin.with_batch(1usize, origin.batch(1usize) / group);
    then_fetch(&it.q, &origin);
    then_fetch(&it.k, &head.with(0, 0));
    let mut sums = Tile::splat(second.accumulators(), 0.0);
    let mut total = sums.reduce(Axis::Columns, Reduction::Sum);
    let mut peak = &total + f32::NEG_INFINITY;
    for step in 0..min(keys, origin.row() + height - 1 + it.reach).div_ceil(width) {
        then_fetch(&it.v, &head.with(step * width, 0));
        let mut scores = Tile::splat(first.accumulators(), 0.0);
        scores.multiply_accumulate(&it.q.tile, &it.k.tile.transposed(), first);
        then_fetch(&it.k, &head.with((step + 1) * width, 0));
        let mut scores = scores.unmasked();
        if (step + 1) * width > min(keys, origin.row() + it.reach) {
            scores = scores.map_at(&origin.with(origin.row(), step * width), |x, query, key| {
                select(key < min(keys, query + it.reach), x, f32::NEG_INFINITY)
            });
        }
        let old = peak.clone();
        peak = peak.max(scores.reduce(Axis::Columns, Reduction::Max));
        // Scaling would round a huge peak too much, and only the scores that equal it count anyway.
        let scale = peak.map(|x| select((x * it.scale).abs() < 2e8, it.scale, 1.0));
        let weights = (scores * &scale - &peak * &scale).exp2();
        let decay = ((old - &peak) * scale).exp2();
        total = &total * &decay + weights.reduce(Axis::Columns, Reduction::Sum);
        sums = &sums * decay;
        sums.multiply_accumulate(&weights, &it.v.tile, second);
    }
    await_copies(0usize);
    let window = output.window(second.accumulators(), &origin);
    window.store(&(sums * total.recip()));
}

/// Attention on `[batch, heads, length, depth]` tensors of f16 or bf16, with a depth of up to 128.
/// There must be at least as many keys as queries. The number of query heads must be a multiple of
/// the number of key heads.
pub fn attention(
    client: &Client,
    [q, k, v]: [&TensorView; 3],
    is_causal: bool,
    result: &TensorView,
) -> Result<(), Error> {
    let ([queries, depth], [keys, _]) = (q.matrix_lengths(), k.matrix_lengths());
    let (scale, depth) = (LOG2_E / (depth as f32).sqrt(), depth.next_multiple_of(64));
    let reach = 1 + if is_causal { keys - queries } else { keys };

    // `height` is the number of queries in a workgroup, and `width` the number of keys in a step.
    let (height, width, waves) = (64, 8192 / depth, 4);
    let mut plan = Plan::new(client, [height, depth], waves)?;
    let product = |shape| Product::with_shape(&plan, shape, [waves, 1], [q.format(); 2]);
    let products @ [first, second] =
        product([height, width, depth])?.chain(&product([height, depth, width])?, Operand::A)?;
    let [of_q, of_kv] =
        [height, width].map(|rows| Distribution::raked(plan.workgroup(), [rows, depth], 8));
    let (of_q, of_kv, target) = (of_q?, of_kv?, *plan.target());
    let mut input = |tensor, layout, copier| {
        Ok::<_, Error>(InputLaunch::new(
            plan.input(tensor)?,
            plan.lds(&layout)?,
            copier,
        ))
    };
    let q = input(q, first.lds_layout(&target, Operand::A, &of_q)?, of_q)?;
    // The first product's B is the transpose of the keys.
    let k_layout = first.lds_layout(&target, Operand::B, &of_kv.transposed())?;
    let k = input(k, k_layout.transposed()?, of_kv)?;
    let v = input(v, second.lds_layout(&target, Operand::B, &of_kv)?, of_kv)?;
    let (output, grid) = (
        plan.output(result)?,
        plan.grid(result.descriptor().lengths())?,
    );
    launch!(
        plan,
        attend(
            InputsLaunch::new(q, k, v, scale, reach),
            output,
            grid,
            products
        )
    )
}
