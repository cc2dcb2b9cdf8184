//! Each kind of fault that the checker finds, with a correct kernel that differs as little as possible.

use cubecl::prelude::*;
use wavetile::Arch;
use wavetile_emu::{Access, AccessKind, Emulator, Fault, Thread, on_both_wave_sizes};

use crate::support::{
    LDS, ONE, arg, both_wave_sizes, buffer, faults, read, taken, thread, threads, unit, write,
};

/// One thread's access to LDS.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Step {
    thread: u32,
    kind: AccessKind,
    word: usize,
}

#[cube]
fn perform(lds: &mut Shared<[u32]>, out: &mut [u32], #[comptime] step: Step) {
    if UNIT_POS == step.thread {
        if comptime!(step.kind == AccessKind::Read) {
            out[UNIT_POS as usize] = lds[step.word];
        } else {
            lds[step.word] = 1;
        }
    }
}

#[cube(launch)]
fn in_order(out: &mut [u32], #[comptime] steps: [Step; 3], #[comptime] barrier: bool) {
    let mut lds = Shared::<[u32]>::new_slice(4usize);
    if UNIT_POS < 4 {
        lds[UNIT_POS as usize] = 0;
    }
    sync_cube();
    perform(&mut lds, out, comptime!(steps[0]));
    perform(&mut lds, out, comptime!(steps[1]));
    if barrier {
        sync_cube();
    }
    perform(&mut lds, out, comptime!(steps[2]));
}

/// Checks the race rule on every sequence of three accesses by three lanes, two of which are in the
/// same wave.
#[test]
fn accesses_race_exactly_when_waves_differ_one_writes_and_no_barrier_parts_them() {
    let kinds = [AccessKind::Read, AccessKind::Write];
    let choices = [0, 1, 64]
        .map(|thread| {
            kinds.map(|kind| Step {
                thread,
                kind,
                word: 1,
            })
        })
        .concat();
    let clash = |a: Step, b: Step| {
        a.thread / 64 != b.thread / 64 && [a.kind, b.kind].contains(&AccessKind::Write)
    };
    let emulator = Emulator::new(Arch::Gfx942);
    for number in 0..2 * 6 * 6 * 6 {
        let (steps @ [a, b, c], barrier) = (
            [1, 6, 36].map(|digit| choices[number / digit % 6]),
            number >= 216,
        );
        let found = faults(&emulator, 128, |client, out| {
            in_order::launch(client, ONE, threads(128), out, steps, barrier)
        });
        let expected =
            usize::from(clash(a, b)) + usize::from(!barrier && (clash(a, c) || clash(b, c)));
        assert_eq!(
            found.len(),
            expected,
            "{steps:?}, barrier {barrier}: {found:?}"
        );
    }
}

#[test]
fn lanes_0_and_40_race_on_wave32_only_and_only_on_the_same_bytes() {
    let step = |thread, kind, word| Step { thread, kind, word };
    let steps = [
        step(0, AccessKind::Write, 1),
        step(40, AccessKind::Write, 2),
        step(40, AccessKind::Read, 1),
    ];
    let found = both_wave_sizes().map(|emulator| {
        faults(&emulator, 64, |client, out| {
            in_order::launch(client, ONE, threads(64), out, steps, false)
        })
    });
    let (first, second) = (write(thread(0, 0)), read(thread(1, 8)));
    assert_eq!(
        found,
        [
            vec![Fault::LdsRace {
                memory: LDS,
                bytes: 4..8,
                first,
                second
            }],
            vec![]
        ]
    );
}

#[cube(launch)]
fn bytes_then_word(out: &mut [u32], writers: u32) {
    let mut lds = Shared::<[Vector<u8, Const<4>>]>::new_slice(1usize);
    if UNIT_POS < writers {
        lds.with_vector_size_mut::<Const<1>>()[UNIT_POS as usize] = Vector::new(1u8);
    }
    sync_cube();
    if UNIT_POS == 70 {
        out[CUBE_POS] = u32::reinterpret(lds[0]);
    }
}

#[test]
fn a_read_names_just_the_bytes_that_nothing_wrote() {
    for emulator in both_wave_sizes() {
        let run = |writers| {
            faults(&emulator, 1, |client, out| {
                bytes_then_word::launch(client, ONE, threads(128), out, writers)
            })
        };
        assert_eq!(run(4), []);
        let thread = unit(&emulator, 70);
        assert_eq!(
            run(3),
            [Fault::UnwrittenLds {
                memory: LDS,
                bytes: 3..4,
                thread
            }]
        );
    }
}

