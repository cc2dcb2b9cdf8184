//! `convert` casts to and from e2m1 with no scales.

use safetensors::Dtype::{F4, F32, U8};

use super::{CODES, loss};
use crate::{
    convert::{Tensor, assert_holds, floats, with_input},
    program::assert_mentions,
};

#[test]
fn convert_rounds_to_e2m1_and_reads_rows_that_end_inside_a_byte() {
    let ties = floats(&[0.25, 0.75, 1.25, -2.5, 3.5, 6.9]);
    let ids: Tensor = ("ids", U8, &[3], &[1, 2, 3]);
    let folder = with_input(&[("x", F32, &[2, 3], &ties), ids]);
    let table = folder.run("convert in out --to e2m1 --transpose", 0).out;
    // The squares of the errors sum to 1.4975, and those of the values to 68.2975.
    assert_eq!(loss(&table, "x"), ["14.81%", "0", "0", "1"]);
    assert_holds(
        &folder.read("out"),
        &[("x", F4, &[3, 2], &[0xC0, 0x62, 0x72]), ids],
    );

    let folder = with_input(&[("x", F4, &[2, 3], &CODES[1..4])]);
    folder.run("convert in out --to f32 --transpose", 0);
    let expected = floats(&[1., 3., 1.5, 4., 2., 6.]);
    assert_holds(&folder.read("out"), &[("x", F32, &[3, 2], &expected)]);
    let refusal = folder.run("dequantize in back --to f32", 1).err;
    assert_mentions(&refusal, &["are missing", "`wavetile convert`"]);
}

#[test]
fn overflow_and_nan_reach_e2m1_only_when_allowed() {
    for (value, refusal, warning) in [
        (7., "1 finite value", "overflowed"),
        (f32::NAN, "1 NaN", "NaN became"),
    ] {
        let folder = with_input(&[("x", F32, &[2], &floats(&[value, 1.]))]);
        let line = "convert in out --to e2m1";
        assert_mentions(&folder.run(line, 1).err, &[refusal, "--allow-overflow"]);
        assert_mentions(
            &folder.run(&format!("{line} --no-saturate"), 1).err,
            &["only saturate"],
        );
        assert_eq!(folder.names(), ["in"]);
        let notes = folder.run(&format!("{line} --allow-overflow"), 0).err;
        assert_mentions(&notes, &[warning]);
        assert!(!notes.contains("infinity"), "{notes}");
    }
}
