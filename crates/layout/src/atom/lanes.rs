//! AMD's cross-lane instructions, and which of them implement each exchange.
//!
//! A *row* is 16 consecutive lanes, and a *bank* is four consecutive lanes of a row.

use crate::Family;

/// An instruction that gives each lane a word from another lane. Unlike `ds_bpermute`, it needs no
/// register with the other lane's number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum LaneMove {
    /// `(old, word)`: a data-parallel primitive (DPP). The compiler folds it into the instruction
    /// that uses its result. A lane for which `control` names no source gets 0.
    Dpp {
        /// The instruction's `dpp_ctrl` field.
        control: u32,
        /// A bit for each bank of a row. The lanes of a bank whose bit is clear keep `old`.
        banks: u32,
    },
    /// `(word)`: `v_permlanex16`. Rows are paired, and each lane reads from the other row of its pair.
    OtherRow {
        /// Four bits for each lane of a row: the lane that it reads in the other row.
        selectors: u64,
    },
    /// `(a, b)`: `v_permlane16_swap` or `v_permlane32_swap`, which has two results. In each pair of
    /// lanes, the upper lane's `a` is swapped with the lower lane's `b`.
    Swap {
        /// How far apart the two lanes are: 16 or 32.
        distance: usize,
    },
    /// `(word)`: `ds_swizzle`, within each 32 lanes. It passes through the LDS unit, so it is slower
    /// than the others.
    Swizzle {
        /// The instruction's offset field.
        pattern: u32,
    },
    /// `(word)`: `v_readlane`, which broadcasts one lane's word to every lane.
    ReadLane {
        /// The source lane.
        lane: usize,
    },
}

const ROW: usize = 16;
const ALL_BANKS: u32 = 0xf;

// DPP's controls. The first three and the last take a number in their low four bits.
const ROW_SHIFT_LEFT: u32 = 0x100;
const ROW_SHIFT_RIGHT: u32 = 0x110;
const ROW_ROTATE_RIGHT: u32 = 0x120;
const ROW_MIRROR: u32 = 0x140;
const ROW_HALF_MIRROR: u32 = 0x141;
const BROADCAST_15: u32 = 0x142;
const BROADCAST_31: u32 = 0x143;
const ROW_XOR: u32 = 0x160;

const fn dpp(control: u32) -> LaneMove {
    let banks = ALL_BANKS;
    LaneMove::Dpp { control, banks }
}

/// Packs the numbers of `lanes` lanes, each XORed with `mask`, into bit fields of the smallest
/// width that holds them.
fn packed_partners(lanes: usize, mask: usize) -> u64 {
    let field = |lane: usize| (((lane ^ mask) % lanes) as u64) << (lane * lanes.ilog2() as usize);
    (0..lanes).map(field).sum()
}

impl LaneMove {
    /// Whether the chips of `family` have this instruction, and wavetile uses it on them.
    pub fn exists_in(self, family: Family) -> bool {
        family.is_amd()
            && match self {
                Self::Dpp { control, .. } if control >= ROW_XOR => !family.is_cdna(),
                Self::Dpp { control, .. } => control < BROADCAST_15 || family.is_cdna(),
                Self::OtherRow { .. } => !family.is_cdna(),
                Self::Swap { .. } => family == Family::Cdna4,
                Self::Swizzle { .. } | Self::ReadLane { .. } => true,
            }
    }

    /// The moves that give lane `l` the word of lane `l ^ mask`, if `family` has such moves. Every
    /// move takes the original word as `word`, and the previous move's result as `old`.
    ///
    /// A lane reads only from its partner, so the other lanes may be inactive.
    pub fn for_exchange(family: Family, mask: usize) -> Option<Vec<Self>> {
        let in_banks = |control, banks| Self::Dpp { control, banks };
        let only = |it| Some(vec![it]);
        match (family.is_amd().then_some(family.is_cdna())?, mask) {
            (false, 1..16) => only(dpp(ROW_XOR + mask as u32)),
            (false, 16..32) => only(Self::OtherRow {
                selectors: packed_partners(ROW, mask),
            }),
            (true, 1..4) => only(dpp(packed_partners(4, mask) as u32)),
            (true, 4) => Some(vec![
                in_banks(ROW_SHIFT_RIGHT + 4, 0b1010),
                in_banks(ROW_SHIFT_LEFT + 4, 0b0101),
            ]),
            (true, 7) => only(dpp(ROW_HALF_MIRROR)),
            (true, 8) => only(dpp(ROW_ROTATE_RIGHT + 8)),
            (true, 15) => only(dpp(ROW_MIRROR)),
            (true, 16 | 32) if family == Family::Cdna4 => only(Self::Swap { distance: mask }),
            // The pattern has masks to XOR, OR and AND a lane's number with, of five bits each.
            (true, 1..32) => only(Self::Swizzle {
                pattern: (mask as u32) << 10 | 0x1f,
            }),
            _ => None,
        }
    }

    /// The moves that reduce a whole wave of 64 into its last lane, if `family` has them. Move `n`
    /// gives lane `l` the word of lane `l - 2^n`, if the low `n + 1` bits of `l` are all set.
    pub fn towards_last_lane(family: Family) -> Option<[Self; 6]> {
        let [a, b, c, d] = [1, 2, 4, 8].map(|lanes| ROW_SHIFT_RIGHT + lanes);
        (family.is_cdna()).then(|| [a, b, c, d, BROADCAST_15, BROADCAST_31].map(dpp))
    }
}
