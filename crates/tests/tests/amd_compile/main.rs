//! Compiles kernels for AMD's targets with real compilers, and reads the result. A test is named
//! `KERNEL::TARGET::COMPILER`. One chip of each family takes every kernel, and the others take a few.
//!
//! Each kernel goes through the LLVM back end (with the `hip` feature) and, as HIP source, through
//! hipRTC or clang. What is not installed is skipped, or fails if `WAVETILE_NO_SKIP` is set.
//!
//! The trials take minutes, so a plain `cargo test` skips them all.

mod attention;
mod buffers;
mod chains;
mod common;
mod convert;
mod every_instruction;
mod four_bits;
mod gemm;
mod in_place;
mod instructions;
mod lanes;
mod main_loops;
mod operands;
mod quantize;
mod rounding;
mod rows;
mod shuffle;
#[path = "../support/slow.rs"]
mod slow;
mod tilings;
mod windows;

use std::{process::ExitCode, sync::Arc};

use anyhow::{Context, Result, ensure};
use cubecl::client::Client;
use libtest_mimic::{Arguments, Completion, Trial};
use wavetile::Arch;
use wavetile_inspect::compile::{Compiler, Disassembly, record};

/// The chips of a family differ in their registers, and in the hardware bugs that the compiler works
/// around.
const FOR_EVERY_CHIP: [&str; 3] = [
    "every_instruction",
    "bf16_to_e4m3",
    "gemm_bf16_with_bias_gelu_and_fp8_blocks",
];

fn kernels() -> Vec<Kernel> {
    let mut kernels = Vec::new();
    kernels.extend(attention::kernels());
    kernels.extend(buffers::kernels());
    kernels.extend(convert::kernels());
    kernels.push(in_place::kernel());
    kernels.push(instructions::kernel());
    kernels.extend(gemm::kernels());
    kernels.extend(four_bits::kernels());
    kernels.extend(chains::kernels());
    kernels.push(lanes::kernel());
    kernels.extend(operands::kernels());
    kernels.extend(shuffle::kernels());
    kernels.extend(quantize::kernels());
    kernels.extend(rounding::kernels());
    kernels.extend(rows::kernels());
    kernels.extend(windows::kernels());
    kernels
}

type Launcher = dyn Fn(&Client) -> Result<()> + Send + Sync;
type Expectation = dyn Fn(Arch, &Disassembly) -> Result<()> + Send + Sync;

/// A set of launches to check. Each of their kernels must compile at the target's wave size, use no
/// scratch memory, and fit on a CU. It must also write a result, and round to f16 in a separate
/// instruction.
struct Kernel {
    name: String,
    launch: Box<Launcher>,
    expect: Box<Expectation>,
    /// Whether to check these launches on a given target.
    suits: Box<dyn Fn(Arch) -> bool + Send + Sync>,
}

impl Kernel {
    fn new(name: &str, launch: impl Fn(&Client) -> Result<()> + Send + Sync + 'static) -> Self {
        Kernel {
            name: name.to_owned(),
            launch: Box::new(launch),
            expect: Box::new(|_, _| Ok(())),
            suits: Box::new(|_| true),
        }
    }

    fn only_on(self, arch: Arch) -> Self {
        self.only_where(move |it| it == arch)
    }

    fn only_where(mut self, suits: impl Fn(Arch) -> bool + Send + Sync + 'static) -> Self {
        self.suits = Box::new(suits);
        self
    }

    /// Adds a check on the compiled instructions.
    fn expecting(
        mut self,
        expect: impl Fn(Arch, &Disassembly) -> Result<()> + Send + Sync + 'static,
    ) -> Self {
        self.expect = Box::new(expect);
        self
    }

    fn check(&self, arch: Arch, compiler: Compiler) -> Result<()> {
        let launches = record(arch, &self.launch)?;
        ensure!(!launches.is_empty(), "nothing was launched");
        for launch in &launches {
            let object = compiler.compile(launch)?;
            let (report, code) = (object.lds(), object.disassemble()?);
            let wave_size = if arch.to_string().starts_with("gfx9") {
                64
            } else {
                32
            };
            ensure!(
                report.target == arch.to_string(),
                "wrong target: {report:#?}"
            );
            ensure!(
                report.wave_size == wave_size,
                "wrong wave size: {report:#?}"
            );
            ensure!(report.scratch == 0, "it uses scratch memory: {report:#?}");
            ensure!(
                report.workgroups_per_cu > Some(0),
                "it cannot launch: {report:#?}"
            );
            let writes = code.global_stores().len() + code.count("global_atomic");
            ensure!(writes > 0, "{code}{} writes nothing", report.kernel);
            common::has_no_unsafe_instruction(&code)
                .and_then(|()| (self.expect)(arch, &code))
                .with_context(|| format!("{code}in {}", report.kernel))?;
        }
        Ok(())
    }
}

fn main() -> ExitCode {
    let mut trials = main_loops::trials();
    trials.extend(tilings::trials());
    for kernel in kernels().into_iter().map(Arc::new) {
        let is_for_every_chip = FOR_EVERY_CHIP.contains(&&*kernel.name);
        let takes = |&arch: &Arch| {
            let has_turn = is_for_every_chip || arch == arch.family().example();
            arch.is_amd() && has_turn && (kernel.suits)(arch)
        };
        for arch in Arch::ALL.into_iter().filter(takes) {
            for compiler in Compiler::of_each_back_end(arch) {
                trials.push(trial(Arc::clone(&kernel), arch, compiler));
            }
        }
    }
    if let Err(reason) = Compiler::Llvm.check(Arch::Gfx942) {
        let skip = move || Ok(Completion::ignored_with(reason.to_string()));
        trials.push(Trial::ignorable_test("every_kernel::llvm", skip));
    }
    let arguments = Arguments::from_args();
    let on_request = |trial| slow::only_on_request(trial, &arguments);
    libtest_mimic::run(&arguments, trials.into_iter().map(on_request).collect()).exit_code()
}

fn trial(kernel: Arc<Kernel>, arch: Arch, compiler: Compiler) -> Trial {
    Trial::ignorable_test(format!("{}::{arch}::{compiler}", kernel.name), move || {
        common::completion(kernel.check(arch, compiler))
    })
}
