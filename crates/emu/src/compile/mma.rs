//! Lowers CubeCL's `MmaDefinition`, whose registers a kernel can see, to the chip's own instruction.

use cubecl::ir::{
    dialect::matrix::{ColIndexOp, MmaManualOp, RowIndexOp},
    prelude::{OperationPtrExt, Typed},
    types::{MatrixShape, matrix::MatrixIdent},
};
use wavetile::{Family, Format, isa::MatrixInstruction};

use super::{Compiler, Lowered, Node, cmma::operand_format};
use crate::{
    Fault,
    lanes::{JUNK, binary},
    matrix::{matrix_multiply, places},
    program::{Action, WaveAction},
    runtime::matrix_features,
};

impl Compiler<'_> {
    /// CubeCL checks the shapes of `cmma` against the device, but not those of an `MmaDefinition`.
    fn instruction(
        &self,
        node: &Node,
        shape: MatrixShape,
        format: Format,
    ) -> Result<MatrixInstruction, Fault> {
        let (arch, shape @ [m, n, k]) = (self.settings.arch, [shape.m, shape.n, shape.k]);
        let mut configs = matrix_features(self.settings).mma.into_iter();
        if !configs.any(|it| [it.m, it.n, it.k].map(|side| side as usize) == shape) {
            let reason = format!(
                "it has no `MmaDefinition` of {m}x{n}x{k}; `features.matmul.mma` lists those that it has"
            );
            return Err(Fault::NotOnChip { arch, reason });
        }
        MatrixInstruction::all(arch)
            .find(|it| (it.shape, it.formats) == (shape, [format; 2]))
            .ok_or_else(|| node.unsupported())
    }

    /// Stores A * B + C through the operation's last operand.
    pub(super) fn mma(&mut self, node: &Node) -> Lowered {
        let ctx = self.ctx;
        let format = |operand| operand_format(ctx, node.op.operand(ctx, operand).get_type(ctx));
        let format = match [format(0)?, format(1)?, format(2)?] {
            [Some(a), Some(b), None] if a == b => a,
            _ => return Err(node.unsupported()),
        };
        let instruction =
            self.instruction(node, node.typed::<MmaManualOp>()?.shape(ctx).0, format)?;
        let [a, b] = instruction.operand_words().map(|words| 2 * words);
        let needed = [a, b, instruction.accumulators()];
        let given = [0, 1, 2].map(|operand| node.args[operand].len());
        if given != needed {
            let message = format!(
                "a lane passes {needed:?} elements of A, B and C to this `MmaDefinition`, not {given:?}"
            );
            return Err(Fault::Invalid { message });
        }
        let join = || binary(|low: u32, high: u32| low | high << 16);
        let mut ins: Vec<_> = (node.args[..2].concat().chunks(2))
            .flat_map(|pair| self.code.compute(join(), pair))
            .collect();
        ins.extend(&node.args[2]);
        let multiply = WaveAction::Hardware(matrix_multiply(self.settings.arch, instruction));
        let sums = self.code.emit(Action::Wave(multiply), ins, needed[2]);
        self.store(&self.pointer(node, 3)?, &sums)
    }

    /// The row or the column of a lane's element.
    pub(super) fn mma_position(&mut self, node: &Node) -> Lowered {
        let ctx = self.ctx;
        let (axis, matrix) = match node.name {
            "matrix.row_index" => (0, node.typed::<RowIndexOp>()?.matrix_ty(ctx).0),
            _ => (1, node.typed::<ColIndexOp>()?.matrix_ty(ctx).0),
        };
        let matrix = *matrix.deref(ctx);
        // f16 and bf16 have the same layouts.
        let instruction = self.instruction(node, matrix.shape, Format::F16)?;
        let (ident, [a_words, b_words]) = (matrix.ident, instruction.operand_words());
        let elements = match ident {
            MatrixIdent::A => 2 * a_words,
            MatrixIdent::B => 2 * b_words,
            MatrixIdent::Accumulator => instruction.accumulators(),
        };
        let is_rdna4 = matches!(self.settings.arch.family(), Family::Rdna4 | Family::Gfx125);
        let coordinate = binary(move |lane: u32, element: u32| {
            let (lane, element) = (lane as usize, element as usize);
            // On RDNA 4, CubeCL numbers K so that each lane's elements are consecutive. The sums
            // are the same.
            let operand = |is_a| match is_rdna4 {
                true => [lane % 16, lane / 16 * elements + element],
                false => places::operand(instruction, is_a, lane, element),
            };
            match ident {
                _ if lane >= instruction.wave_size || element >= elements => JUNK,
                MatrixIdent::A => operand(true)[axis] as u32,
                MatrixIdent::B => operand(false)[1 - axis] as u32,
                MatrixIdent::Accumulator => {
                    places::accumulator(instruction, lane, element)[axis] as u32
                }
            }
        });
        Ok(self.code.compute(coordinate, &node.args.concat()))
    }
}
