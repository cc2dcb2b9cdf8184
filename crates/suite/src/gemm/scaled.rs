//! gfx950's instructions on MX codes: the scaled MFMA and the scaled converts.

use anyhow::{Context, Result, ensure};
use cubecl::prelude::*;
use wavetile::{
    Activation, Axis, Distribution, EpilogueSpec,
    Format::{self, Bf16, E2m1, E4m3, E5m2, E8m0, F16, F32},
    Operand, Origin, Output, Overflow, PipelineSpec, Plan, Product, Target, TensorView, Tile, View,
    isa::{MatrixInstruction, ScaledInstruction},
    launch,
    quant::{Block, Quantized, QuantizedTensor, QuantizedView, Scheme},
};
use wavetile_kernels::{Gemm, GroupedGemm, convert, dequantize};

use super::{
    codes::{Codes, E2M1},
    tensor::{Bounded, DENSE, Tensor},
    weights::own_gemm,
};
use crate::{Case, Outcome, case::case, reference};

pub(super) fn cases() -> Vec<Case> {
    vec![
        case!(quick the_scaled_converts_keep_every_e2m1_code_and_round_every_tie),
        case!(the_scaled_converts_take_every_mx_scale),
        case!(quick the_scaled_mfma_multiplies_mx_tiles_in_any_distribution),
        case!(the_scaled_mfma_multiplies_mx_operands_of_a_gemm),
        case!(the_scaled_mfma_serves_a_users_pipeline_and_gated_experts),
        case!(scaled_instructions_take_the_least_scale_and_keep_a_nan_one),
    ]
}

/// Runs `check` with each bf16 matrix instruction that has a scaled counterpart on this device.
fn where_scaled(
    client: &Client,
    check: impl FnOnce(Vec<MatrixInstruction>) -> Result<()>,
) -> Result<Outcome> {
    let target = Target::of(client)?;
    let all = (target.instruction_set().into_iter()).flat_map(MatrixInstruction::all);
    let on_bf16 = all.filter(|it| it.formats[0] == Bf16 && it.runs_on(&target));
    let found =
        Vec::from_iter(on_bf16.filter(|&it| ScaledInstruction::beside(it, [E2m1; 2]).is_some()));
    if found.is_empty() {
        return Ok(Outcome::Skipped(
            "this device has no instructions on MX codes".into(),
        ));
    }
    check(found).map(|()| Outcome::Passed)
}

fn value(code: u8) -> f32 {
    E2M1[usize::from(code % 8)] * [1.0, -1.0][usize::from(code / 8)]
}

fn scale(byte: u8) -> f64 {
    match byte {
        255 => f64::NAN,
        _ => 2_f64.powi(i32::from(byte) - 127),
    }
}

fn packed(client: &Client, codes: &[u8], lengths: &[usize]) -> Result<TensorView> {
    let bytes = Vec::from_iter(codes.chunks(2).map(|pair| pair[0] | pair[1] << 4));
    Ok(TensorView::dense(
        &client.create_from_slice(&bytes),
        E2m1,
        lengths,
    )?)
}

/// MXFP4 in rows of `k` codes, with its values.
fn mxfp4(
    client: &Client,
    codes: &[u8],
    scales: &[u8],
    k: usize,
) -> Result<(QuantizedTensor, Vec<f64>)> {
    let rows = codes.len() / k;
    let of_blocks = TensorView::dense(&client.create_from_slice(scales), E8m0, &[rows, k / 32])?;
    let tensor = QuantizedTensor::new(
        &packed(client, codes, &[rows, k])?,
        &of_blocks,
        Scheme::MXFP4,
    )?;
    let product = |(index, &code): (usize, _)| f64::from(value(code)) * scale(scales[index / 32]);
    Ok((tensor, codes.iter().enumerate().map(product).collect()))
}

fn mx(client: &Client, format: Format, lengths: &[usize], is_across: bool) -> Result<Codes> {
    Codes::new(
        client,
        Scheme::usual(format, Block::MX)?,
        lengths,
        is_across,
    )
}

