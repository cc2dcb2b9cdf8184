//! Single elements of a view, as CubeCL numbers.

use cubecl::prelude::*;

use super::convert_words;
use crate::{
    Axis, Format, Origin, OriginExpand, Overflow, View, ViewExpand,
    algebra::{
        arch::build::refuse,
        emit::{emitter::Emitter, index::Index, words},
    },
};

#[cube]
impl View {
    /// The element at `origin`, converted to f32. Outside the view it is zero.
    pub fn load_scalar(&self, origin: &Origin) -> f32 {
        intrinsic!(|scope| {
            let (words, _) = self.element(&Emitter::new(scope), &self.index_at(scope, origin));
            let (words, overflow) = (words::sequence(scope, &words), Overflow::default());
            let float = convert_words::expand(scope, &words, 1, self.format, Format::F32, overflow);
            f32::__expand_reinterpret::<u32>(scope, words::values(scope, &float)[0].into())
        })
    }

    /// Loads the element at `origin` from a view of integers, for use as a coordinate or a bound.
    /// Examples are a page number, an expert, and the offset of a group. Outside the view, the
    /// result is -1, which is never a valid index. In padding the result is 0, unless the view is
    /// also indexed.
    ///
    /// A negative element gives a negative coordinate, that is, a `usize` that has wrapped. An
    /// element that is too large for the kernel's addresses gives a number beyond every view.
    ///
    /// If you multiply the result or add to it, as in `page * 16 + slot`, and that overflows, the
    /// coordinate lies outside every view. The check follows the index through any `usize`
    /// arithmetic, variables and loops. To wrap on purpose, as a hash does, compute in `u32`.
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
            let index = emitter.value(self.coordinate_at(&emitter, &self.index_at(scope, origin)));
            Index::note_loaded(scope, index);
            index.into()
        })
    }
}

impl ViewExpand {
    /// The descriptor's index for the element at `origin`.
    fn index_at(&self, scope: &Scope, origin: &OriginExpand) -> Vec<Index> {
        let corner = origin.corner(scope);
        self.check_vector_origin(scope, corner);
        [&self.batch_at(scope, origin)[..], &corner].concat()
    }

    /// Rejects the kernel if it indexes a vector by the row instead of the column.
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
