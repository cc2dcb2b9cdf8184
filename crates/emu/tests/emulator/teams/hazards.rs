//! Each mistake that a pipeline can make, and the threads that the checker's report names.

use anyhow::Result;
use wavetile_emu::{AccessKind, Fault, LdsBarrier, Memory, SyncKind, Thread, WaitCause};

use super::ring::{A_BYTES, Form, Mistake, STAGE_BYTES, WAVES, device, run_on};
use crate::support::{LDS, read, thread};

const STAGE: u64 = STAGE_BYTES as u64;

fn producer() -> Thread {
    thread(WAVES, 0)
}

fn neighbour(thread: Thread) -> Thread {
    let workgroup = [1, 0, 0];
    Thread {
        workgroup,
        ..thread
    }
}

/// The barrier of a stage in the first workgroup. Set 1 is *full*, and set 2 is *empty*.
fn barrier(set: usize, stage: u64) -> Box<LdsBarrier> {
    // The LDS allocations for the stages and the output slots come before the barriers.
    let (index, name) = (set + 1, None);
    Box::new(LdsBarrier {
        workgroup: [0; 3],
        memory: Memory::Lds { index, name },
        offset: 8 * stage,
    })
}

fn alone(mistake: Mistake) -> Form {
    Form {
        mistake,
        ..Form::default()
    }
}

fn in_pair(mistake: Mistake) -> Form {
    Form {
        is_pair: true,
        ..alone(mistake)
    }
}

fn loading(form: Form) -> Form {
    Form {
        loads: true,
        ..form
    }
}

fn faults(form: Form) -> Vec<Fault> {
    run_on(&device(form), form).unwrap()
}

#[track_caller]
fn assert_reports(form: Form, expected: Fault) {
    let faults = faults(form);
    assert!(faults.contains(&expected), "{expected}\n{faults:#?}");
}

#[test]
fn a_right_pipeline_has_no_fault_and_writes_all_its_output() -> Result<()> {
    for form in [alone(Mistake::None), in_pair(Mistake::None)] {
        let strict = device(form).reporting_unwritten_outputs();
        assert_eq!(run_on(&strict, loading(form))?, []);
        assert_eq!(run_on(&strict.reporting_unread_lds(), form)?, []);
        assert_eq!(run_on(&device(form).without_checker(), form)?, []);
    }
    Ok(())
}

#[test]
fn a_read_before_the_wait_names_the_copy_and_its_barrier() {
    let form = alone(Mistake::NoWaitForFull);
    for form in [form, loading(form)] {
        let faults = faults(form);
        assert!(
            matches!(&faults[0], Fault::CopyNotAwaited { memory: LDS, bytes, access, copier, barrier: at }
                if bytes.start == 0 && *access == read(thread(0, 0)) && *copier == producer()
                    && *at == barrier(1, 0)),
            "{faults:#?}"
        );
    }
}

/// Checks that the report says that thread `by` overwrites LDS that a consumer of the first workgroup
/// is still reading.
#[track_caller]
fn assert_refills_early(form: Form, by: Thread, wave: Option<usize>) {
    for form in [form, loading(form)] {
        let faults = faults(form);
        let is_expected = |fault: &Fault| {
            matches!(fault, Fault::EarlyRefill { memory: LDS, copier, access, .. }
                if *copier == by && access.kind == AccessKind::Read
                    && access.thread.workgroup == [0; 3]
                    && wave.is_none_or(|wave| access.thread.wave == wave as u32))
        };
        assert!(faults.iter().any(is_expected), "{form:?}: {faults:#?}");
    }
}

#[test]
fn a_refill_with_no_wait_names_the_reader() {
    assert_refills_early(alone(Mistake::NoWaitForEmpty), producer(), None);
}

#[test]
fn a_barrier_that_counts_too_few_arrivals_names_the_wave_that_it_misses() {
    let form = alone(Mistake::TooFewArrivals);
    assert_refills_early(form, producer(), Some(WAVES - 1));
    let surplus = Fault::SurplusArrival {
        barrier: barrier(2, 0),
        phase: 0,
        arrivals: WAVES as u32 - 1,
        thread: thread(WAVES - 1, 0),
        other: thread(WAVES - 2, 0),
    };
    assert_eq!(faults(form)[0], surplus);
}

/// The consumers happen to finish before the producer runs again. The result is therefore right, and
/// only the missing synchronisation shows the race.
#[test]
fn a_release_before_the_last_read_is_a_race_though_the_result_is_right() -> Result<()> {
    let form = alone(Mistake::EarlyRelease);
    assert_refills_early(form, producer(), None);
    assert_eq!(run_on(&device(form).without_checker(), form)?, []);
    Ok(())
}

