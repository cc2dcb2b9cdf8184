//! Makes `CUBE_DIM` and `ABSOLUTE_POS` count the consumers alone, in the code that only they run.
//!
//! CubeCL counts all the threads of the launch. A loop that strides by `CUBE_DIM` would then skip
//! the elements of the producers, which never reach it.

use std::rc::Rc;

use cubecl::{
    ir::{Builtin, OpInserter, dialect::general::ReadBuiltinOp, rewrite::visit_all_ops_of_type},
    prelude::*,
};
use pliron::{builtin::op_interfaces::OneResultInterface, op::Op, operation::Operation};

use super::{
    build::PerKernel,
    team::{Role, Split},
};

/// Rewrites the kernel's builtins when the last clone of this value is dropped. CubeCL has no hook
/// for the end of a kernel, but it drops the kernel's variables and parameters after it has
/// expanded the body.
///
/// This value keeps the kernel alive, so it must not be stored in the kernel's own state.
#[derive(Clone)]
pub(in crate::algebra) struct Recount(
    #[allow(dead_code, reason = "it acts when dropped")] Rc<Kernel>,
);

struct Kernel(Scope);

impl Recount {
    pub fn new(scope: &Scope) -> Self {
        Recount(Rc::new(Kernel(scope.child(OpInserter::default()))))
    }
}

/// The number of reads of builtins that come before the consumers' code.
#[derive(Default)]
struct Earlier(usize);

impl PerKernel for Earlier {}

/// Notes that only the consumers run the rest of the kernel.
pub(super) fn from_here(scope: &Scope) {
    let count = reads(scope).len();
    Earlier::with(scope, |it| it.0 = count);
}

/// The kernel's reads of builtins, in order.
fn reads(scope: &Scope) -> Vec<ReadBuiltinOp> {
    let (mut reads, kernel) = (Vec::new(), scope.state().entry_func.get_operation());
    visit_all_ops_of_type(scope.ctx(), &mut reads, kernel, |_, reads, read| {
        reads.push(read)
    });
    reads
}

impl Drop for Kernel {
    fn drop(&mut self) {
        let Kernel(scope) = self;
        let split = Split::of(scope);
        let (Some((_, consumers)), Role::Consumers, false) =
            (split.planned, split.role, std::thread::panicking())
        else {
            return;
        };
        let threads = consumers.threads() as u32;
        for read in reads(scope)
            .into_iter()
            .skip(Earlier::with(scope, |it| it.0))
        {
            let here = scope.child(OpInserter::new_before_operation(read.get_operation()));
            let builtin = read.builtin(scope.ctx()).0;
            let value = match builtin {
                Builtin::CubeDim | Builtin::CubeDimX => {
                    NativeExpand::<u32>::from(threads).value(&here)
                }
                Builtin::AbsolutePos => position::expand(&here, threads).value(&here),
                Builtin::AbsolutePosX => position_x::expand(&here, threads).value(&here),
                _ => continue,
            };
            let result = read.get_result(scope.ctx());
            result.replace_all_uses_with(scope.ctx(), &value);
            Operation::erase(read.get_operation(), scope.ctx_mut());
        }
    }
}

#[cube]
fn position(#[comptime] threads: u32) -> usize {
    CUBE_POS * threads as usize + UNIT_POS as usize
}

#[cube]
fn position_x(#[comptime] threads: u32) -> u32 {
    CUBE_POS_X * threads + UNIT_POS_X
}
