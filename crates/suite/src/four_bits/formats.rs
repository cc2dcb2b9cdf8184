//! Every conversion from or to a four-bit format, against the digests that
//! `oracles/four_bit_conversions.py` got from `ml_dtypes`.

use anyhow::{Context, Result, bail, ensure};
use cubecl::client::Client;
use sha2::{Digest, Sha256};
use wavetile::{
    Format::{self, Bf16, E2m1, E4m3, E4m3Fnuz, E5m2, F16, F32, I4, U4},
    Overflow, TensorView,
};

use super::share;
use crate::{
    Case, Outcome,
    case::case,
    conversion::{self, convert_in_runs},
    instructions::harness::Path,
    reference::{self, decode, decode_exact, ensure_same, packed, unpacked},
};

const DIGESTS: &str = include_str!("conversions.txt");

pub(super) fn cases() -> Vec<Case> {
    vec![
        case!(slow every_four_bit_code_and_tie_converts_as_ml_dtypes_does),
        case!(slow the_portable_path_converts_four_bit_codes_as_ml_dtypes_does),
        case!(nan_becomes_6_or_0_in_a_four_bit_format_and_spares_its_neighbours),
        case!(the_host_reads_four_bit_codes_low_nibble_first),
    ]
}

/// Each pair of formats that has a four-bit one.
fn pairs() -> Vec<[Format; 2]> {
    let formats = [&Format::ALL[..], &Format::INTEGERS, &Format::PACKED].concat();
    let from_each = |&from: &Format| formats.iter().map(move |&to| [from, to]);
    let pairs = formats.iter().flat_map(from_each);
    Vec::from_iter(pairs.filter(|pair| pair.iter().any(|it| Format::PACKED.contains(it))))
}

/// Every code of a narrow format, and every tie with its neighbours in f32. None is NaN.
fn inputs(from: Format) -> Vec<u8> {
    let size = from.bytes();
    if Format::PACKED.contains(&from) {
        return (0..16).collect();
    }
    if from.is_integer() {
        let centres = [0].into_iter().chain((0..8 * size).map(|bit| 1_i64 << bit));
        let numbers = centres.flat_map(|it| (-20..=20).map(move |step| it.wrapping_add(step)));
        return Vec::from_iter(numbers.flat_map(|it| it.to_le_bytes().into_iter().take(size)));
    }
    let every = conversion::oracle::inputs(from, E4m3);
    let elements = every.chunks(size).zip(decode(every, from));
    let numbers = elements.filter(|(_, value)| !value.is_nan());
    numbers.flat_map(|(element, _)| element).copied().collect()
}

fn compare(found: &[u8], input: &[u8], [from, to]: [Format; 2]) -> Result<()> {
    let line = format!("{from} {to} {:x}", Sha256::digest(found));
    if DIGESTS.lines().any(|known| known == line) {
        return Ok(());
    }
    // A digest cannot say which element is wrong.
    let expected = reference::convert(input, from, to, Overflow::Saturate);
    ensure_same(found, &expected, to)?;
    bail!("the results' digest is not the one that ml_dtypes gave")
}

/// Converts one word of four-bit codes in each lane.
fn convert(
    client: &Client,
    input: &[u8],
    pair @ [from, to]: [Format; 2],
    overflow: Overflow,
    path: Path,
) -> Result<Vec<u8>> {
    let mut whole_runs = input.to_vec();
    whole_runs.resize(input.len().next_multiple_of(8 * from.bytes()), 0);
    let found = convert_in_runs(client, &packed(&whole_runs, from), 8, pair, overflow, path)?;
    Ok(unpacked(&found, to)[..input.len() / from.bytes() * to.bytes()].to_vec())
}

/// No result depends on the overflow mode, so the pairs alternate between the two modes.
fn as_ml_dtypes_does(client: &Client, pairs: Vec<[Format; 2]>, path: Path) -> Result<Outcome> {
    let modes = [Overflow::Saturate, Overflow::NonFinite].into_iter();
    for (pair @ [from, to], overflow) in pairs.into_iter().zip(modes.cycle()) {
        let input = inputs(from);
        convert(client, &input, pair, overflow, path)
            .and_then(|found| compare(&found, &input, pair))
            .with_context(|| format!("{from} to {to}, {overflow:?}"))?;
    }
    Ok(Outcome::Passed)
}

fn every_four_bit_code_and_tie_converts_as_ml_dtypes_does(client: &Client) -> Result<Outcome> {
    as_ml_dtypes_does(client, pairs(), Path::Device)
}

fn the_portable_path_converts_four_bit_codes_as_ml_dtypes_does(client: &Client) -> Result<Outcome> {
    as_ml_dtypes_does(client, share(client, pairs())?, Path::Portable)
}

fn nan_becomes_6_or_0_in_a_four_bit_format_and_spares_its_neighbours(
    client: &Client,
) -> Result<Outcome> {
    // The code of 1, and three NaNs.
    let sources = [
        (F32, 0x3f80_0000, [0x7f80_0001, 0x7fc0_0000, 0xffff_ffff]),
        (F16, 0x3c00, [0x7c01, 0x7e00, 0xffff]),
        (Bf16, 0x3f80, [0x7f81, 0x7fc0, 0xffff]),
        (E4m3, 0x38, [0x7f, 0xff, 0xff]),
        (E5m2, 0x3c, [0x7d, 0x7f, 0xff]),
        (E4m3Fnuz, 0x40, [0x80; 3]),
    ];
    for (from, one, nans) in sources {
        // Every third element is NaN, so each NaN appears in each nibble of a word.
        let code = |n: usize| [nans[n / 24], one, one][n % 3];
        let input = reference::bytes((0..72).map(code), from);
        for (to, magnitude) in [(E2m1, 6.0), (I4, 0.0), (U4, 0.0)] {
            let found = convert(
                client,
                &input,
                [from, to],
                Overflow::NonFinite,
                Path::Device,
            )?;
            let found = Vec::from_iter(decode_exact(&found, to).into_iter().map(f64::abs));
            let expected = [magnitude, 1.0, 1.0].repeat(24);
            ensure!(found == expected, "{from} to {to} gave {found:?}");
        }
    }
    Ok(Outcome::Passed)
}

fn the_host_reads_four_bit_codes_low_nibble_first(client: &Client) -> Result<Outcome> {
    let handle = client.create_from_slice(&[0x71, 0xf9, 0x0c]);
    let view = |format| TensorView::dense(&handle, format, &[5]);
    ensure!(view(E2m1)?.to_vec::<f32>(client)? == [0.5, 6.0, -0.5, -6.0, -2.0]);
    ensure!(view(I4)?.to_vec::<i8>(client)? == [1, 7, -7, -1, -4]);
    ensure!(view(U4)?.slice(0, 1..4)?.to_vec::<u8>(client)? == [7, 9, 15]);
    let turned = TensorView::dense(&handle, U4, &[2, 3])?.transpose()?;
    ensure!(turned.to_vec::<u8>(client)? == [1, 15, 7, 12, 9, 0]);
    Ok(Outcome::Passed)
}

#[test]
fn the_reference_agrees_with_ml_dtypes_on_four_bit_formats() -> Result<()> {
    for pair @ [from, to] in pairs() {
        let input = inputs(from);
        let results = reference::convert(&input, from, to, Overflow::NonFinite);
        compare(&results, &input, pair).with_context(|| format!("{from} to {to}"))?;
    }
    Ok(())
}
