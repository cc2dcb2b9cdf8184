//! Pipeline stages that all the waves fill through windows, some steps ahead of the product. The
//! copies are `cp.async` or direct loads where the device has those, and plain loads and stores elsewhere.

use cubecl::prelude::*;

use super::{
    PipelineTile, PipelineTileExpand,
    argument::{Shared, SharedExpand, corner},
    groups::Place,
    pieces::outer_axis,
};
use crate::{
    Axis, Origin, PendingCopy, View, Window,
    isa::{await_copies, commit_copies, sync_lds},
    sync_operands,
};

/// A as one tile sees it: gathered, and cut at the end of the tile's group. It is transposed if the
/// hardware computes the transposed product.
#[derive(CubeType, Clone)]
#[expand(derive(Clone))]
pub(super) struct Rows {
    view: View,
    /// The main loop's window at the start of K. It has loaded the indices of its rows.
    first: Window,
}

/// The rows of A for the tile at `place`, if they are grouped or gathered, and copied through windows.
#[cube]
pub(super) fn own_rows(shared: &Shared, place: &Place) -> ComptimeOption<Rows> {
    if comptime!(shared.form.chooses_rows && shared.views.is_some()) {
        let (views, side) = (
            shared.views.as_ref().unwrap(),
            comptime!(shared.form.side_of_a()),
        );
        let all = if comptime!(side == 0) {
            views.left.clone()
        } else {
            views.right.transposed()
        };
        #[comptime]
        let gathered = match &views.indices {
            ComptimeOption::Some(indices) => all.indexed(indices),
            ComptimeOption::None => all,
        };
        let own = if comptime!(shared.groups.is_some()) {
            gathered.until(Axis::Rows, place.end)
        } else {
            gathered
        };
        let (left, right) = shared.corners(&place.origin, 0usize);
        let (view, start) = if comptime!(side == 0) {
            (own, left)
        } else {
            (own.transposed(), right)
        };
        let source = shared.cut(&view, side, comptime!(shared.form.has_passes));
        let first = source.window(comptime!(shared.form.copier(side)), &start);
        ComptimeOption::new_Some(Rows { view, first })
    } else {
        ComptimeOption::new_None()
    }
}

/// One piece of a step: its window in global memory, and that in LDS.
#[derive(CubeType, Clone)]
#[expand(derive(Clone))]
struct Transfer {
    from: Window,
    to: Window,
}

#[cube]
impl Shared {
    /// The `operand` on `side`. With `only_whole_steps`, a partial last step is cut off.
    fn cut(
        &self,
        operand: &View,
        #[comptime] side: usize,
        #[comptime] only_whole_steps: bool,
    ) -> View {
        if only_whole_steps {
            operand.whole_tiles(
                comptime!(outer_axis(side).other()),
                comptime!(self.form.tiling.depth),
            )
        } else {
            operand.clone()
        }
    }
}

#[cube]
impl PipelineTile {
    /// Starts to fill the stages, before the user's code for this tile.
    pub(super) fn fetch_first(&self) {
        let form = comptime!(self.pipeline.shared.form);
        if comptime!(form.is_persistent) {
            sync_cube();
        }
        for step in 0..comptime!(form.lead()) {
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

    /// How many of the tile's steps are whole. At most one partial step follows them.
    pub(super) fn whole_steps(&self) -> usize {
        let shared = &self.pipeline.shared;
        let views = shared.views.as_ref().unwrap();
        let whole = views.left.length(Axis::Columns) / comptime!(shared.form.tiling.depth);
        min(max(whole, self.first) - self.first, self.count)
    }

    /// The range of steps in a `pass`. Pass 0 has the whole steps, and pass 1 has the partial step.
    /// Pass 1 first fetches that step, because the loop has prefetched only zeros for it.
    pub(super) fn begin_pass(&self, pass: usize) -> (usize, usize) {
        let whole = self.whole_steps();
        let (first, end) = (pass * whole, select(pass == 0, whole, self.count));
        if pass == 1 && first < end {
            // Each wave replaces only the zeros that it fetched itself, so this needs no barrier.
            await_copies(0usize);
            let transfers = self.transfers(first, false);
            #[unroll]
            for number in 0..transfers.len() {
                let transfer = &transfers[number];
                transfer.to.store(&transfer.from.load());
            }
        }
        (first, end)
    }

    /// Waits for the operands of a step.
    pub(super) fn begin_step(&self) {
        self.await_stage(comptime!(self.pipeline.shared.form.lead() - 1));
    }

    /// Starts to fetch the operands of a later step, while `step` is multiplied.
    pub(super) fn fetch_ahead(&self, step: usize) -> Sequence<PendingCopy> {
        let copies = self.start_fetch(step + comptime!(self.pipeline.shared.form.lead()));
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
            sync_lds();
        }
    }

    /// Brings the operands of `step`, if the tile has such a step, as one group of copies.
    #[allow(
        clippy::if_same_then_else,
        reason = "only the second condition is a branch of the kernel"
    )]
    fn fetch(&self, step: usize) {
        let form = comptime!(self.pipeline.shared.form);
        // A counted wait is right only if every group issues all its direct loads.
        if comptime!(form.is_direct && !form.holds_all) {
            self.fetch_always(step);
        } else if step < self.count {
            self.fetch_always(step);
        }
        commit_copies();
    }

    fn fetch_always(&self, step: usize) {
        let copies = self.start_fetch(step);
        #[unroll]
        for number in 0..copies.len() {
            copies.index(number).finish();
        }
    }

    /// Starts to bring the operands of `step` into LDS. Past the end of K they are zeros.
    fn start_fetch(&self, step: usize) -> Sequence<PendingCopy> {
        let transfers = self.transfers(step, comptime!(self.pipeline.shared.form.has_passes));
        let mut copies = Sequence::new();
        #[unroll]
        for number in 0..transfers.len() {
            let transfer = &transfers[number];
            copies.push(transfer.from.start_copy(&transfer.to));
        }
        copies
    }

    /// The windows of each piece of `step`.
    fn transfers(&self, step: usize, #[comptime] only_whole_steps: bool) -> Sequence<Transfer> {
        let (shared, form) = (&self.pipeline.shared, comptime!(self.pipeline.shared.form));
        let views = shared.views.as_ref().unwrap();
        let (left, right) = shared.stage(step);
        let (left_corner, right_corner) = shared.corners(&self.origin, self.first + step);
        let mut transfers = Sequence::new();
        #[unroll]
        for number in 0..comptime!(form.pieces.len()) {
            let piece = comptime!(form.pieces[number]);
            let (side, copier) = (comptime!(piece.side), comptime!(form.copier(piece.side)));
            let start = corner(&left_corner, &right_corner, piece);
            let from = if comptime!(self.rows.is_none() || side != form.side_of_a()) {
                shared
                    .cut(&views.of(piece), side, only_whole_steps)
                    .window(copier, &start)
            } else if comptime!(only_whole_steps != form.has_passes) {
                self.rows.as_ref().unwrap().view.window(copier, &start)
            } else if comptime!(side == 0) {
                self.rows
                    .as_ref()
                    .unwrap()
                    .first
                    .moved(0usize, start.column())
            } else {
                self.rows.as_ref().unwrap().first.moved(start.row(), 0usize)
            };
            let stage = if comptime!(side == 0) {
                left.clone()
            } else {
                right.clone()
            };
            let place = Origin::at(comptime!(piece.to[0]), comptime!(piece.to[1]));
            let to = stage.window(copier, &place);
            transfers.push(Transfer { from, to });
        }
        transfers
    }
}
