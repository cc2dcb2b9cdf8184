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
use wavetile_inspect::compile::{Launch, Source, placeholder, record};

/// Gives a kernel's PTX.
type BackEnd = fn(&Launch) -> Result<String>;
type Check = fn(BackEnd) -> Result<()>;

fn main() -> ExitCode {
    let checks: [(&str, Check); 3] = [
        ("every_instruction", every_instruction),
        ("convert", convert),
        ("gemm", gemm),
    ];
    let back_ends: [(&str, BackEnd); 2] = [("cpp", through_cpp), ("llvm", through_llvm)];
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

fn gemm(back_end: BackEnd) -> Result<()> {
    let ptx = assembled(back_end, |client| {
        let tensor = |format, columns| placeholder(client, format, &[2048, columns]);
        let scheme = Scheme::new(Format::E4m3, Block::ROW_128, Recipe::DEFAULT)?;
        let output = Output::quantized(&QuantizedTensor::new(
            &tensor(Format::E4m3, 2048)?,
            &tensor(Format::F32, 16)?,
            scheme,
        )?);
        let (a, b) = (
            tensor(Format::Bf16, 1024)?,
            tensor(Format::Bf16, 1024)?.transpose()?,
        );
        wavetile_kernels::Gemm::new(&a, &b).launch(client, &EpilogueSpec::new(output))
    })?;
    for instruction in [
        "wgmma.mma_async",
        "fence.proxy.async",
        "cp.async.ca",
        "max.NaN",
    ] {
        ensure!(
            ptx.contains(instruction),
            "{instruction} is missing from\n{ptx}"
        );
    }
    Ok(())
}

/// The PTX of the one kernel that `work` launches, once the assembler has accepted it.
fn assembled(
    back_end: BackEnd,
    work: impl FnOnce(&Client) -> Result<(), wavetile::Error>,
) -> Result<String> {
    let [launch] = &record(Arch::Sm90, work)?[..] else {
        bail!("there must be exactly one launch");
    };
    let ptx = back_end(launch)?;
    let folder = tempfile::tempdir()?;
    fs::write(folder.path().join("kernel.ptx"), &ptx)?;
    let ran = Command::new("ptxas")
        .args(["-arch=sm_90a", "kernel.ptx"])
        .current_dir(&folder)
        .output()?;
    ensure!(
        ran.status.success(),
        "ptxas: {}",
        String::from_utf8_lossy(&ran.stderr)
    );
    Ok(ptx)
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
