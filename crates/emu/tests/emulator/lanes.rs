//! The hazards of AMD's moves between lanes, and of its transposing reads.

use cubecl::prelude::*;
use wavetile::{
    Arch::{Gfx942, Gfx950, Gfx1100},
    isa::{self, HalfChunk},
};
use wavetile_emu::{Emulator, Fault};

use crate::support::{ONE, faults, thread, threads};

#[cube(launch)]
fn exchange_without(out: &mut [u32], idle: u32, #[comptime] mask: usize) {
    if UNIT_POS != idle {
        out[UNIT_POS as usize] = isa::exchange_lanes(UNIT_POS, mask);
    }
}

#[test]
fn a_move_between_lanes_needs_a_partner_that_is_present_and_active() {
    for (arch, mask) in [1, 4, 16, 32]
        .into_iter()
        .flat_map(|mask| [Gfx942, Gfx950, Gfx1100].map(|arch| (arch, mask)))
    {
        let emulator = Emulator::new(arch).with_wave_size(64);
        let first = |count, idle| {
            let launch = |client: &_, out| {
                exchange_without::launch(client, ONE, threads(count), out, idle as u32, mask)
            };
            faults(&emulator, 64, launch).into_iter().next()
        };
        let (thread, source_lane) = (thread(0, 0), mask);
        let inactive = Fault::ShuffleFromInactiveLane {
            thread,
            source_lane,
        };
        let absent = Fault::ShuffleFromAbsentLane {
            thread,
            source_lane,
        };
        let found = [first(64, 64), first(64, mask), first(mask, 64)];
        assert_eq!(found, [None, Some(inactive), Some(absent)], "{arch}");
    }
}

#[test]
fn a_mask_beyond_the_wave_is_refused() {
    let found = faults(&Emulator::new(Gfx1100), 64, |client, out| {
        exchange_without::launch(client, ONE, threads(64), out, 64, 32)
    });
    let message = found[0].to_string();
    assert!(
        message.contains("mask 32, but the lanes of a wave are 0 to 31"),
        "{message}"
    );
}

/// The data for the read follows one word of other LDS, at the next multiple of `alignment`.
#[cube(launch)]
fn read_without(out: &mut [u32], idle: u32, #[comptime] alignment: usize, #[comptime] bits: usize) {
    let mut before = Shared::<[u32]>::new_slice(1usize);
    let mut lds = Shared::<[HalfChunk]>::new_aligned_slice(64usize, alignment);
    if UNIT_POS == 0 {
        before[0] = idle;
    }
    if comptime!(alignment == 8) {
        lds[UNIT_POS as usize] = HalfChunk::new(UNIT_POS);
    }
    sync_cube();
    if UNIT_POS != before[0] {
        let words = isa::load_transposed(&lds[UNIT_POS as usize], bits);
        out[UNIT_POS as usize] = words[0];
    }
}

#[test]
fn a_transposing_read_needs_every_lane_and_eight_aligned_bytes() {
    let first = |idle, alignment, bits| {
        let found = faults(&Emulator::new(Gfx950), 64, |client, out| {
            read_without::launch(client, ONE, threads(64), out, idle, alignment, bits)
        });
        found.into_iter().next()
    };
    for bits in [8, 16] {
        assert_eq!(first(64, 8, bits), None);
        let inactive = Fault::ShuffleFromInactiveLane {
            thread: thread(0, 0),
            source_lane: 63,
        };
        assert_eq!(first(63, 8, bits), Some(inactive));
        let found = first(64, 4, bits);
        assert!(
            matches!(found, Some(Fault::Misaligned { alignment: 8, .. })),
            "{found:?}"
        );
    }
    let message = first(64, 8, 4).unwrap().to_string();
    assert!(message.contains("8 or 16 bits, not 4"), "{message}");
}
