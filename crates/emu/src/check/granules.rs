//! Shadow memory with one cell for each granule of nibbles. Granules are as large as the accesses
//! so far allow.

use std::ops::Range;

/// The log2 of the initial granule size, which is the size of the widest access.
const COARSEST: u32 = 5;

pub(super) struct Granules<T> {
    shift: u32,
    cells: Vec<T>,
}

impl<T: Copy + Default> Granules<T> {
    pub fn new(nibbles: usize) -> Self {
        Granules {
            shift: COARSEST,
            cells: vec![T::default(); nibbles.div_ceil(1 << COARSEST)],
        }
    }

    /// Clears every cell, and returns to the largest granule.
    pub fn reset(&mut self) {
        self.cells
            .truncate(self.cells.len() >> (COARSEST - self.shift));
        self.cells.fill(T::default());
        self.shift = COARSEST;
    }

    pub fn all(&mut self) -> &mut [T] {
        &mut self.cells
    }

    /// The cells that cover exactly these nibbles, and the number of nibbles in each cell.
    #[inline(always)]
    pub fn cover(&mut self, nibbles: &Range<usize>) -> (&mut [T], usize) {
        let shift = (nibbles.start | nibbles.end).trailing_zeros();
        if shift < self.shift {
            self.split(shift);
        }
        let cells = &mut self.cells[nibbles.start >> self.shift..nibbles.end >> self.shift];
        (cells, 1 << self.shift)
    }

    #[cold]
    fn split(&mut self, shift: u32) {
        let (parts, whole) = (1 << (self.shift - shift), self.cells.len());
        self.cells.resize(whole * parts, T::default());
        for index in (0..whole).rev() {
            let cell = self.cells[index];
            self.cells[index * parts..][..parts].fill(cell);
        }
        self.shift = shift;
    }

    /// Each cell that overlaps `nibbles`, with the range of the overlap.
    #[inline(always)]
    pub fn within(&self, nibbles: Range<usize>) -> impl Iterator<Item = (Range<usize>, &T)> {
        let past = (nibbles.end + (1 << self.shift) - 1) >> self.shift;
        (nibbles.start >> self.shift..past).map(move |index| {
            let (start, end) = (index << self.shift, (index + 1) << self.shift);
            (
                start.max(nibbles.start)..end.min(nibbles.end),
                &self.cells[index],
            )
        })
    }

    /// The ranges within `nibbles` whose cells are `wanted`.
    pub fn stretches(
        &self,
        nibbles: Range<usize>,
        wanted: impl Fn(&T) -> bool,
    ) -> Vec<Range<usize>> {
        let mut stretches = Vec::new();
        for (nibbles, _) in self.within(nibbles).filter(|(_, cell)| wanted(cell)) {
            join(&mut stretches, nibbles);
        }
        stretches
    }

    pub fn at(&self, nibble: usize) -> T {
        self.cells[nibble >> self.shift]
    }
}

/// Appends a range, merging it with the last one if they touch.
pub(super) fn join(stretches: &mut Vec<Range<usize>>, next: Range<usize>) {
    match stretches.last_mut() {
        Some(last) if last.end == next.start => last.end = next.end,
        _ if next.is_empty() => {}
        _ => stretches.push(next),
    }
}

/// Extends the first faulty range of an access to include the next faulty granule.
pub(super) fn extend_first<T: PartialEq>(
    found: &mut Option<(Range<usize>, T)>,
    granule: Range<usize>,
    cause: T,
) {
    match found {
        None => *found = Some((granule, cause)),
        Some((nibbles, same)) if nibbles.end == granule.start && *same == cause => {
            nibbles.end = granule.end
        }
        Some(_) => {}
    }
}
