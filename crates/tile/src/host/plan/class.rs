//! Splits a descriptor into the classes that specialise a kernel and the values that do not.

use crate::{Extent, Format, WIDEST_ACCESS};
use wavetile_layout::descriptor::{Part, Strided};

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

/// The classes of a tensor in global memory, whose start and strides are in bytes.
///
/// There are few, so that many shapes share a kernel: which of the last two axes is contiguous,
/// whether all its vectors are aligned, and whether it ends on a whole tile, a whole vector, or
/// anywhere.
pub(super) fn classify(
    strided: &Strided<Extent>,
    format: Format,
    tile: [usize; 2],
) -> Strided<Class> {
    let (size, rows) = (format.bytes(), strided.rank() - 2);
    // Each of the last two axes, unless it is an uneven merge.
    let even = [rows, rows + 1].map(|axis| match strided.axis(axis) {
        [part] => Some(part),
        _ => None,
    });
    // An axis of one element is contiguous whatever its stride, so the longer axis wins.
    let contiguous = even
        .into_iter()
        .flatten()
        .filter(|part| part.stride.get() == size);
    let contiguous = contiguous
        .max_by_key(|part| part.length.get() > 1)
        .map(|part| part.axis);
    let is_unit = |part: &Part<Extent>| Some(part.axis) == contiguous;

    let stepped = strided
        .parts()
        .iter()
        .filter(|part| !is_unit(part) && part.length.get() > 1);
    let bits = stepped.fold(strided.start.get(), |bits, part| bits | part.stride.get());
    let alignment = [WIDEST_ACCESS, size]
        .into_iter()
        .find(|&n| bits.is_multiple_of(n))
        .unwrap_or(1);

    let tile = tile.map(|length| 1_usize << length.trailing_zeros());
    let whole = (0..2)
        .all(|axis| even[axis].is_some_and(|part| part.length.get().is_multiple_of(tile[axis])));
    let parts = strided.parts().iter().map(|part| {
        let vector = WIDEST_ACCESS / size;
        let multiple = match usize::from(part.axis).checked_sub(rows) {
            Some(axis) if whole => tile[axis],
            _ if is_unit(part) && part.length.get().is_multiple_of(vector) => vector,
            _ => 1,
        };
        Part {
            axis: part.axis,
            length: Class::of(part.length, multiple),
            stride: if is_unit(part) {
                Class::Static(size)
            } else {
                Class::of(part.stride, alignment)
            },
        }
    });
    Strided::new(Class::of(strided.start, alignment), parts)
}
