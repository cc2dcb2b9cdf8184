//! Each kind of kernel reaches the driver with the same launch parameters as on the chip's emulator.

use anyhow::{Context, Result, ensure};
use wavetile_attach::Api;
use wavetile_inspect::compile::{Disassembly, Source, record};

use super::{Joined, fails_naming, same, wrap_each};
use crate::{
    caller::Caller,
    driver::{Chip, GFX942, GFX950, Ran},
    kernels::{self, BYTES, FACTOR, GRID, Work, word},
    process::Scenario,
};

pub fn scenarios() -> Vec<Scenario> {
    let pairs = [
        Scenario::on_both_chips("the_client_describes_the_chip", properties),
        Scenario::on_both_chips("a_cube_kernel_gets_its_scalars_and_tensor", cube_kernel),
        Scenario::on_both_chips("a_tile_kernel_runs_on_foreign_memory", tile_kernel),
        Scenario::on_both_chips("convert_takes_odd_addresses", odd_addresses),
        Scenario::on_both_chips("gemm_has_the_chips_matrix_instruction", gemm),
    ];
    let overlap = Scenario::new("overlapping_foreign_ranges_are_refused", GFX942, overlap);
    pairs.into_iter().flatten().chain([overlap]).collect()
}

/// Launches `work` on buffers at these offsets of one allocation, here and on the emulator.
fn compare(chip: Chip, offsets: [usize; 3], work: Work) -> Result<Vec<Ran>> {
    let total = offsets.iter().max().unwrap() + BYTES;
    let caller = Caller::new(chip)?;
    let (stream, base) = (caller.join()?, caller.allocate(total)?);
    let buffers = wrap_each(&stream, offsets.map(|offset| base + offset))?;
    stream.enqueue(|client| work(client, &buffers))?;
    let launches = caller.synchronize()?;

    let recorded = emulate(chip, offsets, work)?;
    ensure!(!recorded.is_empty(), "nothing was launched");
    same("launches", launches.len(), recorded.len())?;
    for (ran, expected) in launches.iter().zip(&recorded) {
        let (launch, size, needs) = (&ran.launch, expected.cube_dim, Source::new(expected)?.needs);
        same("stream", ran.stream, caller.stream.addr())?;
        same("grid", launch.grid, expected.cube_count)?;
        same("workgroup", launch.workgroup, [size.x, size.y, size.z])?;
        same("dynamic LDS", launch.dynamic_lds, needs.dynamic_lds)?;
        let (_, pointers) = launch.pointers.split_last().context("no pointers")?;
        let starts = expected.buffers().iter().map(|it| base + it.start as usize);
        same("pointers", pointers, &Vec::from_iter(starts))?;
        same(
            "info",
            ran.info().get(..expected.info().len()),
            Some(expected.info()),
        )?;
    }
    Ok(launches)
}

fn emulate(chip: Chip, offsets: [usize; 3], work: Work) -> Result<Vec<wavetile_emu::Launch>> {
    let last = offsets.iter().max().unwrap();
    record(chip.arch, |client| {
        let all = client.empty(last + BYTES);
        let part = |at: usize| {
            all.clone()
                .offset_start(at as u64)
                .offset_end((last - at) as u64)
        };
        work(client, &offsets.map(part))
    })
}

const APART: [usize; 3] = [0, BYTES, 2 * BYTES];

fn disassemble(ran: &Ran) -> Result<Disassembly> {
    Ok(Disassembly::new(&ran.launch.function.module.bytes)?)
}

fn properties(chip: Chip) -> Result<()> {
    same("devices", wavetile_attach::device_count(Api::Hip)?, 2)?;
    let client = wavetile_attach::open(Api::Hip, chip.index)?;
    let (target, properties) = (wavetile::Target::of(&client)?, client.properties());
    same("chip", target.arch, Some(chip.arch))?;
    same(
        "wave size and LDS",
        [target.wave_size, target.lds_limit],
        [64, chip.lds],
    )?;
    same("name", &*properties.identity.name, chip.name)?;
    same(
        "CUs",
        properties.hardware.num_streaming_multiprocessors,
        Some(chip.compute_units),
    )
}

fn cube_kernel(chip: Chip) -> Result<()> {
    let launches = compare(chip, APART, |client, buffers| {
        kernels::scale(client, buffers, GRID, 0xfeed);
        Ok(())
    })?;
    let ran = &launches[0];
    same(
        "sizes",
        [ran.launch.grid, ran.launch.workgroup],
        [GRID, [16, 3, 2]],
    )?;
    same("LDS", ran.launch.dynamic_lds, 96 * 4)?;
    same(
        "scalars",
        [word(ran, 2), word(ran, 4)],
        [FACTOR.to_bits(), 0xfeed],
    )?;
    let words = Vec::from_iter((0..16).map(|index| word(ran, index)));
    let has_layout = words.windows(4).any(|it| it == [61, 96, 100, 1]);
    ensure!(
        has_layout,
        "{words:?} lack the tensor's lengths and strides"
    );
    Ok(())
}

fn tile_kernel(chip: Chip) -> Result<()> {
    compare(chip, APART, kernels::transpose).map(drop)
}

fn odd_addresses(chip: Chip) -> Result<()> {
    compare(chip, [1, BYTES, 2 * BYTES + 4099], kernels::convert)?;
    let aligned = compare(chip, APART, kernels::convert)?;
    let has_own_convert = disassemble(&aligned[0])?.count("v_cvt_pk_bf16_f32") > 0;
    same("it has gfx950's convert", has_own_convert, chip == GFX950)
}

fn gemm(chip: Chip) -> Result<()> {
    let code = disassemble(&compare(chip, APART, kernels::gemm)?[0])?;
    // gfx950's matrix instructions have twice the K.
    let own = match chip == GFX950 {
        true => ["v_mfma_f32_16x16x32_f16", "v_mfma_f32_32x32x16_f16"],
        false => ["v_mfma_f32_16x16x16_f16", "v_mfma_f32_32x32x8_f16"],
    };
    ensure!(
        own.iter().any(|it| code.count(it) > 0),
        "{code}has none of {own:?}"
    );
    Ok(())
}

/// The input takes all of its buffer, and the output the first half of its own.
fn overlap(chip: Chip) -> Result<()> {
    let Joined { caller, stream, .. } = Joined::new(chip)?;
    let base = caller.allocate(3 * BYTES)?;
    for [input, output] in [[0, BYTES - 2], [BYTES / 2 - 4, 0], [4, 4096]] {
        let offsets = [input, 0, output];
        let buffers = wrap_each(&stream, offsets.map(|offset| base + offset))?;
        fails_naming(emulate(chip, offsets, kernels::convert), &["overlaps"])?;
        fails_naming(
            stream.enqueue(|client| kernels::convert(client, &buffers)),
            &["overlaps"],
        )?;
    }
    same("launches", caller.synchronize()?.len(), 0)?;
    compare(chip, [0, 0, BYTES], kernels::convert).map(drop)
}
