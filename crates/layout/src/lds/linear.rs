//! Finds the swizzle with the fewest conflicts, then the fewest terms, by algebra on offset bits.
//!
//! In a tile whose sides are powers of two, the XOR differences between the offsets of a group of
//! lanes form a vector space over GF(2). Each bit of the bank number is the parity of some offset
//! bits. A bank bit halves the space if any vector of the space has odd parity in those bits. The
//! offsets that remain after the last bank bit share one bank, so `d` remaining dimensions mean a
//! conflict of `2^d` ways.
//!
//! Take rows of 128 bytes, read in 16-byte vectors by eight lanes down a column. Their offsets
//! differ in bits 7, 8 and 9, and the bank is bits 4, 5 and 6: all three dimensions are left, 8
//! ways. With bit 7 XORed onto bit 4, 8 onto 5 and 9 onto 6, each bank bit halves the space.

use super::{Banks, Swizzle};

/// The most parities that one search tries, which bounds its time. The search then returns the best
/// so far.
const BUDGET: usize = 100_000;

/// A vector space of offsets, as its basis.
#[derive(Clone, Copy, Default)]
struct Space {
    vectors: [u32; Swizzle::BITS],
    dimensions: usize,
}

impl Space {
    fn spanned_by(vectors: impl IntoIterator<Item = u32>) -> Self {
        let mut space = Space::default();
        for vector in vectors {
            let known = space.vectors[..space.dimensions].iter();
            let rest = known.fold(vector, |rest, known| rest.min(rest ^ known));
            if rest != 0 {
                space.vectors[space.dimensions] = rest;
                space.dimensions += 1;
            }
        }
        space
    }

    /// A vector in which the bits of `parity` sum to one.
    fn odd(&self, parity: u32) -> Option<usize> {
        let mut vectors = self.vectors[..self.dimensions].iter();
        vectors.position(|vector| (vector & parity).count_ones() % 2 == 1)
    }

    /// The subspace in which the bits of `parity` sum to zero.
    fn even(mut self, parity: u32) -> Self {
        if let Some(place) = self.odd(parity) {
            let pivot = self.vectors[place];
            self.dimensions -= 1;
            self.vectors[place] = self.vectors[self.dimensions];
            for vector in &mut self.vectors[..self.dimensions] {
                *vector ^= pivot * ((*vector & parity).count_ones() % 2);
            }
        }
        self
    }
}

/// The constraint that one access puts on a swizzle.
#[derive(Clone, Copy)]
pub(super) struct Demand {
    /// The differences between offsets that the bank bits chosen so far do not tell apart.
    space: Space,
    /// The access's bank number uses only the bits below this one.
    top: usize,
    /// Its cycles with no conflict.
    weight: usize,
}

impl Demand {
    /// The constraint of `weight` groups of lanes that each access the same pattern as `words`, in
    /// `banks` banks.
    pub fn new(words: &[usize], banks: usize, weight: usize) -> Self {
        let differences = words.iter().map(|word| (word ^ words[0]) * Banks::WORD);
        Demand {
            space: Space::spanned_by(differences.map(|offset| offset as u32)),
            top: (banks * Banks::WORD).ilog2() as usize,
            weight,
        }
    }

    /// The constraint that remains once `parity` is chosen as bit `bit`.
    fn after(&self, bit: usize, parity: u32) -> Self {
        let space = self.space.even(if bit < self.top { parity } else { 0 });
        Demand { space, ..*self }
    }

    /// A lower bound on the access's cycles, if `parity` is chosen as bit `bit`.
    fn bound(&self, bit: usize, parity: u32) -> usize {
        let halved = bit < self.top && self.space.odd(parity).is_some();
        let removed = usize::from(halved) + self.top.saturating_sub(bit + 1);
        self.weight << self.space.dimensions.saturating_sub(removed)
    }
}

struct Search {
    /// The bits that may move: from `low` up to `high`. The bank numbers end below `top`.
    low: usize,
    high: usize,
    top: usize,
    /// For each bit of the new offset, the bits of the old one that it sums.
    parities: [u32; Swizzle::BITS],
    /// For each bit, the parities that it may take, simplest first.
    choices: Vec<Vec<u32>>,
    /// The search accepts only results with fewer cycles than `limit`, and stops at one with
    /// `enough`.
    limit: usize,
    enough: usize,
    budget: usize,
    best: Swizzle,
}

