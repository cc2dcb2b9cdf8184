//! Whether two indices, of one descriptor or of two, reach the same memory.
//!
//! Both questions ask whether a sum of strides, each used a bounded number of times, can fall in a
//! range. In real layouts each axis fits inside the next larger stride, so a search from the
//! largest stride down ends quickly.

use super::{Descriptor, Extent, MAX_RANK, Part};

/// A search that takes more steps than this counts as an overlap.
const STEP_LIMIT: usize = 100_000;

/// A stride, with its smallest and largest multiplier.
type Term = (i128, i128, i128);

impl Descriptor {
    /// Whether two indices may have the same offset. Such a descriptor cannot be stored to.
    pub fn overlaps_itself(&self) -> bool {
        if self.span() == 0 {
            return false;
        }
        if !self.is_padded() {
            return collide(self.strided.parts());
        }
        let along_padded_axis = |number| collide(self.parts_padded_by(number));
        collide(self.footprint().parts()) || (0..self.padding().len()).any(along_padded_axis)
    }
}

/// Whether two indices of `parts`, none of which is empty, may have the same offset.
fn collide<'a>(parts: impl IntoIterator<Item = &'a Part<Extent>>) -> bool {
    let mut axes = [(0, 0); MAX_RANK];
    for (axis, part) in axes.iter_mut().zip(parts) {
        *axis = (part.stride.get(), part.length.get() - 1);
    }
    axes.sort_unstable();
    let mut reach = 0;
    (0..MAX_RANK).any(|outer| {
        let (stride, most) = axes[outer];
        let nests = most == 0 || stride > reach;
        reach += stride * most;
        // Can steps forward on this axis be undone by steps on the smaller ones?
        !nests && {
            let smaller = axes[..outer].iter();
            let terms = smaller.map(|&(s, n)| (s as i128, -(n as i128), n as i128));
            lands(
                terms.chain([(stride as i128, 1, most as i128)]).collect(),
                0,
                0,
            )
        }
    })
}

/// Whether two tensors may share a byte. Each is a descriptor, the size of its elements, and the
/// address of its offset 0. If the sizes and addresses are in nibbles, the result says whether they
/// share a nibble.
pub fn share_bytes(a: (&Descriptor, usize, usize), b: (&Descriptor, usize, usize)) -> bool {
    if a.0.span() == 0 || b.0.span() == 0 {
        return false;
    }
    let mut terms = Vec::new();
    let mut distance = 0;
    for ((descriptor, size, base), sign) in [(a, 1), (b, -1)] {
        let footprint = descriptor.is_padded().then(|| descriptor.footprint());
        let strided = footprint.as_ref().unwrap_or(&descriptor.strided);
        distance += sign * (base + strided.start.get() * size) as i128;
        for part in strided.parts() {
            let steps = sign * (part.length.get() as i128 - 1);
            terms.push((
                part.stride.get() as i128 * size as i128,
                steps.min(0),
                steps.max(0),
            ));
        }
    }
    lands(
        terms,
        1 - a.1 as i128 - distance,
        b.1 as i128 - 1 - distance,
    )
}

/// Whether the terms may sum to something in `low..=high`.
fn lands(mut terms: Vec<Term>, low: i128, high: i128) -> bool {
    terms.retain(|&(stride, ..)| stride != 0);
    terms.sort_unstable_by(|a, b| b.cmp(a));
    terms.dedup_by(|next, kept| {
        let same = next.0 == kept.0;
        if same {
            *kept = (kept.0, kept.1 + next.1, kept.2 + next.2);
        }
        same
    });
    search(&terms, low, high, &mut 0)
}

fn search(terms: &[Term], low: i128, high: i128, steps: &mut usize) -> bool {
    let Some((&(stride, least, most), rest)) = terms.split_first() else {
        return low <= 0 && 0 <= high;
    };
    let divisor = rest
        .iter()
        .fold(stride, |d, term| num_integer::gcd(d, term.0));
    if high.div_euclid(divisor) * divisor < low {
        return false;
    }
    let rest_low: i128 = rest.iter().map(|term| term.0 * term.1).sum();
    let rest_high: i128 = rest.iter().map(|term| term.0 * term.2).sum();
    let first = least.max(-(rest_high - low).div_euclid(stride));
    let last = most.min((high - rest_low).div_euclid(stride));
    (first..=last).any(|times| {
        *steps += 1;
        *steps > STEP_LIMIT || search(rest, low - times * stride, high - times * stride, steps)
    })
}
