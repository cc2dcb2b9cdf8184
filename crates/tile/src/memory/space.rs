//! Global memory or LDS as bytes, accessed 1 to 16 at a time.

use cubecl::{
    ir::{
        dialect::{
            general::ReinterpretCastOp,
            memory::{IndexOp, LoadOp, StoreOp},
            vector::{CompositeInsertOp, VectorBroadcastOp},
        },
        types::{PointerType, VectorType},
    },
    prelude::*,
};
use pliron::{
    r#type::{TypeHandle, Typed},
    value::Value,
};

use crate::{
    Swizzle, WIDEST_ACCESS,
    algebra::{
        arch::{Operation, direct, op},
        emit::{emitter::Emitter, index::Index, words::WORD},
    },
};

#[derive(Clone, Copy, PartialEq)]
pub(in crate::algebra) enum Space {
    Global {
        bytes: Index,
    },
    /// `start` is added after the swizzle.
    Lds {
        start: Index,
        swizzle: Swizzle,
        /// See [`LdsLayout::as_operand`](crate::LdsLayout::as_operand).
        is_operand: bool,
    },
}

#[derive(Clone, Copy, PartialEq)]
pub(in crate::algebra) struct Memory {
    /// Points to an array of bytes that is aligned for the widest access.
    pub array: Value,
    pub space: Space,
}

impl Memory {
    /// If it is LDS, its array and where it starts there.
    pub fn lds_place(&self) -> Option<(Value, Index)> {
        match self.space {
            Space::Global { .. } => None,
            Space::Lds { start, .. } => Some((self.array, start)),
        }
    }

    /// The widest access that stays contiguous and aligned.
    pub fn widest(&self) -> usize {
        match self.space {
            Space::Global { .. } => WIDEST_ACCESS,
            Space::Lds { start, swizzle, .. } => WIDEST_ACCESS
                .min(swizzle.kept_bytes())
                .min(start.alignment()),
        }
    }

    /// Where the byte at a descriptor's `offset` lies in the array.
    pub fn address(&self, emitter: &Emitter<'_>, offset: Index) -> Index {
        let Space::Lds { start, swizzle, .. } = self.space else {
            return offset;
        };
        emitter.add(start, swizzled(emitter, swizzle, offset))
    }

    /// A pointer to a value of type `of` at `address`.
    pub fn pointer(&self, emitter: &Emitter<'_>, address: Index, of: TypeHandle) -> Value {
        let (scope, address) = (emitter.scope, emitter.value(address));
        let byte = IndexOp::maybe_checked(scope.ctx_mut(), self.array, address, false);
        let byte = scope.register_with_result(&byte);
        let pointer = byte.get_type(scope.ctx());
        let PointerType {
            inner,
            address_space,
        } = *pointer
            .deref(scope.ctx())
            .downcast_ref()
            .expect("indexing yields a pointer");
        if inner == of {
            return byte;
        }
        let pointer = PointerType::get(scope.ctx(), of, address_space).into();
        scope.register_with_result(&ReinterpretCastOp::new(scope.ctx_mut(), pointer, byte))
    }

    /// A pointer to the 16 bytes at `offset`, for an instruction that applies the swizzle in
    /// hardware.
    pub fn chunk_before_swizzle(&self, emitter: &Emitter<'_>, offset: Index) -> Value {
        let address = emitter.add(self.address(emitter, 0.into()), offset);
        self.pointer(emitter, address, access_type(emitter.scope, WIDEST_ACCESS))
    }

    /// One access of `width` bytes. Fewer than four fill the low bytes of one word.
    pub fn load(&self, emitter: &Emitter<'_>, address: Index, width: usize) -> Vec<Value> {
        let scope = emitter.scope;
        let pointer = self.pointer(emitter, address, access_type(scope, width));
        if self.lds_place().is_some() && direct::has_loads(scope) {
            let words = op::emit(scope, Operation::LoadLds { bytes: width }, [pointer.into()]);
            return words.expect("a chip with direct loads has it");
        }
        let value = scope.register_with_result(&LoadOp::new(scope.ctx_mut(), pointer));
        match width / WORD {
            0 | 1 => vec![cast_value(scope, value, u32::__expand_as_type(scope))],
            words => (0..words)
                .map(|word| scope.extract_field(value, word))
                .collect(),
        }
    }

    pub fn store(&self, emitter: &Emitter<'_>, address: Index, width: usize, words: &[Value]) {
        let scope = emitter.scope;
        let of = access_type(scope, width);
        let value = match words {
            [word] => cast_value(scope, *word, of),
            // CubeCL's LLVM back end cannot construct a vector in one step.
            _ => {
                let splat = VectorBroadcastOp::new(scope.ctx_mut(), of, words[0]);
                (1..words.len()).fold(scope.register_with_result(&splat), |vector, i| {
                    let insert = CompositeInsertOp::new(scope.ctx_mut(), vector, words[i], i);
                    scope.register_with_result(&insert)
                })
            }
        };
        let pointer = self.pointer(emitter, address, of);
        scope.register(&StoreOp::new(scope.ctx_mut(), pointer, value));
    }
}

/// Where `swizzle` takes the byte at `offset`.
pub(super) fn swizzled(emitter: &Emitter<'_>, swizzle: Swizzle, offset: Index) -> Index {
    if swizzle == Swizzle::NONE {
        return offset;
    }
    // The swizzle is linear, so a lane's accesses share the swizzled runtime part.
    let (varying, constant) = match offset.is_disjoint() {
        true => (offset.varying(), offset.constant),
        false => (Index::variable(emitter.value(offset), offset.facts()), 0),
    };
    let moved = swizzle
        .terms()
        .into_iter()
        .fold(varying, |moved, (mask, shift)| {
            // The AND comes after the shift, where it makes one instruction with the XOR.
            let shifted = emitter.shift(varying, shift);
            emitter.xor(moved, emitter.and(shifted, mask.rotate_left(shift as u32)))
        });
    emitter.xor(moved, swizzle.apply(constant).into())
}

pub(super) fn access_type(scope: &Scope, width: usize) -> TypeHandle {
    match width {
        1 => u8::__expand_as_type(scope),
        2 => u16::__expand_as_type(scope),
        WORD => u32::__expand_as_type(scope),
        _ => VectorType::get(scope.ctx(), u32::__expand_as_type(scope), width / WORD).into(),
    }
}
