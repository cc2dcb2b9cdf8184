//! Tiles as variables: reading one, assigning to it, and widening it to a format that holds both.

use cubecl::prelude::*;
use pliron::{basic_block::BasicBlock, context::Ptr};

use super::{
    contents::{Contents, History, TileExpand, check_exact_in_f32},
    number,
    place::Place,
};
use crate::{
    Distribution, Format, Overflow,
    algebra::{
        arch::build::refuse,
        emit::{
            index::{Facts, Index},
            variable::{Change, Conflict, Variable, block},
            words,
        },
        memory::edge::Edge,
    },
};

/// A tile's variable holds the two bounds of each edge that the tile has, followed by the tile's
/// words.
#[derive(Clone)]
pub(super) struct TileVariable {
    numbers: Variable,
    edges: [Room; 2],
    /// The places that are true of every value that the variable may have.
    places: [Place; 2],
    /// The block of its latest write, and the places of the value that it has there.
    latest: (Ptr<BasicBlock>, [Place; 2]),
}

/// Whether a tile's variable has room for the edge of an axis, and what it keeps there.
#[derive(Clone, Copy, PartialEq)]
enum Room {
    None,
    /// The tile has had no edge so far. A loop still reads the bounds, because a later statement of
    /// the loop may assign an edge.
    Spare,
    /// Like `Spare`, but an update such as `accumulate` has ignored the bounds, so that they cost
    /// nothing.
    Ignored,
    Used,
}

/// The end of an axis that has no edge. The compiler can prove that every coordinate is less than
/// this.
const NO_END: usize = 1 << 30;

const NARROWED: &str = "a loop combines a tile with tiles whose edges change from turn to turn, so \
    a ragged one would put good elements beyond the edges of the result; `fill` each of those tiles \
    first, as in `sum = &sum + tile.fill(0.0)`, or use `accumulate` or `accumulate_by`";

/// The representation of a tile's variable, which says what its numbers mean.
#[derive(Clone, Copy, PartialEq)]
struct Form {
    distribution: Distribution,
    format: Format,
    has_edges: [bool; 2],
}

impl Form {
    fn contents(self, numbers: &[Index]) -> Contents {
        let mut numbers = numbers.iter().copied();
        let mut bound = || numbers.next().expect("each edge has two numbers");
        let edges = self.has_edges.map(|has_edge| {
            has_edge.then(|| Edge {
                first: bound(),
                end: bound(),
            })
        });
        let word = |number: Index| number.variable.expect("a word is a value").0;
        Contents {
            distribution: self.distribution,
            format: self.format,
            words: numbers.map(word).collect(),
            edges,
            places: [Place::Nowhere; 2],
        }
    }

    /// The edges of `contents` that this form has room for.
    fn edges(self, contents: &Contents) -> impl Iterator<Item = Edge> {
        let axes = (0..2).filter(move |&axis| self.has_edges[axis]);
        axes.map(|axis| contents.edges[axis].unwrap_or(Edge::until(NO_END.into())))
    }

    fn numbers(self, scope: &Scope, contents: &Contents) -> Vec<Index> {
        let bounds = self.edges(contents).flat_map(|it| [it.first, it.end]);
        let words = contents
            .converted(scope, self.format, Overflow::default())
            .words;
        let word = |word| Index::variable(word, Facts::multiple_of(1));
        bounds.chain(words.into_iter().map(word)).collect()
    }

    /// The alignments of the numbers of `contents`. Both bounds of an edge get the same.
    fn alignments(self, contents: &Contents) -> Vec<usize> {
        let alignment = |(edge, length): (Edge, usize)| {
            let bounds = [edge.first, edge.end, Edge::whole(length).end];
            [bounds.map(Index::alignment).into_iter().min().unwrap_or(1); 2]
        };
        let lengths = self.distribution.shape().into_iter().zip(self.has_edges);
        let lengths = lengths.filter_map(|(length, has_edge)| has_edge.then_some(length));
        let mut alignments = self.unaligned();
        let bounds = self.edges(contents).zip(lengths).flat_map(alignment);
        alignments
            .iter_mut()
            .zip(bounds)
            .for_each(|(all, it)| *all = it);
        alignments
    }

    /// Alignments that any tile of this form has.
    fn unaligned(self) -> Vec<usize> {
        vec![1; self.bounds() + words::count(self.format, self.distribution.registers())]
    }

    /// How many of its numbers are the bounds of edges.
    fn bounds(self) -> usize {
        2 * self.has_edges.into_iter().filter(|&it| it).count()
    }
}

impl Contents {
    /// A new tile with these contents.
    pub fn tile(&self, scope: &Scope) -> TileExpand {
        self.define(scope, Room::None, |form| form.alignments(self))
    }

