//! Likely mistakes with groups, gates and scattered outputs.

use anyhow::Result;
use cubecl::client::Client;
use wavetile::{
    Activation::Silu,
    Axis, EpilogueSpec, Format,
    Format::{Bf16, E4m3, F32, I32},
    Output, PipelineSpec, Schedule, TensorView,
    quant::{Block, QuantizedTensor, Recipe, Scheme},
};
use wavetile_kernels::{GroupedGemm, Tuning, sum_parts};

use super::experts::{Experts, Routing, TOKENS};
use crate::{
    Case, Outcome,
    case::case,
    gemm::pipeline::problem::{LAYER, UPRIGHT},
    windows::harness::refused,
};

pub(super) fn cases() -> Vec<Case> {
    vec![
        case!(grouped_gemm_names_a_tensor_of_the_wrong_shape_or_format),
        case!(grouped_gemm_refuses_what_groups_and_gates_cannot_do),
    ]
}

const ROWS: usize = 40;
const N: usize = 128;
const K: usize = 64;

fn experts(client: &Client) -> Result<Experts> {
    Experts::new(
        client,
        Routing::new(ROWS, &[0, 9, 9, 40]),
        true,
        [N, K],
        LAYER,
    )
}

fn quantized(client: &Client, block: Block, lengths: &[usize]) -> Result<QuantizedTensor> {
    Ok(QuantizedTensor::empty(
        client,
        Scheme::new(E4m3, block, Recipe::DEFAULT)?,
        lengths,
    )?)
}

fn grouped_gemm_names_a_tensor_of_the_wrong_shape_or_format(client: &Client) -> Result<Outcome> {
    let Experts {
        a,
        b,
        offsets,
        tokens,
        gemm,
        ..
    } = experts(client)?;
    let empty = |format: Format, lengths: &[usize]| TensorView::empty(client, format, lengths);
    let to = |lengths: &[usize]| anyhow::Ok(EpilogueSpec::new(Output::new(&empty(Bf16, lengths)?)));
    let spec = to(&[ROWS, N])?;
    for (offsets, cause) in [
        (empty(F32, &[4])?, "vector of offsets has the format f32"),
        (
            empty(I32, &[2, 2])?,
            "vector of offsets has the lengths [2, 2]",
        ),
        (empty(I32, &[0])?, "the offsets are empty"),
        // These offsets are only the ends of the groups, as in PyTorch, and lack the first start.
        (offsets.slice(0, 1..4)?, "a matrix for each group"),
    ] {
        let gemm = GroupedGemm::new(&a.view, &b.view, &offsets).gathered(&tokens);
        refused(gemm.launch(client, &spec), cause)?;
    }
    let ungathered = GroupedGemm::new(&a.view, &b.view, &offsets);
    refused(
        ungathered.launch(client, &spec),
        "operand A has the lengths",
    )?;
    for (indices, cause) in [
        (empty(Bf16, &[ROWS])?, "A's indices has the format bf16"),
        (
            empty(I32, &[ROWS / 2, 2])?,
            "A's indices has the lengths [20, 2]",
        ),
        (empty(I32, &[TOKENS])?, "[23], but needs [40]"),
    ] {
        refused(
            ungathered.clone().gathered(&indices).launch(client, &spec),
            cause,
        )?;
    }

    let (y, gate) = (empty(F32, &[TOKENS, N])?, to(&[ROWS, N / 2])?.gated(Silu));
    let scattered = |to: &TensorView| EpilogueSpec::new(Output::scatter_add(to, &tokens));
    for (spec, cause) in [
        (to(&[1, ROWS, N])?, "one matrix with the rows of all groups"),
        (spec.clone().gated(Silu), "but needs [3, 64, 256]"),
        (
            gate.bias(Axis::Columns, &empty(F32, &[N / 2])?),
            "but needs [3, 1, 128]",
        ),
        (
            spec.clone().bias(Axis::Columns, &empty(F32, &[3, N])?),
            "but needs [3, 1, 128]",
        ),
        (
            spec.clone().weighted(&empty(F32, &[TOKENS])?),
            "vector of weights has the lengths",
        ),
        (
            scattered(&empty(Bf16, &[TOKENS, N])?),
            "has the format bf16, but needs f32",
        ),
        (
            scattered(&empty(F32, &[1, TOKENS, N])?),
            "tensor that rows are added to has the lengths",
        ),
        (
            EpilogueSpec::new(Output::scatter_add(&y, &tokens).transposed()),
            "cannot be `transposed`",
        ),
    ] {
        refused(gemm.launch(client, &spec), cause)?;
    }
    Ok(Outcome::Passed)
}

fn grouped_gemm_refuses_what_groups_and_gates_cannot_do(client: &Client) -> Result<Outcome> {
    let experts = experts(client)?;
    let (gemm, d) = (&experts.gemm, TensorView::empty(client, F32, &[ROWS, N])?);
    let (spec, half) = (EpilogueSpec::new(Output::new(&d)), d.slice(1, 0..N / 2)?);
    let gate = EpilogueSpec::new(Output::new(&half)).gated(Silu);
    refused(
        gemm.launch(client, &gate.clone().beta(1.0, &half)),
        "has no term `beta * c`",
    )?;

    let across_rows = quantized(client, Block::Of(1, 32), &[N, ROWS])?;
    let transposed = EpilogueSpec::new(Output::quantized(&across_rows).transposed());
    refused(
        gemm.launch(client, &transposed),
        "a group may end among them",
    )?;

    let weights = quantized(client, Block::SQUARE_128, &[3, K, N])?;
    let fp8 = GroupedGemm::quantized_weights(&experts.a.view, &weights, &experts.offsets);
    refused(
        fp8.gathered(&experts.tokens).launch(client, &gate),
        "whole blocks of 128 columns",
    )?;

    let tuning = Tuning::from(experts.tiling(client, UPRIGHT)?);
    let schedule = Schedule {
        parts: 2,
        ..Schedule::default()
    };
    let split = gemm.clone().tuned(Tuning { schedule, ..tuning });
    refused(split.launch(client, &spec), "use one part")?;
    let pipeline = PipelineSpec::new(&experts.a.view, &experts.b.view).grouped(&experts.offsets);
    refused(
        pipeline.scheduled(schedule).plan(client, &spec),
        "use one part",
    )?;
    let parts = TensorView::empty(client, F32, &[2, ROWS, N / 2])?;
    refused(
        sum_parts(client, &parts, &gate),
        "a gated epilogue on tiles of",
    )?;

    let repacking = gemm.clone().tuned(Tuning {
        repacks: [true, false],
        ..tuning
    });
    refused(
        repacking.launch(client, &spec),
        "pass more to `with_workspace`",
    )?;
    let memory = TensorView::empty(client, I32, &[4096])?;
    let in_workspace = repacking
        .gathered(&memory.slice(0, 0..ROWS)?)
        .with_workspace(&memory);
    refused(
        in_workspace.launch(client, &spec),
        "give it memory of its own",
    )?;

    let adding = EpilogueSpec::new(Output::scatter_add(&d, &experts.tokens));
    refused(
        gemm.tune(client, &adding),
        "tuning runs the product many times",
    )?;
    Ok(Outcome::Passed)
}
