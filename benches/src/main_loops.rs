//! Compares the GEMM's main loop on AMD's chips with Triton's. The kernels are only compiled, and the
//! same code counts the instructions of both. Nothing runs on a GPU.

use std::{fs, path::PathBuf};

use anyhow::{Context, Result, bail, ensure};
use cubecl::client::Client;
use wavetile::{
    Arch, EpilogueSpec,
    Format::{self, Bf16, E4m3, E4m3Fnuz},
    Output,
};
use wavetile_inspect::{
    compile::{Compiler, Kind, Launch, placeholder, record},
    main_loop::{Loop, Report},
};
use wavetile_kernels::Gemm;

use crate::{gemm::ours::manual, timing::Options};

const SIDE: usize = 8192;

#[derive(clap::Args)]
pub struct Arguments {
    /// The folder of code objects that benches/peers/main_loops_triton.py wrote.
    #[arg(long, value_name = "FOLDER")]
    triton: Option<PathBuf>,
    /// Also prints the whole report of each kernel.
    #[arg(long)]
    full: bool,
}

struct Row {
    arch: Arch,
    operands: Format,
    /// The matrix instruction that is counted.
    instruction: &'static str,
    /// The limit on other vector ALU instructions, as a ratio: `[vector ALU, matrix]` instructions.
    target: [usize; 2],
    /// Whether the loop may wait for all outstanding global loads.
    may_drain: bool,
}

#[rustfmt::skip]
const ROWS: [Row; 6] = {
    const fn row(
        arch: Arch, operands: Format, instruction: &'static str, target: [usize; 2], may_drain: bool,
    ) -> Row {
        Row { arch, operands, instruction, target, may_drain }
    }
    [
        row(Arch::Gfx942,  Bf16,     "v_mfma_f32_16x16x16_bf16",    [8, 128], true),
        row(Arch::Gfx942,  E4m3Fnuz, "v_mfma_f32_16x16x32_fp8_fp8", [4, 128], true),
        row(Arch::Gfx950,  Bf16,     "v_mfma_f32_16x16x32_bf16",    [13, 64], false),
        row(Arch::Gfx950,  E4m3,     "v_mfma_f32_16x16x128_f8f6f4", [6, 32],  false),
        row(Arch::Gfx1201, Bf16,     "v_wmma_f32_16x16x16_bf16",    [8, 32],  true),
        row(Arch::Gfx1151, Bf16,     "v_wmma_f32_16x16x16_bf16",    [6, 32],  true),
    ]
};

/// A loop's costs per matrix instruction.
#[derive(Clone, Copy)]
struct Rates {
    vector_alu: f64,
    global_loads: f64,
    /// Bytes for each lane. A direct load writes LDS too.
    lds_bytes: f64,
}

impl Rates {
    fn of(main: &Loop) -> Self {
        let each = |amount: usize| amount as f64 / main.count(Kind::Matrix) as f64;
        let in_lds = [Kind::LdsRead, Kind::LdsWrite, Kind::DirectLoad];
        Rates {
            vector_alu: each(main.count(Kind::VectorAlu)),
            global_loads: each(main.count(Kind::GlobalLoad) + main.count(Kind::DirectLoad)),
            lds_bytes: each(in_lds.map(|kind| main.bytes(kind)).iter().sum()),
        }
    }
}

fn main_loop(report: &Report) -> Result<&Loop> {
    report.main_loop().context("the GEMM has no loop")
}

fn spills(report: &Report) -> usize {
    report.kernel.spilled_vgprs + report.kernel.spilled_sgprs
}

/// The worst conflict in the kernel's loops, if the model covers all of the main loop.
fn ways(report: &Report) -> Option<usize> {
    let ways = report.model.as_ref().ok()?.ways_in_loops();
    ways.filter(|_| report.unmodelled().is_empty())
}

impl Row {
    fn launch(&self, client: &Client, is_manual: bool) -> Result<()> {
        let formats = [self.operands, self.operands, Bf16];
        let [a, b, result] = formats.map(|format| placeholder(client, format, &[SIDE; 2]));
        let (a, b, spec) = (
            a?,
            b?.transpose()?,
            EpilogueSpec::new(Output::new(&result?)),
        );
        Ok(match is_manual {
            true => manual::multiply(client, &a, &b, &spec),
            false => Gemm::new(&a, &b).launch(client, &spec),
        }?)
    }

    fn compile(&self, compiler: Compiler, is_manual: bool) -> Result<Report> {
        let launches = record(self.arch, |client| self.launch(client, is_manual))?;
        let Ok([launch]) = <[Launch; 1]>::try_from(launches) else {
            bail!("only a single launch can be counted");
        };
        Ok(Report::of_launch(&launch, &compiler.compile(&launch)?)?)
    }

