//! Compiles kernels for NVIDIA's targets on both of CubeCL's back ends, with no GPU, and assembles
//! the PTX. A test is named `KERNEL::TARGET::BACK_END`. Without NVRTC and `ptxas` it is skipped, or
//! fails if `WAVETILE_NO_SKIP` is set.

#[path = "amd_compile/every_instruction.rs"]
mod every_instruction;
#[path = "nvidia_compile/older.rs"]
mod older;

use std::{
    fs,
    process::{Command, ExitCode},
};

use anyhow::{Result, bail, ensure};
use cubecl::{
    Compiler,
    client::Client,
    cuda::{
        CudaCompilationOptions, CudaCompiler, CudaRepresentation, compiler::CudaBackend, install,
    },
    ir::nvidia::SmArch,
};
use cubecl_llvm::nvptx::ptx_version::PtxVersion;
use cudarc::nvrtc;
use libtest_mimic::{Arguments, Completion, Trial};
use wavetile::{
    Activation, Arch, EpilogueSpec, Family, Format, Output, Overflow,
    isa::MatrixInstruction,
    quant::{Block, QuantizedTensor, Recipe, Scheme},
};
use wavetile_emu::Emulator;
use wavetile_inspect::compile::{Launch, Source, placeholder};
use wavetile_kernels::{Attention, Gemm, GroupedGemm};

/// The side of the GEMMs' matrices.
const SIDE: usize = 4096;

/// Only the C++ back end has tensor copies.
#[derive(Clone, Copy, PartialEq, Eq)]
enum BackEnd {
    Cpp,
    Llvm,
}

/// A target, and the back end that compiles for it.
#[derive(Clone, Copy)]
struct Route {
    arch: Arch,
    back_end: BackEnd,
}

impl Route {
    fn version(self) -> u32 {
        self.arch.compute_capability().expect("it is NVIDIA's")
    }

    /// As CubeCL names it to the compilers, such as `sm_90a`.
    fn processor(self) -> String {
        SmArch::new(self.version(), true).target_cpu()
    }

    fn has_teams(self) -> bool {
        self.back_end == BackEnd::Cpp && self.arch.family() == Family::Hopper
    }

    /// The bytes that a producer may spill. It has only 24 registers, and spills if it issues many
    /// copies.
    fn producer_spill(self) -> usize {
        if self.has_teams() { 32 } else { 0 }
    }

    /// The operands of the instruction that multiplies e4m3.
    fn fp8_operands(self) -> &'static str {
        match self.version() {
            ..89 => ".f32.bf16.bf16",
            _ => ".f32.e4m3.e4m3",
        }
    }
}

type Check = fn(Route) -> Result<()>;

fn main() -> ExitCode {
    // Every chip runs the first two checks, and only Hopper runs the last. One chip of each family
    // runs the others.
    let checks: [(&str, Check); 10] = [
        ("every_instruction", every_instruction),
        ("gemm", gemm),
        ("convert", convert),
        ("attention", attention),
        ("gemm_of_fp8", gemm_of_fp8),
        ("gemm_with_block_scales", gemm_with_block_scales),
        ("grouped_gate_of_fp8", grouped_gate_of_fp8),
        ("gemm_on_fp8_weights", gemm_on_fp8_weights),
        ("gemm_on_four_bit_weights", gemm_on_four_bit_weights),
        ("kernels_on_the_pipeline", kernels_on_the_pipeline),
    ];
    let back_ends = [("cpp", BackEnd::Cpp), ("llvm", BackEnd::Llvm)];
    // SAFETY: it only loads NVRTC, as a launch would.
    let has_nvrtc = unsafe { nvrtc::sys::is_culib_present() };
    let has_ptxas = Command::new("ptxas").arg("--version").output().is_ok();
    let installed = has_nvrtc && has_ptxas && install::cuda_path().is_some();
    let mut trials = vec![Trial::test(
        "a_gpu_runs_only_as_a_chip_that_it_can_be",
        || Ok(older::check().map_err(|error| format!("{error:#}"))?),
    )];
    for arch in Arch::ALL.into_iter().filter(|arch| !arch.is_amd()) {
        let count = match arch == arch.family().example() {
            true => checks.len() - usize::from(arch.family() != Family::Hopper),
            false => 2,
        };
        for &(kernel, check) in &checks[..count] {
            trials.extend(back_ends.map(|(name, back_end)| {
                Trial::ignorable_test(format!("{kernel}::{arch}::{name}"), move || {
                    if !installed {
                        let reason = "it needs NVRTC, ptxas and CUDA_PATH";
                        return match std::env::var_os("WAVETILE_NO_SKIP") {
                            None => Ok(Completion::ignored_with(reason)),
                            Some(_) => Err(reason.into()),
                        };
                    }
                    check(Route { arch, back_end }).map_err(|error| format!("{error:#}"))?;
                    Ok(Completion::Completed)
                })
            }));
        }
    }
    libtest_mimic::run(&Arguments::from_args(), trials).exit_code()
}

