//! Products whose operands are dequantised in registers: MXFP4, NVFP4, int4, int8 and MXFP8.

use anyhow::{Context, Result, ensure};
use cubecl::prelude::*;
use wavetile::{
    Activation, Axis, Epilogue, EpilogueSpec,
    Format::{self, Bf16, E2m1, E4m3, F16, F32, I4, I8, U4},
    Operand, Origin, Output, Overflow, Pipeline, PipelineSpec, Plan, Product, TensorView, Tile,
    Tiling, View, launch,
    quant::{Block, Quantized, QuantizedTensor, Recipe, Scales, Scheme},
};
use wavetile_kernels::{Gemm, GroupedGemm, Tuning, convert, reorder_weights};

use super::{
    codes::{Codes, integers},
    tensor::{Bounded, DENSE, Tensor, integer, signed},
};
use crate::{Case, Outcome, case::case, device::integer_tolerance, windows::harness::refused};

pub(super) fn instruction_cases() -> Vec<Case> {
    vec![case!(a_gemm_dequantises_four_bit_weights)]
}

pub(super) fn other_cases() -> Vec<Case> {
    vec![
        case!(a_gemm_takes_four_bit_and_int8_weights_in_any_order_and_length),
        case!(four_bit_weights_give_the_same_sums_when_split_or_repacked),
        case!(a_weight_that_is_too_large_for_f16_is_never_clipped),
        case!(reordered_four_bit_weights_keep_their_values_and_their_sums),
        case!(four_bit_weights_may_have_any_scale_that_e8m0_holds),
        case!(a_gemm_multiplies_mxfp8_and_four_bit_activations),
        case!(a_grouped_gemm_gathers_and_gates_on_four_bit_experts),
        case!(a_gate_takes_four_bit_weights_that_all_share_a_scale),
        case!(int8_weights_may_have_a_scale_for_each_element_of_k),
        case!(a_users_product_takes_only_the_scales_of_its_four_bit_codes),
        case!(a_users_pipeline_dequantises_four_bit_weights),
        case!(misused_four_bit_weights_are_errors),
    ]
}

/// The sums of rows of `a` and rows of `b`, both of length `k`.
fn sums(client: &Client, a: &[f64], b: &[f64], k: usize) -> Vec<Bounded> {
    let sum = |a: &[f64], b: &[f64]| {
        let mut sum = Bounded::sum(a.iter().zip(b).map(|(a, b)| a * b));
        sum.error += integer_tolerance(client);
        sum
    };
    (a.chunks(k)
        .flat_map(|a| b.chunks(k).map(move |b| sum(a, b))))
    .collect()
}

/// Activations and N x K weights.
struct Layer {
    a: Tensor,
    b: QuantizedTensor,
    lengths: [usize; 2],
    expected: Vec<Bounded>,
}

impl Layer {
    fn new(
        client: &Client,
        format: Format,
        scheme: Scheme,
        [m, n, k]: [usize; 3],
        is_across: bool,
    ) -> Result<Self> {
        let a = Tensor::drawn(client, format, &[m, k], DENSE, signed)?;
        let weights = Codes::new(client, scheme, &[n, k], is_across)?;
        Ok(Layer {
            expected: sums(client, &a.values, &weights.values(format), k),
            b: weights.tensor.transpose()?,
            lengths: [m, n],
            a,
        })
    }

    fn gemm(&self) -> Gemm {
        Gemm::quantized_weights(&self.a.view, &self.b)
    }

    /// Checks `gemm` with a bias, which must not be multiplied by a tensor scale.
    fn check(&self, client: &Client, gemm: &Gemm) -> Result<()> {
        let d = Tensor::output(client, F32, &self.lengths, DENSE)?;
        let bias = Tensor::drawn(client, F32, &self.lengths[1..], DENSE, integer)?;
        gemm.launch(
            client,
            &EpilogueSpec::new(Output::new(&d.view)).bias(Axis::Columns, &bias.view),
        )?;
        let biased = self.expected.iter().zip(bias.values.iter().cycle());
        let biased = Vec::from_iter(biased.map(|(sum, &bias)| sum.plus(bias)));
        d.expect_near(client, &biased)
            .with_context(|| format!("{} by {}", self.a.view, self.b))
    }
}

