//! `convert` between four-bit tensors of any layout. Each check includes the nibbles outside the view.

use anyhow::{Context, Result};
use cubecl::client::Client;
use fastrand::Rng;
use wavetile::{
    Error,
    Format::{self, Bf16, E2m1, E4m3, F16, F32, I4, I8, I32, U4},
    Overflow, TensorView,
    quant::Block,
};
use wavetile_kernels::{Amax, amax, convert};

use super::{
    share,
    tensors::{Layout, Tensor, aligned, column_major, dense, drawn, odd_pitch, shifted},
};
use crate::{
    Case, Outcome,
    case::case,
    reference,
    windows::{
        harness::expect,
        strided::{Strided, check_convert},
    },
};

pub(super) fn cases() -> Vec<Case> {
    vec![
        case!(four_bit_tensors_convert_between_odd_layouts),
        case!(short_four_bit_tensors_convert_from_every_nibble_of_a_word),
        case!(slow four_bit_tensors_convert_between_random_descriptors),
        case!(padded_merged_and_broadcast_four_bit_views_convert),
        case!(a_four_bit_tensor_converts_in_place),
        case!(the_amax_of_four_bit_codes_leaves_out_the_other_half_of_a_byte),
    ]
}

fn four_bit_tensors_convert_between_odd_layouts(client: &Client) -> Result<Outcome> {
    type Side = (Format, Layout);
    let rows: [(Side, Side, &[usize]); 14] = [
        ((Bf16, dense), (E2m1, dense), &[64, 256]),
        ((E2m1, dense), (Bf16, dense), &[64, 256]),
        ((F32, dense), (I4, shifted), &[37, 301]),
        ((U4, shifted), (F16, dense), &[37, 301]),
        ((Bf16, aligned), (E2m1, aligned), &[37, 301]),
        ((E2m1, odd_pitch), (E2m1, shifted), &[37, 301]),
        ((I4, shifted), (U4, odd_pitch), &[3, 20_001]),
        ((E2m1, dense), (E2m1, column_major), &[128, 192]),
        ((Bf16, dense), (E2m1, column_major), &[128, 192]),
        ((I4, column_major), (I8, dense), &[128, 192]),
        ((U4, shifted), (U4, column_major), &[131, 77]),
        ((F16, column_major), (E2m1, odd_pitch), &[2, 67, 133]),
        ((E4m3, dense), (E2m1, odd_pitch), &[3001, 3]),
        ((I4, odd_pitch), (I4, column_major), &[3001, 5]),
    ];
    for ((from, source), (to, destination), lengths) in share(client, rows)? {
        check_convert(client, &source(from, lengths), &destination(to, lengths))?;
    }
    Ok(Outcome::Passed)
}

/// Each buffer ends with the byte of its last element, so most end inside a word.
fn short_four_bit_tensors_convert_from_every_nibble_of_a_word(client: &Client) -> Result<Outcome> {
    for start in share(client, 0..8)? {
        for length in [1, 2, 3, 8, 9, 31, 33] {
            let vector = |format, start| Strided::new(format, &[length], &[1]).starting_at(start);
            check_convert(client, &vector(U4, 7 - start), &vector(U4, start))?;
        }
    }
    Ok(Outcome::Passed)
}

pub(super) fn pick<T: Copy>(rng: &mut Rng, choices: &[T]) -> T {
    choices[rng.usize(..choices.len())]
}

/// A layout with its axes in any order, gaps between rows or elements, and any start offset.
fn any_layout(rng: &mut Rng, format: Format, lengths: &[usize]) -> Strided {
    let mut order = Vec::from_iter(0..lengths.len());
    if rng.bool() {
        rng.shuffle(&mut order);
    }
    let mut layout = Strided::nested(format, lengths, &order, pick(rng, &[0, 0, 0, 1, 2, 32]));
    let step = pick(rng, &[1, 1, 1, 1, 1, 1, 2, 3]);
    layout.strides.iter_mut().for_each(|stride| *stride *= step);
    let before = pick(rng, &[0, 0, 0, 1, 3, 16]) * format.bytes();
    (layout.starting_at(pick(rng, &[0, 0, 0, 1, 2, 7, 32]))).guarded(before, pick(rng, &[0, 0, 5]))
}

