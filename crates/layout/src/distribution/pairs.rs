//! Which distributions can be combined in an elementwise operation, with no data moving between
//! lanes.

use num_integer::gcd;

use super::{Digit, Distribution};

impl Distribution {
    /// If this distribution has one element for each block of `large`, the shape of that block.
    /// Every lane that holds part of a block must also hold the block's element. The order of the
    /// registers does not matter.
    #[doc(hidden)]
    pub fn block_in(&self, large: &Distribution) -> Option<[usize; 2]> {
        let block = [0, 1].map(|axis| large.shape()[axis] / self.shape()[axis]);
        let coarse = large.per_block(block).ok()?;
        let threads = |it: &Distribution| (it.shape(), it.lanes, it.waves);
        (threads(&coarse) == threads(self)).then_some(block)
    }

    /// The distribution that both can be broadcast to. It is the larger of the two. For a column
    /// and a row, it is the distribution of their outer product.
    #[doc(hidden)]
    pub fn paired_with(&self, other: &Distribution) -> Option<Distribution> {
        let spanned = || {
            let (row, column) = match (self.shape(), other.shape()) {
                ([1, _], [_, 1]) => (self, other),
                ([_, 1], [1, _]) => (other, self),
                _ => return None,
            };
            let registers = [row.register_digits(), column.register_digits()].concat();
            let lanes = overlaid([row.lane_digits(), column.lane_digits()])?;
            let waves = overlaid([row.wave_digits(), column.wave_digits()])?;
            Distribution::new(&registers, &lanes, &waves).ok()
        };
        let holds_both = |large: &Self| self.block_in(large).and(other.block_in(large)).is_some();
        [*self, *other]
            .into_iter()
            .find(holds_both)
            .or_else(spanned)
    }
}

/// Merges the two lists of digits. That is possible if each list has copies wherever the other
/// moves along an axis.
fn overlaid(mut lists: [Vec<Digit>; 2]) -> Option<Vec<Digit>> {
    let mut digits = Vec::new();
    while let [Some(&a), Some(&b)] = lists.each_ref().map(|list| list.first()) {
        let size = gcd(a.size, b.size);
        if size == 1 || a.axis.and(b.axis).is_some() {
            return None;
        }
        let moving = if a.axis.is_some() { a } else { b };
        digits.push(Digit { size, ..moving });
        for list in &mut lists {
            list[0].size /= size;
            list[0].step *= size;
            list.retain(|digit| digit.size > 1);
        }
    }
    lists.iter().all(Vec::is_empty).then_some(digits)
}
