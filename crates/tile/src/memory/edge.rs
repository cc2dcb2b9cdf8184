//! Edges: which rows and columns of a tile lie inside the tensor.

use crate::algebra::emit::{
    emitter::{Condition, Emitter},
    index::Index,
};

/// The edges of a tile's rows, and of its columns. With `None`, all of them are inside.
pub(in crate::algebra) type Edges = [Option<Edge>; 2];

/// Along one axis of a tile, the coordinates in `first..end` are inside the tensor. `end` may lie
/// beyond the tile.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::algebra) struct Edge {
    pub first: Index,
    pub end: Index,
}

impl Edge {
    /// The coordinates before `end`.
    pub fn until(end: Index) -> Self {
        Edge {
            first: 0.into(),
            end,
        }
    }

    /// An edge that includes all coordinates of a tile of `length`. Its end is a power of two, so
    /// that it does not lower the known alignment of a variable or a selection.
    pub fn whole(length: usize) -> Self {
        Self::until(length.next_power_of_two().into())
    }

    /// For a tile of `tile` coordinates at `start`, on an axis of `length`.
    pub fn of(emitter: &Emitter<'_>, start: Index, length: Index, tile: usize) -> Option<Self> {
        let reach = start.facts().max.saturating_add(tile);
        if length.known().is_some_and(|length| reach <= length) {
            return None;
        }
        let end = emitter.saturating_sub(length, start);
        let hangs_over = emitter.starts_before_zero(start, tile);
        if hangs_over == Condition::Never {
            return Some(Self::until(end));
        }
        // Clamp the bounds to the tile, so that they cannot wrap when they are converted to bytes.
        let from_start = |place| emitter.min(emitter.sub(place, start), Self::whole(tile).end);
        Some(Edge {
            first: emitter.select_index(hangs_over, from_start(0.into()), 0.into()),
            end: emitter.select_index(hangs_over, from_start(length), end),
        })
    }

    /// Whether the edge may exclude the tile's first coordinates.
    pub fn has_start(self) -> bool {
        self.first.known() != Some(0)
    }

    pub fn map(self, mut bound: impl FnMut(Index) -> Index) -> Self {
        Edge {
            first: bound(self.first),
            end: bound(self.end),
        }
    }

    /// The coordinates that are inside both.
    pub fn intersection(emitter: &Emitter<'_>, a: Option<Self>, b: Option<Self>) -> Option<Self> {
        match (a, b) {
            (Some(a), Some(b)) => Some(Edge {
                first: emitter.max(a.first, b.first),
                end: emitter.min(a.end, b.end),
            }),
            _ => a.or(b),
        }
    }

    /// The least range that has the coordinates of both, in a tile of `length`.
    pub fn hull(self, emitter: &Emitter<'_>, other: Self, length: usize) -> Self {
        // An empty range must not stretch the result towards its own bounds.
        let [a, b] = [self, other].map(|edge| {
            let has_any = emitter.less(edge.first, edge.end);
            match self.has_start() || other.has_start() {
                true => Edge {
                    first: emitter.select_index(has_any, edge.first, Self::whole(length).end),
                    end: emitter.select_index(has_any, edge.end, 0.into()),
                },
                false => edge,
            }
        });
        Edge {
            first: emitter.min(a.first, b.first),
            end: emitter.max(a.end, b.end),
        }
    }
}

/// Which coordinates of a range must be inside the tensor.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::algebra) enum Cover {
    All,
    /// At least one coordinate. The test may also pass for an empty view, so exact masks must
    /// follow it.
    Any,
}

impl Cover {
    /// Orders a range's `low` and `high` coordinates for the test. The first result must be below
    /// the edge's end, and the second must not be below the edge's start.
    pub fn ends<T>(self, low: T, high: T) -> [T; 2] {
        match self {
            Cover::All => [high, low],
            Cover::Any => [low, high],
        }
    }
}

/// Whether all or any of the tile's coordinates from `low` to `high` are inside `edge`.
pub(in crate::algebra) fn covers(
    emitter: &Emitter<'_>,
    edge: Option<Edge>,
    cover: Cover,
    [low, high]: [Index; 2],
) -> Condition {
    let Some(edge) = edge else {
        return Condition::Always;
    };
    let [for_end, for_first] = cover.ends(low, high);
    let before_end = emitter.less(rounded(for_end, edge.end), edge.end);
    match edge.has_start() {
        true => {
            let from_first = emitter.less(edge.first, rounded(for_first, edge.first).plus(1));
            emitter.both(before_end, from_first)
        }
        false => before_end,
    }
}

/// Rounds `coordinate` without changing which side of `bound` it lies on. Coordinates that a bound
/// of this alignment cannot separate round to the same number, so a whole vector or tile shares one
/// mask.
fn rounded(coordinate: Index, bound: Index) -> Index {
    let mut varying = coordinate.varying();
    let mut step = bound.alignment();
    if coordinate.facts().max < step {
        varying = 0.into();
    } else if !coordinate.is_disjoint() {
        step = step.min(varying.alignment());
    } else if varying.facts().max < step {
        varying = 0.into();
    }
    varying.plus(coordinate.constant / step * step)
}
