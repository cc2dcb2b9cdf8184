//! Each form of `wgmma`, through the library's pipeline, against sums worked out on the host.

use anyhow::Result;
use cubecl::prelude::*;
use wavetile::{
    Arch, Epilogue, EpilogueSpec,
    Format::{self, Bf16, E4m3, E5m2, F16, F32},
    Output, Pipeline, PipelineSpec, Schedule, TensorView, Tile, Tiling, launch,
};
use wavetile_emu::{Emulator, SyncKind};

#[cube(launch, address_type = "dynamic")]
fn gemm(pipeline: &Pipeline, epilogue: &mut Epilogue) {
    for tile in pipeline.tiles() {
        let mut sums = Tile::splat(tile.accumulators(), 0.0);
        for step in tile.steps() {
            step.accumulate(&mut sums);
        }
        epilogue.store(&sums, &tile.origin(), &tile.lds());
    }
}

/// An operand with a row for each row of A or column of B, and whether K is its contiguous axis.
struct Side {
    format: Format,
    is_along_k: bool,
    value: fn(usize, usize) -> f32,
}

impl Side {
    fn upload(&self, client: &Client, [rows, k]: [usize; 2]) -> Result<TensorView> {
        let value = |i: usize| match self.is_along_k {
            true => (self.value)(i / k, i % k),
            false => (self.value)(i % rows, i / rows),
        };
        let bytes = (0..rows * k)
            .map(value)
            .flat_map(|value| match self.format {
                F16 => half::f16::from_f32(value).to_le_bytes().to_vec(),
                Bf16 => half::bf16::from_f32(value).to_le_bytes().to_vec(),
                E4m3 => vec![wavetile::float8::F8E4M3::from_f32(value).to_bits()],
                _ => vec![wavetile::float8::F8E5M2::from_f32(value).to_bits()],
            });
        let buffer = client.create_from_slice(&Vec::from_iter(bytes));
        Ok(match self.is_along_k {
            true => TensorView::dense(&buffer, self.format, &[rows, k])?,
            false => TensorView::dense(&buffer, self.format, &[k, rows])?.transpose()?,
        })
    }
}

fn multiply(
    emulator: &Emulator,
    [m, n, k]: [usize; 3],
    [a, b]: &[Side; 2],
    (tile, depth, cluster): ([usize; 2], usize, [usize; 2]),
) -> Result<Vec<f32>> {
    let client = emulator.client();
    let (a, b) = (a.upload(&client, [m, k])?, b.upload(&client, [n, k])?);
    let result = TensorView::empty(&client, F32, &[m, n])?;
    let tiling = Tiling {
        tile,
        waves: [4, 1],
        depth,
        stages: 2,
    };
    let schedule = Schedule {
        cluster,
        ..Schedule::default()
    };
    let spec = PipelineSpec::new(&a, &b.transpose()?)
        .tiled(tiling)
        .scheduled(schedule);
    let (plan, pipeline, epilogue) =
        spec.plan(&client, &EpilogueSpec::new(Output::new(&result)))?;
    launch!(plan, gemm(pipeline, epilogue))?;
    Ok(result.to_vec(&client)?)
}

/// An integer from -3 to 3, which every format holds.
fn small(row: usize, k: usize) -> f32 {
    fastrand::Rng::with_seed((row << 16 | k) as u64)
        .i8(-3..4)
        .into()
}

#[test]
fn every_form_is_exact_on_small_integers() -> Result<()> {
    let shape @ [m, n, k] = [144, 80, 272];
    let values: [fn(usize, usize) -> f32; 2] = [small, |column, k| small(column + 1000, k)];
    let sum = |at: usize| (0..k).map(move |k| values[0](at / n, k) * values[1](at % n, k));
    let expected = Vec::from_iter((0..m * n).map(|at| sum(at).sum::<f32>()));
    for (formats, along_k, tiling) in [
        ([Bf16, Bf16], [true, true], ([64, 8], 64, [1, 1])),
        ([F16, F16], [true, true], ([128, 40], 64, [1, 2])),
        ([Bf16, Bf16], [true, true], ([64, 32], 128, [2, 1])),
        ([F16, F16], [false, false], ([128, 128], 128, [2, 1])),
        ([Bf16, Bf16], [true, false], ([64, 64], 64, [1, 1])),
        ([E4m3, E4m3], [true, true], ([64, 24], 128, [1, 1])),
        ([E5m2, E4m3], [true, true], ([64, 64], 256, [1, 2])),
        ([E4m3, E5m2], [true, true], ([128, 256], 128, [1, 1])),
        // A is widened in registers.
        ([E4m3, Bf16], [true, true], ([64, 16], 128, [1, 1])),
    ] {
        let sides = [0, 1].map(|side| Side {
            format: formats[side],
            is_along_k: along_k[side],
            value: values[side],
        });
        let emulator = Emulator::new(Arch::Sm90).compute_units(2);
        let found = multiply(&emulator, shape, &sides, tiling)?;
        assert!(found == expected, "{formats:?}, {tiling:?}");

        // A kernel has both of these waits only if it uses tensor copies and `wgmma`.
        let emulator = emulator.probing_barriers();
        multiply(&emulator, [16; 3], &sides, tiling)?;
        let kinds = Vec::from_iter(emulator.take_sync_points().iter().map(|it| it.kind));
        let waits = [SyncKind::PhaseWait, SyncKind::ProductWait];
        assert!(
            waits.iter().all(|it| kinds.contains(it)),
            "{formats:?}, {tiling:?}"
        );
    }
    Ok(())
}

/// The first product is 2^14, so the next 127 products, which are all 1, are lost. The remaining 128
/// go into a separate sum, and are kept.
#[test]
fn sums_of_fp8_lose_what_is_14_bits_below_the_greatest_term() -> Result<()> {
    let emulator = Emulator::new(Arch::Sm90);
    for (format, depth, sum) in [(E4m3, 128, 16384.0 + 128.0), (Bf16, 64, 16384.0 + 255.0)] {
        let sides = [(); 2].map(|()| Side {
            format,
            is_along_k: true,
            value: |_, k| if k == 0 { 128.0 } else { 1.0 },
        });
        let found = multiply(&emulator, [16, 16, 256], &sides, ([64, 16], depth, [1, 1]))?;
        assert_eq!(found, [sum; 256]);
    }
    Ok(())
}

#[test]
fn pairs_of_workgroups_that_take_many_tiles_need_every_wait_of_the_pipeline() -> Result<()> {
    let emulator = Emulator::new(Arch::Sm90)
        .compute_units(2)
        .probing_barriers();
    let sides = [(); 2].map(|()| Side {
        format: Bf16,
        is_along_k: true,
        value: small,
    });
    multiply(&emulator, [256, 64, 192], &sides, ([64, 64], 64, [2, 1]))?;
    let mut points = emulator.take_sync_points();
    // This barrier orders the writes that come before `produce`. This kernel has none, so it does not
    // need the barrier.
    assert_eq!(points.remove(1).kind, SyncKind::Barrier);
    assert!(points.iter().any(|it| it.kind == SyncKind::ClusterBarrier));
    assert!(points.iter().all(|it| it.fault.is_some()), "{points:#?}");
    Ok(())
}
