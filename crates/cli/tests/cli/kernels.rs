//! `check` and `compile` report on the device and the target that were asked for.

use std::io::Write;

use wavetile::Arch;
use wavetile_inspect::compile::Compiler;

use crate::program::{Folder, assert_mentions};

#[test]
fn check_runs_on_both_wave_sizes_and_prints_the_result_of_each() {
    let case = wavetile_suite::cases()
        .into_iter()
        .find(|case| case.quick)
        .unwrap();
    let report = Folder::new()
        .run(&format!("check --filter {}", case.name), 0)
        .out;
    let rows: Vec<Vec<_>> = report
        .lines()
        .map(|line| line.split_whitespace().collect())
        .collect();
    for start in [["emu:gfx1201", "32"], ["emu:gfx942", "64"]] {
        let is_summary = |row: &Vec<_>| row.starts_with(&start) && row.ends_with(&["0", "ok"]);
        assert!(rows.iter().any(is_summary), "{report}");
    }
}

#[test]
fn check_runs_each_case_once_however_many_processes_share_them() {
    let folder = Folder::new();
    let cases_of = |jobs| {
        let line = format!("check --device emu:gfx942 --filter is_refused --jobs {jobs}");
        let report = folder.run(&line, 0).out;
        // Each line ends with the case's run time in parentheses, which varies between runs.
        let lines = report
            .lines()
            .map(|line| line.split(" (").next().unwrap().to_owned());
        let mut lines = Vec::from_iter(lines);
        lines.sort();
        lines
    };
    let alone = cases_of(1);
    assert!(
        alone.iter().filter(|line| line.ends_with("... ok")).count() > 3,
        "{alone:?}"
    );
    assert_eq!(cases_of(3), alone);
}

#[test]
fn check_fails_on_an_absent_device_or_a_filter_that_matches_nothing() {
    let folder = Folder::new();
    let printed = folder.run("check --device emu:sm_90 --as sm_80", 1);
    assert_mentions(&printed.err, &["emu:sm_90", "cannot run as sm_80"]);
    folder.run("check --as sm_80", 2);
    let printed = folder.run("check --device cuda:99", 1);
    assert_mentions(&printed.err, &["cuda:99"]);
    assert!(!printed.out.contains("emu:"), "{}", printed.out);
    assert_mentions(
        &folder.run("check --filter no-such-case", 1).err,
        &["no-such-case"],
    );
}

#[test]
fn source_needs_no_compiler_and_uses_the_targets_own_convert() {
    let folder = Folder::new();
    for (options, wave_size, instruction) in [
        (
            "--to e4m3fnuz --target gfx942 --emit hip",
            64,
            "__builtin_amdgcn_cvt_pk_fp8_f32",
        ),
        (
            "--to e5m2 --target gfx1250 --emit hip",
            32,
            "__builtin_amdgcn_cvt_pk_bf8_f32",
        ),
        (
            "--to f16 --target sm_80 --emit cuda",
            32,
            "cvt.rn.f16x2.f32",
        ),
        (
            "--to e4m3 --target sm_90 --emit cuda",
            32,
            "cvt.rn.satfinite.e4m3x2",
        ),
    ] {
        let needs = folder
            .run(&format!("compile convert --from bf16 {options} -o k"), 0)
            .out;
        let wave_size = format!("wave size {wave_size},");
        assert_mentions(
            &needs,
            &[&wave_size, "workgroup size ", "dynamic LDS 0 bytes"],
        );
        assert_mentions(
            &String::from_utf8(folder.read("k")).unwrap(),
            &[instruction],
        );
    }
    folder.run(
        "compile convert --from f32 --to f16 --target sm_90 --emit hip -o k",
        2,
    );
}

#[test]
fn an_object_reads_back_through_lds_or_the_missing_compiler_is_named() {
    let folder = Folder::new();
    let line = "compile convert --from f16 --to f16 --transpose --target gfx950 --emit object -o k";
    if Compiler::for_target(Arch::Gfx950).is_err() {
        assert_mentions(&folder.run(line, 1).err, &["clang: needs", "hiprtc: needs"]);
        return skip("reading an object back: no AMD compiler");
    }
    let needs = folder.run(line, 0).out;
    assert!(!needs.contains("dynamic LDS 0 "), "{needs}");
    assert_mentions(&needs, &["has no loop", "outside loops: no bank conflict"]);
    folder.run(&line.replace("object -o k", "asm -o k.s"), 0);
    let assembly = String::from_utf8(folder.read("k.s")).unwrap();
    assert_mentions(&assembly, &["_load_dwordx4 v[", "s_barrier", "s_endpgm"]);
    let report = folder.run("lds k --format json", 0).out;
    assert_mentions(
        &report,
        &["\"gfx950\"", "\"wave_size\": 64", "\"static_lds\": 0"],
    );
}

