//! Rotary position embedding (RoPE) of queries and keys, with a write to a paged fp8 cache. It gathers
//! each token's angles by its position, and scatters its key and value by its slot.
//!
//! Run it with `cargo run -p wavetile-kernels --example rope`.

mod kernel;
#[path = "../random/mod.rs"]
mod random;

use cubecl::client::Client;
use wavetile::{Format, TensorView};

use random::{Result, random};

const TOKENS: usize = 21;
const DEPTH: usize = 64;
const PAGES: [usize; 4] = [4, 16, 2, DEPTH];
const SCALES: [f32; 2] = [0.02, 0.05];

fn angle(position: i32, pair: usize) -> f64 {
    f64::from(position) * 1e4_f64.powf(-2.0 * pair as f64 / DEPTH as f64)
}

/// The heads of one token, each rotated for `position`.
fn rotated(heads: &[f64], position: i32) -> Vec<f64> {
    let element = |at: usize| {
        let (sine, cosine) = angle(position, at % (DEPTH / 2)).sin_cos();
        match at % DEPTH < DEPTH / 2 {
            true => heads[at] * cosine - heads[at + DEPTH / 2] * sine,
            false => heads[at] * cosine + heads[at - DEPTH / 2] * sine,
        }
    };
    (0..heads.len()).map(element).collect()
}

/// Checks that `found` times `scale` is `expected`, within the rounding of a format with this many
/// significant `bits`.
fn check(found: &[f32], scale: f32, expected: &[f64], bits: i32) {
    assert_eq!(found.len(), expected.len());
    for (&found, expected) in found.iter().zip(expected) {
        let error = (f64::from(found * scale) - expected).abs();
        assert!(
            error <= expected.abs() * 0.5_f64.powi(bits) + 1e-4,
            "{found} for {expected}"
        );
    }
}

fn run(client: &Client) -> Result<()> {
    let (queries, q) = random(client, &[TOKENS, 6, DEPTH], 1)?;
    let (keys, k) = random(client, &[TOKENS, 2, DEPTH], 2)?;
    let (values, v) = random(client, &[TOKENS, 2, DEPTH], 3)?;
    let positions = Vec::from_iter((0..TOKENS as i32).map(|token| token * 7 % 50));
    // The first token's slot is -1, so that token is not cached.
    let slots = Vec::from_iter((0..TOKENS as i64).map(|token| token * 11 % 64 - 1));
    let angles = (0..50).flat_map(|position| {
        let pairs = move |function: fn(f64) -> f64| {
            (0..DEPTH / 2).map(move |it| function(angle(position, it)) as f32)
        };
        pairs(f64::cos).chain(pairs(f64::sin))
    });
    let zeros = vec![0_u8; PAGES.iter().product()];
    let cache = || TensorView::from_slice(client, &zeros, &PAGES)?.with_format(Format::E4m3);
    let step = kernel::Step {
        queries,
        keys,
        values,
        positions: TensorView::from_slice(client, &positions, &[TOKENS])?,
        slots: TensorView::from_slice(client, &slots, &[TOKENS])?,
        angles: TensorView::from_slice(client, &Vec::from_iter(angles), &[50, DEPTH])?,
        scales: TensorView::from_slice(client, &SCALES, &[2])?,
        rotated_queries: TensorView::empty(client, Format::Bf16, &[TOKENS, 6, DEPTH])?,
        key_cache: cache()?,
        value_cache: cache()?,
    };
    kernel::rope(client, &step)?;

    let expected =
        (q.chunks(6 * DEPTH).zip(&positions)).flat_map(|(heads, &at)| rotated(heads, at));
    check(
        &step.rotated_queries.to_vec(client)?,
        1.0,
        &Vec::from_iter(expected),
        8,
    );
    let [mut cached_keys, mut cached_values] = [(); 2].map(|()| vec![0.0; zeros.len()]);
    for token in 1..TOKENS {
        let [from, to] =
            [token, slots[token] as usize].map(|row| row * 2 * DEPTH..(row + 1) * 2 * DEPTH);
        cached_keys[to.clone()].copy_from_slice(&rotated(&k[from.clone()], positions[token]));
        cached_values[to].copy_from_slice(&v[from]);
    }
    check(&step.key_cache.to_vec(client)?, SCALES[0], &cached_keys, 4);
    check(
        &step.value_cache.to_vec(client)?,
        SCALES[1],
        &cached_values,
        4,
    );
    Ok(())
}

fn main() {
    wavetile_emu::on_both_wave_sizes(|client| {
        run(client).unwrap();
        println!("  the queries and the cache match the host");
    });
}
