//! Tensor copies between global memory and LDS.
//!
//! The emulator moves the bytes as soon as a copy starts. The checker treats them as in flight
//! until the copy is awaited.

use std::ops::Range;

use super::{
    RawBytes,
    barriers::Caller,
    memory::Place,
    tensor_map::{TensorMap, VECTOR},
    workgroup::Workgroup,
};
use crate::{AccessKind, Fault, check::Part, hardware::swizzle, lanes::Reg, program::POINTER_ROWS};

/// The alignment of a box in LDS.
const ALIGNMENT: usize = 128;

/// One copy, which is in bounds at both ends.
pub(super) struct BoxCopy<'a> {
    map: &'a TensorMap,
    tensor: RawBytes<'a>,
    pub lds: Place,
    /// The bytes of a line that lie in the tensor.
    inside: Range<usize>,
    /// Each line that has such bytes, with the offset of its first such byte in the tensor.
    lines: Vec<(usize, usize)>,
}

impl BoxCopy<'_> {
    /// Moves the elements that lie in the tensor, to LDS if `loads` and otherwise from it.
    fn transfer(&self, lds: RawBytes, loads: bool) {
        for &(line, start) in &self.lines {
            for byte in self.inside.clone().step_by(VECTOR) {
                let address = self.lds.offset + line * self.map.line_bytes() + byte;
                let in_lds = (lds, swizzle(address, self.map.swizzle));
                let in_tensor = (self.tensor, start + byte - self.inside.start);
                let [(from, source), (to, target)] = match loads {
                    true => [in_tensor, in_lds],
                    false => [in_lds, in_tensor],
                };
                match self.inside.end - byte {
                    VECTOR.. => from
                        .load::<4, 4>(source, |i, word| to.store::<4, 1>(target + 4 * i, |_| word)),
                    rest => (0..rest).for_each(|i| {
                        from.load::<1, 1>(source + i, |_, it| to.store::<1, 1>(target + i, |_| it))
                    }),
                }
            }
        }
    }
}

impl<'a> Workgroup<'a> {
    /// Checks a thread's copy as an access of this `kind` to the tensor of argument `number`.
    pub(super) fn locate_box(
        &mut self,
        (thread, kind): (usize, AccessKind),
        number: usize,
        pointer: &[Reg],
        coordinates: &[Reg],
    ) -> Result<BoxCopy<'a>, Fault> {
        let (grid, stores) = (self.grid, kind == AccessKind::Write);
        let (buffer, memory) = (&grid.buffers[number], &grid.program.regions[number].memory);
        let missing = || Fault::unsupported("a buffer in place of a tensor map");
        let map = buffer.map.as_ref().ok_or_else(missing)?;
        let corner = Vec::from_iter(coordinates.iter().map(|&it| self.rows[it][thread] as i32));
        let reason = if corner.len() != map.rank() {
            Some("it needs one for each axis of the tensor")
        } else if i64::from(corner[0]) * map.element_bytes as i64 % VECTOR as i64 != 0 {
            Some("the first must be a multiple of 16 bytes")
        } else if stores && corner.iter().any(|&it| it < 0) {
            Some("a store cannot have a negative one")
        } else {
            None
        };
        if let Some(reason) = reason {
            return Err(Fault::BoxCoordinates {
                memory: memory.clone(),
                thread: self.thread(thread),
                coordinates: corner,
                reason,
            });
        }
        let in_lds = if stores {
            AccessKind::Read
        } else {
            AccessKind::Write
        };
        let lds = self.locate_in_lds(pointer, thread, [map.box_bytes(), ALIGNMENT], in_lds)?;
        let (inside, lines) = map.lines(&corner);
        let (bytes, size) = (inside.len(), buffer.bytes.len());
        if let Some(&(_, start)) = lines.iter().find(|it| it.1.saturating_add(bytes) > size) {
            let at = [start as u64, size as u64, 0];
            return Err(self.bad_address((thread, kind), number, [bytes, VECTOR], at));
        }
        if grid.settings.checker {
            self.places.clear();
            self.places.extend(lines.iter().map(|&(_, offset)| Place {
                thread,
                region: number,
                offset,
            }));
            // No wait tells a thread that its stores have reached the tensor.
            self.clock.outlasts_kernel = stores;
            self.check_global(bytes, Part::Whole, None, kind);
            self.clock.outlasts_kernel = false;
        }
        Ok(BoxCopy {
            map,
            tensor: buffer.bytes,
            lds,
            inside,
            lines,
        })
    }

    /// Receives a copy from any workgroup of the cluster. Returns whether the copy ended a phase.
    pub(super) fn receive_box(
        &mut self,
        copy: &BoxCopy<'_>,
        barrier: Place,
        caller: &Caller,
    ) -> Result<bool, Fault> {
        let (lds, bytes) = (RawBytes::of(&self.lds), copy.map.box_bytes());
        if copy.inside.len() * copy.lines.len() < bytes {
            for offset in (copy.lds.offset..).step_by(VECTOR).take(bytes / VECTOR) {
                lds.store::<4, 4>(offset, |_| 0);
            }
        }
        copy.transfer(lds, true);
        let number = self.find_barrier(barrier, caller, true)?;
        let event = self.barriers[number].copy_by(caller);
        let is_ordered = self.check_refill(copy.lds, bytes, event, &caller.knows);
        Ok(self.count_copy(number, caller, bytes, is_ordered))
    }

    pub(super) fn store_boxes(&mut self, map: usize, ins: &[Reg]) -> Result<(), Fault> {
        let (pointer, coordinates) = (&ins[..POINTER_ROWS], &ins[2 * POINTER_ROWS..]);
        for thread in Vec::from_iter(self.masks.active()) {
            let copy = self.locate_box((thread, AccessKind::Write), map, pointer, coordinates)?;
            copy.transfer(RawBytes::of(&self.lds), false);
            self.check_stored_box(copy.lds, copy.map.box_bytes());
        }
        Ok(())
    }
}