fn a_gemm_dequantises_four_bit_weights(client: &Client) -> Result<Outcome> {
    let affine = integers(I4, Some(128), Bf16)?.with_zero_points()?;
    for (format, scheme) in [(Bf16, Scheme::MXFP4), (F16, Scheme::NVFP4), (Bf16, affine)] {
        let layer = Layer::new(client, format, scheme, [5, 40, 512], false)?;
        layer.check(client, &layer.gemm())?;
    }
    Ok(Outcome::Passed)
}

fn a_gemm_takes_four_bit_and_int8_weights_in_any_order_and_length(
    client: &Client,
) -> Result<Outcome> {
    for (format, scheme, shape, is_across) in [
        (F16, Scheme::MXFP4, [3, 21, 301], false),
        (Bf16, Scheme::NVFP4_MODELOPT, [70, 34, 96], true),
        (F16, integers(U4, Some(32), F32)?, [9, 17, 160], false),
        (Bf16, integers(I8, None, F32)?, [4, 24, 144], false),
    ] {
        let layer = Layer::new(client, format, scheme, shape, is_across)?;
        layer.check(client, &layer.gemm())?;
    }
    Ok(Outcome::Passed)
}

fn four_bit_weights_give_the_same_sums_when_split_or_repacked(client: &Client) -> Result<Outcome> {
    for (format, scheme, is_across) in [
        (Bf16, Scheme::NVFP4, false),
        (F16, integers(U4, None, F32)?, true),
    ] {
        let layer = Layer::new(client, format, scheme, [7, 24, 800], is_across)?;
        check_split_and_repacked(client, &layer)?;
    }
    Ok(Outcome::Passed)
}

fn check_split_and_repacked(client: &Client, layer: &Layer) -> Result<()> {
    let d = TensorView::empty(client, F32, &layer.lengths)?;
    let usual = layer
        .gemm()
        .candidates(client, &EpilogueSpec::new(Output::new(&d)))?[0];
    let workspace = TensorView::from_slice(client, &[0xff_u8; 1 << 16], &[1 << 16])?;
    let (mut split, mut repacked) = (usual, Tuning::from(usual.tiling));
    (
        split.schedule.parts,
        repacked.repacks,
        repacked.tiling.stages,
    ) = (3, [false, true], 2);
    for tuning in [split, repacked] {
        layer
            .check(
                client,
                &layer.gemm().with_workspace(&workspace).tuned(tuning),
            )
            .context(tuning)?;
    }
    Ok(())
}

/// Every weight is 6, except that those of the first row have the scale 2^14, and so are 98304.
fn a_weight_that_is_too_large_for_f16_is_never_clipped(client: &Client) -> Result<Outcome> {
    let [n, k] = [8, 128];
    let bytes = |bytes: Vec<u8>, format, columns| {
        TensorView::dense(&client.create_from_slice(&bytes), format, &[n, columns])
    };
    let mut exponents = vec![127; n * k / 32];
    exponents[..k / 32].fill(127 + 14);
    let codes = bytes(vec![0x77; n * k / 2], E2m1, k)?;
    let scales = bytes(exponents, Format::E8m0, k / 32)?;
    let weights = QuantizedTensor::new(&codes, &scales, Scheme::MXFP4)?;
    let a = TensorView::from_slice(client, &vec![wavetile::half::f16::ONE; k], &[1, k])?;
    let gemm = Gemm::quantized_weights(&a, &weights.transpose()?);
    let d = TensorView::empty(client, F32, &[1, n])?;
    let spec = EpilogueSpec::new(Output::new(&d));
    let mut repacked = Tuning::from(gemm.candidates(client, &spec)?[0].tiling);
    (repacked.repacks, repacked.tiling.stages) = ([false, true], 2);
    let workspace = TensorView::empty(client, F16, &[n, k])?;
    for gemm in [
        gemm.clone(),
        gemm.with_workspace(&workspace).tuned(repacked),
    ] {
        gemm.launch(client, &spec)?;
        let sums = d.to_vec::<f32>(client)?;
        let are_others_right = sums[1..].iter().all(|it| (it - 768.0).abs() < 0.1);
        ensure!(!sums[0].is_finite() && are_others_right, "{sums:?}");
    }
    Ok(Outcome::Passed)
}