#[test]
fn a_multicast_into_a_neighbour_that_still_reads_names_both_workgroups() {
    let half_of_b = (STAGE - A_BYTES as u64) / 2;
    let expected = Fault::EarlyRefill {
        memory: LDS,
        bytes: STAGE - half_of_b..STAGE,
        copier: neighbour(producer()),
        access: read(thread(0, 0)),
    };
    assert_reports(in_pair(Mistake::LocalRelease), expected);
}

#[test]
fn a_wrong_byte_count_gives_both_numbers() {
    for (mistake, expected) in [
        (Mistake::TooManyBytes, STAGE + 16),
        (Mistake::OneBoxExpected, A_BYTES as u64),
        (Mistake::TooFewBytes, 16),
    ] {
        let fault = Fault::ByteCount {
            barrier: barrier(1, 0),
            expected,
            copied: STAGE,
            expecter: producer(),
            copier: producer(),
        };
        assert_reports(alone(mistake), fault);
    }
}

#[test]
fn a_wait_for_a_stale_phase_names_the_thread_that_can_end_the_next() {
    let expected = Fault::WrongPhase {
        barrier: barrier(1, 0),
        parity: 0,
        phase: 1,
        waiter: thread(0, 0),
        ender: producer(),
    };
    assert_reports(alone(Mistake::StalePhase), expected);
}

#[test]
fn a_deadlock_says_what_each_team_waits_for_even_with_no_checker() -> Result<()> {
    let waves = WAVES as u32;
    let phase = |set, phase, arrivals| WaitCause::Phase {
        barrier: barrier(set, 0),
        phase,
        arrivals,
        bytes: [0, 0],
    };
    for (mistake, expected) in [
        (
            Mistake::ProducerAhead,
            [phase(1, 0, [0, 1]), phase(2, 0, [0, waves])],
        ),
        (
            Mistake::TooManyArrivals,
            [phase(1, 1, [0, 1]), phase(2, 0, [waves, waves + 1])],
        ),
    ] {
        let form = alone(mistake);
        for emulator in [device(form), device(form).without_checker()] {
            let faults = run_on(&emulator, form)?;
            let [Fault::Deadlock { waits }] = &faults[..] else {
                panic!("{faults:#?}");
            };
            assert!(waits.iter().map(|it| &it.cause).eq(&expected), "{waits:#?}");
            let threads = waits.iter().map(|it| it.thread);
            assert!(threads.eq([thread(0, 0), producer()]));
            assert_eq!(
                faults[0].to_string().matches(" waits for phase ").count(),
                2
            );
        }
    }
    Ok(())
}

#[test]
fn a_barrier_must_be_initialised_and_visible() {
    let expected = Fault::NotABarrier {
        barrier: barrier(2, 0),
        thread: producer(),
    };
    assert_eq!(faults(alone(Mistake::NoInit)), [expected]);
    let unseen = |thread| Fault::BarrierNotVisible {
        barrier: barrier(1, 0),
        thread,
        initialiser: crate::support::thread(0, 0),
    };
    assert_reports(alone(Mistake::NoFenceAfterInit), unseen(producer()));
    let faults = faults(in_pair(Mistake::NoClusterBarrier));
    let is_across = |fault: &Fault| {
        matches!(fault, Fault::BarrierNotVisible { thread, initialiser, .. }
            if thread.workgroup != initialiser.workgroup)
    };
    assert!(faults.iter().any(is_across), "{faults:#?}");
}

#[test]
fn a_tensor_store_needs_a_fence_before_it_and_a_wait_after_it() {
    let only = |mistake, expected: fn(&Fault) -> bool| {
        let faults = faults(alone(mistake));
        assert!(
            !faults.is_empty() && faults.iter().all(expected),
            "{faults:#?}"
        );
    };
    only(
        Mistake::NoFenceBeforeStore,
        |fault| matches!(fault, Fault::UnfencedCopy { writer, copier, .. } if writer.wave == copier.wave),
    );
    only(Mistake::NoWaitBetweenStores, |fault| {
        matches!(fault, Fault::WriteDuringStore { writer, storer, .. }
            if writer.wave == storer.wave && storer.lane == 0)
    });
    only(Mistake::NoLastWaitForStores, |fault| {
        matches!(fault, Fault::EndDuringStore { bytes, storer, .. }
            if bytes.end - bytes.start == 16 * 128 && storer.lane == 0)
    });
    only(Mistake::ReadsOwnStream, |fault| {
        matches!(fault, Fault::GlobalRace { first, second, .. }
            if first.kind == AccessKind::Write && second.kind == AccessKind::Read)
    });
}

