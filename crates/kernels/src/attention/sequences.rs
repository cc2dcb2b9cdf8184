//! Finds each sequence's queries and keys, from the vectors on the device.

use cubecl::prelude::*;
use wavetile::{Axis, Origin, TensorMap, View};

use super::design::Form;

/// The vectors that say where each sequence lies.
#[derive(CubeLaunch, CubeType)]
pub struct Sequences {
    pub query_offsets: ComptimeOption<View>,
    pub key_offsets: ComptimeOption<View>,
    pub key_lengths: ComptimeOption<View>,
    pub page_table: ComptimeOption<View>,
}

/// Where a tile's queries lie.
#[derive(CubeType)]
pub struct QueryTile {
    pub sequence: usize,
    /// The number of queries in that sequence. `first_query` is the first one in this tile, and
    /// lies beyond the sequence in a spare tile.
    pub queries: usize,
    pub first_query: usize,
    /// Where its queries start and end among those of all the sequences.
    first_token: usize,
    end_token: usize,
    #[cube(comptime)]
    packed: usize,
}

#[cube]
impl Sequences {
    /// The tile at `origin`, where the queries have `rows` rows in total.
    pub fn tile_at(&self, origin: &Origin, rows: usize, #[comptime] form: Form) -> QueryTile {
        let (height, packed) = (comptime!(form.queries()), comptime!(form.packed));
        let first = origin.row() / comptime!(form.tiling.queries) * height;
        #[comptime]
        let found = match &self.query_offsets {
            ComptimeOption::None => (origin.batch(0usize), first, 0usize.runtime(), rows / packed),
            ComptimeOption::Some(offsets) => {
                let (sequence, first_query) = offsets.group_at(first, height);
                let (start, end) = bounds(offsets, sequence, rows / packed);
                (sequence, first_query, start, end)
            }
        };
        let (sequence, first_query, start, end) = found;
        QueryTile {
            sequence,
            queries: end - start,
            first_query,
            first_token: start + first_query,
            end_token: min(end, start + first_query + height),
            packed,
        }
    }

    /// Whether `tile` has any query. Only packed sequences have spare tiles.
    pub fn has(&self, tile: &QueryTile) -> bool {
        if comptime!(self.query_offsets.is_some()) {
            tile.first_query < tile.queries
        } else {
            true.runtime()
        }
    }

    /// Whether `tile` reaches past its sequence, into rows that may belong to the next.
    pub fn is_cut(&self, tile: &QueryTile, #[comptime] form: Form) -> bool {
        if comptime!(self.query_offsets.is_some()) {
            tile.rows() < comptime!(form.tiling.queries)
        } else {
            false.runtime()
        }
    }

    /// Whether only the device knows how many keys a sequence has.
    pub fn cuts_keys(&self) -> comptime_type!(bool) {
        comptime!(self.key_offsets.is_some() || self.key_lengths.is_some())
    }

    /// Where the keys of `sequence` start and end. `rows` is the capacity of the matrix, or of the
    /// sequence's pages.
    pub fn key_bounds(&self, sequence: usize, rows: usize) -> (usize, usize) {
        #[comptime]
        let whole = match &self.key_offsets {
            ComptimeOption::None => (0usize.runtime(), rows),
            ComptimeOption::Some(offsets) => bounds(offsets, sequence, rows),
        };
        let (start, end) = whole;
        #[comptime]
        match &self.key_lengths {
            ComptimeOption::None => (start, end),
            ComptimeOption::Some(lengths) => {
                (start, start + at_most(lengths, sequence, end - start))
            }
        }
    }

    /// The coordinate of `sequence` on the batch axis of keys that are not paged.
    pub fn key_batch(&self, sequence: usize) -> usize {
        if comptime!(self.key_offsets.is_some()) {
            0usize.runtime()
        } else {
            sequence
        }
    }

    /// The map of the keys or the values, with the pages of `sequence` if they are paged.
    pub fn map_of(&self, all: &TensorMap, sequence: usize) -> TensorMap {
        #[comptime]
        match &self.page_table {
            ComptimeOption::Some(table) => all.paged(&table.row(sequence)),
            ComptimeOption::None => all.clone(),
        }
    }

    /// The matrix of one `sequence` and `head` of the keys or the values.
    pub fn keys_of(&self, all: &View, sequence: usize, head: usize) -> View {
        #[comptime]
        let heads = match &self.page_table {
            ComptimeOption::Some(table) => all.paged(0usize, &table.row(sequence)),
            ComptimeOption::None => all.pick(0usize, self.key_batch(sequence)),
        };
        let rows = heads.pick(0usize, head);
        let is_cut = self.cuts_keys();
        if comptime!(is_cut) {
            let (start, end) = self.key_bounds(sequence, rows.length(Axis::Rows));
            rows.slice(Axis::Rows, start, end)
        } else {
            rows
        }
    }
}

#[cube]
impl QueryTile {
    /// This tile's rows of the queries, the result or the log-sum-exp.
    pub fn rows_of(&self, all: &View) -> View {
        let packed = comptime!(self.packed);
        all.slice(
            Axis::Rows,
            self.first_token * packed,
            self.end_token * packed,
        )
    }

    /// The number of rows in this tile.
    pub fn rows(&self) -> usize {
        (self.end_token - self.first_token) * comptime!(self.packed)
    }

    /// The tile's first row. A tensor store needs proof that the row is not negative, and the
    /// remainder gives that proof. No tensor map has enough rows for the remainder to change the value.
    pub fn mapped_row(&self) -> usize {
        self.first_token % comptime!(i32::MAX as usize / self.packed) * comptime!(self.packed)
    }
}

/// Where `sequence` starts and ends, clamped to `rows`. The range is empty if an offset is negative.
#[cube]
pub fn bounds(offsets: &View, sequence: usize, rows: usize) -> (usize, usize) {
    let end = at_most(offsets, sequence + 1, rows);
    (min(offsets.load_index(&Origin::at(0, sequence)), end), end)
}

/// Element `number` of `vector`, but at most `limit`. A negative one counts as 0.
#[cube]
fn at_most(vector: &View, number: usize, limit: usize) -> usize {
    let value = vector.load_index(&Origin::at(0, number));
    // Only a negative number wraps round when it is doubled.
    select(value * 2 < value, 0usize, min(value, limit))
}
