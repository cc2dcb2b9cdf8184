//! Multiplies two tiles into a third, one matrix instruction at a time.

mod instruction;
mod product;

use cubecl::prelude::*;
pub use instruction::matrix_multiply;
pub use product::Product;

use crate::{
    Distribution, Overflow, Tile, TileExpand,
    algebra::{arch::build::refuse, emit::words},
};

#[cube]
impl Tile {
    /// Adds the matrix product of `a` and `b` to this tile, in f32. The three are held as
    /// [`Product::accumulators`], [`Product::a`] and [`Product::b`]. Whole waves must call it.
    pub fn multiply_accumulate(&mut self, a: &Tile, b: &Tile, #[comptime] product: Product) {
        intrinsic!(|scope| self.multiply_accumulate(scope, [a, b], &product))
    }
}

impl TileExpand {
    fn multiply_accumulate(&mut self, scope: &Scope, operands: [&Self; 2], product: &Product) {
        let Product {
            instruction,
            repeats: [rows, columns, depth],
            ..
        } = *product;
        let roles = [
            (operands[0], "a", product.a),
            (operands[1], "b", product.b),
            (&*self, "accumulators", product.accumulators),
        ];
        if !roles
            .into_iter()
            .all(|(tile, role, needed)| check_held(scope, tile, role, needed))
        {
            return;
        }
        let Some(before) = self.read_to_update(scope) else {
            return;
        };
        if let Err(error) = instruction.check_widening(operands.map(|tile| tile.format)) {
            return scope.push_error(error.to_string());
        }
        let [a, b] = [0, 1].map(|side| {
            operands[side]
                .read(scope)
                .converted(scope, instruction.formats[side], Overflow::default())
                .words
        });
        let [a_words, b_words] = instruction.operand_words();
        let (a, b): (Vec<_>, Vec<_>) = (a.chunks(a_words).collect(), b.chunks(b_words).collect());
        let mut sums = before.floats(scope);
        for k in 0..depth {
            for row in 0..rows {
                for step in 0..columns {
                    // To and fro, so that every instruction shares an operand with the last.
                    let column = if row % 2 == 0 {
                        step
                    } else {
                        columns - 1 - step
                    };
                    let count = instruction.accumulators();
                    let own = &mut sums[(row * columns + column) * count..][..count];
                    let before: Vec<_> = own.iter().map(|sum| sum.value(scope)).collect();
                    let after = matrix_multiply::expand(
                        scope,
                        instruction,
                        &words::sequence(scope, a[row * depth + k]),
                        &words::sequence(scope, b[column * depth + k]),
                        &words::sequence(scope, &before),
                    );
                    own.iter_mut()
                        .zip(after.iter_cloned())
                        .for_each(|(sum, new)| *sum = new);
                }
            }
        }
        self.assign(scope, &before.with_floats(scope, sums));
    }
}

/// Whether `tile` is held as a product needs it in that `role`. If not, the kernel fails.
pub(crate) fn check_held(
    scope: &Scope,
    tile: &TileExpand,
    role: &str,
    needed: Distribution,
) -> bool {
    let held = tile.distribution;
    if held != needed {
        refuse(
            scope,
            format!(
                "a tile held as {held} is multiplied as one held as {needed}; make it with `Product::{role}`"
            ),
        );
    }
    held == needed
}
