//! Asynchronous stores by tensor copies (TMA stores).

use cubecl::prelude::*;

use super::{Tile, TileExpand, Window, WindowExpand};
use crate::{
    Axis, Digit, Distribution, WIDEST_ACCESS,
    algebra::{
        arch::{Operation, build::PerKernel, group, op},
        emit::{
            emitter::{Condition, Emitter},
            index::Index,
            variable::block,
        },
        memory::stream::{Stream, Streams, await_stores, in_first_lane},
    },
    lds::Boxes,
};
use wavetile_layout::distribution::Exchange;

#[cube]
impl Window {
    /// Whether [`stream`](Self::stream) uses tensor copies for this window. It does if all of these
    /// hold: the plan [streams](crate::Plan::stream) the view, each wave holds 16 whole rows as in
    /// the accumulators of `wgmma`, and the window starts at a tile of the grid.
    pub fn streams(&self) -> comptime_type!(bool) {
        intrinsic!(|scope| self.stream_for(scope).is_some())
    }

    /// Like [`store`](Self::store), but the elements may reach memory at any time before the kernel
    /// ends. The kernel must therefore not load those elements, or store to them again.
    ///
    /// Where the window [streams](Self::streams), each wave passes its rows through LDS to a tensor
    /// copy. Inside [`Grid::tiles`](crate::Grid::tiles) it does not wait for that copy.
    pub fn stream(&self, tile: &Tile) {
        intrinsic!(|scope| match self.stream_for(scope) {
            Some((number, piece)) => self.stream_pieces(scope, tile, number, piece),
            None => self.__expand_store_method(scope, tile),
        })
    }
}

impl WindowExpand {
    /// The number of its view's stream, and the distribution of the piece that fills one slot.
    fn stream_for(&self, scope: &Scope) -> Option<(usize, Distribution)> {
        let (number, copies) = Streams::with(scope, |streams| {
            let mut all = streams.all.iter();
            let is_whole = !self.view.is_picked() && !self.view.is_indexed();
            let number = all.position(|it| is_whole && it.view == self.view.identity())?;
            Some((number, streams.all[number].copies))
        })?;
        let boxes = copies.boxes;
        let (held, [rows, columns]) = (self.distribution, boxes.shape);
        let waves = held.workgroup().waves;
        let piece = held.sliced(Axis::Rows, rows * waves).ok()?;
        let piece = piece.sliced(Axis::Columns, columns).ok()?;
        let index = self.index(&Emitter::new(scope));
        let corner = &index[index.len() - 2..];
        let fits = piece.wave_digits() == [Digit::rows(waves, rows)]
            && (0..2).all(|axis| held.shape()[axis].is_multiple_of(piece.shape()[axis]))
            && corners(held, piece).all(|it| Exchange::renaming(&held, &piece, it).is_some())
            && corner
                .iter()
                .all(|it| !it.may_be_negative(scope) && !it.is_on_overlapping_grid(scope))
            && corner[0].alignment() >= copies.line_multiple()
            && corner[1].alignment().saturating_mul(boxes.format.bytes()) >= WIDEST_ACCESS;
        fits.then_some((number, piece))
    }

    fn stream_pieces(&self, scope: &Scope, tile: &TileExpand, number: usize, piece: Distribution) {
        let Some(contents) = self.storable(scope, tile) else {
            return;
        };
        let (tile, shape) = (contents.tile(scope), piece.shape());
        let stream = Streams::with(scope, |streams| streams.all[number].clone());
        let boxes = Boxes::new(self.view.format, shape, Axis::Columns);
        let layout = boxes.expect("a slot is a box for each wave").layout();
        let slots = stream.lds.bytes / layout.bytes();
        // The earlier stores of another block are not known here, so any slot may be in use.
        let known = stream.filled.filter(|it| it.0 == block(scope));
        let mut filled = known.map_or(slots, |it| it.1);
        let mut corners = corners(self.distribution, piece).peekable();
        while corners.peek().is_some() {
            if filled == slots {
                await_stores(scope);
                filled = 0;
            }
            let batch = Vec::from_iter(
                (filled..slots)
                    .map(|it| it * layout.bytes())
                    .zip(&mut corners),
            );
            for &(start, corner) in &batch {
                let part = tile.__expand_slice_method(scope, Axis::Rows, corner[0], shape[0]);
                let part = part.__expand_slice_method(scope, Axis::Columns, corner[1], shape[1]);
                let slot = stream.lds.view(scope, &layout, start.into());
                slot.__expand_first_window_method(scope, piece)
                    .__expand_store_method(scope, &part);
            }
            group::fence(scope);
            sync_plane::expand(scope);
            in_first_lane(&Emitter::new(scope), |emitter| {
                for &(start, corner) in &batch {
                    self.store_box(emitter, &stream, start, corner);
                }
            });
            filled += batch.len();
        }
        Streams::with(scope, |it| {
            it.all[number].filled = Some((block(scope), filled))
        });
        if !Streams::with(scope, |streams| streams.is_awaited_later) {
            await_stores(scope);
        }
    }

    /// Copies the wave's rows of the piece at `corner` from the slot at `start`.
    fn store_box(&self, emitter: &Emitter<'_>, stream: &Stream, start: usize, corner: [usize; 2]) {
        let (workgroup, boxes) = (self.distribution.workgroup(), stream.copies.boxes);
        let wave = emitter.wave(workgroup);
        let (row, mut index) = (emitter.mul(wave, boxes.lines().into()), self.index(emitter));
        let rank = index.len();
        index[rank - 2] = emitter.add(index[rank - 2], row.plus(corner[0]));
        index[rank - 1] = index[rank - 1].plus(corner[1]);
        let inside = |all, (axis, &at): (usize, &Index)| {
            emitter.both(all, emitter.less(at, self.view.length(emitter, axis)))
        };
        let is_inside = index.iter().enumerate().fold(Condition::Always, inside);
        emitter.when(is_inside, |emitter| {
            let offset = emitter.mul(row, boxes.line_bytes.into()).plus(start);
            let mut operands = vec![
                stream.lds.memory.chunk_before_swizzle(emitter, offset),
                stream.map,
            ];
            operands.extend(stream.copies.coordinates(emitter, &index));
            op::emit(
                emitter.scope,
                Operation::StoreBox {
                    rank: operands.len() - 2,
                },
                operands.into_iter().map(Into::into),
            );
        });
    }
}

/// Where each piece starts in a tile, row by row.
fn corners(held: Distribution, piece: Distribution) -> impl Iterator<Item = [usize; 2]> {
    let starts = move |axis: usize| (0..held.shape()[axis]).step_by(piece.shape()[axis]);
    starts(0).flat_map(move |row| starts(1).map(move |column| [row, column]))
}
