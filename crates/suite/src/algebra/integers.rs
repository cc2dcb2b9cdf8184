//! Integer formats: their conversions, their loads and stores, and their arithmetic.

use anyhow::{Context, Result, ensure};
use cubecl::{prelude::*, std::tensor::TensorHandle};
use wavetile::{
    Axis, Distribution,
    Format::{self, Bf16, E4m3, E5m2Fnuz, F16, F32, I8, I32, I64, U8, U32},
    Grid, Overflow, Plan, Reduction, TensorView, Tile, View,
    format::{Dtype, convert_words},
    launch,
};
use wavetile_kernels::convert;

use super::{matrix, put};
use crate::{Case, Outcome, case::case, reference};

pub(super) fn cases() -> Vec<Case> {
    vec![
        case!(integer_conversions_round_once_and_saturate),
        case!(quick integers_keep_every_bit_through_unaligned_memory_and_lds),
        case!(all_64_bits_count_on_the_way_to_and_from_f32),
        case!(integer_tiles_compute_in_integers),
    ]
}

const FORMATS: [Format; 10] = [I8, U8, I32, U32, I64, F32, F16, Bf16, E4m3, E5m2Fnuz];

/// The formats to convert `from` to, such that at least one of the two formats is an integer.
fn targets(from: Format) -> Vec<Format> {
    let involves_one = |to: &Format| from.is_integer() || to.is_integer();
    FORMATS.into_iter().filter(involves_one).collect()
}

/// Converts the four elements of each thread to every target, one after another.
#[cube(launch)]
fn convert_to_all(input: &[u32], output: &mut [u32], #[comptime] from: Format) {
    let mut words = Sequence::new();
    #[unroll]
    for word in 0..comptime!(from.bytes()) {
        words.push(input[ABSOLUTE_POS * comptime!(from.bytes()) + word]);
    }
    let threads = input.len() / comptime!(from.bytes());
    let mut start = 0usize;
    #[unroll]
    for target in 0..comptime!(targets(from).len()) {
        let to = comptime!(targets(from)[target]);
        let converted = convert_words(&words, 4usize, from, to, Overflow::Saturate);
        #[unroll]
        for word in 0..comptime!(to.bytes()) {
            output[start + ABSOLUTE_POS * comptime!(to.bytes()) + word] = converted[word];
        }
        start += threads * comptime!(to.bytes());
    }
}

/// Every power of two and its neighbours, and the rounding ties of each float format just above it.
fn hard_values() -> Vec<f64> {
    let mut values = vec![f64::NAN, f64::INFINITY, 0.0, 1e-40, 0.49999997, 1e30];
    for power in (-1..65).map(|exponent| 2f64.powi(exponent)) {
        for kept in [0, 2, 3, 7, 10, 23] {
            for tie in [1.0, 3.0].map(|odd| power + odd * power / f64::from(2 << kept)) {
                values.extend([tie - 1.0, tie, tie + 1.0]);
            }
        }
        values.extend([-128.0, -1.5, -1.0, -0.5, 0.0, 0.5, 1.0].map(|near| power + near));
    }
    let mut values: Vec<_> = values.iter().flat_map(|&it| [it, -it]).collect();
    values.extend((-260..260).map(f64::from));
    values.resize(values.len().next_multiple_of(256), 0.0);
    values
}

fn integer_conversions_round_once_and_saturate(client: &Client) -> Result<Outcome> {
    let values = hard_values();
    for from in FORMATS {
        let bytes = reference::encode_exact(&values, from, Overflow::NonFinite);
        let sizes = targets(from)
            .into_iter()
            .map(|to| values.len() * to.bytes());
        let (input, output) = (
            client.create_from_slice(&bytes),
            client.empty(sizes.clone().sum()),
        );
        // SAFETY: each length is the number of words in its buffer.
        let (source, target) = unsafe {
            (
                BufferArg::from_raw_parts(input, bytes.len() / 4),
                BufferArg::from_raw_parts(output.clone(), sizes.clone().sum::<usize>() / 4),
            )
        };
        let count = CubeCount::new_1d(values.len() as u32 / 256);
        convert_to_all::launch(client, count, CubeDim::new_1d(64), source, target, from);
        let mut found = &client.read_one(output)?[..];
        for (to, size) in targets(from).into_iter().zip(sizes) {
            let expected = reference::convert(&bytes, from, to, Overflow::Saturate);
            reference::ensure_same(found.split_off(..size).context("too short")?, &expected, to)
                .with_context(|| format!("{from} to {to}"))?;
        }
    }
    Ok(Outcome::Passed)
}

/// Each integer differs by 1 from a rounding tie of f32. A conversion by way of f64 would turn the
/// large ones into the tie itself.
fn all_64_bits_count_on_the_way_to_and_from_f32(client: &Client) -> Result<Outcome> {
    let ties = (24..63).flat_map(|top| [1, 3].map(|odd| (1_i64 << top) + (odd << (top - 24))));
    let near = ties.flat_map(|tie| [tie - 1, tie + 1, 1 - tie, -1 - tie]);
    let values: Vec<_> = near.chain([i64::MIN, i64::MAX]).collect();
    let integers = TensorView::from_slice(client, &values, &[values.len()])?;
    let floats = TensorView::empty(client, F32, &[values.len()])?;
    convert(client, &integers, &floats, Overflow::Saturate)?;
    convert(client, &floats, &integers, Overflow::Saturate)?;
    let found = std::iter::zip(floats.to_vec::<f32>(client)?, integers.to_vec(client)?);
    for (value, found) in values.into_iter().zip(found) {
        let expected = (value as f32, value as f32 as i64);
        ensure!(found == expected, "{value} became {found:?}");
    }
    Ok(Outcome::Passed)
}