fn every_instruction(route: Route) -> Result<()> {
    let ptx = assembled(route, every_instruction::launch)?;
    let matrices = Vec::from_iter(MatrixInstruction::all(route.arch).map(|it| it.name()));
    ensure!(!matrices.is_empty(), "it has no matrix instruction");
    // Each group of instructions is listed with the minimum compute capability from the PTX manual.
    let others = [
        (
            80,
            "cvt.rn.f16x2.f32 cvt.rn.bf16x2.f32 mul.rn.f16x2 prmt.b32.f4e ex2.approx rcp.approx \
              tanh.approx m8n8.x1.shared m8n8.x4.trans cp.async.cg cp.async.wait_group \
              .f32.bf16.bf16.f32",
        ),
        (
            89,
            "cvt.rn.satfinite.e4m3x2.f32 cvt.rn.satfinite.e5m2x2.f32 cvt.rn.f16x2.e4m3x2 \
              cvt.rn.satfinite.e4m3x2.f16x2 cvt.rn.satfinite.e5m2x2.f16x2 .f32.e4m3.e5m2.f32",
        ),
        (90, "max.u16x2"),
    ];
    let own = others.iter().filter(|it| it.0 <= route.version());
    let own = own.flat_map(|it| it.1.split(' '));
    for instruction in own.chain(matrices.iter().map(String::as_str)) {
        ensure!(
            ptx.contains(instruction),
            "{instruction} is missing from\n{ptx}"
        );
    }
    Ok(())
}

fn convert(route: Route) -> Result<()> {
    for (from, to, instruction) in [
        (Format::Bf16, Format::E4m3, "cvt.rn.satfinite.e4m3x2.f32"),
        (
            Format::Bf16,
            Format::E4m3Fnuz,
            "cvt.rn.satfinite.e4m3x2.f32",
        ),
        (Format::E4m3, Format::Bf16, "cvt.rn.f16x2.e4m3x2"),
    ] {
        let ptx = assembled(route, |client| {
            let tensor = |format| placeholder(client, format, &[2048, 2048]);
            wavetile_kernels::convert(client, &tensor(from)?, &tensor(to)?, Overflow::Saturate)
        })?;
        ensure!(
            ptx.contains(instruction) || route.version() < 89,
            "{from} to {to} lacks {instruction}:\n{ptx}"
        );
    }
    Ok(())
}

