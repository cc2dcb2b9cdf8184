//! The mutable state of a tile or a window.
//!
//! CubeCL runs the body of a loop only once when it expands a kernel. It tells a type about
//! `let mut`, but not about other ways of becoming mutable, such as being pushed to a `Sequence`. A
//! variable therefore starts as immutable values. When a loop or a branch first changes the
//! variable, it gets local memory, and the code already emitted for it is patched to use that
//! memory.

use std::{cell::RefCell, ops::Range, rc::Rc};

use cubecl::{
    ir::{
        OpInserter,
        dialect::{general::CopyOp, memory::StoreOp},
        read_value,
    },
    prelude::*,
};
use pliron::{
    basic_block::BasicBlock, context::Ptr, operation::Operation, r#type::Typed, value::Value,
};

pub(in crate::algebra) use super::carried::Change;
use super::{
    carried::{Assignment, Carried},
    emitter::Emitter,
    index::{Facts, Index},
};
use crate::algebra::arch::build::PerKernel;

/// Some numbers that a kernel may change. Rust's `Clone` gives the same variable again, since it
/// has no scope to emit a copy into.
#[derive(Clone)]
pub(in crate::algebra) struct Variable(Rc<RefCell<State>>);

struct State {
    /// The first write defines the variable. The block of that write is the variable's *home*.
    writes: Vec<Write>,
    /// The local memory of each number, once there is a write outside the home block.
    cells: Option<Vec<Value>>,
    /// A power of two that divides each number at all times. With `None`, reads assume that the
    /// numbers never change, which lets constants fold.
    alignments: Option<Vec<usize>>,
    /// The blocks inside the home block that have read it.
    readers: Vec<Ptr<BasicBlock>>,
    /// The copies of the numbers that those blocks read before the variable had cells.
    copies: Vec<Vec<Value>>,
}

struct Write {
    /// A placeholder operation. The stores of this write can be inserted before it later.
    place: Ptr<Operation>,
    numbers: Vec<Index>,
}

/// Why a loop or a branch cannot change a variable.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::algebra) enum Conflict {
    /// A clone of the container that holds it would change too.
    Shared,
    /// An earlier read in the same loop relies on a fact that the change would break.
    AlreadyRead,
}

impl Conflict {
    /// The message for [`Conflict::Shared`].
    pub fn shared(what: &str) -> String {
        format!(
            "a loop or a branch changes a {what} after the sequence, tuple or struct that holds it \
             was cloned; declare that clone with `let mut`, or clone each {what} by itself"
        )
    }
}

impl Variable {
    pub fn new(scope: &Scope, numbers: Vec<Index>, alignments: Option<Vec<usize>>) -> Self {
        let home = block(scope);
        Carried::with(scope, |carried| carried.note_home(home));
        Variable(Rc::new(RefCell::new(State {
            writes: vec![Write::here(scope, numbers)],
            cells: None,
            alignments,
            readers: Vec::new(),
            copies: Vec::new(),
        })))
    }

    /// Whether no loop or branch lies between the variable's definition and `scope`. If so, change
    /// it by replacing it with a new variable.
    pub fn is_at_home(&self, scope: &Scope) -> bool {
        self.0.borrow().home(scope) == block(scope)
    }

    /// The alignments that its readers may rely on.
    pub fn alignments(&self) -> Option<Vec<usize>> {
        self.0.borrow().alignments.clone()
    }

    /// The numbers that it started with.
    pub fn defined(&self) -> Vec<Index> {
        self.0.borrow().writes[0].numbers.clone()
    }

    /// Its present numbers.
    pub fn read(&self, scope: &Scope) -> Vec<Index> {
        let count = self.0.borrow().writes[0].numbers.len();
        self.read_first(scope, count)
    }

    /// The first `count` of its present numbers.
    pub fn read_first(&self, scope: &Scope, count: usize) -> Vec<Index> {
        let is_at_home = self.is_at_home(scope);
        let state = &mut *self.0.borrow_mut();
        if !is_at_home {
            state.readers.push(block(scope));
        }
        let defined = &state.writes[0].numbers[..count];
        let (values, alignments): (Vec<_>, _) = match (&state.cells, &state.alignments) {
            (Some(cells), Some(alignments)) => {
                let values = cells[..count].iter().map(|&cell| read_value(scope, cell));
                (values.collect(), alignments)
            }
            (None, Some(alignments)) if !is_at_home => {
                let emitter = Emitter::new(scope);
                let copy = |&number| {
                    let value = emitter.value(number);
                    scope.register_with_result(&CopyOp::new(scope.ctx_mut(), value))
                };
                let copies: Vec<_> = defined.iter().map(copy).collect();
                state.copies.push(copies.clone());
                (copies, alignments)
            }
            _ => return defined.to_vec(),
        };
        let number = |(value, &alignment)| Index::variable(value, Facts::multiple_of(alignment));
        values.into_iter().zip(alignments).map(number).collect()
    }

    /// Lowers the variable's known alignments to `alignments`, so that a loop or a branch can write
    /// such numbers.
    pub fn allow(&self, scope: &Scope, alignments: &[usize]) -> Result<(), Conflict> {
        let held = self.alignments();
        let lowered: Vec<_> = (held.as_deref().unwrap_or(alignments).iter())
            .zip(alignments)
            .map(|(&held, &wanted)| held.min(wanted))
            .collect();
        self.check(scope, held.as_ref() != Some(&lowered))?;
        self.0.borrow_mut().alignments = Some(lowered);
        Ok(())
    }

