//! Inputs that broke other libraries, each with its right result, and calls that must be refused.

use anyhow::{Context, Result, ensure};
use cubecl::client::Client;
use fastrand::Rng;
use wavetile::{
    Error,
    Format::{self, Bf16, E4m3, E4m3Fnuz, E5m2, E8m0, F16, F32},
    quant::{Block, QuantizedTensor, Recipe, Scheme},
};
use wavetile_kernels::{Amax, Extras, amax, dequantize, quantize, quantize_with, reencode_fnuz};

use super::{
    reference,
    tensors::{Pair, Tensor, dense},
};
use crate::{Case, Outcome, case::case, reference::decode, windows::strided::Strided};

pub(super) fn cases() -> Vec<Case> {
    vec![
        case!(quick a_zero_block_gives_zeros_and_a_finite_scale),
        case!(quick the_largest_value_and_a_nan_are_found_in_every_place_of_a_block),
        case!(quick each_recipe_rounds_14_25_under_an_amax_of_21_its_own_way),
        case!(scales_are_stored_column_major_when_their_view_says_so),
        case!(amax_covers_only_the_view),
        case!(amax_accumulates_only_when_asked),
        case!(quick ocp_codes_keep_their_values_as_fnuz_under_doubled_scales),
        case!(supplied_scales_of_any_size_divide_exactly_beside_every_tie),
        case!(dequantising_saturates_only_finite_products),
        case!(rows_take_e8m0_scales_in_one_column_and_in_any_layout),
        case!(empty_tensors_are_quantised),
        case!(a_call_that_does_not_fit_is_refused_and_writes_nothing),
    ]
}

fn quantized<'a>(
    client: &'a Client,
    values: &[f32],
    lengths: &[usize],
    scheme: Scheme,
) -> Result<Pair<'a>> {
    let source = Tensor::of(client, dense(Bf16, lengths), values)?;
    let pair = Pair::new(client, lengths, scheme, dense)?;
    quantize(client, &source.view, &pair.tensor)?;
    Ok(pair)
}

fn usual(block: Block) -> Result<Scheme> {
    Ok(Scheme::new(E4m3, block, Recipe::named("default", block)?)?)
}

fn a_zero_block_gives_zeros_and_a_finite_scale(client: &Client) -> Result<Outcome> {
    let values = [[448.0; 128], [0.0; 128], [-896.0; 128]].concat();
    let pair = quantized(client, &values, &[1, 384], usual(Block::ROW_128)?)?;
    pair.codes
        .expect(&[[0x7e; 128], [0; 128], [0xfe; 128]].concat())?;
    pair.scales.expect_values(&[1.0, 1e-10 / 448.0, 2.0])?;
    let pair = quantized(client, &values, &[1, 384], usual(Block::MX)?)?;
    ensure!(pair.scales.read()? == [[127; 4], [0; 4], [128; 4]].concat());
    Ok(Outcome::Passed)
}

fn the_largest_value_and_a_nan_are_found_in_every_place_of_a_block(
    client: &Client,
) -> Result<Outcome> {
    let diagonal = |side: usize, value: f32| -> Vec<f32> {
        (0..side * side)
            .map(|n| if n / side == n % side { value } else { 1.0 })
            .collect()
    };
    let pair = quantized(
        client,
        &diagonal(32, f32::NAN),
        &[32, 32],
        usual(Block::MX)?,
    )?;
    ensure!(pair.scales.read()? == [0xff; 32]);
    pair.codes.expect(&[0x7f; 32 * 32])?;
    for (block, side) in [(Block::ROW_128, 128), (Block::Row, 512)] {
        let pair = quantized(
            client,
            &diagonal(side, -896.0),
            &[side, side],
            usual(block)?,
        )?;
        pair.scales.expect_values(&vec![2.0; side])?;
    }
    Ok(Outcome::Passed)
}

fn each_recipe_rounds_14_25_under_an_amax_of_21_its_own_way(client: &Client) -> Result<Outcome> {
    for (name, code) in [
        ("default", 0x7a),
        ("deepseek", 0x7a),
        ("aiter", 0x79),
        ("deepgemm", 0x79),
    ] {
        let scheme = Scheme::new(E4m3, Block::ROW_128, Recipe::named(name, Block::ROW_128)?)?;
        let pair = quantized(client, &[21.0, 14.25], &[1, 2], scheme)?;
        pair.codes.expect(&[0x7e, code]).context(name)?;
    }
    Ok(Outcome::Passed)
}

