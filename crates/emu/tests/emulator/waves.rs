//! Every wave operation, on all 64 lanes of a wide wave, and with some lanes inactive.

use cubecl::prelude::*;
use wavetile_emu::on_both_wave_sizes;

use crate::support::{ONE, arg, output, threads, upload, wave_size};

const THREADS: usize = 128;
const OPERATIONS: usize = 24;

/// All inputs are odd, so that their products never become zero. Lane 40 has the greatest input, and
/// lane 50 the least.
fn inputs() -> Vec<u32> {
    let value = |thread| match thread % 64 {
        40 => 100_001 + 2 * thread,
        50 => 1,
        _ => thread * 7919 % 1009 * 2 + 3,
    };
    (0..THREADS as u32).map(value).collect()
}

fn product(values: &[u32]) -> u32 {
    values.iter().copied().fold(1, u32::wrapping_mul)
}

fn votes(wave: &[u32], first: usize) -> u32 {
    let lanes = wave.iter().skip(first).take(32).enumerate();
    lanes.map(|(lane, x)| u32::from(x % 3 == 1) << lane).sum()
}

#[cube(launch)]
fn each_operation(input: &[u32], out: &mut [u32]) {
    let x = input[UNIT_POS as usize];
    let mut results = Sequence::<u32>::new();
    results.push(UNIT_POS_PLANE);
    results.push(PLANE_DIM);
    results.push(plane_sum(x));
    results.push(plane_prod(x));
    results.push(plane_max(x));
    results.push(plane_min(x));
    results.push(plane_inclusive_sum(x));
    results.push(plane_exclusive_sum(x));
    results.push(plane_inclusive_prod(x));
    results.push(plane_exclusive_prod(x));
    results.push(u32::cast_from(plane_any(x == 1)));
    results.push(u32::cast_from(plane_all(x != 1)));
    results.push(plane_ballot(x % 3 == 1).extract(0usize));
    results.push(plane_ballot(x % 3 == 1).extract(1usize));
    results.push(u32::cast_from(plane_elect()));
    results.push(plane_broadcast(x, 31u32));
    results.push(plane_shuffle(x, x % PLANE_DIM));
    results.push(plane_shuffle_xor(x, PLANE_DIM - 1));
    results.push(select(UNIT_POS_PLANE < 5, 0, plane_shuffle_up(x, 5)));
    results.push(select(
        UNIT_POS_PLANE + 5 < PLANE_DIM,
        plane_shuffle_down(x, 5),
        0,
    ));
    results.push(plane_sum(x as f32) as u32);
    results.push(plane_min(7 - x as i32) as u32);
    results.push((plane_sum((x as u64) << 31) >> 31) as u32);
    results.push((plane_shuffle_xor((x as u64) << 31, 1) >> 31) as u32);
    #[unroll]
    for i in 0..OPERATIONS {
        out[UNIT_POS as usize * OPERATIONS + i] = results[i];
    }
}

/// What [`each_operation`] gives to a `lane` of a `wave` of values.
fn on_host(wave: &[u32], lane: usize) -> [u32; OPERATIONS] {
    [
        lane as u32,
        wave.len() as u32,
        wave.iter().sum(),
        product(wave),
        *wave.iter().max().unwrap(),
        *wave.iter().min().unwrap(),
        wave[..=lane].iter().sum(),
        wave[..lane].iter().sum(),
        product(&wave[..=lane]),
        product(&wave[..lane]),
        wave.contains(&1).into(),
        (!wave.contains(&1)).into(),
        votes(wave, 0),
        votes(wave, 32),
        (lane == 0).into(),
        wave[31],
        wave[wave[lane] as usize % wave.len()],
        wave[wave.len() - 1 - lane],
        lane.checked_sub(5).map_or(0, |from| wave[from]),
        wave.get(lane + 5).map_or(0, |&x| x),
        wave.iter().sum(),
        7u32.wrapping_sub(*wave.iter().max().unwrap()),
        wave.iter().sum(),
        wave[lane ^ 1],
    ]
}

#[test]
fn every_wave_operation_spans_the_whole_wave_and_no_more() {
    let values = inputs();
    on_both_wave_sizes(|client| {
        let input = upload(client, values.clone());
        let launch = |out| each_operation::launch(client, ONE, threads(THREADS), arg(&input), out);
        let found = output(client, THREADS * OPERATIONS, launch);
        let lanes = wave_size(client);
        for (thread, found) in found.chunks(OPERATIONS).enumerate() {
            let wave = &values[thread / lanes * lanes..][..lanes];
            assert_eq!(found, on_host(wave, thread % lanes), "thread {thread}");
        }
    });
}

#[cube(launch)]
fn among_some(out: &mut [u32]) {
    let at = 4 * UNIT_POS as usize;
    let mut results = Vector::<u32, Const<4>>::new(0u32);
    if UNIT_POS >= 37 && UNIT_POS % 3 == 1 {
        results.insert(0usize, plane_sum(UNIT_POS));
        results.insert(1usize, plane_inclusive_sum(1u32));
        results.insert(2usize, u32::cast_from(plane_elect()));
        let votes = plane_ballot(true);
        results.insert(
            3usize,
            votes.extract(0usize).count_ones() + votes.extract(1usize).count_ones(),
        );
    }
    #[unroll]
    for i in 0..4usize {
        out[at + i] = results.extract(i);
    }
}

#[test]
fn inactive_lanes_and_those_missing_from_the_last_wave_take_no_part() {
    on_both_wave_sizes(|client| {
        let lanes = wave_size(client) as u32;
        let expected = (0..100).flat_map(|thread: u32| {
            let active = (37..100)
                .step_by(3)
                .filter(|other| other / lanes == thread / lanes);
            let active: Vec<u32> = active.collect();
            match active.iter().position(|&other| other == thread) {
                Some(rank) => [
                    active.iter().sum(),
                    rank as u32 + 1,
                    (rank == 0).into(),
                    active.len() as u32,
                ],
                None => [0; 4],
            }
        });
        let found = output(client, 400, |out| {
            among_some::launch(client, ONE, threads(100), out)
        });
        assert_eq!(found, Vec::from_iter(expected));
    });
}
