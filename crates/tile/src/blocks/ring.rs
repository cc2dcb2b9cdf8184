//! The barriers of pipeline stages that a producer fills by tensor copies, while the consumers multiply.

#![allow(
    missing_docs,
    reason = "`#[cube]` and `CubeType` add items with no docs"
)]

use cubecl::prelude::*;

use crate::{Barriers, Origin, TensorMap, View, Workgroup, producer_count};

/// The barriers of a ring of stages in LDS, for a kernel with [producers](crate::produce()).
///
/// The producer and the consumers each count their steps from 0, over the whole kernel. Step `n`
/// uses stage `n % stages`, and phase `n / stages` of that stage's full and empty barriers. The
/// producer [reserves](Self::reserve) the stage and [loads](Self::load) into it. Each consumer wave
/// [acquires](Self::acquire) the stage, and later [releases](Self::release) it. Every step needs
/// all four calls.
#[derive(CubeType, Clone)]
#[expand(derive(Clone))]
pub struct Ring {
    full: Barriers,
    empty: Barriers,
    #[cube(comptime)]
    stages: usize,
    /// The workgroups that copy to each stage.
    #[cube(comptime)]
    cluster: usize,
    #[cube(comptime)]
    wave_size: usize,
}

#[cube]
impl Ring {
    /// Makes a ring with this number of `stages`. `consumers` is the plan's workgroup, and
    /// `cluster` is the number of workgroups that share their copies. Call this before
    /// [`produce`](crate::produce()).
    pub fn new(
        #[comptime] stages: usize,
        #[comptime] consumers: Workgroup,
        #[comptime] cluster: usize,
    ) -> Ring {
        let producers = producer_count();
        Ring {
            full: Barriers::new(stages, producers),
            empty: Barriers::new(stages, comptime!(consumers.waves * cluster)),
            stages,
            cluster,
            wave_size: comptime!(consumers.wave_size),
        }
    }

    /// Waits until the stage of `step` is free. The stage will be full when `bytes` of copies have arrived.
    pub fn reserve(&self, step: usize, #[comptime] bytes: usize) {
        self.await_empty(step);
        let producers = producer_count();
        let share = comptime!(bytes / producers);
        self.full
            .expect(step % comptime!(self.stages), share.runtime());
    }

    /// Starts to copy the tile of `map` at `origin` to the view `to`, as a part of `step`.
    pub fn load(&self, step: usize, map: &TensorMap, origin: &Origin, to: &View) {
        map.load(origin, to, &self.full, step % comptime!(self.stages));
    }

    /// Ends the producer's work. `steps` is the number of steps that it has loaded.
    ///
    /// In a cluster, this waits until the other workgroups have released every stage. A workgroup
    /// must not end while another may still arrive at its barriers.
    pub fn drain(&self, steps: usize) {
        if comptime!(self.cluster > 1) {
            for later in steps..steps + comptime!(self.stages) {
                self.await_empty(later);
            }
        }
    }

    /// Waits for the copies of `step`.
    pub fn acquire(&self, step: usize) {
        let stages = comptime!(self.stages);
        self.full.wait(step % stages, step / stages);
    }

    /// Tells each producer of the cluster that this wave has finished with `step`.
    pub fn release(&self, step: usize) {
        sync_plane();
        let lane = UNIT_POS as usize % comptime!(self.wave_size);
        if lane < comptime!(self.cluster) {
            self.empty.arrive_in(step % comptime!(self.stages), lane);
        }
    }

    /// Waits until the consumers have released the previous step that used the stage of `step`.
    fn await_empty(&self, step: usize) {
        let stages = comptime!(self.stages);
        self.empty.wait(step % stages, step / stages - 1);
    }
}