fn attention(route: Route) -> Result<()> {
    let allowed = route.producer_spill();
    let ptx = assembled_with_spill(route, allowed, |client| {
        let [q, k, v, result] =
            [32, 8, 8, 32].map(|heads| placeholder(client, Format::Bf16, &[1, heads, SIDE, 128]));
        Attention::new(&q?, &k?, &v?)
            .causal()
            .launch(client, &result?)
    })?;
    let paged = assembled_with_spill(route, allowed, |client| {
        let tensor = |format, lengths: &[usize]| placeholder(client, format, lengths);
        let [q, result] = [(); 2].map(|()| tensor(Format::Bf16, &[SIDE, 32, 128]));
        let [k, v] = [(); 2].map(|()| tensor(Format::Bf16, &[SIDE, 16, 8, 128]));
        let (table, lengths) = (tensor(Format::I32, &[4, 256])?, tensor(Format::I32, &[4])?);
        Attention::new(&q?, &k?, &v?)
            .packed_queries(&tensor(Format::I32, &[5])?)
            .paged(&table, &lengths)
            .causal()
            .launch(client, &result?)
    })?;
    let instruction = match route.arch.family() {
        _ if route.has_teams() => "bar.arrive",
        Family::Hopper => "wgmma.mma_async",
        _ => "ldmatrix.sync.aligned.m8n8.x4.trans",
    };
    for ptx in [ptx, paged] {
        ensure!(ptx.contains(instruction), "it lacks {instruction}:\n{ptx}");
    }
    Ok(())
}

/// A bf16 GEMM whose result is quantised.
fn gemm(route: Route) -> Result<()> {
    let mut instructions = vec![".f32.bf16.bf16", "max.NaN"];
    instructions.extend((route.arch.family() == Family::Hopper).then_some("fence.proxy.async"));
    check_gemm(route, &instructions, |client| {
        let output = Output::quantized(&quantized(client, Block::ROW_128)?);
        let tensor = || placeholder(client, Format::Bf16, &[SIDE; 2]);
        Gemm::new(&tensor()?, &tensor()?.transpose()?).launch(client, &EpilogueSpec::new(output))
    })
}

fn gemm_of_fp8(route: Route) -> Result<()> {
    check_gemm(route, &[route.fp8_operands()], |client| {
        let tensor = |format| placeholder(client, format, &[SIDE; 2]);
        Gemm::new(&tensor(Format::E4m3)?, &tensor(Format::E4m3)?.transpose()?).launch(
            client,
            &EpilogueSpec::new(Output::new(&tensor(Format::Bf16)?)),
        )
    })
}

fn gemm_with_block_scales(route: Route) -> Result<()> {
    check_gemm(route, &[route.fp8_operands()], |client| {
        let (a, b) = (
            quantized(client, Block::ROW_128)?,
            quantized(client, Block::SQUARE_128)?,
        );
        let d = placeholder(client, Format::Bf16, &[SIDE; 2])?;
        Gemm::quantized(&a, &b.transpose()?).launch(client, &EpilogueSpec::new(Output::new(&d)))
    })
}

/// The gather, the product and the gate of a mixture of experts, for few rows and for many.
fn grouped_gate_of_fp8(route: Route) -> Result<()> {
    for rows in [512, 32768] {
        assembled(route, |client| {
            let scheme = Scheme::new(Format::E4m3, Block::SQUARE_128, Recipe::DEFAULT)?;
            let weights = QuantizedTensor::empty(client, scheme, &[32, 1024, SIDE])?;
            let integers = |length| placeholder(client, Format::I32, &[length]);
            let result = placeholder(client, Format::Bf16, &[rows, 512])?;
            let epilogue = EpilogueSpec::new(Output::new(&result)).gated(Activation::Silu);
            let rows_of_a = quantized(client, Block::ROW_128)?;
            GroupedGemm::quantized(&rows_of_a, &weights.transpose()?, &integers(33)?)
                .gathered(&integers(rows)?)
                .launch(client, &epilogue)
        })?;
    }
    Ok(())
}

