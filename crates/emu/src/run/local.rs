//! Local arrays that are indexed at run time.

use super::workgroup::Workgroup;
use crate::{
    AccessKind, Fault, Memory,
    lanes::{Reg, get},
};

impl Workgroup<'_> {
    /// The `rows` registers of a local array that a thread's byte `offset` points at.
    fn locate_local<'r>(
        &self,
        array: &'r [Reg],
        (unit, rows): (usize, usize),
        offset: &[Reg],
        (thread, kind): (usize, AccessKind),
    ) -> Result<&'r [Reg], Fault> {
        let offset = get(&self.rows, offset, thread);
        let regs = array
            .get(offset as usize / unit..)
            .and_then(|rest| rest.get(..rows));
        regs.ok_or_else(|| Fault::OutOfBounds {
            memory: Memory::Local,
            bytes: offset..offset.saturating_add((rows * unit) as u64),
            size: (array.len() * unit) as u64,
            access: self.access(thread, kind),
        })
    }

    pub(super) fn read_local(
        &mut self,
        unit: usize,
        ins: &[Reg],
        outs: &[Reg],
    ) -> Result<(), Fault> {
        let (offset, array) = ins.split_at(2);
        for thread in self.masks.active() {
            let from = self.locate_local(
                array,
                (unit, outs.len()),
                offset,
                (thread, AccessKind::Read),
            )?;
            for (&to, &from) in outs.iter().zip(from) {
                self.rows[to][thread] = self.rows[from][thread];
            }
        }
        Ok(())
    }

    pub(super) fn write_local(
        &mut self,
        unit: usize,
        ins: &[Reg],
        array: &[Reg],
    ) -> Result<(), Fault> {
        let (offset, value) = ins.split_at(2);
        for thread in self.masks.active() {
            let to = self.locate_local(
                array,
                (unit, value.len()),
                offset,
                (thread, AccessKind::Write),
            )?;
            for (&to, &from) in to.iter().zip(value) {
                self.rows[to][thread] = self.rows[from][thread];
            }
        }
        Ok(())
    }
}
