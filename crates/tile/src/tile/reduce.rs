//! Reductions of a tile: within each lane, then across lanes, then across waves.

use cubecl::prelude::*;
use pliron::value::Value;

use super::{
    contents::{Contents, History, Tile, TileExpand},
    convert_words,
    number::{self, Arithmetic},
    place::Place,
};
use crate::{
    Axis, Digit, Format, Overflow,
    algebra::{
        arch::build::refuse,
        emit::{
            bytes::max_magnitude,
            emitter::{Condition, Emitter},
            index::Index,
            lanes, max_halves,
            word::Word,
            words::{self, WORD},
        },
        memory::{arena, edge::Edge, placement::Placement},
    },
};

/// How a reduction combines values. Each propagates NaN, and a sum of integers wraps.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Reduction {
    /// Their sum.
    Sum,
    /// The greatest.
    Max,
    /// The least.
    Min,
    /// The greatest magnitude.
    AbsMax,
}

impl Reduction {
    /// The bits of the result for no elements, in one of the formats that tiles compute in.
    pub(super) fn identity(self, format: Format) -> u32 {
        match (self, format.integer_range()) {
            (Reduction::Sum | Reduction::AbsMax, _) => 0,
            (Reduction::Max, Some((least, _))) => least as u32,
            (Reduction::Min, Some((_, greatest))) => greatest as u32,
            (Reduction::Max, None) => f32::NEG_INFINITY.to_bits(),
            (Reduction::Min, None) => f32::INFINITY.to_bits(),
        }
    }
}

/// A reduction, and the format that it computes in.
#[derive(Clone, Copy)]
struct Reducer(Reduction, Format);

impl Reducer {
    /// Of +0 and -0, the maximum and the minimum may keep the second.
    fn commutes(self) -> bool {
        !matches!(self, Reducer(Reduction::Max | Reduction::Min, Format::F32))
    }

    fn combine(self, scope: &Scope, a: Bits, b: Bits) -> Bits {
        let operation = match self.0 {
            Reduction::Sum => Arithmetic::Add,
            Reduction::Max => Arithmetic::Max,
            Reduction::Min => Arithmetic::Min,
            // Magnitudes order as their bits do, with NaN above infinity.
            Reduction::AbsMax => return max::expand(scope, a, b),
        };
        number::arithmetic::expand(scope, a, b, operation, self.1)
    }
}

#[cube]
fn pair_magnitudes(pair: u32) -> u32 {
    pair & 0x7fff_7fff
}

#[cube]
impl Tile {
    /// Reduces along `axis`. `Axis::Columns` gives one value for each row, and `Axis::Rows` gives
    /// one for each column. The result is f32 for floats, and i32 or u32 for integers. Every lane
    /// that held part of a row or column gets that row's or column's result.
    ///
    /// The reduction skips the elements beyond the tile's edges. If it skips them all, the sum is
    /// 0, the maximum is -inf and the minimum is +inf. Such a result leaves a running total
    /// unchanged.
    ///
    /// Where the axis spans waves, this uses a little of the kernel's scratch LDS and has barriers,
    /// so the whole workgroup must reach it.
    pub fn reduce(&self, #[comptime] axis: Axis, #[comptime] reduction: Reduction) -> Tile {
        intrinsic!(|scope| {
            let [rows, columns] = self.distribution.whole(axis);
            let mut reduced = self.read(scope).reduce(scope, [rows, columns], reduction);
            reduced.edges[axis.index()] = None;
            reduced.places[axis.index()] = Place::Nowhere;
            reduced.tile(scope).known_as(History::Reduced)
        })
    }

    /// Like [`reduce`](Self::reduce), with one value for each block of `rows` by `columns`.
    pub fn reduce_blocks(
        &self,
        #[comptime] rows: usize,
        #[comptime] columns: usize,
        #[comptime] reduction: Reduction,
    ) -> Tile {
        intrinsic!(|scope| {
            let reduced = self.read(scope).reduce(scope, [rows, columns], reduction);
            reduced.tile(scope).known_as(History::Reduced)
        })
    }

