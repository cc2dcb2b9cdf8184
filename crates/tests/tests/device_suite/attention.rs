//! Attention on emulators: many random problems, and the paths that need an emulator's settings.

use anyhow::{Result, ensure};
use cubecl::prelude::*;
use libtest_mimic::Trial;
use wavetile::{Arch, Format, Plan, TensorView, View, half::f16, isa::in_turns, launch, produce};
use wavetile_emu::Emulator;
use wavetile_kernels::{
    Attention,
    attention::{AttentionTiling, Pair, ScoreFunction, ScoreFunctionExpand},
};
use wavetile_suite::attention::{check_causal, check_random};

pub fn trials() -> Vec<Trial> {
    crate::trials![
        random_attentions_are_right_on_amd,
        random_attentions_are_right_on_nvidia,
        causal_tiles_are_each_taken_once_in_every_order,
        a_finite_mask_of_any_size_hides_its_keys,
        equal_scores_of_any_magnitude_share_the_weight,
        a_sequence_has_the_same_bits_whatever_the_next_one_holds,
        turns_that_would_hang_a_gpu_are_reported,
    ]
}

/// The suite has only a few of these, since CI also compiles each of its kernels for AMD.
fn random_attentions_are_right_on_amd() -> Result<()> {
    for (arch, seeds) in [
        (Arch::Gfx942, 0..10),
        (Arch::Gfx1201, 10..20),
        (Arch::Gfx950, 20..28),
        (Arch::Gfx1100, 28..32),
    ] {
        check_random(&Emulator::new(arch).client(), seeds)?;
    }
    Ok(())
}

fn random_attentions_are_right_on_nvidia() -> Result<()> {
    check_random(&Emulator::new(Arch::Sm80).client(), 32..36)?;
    check_random(&Emulator::new(Arch::Sm90).client(), 36..54)?;
    // On one CU, a persistent workgroup takes every tile, in pairs if the mask is causal.
    let hopper = Emulator::new(Arch::Sm90).compute_units(1).client();
    (57..100)
        .step_by(6)
        .try_for_each(|seed| check_random(&hopper, seed..seed + 1))
}

/// These numbers of CUs select the three schedules: tiles in pairs, tiles ordered by length, and one
/// workgroup for each tile.
fn causal_tiles_are_each_taken_once_in_every_order() -> Result<()> {
    for (queries, stages) in [(64, 2), (128, 2), (192, 3)] {
        let tiling = AttentionTiling {
            queries,
            keys: 128,
            waves: queries / 16,
            stages,
        };
        for units in [1, 4, 132] {
            check_causal(
                &Emulator::new(Arch::Sm90).compute_units(units).client(),
                tiling,
            )?;
        }
    }
    Ok(())
}

/// An attention of `queries` queries and `keys` keys whose dot products are all 64, and its result. The
/// value of key `n` is `n`.
fn even_attention(client: &Client, queries: usize, keys: usize) -> Result<(Attention, TensorView)> {
    let tensor = |rows: usize, value: fn(usize) -> f32| {
        let values = Vec::from_iter((0..rows * 64).map(|it| f16::from_f32(value(it / 64))));
        TensorView::from_slice(client, &values, &[1, 1, rows, 64])
    };
    let (q, k) = (tensor(queries, |_| 1.0)?, tensor(keys, |_| 1.0)?);
    let result = TensorView::empty(client, Format::F32, &[1, 1, queries, 64])?;
    Ok((
        Attention::new(&q, &k, &tensor(keys, |it| it as f32)?),
        result,
    ))
}

/// On Hopper, the tile that holds the first sequence's 70 queries also holds those of the second.
fn a_sequence_has_the_same_bits_whatever_the_next_one_holds() -> Result<()> {
    let client = Emulator::new(Arch::Sm90).client();
    let tensor = |seed, lengths: &[usize], scale: &dyn Fn(usize) -> f32| {
        let mut rng = fastrand::Rng::with_seed(seed);
        let value = |it| f16::from_f32((2.0 * rng.f32() - 1.0) * scale(it / 64));
        let values = Vec::from_iter((0..lengths.iter().product()).map(value));
        TensorView::from_slice(&client, &values, lengths)
    };
    let (k, v) = (
        tensor(1, &[2, 1, 600, 64], &|_| 1.0)?,
        tensor(2, &[2, 1, 600, 64], &|_| 1.0)?,
    );
    let offsets = TensorView::from_slice(&client, &[0, 70, 140], &[3])?;
    let first_sequence = |next: f32| -> Result<Vec<f32>> {
        let q = tensor(3, &[140, 1, 64], &|row| if row < 70 { 1.0 } else { next })?;
        let result = TensorView::empty(&client, Format::F32, &[140, 1, 64])?;
        (Attention::new(&q, &k, &v).packed_queries(&offsets)).launch(&client, &result)?;
        Ok(result.to_vec(&client)?[..70 * 64].into())
    };
    ensure!(
        first_sequence(0.0)? == first_sequence(100.0)?,
        "its bits differ"
    );
    Ok(())
}

