//! The static part of a view, for which its kernel is compiled.

use std::{
    convert::Infallible,
    sync::{PoisonError, RwLock},
};

use wavetile_layout::descriptor::{Padding, Part, Strided};

use super::class::Class;
use crate::{Format, Memo, Memoized, Swizzle};

/// The most that a kernel may rely on in a view, for
/// [`ViewArg::assuming`](crate::ViewArg::assuming). Without that call, a kernel is also specialised
/// for whether the tensor ends on a whole tile.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Assume {
    /// Which axis is contiguous, whether the rows are aligned, and whether they end on a whole
    /// vector of 16 bytes.
    Vectors,
    /// Which axis is contiguous, and the view's alignment class: 16 bytes, one element or one byte.
    /// For a four-bit format, the classes are 16 bytes, one byte and one nibble.
    Alignment,
    /// Only which axis is contiguous.
    Contiguity,
    /// Neither contiguity nor alignment, so the kernel accesses one element at a time. That suits a
    /// small view of scales.
    Nothing,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Shape {
    pub format: Format,
    pub classes: Strided<Class>,
    pub padding: Vec<Padding<Class>>,
    pub place: Place,
    changed: Changed,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) enum Place {
    Global,
    Lds {
        bytes: usize,
        swizzle: Swizzle,
        is_operand: bool,
    },
}

/// A way to derive one shape from another.
#[derive(Clone, Copy, PartialEq)]
enum Change {
    Assuming(Assume),
    /// The rows and the columns are multiples of these powers of two.
    MultiplesOf([usize; 2]),
    /// Whether there is only one row, and whether only one column.
    Single([bool; 2]),
    /// The start and the runtime strides are multiples of this many bytes, and the contiguous
    /// axis is a multiple of this many elements.
    Aligned([usize; 2]),
}

/// A cache of the shapes derived from this one. It follows from the other fields, so comparisons
/// ignore it.
#[derive(Default)]
struct Changed(RwLock<Vec<(Change, Memoized<Shape>)>>);

impl Clone for Changed {
    fn clone(&self) -> Self {
        Changed::default()
    }
}

impl PartialEq for Changed {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

impl Eq for Changed {}

impl std::hash::Hash for Changed {
    fn hash<H: std::hash::Hasher>(&self, _: &mut H) {}
}

impl std::fmt::Debug for Changed {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("..")
    }
}

impl Shape {
    pub fn new(
        format: Format,
        (classes, padding): (Strided<Class>, Vec<Padding<Class>>),
        place: Place,
    ) -> Memoized<Self> {
        static SHAPES: Memo<Shape, Shape, Infallible> = Memo::new(|shape| Ok(shape.clone()));
        let Ok(shape) = SHAPES.get(&Shape {
            format,
            classes,
            padding,
            place,
            changed: Changed::default(),
        });
        shape
    }

    /// The shape of the same view of global memory, if a kernel relies on no more than `assume`.
    pub fn assuming(&self, assume: Assume) -> Memoized<Self> {
        self.after(Change::Assuming(assume))
    }

    /// The shape of the same view, where the last two axes are not uneven merges and their lengths
    /// are multiples of `tile`, which has powers of two. A window of that size then needs only one
    /// mask.
    pub fn in_whole_tiles(&self, tile: [usize; 2]) -> Memoized<Self> {
        self.after(Change::MultiplesOf(tile))
    }

    /// The shape of the same view, where each of the last two axes for which `is_single` is set has
    /// the length 1.
    pub fn with_single(&self, is_single: [bool; 2]) -> Memoized<Self> {
        self.after(Change::Single(is_single))
    }

    /// The shape of the same view, if its start and its runtime strides are multiples of `bytes`,
    /// and the length of its contiguous axis is a multiple of `elements`.
    pub fn aligned(&self, bytes: usize, elements: usize) -> Memoized<Self> {
        self.after(Change::Aligned([bytes, elements]))
    }

    fn with_multiples(&self, [bytes, elements]: [usize; 2]) -> Memoized<Self> {
        let at_least = |class, multiple: usize| match class {
            Class::MultipleOf(known) => Class::MultipleOf(multiple.max(known)),
            exact => exact,
        };
        let parts = self.classes.parts().iter().map(|part| {
            match part.stride == Class::Static(self.format.bytes()) {
                true => part.with(at_least(part.length, elements), part.stride),
                false => part.with(part.length, at_least(part.stride, bytes)),
            }
        });
        let classes = Strided::new(at_least(self.classes.start, bytes), parts);
        Shape::new(self.format, (classes, self.padding.clone()), Place::Global)
    }

    fn after(&self, change: Change) -> Memoized<Self> {
        let known = self
            .changed
            .0
            .read()
            .unwrap_or_else(PoisonError::into_inner);
        if let Some(&(_, shape)) = known.iter().find(|it| it.0 == change) {
            return shape;
        }
        drop(known);
        let shape = match change {
            Change::Assuming(assume) => self.coarsened(assume),
            Change::MultiplesOf(tile) => self.refined(|axis| Some(Class::MultipleOf(tile[axis]))),
            Change::Aligned(multiples) => self.with_multiples(multiples),
            Change::Single(axes) => self.refined(|axis| axes[axis].then_some(Class::Static(1))),
        };
        let mut known = self
            .changed
            .0
            .write()
            .unwrap_or_else(PoisonError::into_inner);
        known.push((change, shape));
        shape
    }

    /// Replaces the class of the runtime number of rows or columns, wherever `class` returns a new
    /// one.
    fn refined(&self, class: impl Fn(usize) -> Option<Class>) -> Memoized<Self> {
        let rows = self.classes.rank() - 2;
        let parts = self.classes.parts().iter().map(|part| {
            let axis = usize::from(part.axis).checked_sub(rows);
            match (axis.and_then(&class), part.length) {
                (Some(Class::MultipleOf(new)), Class::MultipleOf(known)) if new <= known => *part,
                (Some(length), Class::MultipleOf(_)) => part.with(length, part.stride),
                _ => *part,
            }
        });
        let classes = Strided::new(self.classes.start, parts);
        Shape::new(self.format, (classes, self.padding.clone()), Place::Global)
    }

    fn coarsened(&self, assume: Assume) -> Memoized<Self> {
        let (classes, size) = (&self.classes, self.format.bytes());
        // The kernel always keeps the fact that rows are whole bytes. Without that fact, it would
        // store 4-bit elements atomically.
        let per_byte = self.format.per_byte();
        let stride = |class| match (class, assume) {
            (Class::MultipleOf(bytes), Assume::Contiguity | Assume::Nothing) => {
                Class::MultipleOf(bytes.min(size * per_byte))
            }
            (Class::Static(_), Assume::Nothing) if per_byte == 1 => Class::MultipleOf(size),
            _ => class,
        };
        let parts = classes.parts().iter().map(|part| Part {
            length: match part.length {
                Class::MultipleOf(elements)
                    if assume == Assume::Vectors && part.stride == Class::Static(size) =>
                {
                    Class::MultipleOf(elements.min(self.format.per_vector()))
                }
                Class::MultipleOf(elements) => Class::MultipleOf(elements.min(per_byte)),
                length => length,
            },
            stride: stride(part.stride),
            ..*part
        });
        let padding = self.padding.iter().map(|it| it.map(stride)).collect();
        let classes = Strided::new(stride(classes.start), parts);
        Shape::new(self.format, (classes, padding), Place::Global)
    }
}
