//! The GEMM's main loop on a large product: the instructions that it runs besides its MMAs.

#[path = "../../../kernels/examples/own_gemm/kernel.rs"]
mod manual;

use anyhow::{Context, Result, ensure};
use libtest_mimic::Trial;
use wavetile::{
    Arch::{self, Gfx942, Gfx950, Gfx1151, Gfx1201},
    EpilogueSpec,
    Format::{self, Bf16, E4m3, E4m3Fnuz},
    Output,
};
use wavetile_inspect::{
    compile::{Compiler, Kind, placeholder, record},
    main_loop::{Loop, Report},
};
use wavetile_kernels::Gemm;

use crate::common::completion;

/// A chip, its operand format, a number of matrix instructions, and three limits per that number:
/// other vector ALU instructions, global loads and 16-byte LDS accesses. The last two limits are
/// Triton 3.9's counts.
type Row = (Arch, Format, usize, [usize; 3]);

const ROWS: [Row; 6] = [
    (Gfx942, Bf16, 128, [8, 8, 32]),
    (Gfx942, E4m3Fnuz, 128, [4, 8, 32]),
    (Gfx950, Bf16, 64, [13, 8, 32]),
    (Gfx950, E4m3, 32, [6, 8, 32]),
    (Gfx1201, Bf16, 32, [8, 8, 24]),
    (Gfx1151, Bf16, 32, [6, 8, 56]),
];

/// A name, M, N and K, and whether the kernel is the manual's. The ragged K ends inside a vector.
const PROBLEMS: [(&str, [usize; 3], bool); 3] = [
    ("ready", [8192; 3], false),
    ("of_the_manual", [8192; 3], true),
    ("ragged", [8001, 8016, 8203], false),
];

pub fn trials() -> Vec<Trial> {
    let mut trials = Vec::new();
    for row @ (arch, format, ..) in ROWS {
        for (name, shape, is_manual) in PROBLEMS {
            trials.extend(Compiler::of_each_back_end(arch).map(|compiler| {
                let name = format!("main_loop_{name}_{format}::{arch}::{compiler}");
                Trial::ignorable_test(name, move || {
                    completion(check(row, shape, is_manual, compiler))
                })
            }));
        }
    }
    trials
}

fn check(row: Row, [m, n, k]: [usize; 3], is_manual: bool, compiler: Compiler) -> Result<()> {
    let (arch, format, ..) = row;
    let launches = record(arch, |client| {
        let rows =
            |count| placeholder(client, format, &[count, k.next_multiple_of(16)])?.slice(1, 0..k);
        let (a, b) = (rows(m)?, rows(n)?.transpose()?);
        let spec = EpilogueSpec::new(Output::new(&placeholder(client, Bf16, &[m, n])?));
        match is_manual {
            true => manual::multiply(client, &a, &b, &spec),
            false => Gemm::new(&a, &b).launch(client, &spec),
        }
    })?;
    let report = Report::of_launch(&launches[0], &compiler.compile(&launches[0])?)?;
    check_report(row, &report).with_context(|| report.to_string())
}

fn check_report((arch, _, products, most): Row, report: &Report) -> Result<()> {
    let main = report.main_loop().context("it has no loop")?;
    let in_lds = [Kind::LdsRead, Kind::LdsWrite, Kind::DirectLoad];
    let found = [
        main.count(Kind::VectorAlu),
        main.count(Kind::GlobalLoad) + main.count(Kind::DirectLoad),
        in_lds.map(|kind| main.bytes(kind)).iter().sum::<usize>() / 16,
    ];
    let is_within = |i: usize| found[i] * products <= most[i] * main.count(Kind::Matrix);
    ensure!(
        (0..3).all(is_within),
        "it has {found:?}, and may have {most:?} for {products}"
    );
    ensure!(
        main.of_kind(Kind::Matrix)
            .all(|it| it.name().contains("_16x16x"))
    );
    ensure!(report.kernel.scratch == 0, "it spills");
    let ways = report.model.as_ref().ok().and_then(|it| it.ways_in_loops());
    ensure!(ways == Some(1), "it has bank conflicts");
    let is_whole = report.model.as_ref().is_ok_and(|it| it.finished);
    ensure!(is_whole, "its first tile is not modelled to the end");
    if arch == Gfx950 {
        ensure!(main.count(Kind::GlobalLoad) + main.waits_for_all_loads() == 0);
    }
    ensure!(
        longest_batch_of_loads(main) <= 3,
        "its loads are not among its products"
    );
    Ok(())
}

/// The longest run of global loads with no matrix instruction between them.
fn longest_batch_of_loads(main: &Loop) -> usize {
    let stretches = main.instructions.split(|it| it.kind() == Kind::Matrix);
    let loads = stretches.map(|stretch| {
        let kinds = stretch.iter().map(|it| it.kind());
        kinds
            .filter(|it| matches!(it, Kind::GlobalLoad | Kind::DirectLoad))
            .count()
    });
    loads.max().unwrap_or(0)
}
