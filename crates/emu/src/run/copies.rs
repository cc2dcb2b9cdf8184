//! Copies to LDS that finish as late as a GPU may let them: when they are awaited.

use super::{RawBytes, masks::Masks, memory::Place, workgroup::Workgroup};
use crate::{AccessKind, lanes::Reg, program::CopyAction};

const WORDS: usize = 4;

struct Flight {
    place: Place,
    words: [u32; WORDS],
    /// How many groups its thread has committed since it started, its own included.
    commits: usize,
}

/// The copies that a workgroup has started and not awaited, oldest first.
#[derive(Default)]
pub(super) struct Copies(Vec<Flight>);

impl Copies {
    /// Takes out those of the active threads.
    pub fn split_off(&mut self, masks: &Masks) -> Copies {
        let own = self.0.extract_if(.., |it| masks.is_active(it.place.thread));
        Copies(own.collect())
    }
}

impl Workgroup<'_> {
    pub(super) fn copy(&mut self, action: CopyAction, ins: &[Reg]) {
        let flights = &mut self.copies.0;
        let is_active = |flight: &Flight| self.masks.words()[flight.place.thread] != 0;
        match action {
            CopyAction::Start => {
                for &place in &self.places {
                    let words = std::array::from_fn(|i| self.rows[ins[i]][place.thread]);
                    flights.push(Flight {
                        place,
                        words,
                        commits: 0,
                    });
                    if let Some(shadow) = &mut self.lds_shadow {
                        shadow.unwrite(place.offset..place.offset + 4 * WORDS);
                    }
                    if let Some(shadow) = &mut self.team_shadow {
                        shadow.unwrite(place.offset..place.offset + 4 * WORDS);
                    }
                    if let Some(shadow) = &mut self.async_shadow {
                        shadow.set_copier(place.offset, Some(place.thread));
                    }
                }
            }
            CopyAction::Commit => {
                for flight in flights {
                    flight.commits += usize::from(is_active(flight));
                }
            }
            CopyAction::Await { pending } => {
                let lds = RawBytes::of(&self.lds);
                self.places.clear();
                for flight in
                    flights.extract_if(.., |flight| is_active(flight) && flight.commits > pending)
                {
                    lds.store::<4, WORDS>(flight.place.offset, |i| flight.words[i]);
                    self.places.push(flight.place);
                    if let Some(shadow) = &mut self.async_shadow {
                        shadow.set_copier(flight.place.offset, None);
                    }
                }
                self.check_lds(4 * WORDS, AccessKind::Write);
            }
        }
    }
}