    /// [`accumulate`](Self::accumulate) with the arithmetic of `reduction`. It propagates NaN,
    /// which `f32::max` and `f32::min` drop.
    pub fn accumulate_by(&mut self, other: &Tile, #[comptime] reduction: Reduction) {
        intrinsic!(|scope| {
            self.accumulate(
                scope,
                other,
                f32::from_bits(reduction.identity(Format::F32)),
                |scope, kept, partner| {
                    let pair = [kept, partner].map(|value| u32::__expand_reinterpret(scope, value));
                    let reducer = Reducer(reduction, Format::F32);
                    f32::__expand_reinterpret(scope, fold_values(scope, &pair, reducer))
                },
            )
        })
    }
}

type Bits = NativeExpand<u32>;

/// The number of the result that a register contributes to, and the condition that the register is
/// inside the edges.
type Share = (usize, Condition);

/// Some threads whose values are combined: how many, and how far apart.
type Group = (usize, usize);

impl Contents {
    fn reduce(&self, scope: &Scope, block: [usize; 2], reduction: Reduction) -> Self {
        let distribution = match self.distribution.per_block(block) {
            Ok(distribution) => distribution,
            Err(error) => {
                refuse(scope, error);
                return self.clone();
            }
        };
        let axes = Axis::BOTH
            .into_iter()
            .filter(|axis| block[axis.index()] > 1);
        self.check_edges(scope, &Vec::from_iter(axes), "a reduction");
        let emitter = Emitter::new(scope);
        let placement = Placement::new(&emitter, self.distribution);
        let format = number::computed(self.format);
        let identity = emitter.word(reduction.identity(format));
        let reduction = Reducer(reduction, format);

        let targets = self.distribution.block_registers(block, &distribution);
        let inside = |register| placement.inside(&emitter, &self.edges, register);
        let shares = targets.iter().enumerate();
        let shares = shares.map(|(register, &target)| (target, inside(register)));
        let mut members = vec![Vec::new(); distribution.registers()];
        for ((target, inside), value) in self.fold_lane(scope, shares.collect(), reduction) {
            members[target].push(emitter.select(inside, value.value(scope), identity).into());
        }
        let mut values: Vec<_> = members
            .iter()
            .map(|words| fold(scope, words, reduction))
            .collect();

        let within = |&(digit, distance): &(Digit, usize)| Some((digit.cut(block)?.0, distance));
        let groups = placement
            .digits
            .iter()
            .filter_map(within)
            .filter(|group| group.0 > 1);
        let (lanes, waves): (Vec<Group>, Vec<Group>) =
            groups.partition(|group| group.1 < distribution.workgroup().wave_size);
        let masks = |(count, distance): Group| (0..count.ilog2()).map(move |bit| distance << bit);
        let masks = Vec::from_iter(lanes.into_iter().flat_map(masks));
        let combine = |a, b| reduction.combine(scope, a, b);
        lanes::reduce(scope, &mut values, &masks, reduction.commutes(), combine);
        if !waves.is_empty() {
            values = across_waves(
                &emitter,
                &Placement::new(&emitter, distribution),
                &waves,
                &values,
                reduction,
            );
        }

        let edges = [0, 1].map(|axis| {
            let Edge { first, end } = self.edges[axis]?;
            Some(Edge {
                first: emitter.div(first, block[axis]),
                end: emitter.div(end.plus(block[axis] - 1), block[axis]),
            })
        });
        let words = values.iter().map(|value| value.value(scope)).collect();
        Contents {
            distribution,
            format,
            words,
            edges,
            places: self.places,
        }
    }

    /// Combines the lane's registers that have the same result and condition, so that one mask
    /// serves them all.
    fn fold_lane(
        &self,
        scope: &Scope,
        shares: Vec<Share>,
        reduction: Reducer,
    ) -> Vec<(Share, Bits)> {
        let widen = |words: &[Value], count| {
            let (words, overflow) = (words::sequence(scope, words), Overflow::default());
            let wide =
                convert_words::expand(scope, &words, count, self.format, reduction.1, overflow);
            words::values(scope, &wide).into_iter().map(Bits::from)
        };
        let in_pairs =
            matches!(self.format, Format::F16 | Format::Bf16) && shares.len().is_multiple_of(2);
        if reduction.0 == Reduction::AbsMax && in_pairs {
            let larger = |a, b| max_halves::expand(scope, a, b);
            let pairs = grouped(shares.chunks(2).zip(&self.words)).into_iter();
            let largest = pairs.flat_map(|(pair, words)| {
                let words = words
                    .into_iter()
                    .map(|&word| pair_magnitudes::expand(scope, word.into()));
                let word = words.reduce(larger).expect("a group has a member");
                pair.iter().copied().zip(widen(&[word.value(scope)], 2))
            });
            return largest.collect();
        }
        let values = widen(&self.words, shares.len());
        let groups = grouped(shares.into_iter().zip(values)).into_iter();
        groups
            .map(|(share, values)| (share, fold_values(scope, &values, reduction)))
            .collect()
    }
}

