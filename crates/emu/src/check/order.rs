//! The happens-before order of a cluster's events, which holds however its teams are scheduled.
//!
//! It uses vector clocks. Each wave is an *agent* with a time of its own. Each barrier in LDS is an
//! agent too, whose time counts its completed phases. A tensor copy happens at the end of its
//! phase.

/// One action of a thread. The default value is no action, and is ordered before everything.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) struct Event {
    pub time: u32,
    pub agent: u16,
    /// The thread's index in its cluster.
    pub thread: u16,
}

impl Event {
    pub fn exists(self) -> bool {
        self.time != 0
    }
}

/// A vector clock: for each agent, the latest time that is known to have passed.
#[derive(Clone, Default)]
pub(crate) struct Knowledge {
    seen: Vec<u32>,
    /// The same clock for writes that have been fenced, and so are visible to `wgmma` and tensor
    /// copies.
    fenced: Vec<u32>,
}

fn raise(times: &mut Vec<u32>, others: &[u32]) {
    times.resize(times.len().max(others.len()), 0);
    for (time, &other) in times.iter_mut().zip(others) {
        *time = other.max(*time);
    }
}

impl Knowledge {
    #[inline(always)]
    pub fn time_of(&self, agent: u16) -> u32 {
        self.seen.get(usize::from(agent)).copied().unwrap_or(0)
    }

    #[inline(always)]
    pub fn has_seen(&self, event: Event) -> bool {
        event.time <= self.time_of(event.agent)
    }

    pub fn has_fenced(&self, event: Event) -> bool {
        event.time <= *self.fenced.get(usize::from(event.agent)).unwrap_or(&0)
    }

    pub fn set_time(&mut self, agent: u16, time: u32) {
        let agent = usize::from(agent);
        self.seen.resize(self.seen.len().max(agent + 1), 0);
        self.seen[agent] = time;
    }

    pub fn learn(&mut self, other: &Knowledge) {
        raise(&mut self.seen, &other.seen);
        raise(&mut self.fenced, &other.fenced);
    }
}

/// The vector clock of each wave of one workgroup. Its methods take a thread's index in the
/// workgroup, and act on that thread's wave.
pub(crate) struct Order {
    waves: Vec<Knowledge>,
    /// The workgroup's rank in its cluster, and the number of workgroups in the cluster.
    pub rank: usize,
    pub cluster: usize,
    threads: usize,
    /// The log2 of the wave size.
    shift: u32,
    /// The latest time that any of these waves has.
    time: u32,
}

impl Order {
    pub fn new([rank, cluster]: [usize; 2], threads: usize, wave_size: usize) -> Self {
        let mut order = Order {
            waves: vec![Knowledge::default(); threads.div_ceil(wave_size)],
            rank,
            cluster,
            threads,
            shift: wave_size.ilog2(),
            time: 0,
        };
        order.meet(Vec::from_iter((0..threads).step_by(wave_size)), None);
        order
    }

    /// The agent for the wave of `thread` in workgroup `rank`.
    #[inline(always)]
    pub fn agent_of(&self, rank: usize, thread: usize) -> u16 {
        (rank * self.waves.len() + (thread >> self.shift)) as u16
    }

    /// The agent for this workgroup's barrier `number`, or `None` if there are too many barriers.
    pub fn agent_of_barrier(&self, number: usize) -> Option<u16> {
        let agent = (self.waves.len() + number) * self.cluster + self.rank;
        agent.try_into().ok()
    }

    /// Whether `event` is the write of a tensor copy.
    pub fn is_copy(&self, event: Event) -> bool {
        usize::from(event.agent) >= self.waves.len() * self.cluster
    }

    #[inline(always)]
    pub fn wave_of(&self, thread: usize) -> usize {
        thread >> self.shift
    }

    #[inline(always)]
    pub fn knowledge(&self, thread: usize) -> &Knowledge {
        &self.waves[thread >> self.shift]
    }

    /// The event for the current action of `thread`.
    #[inline(always)]
    pub fn now(&self, thread: usize) -> Event {
        let agent = self.agent_of(self.rank, thread);
        Event {
            time: self.knowledge(thread).time_of(agent),
            agent,
            thread: (self.rank * self.threads + thread) as u16,
        }
    }

    pub fn learn(&mut self, thread: usize, other: &Knowledge) {
        self.waves[thread >> self.shift].learn(other);
    }

    /// Returns the wave's vector clock, for other waves to merge. The result excludes the wave's
    /// later actions.
    pub fn publish(&mut self, thread: usize) -> Knowledge {
        let knowledge = self.knowledge(thread).clone();
        self.meet([thread], None);
        knowledge
    }

    pub fn fence(&mut self, thread: usize) {
        let Knowledge { seen, fenced } = &mut self.waves[thread >> self.shift];
        raise(fenced, seen);
        self.meet([thread], None);
    }

    /// Merges the vector clocks of the waves of `threads` into `pooled`.
    pub fn pool(&self, threads: impl IntoIterator<Item = usize>, pooled: &mut Knowledge) {
        for thread in threads {
            pooled.learn(self.knowledge(thread));
        }
    }

    /// Advances the waves of `threads` to one new time, and returns that time. Each wave merges
    /// `pooled` into its clock.
    pub fn meet(
        &mut self,
        threads: impl IntoIterator<Item = usize>,
        pooled: Option<&Knowledge>,
    ) -> u32 {
        // The greatest time is reserved for operations that never end.
        self.time = (self.time + 1).min(u32::MAX - 1);
        for thread in threads {
            let agent = self.agent_of(self.rank, thread);
            let wave = &mut self.waves[thread >> self.shift];
            pooled.inspect(|pooled| wave.learn(pooled));
            wave.set_time(agent, self.time);
        }
        self.time
    }
}
