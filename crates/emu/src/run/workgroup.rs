//! Executes workgroups one after another, with all the threads of each in step.

use std::{
    mem::take,
    sync::atomic::{AtomicU64, Ordering, fence},
};

use super::{GlobalShadow, Grid, Outcome, copies::Copies, masks::Masks, memory::Place, relative};
use crate::{
    Fault, Thread,
    check::{AsyncShadow, Clock, LdsShadow},
    lanes::{JUNK, Row, vectorised},
    program::{Action, Instruction, Preset},
};

pub(super) struct Workgroup<'a> {
    pub grid: &'a Grid<'a>,
    pub global: &'a GlobalShadow,
    pub clock: Clock<'a>,
    /// Its place in the grid, with x changing fastest.
    pub index: u64,
    pub rows: Vec<Row>,
    pub masks: Masks,
    pub lds: Vec<AtomicU64>,
    pub lds_shadow: Option<LdsShadow>,
    /// Only for a kernel with asynchronous copies or products.
    pub async_shadow: Option<AsyncShadow>,
    /// The targets of the present memory instruction.
    pub places: Vec<Place>,
    pub copies: Copies,
    pub outcome: Outcome,
}

/// Up to four bytes of the launch's scalars and metadata, or junk past their end.
fn argument(arguments: &[u8], offset: usize, bytes: usize) -> u32 {
    let join = |bytes: &[u8]| {
        bytes
            .iter()
            .rev()
            .fold(0, |high, &low| high << 8 | u32::from(low))
    };
    arguments.get(offset..offset + bytes).map_or(JUNK, join)
}

impl<'a> Workgroup<'a> {
    pub fn new(grid: &'a Grid<'a>, global: &'a GlobalShadow) -> Self {
        let (program, settings) = (grid.program, grid.settings);
        let threads = program.threads();
        let mut rows = vec![Row::from(vec![JUNK; threads]); program.registers];
        for &(reg, preset) in &program.presets {
            let row = &mut rows[reg];
            match preset {
                Preset::Constant(word) => row.fill(word),
                Preset::Argument { offset, bytes } => {
                    row.fill(argument(grid.arguments, offset, bytes))
                }
                Preset::GridSize { axis } => row.fill(grid.size[axis]),
                Preset::Thread { step, count } => {
                    (0..)
                        .zip(row)
                        .for_each(|(thread, word)| *word = thread / step % count);
                }
                Preset::Workgroup { .. } => {}
            }
        }
        let is_asynchronous = |it: &Action| matches!(it, Action::Copy(_) | Action::StartProduct(_));
        let shadow = || LdsShadow::new(program.lds_bytes, settings.wave_size);
        Workgroup {
            grid,
            global,
            clock: Clock::new(threads as u32, settings.wave_size as u32, &global.released),
            index: 0,
            rows,
            masks: Masks::new(threads),
            lds: (0..program.lds_bytes.div_ceil(8))
                .map(|_| AtomicU64::new(0))
                .collect(),
            lds_shadow: settings.checker.then(shadow),
            async_shadow: (settings.checker && program.has(is_asynchronous))
                .then(|| AsyncShadow::new(program.lds_bytes, threads)),
            places: Vec::with_capacity(threads),
            copies: Copies::default(),
            outcome: Outcome::default(),
        }
    }

    pub fn thread(&self, thread: usize) -> Thread {
        self.grid.thread(self.index, thread)
    }

    /// Returns whether the workgroup reached its end.
    pub fn run(&mut self, index: u64) -> bool {
        self.index = index;
        let position = self.grid.position(index);
        for &(reg, preset) in &self.grid.program.presets {
            if let Preset::Workgroup { axis } = preset {
                self.rows[reg].fill(position[axis]);
            }
        }
        self.masks.reset();
        self.copies = Copies::default();
        self.lds
            .fill_with(|| AtomicU64::new(u64::from(JUNK) << 32 | u64::from(JUNK)));
        self.lds_shadow
            .iter_mut()
            .for_each(LdsShadow::begin_workgroup);
        if let Some(shadow) = &mut self.async_shadow {
            *shadow = AsyncShadow::new(self.grid.program.lds_bytes, self.grid.program.threads());
        }
        self.clock.begin_workgroup(index as u32);
        if let Err(fault) = self.execute() {
            self.outcome.findings.push(fault);
            return false;
        }
        if self.grid.settings.unread_lds {
            self.report_unread_lds();
        }
        true
    }