fn scales_are_stored_column_major_when_their_view_says_so(client: &Client) -> Result<Outcome> {
    let values: Vec<_> = (1..=6_u8)
        .flat_map(|n| [448.0 * f32::from(n); 128])
        .collect();
    let source = Tensor::of(client, dense(Bf16, &[3, 256]), &values)?;
    let elements = Tensor::new(client, dense(E4m3, &[3, 256]), &[])?;
    let stored = Tensor::new(client, dense(F32, &[2, 3]), &[])?;
    let output = QuantizedTensor::new(
        &elements.view,
        &stored.view.transpose()?,
        usual(Block::ROW_128)?,
    )?;
    quantize(client, &source.view, &output)?;
    stored.expect_values(&[1.0, 3.0, 5.0, 2.0, 4.0, 6.0])?;
    Ok(Outcome::Passed)
}

fn amax_covers_only_the_view(client: &Client) -> Result<Outcome> {
    let inside = |n: usize| (1..577).contains(&(n / 2054)) && (3..2051).contains(&(n % 2054));
    // 448 and 1e30 in bf16.
    let codes = (0..578 * 2054).map(|n| if inside(n) { 0x43e0_u16 } else { 0x714a });
    let buffer = client.create_from_slice(bytemuck::cast_slice(&codes.collect::<Vec<_>>()));
    let source = wavetile::TensorView::dense(&buffer, Bf16, &[578, 2054])?;
    let source = source.slice(0, 1..577)?.slice(1, 3..2051)?;
    let scheme = usual(Block::SQUARE_128)?;
    let pair = Pair::new(client, &[576, 2048], scheme, dense)?;
    quantize(client, &source, &pair.tensor)?;
    pair.scales.expect_values(&[1.0; 5 * 16])?;
    Ok(Outcome::Passed)
}

fn amax_accumulates_only_when_asked(client: &Client) -> Result<Outcome> {
    let values = [-3.0, 1.0, 2.0, 7.0, f32::NAN, 0.0];
    let source = Tensor::of(client, dense(F16, &[3, 2]), &values)?;
    let largest = Tensor::of(client, dense(F32, &[3, 1]), &[5.0; 3])?;
    amax(
        client,
        &source.view,
        Amax::Accumulate(&largest.view),
        Block::Row,
    )?;
    largest.expect_values(&[5.0, 7.0, f32::NAN])?;
    amax(client, &source.view, Amax::Reset(&largest.view), Block::Row)?;
    largest.expect_values(&[3.0, 7.0, f32::NAN])?;
    Ok(Outcome::Passed)
}

fn ocp_codes_keep_their_values_as_fnuz_under_doubled_scales(client: &Client) -> Result<Outcome> {
    let reencoded = |from: Format, codes: &[u8], format: Format, scales: &[u8]| {
        // One scale for all the codes, or one for each.
        let lengths = [codes.len(), scales.len() / format.bytes()];
        let block = if lengths[1] == 1 {
            Block::Tensor
        } else {
            Block::Of(1, 1)
        };
        let pair = |of, codes: &[u8], scales: &[u8]| {
            let codes = Tensor::new(client, dense(of, &lengths[..1]), codes)?;
            let scales = Tensor::new(client, dense(format, &lengths[1..]), scales)?;
            Pair::of(codes, scales, Scheme::new(of, block, Recipe::DEFAULT)?)
        };
        let (source, output) = (pair(from, codes, scales)?, pair(from.sibling(), &[], &[])?);
        reencode_fnuz(client, &source.tensor, &output.tensor)?;
        anyhow::Ok((output.codes.read()?, output.scales.read()?))
    };
    let (codes, scale) = reencoded(
        E4m3,
        &[0x7e, 0x80, 0x01, 0xfe, 0x7f],
        F32,
        &0.5_f32.to_le_bytes(),
    )?;
    ensure!(codes == [0x7e, 0x00, 0x01, 0xfe, 0x80] && scale == 1_f32.to_le_bytes());

    let every: Vec<u8> = (0..=255).collect();
    for from in [E4m3, E5m2] {
        let (codes, scales) = reencoded(from, &every, E8m0, &every)?;
        ensure!(
            scales
                .into_iter()
                .eq(every.iter().map(|byte| byte.saturating_add(1)))
        );
        for (old, new) in decode(&every, from)
            .into_iter()
            .zip(decode(&codes, from.sibling()))
        {
            ensure!(
                if old.is_finite() {
                    new * 2.0 == old
                } else {
                    new.is_nan()
                },
                "{old} became {new}"
            );
        }
    }
    Ok(Outcome::Passed)
}