fn reordered_four_bit_weights_keep_their_values_and_their_sums(client: &Client) -> Result<Outcome> {
    for (format, scheme) in [(Bf16, Scheme::MXFP4), (F16, integers(I4, Some(32), F16)?)] {
        let mut layer = Layer::new(client, format, scheme, [3, 20, 352], false)?;
        let plain = layer.b.transpose()?;
        // On AMD, `reorder_weights` leaves the weights unchanged, so there a conversion produces
        // the reordered layout.
        let mut reordered = reorder_weights(client, &plain)?;
        if reordered.codes().as_stored(Axis::Columns).is_none() {
            let codes = TensorView::empty(client, scheme.format(), &[20, 352])?.reordered()?;
            convert(client, plain.codes(), &codes, Overflow::default())?;
            reordered = QuantizedTensor::new(&codes, plain.scales(), scheme)?;
        }
        let stored = reordered
            .codes()
            .as_stored(Axis::Columns)
            .context("the order is lost")?;
        let nibbles = |view: &TensorView| view.with_format(U4)?.to_vec::<u8>(client);
        let (before, after) = (nibbles(plain.codes())?, nibbles(&stored)?);
        ensure!(nibbles(reordered.codes())? == before);
        let part = reordered.transpose()?.slice(Axis::Rows, 64..160)?;
        let kept = before.chunks(352).flat_map(|row| &row[64..160]);
        ensure!(nibbles(part.transpose()?.codes())?.iter().eq(kept));
        refused(reordered.slice(Axis::Columns, 0..48), "cut a group")?;
        ensure!(after[32..42] == [0, 8, 16, 24, 1, 9, 17, 25, 2, 10].map(|it| before[32 + it]));
        layer.b = reordered.transpose()?;
        layer.check(client, &layer.gemm())?;
    }
    let ragged = QuantizedTensor::empty(client, Scheme::NVFP4, &[8, 48])?;
    refused(reorder_weights(client, &ragged), "multiples of 32 long")?;
    Ok(Outcome::Passed)
}

/// All the codes are 3. In each row of weights, the first block has the scale under test and the
/// others have the scale 1. Row 0 of A selects a weight from the first block, and row 1 a weight from
/// another block.
fn four_bit_weights_may_have_any_scale_that_e8m0_holds(client: &Client) -> Result<Outcome> {
    let (exponents, k) = ([3_u8, 100, 127, 128, 129, 130, 200, 252, 255], 512);
    let n = exponents.len();
    let scales = Vec::from_iter((0..n * k / 32).map(|it| {
        if it % 16 == 0 {
            exponents[it / 16]
        } else {
            127
        }
    }));
    let scales =
        TensorView::from_slice(client, &scales, &[n, k / 32])?.with_format(Format::E8m0)?;
    let codes = TensorView::dense(
        &client.create_from_slice(&vec![0x55; n * k / 2]),
        E2m1,
        &[n, k],
    )?;
    let weights = QuantizedTensor::new(&codes, &scales, Scheme::MXFP4)?.transpose()?;
    let picks = Vec::from_iter((0..2 * k).map(|it| f32::from(u8::from(it == 5 || it == k + 77))));
    let (a, d) = (
        Tensor::new(client, Bf16, &[2, k], DENSE, &picks)?,
        TensorView::empty(client, F32, &[2, n])?,
    );
    Gemm::quantized_weights(&a.view, &weights)
        .launch(client, &EpilogueSpec::new(Output::new(&d)))?;
    for (index, found) in d.to_vec::<f32>(client)?.into_iter().enumerate() {
        let own = exponents[index % n];
        let expected = 3.0 * 2_f32.powi(if index < n { i32::from(own) - 127 } else { 0 });
        let is_near = f64::from((found / expected - 1.0).abs()) <= integer_tolerance(client);
        ensure!(
            if own == 255 { found.is_nan() } else { is_near },
            "{found} for {expected} beside the scale {own}"
        );
    }
    Ok(Outcome::Passed)
}

