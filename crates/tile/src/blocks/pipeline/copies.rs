//! Stages that a producer fills by tensor copies, while the consumers multiply.
//!
//! Both count the steps of all their tiles. Step `n` takes stage `n % stages`, in phase `n / stages`
//! of that stage's two barriers. The producer waits until the stage is *empty* and starts its
//! copies. The consumers wait until it is *full*, and each wave arrives at *empty* when it is done.

use cubecl::prelude::*;

use super::argument::{Maps, Shared};
use crate::{Barriers, produce};

#[derive(CubeType, Clone)]
#[expand(derive(Clone))]
pub(super) struct Ring {
    full: Barriers,
    empty: Barriers,
    /// The steps of the tiles that the consumers have finished.
    pub done: RuntimeCell<usize>,
    #[cube(comptime)]
    stages: usize,
    /// The workgroups that copy to each stage.
    #[cube(comptime)]
    cluster: usize,
    #[cube(comptime)]
    wave_size: usize,
}

/// Starts the producer, if the pipeline has one.
#[cube]
pub(super) fn start(shared: &Shared) -> ComptimeOption<Ring> {
    #[comptime]
    match &shared.maps {
        ComptimeOption::None => ComptimeOption::new_None(),
        ComptimeOption::Some(maps) => {
            let (stages, cluster) = (
                comptime!(shared.form.tiling.stages),
                comptime!(shared.form.cluster),
            );
            let workgroup = comptime!(shared.form.accumulators().workgroup());
            let ring = Ring {
                full: Barriers::new(stages, 1usize),
                empty: Barriers::new(stages, comptime!(workgroup.waves * cluster)),
                done: RuntimeCell::<usize>::new(0usize),
                stages,
                cluster,
                wave_size: comptime!(workgroup.wave_size),
            };
            produce(|| fill(shared, maps, &ring));
            ComptimeOption::new_Some(ring)
        }
    }
}

/// All that the producer does.
#[cube]
fn fill(shared: &Shared, maps: &Maps, ring: &Ring) {
    let mut count = 0usize;
    for origin in shared.grid.tiles() {
        let (first, steps) = shared.steps_at(&origin);
        for step in first..first + steps {
            ring.await_empty(count);
            let (left, right) = shared.stage(count);
            let (left_corner, right_corner) = shared.corners(&origin, step);
            let stage = count % comptime!(ring.stages);
            ring.full
                .expect(stage, comptime!(shared.form.copied_bytes()).runtime());
            maps.left.load(&left_corner, &left, &ring.full, stage);
            maps.right.load(&right_corner, &right, &ring.full, stage);
            count += 1;
        }
    }
    // A workgroup must not end while its neighbour may still arrive at its barriers.
    if comptime!(ring.cluster > 1) {
        for later in count..count + comptime!(ring.stages) {
            ring.await_empty(later);
        }
    }
}

#[cube]
impl Ring {
    /// Waits until the stage of step `count` has been released by the step that had it before.
    fn await_empty(&self, count: usize) {
        let stages = comptime!(self.stages);
        self.empty.wait(count % stages, count / stages - 1);
    }

    /// Waits for the operands of step `count`.
    pub fn acquire(&self, count: usize) {
        let stages = comptime!(self.stages);
        self.full.wait(count % stages, count / stages);
    }

    /// Tells each producer of the cluster that this wave has finished with step `count`.
    pub fn release(&self, count: usize) {
        sync_plane();
        let lane = UNIT_POS as usize % comptime!(self.wave_size);
        if lane < comptime!(self.cluster) {
            self.empty.arrive_in(count % comptime!(self.stages), lane);
        }
    }
}
