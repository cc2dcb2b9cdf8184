//! Descriptors: where each element of a tensor lies.

mod overlap;
mod strided;
mod transform;

use std::{fmt, ops::Mul};

pub use overlap::share_bytes;
pub use strided::MAX_RANK;
pub use strided::{Arithmetic, Host, Part, Strided};

use crate::{Error, Format};

/// A length or a stride. A plain number converts to [`Extent::Runtime`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Extent {
    /// Compiled into the kernel: each value makes a kernel of its own.
    Static(usize),
    /// Passed as a launch argument.
    Runtime(usize),
}

impl Extent {
    /// The number, of either kind.
    pub const fn get(self) -> usize {
        match self {
            Extent::Static(value) | Extent::Runtime(value) => value,
        }
    }

    /// Whether it is compiled into the kernel.
    pub const fn is_static(self) -> bool {
        matches!(self, Extent::Static(_))
    }

    /// `value`, static only if both sources are.
    pub fn derive(self, other: Extent, value: usize) -> Extent {
        if self.is_static() && other.is_static() {
            Extent::Static(value)
        } else {
            Extent::Runtime(value)
        }
    }
}

impl From<usize> for Extent {
    fn from(value: usize) -> Self {
        Extent::Runtime(value)
    }
}

/// Saturates, so that a descriptor made from the product reports the overflow.
impl Mul for Extent {
    type Output = Extent;

    fn mul(self, other: Extent) -> Extent {
        self.derive(other, self.get().saturating_mul(other.get()))
    }
}

/// Static numbers are marked `#`.
impl fmt::Display for Extent {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{}{}",
            if self.is_static() { "#" } else { "" },
            self.get()
        )
    }
}

/// The lengths and strides of a tensor of rank 1 to 6, counted in elements.
///
/// There is no default descriptor, and none that a type alone determines: an offset can only come
/// from the numbers that describe the real memory.
///
/// ```
/// use wavetile_layout::Descriptor;
///
/// let matrix = Descriptor::dense(&[2, 3])?;
/// let transposed = matrix.permute(&[1, 0])?;
/// assert_eq!(transposed.offsets().collect::<Vec<_>>(), [0, 3, 1, 4, 2, 5]);
/// # Ok::<(), wavetile_layout::Error>(())
/// ```
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Descriptor {
    pub(crate) strided: Strided<Extent>,
    elements: usize,
    span: usize,
}

impl Descriptor {
    /// Runtime lengths and strides.
    pub fn new(lengths: &[usize], strides: &[usize]) -> Result<Self, Error> {
        Self::from_lists(lengths, strides)
    }

    /// Lengths and strides that are each static or runtime.
    pub fn mixed(lengths: &[Extent], strides: &[Extent]) -> Result<Self, Error> {
        Self::from_lists(lengths, strides)
    }

    /// Row-major with no gaps, with runtime lengths.
    pub fn dense(lengths: &[usize]) -> Result<Self, Error> {
        Self::row_major(lengths, Extent::Runtime)
    }

    /// Row-major with no gaps, all of it static.
    pub fn dense_static(lengths: &[usize]) -> Result<Self, Error> {
        Self::row_major(lengths, Extent::Static)
    }

    fn row_major(lengths: &[usize], kind: fn(usize) -> Extent) -> Result<Self, Error> {
        check_rank(lengths.len())?;
        let parts = lengths.iter().enumerate().map(|(axis, &length)| Part {
            axis: axis as u8,
            length: kind(length),
            stride: lengths[axis + 1..]
                .iter()
                .fold(Extent::Static(1), |s, &n| s * kind(n)),
        });
        Self::checked(Strided::new(Extent::Static(0), parts))
    }

    fn from_lists<T: Copy + Into<Extent>>(lengths: &[T], strides: &[T]) -> Result<Self, Error> {
        if lengths.len() != strides.len() {
            return Err(Error::RankMismatch {
                what: "strides",
                found: strides.len(),
                rank: lengths.len(),
            });
        }
        check_rank(lengths.len())?;
        let parts = lengths
            .iter()
            .zip(strides)
            .zip(0..)
            .map(|((&length, &stride), axis)| Part {
                axis,
                length: length.into(),
                stride: stride.into(),
            });
        Self::checked(Strided::new(Extent::Static(0), parts))
    }

