//! The GEMM beside an f64 reference.

use anyhow::{Context, Result, ensure};
use cubecl::client::Client;
use fastrand::Rng;
use wavetile::{
    Activation, Axis, EpilogueSpec, Family, Format,
    Format::{Bf16, E4m3, E4m3Fnuz, E5m2, E5m2Fnuz, F16, F32},
    Output, Overflow, Target, TensorView,
    quant::{Block, QuantizedTensor, Recipe, Scheme},
};
use wavetile_kernels::{Gemm, GemmTiling};

use super::tensor::{
    DENSE, Order,
    Order::{Columns, Rows},
    Tensor, expect_quantized, integer, positive, product, signed,
};
use crate::{Case, Outcome, case::case};

/// Names a safetensors file with the first layer of SmolLM2-135M-Instruct.
const MODEL: &str = "WAVETILE_MODEL";

pub(super) fn instruction_cases() -> Vec<Case> {
    vec![
        case!(gemm_is_exact_on_small_integers_in_every_format_and_order),
        case!(gemm_is_exact_where_each_wave_has_whole_rows),
        case!(quick gemm_with_bias_and_gelu_writes_fp8_in_1x128_blocks),
        case!(gemm_reads_nothing_past_buffers_of_exact_size),
        case!(gemm_finishes_a_wide_tile_strip_by_strip),
        case!(gemm_applies_the_block_scales_of_fp8_operands),
    ]
}

pub(super) fn other_cases() -> Vec<Case> {
    vec![
        case!(gemm_of_one_element_and_of_no_depth_and_of_no_rows_is_right),
        case!(gemm_without_a_matrix_instruction_takes_batches_that_share_b),
        case!(gemm_writes_every_tile_of_whole_and_partial_bands),
        case!(gemm_is_exact_under_random_shapes_layouts_and_tilings),
        case!(gemm_is_exact_under_random_tilings_whose_waves_have_whole_rows),
        case!(gemm_names_the_operand_whose_lengths_do_not_fit),
        case!(gemm_computes_the_first_gate_of_smollm2),
    ]
}

const SMALL: GemmTiling = GemmTiling {
    tile: [32, 64],
    waves: [2, 2],
    depth: 64,
    stages: 2,
};

/// Multiplies small integers, whose sums f32 holds exactly.
pub(super) fn exact(
    client: &Client,
    batch: &[usize],
    [m, n, k]: [usize; 3],
    operands: [(Format, Order); 2],
    tiling: Option<GemmTiling>,
) -> Result<()> {
    let [(a_format, a_order), (b_format, b_order)] = operands;
    let a = Tensor::drawn(
        client,
        a_format,
        &[batch, &[m, k]].concat(),
        a_order,
        integer,
    )?;
    let b = Tensor::drawn(client, b_format, &[k, n], b_order, integer)?;
    let d = Tensor::output(client, F32, &[batch, &[m, n]].concat(), DENSE)?;
    let gemm = tiling
        .into_iter()
        .fold(Gemm::new(&a.view, &b.view), Gemm::tiled);
    gemm.launch(client, &EpilogueSpec::new(Output::new(&d.view)))?;
    let sums = product(&a.values, &b.values, batch.iter().product(), [m, n, k]);
    d.expect_integers(
        client,
        &sums.iter().map(|sum| sum.value).collect::<Vec<_>>(),
    )
    .with_context(|| format!("{m}x{n}x{k} of {operands:?}"))
}

fn gemm_is_exact_on_small_integers_in_every_format_and_order(client: &Client) -> Result<Outcome> {
    // The padding aligns the rows in all but the last pair, so that the tensor's edge falls inside a
    // vector.
    for (operands, stages) in [
        ([(Bf16, Rows(5)), (Bf16, Columns(5))], 3),
        ([(F16, Columns(3)), (F16, Rows(2))], 2),
        ([(E4m3, Rows(5)), (E5m2, Rows(10))], 2),
        ([(E5m2Fnuz, Columns(1)), (E4m3Fnuz, Columns(0))], 2),
    ] {
        exact(
            client,
            &[],
            [45, 70, 203],
            operands,
            Some(GemmTiling { stages, ..SMALL }),
        )?;
    }
    Ok(Outcome::Passed)
}

/// On Hopper these use `wgmma`, with each operand both K-major and transposed.
fn gemm_is_exact_where_each_wave_has_whole_rows(client: &Client) -> Result<Outcome> {
    let most_lds = Target::of(client)?.lds_limit;
    for (operands, tile, waves, stages) in [
        ([(Bf16, DENSE), (Bf16, Columns(8))], [128, 64], 4, 3),
        ([(Bf16, DENSE), (Bf16, Rows(0))], [64, 64], 4, 2),
        ([(F16, Columns(6)), (F16, Rows(0))], [128, 128], 8, 2),
        ([(Bf16, Rows(1)), (E4m3Fnuz, Columns(0))], [64, 256], 4, 2),
    ] {
        if stages * (tile[0] + tile[1]) * 128 <= most_lds {
            let tiling = GemmTiling {
                tile,
                waves: [waves, 1],
                depth: 64,
                stages,
            };
            exact(client, &[], [130, tile[1] + 8, 200], operands, Some(tiling))?;
        }
    }
    Ok(Outcome::Passed)
}

