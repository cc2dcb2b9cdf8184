//! A shape or an option that has no four-bit layout is refused, with the reason.

use safetensors::Dtype::F32;
use serde_json::Value;

use super::{TWO, model};
use crate::{
    convert::{Tensor, with_input},
    program::assert_mentions,
};

#[test]
fn what_cannot_be_written_in_four_bits_is_refused_with_the_reason() {
    let weight: Tensor = ("h.0.fc1.weight", F32, &[2, 3], &[0; 24]);
    let (file, folder) = (with_input(&[weight]), model(&[weight], Value::Null));
    let taken = with_input(&[("w", F32, &[1, 2], &[0; 8]), ("w_scale_2", F32, &[], TWO)]);
    for (folder, options, status, reason) in [
        (&file, "--scale mx", 1, "needs an even length; --skip it"),
        (&folder, "--scale nv", 1, "blocks of 1 x 16 divide"),
        (
            &folder,
            "--scale nv --recipe modelopt",
            1,
            "leave out --recipe",
        ),
        (&taken, "--scale nv", 1, "\"w_scale_2\" is already taken"),
        (&file, "--scale row", 2, "nv"),
        (&file, "--scale nv --recipe mx-up", 2, "modelopt"),
        (&file, "--scale nv --power-of-two", 2, "use --scale mx"),
    ] {
        let line = format!("quantize in out --to e2m1 {options}");
        assert_mentions(&folder.run(&line, status).err, &[reason]);
        assert_eq!(folder.names(), ["in"]);
    }
    let refusal = file.run("quantize in out --to e4m3 --scale nv", 2).err;
    assert_mentions(&refusal, &["whose codes are e2m1"]);
    let refusal = file.run("convert in out --to e2m1", 1).err;
    assert_mentions(&refusal, &[weight.0, "even length"]);
    for command in [
        "convert in out",
        "quantize in out --scale row",
        "dequantize in out",
    ] {
        for to in ["i4", "i8"] {
            file.run(&format!("{command} --to {to}"), 2);
        }
    }
}
