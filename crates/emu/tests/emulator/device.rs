//! The emulator as a device: its limits, its refusals, and what it records.

use cubecl::{
    future::block_on,
    prelude::{barrier::Barrier, *},
};
use cubecl_common::e2m1;
use wavetile::{Arch, Target};
use wavetile_emu::{AccessKind, Emulator, Fault};

use crate::support::{ONE, arg, both_wave_sizes, download, faults, output, taken, threads, upload};

#[cube(launch)]
fn number_lanes(out: &mut [u32]) {
    out[UNIT_POS as usize] = UNIT_POS_PLANE;
}

#[test]
fn every_architecture_runs_with_either_wave_size() {
    for arch in Arch::ALL {
        for lanes in [32, 64] {
            let client = Emulator::new(arch).with_wave_size(lanes).client();
            let target = Target::of(&client).unwrap();
            assert_eq!(
                (target.instruction_set(), target.wave_size),
                (Some(arch), lanes)
            );
            let found = output(&client, 100, |out| {
                number_lanes::launch(&client, ONE, threads(100), out)
            });
            assert_eq!(found, Vec::from_iter((0..lanes as u32).cycle().take(100)));
        }
    }
}

#[test]
fn a_launch_beyond_the_device_is_refused_with_the_numbers() {
    let run = |emulator: &Emulator, count, size| {
        faults(emulator, 1, |client, out| {
            number_lanes::launch(client, count, size, out)
        })
    };
    let emulator = Emulator::new(Arch::Sm90);
    for size in [[1025, 1, 1], [32, 33, 1], [1, 1, 65]] {
        let (limit, axis_limits) = (1024, [1024, 1024, 64]);
        let found = run(&emulator, ONE, CubeDim::new_3d(size[0], size[1], size[2]));
        assert_eq!(
            found,
            [Fault::WorkgroupSize {
                size,
                limit,
                axis_limits
            }]
        );
    }
    let (size, limit) = ([1, 65536, 1], [i32::MAX as u32, 65535, 65535]);
    assert_eq!(
        run(&emulator, CubeCount::new_2d(1, 65536), threads(1)),
        [Fault::GridTooLarge { size, limit }]
    );
    assert_eq!(
        run(&emulator, CubeCount::new_1d(1 << 22), threads(1024)),
        [Fault::TooManyThreadsToCheck {
            threads: 1 << 32,
            limit: u32::MAX
        }]
    );
    assert_eq!(
        run(&emulator.with_wave_size(48), ONE, threads(1)),
        [Fault::WaveSize { lanes: 48 }]
    );
}

#[cube(launch)]
fn two_allocations(out: &mut [u32]) {
    let mut first = Shared::<[u32]>::new_slice(49152usize / 4);
    let mut second = Shared::<[u32]>::new_slice(32768usize / 4);
    first[0] = 1;
    second[0] = 2;
    out[0] = first[0] + second[0];
}

#[test]
fn lds_allocations_count_together_against_the_architectures_limit() {
    let run = |arch| {
        faults(&Emulator::new(arch), 1, |client, out| {
            two_allocations::launch(client, ONE, threads(1), out)
        })
    };
    assert_eq!(
        run(Arch::Gfx942),
        [Fault::TooMuchLds {
            bytes: 81920,
            limit: 65536
        }]
    );
    assert_eq!(run(Arch::Gfx950), []);
}

#[cube(launch)]
fn count_up_to(out: &mut [u32], end: u32) {
    let mut even = 0u32;
    while even != end {
        even += 2;
    }
    out[ABSOLUTE_POS] = even;
}

#[test]
fn an_endless_loop_is_stopped_and_the_device_goes_on() {
    for emulator in both_wave_sizes() {
        let emulator = emulator.with_step_limit(10_000);
        let run = |count, end| {
            faults(&emulator, 64 << 10, |client, out| {
                count_up_to::launch(client, CubeCount::new_1d(count), threads(64), out, end)
            })
        };
        assert_eq!(
            run(1, 101),
            [Fault::StepLimit {
                workgroup: [0; 3],
                limit: 10_000
            }]
        );
        // The limit is for each workgroup, not for the launch.
        assert_eq!(run(1024, 100), []);
    }
}

#[cube(launch)]
fn print(out: &mut [u32]) {
    debug_print!("%u", out[0]);
}

#[cube(launch)]
fn refuse(out: &mut [u32], #[comptime] by_panicking: bool) {
    comptime!(assert!(!by_panicking, "no such tile"));
    push_validation_error(comptime!("too wide".to_owned()));
    out[0] = 0;
}

