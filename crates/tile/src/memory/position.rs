//! Where a window lies in its view, and how it moves.

use cubecl::prelude::*;

use super::notes::Notes;
use super::{origin::OriginExpand, transfer::Ownership, view::ViewExpand};
use crate::{
    Axis,
    algebra::{
        arch::build::{PerKernel, refuse},
        emit::{
            coordinate::Spacing,
            emitter::{Condition, Emitter},
            index::{Facts, Index},
            variable::{Conflict, Variable},
        },
    },
};

/// A window's position.
///
/// The view may have one element for each block of another tensor, as a view of scales has. The
/// corner and the tile are then counted in that tensor's elements, so that the window moves
/// together with that tensor's window.
#[derive(Clone)]
pub(in crate::algebra) struct Position {
    /// The coordinates before the row.
    batch: Variable,
    /// The row and the column.
    corner: Variable,
    axes: [Travel; 2],
    /// Whether its origin comes from a variable, which hides the corner's alignment.
    is_from_variable: bool,
}

/// How a window moves along one axis.
#[derive(Clone, Copy)]
struct Travel {
    tile: usize,
    /// The length of a block: 1 in an ordinary view, and `None` if one block spans the axis.
    block: Option<usize>,
    /// The spacing of the grid that the corner comes from.
    spacing: Option<Spacing>,
    /// Whether the corner has been moved off that grid's tiles.
    is_shifted: bool,
}

impl Travel {
    /// The elements in one step.
    fn stride(self) -> usize {
        let spacing = self.spacing.filter(|it| it.tile == self.tile);
        spacing.map_or(self.tile, |it| it.step)
    }

    /// The fields that decide how the window steps, and which elements it stores.
    fn key(self) -> impl PartialEq {
        let overlap = self.spacing.filter(|it| it.overlaps());
        let overlap = overlap.map(|spacing| (spacing, self.is_shifted));
        (self.tile, self.block, overlap)
    }
}

impl Position {
    pub fn new(
        scope: &Scope,
        origin: &OriginExpand,
        view: &ViewExpand,
        tile: [usize; 2],
        block: [Option<usize>; 2],
    ) -> Self {
        let corner = origin.corner(scope);
        Position {
            batch: Variable::new(scope, view.batch_at(scope, origin), None),
            is_from_variable: origin.is_from_variable,
            corner: Variable::new(scope, corner.into(), None),
            axes: [0, 1].map(|axis| Travel {
                tile: tile[axis],
                block: block[axis],
                spacing: corner[axis].spacing(scope),
                is_shifted: !corner[axis].is_on_grid(scope),
            }),
        }
    }

    fn corner(&self, scope: &Scope) -> [Index; 2] {
        let corner = self.corner.read(scope);
        [corner[0], corner[1]]
    }

    /// The index of the window's first element in its view.
    pub fn index(&self, emitter: &Emitter<'_>) -> Vec<Index> {
        let corner = self.corner(emitter.scope);
        let coordinate = |axis: usize| match self.axes[axis] {
            Travel { block: None, .. } => 0.into(),
            Travel { block: Some(1), .. } => corner[axis],
            Travel {
                block: Some(block),
                tile,
                ..
            } => {
                let is_negative = emitter.starts_before_zero(corner[axis], tile);
                emitter.floor_div(corner[axis], block, is_negative)
            }
        };
        let mut index = self.batch.read(emitter.scope);
        index.extend([0, 1].map(coordinate));
        index
    }

    /// For an `index` from a variable, whose alignment is not known at compile time. Returns the
    /// runtime condition that the index is aligned for the widest access, and the index with that
    /// alignment assumed. The compiler removes the test if every value passes it.
    pub fn if_aligned(
        &self,
        emitter: &Emitter<'_>,
        view: &ViewExpand,
        index: &[Index],
    ) -> Option<(Condition, Vec<Index>)> {
        let mut contiguous = Axis::BOTH.into_iter().filter(|&it| view.has_runs(it));
        let axis = view.number_of(contiguous.next_back().filter(|_| self.is_from_variable)?);
        let (coordinate, vector) = (index[axis], view.format.per_vector());
        if coordinate.varying().alignment() >= vector {
            return None;
        }
        let mut aligned = index.to_vec();
        aligned[axis] = Index::variable(emitter.value(coordinate), Facts::multiple_of(vector));
        let is_aligned = emitter.less(emitter.rem(coordinate, vector), 1.into());
        Some((is_aligned, aligned))
    }

