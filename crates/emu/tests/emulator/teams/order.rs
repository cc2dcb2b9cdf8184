//! How ordinary accesses to LDS and global memory are ordered in a kernel with producers and consumers.

use anyhow::Result;
use cubecl::prelude::*;
use wavetile::{Arch, Barriers, Grid, Plan, launch, produce};
use wavetile_emu::{Emulator, Fault, WaitCause};

use crate::support::{arg, download, read, taken, thread, upload, write};

/// The number of consumer threads.
const THREADS: usize = 128;
const ROUNDS: usize = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Case {
    /// Each consumer reads a word of LDS that another wave wrote.
    Exchange { syncs: bool },
    /// The consumers read a global word that the producer stored.
    Message { waits: bool },
    /// The waves append a digit to a number in LDS, one after another. Then they all meet at a barrier.
    Relay { all_meet: bool },
    /// The last workgroup to finish reads what the others stored.
    Handover { fences: bool },
}

#[cube]
fn relay(turns: &Barriers, shared: &mut [u32], #[comptime] all_meet: bool) {
    let wave = PLANE_POS as usize;
    for round in 0..ROUNDS {
        // Wave 0 goes first. It waits for the phase before phase 0, which counts as complete.
        turns.wait(wave % 4, round - usize::cast_from(wave == 0));
        if UNIT_POS_PLANE == 0 {
            let mut number = 0u32;
            if round + wave > 0 {
                number = shared[0];
            }
            shared[0] = 4 * number + PLANE_POS;
            turns.arrive((wave + 1) % 4);
        }
    }
    if all_meet || wave > 0 {
        sync_cube();
    }
}

#[cube(launch, address_type = "dynamic")]
fn kernel(_grid: &Grid, out: &mut [u32], finished: &mut [Atomic<u32>], #[comptime] case: Case) {
    let (barriers, me) = (Barriers::new(4usize, 1usize), UNIT_POS as usize);
    let mut shared = Shared::<[u32]>::new_slice(THREADS);
    produce(|| {
        if comptime!(matches!(case, Case::Message { .. })) {
            out[THREADS] = 7;
            barriers.arrive(0);
        }
    });
    if comptime!(matches!(case, Case::Exchange { .. })) {
        shared[me] = UNIT_POS;
        if comptime!(case == Case::Exchange { syncs: true }) {
            sync_cube();
        }
        out[me] = shared[me ^ 32];
    } else if comptime!(matches!(case, Case::Message { .. })) {
        if comptime!(case == Case::Message { waits: true }) {
            barriers.wait(0, 0);
        }
        out[me] = out[THREADS];
    } else if comptime!(matches!(case, Case::Relay { .. })) {
        relay(
            &barriers,
            &mut shared,
            comptime!(case == Case::Relay { all_meet: true }),
        );
        out[me] = shared[0];
    } else {
        out[(CUBE_POS + 1) * THREADS + me] = UNIT_POS;
        if comptime!(case == Case::Handover { fences: true }) {
            sync_storage();
        }
        if me == 0 {
            shared[0] = finished[0].fetch_add(1);
        }
        sync_storage();
        if shared[0] == 1 {
            out[me] = out[THREADS + me] + out[2 * THREADS + me];
        }
    }
}

/// What the consumers stored, or else the faults.
fn run(case: Case) -> Result<Result<Vec<u32>, Vec<Fault>>> {
    let emulator = Emulator::new(Arch::Sm90);
    let client = emulator.client();
    let plan = Plan::new(&client, [1, 1], 4)?.with_producers(1, [1, 1])?;
    let (out, finished) = (client.empty(12 * THREADS), upload(&client, [0]));
    let grid = plan.grid([1 + usize::from(matches!(case, Case::Handover { .. }))])?;
    launch!(plan, kernel(grid, arg(&out), arg(&finished), case))?;
    let faults = taken(&emulator);
    Ok(match faults.is_empty() {
        true => Ok(download(&client, &out)[..THREADS].to_vec()),
        false => Err(faults),
    })
}

fn each(value: impl Fn(u32) -> u32) -> Result<Vec<u32>, Vec<Fault>> {
    Ok((0..THREADS as u32).map(value).collect())
}

#[test]
fn sync_cube_orders_a_team_without_waiting_for_the_other() -> Result<()> {
    assert_eq!(run(Case::Exchange { syncs: true })?, each(|me| me ^ 32));
    let faults = run(Case::Exchange { syncs: false })?.unwrap_err();
    let parties = (write(thread(1, 0)), read(thread(0, 0)));
    assert!(
        matches!(faults[0], Fault::LdsRace { first, second, .. } if (first, second) == parties)
    );
    Ok(())
}

#[test]
fn a_barrier_in_lds_orders_global_memory_too() -> Result<()> {
    assert_eq!(run(Case::Message { waits: true })?, each(|_| 7));
    let faults = run(Case::Message { waits: false })?.unwrap_err();
    let parties = (write(thread(4, 0)), read(thread(0, 0)));
    assert!(
        matches!(faults[0], Fault::GlobalRace { first, second, .. } if (first, second) == parties)
    );
    Ok(())
}

#[test]
fn the_waves_of_one_team_can_wait_for_each_other() -> Result<()> {
    // The digits 0123, three times over, in base 4.
    assert_eq!(run(Case::Relay { all_meet: true })?, each(|_| 0x1b_1b1b));
    let faults = run(Case::Relay { all_meet: false })?.unwrap_err();
    let Some(Fault::Deadlock { waits }) = faults.last() else {
        panic!("{faults:#?}");
    };
    assert!(
        waits
            .iter()
            .all(|it| it.cause == WaitCause::WorkgroupBarrier && it.thread.wave > 0)
    );
    Ok(())
}

#[test]
fn a_team_can_hand_its_stores_to_another_workgroup() -> Result<()> {
    assert_eq!(run(Case::Handover { fences: true })?, each(|me| 2 * me));
    let faults = run(Case::Handover { fences: false })?.unwrap_err();
    assert!(matches!(faults[0], Fault::GlobalRace { first, second, .. }
        if first.thread.workgroup != second.thread.workgroup));
    Ok(())
}