/// The last vector of each operand is cut short by the end of its buffer.
fn gemm_reads_nothing_past_buffers_of_exact_size(client: &Client) -> Result<Outcome> {
    let operand = |lengths: [usize; 2]| {
        let values: Vec<_> = (0..lengths[0] * lengths[1])
            .map(|i| (i % 7) as f32 - 3.0)
            .collect();
        let buffer =
            client.create_from_slice(&crate::reference::encode(&values, Bf16, Overflow::Saturate));
        let values: Vec<_> = values.into_iter().map(f64::from).collect();
        anyhow::Ok((TensorView::dense(&buffer, Bf16, &lengths)?, values))
    };
    for [m, n, k] in [[1, 130, 70], [1, 1, 1]] {
        let (a, b) = (operand([m, k])?, operand([k, n])?);
        let d = Tensor::output(client, F32, &[m, n], DENSE)?;
        Gemm::new(&a.0, &b.0).launch(client, &EpilogueSpec::new(Output::new(&d.view)))?;
        let sums = product(&a.1, &b.1, 1, [m, n, k]);
        d.expect_integers(
            client,
            &sums.iter().map(|sum| sum.value).collect::<Vec<_>>(),
        )?;
    }
    Ok(Outcome::Passed)
}

/// Checks `count` random shapes and layouts, each with a tiling from `tiling`.
fn exact_at_random(
    client: &Client,
    count: u64,
    tiling: fn(&mut Rng) -> GemmTiling,
) -> Result<Outcome> {
    let mut rng = Rng::with_seed(count);
    for _ in 0..count {
        let shape = [100, 100, 300].map(|end| rng.usize(1..end));
        let format = [F16, Bf16, E4m3, E5m2Fnuz][rng.usize(..4)];
        let order = |rng: &mut Rng| [Rows as fn(_) -> _, Columns][rng.usize(..2)](rng.usize(0..4));
        let operands = [(); 2].map(|()| (format, order(&mut rng)));
        let tiling = tiling(&mut rng);
        exact(client, &[rng.usize(1..=2)], shape, operands, Some(tiling))
            .with_context(|| format!("{tiling:?}"))?;
    }
    Ok(Outcome::Passed)
}

fn gemm_is_exact_under_random_shapes_layouts_and_tilings(client: &Client) -> Result<Outcome> {
    exact_at_random(client, 8, |rng| {
        let waves = [rng.usize(1..=2), rng.usize(1..=2)];
        GemmTiling {
            tile: waves.map(|waves| 16 * waves * rng.usize(1..=4 - waves)),
            waves,
            stages: rng.usize(2..=3),
            ..SMALL
        }
    })
}

/// On Hopper, the problems with 16-bit or widened operands use `wgmma`.
fn gemm_is_exact_under_random_tilings_whose_waves_have_whole_rows(
    client: &Client,
) -> Result<Outcome> {
    exact_at_random(client, 3, |rng| GemmTiling {
        tile: [64, 64],
        waves: [4, 1],
        depth: 64,
        stages: rng.usize(2..=3),
    })
}

fn gemm_with_bias_and_gelu_writes_fp8_in_1x128_blocks(client: &Client) -> Result<Outcome> {
    let [m, n, k] = [128, 256, 96];
    let a = Tensor::drawn(client, Bf16, &[m, k], DENSE, signed)?;
    let b = Tensor::drawn(client, Bf16, &[k, n], Columns(0), signed)?;
    let bias = Tensor::drawn(client, Bf16, &[n], DENSE, signed)?;
    let (d, scales) = (
        Tensor::output(client, E4m3, &[m, n], DENSE)?,
        Tensor::output(client, F32, &[m, 2], DENSE)?,
    );
    let output = Output::quantized(&QuantizedTensor::new(
        &d.view,
        &scales.view,
        Scheme::new(E4m3, Block::ROW_128, Recipe::DEFAULT)?,
    )?);
    let epilogue = EpilogueSpec::new(output)
        .bias(Axis::Columns, &bias.view)
        .activation(Activation::GeluTanh);
    Gemm::new(&a.view, &b.view).launch(client, &epilogue)?;
    let sums = product(&a.values, &b.values, 1, [m, n, k])
        .into_iter()
        .zip(bias.values.iter().cycle());
    let expected: Vec<_> = sums
        .map(|(sum, &bias)| sum.plus(bias).activated(Activation::GeluTanh, true))
        .collect();
    expect_quantized(client, &d, &scales, 128, &expected)?;
    Ok(Outcome::Passed)
}

