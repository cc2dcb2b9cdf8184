//! Copies between two views whose lengths are runtime values, with no window.
//!
//! Each row of the destination has a *body* of whole sectors, with a *head* before it and a *tail*
//! after it. The vectors of all the bodies are numbered and shared among the threads, so few lanes
//! are idle whatever the length of a row. A second loop writes the heads and the tails, with one
//! lane for each element, so that each partial sector takes a single store instruction.
//!
//! ```text
//! row        . . h h b b b b b b b b b b b b t . . .
//! sectors   |       |       |       |       |       |
//! ```

use cubecl::{ir::dialect::math::UDivOp, prelude::*};
use pliron::value::Value;

use super::{Run, Transfer};
use crate::{
    Axis, Distribution, SECTOR, WIDEST_ACCESS, Workgroup,
    algebra::{
        emit::{
            emitter::{Condition, Emitter},
            index::{Facts, Index},
        },
        memory::{placement::Placement, view::ViewExpand},
    },
};

/// The bytes that a lane loads from global memory before it waits for any of them.
const IN_FLIGHT: usize = 64;

/// Converts so many elements, which are packed in words, to the destination's format.
type Convert<'a> = &'a dyn Fn(&Scope, &[Value], usize) -> Vec<Value>;

/// One copy. Each pair is for the source and then the destination.
pub(in crate::algebra) struct RowCopy<'a> {
    views: [&'a ViewExpand; 2],
    workgroup: Workgroup,
    convert: Convert<'a>,
    rows: Index,
    columns: Index,
    /// The elements in a lane's vector. It is 1 unless the rows of both views are contiguous.
    vector: usize,
}

/// One row, with the columns at which its body starts and ends.
struct Row {
    number: Index,
    body: [Index; 2],
    exists: Condition,
}

/// The offsets of some consecutive elements in both views, and whether the lane copies them.
type Piece = ([Index; 2], Condition);

