//! Shadow memory that all workgroups share. It is allocated and locked one page at a time.

use std::{
    ops::Range,
    sync::{Mutex, MutexGuard, PoisonError},
};

/// The nibbles of an allocation that one page stands for.
pub(super) const PAGE: usize = 8192;

/// The pages that `nibbles` overlaps, each with the overlap relative to the start of that page.
pub(super) fn by_page(nibbles: Range<usize>) -> impl Iterator<Item = (usize, Range<usize>)> {
    (nibbles.start / PAGE..nibbles.end.div_ceil(PAGE)).map(move |page| {
        let first = page * PAGE;
        (
            page,
            nibbles.start.saturating_sub(first)..(nibbles.end - first).min(PAGE),
        )
    })
}

/// Empty until it is touched.
type Page<T> = Option<Box<T>>;

pub(super) struct Pages<T>(Vec<Mutex<Page<T>>>);

impl<T> Pages<T> {
    pub fn new(nibbles: usize) -> Self {
        Pages(
            (0..nibbles.div_ceil(PAGE))
                .map(|_| Mutex::default())
                .collect(),
        )
    }

    pub fn lock(&self, page: usize) -> MutexGuard<'_, Page<T>> {
        self.0[page].lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Keeps the last page locked, because neighbouring lanes mostly touch the same one.
pub(super) struct Cursor<'a, T>(Option<Locked<'a, T>>);

type Locked<'a, T> = (&'a Mutex<Page<T>>, MutexGuard<'a, Page<T>>);

impl<T> Default for Cursor<'_, T> {
    fn default() -> Self {
        Cursor(None)
    }
}

impl<'a, T> Cursor<'a, T> {
    #[inline(always)]
    pub fn page(&mut self, pages: &'a Pages<T>, page: usize, new: impl FnOnce() -> T) -> &mut T {
        let wanted = &pages.0[page];
        // Unlocking first means that no thread waits while it holds a page.
        self.0.take_if(|(held, _)| !std::ptr::eq(*held, wanted));
        let (_, guard) = self.0.get_or_insert_with(|| (wanted, pages.lock(page)));
        guard.get_or_insert_with(|| Box::new(new()))
    }
}
