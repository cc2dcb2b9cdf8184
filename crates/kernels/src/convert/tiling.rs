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
    /// In a transposition, the tiles that workgroups run down before they move across.
    pub band: usize,
}

const THREADS: usize = 256;
/// A transposition's tile covers this many bytes of a row of the source, and of the destination,
/// where each end of a run may cost a sector that is only partly written.
const RUNS: [usize; 2] = [128, 256];
/// Only a side that is shorter than this gets a tile to match.
const FITTED: usize = 512;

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
        let is_contiguous = |view: &TensorView, axis: Axis| {
            let (descriptor, back) = (view.descriptor(), if axis == Axis::Rows { 2 } else { 1 });
            descriptor.stride(descriptor.rank() - back) == Some(1)
        };
        match arranged.form {
            Form::Alike if views.iter().all(|view| is_contiguous(view, Axis::Columns)) => {
                // Stores are whole and side by side. Loads are whole too, up to two at a time.
                let vector = (WIDEST_ACCESS / sizes[1]).min(2 * WIDEST_ACCESS / sizes[0]);
                let repeats = (sizes[1] / sizes[0]).max(1);
                match rows == 1 || columns >= vector {
                    true => Self::alike([rows, columns], vector, repeats),
                    false => Self::alike([rows, columns], 1, 8),
                }
            }
            Form::Alike => Self::alike([rows, columns], 1, 8),
            Form::Crossed => Self::crossed(
                [rows, columns],
                sizes,
                arranged.source.descriptor().elements(),
            ),
            Form::Packed(along) => {
                let width = columns.next_power_of_two();
                let vector = match along {
                    _ if !is_contiguous(&arranged.source, along) => 1,
                    Axis::Rows => 4,
                    Axis::Columns => width.min(8).min(WIDEST_ACCESS / sizes[0]),
                };
                Self::plain([THREADS * 32 / sizes[1].min(2) / width, width], vector)
            }
        }
    }

    fn plain(tile: [usize; 2], vector: usize) -> Tiling {
        Tiling {
            tile,
            threads: THREADS,
            vector,
            block: [1, 1],
            band: 1,
        }
    }

    fn alike([rows, columns]: [usize; 2], vector: usize, repeats: usize) -> Tiling {
        let vectors = columns.div_ceil(vector);
        let lanes = match vectors {
            _ if rows == 1 => THREADS * repeats,
            ..=32 => vectors.next_power_of_two(),
            _ if fills(vectors, THREADS) => THREADS,
            _ => 32,
        };
        Self::plain([THREADS * repeats / lanes, lanes * vector], vector)
    }

    fn crossed(lengths: [usize; 2], sizes: [usize; 2], elements: usize) -> Tiling {
        let [across, down] = sizes.map(|size| WIDEST_ACCESS / size);
        let usual = [(RUNS[1] / sizes[1]).max(128), (RUNS[0] / sizes[0]).max(32)];
        let [mut height, mut width] = [0, 1].map(|axis| match lengths[axis] {
            length @ ..=32 if elements >= SMALL => length.next_power_of_two(),
            length @ ..FITTED if elements >= 4 * SMALL => {
                let mut halves = [1, 2].map(|part| usual[axis] / part).into_iter();
                halves
                    .find(|&tile| fills(length, tile))
                    .unwrap_or((usual[axis] / 4).max(32))
            }
            _ => usual[axis],
        });
        // Each read of LDS is at least a word.
        let word = 4 / sizes[0].min(sizes[1]);
        let per_thread = (down * word).max(16);
        while height * width < THREADS / 2 * per_thread {
            *if lengths[0] / height >= lengths[1] / width {
                &mut height
            } else {
                &mut width
            } *= 2;
        }
        Tiling {
            tile: [height, width],
            threads: (height * width / per_thread).min(2 * THREADS),
            vector: if width <= 4 { 1 } else { across.min(width) },
            block: [down.min(height), word.min(width)],
            band: 16,
        }
    }
}

/// Whether tiles of this length cover `length` with at most a fifth to spare.
fn fills(length: usize, tile: usize) -> bool {
    length * 5 >= length.next_multiple_of(tile) * 4
}
