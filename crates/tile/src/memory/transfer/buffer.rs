//! Global memory through one of AMD's buffer resources, where an edge needs no branch.
//!
//! An access has a scalar offset, which is the window's origin, and a vector offset, which is the
//! lane's way from there. So a loop that moves the window computes nothing for each lane. A lane
//! that is outside the view passes a vector offset past the bound, and the hardware skips it.

use cubecl::{ir::ContextExt, prelude::*};
use pliron::value::Value;
use wavetile_layout::atom::OUT_OF_RANGE;

use super::{Run, Transfer};
use crate::algebra::{
    arch::{self, Operation, op},
    emit::{
        emitter::{Condition, Emitter},
        index::Index,
    },
    memory::{
        edge::Edges,
        space::{Space, access_type},
    },
};

/// The most bytes that a store with a scalar offset may have.
const WIDEST_STORE_WITH_SCALAR: usize = 8;

/// The buffer of one transfer.
pub(super) struct Buffer<'a> {
    transfer: &'a Transfer,
    /// It is 0 if the whole window is outside the view.
    bound: Index,
    /// The offset of the origin, unless the vector offsets include that.
    scalar: Option<Index>,
    /// The edges that may pass through the tile. The bound stands for the others.
    pub edges: Edges,
}

impl Transfer {
    /// Its buffer, if the chip has them, and the kernel's offsets are all under [`OUT_OF_RANGE`].
    pub(super) fn buffer(&self, emitter: &Emitter<'_>) -> Option<Buffer<'_>> {
        let Space::Global { bytes: mut bound } = self.memory.space else {
            return None;
        };
        arch::host_of(emitter.scope, Operation::BufferLoad { bytes: self.widest })?;
        // What all lanes read from one address is better loaded into scalar registers.
        let varies = self
            .placement
            .position(0)
            .iter()
            .any(|it| it.known().is_none());
        (varies && emitter.scope.ctx().address_type() == AddressType::U32).then_some(())?;

        let (mut edges, shape) = (self.edges, self.placement.distribution.shape());
        for (edge, length) in edges.iter_mut().zip(shape) {
            if let Some(edge) = edge.take_if(|it| !it.has_start() && it.end.alignment() >= length) {
                bound = emitter.select_index(emitter.less(0.into(), edge.end), bound, 0.into());
            }
        }
        // If any element is inside the view then the origin is, unless it may be negative.
        let has_origin = !self.origin.is_empty()
            && self.view.is_linear()
            && !edges.iter().flatten().any(|it| it.has_start());
        let origin = || emitter.min(self.view.locate(emitter, &self.origin).0, bound);
        Some(Buffer {
            transfer: self,
            bound,
            scalar: has_origin.then(origin),
            edges,
        })
    }
}

impl Buffer<'_> {
    /// The vector offset of `run`.
    pub fn offset(&self, emitter: &Emitter<'_>, run: &Run) -> Index {
        match self.scalar {
            Some(_) => self.offset_at(
                emitter,
                run,
                self.transfer.placement.position(run.registers[0]),
            ),
            None => run.offset,
        }
    }

    /// The vector offset of the element at `position` in the tile. The view must be regular, and
    /// if it is indexed, that element must have the same index as `run`.
    pub fn offset_at(&self, emitter: &Emitter<'_>, run: &Run, position: [Index; 2]) -> Index {
        let Transfer {
            view, placement, ..
        } = self.transfer;
        let from_origin = view.distance(emitter, position);
        match self.scalar {
            Some(_) => from_origin,
            None => {
                let own = view.distance(emitter, placement.position(run.registers[0]));
                emitter.add(emitter.sub(run.offset, own), from_origin)
            }
        }
    }

    /// The first four operands of an access of `width` bytes at `offset`, by the lanes that are `inside`.
    pub fn operands(
        &self,
        emitter: &Emitter<'_>,
        offset: Index,
        width: usize,
        inside: Condition,
    ) -> [Value; 4] {
        let of = access_type(emitter.scope, width);
        let start = self.transfer.memory.pointer(emitter, 0.into(), of);
        // Without a scalar offset, `offset` may be a negative number plus a constant. LLVM would make
        // that constant an immediate offset, and sources disagree on whether a sum that wraps is in
        // range. The minimum keeps the two together.
        let (scalar, offset) = match self.scalar {
            Some(scalar) => (scalar, offset),
            None => (0.into(), emitter.min(offset, OUT_OF_RANGE.into())),
        };
        let vector = emitter.select_index(inside, offset, OUT_OF_RANGE.into());
        let [bound, scalar, vector] = [self.bound, scalar, vector].map(|it| emitter.as_word(it));
        [start, bound, scalar, vector]
    }

    /// The words at `offset`, or zeros in a lane that is not `inside`.
    pub fn load(
        &self,
        emitter: &Emitter<'_>,
        offset: Index,
        bytes: usize,
        inside: Condition,
    ) -> Vec<Value> {
        let operands = self
            .operands(emitter, offset, bytes, inside)
            .map(Into::into);
        op::emit(emitter.scope, Operation::BufferLoad { bytes }, operands)
            .expect("there is a buffer only where the chip has them")
    }

    pub fn store(
        &self,
        emitter: &Emitter<'_>,
        offset: Index,
        bytes: usize,
        inside: Condition,
        words: &[Value],
    ) {
        // CDNA 3 and 4 read the data of a wide store late, so the next instruction must not write those
        // registers. Up to version 22, LLVM sees to that only if the store has no scalar offset.
        let operands = match self.scalar.filter(|_| bytes > WIDEST_STORE_WITH_SCALAR) {
            Some(origin) => {
                let scalar = Some(0.into());
                let offset = emitter.add(origin, offset);
                Buffer { scalar, ..*self }.operands(emitter, offset, bytes, inside)
            }
            None => self.operands(emitter, offset, bytes, inside),
        };
        let operands = operands.iter().chain(words).map(|&it| it.into());
        op::emit(emitter.scope, Operation::BufferStore { bytes }, operands);
    }
}
