//! The inputs that `oracles/quantization_digests.py` gave to NumPy, and the digests of the results.

use anyhow::{Context, Result, bail};
use sha2::{Digest, Sha256};
use wavetile::{
    Format, Overflow,
    quant::{Block, Recipe, Scheme},
};

use super::reference::{dequantize, quantize, spread};
use crate::reference::{bytes, decode, encode, ensure_same, with_one_nan};

const DIGESTS: &str = include_str!("digests.txt");
const ROWS: usize = 261;
const RAGGED: usize = 301;

/// One line of the digests.
pub(super) struct Trial {
    pub source: Format,
    pub lengths: [usize; 2],
    pub scheme: Scheme,
    pub input: Vec<u8>,
}

/// The codes, the scales as f32, and what they dequantise to in the source's format.
pub(super) type Results = [Vec<u8>; 3];

pub(crate) fn scrambled(number: u32) -> u32 {
    let bits = number.wrapping_mul(0x9e37_79b1);
    let bits = (bits ^ bits >> 15).wrapping_mul(0x85eb_ca77);
    bits ^ bits >> 13
}

/// The input has many magnitudes, subnormals and zero blocks. Beyond index 256 it also has huge
/// values, NaN and infinity.
fn input(format: Format, columns: usize) -> Vec<u8> {
    let (fraction, sign) = (format.mantissa_bits(), 8 * format.bytes() - 1);
    let exponents: [[u32; 3]; 3] = match format {
        Format::F16 => [[15, 10, 5], [2, 12, 7], [30, 25, 20]],
        _ => [[127, 120, 90], [5, 110, 60], [254, 200, 140]],
    };
    let infinity = (1 << sign) - (1 << fraction);
    let code = |number: usize| {
        let (row, column) = (number / columns, number % columns);
        let first = scrambled((row * RAGGED + column) as u32);
        let fall = row as u32 % 4 + (first >> 8) % (1 + row as u32 % 24);
        let exponent = exponents[row / 128][column / 128].saturating_sub(fall);
        match (row, column) {
            (5, 260) => infinity + 1,
            (133, 290) => infinity,
            (134, 257) => infinity | 1 << sign,
            (9, _) | (10, ..128) => first >> 31 << sign,
            _ => first >> 31 << sign | exponent << fraction | scrambled(first) >> (32 - fraction),
        }
    };
    bytes((0..ROWS.min(columns) * columns).map(code), format)
}

impl Trial {
    fn parse(words: &[&str]) -> Result<Self> {
        let [source, columns, target, block, recipe, option] = words else {
            bail!("a case has six words");
        };
        let (source, columns, block): (_, _, Block) =
            (source.parse()?, columns.parse()?, block.parse()?);
        let recipe = match (Recipe::named(recipe, block)?, *option) {
            (recipe, "plain") => recipe,
            (recipe, "power-of-two") => recipe.with_power_of_two(),
            (recipe, bound) => recipe.with_bound(bound.parse()?),
        };
        let scheme = Scheme::new(target.parse()?, block, recipe)?;
        Ok(Trial {
            source,
            lengths: [ROWS.min(columns), columns],
            scheme,
            input: input(source, columns),
        })
    }

    fn on_the_host(&self) -> Results {
        let (lengths, scheme) = (&self.lengths, self.scheme);
        let (codes, scales) = quantize(&decode(&self.input, self.source), lengths, scheme);
        let each = spread(&scales, lengths, scheme.block());
        let values = dequantize(&codes, scheme.format(), &each, self.source);
        [
            codes,
            encode(&scales, Format::F32, Overflow::Saturate),
            values,
        ]
    }

    fn compare(&self, found: &Results, digest: &str) -> Result<()> {
        let formats = [self.scheme.format(), Format::F32, self.source];
        let parts = [0, 1, 2].map(|part| with_one_nan(&found[part], formats[part]));
        if format!("{:x}", Sha256::digest(parts.concat())) == digest {
            return Ok(());
        }
        // A digest cannot say which element is wrong.
        let expected = self.on_the_host();
        for (part, name) in [(1, "scales"), (0, "codes"), (2, "dequantised")] {
            ensure_same(&found[part], &expected[part], formats[part]).context(name)?;
        }
        bail!("the results' digest is not the one that NumPy gave")
    }
}

/// Fails unless `run` agrees with NumPy in every case with this `block`.
pub(super) fn check(block: Block, run: impl Fn(&Trial) -> Result<Results>) -> Result<()> {
    let (name, mut checked) = (block.to_string(), 0);
    for line in DIGESTS.lines().skip(1) {
        let (case, digest) = line.rsplit_once(' ').context("a line has no digest")?;
        let words: Vec<_> = case.split(' ').collect();
        if words.contains(&name.as_str()) {
            let trial = Trial::parse(&words)?;
            run(&trial)
                .and_then(|found| trial.compare(&found, digest))
                .context(case)?;
            checked += 1;
        }
    }
    anyhow::ensure!(checked > 0, "there is no digest for `{block}`");
    Ok(())
}

#[test]
fn the_reference_agrees_with_numpy() -> Result<()> {
    let agrees = |block| check(block, |trial| Ok(trial.on_the_host()));
    Block::NAMED.into_iter().try_for_each(agrees)
}