fn a_gemm_multiplies_mxfp8_and_four_bit_activations(client: &Client) -> Result<Outcome> {
    let (mxfp8, [m, n, k]) = (Scheme::new(E4m3, Block::MX, Recipe::MX)?, [19, 40, 288]);
    for schemes in [
        [mxfp8, Scheme::MXFP4],
        [Scheme::NVFP4, Scheme::NVFP4_MODELOPT],
    ] {
        let a = Codes::new(client, schemes[0], &[m, k], false)?;
        let b = Codes::new(client, schemes[1], &[n, k], false)?;
        let d = Tensor::output(client, F32, &[m, n], DENSE)?;
        Gemm::quantized(&a.tensor, &b.tensor.transpose()?)
            .launch(client, &EpilogueSpec::new(Output::new(&d.view)))?;
        d.expect_near(client, &sums(client, &a.values(Bf16), &b.values(Bf16), k))?;
    }
    Ok(Outcome::Passed)
}

fn a_grouped_gemm_gathers_and_gates_on_four_bit_experts(client: &Client) -> Result<Outcome> {
    let (offsets, [tokens, half, k]) = ([0_i32, 3, 3, 22], [11, 24, 320]);
    let rows = Vec::from_iter((0..22).map(|row| row * 7 % tokens as i32));
    let a = Tensor::drawn(client, Bf16, &[tokens, k], DENSE, signed)?;
    let [offsets_view, rows_view] =
        [&offsets[..], &rows].map(|it| TensorView::from_slice(client, it, &[it.len()]));
    let (offsets_view, rows_view) = (offsets_view?, rows_view?);
    let affine = integers(I4, Some(64), Bf16)?.with_zero_points()?;
    for (scheme, has_workspace) in [(Scheme::NVFP4, false), (affine, true)] {
        let experts = Codes::new(client, scheme, &[3, 2 * half, k], false)?;
        let all = sums(client, &a.values, &experts.values(Bf16), k);
        let element = |index: usize| {
            let (row, column) = (index / half, index % half);
            let expert = offsets.partition_point(|&it| it <= row as i32) - 1;
            let first = (rows[row] as usize * 3 + expert) * 2 * half + column;
            let gate = all[first].activated(Activation::Relu, false);
            gate.times(all[first + half])
        };
        let d = Tensor::output(client, F32, &[rows.len(), half], DENSE)?;
        let spec = EpilogueSpec::new(Output::new(&d.view)).gated(Activation::Relu);
        let mut gemm =
            GroupedGemm::quantized_weights(&a.view, &experts.tensor.transpose()?, &offsets_view)
                .gathered(&rows_view);
        if has_workspace {
            // The workspace is large enough to gather the rows, but not to dequantise the experts.
            gemm = gemm.with_workspace(&TensorView::empty(client, Bf16, &[rows.len(), k])?);
            let gathers_first = gemm
                .candidates(client, &spec)?
                .into_iter()
                .find(|it| it.repacks[0]);
            gemm = gathers_first.into_iter().fold(gemm, GroupedGemm::tuned);
        }
        gemm.launch(client, &spec)?;
        d.expect_near(client, &Vec::from_iter((0..rows.len() * half).map(element)))?;
    }
    Ok(Outcome::Passed)
}

