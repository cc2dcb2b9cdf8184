//! Lengths and strides over any kind of number, and the one offset function.

use super::padding::{MAX_PADDED, Padding};

/// The most axes that a descriptor has.
pub const MAX_RANK: usize = 6;
/// One spare, for the row axis that a window adds to a view of rank 1.
const CAPACITY: usize = MAX_RANK + 1;

/// The arithmetic of offsets: on numbers for the host, on kernel values during expansion.
pub trait Arithmetic {
    /// The kind of number.
    type Number: Copy + From<usize>;

    /// The number's value, if it is known at compile time.
    fn known(&self, number: Self::Number) -> Option<usize>;
    /// `sum + a * b`.
    fn mul_add(&self, sum: Self::Number, a: Self::Number, b: Self::Number) -> Self::Number;
    /// `a - b`, which may wrap.
    fn sub(&self, a: Self::Number, b: Self::Number) -> Self::Number;
    /// The quotient and the remainder of `a / b`.
    fn div_rem(&self, a: Self::Number, b: Self::Number) -> (Self::Number, Self::Number);
}

/// Arithmetic on host numbers. A descriptor's constructor has proved that a sum can wrap only in
/// the padding.
pub struct Host;

impl Arithmetic for Host {
    type Number = usize;

    fn known(&self, number: usize) -> Option<usize> {
        Some(number)
    }

    fn mul_add(&self, sum: usize, a: usize, b: usize) -> usize {
        sum.wrapping_add(a * b)
    }

    fn sub(&self, a: usize, b: usize) -> usize {
        a.wrapping_sub(b)
    }

    fn div_rem(&self, a: usize, b: usize) -> (usize, usize) {
        (a / b, a % b)
    }
}

/// One length with its stride. An axis is one part, or several after an uneven merge.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Part<T> {
    /// The axis that it belongs to.
    pub axis: u8,
    /// How many values its coordinate takes.
    pub length: T,
    /// The distance from one value to the next.
    pub stride: T,
    /// The number of the [`Padding`] that this part belongs to, counted from 1; or 0 if it is not
    /// padded.
    pub padding: u8,
}

impl<T: Copy> Part<T> {
    /// A part with no padding.
    pub fn new(axis: u8, length: T, stride: T) -> Self {
        Part {
            axis,
            length,
            stride,
            padding: 0,
        }
    }

    /// The same part with other numbers.
    pub fn with<U>(&self, length: U, stride: U) -> Part<U> {
        Part {
            axis: self.axis,
            length,
            stride,
            padding: self.padding,
        }
    }

    /// Its place in the descriptor's list of [`Padding`], if it is padded.
    pub fn padded_by(&self) -> Option<usize> {
        usize::from(self.padding).checked_sub(1)
    }
}

/// The parts of every axis, outermost first, and the offset of the first element.
#[derive(Clone, Copy, Debug)]
pub struct Strided<T> {
    /// The offset of the first element.
    pub start: T,
    parts: [Part<T>; CAPACITY],
    count: u8,
}

impl<T: Copy> Strided<T> {
    /// The caller gives at most `CAPACITY` parts, in the order of their axes.
    pub fn new(start: T, parts: impl IntoIterator<Item = Part<T>>) -> Self {
        let unused = Part::new(0, start, start);
        let mut this = Strided {
            start,
            parts: [unused; CAPACITY],
            count: 0,
        };
        for part in parts {
            this.parts[usize::from(this.count)] = part;
            this.count += 1;
        }
        this
    }

    /// The parts of all axes, outermost first.
    pub fn parts(&self) -> &[Part<T>] {
        &self.parts[..self.count.into()]
    }

    /// The parts of each axis.
    pub fn axes(&self) -> impl DoubleEndedIterator<Item = &[Part<T>]> {
        self.parts().chunk_by(|a, b| a.axis == b.axis)
    }

    /// The parts of one axis, or none if it has no such axis.
    pub fn axis(&self, axis: usize) -> &[Part<T>] {
        self.axes().nth(axis).unwrap_or_default()
    }

    /// The number of axes.
    pub fn rank(&self) -> usize {
        self.parts()
            .last()
            .map_or(0, |part| usize::from(part.axis) + 1)
    }

