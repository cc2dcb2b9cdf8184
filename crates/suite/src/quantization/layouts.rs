//! Seeded shapes, layouts and schemes, against the reference, with guard bytes on all sides.

use anyhow::{Context, Result};
use cubecl::client::Client;
use fastrand::Rng;
use wavetile::{
    Format,
    quant::{Block, QuantizedTensor, Recipe, Scheme},
};
use wavetile_kernels::{Amax, Extras, amax, dequantize, quantize, quantize_both, quantize_with};

use super::{
    reference::{self, spread},
    tensors::{Pair, Tensor, dense},
};
use crate::{Case, Outcome, case::case, reference::decode, windows::strided::Strided};

pub(super) fn cases() -> Vec<Case> {
    vec![
        case!(slow any_layout_quantises_as_the_reference_does),
        case!(slow any_layout_dequantises_as_the_reference_does),
        case!(any_layout_gives_the_amax_of_each_block),
        case!(slow both_orientations_get_their_own_scales_from_the_source),
        case!(dense_outputs_in_both_orientations_may_have_different_schemes),
        case!(slow supplied_scales_give_a_copy_its_transpose_and_the_amax),
        case!(large_tensors_quantise_and_dequantise_as_the_reference_does),
        case!(slow rows_of_every_class_of_length_are_quantised),
        case!(e8m0_scales_suit_a_block_and_its_transpose_alike),
        case!(slow many_small_matrices_give_what_the_reference_does),
        case!(the_amax_of_narrow_matrices_is_reset_or_accumulated),
    ]
}

const WIDE: [Format; 3] = [Format::Bf16, Format::F16, Format::F32];
const FP8: [Format; 4] = [
    Format::E4m3,
    Format::E5m2,
    Format::E4m3Fnuz,
    Format::E5m2Fnuz,
];
const BLOCKS: [Block; 8] = [
    Block::Tensor,
    Block::Row,
    Block::ROW_128,
    Block::SQUARE_128,
    Block::MX,
    Block::Column,
    Block::Of(64, 1),
    Block::Of(2, 4),
];

fn pick<T: Copy>(rng: &mut Rng, choices: &[T]) -> T {
    choices[rng.usize(..choices.len())]
}

/// A dense, pitched or permuted layout, with any start offset that the format allows.
fn any_layout(rng: &mut Rng, format: Format, lengths: &[usize]) -> Strided {
    let mut order: Vec<_> = (0..lengths.len()).collect();
    match rng.u8(..4) {
        0 | 1 => return dense(format, lengths),
        2 => rng.shuffle(&mut order),
        _ => {}
    }
    let before = pick(rng, &[0, 1, 3, 16]) * format.bytes();
    Strided::nested(format, lengths, &order, pick(rng, &[0, 1, 16])).guarded(before, 7)
}

/// A source, and the scheme to try on it.
struct Draw<'a> {
    lengths: Vec<usize>,
    source: Tensor<'a>,
    values: Vec<f32>,
    scheme: Scheme,
}

fn draw<'a>(
    client: &'a Client,
    rng: &mut Rng,
    block: Block,
    lengths: &[usize],
) -> Result<Draw<'a>> {
    let format = pick(rng, &WIDE);
    let layout = any_layout(rng, format, lengths);
    let bytes = layout.random(rng);
    let recipe = pick(rng, Recipe::all_for(block)).1;
    Ok(Draw {
        lengths: lengths.to_vec(),
        source: Tensor::new(client, layout, &bytes)?,
        values: decode(&bytes, format),
        scheme: Scheme::new(pick(rng, &FP8), block, recipe)?,
    })
}