/// A is all 1. The gate's codes are all 1 and those of `up` all 2, under the scale 0.25.
fn a_gate_takes_four_bit_weights_that_all_share_a_scale(client: &Client) -> Result<Outcome> {
    let bytes = client.create_from_slice(&[[0x11; 8 * 32], [0x22; 8 * 32]].concat());
    let weights = QuantizedTensor::new(
        &TensorView::dense(&bytes, I4, &[16, 64])?,
        &TensorView::from_slice(client, &[0.25_f32], &[1])?,
        Scheme::usual(I4, Block::Tensor)?,
    )?;
    let a = Tensor::new(client, Bf16, &[1, 64], DENSE, &[1.0; 64])?;
    let d = Tensor::output(client, F32, &[1, 8], DENSE)?;
    let spec = EpilogueSpec::new(Output::new(&d.view)).gated(Activation::Relu);
    Gemm::quantized_weights(&a.view, &weights.transpose()?).launch(client, &spec)?;
    let (value, error) = (16.0 * 32.0, 64.0 * integer_tolerance(client));
    d.expect_near(client, &[Bounded { value, error }; 8])?;
    Ok(Outcome::Passed)
}

/// A and the codes are all 1, so each sum is that of the scales, which run from 1 to 100.
fn int8_weights_may_have_a_scale_for_each_element_of_k(client: &Client) -> Result<Outcome> {
    let scales = Vec::from_iter((1..=100_u8).map(f32::from));
    let b = QuantizedTensor::new(
        &TensorView::from_slice(client, &[1_i8; 100 * 24], &[100, 24])?,
        &TensorView::from_slice(client, &scales, &[100, 1])?,
        Scheme::usual(I8, Block::Row)?,
    )?;
    let a = Tensor::new(client, Bf16, &[2, 100], DENSE, &[1.0; 200])?;
    let d = Tensor::output(client, F32, &[2, 24], DENSE)?;
    Gemm::quantized_weights(&a.view, &b)
        .launch(client, &EpilogueSpec::new(Output::new(&d.view)))?;
    let (value, error) = (5050.0, integer_tolerance(client));
    d.expect_near(client, &[Bounded { value, error }; 48])?;
    Ok(Outcome::Passed)
}

/// Sums each row of `codes`. The scales are the reciprocals of `inverses`, so beyond K they are infinite.
#[cube(launch, address_type = "dynamic")]
fn row_sums(
    codes: &View,
    inverses: &View,
    output: &mut View,
    #[comptime] product: Product,
    #[comptime] block: Block,
) {
    let window = codes.first_window(product.a());
    let inverses =
        inverses.block_window(product.a(), &Origin::at(0, 0), comptime!(Block::Of(1, 64)));
    let values = inverses.load().map(|it| 1.0 / it).convert(Format::Bf16);
    let a = Quantized::new(&window.load(), &Scales::new(&values, block));
    let mut sums = Tile::splat(product.accumulators(), 0.0);
    sums.multiply_accumulate(&a, &Tile::splat(product.b(), 1.0), product);
    output.first_window(product.accumulators()).store(&sums);
}

/// Each row has 192 codes of 3, under scales of 2^-10.
fn a_users_product_takes_only_the_scales_of_its_four_bit_codes(client: &Client) -> Result<Outcome> {
    let codes = TensorView::dense(
        &client.create_from_slice(&[0x55; 16 * 96]),
        E2m1,
        &[16, 192],
    )?;
    let inverses = TensorView::from_slice(client, &[1024_f32; 16 * 3], &[16, 3])?;
    let d = Tensor::output(client, F32, &[16, 16], DENSE)?;
    let launch = |block| {
        let mut plan = Plan::new(client, [16, 16], 1)?;
        let product = Product::new(&plan, [1, 1], [Bf16; 2])?.with_depth(256)?;
        let (codes, inverses) = (plan.input(&codes)?, plan.input(&inverses)?);
        let output = plan.output(&d.view)?;
        plan.grid([1, 1])?;
        launch!(plan, row_sums(codes, inverses, output, product, block))
    };
    launch(Block::Of(1, 64))?;
    d.expect_integers(client, &[192.0 * 3.0 / 1024.0; 256])?;
    refused(launch(Block::ROW_128), "not one for each block")?;
    Ok(Outcome::Passed)
}