/// Each row has its own scale. Its elements are close to that scale times a rounding tie of e4m3 or
/// e5m2. There, an error in the last bit of the quotient changes the code.
fn supplied_scales_of_any_size_divide_exactly_beside_every_tie(client: &Client) -> Result<Outcome> {
    const SPECIAL: [f32; 8] = [
        0.0,
        -0.0,
        f32::INFINITY,
        f32::NAN,
        f32::MAX,
        -1.5,
        1e-45,
        1e-30,
    ];
    let mut rng = Rng::with_seed(3);
    let drawn = (0..504).map(|n| f32::from_bits(((n / 2) << 23) | rng.u32(..1 << 23)));
    let scales: Vec<_> = drawn.chain(SPECIAL).collect();
    let row = |&scale: &f32| {
        let ties = (16..32_u8).flat_map(|tie| [8.0, -1.0 / 16384.0].map(|by| f32::from(tie) * by));
        let ties = ties.chain([1.5 / 131072.0, 0.5 / 131072.0]);
        let beside =
            move |tie: f32| [-1, 0, 1].map(|by| (tie * scale).to_bits().wrapping_add_signed(by));
        ties.flat_map(beside).map(f32::from_bits).chain(SPECIAL)
    };
    let values: Vec<_> = scales.iter().flat_map(row).collect();
    let lengths = [scales.len(), values.len() / scales.len()];
    let source = Tensor::of(client, dense(F32, &lengths), &values)?;
    let supplied = Tensor::of(client, dense(F32, &[lengths[0], 1]), &scales)?;
    for (format, recipe) in [
        (E4m3, Recipe::DEFAULT),
        (Format::E5m2Fnuz, Recipe::DEFAULT),
        (E4m3Fnuz, Recipe::DEFAULT.with_bound(224.0)),
    ] {
        let scheme = Scheme::new(format, Block::Row, recipe)?;
        let elements = Tensor::new(client, dense(format, &lengths), &[])?;
        let output = QuantizedTensor::new(&elements.view, &supplied.view, scheme)?;
        quantize_with(client, &source.view, &output, Extras::default())?;
        elements.expect(&reference::quantize_with(
            &values, &lengths, &scales, scheme,
        ))?;
    }
    Ok(Outcome::Passed)
}

fn dequantising_saturates_only_finite_products(client: &Client) -> Result<Outcome> {
    // 57344, -57344, infinity and 1.
    let elements = Tensor::new(
        client,
        dense(E5m2, &[2, 4]),
        &[0x7b, 0xfb, 0x7c, 0x3c].repeat(2),
    )?;
    let (scale, infinity) = (2_f32.powi(120), f32::INFINITY);
    let scales = Tensor::of(client, dense(F32, &[2, 1]), &[scale, infinity])?;
    let pair = Pair::of(
        elements,
        scales,
        Scheme::new(E5m2, Block::Row, Recipe::DEFAULT)?,
    )?;
    for (format, largest) in [(F16, 65504.0), (Bf16, 3.389_531_4e38), (F32, f32::MAX)] {
        let restored = Tensor::new(client, dense(format, &[2, 4]), &[])?;
        dequantize(client, &pair.tensor, &restored.view)?;
        let rows = [
            [largest, -largest, infinity, scale.min(largest)],
            [infinity, -infinity, infinity, infinity],
        ];
        restored.expect_values(rows.as_flattened())?;
    }
    Ok(Outcome::Passed)
}

fn rows_take_e8m0_scales_in_one_column_and_in_any_layout(client: &Client) -> Result<Outcome> {
    let scheme = Scheme::new(E4m3, Block::Row, Recipe::MX)?;
    let (rows, columns) = ([0, 1], [1, 0]);
    for (lengths, from, to) in [
        ([4, 1], rows, rows),
        ([4, 64], columns, rows),
        ([4, 64], rows, columns),
    ] {
        let values: Vec<_> = (0..lengths[0] * lengths[1])
            .map(|n| 3.0 - n as f32)
            .collect();
        let source = Tensor::of(client, Strided::nested(Bf16, &lengths, &from, 0), &values)?;
        let pair = Pair::new(client, &lengths, scheme, |format, lengths| {
            Strided::nested(format, lengths, &to, 0)
        })?;
        quantize(client, &source.view, &pair.tensor)?;
        pair.expect(&values)?;
    }
    Ok(Outcome::Passed)
}