/// The sums over the first `k` elements of each row of `a` and each row of `b`, which are `length` long.
fn sums(a: &[f64], b: &[f64], length: usize, k: usize) -> Vec<Bounded> {
    let sum = |a: &[f64], b: &[f64]| Bounded::sum(a[..k].iter().zip(b).map(|(a, b)| a * b));
    let row = |a| b.chunks(length).map(move |b| sum(a, b));
    a.chunks(length).flat_map(row).collect()
}

/// Has `write` fill a tensor of `format`, and compares its bits with those of `expected`.
fn expect_bits(
    client: &Client,
    (format, lengths): (Format, &[usize]),
    expected: &[f32],
    write: impl FnOnce(&TensorView) -> Result<(), wavetile::Error>,
) -> Result<()> {
    let handle = client.create_from_slice(&vec![0x55; format.bytes_for(expected.len())]);
    write(&TensorView::dense(&handle, format, lengths)?)?;
    let expected = reference::encode(expected, format, Overflow::Saturate);
    reference::ensure_same(&client.read_one(handle)?, &expected, format)
}

fn the_scaled_converts_keep_every_e2m1_code_and_round_every_tie(
    client: &Client,
) -> Result<Outcome> {
    where_scaled(client, |_| {
        // Each code appears at each position in a word.
        let codes = Vec::from_iter((0..128).map(|i: u8| (i / 8 + i % 8 * 3) % 16));
        let (source, values) = (
            packed(client, &codes, &[128])?,
            Vec::from_iter(codes.into_iter().map(value)),
        );
        for format in [F32, F16, Bf16] {
            let write = |to: &TensorView| convert(client, &source, to, Overflow::Saturate);
            expect_bits(client, (format, &[128]), &values, write)?;
        }

        let mut cases = vec![(0.0, 0), (1e-40, 0), (7.0, 7), (f32::INFINITY, 7)];
        for code in 0..7 {
            let tie = (value(code) + value(code + 1)) / 2.0;
            let even = code + code % 2;
            cases.extend([
                (tie.next_down(), code),
                (tie, even),
                (tie.next_up(), code + 1),
            ]);
        }
        cases.extend(
            cases
                .clone()
                .into_iter()
                .map(|(float, code)| (-float, code + 8)),
        );
        cases.resize(64, (f32::NAN, 7));
        let (floats, codes): (Vec<f32>, Vec<u8>) = cases.into_iter().unzip();
        let rounded = TensorView::empty(client, E2m1, &[64])?;
        let source = TensorView::from_slice(client, &floats, &[64])?;
        convert(client, &source, &rounded, Overflow::Saturate)?;
        for (index, found) in rounded.to_vec::<f32>(client)?.into_iter().enumerate() {
            let (float, expected) = (floats[index], value(codes[index]));
            let kept = if float.is_nan() { found.abs() } else { found };
            ensure!(
                kept.to_bits() == expected.to_bits(),
                "{float} becomes {found}, not {expected}"
            );
        }
        Ok(())
    })
}

fn the_scaled_converts_take_every_mx_scale(client: &Client) -> Result<Outcome> {
    where_scaled(client, |_| {
        let codes = Vec::from_iter((0..256 * 32).map(|i: u32| (i + i / 16) as u8 % 16));
        let (tensor, values) = mxfp4(client, &codes, &Vec::from_iter(0..=255), 256)?;
        for format in [F32, Bf16] {
            let largest = f64::from(format.largest());
            let expected =
                Vec::from_iter(values.iter().map(|it| it.clamp(-largest, largest) as f32));
            expect_bits(client, (format, &[32, 256]), &expected, |to| {
                dequantize(client, &tensor, to)
            })?;
        }
        Ok(())
    })
}

