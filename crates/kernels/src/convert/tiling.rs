//! Chooses the tile for a conversion, from a few classes of shape.

use wavetile::{Target, WIDEST_ACCESS};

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
/// Under this many elements, more workgroups matter more than more loads in each.
const SMALL: usize = 1 << 20;
/// A side of a transposition that is no longer than this gets a tile to match.
const THIN: usize = 16;

impl Tiling {
    pub(super) fn choose(target: &Target, arranged: &Arranged) -> Tiling {
        let mut lengths = arranged.source.descriptor().lengths().rev();
        let [columns, rows] = [(); 2].map(|()| lengths.next().unwrap_or(1));
        let sizes = [&arranged.source, &arranged.destination].map(|view| view.format().bytes());
        if arranged.transposes {
            return Self::transposing([rows, columns], sizes);
        }
        let _ = target;
        let contiguous = [&arranged.source, &arranged.destination]
            .iter()
            .all(|view| view.descriptor().stride(view.descriptor().rank() - 1) == Some(1));
        let vector = WIDEST_ACCESS / sizes[0].max(sizes[1]);
        let (vector, repeats) = match contiguous && columns >= 2 * vector {
            false => (1, 8),
            true if arranged.source.descriptor().elements() < SMALL => (vector, 1),
            true => (vector, 4),
        };
        let vectors = columns.div_ceil(vector);
        let lanes = match vectors {
            _ if rows == 1 => THREADS * repeats,
            ..=32 => vectors.next_power_of_two().max(4),
            _ if vectors * 5 >= vectors.next_multiple_of(THREADS) * 4 => THREADS,
            _ => 32,
        };
        let tile = [THREADS * repeats / lanes, lanes * vector];
        Tiling {
            tile,
            threads: THREADS,
            read: [1, vector],
            write: None,
        }
    }

    fn transposing([rows, columns]: [usize; 2], sizes: [usize; 2]) -> Tiling {
        let [across, down] = sizes.map(|size| WIDEST_ACCESS / size);
        // Each read of LDS is at least a word.
        let word = 4 / sizes[0].min(sizes[1]);
        let (tile, read, write) = if columns <= THIN && columns <= rows {
            ([THREADS * 2, 8], [1, 1], [down, 1])
        } else if rows <= THIN {
            ([8, THREADS * 2], [1, across], [1, 1])
        } else {
            (
                [(8 * down).max(64), (8 * across).max(64)],
                [1, across],
                [down, word],
            )
        };
        Tiling {
            tile,
            threads: THREADS,
            read,
            write: Some(write),
        }
    }
}
