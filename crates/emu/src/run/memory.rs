//! Loads, stores and atomics: each is located, then checked, then carried out.

use super::{RawBytes, relative, workgroup::Workgroup};
use crate::{
    Access, AccessKind, Fault, LdsAccess, Memory,
    check::{Claimer, LdsFault},
    lanes::{Reg, get, set},
    program::{MemoryAction, MemoryOperation, POINTER_ROWS},
};

/// Where one active thread's access falls. It is in bounds and aligned.
#[derive(Clone, Copy)]
pub(super) struct Place {
    pub thread: usize,
    region: usize,
    /// Counted from the start of the buffer, or of all the LDS.
    pub offset: usize,
}

impl Workgroup<'_> {
    pub(super) fn access_memory(
        &mut self,
        instruction: usize,
        action: MemoryAction,
        ins: &[Reg],
        outs: &[Reg],
    ) -> Result<(), Fault> {
        let (pointer, operands) = ins.split_at(POINTER_ROWS);
        self.locate(action, pointer)?;
        let (settings, kind) = (self.grid.settings, action.operation.kind());
        if action.is_lds {
            self.check_lds(action.bytes, kind);
            if settings.lds_trace && self.index == 0 {
                self.trace(instruction, action.bytes, kind);
            }
        } else if settings.checker && kind == AccessKind::Write {
            self.check_stores(action.bytes);
        }
        // With the unit a constant, each loop has one kind of access.
        match action.unit {
            1 => self.transfer::<1>(action, operands, outs),
            2 => self.transfer::<2>(action, operands, outs),
            _ => self.transfer::<4>(action, operands, outs),
        }
        Ok(())
    }

    fn access(&self, thread: usize, kind: AccessKind) -> Access {
        let thread = self.thread(thread);
        Access { thread, kind }
    }

    fn locate(&mut self, action: MemoryAction, pointer: &[Reg]) -> Result<(), Fault> {
        let (buffers, regions) = (self.grid.buffers, &self.grid.program.regions);
        let [region, low, high] = [0, 1, 2].map(|row| &self.rows[pointer[row]][..]);
        let (bytes, alignment) = (action.bytes as u64, action.alignment as u64);
        self.places.clear();
        for thread in self.masks.active() {
            let region = region[thread] as usize;
            let offset = u64::from(low[thread]) | u64::from(high[thread]) << 32;
            let (origin, size) = match (buffers.get(region), regions.get(region)) {
                (Some(buffer), _) if !action.is_lds => (buffer.origin, buffer.bytes.len() as u64),
                (None, Some(region)) if action.is_lds => {
                    (region.lds.start, region.lds.len() as u64)
                }
                _ => return Err(Fault::unsupported("an access through an undefined pointer")),
            };
            let end = offset.saturating_add(bytes);
            let excess = offset.wrapping_add(origin as u64) & (alignment - 1);
            if end > size || excess != 0 {
                let (memory, bytes) = (regions[region].memory.clone(), offset..end);
                let access = self.access(thread, action.operation.kind());
                return Err(match end > size {
                    true => Fault::OutOfBounds {
                        memory,
                        bytes,
                        size,
                        access,
                    },
                    false => Fault::Misaligned {
                        memory,
                        bytes,
                        alignment,
                        excess,
                        access,
                    },
                });
            }
            let offset = offset as usize + if action.is_lds { origin } else { 0 };
            self.places.push(Place {
                thread,
                region,
                offset,
            });
        }
        Ok(())
    }

    fn transfer<const UNIT: usize>(
        &mut self,
        action: MemoryAction,
        operands: &[Reg],
        outs: &[Reg],
    ) {
        let (lds, buffers, rows) = (RawBytes::of(&self.lds), self.grid.buffers, &mut self.rows);
        // Nearly always there is one stretch: every thread addresses the same region.
        for places in self.places.chunk_by(|a, b| a.region == b.region) {
            let memory = if action.is_lds {
                lds
            } else {
                buffers[places[0].region].bytes
            };
            match action.operation {
                MemoryOperation::Load => {
                    for (index, &reg) in outs.iter().enumerate() {
                        let row = &mut rows[reg][..];
                        for place in places {
                            row[place.thread] = memory.load(place.offset + index * UNIT, UNIT);
                        }
                    }
                }
                MemoryOperation::Store => {
                    for (index, &reg) in operands.iter().enumerate() {
                        let row = &rows[reg][..];
                        for place in places {
                            memory.store(place.offset + index * UNIT, UNIT, row[place.thread]);
                        }
                    }
                }
                atomic => {
                    for &Place { thread, offset, .. } in places {
                        let first = get(rows, &operands[..outs.len()], thread);
                        let last = get(rows, &operands[operands.len() - outs.len()..], thread);
                        let old = memory.update(offset, action.bytes, |old| match atomic {
                            MemoryOperation::Update(combine) => combine(old, first),
                            _ if old == first => last,
                            _ => old,
                        });
                        set(rows, outs, thread, old);
                    }
                }
            }
        }
    }

    pub(super) fn check_lds(&mut self, bytes: usize, kind: AccessKind) {
        let Some(shadow) = &mut self.lds_shadow else {
            return;
        };
        let who = |thread| self.grid.thread(self.index, thread);
        for place in &self.places {
            let touched = place.offset..place.offset + bytes;
            let Some((bytes, fault)) = shadow.access(touched, place.thread, kind) else {
                continue;
            };
            let region = &self.grid.program.regions[place.region];
            let (memory, bytes) = (region.memory.clone(), relative(bytes, region.lds.start));
            let thread = who(place.thread);
            self.outcome.findings.push(match fault {
                LdsFault::Unwritten => Fault::UnwrittenLds {
                    memory,
                    bytes,
                    thread,
                },
                LdsFault::Race {
                    thread: rival,
                    kind: rival_kind,
                } => Fault::LdsRace {
                    memory,
                    bytes,
                    first: Access {
                        thread: who(rival),
                        kind: rival_kind,
                    },
                    second: Access { thread, kind },
                },
            });
        }
    }

    fn check_stores(&mut self, bytes: usize) {
        let (grid, threads) = (self.grid, self.grid.program.threads() as u32);
        let who = |id: u32| grid.thread((id / threads).into(), (id % threads) as usize);
        let mut claimer = Claimer::default();
        for place in &self.places {
            let buffer = &grid.buffers[place.region];
            let me = self.index as u32 * threads + place.thread as u32;
            let start = buffer.origin + place.offset;
            let clash = claimer.claim(&self.owners[buffer.first_alias], start..start + bytes, me);
            if let Some((bytes, owner)) = clash
                && !grid.program.allows_overlapping_stores
            {
                self.outcome.findings.push(Fault::OverlappingStores {
                    memory: grid.program.regions[place.region].memory.clone(),
                    bytes: relative(bytes, buffer.origin),
                    first: who(owner.min(me)),
                    second: who(owner.max(me)),
                });
            }
        }
    }

    fn trace(&mut self, instruction: usize, width: usize, kind: AccessKind) {
        let wave_size = self.grid.settings.wave_size;
        for places in self
            .places
            .chunk_by(|a, b| a.thread / wave_size == b.thread / wave_size)
        {
            let mut addresses = vec![None; wave_size];
            for place in places {
                addresses[place.thread % wave_size] = Some(place.offset);
            }
            let wave = places[0].thread / wave_size;
            self.outcome.lds_trace.push(LdsAccess {
                instruction,
                wave,
                kind,
                width,
                addresses,
            });
        }
    }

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
