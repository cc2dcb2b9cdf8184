//! Cases for the 49 conversions.

pub(crate) mod oracle;

use anyhow::{Context, ensure};
use cubecl::prelude::*;
use wavetile::{
    Format::{self, Bf16, E4m3, E4m3Fnuz, E5m2, E5m2Fnuz, E8m0, F16, F32},
    Overflow, TensorView,
    format::convert_words,
};

use crate::{
    Case, Outcome,
    case::case,
    instructions::harness::{Path, argument, take, upload},
    reference,
};

pub(crate) fn cases() -> Vec<Case> {
    vec![
        case!(quick values_that_broke_other_converters_come_out_right),
        case!(quick every_fp8_code_converts_as_ml_dtypes_does),
        case!(every_16_bit_code_converts_as_ml_dtypes_does),
        case!(f32_on_and_beside_every_tie_converts_as_ml_dtypes_does),
        case!(slow random_floats_convert_as_the_reference_does),
        case!(e8m0_decodes_exactly_and_encodes_upwards),
        case!(a_partly_filled_word_converts_and_its_junk_does_not),
    ]
}

/// The cases of the portable path, which is the same on every architecture.
pub(crate) fn portable_cases() -> Vec<Case> {
    vec![case!(slow the_portable_path_converts_as_ml_dtypes_does)]
}

fn convert(
    client: &Client,
    input: &[u8],
    from: Format,
    to: Format,
    overflow: Overflow,
) -> anyhow::Result<Vec<u8>> {
    let count = input.len() / from.bytes();
    let source = TensorView::dense(&client.create_from_slice(input), from, &[count])?;
    let output = client.create_from_slice(&vec![0xa5; count * to.bytes()]);
    wavetile_kernels::convert(
        client,
        &source,
        &TensorView::dense(&output, to, &[count])?,
        overflow,
    )?;
    Ok(client.read_one(output)?.to_vec())
}

fn exhaustively(client: &Client, sources: &[Format]) -> anyhow::Result<Outcome> {
    for &from in sources {
        oracle::check(from, |input, to, overflow| {
            convert(client, input, from, to, overflow)
        })?;
    }
    Ok(Outcome::Passed)
}

fn every_fp8_code_converts_as_ml_dtypes_does(client: &Client) -> anyhow::Result<Outcome> {
    exhaustively(client, &[E4m3, E5m2, E4m3Fnuz, E5m2Fnuz])
}

fn every_16_bit_code_converts_as_ml_dtypes_does(client: &Client) -> anyhow::Result<Outcome> {
    exhaustively(client, &[F16, Bf16])
}

fn f32_on_and_beside_every_tie_converts_as_ml_dtypes_does(
    client: &Client,
) -> anyhow::Result<Outcome> {
    exhaustively(client, &[F32])
}

fn ensure_as_reference(
    client: &Client,
    input: &[u8],
    from: Format,
    to: Format,
    overflow: Overflow,
) -> anyhow::Result<()> {
    let found = convert_in_runs(client, input, 4, [from, to], overflow, Path::Device)?;
    reference::ensure_same(&found, &reference::convert(input, from, to, overflow), to)
        .with_context(|| format!("{from} to {to}, {overflow:?}"))
}

/// Neighbours in the exhaustive inputs are similar, so those inputs could miss a swap of two elements
/// within a word. Random inputs catch it.
fn random_floats_convert_as_the_reference_does(client: &Client) -> anyhow::Result<Outcome> {
    let mut random = fastrand::Rng::with_seed(4);
    let special = [0.0, -0.0, f32::NAN, f32::INFINITY, f32::NEG_INFINITY];
    let value = |_| match random.usize(..32) {
        pick @ ..5 => special[pick],
        _ => (random.f32() - 0.5) * 2f32.powi(random.i32(-26..19)),
    };
    let values: Vec<_> = (0..2048).map(value).collect();
    for from in Format::ALL {
        let input = reference::encode(&values, from, Overflow::NonFinite);
        for to in Format::ALL {
            ensure_as_reference(client, &input, from, to, Overflow::Saturate)?;
            if to.fp8_family().is_some() {
                ensure_as_reference(client, &input, from, to, Overflow::NonFinite)?;
            }
        }
    }
    Ok(Outcome::Passed)
}

fn e8m0_decodes_exactly_and_encodes_upwards(client: &Client) -> anyhow::Result<Outcome> {
    let codes = reference::bytes(0..256, E8m0);
    for to in [F32, Bf16] {
        ensure_as_reference(client, &codes, E8m0, to, Overflow::Saturate)?;
    }
    let halves = (0..=u32::MAX).step_by(1 << 22);
    let floats = reference::bytes(
        halves.flat_map(|bits| [bits.wrapping_sub(1), bits, bits + 1]),
        F32,
    );
    ensure_as_reference(client, &floats, F32, E8m0, Overflow::Saturate)?;
    Ok(Outcome::Passed)
}

