//! Loads of global memory that race with stores, and the barriers that prevent it.

use cubecl::prelude::*;
use wavetile::Arch;
use wavetile_emu::{
    AccessKind::{self, Atomic as AtomicAccess, Read, Write},
    Emulator, Fault, SyncKind,
};

use crate::support::{
    ONE, arg, both_wave_sizes, buffer, download, faults, read, taken, threads, unit, upload, write,
};

const THREADS: usize = 128;

/// One thread's access to word 0, with its workgroup and the barriers that come before it.
#[derive(Clone, Copy, Debug)]
struct Step {
    workgroup: u32,
    phase: u32,
    thread: u32,
    kind: AccessKind,
}

/// Each step is four words: the fields of a [`Step`].
#[cube(launch)]
fn perform(steps: &[u32], data: &mut [u32], atomics: &mut [Atomic<u32>], seen: &mut [u32]) {
    comment!("wavetile: allow overlapping stores");
    for phase in 0..2u32 {
        for step in 0..steps.len() / 4 {
            let (workgroup, thread) = (steps[4 * step], steps[4 * step + 2]);
            if workgroup == CUBE_POS_X && steps[4 * step + 1] == phase && thread == UNIT_POS {
                let kind = steps[4 * step + 3];
                if kind == 0 {
                    seen[step] = data[0];
                } else if kind == 1 {
                    data[0] = 1;
                } else {
                    atomics[0].fetch_add(1);
                }
            }
        }
        sync_cube();
    }
}

/// Checks the race rule on random sequences of up to five accesses.
#[test]
fn accesses_of_two_kinds_race_unless_a_wave_or_a_barrier_orders_them() {
    let clash = |a: &Step, b: &Step| {
        let unordered = a.phase == b.phase && a.thread / 64 != b.thread / 64;
        a.kind != b.kind && (a.workgroup != b.workgroup || unordered)
    };
    let mut rng = fastrand::Rng::with_seed(1);
    for emulator in both_wave_sizes() {
        let (client, mut outcomes) = (emulator.client(), [0; 2]);
        for _ in 0..1000 {
            let steps = Vec::from_iter((0..rng.usize(2..=5)).map(|_| Step {
                workgroup: u32::from(rng.u8(..6) == 0),
                phase: rng.u32(..2),
                thread: [0, 1, 64][rng.usize(..3)],
                kind: [Read, Read, Read, Write, AtomicAccess][rng.usize(..5)],
            }));
            let words = steps
                .iter()
                .flat_map(|it| [it.workgroup, it.phase, it.thread, it.kind as u32]);
            let (list, data) = (upload(&client, words), upload(&client, [0]));
            let (count, seen) = (CubeCount::new_1d(2), client.empty(20));
            perform::launch(
                &client,
                count,
                threads(THREADS),
                arg(&list),
                arg(&data),
                arg(&data),
                arg(&seen),
            );
            let found = taken(&emulator);
            let races = steps.iter().any(|a| steps.iter().any(|b| clash(a, b)));
            assert_eq!(!found.is_empty(), races, "{steps:#?}: {found:?}");
            assert!(
                found
                    .iter()
                    .all(|fault| matches!(fault, Fault::GlobalRace { .. }))
            );
            outcomes[usize::from(races)] += 1;
        }
        assert!(outcomes.iter().all(|&count| count > 200), "{outcomes:?}");
    }
}

#[cube(launch)]
fn reverse_in_place(data: &mut [u32], #[comptime] barrier: bool) {
    let value = data[THREADS - 1 - UNIT_POS as usize];
    if barrier {
        sync_cube();
    }
    data[UNIT_POS as usize] = value;
    // No access follows this barrier, so no launch needs it.
    sync_cube();
}

#[test]
fn a_reversal_in_place_needs_its_barrier_on_every_target() {
    for emulator in Arch::ALL.map(Emulator::new) {
        let run = |barrier| {
            faults(&emulator, THREADS, |client, data| {
                reverse_in_place::launch(client, ONE, threads(THREADS), data, barrier)
            })
        };
        assert_eq!(run(true), []);
        let race = Fault::GlobalRace {
            memory: buffer(0),
            bytes: 0..4,
            first: read(unit(&emulator, THREADS - 1)),
            second: write(unit(&emulator, 0)),
        };
        assert_eq!(run(false)[0], race);
    }
}

#[test]
fn probing_tells_a_needed_barrier_from_a_spare_one() {
    for emulator in both_wave_sizes().map(Emulator::probing_barriers) {
        let client = emulator.client();
        let data = upload(&client, 0..THREADS as u32);
        reverse_in_place::launch(&client, ONE, threads(THREADS), arg(&data), true);
        assert_eq!(
            download(&client, &data),
            Vec::from_iter((0..THREADS as u32).rev())
        );
        let points = emulator.take_sync_points().into_iter();
        let found = points.map(|point| (point.number, point.kind, point.fault.is_some()));
        assert!(found.eq([(0, SyncKind::Barrier, true), (1, SyncKind::Barrier, false)]));
    }
}

/// Each workgroup stores a part, and the last to arrive adds them up.
#[cube(launch)]
fn last_one_sums(
    parts: &mut [u32],
    arrived: &mut [Atomic<u32>],
    total: &mut [u32],
    #[comptime] releases: bool,
    #[comptime] acquires: bool,
) {
    parts[CUBE_POS] = CUBE_POS_X;
    if releases {
        sync_storage();
    }
    let is_last = arrived[0].fetch_add(1) == CUBE_COUNT_X - 1;
    if acquires {
        sync_storage();
    }
    if is_last {
        let mut sum = 0u32;
        for part in 0..CUBE_COUNT_X {
            sum += parts[part as usize];
        }
        total[0] = sum;
    }
}

/// The barrier probe reruns the kernel. Its reruns would corrupt the arrival count if the emulator
/// did not undo their writes.
#[test]
fn a_handover_between_workgroups_needs_a_fence_on_each_side_of_its_atomic() {
    for emulator in both_wave_sizes().map(Emulator::probing_barriers) {
        for (releases, acquires) in [(true, true), (true, false), (false, true)] {
            let client = emulator.client();
            let (parts, arrived, total) =
                (client.empty(400), upload(&client, [0]), client.empty(4));
            let [parts, arrived, sum] = [&parts, &arrived, &total].map(arg);
            let count = CubeCount::new_1d(100);
            last_one_sums::launch(
                &client,
                count,
                threads(1),
                parts,
                arrived,
                sum,
                releases,
                acquires,
            );
            match &taken(&emulator)[..] {
                [] if releases && acquires => assert_eq!(download(&client, &total), [4950]),
                [Fault::GlobalRace { first, second, .. }, ..] if releases != acquires => {
                    assert_eq!([first.kind, second.kind], [Write, Read]);
                    assert_ne!(first.thread.workgroup, second.thread.workgroup);
                }
                other => panic!("releases {releases}, acquires {acquires}: {other:?}"),
            }
        }
    }
}
