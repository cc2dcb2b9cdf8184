//! Compiles kernels for sm_90 on both of CubeCL's back ends, with no GPU, and assembles the PTX. A
//! test is named `KERNEL::BACK_END`. Without NVRTC and `ptxas` it is skipped, or fails if
//! `WAVETILE_NO_SKIP` is set.

#[path = "amd_compile/every_instruction.rs"]
mod every_instruction;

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
    Arch, EpilogueSpec, Format, Output, Overflow,
    isa::MatrixInstruction,
    quant::{Block, QuantizedTensor, Recipe, Scheme},
};
use wavetile_emu::Emulator;
use wavetile_inspect::compile::{Launch, Source, placeholder};
use wavetile_kernels::Gemm;

/// The side of the GEMMs' matrices.
const SIDE: usize = 4096;

/// Only the C++ back end has tensor copies.
#[derive(Clone, Copy, PartialEq, Eq)]
enum BackEnd {
    Cpp,
    Llvm,
}

type Check = fn(BackEnd) -> Result<()>;

fn main() -> ExitCode {
    let checks: [(&str, Check); 7] = [
        ("every_instruction", every_instruction),
        ("convert", convert),
        ("gemm", gemm),
        ("gemm_of_fp8", gemm_of_fp8),
        ("gemm_with_block_scales", gemm_with_block_scales),
        ("gemm_on_fp8_weights", gemm_on_fp8_weights),
        ("kernels_on_the_pipeline", kernels_on_the_pipeline),
    ];
    let back_ends = [("cpp", BackEnd::Cpp), ("llvm", BackEnd::Llvm)];
    // SAFETY: it only loads NVRTC, as a launch would.
    let has_nvrtc = unsafe { nvrtc::sys::is_culib_present() };
    let has_ptxas = Command::new("ptxas").arg("--version").output().is_ok();
    let installed = has_nvrtc && has_ptxas && install::cuda_path().is_some();
    let trials = checks.into_iter().flat_map(|(kernel, check)| {
        back_ends.map(|(name, back_end)| {
            Trial::ignorable_test(format!("{kernel}::{name}"), move || {
                if !installed {
                    let reason = "it needs NVRTC, ptxas and CUDA_PATH";
                    return match std::env::var_os("WAVETILE_NO_SKIP") {
                        None => Ok(Completion::ignored_with(reason)),
                        Some(_) => Err(reason.into()),
                    };
                }
                check(back_end).map_err(|error| format!("{error:#}"))?;
                Ok(Completion::Completed)
            })
        })
    });
    libtest_mimic::run(&Arguments::from_args(), trials.collect()).exit_code()
}

fn every_instruction(back_end: BackEnd) -> Result<()> {
    let ptx = assembled(back_end, every_instruction::launch)?;
    let matrices: Vec<_> = MatrixInstruction::all(Arch::Sm90)
        .map(|matrix| matrix.name())
        .collect();
    ensure!(!matrices.is_empty(), "sm_90 has no matrix instruction");
    let others = "cvt.rn.satfinite.e4m3x2.f32 cvt.rn.satfinite.e5m2x2.f32 \
        cvt.rn.satfinite.e4m3x2.f16x2 cvt.rn.satfinite.e5m2x2.f16x2 cvt.rn.f16x2.e4m3x2 \
        cvt.rn.f16x2.f32 cvt.rn.bf16x2.f32 mul.rn.f16x2 prmt.b32.f4e max.u16x2 ex2.approx \
        rcp.approx tanh.approx m8n8.x1.shared m8n8.x4.trans cp.async.cg cp.async.wait_group";
    for instruction in others.split(' ').chain(matrices.iter().map(String::as_str)) {
        ensure!(
            ptx.contains(instruction),
            "{instruction} is missing from\n{ptx}"
        );
    }
    Ok(())
}

fn convert(back_end: BackEnd) -> Result<()> {
    for (from, to, instruction) in [
        (Format::Bf16, Format::E4m3, "cvt.rn.satfinite.e4m3x2.f32"),
        (
            Format::Bf16,
            Format::E4m3Fnuz,
            "cvt.rn.satfinite.e4m3x2.f32",
        ),
        (Format::E4m3, Format::Bf16, "cvt.rn.f16x2.e4m3x2"),
    ] {
        let ptx = assembled(back_end, |client| {
            let tensor = |format| placeholder(client, format, &[2048, 2048]);
            wavetile_kernels::convert(client, &tensor(from)?, &tensor(to)?, Overflow::Saturate)
        })?;
        ensure!(
            ptx.contains(instruction),
            "{from} to {to} lacks {instruction}:\n{ptx}"
        );
    }
    Ok(())
}

/// A bf16 GEMM whose result is quantised.
fn gemm(back_end: BackEnd) -> Result<()> {
    let instructions = [".f32.bf16.bf16", "fence.proxy.async", "max.NaN"];
    check_gemm(back_end, &instructions, |client| {
        let output = Output::quantized(&quantized(client, Block::ROW_128)?);
        let tensor = || placeholder(client, Format::Bf16, &[SIDE; 2]);
        Gemm::new(&tensor()?, &tensor()?.transpose()?).launch(client, &EpilogueSpec::new(output))
    })
}

fn gemm_of_fp8(back_end: BackEnd) -> Result<()> {
    check_gemm(back_end, &[".f32.e4m3.e4m3"], |client| {
        let tensor = |format| placeholder(client, format, &[SIDE; 2]);
        Gemm::new(&tensor(Format::E4m3)?, &tensor(Format::E4m3)?.transpose()?).launch(
            client,
            &EpilogueSpec::new(Output::new(&tensor(Format::Bf16)?)),
        )
    })
}

