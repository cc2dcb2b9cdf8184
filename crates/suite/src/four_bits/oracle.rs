//! The inputs that `oracles/four_bit_recipes.py` gave to torchao, compressed-tensors and ModelOpt,
//! and the digests of the results.

use anyhow::{Context, Result, bail, ensure};
use bytemuck::cast_slice;
use sha2::{Digest, Sha256};
use wavetile::{
    Format,
    quant::{Block, Scheme},
};

use super::reference::{Parts, tensor_scales};
use crate::{
    quantization::oracle::scrambled,
    reference::{bytes, decode},
};

const DIGESTS: &str = include_str!("recipes.txt");
const ROWS: usize = 14;
const ALIGNED: usize = 256;

/// One line of the digests: a batch of matrices, each with its own tensor scale.
pub(super) struct Trial {
    /// The line without its digest.
    pub name: &'static str,
    pub source: Format,
    pub lengths: [usize; 3],
    pub scheme: Scheme,
    pub input: Vec<u8>,
    digest: &'static str,
}

/// Values whose exponent field is at most `top`, and decreases from row to row. A `top` of 0 gives
/// zeros.
///
/// Rows 1 to 3 have two fraction bits. Their values lie on rounding ties and on the thresholds of the
/// MX rules, or one step above or below. Row 4 is positive, row 5 is negative, and row 6 starts with
/// zeros.
pub(super) fn matrix(format: Format, columns: usize, top: u32) -> Vec<u8> {
    let (fraction, sign) = (format.mantissa_bits(), 8 * format.bytes() - 1);
    let code = |number: usize| {
        let (row, column) = ((number / columns) as u32, (number % columns) as u32);
        let first = scrambled((top * ROWS as u32 + row) * ALIGNED as u32 + column);
        let fall = row * row / 7 + (first >> 8) % (1 + (row + column / 32) % 6);
        let fields = top.saturating_sub(fall) << fraction | scrambled(first) >> (32 - fraction);
        let coarse = fields >> (fraction - 2) << (fraction - 2);
        let fields = match (row, column) {
            _ if top == 0 => 0,
            (1, _) => coarse,
            (2, _) => coarse + 1,
            (3, _) => coarse.saturating_sub(1),
            (6, ..128) => 0,
            _ => fields,
        };
        let is_negative = fields > 0 && row != 4 && (row == 5 || first >> 31 == 1);
        fields | u32::from(is_negative) << sign
    };
    bytes((0..ROWS * columns).map(code), format)
}

fn format(name: &str) -> Result<Format> {
    let mut formats = [&Format::ALL[..], &Format::INTEGERS, &Format::PACKED].concat();
    formats.retain(|it| it.to_string() == name);
    formats.pop().with_context(|| format!("no format `{name}`"))
}

impl Trial {
    fn parse(line: &'static str) -> Result<Self> {
        let (name, digest) = line.rsplit_once(' ').context("a line has no digest")?;
        let words = Vec::from_iter(name.split(' '));
        let [_, source, columns, tops, target, block, recipe, options] = words[..] else {
            bail!("a case has eight words");
        };
        let block = match block.strip_prefix("1x") {
            Some(columns) => Block::Of(1, columns.parse()?),
            None => block.parse()?,
        };
        let mut scheme = Scheme::named(format(target)?, block, recipe)?;
        for option in options.split('+') {
            scheme = match option {
                "plain" => scheme,
                "zero-points" => scheme.with_zero_points()?,
                narrow => scheme.with_scale_format(format(narrow)?)?,
            };
        }
        let (source, columns) = (format(source)?, columns.parse()?);
        let matrices = tops
            .split(',')
            .map(|top| Ok(matrix(source, columns, top.parse()?)));
        let matrices = matrices.collect::<Result<Vec<_>>>()?;
        Ok(Trial {
            name,
            source,
            lengths: [matrices.len(), ROWS, columns],
            scheme,
            input: matrices.concat(),
            digest,
        })
    }

    /// The reference's result for the input.
    pub fn on_the_host(&self) -> Parts {
        let values = decode(&self.input, self.source);
        let scales = tensor_scales(&values, self.lengths[0], self.scheme);
        Parts::of(&values, &self.lengths, self.scheme, scales)
    }

    /// Fails unless the library gave these parts, and dequantised them to these bytes of f32.
    pub fn compare(&self, parts: &Parts, restored: &[u8]) -> Result<()> {
        let mut restored = decode(restored, Format::F32);
        if self.name.starts_with("modelopt") {
            // This library dequantises the code of -0 to +0.
            restored.iter_mut().for_each(|value| *value += 0.0);
        }
        let every = [
            &parts.codes,
            cast_slice(&parts.scales),
            cast_slice(&restored),
            &parts.zero_points,
            cast_slice::<_, u8>(&parts.tensor_scales),
        ];
        let is_same = format!("{:x}", Sha256::digest(every.concat())) == self.digest;
        ensure!(is_same, "the digest is not the one that the library gave");
        Ok(())
    }
}

/// The trials whose lines contain one of `words`. It is an error if there are none.
pub(super) fn trials(words: &[&str]) -> Result<Vec<Trial>> {
    let is_wanted = |line: &&str| line.split(' ').any(|word| words.contains(&word));
    let lines = Vec::from_iter(DIGESTS.lines().skip(1).filter(is_wanted));
    ensure!(!lines.is_empty(), "there is no digest for {words:?}");
    lines.into_iter().map(Trial::parse).collect()
}

#[test]
fn the_four_bit_reference_agrees_with_the_libraries() -> Result<()> {
    for trial in trials(&["torchao", "compressed-tensors", "modelopt"])? {
        let parts = trial.on_the_host();
        let restored = parts.dequantized(&trial.lengths, trial.scheme, Format::F32);
        trial.compare(&parts, &restored).context(trial.name)?;
    }
    Ok(())
}