#[cube(launch, address_type = "dynamic")]
pub(super) fn own_gemm(pipeline: &Pipeline, epilogue: &mut Epilogue) {
    for tile in pipeline.tiles() {
        let mut sums = Tile::splat(tile.accumulators(), 0.0);
        for step in tile.steps() {
            step.accumulate(&mut sums);
        }
        epilogue.store(&sums, &tile.origin(), &tile.lds());
    }
}

/// This kernel knows nothing of scales, so the pipeline must apply the tensor scale too.
fn a_users_pipeline_dequantises_four_bit_weights(client: &Client) -> Result<Outcome> {
    let layer = Layer::new(client, Bf16, Scheme::NVFP4, [6, 10, 144], false)?;
    let d = Tensor::output(client, F32, &layer.lengths, DENSE)?;
    let spec = PipelineSpec::new(&layer.a.view, layer.b.codes()).quantized(Operand::B, &layer.b);
    let (plan, pipeline, epilogue) = spec.plan(client, &EpilogueSpec::new(Output::new(&d.view)))?;
    launch!(plan, own_gemm(pipeline, epilogue))?;
    // Each weight is then rounded to bf16. That error is 2^15 times the error of one f32 addition.
    let coarser = |it: &Bounded| Bounded {
        error: it.error * (1.0 + 32768.0 / 148.0),
        ..*it
    };
    d.expect_near(client, &Vec::from_iter(layer.expected.iter().map(coarser)))?;
    Ok(Outcome::Passed)
}

fn misused_four_bit_weights_are_errors(client: &Client) -> Result<Outcome> {
    let a = TensorView::empty(client, Bf16, &[96, 96])?;
    let spec = EpilogueSpec::new(Output::new(&TensorView::empty(client, F32, &[96, 96])?));
    let square = |scheme| QuantizedTensor::empty(client, scheme, &[96, 96]);
    let launch = |b: &QuantizedTensor| Gemm::quantized_weights(&a, b).launch(client, &spec);
    refused(
        launch(&square(Scheme::MXFP4)?),
        "pass `weights.transpose()?`",
    )?;
    refused(
        launch(&square(integers(I4, Some(48), F32)?)?.transpose()?),
        "power of two",
    )?;
    refused(
        launch(&square(Scheme::usual(E2m1, Block::SQUARE_128)?)?),
        "lie along K",
    )?;

    let affine = square(integers(U4, Some(32), F32)?)?;
    refused(
        Gemm::new(&a, affine.codes()).launch(client, &spec),
        "an operand holds u4",
    )?;
    let both = Gemm::quantized(&affine, &affine.transpose()?);
    refused(
        both.launch(client, &spec),
        "only one operand of a product can have zero points",
    )?;
    let gemm = Gemm::quantized_weights(&a, &affine.transpose()?);
    let tiling = Tiling {
        depth: 48,
        ..gemm.candidates(client, &spec)?[0].tiling
    };
    refused(
        gemm.tiled(tiling).launch(client, &spec),
        "does not nest with its blocks",
    )?;

    let indices = TensorView::from_slice(client, &[0_i32; 96], &[96])?;
    let experts = QuantizedTensor::empty(client, Scheme::MXFP4, &[95, 96, 96])?.transpose()?;
    let gathered =
        GroupedGemm::quantized(&square(Scheme::MXFP4)?, &experts, &indices).gathered(&indices);
    refused(
        gathered.launch(client, &spec),
        "gather them before you quantise them",
    )?;
    ensure!(
        affine
            .slice(Axis::Columns, 32..70)?
            .scales()
            .matrix_lengths()
            == [96, 2]
    );
    refused(affine.slice(Axis::Columns, 16..64), "start inside a block")?;
    Ok(Outcome::Passed)
}
