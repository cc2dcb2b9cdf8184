//! The loops over a pipeline's tiles and steps. They put the waits around the user's code, and
//! refuse a kernel whose control flow would not match the copies.

use std::{cell::Cell, rc::Rc};

use cubecl::{prelude::*, unexpanded};
use pliron::{basic_block::BasicBlock, context::Ptr};

use super::{
    PipelineExpand, PipelineTile, PipelineTileExpand, Step, StepExpand, copies::CopiesExpand,
    groups::PlaceExpand, scales::NextScales, windows::own_rows,
};
use crate::{
    isa::{await_copies, schedule, sync_lds},
    quant::Scales,
    refuse,
};

/// CubeCL fails a kernel that still has this error at its end. The loop over the tiles removes it.
const NO_TILES: &str =
    "the kernel never loops over its pipeline; write `for tile in pipeline.tiles()`";

/// Something that must happen once, in one block of the kernel.
#[derive(Clone, Debug)]
pub(super) struct Progress {
    block: Option<Ptr<BasicBlock>>,
    state: Rc<Cell<State>>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum State {
    Due,
    Running,
    Done,
}

impl Progress {
    fn new(scope: &Scope) -> Self {
        Progress {
            block: scope.inserter().get_insertion_block(scope.ctx()),
            state: Rc::new(Cell::new(State::Due)),
        }
    }

    pub fn expecting_tiles(scope: &Scope) -> Self {
        scope.push_error(NO_TILES);
        Self::new(scope)
    }

