//! `wavetile-bench four-bits`, on the emulator.

use std::process::Command;

#[test]
fn every_kind_of_job_passes_its_check() {
    let mut command = Command::new(env!("CARGO_BIN_EXE_wavetile-bench"));
    command.args([
        "four-bits",
        "--device=emu:gfx942",
        "--samples=1",
        "--formats=nvfp4",
    ]);
    let output = (command
        .args(["--shapes=64x128", "--rows=8", "--experts=4"])
        .output())
    .unwrap();
    assert!(output.status.success(), "{output:?}");
    let text = String::from_utf8(output.stdout).unwrap();
    for job in [
        "quantise 64x128",
        "dequantise 64x128",
        "gemm 8x64x128",
        "experts 8 on 4",
    ] {
        assert!(text.lines().any(|line| line.starts_with(job)), "{text}");
    }
}
