//! Which thread of a launch stored to each byte of an allocation.

use std::{
    num::NonZeroU32,
    ops::Range,
    sync::{Mutex, MutexGuard, PoisonError},
};

use super::granules::{Granules, extend_first, join};

/// Workgroups run in parallel, and lock this many bytes at a time.
const PAGE: usize = 4096;

/// A thread's index in the launch, plus one.
type Owner = Option<NonZeroU32>;
type Page = Option<Granules<Owner>>;

pub(crate) struct Owners {
    pages: Vec<Mutex<Page>>,
}

/// The pages that `bytes` touches, each with its share counted from its own start.
fn by_page(bytes: Range<usize>) -> impl Iterator<Item = (usize, Range<usize>)> {
    (bytes.start / PAGE..bytes.end.div_ceil(PAGE)).map(move |page| {
        let first = page * PAGE;
        (
            page,
            bytes.start.saturating_sub(first)..(bytes.end - first).min(PAGE),
        )
    })
}

impl Owners {
    pub fn new(bytes: usize) -> Self {
        let pages = (0..bytes.div_ceil(PAGE))
            .map(|_| Mutex::new(None))
            .collect();
        Owners { pages }
    }

    fn lock(&self, page: usize) -> MutexGuard<'_, Page> {
        self.pages[page]
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
    }

    /// The stretches of `bytes` that no thread stored to.
    pub fn unclaimed(&self, bytes: Range<usize>) -> Vec<Range<usize>> {
        let mut stretches = Vec::new();
        for (page, share) in by_page(bytes) {
            let gaps = match &*self.lock(page) {
                Some(owners) => owners.stretches(share, Option::is_none),
                None => vec![share],
            };
            for gap in gaps {
                join(
                    &mut stretches,
                    page * PAGE + gap.start..page * PAGE + gap.end,
                );
            }
        }
        stretches
    }
}

/// Keeps the last page locked, because neighbouring lanes mostly store to the same one.
#[derive(Default)]
pub(crate) struct Claimer<'a> {
    held: Option<(&'a Mutex<Page>, MutexGuard<'a, Page>)>,
}

impl<'a> Claimer<'a> {
    /// Gives `bytes` to `thread`. Returns the first of them that were another's, and whose.
    #[inline]
    pub fn claim(
        &mut self,
        owners: &'a Owners,
        bytes: Range<usize>,
        thread: u32,
    ) -> Option<(Range<usize>, u32)> {
        let (me, mut clash) = (NonZeroU32::MIN.saturating_add(thread), None);
        for (page, share) in by_page(bytes) {
            let wanted = &owners.pages[page];
            // Unlocking first means that no thread waits while it holds a page.
            self.held.take_if(|(held, _)| !std::ptr::eq(*held, wanted));
            let (_, guard) = self.held.get_or_insert_with(|| (wanted, owners.lock(page)));
            let (cells, granule) = guard
                .get_or_insert_with(|| Granules::new(PAGE))
                .cover(&share);
            for (index, cell) in cells.iter_mut().enumerate() {
                let owner = *cell.get_or_insert(me);
                if owner != me {
                    let start = page * PAGE + share.start + index * granule;
                    extend_first(&mut clash, start..start + granule, owner.get() - 1);
                }
            }
        }
        clash
    }
}
