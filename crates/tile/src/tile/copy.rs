//! Copies that make no tile: from one window to another, and from one view to another.

use cubecl::prelude::*;

use super::{
    contents::TileExpand,
    convert_words,
    window::{Window, WindowExpand},
};
use crate::{
    Overflow, View, ViewExpand, Workgroup,
    algebra::{
        arch::{agreement, build::refuse},
        emit::{emitter::Emitter, words},
        memory::transfer::RowCopy,
    },
};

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

#[cube]
impl View {
    /// Copies each element of `source` to the same row and column of this view, in its format.
    /// Only the rows and columns that both views have are copied. Every thread of the `workgroup`
    /// must make the same call.
    ///
    /// Unlike a window, this copy has no fixed shape. Each lane stores an aligned vector, wherever a
    /// row starts and however long it is, so it suits rows that are misaligned or fit a tile badly.
    /// That needs contiguous rows in both views. Other views are copied one element at a time.
    ///
    /// Each view is one matrix, such as a [`region`](Self::region), in global memory or in LDS. It
    /// cannot be padded, indexed, or in a 4-bit format. As for any other access to LDS, put a barrier
    /// between a copy and another wave's use of the same bytes.
    ///
    /// The two views must not overlap, unless they are the same view. The copy writes no zeros
    /// beyond the source's edges, so a kernel that copies to an operand of a product is refused.
    pub fn copy_from(
        &self,
        source: &View,
        #[comptime] workgroup: Workgroup,
        #[comptime] overflow: Overflow,
    ) {
        intrinsic!(|scope| {
            agreement::check_workgroup(scope, workgroup);
            for (name, view) in [("source", source), ("destination", self)] {
                if let Some(fault) = view.copy_fault() {
                    return refuse(scope, format!("the {name} of `copy_from` {fault}"));
                }
            }
            // A workgroup with no threads has been refused already.
            if !self.takes_stores(scope) || workgroup.threads() == 0 {
                return;
            }
            self.note_copy(scope);
            let convert = |scope: &Scope, loaded: &[_], count| {
                let loaded = words::sequence(scope, loaded);
                let converted = convert_words::expand(
                    scope,
                    &loaded,
                    count,
                    source.format,
                    self.format,
                    overflow,
                );
                words::values(scope, &converted)
            };
            RowCopy::new(&Emitter::new(scope), [source, self], workgroup, &convert).emit(scope);
        })
    }
}

impl ViewExpand {
    /// The reason, if any, why [`View::copy_from`] cannot take this view.
    fn copy_fault(&self) -> Option<&'static str> {
        if self.rank() > 2 {
            Some("has batch axes; choose one matrix with `region` or `pick`")
        } else if self.format.is_packed() {
            Some("has 4-bit elements; copy them with a window")
        } else if self.is_indexed() || !self.padding.is_empty() {
            Some("is indexed or padded; copy it with a window")
        } else {
            None
        }
    }
}
