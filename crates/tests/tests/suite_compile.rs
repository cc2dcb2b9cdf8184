//! Compiles the device suite's kernels for AMD, so that no case fails on a GPU because its kernel
//! does not compile. A test is named `TARGET::CASE`. It needs the `hip` feature.
//!
//! A case runs on an emulator of the target, which records its launches. Compiling all of them for
//! every target takes too long for CI, so [`share`] divides them among the targets, unless
//! `WAVETILE_EXHAUSTIVE` is set.

#[path = "amd_compile/common.rs"]
mod common;

use std::{
    collections::{HashMap, HashSet},
    process::ExitCode,
    sync::{LazyLock, Mutex},
};

use anyhow::{Context, Result, bail};
use cubecl::{client::Client, prelude::KernelId};
use libtest_mimic::{Arguments, Completion, Failed, Trial};
use wavetile::{
    Activation, Arch, Descriptor, EpilogueSpec, Family,
    Format::{Bf16, E4m3},
    Output, Overflow, TensorView,
};
use wavetile_emu::Emulator;
use wavetile_inspect::compile::{Compiler, Launch, placeholder, record};
use wavetile_kernels::{Gemm, convert};
use wavetile_suite::{Case, Outcome, cases, instruction_cases};

/// A set of targets. Each case is assigned one such set.
struct Turn {
    /// hipRTC compiles a sample of a case's kernels for this target, or all kernels of an instruction
    /// case. It is too slow to compile more.
    hiprtc: Arch,
    /// LLVM compiles [`MOST`] kernels for this target, which has the other wave size.
    llvm: Arch,
    /// LLVM also compiles a sample for this target.
    sampled: Arch,
}

const TURNS: [Turn; 8] = {
    use Arch::{Gfx90a, Gfx908, Gfx942, Gfx1030, Gfx1100, Gfx1201, Gfx1250};
    const fn turn(hiprtc: Arch, llvm: Arch, sampled: Arch) -> Turn {
        Turn {
            hiprtc,
            llvm,
            sampled,
        }
    }
    [
        turn(Gfx90a, Gfx1201, Gfx942),
        turn(Gfx942, Gfx1201, Gfx908),
        turn(Gfx1100, Gfx942, Gfx90a),
        turn(Gfx1201, Gfx942, Gfx1030),
        turn(Gfx90a, Gfx1201, Gfx1100),
        turn(Gfx942, Gfx1201, Gfx1250),
        turn(Gfx1100, Gfx942, Gfx1201),
        turn(Gfx1201, Gfx942, Gfx1250),
    ]
};

/// The families that hipRTC 6.3 does not know.
const NEWER_THAN_HIPRTC: [Family; 2] = [Family::Cdna4, Family::Gfx125];

/// The compiler's error for each file that the set-up scripts do not install, and the reason to give
/// for skipping a case that needs the file.
const NOT_INSTALLED: [(&str, &str); 2] = [
    (
        "'rocwmma/rocwmma.hpp' file not found",
        "it compiles through LLVM; its C++ needs rocWMMA's headers",
    ),
    (
        "oclc_isa_version_1250.bc",
        "it calls ROCm's maths library, and the installed release does not know gfx1250",
    ),
];

/// Many cases launch the same kernels.
static COMPILED: LazyLock<Mutex<HashSet<(Arch, Compiler, KernelId)>>> =
    LazyLock::new(Mutex::default);

/// How many of a case's kernels are compiled.
#[derive(Clone, Copy)]
enum Share {
    All,
    /// The first kernels of each `#[cube]` function, up to this number.
    First(usize),
}

const SAMPLE: Share = Share::First(1);
const MOST: Share = Share::First(4);

/// What `compiler` compiles of `case` for `arch`, if anything.
fn share(case: Case, arch: Arch, compiler: Compiler) -> Option<Share> {
    let differs_by_target = instruction_cases().iter().any(|it| it.name == case.name);
    // The case's name picks its targets, so that adding a case does not change the targets of the
    // others.
    let turn = &TURNS[case.name.bytes().map(usize::from).sum::<usize>() % TURNS.len()];
    match (compiler, arch) {
        _ if std::env::var_os("WAVETILE_EXHAUSTIVE").is_some() => Some(Share::All),
        _ if arch != arch.family().example() => None,
        (Compiler::Llvm, _) if differs_by_target => Some(Share::All),
        (Compiler::Llvm, _) if arch == turn.llvm => Some(MOST),
        (Compiler::Llvm, _) => (arch == turn.sampled).then_some(SAMPLE),
        // These have no instruction that the others lack.
        (_, Arch::Gfx908 | Arch::Gfx1030) => None,
        _ if differs_by_target && arch == turn.hiprtc => Some(Share::All),
        _ => (differs_by_target || arch == turn.hiprtc).then_some(SAMPLE),
    }
}