    /// Changes the variable's representation, by applying `convert` to the numbers of every write
    /// so far.
    pub fn reshape(
        &self,
        scope: &Scope,
        alignments: Vec<usize>,
        convert: impl Fn(&Scope, &[Index]) -> Vec<Index>,
    ) -> Result<(), Conflict> {
        self.check(scope, true)?;
        let state = &mut *self.0.borrow_mut();
        for write in &mut state.writes {
            write.numbers = convert(&before(scope, write.place), &write.numbers);
        }
        state.alignments = Some(alignments);
        state.copies.clear();
        state.make_cells(scope);
        Ok(())
    }

    /// Stores `numbers` from inside a loop or a branch, after [`allow`](Self::allow).
    pub fn write(&self, scope: &Scope, numbers: Vec<Index>) {
        self.write_with_bounds(scope, numbers, 0);
    }

    /// Like [`write`](Self::write), where the first `count` numbers are the bounds of ranges.
    pub fn write_with_bounds(&self, scope: &Scope, numbers: Vec<Index>, count: usize) {
        let state = &mut *self.0.borrow_mut();
        if state.cells.is_none() {
            state.make_cells(scope);
        }
        store(scope, state.cells.iter().flatten(), &numbers);
        state.writes.push(Write::here(scope, numbers));
        let bounds = &state.cells.as_ref().expect("it has cells")[..count];
        Carried::checked(scope, |carried| carried.note_cells(bounds, true));
    }

    /// Checks what the latest write did to these `bounds`. If it narrows them in every iteration of
    /// a loop, the kernel is rejected with the error `mistake`.
    pub fn guard(&self, scope: &Scope, bounds: Range<usize>, mistake: &'static str) -> Change {
        let state = self.0.borrow();
        let written = &state.writes[state.writes.len() - 1].numbers[bounds.clone()];
        let assignment = Assignment {
            home: state.home(scope),
            cells: state.cells.as_ref().expect("a write makes cells")[bounds].to_vec(),
            values: written
                .iter()
                .filter_map(|it| Some(it.variable?.0))
                .collect(),
            mistake,
        };
        Carried::watch(scope, assignment, block(scope))
    }

    /// Checks that a loop or a branch may change the variable. If the change `breaks_reads`, no
    /// earlier read may execute again after the change.
    pub fn check(&self, scope: &Scope, breaks_reads: bool) -> Result<(), Conflict> {
        let state = self.0.borrow();
        let home = state.home(scope);
        // CubeCL attaches a loop or a branch to its parent only when it is complete. A block whose
        // parents do not yet reach the home block is therefore still open, and may execute again
        // after this change.
        let is_complete = |&reader: &Ptr<BasicBlock>| {
            let parent = |block: &Ptr<BasicBlock>| {
                let ctx = scope.ctx();
                block.deref(ctx).get_parent_block(ctx)
            };
            std::iter::successors(Some(reader), parent).any(|block| block == home)
        };
        if Rc::strong_count(&self.0) > 1 {
            Err(Conflict::Shared)
        } else if breaks_reads && !state.readers.iter().all(is_complete) {
            Err(Conflict::AlreadyRead)
        } else {
            Ok(())
        }
    }
}

impl State {
    fn home(&self, scope: &Scope) -> Ptr<BasicBlock> {
        let definition = self.writes[0].place.deref(scope.ctx());
        definition.get_parent_block().expect("it was registered")
    }

    /// Gives each number local memory, which all writes and reads so far then use.
    fn make_cells(&mut self, scope: &Scope) {
        let home = before(scope, self.writes[0].place);
        let cell = |number: &Index| {
            let of = match number.variable {
                Some((value, _)) => value.get_type(scope.ctx()),
                None => usize::__expand_as_type(scope),
            };
            home.create_local_mut(of, None)
        };
        let cells: Vec<_> = self.writes[0].numbers.iter().map(cell).collect();
        for write in &self.writes {
            store(&before(scope, write.place), &cells, &write.numbers);
        }
        for copies in self.copies.drain(..) {
            for (copy, &cell) in copies.into_iter().zip(&cells) {
                let copy = copy.defining_op().expect("a copy is an operation");
                let value = read_value(&before(scope, copy), cell);
                Operation::replace_operand(copy, scope.ctx(), 0, value);
            }
        }
        Carried::with(scope, |carried| carried.note_cells(&cells, false));
        self.cells = Some(cells);
    }
}

impl Write {
    fn here(scope: &Scope, numbers: Vec<Index>) -> Self {
        let place = scope.const_bool(true).defining_op();
        Write {
            place: place.expect("a constant is an operation"),
            numbers,
        }
    }
}

fn store<'a>(scope: &Scope, cells: impl IntoIterator<Item = &'a Value>, numbers: &[Index]) {
    let emitter = Emitter::new(scope);
    for (&cell, &number) in cells.into_iter().zip(numbers) {
        let value = emitter.value(number);
        scope.register(&StoreOp::new(scope.ctx_mut(), cell, value));
    }
}

/// A scope that emits just before `operation`.
pub(in crate::algebra) fn before(scope: &Scope, operation: Ptr<Operation>) -> Scope {
    scope.child(OpInserter::new_before_operation(operation))
}

pub(in crate::algebra) fn block(scope: &Scope) -> Ptr<BasicBlock> {
    let block = scope.inserter().get_insertion_block(scope.ctx());
    block.expect("a scope emits into a block")
}
