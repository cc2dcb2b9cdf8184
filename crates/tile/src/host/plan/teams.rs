//! Plans for warp-specialised kernels, whose workgroups have producer waves and may run in
//! clusters.

use super::Plan;
use crate::{
    Error,
    algebra::{
        arch::team::{PRODUCER_WAVES, Teams},
        memory::arena,
    },
};

/// The most workgroups in a cluster.
const LARGEST_CLUSTER: usize = 2;

impl Plan {
    /// Adds producer waves to the plan's own waves, for warp specialisation. The device must
    /// [have tensor copies](crate::Target::has_tensor_copies). The kernel separates the producers
    /// from the consumers with [`produce`](crate::produce()). Call this before making any argument.
    ///
    /// `resident` is the number of workgroups that share a CU and its registers. `cluster` is
    /// `[1, 1]` for no clusters. With `[2, 1]` or `[1, 2]`, workgroups run in pairs, on tiles that
    /// are vertically or horizontally adjacent. A pair can share its
    /// [tensor copies](Plan::tensor_map), and needs a [persistent grid](Plan::persistent_grid).
    pub fn with_producers(self, resident: usize, cluster: [usize; 2]) -> Result<Self, Error> {
        self.with_teams(resident, cluster, 1)
    }

    /// Like `with_producers` with no cluster, but one lane in each of the four producer waves runs
    /// the work of [`produce`](crate::produce()). Each of those lanes starts a quarter of each
    /// tensor copy. Use it for small [pages](Plan::paged_tensor_map), whose copies a single lane
    /// cannot start fast enough.
    ///
    /// A [`Ring`](crate::Ring) handles four producers automatically. If you use your own
    /// [`Barriers`](crate::Barriers), four lanes arrive, and each expects a quarter of the bytes.
    pub fn with_four_producers(self, resident: usize) -> Result<Self, Error> {
        self.with_teams(resident, [1; 2], PRODUCER_WAVES as u8)
    }

    fn with_teams(
        mut self,
        resident: usize,
        cluster: [usize; 2],
        producers: u8,
    ) -> Result<Self, Error> {
        let (workgroup, size) = (self.workgroup(), cluster[0].saturating_mul(cluster[1]));
        let threads = workgroup.threads() + PRODUCER_WAVES * workgroup.wave_size;
        let reason = if !self.target.has_tensor_copies {
            "this device has no tensor copies or producer waves; `Pipeline` works on every device"
                .into()
        } else if !workgroup.waves.is_multiple_of(PRODUCER_WAVES)
            || threads > self.target.max_threads
        {
            format!(
                "beside {PRODUCER_WAVES} producer waves, a workgroup needs a multiple of \
                 {PRODUCER_WAVES} waves and at most {} threads, not {} waves",
                self.target.max_threads, workgroup.waves
            )
        } else if resident == 0 || resident.saturating_mul(threads) > 2 * self.target.max_threads {
            format!("{resident} workgroups of {threads} threads cannot share a CU")
        } else if !(1..=LARGEST_CLUSTER).contains(&size) {
            format!("a cluster has one workgroup or two, not {cluster:?}")
        } else if !self.tensors.is_empty()
            || self.lds_bytes() > 0
            || self.stamp.launched.get().is_some()
            || self.stamp.teams.get().is_some()
        {
            "ask for producers once, before making any argument".into()
        } else {
            self.stamp.teams.get_or_init(|| Teams {
                resident: resident as u8,
                cluster: size as u8,
                producers,
            });
            self.cluster = cluster;
            self.lds.add_block(arena::SMALL_BLOCKS)?;
            return Ok(self);
        };
        Err(Error::Tiling { reason })
    }

    /// The LDS that further arguments can take, in bytes. With producers, it leaves room for the
    /// other resident workgroups.
    pub fn spare_lds(&self) -> usize {
        arena::budget(&self.target, self.stamp.teams.get().copied())
            .saturating_sub(self.lds_bytes())
    }

    /// The threads that the launch gives a workgroup, those of any producers included.
    pub(super) fn threads(&self) -> usize {
        let producers = self.stamp.teams.get().map_or(0, |_| PRODUCER_WAVES);
        self.workgroup().threads() + producers * self.target.wave_size
    }
}
