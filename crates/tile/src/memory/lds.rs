//! Blocks of LDS, which views borrow.

use cubecl::prelude::*;

use super::notes::Notes;
use super::{
    space::{Memory, Space},
    view::{View, ViewExpand},
};
use crate::{
    Descriptor, Extent, Format, LdsLayout,
    algebra::{
        arch::{build::refuse, group},
        emit::{
            emitter::{Condition, Emitter},
            index::Index,
        },
    },
    lds::Boxes,
};
use wavetile_layout::descriptor::{Part, Strided};

kernel_type! {
    /// A block of LDS that several views may borrow in turn, such as a GEMM's main loop and then
    /// its epilogue. As a kernel parameter it comes from [`Plan::lds_block`](crate::Plan::lds_block),
    /// which checks the total before launch.
    Lds => LdsExpand {
        pub(in crate::algebra) memory: Memory,
        pub(in crate::algebra) bytes: usize,
    }
}

impl IntoMut for LdsExpand {
    fn into_mut(self, _: &Scope) -> Self {
        self
    }
}

#[cube]
impl Lds {
    /// Allocates `bytes` for the workgroup.
    pub fn new(#[comptime] bytes: usize) -> Lds {
        intrinsic!(|scope| {
            let alignment = if bytes > 0 {
                group::operand_alignment(scope)
            } else {
                1
            };
            LdsExpand {
                memory: super::arena::block(scope, bytes, alignment),
                bytes,
            }
        })
    }

    /// Its size in bytes.
    pub fn bytes(&self) -> comptime_type!(usize) {
        intrinsic!(|_| self.bytes)
    }

    /// The bytes that [`Tile::redistribute_in`](crate::Tile::redistribute_in) can use if you pass
    /// it this block. For an empty block, that is the room in the kernel's scratch region.
    pub fn room(&self) -> comptime_type!(usize) {
        intrinsic!(|scope| match self.bytes {
            0 => super::arena::room_for_scratch(scope),
            bytes => bytes,
        })
    }

    /// A view at the start of the block. The layout must be static. For runtime strides, use
    /// [`Plan::lds`](crate::Plan::lds), which passes them as launch arguments.
    pub fn view(&self, #[comptime] layout: LdsLayout) -> View {
        intrinsic!(|scope| self.view(scope, &layout, 0.into()))
    }

    /// A view that begins `start` bytes into the block. The expression must show at compile time
    /// that the view fits, as `step % 2 * bytes` does.
    pub fn view_at(&self, #[comptime] layout: LdsLayout, start: usize) -> View {
        intrinsic!(|scope| self.view(scope, &layout, Index::of(scope, start)))
    }

    /// A dense row-major view at the start of the block, with `columns` elements in each row.
    /// `widest` is the plain layout for the largest possible `columns`.
    pub fn packed_view(&self, #[comptime] widest: LdsLayout, columns: usize) -> View {
        intrinsic!(|scope| {
            let emitter = Emitter::new(scope);
            let view = self.view(scope, &widest, 0.into());
            let shape = [0, 1].map(|axis| view.length(&emitter, axis).constant);
            if LdsLayout::plain(view.format, shape).ok() != Some(widest) {
                refuse(
                    scope,
                    format!("only a plain layout can be packed, not {widest}"),
                );
            }
            let (size, columns) = (
                view.format.bytes().into(),
                emitter.min(Index::of(scope, columns), shape[1].into()),
            );
            let parts = [
                Part::new(0, shape[0].into(), emitter.mul(columns, size)),
                Part::new(1, columns, size),
            ];
            ViewExpand {
                strided: Strided::new(0.into(), parts),
                ..view
            }
        })
    }

