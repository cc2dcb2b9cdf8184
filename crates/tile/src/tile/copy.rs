//! Asynchronous copies from one window to another.

use cubecl::prelude::*;

use super::{
    contents::TileExpand,
    window::{Window, WindowExpand},
};
use crate::algebra::emit::emitter::Emitter;

kernel_type! {
    /// A copy that [`Window::start_copy`] began.
    ///
    /// Before you read its destination, call these in order: [`finish`](Self::finish),
    /// [`commit_copies`](crate::isa::commit_copies()), [`await_copies`](crate::isa::await_copies())
    /// and a barrier.
    #[must_use = "where the copy goes through registers, only `finish` stores it"]
    PendingCopy => PendingCopyExpand {
        /// What is still to be stored, if the copy goes through registers.
        held: Option<(TileExpand, WindowExpand)>,
    }
}

impl IntoMut for PendingCopyExpand {
    fn into_mut(self, _: &Scope) -> Self {
        self
    }
}

#[cube]
impl Window {
    /// Starts to copy this window to the window `to`, which must have the same distribution. The
    /// elements are converted to the format of `to`. Elements outside this view arrive as zero.
    ///
    /// Aligned copies from global memory to LDS are asynchronous on a device that has `cp.async`.
    /// They are also asynchronous on gfx950, if each lane copies 16 bytes at a time and a wave's
    /// lanes fill consecutive bytes of LDS, apart from a swizzle among them.
    ///
    /// Any other copy loads into registers now, and stores in [`PendingCopy::finish`]. Put the work
    /// that hides the load's latency between the two calls. All lanes of a wave must reach both
    /// calls together.
    pub fn start_copy(&self, to: &Window) -> PendingCopy {
        intrinsic!(|scope| {
            let emitter = Emitter::new(scope);
            let started =
                (self.distribution, self.view.format) == (to.distribution, to.view.format) && {
                    let (from, to) = (self.transfer(&emitter), to.transfer(&emitter));
                    from.in_bytes_with(&to).is_some_and(|(from, to)| {
                        from.start_copies(&emitter, to) || from.start_direct_loads(&emitter, to)
                    })
                };
            if started {
                to.view.check_not_awaited(scope);
            }
            PendingCopyExpand {
                held: (!started).then(|| {
                    (
                        self.__expand_load_method(scope),
                        to.__expand_clone_method(scope),
                    )
                }),
            }
        })
    }
}

#[cube]
impl PendingCopy {
    /// Stores whatever the copy holds in registers.
    pub fn finish(&self) {
        intrinsic!(|scope| {
            if let Some((tile, to)) = &self.held {
                to.__expand_store_method(scope, tile);
            }
        })
    }
}
