//! Where a window lies in its view, and how it moves.

use cubecl::prelude::*;

use super::notes::Notes;
use super::{origin::OriginExpand, transfer::Ownership};
use crate::{
    Axis,
    algebra::{
        arch::build::{PerKernel, refuse},
        emit::{
            coordinate::Spacing,
            emitter::{Condition, Emitter},
            index::Index,
            variable::{Conflict, Variable},
        },
    },
};

/// A window's place.
///
/// The view may have one element for each block of another tensor, as a view of scales has. The
/// corner and the tile are then counted in that tensor's elements, so that the window moves
/// together with that tensor's window.
#[derive(Clone)]
pub(crate) struct Position {
    /// The coordinates before the row.
    batch: Vec<Index>,
    /// The row and the column.
    corner: Variable,
    axes: [Travel; 2],
}

/// How a window moves along one axis.
#[derive(Clone, Copy)]
struct Travel {
    tile: usize,
    /// The length of a block: 1 in an ordinary view, and `None` if one block spans the axis.
    block: Option<usize>,
    /// That of the grid which the corner comes from.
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
}

impl Position {
    pub fn new(
        scope: &Scope,
        origin: &OriginExpand,
        rank: usize,
        tile: [usize; 2],
        block: [Option<usize>; 2],
    ) -> Self {
        let corner = origin.corner();
        Position {
            batch: origin.batch(scope, rank),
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
        [&self.batch[..], &[0, 1].map(coordinate)].concat()
    }

    /// Whether the tile holds whole blocks, or lies inside one. The kernel fails if it never does.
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

    /// Fails the kernel if an access at a grid's origin has the shape of the transposed tile. It
    /// would miss half of its own tile, and reach into that of another workgroup.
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

    /// What the window owns along each axis on which its grid's tiles overlap.
    pub fn ownership(&self, emitter: &Emitter<'_>) -> [Option<Ownership>; 2] {
        [0, 1].map(|axis| {
            let travel = self.axes[axis];
            let spacing = travel.spacing.filter(|it| it.step < it.tile)?;
            Some(Ownership {
                step: spacing.per_block(emitter.scope, travel.block?)?.step,
                start: (!travel.is_shifted).then(|| self.corner(emitter.scope)[axis]),
            })
        })
    }

    /// A new position, `by` elements of the view further on.
    pub fn moved(&self, scope: &Scope, by: [Index; 2]) -> Self {
        let (emitter, corner) = (Emitter::new(scope), self.corner(scope));
        let corner = [0, 1].map(|axis| {
            let block = self.axes[axis].block.unwrap_or(1);
            emitter.add(corner[axis], emitter.mul(by[axis], block.into()))
        });
        Position {
            batch: self.batch.clone(),
            corner: Variable::new(scope, corner.into(), None),
            axes: [0, 1].map(|axis| Travel {
                is_shifted: self.axes[axis].is_shifted || by[axis].known() != Some(0),
                ..self.axes[axis]
            }),
        }
    }

    /// A new position at the same place, which a loop may read before it steps.
    pub fn movable(&self, scope: &Scope) -> Self {
        let corner = self.corner(scope);
        Position {
            batch: self.batch.clone(),
            corner: Variable::new(scope, corner.into(), Some(self.alignments(corner))),
            axes: self.axes,
        }
    }

    /// What is known of the corner's alignment after any number of steps.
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
            let alignments = self.corner.alignments().unwrap_or_else(|| {
                let defined = self.corner.defined();
                self.alignments([defined[0], defined[1]])
            });
            match self.corner.allow(scope, &alignments) {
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
            emitter.add(corner[axis], distance)
        });
        match is_at_home {
            true => {
                self.corner = Variable::new(scope, corner.into(), Some(self.alignments(corner)))
            }
            false => self.corner.write(scope, corner.into()),
        }
    }

    /// On an overlapping grid, a window whose origin does not come from the grid takes longer steps
    /// than one whose origin does. Fails the kernel if it has both kinds, as they would drift apart.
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
