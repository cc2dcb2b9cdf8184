//! Which threads are active, at each depth of branching.

use crate::lanes::vectorised;

pub(super) struct Masks {
    /// A word for each thread: all ones if it is active. Entries past `depth` are spare.
    stack: Vec<Box<[u32]>>,
    depth: usize,
}

impl Masks {
    pub fn new(threads: usize) -> Self {
        Masks {
            stack: vec![vec![u32::MAX; threads].into()],
            depth: 0,
        }
    }

    pub fn reset(&mut self) {
        self.depth = 0;
    }

    /// Takes back the threads that were [split off](Self::split_off).
    pub fn reunite(&mut self) {
        self.stack[0].fill(u32::MAX);
    }

    /// Removes the `chosen` threads from these masks, and returns masks for them alone. The new
    /// masks end at the last chosen thread.
    pub fn split_off(&mut self, chosen: &[u32]) -> Masks {
        let end = chosen.iter().rposition(|&word| word != 0);
        let split = |mask: &mut Box<[u32]>| {
            let mut own = Box::<[u32]>::from(&mask[..end.map_or(0, |last| last + 1)]);
            update(&mut own, chosen, |word, chosen| word & chosen);
            update(mask, chosen, |word, chosen| word & !chosen);
            own
        };
        Masks {
            stack: self.stack[..=self.depth].iter_mut().map(split).collect(),
            depth: self.depth,
        }
    }

    /// The first active thread of each wave that has one.
    pub fn leaders(&self, wave_size: usize) -> impl Iterator<Item = usize> {
        let waves = (0..).step_by(wave_size).zip(self.words().chunks(wave_size));
        waves.filter_map(|(first, mask)| Some(first + mask.iter().position(|&word| word != 0)?))
    }

    /// The threads that have these masks, whether they are active or not.
    pub fn members(&self) -> &[u32] {
        &self.stack[0]
    }

    pub fn is_active(&self, thread: usize) -> bool {
        self.words().get(thread).is_some_and(|&word| word != 0)
    }

    pub fn words(&self) -> &[u32] {
        &self.stack[self.depth]
    }

    pub fn active(&self) -> impl Iterator<Item = usize> {
        let threads = self.words().iter().enumerate();
        threads.filter_map(|(thread, &word)| (word != 0).then_some(thread))
    }

    pub fn push(&mut self) {
        self.depth += 1;
        if self.depth == self.stack.len() {
            self.stack.push(self.stack[0].clone());
        }
        let (outer, inner) = self.stack.split_at_mut(self.depth);
        inner[0].copy_from_slice(&outer[self.depth - 1]);
    }

    pub fn pop(&mut self) {
        self.depth -= 1;
    }

    /// Keeps the threads whose condition holds. Returns whether any is left.
    pub fn narrow(&mut self, conditions: &[u32]) -> bool {
        let keep = |word, condition| if condition != 0 { word } else { 0 };
        update(&mut self.stack[self.depth], conditions, keep)
    }

    /// Activates the threads that the last `narrow` deactivated, for an else branch. Returns
    /// whether there is any.
    pub fn invert(&mut self) -> bool {
        let (outer, inner) = self.stack.split_at_mut(self.depth);
        update(&mut inner[0], &outer[self.depth - 1], |word, outer| {
            outer & !word
        })
    }
}

#[inline(always)]
fn update(mask: &mut [u32], other: &[u32], new: impl Fn(u32, u32) -> u32) -> bool {
    vectorised(
        #[inline(always)]
        move || {
            let mut any = 0;
            for (word, &other) in mask.iter_mut().zip(other) {
                *word = new(*word, other);
                any |= *word;
            }
            any != 0
        },
    )
}