fn values_that_broke_other_converters_come_out_right(client: &Client) -> anyhow::Result<Outcome> {
    const NAN: u32 = 0x7fff_ffff;
    let bits = f32::to_bits;
    // From, to, the input, and the results with and without saturation.
    let rows = [
        (E4m3Fnuz, F32, 0x80, [NAN; 2]),
        (E5m2Fnuz, F32, 0x80, [NAN; 2]),
        (F32, E4m3, bits(464.0), [0x7e, 0x7e]),
        (F32, E4m3, bits(465.0), [0x7e, 0x7f]),
        (F32, E4m3Fnuz, bits(247.9), [0x7f, 0x7f]),
        (F32, E4m3Fnuz, bits(248.0), [0x7f, 0x80]),
        (F32, E5m2, bits(61440.0), [0x7b, 0x7c]),
        (F16, E5m2, 0x4880, [0x48; 2]),
        (F32, E4m3, bits(1.0 / 1024.0), [0x00; 2]),
        (F32, E4m3, bits(1.5 / 1024.0), [0x01; 2]),
        (F32, Bf16, 0x3f80_c000, [0x3f81; 2]),
        (F32, Bf16, 0x3f80_8000, [0x3f80; 2]),
        (F32, Bf16, 0x3f81_8000, [0x3f82; 2]),
        (F32, Bf16, 0x7f80_0001, [0x7fff; 2]),
        (F32, E4m3, bits(1.0), [0x38; 2]),
        (F32, E4m3Fnuz, bits(1.0), [0x40; 2]),
    ];
    for (from, to, input, results) in rows {
        for (overflow, result) in [Overflow::Saturate, Overflow::NonFinite]
            .into_iter()
            .zip(results)
        {
            let found = convert(client, &reference::bytes([input], from), from, to, overflow)?;
            reference::ensure_same(&found, &reference::bytes([result], to), to)
                .with_context(|| format!("{from} {input:#x} to {to}, {overflow:?}"))?;
        }
    }
    Ok(Outcome::Passed)
}

/// Each lane converts `count` elements, which start on a word in both buffers.
#[cube(launch)]
fn convert_runs(
    input: &[u32],
    output: &mut [u32],
    #[comptime] count: usize,
    #[comptime] from: Format,
    #[comptime] to: Format,
    #[comptime] overflow: Overflow,
    #[comptime] path: Path,
) {
    take(path);
    let held = comptime!(from.bytes_for(count).div_ceil(4));
    if ABSOLUTE_POS * held < input.len() {
        let mut words = Sequence::new();
        #[unroll]
        for i in 0..held {
            words.push(input[ABSOLUTE_POS * held + i]);
        }
        let results = convert_words(&words, count, from, to, overflow);
        #[unroll]
        for i in 0..results.len() {
            output[ABSOLUTE_POS * results.len() + i] = results[i];
        }
    }
}

pub(crate) fn convert_in_runs(
    client: &Client,
    input: &[u8],
    count: usize,
    [from, to]: [Format; 2],
    overflow: Overflow,
    path: Path,
) -> anyhow::Result<Vec<u8>> {
    const THREADS: usize = 256;
    let words = |format: Format| format.bytes_for(count).div_ceil(4);
    let runs = input.len() / 4 / words(from);
    let output = client.create_from_slice(&vec![0xa5; 4 * runs * words(to)]);
    convert_runs::launch(
        client,
        CubeCount::new_1d(runs.div_ceil(THREADS) as u32),
        CubeDim::new_1d(THREADS as u32),
        upload(client, input),
        argument(&output, 4),
        count,
        from,
        to,
        overflow,
        path,
    );
    Ok(client.read_one(output)?.to_vec())
}

fn the_portable_path_converts_as_ml_dtypes_does(client: &Client) -> anyhow::Result<Outcome> {
    for from in Format::ALL {
        oracle::check(from, |input, to, overflow| {
            convert_in_runs(client, input, 4, [from, to], overflow, Path::Portable)
        })?;
    }
    Ok(Outcome::Passed)
}

fn a_partly_filled_word_converts_and_its_junk_does_not(client: &Client) -> anyhow::Result<Outcome> {
    let mut random = fastrand::Rng::with_seed(1);
    let pairs = [
        [Bf16, E4m3],
        [E5m2Fnuz, F16],
        [F32, E4m3Fnuz],
        [E4m3, E5m2],
        [F16, F16],
    ];
    for pair @ [from, to] in pairs {
        for count in [1, 2, 3, 7] {
            let [given, returned] = pair.map(|format| (count * format.bytes()).next_multiple_of(4));
            let input: Vec<_> = (0..200 * given).map(|_| random.u8(..)).collect();
            let found = convert_in_runs(
                client,
                &input,
                count,
                pair,
                Overflow::Saturate,
                Path::Device,
            )?;
            for (run, found) in input.chunks(given).zip(found.chunks(returned)) {
                let expected =
                    reference::convert(&run[..count * from.bytes()], from, to, Overflow::Saturate);
                let (results, rest) = found.split_at(expected.len());
                reference::ensure_same(results, &expected, to)
                    .with_context(|| format!("{count} of {from} in {run:02x?}"))?;
                ensure!(
                    rest.iter().all(|&byte| byte == 0),
                    "{count} of {to} are followed by {rest:02x?}"
                );
            }
        }
    }
    Ok(Outcome::Passed)
}