    /// A new tile with these contents, which a loop may read and then assign a tile with other
    /// edges.
    fn mutable_tile(&self, scope: &Scope) -> TileExpand {
        self.define(scope, Room::Spare, Form::unaligned)
    }

    /// An axis with no edge gets the room `for_no_edge`.
    fn define(
        &self,
        scope: &Scope,
        for_no_edge: Room,
        alignments: impl FnOnce(Form) -> Vec<usize>,
    ) -> TileExpand {
        let edges = self
            .edges
            .map(|edge| edge.map_or(for_no_edge, |_| Room::Used));
        let form = Form {
            distribution: self.distribution,
            format: self.format,
            has_edges: edges.map(|room| room != Room::None),
        };
        let numbers = Variable::new(scope, form.numbers(scope, self), Some(alignments(form)));
        TileExpand {
            distribution: self.distribution,
            format: self.format,
            history: History::Unknown,
            variable: TileVariable {
                numbers,
                edges,
                places: self.places,
                latest: (block(scope), self.places),
            },
        }
    }
}

impl TileExpand {
    fn form(&self) -> Form {
        Form {
            distribution: self.distribution,
            format: self.format,
            has_edges: self.variable.edges.map(|room| room != Room::None),
        }
    }

    /// A snapshot of the tile's contents, which later assignments do not change.
    pub(in crate::algebra) fn read(&self, scope: &Scope) -> Contents {
        let TileVariable {
            numbers,
            edges,
            places,
            latest,
        } = &self.variable;
        let mut contents = self.form().contents(&numbers.read(scope));
        contents.places = if latest.0 == block(scope) {
            latest.1
        } else {
            *places
        };
        for (edge, &room) in contents.edges.iter_mut().zip(edges) {
            if room != Room::Used && numbers.is_at_home(scope) {
                *edge = None;
            }
        }
        contents
    }

    /// Like [`read`](Self::read), for an update whose result is f32. It is `None` if the kernel is
    /// rejected.
    pub(in crate::algebra) fn read_to_update(&mut self, scope: &Scope) -> Option<Contents> {
        check_exact_in_f32(scope, self.format);
        if !self.variable.numbers.is_at_home(scope) {
            let form = Form {
                format: Format::F32,
                ..self.form()
            };
            self.reshape(scope, form)?;
            // This fails if a loop has already read the variable. `assign` then checks whether the
            // failure matters.
            let _ = self.variable.numbers.allow(scope, &form.unaligned());
            for room in &mut self.variable.edges {
                if *room == Room::Spare {
                    *room = Room::Ignored;
                }
            }
        }
        let contents = self.read(scope);
        let edge =
            |axis: usize| contents.edges[axis].filter(|_| self.variable.edges[axis] == Room::Used);
        Some(Contents {
            edges: [0, 1].map(edge),
            ..contents
        })
    }

    /// Assigns `contents` to the tile, after [`read_to_update`](Self::read_to_update).
    pub(in crate::algebra) fn assign(&mut self, scope: &Scope, contents: &Contents) {
        let (mut contents, rooms) = (contents.clone(), self.variable.edges);
        let is_ignored =
            [0, 1].map(|axis| rooms[axis] == Room::Ignored && contents.edges[axis].is_none());
        if is_ignored.contains(&true) && !self.variable.numbers.is_at_home(scope) {
            let form = self.form();
            let kept = form.contents(&self.variable.numbers.read_first(scope, form.bounds()));
            for axis in (0..2).filter(|&axis| is_ignored[axis]) {
                contents.edges[axis] = kept.edges[axis];
            }
        }
        if self.write(scope, &contents) {
            for axis in (0..2).filter(|&axis| is_ignored[axis]) {
                self.variable.edges[axis] = Room::Ignored;
            }
        }
    }

    /// Assigns `contents` to the tile, and returns whether the write was inside a loop or a branch.
    fn write(&mut self, scope: &Scope, contents: &Contents) -> bool {
        if self.variable.numbers.is_at_home(scope) {
            *self = contents.mutable_tile(scope);
            return false;
        }
        self.history = History::Unknown;
        let form = self.form_for(scope, contents);
        let Some(form) = form.filter(|&form| self.reshape(scope, form).is_some()) else {
            return false;
        };
        let TileVariable {
            numbers,
            edges,
            places,
            latest,
        } = &mut self.variable;
        *places = [0, 1].map(|axis| places[axis].either(contents.places[axis]));
        *latest = (block(scope), contents.places);
        if let Err(conflict) = numbers.allow(scope, &form.alignments(contents)) {
            refuse(scope, conflict_of_edges(conflict));
            return false;
        }
        numbers.write_with_bounds(scope, form.numbers(scope, contents), form.bounds());
        for axis in (0..2).filter(|&axis| contents.edges[axis].is_some()) {
            edges[axis] = Room::Used;
        }
        true
    }