/// A few rows of bf16 on fp8 weights, which are widened in registers.
fn gemm_on_fp8_weights(route: Route) -> Result<()> {
    check_gemm(route, &[".f32.bf16.bf16"], |client| {
        let rows = || placeholder(client, Format::Bf16, &[16, SIDE]);
        Gemm::new(
            &rows()?,
            &placeholder(client, Format::E4m3, &[SIDE; 2])?.transpose()?,
        )
        .launch(client, &EpilogueSpec::new(Output::new(&rows()?)))
    })
}

/// Few rows on reordered MXFP4, and many on int4 with zero points.
fn gemm_on_four_bit_weights(route: Route) -> Result<()> {
    let int4 = Scheme::usual(Format::U4, Block::ROW_128)?.with_scale_format(Format::Bf16)?;
    for (rows, scheme) in [(16, Scheme::MXFP4), (SIDE, int4)] {
        let ptx = assembled_with_spill(route, route.producer_spill(), |client| {
            let plain = QuantizedTensor::empty(client, scheme, &[SIDE; 2])?;
            let (codes, zero_points) = (plain.codes().reordered()?, plain.zero_points());
            let weights =
                QuantizedTensor::from_parts(&codes, plain.scales(), zero_points, None, scheme)?;
            let tensor = || placeholder(client, Format::Bf16, &[rows, SIDE]);
            Gemm::quantized_weights(&tensor()?, &weights.transpose()?)
                .launch(client, &EpilogueSpec::new(Output::new(&tensor()?)))
        })?;
        ensure!(
            ptx.contains("fma.rn.bf16x2"),
            "{ptx}does not scale its weights in pairs"
        );
        check_teams(route, &ptx)?;
    }
    Ok(())
}

fn quantized(client: &Client, block: Block) -> Result<QuantizedTensor, wavetile::Error> {
    let scheme = Scheme::new(Format::E4m3, block, Recipe::DEFAULT)?;
    QuantizedTensor::empty(client, scheme, &[SIDE; 2])
}

/// Checks that a GEMM has these `instructions`, and the copies and waits of its back end.
fn check_gemm(
    route: Route,
    instructions: &[&str],
    work: impl FnOnce(&Client) -> Result<(), wavetile::Error>,
) -> Result<()> {
    let ptx = assembled(route, work)?;
    let own: &[&str] = match route.has_teams() {
        true => &[
            "wgmma.mma_async",
            "cp.async.bulk.tensor",
            "mbarrier.arrive.expect_tx",
            "mbarrier.try_wait",
            "setmaxnreg.dec",
            "setmaxnreg.inc",
        ],
        false => &["cp.async.wait_group"],
    };
    for instruction in own.iter().chain(instructions) {
        ensure!(
            ptx.contains(instruction),
            "{instruction} is missing from\n{ptx}"
        );
    }
    ensure!(
        !ptx.contains("vote.sync.ballot"),
        "{ptx}tests whether a wave is whole"
    );
    check_teams(route, &ptx)
}

/// The suite's kernels that use barriers, reductions and products of their own in a pipeline.
fn kernels_on_the_pipeline(route: Route) -> Result<()> {
    let emulator = emulator(route).keeping_launches();
    for case in wavetile_suite::gemm_cases() {
        if case.name.starts_with("a_kernel_on_the_pipeline") {
            (case.run)(&emulator.client())?;
        }
    }
    let launches = emulator.take_launches();
    ensure!(!launches.is_empty(), "nothing was launched");
    for launch in &launches {
        let (ptx, _) = assemble(route, launch)?;
        if ptx.contains("mbarrier") {
            check_teams(route, &ptx)?;
        }
    }
    Ok(())
}

/// Only Hopper's C++ back end splits a workgroup into producers and consumers. Barrier 0 waits for
/// both teams, so using it inside one team would deadlock.
fn check_teams(route: Route, ptx: &str) -> Result<()> {
    if !route.has_teams() {
        ensure!(!ptx.contains("mbarrier"), "{ptx}has producers");
        return Ok(());
    }
    let barriers = ptx
        .lines()
        .filter_map(|line| line.trim().strip_prefix("bar.sync"));
    let is_for_all = Vec::from_iter(barriers.map(|operands| operands.trim() == "0;"));
    ensure!(
        matches!(&is_for_all[..], [true, later @ ..] if !later.contains(&true)),
        "{ptx}must have `bar.sync 0` as its first barrier, and as no other"
    );
    Ok(())
}