    /// Every descriptor is made here, so no later offset can overflow.
    fn checked(strided: Strided<Extent>) -> Result<Self, Error> {
        /// Leaves room to count bytes and to round up to a tile.
        const LIMIT: usize = usize::MAX / 16;
        let (mut nonzero, mut empty, mut last) = (1_usize, false, strided.start.get());
        for part in strided.parts() {
            let length = part.length.get();
            empty |= length == 0;
            nonzero = nonzero.saturating_mul(length.max(1));
            last = last.saturating_add(length.saturating_sub(1).saturating_mul(part.stride.get()));
        }
        let (elements, span) = if empty {
            (0, 0)
        } else {
            (nonzero, last.saturating_add(1))
        };
        let this = Descriptor {
            strided,
            elements,
            span,
        };
        if nonzero > LIMIT || last > LIMIT {
            return Err(Error::TooLarge {
                descriptor: this.to_string(),
                limit: LIMIT,
            });
        }
        Ok(this)
    }

    /// The number of axes.
    pub fn rank(&self) -> usize {
        self.strided.rank()
    }

    /// The length of each axis.
    pub fn lengths(&self) -> impl DoubleEndedIterator<Item = usize> + '_ {
        self.strided
            .axes()
            .map(|parts| parts.iter().map(|part| part.length.get()).product())
    }

    /// The length of one axis; 1 for an axis that it does not have.
    pub fn length(&self, axis: usize) -> usize {
        self.lengths().nth(axis).unwrap_or(1)
    }

    /// The stride of an axis, unless it is an uneven merge, which has several.
    pub fn stride(&self, axis: usize) -> Option<usize> {
        match self.strided.axis(axis) {
            [part] => Some(part.stride.get()),
            _ => None,
        }
    }

    /// The product of the lengths.
    pub fn elements(&self) -> usize {
        self.elements
    }

    /// The offset of the first element.
    pub fn start(&self) -> usize {
        self.strided.start.get()
    }

    /// The elements that a buffer must hold: the largest offset plus one, or 0 when empty.
    pub fn span(&self) -> usize {
        self.span
    }

    /// Whether every number in it is static.
    pub fn is_static(&self) -> bool {
        let parts = self.strided.parts();
        self.strided.start.is_static()
            && parts
                .iter()
                .all(|part| part.length.is_static() && part.stride.is_static())
    }

    /// As a window sees it: with rows and columns, and with its start and strides in bytes.
    pub fn in_bytes(&self, format: Format) -> Strided<Extent> {
        let size = Extent::Static(format.bytes());
        let parts = self.strided.parts().iter().map(|part| Part {
            stride: part.stride * size,
            ..*part
        });
        let strided = Strided::new(self.strided.start * size, parts);
        match self.rank() {
            1 => strided.with_leading_axis(Extent::Static(1), Extent::Static(0)),
            _ => strided,
        }
    }

    /// The offset of the element at `index`, if it has one there.
    pub fn offset(&self, index: &[usize]) -> Option<usize> {
        let inside = index.len() == self.rank() && self.lengths().zip(index).all(|(n, &i)| i < n);
        inside.then(|| self.strided.map(Extent::get).offset(&Host, index))
    }

    /// The offset of every element, in row-major order of the indices.
    pub fn offsets(&self) -> impl Iterator<Item = usize> + use<> {
        let parts = self.strided.parts().iter();
        let flat = Strided::new(
            self.strided.start,
            parts.map(|part| Part { axis: 0, ..*part }),
        );
        let flat = flat.map(Extent::get);
        (0..self.elements).map(move |position| flat.offset(&Host, &[position]))
    }
}

fn check_rank(rank: usize) -> Result<(), Error> {
    match rank {
        1..=MAX_RANK => Ok(()),
        _ => Err(Error::Rank { rank }),
    }
}

/// Such as `[4, 8]:[8, #1]+16`. The parts of an uneven merge are joined by `x`.
impl fmt::Display for Descriptor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let list = |number: fn(&Part<Extent>) -> Extent| {
            let axis = |parts: &[Part<Extent>]| {
                parts
                    .iter()
                    .map(|part| number(part).to_string())
                    .collect::<Vec<_>>()
                    .join("x")
            };
            self.strided.axes().map(axis).collect::<Vec<_>>().join(", ")
        };
        write!(
            f,
            "[{}]:[{}]",
            list(|part| part.length),
            list(|part| part.stride)
        )?;
        match self.start() {
            0 => Ok(()),
            _ => write!(f, "+{}", self.strided.start),
        }
    }
}

impl fmt::Debug for Descriptor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