impl<'a> RowCopy<'a> {
    pub fn new(
        emitter: &Emitter<'_>,
        views: [&'a ViewExpand; 2],
        workgroup: Workgroup,
        convert: Convert<'a>,
    ) -> Self {
        let [from, to] = views.map(|view| view.matrix_lengths(emitter));
        let [mut rows, columns] = [0, 1].map(|axis| emitter.min(from[axis], to[axis]));
        for view in views {
            for (axis, &number) in view.selection.picked.iter().enumerate() {
                let exists = emitter.less(number, view.length(emitter, axis));
                rows = emitter.select_index(exists, rows, 0.into());
            }
        }
        let [loaded, stored] = views.map(|view| view.format.bytes());
        // The ends of a row take up to one lane for each byte of a sector.
        let has_vectors = views.iter().all(|view| view.is_contiguous(Axis::Columns))
            && workgroup.threads().is_multiple_of(SECTOR);
        RowCopy {
            views,
            workgroup,
            convert,
            rows,
            columns,
            vector: match has_vectors {
                true => (WIDEST_ACCESS / stored).min(2 * WIDEST_ACCESS / loaded),
                false => 1,
            },
        }
    }

    pub fn emit(&self, scope: &Scope) {
        let (emitter, [from, to]) = (Emitter::new(scope), self.views);
        // Rows can be cut at sectors only if their elements are aligned. Rows that start on a
        // vector need no head.
        let any_row = emitter.thread(self.workgroup.threads());
        let alignment = offset_of(&emitter, to, [any_row, 0.into()]).alignment();
        let has_heads = self.vector > 1 && (to.format.bytes()..WIDEST_ACCESS).contains(&alignment);
        let unit = match has_heads {
            true => SECTOR / to.format.bytes(),
            false => self.vector,
        };

        let per_row = emitter.div(emitter.and(self.columns, !(unit - 1)), self.vector);
        let batch = match from.memory.lds_place() {
            Some(_) => 1,
            None => (IN_FLIGHT / (self.vector * from.format.bytes())).min(4),
        };
        let vectors = emitter.mul(self.rows, per_row);
        self.share(
            scope,
            (vectors, 1),
            batch,
            self.vector,
            |emitter, number| {
                let (row, place) = self.divide(emitter, number, per_row);
                let row = self.row(emitter, row, has_heads, unit);
                let column = emitter.add(row.body[0], emitter.mul(place, self.vector.into()));
                let ([from, mut to], wanted) = self.piece(emitter, &row, column, row.body[1]);
                if has_heads {
                    let bytes = self.vector * self.views[1].format.bytes();
                    to = Index::variable(emitter.value(to), Facts::multiple_of(bytes));
                }
                vec![([from, to], wanted)]
            },
        );

        if has_heads || self.columns.alignment() < unit {
            let batch = if self.has_one_row() { 1 } else { 2 };
            self.share(scope, (self.rows, unit), batch, 1, |emitter, number| {
                let row = self.row(emitter, number, has_heads, unit);
                let place = emitter.rem(emitter.thread(self.workgroup.threads()), unit);
                let tail = self.piece(emitter, &row, emitter.add(row.body[1], place), self.columns);
                let head = has_heads.then(|| self.piece(emitter, &row, place, row.body[0]));
                head.into_iter().chain([tail]).collect()
            });
        }
    }

    fn has_one_row(&self) -> bool {
        self.rows.facts().max <= 1
    }

    /// The row of the vector that has this `number`, and its place in that row.
    fn divide(&self, emitter: &Emitter<'_>, number: Index, per_row: Index) -> (Index, Index) {
        if self.has_one_row() {
            return (0.into(), number);
        }
        let [dividend, divisor] =
            [number, emitter.max(per_row, 1.into())].map(|it| emitter.value(it));
        let row = emitter.binary(UDivOp::new, dividend, divisor);
        let row = Index::variable(row, Facts::multiple_of(1));
        (row, emitter.sub(number, emitter.mul(row, per_row)))
    }

    /// Row `number`, whose body is a multiple of `unit` elements.
    fn row(&self, emitter: &Emitter<'_>, number: Index, has_head: bool, unit: usize) -> Row {
        let head = match has_head {
            true => {
                let start = offset_of(emitter, self.views[1], [number, 0.into()]);
                let bytes = emitter.and(emitter.sub(0.into(), start), SECTOR - 1);
                emitter.min(
                    emitter.div(bytes, self.views[1].format.bytes()),
                    self.columns,
                )
            }
            false => 0.into(),
        };
        let body = emitter.and(emitter.sub(self.columns, head), !(unit - 1));
        Row {
            number,
            body: [head, emitter.add(head, body)],
            exists: emitter.less(number, self.rows),
        }
    }

    /// The elements of `row` at `column`, which are copied only if that is before `end`.
    fn piece(&self, emitter: &Emitter<'_>, row: &Row, column: Index, end: Index) -> Piece {
        let offsets = self
            .views
            .map(|view| offset_of(emitter, view, [row.number, column]));
        (offsets, emitter.both(row.exists, emitter.less(column, end)))
    }

    /// Shares the numbers below `count` among groups of so many `lanes`, which take `batch` of them in
    /// each iteration. Each lane copies its `pieces` of `length` elements for each number.
    fn share(
        &self,
        scope: &Scope,
        (count, lanes): (Index, usize),
        batch: usize,
        length: usize,
        pieces: impl Fn(&Emitter<'_>, Index) -> Vec<Piece>,
    ) {
        let (outer, threads) = (Emitter::new(scope), self.workgroup.threads());
        let (first, groups) = (outer.div(outer.thread(threads), lanes), threads / lanes);
        let [first, count] = [first, count].map(|it| outer.value(it).into());
        let numbers = range_stepped::expand::<usize>(scope, first, count, (batch * groups).into());
        numbers.expand(scope, &mut |scope: &Scope, number: NativeExpand<usize>| {
            let emitter = Emitter::new(scope);
            let number = Index::variable(number.read_value(scope), Facts::multiple_of(1));
            let numbers = (0..batch).map(|it| number.plus(it * groups));
            let pieces = Vec::from_iter(numbers.flat_map(|it| pieces(&emitter, it)));
            let [from, to] = [0, 1].map(|side| self.transfer(&emitter, side, &pieces, length));
            let converted = (self.convert)(scope, &from.load(&emitter), pieces.len() * length);
            to.store(&emitter, &converted);
        });
    }

    /// The transfer of `pieces` of `length` elements, to or from one `side`.
    fn transfer(
        &self,
        emitter: &Emitter<'_>,
        side: usize,
        pieces: &[Piece],
        length: usize,
    ) -> Transfer {
        let (view, shape) = (
            self.views[side],
            [pieces.len(), self.workgroup.threads() * length],
        );
        let distribution = Distribution::raked(self.workgroup, shape, length);
        let run = |(number, &(offsets, is_data)): (usize, &Piece)| Run {
            registers: (number * length..(number + 1) * length).collect(),
            offset: offsets[side],
            is_data,
        };
        let runs = Vec::from_iter(pieces.iter().enumerate().map(run));
        let (size, alignments) = (
            view.format.bytes(),
            runs.iter().map(|it| it.offset.alignment()),
        );
        let widest = view.memory.widest().min(length * size);
        Transfer {
            memory: view.memory,
            view: view.clone(),
            origin: Vec::new(),
            placement: Placement::new(emitter, distribution.expect("each thread has whole pieces")),
            edges: [None; 2],
            size,
            axis: Axis::Columns,
            // The pieces of neighbouring lanes may lie in different rows.
            is_contiguous: false,
            aligned: alignments.fold(widest, usize::min),
            runs,
            widest,
            share: None,
            pairs: None,
        }
    }
}

/// The offset in bytes of the element at a row and a column of `view`.
fn offset_of(emitter: &Emitter<'_>, view: &ViewExpand, place: [Index; 2]) -> Index {
    view.locate(emitter, &[&view.selection.picked[..], &place].concat())
        .0
}