#[cube(launch)]
fn last_workgroup_forgets(out: &mut [u32]) {
    let mut lds = Shared::<[u32]>::new_slice(1usize);
    if CUBE_POS + 1 < CUBE_COUNT {
        lds[0] = 1;
    }
    out[CUBE_POS] = lds[0];
}

#[test]
fn lds_is_not_inherited_from_an_earlier_workgroup() {
    let found = faults(&Emulator::new(Arch::Gfx942), 600, |client, out| {
        last_workgroup_forgets::launch(client, CubeCount::new_3d(10, 20, 3), threads(1), out);
    });
    let thread = Thread {
        workgroup: [9, 19, 2],
        wave: 0,
        lane: 0,
    };
    assert_eq!(
        found,
        [Fault::UnwrittenLds {
            memory: LDS,
            bytes: 0..4,
            thread
        }]
    );
}

#[cube(launch)]
fn count_then_read(out: &mut [u32], #[comptime] barrier: bool) {
    let mut lds = Shared::<[u32]>::new_slice(1usize);
    if UNIT_POS == 0 {
        lds[0] = 0;
    }
    sync_cube();
    // SAFETY: an atomic word has the layout of a word.
    let counters = unsafe { lds.downcast_unchecked::<Atomic<u32>>() };
    counters[0].fetch_add(1);
    if barrier {
        sync_cube();
    }
    if UNIT_POS == 0 {
        out[0] = lds[0];
    }
}

#[test]
fn atomics_race_with_plain_accesses_but_not_with_each_other() {
    for emulator in both_wave_sizes() {
        let run = |barrier| {
            faults(&emulator, 1, |client, out| {
                count_then_read::launch(client, ONE, threads(128), out, barrier)
            })
        };
        assert_eq!(run(true), []);
        let found = run(false);
        let [
            Fault::LdsRace {
                first:
                    Access {
                        thread: other,
                        kind: AccessKind::Atomic,
                    },
                second,
                ..
            },
        ] = found[..]
        else {
            panic!("{found:?}");
        };
        assert_eq!(second, read(thread(0, 0)));
        assert_ne!(other.wave, 0);
    }
}

#[cube(launch)]
fn store_by_unit(out: &mut [u32], #[comptime] allowed: bool) {
    if allowed {
        comment!("wavetile: allow overlapping stores");
    }
    out[UNIT_POS as usize] = 0;
    out[UNIT_POS as usize] = 7;
}

#[test]
fn two_workgroups_may_not_store_even_equal_values_to_the_same_bytes_unless_the_kernel_says_so() {
    for emulator in both_wave_sizes() {
        let run = |count, allowed| {
            faults(&emulator, 1, |client, out| {
                store_by_unit::launch(
                    client,
                    CubeCount::new_2d(1, count),
                    threads(1),
                    out,
                    allowed,
                )
            })
        };
        assert_eq!(run(1, false), []);
        assert_eq!(run(2, true), []);
        let first = thread(0, 0);
        let second = Thread {
            workgroup: [0, 1, 0],
            ..first
        };
        assert_eq!(
            run(2, false)[0],
            Fault::OverlappingStores {
                memory: buffer(0),
                bytes: 0..4,
                first,
                second
            }
        );
    }
}

#[cube(launch)]
fn store_word_and_byte(words: &mut [u32], bytes: &mut [u8]) {
    if UNIT_POS == 0 {
        words[1025] = 0;
    } else {
        bytes[2] = 0u8;
    }
}

#[test]
fn overlap_is_found_across_widths_and_across_arguments_that_share_an_allocation() {
    let emulator = Emulator::new(Arch::Gfx942);
    let client = emulator.client();
    let whole = client.empty(8192);
    let run = |start| {
        let part = whole.clone().offset_start(start);
        store_word_and_byte::launch(&client, ONE, threads(2), arg(&whole), arg(&part));
        taken(&emulator)
    };
    assert_eq!(run(4096), []);
    let (first, second) = (thread(0, 0), thread(0, 1));
    assert_eq!(
        run(4100),
        [Fault::OverlappingStores {
            memory: buffer(1),
            bytes: 2..3,
            first,
            second
        }]
    );
}

#[cube(launch)]
fn barrier_below(out: &mut [u32], limit: u32, #[comptime] by_ending: bool) {
    out[UNIT_POS as usize] = 0;
    if by_ending {
        if UNIT_POS >= limit {
            terminate!();
        }
        sync_cube();
    } else if UNIT_POS < limit {
        sync_cube();
    }
}

