//! Atomics, in global memory and in LDS.

use cubecl::prelude::*;
use wavetile_emu::on_both_wave_sizes;

use crate::support::{ONE, arg, download, output, threads, upload};

#[cube(launch)]
fn histogram(bins: &mut [Atomic<u32>]) {
    let local = Shared::<[Atomic<u32>]>::new_slice(3usize);
    if UNIT_POS < 3 {
        local[UNIT_POS as usize].store(0);
    }
    sync_cube();
    local[ABSOLUTE_POS % 3].fetch_add(1);
    sync_cube();
    if UNIT_POS < 3 {
        bins[UNIT_POS as usize].fetch_add(local[UNIT_POS as usize].load());
    }
}

#[test]
fn atomics_lose_no_update_across_waves_and_workgroups() {
    on_both_wave_sizes(|client| {
        let bins = upload(client, [0; 3]);
        histogram::launch(client, CubeCount::new_1d(1000), threads(256), arg(&bins));
        assert_eq!(download(client, &bins), [85334, 85333, 85333]);
    });
}

#[cube(launch)]
fn each_update(cells: &mut [Atomic<u32>], signed: &mut [Atomic<i32>], floats: &mut [Atomic<f32>]) {
    let x = ABSOLUTE_POS as u32 * 40503;
    cells[0].fetch_sub(x);
    cells[1].fetch_min(x ^ 0x8000_0fff);
    cells[2].fetch_max(x << 8);
    cells[3].fetch_and(x | 0x0f0f_0000);
    cells[4].fetch_or(x & 0x00ff_ff00);
    cells[5].fetch_xor(x);
    signed[0].fetch_min(100 - ABSOLUTE_POS as i32);
    signed[1].fetch_max(100 - ABSOLUTE_POS as i32);
    floats[0].fetch_add(0.5);
    floats[1].fetch_max(ABSOLUTE_POS as f32 - 1000.0);
}

#[test]
fn each_atomic_update_is_the_fold_of_its_operands() {
    let all = || (0..512u32).map(|thread| thread * 40503);
    let expected = [
        all().fold(0, u32::wrapping_sub),
        all().map(|x| x ^ 0x8000_0fff).min().unwrap(),
        all().map(|x| x << 8).max().unwrap(),
        0x0f0f_0000,
        all().fold(0, |bits, x| bits | x & 0x00ff_ff00),
        all().fold(0, |bits, x| bits ^ x),
    ];
    on_both_wave_sizes(|client| {
        let cells = upload(client, [0, u32::MAX, 0, u32::MAX, 0, 0]);
        let signed = upload(client, [0, 0]);
        let floats = upload(client, [0.0, f32::MIN].map(f32::to_bits));
        let count = CubeCount::new_1d(4);
        each_update::launch(
            client,
            count,
            threads(128),
            arg(&cells),
            arg(&signed),
            arg(&floats),
        );
        assert_eq!(download(client, &cells), expected);
        assert_eq!(download(client, &signed), [-411i32 as u32, 100]);
        assert_eq!(download(client, &floats), [256.0, -489.0].map(f32::to_bits));
    });
}

#[cube(launch)]
fn take_tickets(counter: &mut [Atomic<u32>], tickets: &mut [u32]) {
    let mut seen = counter[0].load();
    loop {
        let found = counter[0].compare_exchange_weak(seen, seen + 1);
        if found == seen {
            break;
        }
        seen = found;
    }
    tickets[ABSOLUTE_POS] = seen;
}

#[test]
fn a_compare_and_exchange_loop_gives_each_thread_its_own_ticket() {
    on_both_wave_sizes(|client| {
        let counter = upload(client, [0]);
        let launch = |out| {
            take_tickets::launch(
                client,
                CubeCount::new_1d(8),
                threads(96),
                arg(&counter),
                out,
            )
        };
        let mut tickets = output(client, 768, launch);
        tickets.sort_unstable();
        assert_eq!(tickets, Vec::from_iter(0..768));
    });
}

#[cube(launch)]
fn add_wide(total: &mut [Atomic<u64>]) {
    total[0].fetch_add(0xffff_ffffu64);
}

#[test]
fn a_64_bit_atomic_carries_into_its_high_word() {
    on_both_wave_sizes(|client| {
        let total = upload(client, [0, 0]);
        add_wide::launch(client, ONE, threads(100), arg(&total));
        assert_eq!(download(client, &total), [-100i32 as u32, 99]);
    });
}