#[test]
fn a_kernel_that_cannot_be_built_fails_with_the_cause() {
    let emulator = Emulator::new(Arch::Gfx942);
    let found = faults(&emulator, 1, |client, out| {
        print::launch(client, ONE, threads(1), out)
    });
    assert_eq!(
        found,
        [Fault::Unsupported {
            operation: "the operation `cube.printf`".into()
        }]
    );
    let run = |by_panicking| {
        faults(&emulator, 1, |client, out| {
            refuse::launch(client, ONE, threads(1), out, by_panicking)
        })
    };
    assert_eq!(
        run(false),
        [Fault::Invalid {
            message: "too wide".into()
        }]
    );
    assert_eq!(
        run(true),
        [Fault::ExpansionPanicked {
            message: "no such tile".into()
        }]
    );
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Lacking {
    BarrierObject,
    FourBitFloat,
    NarrowAtomic,
}

#[cube(launch)]
fn use_what_it_lacks(out: &mut [u32], #[comptime] lacking: Lacking) {
    match lacking {
        Lacking::BarrierObject => Barrier::local().arrive_and_wait(),
        Lacking::FourBitFloat => out[0] = u32::cast_from(e2m1::cast_from(out[0])),
        Lacking::NarrowAtomic => {
            let halves = Shared::<[Atomic<half::f16>]>::new_slice(1usize);
            halves[0].fetch_add(half::f16::cast_from(out[0]));
        }
    }
}

#[test]
fn what_the_emulator_lacks_is_an_error_by_name() {
    let emulator = Emulator::new(Arch::Sm90);
    for (lacking, name) in [
        (Lacking::BarrierObject, "barrier"),
        (Lacking::FourBitFloat, "e2m1"),
        (Lacking::NarrowAtomic, "atomic.f_add"),
    ] {
        let found = faults(&emulator, 1, |client, out| {
            use_what_it_lacks::launch(client, ONE, threads(1), out, lacking)
        });
        assert!(
            matches!(&found[..], [Fault::Unsupported { operation }] if operation.to_lowercase().contains(name)),
            "{found:?}"
        );
    }
}

#[cube(launch)]
fn rely_on_luck(out: &mut [u32], zero: u32) {
    out[1] = 7 / zero;
    out[2] = 7 << (32 + zero);
    out[3] = plane_shuffle_up(zero, 1);
}

#[test]
fn what_a_gpu_does_not_promise_is_junk() {
    let client = Emulator::new(Arch::Gfx942).client();
    let found = output(&client, 4, |out| {
        rely_on_luck::launch(&client, ONE, threads(1), out, 0)
    });
    assert_eq!(found, [0xFFFD_FFFD; 4]);
}

#[test]
fn a_fault_fails_one_sync_and_every_read_of_its_output_until_that_is_rewritten() {
    let client = Emulator::new(Arch::Gfx942).client();
    let (out, other) = (client.empty(8), upload(&client, [7]));
    number_lanes::launch(&client, ONE, threads(3), arg(&out));
    let error = block_on(client.sync()).unwrap_err().to_string();
    assert!(error.contains("bytes 8..12 of buffer 0"), "{error}");
    block_on(client.sync()).unwrap();
    assert_eq!(download(&client, &other), [7]);
    client.read_one(out.clone()).unwrap_err();
    number_lanes::launch(&client, ONE, threads(2), arg(&out));
    assert_eq!(download(&client, &out), [0, 1]);
}

#[test]
fn a_recorded_launch_is_kept_and_not_run() {
    let emulator = Emulator::new(Arch::Gfx942).recording();
    let client = emulator.client();
    number_lanes::launch(
        &client,
        CubeCount::new_2d(2, 3),
        threads(64),
        arg(&client.empty(4)),
    );
    assert_eq!(taken(&emulator), []);
    let [launch] = &emulator.take_launches()[..] else {
        panic!("there was one launch");
    };
    assert_eq!(
        (launch.cube_count, launch.cube_dim),
        ([2, 3, 1], threads(64))
    );
    let name = launch.definition().unwrap().settings.kernel_name;
    assert!(name.starts_with("number_lanes"), "{name}");
}

#[cube(launch)]
fn store_even_lanes(out: &mut [u32]) {
    let mut lds = Shared::<[u32]>::new_slice(48usize);
    if UNIT_POS & 1 == 0 {
        lds[UNIT_POS as usize] = out[0];
    }
}

#[test]
fn the_lds_trace_has_each_lanes_address_in_the_first_workgroup() {
    let emulator = Emulator::new(Arch::Gfx1201).tracing_lds();
    let found = faults(&emulator, 1, |client, out| {
        store_even_lanes::launch(client, CubeCount::new_1d(5), threads(48), out)
    });
    assert_eq!(found, []);
    let trace = emulator.take_lds_trace();
    let kinds: Vec<_> = trace
        .iter()
        .map(|it| (it.wave, it.kind, it.width))
        .collect();
    assert_eq!(
        kinds,
        [(0, AccessKind::Write, 4), (1, AccessKind::Write, 4)]
    );
    let expected = (0..64).map(|thread| (thread < 48 && thread % 2 == 0).then_some(4 * thread));
    assert!(trace.into_iter().flat_map(|it| it.addresses).eq(expected));
    assert_eq!(emulator.compiled_kernels(), 1);
}
