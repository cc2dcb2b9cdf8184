//! The copies that fill one stage.
//!
//! Usually there is one copy for each operand. A gated product copies B's columns from two places,
//! so that one tile of accumulators has the gate's columns and then the same columns of `up`.

use crate::{Axis, Operand, lds::Boxes};

/// A part of an operand's tile that one window or one tensor map copies.
#[derive(Clone, Copy, Debug, Hash)]
pub struct Piece {
    /// The left operand (0) or the right one (1).
    pub side: usize,
    /// Whether it comes from the second half of a gated B.
    pub is_up: bool,
    /// Where it starts in global memory, counted from the operand's corner.
    pub from: [usize; 2],
    /// Where it starts in the operand's LDS.
    pub to: [usize; 2],
}

/// The axis that is not K, in the operand on `side`.
pub fn outer_axis(side: usize) -> Axis {
    Operand::BOTH[side].k_axis().other()
}

/// The shape of one of the `halves` of the operand on `side`.
pub fn half_shape(side: usize, mut shape: [usize; 2], halves: usize) -> [usize; 2] {
    shape[outer_axis(side).index()] /= halves;
    shape
}

/// The pieces that fill an operand of `shape`, which has one or two `halves`. Each has the shape `piece`.
pub fn pieces(side: usize, shape: [usize; 2], halves: usize, piece: [usize; 2]) -> Vec<Piece> {
    let (half, outer) = (half_shape(side, shape, halves), outer_axis(side).index());
    let starts = |axis: usize| (0..half[axis]).step_by(piece[axis]);
    let mut all = Vec::new();
    for number in 0..halves {
        for from in starts(0).flat_map(|row| starts(1).map(move |column| [row, column])) {
            let mut to = from;
            to[outer] += number * half[outer];
            let is_up = number > 0;
            all.push(Piece {
                side,
                is_up,
                from,
                to,
            });
        }
    }
    all
}

/// The part of a gated operand that one tensor copy loads: one half's share of one box. `whole` is
/// the operand's layout in LDS. Returns `None` unless every such part starts at the start of the
/// swizzle pattern.
pub fn gated_box(side: usize, whole: Boxes) -> Option<Boxes> {
    let (mut shape, along) = (half_shape(side, whole.shape, 2), whole.along.index());
    let fills_lines =
        whole.along != outer_axis(side) || shape[along].is_multiple_of(whole.line_length());
    shape[along] = whole.line_length();
    let part = Boxes::new(whole.format, shape, whole.along)?;
    (fills_lines && part.bytes().is_multiple_of(Boxes::ALIGNMENT)).then_some(part)
}
