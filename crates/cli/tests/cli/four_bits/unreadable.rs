//! `dequantize` refuses a packed weight that is incomplete, inconsistent or in an unsupported layout.

use safetensors::Dtype::{F6_E2M3, F8_E8M0, F32, I8, I32, U8};
use serde_json::{Value, json};

use super::{BACK, CODES, INT4, MODELOPT, TWO, ZERO_POINTS, group_index, integers, model};
use crate::{
    convert::{Tensor, with_input},
    program::assert_mentions,
};

#[test]
fn a_file_whose_parts_are_missing_or_disagree_is_refused() {
    let [codes, scales, multiplier] = MODELOPT;
    let packed: Tensor = ("l.weight_packed", U8, &[1, 8], CODES);
    let blocks: Tensor = ("e_blocks", U8, &[1, 1, 1, 16], &[0; 16]);
    let mark = br#"{"format": "nvfp4"}"#;
    let cases: [(&[Tensor], &str); 19] = [
        (&[codes, scales], "its tensor scale is missing"),
        (&[codes, multiplier], "without \"l.weight_scale\""),
        (&[packed], "without \"l.weight_scale\""),
        (&[blocks], "without \"e_scales\""),
        (
            &[("e_scales", U8, &[1, 1], &[0])],
            "whose codes are missing",
        ),
        (&[scales, multiplier], "whose codes are missing"),
        (
            &[blocks, ("e_scales", U8, &[1, 1, 2], &[0; 2])],
            "needs [1, 1, 1]",
        ),
        (
            &[codes, scales, (multiplier.0, F32, &[2], &[0; 8])],
            "one value for the tensor",
        ),
        (
            &[
                codes,
                scales,
                multiplier,
                ("l.weight_global_scale", F32, &[], TWO),
            ],
            "has both",
        ),
        (
            &[codes, (scales.0, U8, &[1, 1], &[0]), multiplier],
            "\"l.weight_scale_2\" beside",
        ),
        (
            &[codes, (scales.0, F32, &[1, 1], TWO), multiplier],
            "are F32, an unsupported",
        ),
        (
            &[
                codes,
                scales,
                multiplier,
                ("l.weight_zero_point", U8, &[1], &[1]),
            ],
            "zero_point",
        ),
        (
            &[
                codes,
                scales,
                multiplier,
                ("l.pre_quant_scale", F32, &[1], TWO),
            ],
            "pre_quant_scale",
        ),
        (
            &[
                codes,
                scales,
                multiplier,
                ("l.comfy_quant", U8, &[19], mark),
            ],
            "ComfyUI",
        ),
        (
            &[packed, scales, multiplier, ("l.weight", F32, &[], TWO)],
            "hold this weight",
        ),
        (
            &[
                (packed.0, U8, &[1, 24], &[0; 24]),
                (scales.0, U8, &[1, 1], &[0]),
            ],
            "fp6",
        ),
        (
            &[
                ("w", F6_E2M3, &[1, 4], &[0; 3]),
                ("w_scale", F8_E8M0, &[1, 1], &[0]),
            ],
            "fp6",
        ),
        (&[("l.qweight", I32, &[1, 1], &[0; 4])], "GPTQ, AWQ"),
        (&INT4, "state one `num_bits`"),
    ];
    for (tensors, reason) in cases {
        let folder = with_input(tensors);
        assert_mentions(&folder.run(BACK, 1).err, &[reason]);
        assert_eq!(folder.names(), ["in"]);
    }
}

#[test]
fn a_folder_that_would_be_read_wrongly_is_refused() {
    let [codes, lengths, scales] = INT4;
    let order: Tensor = (
        "l.weight_g_idx",
        I32,
        &[7],
        &group_index([0, 1, 0, 0, 1, 0, 1]),
    );
    let longer: Tensor = (lengths.0, I32, &[2], &[2, 0, 0, 0, 9, 0, 0, 0]);
    let (int4, points) = (|| integers(4, true), ZERO_POINTS.0);
    let fp6 = json!({"quant_method": "compressed-tensors", "format": "mxfp6-pack-quantized"});
    let cases: [(&[Tensor], Value, &str); 10] = [
        (&INT4, integers(4, false), "without \"l.weight_zero_point\""),
        (&INT4, integers(3, true), "integers of 3 bits"),
        (
            &INT4,
            json!({"quant_method": "awq"}),
            "\"awq\" is unsupported",
        ),
        (&INT4, fp6, "\"mxfp6-pack-quantized\" is unsupported"),
        (&[codes, scales], int4(), "without \"l.weight_shape\""),
        (
            &[codes, longer, scales],
            int4(),
            "does not fit the lengths [2, 9]",
        ),
        (
            &[codes, lengths, (scales.0, F32, &[3, 1], &[0; 12])],
            int4(),
            "have the shape [3, 1]",
        ),
        (&[codes, lengths, scales, order], int4(), "activation order"),
        (
            &[codes, lengths, scales, (points, I32, &[2, 1], &[0; 8])],
            int4(),
            "need [1, 2]",
        ),
        (
            &[codes, lengths, scales, (points, I8, &[2, 2], &[8; 4])],
            int4(),
            "fit in 4 bits",
        ),
    ];
    for (tensors, config, reason) in cases {
        let folder = model(tensors, config);
        assert_mentions(&folder.run(BACK, 1).err, &[reason]);
        assert_eq!(folder.names(), ["in"]);
    }
}