    /// Whether the tile holds whole blocks, or lies inside one block. If that can never be true,
    /// the kernel is rejected.
    pub fn lines_up_with_blocks(&self, emitter: &Emitter<'_>) -> Condition {
        let along = |axis: Axis| {
            let Travel { tile, block, .. } = self.axes[axis.index()];
            let unit = block.map_or(1, |block| block.min(tile));
            if unit == 1 {
                return Condition::Always;
            }
            let lines_up = emitter.is_multiple(self.corner(emitter.scope)[axis.index()], unit);
            if lines_up == Condition::Never {
                refuse(
                    emitter.scope,
                    format!(
                        "a tile does not line up with its blocks, so their scales would be paired \
                         with the wrong elements; along the {axis}, start it at a multiple of {unit}"
                    ),
                );
            }
            lines_up
        };
        let [rows, columns] = Axis::BOTH.map(along);
        emitter.both(rows, columns)
    }

    /// Whether `view` has no more than one element along each axis that a single block spans.
    pub fn has_one_per_block(&self, emitter: &Emitter<'_>, view: &ViewExpand) -> Condition {
        let spanned = Axis::BOTH
            .into_iter()
            .filter(|it| self.axes[it.index()].block.is_none());
        spanned.fold(Condition::Always, |so_far, axis| {
            let length = view.length(emitter, view.number_of(axis));
            emitter.both(so_far, emitter.less(length, 2.into()))
        })
    }

    /// Rejects the kernel if an access at a grid's origin has the transposed shape of the grid's
    /// tile. Such an access would miss part of its own tile, and reach into another workgroup's
    /// tile.
    pub fn check_orientation(&self, scope: &Scope, is_transposed: bool) {
        let mut shape = self.axes.map(|axis| axis.tile);
        if is_transposed {
            shape.reverse();
        }
        let [rows, columns] = shape;
        let grid = self.axes.map(|axis| Some(axis.spacing?.tile));
        if rows != columns && grid == [Some(columns), Some(rows)] {
            refuse(
                scope,
                format!(
                    "a window covers {rows} x {columns} elements at an origin whose grid has tiles \
                     of {columns} x {rows}; to transpose a tile that is not square, give the \
                     transposed side a distribution of the transposed shape"
                ),
            );
        }
    }

    /// The range of elements that this window stores, along each axis on which its grid's tiles
    /// overlap.
    pub fn ownership(&self, emitter: &Emitter<'_>) -> [Option<Ownership>; 2] {
        [0, 1].map(|axis| {
            let travel = self.axes[axis];
            let spacing = travel.spacing.filter(|it| it.overlaps())?;
            Some(Ownership {
                step: spacing.per_block(emitter.scope, travel.block?)?.step,
                start: (!travel.is_shifted).then(|| self.corner(emitter.scope)[axis]),
            })
        })
    }

    /// Whether the window has the shape and the position of the grid's tile along every axis on
    /// which the grid's tiles overlap. Only then does each element of the view have exactly one
    /// owner.
    pub fn has_one_owner(&self, scope: &Scope) -> bool {
        let owns = |travel: &&Travel| {
            let spacing = travel.spacing.filter(|it| it.overlaps());
            travel.block.is_some() && spacing.is_some_and(|it| it.tile == travel.tile)
        };
        self.axes.iter().filter(owns).count() >= Notes::with(scope, |it| it.overlapping_axes)
    }

    /// A new position, `by` elements of the view further on.
    pub fn moved(&self, scope: &Scope, by: [Index; 2]) -> Self {
        let (emitter, corner) = (Emitter::new(scope), self.corner(scope));
        let corner = [0, 1].map(|axis| {
            let block = self.axes[axis].block.unwrap_or(1);
            let moved = emitter.add(corner[axis], emitter.mul(by[axis], block.into()));
            moved.outside_if_wrapped(scope)
        });
        Position {
            batch: Variable::new(scope, self.batch.read(scope), None),
            is_from_variable: self.is_from_variable,
            corner: Variable::new(scope, corner.into(), None),
            axes: [0, 1].map(|axis| Travel {
                is_shifted: self.axes[axis].is_shifted || by[axis].known() != Some(0),
                ..self.axes[axis]
            }),
        }
    }

    /// A copy of the position that a loop may read and then step.
    pub fn movable(&self, scope: &Scope) -> Self {
        self.variable(scope, self.batch.read(scope), self.corner(scope))
    }

    /// A new position that moves as this one does, for the branches of an `if` to assign.
    pub fn unassigned(&self, scope: &Scope) -> Self {
        let batch = vec![0.into(); self.batch.defined().len()];
        self.variable(scope, batch, [0.into(); 2])
    }

    fn variable(&self, scope: &Scope, batch: Vec<Index>, corner: [Index; 2]) -> Self {
        let unaligned = vec![1; batch.len()];
        Position {
            batch: Variable::new(scope, batch, Some(unaligned)),
            corner: Variable::new(scope, corner.into(), Some(self.alignments(corner))),
            ..*self
        }
    }