/// The compilers that compile some kernels of `case` for `arch`, each with how many.
fn shares(case: Case, arch: Arch) -> Vec<(Compiler, Share)> {
    // If hipRTC is missing, the trial must report that, instead of falling back to clang and passing.
    let compilers = Compiler::of_each_back_end(arch).map(|compiler| match compiler {
        Compiler::Clang if !NEWER_THAN_HIPRTC.contains(&arch.family()) => Compiler::HipRtc,
        compiler => compiler,
    });
    compilers
        .filter_map(|compiler| Some((compiler, share(case, arch, compiler)?)))
        .collect()
}

fn main() -> ExitCode {
    let mut trials = Vec::new();
    if let Err(reason) = Compiler::Llvm.check(Arch::Gfx942) {
        let skip = move || Ok(Completion::ignored_with(reason.to_string()));
        trials.push(Trial::ignorable_test("every_case", skip));
    } else {
        for case in cases() {
            for arch in Arch::ALL.into_iter().filter(|arch| arch.is_amd()) {
                if shares(case, arch).is_empty() {
                    continue;
                }
                let name = format!("{arch}::{}", case.name);
                trials.push(Trial::ignorable_test(name, move || run(case, arch)));
            }
        }
    }
    let status = libtest_mimic::run(&Arguments::from_args(), trials).exit_code();
    let compiled = COMPILED.lock().expect("no trial panics with the lock");
    for compiler in Compiler::ALL {
        let count = compiled.iter().filter(|it| it.1 == compiler).count();
        eprintln!("{count} kernels went through {compiler}");
    }
    status
}

fn run(case: Case, arch: Arch) -> Result<Completion, Failed> {
    let emulator = Emulator::new(arch).without_checker().keeping_launches();
    let outcome = (case.run)(&emulator.client());
    let outcome = outcome.map_err(|error| format!("it failed on the emulator: {error:#}"))?;
    let launches = match (outcome, stand_in(case)) {
        (Outcome::Passed, _) => emulator.take_launches(),
        (Outcome::Skipped(_), Some(work)) => record(arch, work)?,
        (Outcome::Skipped(reason), None) if reason.contains("GPU") => {
            return Err("only a GPU runs it, so `stand_in` must have its launches".into());
        }
        (Outcome::Skipped(reason), None) => return Ok(Completion::ignored_with(reason)),
    };
    let result = compile(case, arch, &launches);
    let message = result.as_ref().err().map(|error| format!("{error:#}"));
    let lacks = |(file, _): &&(&str, &str)| message.as_ref().is_some_and(|it| it.contains(file));
    match NOT_INSTALLED.iter().find(lacks) {
        Some((_, reason)) => Ok(Completion::ignored_with(*reason)),
        None => common::completion(result),
    }
}

/// The launches of a case that needs huge buffers or a model's file, on tensors with no contents.
fn stand_in(case: Case) -> Option<fn(&Client) -> Result<()>> {
    Some(match case.name {
        "a_span_of_4300800000_elements_reaches_its_last_row" => |client| {
            let (rows, columns) = (8_400_000, 512);
            let overlapping = Descriptor::new(&[rows, columns], &[1, 1])?;
            let source = TensorView::new(&client.empty(rows + columns), E4m3, overlapping)?;
            let plain = placeholder(client, E4m3, &[rows, columns])?;
            let transposed = placeholder(client, E4m3, &[columns, rows])?;
            convert(client, &source, &plain, Overflow::Saturate)?;
            Ok(convert(
                client,
                &plain.transpose()?,
                &transposed,
                Overflow::Saturate,
            )?)
        },
        "gemm_computes_the_first_gate_of_smollm2" => |client| {
            let [a, b, d] =
                [[77, 576], [1536, 576], [77, 1536]].map(|it| placeholder(client, Bf16, &it));
            let epilogue = EpilogueSpec::new(Output::new(&d?)).activation(Activation::Silu);
            Ok(Gemm::new(&a?, &b?.transpose()?).launch(client, &epilogue)?)
        },
        _ => return None,
    })
}

fn compile(case: Case, arch: Arch, launches: &[Launch]) -> Result<()> {
    for (compiler, share) in shares(case, arch) {
        let mut functions = HashMap::<_, HashSet<_>>::new();
        for launch in launches {
            let name = launch.kernel.name();
            let kernels = functions.entry(name).or_default();
            kernels.insert(launch.kernel.id());
            let wanted = !matches!(share, Share::First(most) if kernels.len() > most);
            let key = (arch, compiler, launch.kernel.id());
            if wanted
                && COMPILED
                    .lock()
                    .expect("no trial panics with the lock")
                    .insert(key)
            {
                compile_one(compiler, launch)
                    .with_context(|| format!("{name} through {compiler}"))?;
            }
        }
    }
    Ok(())
}

fn compile_one(compiler: Compiler, launch: &Launch) -> Result<()> {
    let object = compiler.compile(launch)?;
    let report = object.lds();
    if report.workgroups_per_cu == Some(0) {
        bail!("it cannot launch: {report:#?}");
    }
    common::has_no_unsafe_instruction(&object.disassemble()?)
}
