//! Runs the workgroups of a cluster together. Their teams take turns, in a fixed order.
//!
//! A team runs until it has to wait, or until its copy ends a phase. So producers do not run ahead,
//! and a stage is still in the host's cache when it is read.

use super::{
    GlobalShadow, Grid,
    team::{Team, end_of_block},
    workgroup::Workgroup,
};
use crate::{
    AccessKind, Fault, Wait, WaitCause,
    check::Knowledge,
    lanes::Reg,
    program::{Action, Instruction, POINTER_ROWS, TeamAction},
};

pub(super) struct Cluster<'a> {
    grid: &'a Grid<'a>,
    pub workgroups: Vec<Workgroup<'a>>,
    teams: Vec<Team<'a>>,
}

/// What became of an instruction that involves other teams.
enum Step {
    Done,
    /// It is done, and other teams should have a turn.
    Yield,
    /// It is done, and the team goes on from here.
    Jump(usize),
    Blocked,
}

impl<'a> Cluster<'a> {
    pub fn new(grid: &'a Grid<'a>, global: &'a GlobalShadow) -> Self {
        let workgroups = (0..grid.program.cluster).map(|rank| Workgroup::new(grid, global, rank));
        Cluster {
            grid,
            workgroups: workgroups.collect(),
            teams: Vec::new(),
        }
    }

    /// Runs the cluster with this place in the grid. Returns whether it reached its end.
    pub fn run(&mut self, index: u64) -> bool {
        let first = index * self.workgroups.len() as u64;
        for (index, workgroup) in (first..).zip(&mut self.workgroups) {
            workgroup.begin(index);
        }
        let result = match self.grid.program.has_teams {
            true => self.run_teams(),
            false => self.workgroups[0].execute(0).map(drop),
        };
        if let Err(fault) = result {
            // It comes after any faults that led to it.
            let last = self.workgroups.len() - 1;
            self.workgroups[last].outcome.findings.push(fault);
            return false;
        }
        self.workgroups.iter_mut().for_each(Workgroup::check_end);
        true
    }

    fn run_teams(&mut self) -> Result<(), Fault> {
        self.teams = self.workgroups.iter_mut().map(Team::whole).collect();
        while self.teams.iter().any(|team| self.next_of(team).is_some()) {
            let (mut has_moved, mut team) = (false, 0);
            while team < self.teams.len() {
                has_moved |= self.in_team(team, Self::take_turn)?;
                team += 1;
            }
            if !has_moved && !self.pass_cluster_barrier() {
                return Err(self.deadlock()?);
            }
        }
        for (team, workgroup) in self.teams.iter_mut().zip(&mut self.workgroups) {
            team.swap(workgroup);
        }
        Ok(())
    }

    /// A team's next instruction, unless it has ended.
    fn next_of(&self, team: &Team<'_>) -> Option<&'a Instruction> {
        self.grid.program.instructions.get(team.next)
    }

    /// Does `work` while a team's workgroup holds its state.
    fn in_team<T>(&mut self, team: usize, work: impl FnOnce(&mut Self, usize) -> T) -> T {
        let rank = self.teams[team].rank;
        self.teams[team].swap(&mut self.workgroups[rank]);
        let result = work(self, team);
        self.teams[team].swap(&mut self.workgroups[rank]);
        result
    }

    /// Returns whether the team did anything.
    fn take_turn(&mut self, team: usize) -> Result<bool, Fault> {
        let mut has_moved = false;
        loop {
            let Team { rank, next, .. } = self.teams[team];
            let here = self.workgroups[rank].execute(next)?;
            has_moved |= here != next;
            self.teams[team].next = here;
            let Some(instruction) = self.next_of(&self.teams[team]) else {
                return Ok(has_moved);
            };
            let step = self.step(team, instruction)?;
            self.teams[team].next = match step {
                Step::Blocked => return Ok(has_moved),
                Step::Jump(target) => target,
                Step::Done | Step::Yield => here + 1,
            };
            has_moved = true;
            if matches!(step, Step::Yield) {
                return Ok(true);
            }
        }
    }

    /// The other teams of a team's workgroup that have not ended.
    fn neighbours(&self, team: usize) -> impl Iterator<Item = &Team<'a>> {
        let teams = self.teams.iter().enumerate();
        teams.filter_map(move |(number, it)| {
            let is_near = number != team && it.rank == self.teams[team].rank;
            (is_near && self.next_of(it).is_some()).then_some(it)
        })
    }

