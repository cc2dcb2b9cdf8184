//! `wavetile-bench gemm`, on the emulator. Stand-ins take the place of the peers.

use std::{fs, path::Path, process::Command};

/// What a successful run on a small shape prints.
fn gemm(options: &[&str]) -> String {
    let mut command = Command::new(env!("CARGO_BIN_EXE_wavetile-bench"));
    command.args(["gemm", "--device=emu:gfx942", "--shape=20x131x137"]);
    let output = (command.args(["--samples=2"]).args(options).output()).unwrap();
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

#[test]
fn every_kind_of_job_passes_its_check_and_is_saved() {
    let results = Path::new(env!("CARGO_TARGET_TMPDIR")).join("gemm.jsonl");
    fs::write(&results, "").unwrap();
    let text = gemm(&["--processes=2", "--results", results.to_str().unwrap()]);
    assert!(!text.contains("FAILED"), "{text}");
    let saved = fs::read_to_string(results).unwrap();
    for group in [
        "fp8",
        "bf16",
        "unaligned",
        "weights",
        "fused",
        "gelu",
        "manual",
        "no-workspace",
    ] {
        assert!(saved.contains(&format!("\"{group}: 20x131x137")), "{saved}");
    }
}

#[test]
fn a_candidate_can_be_timed_again_by_the_text_that_was_printed_for_it() {
    let tunings = |text: String| {
        let tunings = text
            .lines()
            .filter_map(|line| line.split_once(" us wavetile "));
        Vec::from_iter(tunings.map(|(_, tuning)| tuning.to_owned()))
    };
    let found = tunings(gemm(&["--filter=weights:", "--tune=3", "--processes=2"]));
    assert_eq!(found.len(), 3);
    let again = tunings(gemm(&["--filter=weights:", "--tuning", &found[2]]));
    assert_eq!(again, found[2..]);
}

#[test]
fn a_peer_that_is_wrong_or_crashes_is_reported_and_the_run_goes_on() {
    const PEERS: &str = r#"
import json, sys
for line in sys.stdin:
    request, reply = json.loads(line), None
    if request["do"] == "list":
        reply = ["crashing", "zeros"]
    elif request.get("who") == "crashing":
        sys.exit(1)
    elif "places" in request:
        reply = [0.0] * len(request["places"]["rows"]) * len(request["places"]["columns"])
    print(json.dumps({"done": reply}), flush=True)
"#;
    let peers = Path::new(env!("CARGO_TARGET_TMPDIR")).join("bad_peers.py");
    fs::write(&peers, PEERS).unwrap();
    let text = gemm(&["--filter=weights:", "--peers", peers.to_str().unwrap()]);
    for phrase in [
        "crashing: the process ended",
        "zeros: WRONG RESULT",
        "us wavetile",
    ] {
        assert!(text.contains(phrase), "{text}");
    }
    assert!(!text.contains("geometric mean"), "{text}");
}
