//! Which keys the queries of one tile see, and which of those one workgroup takes.

use cubecl::prelude::*;
use wavetile::{Origin, Tile};

use super::{design::Form, sequences::QueryTile};

/// What all the tiles of a launch share.
#[derive(CubeLaunch, CubeType)]
pub struct Rules {
    /// A query sees up to `before` keys before its own position, and up to `after` keys after it.
    before: u32,
    after: u32,
    /// The heads of the grid that share one head of keys.
    sharers: usize,
    /// The workgroups that share the keys of one tile.
    splits: usize,
}

/// The numbers of queries and of keys in a sequence. The last query is aligned with the last key.
#[derive(CubeType)]
pub struct Lengths {
    pub queries: usize,
    pub keys: usize,
}

/// A tile of queries, and the keys that one workgroup attends to for them.
#[derive(CubeType)]
pub struct Work {
    pub sequence: usize,
    /// The head in the grid. Its rows may hold several heads of each query.
    pub head: usize,
    pub lengths: Lengths,
    pub first_query: usize,
    pub first_key: usize,
    pub end_key: usize,
    /// Every query of the tile sees the keys from `first_shared` up to `end_shared`.
    first_shared: usize,
    end_shared: usize,
    pub steps: usize,
}

#[cube]
impl Rules {
    /// The head of the keys and values for the tile at `origin`.
    pub fn key_head(&self, origin: &Origin) -> usize {
        origin.batch(1usize) / self.sharers
    }

    /// The range of keys that `query` sees. A query beyond the last one is treated as the last one.
    fn visible(&self, lengths: &Lengths, query: usize) -> (usize, usize) {
        let later = lengths.queries.saturating_sub(query + 1);
        let position = lengths.keys.saturating_sub(later + 1);
        (
            position.saturating_sub(self.before as usize),
            lengths
                .keys
                .saturating_sub(later.saturating_sub(self.after as usize)),
        )
    }

    /// The `scores` of one `step` of `work`, with minus infinity for each hidden key.
    pub fn masked(&self, scores: &Tile, work: &Work, step: usize, #[comptime] form: Form) -> Tile {
        let first_key = work.key_of(step, form);
        scores.map_at(&Origin::at(0, 0), |score, row, column| {
            let query = work.first_query + row / comptime!(form.packed);
            let (first, end) = self.visible(&work.lengths, query);
            let is_visible = column < min(end, work.end_key).saturating_sub(first_key)
                && (comptime!(!form.has_window) || column >= first.saturating_sub(first_key));
            select(is_visible, score, f32::NEG_INFINITY)
        })
    }

    /// The work of the workgroup at `origin`, for a `tile` of a sequence with this number of `keys`.
    pub fn work(
        &self,
        origin: &Origin,
        tile: &QueryTile,
        keys: usize,
        #[comptime] form: Form,
    ) -> Work {
        let (queries, first_query) = (tile.queries, tile.first_query);
        let lengths = Lengths { queries, keys };
        let (first, end_shared) = self.visible(&lengths, first_query);
        let (first_shared, end) =
            self.visible(&lengths, first_query + comptime!(form.queries() - 1));
        // The mask hides any keys that the rounding adds.
        let start = if comptime!(form.has_window) {
            first / comptime!(form.key_multiple) * comptime!(form.key_multiple)
        } else {
            0usize.runtime()
        };
        let keys = comptime!(form.tiling.keys);
        let steps_in_split = (end.saturating_sub(start))
            .div_ceil(keys)
            .div_ceil(self.splits);
        let skipped = origin.column() / comptime!(form.depths[1]) * steps_in_split * keys;
        let first_key = start + skipped;
        let end_key = min(end, first_key + steps_in_split * keys);
        Work {
            sequence: tile.sequence,
            head: origin.batch(1usize),
            lengths,
            first_query,
            first_key,
            end_key,
            first_shared,
            end_shared: min(end_shared, end_key),
            steps: end_key.saturating_sub(first_key).div_ceil(keys),
        }
    }
}

#[cube]
impl Work {
    /// The first key of `step`.
    pub fn key_of(&self, step: usize, #[comptime] form: Form) -> usize {
        self.first_key + step * comptime!(form.tiling.keys)
    }

    /// Whether any key of `step` may be hidden from a query of the tile.
    pub fn needs_mask(&self, step: usize, #[comptime] form: Form) -> bool {
        self.key_of(step, form) < self.first_shared || self.key_of(step + 1, form) > self.end_shared
    }
}