/// `held` has the distributions for loading the codes of A and B, and then those for their scales.
/// An A of e2m1 is quantised again, which changes none of its values.
#[cube(launch, address_type = "dynamic")]
fn multiply(
    a: &QuantizedView,
    b: &QuantizedView,
    output: &mut View,
    #[comptime] held: [Distribution; 4],
    #[comptime] product: Product,
) {
    let origin = Origin::at(0usize, 0usize);
    let scheme = a.scheme();
    let left = if comptime!(scheme.format() == E2m1) {
        a.load(comptime!(held[0]), &origin).quantize(scheme)
    } else {
        Quantized::new(
            &a.codes().first_window(comptime!(held[0])).load(),
            &a.load_scales(comptime!(held[2]), &origin),
        )
    };
    let right = Quantized::new(
        &b.codes().first_window(comptime!(held[1])).load(),
        &b.load_scales(comptime!(held[3]), &origin),
    );
    let mut sums = Tile::splat(product.accumulators(), 0.0);
    sums.multiply_accumulate(&left, &right, product);
    output.first_window(product.accumulators()).store(&sums);
}

fn multiply_tiles(
    client: &Client,
    [a, b]: [&QuantizedTensor; 2],
    held: [Distribution; 4],
    product: Product,
) -> Result<Tensor> {
    let lengths = [a, b].map(|it| it.codes().matrix_lengths()[0]);
    let d = Tensor::output(client, F32, &lengths, DENSE)?;
    let mut plan = Plan::new(client, product.accumulators().shape(), 2)?;
    let (left, right) = (
        plan.quantized_input(a)?,
        plan.quantized_input(&b.transpose()?)?,
    );
    let output = plan.output(&d.view)?;
    plan.grid([1, 1])?;
    launch!(plan, multiply(left, right, output, held, product))?;
    Ok(d)
}

fn the_scaled_mfma_multiplies_mx_tiles_in_any_distribution(client: &Client) -> Result<Outcome> {
    where_scaled(client, |instructions| {
        for instruction in instructions {
            let plain = Product::with_instruction(instruction, [64; 2], [2, 1])?.with_depth(128)?;
            // The first product of this chain computes its transpose, so its operands are swapped.
            let [swapped, _] = plain.chain(&plain, Operand::A)?;
            ensure!(
                swapped.accumulators() != plain.accumulators(),
                "it is not swapped"
            );
            for (product, formats, moves) in
                [(plain, [E2m1, E4m3], true), (swapped, [E5m2, E2m1], false)]
            {
                let own = product
                    .mx_operands(formats)
                    .context("it would dequantise")?;
                let [[a, b], [of_a, of_b]] = match moves {
                    true => [[product.a(), product.b()]; 2],
                    false => [own.codes, own.blocks],
                };
                let (left, right) = (
                    mx(client, formats[0], &[64, 128], false)?,
                    mx(client, formats[1], &[48, 128], false)?,
                );
                multiply_tiles(
                    client,
                    [&left.tensor, &right.tensor],
                    [a, b, of_a, of_b],
                    product,
                )?
                .expect_near(
                    client,
                    &sums(&left.values(F32), &right.values(F32), 128, 128),
                )
                .with_context(|| format!("{} on {formats:?}", own.instruction))?;
            }
        }
        Ok(())
    })
}

fn the_scaled_mfma_multiplies_mx_operands_of_a_gemm(client: &Client) -> Result<Outcome> {
    where_scaled(client, |_| {
        for (formats, [m, n, k], is_across, to) in [
            ([E2m1, E2m1], [70, 136, 800], false, Bf16),
            ([E5m2, E4m3], [19, 40, 301], false, F32),
            ([E2m1, E4m3], [34, 48, 160], true, F32),
        ] {
            let a = mx(client, formats[0], &[m, k], is_across)?;
            let b = mx(client, formats[1], &[n, k], is_across)?;
            let d = Tensor::output(client, to, &[m, n], DENSE)?;
            let gemm = Gemm::quantized(&a.tensor, &b.tensor.transpose()?);
            let spec = EpilogueSpec::new(Output::new(&d.view));
            // The widest tile permutes its columns, so that those that one lane stores are adjacent.
            let all = gemm.candidates(client, &spec)?.into_iter();
            let tuning = all
                .min_by_key(|it| it.tiling.tile[1].abs_diff(n))
                .context("no tuning")?;
            ensure!(
                tuning.tiling.depth.is_multiple_of(128),
                "{tuning} would dequantise"
            );
            gemm.tuned(tuning).launch(client, &spec)?;
            d.expect_near(client, &sums(&a.values(F32), &b.values(F32), k, k))
                .with_context(|| format!("{tuning} on {formats:?}"))?;
        }
        Ok(())
    })
}