fn for_draws(
    client: &Client,
    (count, least_rank): (usize, usize),
    check: impl Fn(&mut Rng, &Draw<'_>) -> Result<()>,
) -> Result<Outcome> {
    for (seed, block) in (0..).zip(BLOCKS.into_iter().cycle().take(count)) {
        let rng = &mut Rng::with_seed(seed + 1000 * count as u64);
        let (rows, columns) = (
            pick(rng, &[1, 5, 64, 131]),
            pick(rng, &[1, 7, 96, 128, 203, 256]),
        );
        // Every kind of block is tested with at least one height at which the tiles of a transpose
        // overlap.
        let rows = if seed < BLOCKS.len() as u64 {
            291
        } else {
            rows
        };
        let lengths = [2, pick(rng, &[1, 2]), rows, columns];
        let rank = pick(rng, &[1, 2, 2, 2, 3, 4]).max(least_rank);
        let draw = draw(client, rng, block, &lengths[4 - rank..])?;
        check(rng, &draw).with_context(|| format!("{} as {:?}", draw.source.view, draw.scheme))?;
    }
    Ok(Outcome::Passed)
}

/// The lengths and the elements with the last two axes swapped.
fn transposed<T: Copy>(lengths: &[usize], elements: &[T]) -> (Vec<usize>, Vec<T>) {
    let (mut lengths, rank) = (lengths.to_vec(), lengths.len());
    lengths.swap(rank - 2, rank - 1);
    let (rows, columns) = (lengths[rank - 2], lengths[rank - 1]);
    let turn = |matrix: &[T]| -> Vec<T> {
        (0..matrix.len())
            .map(|n| matrix[n % columns * rows + n / columns])
            .collect()
    };
    (
        lengths,
        elements.chunks(rows * columns).flat_map(turn).collect(),
    )
}

fn any_layout_quantises_as_the_reference_does(client: &Client) -> Result<Outcome> {
    for_draws(client, (48, 1), |rng, draw| {
        let layout = |format, it: &[usize]| any_layout(rng, format, it);
        let pair = Pair::new(client, &draw.lengths, draw.scheme, layout)?;
        quantize(client, &draw.source.view, &pair.tensor)?;
        pair.expect(&draw.values)
    })
}

fn any_layout_dequantises_as_the_reference_does(client: &Client) -> Result<Outcome> {
    for_draws(client, (32, 1), |rng, draw| {
        let (lengths, scheme, to) = (&draw.lengths, draw.scheme, pick(rng, &WIDE));
        let (block, from) = (scheme.block(), scheme.format());
        let (codes, scales) = reference::quantize(&draw.values, lengths, scheme);
        let layout = any_layout(rng, scheme.scale_format(), &block.scale_lengths(lengths));
        let stored = Tensor::new(client, any_layout(rng, from, lengths), &codes)?;
        let pair = Pair::of(stored, Tensor::of(client, layout, &scales)?, scheme)?;
        let restored = Tensor::new(client, any_layout(rng, to, lengths), &[])?;
        dequantize(client, &pair.tensor, &restored.view)?;
        let scales = spread(&scales, lengths, block);
        restored.expect(&reference::dequantize(&codes, from, &scales, to))
    })
}

fn any_layout_gives_the_amax_of_each_block(client: &Client) -> Result<Outcome> {
    for_draws(client, (23, 1), |rng, draw| {
        let (lengths, block) = (&draw.lengths, draw.scheme.block());
        let layout = any_layout(rng, Format::F32, &block.scale_lengths(lengths));
        let largest = Tensor::new(client, layout, &[])?;
        amax(client, &draw.source.view, Amax::Reset(&largest.view), block)?;
        largest.expect_values(&reference::amax(&draw.values, lengths, block))
    })
}

fn both_orientations_get_their_own_scales_from_the_source(client: &Client) -> Result<Outcome> {
    for_draws(
        client,
        (24, 2),
        |rng,
         Draw {
             lengths,
             source,
             values,
             scheme,
         }| {
            let (swapped, turned) = transposed(lengths, values);
            let mut layout = |format, it: &[usize]| any_layout(rng, format, it);
            let first = Pair::new(client, lengths, *scheme, &mut layout)?;
            let second = Pair::new(client, &swapped, *scheme, layout)?;
            quantize_both(client, &source.view, &first.tensor, &second.tensor)?;
            first.expect(values)?;
            second.expect(&turned).context("transposed")
        },
    )
}

/// In the first case, each tile is quantised in two halves. In the second, the tiles are taller than
/// usual. In the third, they overlap.
fn dense_outputs_in_both_orientations_may_have_different_schemes(
    client: &Client,
) -> Result<Outcome> {
    for (lengths, blocks) in [
        ([208, 144], [Block::ROW_128, Block::SQUARE_128]),
        ([291, 70], [Block::ROW_128, Block::ROW_128]),
        ([291, 70], [Block::MX, Block::MX]),
        // Both outputs are stored in half vectors.
        ([8200, 40], [Block::MX, Block::ROW_128]),
    ] {
        let layout = dense(Format::Bf16, &lengths);
        let bytes = layout.random(&mut Rng::with_seed(7));
        let (source, values) = (
            Tensor::new(client, layout, &bytes)?,
            decode(&bytes, Format::Bf16),
        );
        let (swapped, turned) = transposed(&lengths, &values);
        let scheme = |format, block| Scheme::new(format, block, Recipe::default_for(block));
        let first = Pair::new(client, &lengths, scheme(Format::E4m3, blocks[0])?, dense)?;
        let second = Pair::new(client, &swapped, scheme(Format::E5m2, blocks[1])?, dense)?;
        quantize_both(client, &source.view, &first.tensor, &second.tensor)?;
        (first.expect(&values).and(second.expect(&turned)))
            .with_context(|| format!("{lengths:?} in {blocks:?}"))?;
    }
    Ok(Outcome::Passed)
}

fn supplied_scales_give_a_copy_its_transpose_and_the_amax(client: &Client) -> Result<Outcome> {
    for_draws(
        client,
        (25, 2),
        |rng,
         Draw {
             lengths,
             source,
             values,
             scheme,
         }| {
            let (block, format) = (scheme.block(), scheme.format());
            let layout = any_layout(rng, Format::F32, &block.scale_lengths(lengths));
            let factors = decode(&layout.random(rng), Format::F32);
            let supplied = Tensor::of(client, layout, &factors)?;
            let (inverse_scales, codes) = if rng.bool() {
                let codes = reference::quantize_with(values, lengths, &factors, *scheme);
                (None, codes)
            } else {
                let products = values
                    .iter()
                    .zip(spread(&factors, lengths, block))
                    .map(|(x, r)| x * r);
                (Some(&supplied.view), reference::rounded(products, *scheme))
            };
            let (swapped, turned) = transposed(lengths, &codes);
            let first = Tensor::new(client, any_layout(rng, format, lengths), &[])?;
            let second = Tensor::new(client, any_layout(rng, format, &swapped), &[])?;
            let largest = Tensor::of(client, dense(Format::F32, &[1]), &[1e9])?;
            let extras = Extras {
                inverse_scales,
                transposed: Some(&second.view),
                amax: Some(Amax::Reset(&largest.view)),
            };
            let output = QuantizedTensor::new(&first.view, &supplied.view, *scheme)?;
            quantize_with(client, &source.view, &output, extras)?;
            first.expect(&codes)?;
            second.expect(&turned).context("transposed")?;
            largest.expect_values(&reference::amax(values, lengths, Block::Tensor))
        },
    )
}

/// Tensors with a million elements use different tilings.
fn large_tensors_quantise_and_dequantise_as_the_reference_does(client: &Client) -> Result<Outcome> {
    for (block, lengths) in [
        (Block::Row, [4200, 251]),
        (Block::ROW_128, [1024, 1024]),
        // Over 8192 rows, a matrix gets half vectors, or a tile that fits its rows.
        (Block::ROW_128, [8193, 136]),
        (Block::Row, [8193, 515]),
    ] {
        let (layout, scheme) = (
            dense(Format::Bf16, &lengths),
            Scheme::new(Format::E4m3, block, Recipe::DEFAULT)?,
        );
        let bytes = layout.random(&mut Rng::with_seed(2));
        let (codes, scales) = reference::quantize(&decode(&bytes, Format::Bf16), &lengths, scheme);
        let (wide, pair) = (
            Tensor::new(client, layout, &bytes)?,
            Pair::new(client, &lengths, scheme, dense)?,
        );
        quantize(client, &wide.view, &pair.tensor)?;
        pair.scales.expect_values(&scales)?;
        pair.codes.expect(&codes)?;
        dequantize(client, &pair.tensor, &wide.view)?;
        let scales = spread(&scales, &lengths, block);
        wide.expect(&reference::dequantize(
            &codes,
            Format::E4m3,
            &scales,
            Format::Bf16,
        ))?;
    }
    Ok(Outcome::Passed)
}

fn rows_of_every_class_of_length_are_quantised(client: &Client) -> Result<Outcome> {
    let few = [
        33, 301, 777, 896, 1536, 2047, 2049, 4099, 7168, 8193, 28672, 65537,
    ];
    // The tile is narrower than 512 only if the tensor has very many rows.
    for [rows, columns] in few
        .map(|columns| [3, columns])
        .into_iter()
        .chain([[8200, 24], [8200, 48]])
    {
        let rng = &mut Rng::with_seed(columns as u64);
        let Draw {
            lengths,
            source,
            values,
            scheme,
        } = draw(client, rng, Block::Row, &[rows, columns])?;
        let pair = Pair::new(client, &lengths, scheme, dense)?;
        quantize(client, &source.view, &pair.tensor)?;
        pair.expect(&values)
            .with_context(|| source.view.to_string())?;
    }
    Ok(Outcome::Passed)
}

/// An amax cannot be accumulated in an E8M0 scale, so one workgroup must hold each of these blocks.
fn e8m0_scales_suit_a_block_and_its_transpose_alike(client: &Client) -> Result<Outcome> {
    let cases: [(Block, &[usize]); 6] = [
        (Block::Column, &[16, 64]),
        (Block::Column, &[2, 300, 7]),
        (Block::Tensor, &[16, 64]),
        (Block::Of(256, 1), &[300, 40]),
        (Block::Of(256, 256), &[16, 64]),
        (Block::Of(32, 1024), &[70, 33]),
    ];
    for (seed, (block, lengths)) in (0..).zip(cases) {
        let scheme = Scheme::new(Format::E4m3, block, Recipe::MX)?;
        let bytes = dense(Format::Bf16, lengths).random(&mut Rng::with_seed(seed));
        let source = Tensor::new(client, dense(Format::Bf16, lengths), &bytes)?;
        let (values, pair) = (
            decode(&bytes, Format::Bf16),
            Pair::new(client, lengths, scheme, dense)?,
        );
        let (swapped, turned) = transposed(lengths, &values);
        let other = Pair::new(client, &swapped, scheme.transposed(), dense)?;
        let check = || {
            quantize(client, &source.view, &pair.tensor)?;
            pair.expect(&values)?;
            quantize(client, &source.view.transpose()?, &other.tensor)?;
            other.expect(&turned)?;
            let other = Pair::new(client, &swapped, scheme, dense)?;
            quantize_both(client, &source.view, &pair.tensor, &other.tensor)?;
            other.expect(&turned)
        };
        check().with_context(|| format!("{lengths:?} in blocks of {block}"))?;
    }
    Ok(Outcome::Passed)
}

/// A batch of small matrices is either reshaped into rows, or gets a tile of the matrices' size.
fn many_small_matrices_give_what_the_reference_does(client: &Client) -> Result<Outcome> {
    let shapes: [&[usize]; 7] = [
        &[96, 87, 3, 3],
        &[70, 5, 7],
        &[9, 11, 1, 1],
        &[8200, 5],
        &[64, 3, 131],
        &[65, 131, 2],
        &[8, 9, 1, 20],
    ];
    let cases = BLOCKS
        .into_iter()
        .flat_map(|block| shapes.map(|it| (block, it)));
    for (seed, (block, lengths)) in (0..).zip(cases) {
        let rng = &mut Rng::with_seed(seed);
        let Draw {
            source,
            values,
            scheme,
            ..
        } = draw(client, rng, block, lengths)?;
        let mut check = || {
            let pair = Pair::new(client, lengths, scheme, |format, it| {
                any_layout(rng, format, it)
            })?;
            quantize(client, &source.view, &pair.tensor)?;
            pair.expect(&values)?;

            let layout = any_layout(rng, Format::F32, &block.scale_lengths(lengths));
            let largest = Tensor::new(client, layout, &[])?;
            amax(client, &source.view, Amax::Reset(&largest.view), block)?;
            largest.expect_values(&reference::amax(&values, lengths, block))?;

            let restored = Tensor::new(client, any_layout(rng, Format::F32, lengths), &[])?;
            dequantize(client, &pair.tensor, &restored.view)?;
            let (codes, scales) = (
                pair.codes.read()?,
                spread(&pair.scales.values()?, lengths, block),
            );
            restored.expect(&reference::dequantize(
                &codes,
                scheme.format(),
                &scales,
                Format::F32,
            ))
        };
        check().with_context(|| format!("{} as {scheme:?}", source.view))?;
    }
    Ok(Outcome::Passed)
}

/// The kernel reads the blocks of narrow matrices as long rows. It reads the partial last block of
/// each matrix separately.
fn the_amax_of_narrow_matrices_is_reset_or_accumulated(client: &Client) -> Result<Outcome> {
    let shapes: [&[usize]; 4] = [&[65, 300, 3], &[2, 33, 256, 2], &[8200, 5], &[70, 3, 3]];
    for (seed, lengths) in (0..).zip(shapes) {
        let (rng, block) = (&mut Rng::with_seed(seed), Block::SQUARE_128);
        let largest = Tensor::new(
            client,
            any_layout(rng, Format::F32, &block.scale_lengths(lengths)),
            &[],
        )?;
        let mut expected = Vec::new();
        for output in [Amax::Reset(&largest.view), Amax::Accumulate(&largest.view)] {
            let values: Vec<_> = (0..lengths.iter().product())
                .map(|_| rng.f32() - 0.5)
                .collect();
            let bytes: Vec<_> = values.iter().flat_map(|it| it.to_le_bytes()).collect();
            let source = Tensor::new(client, dense(Format::F32, lengths), &bytes)?;
            amax(client, &source.view, output, block)?;
            let own = reference::amax(&values, lengths, block);
            expected.resize(own.len(), 0.0);
            expected = own
                .iter()
                .zip(expected)
                .map(|(new, old)| new.max(old))
                .collect();
            (largest.expect_values(&expected)).with_context(|| format!("{lengths:?}"))?;
        }
    }
    Ok(Outcome::Passed)
}
