//! Lowers CubeCL's `MmaDefinition`, whose registers a kernel can see, to the chip's own instruction.

use cubecl::ir::{
    dialect::matrix::{ColIndexOp, MmaManualOp, RowIndexOp},
    prelude::{OperationPtrExt, Typed},
    types::{MatrixShape, matrix::MatrixIdent},
};
use wavetile::{Format, isa::MatrixInstruction};

use super::{Compiler, Lowered, Node, cmma::operand_format};
use crate::{
    Fault,
    lanes::{JUNK, binary},
    matrix::matrix_multiply,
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

    /// Stores A B + C through the operation's last operand.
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
        let layout = match matrix.ident {
            MatrixIdent::A => instruction.a_layout(),
            MatrixIdent::B => instruction.b_layout(),
            MatrixIdent::Accumulator => instruction.accumulator_layout(),
        };
        let coordinate = binary(move |lane: u32, element: u32| {
            let (lane, element) = (lane as usize, element as usize);
            match lane < instruction.wave_size && element < layout.registers() {
                true => layout.position(0, lane, element)[axis] as u32,
                false => JUNK,
            }
        });
        Ok(self.code.compute(coordinate, &node.args.concat()))
    }
}
