//! Chooses the tile for a conversion, from a few classes of shape.

use wavetile::{Axis, Error, TensorView, WIDEST_ACCESS};

use super::arrange::{Arranged, Form, SMALL};

/// How a conversion is cut up.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Tiling {
    /// The rows and columns of a workgroup's tile.
    pub tile: [usize; 2],
    /// The threads of a workgroup.
    pub threads: usize,
    /// The neighbours in the source that each lane loads together.
    pub vector: usize,
    /// In a transposition, the rows and columns that each lane takes from LDS together.
    pub block: [usize; 2],
}

const THREADS: usize = 256;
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
        let (tile, vector, block) = match arranged.form {
            Form::Alike => {
                let is_contiguous = views.iter().all(|view| {
                    let descriptor = view.descriptor();
                    descriptor.stride(descriptor.rank() - 1) == Some(1)
                });
                alike([rows, columns], sizes, is_contiguous, is_small)
            }
            Form::Crossed if is_small => crossed([SMALL; 2], sizes),
            Form::Crossed => crossed([rows, columns], sizes),
            Form::Packed(along) => {
                let source = arranged.source.descriptor();
                let is_contiguous = source
                    .stride(source.rank() - 2 + usize::from(along == Axis::Columns))
                    == Some(1);
                let width = columns.next_power_of_two();
                let vector = match along {
                    _ if !is_contiguous => 1,
                    Axis::Rows => 4,
                    Axis::Columns => width.min(4),
                };
                (
                    [THREADS * 32 / sizes[1].min(2) / width, width],
                    vector,
                    [1, 1],
                )
            }
        };
        Tiling {
            tile,
            threads: THREADS,
            vector,
            block,
        }
    }
}

/// The tile, the vector and the block.
type Cut = ([usize; 2], usize, [usize; 2]);

fn alike(
    [rows, columns]: [usize; 2],
    sizes: [usize; 2],
    is_contiguous: bool,
    is_small: bool,
) -> Cut {
    // The narrower side gets a whole access, unless that makes more than two of the other's.
    let vector = WIDEST_ACCESS / sizes[0].min(sizes[1]).max(sizes[0].max(sizes[1]) / 2);
    let (vector, repeats) = match is_contiguous && (rows == 1 || columns >= vector) {
        true => (vector, if is_small { 1 } else { 2 }),
        false => (1, 8),
    };
    let vectors = columns.div_ceil(vector);
    let lanes = match vectors {
        _ if rows == 1 => THREADS * repeats,
        ..=32 => vectors.next_power_of_two(),
        _ if vectors * 5 >= vectors.next_multiple_of(THREADS) * 4 => THREADS,
        _ => 32,
    };
    ([THREADS * repeats / lanes, lanes * vector], vector, [1, 1])
}

fn crossed([rows, columns]: [usize; 2], sizes: [usize; 2]) -> Cut {
    let [across, down] = sizes.map(|size| WIDEST_ACCESS / size);
    // Each read of LDS is at least a word.
    let word = 4 / sizes[0].min(sizes[1]);
    let square = [down, across].map(|vector| (8 * vector).max(64));
    let elements = square[0] * square[1];
    if columns <= THIN && columns <= rows {
        let width = columns.next_power_of_two();
        let vector = if width <= 4 { 1 } else { across.min(width) };
        ([elements / width, width], vector, [down, word.min(width)])
    } else if rows <= THIN {
        let height = rows.next_power_of_two();
        (
            [height, elements / height],
            across,
            [down.min(height), word],
        )
    } else {
        (square, across, [down, word])
    }
}
