//! Runs the workgroups of a cluster together, switching among their teams in a fixed order.
//!
//! A team runs until it has to wait, or until it ends a phase. No team therefore runs far ahead,
//! and a pipeline stage is still in the host's cache when it is read. The waves of a team stay in
//! lockstep, unless that would cause a deadlock.

use super::{GlobalShadow, Grid, team::Team, workgroup::Workgroup};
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

/// The outcome of an instruction that involves other teams.
enum Step {
    Done,
    /// The instruction is done, and another team should run next.
    Yield,
    /// The instruction is done, and the team continues at this instruction.
    Jump(usize),
    Blocked,
}

impl Step {
    fn after(phase_has_ended: bool) -> Self {
        if phase_has_ended {
            Step::Yield
        } else {
            Step::Done
        }
    }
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

    /// Runs the cluster with this index in the grid. Returns whether it reached its end.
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
            // This fault is reported after any faults that led to it.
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
                has_moved |= self.pass_barrier(team);
                team += 1;
            }
            if !has_moved && !self.split_blocked_team()? {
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

    /// Runs `work` with the team's state swapped into its workgroup.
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

    fn step(&mut self, team: usize, instruction: &Instruction) -> Result<Step, Fault> {
        let (Team { rank, next, .. }, ins) = (&self.teams[team], &instruction.ins[..]);
        let (rank, next) = (*rank, *next);
        let Action::Team(action) = instruction.action else {
            return Ok(Step::Blocked);
        };
        let workgroup = &mut self.workgroups[rank];
        match action {
            TeamAction::Enter { barrier, threads } => {
                workgroup.check_team(barrier, threads)?;
                if (self.teams.iter()).any(|it| (it.rank, it.barrier) == (rank, barrier)) {
                    return Err(workgroup.misuse(format!("another team has barrier {barrier}")));
                }
                let active = workgroup.masks.words().to_vec();
                self.teams
                    .push(workgroup.split_team(&active, barrier, next + 1));
                return Ok(Step::Jump(workgroup.after_split(next)));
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
                return self.arrive(rank, action, ins).map(Step::after);
            }
            TeamAction::LoadBox { map, workgroups } => {
                return self.load_boxes(rank, map, workgroups, ins).map(Step::after);
            }
            TeamAction::StoreBox { map } => workgroup.store_boxes(map, ins)?,
            TeamAction::AwaitStores => workgroup.finish_stores(),
        }
        Ok(Step::Done)
    }

    /// Fails if workgroup `rank` refers to a workgroup `target` that the cluster does not have.
    fn check_rank(&self, rank: usize, target: usize) -> Result<(), Fault> {
        let size = self.workgroups.len();
        let reason = || format!("a cluster of {size} has no workgroup {target}");
        match target < size {
            true => Ok(()),
            false => Err(self.workgroups[rank].misuse(reason())),
        }
    }

    /// Returns whether a phase has ended.
    fn arrive(&mut self, rank: usize, action: TeamAction, ins: &[Reg]) -> Result<bool, Fault> {
        let mut has_ended = false;
        for thread in Vec::from_iter(self.workgroups[rank].masks.active()) {
            let own = &mut self.workgroups[rank];
            let (place, caller) = (own.locate_barrier(ins, thread)?, own.caller(thread));
            let word = ins.get(POINTER_ROWS).map(|&reg| own.rows[reg][thread]);
            let (target, bytes) = match (action, word) {
                (TeamAction::ArriveInCluster, Some(target)) => (target as usize, None),
                _ => (rank, word),
            };
            self.check_rank(rank, target)?;
            has_ended |= self.workgroups[target].arrive(place, &caller, bytes)?;
        }
        Ok(has_ended)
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

    /// If `team` is at a barrier and every other participant has arrived, returns all the teams at
    /// that barrier.
    fn gathered_with(&self, team: &Team<'_>) -> Option<Vec<usize>> {
        // The barrier of the cluster is `None`.
        let barrier_at = |team: &Team<'_>| match self.next_of(team)?.action {
            Action::Barrier => Some(Some(team.barrier)),
            Action::Team(TeamAction::SyncCluster) => Some(None),
            _ => None,
        };
        let barrier = barrier_at(team)?;
        // Only a team's own barrier waits for threads that have ended.
        let is_awaited = |other: &Team<'_>| match barrier {
            None => self.next_of(other).is_some(),
            Some(0) => self.next_of(other).is_some() && other.rank == team.rank,
            Some(own) => (other.rank, other.barrier) == (team.rank, own),
        };
        let awaited = (0..self.teams.len()).filter(|&it| is_awaited(&self.teams[it]));
        let has_come = |it: usize| (barrier_at(&self.teams[it]) == Some(barrier)).then_some(it);
        awaited.map(has_come).collect()
    }

    /// Moves `team` and the other participants past their barrier, if all have arrived.
    fn pass_barrier(&mut self, team: usize) -> bool {
        let Some(gathered) = self.gathered_with(&self.teams[team]) else {
            return false;
        };
        let (wave_size, mut pooled) = (self.grid.settings.wave_size, Knowledge::default());
        for team in gathered.iter().map(|&it| &self.teams[it]) {
            let order = &self.workgroups[team.rank].order;
            order.pool(team.masks.leaders(wave_size), &mut pooled);
        }
        for rank in 0..self.workgroups.len() {
            let own = gathered.iter().filter(|&&it| self.teams[it].rank == rank);
            let own = Vec::from_iter(own.copied());
            let leaders = own
                .iter()
                .flat_map(|&it| self.teams[it].masks.leaders(wave_size));
            let time = self.workgroups[rank].order.meet(leaders, Some(&pooled));
            let made_atomic = own.iter().any(|&it| self.teams[it].clock.made_atomic);
            for team in own {
                self.in_team(team, |cluster, _| cluster.workgroups[rank].barrier());
                self.teams[team].clock.leave_barrier(time, made_atomic);
                self.teams[team].next += 1;
            }
        }
        true
    }

    /// If only some waves of a team are waiting for a phase, splits the team so that its other
    /// waves can continue.
    fn split_blocked_team(&mut self) -> Result<bool, Fault> {
        let split = |cluster: &mut Self, team: usize| {
            let Team {
                rank,
                barrier,
                next,
                ..
            } = cluster.teams[team];
            let Some(Instruction {
                action: Action::Team(TeamAction::AwaitPhase),
                ins,
                ..
            }) = cluster.next_of(&cluster.teams[team])
            else {
                return Ok(false);
            };
            let workgroup = &mut cluster.workgroups[rank];
            let blocked = workgroup.blocked_waves(ins)?;
            if blocked == workgroup.masks.members() {
                return Ok(false);
            }
            cluster
                .teams
                .push(workgroup.split_team(&blocked, barrier, next));
            cluster.teams[team].next = workgroup.after_split(next);
            Ok::<_, Fault>(true)
        };
        for team in 0..self.teams.len() {
            if self.in_team(team, split)? {
                return Ok(true);
            }
        }
        Ok(false)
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
        waits.sort_by_key(|it| (it.thread.workgroup, it.thread.wave));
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
