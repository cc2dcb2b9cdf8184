//! Maps the tiles of a grid to groups of rows, where the groups' bounds are in device memory.

use cubecl::prelude::*;

use crate::{Axis, Origin, View, ViewExpand};

#[cube]
impl View {
    /// Finds the group that a tile of the grid belongs to, and the tile's first row within that
    /// group. This view is a vector of offsets: the first row of each group, and then the end of
    /// the last group.
    ///
    /// Launch a grid over `rows + groups * tile` rows, with tiles of `tile` rows, and pass its
    /// origin's `row`. The grid then visits every tile of every group exactly once, whatever the
    /// groups' sizes. Each group may also get one extra tile that lies beyond its end, so slice
    /// your views to the group.
    pub fn group_at(&self, row: usize, #[comptime] tile: usize) -> (usize, usize) {
        // Group `n` takes the grid's tiles from `first row / tile + n` on.
        let (group, number) = search(self, row / tile, tile, 1usize);
        (group, number * tile)
    }

    /// Finds the group that contains `row`, and the row's number within that group. This view is a
    /// vector of offsets, as for `group_at`. A row that is in no group gets the first or the last
    /// group, with a number beyond that group's end.
    pub fn group_of(&self, row: usize) -> (usize, usize) {
        search(self, row, 1usize, 0usize)
    }
}

/// Finds the last group that starts at or before `number`, and the distance from that start to
/// `number`. Group `n` starts at `offsets[n] / tile + n * gap`.
#[cube]
fn search(
    offsets: &View,
    number: usize,
    #[comptime] tile: usize,
    #[comptime] gap: usize,
) -> (usize, usize) {
    let (mut group, mut count) = (0usize, max(offsets.length(Axis::Columns), 1) - 1);
    while count > 1 {
        let middle = group + count / 2;
        let first = offsets.load_index(&Origin::at(0, middle)) / tile + middle * gap;
        group = select(first <= number, middle, group);
        count -= count / 2;
    }
    let first = offsets.load_index(&Origin::at(0, group)) / tile + group * gap;
    let beyond = comptime!(i32::MAX as usize / tile);
    // The minimum shows that the distance is bounded, so arithmetic on it needs no overflow check.
    let distance = number - min(first, number);
    (group, select(first <= number, distance, beyond))
}
