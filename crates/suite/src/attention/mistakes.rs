//! Invalid tensors must be errors. Invalid lengths or indices on the device must not cause an
//! access outside the tensors.

use anyhow::Result;
use cubecl::client::Client;
use wavetile::{
    Format::{self, Bf16, F16, F32, I32},
    TensorView,
    half::bf16,
};
use wavetile_kernels::{Attention, attention::AttentionTiling};

use crate::{
    Case, Outcome,
    case::case,
    windows::harness::{expect, refused},
};

pub(super) fn cases() -> Vec<Case> {
    vec![
        case!(attention_refuses_tensors_that_do_not_fit_together),
        case!(attention_stays_inside_its_tensors_whatever_the_device_says),
    ]
}

fn attention_refuses_tensors_that_do_not_fit_together(client: &Client) -> Result<Outcome> {
    let tensor = |format: Format, lengths: &[usize]| TensorView::empty(client, format, lengths);
    let (q, k) = (tensor(Bf16, &[2, 4, 3, 64])?, tensor(Bf16, &[2, 2, 9, 64])?);
    let (result, usual) = (tensor(Bf16, &[2, 4, 3, 64])?, || Attention::new(&q, &k, &k));
    let with_keys =
        |format, lengths: &[usize]| tensor(format, lengths).map(|it| Attention::new(&q, &it, &it));
    let (two, three) = (tensor(I32, &[2])?, tensor(I32, &[3])?);
    let tiling = AttentionTiling {
        queries: 16,
        keys: 32,
        waves: 1,
        stages: 2,
    };
    for (attention, cause) in [
        (with_keys(F16, &[2, 2, 9, 64])?, "keys has the format f16"),
        (
            with_keys(Bf16, &[2, 9, 2, 64])?,
            "check the order of the axes",
        ),
        (with_keys(Bf16, &[2, 2, 9, 32])?, "needs [2, 2, 9, 64]"),
        (with_keys(Bf16, &[3, 2, 9, 64])?, "needs [2, 2, 9, 64]"),
        (
            with_keys(Bf16, &[2, 9, 64])?,
            "[batch, heads, length, depth]",
        ),
        (
            Attention::new(&q, &k, &k.slice(2, 0..8)?),
            "tensor of values",
        ),
        (usual().packed_queries(&three), "[tokens, heads, depth]"),
        (
            usual().key_lengths(&three),
            "key lengths has the lengths [3]",
        ),
        (
            usual().key_lengths(&tensor(F32, &[2])?),
            "has the format f32",
        ),
        (
            usual().paged(&two, &two).packed_keys(&three),
            "both packed and paged",
        ),
        (
            with_keys(Bf16, &[5, 16, 2, 64])?.paged(&two, &two),
            "page table",
        ),
        (
            usual().cache_scales(&tensor(F32, &[4])?, &tensor(F32, &[1])?),
            "needs [2]",
        ),
        (
            usual().log_sum_exp(&tensor(F32, &[2, 3, 4])?),
            "needs [2, 4, 3]",
        ),
        (usual().scale(f32::NAN), "must be finite"),
        (
            usual().tiled(AttentionTiling {
                stages: 0,
                ..tiling
            }),
            "stages",
        ),
        (
            usual().tiled(AttentionTiling { waves: 0, ..tiling }),
            "waves",
        ),
        (
            usual().tiled(AttentionTiling { keys: 0, ..tiling }),
            "multiple of",
        ),
        (
            usual().with_workspace(&k.slice(3, 0..8)?),
            "lend a dense tensor",
        ),
    ] {
        refused(attention.launch(client, &result), cause)?;
    }
    refused(usual().launch(client, &q), "overlaps")?;
    refused(usual().launch(client, &k), "the result has the lengths")?;
    let deep = tensor(Bf16, &[1, 1, 1, 264])?;
    refused(
        Attention::new(&deep, &deep, &deep).launch(client, &tensor(Bf16, &[1, 1, 1, 264])?),
        "not 264",
    )?;
    Ok(Outcome::Passed)
}

/// With many heads, Hopper takes the kernel with tensor copies.
fn attention_stays_inside_its_tensors_whatever_the_device_says(client: &Client) -> Result<Outcome> {
    check_wrong_numbers(client, 1)?;
    check_wrong_numbers(client, 72)?;
    Ok(Outcome::Passed)
}

/// The keys are zeros, so a query gives the mean of the values that it sees. Page `n` holds `n + 1`.
fn check_wrong_numbers(client: &Client, heads: usize) -> Result<()> {
    const PAGE: usize = 16 * 64;
    let filled = |lengths: &[usize], value: fn(usize) -> f32| {
        let values = (0..lengths.iter().product()).map(|it| bf16::from_f32(value(it)));
        TensorView::from_slice(client, &Vec::from_iter(values), lengths)
    };
    let (q, result) = (
        filled(&[6, heads, 64], |_| 1.0)?,
        filled(&[6, heads, 64], |_| -1.0)?,
    );
    let k = filled(&[3, 16, 1, 64], |_| 0.0)?;
    let v = filled(&[3, 16, 1, 64], |it| (it / PAGE + 1) as f32)?;
    let sequences: [([i64; 2], i64, f32); 6] = [
        ([2, 0], 32, 2.0),
        ([1, -1], 32, 1.0),
        ([3, 2], i64::MAX, 1.5),
        ([(1 << 28) + 1, 1 << 32], 32, 0.0),
        ([0, 1], -5, 0.0),
        ([1, 0], 1, 2.0),
    ];
    let table = TensorView::from_slice(client, sequences.map(|it| it.0).as_flattened(), &[6, 2])?;
    let lengths = TensorView::from_slice(client, &sequences.map(|it| it.1), &[6])?;
    let paged = Attention::new(&q, &k, &v).paged(&table, &lengths);
    let run = |offsets: [i32; 7]| -> Result<Vec<f32>> {
        let offsets = TensorView::from_slice(client, &offsets, &[7])?;
        paged
            .clone()
            .packed_queries(&offsets)
            .launch(client, &result)?;
        Ok(result.to_vec(client)?)
    };
    for offsets in [
        [-1; 7],
        [i32::MAX; 7],
        [6, 5, 4, 3, 2, 1, 0],
        [i32::MIN, 0, 0, -7, 9, 9, 3],
    ] {
        expect(&run(offsets)?, &vec![-1.0; 6 * heads * 64])?;
    }
    let means = sequences.map(|it| vec![it.2; heads * 64]);
    expect(&run([0, 1, 2, 3, 4, 5, i32::MAX])?, &means.concat())
}
