//! Cases for the ready attention.

pub mod exact;
mod layer;
mod mistakes;
mod setup;

use std::ops::Range;

use anyhow::Result;
use cubecl::client::Client;
use wavetile::Format::{Bf16, E4m3, E4m3Fnuz, E5m2, E5m2Fnuz, F16};
use wavetile_kernels::attention::AttentionTiling;

use crate::{Case, Outcome, case::case};
use setup::{Keys, Setup};

const CAUSAL: [usize; 2] = [usize::MAX, 0];

pub(crate) fn cases() -> Vec<Case> {
    let mut cases = vec![
        case!(quick dense_attention_is_causal_from_the_last_key),
        case!(packed_attention_takes_uneven_sequences_a_window_and_a_function),
        case!(paged_attention_splits_an_fp8_cache_and_ignores_unused_slots),
        case!(paged_attention_of_many_queries_ignores_unused_slots),
        case!(attention_takes_scores_of_any_magnitude),
    ];
    cases.extend(mistakes::cases());
    cases.extend(layer::cases());
    cases
}

fn dense_attention_is_causal_from_the_last_key(client: &Client) -> Result<Outcome> {
    // With more queries than keys, the first queries see no key.
    for lengths in [[150, 203], [150, 70]] {
        let setup = Setup {
            depths: [128; 2],
            sequences: vec![lengths],
            window: CAUSAL,
            ..Setup::default()
        };
        setup.check(client)?;
    }
    Ok(Outcome::Passed)
}

fn packed_attention_takes_uneven_sequences_a_window_and_a_function(
    client: &Client,
) -> Result<Outcome> {
    let setup = Setup {
        format: F16,
        cache: F16,
        heads: [6, 2],
        depths: [40, 56],
        sequences: vec![[30, 90], [0, 5], [1, 1], [7, 0], [25, 11]],
        packs_queries: true,
        keys: Keys::Packed,
        window: [37, 2],
        has_slopes: true,
        ..Setup::default()
    };
    setup.check(client)?;
    Ok(Outcome::Passed)
}

fn paged_attention_splits_an_fp8_cache_and_ignores_unused_slots(
    client: &Client,
) -> Result<Outcome> {
    let setup = Setup {
        cache: E4m3Fnuz,
        heads: [4, 1],
        sequences: vec![[1, 400], [1, 0], [1, 21]],
        keys: Keys::Paged(16),
        splits: true,
        ..Setup::default()
    };
    setup.check(client)?;
    Ok(Outcome::Passed)
}

/// On Hopper, tensor copies load whole pages, including the NaNs in their unused slots.
fn paged_attention_of_many_queries_ignores_unused_slots(client: &Client) -> Result<Outcome> {
    let setup = Setup {
        heads: [4, 1],
        sequences: vec![[50, 291], [1, 17], [0, 3], [40, 0], [35, 35]],
        packs_queries: true,
        keys: Keys::Paged(16),
        window: [150, 0],
        ..Setup::default()
    };
    setup.check(client)?;
    Ok(Outcome::Passed)
}

/// With the first scale, the rows' maxima lie on both sides of 2^28, where the softmax changes its method.
fn attention_takes_scores_of_any_magnitude(client: &Client) -> Result<Outcome> {
    for scale in [7e6, 1e12, -1e20, 1e36] {
        let setup = Setup {
            format: F16,
            cache: F16,
            heads: [1, 1],
            sequences: vec![[70, 200]],
            window: CAUSAL,
            scale: Some(scale),
            ..Setup::default()
        };
        setup.check(client)?;
    }
    Ok(Outcome::Passed)
}

/// Checks a causal attention of three tiles for each head, with a `tiling` for a depth of 64.
pub fn check_causal(client: &Client, tiling: AttentionTiling) -> Result<()> {
    let setup = Setup {
        sequences: vec![[2 * tiling.queries + 9, 2 * tiling.queries + 150]],
        heads: [3, 1],
        window: CAUSAL,
        tiling: Some(tiling),
        ..Setup::default()
    };
    setup.check(client)
}

/// Checks one attention with random formats, layouts, lengths and masks for each of the `seeds`.
/// Nearly every seed compiles a separate kernel.
pub fn check_random(client: &Client, seeds: Range<u64>) -> Result<()> {
    seeds
        .into_iter()
        .try_for_each(|seed| random(seed).check(client))
}

fn random(seed: u64) -> Setup {
    fn one_of<T: Copy>(rng: &mut fastrand::Rng, items: &[T]) -> T {
        items[rng.usize(..items.len())]
    }
    let rng = &mut fastrand::Rng::with_seed(seed);
    // Every third seed suits Hopper's tensor copies, and every fourth splits its keys among
    // workgroups.
    let (suits_copies, splits) = (seed.is_multiple_of(3), seed.is_multiple_of(4));
    let format = one_of(rng, &[F16, Bf16]);
    let page = match suits_copies {
        true => one_of(rng, &[32, 48, 256]),
        false => rng.usize(1..40),
    };
    let layouts = [
        Keys::Dense,
        Keys::Cut,
        Keys::Packed,
        Keys::Paged(16),
        Keys::Paged(page),
    ];
    let (keys, packs_queries) = (one_of(rng, &layouts), rng.bool());
    let group = match suits_copies && !packs_queries {
        true => 1,
        false => one_of(rng, &[1, 2, 3, 7]),
    };
    let (fewest, most) = match suits_copies {
        true => (64 / group + 1, 300 / group),
        false => (1, one_of(rng, &[3, 20, 140])),
    };
    let mut lengths = || {
        [
            rng.usize(fewest..most),
            rng.usize(..200) + 600 * usize::from(splits),
        ]
    };
    let first = lengths();
    let sequences = Vec::from_iter((0..if splits { 1 } else { 1 + seed / 3 % 3 }).map(|_| {
        let own = lengths();
        [
            if packs_queries { own[0] } else { first[0] },
            if keys == Keys::Dense {
                first[1]
            } else {
                own[1]
            },
        ]
    }));
    let depths = [64, 128, 8 * rng.usize(1..=32), rng.usize(1..100)];
    let (depth, key_heads) = (
        one_of(rng, &depths),
        if splits { 1 } else { rng.usize(1..3) },
    );
    let (before, after) = (
        rng.usize(..100) + 600 * usize::from(splits),
        rng.usize(..50),
    );
    Setup {
        format,
        cache: if suits_copies || rng.bool() {
            format
        } else {
            one_of(rng, &[E4m3, E5m2, E4m3Fnuz, E5m2Fnuz])
        },
        heads: [key_heads * group, key_heads],
        depths: [depth, one_of(rng, &[depth, depth, 64])],
        sequences,
        packs_queries,
        keys,
        window: one_of(
            rng,
            &[[usize::MAX; 2], CAUSAL, [before, 0], [before, after]],
        ),
        scale: one_of(rng, &[None, None, Some(0.3), Some(-0.1), Some(0.0)]),
        has_slopes: rng.u8(..4) == 0,
        transposes_values: rng.u8(..4) == 0,
        splits,
        tiling: None,
        seed,
    }
}