/// On NVIDIA the lanes store straight from their accumulators, and the last strips lie outside the
/// result.
fn gemm_finishes_a_wide_tile_strip_by_strip(client: &Client) -> Result<Outcome> {
    let [m, n, k] = [130, 168, 72];
    let a = Tensor::drawn(client, F16, &[m, k], DENSE, integer)?;
    let b = Tensor::drawn(client, F16, &[k, n], Columns(0), integer)?;
    let [rows, columns] =
        [m, n].map(|length| Tensor::drawn(client, F32, &[length], DENSE, integer));
    let (rows, columns, c) = (
        rows?,
        columns?,
        Tensor::drawn(client, F16, &[m, n], DENSE, integer)?,
    );
    let epilogue = EpilogueSpec::new(Output::new(&c.view))
        .scales(Axis::Rows, &rows.view)
        .beta(2.0, &c.view)
        .bias(Axis::Columns, &columns.view);
    let tiling = GemmTiling {
        tile: [128, 128],
        waves: [4, 1],
        depth: 64,
        stages: 2,
    };
    Gemm::new(&a.view, &b.view)
        .tiled(tiling)
        .launch(client, &epilogue)?;
    let sums = product(&a.values, &b.values, 1, [m, n, k])
        .into_iter()
        .enumerate();
    let expected = sums
        .map(|(i, sum)| sum.value * rows.values[i / n] + 2.0 * c.values[i] + columns.values[i % n]);
    c.expect_integers(client, &expected.collect::<Vec<_>>())?;
    Ok(Outcome::Passed)
}

fn gemm_applies_the_block_scales_of_fp8_operands(client: &Client) -> Result<Outcome> {
    let [m, n, k] = [40, 144, 272];
    let a = Tensor::drawn(client, E4m3, &[m, k], DENSE, signed)?;
    let b = Tensor::drawn(client, E4m3, &[k, n], Columns(0), signed)?;
    let a_scales = Tensor::drawn(client, F32, &[m, 3], Columns(0), positive)?;
    let b_scales = Tensor::drawn(client, F32, &[3, 2], Columns(0), positive)?;
    let d = Tensor::output(client, Bf16, &[m, n], DENSE)?;
    let scheme = Scheme::new(E4m3, Block::ROW_128, Recipe::DEFAULT)?;
    let left = QuantizedTensor::new(&a.view, &a_scales.view, scheme)?;
    let right = QuantizedTensor::new(
        &b.view,
        &b_scales.view,
        scheme.with_block(Block::SQUARE_128)?,
    )?;
    Gemm::quantized(&left, &right).launch(client, &EpilogueSpec::new(Output::new(&d.view)))?;
    let a: Vec<_> = (0..m * k)
        .map(|i| a.values[i] * a_scales.values[i / k * 3 + i % k / 128])
        .collect();
    let b: Vec<_> = (0..k * n)
        .map(|i| b.values[i] * b_scales.values[i / n / 128 * 2 + i % n / 128])
        .collect();
    let mut expected = product(&a, &b, 1, [m, n, k]);
    // These chips truncate fp8 terms to 13 fractional bits. The sums are promoted to f32 at least
    // every 128 elements of K.
    if matches!(
        Target::of(client)?.family(),
        Some(Family::Ada | Family::Hopper)
    ) {
        let [a, b] = [a, b].map(|values| Vec::from_iter(values.into_iter().map(f64::abs)));
        for (sum, size) in expected.iter_mut().zip(product(&a, &b, 1, [m, n, k])) {
            sum.error += size.value / 60.0;
        }
    }
    d.expect_near(client, &expected)?;
    Ok(Outcome::Passed)
}

fn gemm_of_one_element_and_of_no_depth_and_of_no_rows_is_right(client: &Client) -> Result<Outcome> {
    for shape in [[1, 1, 1], [3, 5, 0], [0, 5, 3]] {
        exact(client, &[], shape, [(F16, DENSE); 2], Some(SMALL))?;
    }
    Ok(Outcome::Passed)
}

fn gemm_without_a_matrix_instruction_takes_batches_that_share_b(
    client: &Client,
) -> Result<Outcome> {
    exact(
        client,
        &[2, 3],
        [9, 36, 20],
        [(F32, DENSE), (Bf16, Rows(4))],
        None,
    )?;
    Ok(Outcome::Passed)
}

