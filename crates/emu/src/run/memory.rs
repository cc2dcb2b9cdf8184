//! Loads, stores and atomics: each is located, then checked, then carried out.

use std::{array, mem::take};

use super::{RawBytes, workgroup::Workgroup};
use crate::{
    Access, AccessKind, Fault, WaveAccess,
    check::Part,
    lanes::{Reg, Row, get, set},
    program::{MemoryAction, MemoryOperation, POINTER_ROWS},
};

/// Where one active thread's access falls. It is in bounds and aligned.
#[derive(Clone, Copy, Default)]
pub(super) struct Place {
    pub thread: usize,
    pub region: usize,
    /// Counted from the start of the buffer, or of all the LDS.
    pub offset: usize,
}

/// Moves `N` registers of each thread, of `UNIT` bytes each, that lie `skip` bytes into its access.
#[inline(never)]
fn move_rows<const UNIT: usize, const N: usize>(
    (memory, places): (RawBytes, &[Place]),
    (rows, regs): (&mut [Row], &[Reg]),
    skip: usize,
    is_load: bool,
) {
    // If all rows have one known length, a single bounds check serves them all.
    let threads = rows[regs[0]].len();
    if is_load {
        let mut taken: [Row; N] = array::from_fn(|i| take(&mut rows[regs[i]]));
        let values = taken.each_mut().map(|row| &mut row[..threads]);
        for &Place { thread, offset, .. } in places {
            memory.load::<UNIT, N>(offset + skip, |i, value| values[i][thread] = value);
        }
        for (&reg, row) in regs.iter().zip(taken) {
            rows[reg] = row;
        }
    } else {
        let values: [&[u32]; N] = array::from_fn(|i| &rows[regs[i]][..threads]);
        for &Place { thread, offset, .. } in places {
            memory.store::<UNIT, N>(offset + skip, |i| values[i][thread]);
        }
    }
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
        let prefix = matches!(action.operation, MemoryOperation::LoadPrefix).then(|| operands[0]);
        let is_one_region = self.locate(action, pointer, prefix)?;
        let (settings, kind) = (self.grid.settings, action.operation.kind());
        match action.is_lds {
            _ if action.overfetches => {}
            true => self.check_lds(action.bytes, action.part, kind),
            false if settings.checker => self.check_global(action.bytes, action.part, prefix, kind),
            false => {}
        }
        let is_traced = match action.is_lds {
            true => settings.lds_trace,
            false => settings.global_trace,
        };
        if is_traced && self.index == 0 {
            self.trace(instruction, action);
        }
        let places = take(&mut self.places);
        if is_one_region {
            self.transfer(action, &places, operands, outs);
        } else {
            for places in places.chunk_by(|a, b| a.region == b.region) {
                self.transfer(action, places, operands, outs);
            }
        }
        self.places = places;
        Ok(())
    }

    pub(super) fn access(&self, thread: usize, kind: AccessKind) -> Access {
        let thread = self.thread(thread);
        Access { thread, kind }
    }

    /// Fills `places`. Returns whether they all lie in one region, as they nearly always do.
    /// A `prefix` holds how many bytes of its access each thread touches.
    #[inline(never)]
    fn locate(
        &mut self,
        action: MemoryAction,
        pointer: &[Reg],
        prefix: Option<Reg>,
    ) -> Result<bool, Fault> {
        let mask = self.masks.words();
        let threads = mask.len();
        let row = |index: usize| &self.rows[pointer[index]][..threads];
        let (regions, low, high) = (row(0), row(1), row(2));
        let mut places = take(&mut self.places);
        places.resize(threads, Place::default());
        let (slots, mut count, mut stretches) = (&mut places[..], 0, 0);
        let (prefix, alignment) = (
            prefix.map(|reg| &self.rows[reg][..threads]),
            action.alignment as u64,
        );
        let (mut region, mut origin, mut size) = (usize::MAX, 0, 0);
        for thread in 0..threads {
            if mask[thread] == 0 {
                continue;
            }
            if regions[thread] as usize != region {
                region = regions[thread] as usize;
                (origin, size) = self.extent(region, action.is_lds)?;
                stretches += 1;
            }
            let offset = u64::from(low[thread]) | u64::from(high[thread]) << 32;
            let excess = offset.wrapping_add(origin as u64) & (alignment - 1);
            let bytes = prefix.map_or(action.bytes, |row| action.bytes.min(row[thread] as usize));
            if offset
                .checked_add(bytes as u64)
                .is_none_or(|end| end > size)
                || excess != 0
            {
                let (access, needs) =
                    ((thread, action.operation.kind()), [bytes, action.alignment]);
                return Err(self.bad_address(access, region, needs, [offset, size, excess]));
            }
            let offset = offset as usize + if action.is_lds { origin } else { 0 };
            slots[count] = Place {
                thread,
                region,
                offset,
            };
            count += 1;
        }
        places.truncate(count);
        self.places = places;
        Ok(stretches == 1)
    }

    /// Where a region starts in its allocation or in LDS, and its size.
    #[cold]
    fn extent(&self, region: usize, is_lds: bool) -> Result<(usize, u64), Fault> {
        match (
            self.grid.buffers.get(region),
            self.grid.program.regions.get(region),
        ) {
            (Some(buffer), _) if !is_lds => Ok((buffer.origin, buffer.bytes.len() as u64)),
            (None, Some(region)) if is_lds => Ok((region.lds.start, region.lds.len() as u64)),
            _ => Err(Fault::unsupported("an access through an undefined pointer")),
        }
    }

    /// The address of `thread`'s pointer to LDS. Fails unless `bytes` bytes there are in bounds and
    /// aligned.
    pub(super) fn locate_in_lds(
        &self,
        pointer: &[Reg],
        thread: usize,
        needs @ [bytes, alignment]: [usize; 2],
        kind: AccessKind,
    ) -> Result<Place, Fault> {
        let region = self.rows[pointer[0]][thread] as usize;
        let (origin, size) = self.extent(region, true)?;
        let offset = get(&self.rows, &pointer[1..POINTER_ROWS], thread);
        let excess = offset.wrapping_add(origin as u64) % alignment as u64;
        if offset.saturating_add(bytes as u64) > size || excess != 0 {
            return Err(self.bad_address((thread, kind), region, needs, [offset, size, excess]));
        }
        Ok(Place {
            thread,
            region,
            offset: origin + offset as usize,
        })
    }

    #[cold]
    pub(super) fn bad_address(
        &self,
        (thread, kind): (usize, AccessKind),
        region: usize,
        [bytes, alignment]: [usize; 2],
        [offset, size, excess]: [u64; 3],
    ) -> Fault {
        let memory = self.grid.program.regions[region].memory.clone();
        let bytes = offset..offset.saturating_add(bytes as u64);
        let access = self.access(thread, kind);
        if bytes.end > size {
            return Fault::OutOfBounds {
                memory,
                bytes,
                size,
                access,
            };
        }
        Fault::Misaligned {
            memory,
            bytes,
            alignment: alignment as u64,
            excess,
            access,
        }
    }

    /// Carries out the accesses at `places`, which lie in one region.
    fn transfer(&mut self, action: MemoryAction, places: &[Place], operands: &[Reg], outs: &[Reg]) {
        let memory = match action.is_lds {
            true => RawBytes::of(&self.lds),
            false => self.grid.buffers[places[0].region].bytes,
        };
        let rows = &mut self.rows[..];
        let (regs, is_load) = match action.operation {
            MemoryOperation::Load => (outs, true),
            MemoryOperation::Store if action.part == Part::Whole => (operands, false),
            MemoryOperation::Store => {
                let mask = action.part.mask();
                for &Place { thread, offset, .. } in places {
                    let bits = u64::from(rows[operands[0]][thread] & mask);
                    memory.update(offset, 1, |old| old & !u64::from(mask) | bits);
                }
                return;
            }
            MemoryOperation::LoadPrefix => {
                for &Place { thread, offset, .. } in places {
                    let bytes = rows[operands[0]][thread] as usize;
                    for (first, &reg) in (0..).step_by(4).zip(outs) {
                        let mut word = 0;
                        match bytes.saturating_sub(first) {
                            4.. => memory.load::<4, 1>(offset + first, |_, value| word = value),
                            rest => (0..rest).for_each(|byte| {
                                memory.load::<1, 1>(offset + first + byte, |_, value| {
                                    word |= value << (8 * byte)
                                });
                            }),
                        }
                        rows[reg][thread] = word;
                    }
                }
                return;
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
                return;
            }
        };
        let together = if action.unit == 4 {
            1 << (regs.len() | 4).trailing_zeros()
        } else {
            1
        };
        let mover = match (action.unit, together) {
            (1, _) => move_rows::<1, 1>,
            (2, _) => move_rows::<2, 1>,
            (_, 1) => move_rows::<4, 1>,
            (_, 2) => move_rows::<4, 2>,
            _ => move_rows::<4, 4>,
        };
        for (part, regs) in regs.chunks(together).enumerate() {
            mover(
                (memory, places),
                (rows, regs),
                part * together * action.unit,
                is_load,
            );
        }
    }

    fn trace(&mut self, instruction: usize, action: MemoryAction) {
        let wave_size = self.grid.settings.wave_size;
        let trace = match action.is_lds {
            true => &mut self.outcome.lds_trace,
            false => &mut self.outcome.global_trace,
        };
        for places in self
            .places
            .chunk_by(|a, b| a.thread / wave_size == b.thread / wave_size)
        {
            let mut addresses = vec![None; wave_size];
            for place in places {
                let origin = self
                    .grid
                    .buffers
                    .get(place.region)
                    .map_or(0, |it| it.origin);
                addresses[place.thread % wave_size] = Some(origin + place.offset);
            }
            let wave = places[0].thread / wave_size;
            trace.push(WaveAccess {
                instruction,
                wave,
                kind: action.operation.kind(),
                width: action.bytes,
                addresses,
            });
        }
    }
}
