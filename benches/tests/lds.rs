//! `wavetile-bench lds`, on the emulator.

use std::process::{Command, Output};

fn lds(device: &str, name: &str) -> Output {
    let mut command = Command::new(env!("CARGO_BIN_EXE_wavetile-bench"));
    command.args(["lds", "--warmup=1", "--iters=1"]);
    command.args(["--device", device, "--filter", name]);
    command.output().unwrap()
}

#[test]
fn a_name_gives_a_store_and_a_load_in_each_layout_beside_their_conflicts() {
    let name = "bench_lds_fp32_16x16x4_4x1";
    let output = lds("emu:gfx942", name);
    assert!(output.status.success(), "{output:?}");
    let text = String::from_utf8(output.stdout).unwrap();
    let rows = text.lines().skip(2).map(|line| {
        let cells: Vec<_> = line.split_whitespace().collect();
        assert_eq!((cells[0], cells.len()), (name, 11), "{line}");
        cells[1..7].join(" ")
    });
    // One store writes rows 0 and 4, which are 256 bytes apart. 4 KiB take at least 32 cycles.
    let expected = [
        "store ck 4 B 2-way 64",
        "store padded 4 B none 32",
        "store wavetile 4 B none 32",
        "load ck 16 B none 32",
        "load padded 16 B 2-way 64",
        "load wavetile 16 B none 32",
    ];
    assert_eq!(rows.collect::<Vec<_>>(), expected);
}

#[test]
fn a_name_of_another_device_is_refused_with_this_ones() {
    let output = lds("emu:gfx1201", "bench_lds_fp8_16x16x128_2x2_fp8");
    let message = String::from_utf8(output.stderr).unwrap();
    assert_eq!(output.status.code(), Some(1));
    assert!(message.contains("bench_lds_fp8_16x16_2x2_fp8"), "{message}");
}