#[test]
fn tensor_stores_count_as_stores_to_the_output() -> Result<()> {
    let form = in_pair(Mistake::OneDestination);
    let faults = run_on(&device(form).reporting_unwritten_outputs(), form)?;
    assert!(
        matches!(&faults[..], [Fault::OverlappingStores { first, second, .. }, .., Fault::UnwrittenOutput { bytes, .. }]
            if *second == neighbour(*first) && *bytes == (4 * 128 * 64..4 * 512 * 64)),
        "{faults:#?}"
    );
    Ok(())
}

#[test]
fn a_workgroup_must_outlive_the_copies_and_arrivals_that_are_bound_for_it() {
    let copy = Fault::EndDuringCopy {
        barrier: barrier(1, 0),
        copier: producer(),
    };
    assert_eq!(faults(alone(Mistake::SpareCopy)), [copy]);
    let arrival = Fault::EndBeforeArrival {
        barrier: barrier(2, 0),
        thread: neighbour(thread(0, 0)),
    };
    assert_reports(in_pair(Mistake::NoLastWaits), arrival);
}

#[test]
fn a_copy_that_no_wave_reads_is_unread_lds() -> Result<()> {
    let form = loading(alone(Mistake::None));
    let faults = run_on(&device(form).reporting_unread_lds(), form)?;
    let unread = |stage: u64| Fault::UnreadLds {
        memory: LDS,
        bytes: stage * STAGE + A_BYTES as u64..(stage + 1) * STAGE,
        writer: producer(),
    };
    assert_eq!(faults, [unread(0), unread(1)]);
    Ok(())
}

/// 384 threads start with 168 registers each.
#[test]
fn registers_that_nobody_gives_up_are_a_fault() {
    let expected = Fault::RegisterBudget {
        thread: thread(0, 0),
        wanted: 240,
        most: 168,
    };
    assert_eq!(faults(alone(Mistake::RegistersKept)), [expected]);
}

#[test]
fn a_box_must_be_aligned_and_a_stored_one_must_not_start_before_its_tensor() {
    for (mistake, by, at, why) in [
        (Mistake::LoadOffVector, producer(), [-3, 0], "16 bytes"),
        (Mistake::NegativeStore, thread(0, 0), [0, -3], "negative"),
    ] {
        let faults = faults(alone(mistake));
        assert!(
            matches!(&faults[..], [Fault::BoxCoordinates { thread, coordinates, reason, .. }]
                if *thread == by && *coordinates == at && reason.contains(why)),
            "{faults:#?}"
        );
    }
    let faults = faults(alone(Mistake::LdsOffLine));
    assert!(
        matches!(faults[..], [Fault::Misaligned { alignment: 128, access, .. }]
            if access.thread == producer()),
        "{faults:#?}"
    );
}

#[test]
fn an_operand_beyond_the_hardwares_range_is_a_fault() {
    for (mistake, why) in [
        (Mistake::AbsentWorkgroup, "a cluster of 2 has no workgroup"),
        (Mistake::HugeByteCount, "0 to 1048575 bytes"),
        (Mistake::HugeArrivalCount, "1 to 1048575 arrivals"),
    ] {
        let faults = faults(in_pair(mistake));
        let is_reported =
            matches!(&faults[..], [Fault::Misuse { reason, .. }] if reason.contains(why));
        assert!(is_reported, "{faults:#?}");
    }
}

#[test]
fn a_pair_of_workgroups_needs_each_of_its_waits() -> Result<()> {
    use SyncKind::{ClusterBarrier, Fence, PhaseWait, ProductWait, StoreWait};
    let form = in_pair(Mistake::None);
    let emulator = device(form).probing_barriers();
    assert_eq!(run_on(&emulator, form)?, []);
    let mut points = emulator.take_sync_points();
    // This barrier orders the writes that come before `produce`. This kernel has none, so it does not
    // need the barrier.
    assert_eq!(points.remove(1).kind, SyncKind::Barrier);
    assert!(points.iter().all(|it| it.fault.is_some()), "{points:#?}");
    let of_producer = [Fence, ClusterBarrier, PhaseWait, PhaseWait];
    let of_consumers = [PhaseWait, ProductWait, StoreWait, Fence, StoreWait];
    let kinds = Vec::from_iter(points.iter().map(|it| it.kind));
    assert_eq!(kinds, [&of_producer[..], &of_consumers].concat());
    Ok(())
}

#[test]
fn the_loads_of_a_team_are_traced() -> Result<()> {
    let form = loading(alone(Mistake::None));
    let emulator = device(form).tracing_lds();
    assert_eq!(run_on(&emulator, form)?, []);
    let trace = emulator.take_lds_trace();
    let reads = trace.iter().filter(|it| it.kind == AccessKind::Read);
    let bytes = reads.map(|it| it.width * it.addresses.iter().flatten().count());
    // Two tiles of three steps.
    assert_eq!(bytes.sum::<usize>(), 6 * A_BYTES);
    Ok(())
}