fn gemm_with_block_scales(back_end: BackEnd) -> Result<()> {
    check_gemm(back_end, &[".f32.e4m3.e4m3"], |client| {
        let (a, b) = (
            quantized(client, Block::ROW_128)?,
            quantized(client, Block::SQUARE_128)?,
        );
        let d = placeholder(client, Format::Bf16, &[SIDE; 2])?;
        Gemm::quantized(&a, &b.transpose()?).launch(client, &EpilogueSpec::new(Output::new(&d)))
    })
}

/// A few rows of bf16 on fp8 weights, which are widened in registers.
fn gemm_on_fp8_weights(back_end: BackEnd) -> Result<()> {
    check_gemm(back_end, &[".f32.bf16.bf16"], |client| {
        let rows = || placeholder(client, Format::Bf16, &[16, SIDE]);
        Gemm::new(
            &rows()?,
            &placeholder(client, Format::E4m3, &[SIDE; 2])?.transpose()?,
        )
        .launch(client, &EpilogueSpec::new(Output::new(&rows()?)))
    })
}

fn quantized(client: &Client, block: Block) -> Result<QuantizedTensor, wavetile::Error> {
    let scheme = Scheme::new(Format::E4m3, block, Recipe::DEFAULT)?;
    QuantizedTensor::empty(client, scheme, &[SIDE; 2])
}

/// Checks that a GEMM has these `instructions`, and the copies and waits of its back end.
fn check_gemm(
    back_end: BackEnd,
    instructions: &[&str],
    work: impl FnOnce(&Client) -> Result<(), wavetile::Error>,
) -> Result<()> {
    let ptx = assembled(back_end, work)?;
    let own: &[&str] = match back_end {
        BackEnd::Cpp => &[
            "wgmma.mma_async",
            "cp.async.bulk.tensor",
            "mbarrier.arrive.expect_tx",
            "mbarrier.try_wait",
            "setmaxnreg.dec",
            "setmaxnreg.inc",
        ],
        BackEnd::Llvm => &["cp.async.wait_group"],
    };
    for instruction in own.iter().chain(instructions) {
        ensure!(
            ptx.contains(instruction),
            "{instruction} is missing from\n{ptx}"
        );
    }
    check_teams(back_end, &ptx)
}

/// The suite's kernels that use barriers, reductions and products of their own in a pipeline.
fn kernels_on_the_pipeline(back_end: BackEnd) -> Result<()> {
    let emulator = emulator(back_end).keeping_launches();
    for case in wavetile_suite::gemm_cases() {
        if case.name.starts_with("a_kernel_on_the_pipeline") {
            (case.run)(&emulator.client())?;
        }
    }
    let launches = emulator.take_launches();
    ensure!(!launches.is_empty(), "nothing was launched");
    for launch in &launches {
        let (ptx, _) = assemble(back_end, launch)?;
        if ptx.contains("mbarrier") {
            check_teams(back_end, &ptx)?;
        }
    }
    Ok(())
}

/// Only the C++ back end splits into teams. Barrier 0 is for both, so it would then wait for ever.
fn check_teams(back_end: BackEnd, ptx: &str) -> Result<()> {
    if back_end == BackEnd::Llvm {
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

fn emulator(back_end: BackEnd) -> Emulator {
    let emulator = Emulator::new(Arch::Sm90).without_checker();
    emulator.tensor_copies(back_end == BackEnd::Cpp)
}

/// The PTX of the one kernel that `work` launches. On the C++ back end it must not spill.
fn assembled(
    back_end: BackEnd,
    work: impl FnOnce(&Client) -> Result<(), wavetile::Error>,
) -> Result<String> {
    let emulator = emulator(back_end).recording();
    work(&emulator.client())?;
    let [launch] = &emulator.take_launches()[..] else {
        bail!("there must be exactly one launch");
    };
    let (ptx, log) = assemble(back_end, launch)?;
    ensure!(log.contains(" 0 bytes spill stores"), "ptxas: {log}");
    Ok(ptx)
}

/// A kernel's PTX and the assembler's log. The assembler must accept it, and neither ignore
/// `setmaxnreg` nor serialise `wgmma`.
fn assemble(back_end: BackEnd, launch: &Launch) -> Result<(String, String)> {
    let ptx = match back_end {
        BackEnd::Cpp => through_cpp(launch)?,
        BackEnd::Llvm => through_llvm(launch)?,
    };
    let folder = tempfile::tempdir()?;
    fs::write(folder.path().join("kernel.ptx"), &ptx)?;
    let ran = Command::new("ptxas")
        .args(["-arch=sm_90a", "--verbose", "kernel.ptx"])
        .current_dir(&folder)
        .output()?;
    let log = String::from_utf8_lossy(&ran.stderr);
    // The warnings about those two are numbered from C7500.
    ensure!(
        ran.status.success() && !log.contains("(C75"),
        "ptxas: {log}"
    );
    Ok((ptx, log.into_owned()))
}

fn through_cpp(launch: &Launch) -> Result<String> {
    let headers = [install::include_path(), install::cccl_include_path()];
    let options = nvrtc::CompileOptions {
        arch: Some("sm_90a"),
        include_paths: headers.map(|path| path.display().to_string()).into(),
        ..Default::default()
    };
    Ok(nvrtc::compile_ptx_with_opts(Source::new(launch)?.text, options)?.to_src())
}

fn through_llvm(launch: &Launch) -> Result<String> {
    let mut options = CudaCompilationOptions {
        arch: Some(SmArch::new(90, true)),
        // The first CUDA with an fp8 `mma.sync`.
        ptx_version: PtxVersion::for_driver(12_040),
        ..Default::default()
    };
    options.cpp.supports_features.grid_constants = true;
    let compiled = CudaCompiler::new(CudaBackend::Llvm).compile(launch.definition()?, &options)?;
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
