//! Chooses the tile for a conversion, from a few classes of shape.

use wavetile::{Error, TensorView, WIDEST_ACCESS};

use super::arrange::Arranged;

/// How a conversion is cut up. The source's finest axis is the columns.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Tiling {
    /// The rows and columns of a workgroup's tile.
    pub tile: [usize; 2],
    /// The threads of a workgroup.
    pub threads: usize,
    /// The block that each lane loads, with neighbouring lanes along a row.
    pub read: [usize; 2],
    /// To go through LDS: the block that each lane stores, with neighbouring lanes down a column.
    pub write: Option<[usize; 2]>,
}

const THREADS: usize = 256;
/// Under this many elements the launch takes longer than the work, so one tile serves all shapes.
const SMALL: usize = 1 << 20;
/// A side of a transposition that is no longer than this gets a tile to match.
const THIN: usize = 32;

impl Tiling {
    /// The one that [`convert`](crate::convert) takes for these views.
    pub fn usual(source: &TensorView, destination: &TensorView) -> Result<Tiling, Error> {
        Ok(Self::choose(&Arranged::new(source, destination)?))
    }

    pub(super) fn choose(arranged: &Arranged) -> Tiling {
        let views = [&arranged.source, &arranged.destination];
        let mut lengths = arranged.source.descriptor().lengths().rev();
        let [columns, rows] = [(); 2].map(|()| lengths.next().unwrap_or(1));
        let sizes = views.map(|view| view.format().bytes());
        let is_small = arranged.source.descriptor().elements() < SMALL;
        if arranged.transposes {
            let lengths = if is_small {
                [SMALL; 2]
            } else {
                [rows, columns]
            };
            return Self::transposing(lengths, sizes);
        }
        let is_contiguous = |view: &TensorView| {
            let descriptor = view.descriptor();
            descriptor.stride(descriptor.rank() - 1) == Some(1)
        };
        // The narrower side gets a whole access, unless that makes more than two of the other's.
        let vector = WIDEST_ACCESS / sizes[0].min(sizes[1]).max(sizes[0].max(sizes[1]) / 2);
        let (vector, repeats) = match views.into_iter().all(is_contiguous) {
            true if rows == 1 || columns >= 2 * vector => (vector, if is_small { 1 } else { 2 }),
            _ => (1, 8),
        };
        let vectors = columns.div_ceil(vector);
        let lanes = match vectors {
            _ if rows == 1 => THREADS * repeats,
            ..=32 => vectors.next_power_of_two().max(4),
            _ if vectors * 5 >= vectors.next_multiple_of(THREADS) * 4 => THREADS,
            _ => 32,
        };
        Tiling {
            tile: [THREADS * repeats / lanes, lanes * vector],
            threads: THREADS,
            read: [1, vector],
            write: None,
        }
    }

    fn transposing([rows, columns]: [usize; 2], sizes: [usize; 2]) -> Tiling {
        let [across, down] = sizes.map(|size| WIDEST_ACCESS / size);
        // Each read of LDS is at least a word.
        let word = 4 / sizes[0].min(sizes[1]);
        let square = [down, across].map(|vector| (8 * vector).max(64));
        let elements = square[0] * square[1];
        let (tile, read, write) = if columns <= THIN && columns <= rows {
            let width = columns.next_power_of_two();
            let vector = if width <= 4 { 1 } else { across.min(width) };
            (
                [elements / width, width],
                [1, vector],
                [down, word.min(width)],
            )
        } else if rows <= THIN {
            let height = rows.next_power_of_two();
            ([height, elements / height], [1, across], [1, word])
        } else {
            (square, [1, across], [down, word])
        };
        Tiling {
            tile,
            threads: THREADS,
            read,
            write: Some(write),
        }
    }
}
