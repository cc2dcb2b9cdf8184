//! Redistribution through LDS, in several passes if the tile does not fit.

use super::LdsLayout;
use crate::{Axis, Chip, Digit, Distribution, Error, Format, WIDEST_ACCESS};

/// In each pass, every lane writes an equal share of its old registers to LDS, and reads a share of
/// its new ones.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Passes {
    /// The writer's and the reader's distribution of the part that one pass moves.
    pub parts: [Distribution; 2],
    /// How that part lies in LDS.
    pub layout: LdsLayout,
    /// For each pass, the writer's and the reader's registers that make up the part.
    pub registers: Vec<[Vec<usize>; 2]>,
}

impl Passes {
    /// The fewest passes that take a tile of `format` from the first distribution to the second, in
    /// at most `bytes` of LDS.
    pub fn new(
        chip: &Chip,
        format: Format,
        mut parts: [Distribution; 2],
        bytes: usize,
    ) -> Result<Self, Error> {
        let mut registers = vec![parts.map(|part| Vec::from_iter(0..part.registers()))];
        loop {
            let plain = LdsLayout::plain(format, parts[0].shape())?;
            let smaller = smaller(parts, format);
            if plain.bytes() <= bytes {
                let solved = LdsLayout::solve(chip, format, &parts[0], &parts[1])?;
                // A solved layout may be padded and not fit. If there is no smaller part to try,
                // accept bank conflicts instead.
                let fitting = [solved].into_iter().find(|it| it.bytes() <= bytes);
                if let Some(layout) = fitting.or(smaller.is_none().then_some(plain)) {
                    return Ok(Passes {
                        parts,
                        layout,
                        registers,
                    });
                }
            }
            let (digit, next) = smaller.ok_or_else(|| Error::LdsTooSmall {
                needed: plain.bytes(),
                available: bytes,
            })?;
            let with_value = |pass: &[Vec<usize>; 2], value| {
                [0, 1].map(|side| {
                    let has_value =
                        |&place: &usize| digit.value(parts[side].position(0, 0, place)) == value;
                    let places = (0..parts[side].registers()).filter(has_value);
                    places.map(|place| pass[side][place]).collect()
                })
            };
            registers = (registers.iter())
                .flat_map(|pass| (0..digit.size).map(|value| with_value(pass, value)))
                .collect();
            parts = next;
        }
    }
}

/// Finds a register digit that both distributions have, and removes it from both. It prefers a
/// digit whose removal keeps the accesses wide.
fn smaller(parts: [Distribution; 2], format: Format) -> Option<(Digit, [Distribution; 2])> {
    let [ours, theirs] = parts.map(|part| part.register_digits());
    let pairs = ours.iter().flat_map(|a| theirs.iter().map(move |b| (a, b)));
    let without = |(a, b): (&Digit, &Digit)| {
        let end = (a.step * a.size).min(b.step * b.size);
        let digit = Digit::top(
            a.axis.filter(|_| a.axis == b.axis)?,
            a.step.max(b.step),
            end,
        )?;
        Some((digit, [parts[0].without(digit)?, parts[1].without(digit)?]))
    };
    let widths = |part: &Distribution| -> usize {
        let width = |axis| WIDEST_ACCESS.min(format.bytes_for(part.runs(axis)[0].len()));
        Axis::BOTH.map(width).iter().sum()
    };
    pairs
        .filter_map(without)
        .max_by_key(|(digit, parts)| (parts.iter().map(widths).sum::<usize>(), digit.step))
}
