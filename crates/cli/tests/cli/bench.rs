//! `bench` reports every job, and gives no figure for a kernel that did not run.

use wavetile::Arch;
use wavetile_emu::Emulator;
use wavetile_suite::{
    Device,
    bench::{Size, is_refusal, jobs},
};

use crate::program::{Folder, assert_mentions};

/// The cells of each row of the report's table, without its header.
fn rows(report: &str) -> Vec<Vec<&str>> {
    let lines = report.lines().skip_while(|it| !it.starts_with("job "));
    let lines = Vec::from_iter(lines.take_while(|it| !it.is_empty()));
    let is_aligned = lines.iter().all(|it| it.len() == lines[0].len());
    assert!(is_aligned, "{report}");
    let cells = lines[1..].iter().map(|it| it.split("  ").map(str::trim));
    Vec::from_iter(cells.map(|row| row.filter(|it| !it.is_empty()).collect()))
}

#[test]
fn the_report_has_a_header_and_figures_for_every_family() {
    let report = Folder::new().run("bench --device emu:gfx942", 0).out;
    assert_mentions(
        &report,
        &[
            env!("CARGO_PKG_VERSION"),
            "emu:gfx942: emulated on the CPU, wave size 64, 65536 bytes of LDS",
            ", runtime ",
            "They mean nothing for the chip.",
        ],
    );
    let rows = rows(&report);
    // For each job: whether it reports GB/s, and whether it reports TFLOP/s.
    let expected = [
        ("convert bf16 to e4m3fnuz", true, false),
        ("transpose e4m3fnuz", true, false),
        ("transpose bf16", true, false),
        ("quantise to e4m3fnuz per row", true, false),
        ("quantise to e4m3fnuz 1x128", true, false),
        ("quantise to mxfp4", true, false),
        ("dequantise e4m3fnuz 1x128", true, false),
        ("gemm bf16", false, true),
        ("gemm e4m3fnuz", false, true),
        ("gemm on e4m3fnuz weights", true, true),
        ("gemm on mxfp4 weights", true, true),
        ("grouped gemm bf16, gated", true, true),
        ("attention bf16, causal", false, true),
        ("attention e4m3fnuz, decode", true, true),
    ];
    let found = (rows.iter()).map(|row| (row[0], row[4].ends_with('%'), row[5] != "-"));
    assert_eq!(Vec::from_iter(found), expected, "{report}");

    // The conversion reads two bytes and writes one for each element.
    assert_eq!(rows[0][1], "32 x 256");
    let [microseconds, bandwidth] = [2, 3].map(|it| rows[0][it].parse::<f64>().unwrap());
    let exact = 3.0 * 32.0 * 256.0 / microseconds / 1e3;
    assert!((bandwidth - exact).abs() < 0.02 * exact + 1e-5, "{report}");
}

#[test]
fn a_filter_keeps_some_jobs_and_one_that_keeps_none_lists_them() {
    let folder = Folder::new();
    let report = folder.run("bench --device emu:gfx1201 --filter convert", 0);
    let names = Vec::from_iter(rows(&report.out).iter().map(|row| row[0]));
    assert_eq!(names, ["convert bf16 to e4m3"]);
    let refused = folder.run("bench --device emu:gfx1201 --filter fft", 1);
    assert_mentions(&refused.err, &["no job has `fft`", "gemm bf16"]);
}

#[test]
fn with_no_gpu_it_does_not_fall_back_to_an_emulator() {
    if !Device::gpus().is_empty() {
        return println!("skipped: this machine has a GPU");
    }
    let printed = Folder::new().run("bench", 1);
    assert_mentions(&printed.err, &["finds no GPU", "--device emu:gfx942"]);
    assert_eq!(printed.out, "");
}

#[test]
fn a_job_fails_if_its_kernels_do_not_run() {
    let emulator = Emulator::new(Arch::Gfx1201).recording();
    let client = emulator.client();
    for mut job in jobs(&client, Size::Tiny).unwrap() {
        let error = job.measure(&client).expect_err(job.name());
        assert!(!is_refusal(&error), "{}: {error:#}", job.name());
        assert_mentions(&format!("{error:#}"), &["WRONG RESULT"]);
    }
}

/// Plans every job as if `emulator` were a real GPU, and returns the shapes that were chosen.
fn planned_shapes(emulator: Emulator) -> Vec<String> {
    let (client, mut shapes) = (emulator.client(), Vec::new());
    for job in jobs(&client, Size::Full).unwrap() {
        if let Err(error) = job.launch(&client) {
            panic!("{} on {}: {error:#}", job.name(), emulator.arch());
        }
        assert!(emulator.take_reports().is_empty(), "{}", job.name());
        shapes.push(job.shape());
    }
    shapes
}

#[test]
fn large_gpus_take_every_job_at_the_size_in_the_readme() {
    use Arch::*;
    for arch in [Sm90, Gfx942, Gfx950, Gfx1100, Gfx1201] {
        let shapes = planned_shapes(Emulator::new(arch).recording());
        let expected = [
            "16384 x 7168",
            "8191 x 4099",
            "8192 x 8192 x 8192",
            "16 x 14336 x 4096",
            "8192 x 1536 x 2048, 128 experts",
            "2 x 32/8 x 8192/8192 x 128",
            "64 x 32/8 x 1/4096 x 128",
        ];
        assert_mentions(&shapes.join("\n"), &expected);
    }
}

#[test]
fn jobs_shrink_for_little_memory_and_for_few_compute_units() {
    // The RX 7600 has 8 GiB, and four sets of all 128 experts are more than a third of that.
    let shapes = planned_shapes(Emulator::new(Arch::Gfx1102).recording());
    let expected = ["16384 x 7168", "4096 x 1536 x 2048, 64 experts"];
    assert_mentions(&shapes.join("\n"), &expected);

    let shapes = planned_shapes(Emulator::new(Arch::Gfx1100).compute_units(1).recording());
    // A shape is halved until one launch takes less than 20 ms, here at 2 TFLOP/s.
    let expected = ["4096 x 2048 x 2048", "1 x 32/8 x 2048/2048 x 128"];
    assert_mentions(&shapes.join("\n"), &expected);
}
