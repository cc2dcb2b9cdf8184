//! Splits a descriptor into classes, which go into the JIT key, and values, which are passed at
//! launch.

use crate::{Extent, Format, WIDEST_ACCESS};
use wavetile_layout::descriptor::{Padding, Part, Strided};

/// All that a kernel knows of a length, stride or start.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Class {
    Static(usize),
    /// A runtime value that this power of two divides.
    MultipleOf(usize),
}

impl Class {
    pub fn of(number: Extent, alignment: usize) -> Self {
        match number {
            Extent::Static(value) => Class::Static(value),
            Extent::Runtime(_) => Class::MultipleOf(alignment),
        }
    }
}

/// Whether a window can move whole vectors along an axis of these `parts`, whose strides are in
/// bytes. In an uneven merge, the innermost part must hold whole vectors or have a static length.
pub(in crate::algebra) fn has_vectors(parts: &[Part<Extent>], format: Format) -> bool {
    let size = format.bytes();
    match parts {
        [] => false,
        [only] => only.stride.get() == size,
        [.., inner] => {
            inner.stride.get() == size
                && (inner.length.is_static()
                    || inner.length.get().is_multiple_of(format.per_vector()))
        }
    }
}

/// The classes of a tensor in global memory, whose start, strides and padding are in bytes.
///
/// There are few classes, so that many shapes share a kernel. They say which of the last two axes
/// is contiguous, whether all vectors are aligned, and whether the tensor ends on a whole vector.
/// The plan adds whether it ends on a whole tile. For a packed format, the numbers count nibbles,
/// and the classes also say whether the rows are whole bytes.
pub(super) fn classify(
    strided: &Strided<Extent>,
    padding: &[Padding<usize>],
    format: Format,
) -> (Strided<Class>, Vec<Padding<Class>>) {
    let (size, rows) = (format.bytes(), strided.rank() - 2);
    let axes = [rows, rows + 1].map(|axis| strided.axis(axis));
    // An axis of one element is contiguous whatever its stride, so the longer axis wins.
    let unit = (axes.into_iter().filter(|parts| has_vectors(parts, format)))
        .map(|parts| (&parts[parts.len() - 1], parts.len() == 1))
        .max_by_key(|&(inner, is_even)| (inner.length.get() > 1, is_even))
        .map(|(inner, _)| inner);
    let is_unit = |part: &Part<Extent>| unit.is_some_and(|unit| std::ptr::eq(unit, part));

    let stepped = (strided.parts().iter())
        .filter(|part| !is_unit(part) && part.length.get() > 1)
        .map(|part| part.stride.get());
    let distances = stepped.chain(padding.iter().map(|it| it.before));
    let bits = distances.fold(strided.start.get(), |bits, distance| bits | distance);
    let (widest, whole) = (WIDEST_ACCESS * format.per_byte(), size * format.per_byte());
    let alignment = [widest, whole]
        .into_iter()
        .find(|&n| bits.is_multiple_of(n))
        .unwrap_or(1);

    let parts = strided.parts().iter().map(|part| {
        let divides = |&it: &usize| is_unit(part) && part.length.get().is_multiple_of(it);
        let multiples = [format.per_vector(), format.per_byte()];
        let multiple = multiples.into_iter().find(divides).unwrap_or(1);
        let stride = match is_unit(part) {
            true => Class::Static(size),
            false => Class::of(part.stride, alignment),
        };
        part.with(Class::of(part.length, multiple), stride)
    });
    let padding = padding.iter().enumerate().map(|(number, padding)| {
        let ends_on_vector = unit.is_some_and(|unit| unit.padded_by() == Some(number))
            && padding.extent.is_multiple_of(widest);
        Padding {
            before: Class::MultipleOf(alignment),
            extent: Class::MultipleOf(if ends_on_vector { widest } else { 1 }),
        }
    });
    let start = Class::of(strided.start, alignment);
    (Strided::new(start, parts), padding.collect())
}
