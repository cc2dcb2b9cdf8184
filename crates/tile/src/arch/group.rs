//! Hopper's `wgmma`, by which four waves multiply matrices that lie in LDS.

use cubecl::prelude::*;
use pliron::value::Value;

use super::{Operation, op};
use crate::Format;

/// Four `wgmma` in a row, by which a group of four waves adds the product of a 64 x 64 and a
/// 64 x N matrix of 16-bit elements to its accumulators.
///
/// An operand is blocks of 64 lines of 128 bytes, one block for every 64 of M or N. The 16-byte
/// vectors of a line are swizzled by the low three bits of its number. Wave `w` of the group sums
/// rows `16 w` on, as `mma.sync` 16x8 side by side would. These layouts were checked against
/// CUTLASS (`make_gmma_desc` in `mma_traits_sm90_gmma.hpp`).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct GroupInstruction {
    /// f16 or bf16, for both operands.
    pub format: Format,
    /// N: 64, 128 or 256.
    pub columns: usize,
    /// For A and for B, whether lines run along M or N, and not along K.
    pub transposed: [bool; 2],
}

impl GroupInstruction {
    /// The waves in a group.
    pub const WAVES: usize = 4;
    /// The lines in a block, and the elements in a line. It is also M and K.
    pub const SIDE: usize = 64;
    /// The bytes in a line.
    pub const LINE: usize = 2 * Self::SIDE;
    /// The bytes in a block.
    pub const BLOCK: usize = Self::SIDE * Self::LINE;
    /// The swizzle acts on addresses, so an operand starts at a multiple of its period.
    pub const ALIGNMENT: usize = 8 * Self::LINE;

    /// The accumulators that each lane holds.
    pub const fn accumulators(self) -> usize {
        self.columns / 2
    }

    /// A barrier, before which this instruction sees all that was written to LDS.
    pub(crate) fn barrier(scope: &Scope) {
        op::emit(scope, Operation::FenceLds, []);
        sync_cube::expand(scope);
    }

    /// Starts it on the operands at these pointers. Only [`Self::finish`] may take the result.
    pub(crate) fn start(self, scope: &Scope, pointers: [Value; 2], sums: &[Value]) -> Vec<Value> {
        emit(
            scope,
            Operation::StartGroupMatrix(self),
            &[&pointers[..], sums].concat(),
        )
    }

    /// Waits for it, and gives the sums.
    pub(crate) fn finish(self, scope: &Scope, started: &[Value]) -> Vec<Value> {
        emit(scope, Operation::FinishGroupMatrix(self), started)
    }
}

fn emit(scope: &Scope, operation: Operation, operands: &[Value]) -> Vec<Value> {
    op::emit(scope, operation, operands.iter().map(|&value| value.into())).unwrap_or_else(|| {
        super::build::refuse(
            scope,
            "this device has no `wgmma`; make the staging from its own plan",
        );
        operands[operands.len() - operation.results().0..].to_vec()
    })
}