fn gemm_writes_every_tile_of_whole_and_partial_bands(client: &Client) -> Result<Outcome> {
    let tiling = GemmTiling {
        tile: [48, 32],
        waves: [1, 2],
        ..SMALL
    };
    exact(
        client,
        &[2],
        [48 * 18 - 1, 96, 16],
        [(Bf16, DENSE), (Bf16, Columns(0))],
        Some(tiling),
    )?;
    Ok(Outcome::Passed)
}

fn gemm_names_the_operand_whose_lengths_do_not_fit(client: &Client) -> Result<Outcome> {
    let tensor = |lengths: &[usize]| {
        Ok::<_, anyhow::Error>(Tensor::output(client, F16, lengths, DENSE)?.view)
    };
    let (a, b, d) = (tensor(&[4, 6])?, tensor(&[6, 5])?, tensor(&[4, 5])?);
    let blocks = Scheme::new(E4m3, Block::ROW_128, Recipe::DEFAULT)?;
    let in_blocks = |lengths| QuantizedTensor::empty(client, blocks, lengths);
    let (gemm, plain) = (Gemm::new(&a, &b), EpilogueSpec::new(Output::new(&d)));
    for (gemm, epilogue, expected) in [
        (
            Gemm::new(&a, &b.transpose()?),
            plain.clone(),
            "operand B has the lengths [5, 6], but needs [6, 5]",
        ),
        (
            gemm.clone(),
            plain.clone().bias(Axis::Rows, &tensor(&[5])?),
            "bias has the lengths [5, 1], but needs [4, 1]",
        ),
        (
            gemm.clone(),
            plain.clone().bias(
                Axis::Rows,
                &TensorView::from_slice(client, &[1_i32; 4], &[4])?,
            ),
            "bias has the format i32, but needs a float format",
        ),
        (
            gemm.clone(),
            plain.clone().beta(1.0, &a),
            "tensor c has the lengths [4, 6]",
        ),
        (
            gemm.clone(),
            plain.clone().amax(&tensor(&[1])?),
            "amax has the format f16, but needs f32",
        ),
        (
            gemm.clone(),
            EpilogueSpec::new(Output::new(&a.slice(1, 0..5)?)),
            "overlaps",
        ),
        (
            Gemm::quantized(&in_blocks(&[4, 6])?, &in_blocks(&[6, 5])?),
            plain.clone(),
            "but B has `1x128`",
        ),
        (
            gemm.clone().tiled(GemmTiling { stages: 0, ..SMALL }),
            plain.clone(),
            "needs at least",
        ),
        (
            gemm.clone().tiled(GemmTiling {
                stages: 99,
                ..SMALL
            }),
            plain.clone(),
            "at most 32",
        ),
        (
            gemm.clone().tiled(GemmTiling {
                stages: 32,
                ..SMALL
            }),
            plain.clone(),
            "bytes of LDS",
        ),
        (
            gemm.tiled(GemmTiling { depth: 0, ..SMALL }),
            plain,
            "but is 0",
        ),
    ] {
        let message = gemm
            .launch(client, &epilogue)
            .err()
            .context(expected)?
            .to_string();
        ensure!(
            message.contains(expected),
            "`{message}` does not say `{expected}`"
        );
    }
    Ok(Outcome::Passed)
}

/// SiLU of the gate projection, on the embeddings of some tokens.
fn gemm_computes_the_first_gate_of_smollm2(client: &Client) -> Result<Outcome> {
    let Some(path) = std::env::var_os(MODEL) else {
        return Ok(Outcome::Skipped(format!(
            "{MODEL} does not name SmolLM2's safetensors file"
        )));
    };
    let file = std::fs::read(&path).with_context(|| format!("cannot read {}", path.display()))?;
    let model = safetensors::SafeTensors::deserialize(&file)?;
    let [m, n, k] = [77, 1536, 576];
    let rows = |name: &str, rows: usize| {
        let bytes = model.tensor(name)?.data().get(..rows * k * Bf16.bytes());
        let values = crate::reference::decode(bytes.context("the file is not SmolLM2-135M")?, Bf16);
        Tensor::new(client, Bf16, &[rows, k], DENSE, &values)
    };
    let (tokens, gate) = (
        rows("model.embed_tokens.weight", m)?,
        rows("model.layers.0.mlp.gate_proj.weight", n)?,
    );
    let d = Tensor::output(client, Bf16, &[m, n], DENSE)?;
    let epilogue = EpilogueSpec::new(Output::new(&d.view)).activation(Activation::Silu);
    Gemm::new(&tokens.view, &gate.view.transpose()?).launch(client, &epilogue)?;
    let b: Vec<_> = (0..k * n).map(|i| gate.values[i % n * k + i / n]).collect();
    let sums = product(&tokens.values, &b, 1, [m, n, k]).into_iter();
    d.expect_near(
        client,
        &sums
            .map(|z| z.activated(Activation::Silu, false))
            .collect::<Vec<_>>(),
    )?;
    Ok(Outcome::Passed)
}
