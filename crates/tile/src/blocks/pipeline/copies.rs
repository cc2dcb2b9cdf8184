//! Stages that a producer fills by tensor copies, while the consumers multiply.

use cubecl::prelude::*;

use super::argument::{Maps, Shared, corner};
use crate::{Ring, produce};

/// The ring of a pipeline. The producer and the consumers count steps across all their tiles.
#[derive(CubeType, Clone)]
#[expand(derive(Clone))]
pub(super) struct Copies {
    pub ring: Ring,
    /// The steps of the tiles that the consumers have finished.
    pub done: RuntimeCell<usize>,
}

/// Starts the producer, if the pipeline has one.
#[cube]
pub(super) fn start(shared: &Shared) -> ComptimeOption<Copies> {
    #[comptime]
    match &shared.maps {
        ComptimeOption::None => ComptimeOption::new_None(),
        ComptimeOption::Some(maps) => {
            let ring = Ring::new(
                comptime!(shared.form.tiling.stages),
                comptime!(shared.form.accumulators().workgroup()),
                comptime!(shared.form.cluster),
            );
            let done = RuntimeCell::<usize>::new(0usize);
            produce(|| fill(shared, maps, &ring));
            ComptimeOption::new_Some(Copies { ring, done })
        }
    }
}

/// All that the producer does.
#[cube]
fn fill(shared: &Shared, maps: &Maps, ring: &Ring) {
    let cursor = shared.cursor();
    let mut count = 0usize;
    for slot in shared.grid.tiles() {
        let place = shared.place(&slot, &cursor);
        if place.exists {
            let (first, steps) = shared.steps_at(&place.origin);
            for step in first..first + steps {
                ring.reserve(count, comptime!(shared.form.copied_bytes()));
                let start = shared.stage_start(count);
                let (left, right) = shared.corners(&place.origin, step);
                #[unroll]
                for number in 0..comptime!(shared.form.pieces.len()) {
                    let piece = comptime!(shared.form.pieces[number]);
                    let to = comptime!(shared.form.copied_to(piece));
                    let to = shared.lds.view_at(comptime!(to.0), start + comptime!(to.1));
                    ring.load(count, &maps.of(piece), &corner(&left, &right, piece), &to);
                }
                count += 1;
            }
        }
    }
    ring.drain(count);
}