    fn execute(&mut self) -> Result<(), Fault> {
        let (program, settings) = (self.grid.program, self.grid.settings);
        let waves = program.threads().div_ceil(settings.wave_size) as u64;
        let (mut next, mut steps) = (0, 0u64);
        while let Some(instruction) = program.instructions.get(next) {
            let Instruction { action, ins, outs } = instruction;
            let here = next;
            next += 1;
            steps += waves;
            match *action {
                Action::Compute(ref function) => function.run(&mut self.rows, ins, outs),
                Action::Assign => {
                    let mut variable = take(&mut self.rows[outs[0]]);
                    let values = self.rows[ins[0]].iter().zip(self.masks.words());
                    vectorised(
                        #[inline(always)]
                        || {
                            for (old, (new, mask)) in variable.iter_mut().zip(values) {
                                *old = new & mask | *old & !mask;
                            }
                        },
                    );
                    self.rows[outs[0]] = variable;
                }
                Action::Metadata => {
                    for thread in self.masks.active() {
                        let offset = self.rows[ins[0]][thread] as usize;
                        self.rows[outs[0]][thread] = argument(self.grid.arguments, offset, 4);
                    }
                }
                Action::ReadLocal { unit } => self.read_local(unit, ins, outs)?,
                Action::WriteLocal { unit } => self.write_local(unit, ins, outs)?,
                Action::Memory(action) => self.access_memory(here, action, ins, outs)?,
                Action::Shuffle(kind) => self.shuffle(kind, ins, outs),
                Action::Wave(ref action) => self.across_lanes(action, ins, outs),
                Action::Barrier | Action::Copy(_) | Action::FinishProducts | Action::FenceLds
                    if self.grid.skipped == Some(here) => {}
                Action::Copy(action) => self.copy(action, ins),
                Action::Barrier => self.barrier(),
                Action::DeviceFence => self.clock.device_fence(),
                Action::StartProduct(ref product) => self.start_product(product, ins, outs)?,
                Action::FinishProducts => self.finish_products(),
                Action::FenceLds => self.fence_lds(),
                Action::UseBytes => self.check_used_bytes(ins),
                Action::Unreachable => {
                    let thread = self.thread(self.masks.active().next().unwrap_or(0));
                    return Err(Fault::Unreachable { thread });
                }
                Action::If { skip } | Action::While { skip } => {
                    if matches!(action, Action::If { .. }) {
                        self.masks.push();
                    }
                    if !self.masks.narrow(&self.rows[ins[0]]) {
                        next = skip;
                    }
                }
                Action::Else { skip } => {
                    if skip == next || !self.masks.invert() {
                        next = skip;
                    }
                }
                Action::Loop => self.masks.push(),
                Action::Repeat { start } if steps <= settings.step_limit => next = start,
                Action::Repeat { .. } => {
                    return Err(Fault::StepLimit {
                        workgroup: self.grid.position(self.index),
                        limit: settings.step_limit,
                    });
                }
                Action::End => self.masks.pop(),
            }
        }
        Ok(())
    }

    fn barrier(&mut self) {
        // Workgroups on other cores may be waiting for this one's stores.
        fence(Ordering::SeqCst);
        let Some(shadow) = &mut self.lds_shadow else {
            return;
        };
        shadow.barrier();
        self.clock.barrier();
        self.async_shadow.iter_mut().for_each(AsyncShadow::barrier);
        if let Some(missing) = self.masks.words().iter().position(|&word| word == 0)
            && let Some(arrived) = self.masks.active().next()
        {
            let (arrived, missing) = (self.thread(arrived), self.thread(missing));
            self.outcome
                .findings
                .push(Fault::PartialBarrier { arrived, missing });
        }
    }

    fn report_unread_lds(&mut self) {
        let Some(shadow) = &self.lds_shadow else {
            return;
        };
        for region in &self.grid.program.regions {
            for (bytes, writer) in shadow.unread(region.lds.clone()) {
                self.outcome.findings.push(Fault::UnreadLds {
                    memory: region.memory.clone(),
                    bytes: relative(bytes, region.lds.start),
                    writer: self.grid.thread(self.index, writer),
                });
            }
        }
    }
}
