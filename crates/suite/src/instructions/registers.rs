//! Instructions that work within one lane's registers.

use anyhow::ensure;
use cubecl::prelude::*;
use wavetile::isa;

use super::harness::{Path, random_words, results, single, take, upload};
use crate::{Case, Outcome, case::case};

const THREADS: usize = 256;

pub(super) fn cases() -> Vec<Case> {
    vec![
        case!(quick bytes_and_halves_go_where_they_are_sent),
        case!(quick approximate_functions_keep_their_bounds),
    ]
}

#[cube(launch)]
fn rearrange(
    input: &[u32],
    output: &mut [u32],
    #[comptime] selector: [u8; 4],
    #[comptime] path: Path,
) {
    take(path);
    let thread = ABSOLUTE_POS;
    let (low, high) = (input[2 * thread], input[2 * thread + 1]);
    output[3 * thread] = isa::permute_bytes(low, high, selector);
    output[3 * thread + 1] = isa::shift_bytes(low, high, UNIT_POS % 4);
    output[3 * thread + 2] = isa::max_halves(low, high);
}

fn bytes_and_halves_go_where_they_are_sent(client: &Client) -> anyhow::Result<Outcome> {
    let input = random_words(2 * THREADS);
    for path in Path::BOTH {
        for selector in [[0, 2, 4, 6], [7, 1, 5, 3], [6, 6, 0, 1]] {
            let found: Vec<[[u8; 4]; 3]> = results(client, 3 * THREADS, |output| {
                let (size, input) = (CubeDim::new_1d(THREADS as u32), upload(client, &input));
                rearrange::launch(client, single(), size, input, output, selector, path);
            })?;
            for (thread, (pair, found)) in input.chunks(2).zip(found).enumerate() {
                let bytes: &[u8] = bytemuck::cast_slice(pair);
                let halves: &[u16] = bytemuck::cast_slice(pair);
                let expected = [
                    selector.map(|byte| bytes[usize::from(byte)]),
                    std::array::from_fn(|i| bytes[thread % 4 + i]),
                    bytemuck::cast([halves[0].max(halves[2]), halves[1].max(halves[3])]),
                ];
                ensure!(
                    found == expected,
                    "{path:?}: {bytes:02x?} gave {found:02x?}, not {expected:02x?}"
                );
            }
        }
    }
    Ok(Outcome::Passed)
}

#[cube(launch)]
fn approximate(input: &[f32], output: &mut [f32], #[comptime] path: Path) {
    take(path);
    let x = input[ABSOLUTE_POS];
    output[3 * ABSOLUTE_POS] = isa::approximate_exp2(x);
    output[3 * ABSOLUTE_POS + 1] = isa::approximate_reciprocal(x);
    output[3 * ABSOLUTE_POS + 2] = isa::approximate_tanh(x);
}

fn approximate_functions_keep_their_bounds(client: &Client) -> anyhow::Result<Outcome> {
    const GROUPS: usize = 8;
    let mut random = fastrand::Rng::with_seed(2);
    let mut input = vec![0.0, f32::INFINITY, f32::NEG_INFINITY, f32::NAN, 1e30, -1e30];
    input.resize_with(GROUPS * THREADS, || {
        (random.f32() - 0.5) * 250.0 / (1 << random.u32(..12)) as f32
    });
    for path in Path::BOTH {
        let found: Vec<[f32; 3]> = results(client, 3 * input.len(), |output| {
            let (count, size) = (
                CubeCount::new_1d(GROUPS as u32),
                CubeDim::new_1d(THREADS as u32),
            );
            approximate::launch(client, count, size, upload(client, &input), output, path);
        })?;
        for (&x, found) in input.iter().zip(found) {
            let x = f64::from(x);
            let bounds = [
                ("exp2", x.exp2(), x.exp2() / 2f64.powi(16)),
                ("reciprocal", x.recip(), x.recip().abs() / 2f64.powi(22)),
                ("tanh", x.tanh(), 2f64.powi(-11)),
            ];
            for ((name, exact, bound), found) in bounds.into_iter().zip(found.map(f64::from)) {
                let close = match exact.is_finite() {
                    true => (found - exact).abs() <= bound,
                    false => found == exact || (found.is_nan() && exact.is_nan()),
                };
                ensure!(close, "{path:?}: {name}({x}) gave {found}, not {exact}");
            }
        }
    }
    Ok(Outcome::Passed)
}