fn emulator(route: Route) -> Emulator {
    let emulator = Emulator::new(route.arch).without_checker();
    emulator.tensor_copies(route.back_end == BackEnd::Cpp)
}

/// The PTX of the one kernel that `work` launches. It must not spill.
fn assembled(
    route: Route,
    work: impl FnOnce(&Client) -> Result<(), wavetile::Error>,
) -> Result<String> {
    assembled_with_spill(route, 0, work)
}

/// The same for a kernel that may spill up to `allowed` bytes.
fn assembled_with_spill(
    route: Route,
    allowed: usize,
    work: impl FnOnce(&Client) -> Result<(), wavetile::Error>,
) -> Result<String> {
    let emulator = emulator(route).recording();
    work(&emulator.client())?;
    let [launch] = &emulator.take_launches()[..] else {
        bail!("there must be exactly one launch");
    };
    let (ptx, log) = assemble(route, launch)?;
    let is_allowed = (0..=allowed).any(|it| log.contains(&format!(" {it} bytes spill stores")));
    ensure!(is_allowed, "ptxas: {log}");
    Ok(ptx)
}

/// A kernel's PTX and the assembler's log. The assembler must accept the PTX without ignoring
/// `setmaxnreg` or serialising `wgmma`.
fn assemble(route: Route, launch: &Launch) -> Result<(String, String)> {
    let ptx = match route.back_end {
        BackEnd::Cpp => through_cpp(route, launch)?,
        BackEnd::Llvm => through_llvm(route, launch)?,
    };
    let folder = tempfile::tempdir()?;
    fs::write(folder.path().join("kernel.ptx"), &ptx)?;
    let ran = Command::new("ptxas")
        .args(["-arch", &route.processor(), "--verbose", "kernel.ptx"])
        .current_dir(&folder)
        .output()?;
    let log = String::from_utf8_lossy(&ran.stderr);
    // The warnings about `setmaxnreg` and `wgmma` are numbered from C7500.
    ensure!(
        ran.status.success() && !log.contains("(C75"),
        "ptxas: {log}"
    );
    Ok((ptx, log.into_owned()))
}

fn through_cpp(route: Route, launch: &Launch) -> Result<String> {
    let headers = [install::include_path(), install::cccl_include_path()];
    let options = nvrtc::CompileOptions {
        options: vec![format!("--gpu-architecture={}", route.processor())],
        include_paths: headers.map(|path| path.display().to_string()).into(),
        ..Default::default()
    };
    Ok(nvrtc::compile_ptx_with_opts(Source::new(launch)?.text, options)?.to_src())
}

fn through_llvm(route: Route, launch: &Launch) -> Result<String> {
    let mut options = CudaCompilationOptions {
        arch: Some(SmArch::new(route.version(), true)),
        // The first CUDA with an fp8 `mma.sync`, or the first that knows Blackwell.
        ptx_version: PtxVersion::for_driver(if route.version() < 100 {
            12_040
        } else {
            12_080
        }),
        ..Default::default()
    };
    options.cpp.supports_features.grid_constants = true;
    let definition = wavetile::target::for_compiler(|| launch.definition())?;
    let compiled = CudaCompiler::new(CudaBackend::Llvm).compile(definition, &options)?;
    let CudaRepresentation::Llvm(module) = compiled else {
        unreachable!("the LLVM back end makes no C++");
    };
    Ok(module
        .ptx
        .iter()
        .map(|&byte| char::from(byte as u8))
        .take_while(|&next| next != '\0')
        .collect())
}