    fn step(&mut self, team: usize, instruction: &Instruction) -> Result<Step, Fault> {
        let (Team { rank, next, .. }, ins) = (&self.teams[team], &instruction.ins[..]);
        let (rank, next) = (*rank, *next);
        let Action::Team(action) = instruction.action else {
            // The barrier of the whole workgroup also waits for teams, until they end.
            if self.teams[team].barrier == 0 && self.neighbours(team).next().is_some() {
                return Ok(Step::Blocked);
            }
            self.workgroups[rank].team_barrier();
            return Ok(Step::Done);
        };
        let workgroup = &mut self.workgroups[rank];
        match action {
            TeamAction::Enter { barrier, threads } => {
                if self.neighbours(team).any(|it| it.barrier == barrier) {
                    let reason = format!("another team already has barrier {barrier}");
                    return Err(self.workgroups[rank].misuse(reason));
                }
                let (program, workgroup) = (self.grid.program, &mut self.workgroups[rank]);
                self.teams
                    .push(workgroup.split_team(barrier, threads, next + 1)?);
                return Ok(Step::Jump(
                    match workgroup.masks.members().contains(&u32::MAX) {
                        true => end_of_block(program, next),
                        false => program.instructions.len(),
                    },
                ));
            }
            TeamAction::SetRegisters { count, grows } => {
                if workgroup.set_registers(count, grows)?.is_some() {
                    return Ok(Step::Blocked);
                }
            }
            TeamAction::AwaitPhase if workgroup.await_phases(ins)? => {}
            TeamAction::AwaitPhase | TeamAction::SyncCluster => return Ok(Step::Blocked),
            TeamAction::InitBarrier => workgroup.init_barriers(ins)?,
            TeamAction::Arrive | TeamAction::ArriveInCluster | TeamAction::ExpectBytes => {
                self.arrive(rank, action, ins)?
            }
            TeamAction::LoadBox { map, workgroups } => {
                if self.load_boxes(rank, map, workgroups, ins)? {
                    return Ok(Step::Yield);
                }
            }
            TeamAction::StoreBox { map } => workgroup.store_boxes(map, ins)?,
            TeamAction::AwaitStores => workgroup.finish_stores(),
        }
        Ok(Step::Done)
    }

    /// Fails unless the cluster has the workgroup `target`, which workgroup `rank` names.
    fn check_rank(&self, rank: usize, target: usize) -> Result<(), Fault> {
        let size = self.workgroups.len();
        let reason = || format!("a cluster of {size} has no workgroup {target}");
        match target < size {
            true => Ok(()),
            false => Err(self.workgroups[rank].misuse(reason())),
        }
    }

    fn arrive(&mut self, rank: usize, action: TeamAction, ins: &[Reg]) -> Result<(), Fault> {
        for thread in Vec::from_iter(self.workgroups[rank].masks.active()) {
            let own = &mut self.workgroups[rank];
            let (place, caller) = (own.locate_barrier(ins, thread)?, own.caller(thread));
            let word = ins.get(POINTER_ROWS).map(|&reg| own.rows[reg][thread]);
            let (target, bytes) = match (action, word) {
                (TeamAction::ArriveInCluster, Some(target)) => (target as usize, None),
                _ => (rank, word),
            };
            self.check_rank(rank, target)?;
            self.workgroups[target].arrive(place, &caller, bytes)?;
        }
        Ok(())
    }

    /// Returns whether a phase has ended.
    fn load_boxes(
        &mut self,
        rank: usize,
        map: usize,
        workgroups: usize,
        ins: &[Reg],
    ) -> Result<bool, Fault> {
        let targets = if workgroups > 1 {
            0..workgroups
        } else {
            rank..rank + 1
        };
        self.check_rank(rank, targets.end - 1)?;
        let mut has_ended = false;
        for thread in Vec::from_iter(self.workgroups[rank].masks.active()) {
            let (own, coordinates) = (&mut self.workgroups[rank], &ins[3 * POINTER_ROWS..]);
            let copy = own.locate_box((thread, AccessKind::Read), map, ins, coordinates)?;
            let barrier = own.locate_barrier(&ins[POINTER_ROWS..], thread)?;
            let caller = own.caller(thread);
            for target in &mut self.workgroups[targets.clone()] {
                has_ended |= target.receive_box(&copy, barrier, &caller)?;
            }
        }
        Ok(has_ended)
    }

    /// Lets the teams pass the cluster's barrier, if all that have not ended are at it.
    fn pass_cluster_barrier(&mut self) -> bool {
        let (mut waiting, mut pooled) = (Vec::new(), Knowledge::default());
        for (number, team) in self.teams.iter().enumerate() {
            match self.next_of(team).map(|it| &it.action) {
                Some(Action::Team(TeamAction::SyncCluster)) => waiting.push(number),
                Some(_) => return false,
                None => continue,
            }
            let order = &self.workgroups[team.rank].order;
            order.pool(team.masks.active(), &mut pooled);
        }
        for team in waiting {
            self.teams[team].next += 1;
            self.in_team(team, |cluster, team| {
                cluster.workgroups[cluster.teams[team].rank].leave_barrier(&pooled)
            });
        }
        true
    }

    /// Says what each team waits for, when none can go on.
    fn deadlock(&mut self) -> Result<Fault, Fault> {
        let mut waits = Vec::new();
        for team in 0..self.teams.len() {
            if let Some(instruction) = self.next_of(&self.teams[team]) {
                waits.push(self.in_team(team, |cluster, team| {
                    cluster.workgroups[cluster.teams[team].rank].describe_wait(instruction)
                })?);
            }
        }
        Ok(Fault::Deadlock { waits })
    }
}

impl Workgroup<'_> {
    /// What the running team waits for at `instruction`. A wait for registers is a fault of its own.
    fn describe_wait(&mut self, instruction: &Instruction) -> Result<Wait, Fault> {
        let cause = match instruction.action {
            Action::Team(TeamAction::AwaitPhase) => return self.endless_wait(&instruction.ins),
            Action::Team(TeamAction::SetRegisters { count, grows }) => {
                let shortage = self.set_registers(count, grows)?;
                return Err(shortage.expect("the team is blocked"));
            }
            Action::Team(_) => WaitCause::ClusterBarrier,
            _ => WaitCause::WorkgroupBarrier,
        };
        let thread = self.thread(self.masks.active().next().unwrap_or(0));
        Ok(Wait { thread, cause })
    }
}
