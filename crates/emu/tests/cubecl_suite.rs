//! CubeCL's own runtime tests, on the emulator with no checker.
//!
//! This leaves out the modules for features that the emulator lacks: barrier objects, tensor maps,
//! clusters, `printf`, and transfers between devices. It also leaves out `different_rank`, whose
//! kernel reads past its buffers, which the emulator reports as an error.

use cubecl::{
    client::Client,
    ir::TargetProperties,
    zspace::{Shape, Strides},
};
use cubecl_common::device::DeviceId;
use cubecl_core::{__private::Runtime, CubeDim, runtime_tests::cmma};
use wavetile::Arch;
use wavetile_emu::{Emulator, EmulatorDevice, EmulatorRuntime, EmulatorServer};

type Wave32 = EmulatorRuntime<32>;
type Wave64 = EmulatorRuntime<64>;

/// CubeCL skips its tests of `sync_plane` and of f64 atomics on chips that do not advertise them.
/// AMD's chips do not, so these tests need an NVIDIA chip.
#[derive(Clone, Debug)]
struct Hopper;

impl Runtime for Hopper {
    type Server = EmulatorServer;
    type Device = EmulatorDevice;

    fn client(_: &EmulatorDevice) -> Client {
        Emulator::new(Arch::Sm90).without_checker().client()
    }

    fn can_read_tensor(shape: &Shape, strides: &Strides) -> bool {
        Wave32::can_read_tensor(shape, strides)
    }

    fn target_properties() -> TargetProperties {
        TargetProperties::default()
    }

    fn enumerate_devices(kind: u16) -> Vec<DeviceId> {
        Wave32::enumerate_devices(kind)
    }
}

/// A module of CubeCL's tests, on one runtime and one type of each kind.
macro_rules! suite {
    ($name:ident, $runtime:ident, [$float:ty, $int:ty, $uint:ty]: $($generate:ident)*) => {
        #[allow(unused, reason = "not every part of the suite needs every name")]
        mod $name {
            use cubecl_core::{__private::Runtime, prelude::*};

            type TestRuntime = crate::$runtime;
            type FloatType = $float;
            type IntType = $int;
            type UintType = $uint;

            $(cubecl_core::$generate!();)*
        }
    };
}

suite! { wave64, Wave64, [f32, i32, u32]:
    testgen_plane testgen_sync_plane testgen_topology testgen_properties testgen_branch
    testgen_atomic_float testgen_atomic_int testgen_atomic_uint

    testgen_arithmetic_chains testgen_assign testgen_bf16 testgen_binary testgen_binary_untyped
    testgen_comparison testgen_comparison_float testgen_minifloat testgen_numeric
    testgen_saturating_int testgen_saturating_uint testgen_unary testgen_unary_int testgen_vector

    testgen_const_match testgen_enums testgen_index testgen_metadata
    testgen_sequence testgen_short_circuit testgen_slice testgen_tensor_indexing testgen_unroll

    testgen_allocation_mode testgen_file testgen_launch testgen_launch_untyped
    testgen_out_of_memory testgen_read_lazy testgen_stream testgen_stream_errors
}

// Only these modules depend on the wave size.
suite! { wave32, Hopper, [f32, i32, u32]:
    testgen_plane testgen_sync_plane testgen_topology testgen_properties testgen_branch
    testgen_atomic_float testgen_atomic_int testgen_atomic_uint
}

// Types that are not 32 bits wide take different code paths.
suite! { narrow, Wave32, [half::f16, i8, u8]:
    testgen_binary testgen_saturating_int testgen_saturating_uint
}

suite! { wide, Hopper, [f64, i64, u64]:
    testgen_atomic_float testgen_atomic_int testgen_saturating_int testgen_unary_int
}

/// The matrix tests of CubeCL that use only fragment types that the emulator supports.
fn matrix_tests<R: Runtime>() {
    let client = R::client(&Default::default());
    for test in [
        cmma::test_simple_1::<R>,
        cmma::test_simple_1_typed::<R, half::bf16, f32>,
        cmma::test_simple_1_vectorized::<R>,
        cmma::test_simple_1_vectorized_offset::<R>,
        cmma::test_accumulator_row_major::<R>,
        cmma::test_unsupported_fragment::<R>,
        cmma::test_cmma_strided::<R>,
    ] {
        test(
            client.clone(),
            CubeDim::new_1d(client.properties().hardware.plane_size_max),
        );
    }
}

#[test]
fn matrix_fragments_work_on_both_wave_sizes() {
    matrix_tests::<Wave32>();
    matrix_tests::<Wave64>();
}

/// CubeCL's own test of `MmaDefinition`, which uses the vector sizes and positions of each chip.
#[test]
fn an_mma_definition_works_on_each_chip_that_has_one() {
    for (arch, n) in [(Arch::Gfx1100, 16), (Arch::Gfx1201, 16), (Arch::Sm90, 8)] {
        let client = Emulator::new(arch).without_checker().client();
        assert!(
            client
                .features()
                .matmul
                .mma
                .iter()
                .any(|it| it.n as usize == n)
        );
        let (size, shape) = (CubeDim::new_1d(32), (16, n, 16));
        cmma::test_cmma_manual::<Wave32, half::f16, half::f16, f32>(client, size, shape);
    }
}
