//! The kernel and its launch.

use cubecl::prelude::*;
use wavetile::{
    Distribution, Error, Grid, Origin, Plan, Target, TensorView, Tile, View, Window, launch,
};

/// The number of tokens in one workgroup, and the number of its threads.
const TOKENS: usize = 4;
const THREADS: usize = 64;

/// The tensors of one step. The depth of a head is a power of two, and at least 16.
pub struct Step {
    /// `[tokens, heads, depth]`. The number of query heads is a multiple of the number of key heads.
    pub queries: TensorView,
    pub keys: TensorView,
    pub values: TensorView,
    /// For each token, its position in its sequence.
    pub positions: TensorView,
    /// For each token, its page times the page size, plus its slot in that page. A token with -1 is
    /// not cached.
    pub slots: TensorView,
    /// `[positions, depth]`: the cosines of each position's angles, and then their sines.
    pub angles: TensorView,
    /// The scale of the cached keys, and that of the values.
    pub scales: TensorView,
    pub rotated_queries: TensorView,
    /// `[pages, slots, heads, depth]`, in fp8.
    pub key_cache: TensorView,
    pub value_cache: TensorView,
}

/// An input matrix with a row for each token, and the view that receives its results.
#[derive(CubeLaunch, CubeType)]
struct Route {
    from: View,
    to: View,
}

/// The two halves of a head. Element `n` of the first is rotated together with element `n` of the second.
#[derive(CubeType)]
struct Halves {
    first: Tile,
    second: Tile,
}

#[cube]
impl Halves {
    /// Loads the `first` half of a head, and the half after it.
    fn load(first: &Window) -> Halves {
        let tile = first.load().unmasked();
        let held = tile.distribution();
        Halves {
            second: first.moved(0, comptime!(held.shape()[1])).load().unmasked(),
            first: tile,
        }
    }

    /// Rotates the head by `angles`, which hold the cosines and the sines. Stores the result times
    /// `factor`.
    fn store_rotated(&self, first: &Window, angles: &Halves, factor: f32) {
        let (cosines, sines) = (&angles.first * factor, &angles.second * factor);
        let held = cosines.distribution();
        first.store(&(&self.first * &cosines - &self.second * &sines));
        let second = first.moved(0, comptime!(held.shape()[1]));
        second.store(&(&self.second * cosines + &self.first * sines));
    }
}

/// A workgroup takes one head of the keys and the values, and the `group` heads of the queries that share it.
#[cube(launch, address_type = "dynamic")]
fn rotate_and_cache(
    q: &Route,
    k: &Route,
    v: &Route,
    angles: &View,
    positions: &View,
    slots: &View,
    scales: &View,
    grid: &Grid,
    #[comptime] group: usize,
    #[comptime] half: Distribution,
    #[comptime] whole: Distribution,
) {
    let (origin, depth) = (grid.origin(), comptime!(whole.shape()[1]));
    let first_head = origin.with(origin.row(), origin.column() * group);

    // All the loads come before the first store, so that they are in flight together.
    let values = v.from.window(whole, &origin).load();
    let keys = Halves::load(&k.from.window(half, &origin));
    let mut queries = Sequence::<Halves>::new();
    #[unroll]
    for head in 0..group {
        queries.push(Halves::load(
            &q.from.window(half, &first_head).moved(0, head * depth),
        ));
    }
    let key_slots = k.to.indexed(slots).window(half, &origin);
    let value_slots = v.to.indexed(slots).window(whole, &origin);
    let key_scale = scales.load_scalar(&Origin::at(0, 0));
    let value_scale = scales.load_scalar(&Origin::at(0, 1));
    let angles = Halves::load(
        &angles
            .indexed(positions)
            .window(half, &origin.with(origin.row(), 0)),
    );

    value_slots.store(&(values * value_scale.recip()));
    keys.store_rotated(&key_slots, &angles, key_scale.recip());
    #[unroll]
    for head in 0..group {
        let to = q.to.window(half, &first_head).moved(0, head * depth);
        queries.index(head).store_rotated(&to, &angles, 1.0);
    }
}

/// Rotates the queries and the keys, and writes the keys and the values to their slots of the cache.
pub fn rope(client: &Client, step: &Step) -> Result<(), Error> {
    let ([heads, depth], [key_heads, _]) =
        (step.queries.matrix_lengths(), step.keys.matrix_lengths());
    let mut plan = Plan::new(
        client,
        [TOKENS, depth],
        THREADS / Target::of(client)?.wave_size,
    )?;
    let mut route = |from: &TensorView, to: TensorView| {
        Ok::<_, Error>(RouteLaunch::new(
            plan.input(&from.merge(1)?)?,
            plan.output(&to.merge(1)?)?,
        ))
    };
    let q = route(&step.queries, step.rotated_queries.clone())?;
    let k = route(&step.keys, step.key_cache.merge(0)?)?;
    let v = route(&step.values, step.value_cache.merge(0)?)?;
    let [angles, positions, slots, scales] =
        [&step.angles, &step.positions, &step.slots, &step.scales].map(|it| plan.input(it));
    let grid = plan.grid(step.keys.merge(1)?.matrix_lengths())?;
    let half = Distribution::raked(plan.workgroup(), [TOKENS, depth / 2], 4)?;
    let (group, whole) = (heads / key_heads, plan.raked(8)?);
    launch!(
        plan,
        rotate_and_cache(
            q, k, v, angles?, positions?, slots?, scales?, grid, group, half, whole
        )
    )
}