fn empty_tensors_are_quantised(client: &Client) -> Result<Outcome> {
    for block in Block::NAMED {
        for lengths in [[0, 256], [3, 0]] {
            let scheme = usual(block)?;
            quantized(client, &[], &lengths, scheme)?.expect(&[])?;
        }
    }
    Ok(Outcome::Passed)
}

fn a_call_that_does_not_fit_is_refused_and_writes_nothing(client: &Client) -> Result<Outcome> {
    let refused = |result: Result<(), Error>, phrase: &str| {
        let message = result
            .err()
            .with_context(|| format!("`{phrase}` was accepted"))?
            .to_string();
        ensure!(message.contains(phrase), "`{phrase}` is not in: {message}");
        Ok(())
    };
    let scheme = |format, block, recipe| Scheme::new(format, block, recipe).map(drop);
    refused(
        scheme(Bf16, Block::Row, Recipe::DEFAULT),
        "bf16 is not an fp8 type",
    )?;
    refused(scheme(E4m3, Block::Of(0, 4), Recipe::DEFAULT), "is empty")?;
    refused(
        scheme(E4m3Fnuz, Block::Row, Recipe::DEFAULT.with_bound(448.0)),
        "from 4 to 240",
    )?;
    refused(
        scheme(
            E4m3,
            Block::Row,
            Recipe {
                floor: 0.0,
                ..Recipe::DEFAULT
            },
        ),
        "at least 1e-20",
    )?;
    refused(
        Recipe::named("mx-floor", Block::Row).map(drop),
        "default, deepseek",
    )?;

    let source = Tensor::of(client, dense(F32, &[2, 256]), &[1.0; 512])?;
    let junk = |format, lengths: &[usize]| {
        anyhow::Ok(Tensor::new(client, dense(format, lengths), &[])?.view)
    };
    let elements = junk(E4m3, &[2, 256])?;
    let call = |scales, block| {
        let scheme = Scheme::new(E4m3, block, Recipe::DEFAULT)?;
        quantize(
            client,
            &source.view,
            &QuantizedTensor::new(&elements, &scales, scheme)?,
        )
    };
    refused(
        call(junk(F32, &[2, 1])?, Block::ROW_128),
        "[2, 1], but needs [2, 2]",
    )?;
    refused(
        call(junk(E8m0, &[2, 2])?, Block::ROW_128),
        "only powers of two",
    )?;
    refused(
        call(junk(Bf16, &[2, 2])?, Block::ROW_128),
        "format bf16, but needs f32",
    )?;
    refused(
        call(junk(F32, &[2, 3])?, Block::Of(1, 96)),
        "powers of two, not 1x96",
    )?;
    let broadcast = Tensor::new(client, Strided::new(F32, &[2, 2], &[0, 1]), &[])?;
    refused(
        call(broadcast.view, Block::ROW_128),
        "two elements in one place",
    )?;
    let shifted = client.create_from_slice(&[0; 16]).offset_start(2);
    let unaligned = wavetile::TensorView::dense(&shifted, F32, &[1])?;
    refused(
        amax(client, &source.view, Amax::Reset(&unaligned), Block::Tensor),
        "multiple of 4 bytes",
    )?;
    refused(call(unaligned, Block::Tensor), "multiple of 4 bytes")?;
    let whole = Scheme::new(E4m3, Block::Tensor, Recipe::MX)?;
    // No workgroup can hold this whole tensor, and an amax cannot be accumulated in an E8M0 scale.
    let large = junk(F32, &[512, 512])?;
    let pair = Pair::new(client, &[512, 512], whole, dense)?;
    refused(
        quantize(client, &large, &pair.tensor),
        &format!("(`tensor`) of {large}"),
    )?;
    let in_the_source = source
        .view
        .with_descriptor(wavetile::Descriptor::dense(&[1])?)?;
    refused(call(in_the_source, Block::Tensor), "overlaps")?;
    source.expect_values(&[1.0; 512])?;
    Ok(Outcome::Passed)
}
