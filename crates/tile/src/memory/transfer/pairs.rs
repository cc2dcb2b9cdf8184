//! Transfers of 4-bit elements in which both elements of each byte belong to the same lane. They
//! are carried out as transfers of bytes.

use pliron::value::Value;
use wavetile_layout::descriptor::Strided;

use super::{Ownership, Transfer};
use crate::{
    Axis, Distribution, Format,
    algebra::{
        emit::{emitter::Emitter, index::Index, words},
        memory::view::ViewExpand,
    },
};

/// A transfer of 4-bit elements, expressed as a transfer of the bytes that each hold two of them.
#[derive(Clone)]
pub(super) struct Pairs {
    pub bytes: Transfer,
    /// The axis along which the two elements of a byte are adjacent.
    axis: Axis,
    /// For each nibble of those bytes, the register of the tile that it belongs to.
    registers: Vec<usize>,
}

impl Pairs {
    /// Returns `None` unless each lane holds whole pairs, and no edge of the view or the window
    /// falls in the middle of a byte.
    pub fn of(
        emitter: &Emitter<'_>,
        view: &ViewExpand,
        origin: &[Index],
        distribution: Distribution,
    ) -> Option<Self> {
        view.format.is_packed().then_some(())?;
        let suits = |&axis: &Axis| view.is_contiguous(axis) && distribution.has_pairs(axis);
        let axis = Axis::BOTH.into_iter().rfind(suits)?;
        let (paired, mut origin) = (distribution.in_pairs(axis).ok()?, origin.to_vec());
        let start = &mut origin[view.number_of(axis)];
        (start.alignment() > 1).then_some(())?;
        let is_negative = emitter.starts_before_zero(*start, distribution.shape()[axis.index()]);
        *start = emitter
            .floor_div(*start, 2, is_negative)
            .aligned_to(start.alignment() / 2);

        let block = Axis::BOTH.map(|it| if it == axis { 2 } else { 1 });
        let bytes = distribution.block_registers(block, &paired);
        let mut registers = Vec::from_iter(0..distribution.registers());
        registers.sort_by_key(|&it| (bytes[it], distribution.position(0, 0, it)[axis.index()]));
        Some(Pairs {
            bytes: Transfer::new(emitter, &view.in_pairs(emitter, axis)?, &origin, paired),
            axis,
            registers,
        })
    }

    /// Whether the bytes already have their nibbles in the tile's register order, so that no
    /// reordering is needed.
    pub fn is_in_order(&self) -> bool {
        self.registers.is_sorted()
    }

    pub fn load(&self, emitter: &Emitter<'_>) -> Vec<Value> {
        let mut nibbles = Vec::from_iter(0..self.registers.len());
        nibbles.sort_by_key(|&nibble| self.registers[nibble]);
        words::picked(
            emitter.scope,
            Format::U4,
            &self.bytes.load(emitter),
            nibbles,
        )
    }

    /// Stores the elements that the tile owns. `owned` is measured in bytes.
    pub fn store(&self, emitter: &Emitter<'_>, owned: [Option<Ownership>; 2], tile: &[Value]) {
        let registers = self.registers.iter().copied();
        let bytes = words::picked(emitter.scope, Format::U4, tile, registers);
        self.bytes.clone().store_owned(emitter, owned, &bytes);
    }

    /// Converts what a tile of an overlapping grid owns from elements to bytes. Returns `None` if
    /// the owned range ends in the middle of a byte.
    pub fn owned(
        &self,
        emitter: &Emitter<'_>,
        mut owned: [Option<Ownership>; 2],
    ) -> Option<[Option<Ownership>; 2]> {
        if let Some(along) = &mut owned[self.axis.index()] {
            along.step.is_multiple_of(2).then_some(())?;
            along.step /= 2;
            along.start = along.start.map(|start| emitter.div(start, 2));
        }
        Some(owned)
    }
}

impl Transfer {
    /// Returns this transfer and `other` as transfers of whole bytes. For 4-bit elements, it
    /// returns `None` unless both transfers pair their elements along the same axis.
    pub fn in_bytes_with<'a>(&'a self, other: &'a Self) -> Option<(&'a Self, &'a Self)> {
        match (&self.pairs, &other.pairs) {
            _ if !self.view.format.is_packed() => Some((self, other)),
            (Some(own), Some(other)) if own.axis == other.axis => Some((&own.bytes, &other.bytes)),
            _ => None,
        }
    }
}

impl ViewExpand {
    /// Reinterprets a view of 4-bit elements as a view of bytes. Returns `None` unless every line
    /// along the contiguous `axis` is known to start and end on a byte boundary.
    fn in_pairs(&self, emitter: &Emitter<'_>, axis: Axis) -> Option<Self> {
        let mut is_whole = true;
        let mut half = |number: Index| {
            is_whole &= number.alignment() > 1;
            emitter.div(number, 2)
        };
        let (mut view, along) = (self.clone(), self.number_of(axis));
        let (start, is_sliced) = (half(self.strided.start), view.halve_slice(axis, &mut half));
        let parts = self
            .strided
            .parts()
            .iter()
            .map(|part| match part.length.known() {
                _ if usize::from(part.axis) == along && is_sliced => *part,
                _ if usize::from(part.axis) == along => part.with(half(part.length), part.stride),
                Some(1) if part.padding == 0 => part.with(part.length, 0.into()),
                _ => part.with(part.length, half(part.stride)),
            });
        view.strided = Strided::new(start, parts);
        view.padding = self.padding.iter().map(|it| it.map(&mut half)).collect();
        view.format = Format::U8;
        is_whole.then_some(view)
    }
}
