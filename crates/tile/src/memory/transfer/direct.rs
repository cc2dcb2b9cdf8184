//! Copies from global memory to LDS with gfx950's direct loads. In a direct load, the lanes of a
//! wave write consecutive bytes of LDS.
//!
//! A lane cannot choose where in LDS its 16 bytes go, so the swizzle is applied to the source
//! addresses instead. Each lane fetches the elements that belong at its fixed LDS address. With
//! ordinary stores, another lane of the same wave would have written those elements.

use wavetile_layout::Swizzle;

use super::Transfer;
use crate::{
    WIDEST_ACCESS,
    algebra::{
        arch::{self, Operation, direct},
        emit::{
            emitter::Emitter,
            index::{Facts, Index},
        },
        memory::{
            edge::Cover,
            placement::Placement,
            space::{Space, access_type, swizzled},
        },
    },
};

impl Transfer {
    /// Starts direct loads from this window to `to`. Returns false if they cannot be used.
    pub fn start_direct_loads(&self, emitter: &Emitter<'_>, to: &Transfer) -> bool {
        self.try_direct_loads(emitter, to).is_some()
    }

    fn try_direct_loads(&self, emitter: &Emitter<'_>, to: &Transfer) -> Option<()> {
        arch::host_of(emitter.scope, Operation::DirectLoad)?;
        let Space::Lds { start, swizzle, .. } = to.memory.space else {
            return None;
        };
        let origin = to.view.locate(emitter, &to.origin).0;
        (self.is_whole_chunks(to)
            && self.knows_indices(swizzle)
            && to.is_filled_by_waves(emitter, origin, swizzle))
        .then_some(())?;
        let buffer = self.buffer(emitter)?;

        let distribution = self.placement.distribution;
        let (threads, lanes) = (
            distribution.workgroup().threads(),
            distribution.workgroup().wave_size,
        );
        let first = Facts::new(lanes.ilog2(), threads - lanes);
        let first = Index::variable(direct::first_thread(emitter.scope), first);
        let leader = Placement::of_thread(emitter, distribution, first);
        let lane = emitter.rem(self.placement.thread, lanes);
        direct::await_lds(emitter.scope);
        emitter.when(leader.stores(emitter), |emitter| {
            for run in &self.runs {
                let register = run.registers[0];
                let place =
                    emitter.add(origin, to.view.distance(emitter, leader.position(register)));
                let source = match swizzle == Swizzle::NONE {
                    true => lane,
                    false => {
                        let own = emitter.add(place, emitter.mul(lane, WIDEST_ACCESS.into()));
                        let offset = swizzled(emitter, swizzle.inverse(), own);
                        emitter.rem(emitter.div(offset, WIDEST_ACCESS), lanes)
                    }
                };
                let source =
                    Placement::of_thread(emitter, distribution, emitter.add(first, source));
                let inside = source.covers(emitter, &buffer.edges, Cover::All, [register; 2]);
                let inside = emitter.both(inside, run.is_data);
                let offset = buffer.offset_at(emitter, run, source.position(register));
                let from = buffer.operands(emitter, offset, WIDEST_ACCESS, inside);
                let chunk = access_type(emitter.scope, WIDEST_ACCESS);
                let into = to.memory.pointer(emitter, emitter.add(start, place), chunk);
                direct::load(emitter.scope, from.into_iter().chain([into]));
            }
        });
        Some(())
    }

    /// Whether each run is one aligned 16-byte chunk in both the source and the destination, and no
    /// edge of a view falls inside a chunk.
    fn is_whole_chunks(&self, to: &Transfer) -> bool {
        let is_uncut = |bound: Index| bound.alignment() >= WIDEST_ACCESS / self.size;
        let edge = self.edges[self.axis.index()];
        (self.aligned, self.run_bytes(), self.axis) == (WIDEST_ACCESS, WIDEST_ACCESS, to.axis)
            && edge.is_none_or(|it| is_uncut(it.first) && is_uncut(it.end))
            && self.view.is_regular()
            && to.is_whole_chunks_of_lds()
    }

    /// Whether a lane has the gather index of the chunk that it fetches for another lane. This
    /// matters only for an indexed view with a swizzle, which must then keep each chunk in its own
    /// row of the tile.
    fn knows_indices(&self, swizzle: Swizzle) -> bool {
        let row = self.placement.distribution.shape()[self.axis.index()] * self.size;
        let keeps_rows = |axis| axis != self.axis && row.is_multiple_of(swizzle.reach(1));
        swizzle == Swizzle::NONE || self.view.lookup().is_none_or(|(axis, _)| keeps_rows(axis))
    }

    /// Whether the lanes of each wave hold consecutive chunks of the tile at `origin`, and
    /// `swizzle` moves a chunk only to the place of another lane of the same wave.
    fn is_filled_by_waves(&self, emitter: &Emitter<'_>, origin: Index, swizzle: Swizzle) -> bool {
        let distribution = self.placement.distribution;
        let (waves, lanes) = (
            distribution.workgroup().waves,
            distribution.workgroup().wave_size,
        );
        let offset = |wave, lane, register| {
            let position = distribution.position(wave, lane, register);
            self.view
                .distance(emitter, position.map(Into::into))
                .known()
        };
        let filled = lanes * WIDEST_ACCESS;
        let is_aligned = |wave| {
            let mut firsts = self
                .runs
                .iter()
                .map(|run| offset(wave, 0, run.registers[0]));
            firsts.all(|first| first.is_some_and(|it| it.is_multiple_of(filled)))
        };
        let stays_in_wave = || {
            swizzle.reach(1) <= filled && origin.alignment() >= filled && (0..waves).all(is_aligned)
        };
        self.view.is_linear()
            && (0..lanes).all(|lane| offset(0, lane, 0) == Some(lane * WIDEST_ACCESS))
            && (swizzle == Swizzle::NONE || stays_in_wave())
    }
}
