//! `quantize` writes MXFP4 and NVFP4 files with the right codes and scales.

use safetensors::Dtype::{F4, F8_E4M3, F8_E8M0, F32};

use super::{CODES, loss, values_times};
use crate::{
    convert::{Tensor, assert_holds, floats, with_input},
    program::assert_mentions,
};

#[test]
fn each_mx_rule_gives_its_scales_and_its_loss_and_a_short_last_block_comes_back() {
    let mut row = [0.; 34];
    (row[0], row[1], row[32], row[33]) = (6.5, 0.25, -7., 1.);
    let folder = with_input(&[("w", F32, &[1, 34], &floats(&row))]);
    // The squares of the values sum to 92.3125, and those of the errors to 1.3125 in each case.
    for (recipe, scales, ends, back, saturated) in [
        ("default", [127, 128], [0x07, 0x1E], [6., -8.], "1"),
        ("mx-floor", [127, 127], [0x07, 0x2F], [6., -6.], "2"),
        ("mx-up", [128, 128], [0x05, 0x1E], [6., -8.], "0"),
    ] {
        let line = format!("quantize in q --to e2m1 --scale mx --force --recipe {recipe}");
        let table = folder.run(&line, 0).out;
        assert_eq!(loss(&table, "w"), ["11.92%", saturated, "0", "1"]);
        let codes = [&ends[..1], &[0; 15], &ends[1..]].concat();
        let scales: Tensor = ("w_scale", F8_E8M0, &[1, 2], &scales);
        assert_holds(&folder.read("q"), &[("w", F4, &[1, 34], &codes), scales]);
        folder.run("dequantize q back --to f32 --force", 0);
        (row[0], row[1], row[32]) = (back[0], 0., back[1]);
        assert_holds(&folder.read("back"), &[("w", F32, &[1, 34], &floats(&row))]);
    }
    let refusal = folder.run("convert q out --to f32", 1).err;
    assert_mentions(&refusal, &["\"w_scale\"", "run `wavetile dequantize`"]);
}

#[test]
fn fp8_takes_the_even_rule_only_when_asked() {
    // 448 is 1.75 x 2^8. From 1.75 upwards, `mx-even` rounds up to the next exponent.
    let folder = with_input(&[("w", F32, &[1, 1], &floats(&[448.]))]);
    for (option, code, scale) in [("", 0x7E, 127), ("--recipe mx-even", 0x76, 128)] {
        folder.run(
            &format!("quantize in q --to e4m3 --scale mx --force {option}"),
            0,
        );
        let scales: Tensor = ("w_scale", F8_E8M0, &[1, 1], &[scale]);
        assert_holds(
            &folder.read("q"),
            &[("w", F8_E4M3, &[1, 1], &[code]), scales],
        );
    }
}

#[test]
fn the_name_of_a_tensor_scale_says_whether_it_divides_or_multiplies() {
    // The amax is 6 x 448 x 4, so the block scales are 448 and 0.5.
    let values = values_times(&[1792., 2.]);
    let source: Tensor = ("w", F32, &[2, 1, 16], &values);
    let folder = with_input(&[source]);
    let scales: [(&str, Tensor); 2] = [
        ("default", ("w_global_scale", F32, &[1], &floats(&[0.25]))),
        ("modelopt", ("w_scale_2", F32, &[], &floats(&[4.]))),
    ];
    for (recipe, tensor_scale) in scales {
        let line = format!("quantize in q --to e2m1 --scale nv --force --recipe {recipe}");
        assert_eq!(
            loss(&folder.run(&line, 0).out, "w"),
            ["0.00%", "0", "0", "0"]
        );
        let codes: Tensor = ("w", F4, &[2, 1, 16], &CODES.repeat(2));
        let scales: Tensor = ("w_scale", F8_E4M3, &[2, 1, 1], &[0x7E, 0x30]);
        folder.run("dequantize q back --to f32 --force", 0);
        assert_holds(&folder.read("q"), &[codes, scales, tensor_scale]);
        assert_holds(&folder.read("back"), &[source]);
    }
}
