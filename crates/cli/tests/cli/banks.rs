//! `wavetile banks`: its table, its JSON, its picture and its refusals.

use std::collections::BTreeSet;

use serde_json::Value;

use crate::program::{Folder, assert_mentions};

#[test]
fn the_json_offsets_have_the_conflicts_that_it_reports() {
    let line = "banks --target gfx942 --mma 64x4 --waves 1x4 --type F32 --format json";
    let json: Value = serde_json::from_str(&Folder::new().run(line, 0).out).unwrap();
    assert_eq!(json.as_object().unwrap().len(), 3);
    let [plain, _, solved] = ["plain", "padded", "solved"].map(|name| {
        let offsets: Vec<usize> = serde_json::from_value(json[name]["offsets"].clone()).unwrap();
        assert_eq!(BTreeSet::from_iter(&offsets).len(), 64 * 16);
        // Count the accesses to each bank when lanes 0-31 of wave 0 store register 0 of a 64x4 MFMA.
        let mut banks = [0; 32];
        for lane in 0..32 {
            banks[offsets[4 * (lane / 4) * 16 + lane % 4] / 4 % 32] += 1;
        }
        let ways = banks.into_iter().max().unwrap();
        assert_eq!(json[name]["store"]["ways"], ways, "{name}");
        (ways, offsets)
    });
    assert_eq!(plain, (8, (0..4096).step_by(4).collect()));
    assert_eq!((solved.0, solved.1.iter().max()), (1, Some(&4092)));
}

#[test]
fn every_accumulator_is_taken_on_its_own_target_and_assumptions_are_marked() {
    let folder = Folder::new();
    for (target, mma, tile, assumed) in [
        ("gfx942", "32x32", "64 x 64", false),
        ("gfx942", "16x16", "32 x 32", false),
        ("gfx908", "16x16", "32 x 32", true),
        ("gfx1151", "16x16", "32 x 32", true),
        ("sm_86", "16x8", "32 x 16", false),
        ("gfx90a", "4x64", "8 x 128", true),
        ("gfx950", "64x4", "128 x 8", false),
        ("gfx1100", "16x16", "32 x 32", true),
        ("gfx1201", "wmma-rdna4", "32 x 32", true),
        ("gfx1250", "16x16", "32 x 32", true),
        ("sm_90", "16x8", "32 x 16", false),
    ] {
        let line = format!("banks --target {target} --mma {mma} --waves 2x2 --type f32");
        let out = folder.run(&line, 0).out;
        // On NVIDIA a lane holds pairs of adjacent f32. Storing them one element at a time uses only
        // every other bank, so no layout avoids a 2-way conflict.
        let solved = if target.starts_with("sm_") {
            "solved  2-way"
        } else {
            "solved  none"
        };
        assert_mentions(&out, &[tile, "\nplain ", "\npadded ", solved]);
        assert_eq!(out.contains('?'), assumed, "{out}");
    }
    let printed = folder.run(
        "banks --target gfx1030 --mma 16x16 --waves 2x2 --type f32",
        2,
    );
    assert_mentions(&printed.err, &["gfx1030 has no matrix instruction"]);
}

#[test]
fn the_picture_in_the_manual_is_the_one_that_the_command_draws() {
    let folder = Folder::new();
    folder.run(
        "banks --target gfx942 --mma 16x16 --waves 4x1 --type f32 --svg b.svg",
        0,
    );
    let drawn = String::from_utf8(folder.read("b.svg")).unwrap();
    assert_mentions(&drawn, &["cycle 2", "(x &amp; 0x50) &lt;&lt; 2"]);
    assert!(
        drawn == include_str!("../../../../docs/banks.svg"),
        "draw docs/banks.svg again"
    );
}

#[test]
fn impossible_requests_are_refused_with_the_cause() {
    let folder = Folder::new();
    for (arguments, status, cause) in [
        ("gfx1100 --mma 32x32 --waves 2x2", 2, "16x16"),
        ("gfx942 --mma 32x32x8 --waves 2x2", 2, "32x32"),
        ("gfx942 --mma 32x32 --waves 0x2", 2, "2x2"),
        ("gfx942 --mma 32x32 --waves 4", 2, "2x2"),
        ("gfx942 --mma 32x32 --waves 8x4", 1, "32 waves of 64"),
        ("gfx942 --mma 32x32 --waves 2x2 --repeats 4x4", 1, "262144"),
        (
            "gfx942 --mma 32x32 --waves 99999999999x99999999999",
            1,
            "out of range",
        ),
        (
            "gfx942 --mma 32x32 --waves 2x2 --svg absent/b.svg",
            1,
            "absent/b.svg",
        ),
    ] {
        let printed = folder.run(&format!("banks --type f32 --target {arguments}"), status);
        assert_mentions(&printed.err, &[cause]);
    }
}