/// The values of each key, in the order that the keys first appear.
fn grouped<K: PartialEq, V>(items: impl Iterator<Item = (K, V)>) -> Vec<(K, Vec<V>)> {
    let mut groups: Vec<(K, Vec<V>)> = Vec::new();
    for (key, value) in items {
        match groups.iter_mut().rev().find(|group| group.0 == key) {
            Some(group) => group.1.push(value),
            None => groups.push((key, vec![value])),
        }
    }
    groups
}

/// Like [`fold`], for values that may still have a sign.
fn fold_values(scope: &Scope, words: &[Bits], reduction: Reducer) -> Bits {
    match reduction {
        Reducer(Reduction::AbsMax, Format::F32) => {
            let emitter = Emitter::new(scope);
            let words: Vec<_> = words.iter().map(|&it| Word::new(&emitter, it)).collect();
            max_magnitude(&words).value.into()
        }
        Reducer(Reduction::AbsMax, format) => {
            let magnitude = |&word| number::absolute::expand(scope, word, format);
            fold(
                scope,
                &words.iter().map(magnitude).collect::<Vec<_>>(),
                reduction,
            )
        }
        _ => fold(scope, words, reduction),
    }
}

/// Combines in a tree, which has less rounding error and less latency than a chain.
fn fold(scope: &Scope, words: &[Bits], reduction: Reducer) -> Bits {
    if let [word] = words {
        return *word;
    }
    let (low, high) = words.split_at(words.len() / 2);
    reduction.combine(
        scope,
        fold(scope, low, reduction),
        fold(scope, high, reduction),
    )
}

/// Each wave writes its distinct values to LDS, and reads those of the waves in its `groups`.
fn across_waves(
    emitter: &Emitter<'_>,
    placement: &Placement,
    groups: &[Group],
    values: &[Bits],
    reduction: Reducer,
) -> Vec<Bits> {
    let scope = emitter.scope;
    let workgroup = placement.distribution.workgroup();
    // A slot is a wave's number, then the lane digits that are not copies.
    let wave = emitter.div(placement.thread, workgroup.wave_size);
    let (mut slot, mut slots, mut writes) = (wave, workgroup.waves, Condition::Always);
    for &digit in placement
        .digits
        .iter()
        .filter(|digit| digit.1 < workgroup.wave_size)
    {
        let value = placement.value(emitter, digit);
        if digit.0.axis.is_none() {
            writes = emitter.both(writes, emitter.less(value, 1.into()));
        } else {
            slot = emitter.add(slot, emitter.mul(value, slots.into()));
            slots *= digit.0.size;
        }
    }
    let (mut first, mut partners) = (slot, vec![0]);
    for &(count, distance) in groups {
        let step = distance / workgroup.wave_size;
        let own = emitter.rem(emitter.div(wave, step), count);
        first = emitter.sub(first, emitter.mul(own, step.into()));
        partners = (0..count)
            .flat_map(|n| partners.iter().map(move |p| p + n * step))
            .collect();
    }

    let scratch = arena::scratch(scope, placement.distribution.trading_bytes());
    let address = |emitter: &Emitter<'_>, slot: Index, register: usize| {
        scratch.address(
            emitter,
            emitter.mul(slot.plus(register * slots), WORD.into()),
        )
    };
    emitter.when(writes, |emitter| {
        for (register, value) in values.iter().enumerate() {
            scratch.store(
                emitter,
                address(emitter, slot, register),
                WORD,
                &[value.value(emitter.scope)],
            );
        }
    });
    sync_cube::expand(scope);
    let total = |register| {
        let read = |&partner| {
            scratch.load(
                emitter,
                address(emitter, first.plus(partner), register),
                WORD,
            )[0]
            .into()
        };
        fold(
            scope,
            &partners.iter().map(read).collect::<Vec<Bits>>(),
            reduction,
        )
    };
    (0..values.len()).map(total).collect()
}
