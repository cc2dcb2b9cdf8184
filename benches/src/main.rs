//! The benchmarks. The same binary holds the command line and the device suite, so that one file
//! is all that a GPU machine needs.

mod attention;
mod convert;
#[cfg(feature = "cubek")]
mod cubek;
mod emulator;
mod four_bits;
mod gemm;
mod grouped;
mod host;
mod indexed;
mod instructions;
mod lds;
mod main_loops;
mod matrices;
mod planted;
mod quantize;
mod report;
mod rows;
mod solver;
mod sweep;
mod timing;
mod turns;
mod windows;

use std::{
    env,
    ffi::OsString,
    path::PathBuf,
    process::{self, ExitCode},
};

use anyhow::Result;
use clap::{Parser, Subcommand};

use timing::Bench;

#[derive(Parser)]
#[command(name = "wavetile-bench", about = "Benchmarks of wavetile")]
struct Arguments {
    #[command(flatten)]
    options: timing::Options,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Runs the `wavetile` command line.
    Cli {
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        arguments: Vec<OsString>,
    },
    /// Casts and transposes of an aligned and of an odd shape.
    Convert {
        /// Also times other tilings.
        #[arg(long)]
        tune: bool,
    },
    /// Quantisations and their inverses.
    Quantize {
        /// Uses random shapes and layouts from this seed, which were not used for tuning.
        #[arg(long)]
        seed: Option<u64>,
        /// The number of random cases.
        #[arg(long, default_value_t = 18, requires = "seed")]
        cases: usize,
    },
    /// The softmax and RMSNorm examples.
    Rows {
        /// Also times other numbers of waves, and other vector widths.
        #[arg(long)]
        tune: bool,
    },
    /// `Attention` and the attention example, on whole sequences and on a paged cache.
    Attention(attention::Arguments),
    /// Gathers and scatters of rows, and the RoPE example.
    Indexed,
    /// Window kernels beside the same kernels indexed by hand.
    Windows,
    /// Conversions of random shapes, layouts and types.
    Sweep {
        #[arg(long)]
        seed: u64,
        #[arg(long, default_value_t = 48)]
        cases: usize,
        /// Also times other tilings.
        #[arg(long)]
        tune: bool,
    },
    /// The GEMM's time or error, compared with its peers.
    Gemm(gemm::Arguments),
    /// One of the processes that `gemm` starts.
    #[command(hide = true)]
    GemmWorker,
    /// The grouped GEMMs of a mixture of experts.
    Grouped(grouped::Arguments),
    /// Conversions, GEMMs and expert layers on four-bit weights, compared with their peers.
    FourBits(four_bits::Arguments),
    /// CK Tile's CShuffle microbenchmarks: LDS stores and loads in its layout and in ours.
    Lds(lds::Arguments),
    /// The time that the LDS layout solver takes on the host.
    Solver,
    /// cubek's matmul, as a peer of the largest GEMM.
    #[cfg(feature = "cubek")]
    Cubek,
    /// Host overhead: the time of one call among many.
    Host,
    /// The time of each ready kernel's first call, which compiles it or reads it from the cache.
    FirstCalls,
    /// Counts the vector ALU instructions of kernels for AMD's targets. It needs no GPU.
    Instructions,
    /// Counts the instructions of the GEMM's main loop on AMD, beside Triton's. It needs no GPU.
    MainLoops(main_loops::Arguments),
    /// The emulator's speed and memory, with the checker off and on.
    Emulator,
    /// The emulator's time to quantise many small matrices, beside one large one.
    Matrices,
    /// Launches one kernel of the checker's tests, for a GPU's own race detector to judge.
    Planted { name: planted::Planted },
    /// Ranks a results file against its peers and its copies.
    Report {
        file: PathBuf,
        /// Also draws the ranking as a chart.
        #[arg(long)]
        svg: Option<PathBuf>,
    },
}

fn main() -> Result<ExitCode> {
    let Arguments { options, command } = Arguments::parse();
    let starts_its_own = matches!(command, Command::Gemm(_));
    if options.processes.get() > 1 && options.share.is_none() && !starts_its_own {
        return in_processes(options.processes.get());
    }
    let bench = || Bench::open(&options);
    match command {
        Command::Cli { arguments } => {
            return Ok(wavetile_cli::run(
                ["wavetile".into()].into_iter().chain(arguments),
            ));
        }
        Command::Convert { tune } => convert::run(&bench()?, tune),
        Command::Quantize { seed, cases } => quantize::run(&bench()?, seed, cases),
        Command::Rows { tune } => rows::run(&bench()?, tune),
        Command::Attention(arguments) => attention::run(&bench()?, &arguments),
        Command::Indexed => indexed::run(&bench()?),
        Command::Windows => windows::run(&bench()?),
        Command::Sweep { seed, cases, tune } => sweep::run(&bench()?, seed, cases, tune),
        Command::Gemm(arguments) => gemm::run(&options, &arguments),
        Command::GemmWorker => gemm::ours::serve(&bench()?),
        Command::Grouped(arguments) => grouped::run(&bench()?, &arguments),
        Command::FourBits(arguments) => four_bits::run(&bench()?, &arguments),
        Command::Lds(arguments) => lds::run(&bench()?, &arguments),
        Command::Solver => solver::run(),
        #[cfg(feature = "cubek")]
        Command::Cubek => cubek::run(&bench()?),
        Command::Host => host::run(&bench()?),
        Command::FirstCalls => host::first_calls(&bench()?),
        Command::Instructions => instructions::run(&options),
        Command::MainLoops(arguments) => main_loops::run(&options, &arguments),
        Command::Emulator => emulator::run(&options),
        Command::Matrices => matrices::run(&options),
        Command::Planted { name } => planted::run(options.device, name),
        Command::Report { file, svg } => report::run(&file, &options, svg.as_deref()),
    }?;
    Ok(ExitCode::SUCCESS)
}

/// Runs this command in `count` parallel processes, each of which takes a part of the jobs.
fn in_processes(count: usize) -> Result<ExitCode> {
    let start = |share| {
        let mut process = process::Command::new(env::current_exe()?);
        process
            .args(env::args_os().skip(1))
            .arg(format!("--share={share}"))
            .spawn()
    };
    let mut status = ExitCode::SUCCESS;
    for mut process in (0..count).map(start).collect::<Result<Vec<_>, _>>()? {
        if !process.wait()?.success() {
            status = ExitCode::FAILURE;
        }
    }
    Ok(status)
}