/// The best swizzle for offsets under `bytes` that keeps each `kept` bytes contiguous.
pub(super) fn best_swizzle(demands: &[Demand], kept: usize, bytes: usize) -> Swizzle {
    let (low, high) = (kept.ilog2(), bytes.next_power_of_two().ilog2());
    let (low, high) = (low as usize, high as usize);
    let fixed = |demand: &Demand| (0..low).fold(*demand, |rest, bit| rest.after(bit, 1 << bit));
    let demands: Vec<_> = demands.iter().map(fixed).collect();
    let all = Space::spanned_by((low..high).map(|bit| 1 << bit));
    let mut search = Search {
        low,
        high,
        top: demands
            .iter()
            .fold(0, |top, one| one.top.max(top))
            .min(high),
        parities: std::array::from_fn(|bit| 1 << bit),
        choices: Vec::new(),
        limit: usize::MAX,
        enough: demands.iter().map(|demand| demand.bound(low - 1, 0)).sum(),
        budget: BUDGET,
        best: Swizzle::NONE,
    };

    // First the fewest cycles, with any parities of up to three bits.
    let simple: Vec<u32> = (1..=3)
        .flat_map(|count| subsets(high.saturating_sub(low), count))
        .map(|set| (set << low) as u32)
        .collect();
    search.allow(|bit| [&[1 << bit], &simple[..]].concat());
    search.descend(low, &demands, all);

    // Then the same cycles from as few shifts as possible, since each shift is a term.
    let farthest = high.saturating_sub(low) as isize;
    let shifts = (1..farthest).chain((1 - farthest..=0).rev());
    let shifts: Vec<isize> = shifts.collect();
    let (cycles, terms) = (search.limit, search.best.terms().len());
    (search.limit, search.enough, search.budget) = (cycles.saturating_add(1), cycles, BUDGET);
    for set in (0..terms).flat_map(|count| subsets(shifts.len(), count)) {
        if search.is_over() {
            break;
        }
        search.allow(|bit| {
            let chosen = (0..shifts.len()).filter(|place| set >> place & 1 == 1);
            let sources = chosen.filter_map(|place| bit.checked_add_signed(shifts[place]));
            let mut parities = vec![1 << bit];
            for source in sources.filter(|source| (low..high).contains(source)) {
                for place in 0..parities.len() {
                    parities.push(parities[place] ^ 1 << source);
                }
            }
            parities
        });
        search.descend(low, &demands, all);
    }
    search.best
}

/// Each set of `count` of the low `bits` bits, in rising order.
fn subsets(bits: usize, count: usize) -> impl Iterator<Item = u64> {
    let next = |&set: &u64| {
        let carried = set + (set & set.wrapping_neg());
        (set != 0).then(|| carried | (set ^ carried) >> (set.trailing_zeros() + 2))
    };
    std::iter::successors(Some((1 << count) - 1), next).take_while(move |set| set >> bits == 0)
}

impl Search {
    fn allow(&mut self, choices: impl Fn(usize) -> Vec<u32>) {
        self.choices = (self.low..self.high).map(choices).collect();
        let listed = self.choices.iter().map(Vec::len).sum();
        self.budget = self.budget.saturating_sub(listed);
    }

    fn is_over(&self) -> bool {
        self.budget == 0 || self.limit <= self.enough
    }

    /// Chooses the bank bits from `bit` up. `free` is what the bits below do not tell apart.
    fn descend(&mut self, bit: usize, demands: &[Demand], free: Space) {
        if bit >= self.top {
            return self.finish(demands, free);
        }
        let choices = &self.choices[bit - self.low];
        self.budget = self.budget.saturating_sub(choices.len());
        let bound = |parity| demands.iter().map(|one| one.bound(bit, parity)).sum();
        let mut ranked: Vec<(usize, u32)> = choices
            .iter()
            .map(|&parity| (bound(parity), parity))
            .filter(|&(bound, parity)| bound < self.limit && free.odd(parity).is_some())
            .collect();
        ranked.sort_by_key(|&(bound, _)| bound);
        for (bound, parity) in ranked {
            if bound >= self.limit || self.is_over() {
                break;
            }
            self.parities[bit] = parity;
            let rest: Vec<_> = demands.iter().map(|one| one.after(bit, parity)).collect();
            self.descend(bit + 1, &rest, free.even(parity));
        }
    }

    /// Chooses the bits above the bank bits so that the map is invertible. Most of them can stay
    /// unchanged.
    fn finish(&mut self, demands: &[Demand], mut free: Space) {
        let mut moved = Vec::new();
        for bit in self.top.max(self.low)..self.high {
            self.parities[bit] = 1 << bit;
            moved.extend(free.odd(1 << bit).is_none().then_some(bit));
            free = free.even(1 << bit);
        }
        for bit in moved {
            let mut choices = self.choices[bit - self.low].iter();
            let Some(&parity) = choices.find(|&&parity| free.odd(parity).is_some()) else {
                return;
            };
            self.parities[bit] = parity;
            free = free.even(parity);
        }
        let images: [u32; Swizzle::BITS] = std::array::from_fn(|from| {
            let parities = self.parities.iter().zip(0..);
            parities.fold(0, |image, (parity, onto)| {
                image | (parity >> from & 1) << onto
            })
        });
        self.best = Swizzle::from_images(&images).expect("each parity is independent of the rest");
        let cycles = demands.iter().map(|one| one.weight << one.space.dimensions);
        self.limit = cycles.sum();
    }
}
