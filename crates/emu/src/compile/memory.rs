//! Lowers variables, pointers, loads, stores and atomics.

use std::ops::Range;

use cubecl::ir::{
    AddressSpace,
    dialect::memory::{CopyOp, DeclareVariableOp},
    prelude::{OperationPtrExt, TypeHandle, Typed, Value},
    types::{ArrayType, PointerType},
};
use pliron::common_traits::Named;

use super::{
    Compiler, Lowered, Node,
    combine::combine,
    maths::stem,
    types::{Class, Layout, Scalar},
};
use crate::{
    Fault, Memory,
    check::Part,
    lanes::{Reg, binary, ternary, unary},
    program::{Action, MemoryAction, MemoryOperation, POINTER_ROWS, Region},
};

/// The widest access that a GPU makes, and so the strictest alignment.
const WIDEST_ACCESS: usize = 16;

/// CUDA's limit on a thread's local memory.
const MAX_LOCAL_BYTES: usize = 512 * 1024;

/// The region numbers of variables start here.
const FIRST_LOCAL: usize = 1 << 31;

/// A variable, held in registers.
pub(super) struct Local {
    regs: Vec<Reg>,
    unit: usize,
}

/// A pointer's registers, with what its type says.
#[derive(Clone)]
pub(super) struct Pointer {
    pub regs: Vec<Reg>,
    pub space: AddressSpace,
    pub pointee: TypeHandle,
}

