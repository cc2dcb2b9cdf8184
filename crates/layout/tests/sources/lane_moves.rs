//! AMD's moves between lanes, against what three compilers emit for the same exchanges. The emulator's
//! tests check the same moves against AMD's pseudocode.

use wavetile_layout::{
    Family::{self, Cdna1, Cdna2, Cdna3, Cdna4, Gfx125, Hopper, Rdna2, Rdna3, Rdna4},
    atom::LaneMove::{self, Dpp, OtherRow, Swap, Swizzle},
};

const CDNA: [Family; 4] = [Cdna1, Cdna2, Cdna3, Cdna4];
const WAVE_32: [Family; 4] = [Rdna2, Rdna3, Rdna4, Gfx125];

fn dpp(control: u32) -> LaneMove {
    let banks = 0xf;
    Dpp { control, banks }
}

fn takes(families: &[Family], mask: usize, moves: &[LaneMove]) {
    for &family in families {
        let found = LaneMove::for_exchange(family, mask);
        assert_eq!(found.as_deref(), Some(moves), "{family}, mask {mask}");
    }
}

/// Compares with `shuffleXor` in Triton's AMD back end. Pull request 10414 added its swaps, and 10065
/// added `row_xmask`.
#[test]
fn triton_shuffles_by_the_same_moves() {
    takes(&CDNA, 1, &[dpp(0xb1)]);
    takes(&CDNA, 2, &[dpp(0x4e)]);
    let halves = [(0x114, 0xa), (0x104, 0x5)].map(|(control, banks)| Dpp { control, banks });
    takes(&CDNA, 4, &halves);
    takes(&CDNA[..3], 16, &[Swizzle { pattern: 0x401f }]);
    for distance in [16, 32] {
        takes(&[Cdna4], distance, &[Swap { distance }]);
    }
    for mask in 1..16 {
        takes(&WAVE_32, mask, &[dpp(0x160 | mask as u32)]);
    }
    let selectors = 0xfedc_ba98_7654_3210;
    takes(&WAVE_32, 16, &[OtherRow { selectors }]);
}

/// `emit_masked_swizzle` in ACO, the compiler of Mesa's Vulkan driver.
#[test]
fn mesa_swizzles_by_the_same_moves() {
    for (mask, control) in [(3, 0x1b), (7, 0x141), (8, 0x128), (15, 0x140)] {
        takes(&CDNA, mask, &[dpp(control)]);
    }
    for mask in [5, 6, 9, 14, 17, 31] {
        let pattern = 0x1f + 1024 * mask as u32;
        takes(&CDNA, mask, &[Swizzle { pattern }]);
    }
    for (mask, selectors) in [(17, 0xefcd_ab89_6745_2301), (31, 0x0123_4567_89ab_cdef)] {
        takes(&WAVE_32, mask, &[OtherRow { selectors }]);
    }
}

/// `buildScan` in LLVM's `AMDGPUAtomicOptimizer.cpp`, after which it reads the last lane.
#[test]
fn llvm_sums_a_wave_by_the_same_moves() {
    let scan = [0x111, 0x112, 0x114, 0x118, 0x142, 0x143].map(dpp);
    for family in CDNA {
        assert_eq!(LaneMove::towards_last_lane(family), Some(scan));
    }
    for family in WAVE_32 {
        assert_eq!(LaneMove::towards_last_lane(family), None);
    }
}

#[test]
fn other_exchanges_are_left_to_a_shuffle() {
    for (family, mask) in [(Hopper, 1), (Cdna3, 32), (Cdna4, 48), (Rdna3, 32)] {
        assert_eq!(LaneMove::for_exchange(family, mask), None);
    }
}
