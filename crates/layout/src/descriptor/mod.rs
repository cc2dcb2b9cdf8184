//! Descriptors: where each element of a tensor lies.

mod overlap;
mod padding;
mod strided;
mod transform;

use std::{
    fmt,
    hash::{Hash, Hasher},
    ops::Mul,
};

pub use overlap::share_bytes;
pub use padding::{MAX_PADDED, Padding};
pub use strided::MAX_RANK;
pub use strided::{Arithmetic, Host, Part, Strided};

use crate::{Error, Format};

/// A length or a stride. A plain number converts to [`Extent::Runtime`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Extent {
    /// Compiled into the kernel, so each value needs a separate compilation.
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

    /// `value`, which is static only if both `self` and `other` are.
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
/// A descriptor has no default value, and cannot be made from a type alone. An offset can therefore
/// come only from the numbers that describe the real memory.
///
/// ```
/// use wavetile_layout::Descriptor;
///
/// let matrix = Descriptor::dense(&[2, 3])?;
/// let transposed = matrix.permute(&[1, 0])?;
/// assert_eq!(transposed.offsets().collect::<Vec<_>>(), [0, 3, 1, 4, 2, 5]);
/// # Ok::<(), wavetile_layout::Error>(())
/// ```
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Descriptor {
    pub(crate) strided: Strided<Extent>,
    elements: usize,
    span: usize,
    /// The first `padded` of them are in use, and the others are zero.
    padding: [Padding<usize>; MAX_PADDED],
    padded: u8,
}

/// The cached counts follow from the other fields, so they are not hashed.
impl Hash for Descriptor {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.strided.hash(state);
        Hash::hash_slice(self.padding(), state);
    }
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
        let parts = lengths.iter().enumerate().map(|(axis, &length)| {
            let inner = lengths[axis + 1..].iter();
            let stride = inner.fold(Extent::Static(1), |s, &n| s * kind(n));
            Part::new(axis as u8, kind(length), stride)
        });
        Self::checked(Strided::new(Extent::Static(0), parts), Default::default())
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
            .map(|((&length, &stride), axis)| Part::new(axis, length.into(), stride.into()));
        Self::checked(Strided::new(Extent::Static(0), parts), Default::default())
    }

    /// Every descriptor is made and checked here, so that no offset can overflow later.
    fn checked(
        strided: Strided<Extent>,
        padding: [Padding<usize>; MAX_PADDED],
    ) -> Result<Self, Error> {
        let counts = Counts::of(&strided);
        let padded = strided.parts().iter().map(|part| part.padding).max();
        let mut this = Descriptor {
            strided,
            elements: if counts.is_empty { 0 } else { counts.nonzero },
            span: counts.span(),
            padding,
            padded: padded.unwrap_or(0),
        };
        if counts.nonzero.max(counts.last) > Counts::LIMIT {
            return Err(Error::TooLarge {
                descriptor: this.to_string(),
                limit: Counts::LIMIT,
            });
        }
        if this.is_padded() && !counts.is_empty {
            this.span = Counts::of(&this.footprint()).span();
        }
        Ok(this)
    }

    /// The number of axes.
    pub fn rank(&self) -> usize {
        self.strided.rank()
    }

    /// Each length with its stride. An axis has one part, or several after an uneven merge.
    #[inline]
    pub fn parts(&self) -> &[Part<Extent>] {
        self.strided.parts()
    }

    /// The length of each axis.
    pub fn lengths(&self) -> impl DoubleEndedIterator<Item = usize> + '_ {
        self.strided
            .axes()
            .map(|parts| parts.iter().map(|part| part.length.get()).product())
    }

    /// The length of one axis, or 1 if the descriptor has no such axis.
    pub fn length(&self, axis: usize) -> usize {
        self.lengths().nth(axis).unwrap_or(1)
    }

    /// The stride of an axis. It is `None` for a padded axis, and for an uneven merge, which has
    /// several strides.
    pub fn stride(&self, axis: usize) -> Option<usize> {
        match self.strided.axis(axis) {
            [part] if part.padding == 0 => Some(part.stride.get()),
            _ => None,
        }
    }

    /// The product of the lengths, including any padding.
    pub fn elements(&self) -> usize {
        self.elements
    }

    /// The offset of the first element. In a padded descriptor it is only a lower bound on the
    /// offsets.
    pub fn start(&self) -> usize {
        self.strided.start.get()
    }

    /// The elements that a buffer must hold: the largest offset plus one, or 0 when empty. For a
    /// padded descriptor the result may be larger than that, but is never larger than the span
    /// before padding.
    pub fn span(&self) -> usize {
        self.span
    }

    /// Whether every number in it is static.
    pub fn is_static(&self) -> bool {
        let parts = self.strided.parts();
        self.strided.start.is_static()
            && !self.is_padded()
            && parts
                .iter()
                .all(|part| part.length.is_static() && part.stride.is_static())
    }

    /// The descriptor as a window uses it: with at least two axes, and with its start and strides
    /// in bytes. For a [packed](Format::PACKED) format, they are in nibbles.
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

    /// The offset of the element at `index`, or `None` if the index is in the padding or out of
    /// range.
    pub fn offset(&self, index: &[usize]) -> Option<usize> {
        let inside = index.len() == self.rank() && self.lengths().zip(index).all(|(n, &i)| i < n);
        inside.then(|| self.locate(&self.strided.map(Extent::get), index))?
    }

    /// The [`offset`](Self::offset) at every index, in row-major order. Padding gives `None`.
    pub fn places(&self) -> impl Iterator<Item = Option<usize>> + use<> {
        let parts = self.strided.parts().iter();
        let flat = Strided::new(
            self.strided.start,
            parts.map(|part| Part { axis: 0, ..*part }),
        );
        let (this, flat) = (*self, flat.map(Extent::get));
        (0..self.elements).map(move |position| this.locate(&flat, &[position]))
    }

    /// The offset of every element, in row-major order of the indices. It leaves out padding.
    pub fn offsets(&self) -> impl Iterator<Item = usize> + use<> {
        self.places().flatten()
    }

    fn locate(&self, strided: &Strided<usize>, index: &[usize]) -> Option<usize> {
        let (offset, distances) = strided.locate(&Host, index, self.padding());
        let mut padded = self.padding().iter().zip(distances);
        let is_data = padded.all(|(padding, distance)| distance < padding.extent);
        is_data.then_some(offset)
    }
}

