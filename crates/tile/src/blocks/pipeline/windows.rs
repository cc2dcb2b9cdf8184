//! Stages that all the waves fill through windows, some steps ahead of the one that they multiply.
//! The copies are `cp.async` where the device has that, and loads and stores elsewhere.

use cubecl::prelude::*;

use super::{PipelineTile, PipelineTileExpand};
use crate::{
    PendingCopy,
    isa::{await_copies, commit_copies},
    sync_operands,
};

#[cube]
impl PipelineTile {
    /// Starts to fill the stages, before the user's code for this tile.
    pub(super) fn fetch_first(&self) {
        let form = comptime!(self.pipeline.shared.form);
        if comptime!(form.is_persistent) {
            sync_cube();
        }
        for step in 0..comptime!(form.tiling.stages - usize::from(!form.holds_all)) {
            self.fetch(step);
        }
    }

    /// What comes before the loop over the steps.
    pub(super) fn before_steps(&self) {
        let form = comptime!(self.pipeline.shared.form);
        if comptime!(form.holds_all) {
            self.await_stage(0usize);
        } else if comptime!(form.looks_ahead()) {
            self.await_stage(comptime!(form.tiling.stages - 2));
        }
    }

    /// Waits for the operands of `step`, and starts to refill the stage of the step before.
    pub(super) fn begin_step(&self, step: usize) -> (PendingCopy, PendingCopy) {
        let stages = comptime!(self.pipeline.shared.form.tiling.stages);
        self.await_stage(comptime!(stages - 2));
        let copies = self.start_fetch(step + comptime!(stages - 1));
        commit_copies();
        copies
    }

    /// Waits for the operands of the step after `step`, and refills the stage of the one before it.
    pub(super) fn prepare_next(&self, step: usize) {
        let stages = comptime!(self.pipeline.shared.form.tiling.stages);
        if step + 1 < self.count {
            self.await_stage(comptime!(stages - 3));
            self.fetch(step + comptime!(stages - 1));
        }
    }

    /// Waits until the workgroup has finished all its copies but those of the latest `pending` steps.
    fn await_stage(&self, #[comptime] pending: usize) {
        await_copies(pending);
        if comptime!(self.pipeline.shared.form.is_asynchronous) {
            sync_operands();
        } else {
            sync_cube();
        }
    }

    /// Brings the operands of `step`, if the tile has such a step, as one group of copies.
    fn fetch(&self, step: usize) {
        if step < self.count {
            let (left, right) = self.start_fetch(step);
            left.finish();
            right.finish();
        }
        commit_copies();
    }

    /// Starts to bring the operands of `step` into LDS. Past the end of K they are zeros.
    fn start_fetch(&self, step: usize) -> (PendingCopy, PendingCopy) {
        let shared = &self.pipeline.shared;
        let views = shared.views.as_ref().unwrap();
        let (left_copier, right_copier) = (
            comptime!(shared.form.copier(0)),
            comptime!(shared.form.copier(1)),
        );
        let (left, right) = shared.stage(step);
        let (left_corner, right_corner) = shared.corners(&self.origin, self.first + step);
        (
            views
                .left
                .window(left_copier, &left_corner)
                .start_copy(&left.first_window(left_copier)),
            views
                .right
                .window(right_copier, &right_corner)
                .start_copy(&right.first_window(right_copier)),
        )
    }
}
