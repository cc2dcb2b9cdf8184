//! Assigns the tiles to persistent workgroups, each of which takes every nth *slot* of a grid.
//!
//! Under a causal mask, a later tile takes longer. To balance the load, a slot holds a *pair* of
//! tiles: the nth from the end of a head, and the nth from its start. There may be too few pairs to
//! keep every workgroup busy until the end. The slots then hold single tiles, with the longest
//! tiles of all heads first, and every second round runs backwards. Packed sequences have no pairs,
//! because only the device knows where each sequence ends.

use cubecl::prelude::*;
use wavetile::Origin;

use super::{
    design::Form,
    problem::Problem,
    sequences::{QueryTile, Sequences},
    work::{Rules, Work},
};

/// Pairs are good enough if they keep the workgroups busy for this share of the time.
const BUSY: f32 = 0.96;

#[derive(CubeLaunch, CubeType)]
pub struct Schedule {
    /// The rows of the queries. `key_rows` is the rows of the keys, or of all the pages in one row
    /// of the page table.
    query_rows: usize,
    key_rows: usize,
    heads: usize,
    /// The heads of all the sequences.
    matrices: usize,
    /// The slots of each head. `pairs` is how many of them hold a pair.
    places: usize,
    pairs: usize,
    /// The slots in a round if the longest tiles go first, and otherwise 0.
    round: usize,
}

impl Problem<'_> {
    /// The schedule for this number of `workgroups`, and the number of slots that the grid needs.
    pub fn schedule(&self, form: Form, workgroups: usize) -> (ScheduleLaunch, usize) {
        let ([batch, heads, query_rows, _], tiles) =
            (self.packed_lengths(form.packed), self.tiles(form));
        let (matrices, is_causal) = (batch * heads, self.is_causal() && !form.has_window);
        let is_uneven = is_causal && matrices * tiles > workgroups;
        let in_pairs = (matrices * tiles.div_ceil(2)).next_multiple_of(workgroups) * 2;
        // Workgroups that run together must share their keys, or the kernel becomes memory-bound.
        let shares_keys = self.group > 1 || 2 * matrices <= workgroups;
        let suits_pairs = !self.has_packed_queries();
        let is_by_length = is_uneven
            && shares_keys
            && (!suits_pairs || ((matrices * tiles) as f32) < BUSY * in_pairs as f32);
        let pairs = if is_uneven && suits_pairs && !is_by_length {
            tiles / 2
        } else {
            0
        };
        let key_rows = match self.page() {
            Some(_) => self.keys.min(i32::MAX as usize),
            None => self.operands[2].matrix_lengths()[0],
        };
        let (places, round) = (tiles - pairs, if is_by_length { workgroups } else { 0 });
        (
            ScheduleLaunch::new(query_rows, key_rows, heads, matrices, places, pairs, round),
            (matrices * places).next_multiple_of(round.max(1)),
        )
    }
}

#[cube]
impl Schedule {
    /// How many tiles `slot` holds.
    pub fn tiles_in(&self, slot: &Origin, #[comptime] form: Form) -> usize {
        let (_, place) = self.place(slot, form);
        select(
            place < self.pairs,
            2usize,
            select(place < self.places, 1usize, 0usize),
        )
    }

    /// The origin of the first (0) or the second (1) tile of `slot`.
    pub fn tile(&self, slot: &Origin, turn: usize, #[comptime] form: Form) -> Origin {
        let ((matrix, place), height) = (self.place(slot, form), comptime!(form.tiling.queries));
        let tile = select(turn == 0, self.places + self.pairs - 1 - place, place);
        (slot
            .with(tile * height, slot.column())
            .in_batch(matrix % self.heads))
        .in_batch(matrix / self.heads)
    }

    /// For the tile at `origin`: its queries, the row at which their sequence's keys start, and its
    /// range of keys.
    pub fn work(
        &self,
        sequences: &Sequences,
        rules: &Rules,
        origin: &Origin,
        #[comptime] form: Form,
    ) -> (QueryTile, usize, Work) {
        let tile = sequences.tile_at(origin, self.query_rows, form);
        let (start, end) = sequences.key_bounds(tile.sequence, self.key_rows);
        let work = rules.work(origin, &tile, end - start, form);
        (tile, start, work)
    }

    /// The matrix that `slot` belongs to, and its place there.
    #[allow(clippy::manual_checked_ops, reason = "a kernel has no `checked_div`")]
    fn place(&self, slot: &Origin, #[comptime] form: Form) -> (usize, usize) {
        let number = slot.row() / comptime!(form.tiling.queries);
        let mut matrix = number / self.places;
        let mut place = number % self.places;
        if self.round > 0 {
            let (round, within) = (number / self.round, number % self.round);
            let backwards = number - within + (self.round - 1 - within);
            let ordered = select(round % 2 == 1, backwards, number);
            matrix = ordered % self.matrices;
            place = ordered / self.matrices;
        }
        (matrix, place)
    }
}