/// The element count and the largest offset of some lengths and strides. The numbers saturate.
struct Counts {
    /// The product of the lengths that are not 0.
    nonzero: usize,
    is_empty: bool,
    /// The largest offset.
    last: usize,
}

impl Counts {
    /// Leaves room to count bytes and to round up to a tile.
    const LIMIT: usize = usize::MAX / 16;

    fn of(strided: &Strided<Extent>) -> Self {
        let (mut nonzero, mut is_empty, mut last) = (1_usize, false, strided.start.get());
        for part in strided.parts() {
            let length = part.length.get();
            is_empty |= length == 0;
            nonzero = nonzero.saturating_mul(length.max(1));
            last = last.saturating_add(length.saturating_sub(1).saturating_mul(part.stride.get()));
        }
        Counts {
            nonzero,
            is_empty,
            last,
        }
    }

    fn span(&self) -> usize {
        match self.is_empty {
            true => 0,
            false => self.last.saturating_add(1),
        }
    }
}

fn check_rank(rank: usize) -> Result<(), Error> {
    match rank {
        1..=MAX_RANK => Ok(()),
        _ => Err(Error::Rank { rank }),
    }
}

/// Such as `[4, 8]:[8, #1]+16`. The parts of an uneven merge are joined by `x`.
///
/// The strides of a padded axis have a letter. In `[4, 8]:[6, #1a] with a in 1..7`, an index is
/// padding unless the sum of its coordinates times the strides marked `a` is from 1 to 6.
impl fmt::Display for Descriptor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const MARKS: [&str; MAX_PADDED] = ["a", "b", "c"];
        let list = |text: fn(&Part<Extent>) -> String| {
            let axis = |parts: &[_]| parts.iter().map(text).collect::<Vec<_>>().join("x");
            self.strided.axes().map(axis).collect::<Vec<_>>().join(", ")
        };
        let lengths = list(|part| part.length.to_string());
        let strides = list(|part| {
            let mark = part.padded_by().map_or("", |number| MARKS[number]);
            format!("{}{mark}", part.stride)
        });
        write!(f, "[{lengths}]:[{strides}]")?;
        if self.start() != 0 {
            write!(f, "+{}", self.strided.start)?;
        }
        for (&Padding { before, extent }, mark) in self.padding().iter().zip(MARKS) {
            write!(
                f,
                " with {mark} in {before}..{}",
                before.saturating_add(extent)
            )?;
        }
        Ok(())
    }
}

impl fmt::Debug for Descriptor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
