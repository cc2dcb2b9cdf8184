//! Tiles as variables: reading one, assigning to it, and widening it to f32 for a running sum.

use cubecl::prelude::*;

use super::contents::{Contents, History, TileExpand};
use crate::{
    Distribution, Format, Overflow,
    algebra::{
        arch::build::refuse,
        emit::{
            index::{Facts, Index},
            variable::{Conflict, Variable},
            words::WORD,
        },
        memory::edge::Edge,
    },
};

/// The numbers of its variable are the two bounds of each edge that the tile has, then its words.
#[derive(Clone)]
pub(super) struct TileVariable {
    numbers: Variable,
    has_edges: [bool; 2],
}

/// All that decides what the numbers of a tile's variable mean.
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
        }
    }

    /// The edges of `contents` that this form has room for, with their tile's length.
    fn edges(self, contents: &Contents) -> impl Iterator<Item = (Edge, usize)> {
        let axes = (0..2).filter(move |&axis| self.has_edges[axis]);
        axes.map(move |axis| {
            let length = self.distribution.shape()[axis];
            (contents.edges[axis].unwrap_or(Edge::whole(length)), length)
        })
    }

    fn numbers(self, scope: &Scope, contents: &Contents) -> Vec<Index> {
        let bounds = self.edges(contents).flat_map(|(it, _)| [it.first, it.end]);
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
        let mut alignments = self.unaligned();
        let bounds = self.edges(contents).flat_map(alignment);
        alignments
            .iter_mut()
            .zip(bounds)
            .for_each(|(all, it)| *all = it);
        alignments
    }

    /// Alignments that any tile of this form has.
    fn unaligned(self) -> Vec<usize> {
        let bytes = self.distribution.registers() * self.format.bytes();
        let edges = self.has_edges.into_iter().filter(|&it| it).count();
        vec![1; 2 * edges + bytes.div_ceil(WORD)]
    }
}

impl Contents {
    /// A new tile that holds this.
    pub fn tile(&self, scope: &Scope) -> TileExpand {
        self.define(scope, self.form().alignments(self))
    }

    fn form(&self) -> Form {
        Form {
            distribution: self.distribution,
            format: self.format,
            has_edges: self.edges.map(|edge| edge.is_some()),
        }
    }

    fn define(&self, scope: &Scope, alignments: Vec<usize>) -> TileExpand {
        let form = self.form();
        TileExpand {
            distribution: self.distribution,
            format: self.format,
            history: History::Unknown,
            variable: TileVariable {
                numbers: Variable::new(scope, form.numbers(scope, self), Some(alignments)),
                has_edges: form.has_edges,
            },
        }
    }
}

impl TileExpand {
    fn form(&self) -> Form {
        Form {
            distribution: self.distribution,
            format: self.format,
            has_edges: self.variable.has_edges,
        }
    }

    /// What it holds now. A later assignment does not change that.
    pub(crate) fn read(&self, scope: &Scope) -> Contents {
        self.form().contents(&self.variable.numbers.read(scope))
    }

    /// As [`read`](Self::read), for an update whose result is f32. If the kernel must fail, `None`.
    pub(crate) fn read_to_update(&mut self, scope: &Scope) -> Option<Contents> {
        if !self.variable.numbers.is_at_home(scope) {
            let form = Form {
                format: Format::F32,
                ..self.form()
            };
            self.reshape(scope, form)?;
            // If this is too late, `assign` finds out whether that matters.
            let _ = self.variable.numbers.allow(scope, &form.unaligned());
        }
        Some(self.read(scope))
    }

    /// Makes it hold `contents` from here on.
    pub(crate) fn assign(&mut self, scope: &Scope, contents: &Contents) {
        if self.variable.numbers.is_at_home(scope) {
            *self = contents.define(scope, contents.form().unaligned());
            return;
        }
        self.history = History::Unknown;
        if contents.distribution != self.distribution {
            return refuse(
                scope,
                format!(
                    "a loop or a branch assigns a tile held as {} to one held as {}; give both the \
                     same distribution",
                    contents.distribution, self.distribution
                ),
            );
        }
        // f32 holds the values of every format exactly.
        let form = Form {
            distribution: self.distribution,
            format: if contents.format == self.format {
                self.format
            } else {
                Format::F32
            },
            has_edges: [0, 1]
                .map(|axis| self.variable.has_edges[axis] || contents.edges[axis].is_some()),
        };
        if self.reshape(scope, form).is_none() {
            return;
        }
        let numbers = &self.variable.numbers;
        match numbers.allow(scope, &form.alignments(contents)) {
            Ok(()) => numbers.write(scope, form.numbers(scope, contents)),
            Err(Conflict::Shared) => refuse(scope, Conflict::shared("tile")),
            Err(Conflict::AlreadyRead) => refuse(
                scope,
                "a loop uses a tile and then gives it other edges, but the tile did not come \
                 from a `let mut` binding; bind it with `let mut`, and then move it into the \
                 sequence or the call",
            ),
        }
    }

    /// Gives it a wider format or more edges, from its definition on.
    fn reshape(&mut self, scope: &Scope, form: Form) -> Option<()> {
        let old = self.form();
        if old == form {
            return Some(());
        }
        let convert =
            |scope: &Scope, numbers: &[Index]| form.numbers(scope, &old.contents(numbers));
        let reason = match self
            .variable
            .numbers
            .reshape(scope, form.unaligned(), convert)
        {
            Ok(()) => {
                (self.format, self.variable.has_edges) = (form.format, form.has_edges);
                return Some(());
            }
            Err(Conflict::Shared) => Conflict::shared("tile"),
            Err(Conflict::AlreadyRead) if old.format != form.format => format!(
                "a loop or a branch uses a tile as {} and then changes it to values that need f32; \
                 make it f32 from the start, with `load_as(Format::F32)` or `convert(Format::F32)`",
                old.format
            ),
            Err(Conflict::AlreadyRead) => "a loop or a branch uses a tile in which every \
                element counts, and then assigns it one that may hang over the edge of a tensor; \
                update it with `accumulate` or `accumulate_by`, which skip the elements outside \
                the tensor, or call `unmasked` on the new value to count them"
                .to_owned(),
        };
        refuse(scope, reason);
        None
    }
}

impl IntoMut for TileExpand {
    fn into_mut(self, scope: &Scope) -> Self {
        self.read(scope).define(scope, self.form().unaligned())
    }
}

impl Assign for TileExpand {
    fn __expand_assign_method(&mut self, scope: &Scope, value: Self) {
        let contents = value.read(scope);
        drop(value);
        self.assign(scope, &contents);
    }
}
