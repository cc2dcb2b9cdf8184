//! Finds the tiles of groups of rows, where the groups' bounds are in device memory.
//!
//! The host knows only an upper bound on the number of tiles, so the grid has a *slot* for each
//! tile that might exist. If each slot has its own workgroup, the workgroups of empty slots just
//! exit. A persistent workgroup takes every nth slot, and would be idle if many of its slots were
//! empty. Persistent workgroups therefore number the real tiles consecutively, group after group,
//! which puts all the empty slots last.

use cubecl::prelude::*;

use crate::{Axis, Origin, View};

#[derive(CubeLaunch, CubeType, Clone)]
#[expand(derive(Clone))]
pub struct Groups {
    offsets: View,
    /// The rows of the result. `across` is the number of slots that cover its columns.
    rows: usize,
    across: usize,
    #[cube(comptime)]
    slots: Slots,
}

/// How a grid's slots cover the result.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Slots {
    /// The rows and columns of one slot: a tile, or the tiles of a cluster.
    pub shape: [usize; 2],
    /// Persistent workgroups go down at most this many slots before they move to the next column.
    pub band: usize,
    pub is_persistent: bool,
}

impl Slots {
    /// The lengths of the grid for a result of `rows` and `columns`, with this number of `groups`.
    pub fn grid(self, [rows, columns]: [usize; 2], groups: usize) -> [usize; 2] {
        let [height, width] = self.shape;
        if !self.is_persistent {
            return [rows.saturating_add(groups.saturating_mul(height)), columns];
        }
        let down = rows / height + groups.min(rows);
        let slots = down.saturating_mul(columns.div_ceil(width));
        [slots.saturating_mul(height), width]
    }
}

/// What one slot of the grid holds.
#[derive(CubeType, Clone)]
#[expand(derive(Clone))]
pub(super) struct Place {
    /// Where the tile starts in the result. If the rows are grouped, the batch coordinate is the group.
    pub origin: Origin,
    /// If the rows are grouped, the row at which the tile's group ends.
    pub end: usize,
    /// Whether the slot has a tile. All the workgroups of a cluster get the same answer.
    pub exists: bool,
}

/// The group that a persistent workgroup has reached.
#[derive(CubeType, Clone)]
#[expand(derive(Clone))]
pub(super) struct Cursor {
    group: RuntimeCell<usize>,
    /// The number of that group's first slot.
    first: RuntimeCell<usize>,
}

#[cube]
impl Groups {
    /// The cursor that [`place`](Self::place) needs on a persistent grid.
    pub(super) fn cursor(&self) -> ComptimeOption<Cursor> {
        if comptime!(self.slots.is_persistent) {
            ComptimeOption::new_Some(Cursor {
                group: RuntimeCell::<usize>::new(0usize),
                first: RuntimeCell::<usize>::new(0usize),
            })
        } else {
            ComptimeOption::new_None()
        }
    }

    /// What the grid has at `slot`.
    pub(super) fn place(&self, slot: &Origin, cursor: &ComptimeOption<Cursor>) -> Place {
        #[comptime]
        match cursor {
            ComptimeOption::Some(cursor) => self.counted(slot, cursor),
            ComptimeOption::None => {
                let (group, row) =
                    (self.offsets).group_at(slot.row(), comptime!(self.slots.shape[0]));
                let (start, end) = self.bounds(group);
                Place {
                    origin: Origin::at(start + row, slot.column()).in_batch(group),
                    end,
                    exists: group < self.count() && row < end - start,
                }
            }
        }
    }

    fn counted(&self, slot: &Origin, cursor: &Cursor) -> Place {
        let (height, width) = (
            comptime!(self.slots.shape[0]),
            comptime!(self.slots.shape[1]),
        );
        let number = slot.row() / height;
        // In a grid that is ordered by chiplet, a slot's number may be lower than the previous one.
        let goes_on = number >= cursor.first.read();
        let mut group = select(goes_on, cursor.group.read(), 0);
        let mut first = select(goes_on, cursor.first.read(), 0);
        let mut down = self.slots_down(group);
        while group < self.count() && number - first >= down * self.across {
            first += down * self.across;
            group += 1;
            down = self.slots_down(group);
        }
        cursor.group.store(group);
        cursor.first.store(first);

        let most = comptime!(self.slots.band);
        let (band, within) = (
            (number - first) / (self.across * most),
            (number - first) % (self.across * most),
        );
        let in_band = clamp(down - band * most, 1, most);
        let (start, end) = self.bounds(group);
        let row = start + (band * most + within % in_band) * height + slot.row() % height;
        let column = within / in_band * width + slot.column();
        Place {
            origin: Origin::at(row, column).in_batch(group),
            end,
            exists: group < self.count(),
        }
    }

    fn count(&self) -> usize {
        max(self.offsets.length(Axis::Columns), 1) - 1
    }

    /// The first row of `group` and its end. For any offsets, both are inside the result, and the
    /// end is not before the start.
    fn bounds(&self, group: usize) -> (usize, usize) {
        let start = min(self.offsets.load_index(&Origin::at(0, group)), self.rows);
        let end = min(
            self.offsets.load_index(&Origin::at(0, group + 1)),
            self.rows,
        );
        (start, max(start, end))
    }

    /// The slots that cover the rows of `group`.
    fn slots_down(&self, group: usize) -> usize {
        let (start, end) = self.bounds(group);
        let height = comptime!(self.slots.shape[0]);
        (end - start + comptime!(height - 1)) / height
    }
}
