//! Kernels compute what the same Rust computes on the host.

use cubecl::{
    ir::dialect::{general::SelectOp, memory::LoadOp},
    prelude::*,
};
use wavetile_emu::on_both_wave_sizes;

use crate::support::{ONE, arg, download, output, threads, upload};

#[cube]
fn collatz(x: u32) -> u32 {
    let mut n = x + 1;
    let mut steps = 0u32;
    while n != 1 {
        if n & 1 == 0 {
            n /= 2;
        } else {
            n = 3 * n + 1;
        }
        steps += 1;
        if steps == 100 {
            break;
        }
    }
    steps * 65536 + n
}

#[cube]
fn nested_loops(x: u32) -> u32 {
    let mut older = x;
    let mut old = 1u32;
    let before = x * 3;
    for i in 0..x % 7 {
        for j in i..5 {
            let sum = (older + old + j + before) % 1009;
            older = old;
            old = sum;
            if sum % 5 == 1 {
                break;
            }
        }
    }
    older
}

#[cube]
fn branches(x: u32) -> u32 {
    let mut value = x;
    let first = value;
    match x % 4 {
        0 => {
            value += 1000;
        }
        1 => {
            if x > 64 {
                value = 7;
            }
        }
        _ => {
            value *= 2;
        }
    }
    first * 4096 + value
}

#[cube]
fn wide_arithmetic(x: u32) -> u32 {
    let wide = (x as u64 + 5) * 0x1234_5678_9ABCu64;
    let signed = (x as i64 - 150) * 0x1_0000_0001i64;
    ((wide / 1_000_003) ^ (wide >> 37) ^ ((signed / 7) >> 9) as u64) as u32
}

#[cube(launch)]
fn call_each(out: &mut [u32]) {
    let x = ABSOLUTE_POS as u32;
    out[4 * ABSOLUTE_POS] = collatz(x);
    out[4 * ABSOLUTE_POS + 1] = nested_loops(x);
    out[4 * ABSOLUTE_POS + 2] = branches(x);
    out[4 * ABSOLUTE_POS + 3] = wide_arithmetic(x);
}

/// A `#[cube]` function is also plain Rust, which gives the expected values.
#[test]
fn divergent_loops_and_branches_agree_with_the_host() {
    let on_host = |x| [collatz(x), nested_loops(x), branches(x), wide_arithmetic(x)];
    let expected: Vec<u32> = (0..300).flat_map(on_host).collect();
    on_both_wave_sizes(|client| {
        let launch = |out| call_each::launch(client, CubeCount::new_1d(3), threads(100), out);
        assert_eq!(output(client, 1200, launch), expected);
    });
}

#[cube(launch)]
fn sort_digits(out: &mut [u32]) {
    let mut counts = Array::<u32>::new(10usize);
    let mut rest = UNIT_POS * 7919;
    while rest > 0 {
        counts[(rest % 10) as usize] += 1;
        rest /= 10;
    }
    if counts[0] > 0 {
        out[UNIT_POS as usize] = 0;
        terminate!();
    }
    let mut sorted = 0u32;
    for digit in 1..10u32 {
        for _ in 0..counts[digit as usize] {
            sorted = sorted * 10 + digit;
        }
    }
    out[UNIT_POS as usize] = sorted;
}

#[test]
fn local_arrays_take_run_time_indices_and_threads_may_end_early() {
    let expected = (0..128).map(|thread: u32| {
        let mut digits = (thread * 7919).to_string().into_bytes();
        digits.sort();
        let sorted = String::from_utf8(digits).unwrap();
        if sorted.contains('0') {
            0
        } else {
            sorted.parse().unwrap()
        }
    });
    let expected: Vec<u32> = expected.collect();
    on_both_wave_sizes(|client| {
        assert_eq!(
            output(client, 128, |out| sort_digits::launch(
                client,
                ONE,
                threads(128),
                out
            )),
            expected
        );
    });
}

#[cube(launch, address_type = "dynamic")]
fn reverse_and_add(input: &[u32], out: &mut [u32], addend: u32) {
    let mut lds = Shared::<[u32]>::new_slice(256usize);
    lds[UNIT_POS as usize] = input[ABSOLUTE_POS];
    sync_cube();
    out[ABSOLUTE_POS] = lds[255 - UNIT_POS as usize] + addend;
}

#[test]
fn a_kernel_may_work_in_place_with_either_address_type() {
    let expected: Vec<u32> = (0..1024).map(|i| (i ^ 255) + 5).collect();
    on_both_wave_sizes(|client| {
        for address in [AddressType::U32, AddressType::U64] {
            let data = upload(client, 0..1024);
            let count = CubeCount::new_2d(2, 2);
            reverse_and_add::launch(
                client,
                count,
                threads(256),
                address,
                arg(&data),
                arg(&data),
                5,
            );
            assert_eq!(download(client, &data), expected);
        }
    });
}

/// CubeCL's front end cannot choose a pointer at run time, but its IR can.
#[cube]
#[allow(unused_variables, reason = "they are used as the kernel is expanded")]
fn load_either(first: bool, a: &u32, b: &u32) -> u32 {
    intrinsic!(|scope| {
        let (first, a, b) = (
            first.read_value(scope),
            a.expand.value(scope),
            b.expand.value(scope),
        );
        let pointer = scope.register_with_result(&SelectOp::new(scope.ctx_mut(), first, a, b));
        scope
            .register_with_result(&LoadOp::new(scope.ctx_mut(), pointer))
            .into()
    })
}

#[cube(launch)]
fn interleave(even: &[u32], odd: &[u32], out: &mut [u32]) {
    let at = UNIT_POS as usize / 2;
    out[UNIT_POS as usize] = load_either(UNIT_POS & 1 == 0, &even[at], &odd[at]);
}

#[test]
fn the_lanes_of_one_load_may_point_into_different_buffers() {
    on_both_wave_sizes(|client| {
        let [even, odd] = [0, 1].map(|first| arg(&upload(client, (first..100).step_by(2))));
        let launch = |out| interleave::launch(client, ONE, threads(100), even, odd, out);
        assert_eq!(output(client, 100, launch), Vec::from_iter(0..100));
    });
}
