//! Which thread of a launch stored to each nibble of an allocation.

use std::{num::NonZeroU32, ops::Range};

use super::{
    granules::{Granules, extend_first, join},
    nibbles::{Part, in_bytes, whole_bytes},
    pages::{Cursor, PAGE, Pages, by_page},
};

/// A thread's index in the launch, plus one.
type Owner = Option<NonZeroU32>;

pub(crate) struct Owners(Pages<Granules<Owner>>);

impl Owners {
    pub fn new(bytes: usize) -> Self {
        Owners(Pages::new(2 * bytes))
    }

    /// The ranges within `bytes` that no thread stored to.
    pub fn unclaimed(&self, bytes: Range<usize>) -> Vec<Range<usize>> {
        let mut stretches = Vec::new();
        for (page, share) in by_page(Part::Whole.of(bytes)) {
            let gaps = match &*self.0.lock(page) {
                Some(owners) => owners.stretches(share, Option::is_none),
                None => vec![share],
            };
            for gap in gaps {
                join(
                    &mut stretches,
                    whole_bytes(page * PAGE + gap.start..page * PAGE + gap.end),
                );
            }
        }
        stretches
    }
}

#[derive(Default)]
pub(crate) struct Claimer<'a>(Cursor<'a, Granules<Owner>>);

impl<'a> Claimer<'a> {
    /// Makes `thread` the owner of `bytes`. Returns the first bytes that another thread owned, and
    /// that thread.
    #[inline]
    pub fn claim(
        &mut self,
        owners: &'a Owners,
        (bytes, part): (Range<usize>, Part),
        thread: u32,
    ) -> Option<(Range<usize>, u32)> {
        let (me, mut clash) = (NonZeroU32::MIN.saturating_add(thread), None);
        for (page, share) in by_page(part.of(bytes)) {
            let granules = self.0.page(&owners.0, page, || Granules::new(PAGE));
            let (cells, granule) = granules.cover(&share);
            for (index, cell) in cells.iter_mut().enumerate() {
                let owner = *cell.get_or_insert(me);
                if owner != me {
                    let start = page * PAGE + share.start + index * granule;
                    extend_first(&mut clash, start..start + granule, owner.get() - 1);
                }
            }
        }
        in_bytes(clash)
    }
}