/// The rows have an odd length, and the source starts at an odd byte.
fn integers_keep_every_bit_through_unaligned_memory_and_lds(client: &Client) -> Result<Outcome> {
    let ([rows, columns], mut rng) = ([37, 131], fastrand::Rng::with_seed(1));
    for (from, to, transposes) in [
        (I64, I64, false),
        (I64, I64, true),
        (I8, I64, false),
        (I64, I32, true),
    ] {
        let size = from.bytes();
        let bytes: Vec<_> = (0..=rows * columns * size).map(|_| rng.u8(..)).collect();
        let input = client.create_from_slice(&bytes).offset_start(1);
        let dtype = from.dtype().context("CubeCL has every integer type")?;
        let mut source =
            TensorView::try_from(&TensorHandle::new_contiguous([rows, columns], input, dtype))?;
        let mut elements: Vec<_> = bytes[1..].chunks(size).collect();
        if transposes {
            source = source.transpose()?;
            let element = |at: usize| elements[at % rows * columns + at / rows];
            elements = (0..rows * columns).map(element).collect();
        }
        let output = client.empty(rows * columns * to.bytes());
        let destination = TensorView::dense(&output, to, &source.matrix_lengths())?;
        convert(client, &source, &destination, Overflow::Saturate)?;
        let expected = reference::convert(&elements.concat(), from, to, Overflow::Saturate);
        reference::ensure_same(&client.read_one(output)?, &expected, to)
            .with_context(|| format!("{source} to {to}"))?;
    }
    Ok(Outcome::Passed)
}

const TILE: [usize; 2] = [2, 512];
const COLUMNS: usize = 501;

#[cube(launch, address_type = "dynamic")]
fn integers(
    input: &View,
    output: &mut View,
    grid: &Grid,
    offset: i32,
    #[comptime] held: Distribution,
) {
    let x = input.window(held, &grid.origin()).load();
    let small = Tile::coordinates(held, Axis::Columns, &grid.origin()) - 3;
    put(output, 0usize, &(&x * 3 + offset - &small), held);
    put(output, 1usize, &(&x / &small), held);
    put(output, 2usize, &(-&x).max(&small), held);
    put(
        output,
        3usize,
        &x.reduce(Axis::Columns, Reduction::Sum),
        held,
    );
    put(
        output,
        4usize,
        &x.min(-1).reduce(Axis::Columns, Reduction::Max),
        held,
    );
    put(
        output,
        5usize,
        &x.reduce(Axis::Columns, Reduction::AbsMax),
        held,
    );
    put(
        output,
        6usize,
        &x.equal(16_777_217).select(&x, x.abs() & 255),
        held,
    );
    let unsigned = x.convert(Format::U32) * 2 + 1;
    put(
        output,
        7usize,
        &(unsigned.reduce(Axis::Columns, Reduction::Max) / 4),
        held,
    );
    // A branch that assigns i8 values keeps the i32 values of the other.
    let mixed = if offset == 0 {
        x.convert(Format::I8)
    } else {
        x.convert(Format::I32)
    };
    put(output, 8usize, &mixed, held);
}

fn integer_tiles_compute_in_integers(client: &Client) -> Result<Outcome> {
    let wide = |r: usize, c: usize| match (r, c) {
        (0, 2) => -1 << 40,
        (0, 7) => 1 << 33,
        (_, 8 | 9) => (1 << 24) + 9 - c as i64,
        _ if c < COLUMNS => (c as i64 - 250) * 4_000_037 - r as i64,
        _ => 0,
    };
    let source = matrix(client, I64, [TILE[0], COLUMNS], |r, c| wide(r, c) as f64)?;
    let target = TensorView::empty(client, I32, &[9 * TILE[0], TILE[1]])?;
    let mut plan = Plan::new(client, TILE, 2)?;
    let (input, output) = (plan.input(&source)?, plan.output(&target)?);
    let (grid, held) = (plan.grid(TILE)?, plan.raked(4)?);
    launch!(plan, integers(input, output, grid, 11, held))?;

    let x = |r, c| wide(r, c).clamp(i32::MIN.into(), i32::MAX.into()) as i32;
    let row = |r| (0..COLUMNS).map(move |c| x(r, c));
    let greatest = |r, key: fn(i32) -> i64| row(r).map(key).max().unwrap_or(0) as i32;
    let of_rows = [0, 1].map(|r| {
        [
            row(r).fold(0, i32::wrapping_add),
            greatest(r, |x| x.min(-1).into()),
            greatest(r, |x| x.saturating_abs().into()),
            greatest(r, |x| (i64::from(x.max(0)) * 2 + 1) / 4),
        ]
    });
    for (at, found) in target.to_vec::<i32>(client)?.into_iter().enumerate() {
        let (number, r, c) = (at / TILE[1] / TILE[0], at / TILE[1] % TILE[0], at % TILE[1]);
        let (x, small) = (x(r, c), c as i32 - 3);
        let expected = match number {
            0 => x.wrapping_mul(3).wrapping_add(11).wrapping_sub(small),
            1 if small == 0 => 0,
            1 => x.wrapping_div(small),
            2 => x.wrapping_neg().max(small),
            3..=5 => of_rows[r][number - 3],
            6 if x != 16_777_217 => x.saturating_abs() & 255,
            7 => of_rows[r][3],
            _ => x,
        };
        ensure!(
            found == expected,
            "result {number} is {found} at ({r}, {c}), not {expected}"
        );
    }
    Ok(Outcome::Passed)
}
