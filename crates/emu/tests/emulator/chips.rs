//! An emulated chip reports the same properties as CubeCL 0.11.4 does on the real chip. The expected
//! values come from the source of `cubecl-hip`, `cubecl-cuda` and `cubecl-llvm`.

use std::collections::BTreeSet;

use cubecl::{
    cmma::{Matrix, MatrixIdent, MatrixLayout, MmaDefinition},
    ir::features::{MmaConfig, Plane},
    prelude::*,
};
use half::f16;
use wavetile::{
    Arch::{self, Gfx90a, Gfx942, Gfx950, Gfx1100, Gfx1201, Gfx1250, Sm90},
    Target,
};
use wavetile_emu::{Emulator, Fault};

use crate::support::{ONE, faults, threads};

fn shapes(configs: &BTreeSet<MmaConfig>) -> Vec<[u32; 3]> {
    Vec::from_iter(BTreeSet::from_iter(
        configs.iter().map(|it| [it.m, it.n, it.k]),
    ))
}

#[test]
fn each_chip_has_the_matrix_shapes_that_cubecl_gives_it() {
    let wmma = &[[16; 3]][..];
    for (arch, cmma, mma) in [
        (Arch::Gfx908, &[][..], &[][..]),
        (Gfx90a, &[], &[]),
        (Arch::Gfx1030, &[], &[]),
        (Gfx942, &[], &[]),
        (Gfx950, &[], &[]),
        (Gfx1100, &[[16; 3], [16, 16, 32]], wmma),
        (Gfx1201, wmma, wmma),
        (Gfx1250, wmma, wmma),
        (
            Sm90,
            &[[8, 32, 16], [16, 16, 8], [16; 3], [32, 8, 16]],
            &[[16, 8, 8], [16, 8, 16], [16, 8, 32]],
        ),
    ] {
        let client = Emulator::new(arch).client();
        let (features, hardware) = (client.features(), &client.properties().hardware);
        assert_eq!(shapes(&features.matmul.cmma), cmma, "{arch}");
        assert_eq!(shapes(&features.matmul.mma), mma, "{arch}");
        assert_eq!(hardware.min_tensor_cores_dim.is_some(), !cmma.is_empty());
        assert_eq!(features.plane.contains(Plane::Sync), arch == Sm90);
    }
}

#[test]
fn each_chip_counts_its_multiprocessors() {
    let count = |arch| {
        Target::of(&Emulator::new(arch).client())
            .unwrap()
            .compute_units
    };
    assert!(Arch::ALL.into_iter().all(|arch| count(arch).is_some()));
    assert_eq!([Gfx942, Sm90].map(count), [Some(304), Some(132)]);
}

#[cube(launch)]
fn by_cmma(out: &mut [f32]) {
    let sums = Matrix::<f32>::from_value(
        MatrixIdent::Accumulator,
        16usize,
        16usize,
        16usize,
        MatrixLayout::Undefined,
        1.0,
    );
    cubecl::cmma::store(out, &sums, 16, MatrixLayout::RowMajor);
}

#[cube(launch)]
fn by_mma(out: &mut [f32]) {
    let definition = MmaDefinition::<f16, f16, f32>::new(16usize, 16usize, 16usize);
    let operand = Array::<Vector<f16, Const<8>>>::new(1usize);
    let sums = Array::<Vector<f32, Const<1>>>::new(8usize);
    let sums = definition.execute(&operand, &operand, &sums);
    out[UNIT_POS as usize] = sums[0].extract(0usize);
}

#[test]
fn a_matrix_operation_fails_where_it_would_not_compile_for_the_chip() {
    let run = |emulator: Emulator, launch: fn(&Client, CubeCount, CubeDim, BufferArg)| {
        let size = threads(emulator.wave_size());
        faults(&emulator, 256, |client, out| launch(client, ONE, size, out))
    };
    let [cmma, mma] = [by_cmma::launch, by_mma::launch];
    assert_eq!(run(Emulator::new(Gfx1201), cmma), []);
    assert_eq!(run(Emulator::new(Gfx1201), mma), []);
    assert_eq!(run(Emulator::new(Gfx942).with_rocwmma(), cmma), []);
    assert!(matches!(
        run(Emulator::new(Gfx942), cmma)[..],
        [Fault::Invalid { .. }]
    ));
    // RDNA 3 duplicates each operand across lanes, so it needs more registers than RDNA 4.
    assert!(matches!(
        run(Emulator::new(Gfx1100), mma)[..],
        [Fault::Invalid { .. }]
    ));
    for (arch, launch) in [(Gfx1250, cmma), (Gfx1250, mma), (Gfx942, mma), (Sm90, mma)] {
        let found = run(Emulator::new(arch), launch);
        assert!(
            matches!(found[..], [Fault::NotOnChip { .. }]),
            "{arch}: {found:?}"
        );
    }
}