    /// Rejects the kernel if the edges that a loop has just assigned would exclude valid elements.
    /// `before` has the variable's rooms before that assignment.
    fn guard_edges(&mut self, scope: &Scope, before: [Room; 2]) {
        let TileVariable { numbers, edges, .. } = &mut self.variable;
        let rooms = edges
            .iter_mut()
            .zip(before)
            .filter(|it| *it.0 != Room::None);
        for (place, (room, before)) in rooms.enumerate() {
            let change = numbers.guard(scope, 2 * place..2 * place + 2, NARROWED);
            let was_ignored = (before, *room) == (Room::Ignored, Room::Used);
            if change == Change::None {
                *room = before;
            } else if was_ignored
                && change == Change::Replaced
                && numbers.check(scope, true).is_err()
            {
                refuse(
                    scope,
                    "a loop accumulates into a tile in which every element counts, and then \
                     replaces it by one that may hang over the edge of a tensor; call `fill` or \
                     `unmasked` on the new value",
                );
            }
        }
    }

    /// A form that can represent both the current value and `contents`. It is `None` if the kernel
    /// is rejected.
    fn form_for(&self, scope: &Scope, contents: &Contents) -> Option<Form> {
        let (own, formats) = (self.form(), [self.format, contents.format]);
        let format = match contents.format == self.format {
            true => Some(self.format),
            false => number::first_exact(|format| formats.iter().all(|&it| format.holds(it))),
        };
        let reason = match format {
            _ if contents.distribution != self.distribution => format!(
                "a loop or a branch assigns a tile held as {} to one held as {}; give both the \
                 same distribution, with `redistribute` or `broadcast`",
                contents.distribution, self.distribution
            ),
            None => format!(
                "a loop or a branch assigns a tile of {} to one of {}, and none of f32, i32 and \
                 u32 holds both exactly; `convert` one of them",
                contents.format, self.format
            ),
            Some(format) => {
                let has_edge = |axis: usize| own.has_edges[axis] || contents.edges[axis].is_some();
                let has_edges = [0, 1].map(has_edge);
                return Some(Form {
                    format,
                    has_edges,
                    ..own
                });
            }
        };
        refuse(scope, reason);
        None
    }

    /// Gives the variable a wider format or more edges, retroactively from its definition.
    fn reshape(&mut self, scope: &Scope, form: Form) -> Option<()> {
        let old = self.form();
        if old == form {
            return Some(());
        }
        let convert =
            |scope: &Scope, numbers: &[Index]| form.numbers(scope, &old.contents(numbers));
        let TileVariable { numbers, edges, .. } = &mut self.variable;
        let reason = match numbers.reshape(scope, form.unaligned(), convert) {
            Ok(()) => {
                self.format = form.format;
                for axis in (0..2).filter(|&axis| old.has_edges[axis] != form.has_edges[axis]) {
                    edges[axis] = Room::Used;
                }
                return Some(());
            }
            Err(Conflict::AlreadyRead) if old.format != form.format => format!(
                "a loop or a branch uses a tile as {} and then changes it to values that need {1}; \
                 make it {1} from the start, with `load_as(Format::{1:?})` or \
                 `convert(Format::{1:?})`",
                old.format, form.format
            ),
            Err(conflict) => conflict_of_edges(conflict),
        };
        refuse(scope, reason);
        None
    }
}

fn conflict_of_edges(conflict: Conflict) -> String {
    match conflict {
        Conflict::Shared => Conflict::shared("tile"),
        Conflict::AlreadyRead => "a loop uses a tile and then gives it other edges, but the tile \
            did not come from a `let mut` binding; bind it with `let mut`, and then move it into \
            the sequence or the call"
            .to_owned(),
    }
}

impl IntoMut for TileExpand {
    fn into_mut(self, scope: &Scope) -> Self {
        self.read(scope).mutable_tile(scope)
    }
}

impl Assign for TileExpand {
    fn __expand_assign_method(&mut self, scope: &Scope, value: Self) {
        let (contents, histories) = (value.read(scope), [self.history, value.history]);
        drop(value);
        let rooms = self.variable.edges;
        if self.write(scope, &contents) {
            self.guard_edges(scope, rooms);
        }
        if histories[0] == histories[1] {
            self.history = histories[0];
        }
    }
}

impl RuntimeAssign for TileExpand {
    /// The result of an `if` or a `match`, which each arm then assigns. `self` belongs to the first
    /// arm, so its values do not exist in `scope`.
    fn init_mut(&self, scope: &Scope) -> Self {
        let has_edge = |room| (room == Room::Used).then(|| Edge::until(NO_END.into()));
        let placeholder = Contents {
            edges: self.variable.edges.map(has_edge),
            ..Contents::zeros(scope, self.distribution, self.format)
        };
        placeholder.tile(scope).known_as(self.history)
    }
}
