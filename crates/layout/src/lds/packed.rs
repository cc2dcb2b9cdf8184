//! Tiles of 4-bit elements in LDS. A window moves them in pairs wherever it can, so the bank model
//! and the solver treat such a tile as one of bytes.

use super::{Banks, Direction, LdsAccess, LdsLayout};
use crate::{Axis, Descriptor, Error, Extent, Format};

impl LdsLayout {
    /// Views a matrix of 4-bit elements as a matrix of bytes. It also returns the axis along which
    /// two elements share a byte.
    pub(super) fn in_pairs(&self) -> Result<(Self, Axis), Error> {
        let is_contiguous = |axis: &Axis| self.descriptor.stride(axis.index()) == Some(1);
        let half = |number: Extent| {
            number.get().is_multiple_of(2).then_some(match number {
                Extent::Static(value) => Extent::Static(value / 2),
                Extent::Runtime(value) => Extent::Runtime(value / 2),
            })
        };
        let paired = |axis: Axis| {
            let [first, second] = self.descriptor.parts() else {
                return None;
            };
            let (along, across) = (axis.index(), axis.other().index());
            let mut lengths = [first.length, second.length];
            let mut strides = [first.stride, second.stride];
            (lengths[along], strides[across]) = (half(lengths[along])?, half(strides[across])?);
            let (mut bytes, start) = (*self, half(self.descriptor.strided.start)?);
            (bytes.format, bytes.descriptor) =
                (Format::U8, Descriptor::mixed(&lengths, &strides).ok()?);
            if start.get() > 0 {
                bytes.descriptor = bytes.descriptor.offset_by(start.get()).ok()?;
            }
            Some((bytes, axis))
        };
        let axes = Axis::BOTH.into_iter().rev().filter(is_contiguous);
        let mut paired = axes
            .filter(|_| self.descriptor.rank() == 2)
            .filter_map(paired);
        paired.next().ok_or_else(|| Error::LdsLayout {
            layout: self.to_string(),
            reason: "has rows that do not fill whole bytes, which the bank model cannot describe; \
                     use one matrix with an even length, start and pitch"
                .into(),
        })
    }

    /// Views a static matrix of bytes as a matrix of the 4-bit `format`, where each byte holds two
    /// neighbours along `axis`.
    pub(super) fn of_pairs(&self, format: Format, axis: Axis) -> Result<Self, Error> {
        let parts = self.descriptor.parts();
        let (mut lengths, mut strides) =
            ([0, 1].map(|it| parts[it].length), [Extent::Static(1); 2]);
        lengths[axis.index()] = lengths[axis.index()] * Extent::Static(2);
        strides[axis.other().index()] = parts[axis.other().index()].stride * Extent::Static(2);
        let mut packed = *self;
        (packed.format, packed.descriptor) = (format, Descriptor::mixed(&lengths, &strides)?);
        Ok(packed)
    }
}

impl Banks {
    /// Calls `choose` on the bytes of a tile in the packed `format`. It pairs elements along the
    /// axis on which the most stores have both elements of a byte in one lane. The loads break a
    /// tie.
    pub(super) fn in_pairs(
        format: Format,
        accesses: &[LdsAccess],
        choose: impl FnOnce(&[LdsAccess], Axis) -> Result<LdsLayout, Error>,
    ) -> Result<LdsLayout, Error> {
        let with_pairs = |&axis: &Axis| {
            [Direction::Store, Direction::Load].map(|direction| {
                let own = accesses.iter().filter(|it| it.direction() == direction);
                own.filter(|it| it.distribution().has_pairs(axis)).count()
            })
        };
        let paired = |axis: Axis| accesses.iter().map(move |it| it.in_pairs(axis));
        let axes = Axis::BOTH
            .into_iter()
            .filter(|&axis| paired(axis).all(|it| it.is_ok()));
        let Some(axis) = axes.max_by_key(with_pairs) else {
            let shapes = accesses.iter().map(|it| it.distribution().shape());
            let lcm = |all: [usize; 2], one: [usize; 2]| {
                [0, 1].map(|it| num_integer::lcm(all[it], one[it]))
            };
            return LdsLayout::plain(format, shapes.fold([1; 2], lcm));
        };
        choose(&paired(axis).collect::<Result<Vec<_>, _>>()?, axis)?.of_pairs(format, axis)
    }
}
