//! `wavetile-bench main-loops`, with one of our own code objects in the place of Triton's.

use std::{
    io::Write,
    path::Path,
    process::{Command, Output},
};

use wavetile::Arch;
use wavetile_inspect::compile::Compiler;

fn bench(arguments: &[&str]) -> Output {
    let mut command = Command::new(env!("CARGO_BIN_EXE_wavetile-bench"));
    command.args(arguments).output().unwrap()
}

#[test]
fn a_peer_that_is_our_own_kernel_has_our_figures() {
    if let Err(lack) = Compiler::Clang.check(Arch::Gfx1201) {
        assert!(std::env::var_os("WAVETILE_NO_SKIP").is_none(), "{lack}");
        let _ = writeln!(std::io::stderr(), "skipped the main loops: {lack}");
        return;
    }
    let folder = env!("CARGO_TARGET_TMPDIR");
    let file = Path::new(folder).join("gfx1201-bf16.hsaco");
    let line = "cli compile gemm --from bf16 --target gfx1201 --compiler clang --emit object -o";
    let output = bench(&Vec::from_iter(line.split(' ').chain(file.to_str())));
    assert!(output.status.success(), "{output:?}");

    let output = bench(&[
        "main-loops",
        "--triton",
        folder,
        "--filter",
        "gfx1201 bf16 clang",
    ]);
    assert!(output.status.success(), "{output:?}");
    let text = String::from_utf8(output.stdout).unwrap();
    let cells = |name: &str| {
        let row = text.lines().find_map(|line| line.trim().strip_prefix(name));
        Vec::from_iter(row.unwrap().split_whitespace())
    };
    // Cell 8 gives the bank conflicts. They are known only from a launch, so Triton's row lacks them.
    let peer = cells("Triton");
    for ours in ["clang ready", "clang manual"].map(cells) {
        assert_eq!(
            (&ours[..8], ours[8], peer[8]),
            (&peer[..8], "none", "-"),
            "{text}"
        );
    }
}

#[test]
fn a_missing_peer_or_a_filter_that_matches_nothing_is_an_error() {
    for (option, value, cause) in [
        ("--triton", "no-such-folder", "gfx942-bf16.hsaco"),
        ("--filter", "gfx7", "matches no job"),
    ] {
        let output = bench(&["main-loops", option, value]);
        let message = String::from_utf8(output.stderr).unwrap();
        assert!(
            !output.status.success() && message.contains(cause),
            "{message}"
        );
    }
}
