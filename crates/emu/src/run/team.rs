//! A team: the threads of a workgroup that share one program counter, and their registers.

use std::mem::swap;

use super::{copies::Copies, masks::Masks, workgroup::Workgroup};
use crate::{
    Fault,
    check::Clock,
    lanes::Row,
    program::{Action, Program},
};

/// The threads in a warpgroup, which change their register count together.
const WARPGROUP: usize = 128;
/// The number of hardware barriers in a workgroup. Barrier 0 is for all its threads.
const BARRIERS: usize = 16;

/// While a team runs, its registers, masks, copies and clock are swapped into its workgroup. If
/// some waves of a kernel's team must wait for the others, those waves become a second `Team` with
/// the same barrier.
pub(super) struct Team<'a> {
    /// Its workgroup's rank in the cluster.
    pub rank: usize,
    /// The barrier that `sync_cube` uses. The threads that are in no team have 0.
    pub barrier: usize,
    /// Its next instruction.
    pub next: usize,
    rows: Vec<Row>,
    pub masks: Masks,
    copies: Copies,
    pub clock: Clock<'a>,
}

impl<'a> Team<'a> {
    /// Takes all the threads of a workgroup that is about to start.
    pub fn whole(workgroup: &mut Workgroup<'a>) -> Self {
        let mut team = Team {
            rank: workgroup.order.rank,
            barrier: 0,
            next: 0,
            rows: Vec::new(),
            masks: Masks::new(0),
            copies: Copies::default(),
            clock: workgroup.clock,
        };
        team.swap(workgroup);
        team
    }

    /// Swaps the team's state into its workgroup, or back out.
    pub fn swap(&mut self, workgroup: &mut Workgroup<'a>) {
        swap(&mut self.rows, &mut workgroup.rows);
        swap(&mut self.masks, &mut workgroup.masks);
        swap(&mut self.copies, &mut workgroup.copies);
        swap(&mut self.clock, &mut workgroup.clock);
    }
}

/// The instruction that closes the branch or loop that `here` is in, or else the end of the program.
fn end_of_block(program: &Program, here: usize) -> usize {
    let mut depth = 0;
    for (at, instruction) in program.instructions.iter().enumerate().skip(here) {
        match instruction.action {
            Action::Else { .. } | Action::End if depth == 0 => return at,
            Action::If { .. } | Action::Loop => depth += 1,
            Action::End => depth -= 1,
            _ => {}
        }
    }
    program.instructions.len()
}

/// The registers of a workgroup's threads, in a kernel that says how many they start with.
#[derive(Default)]
pub(super) struct Registers {
    /// For each warpgroup, the registers of each of its threads.
    held: Vec<usize>,
    /// The registers that have been released and not yet claimed.
    spare: usize,
}

impl Registers {
    pub fn new(program: &Program) -> Self {
        let groups = program.threads().div_ceil(WARPGROUP);
        let held = program.entry_registers.map(|count| vec![count; groups]);
        Registers {
            held: held.unwrap_or_default(),
            spare: 0,
        }
    }
}

impl<'a> Workgroup<'a> {
    pub(super) fn misuse(&self, reason: String) -> Fault {
        let thread = self.thread(self.masks.active().next().unwrap_or(0));
        Fault::Misuse { thread, reason }
    }

    /// The indices of the groups of `size` consecutive threads that are active, or `None` if any
    /// group is only partly active.
    fn whole_runs(&self, size: usize) -> Option<Vec<usize>> {
        let runs = self.masks.words().chunks(size).enumerate();
        let active = runs.filter(|(_, run)| run.iter().any(|&word| word != 0));
        let whole = |(number, run): (usize, &[u32])| {
            (run.len() == size && !run.contains(&0)).then_some(number)
        };
        active.map(whole).collect()
    }

    /// Checks that the active threads can be a team of `threads` threads, with this `barrier`.
    pub(super) fn check_team(&self, barrier: usize, threads: usize) -> Result<(), Fault> {
        let wave_size = self.grid.settings.wave_size;
        let active = self.masks.active().count();
        if active != threads || self.whole_runs(wave_size).is_none() {
            return Err(self.misuse(format!(
                "a team of {threads} threads must be entered by that many, in whole waves, and \
                 {active} did"
            )));
        }
        if !(1..BARRIERS).contains(&barrier) {
            let reason = format!(
                "a team's barrier is from 1 to {}, not {barrier}",
                BARRIERS - 1
            );
            return Err(self.misuse(reason));
        }
        Ok(())
    }

    /// Takes the `chosen` threads out of the running team, as a new one that starts at `next`.
    pub(super) fn split_team(&mut self, chosen: &[u32], barrier: usize, next: usize) -> Team<'a> {
        let masks = self.masks.split_off(chosen);
        // Rows end with the team's last thread, so that no work is done for those after it.
        let shorten = |row: &Row| Row::from(&row[..masks.words().len()]);
        Team {
            rank: self.order.rank,
            barrier,
            next,
            rows: self.rows.iter().map(shorten).collect(),
            masks,
            copies: self.copies.split_off(chosen),
            clock: self.clock,
        }
    }

    /// The instruction at which the running team continues, after some threads have left it at
    /// instruction `here`.
    pub(super) fn after_split(&self, here: usize) -> usize {
        if self.masks.active().next().is_some() {
            here
        } else if self.masks.members().contains(&u32::MAX) {
            end_of_block(self.grid.program, here)
        } else {
            self.grid.program.instructions.len()
        }
    }

    /// Gives the active threads `count` registers each. If they must wait for registers, returns
    /// the fault to report in case those registers never become free.
    pub(super) fn set_registers(
        &mut self,
        count: usize,
        grows: bool,
    ) -> Result<Option<Fault>, Fault> {
        // `ptxas` drops the instruction from a kernel whose registers have no bound.
        if self.registers.held.is_empty() {
            return Ok(None);
        }
        let reason = format!("whole groups of {WARPGROUP} threads must change registers together");
        let groups = self.whole_runs(WARPGROUP);
        let groups = groups.ok_or_else(|| self.misuse(reason))?;
        let Registers { held, spare } = &self.registers;
        let is_wrong_way = |&held: &usize| if grows { count < held } else { count > held };
        if let Some(held) = groups.iter().map(|&it| held[it]).find(is_wrong_way) {
            let change = if grows { "grow" } else { "shrink" };
            return Err(self.misuse(format!("{held} registers cannot {change} to {count}")));
        }
        if !count.is_multiple_of(8) || !(24..=256).contains(&count) {
            let reason = format!("registers are a multiple of 8 from 24 to 256, not {count}");
            return Err(self.misuse(reason));
        }
        let before = WARPGROUP * groups.iter().map(|&it| held[it]).sum::<usize>();
        let threads = WARPGROUP * groups.len();
        let Some(left) = (before + spare).checked_sub(count * threads) else {
            return Ok(Some(Fault::RegisterBudget {
                thread: self.thread(groups[0] * WARPGROUP),
                wanted: count,
                most: (before + spare) / threads,
            }));
        };
        self.registers.spare = left;
        for group in groups {
            self.registers.held[group] = count;
        }
        Ok(None)
    }
}
