//! Executes workgroups one after another, with all the threads of a team in lockstep.

use std::{
    mem::take,
    sync::atomic::{AtomicU64, Ordering, fence},
};

use super::{
    GlobalShadow, Grid, Outcome, barriers::Barrier, copies::Copies, masks::Masks, memory::Place,
    relative, team::Registers,
};
use crate::{
    AccessKind, Fault, Thread,
    check::{AsyncShadow, Clock, LdsShadow, Order, TeamShadow},
    lanes::{JUNK, Row, vectorised},
    program::{Action, Instruction, Preset},
};

pub(super) struct Workgroup<'a> {
    pub grid: &'a Grid<'a>,
    pub global: &'a GlobalShadow,
    pub clock: Clock<'a>,
    /// Its linear index in the grid, with x changing fastest.
    pub index: u64,
    pub rows: Vec<Row>,
    pub masks: Masks,
    pub lds: Vec<AtomicU64>,
    /// With the checker on, a kernel with teams uses the next field, and any other kernel uses this
    /// one.
    pub lds_shadow: Option<LdsShadow>,
    pub team_shadow: Option<TeamShadow>,
    /// Only for a kernel with asynchronous copies or products.
    pub async_shadow: Option<AsyncShadow>,
    /// The addresses of the current memory instruction.
    pub places: Vec<Place>,
    pub copies: Copies,
    /// These three matter only in a kernel with teams.
    pub order: Order,
    pub barriers: Vec<Barrier>,
    pub registers: Registers,
    /// Whether the consumers are in code that a GPU runs on one warpgroup at a time.
    is_in_turn: bool,
    /// How many operations its waves have executed.
    steps: u64,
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
    /// For the workgroups that have this `rank` in their clusters.
    pub fn new(grid: &'a Grid<'a>, global: &'a GlobalShadow, rank: usize) -> Self {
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
        let is_atomic = |it: &Action| matches!(it, Action::Memory(it) if it.is_lds && it.operation.kind() == AccessKind::Atomic);
        let waves = threads.div_ceil(settings.wave_size);
        let team_shadow = || TeamShadow::new(program.lds_bytes, waves, program.has(is_atomic));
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
            lds_shadow: (settings.checker && !program.has_teams).then(shadow),
            team_shadow: (settings.checker && program.has_teams).then(team_shadow),
            async_shadow: (settings.checker && (program.has_teams || program.has(is_asynchronous)))
                .then(|| AsyncShadow::new(program.lds_bytes, threads)),
            places: Vec::with_capacity(threads),
            copies: Copies::default(),
            order: Order::new([rank, program.cluster], threads, settings.wave_size),
            barriers: Vec::new(),
            registers: Registers::default(),
            is_in_turn: false,
            steps: 0,
            outcome: Outcome::default(),
        }
    }

    pub fn thread(&self, thread: usize) -> Thread {
        self.grid.thread(self.index, thread)
    }

    /// Resets the state to the start of the workgroup with this index in the grid.
    pub fn begin(&mut self, index: u64) {
        (self.index, self.steps, self.is_in_turn) = (index, 0, false);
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
        let (program, wave_size) = (self.grid.program, self.grid.settings.wave_size);
        if program.has_teams {
            self.masks.reunite();
            self.order = Order::new(
                [self.order.rank, program.cluster],
                program.threads(),
                wave_size,
            );
            self.registers = Registers::new(program);
            self.team_shadow
                .iter_mut()
                .for_each(TeamShadow::begin_workgroup);
        }
    }

    /// Reports what shows only when the whole cluster has ended.
    pub fn check_end(&mut self) {
        if self.grid.program.has_teams {
            self.check_end_of_teams();
        }
        if self.grid.settings.unread_lds {
            self.report_unread_lds();
        }
    }

    /// Runs from instruction `next` to the end, or to one that involves other teams. Returns where
    /// it stopped.
    pub fn execute(&mut self, mut next: usize) -> Result<usize, Fault> {
        let (program, settings) = (self.grid.program, self.grid.settings);
        let members = self.masks.members().chunks(settings.wave_size);
        let waves = members.filter(|wave| wave[0] != 0).count() as u64;
        while let Some(instruction) = program.instructions.get(next) {
            let Instruction { action, ins, outs } = instruction;
            let here = next;
            next += 1;
            self.steps += waves;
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
                Action::MoveLanes(ref sources) => self.move_lanes(sources, ins, outs[0]),
                Action::Wave(ref action) => self.across_lanes(action, ins, outs),
                Action::Barrier
                | Action::LdsBarrier
                | Action::Copy(_)
                | Action::FinishProducts
                | Action::FenceLds
                | Action::Team(_)
                    if self.grid.skipped == Some(here) => {}
                Action::Copy(action) => self.copy(action, ins),
                Action::Team(_) => return Ok(here),
                Action::Barrier if self.is_in_turn => {
                    let reason = "it waits at a barrier inside `in_turns`, where the other \
                                  warpgroups cannot come; move the barrier or the reduction out";
                    return Err(self.misuse(reason.into()));
                }
                Action::Barrier if program.has_teams => return Ok(here),
                Action::Barrier => self.barrier(),
                Action::LdsBarrier => self.lds_barrier(),
                Action::DeviceFence => self.clock.device_fence(),
                Action::StartProduct(ref product) => self.start_product(product, ins, outs)?,
                Action::FinishProducts => self.finish_products(),
                Action::FenceLds => self.fence_lds(),
                Action::UseBytes { is_lds: false } => self.check_used_bytes(ins),
                Action::UseBytes { is_lds: true } => self.check_used_lds(ins),
                Action::Scatter => self.check_scatter(ins),
                Action::Turn { begins } => self.check_turn(begins)?,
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
                Action::Repeat { start } if self.steps <= settings.step_limit => next = start,
                Action::Repeat { .. } => {
                    return Err(Fault::StepLimit {
                        workgroup: self.grid.position(self.index),
                        limit: settings.step_limit,
                    });
                }
                Action::End => self.masks.pop(),
            }
        }
        Ok(next)
    }

    pub fn barrier(&mut self) {
        // Workgroups on other cores may be waiting for this one's stores.
        fence(Ordering::SeqCst);
        if self.grid.settings.checker {
            self.clock.barrier();
        }
        self.lds_barrier();
    }

    fn lds_barrier(&mut self) {
        if !self.grid.settings.checker {
            return;
        }
        self.lds_shadow.iter_mut().for_each(LdsShadow::barrier);
        self.async_shadow.iter_mut().for_each(AsyncShadow::barrier);
        self.check_all_arrive();
    }

    fn check_turn(&mut self, begins: bool) -> Result<(), Fault> {
        // At the very start, one warpgroup passes the turn on without having held it.
        if begins || self.is_in_turn {
            self.check_all_arrive();
        }
        match std::mem::replace(&mut self.is_in_turn, begins) && begins {
            true => Err(self.misuse("`in_turns` is called before the last turn has ended".into())),
            false => Ok(()),
        }
    }

    /// Reports a barrier that only part of the workgroup or team has reached.
    fn check_all_arrive(&mut self) {
        let mut threads = self.masks.words().iter().zip(self.masks.members());
        if let Some(missing) = threads.position(|(active, member)| active != member)
            && let Some(arrived) = self.masks.active().next()
        {
            let (arrived, missing) = (self.thread(arrived), self.thread(missing));
            self.outcome
                .findings
                .push(Fault::PartialBarrier { arrived, missing });
        }
    }

    fn report_unread_lds(&mut self) {
        for region in &self.grid.program.regions {
            let mut unread = Vec::new();
            if let Some(shadow) = &self.lds_shadow {
                let stretches = shadow.unread(region.lds.clone());
                unread.extend(stretches.map(|(bytes, writer)| (bytes, self.thread(writer))));
            } else if let Some(shadow) = &self.team_shadow {
                let stretches = shadow.unread(region.lds.clone()).into_iter();
                unread.extend(stretches.map(|(bytes, write)| (bytes, self.doer(write))));
            }
            for (bytes, writer) in unread {
                self.report(Fault::UnreadLds {
                    memory: region.memory.clone(),
                    bytes: relative(bytes, region.lds.start),
                    writer,
                });
            }
        }
    }
}