    /// The targets that one of our kernels misses. The targets for loads and LDS bytes are the
    /// `peer`'s figures, and are skipped if there is no peer.
    fn misses(&self, report: &Report, peer: Option<Rates>) -> Result<String> {
        let (main, [most, matrix]) = (main_loop(report)?, self.target);
        let (rates, mut names) = (Rates::of(main), main.of_kind(Kind::Matrix));
        let aims = [
            ("instruction", names.any(|it| it.name() != self.instruction)),
            (
                "VALU",
                main.count(Kind::VectorAlu) * matrix > most * main.count(Kind::Matrix),
            ),
            (
                "loads",
                peer.is_some_and(|it| rates.global_loads > it.global_loads),
            ),
            (
                "LDS bytes",
                peer.is_some_and(|it| rates.lds_bytes > it.lds_bytes),
            ),
            ("spills", spills(report) + report.kernel.scratch > 0),
            ("conflicts", ways(report) != Some(1)),
            (
                "full waits",
                !self.may_drain && main.waits_for_all_loads() > 0,
            ),
        ];
        let missed = aims.iter().filter(|(_, is_missed)| *is_missed);
        Ok(match Vec::from_iter(missed.map(|(name, _)| *name)) {
            none if none.is_empty() => "none".to_owned(),
            names => names.join(", "),
        })
    }

    fn print(&self, options: &Options, arguments: &Arguments) -> Result<bool> {
        let Row { arch, operands, .. } = self;
        let mut jobs = Vec::new();
        for compiler in [Compiler::Clang, Compiler::Llvm, Compiler::HipRtc] {
            jobs.extend([(compiler, "ready"), (compiler, "manual")]);
        }
        jobs.retain(|(compiler, who)| {
            options.wants(&format!("{arch} {operands} {compiler} {who}"))
        });
        if jobs.is_empty() {
            return Ok(false);
        }
        let [most, matrix] = self.target;
        println!(
            "{arch} {operands}: the target is {most} / {matrix} = {:.3} VALU for each {}",
            most as f64 / matrix as f64,
            self.instruction
        );
        println!("{HEADER}");
        let print = |name: &str, report: &Report, misses: &str| {
            println!("  {name:14}{}  {misses}", figures(report)?);
            if arguments.full {
                println!("\n{report}");
            }
            anyhow::Ok(())
        };
        let mut peer = None;
        if let Some(folder) = &arguments.triton {
            let path = folder.join(format!("{arch}-{operands}.hsaco"));
            let bytes = fs::read(&path).with_context(|| path.display().to_string())?;
            let report = Report::of_code_object(&bytes)?;
            peer = Some(Rates::of(main_loop(&report)?));
            print("Triton", &report, "")?;
        }
        for (compiler, who) in jobs {
            let name = format!("{compiler} {who}");
            match compiler.check(*arch) {
                Err(reason) => println!("  {name:14}not compiled: {reason}"),
                Ok(()) => {
                    let report = self
                        .compile(compiler, who == "manual")
                        .context(name.clone())?;
                    print(&name, &report, &self.misses(&report, peer)?)?;
                }
            }
        }
        println!();
        Ok(true)
    }
}

const HEADER: &str = "  kernel        VALU / matrix   each   loads  LDS bytes  VGPRs  spills  \
                      conflicts  waits  full  misses";

fn figures(report: &Report) -> Result<String> {
    let main = main_loop(report)?;
    let Rates {
        vector_alu,
        global_loads,
        lds_bytes,
    } = Rates::of(main);
    let conflicts = match ways(report) {
        None => "-".to_owned(),
        Some(1) => "none".to_owned(),
        Some(ways) => format!("{ways}-way"),
    };
    Ok(format!(
        "{:4} / {:<6} {vector_alu:6.3} {global_loads:7.4} {lds_bytes:10.2} {:6} {:7} {conflicts:>10} {:6} {:5}",
        main.count(Kind::VectorAlu),
        main.count(Kind::Matrix),
        report.kernel.vgprs,
        spills(report),
        main.count(Kind::Wait),
        main.waits_for_all_loads(),
    ))
}

pub fn run(options: &Options, arguments: &Arguments) -> Result<()> {
    let mut printed = false;
    for row in &ROWS {
        printed |= row.print(options, arguments)?;
    }
    ensure!(
        printed,
        "the filter matches no job; a job's name is like `gfx942 bf16 clang ready`"
    );
    println!(
        "Compiled for {SIDE} cubed. Global loads and a lane's LDS bytes are for each matrix instruction.\n\
         A full wait lasts until no global load is outstanding. Conflicts are modelled; - means not modelled."
    );
    if arguments.triton.is_none() {
        println!("Without --triton, the loads and the LDS bytes were not judged.");
    }
    Ok(())
}
