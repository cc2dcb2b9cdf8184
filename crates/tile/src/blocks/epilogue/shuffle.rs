//! Passes a tile through LDS, between the accumulators' distribution and one for wide accesses.

use std::collections::HashMap;

use cubecl::prelude::*;
use num_integer::gcd;

use crate::{
    Axis, Digit, Distribution, Error, Format, LdsExpand, LdsLayout, SECTOR, Target, TileExpand,
    WIDEST_ACCESS,
    algebra::{emit::words, tile::contents::Contents},
};

/// A way from one distribution to another in which each lane holds runs along an axis.
///
/// Where LDS cannot hold the tile, every lane passes an equal part of its registers at a time.
pub(super) struct Shuffle {
    /// The two distributions, with one pass after another in their registers.
    pub whole: [Distribution; 2],
    pass: [Distribution; 2],
    layout: LdsLayout,
}

/// Whether a tile that is `held` so gives each lane 16 bytes of `format` along `axis`, in whole
/// sectors, with no wave holding a copy.
pub(super) fn is_wide(held: Distribution, format: Format, axis: Axis) -> bool {
    let run = held.runs(axis)[0].len();
    let neighbours = held
        .lane_digits()
        .iter()
        .any(|digit| (digit.axis, digit.step) == (Some(axis), run));
    let bytes = run * format.bytes();
    bytes.is_multiple_of(WIDEST_ACCESS)
        && (neighbours || bytes.is_multiple_of(SECTOR))
        && held.wave_digits().iter().all(|digit| digit.axis.is_some())
}

impl Shuffle {
    /// From `held` to runs of `vector` along `axis`, or with `backwards` the other way, for
    /// elements of `format` and `bytes` of LDS.
    pub fn new(
        target: &Target,
        held: Distribution,
        (axis, vector): (Axis, usize),
        format: Format,
        bytes: usize,
        backwards: bool,
    ) -> Result<Self, Error> {
        let vector = gcd(vector, held.shape()[axis.index()]);
        let (mut part, mut repeats) = (held, Vec::new());
        loop {
            let [rows, columns] = part.shape();
            let attempt = (rows * columns * format.bytes() <= bytes)
                .then(|| Self::of_part(target, part, &repeats, (axis, vector), format, backwards));
            let needed = match attempt {
                Some(Ok(shuffle)) if shuffle.layout.bytes() <= bytes => return Ok(shuffle),
                Some(Ok(shuffle)) => shuffle.layout.bytes(),
                _ => rows * columns * format.bytes(),
            };
            let smaller = part
                .without_repeat(axis.other(), 1)
                .or_else(|| part.without_repeat(axis, vector));
            let Some((smaller, repeat)) = smaller else {
                return Err(Error::LdsTooSmall {
                    needed,
                    available: bytes,
                });
            };
            part = smaller;
            repeats.insert(0, repeat);
        }
    }

    fn of_part(
        target: &Target,
        part: Distribution,
        repeats: &[Digit],
        (axis, vector): (Axis, usize),
        format: Format,
        backwards: bool,
    ) -> Result<Self, Error> {
        let upright = |held: Distribution| {
            if axis == Axis::Columns {
                held
            } else {
                held.transposed()
            }
        };
        let raked = upright(Distribution::raked(
            part.workgroup(),
            upright(part).shape(),
            vector,
        )?);
        let pass = if backwards {
            [raked, part]
        } else {
            [part, raked]
        };
        let [from, to] = pass.map(|pass| {
            repeats
                .iter()
                .try_fold(pass, |whole, &repeat| whole.repeated(repeat))
        });
        Ok(Shuffle {
            whole: [from?, to?],
            pass,
            layout: crate::blocks::pipeline::solve_along(target, format, pass, axis)?,
        })
    }

    /// Moves `tile`. It has barriers before and after, so `lds` may be in use until and from then.
    pub fn run(&self, scope: &Scope, tile: &TileExpand, lds: &LdsExpand) -> TileExpand {
        let format = self.layout.format();
        let bytes = |tile: &TileExpand| {
            let tile = tile.read(scope);
            (0..tile.distribution.registers() * format.bytes())
                .map(|number| words::byte(&tile.words, number))
                .collect::<Vec<_>>()
        };
        let view = lds.__expand_view_method(scope, self.layout);
        let [writer, reader] = self
            .pass
            .map(|held| view.__expand_first_window_method(scope, held));
        let mut moved = Vec::new();
        sync_cube::expand(scope);
        for part in bytes(&tile.part(scope, self.whole[0], [0, 0]))
            .chunks(self.pass[0].registers() * format.bytes())
        {
            writer.__expand_store_method(
                scope,
                &Contents::new(scope, self.pass[0], format, words::pack(scope, part)).tile(scope),
            );
            sync_cube::expand(scope);
            moved.extend(bytes(&reader.__expand_load_method(scope)));
            sync_cube::expand(scope);
        }
        Contents::new(scope, self.whole[1], format, words::pack(scope, &moved)).tile(scope)
    }
}

impl TileExpand {
    /// The elements from `corner` on that `distribution` covers, in its register order. They stay
    /// in their lanes.
    pub(super) fn part(
        &self,
        scope: &Scope,
        distribution: Distribution,
        corner: [usize; 2],
    ) -> Self {
        let (tile, size) = (self.read(scope), self.format.bytes());
        let place = |register| (self.distribution.position(0, 0, register), register);
        let registers: HashMap<_, _> = (0..self.distribution.registers()).map(place).collect();
        let element = |register| {
            let [row, column] = distribution.position(0, 0, register);
            let first = registers[&[corner[0] + row, corner[1] + column]] * size;
            (first..first + size).map(|number| words::byte(&tile.words, number))
        };
        let bytes: Vec<_> = (0..distribution.registers()).flat_map(element).collect();
        Contents::new(scope, distribution, self.format, words::pack(scope, &bytes)).tile(scope)
    }
}
