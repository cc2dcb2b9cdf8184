//! Single elements of a view, as CubeCL numbers.

use cubecl::{ir::ContextExt, prelude::*};
use pliron::value::Value;

use super::convert_words;
use crate::{
    Axis, Format, Origin, OriginExpand, Overflow, View, ViewExpand,
    algebra::{
        arch::build::refuse,
        emit::{
            emitter::{Condition, Emitter},
            index::Index,
            words::{self, WORD},
        },
    },
};

#[cube]
impl View {
    /// The element at `origin`, converted to f32. Outside the view it is zero.
    pub fn load_scalar(&self, origin: &Origin) -> f32 {
        intrinsic!(|scope| {
            let (words, _) = self.element(&Emitter::new(scope), origin);
            let (words, overflow) = (words::sequence(scope, &words), Overflow::default());
            let float = convert_words::expand(scope, &words, 1, self.format, Format::F32, overflow);
            f32::__expand_reinterpret::<u32>(scope, words::values(scope, &float)[0].into())
        })
    }

    /// The element at `origin` of a view of integers, as a coordinate or a bound: a page number,
    /// an expert, or the offset of a group. Outside the view it is -1, which is no valid index.
    /// In padding it is 0, like any other element there.
    ///
    /// A negative element gives a negative coordinate, that is, a `usize` that has wrapped. An
    /// element that is too large for the kernel's addresses gives a number beyond every view.
    ///
    /// If you multiply the result or add to it, as in `page * 16 + slot`, and that overflows, the
    /// coordinate lies outside every view. The check covers the sums, products and shifts that
    /// end the coordinate's expression. It does not see through a `let mut` number.
    pub fn load_index(&self, origin: &Origin) -> usize {
        intrinsic!(|scope| {
            if !self.format.is_integer() {
                let format = self.format;
                refuse(
                    scope,
                    format!(
                        "`load_index` needs a view of integers, but this one holds {format}; give \
                         the tensor an integer format, or use `load_scalar`"
                    ),
                );
            }
            let emitter = Emitter::new(scope);
            let (words, is_inside) = self.element(&emitter, origin);
            let [low, high] = [words[0], words[words.len() - 1]].map(Into::into);
            let is_narrow = scope.ctx().address_type().size() == WORD;
            let index = as_index::expand(scope, low, high, self.format, is_narrow);
            let outside = emitter.value(usize::MAX.into());
            let index = emitter.select(is_inside, index.read_value(scope), outside);
            Index::note_loaded(scope, index);
            index.into()
        })
    }
}

impl ViewExpand {
    /// The words of the element at `origin`, and whether it is inside the view.
    fn element(&self, emitter: &Emitter<'_>, origin: &OriginExpand) -> (Vec<Value>, Condition) {
        let (scope, size) = (emitter.scope, self.format.bytes());
        let corner = origin.corner(scope);
        self.check_vector_origin(scope, corner);
        let index = [&self.batch_at(scope, origin)[..], &corner].concat();
        let is_inside = (0..index.len()).fold(Condition::Always, |so_far, axis| {
            let is_inside = emitter.less(index[axis], self.length(emitter, axis));
            emitter.both(so_far, is_inside)
        });
        let (offset, is_data) = self.locate(emitter, &index);
        let width = size.min(offset.alignment()).min(self.memory.widest());
        let load = |emitter: &Emitter<'_>| {
            let piece = |first| {
                let address = self.memory.address(emitter, offset.plus(first));
                let loaded = self.memory.load(emitter, address, width);
                (0..width).map(move |number| words::byte(&loaded, number))
            };
            let bytes: Vec<_> = (0..size).step_by(width).flat_map(piece).collect();
            words::pack(emitter.scope, &bytes)
        };
        let count = size.div_ceil(WORD);
        let words = emitter.choose(emitter.both(is_inside, is_data), count, load, |it| {
            vec![it.word(0); count]
        });
        (words, is_inside)
    }

    /// Fails the kernel if it looks for an element of a vector by its row.
    fn check_vector_origin(&self, scope: &Scope, [row, column]: [Index; 2]) {
        let is_vector = matches!(
            self.strided.axis(self.number_of(Axis::Rows)),
            [part] if (part.length.known(), part.stride.known()) == (Some(1), Some(0))
        );
        if is_vector && row.known() != Some(0) && column.known() == Some(0) {
            refuse(
                scope,
                "a tensor of rank 1 is one row, so its element `i` is at `Origin::at(0, i)`, not \
                 at `Origin::at(i, 0)`",
            );
        }
    }
}

/// An integer of `format` from its first and its last word. It saturates if `is_narrow`.
#[cube]
fn as_index(low: u32, high: u32, #[comptime] format: Format, #[comptime] is_narrow: bool) -> usize {
    let number = if comptime!(format == Format::I64) {
        i64::reinterpret((u64::cast_from(high) << 32) | u64::cast_from(low))
    } else if comptime!(format == Format::I32) {
        i64::cast_from(i32::reinterpret(low))
    } else if comptime!(format == Format::I8) {
        i64::cast_from(i32::reinterpret(low << 24) >> 24)
    } else {
        i64::cast_from(low)
    };
    if is_narrow {
        let fitting = clamp(number, -0x8000_0000i64, 0x7fff_ffffi64);
        usize::cast_from(u32::reinterpret(i32::cast_from(fitting)))
    } else {
        usize::cast_from(u64::reinterpret(number))
    }
}
