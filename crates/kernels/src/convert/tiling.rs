//! Chooses the tile for a conversion, from a few classes of shape.

use cubecl::client::Client;
use wavetile::{Axis, Error, SECTOR, Target, TensorView, WIDEST_ACCESS};

use super::{arrange::Arranged, axes::Form, copied};
use crate::{
    SMALL,
    lanes::{TuningRow, run_between},
};

/// How a conversion is divided among workgroups and lanes. Its fields describe the matrices that
/// are left after the axes have been merged, so start from [`Tiling::usual`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Tiling {
    /// The rows and columns of a workgroup's tile.
    pub tile: [usize; 2],
    /// The threads of a workgroup.
    pub threads: usize,
    /// The consecutive elements of the source that each lane loads together.
    pub vector: usize,
    /// In a transposition, the rows and columns that each lane loads from LDS together. If one
    /// side is short, `block[1]` is instead the number of columns that a wave loads at once.
    pub block: [usize; 2],
    /// In a transposition, the tiles that workgroups run down before they move across.
    pub band: usize,
    /// In a transposition, the rows that a tile shares with the one below.
    pub overlap: usize,
}

pub(super) const THREADS: usize = 256;
/// Where it can, a transposition's tile covers this many bytes of each row, on both sides.
const RUN: usize = 256;
/// A tile is fitted to a side of the matrix only if that side is shorter than this.
const FITTED: usize = 512;

impl Tiling {
    /// The tiling that [`convert`](crate::convert) uses for these views.
    pub fn usual(
        client: &Client,
        source: &TensorView,
        destination: &TensorView,
    ) -> Result<Tiling, Error> {
        Ok(Self::choose(
            &Target::of(client)?,
            &Arranged::new(source, destination)?,
        ))
    }

    pub(super) fn choose(target: &Target, arranged: &Arranged) -> Tiling {
        let views = [&arranged.source, &arranged.destination];
        let [rows, columns] = arranged.source.matrix_lengths();
        let sizes = views.map(|view| view.format().bytes());
        match arranged.form {
            Form::Alike
                if views
                    .iter()
                    .all(|view| view.has_vectors_along(Axis::Columns)) =>
            {
                let usual = run_between(sizes[0], sizes[1]);
                let held = if usual * sizes[0] < 8 {
                    2 * usual
                } else {
                    usual
                };
                let vector = TuningRow::of(target).run(usual, views[0], Some(views[1]));
                match rows == 1 || columns >= vector {
                    true => Self::alike([rows, columns], vector, held / vector),
                    false => Self::alike([rows, columns], 1, 8),
                }
            }
            Form::Alike => Self::alike([rows, columns], 1, 8),
            Form::Crossed => Self::crossed(target, views, [rows, columns]),
            Form::Regions => copied::region(sizes, [rows, columns]),
            Form::FewRows => copied::few_rows(target, views),
            Form::Packed {
                along: Axis::Rows,
                line,
            } if views[0].has_vectors_along(Axis::Rows) => {
                copied::transposed_lines(target, views, line)
            }
            Form::Packed { along, .. } => copied::lines(views, along),
        }
    }

    pub(super) fn plain(tile: [usize; 2], vector: usize) -> Tiling {
        Tiling {
            tile,
            threads: THREADS,
            vector,
            block: [1, 1],
            band: 1,
            overlap: 0,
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

    fn crossed(target: &Target, views: [&TensorView; 2], [rows, columns]: [usize; 2]) -> Tiling {
        let sizes = views.map(|view| view.format().bytes());
        let aligned = views.map(|view| view.is_aligned(WIDEST_ACCESS));
        let [across, mut down] = sizes.map(|size| WIDEST_ACCESS / size);
        let narrower = sizes[0].min(sizes[1]);
        // Realigning takes registers, so a misaligned tile is narrower, to keep the same occupancy.
        let run = if aligned == [true; 2] { RUN } else { RUN / 2 };
        let (mut height, mut width) = ((RUN / sizes[1]).max(128), run / sizes[0]);

        let elements = views[0].descriptor().elements();
        let is_fitted = |length| {
            (length <= 32 && elements >= SMALL) || (length < FITTED && elements >= 4 * SMALL)
        };
        if is_fitted(columns) {
            width = width.min(columns.next_power_of_two());
            while width > 32 && !fills(columns, width) {
                width /= 2;
            }
        }
        if is_fitted(rows) {
            height = height.min(rows.next_power_of_two());
            if height >= 256 && rows * 5 < rows.next_multiple_of(height) * 3 {
                height /= 2;
            }
            // Use enough lanes for each row of the destination to write its misaligned ends at once.
            if !aligned[1] && height * sizes[1] < RUN {
                down = 4;
            }
        }
        // Each read of LDS is at least a word.
        let word = 4usize.div_ceil(narrower);
        let per_thread = (down * word).max(16);
        while height * width < THREADS * per_thread {
            *if rows / height >= columns / width {
                &mut height
            } else {
                &mut width
            } *= 2;
        }
        // Three workgroups share a CU, so that some load while others store.
        while height * width * narrower > target.lds_limit / 3 {
            *if width * sizes[0] >= height * sizes[1] {
                &mut width
            } else {
                &mut height
            } /= 2;
        }
        let vector = match (aligned[0], sizes) {
            _ if width <= 4 => 1,
            (true, _) => across,
            // Pairs of f32 need no realigning, and two vectors side by side share a load.
            (false, [4, _]) => 2,
            (false, [_, 1]) => 2 * across,
            (false, _) => across,
        };
        let most_threads = if aligned == [true; 2] {
            4 * THREADS
        } else {
            2 * THREADS
        }
        .min(target.max_threads);
        let overlaps = !aligned[1] && !is_fitted(rows) && height * sizes[1] >= RUN;
        Tiling {
            tile: [height, width],
            threads: (height * width / per_thread).min(most_threads),
            vector: vector.min(width),
            block: [down.min(height), word.min(width)],
            band: 256,
            overlap: if overlaps { SECTOR / sizes[1] } else { 0 },
        }
    }
}

/// Whether tiles of this length cover `length` with at most a fifth to spare.
pub(super) fn fills(length: usize, tile: usize) -> bool {
    length * 5 >= length.next_multiple_of(tile) * 4
}
