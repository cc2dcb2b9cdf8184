//! Asynchronous copies to LDS. Each completes only when it is awaited, which is the latest that a
//! GPU allows.

use super::{RawBytes, memory::Place, workgroup::Workgroup};
use crate::{AccessKind, check::Part, lanes::Reg, program::CopyAction};

const WORDS: usize = 4;

struct Flight {
    place: Place,
    words: [u32; WORDS],
    /// The number of groups that the thread has committed since this copy started, including the
    /// copy's own group.
    commits: usize,
}

/// The copies that a workgroup has started and not awaited, oldest first.
#[derive(Default)]
pub(super) struct Copies(Vec<Flight>);

impl Copies {
    /// Removes and returns the copies of the `chosen` threads.
    pub fn split_off(&mut self, chosen: &[u32]) -> Copies {
        let own = self.0.extract_if(.., |it| chosen[it.place.thread] != 0);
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
                self.check_lds(4 * WORDS, Part::Whole, AccessKind::Write);
            }
        }
    }
}