fn four_bit_tensors_convert_between_random_descriptors(client: &Client) -> Result<Outcome> {
    for seed in share(client, 0..48)? {
        let rng = &mut Rng::with_seed(seed);
        let rank = pick(rng, &[1, 2, 2, 2, 3, 4]);
        let longest = [0, 5000, 200, 40, 12][rank];
        let length = |_| match rng.u8(..3) {
            0 => 1 << rng.u32(..=usize::ilog2(longest)),
            _ => rng.usize(1..longest),
        };
        let lengths = Vec::from_iter((0..rank).map(length));
        let other = pick(rng, &[E2m1, I4, U4, F32, Bf16, F16, E4m3, I8, I32]);
        let mut formats = [pick(rng, &Format::PACKED), other];
        rng.shuffle(&mut formats);
        let [from, to] = formats.map(|format| any_layout(rng, format, &lengths));
        check_convert(client, &from, &to).with_context(|| format!("seed {seed}"))?;
    }
    Ok(Outcome::Passed)
}

fn padded_merged_and_broadcast_four_bit_views_convert(client: &Client) -> Result<Outcome> {
    type Transform = fn(&TensorView) -> Result<TensorView, Error>;
    type Source = fn(usize) -> Option<usize>;
    // Each pair has a transform of a `[3, 5, 32]` tensor, and a function from a row-major index in
    // the result to the index of the source element.
    let transforms: [(Transform, Source); 4] = [
        (
            |it| it.pad(2, 3, 2),
            |n| {
                (3..35)
                    .contains(&(n % 37))
                    .then(|| n / 37 * 32 + n % 37 - 3)
            },
        ),
        (
            |it| it.pad(2, 32, 0),
            |n| (n % 64 >= 32).then(|| n / 64 * 32 + n % 32),
        ),
        (
            |it| it.permute(&[1, 0, 2])?.merge(1),
            |n| Some(n / 32 % 3 * 160 + n / 96 * 32 + n % 32),
        ),
        (|it| it.broadcast(3, 3), |n| Some(n / 3)),
    ];
    for (number, (transform, element)) in share(client, transforms.into_iter().enumerate())? {
        for layout in [dense, shifted] {
            let (source, elements) = drawn(client, layout(U4, &[3, 5, 32]), 1)?;
            let view = transform(&source.view)?;
            let lengths = Vec::from_iter(view.descriptor().lengths());
            let copy = Tensor::new(client, dense(U4, &lengths), &[])?;
            convert(client, &view, &copy.view, Overflow::Saturate)?;
            let at = |n| element(n).map_or(0, |number| elements[number]);
            let expected = Vec::from_iter((0..lengths.iter().product()).map(at));
            (copy.expect(&expected)).with_context(|| format!("from {view}"))?;
            // An output cannot be broadcast.
            if number < 3 {
                let back = Tensor::new(client, layout(U4, &[3, 5, 32]), &[])?;
                convert(
                    client,
                    &copy.view,
                    &transform(&back.view)?,
                    Overflow::Saturate,
                )?;
                (back.expect(&elements)).with_context(|| format!("to {view}"))?;
            }
        }
    }
    Ok(Outcome::Passed)
}

fn a_four_bit_tensor_converts_in_place(client: &Client) -> Result<Outcome> {
    for layout in share(client, [dense, aligned, shifted, odd_pitch])? {
        let (tensor, elements) = drawn(client, layout(E2m1, &[37, 301]), 2)?;
        let output = tensor.view.with_format(I4)?;
        convert(client, &tensor.view, &output, Overflow::Saturate)?;
        tensor.expect(&reference::convert(&elements, E2m1, I4, Overflow::Saturate))?;
    }
    Ok(Outcome::Passed)
}

/// The guard nibbles hold 3 and -1, whose magnitudes are greater than those of these codes.
fn the_amax_of_four_bit_codes_leaves_out_the_other_half_of_a_byte(
    client: &Client,
) -> Result<Outcome> {
    let values = [
        [0.0; 5],
        [0.0, 0.0, 0.0, 0.0, -0.5],
        [0.5, 0.0, 0.0, 0.0, 0.0],
    ]
    .concat();
    let source = Tensor::of(client, odd_pitch(E2m1, &[3, 5]), &values)?;
    let greatest = TensorView::empty(client, F32, &[3, 1])?;
    amax(client, &source.view, Amax::Reset(&greatest), Block::Row)?;
    expect(&greatest.to_vec(client)?, &[0.0, 0.5, 0.5])?;
    Ok(Outcome::Passed)
}