    /// Whether `axis` is contiguous in memory and has no padding. The rows and the columns are the
    /// last two axes. `is_element` says whether a stride is known to be one element.
    pub fn is_contiguous(&self, axis: crate::Axis, is_element: impl Fn(T) -> bool) -> bool {
        matches!(self.axis(self.rank() - 2 + axis.index()), [part] if part.padding == 0 && is_element(part.stride))
    }

    /// The same structure with `number` applied to every number: first the start, then each length
    /// and stride.
    pub fn map<U: Copy>(&self, mut number: impl FnMut(T) -> U) -> Strided<U> {
        let start = number(self.start);
        Strided::new(
            start,
            (self.parts().iter()).map(|part| part.with(number(part.length), number(part.stride))),
        )
    }

    /// Axis `i` of the result is axis `order[i]`.
    pub fn permuted(&self, order: &[usize]) -> Self {
        let parts = order.iter().zip(0..).flat_map(|(&old, axis)| {
            self.axis(old)
                .iter()
                .map(move |part| Part { axis, ..*part })
        });
        Strided::new(self.start, parts)
    }

    /// With a new first axis.
    pub(super) fn with_leading_axis(&self, length: T, stride: T) -> Self {
        let shifted = self.parts().iter().map(|part| Part {
            axis: part.axis + 1,
            ..*part
        });
        let first = Part::new(0, length, stride);
        Strided::new(self.start, [first].into_iter().chain(shifted))
    }

    /// Where the element at `index` lies, if no part is padded.
    pub fn offset<A: Arithmetic<Number = T>>(&self, arithmetic: &A, index: &[T]) -> T
    where
        T: From<usize>,
    {
        self.locate(arithmetic, index, &[]).0
    }

    /// Where the element at `index` lies. Every address in wavetile comes from here.
    ///
    /// For each `padding` it also gives the element's distance from the first element of the axis
    /// that was padded. The element exists only if each distance, as an unsigned number, is less
    /// than that padding's [`extent`](Padding::extent).
    pub fn locate<A: Arithmetic<Number = T>>(
        &self,
        arithmetic: &A,
        index: &[T],
        padding: &[Padding<T>],
    ) -> (T, [T; MAX_PADDED])
    where
        T: From<usize>,
    {
        let mut terms = Vec::with_capacity(CAPACITY);
        for (parts, &coordinate) in self.axes().zip(index) {
            let mut outer = coordinate;
            for part in parts[1..].iter().rev() {
                let (quotient, inner) = arithmetic.div_rem(outer, part.length);
                terms.push((inner, part));
                outer = quotient;
            }
            terms.push((outer, &parts[0]));
        }
        // Adding the runtime strides last lets a lane's accesses share all but the final addition.
        terms.sort_by_key(|&(_, part)| arithmetic.known(part.stride).is_none());

        let (mut offset, mut distances) = (self.start, [0.into(); MAX_PADDED]);
        for (distance, padding) in distances.iter_mut().zip(padding) {
            *distance = arithmetic.sub(*distance, padding.before);
            offset = arithmetic.sub(offset, padding.before);
        }
        for (coordinate, part) in terms {
            offset = arithmetic.mul_add(offset, coordinate, part.stride);
            if let Some(number) = part.padded_by() {
                let distance = &mut distances[..padding.len()][number];
                *distance = arithmetic.mul_add(*distance, coordinate, part.stride);
            }
        }
        (offset, distances)
    }
}

impl<T: Copy> Strided<T> {
    /// The fields that comparison and hashing use. They exclude the unused parts.
    fn key(&self) -> (T, &[Part<T>]) {
        let Strided {
            start,
            parts,
            count,
        } = self;
        (*start, &parts[..usize::from(*count)])
    }
}

impl<T: Copy + PartialEq> PartialEq for Strided<T> {
    fn eq(&self, other: &Self) -> bool {
        self.key() == other.key()
    }
}

impl<T: Copy + Eq> Eq for Strided<T> {}

impl<T: Copy + std::hash::Hash> std::hash::Hash for Strided<T> {
    fn hash<H: std::hash::Hasher>(&self, state: &mut H) {
        self.key().hash(state);
    }
}
