//! The inputs that `oracles/conversion_digests.py` gave to `ml_dtypes`, and the digests of the results.

use std::sync::OnceLock;

use anyhow::{Context, bail};
use sha2::{Digest, Sha256};
use wavetile::{Format, Overflow};

use crate::reference;

const DIGESTS: &str = include_str!("digests.txt");
/// The f32 bits of every fp8 value and of every rounding tie are a multiple of this.
const COARSE_STEP: u32 = 1 << 19;

/// Every code of a narrow format. For f32, each value and tie of `to`, with its neighbours.
pub(crate) fn inputs(from: Format, to: Format) -> &'static [u8] {
    static MADE: [OnceLock<Vec<u8>>; 5] = [const { OnceLock::new() }; 5];
    let every_code = || reference::bytes(0..1 << (8 * from.bytes()), from);
    let (slot, step) = match (from.bytes(), to) {
        (1 | 2, _) => return MADE[from.bytes() - 1].get_or_init(every_code),
        (_, Format::F16) => (2, 1 << 12),
        (_, Format::Bf16) => (3, 1 << 15),
        _ => (4, COARSE_STEP as usize),
    };
    MADE[slot].get_or_init(|| {
        let in_range = |bits: u32| to != Format::F16 || (101..=143).contains(&(bits >> 23 & 0xff));
        let grid = (0..=u32::MAX)
            .step_by(step)
            .filter(|&bits| bits % COARSE_STEP == 0 || in_range(bits));
        reference::bytes(
            grid.flat_map(|bits| [bits.wrapping_sub(1), bits, bits + 1]),
            from,
        )
    })
}

/// Fails unless `convert` agrees with `ml_dtypes` from `from` to every format, in both modes.
pub(super) fn check(
    from: Format,
    convert: impl Fn(&[u8], Format, Overflow) -> anyhow::Result<Vec<u8>>,
) -> anyhow::Result<()> {
    for to in Format::ALL {
        for overflow in [Overflow::Saturate, Overflow::NonFinite] {
            let input = inputs(from, to);
            convert(input, to, overflow)
                .and_then(|found| compare(&found, from, to, overflow))
                .with_context(|| format!("{from} to {to}, {overflow:?}"))?;
        }
    }
    Ok(())
}

fn compare(found: &[u8], from: Format, to: Format, overflow: Overflow) -> anyhow::Result<()> {
    let digest = match from == to {
        true => Sha256::digest(found),
        false => Sha256::digest(reference::with_one_nan(found, to)),
    };
    let line = format!("{from} {to} {overflow:?} {digest:x}");
    if DIGESTS.lines().any(|known| known == line) {
        return Ok(());
    }
    // A digest cannot say which element is wrong.
    reference::ensure_same(
        found,
        &reference::convert(inputs(from, to), from, to, overflow),
        to,
    )?;
    bail!("the results' digest is not the one that ml_dtypes gave")
}

#[test]
fn the_reference_agrees_with_ml_dtypes() -> anyhow::Result<()> {
    Format::ALL.into_iter().try_for_each(|from| {
        check(from, |input, to, overflow| {
            Ok(reference::convert(input, from, to, overflow))
        })
    })
}

#[test]
fn one_wrong_element_is_caught_and_named() {
    let error = check(Format::E4m3, |input, to, overflow| {
        let mut results = reference::convert(input, Format::E4m3, to, overflow);
        results[0x38 * to.bytes()] ^= u8::from(to == Format::E5m2);
        Ok(results)
    });
    assert_eq!(
        format!("{:#}", error.unwrap_err()),
        "e4m3 to e5m2, Saturate: e5m2 element 56 is 0x3d (1.25), not 0x3c (1)"
    );
}
