//! AMD's instructions that move words between the lanes of a wave.

use super::{Expression, Scalar, Type, WORD, call, constant, flag, operands, overloaded};
use crate::isa::LaneMove;

pub(super) fn moved(how: LaneMove) -> Expression {
    let (word, number) = (|i| operands(i, WORD), |value| constant(32, value));
    let on_words = |name, arguments| overloaded(name, "", ".i32", arguments, WORD);
    match how {
        // The compiler folds a DPP move only with all rows enabled, and 0 for a missing source.
        LaneMove::Dpp { control, banks } => {
            let mut arguments = vec![word(0), word(1)];
            arguments.extend([control, 0xf, banks].map(number));
            arguments.push(flag(true));
            on_words("update_dpp", arguments)
        }
        LaneMove::OtherRow { selectors } => {
            let [low, high] = [0, 32].map(|shift| number((selectors >> shift) as u32));
            let arguments = vec![word(0), word(0), low, high, flag(false), flag(true)];
            on_words("permlanex16", arguments)
        }
        LaneMove::Swap { distance } => {
            let arguments = vec![word(0), word(1), flag(false), flag(false)];
            let pair = Type::fill(Scalar::Int(32), 2);
            Expression::Fields(call(&format!("permlane{distance}_swap"), arguments, pair).into())
        }
        LaneMove::Swizzle { pattern } => call("ds_swizzle", vec![word(0), number(pattern)], WORD),
        LaneMove::ReadLane { lane } => on_words("readlane", vec![word(0), number(lane as u32)]),
    }
}

/// A transposing read of 8 bytes of LDS, whose elements have `bits`.
pub(super) fn transposed(bits: usize) -> Expression {
    let result = Type::fill(Scalar::Int(if bits == 16 { 16 } else { 32 }), 2);
    let name = format!("ds_read_tr{bits}_b64_{}", result.name());
    Expression::OnLds(call(&name, Vec::new(), result).into())
}
