//! How the library handles the properties and quirks of particular emulated chips.

use anyhow::{Context, Result, ensure};
use cubecl::prelude::*;
use libtest_mimic::Trial;
use wavetile::{
    Arch::{self, Gfx90a, Gfx908, Gfx942},
    EpilogueSpec,
    Format::{Bf16, E4m3, E4m3Fnuz, E5m2, E5m2Fnuz, E8m0, F16, F32},
    Output, Plan, Product, Staging, Target, TensorView, Tile, Tiling, View,
};
use wavetile_emu::Emulator;
use wavetile_inspect::compile::placeholder;
use wavetile_kernels::Gemm;

pub fn trials() -> Vec<Trial> {
    crate::trials![
        a_small_gemm_is_spread_over_the_cus_of_an_mi300x,
        every_chip_launches_the_gemm_and_holds_the_default_tiling,
        long_sums_of_fp8_stay_exact_where_the_hardware_keeps_14_bits,
        gfx908_takes_its_mfma_for_f16_and_fp8_but_not_for_bf16,
        gfx90a_keeps_its_mfma_for_all_but_e5m2_times_f16,
        gfx90a_refuses_an_instruction_that_would_flush_an_operand,
    ]
}

/// With 256 tiles of 32 x 32, most of the 304 CUs get one tile. On a single CU, 16 large tiles would
/// be best.
fn a_small_gemm_is_spread_over_the_cus_of_an_mi300x() -> Result<()> {
    let emulator = Emulator::new(Gfx942).recording();
    let client = emulator.client();
    let [a, b, d] = [(); 3].map(|()| TensorView::dense(&client.empty(2 << 18), Bf16, &[512; 2]));
    Gemm::new(&a?, &b?).launch(&client, &EpilogueSpec::new(Output::new(&d?)))?;
    let workgroups: u32 = emulator.take_launches()[0].cube_count.iter().product();
    ensure!(workgroups == 256, "{workgroups} workgroups");
    Ok(())
}

fn every_chip_launches_the_gemm_and_holds_the_default_tiling() -> Result<()> {
    for arch in Arch::ALL {
        let client = Emulator::new(arch).recording().client();
        for formats in [[Bf16; 2], [F16; 2], [E4m3; 2], [Bf16, E4m3], [F32; 2]] {
            for [m, n, k] in [[8192; 3], [16, 14336, 4096]] {
                let a = placeholder(&client, formats[0], &[m, k])?;
                let b = placeholder(&client, formats[1], &[n, k])?.transpose()?;
                let result = EpilogueSpec::new(Output::new(&placeholder(&client, Bf16, &[m, n])?));
                let launched = Gemm::new(&a, &b).launch(&client, &result);
                launched.with_context(|| format!("{formats:?} on {arch}"))?;
            }
            let tiling = Tiling::new(&Target::of(&client)?, formats);
            let step: usize = (0..2)
                .map(|side| tiling.tile[side] * formats[side].bytes())
                .sum();
            let lds = step * tiling.depth * tiling.stages;
            ensure!(lds <= arch.info().lds_per_workgroup, "{tiling:?} on {arch}");
        }
    }
    Ok(())
}

/// A sum that stayed in the matrix cores would stop growing at 2^14, where adding 1 is truncated away.
fn long_sums_of_fp8_stay_exact_where_the_hardware_keeps_14_bits() -> Result<()> {
    const DEPTH: usize = 20480;
    const ONE: u8 = 0x38;
    for arch in [Arch::Sm89, Arch::Sm90] {
        let client = Emulator::new(arch).client();
        let ones = TensorView::dense(&client.create_from_slice(&[ONE; DEPTH]), E4m3, &[1, DEPTH])?;
        let sum = client.empty(4);
        let result = EpilogueSpec::new(Output::new(&TensorView::dense(&sum, F32, &[1, 1])?));
        Gemm::new(&ones, &ones.transpose()?).launch(&client, &result)?;
        let sum = f32::from_bytes(&client.read_one(sum)?)[0];
        ensure!(sum == DEPTH as f32, "{sum} on {arch}");
    }
    Ok(())
}

fn gfx908_takes_its_mfma_for_f16_and_fp8_but_not_for_bf16() -> Result<()> {
    let target = Target::of(&Emulator::new(Gfx908).client())?;
    for (formats, has_mfma) in [
        ([F16; 2], true),
        ([E4m3; 2], true),
        ([E5m2, F16], true),
        ([Bf16; 2], false),
        ([E4m3, Bf16], false),
    ] {
        let instruction = Product::instruction_for(&target, formats);
        ensure!(instruction.arch.is_some() == has_mfma, "{instruction}");
    }
    Ok(())
}

fn gfx90a_keeps_its_mfma_for_all_but_e5m2_times_f16() -> Result<()> {
    let target = |arch| Target::of(&Emulator::new(arch).client());
    let (gfx90a, gfx942) = (target(Gfx90a)?, target(Gfx942)?);
    let has_mfma = |target, formats| Product::instruction_for(target, formats).arch.is_some();
    for (format, fits_f16) in [
        (E4m3, true),
        (E4m3Fnuz, true),
        (E5m2, false),
        (E5m2Fnuz, false),
    ] {
        ensure!(has_mfma(&gfx90a, [format, F16]) == fits_f16, format);
        ensure!(has_mfma(&gfx90a, [F16, format]) == fits_f16, format);
        ensure!(
            has_mfma(&gfx90a, [format, Bf16]) && has_mfma(&gfx90a, [format; 2]),
            format
        );
        ensure!(has_mfma(&gfx942, [format, F16]), format);
    }
    // E8M0 also takes one byte, but neither fp8 nor f16 can hold its values.
    ensure!(!has_mfma(&gfx942, [E8m0; 2]) && !has_mfma(&gfx942, [E8m0, F16]));
    Ok(())
}

#[cube(launch)]
fn square(operand: &View, output: &mut View, #[comptime] product: Product) {
    let mut sums = Tile::splat(comptime!(product.accumulators()), 0.0);
    let a = operand.first_window(comptime!(product.a())).load();
    let b = operand.first_window(comptime!(product.b())).load();
    sums.multiply_accumulate(&a, &b, product);
    output
        .first_window(comptime!(product.accumulators()))
        .store(&sums);
}

fn gfx90a_refuses_an_instruction_that_would_flush_an_operand() -> Result<()> {
    let client = Emulator::new(Gfx90a).client();
    let operand = TensorView::dense(&client.empty(32 * 32), E5m2, &[32; 2])?;
    let mut plan = Plan::new(&client, [16; 2], 1)?;
    let product = Product::new(&plan, [1, 1], [F16; 2])?;
    let staged = Staging::new(plan.target(), product, [&operand; 2], 32).err();

    let sums = client.empty(4 * 16 * 16);
    let input = plan.input(&operand)?;
    let output = plan.output(&TensorView::dense(&sums, F32, &[16; 2])?)?;
    square::launch(
        &client,
        CubeCount::new_single(),
        plan.cube_dim(),
        input,
        output,
        product,
    );
    for error in [
        staged.context("the staging was accepted")?.to_string(),
        client
            .read_one(sums)
            .err()
            .context("the kernel ran")?
            .to_string(),
    ] {
        ensure!(error.contains("e5m2 values are subnormal as f16"), error);
    }
    Ok(())
}
