//! Splits a tensor, seen as a stack of matrices, into blocks, and finds the bytes of each block.

use std::{array, ops::Range};

use wavetile::quant;

/// A box within a row-major stack of matrices. Its axes are matrix, row and column.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Block {
    /// The lengths of the whole stack.
    pub stack: [usize; 3],
    /// The part of each axis that the block covers.
    pub ranges: [Range<usize>; 3],
}

impl Block {
    /// Splits a shape into blocks of at most `budget` elements. Blocks span whole rows if they can
    /// then still be `min_rows` high. Within a matrix, blocks start at multiples of `align`, in
    /// rows and columns. A block of the size of `align` may exceed the budget. An empty shape has
    /// no blocks.
    pub fn cut(shape: &[usize], budget: usize, min_rows: usize, align: [usize; 2]) -> Vec<Block> {
        if shape.contains(&0) {
            return Vec::new();
        }
        let stack @ [matrices, rows, columns] = Block::all(shape).stack;
        let step = |wanted: usize, align: usize, length: usize| match wanted < length {
            true => ((wanted / align).max(1) * align).min(length),
            false => length,
        };
        let row_step = step((budget / columns).max(min_rows), align[0], rows);
        let column_step = step(budget / row_step, align[1], columns);
        let matrix_step = step(budget / (rows * columns), 1, matrices);

        let pieces = |length: usize, step: usize| {
            (0..length)
                .step_by(step)
                .map(move |start| start..length.min(start + step))
        };
        let mut blocks = Vec::new();
        for matrices in pieces(matrices, matrix_step) {
            for rows in pieces(rows, row_step) {
                blocks.extend(pieces(columns, column_step).map(|columns| Block {
                    stack,
                    ranges: [matrices.clone(), rows.clone(), columns],
                }));
            }
        }
        blocks
    }

    /// Cuts `length` consecutive items into runs of at most `budget`.
    pub fn cut_flat(length: usize, budget: usize) -> Vec<Block> {
        Block::cut(&[length], budget, 1, [1, 1])
    }

    /// Splits a shape so that each block either holds whole scale blocks of `per`, or lies within
    /// one of them.
    pub fn cut_per(shape: &[usize], budget: usize, per: quant::Block) -> Vec<Block> {
        let align = per.lengths().map(|length| length.unwrap_or(1));
        Block::cut(shape, budget, align[0], align)
    }

    /// All of a shape, which may be empty.
    pub fn all(shape: &[usize]) -> Block {
        let stack = match *shape {
            [] => [1, 1, 1],
            [columns] => [1, 1, columns],
            [ref leading @ .., rows, columns] => [leading.iter().product(), rows, columns],
        };
        Block {
            stack,
            ranges: stack.map(|length| 0..length),
        }
    }

    /// The block of scales that goes with this block of elements.
    pub fn of_scales(&self, per: quant::Block) -> Block {
        let [rows, columns] = per.lengths();
        let matrices = (per != quant::Block::Tensor).then_some(1);
        let mut block = self.clone();
        for (axis, group) in [matrices, rows, columns].into_iter().enumerate() {
            let (group, range) = (group.unwrap_or(self.stack[axis]), &self.ranges[axis]);
            block.stack[axis] = self.stack[axis].div_ceil(group);
            block.ranges[axis] = range.start / group..range.end.div_ceil(group);
        }
        block
    }

    pub fn lengths(&self) -> [usize; 3] {
        array::from_fn(|axis| self.ranges[axis].len())
    }

    pub fn elements(&self) -> usize {
        self.lengths().iter().product()
    }

    /// Where the same elements lie once every matrix is transposed.
    pub fn transposed(&self) -> Block {
        let mut block = self.clone();
        block.stack.swap(1, 2);
        block.ranges.swap(1, 2);
        block
    }

    /// The length of the block's runs of consecutive elements, and the first element of each.
    pub(super) fn runs(&self) -> (usize, impl Iterator<Item = usize>) {
        let [_, rows, columns] = self.stack;
        let [_, height, width] = self.lengths();
        let length = match (height == rows, width == columns) {
            (true, true) => self.elements(),
            (false, true) => height * width,
            (_, false) => width,
        };
        let [matrix, row, column] = array::from_fn(|axis| self.ranges[axis].start);
        let starts = (0..self.elements()).step_by(length).map(move |index| {
            let line = index / width;
            ((matrix + line / height) * rows + row + line % height) * columns + column
        });
        (length, starts)
    }
}

#[cfg(test)]
mod tests {
    use super::Block;

    #[test]
    fn blocks_cover_each_element_once_within_the_budget_and_runs_follow_the_indices() {
        for shape in [[1, 1, 50], [7, 2, 3], [2, 13, 5], [2, 9, 31], [1, 40, 1]] {
            for (budget, min_rows, align) in [(12, 1, [1, 1]), (24, 4, [2, 4]), (1000, 8, [4, 4])] {
                let blocks = Block::cut(&shape, budget, min_rows, align);
                for blocks in [blocks.iter().map(Block::transposed).collect(), blocks] {
                    let mut seen = Vec::new();
                    for block in blocks {
                        assert!(block.elements() <= budget, "{block:?}");
                        let (length, starts) = block.runs();
                        let found: Vec<_> = starts.flat_map(|at| at..at + length).collect();
                        let [_, rows, columns] = block.stack;
                        let inside = |at: &usize| {
                            let index = [at / columns / rows, at / columns % rows, at % columns];
                            (0..3).all(|axis| block.ranges[axis].contains(&index[axis]))
                        };
                        let all = 0..shape.iter().product();
                        assert_eq!(found, all.filter(inside).collect::<Vec<_>>());
                        seen.extend(found);
                    }
                    seen.sort_unstable();
                    assert!(seen.into_iter().eq(0..shape.iter().product()));
                }
            }
        }
    }
}