/// The source that `compile gemm` writes with `options`.
fn gemm_source(options: &str) -> String {
    let folder = Folder::new();
    let needs = folder.run(&format!("compile gemm {options} -o k"), 0).out;
    assert_mentions(&needs, &["workgroup size ", "dynamic LDS "]);
    String::from_utf8(folder.read("k")).unwrap()
}

#[test]
fn a_gemm_uses_the_targets_matrix_instruction_for_its_operands() {
    for (options, instruction) in [
        ("bf16 --target gfx942 --emit hip", ["mfma_f32_", "bf16_1k"]),
        (
            "e4m3fnuz --target gfx942 --emit hip",
            ["mfma_f32_", "_fp8_fp8"],
        ),
        (
            "f16 --target gfx1201 --emit hip",
            ["wmma_f32_", "16x16x16_f16"],
        ),
        (
            "bf16 --target sm_90 --emit cuda",
            ["wgmma.mma_async", ".f32.bf16.bf16"],
        ),
        (
            "e4m3 --target sm_90 --emit cuda",
            ["wgmma.mma_async", ".f32.e4m3.e4m3"],
        ),
        (
            "e4m3 --weights e5m2 --target gfx1201 --emit hip",
            ["wmma_f32_", "_fp8_bf8"],
        ),
    ] {
        let source = gemm_source(&format!("--from {options}"));
        for part in instruction {
            assert!(source.contains(part), "--from {options} has no {part}");
        }
    }
}

#[test]
fn a_gemm_is_8192_cubed_with_a_bf16_result_unless_told_otherwise() {
    let source = |options| gemm_source(&format!("--from f16 --target gfx942 --emit hip{options}"));
    let default = source("");
    assert!(default == source(" --shape 8192x8192x8192 --to bf16 --weights f16"));
    assert!(default != source(" --shape 1x8192x8192"));
    assert!(default != source(" --to f32"));
}

#[test]
fn attention_uses_the_targets_matrix_instruction_or_names_a_wrong_type() {
    let folder = Folder::new();
    for (options, instruction) in [
        (
            "bf16 --cache e4m3fnuz --shape 1x4096x64 --target gfx942 --emit hip",
            "mfma_f32_",
        ),
        ("f16 --target sm_90 --emit cuda", "wgmma.mma_async"),
    ] {
        folder.run(&format!("compile attention --from {options} -o k"), 0);
        assert_mentions(
            &String::from_utf8(folder.read("k")).unwrap(),
            &[instruction],
        );
    }
    let refused = folder.run(
        "compile attention --from f32 --target gfx942 --emit hip -o k",
        1,
    );
    assert_mentions(&refused.err, &["queries", "f32", "bf16"]);
}

#[test]
fn a_gemm_that_cannot_be_built_is_refused_and_writes_nothing() {
    let folder = Folder::new();
    for (options, status, cause) in [
        ("--from bf16 --emit cuda", 2, "NVIDIA"),
        ("--from bf16 --emit hip --shape 64x64", 2, "three positive"),
        (
            "--from bf16 --emit hip --shape 64x0x64",
            2,
            "three positive",
        ),
        ("--from i32 --emit hip", 2, "i32"),
    ] {
        let line = format!("compile gemm {options} --target gfx942 -o k");
        assert_mentions(&folder.run(&line, status).err, &[cause]);
        assert!(!folder.path("k").exists());
    }
}

#[test]
fn a_gemms_object_and_assembly_are_those_of_the_target() {
    if Compiler::for_target(Arch::Gfx942).is_err() {
        return skip("compiling a GEMM: no AMD compiler");
    }
    let folder = Folder::new();
    let line = "compile gemm --from bf16 --target gfx942 --emit";
    let printed = folder.run(&format!("{line} asm -o k.s"), 0).out;
    assert_mentions(
        &printed,
        &[
            "compiled by ",
            "v_mfma_f32_",
            "loads in loops: no bank conflict",
        ],
    );
    let (_, after) = printed.split_once("main loop at ").unwrap();
    let label = format!("\n{}:\n", after.split(',').next().unwrap());
    let assembly = String::from_utf8(folder.read("k.s")).unwrap();
    assert_mentions(&assembly, &["v_mfma_f32_", "s_endpgm", &label]);
    assert_eq!(folder.run(&format!("{line} object -o k"), 0).out, printed);
    let report = folder.run("lds k --format json", 0).out;
    assert_mentions(&report, &["\"gfx942\"", "\"wave_size\": 64"]);
}

/// Prints that a test was skipped, bypassing the output capture of the test harness.
#[allow(clippy::explicit_write, reason = "tests hide what `eprintln!` prints")]
fn skip(what: &str) {
    writeln!(std::io::stderr(), "skipped {what}").unwrap();
}
