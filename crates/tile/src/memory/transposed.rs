//! gfx950's transposing reads of LDS, and their portable equivalent.

#![allow(missing_docs, reason = "`#[cube]` adds a module with no docs")]

use cubecl::prelude::*;

use super::instructions::emit_load;
use crate::algebra::arch::{Operation, has, refuse};

/// Eight aligned bytes in memory.
pub type HalfChunk = Vector<u32, Const<2>>;

/// Loads blocks of elements of `bits` (16 or 8) from LDS, transposed, and returns two words. It is
/// `ds_read_b64_tr_b16` or `ds_read_b64_tr_b8` on gfx950, and a load and shuffles elsewhere.
///
/// Each group of 16 lanes loads one block, with 16 columns and `64 / bits` rows. Consecutive lanes
/// pass consecutive `piece`s of the block, in row-major order. Lane `n` of the group gets column
/// `n`. The whole wave must call this function.
#[cube]
pub fn load_transposed(piece: &HalfChunk, #[comptime] bits: usize) -> Sequence<u32> {
    let operation = comptime!(Operation::LoadTransposed { bits });
    let mut words = Sequence::new();
    if comptime!(!matches!(bits, 8 | 16)) {
        refuse(comptime!(format!(
            "`load_transposed` takes elements of 8 or 16 bits, not {bits}"
        )));
        words.push(0u32);
        words.push(0u32);
    } else if has(operation) {
        emit_load::<HalfChunk>(piece, &mut words, operation);
    } else {
        let (held, column) = (*piece, UNIT_POS_PLANE % 16);
        let (width, per_word) = (bits as u32, comptime!(32 / bits as u32));
        #[unroll]
        for number in 0..2u32 {
            let mut word = 0u32;
            #[unroll]
            for i in 0..per_word {
                // Where the element begins in the block, in bits.
                let start = ((number * per_word + i) * 16 + column) * width;
                let lane = UNIT_POS_PLANE - column + start / 64;
                let low = plane_shuffle(held.extract(0usize), lane);
                let high = plane_shuffle(held.extract(1usize), lane);
                let shifted = select(start % 64 < 32, low, high) >> (start % 32);
                word |= (shifted % (1u32 << width)) << (i * width);
            }
            words.push(word);
        }
    }
    words
}