impl Compiler<'_> {
    /// Returns a pointer to the start of the new region.
    pub(super) fn add_region(&mut self, memory: Memory, lds: Range<usize>) -> Vec<Reg> {
        let accessed = [false; 3];
        self.regions.push(Region {
            memory,
            lds,
            accessed,
            tensor_map: None,
        });
        self.start_of(self.regions.len() - 1)
    }

    fn start_of(&mut self, region: usize) -> Vec<Reg> {
        [region as u32, 0, 0]
            .map(|word| self.code.word(word))
            .to_vec()
    }

    /// Names a region after the first named slice of it.
    pub(super) fn note_name(&mut self, slice: &Node) {
        if slice.args[0].len() == POINTER_ROWS
            && let Some(given) = slice.op.result(self.ctx).given_name(self.ctx)
            && let Some(region) = self.code.value_of(&slice.args[0][..1])
            && let Some(region) = self.regions.get_mut(region as usize)
            && let Memory::Buffer { name, .. } | Memory::Lds { name, .. } = &mut region.memory
        {
            name.get_or_insert(given.to_string());
        }
    }

    fn pointer_type(&self, value: Value) -> Result<(AddressSpace, TypeHandle), Fault> {
        let ty = value.get_type(self.ctx).deref(self.ctx);
        let pointer = ty.downcast_ref::<PointerType>();
        let pointer = pointer.ok_or_else(|| Fault::unsupported("an access without a pointer"))?;
        Ok((pointer.address_space, pointer.inner))
    }

    pub(super) fn pointer(&self, node: &Node, operand: usize) -> Result<Pointer, Fault> {
        let (space, pointee) = self.pointer_type(node.op.operand(self.ctx, operand))?;
        let regs = node.args[operand].clone();
        Ok(Pointer {
            regs,
            space,
            pointee,
        })
    }

    /// The pointer, advanced by `index` times `bytes`. The offset saturates, so an overflow stays
    /// out of bounds.
    fn advance(&mut self, pointer: &[Reg], index: &[Reg], bytes: usize) -> Vec<Reg> {
        if bytes == 1 && self.code.value_of(&pointer[1..]) == Some(0) {
            let high = index.get(1).copied().unwrap_or(pointer[2]);
            return vec![pointer[0], index[0], high];
        }
        let bytes = bytes as u64;
        let function = match index.len() {
            1 => binary(move |at: u64, i: u32| at.saturating_add(u64::from(i).wrapping_mul(bytes))),
            _ => binary(move |at: u64, i: u64| at.saturating_add(i.saturating_mul(bytes))),
        };
        let offset = self
            .code
            .compute(function, &[&pointer[1..], index].concat());
        vec![pointer[0], offset[0], offset[1]]
    }

    pub(super) fn memory(&mut self, node: &Node) -> Lowered {
        match node.name {
            "memory.declare_variable" => self.declare(node),
            "memory.index" => {
                let (_, element) = self.pointer_type(node.op.result(self.ctx))?;
                let bytes = Layout::of(self.ctx, element)?.bytes();
                Ok(self.advance(&node.args[0], &node.args[1], bytes))
            }
            "memory.load" => self.load(&self.pointer(node, 0)?),
            "memory.store" => self.store(&self.pointer(node, 0)?, &node.args[1]),
            "memory.copy" => {
                let (mut from, mut to) = (self.pointer(node, 0)?, self.pointer(node, 1)?);
                let bytes = Layout::of(self.ctx, from.pointee)?.bytes();
                let one = [self.code.word(1)];
                for _ in 0..node.typed::<CopyOp>()?.len(self.ctx).0 {
                    let value = self.load(&from)?;
                    self.store(&to, &value)?;
                    from.regs = self.advance(&from.regs, &one, bytes);
                    to.regs = self.advance(&to.regs, &one, bytes);
                }
                Ok(Vec::new())
            }
            "plane.uniform_load" => {
                self.code.push(Action::Barrier, vec![], vec![]);
                self.load(&self.pointer(node, 0)?)
            }
            _ => Err(node.unsupported()),
        }
    }

    fn declare(&mut self, node: &Node) -> Lowered {
        let op = node.typed::<DeclareVariableOp>()?;
        let (space, ty) = self.pointer_type(node.op.result(self.ctx))?;
        let layout = Layout::of(self.ctx, ty)?;
        if space == AddressSpace::Shared {
            let is_lds = |region: &&Region| matches!(region.memory, Memory::Lds { .. });
            let index = self.regions.iter().filter(is_lds).count();
            let alignment = op.alignment(self.ctx).0.max(1);
            let start = self
                .lds_bytes
                .checked_next_multiple_of(alignment)
                .unwrap_or(usize::MAX);
            self.lds_bytes = start.saturating_add(layout.bytes());
            return Ok(self.add_region(Memory::Lds { index, name: None }, start..self.lds_bytes));
        }
        if layout.bytes() > MAX_LOCAL_BYTES {
            let bytes = layout.bytes();
            let what = format!("a local array of {bytes} bytes; the limit is {MAX_LOCAL_BYTES}");
            return Err(Fault::unsupported(what));
        }
        let initial = match op.initializer(self.ctx) {
            Some(attribute) => self.constant(&**attribute, layout)?,
            None => self.junk(layout),
        };
        let (regs, unit) = (self.code.fresh(layout.rows), layout.unit);
        self.code.assign(&regs, &initial);
        self.locals.push(Local { regs, unit });
        Ok(self.start_of(FIRST_LOCAL + self.locals.len() - 1))
    }

    /// The registers of the variable behind a pointer, and those that it points at if they are
    /// known before the kernel runs.
    fn local(
        &self,
        pointer: &Pointer,
        layout: Layout,
    ) -> Result<(&[Reg], Option<Vec<Reg>>), Fault> {
        let region = self.code.value_of(&pointer.regs[..1]);
        let local =
            region.and_then(|region| self.locals.get((region as usize).checked_sub(FIRST_LOCAL)?));
        let local =
            local.ok_or_else(|| Fault::unsupported("choosing a local array at run time"))?;
        if local.unit != layout.unit {
            return Err(Fault::unsupported(
                "viewing a local array with another element size",
            ));
        }
        let fixed = self.code.value_of(&pointer.regs[1..]).and_then(|offset| {
            let regs = local.regs.get(offset as usize / local.unit..)?;
            Some(regs.get(..layout.rows)?.to_vec())
        });
        Ok((&local.regs, fixed))
    }

    pub(super) fn load(&mut self, pointer: &Pointer) -> Lowered {
        let layout = Layout::of(self.ctx, pointer.pointee)?;
        if pointer.space != AddressSpace::Local {
            return self.access(MemoryOperation::Load, pointer, layout, &[], layout.rows);
        }
        Ok(match self.local(pointer, layout)? {
            (_, Some(fixed)) => self.code.read(&fixed),
            (all, None) => {
                let ins = [&pointer.regs[1..], all].concat();
                self.code
                    .emit(Action::ReadLocal { unit: layout.unit }, ins, layout.rows)
            }
        })
    }

    /// The first `bytes` behind a pointer to words in global memory, and then zeros.
    pub(super) fn load_prefix(&mut self, pointer: &Pointer, bytes: Reg) -> Lowered {
        let layout = Layout::of(self.ctx, pointer.pointee)?;
        self.access(
            MemoryOperation::LoadPrefix,
            pointer,
            layout,
            &[bytes],
            layout.rows,
        )
    }

    pub(super) fn store(&mut self, pointer: &Pointer, value: &[Reg]) -> Lowered {
        let layout = Layout::of(self.ctx, pointer.pointee)?;
        if value.len() != layout.rows {
            let message = "a stored value does not have its destination's type".to_owned();
            return Err(Fault::Invalid { message });
        }
        if pointer.space != AddressSpace::Local {
            return self.access(MemoryOperation::Store, pointer, layout, value, 0);
        }
        match self.local(pointer, layout)? {
            (_, Some(fixed)) => self.code.assign(&fixed, value),
            (all, None) => {
                let (ins, all) = ([&pointer.regs[1..], value].concat(), all.to_vec());
                self.code.forget(&all);
                self.code
                    .push(Action::WriteLocal { unit: layout.unit }, ins, all);
            }
        }
        Ok(Vec::new())
    }

    fn access(
        &mut self,
        operation: MemoryOperation,
        pointer: &Pointer,
        layout: Layout,
        operands: &[Reg],
        result_rows: usize,
    ) -> Lowered {
        let action = self.action(operation, pointer, layout)?;
        let ins = [&pointer.regs, operands].concat();
        Ok(self.code.emit(Action::Memory(action), ins, result_rows))
    }

    /// Describes an access, and notes it in each region that it may reach.
    fn action(
        &mut self,
        operation: MemoryOperation,
        pointer: &Pointer,
        layout: Layout,
    ) -> Result<MemoryAction, Fault> {
        // The pointer's region register identifies the buffer better than its type does, if that
        // register is constant.
        let region = self.code.value_of(&pointer.regs[..1]);
        for (index, buffer) in self.regions.iter_mut().enumerate() {
            let may_be =
                region.map_or(pointer.space != AddressSpace::Shared, |r| r == index as u64);
            buffer.accessed[operation.kind() as usize] |= may_be;
        }
        let element = pointer
            .pointee
            .deref(self.ctx)
            .downcast_ref::<ArrayType>()
            .map(|a| a.inner);
        let aligned = element.map_or(Ok(layout), |element| Layout::of(self.ctx, element))?;
        Ok(MemoryAction {
            operation,
            is_lds: pointer.space == AddressSpace::Shared,
            overfetches: self.overfetches,
            unit: layout.unit,
            bytes: layout.bytes(),
            part: Part::Whole,
            alignment: 1 << (aligned.bytes() | WIDEST_ACCESS).trailing_zeros(),
        })
    }

    /// An atomic addition of a vector, whose first element must be aligned for all of it.
    pub(super) fn add_floats(&mut self, node: &Node) -> Lowered {
        let (mut pointer, values) = (self.pointer(node, 0)?, node.args[1..].concat());
        let add = combine("add", Class::F32).expect("floats can be added");
        let (one, bytes) = ([self.code.word(1)], 4 * values.len() as u64);
        // A misaligned address is made odd, so that the usual check reports it.
        let checked = unary(move |at: u64| at | u64::from(!at.is_multiple_of(bytes)));
        let offset = self.code.compute(checked, &pointer.regs[1..]);
        pointer.regs.splice(1.., offset);
        for value in values {
            let word = Layout { rows: 1, unit: 4 };
            self.access(MemoryOperation::Update(add), &pointer, word, &[value], 1)?;
            pointer.regs = self.advance(&pointer.regs, &one, 4);
        }
        Ok(Vec::new())
    }

    /// Loads the nibbles of a word that a mask covers, and gives zeros for the others.
    pub(super) fn load_part(&mut self, node: &Node) -> Lowered {
        let mut word = self.code.word(0);
        for place in [0, 8, 16, 24] {
            for part in Part::ALL {
                let byte = self.access_part(node, (place, part), None)?[0];
                let joined = ternary(move |word: u32, byte: u32, mask: u32| {
                    if mask >> place & 0xff == part.mask() {
                        word | (byte << place & mask)
                    } else {
                        word
                    }
                });
                word = self.code.compute(joined, &[word, byte, node.args[1][0]])[0];
            }
        }
        Ok(vec![word])
    }

    /// Replaces the nibbles of a word that a mask covers. A GPU needs atomics for that, but to the
    /// checker it is a plain store to those nibbles.
    pub(super) fn store_part(&mut self, node: &Node) -> Lowered {
        for place in [0, 8, 16, 24] {
            let byte = unary(move |bits: u32| bits >> place & 0xff);
            let byte = self.code.compute(byte, &node.args[2])[0];
            for part in Part::ALL {
                self.access_part(node, (place, part), Some(byte))?;
            }
        }
        Ok(Vec::new())
    }

    /// Loads the byte at bit `place` of a masked word, or stores the `stored` byte there. Only the
    /// threads whose mask covers exactly that `part` of the byte make the access.
    fn access_part(
        &mut self,
        node: &Node,
        (place, part): (u32, Part),
        stored: Option<Reg>,
    ) -> Lowered {
        let (mut pointer, one) = (self.pointer(node, 0)?, [self.code.word(1)]);
        pointer.regs = self.advance(&pointer.regs, &one, place as usize / 8);
        let operation = stored.map_or(MemoryOperation::Load, |_| MemoryOperation::Store);
        let whole = self.action(operation, &pointer, Layout { rows: 1, unit: 1 })?;
        let action = Action::Memory(MemoryAction { part, ..whole });
        let covers = unary(move |mask: u32| mask >> place & 0xff == part.mask());
        let covers = self.code.compute(covers, &node.args[1])[0];
        let start = self.code.begin_if(covers);
        let ins = [&pointer.regs, stored.as_slice()].concat();
        let loaded = self.code.emit(action, ins, stored.is_none().into());
        self.code.end(start);
        Ok(loaded)
    }

    pub(super) fn atomic(&mut self, node: &Node) -> Lowered {
        let mut name = stem(node.name);
        if name == "atomic_uniform_load" {
            self.code.push(Action::Barrier, vec![], vec![]);
            name = "load".to_owned();
        }
        let mut pointer = self.pointer(node, 0)?;
        let scalar = Scalar::of(self.ctx, pointer.pointee)?;
        let rows = scalar.rows();
        if scalar.bytes() < 4 || pointer.space == AddressSpace::Local {
            let what = format!("`{}` on a local or on fewer than 32 bits", node.name);
            return Err(Fault::unsupported(what));
        }
        let operation = match combine(&name, scalar.class()) {
            _ if name == "compare_exchange_weak" => MemoryOperation::CompareExchange,
            Some(combine) => MemoryOperation::Update(combine),
            None => return Err(node.unsupported()),
        };
        let (mut old, one) = (Vec::new(), [self.code.word(1)]);
        for first in (0..Layout::of(self.ctx, pointer.pointee)?.rows).step_by(rows) {
            let operands = node.args[1..]
                .iter()
                .flat_map(|arg| &arg[first..first + rows]);
            let mut operands: Vec<Reg> = operands.copied().collect();
            if operands.is_empty() {
                operands = self.code.constant(0, rows);
            }
            old.extend(self.access(
                operation,
                &pointer,
                Layout { rows, unit: 4 },
                &operands,
                rows,
            )?);
            pointer.regs = self.advance(&pointer.regs, &one, scalar.bytes());
        }
        Ok(old)
    }
}