#[test]
fn a_barrier_is_for_all_of_a_workgroup_or_for_none() {
    for emulator in both_wave_sizes() {
        for by_ending in [false, true] {
            let run = |limit| {
                faults(&emulator, 128, |client, out| {
                    barrier_below::launch(client, ONE, threads(128), out, limit, by_ending)
                })
            };
            assert_eq!([run(0), run(128)], [[], []]);
            for limit in [40, 64] {
                let (arrived, missing) = (thread(0, 0), unit(&emulator, limit));
                assert_eq!(
                    run(limit as u32),
                    [Fault::PartialBarrier { arrived, missing }]
                );
            }
        }
    }
}

#[cube(launch)]
fn shuffle_among(out: &mut [u32], active: u32, source: u32) {
    if UNIT_POS < active {
        out[UNIT_POS as usize] = plane_shuffle(UNIT_POS, source);
    }
}

#[test]
fn a_shuffle_needs_a_source_lane_that_is_present_and_active() {
    let [narrow, wide] = both_wave_sizes();
    let run = |emulator, count, active| {
        let found = faults(emulator, 64, |client, out| {
            shuffle_among::launch(client, ONE, threads(count), out, active, 40)
        });
        found.into_iter().next()
    };
    let (thread, source_lane) = (thread(0, 0), 40);
    assert_eq!(run(&wide, 64, 41), None);
    assert_eq!(
        run(&wide, 64, 40),
        Some(Fault::ShuffleFromInactiveLane {
            thread,
            source_lane
        })
    );
    assert_eq!(
        run(&wide, 40, 64),
        Some(Fault::ShuffleFromAbsentLane {
            thread,
            source_lane
        })
    );
    assert_eq!(
        run(&narrow, 64, 64),
        Some(Fault::ShuffleFromAbsentLane {
            thread,
            source_lane
        })
    );
}

#[cube(launch)]
fn copy_all_but(input: &[u32], out: &mut [u32], skipped: usize) {
    if ABSOLUTE_POS != skipped {
        out[ABSOLUTE_POS] = input[0];
    }
}

#[test]
fn unwritten_output_is_reported_only_on_request() {
    let run = |emulator: &Emulator| {
        faults(emulator, 4000, |client, out| {
            copy_all_but::launch(
                client,
                CubeCount::new_1d(8),
                threads(128),
                arg(&client.empty(8)),
                out,
                5,
            );
        })
    };
    let emulator = Emulator::new(Arch::Gfx942);
    assert_eq!(run(&emulator), []);
    let gaps = [20..24, 4096..16000].map(|bytes| Fault::UnwrittenOutput {
        memory: buffer(1),
        bytes,
    });
    assert_eq!(run(&emulator.reporting_unwritten_outputs()), gaps);
}

#[cube(launch, debug_symbols)]
fn reverse(input: &[u32], out: &mut [u32]) {
    let mut staging = Shared::<[u32]>::new_slice(64usize);
    staging[UNIT_POS as usize] = input[UNIT_POS as usize];
    out[UNIT_POS as usize] = staging[63 - UNIT_POS as usize];
}

#[test]
fn a_report_names_the_kernel_the_memory_and_both_parties_and_counts_the_rest() {
    let emulator = Emulator::new(Arch::Gfx1201);
    let client = emulator.client();
    let [input, out] = [(); 2].map(|()| client.empty(256));
    reverse::launch(&client, ONE, threads(64), arg(&input), arg(&out));
    let race = |bytes, writer, reader| {
        format!(
            "  race on bytes {bytes} of LDS allocation 0 (`staging`): no barrier between a write by \
             workgroup [0, 0, 0] wave 1 lane {writer} and a read by workgroup [0, 0, 0] wave 0 lane {reader}\n"
        )
    };
    let races = [
        race("252..256", 31, 0),
        race("248..252", 30, 1),
        race("244..248", 29, 2),
    ]
    .concat();
    let report = emulator.take_reports().remove(0);
    let name = &report.kernel;
    assert!(name.starts_with("reverse_"), "{name}");
    assert_eq!(
        report.to_string(),
        format!("kernel `{name}` failed:\n{races}  and 61 more")
    );
    let error = client.read_one(out).unwrap_err().to_string();
    assert!(error.contains("race on bytes 252..256"), "{error}");
}

#[test]
#[should_panic(expected = "on emu:gfx1201, wave32: kernel `reverse_")]
fn the_one_line_test_fails_for_a_launch_whose_output_is_never_read() {
    on_both_wave_sizes(|client| {
        let [input, out] = [(); 2].map(|()| arg(&client.empty(256)));
        reverse::launch(client, ONE, threads(64), input, out);
    });
}