    /// Whether no loop or branch lies between its definition and `scope`.
    pub fn is_at_home(&self, scope: &Scope) -> bool {
        self.corner.is_at_home(scope)
    }

    /// Moves it to `other`, which is in the same view, from inside a loop or a branch.
    pub fn overwrite(&mut self, scope: &Scope, other: Position) {
        if self.axes.map(Travel::key) != other.axes.map(Travel::key) {
            return refuse(
                scope,
                "a loop or a branch assigns a window that has other blocks, or lies otherwise on \
                 a grid whose tiles overlap; use `step`, or make both windows in the same way",
            );
        }
        self.is_from_variable |= other.is_from_variable;
        let (batch, corner) = (other.batch.read(scope), other.corner(scope));
        drop(other);
        let [new, old] = [self.alignments(corner), self.defined_alignments()];
        let alignments = [0, 1].map(|axis| new[axis].min(old[axis]));
        let allowed = self.corner.allow(scope, &alignments);
        match allowed.and_then(|()| self.batch.allow(scope, &vec![1; batch.len()])) {
            Ok(()) => {
                self.batch.write(scope, batch);
                self.corner.write(scope, corner.into());
            }
            Err(Conflict::Shared) => refuse(scope, Conflict::shared("window")),
            Err(Conflict::AlreadyRead) => refuse(
                scope,
                "a loop uses a window and then assigns it one that is less aligned, or the window \
                 did not come from a `let mut` binding; keep a `let mut` origin instead, and make \
                 the window inside the loop",
            ),
        }
    }

    fn defined_alignments(&self) -> Vec<usize> {
        self.corner.alignments().unwrap_or_else(|| {
            let defined = self.corner.defined();
            self.alignments([defined[0], defined[1]])
        })
    }

    /// The alignment that the corner is known to keep after any number of steps.
    fn alignments(&self, corner: [Index; 2]) -> Vec<usize> {
        let kept = |(start, travel): (Index, Travel)| {
            start.alignment().min(1 << travel.stride().trailing_zeros())
        };
        corner.into_iter().zip(self.axes).map(kept).collect()
    }

    pub fn step(&mut self, scope: &Scope, tiles: [Index; 2]) {
        self.check_strides(scope, tiles);
        let is_at_home = self.corner.is_at_home(scope);
        if !is_at_home {
            match self.corner.allow(scope, &self.defined_alignments()) {
                Ok(()) => {}
                Err(Conflict::Shared) => return refuse(scope, Conflict::shared("window")),
                Err(Conflict::AlreadyRead) => {
                    return refuse(
                        scope,
                        "a loop uses a window and then steps it, but the window did not come from \
                         a `let mut` binding; bind it with `let mut`, and then move it into the \
                         sequence or the call",
                    );
                }
            }
        }
        let (emitter, corner) = (Emitter::new(scope), self.corner(scope));
        let corner = [0, 1].map(|axis| {
            let distance = emitter.mul(tiles[axis], self.axes[axis].stride().into());
            emitter
                .add(corner[axis], distance)
                .outside_if_wrapped(scope)
        });
        match is_at_home {
            true => {
                self.corner = Variable::new(scope, corner.into(), Some(self.alignments(corner)))
            }
            false => self.corner.write(scope, corner.into()),
        }
    }

    /// On an overlapping grid, a window whose origin comes from the grid takes shorter steps than
    /// any other window. This rejects a kernel that steps both kinds, because they would drift
    /// apart.
    fn check_strides(&self, scope: &Scope, tiles: [Index; 2]) {
        for axis in Axis::BOTH {
            let travel = self.axes[axis.index()];
            if tiles[axis.index()].known() == Some(0) {
                continue;
            }
            let (key, stride) = ((axis, travel.tile), travel.stride());
            let other = Notes::with(scope, |notes| *notes.strides.entry(key).or_insert(stride));
            if other != stride {
                refuse(
                    scope,
                    format!(
                        "the grid's tiles overlap, so one window steps by {} {axis} and another by \
                         {}; take the origins of both from `grid.origin()` along that axis, or give \
                         the grid a single tile there",
                        other.min(stride),
                        other.max(stride)
                    ),
                );
            }
        }
    }

    /// How many steps along `axis` start before the end of a view of `length`.
    pub fn steps(&self, emitter: &Emitter<'_>, axis: Axis, length: Index) -> Index {
        let travel = self.axes[axis.index()];
        let Some(block) = travel.block else {
            return emitter.min(length, 1.into());
        };
        let start = self.corner(emitter.scope)[axis.index()];
        let (end, stride) = (emitter.mul(length, block.into()), travel.stride());
        let left = emitter.select_index(
            emitter.is_negative(start),
            emitter.sub(end, start),
            emitter.saturating_sub(end, start),
        );
        emitter.div(left.plus(stride - 1), stride)
    }
}