    /// A dense row-major view at the start of the block, whose lengths are both runtime values. If
    /// that many elements do not fit the block, the view has no rows.
    pub fn dense_view(&self, #[comptime] format: Format, rows: usize, columns: usize) -> View {
        intrinsic!(|scope| {
            let (emitter, size) = (Emitter::new(scope), format.bytes());
            // A larger block has been refused already.
            let capacity = self.bytes.min(1 << 30) / size * format.per_byte();
            let view = match LdsLayout::plain(format, [1, capacity.max(1)]) {
                Ok(layout) => self.view(scope, &layout, 0.into()),
                Err(error) => unreachable!("one row is a valid layout: {error}"),
            };
            let [rows, columns] = [rows, columns].map(|it| Index::coordinate(scope, it));
            let fits = fits_in::expand(
                scope,
                emitter.expand(rows),
                emitter.expand(columns),
                capacity,
            );
            let rows =
                emitter.select_index(Condition::When(fits.read_value(scope)), rows, 0.into());
            let parts = [
                Part::new(0, rows, emitter.mul(columns, size.into())),
                Part::new(1, columns, size.into()),
            ];
            ViewExpand {
                strided: Strided::new(0.into(), parts),
                ..view
            }
        })
    }
}

#[cube]
fn fits_in(rows: usize, columns: usize, #[comptime] capacity: usize) -> bool {
    let area = u64::cast_from(rows) * u64::cast_from(columns);
    max(rows, columns) <= capacity && area <= comptime!(capacity as u64)
}

impl LdsExpand {
    pub(in crate::algebra) fn view(
        &self,
        scope: &Scope,
        layout: &LdsLayout,
        start: Index,
    ) -> ViewExpand {
        if !layout.descriptor().is_static() {
            refuse(
                scope,
                format!("the LDS layout {layout} is not static; pass it with `Plan::lds`"),
            );
        }
        if start.facts().max.saturating_add(layout.bytes()) > self.bytes {
            let from = match start.facts().max {
                usize::MAX => "a start with no bound".to_owned(),
                most => format!("a start of up to {most}"),
            };
            refuse(
                scope,
                format!(
                    "{} bytes of {layout} from {from} do not fit a block of {} bytes",
                    layout.bytes(),
                    self.bytes
                ),
            );
        }
        let format = layout.format();
        let strided: Strided<Extent> = layout.descriptor().in_bytes(format);
        Notes::note_rank(scope, strided.rank());
        let space = Space::Lds {
            start: self.memory.address(&Emitter::new(scope), start),
            swizzle: *layout.swizzle(),
            is_operand: layout.is_operand(),
        };
        ViewExpand {
            memory: Memory {
                space,
                ..self.memory
            },
            format,
            strided: strided.map(|number| number.get().into()),
            padding: Vec::new(),
            divisors: Vec::new(),
            selection: Default::default(),
            writable: true,
            _overflow_check: Default::default(),
        }
    }
}

impl ViewExpand {
    /// Its layout, if it is a whole static operand that is aligned for `wgmma` and tensor copies.
    pub(in crate::algebra) fn operand_layout(&self, scope: &Scope) -> Option<LdsLayout> {
        let Space::Lds {
            start,
            swizzle,
            is_operand: true,
        } = self.memory.space
        else {
            return None;
        };
        let ([rows, columns], size) = (self.strided.parts(), self.format.bytes()) else {
            return None;
        };
        let emitter = Emitter::new(scope);
        let (first, _) = self.locate(&emitter, &[0.into(); 2]);
        (start.alignment() >= Boxes::ALIGNMENT && first.known() == Some(0)).then_some(())?;
        let [height, width] = self.matrix_lengths(&emitter).map(|length| length.known());
        let strides = [rows.stride.known()? / size, columns.stride.known()? / size];
        let [shape, strides] = [[height?, width?], strides].map(|pair| pair.map(Extent::Static));
        let layout = LdsLayout::new(self.format, Descriptor::mixed(&shape, &strides).ok()?).ok()?;
        Some(layout.swizzled(swizzle).ok()?.as_operand())
    }
}
