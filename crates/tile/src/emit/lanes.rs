//! Exchanges between the lanes of a wave, by the cheapest instruction that the device has.

#![allow(missing_docs, reason = "`#[cube]` adds a module with no docs")]

use cubecl::prelude::*;
use pliron::value::Value;

use crate::{
    Family,
    algebra::arch::{Operation, build::refuse, instruction_set, op, target},
    isa::LaneMove,
};

type Bits = NativeExpand<u32>;

/// The `word` of the lane whose number is this lane's XOR `mask`. The whole wave must call it
/// together, because NVIDIA may run the lanes of a branch one after another. On AMD it is enough that
/// a lane's partner is active.
///
/// On AMD it is a [`LaneMove`] where one fits the mask. Otherwise it is `plane_shuffle_xor`.
#[cube]
#[allow(unused_variables, reason = "they are used as the kernel is expanded")]
pub fn exchange_lanes(word: u32, #[comptime] mask: usize) -> u32 {
    intrinsic!(|scope| {
        if let Some(lanes) = target(scope).map(|it| it.wave_size)
            && mask >= lanes
        {
            let reason = format!(
                "`exchange_lanes` got the mask {mask}, but the lanes of a wave are 0 to {}",
                lanes - 1
            );
            refuse(scope, reason);
            return word;
        }
        match &moved(scope, word.clone(), mask)[..] {
            [lower, upper] => other_of::expand(scope, lower.clone(), upper.clone(), word),
            results => unfolded(scope, results[0]),
        }
    })
}

/// Returns the result `word` of a cross-lane move, and stops the compiler from folding the move
/// into its user.
///
/// Up to version 22, LLVM folds DPP even into instructions where the move then applies to the wrong
/// operand, such as `v_subrev_u32`. On RDNA 3, LLVM also folds DPP into instructions with a
/// constant operand, which the chip does not allow.
fn unfolded(scope: &Scope, word: Bits) -> Bits {
    let hidden = op::emit(scope, Operation::Opaque, [word.read_value(scope).into()]);
    hidden.map_or(word, |it| it[0].into())
}

/// Of two words, the one that is not `own`. It needs no test of the lane's number.
#[cube]
fn other_of(first: u32, second: u32, own: u32) -> u32 {
    first ^ second ^ own
}

fn moves_for(scope: &Scope, mask: usize) -> Option<Vec<LaneMove>> {
    LaneMove::for_exchange(instruction_set(scope)?.family(), mask)
}

/// The word of lane `l ^ mask`. If the move is a swap, it returns the words of both lanes, the
/// lower lane's first.
fn moved(scope: &Scope, word: Bits, mask: usize) -> Vec<Bits> {
    let Some(moves) = moves_for(scope, mask) else {
        return vec![plane_shuffle_xor::expand(scope, word, (mask as u32).into())];
    };
    let word = word.read_value(scope);
    let step = |old: Vec<Value>, how| emit(scope, how, old.first().copied(), word);
    let results = moves.into_iter().fold(Vec::new(), step);
    results.into_iter().map(Bits::from).collect()
}

fn emit(scope: &Scope, how: LaneMove, old: Option<Value>, word: Value) -> Vec<Value> {
    let operands = match how {
        LaneMove::Dpp { .. } => vec![old.unwrap_or_else(|| Bits::from(0u32).value(scope)), word],
        LaneMove::Swap { .. } => vec![word; 2],
        _ => vec![word],
    };
    let operands = operands.into_iter().map(Into::into);
    op::emit(scope, Operation::MoveLanes(how), operands).expect("the move is this family's own")
}

/// Combines each of `values` over the lanes whose numbers differ by XORs of `masks`, and leaves the
/// result in all of them. `combine` takes the lane's own value and its partner's.
///
/// Every device pairs the same values in the same order, so the first lane of a group gets the same
/// bits everywhere. Set `commutes` only if the order of the operands of `combine` never matters.
pub(in crate::algebra) fn reduce(
    scope: &Scope,
    values: &mut [Bits],
    masks: &[usize],
    commutes: bool,
    combine: impl Fn(Bits, Bits) -> Bits,
) {
    let chain = instruction_set(scope).and_then(|it| LaneMove::towards_last_lane(it.family()));
    let is_whole_wave =
        |chain: &[LaneMove; 6]| (0..chain.len()).map(|n| 1 << n).eq(masks.iter().copied());
    if let Some(chain) = chain.filter(is_whole_wave) {
        let read =
            |how, value: Bits| Bits::from(emit(scope, how, None, value.read_value(scope))[0]);
        for value in values {
            let step = |upper, how| combine(read(how, upper), upper);
            let lane = masks.iter().sum();
            *value = read(
                LaneMove::ReadLane { lane },
                chain.into_iter().fold(*value, step),
            );
        }
        return;
    }
    // It is safe to fold DPP into a sum or a comparison. But if all lanes hold one constant, that
    // instruction has a constant operand, which RDNA 3 does not allow.
    let may_fold = instruction_set(scope).is_none_or(|it| it.family() != Family::Rdna3);
    let mut agreed = 0;
    for &mask in masks {
        // Lanes that differ only in `agreed` hold the same value, so any of them will do as a partner.
        let takes = |mask, count| moves_for(scope, mask).is_some_and(|it| it.len() == count);
        let is_shorter = commutes && takes(mask, 2) && takes(mask | agreed, 1);
        let partner = if is_shorter { mask | agreed } else { mask };
        for value in values.iter_mut() {
            *value = match moved(scope, *value, partner)[..] {
                [lower, upper] => combine(lower, upper),
                ref other if may_fold => combine(*value, other[0]),
                ref other => combine(*value, unfolded(scope, other[0])),
            };
        }
        agreed |= mask;
    }
}
