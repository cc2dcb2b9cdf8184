//! AMD's tilings for convert and quantise use whole cache lines, keep the SIMDs busy, and have no
//! spills and no bank conflicts. With `--nocapture`, this prints the figures of docs/quantisation.md.

use anyhow::{Context, Result, ensure};
use cubecl::client::Client;
use libtest_mimic::Trial;
use wavetile::{
    Arch,
    Format::{self, Bf16, E4m3, F32},
    Overflow,
    quant::{Block, QuantizedTensor, Recipe, Scheme},
};
use wavetile_inspect::{
    compile::{Compiler, placeholder, record},
    main_loop::Model,
};
use wavetile_kernels::{convert, quantize, quantize_both};

use crate::common;

const SHAPE: [usize; 2] = [4096, 7168];
const TRANSPOSED: [usize; 2] = [SHAPE[1], SHAPE[0]];

#[derive(Clone, Copy)]
enum Job {
    Convert(Format),
    Transpose(Format),
    Quantize(Block),
    Both(Block),
}

/// A name, the source's format, the job, and the percentage of each cache line that the source's
/// loads use on wave64 and on wave32. If a lane holds 32 consecutive bytes, each 16-byte load uses
/// 50%.
#[rustfmt::skip]
const JOBS: [(&str, Format, Job, [usize; 2]); 9] = [
    ("bf16_to_fp8",      Bf16, Job::Convert(E4m3),              [100, 50]),
    ("f32_to_bf16",      F32,  Job::Convert(Bf16),              [100, 50]),
    ("bf16_transposed",  Bf16, Job::Transpose(Bf16),            [100, 100]),
    ("f32_transposed",   F32,  Job::Transpose(F32),             [100, 100]),
    ("fp8_transposed",   E4m3, Job::Transpose(E4m3),            [100, 100]),
    ("bf16_by_row",      Bf16, Job::Quantize(Block::Row),        [100, 50]),
    ("bf16_by_128x128",  Bf16, Job::Quantize(Block::SQUARE_128), [100, 50]),
    ("bf16_both_ways",   Bf16, Job::Both(Block::ROW_128),        [100, 50]),
    ("f32_both_ways",    F32,  Job::Both(Block::ROW_128),        [50, 50]),
];

fn launch(client: &Client, from: Format, job: Job) -> Result<(), wavetile::Error> {
    let source = placeholder(client, from, &SHAPE)?;
    let quantized = |block, lengths: [usize; 2]| {
        let scheme = Scheme::new(E4m3, block, Recipe::default_for(block))?;
        QuantizedTensor::empty(client, scheme, &lengths)
    };
    let convert_to = |destination| convert(client, &source, &destination, Overflow::Saturate);
    match job {
        Job::Convert(to) => convert_to(placeholder(client, to, &SHAPE)?),
        Job::Transpose(to) => convert_to(placeholder(client, to, &TRANSPOSED)?.transpose()?),
        Job::Quantize(block) => quantize(client, &source, &quantized(block, SHAPE)?),
        Job::Both(block) => {
            let [first, second] = [SHAPE, TRANSPOSED].map(|it| quantized(block, it));
            quantize_both(client, &source, &first?, &second?)
        }
    }
}

fn check(arch: Arch, compiler: Compiler, job: usize) -> Result<()> {
    let (name, from, job, percents) = JOBS[job];
    let launches = record(arch, |client| launch(client, from, job))?;
    ensure!(launches.len() == 1, "it takes {} launches", launches.len());
    let (object, model) = (
        compiler.compile(&launches[0])?,
        Model::of_launch(&launches[0])?,
    );
    let (kernel, needs) = (&object.kernel, &object.needs);
    let workgroups = object.lds().workgroups_per_cu.context("no occupancy")?;
    let waves = workgroups * needs.workgroup_size / needs.wave_size / 4;
    println!(
        "{name} on {arch}: {waves} waves on each SIMD, {} VGPRs, {model}",
        kernel.vgprs
    );

    // The loads come first. Stores of 4 bytes or fewer are those of scales.
    let (loads, stores) = model.lines.split_first().context("no global access")?;
    let percent = percents[usize::from(needs.wave_size == 32)];
    ensure!(
        loads.class.width == 16 && 100 * loads.used == percent * loads.touched,
        "{loads}"
    );
    let data = Vec::from_iter(stores.iter().filter(|it| it.class.width > 4));
    ensure!(
        !data.is_empty() && data.iter().all(|it| it.used == it.touched),
        "{model}"
    );
    ensure!(model.finished && model.lds_not_modelled == 0, "{model}");
    ensure!(model.conflicts.iter().all(|it| it.ways == 1), "{model}");
    ensure!(
        kernel.spilled_vgprs + kernel.spilled_sgprs + kernel.scratch == 0,
        "{kernel:?}"
    );
    ensure!(
        2 * waves >= arch.info().wave_slots,
        "only {waves} waves fit on a SIMD"
    );
    Ok(())
}

/// The chips differ in their cache lines, LDS, banks and wave size.
pub fn trials() -> Vec<Trial> {
    let mut trials = Vec::new();
    for arch in [Arch::Gfx90a, Arch::Gfx942, Arch::Gfx950, Arch::Gfx1201] {
        for compiler in Compiler::of_each_back_end(arch) {
            for (job, (name, ..)) in JOBS.iter().enumerate() {
                let run = move || common::completion(check(arch, compiler, job));
                trials.push(Trial::ignorable_test(
                    format!("tiling_{name}::{arch}::{compiler}"),
                    run,
                ));
            }
        }
    }
    trials
}