fn the_scaled_mfma_serves_a_users_pipeline_and_gated_experts(client: &Client) -> Result<Outcome> {
    where_scaled(client, |_| {
        let [m, half, k] = [22, 24, 288];
        let a = mx(client, E4m3, &[m, k], false)?;
        let b = mx(client, E2m1, &[half, k], false)?;
        let (weights, d) = (
            b.tensor.transpose()?,
            Tensor::output(client, F32, &[m, half], DENSE)?,
        );
        let spec = PipelineSpec::new(a.tensor.codes(), weights.codes())
            .quantized(Operand::A, &a.tensor)
            .quantized(Operand::B, &weights);
        let output = EpilogueSpec::new(Output::new(&d.view));
        let usual = spec.usual_tiling(&Target::of(client)?, &output);
        ensure!(
            usual.depth.is_multiple_of(128),
            "{usual:?} would dequantise"
        );
        let (plan, pipeline, epilogue) = spec.plan(client, &output)?;
        launch!(plan, own_gemm(pipeline, epilogue))?;
        d.expect_near(client, &sums(&a.values(F32), &b.values(F32), k, k))?;

        let experts = mx(client, E2m1, &[2, 2 * half, k], false)?;
        let offsets = TensorView::from_slice(client, &[0_i32, 3, 22], &[3])?;
        GroupedGemm::quantized(&a.tensor, &experts.tensor.transpose()?, &offsets)
            .launch(client, &output.gated(Activation::Relu))?;
        let all = sums(&a.values(F32), &experts.values(F32), k, k);
        let element = |index: usize| {
            let (row, column) = (index / half, index % half);
            let first = (row * 2 + usize::from(row >= 3)) * 2 * half + column;
            let gate = all[first].activated(Activation::Relu, false);
            gate.times(all[first + half])
        };
        d.expect_near(client, &Vec::from_iter((0..m * half).map(element)))
    })
}

/// Every product here is exact, and so is every sum.
fn scaled_instructions_take_the_least_scale_and_keep_a_nan_one(client: &Client) -> Result<Outcome> {
    where_scaled(client, |instructions| {
        // The last block holds zeros, so only a NaN scale shows there.
        let code = |i: usize| {
            if i % 128 < 96 {
                4 + (i % 11 % 4) as u8
            } else {
                0
            }
        };
        let codes = Vec::from_iter((0..3 * 128).map(code));
        let rows = |first| [[first; 4], [127; 4], [127, 127, 127, 255]].concat();
        let (a, of_a) = mxfp4(client, &codes, &rows(227), 128)?;
        let (b, of_b) = mxfp4(client, &codes, &rows(0), 128)?;
        let exact = |k| Vec::from_iter(sums(&of_a, &of_b, 128, k).iter().map(|it| it.value));
        let expected = Vec::from_iter(exact(128).into_iter().map(|it| it as f32));

        let (widened, weights) = (TensorView::empty(client, Bf16, &[3, 128])?, b.transpose()?);
        dequantize(client, &a, &widened)?;
        for gemm in [
            Gemm::quantized(&a, &weights),
            Gemm::quantized_weights(&widened, &weights),
        ] {
            let write = |to: &TensorView| gemm.launch(client, &EpilogueSpec::new(Output::new(to)));
            expect_bits(client, (F32, &[3, 3]), &expected, write)?;
        }

        // A ends inside its third block, so the rest of B adds nothing.
        let product =
            Product::with_instruction(instructions[0], [32, 16], [2, 1])?.with_depth(128)?;
        let held = [product.a(), product.b(), product.a(), product.b()];
        multiply_tiles(client, [&a.slice(Axis::Columns, 0..70)?, &b], held, product)?
            .expect(client, &exact(70))
    })
}
