//! CubeCL's own runtime tests, on the emulator with no checker.
//!
//! Left out are the modules for what the emulator does not have: barrier objects, tensor maps,
//! clusters, `printf`, and transfers between devices. So is `different_rank`, whose kernel reads
//! past its buffers, which is an error here.

use cubecl_core::{__private::Runtime, CubeDim, runtime_tests::cmma};
use wavetile_emu::EmulatorRuntime;

/// A module of CubeCL's tests, on one wave size and one type of each kind.
macro_rules! suite {
    ($name:ident, $lanes:literal, [$float:ty, $int:ty, $uint:ty]: $($generate:ident)*) => {
        #[allow(unused, reason = "not every part of the suite needs every name")]
        mod $name {
            use cubecl_core::{__private::Runtime, prelude::*};

            type TestRuntime = wavetile_emu::EmulatorRuntime<$lanes>;
            type FloatType = $float;
            type IntType = $int;
            type UintType = $uint;

            $(cubecl_core::$generate!();)*
        }
    };
}

suite! { wave64, 64, [f32, i32, u32]:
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

// Only these can tell one wave size from another.
suite! { wave32, 32, [f32, i32, u32]:
    testgen_plane testgen_sync_plane testgen_topology testgen_properties testgen_branch
    testgen_atomic_float testgen_atomic_int testgen_atomic_uint
}

// Types that are not one register wide take other paths.
suite! { narrow, 32, [half::f16, i8, u8]:
    testgen_binary testgen_saturating_int testgen_saturating_uint
}

suite! { wide, 64, [f64, i64, u64]:
    testgen_atomic_float testgen_atomic_int testgen_saturating_int testgen_unary_int
}

/// Those of CubeCL's matrix tests that keep to the fragments which the emulator has.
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
    matrix_tests::<EmulatorRuntime<32>>();
    matrix_tests::<EmulatorRuntime<64>>();
}
