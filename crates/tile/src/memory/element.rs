//! Loads one element of a view.

use cubecl::{ir::ContextExt, prelude::*};
use pliron::value::Value;

use super::view::ViewExpand;
use crate::{
    Format,
    algebra::emit::{
        emitter::{Condition, Emitter},
        index::{Facts, Index},
        word::Word,
        words::{self, WORD},
    },
};

impl ViewExpand {
    /// The words of the element at the descriptor's `index`, and whether the view has that element.
    pub(in crate::algebra) fn element(
        &self,
        emitter: &Emitter<'_>,
        index: &[Index],
    ) -> (Vec<Value>, Condition) {
        let size = self.format.bytes();
        let is_inside = (0..index.len()).fold(Condition::Always, |so_far, axis| {
            let is_inside = emitter.less(index[axis], self.length(emitter, axis));
            emitter.both(so_far, is_inside)
        });
        let (offset, is_data) = self.locate(emitter, index);
        let width = size.min(offset.alignment()).min(self.memory.widest());
        let place = emitter.mul(emitter.rem(offset, self.format.per_byte()), 4.into());
        let offset = emitter.div(offset, self.format.per_byte());
        let load = |emitter: &Emitter<'_>| {
            let piece = |first| {
                let address = self.memory.address(emitter, offset.plus(first));
                let loaded = self.memory.load(emitter, address, width);
                (0..width).map(move |number| words::byte(&loaded, number))
            };
            let bytes: Vec<_> = (0..size).step_by(width).flat_map(piece).collect();
            let words = words::pack(emitter.scope, &bytes);
            match self.format.is_packed() {
                true => vec![((Word::new(emitter, words[0]) >> emitter.as_word(place)) & 15).value],
                false => words,
            }
        };
        let (count, is_loaded) = (size.div_ceil(WORD), emitter.both(is_inside, is_data));
        let words = emitter.choose(is_loaded, count, load, |it| vec![it.word(0); count]);
        // Padding counts as an element of the tensor, but a gathered row whose index is out of
        // range does not.
        (
            words,
            if self.is_indexed() {
                is_loaded
            } else {
                is_inside
            },
        )
    }

    /// Loads the element at `index` from a view of integers, as a coordinate. It is -1 if the view
    /// has no such element.
    pub(in crate::algebra) fn coordinate_at(
        &self,
        emitter: &Emitter<'_>,
        index: &[Index],
    ) -> Index {
        let (scope, (words, is_inside)) = (emitter.scope, self.element(emitter, index));
        let [low, high] = [words[0], words[words.len() - 1]].map(Into::into);
        let is_narrow = scope.ctx().address_type().size() == WORD;
        let number = as_index::expand(scope, low, high, self.format, is_narrow);
        let outside = emitter.value(usize::MAX.into());
        let number = emitter.select(is_inside, number.read_value(scope), outside);
        Index::variable(number, Facts::multiple_of(1))
    }
}

/// An integer of `format` from its first and its last word. It saturates if `is_narrow`.
#[cube]
fn as_index(low: u32, high: u32, #[comptime] format: Format, #[comptime] is_narrow: bool) -> usize {
    let number = if comptime!(format == Format::I64) {
        i64::reinterpret((u64::cast_from(high) << 32) | u64::cast_from(low))
    } else if comptime!(format == Format::I32) {
        i64::cast_from(i32::reinterpret(low))
    } else if comptime!(matches!(format, Format::I8 | Format::I4)) {
        let unused = comptime!(32 - format.bits() as i32);
        i64::cast_from((i32::reinterpret(low) << unused) >> unused)
    } else {
        i64::cast_from(low)
    };
    if comptime!(is_narrow && format == Format::I32) {
        usize::cast_from(low)
    } else if is_narrow {
        let fitting = clamp(number, -0x8000_0000i64, 0x7fff_ffffi64);
        usize::cast_from(u32::reinterpret(i32::cast_from(fitting)))
    } else {
        usize::cast_from(u64::reinterpret(number))
    }
}