/// Adds `bias` to the scores of the keys before `end`.
#[derive(CubeLaunch, CubeType)]
struct Mask {
    bias: f32,
    end: usize,
}

#[cube]
impl ScoreFunction for Mask {
    fn apply(&self, score: f32, pair: &Pair) -> f32 {
        score + select(pair.key < self.end, self.bias, 0.0)
    }
}

fn a_finite_mask_of_any_size_hides_its_keys() -> Result<()> {
    for (arch, queries) in [(Arch::Gfx942, 1), (Arch::Sm90, 65)] {
        let client = Emulator::new(arch).client();
        let (attention, result) = even_attention(&client, queries, 300)?;
        for bias in [-1e4, -1e9, -1e12, -1e30, f32::MIN] {
            // Adding the same bias to every key changes nothing, apart from the weights' rounding to f16.
            for (end, mean) in [(200, 249.5), (300, 149.5)] {
                attention
                    .launch_with::<Mask>(&client, &result, |_| Ok(MaskLaunch::new(bias, end)))?;
                let found = result.to_vec::<f32>(&client)?;
                let wrong = found
                    .iter()
                    .find(|it| it.is_nan() || (*it - mean).abs() > mean / 2048.0);
                ensure!(
                    wrong.is_none(),
                    "{bias:e} up to {end} gives {wrong:?} on {arch}"
                );
            }
        }
    }
    Ok(())
}

/// With a workspace, the last split has fewer keys than the others, so it must weigh less.
fn equal_scores_of_any_magnitude_share_the_weight() -> Result<()> {
    let client = Emulator::new(Arch::Gfx1201).client();
    let (whole, result) = even_attention(&client, 1, 650)?;
    let bytes = whole.workspace_bytes(&client, &result)?;
    ensure!(bytes > 0, "the keys are not split");
    let workspace = TensorView::empty(&client, Format::U8, &[bytes])?;
    for attention in [whole.clone(), whole.with_workspace(&workspace)] {
        for power in (6..12).chain([20, 43]) {
            for scale in [1.0, -1.0].map(|sign| sign * 7.0_f32.powi(power)) {
                attention.clone().scale(scale).launch(&client, &result)?;
                let found = result.to_vec::<f32>(&client)?[0];
                ensure!(
                    (found - 324.5).abs() < 0.2,
                    "a scale of {scale:e} gives {found}"
                );
            }
        }
    }
    Ok(())
}

#[cube(launch, address_type = "dynamic")]
fn take_turns(_output: &mut View, #[comptime] mistake: usize) {
    produce(|| {});
    if comptime!(mistake != 1) || UNIT_POS < 128 {
        in_turns(|| {
            if comptime!(mistake == 2) {
                sync_cube();
            } else if comptime!(mistake == 3) {
                in_turns(|| {});
            }
        });
    }
}

fn turns_that_would_hang_a_gpu_are_reported() -> Result<()> {
    let causes = [
        None,
        Some("only part of a"),
        Some("a barrier inside"),
        Some("before the last turn"),
    ];
    for (mistake, cause) in causes.into_iter().enumerate() {
        let emulator = Emulator::new(Arch::Sm90);
        let client = emulator.client();
        let mut plan = Plan::new(&client, [1, 1], 8)?.with_producers(1, [1; 2])?;
        let output = plan.output(&TensorView::from_slice(&client, &[0.0_f32], &[1])?)?;
        plan.grid([1, 1])?;
        launch!(plan, take_turns(output, mistake))?;
        let report = emulator.take_reports().pop().map(|it| it.to_string());
        let is_right = cause.map_or(report.is_none(), |it| {
            report.as_ref().is_some_and(|report| report.contains(it))
        });
        ensure!(is_right, "mistake {mistake} gave {report:?}");
    }
    Ok(())
}
