//! Lowers wavetile's own hardware instructions.

use cubecl::ir::AddressSpace;
use wavetile::isa::{HardwareOp, Operation};

use super::{Compiler, Lowered, Node};
use crate::{
    hardware::{WaveFn, lane_functions},
    lanes::{Reg, unary},
    matrix::{group::GroupProduct, matrix_multiply, spread_matrices},
    moves,
    program::{Action, CopyAction, WaveAction},
    scaled,
};

impl Compiler<'_> {
    pub(super) fn hardware(&mut self, node: &Node) -> Lowered {
        let instruction = node.typed::<HardwareOp>()?.instruction(self.ctx);
        let ins = node.args.concat();
        let wave = |function| Action::Wave(WaveAction::Hardware(function));
        Ok(match instruction.operation {
            Operation::Matrix(matrix) => {
                let action = wave(matrix_multiply(instruction.arch, matrix));
                self.code.emit(action, ins, matrix.accumulators())
            }
            Operation::ScaledMatrix(matrix) => {
                let action = wave(scaled::matrix_multiply(matrix));
                self.code
                    .emit(action, ins, matrix.unscaled().accumulators())
            }
            Operation::LoadMatrices { count, transposed } => {
                let row = self.load(&self.pointer(node, 0)?)?;
                self.code
                    .emit(wave(spread_matrices(transposed)), row, count)
            }
            Operation::LoadTransposed { bits } => {
                let row = self.load(&self.pointer(node, 0)?)?;
                self.code.emit(wave(moves::transpose(bits)), row, 2)
            }
            Operation::MoveLanes(how) => (moves::sources(how)?.into_iter())
                .flat_map(|it| self.code.emit(Action::MoveLanes(it.into()), ins.clone(), 1))
                .collect(),
            Operation::StartGroupMatrix(group) => {
                let start = Action::StartProduct(Box::new(GroupProduct::new(group)));
                self.code.emit(start, ins, group.accumulators())
            }
            Operation::FinishGroupMatrix(_) => {
                self.tell_checker(Action::FinishProducts, vec![]);
                ins
            }
            Operation::FenceLds => {
                self.tell_checker(Action::FenceLds, vec![]);
                Vec::new()
            }
            Operation::KeepOrder
            | Operation::PrefetchMap
            | Operation::AwaitLds
            | Operation::Schedule { .. }
            | Operation::AwaitLoads { outstanding: None } => Vec::new(),
            Operation::BufferLoad { bytes } => self.buffer_load(node, bytes)?,
            Operation::BufferStore { bytes } => self.buffer_store(node, bytes)?,
            Operation::DirectLoad => {
                self.direct_load(node, instruction.arch.info().usual_wave_size)?
            }
            Operation::LoadLds { .. } => self.load(&self.pointer(node, 0)?)?,
            Operation::Opaque => ins,
            Operation::FirstLane => vec![self.first_lane(ins[0])],
            Operation::SyncLds => self.code.emit(Action::LdsBarrier, ins, 0),
            Operation::Overfetch => {
                self.overfetches = true;
                Vec::new()
            }
            Operation::UseBytes => {
                self.overfetches = false;
                let is_lds = self.pointer(node, 0)?.space == AddressSpace::Shared;
                self.tell_checker(Action::UseBytes { is_lds }, ins);
                Vec::new()
            }
            Operation::AwaitTurn | Operation::PassTurn => {
                let begins = instruction.operation == Operation::AwaitTurn;
                self.tell_checker(Action::Turn { begins }, vec![]);
                Vec::new()
            }
            Operation::Scatter => {
                self.tell_checker(Action::Scatter, ins);
                Vec::new()
            }
            Operation::LoadPart => self.load_part(node)?,
            Operation::StorePart => self.store_part(node)?,
            Operation::AddFloats { .. } => self.add_floats(node)?,
            Operation::StartCopy { .. } => self.start_copy(node)?,
            Operation::CommitCopies => self.code.emit(Action::Copy(CopyAction::Commit), ins, 0),
            Operation::AwaitCopies { pending }
            | Operation::AwaitLoads {
                outstanding: Some(pending),
            } => self
                .code
                .emit(Action::Copy(CopyAction::Await { pending }), ins, 0),
            operation => match lane_functions(instruction) {
                functions if functions.is_empty() => self.team(node, operation)?,
                functions => (functions.into_iter())
                    .flat_map(|function| self.code.compute(function, &ins))
                    .collect(),
            },
        })
    }

    /// Reads the source now, and leaves junk in the destination until the copy is awaited.
    fn start_copy(&mut self, node: &Node) -> Lowered {
        let (to, from) = (self.pointer(node, 0)?, self.pointer(node, 1)?);
        let bytes = node.args[2][0];
        let reads = self.code.compute(unary(|bytes: u32| bytes > 0), &[bytes]);
        let start = self.code.begin_if(reads[0]);
        let words = self.load_prefix(&from, bytes)?;
        self.code.end(start);

        let words = self.zeroed_unless(bytes, &words);
        self.send(&to, words)
    }

    /// The first lane's `value`, in every lane.
    pub(super) fn first_lane(&mut self, value: Reg) -> Reg {
        let spread: WaveFn = Box::new(|ins, outs| outs[0].fill(ins[0][0]));
        let action = Action::Wave(WaveAction::Hardware(spread));
        self.code.emit(action, vec![value], 1)[0]
    }
}
