//! CK Tile's two faults and missing barriers are caught on both wave sizes.

use wavetile_emu::{AccessKind, Emulator, Fault};

use crate::{
    planted::{CkFaults, Missing, copy_like_ck, transpose_by_hand, transpose_by_windows},
    support::{LDS, both_wave_sizes, buffer, taken, thread, write},
};

/// The faults of the CK kernel, and whether its output looks right with no checker.
fn ck(emulator: Emulator, zero_strides: bool, surplus_threads: bool) -> (Vec<Fault>, bool) {
    let faults = CkFaults {
        zero_strides,
        surplus_threads,
    };
    let checked = emulator.reporting_unread_lds();
    let failed = copy_like_ck(&checked.client(), faults).is_err();
    let found = taken(&checked);
    assert_eq!(failed, !found.is_empty());
    let unchecked = checked.without_checker().client();
    (found, copy_like_ck(&unchecked, faults).unwrap())
}

#[test]
fn the_ck_kernel_without_its_faults_is_right_and_clean() {
    for emulator in both_wave_sizes() {
        assert_eq!(ck(emulator, false, false), (vec![], true));
    }
}

#[test]
fn zero_strides_leave_half_of_the_lds_unread() {
    for emulator in both_wave_sizes() {
        let unread = Fault::UnreadLds {
            memory: LDS,
            bytes: 8192..16384,
            writer: thread(0, 0),
        };
        assert_eq!(ck(emulator, true, false), (vec![unread], false));
    }
}

#[test]
fn surplus_threads_are_caught_with_or_without_zero_strides_though_the_output_looks_right() {
    for zero_strides in [false, true] {
        for emulator in both_wave_sizes() {
            // Thread 512 makes only one access, to the address of thread 0's second access.
            let (owner, surplus) = (thread(0, 0), thread(512 / emulator.wave_size(), 0));
            let (faults, looks_right) = ck(emulator, zero_strides, true);
            assert!(looks_right);
            let race = Fault::LdsRace {
                memory: LDS,
                bytes: 8192..8208,
                first: write(surplus),
                second: write(owner),
            };
            let overlap = Fault::OverlappingStores {
                memory: buffer(1),
                bytes: 8192..8208,
                first: owner,
                second: surplus,
            };
            assert!(
                faults.contains(&race) && faults.contains(&overlap),
                "{faults:#?}"
            );
        }
    }
}

#[test]
fn two_tiles_with_both_barriers_are_right_and_clean() {
    for transpose in [transpose_by_hand, transpose_by_windows] {
        for emulator in both_wave_sizes() {
            let strict = emulator
                .reporting_unread_lds()
                .reporting_unwritten_outputs();
            assert!(transpose(&strict.client(), Missing::Nothing).unwrap());
        }
    }
}

#[test]
fn each_missing_barrier_is_the_same_race_on_every_run() {
    use AccessKind::{Read, Write};
    for (missing, kinds) in [
        (Missing::BeforeRead, [Write, Read]),
        (Missing::BeforeReuse, [Read, Write]),
    ] {
        for transpose in [transpose_by_hand, transpose_by_windows] {
            for emulator in both_wave_sizes() {
                let run = || {
                    transpose(&emulator.client(), missing).unwrap_err();
                    taken(&emulator)
                };
                let faults = run();
                assert!(!faults.is_empty());
                for fault in &faults {
                    let Fault::LdsRace { first, second, .. } = fault else {
                        panic!("{fault}");
                    };
                    assert_eq!([first.kind, second.kind], kinds);
                    assert_ne!(first.thread.wave, second.thread.wave);
                }
                (0..10).for_each(|_| assert_eq!(run(), faults));
                // The output is right without the checker. Only the analysis of barriers finds the race.
                assert!(transpose(&emulator.without_checker().client(), missing).unwrap());
            }
        }
    }
}