    /// Runs `work` if it has not run yet and `scope` is in the right block. Returns whether it ran.
    fn run(&self, scope: &Scope, work: impl FnOnce()) -> bool {
        let is_due = self.state.get() == State::Due && self.block == Self::new(scope).block;
        if is_due {
            self.state.set(State::Running);
            work();
            self.state.set(State::Done);
        }
        is_due
    }
}

fn misplaced(scope: &Scope, what: &str) {
    let reason = format!(
        "the loop over `{what}` must run exactly once, outside any branch or other loop and before \
         any `terminate!`, since the copies to LDS run ahead of it; put the condition inside it"
    );
    refuse::expand(scope, reason);
}

/// A loop of the kernel from `first` up to `end`.
fn each(
    scope: &Scope,
    first: NativeExpand<usize>,
    end: NativeExpand<usize>,
    mut body: impl FnMut(&Scope, NativeExpand<usize>),
) {
    RangeExpand::new(first, end).expand(scope, &mut body);
}

/// Runs the user's loop `body`, and refuses the kernel if the body can exit early.
fn whole<T>(scope: &Scope, body: &mut dyn FnMut(&Scope, T), item: T) {
    // The body gets its own break flag, so that its `break` cannot reach one of the pipeline's loops.
    let before = *scope.expand_state();
    let flag = scope.create_local_mut(bool::__expand_as_type(scope), None);
    scope.expand_state_mut().inv_break_flag = Some(flag);
    scope.expand_state_mut().may_return = false;
    body(scope, item);
    let after = std::mem::replace(&mut *scope.expand_state_mut(), before);
    if after.may_break || after.may_return {
        let reason = "`break` or `terminate!` leaves a loop of a pipeline, whose copies would then wait \
                      for ever; use `if` to skip the work of a tile or a step";
        refuse::expand(scope, reason.into());
    }
}

/// Declares a type that a kernel's `for` loop can iterate over.
macro_rules! iterable {
    ($(#[$doc:meta])* $name:ident => $expand:ident($owner:ty), $item:ty, $item_expand:ty) => {
        kernel_type! {
            $(#[$doc])*
            $name => $expand {
                pub(super) owner: $owner,
            }
        }

        never_unrolled!($item_expand);

        impl IntoMut for $expand {
            fn into_mut(self, _: &Scope) -> Self {
                self
            }
        }

        impl Iterator for $name {
            type Item = $item;

            fn next(&mut self) -> Option<$item> {
                unexpanded!()
            }
        }

        impl Iterable for $expand {
            type Item = $item_expand;

            fn expand(self, scope: &Scope, body: &mut dyn FnMut(&Scope, $item_expand)) {
                self.owner.run_loop(scope, body);
            }

            fn expand_unroll(self, scope: &Scope, body: &mut dyn FnMut(&Scope, $item_expand)) {
                self.owner.run_loop(scope, body);
            }
        }
    };
}

iterable! {
    /// A workgroup's tiles, for a `for` loop. See [`Pipeline::tiles`](crate::Pipeline::tiles).
    Tiles => TilesExpand(PipelineExpand), PipelineTile, PipelineTileExpand
}

iterable! {
    /// A tile's steps, for a `for` loop. See [`PipelineTile::steps`].
    Steps => StepsExpand(PipelineTileExpand), Step, StepExpand
}

impl PipelineExpand {
    fn run_loop(&self, scope: &Scope, body: &mut dyn FnMut(&Scope, PipelineTileExpand)) {
        let others = scope.pop_errors().into_iter().filter(|it| it != NO_TILES);
        others.for_each(|error| scope.push_error(error));
        let mut run_tile = |scope: &Scope, place: PlaceExpand| {
            let (first, count) = self.shared.__expand_steps_at_method(scope, &place.origin);
            let tile = PipelineTileExpand {
                pipeline: self.clone(),
                rows: own_rows::expand(scope, &self.shared, &place),
                is_busy: self.shared.__expand_is_busy_method(scope, &place),
                origin: place.origin,
                first,
                count,
                progress: Progress::new(scope),
            };
            if let ComptimeOptionExpand::None = self.ring {
                tile.__expand_fetch_first_method(scope);
            }
            whole(scope, body, tile.clone());
            if tile.progress.state.get() != State::Done {
                misplaced(scope, "tile.steps()");
            }
        };
        let cursor = self.shared.__expand_cursor_method(scope);
        let mut each = |scope: &Scope, slot| {
            let place = self.shared.__expand_place_method(scope, &slot, &cursor);
            branch::if_expand(scope, place.exists, |scope| run_tile(scope, place));
        };
        let tiles = self.shared.grid.__expand_tiles_method(scope);
        if !self.progress.run(scope, || tiles.expand(scope, &mut each)) {
            misplaced(scope, "pipeline.tiles()");
        }
    }
}

impl PipelineTileExpand {
    fn run_loop(&self, scope: &Scope, body: &mut dyn FnMut(&Scope, StepExpand)) {
        let mut scales = NextScales::first(scope, self);
        let run = || match &self.pipeline.ring {
            ComptimeOptionExpand::Some(CopiesExpand {
                ring,
                done: finished,
            }) => {
                let done = finished.__expand_read_method(scope);
                each(scope, 0_usize.into(), self.count, |scope, number| {
                    let count = done.__expand_add_method(scope, number);
                    ring.__expand_acquire_method(scope, count);
                    let scales = scales.take(scope, self, number);
                    whole(scope, body, self.step(scope, number, count, scales));
                    ring.__expand_release_method(scope, count);
                });
                finished.__expand_store_method(scope, done.__expand_add_method(scope, self.count));
            }
            ComptimeOptionExpand::None => {
                self.__expand_before_steps_method(scope);
                let mut steps = |scope: &Scope, first, end| {
                    each(scope, first, end, |scope, number| {
                        self.step_of_windows(scope, number, &mut scales, body);
                    });
                };
                // Both passes share one copy of the user's code.
                match self.pipeline.shared.form.has_passes {
                    true => each(scope, 0_usize.into(), 2_usize.into(), |scope, pass| {
                        let (first, end) = self.__expand_begin_pass_method(scope, pass);
                        steps(scope, first, end);
                    }),
                    false => steps(scope, 0_usize.into(), self.count),
                }
                await_copies::expand(scope, 0);
            }
        };
        if !self.progress.run(scope, run) {
            misplaced(scope, "tile.steps()");
        }
    }

    /// Runs the user's `body` for step `number`, with the waits and copies around it, when all the
    /// waves copy.
    fn step_of_windows(
        &self,
        scope: &Scope,
        number: NativeExpand<usize>,
        scales: &mut NextScales,
        body: &mut dyn FnMut(&Scope, StepExpand),
    ) {
        let form = self.pipeline.shared.form;
        let fetches = !form.holds_all && !form.looks_ahead();
        // Loads to registers can start at once, but direct loads only when their stage is free.
        let is_late = form.refills_own_stage() && form.is_direct;
        let fetch = || self.__expand_fetch_ahead_method(scope, number);
        if fetches {
            self.__expand_begin_step_method(scope);
        }
        // AMD counts all loads in one counter. If the next scales were loaded earlier, the wait
        // above would include them.
        let scales = scales.take(scope, self, number);
        let early = (fetches && !is_late).then(fetch);
        let step = self.step(scope, number, number, scales);
        whole(scope, body, step.clone());
        step.__expand_look_ahead_method(scope);
        if form.refills_own_stage() {
            sync_lds::expand(scope);
        }
        let copies = early.or_else(|| is_late.then(fetch));
        for copy in copies.iter().flat_map(SequenceExpand::iter_cloned) {
            copy.__expand_finish_method(scope);
        }
        for (work, count) in form.order() {
            schedule::expand(scope, work, count);
        }
    }

    /// Step `number` of this tile, which is the `count`th to take a stage.
    fn step(
        &self,
        scope: &Scope,
        number: NativeExpand<usize>,
        count: NativeExpand<usize>,
        scales: SequenceExpand<Scales>,
    ) -> StepExpand {
        let (left, right) = self.pipeline.shared.__expand_stage_method(scope, count);
        StepExpand {
            tile: self.clone(),
            number,
            left: left.__expand_read_only_method(scope),
            right: right.__expand_read_only_method(scope),
            scales,
            progress: Progress::new(scope),
        }
    }
}

#[cube]
impl PipelineTile {
    pub(super) fn check_steps_are_over(&self) {
        intrinsic!(|scope| if self.progress.state.get() != State::Done {
            let reason = "`tile.lds()` is used before the loop over `tile.steps()` has ended, but until \
                          then that LDS holds the operands; take a block of your own from the plan";
            refuse::expand(scope, reason.into());
        })
    }
}

#[cube]
impl Step {
    /// Prepares the next step, if the waves do that while a product runs. This happens once in each
    /// step: in the first product that is outside any branch, or else at the end of the step.
    pub(super) fn look_ahead(&self) {
        intrinsic!(|scope| if self.tile.pipeline.shared.form.looks_ahead() {
            (self.progress).run(scope, || {
                self.tile.__expand_prepare_next_method(scope, self.number)
            });
        })
    }
}
