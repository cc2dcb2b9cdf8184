//! Which elements share a scale.

use std::{fmt, str::FromStr};

use crate::Error;

/// The elements that share one scale. Axes before the last two are batches, and only
/// [`Block::Tensor`] spans them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Block {
    /// All of them.
    Tensor,
    /// Each row.
    Row,
    /// Each column.
    Column,
    /// Each block of so many rows and columns. Those at the edges may be smaller.
    Of(usize, usize),
}

impl Block {
    /// 128 consecutive elements of a row, as DeepSeek scales activations.
    pub const ROW_128: Block = Block::Of(1, 128);
    /// 128 rows by 128 columns, as DeepSeek scales weights.
    pub const SQUARE_128: Block = Block::Of(128, 128);
    /// 32 consecutive elements of a row, as in the MX formats.
    pub const MX: Block = Block::Of(1, 32);
    /// 16 consecutive elements of a row, as in NVFP4.
    pub const NV: Block = Block::Of(1, 16);

    /// The blocks that the command line names for fp8.
    pub const NAMED: [Block; 5] = [
        Block::Tensor,
        Block::Row,
        Block::ROW_128,
        Block::SQUARE_128,
        Block::MX,
    ];

    /// Its rows and columns; `None` for the whole of an axis.
    pub const fn lengths(self) -> [Option<usize>; 2] {
        match self {
            Block::Tensor => [None, None],
            Block::Row => [Some(1), None],
            Block::Column => [None, Some(1)],
            Block::Of(rows, columns) => [Some(rows), Some(columns)],
        }
    }

    /// With rows and columns swapped.
    pub const fn transposed(self) -> Block {
        match self {
            Block::Tensor => Block::Tensor,
            Block::Row => Block::Column,
            Block::Column => Block::Row,
            Block::Of(rows, columns) => Block::Of(columns, rows),
        }
    }

    /// The lengths of the scales of a tensor of `lengths`.
    ///
    /// ```
    /// # use wavetile::quant::Block;
    /// assert_eq!(Block::SQUARE_128.scale_lengths(&[576, 2048]), [5, 16]);
    /// assert_eq!(Block::Row.scale_lengths(&[8, 576, 2048]), [8, 576, 1]);
    /// assert_eq!(Block::Tensor.scale_lengths(&[576, 2048]), [1]);
    /// ```
    pub fn scale_lengths(self, lengths: &[usize]) -> Vec<usize> {
        self.counts(lengths.len(), lengths.iter().copied())
            .collect()
    }

    /// How many blocks lie along each of `rank` axes. Every call checks this, so it allocates
    /// nothing.
    pub(in crate::algebra) fn counts(
        self,
        rank: usize,
        lengths: impl Iterator<Item = usize>,
    ) -> impl Iterator<Item = usize> {
        let count = move |(axis, length): (usize, usize)| match (axis + 2).checked_sub(rank) {
            Some(side) => self.lengths()[side].map_or(1, |block| length.div_ceil(block.max(1))),
            None => length,
        };
        let is_whole = self == Block::Tensor;
        let counts = lengths.enumerate().filter(move |_| !is_whole).map(count);
        counts.chain(is_whole.then_some(1))
    }

    pub(in crate::algebra) fn check(self) -> Result<(), Error> {
        match self.lengths().contains(&Some(0)) {
            true => super::refuse(format!("a block of {self} is empty")),
            false => Ok(()),
        }
    }

    /// Whether, along each axis, a tile of `shape` holds whole blocks or a block holds whole tiles.
    pub fn nests_with(self, shape: [usize; 2]) -> bool {
        let within = self.within(shape);
        (0..2).all(|axis| shape[axis].is_multiple_of(within[axis]))
    }

    /// The part of one block that a tile of `shape` holds.
    pub(in crate::algebra) fn within(self, shape: [usize; 2]) -> [usize; 2] {
        [0, 1].map(|axis| match self.lengths()[axis] {
            Some(length) if length == 0 || !length.is_multiple_of(shape[axis]) => length,
            _ => shape[axis],
        })
    }
}

impl fmt::Display for Block {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Block::Tensor => f.pad("tensor"),
            Block::Row => f.pad("row"),
            Block::Column => f.pad("column"),
            Block::MX => f.pad("mx"),
            Block::NV => f.pad("nv"),
            Block::Of(rows, columns) => f.pad(&format!("{rows}x{columns}")),
        }
    }
}

impl FromStr for Block {
    type Err = Error;

    /// Takes one of [`Block::NAMED`] or `nv`, in any letter case.
    fn from_str(text: &str) -> Result<Self, Error> {
        let all = || Block::NAMED.into_iter().chain([Block::NV]);
        all()
            .find(|block| block.to_string().eq_ignore_ascii_case(text))
            .ok_or_else(|| Error::unknown_name("scale", text, all()))
    }
}
