//! gfx950's scaled matrix instructions, on MX codes.

use wavetile_layout::{
    Arch,
    Format::{Bf16, E2m1, E4m3, E4m3Fnuz, E5m2, I4},
    atom::{MatrixInstruction, ScaledInstruction},
};

/// Both shapes, with A in fp8 and B in e2m1.
fn instructions() -> Vec<ScaledInstruction> {
    let on_bf16 = MatrixInstruction::all(Arch::Gfx950).filter(|it| it.formats[0] == Bf16);
    let all = Vec::from_iter(on_bf16.filter_map(|it| ScaledInstruction::beside(it, [E5m2, E2m1])));
    let shapes = Vec::from_iter(all.iter().map(|it| it.unscaled().shape));
    assert_eq!(shapes, [[16, 16, 128], [32, 32, 64]]);
    all
}

/// The lane that supplies the scale of a code, according to the table.
fn scaled_from(instruction: ScaledInstruction, side: usize, lane: usize, code: usize) -> usize {
    let [row, k] = instruction.codes_layout(side).position(0, lane, code);
    let has_it = |&lane: &usize| instruction.blocks_layout().position(0, lane, k % 32) == [row, k];
    (0..64).find(has_it).unwrap()
}

/// CK's `scale_mapping_16x16x128.txt`, beside its `mx_mfma_op` test, records which lane's scale was
/// applied to each fp8 byte. The lanes below are those for row 0, for each 16 bytes of lanes 0, 16,
/// 32 and 48.
#[test]
fn composable_kernel_found_fp8_scaled_from_other_lanes() {
    let found = [0, 32, 0, 32, 16, 48, 16, 48];
    let instruction = instructions()[0];
    for (lane, byte) in (0..64 * 32).map(|i| (i / 32, i % 32)) {
        let expected = found[lane / 16 * 2 + byte / 16] + lane % 16;
        assert_eq!(scaled_from(instruction, 0, lane, byte), expected);
    }
}

/// `input_loc` and `exec_f32_scaled_mixed`, which go from an element to its lane.
#[test]
fn rocjitsu_places_codes_and_scales_alike() {
    for instruction in instructions() {
        let [rows, _, depth] = instruction.unscaled().shape;
        for (row, k) in (0..rows * depth).map(|i| (i / depth, i % depth)) {
            let (run, groups) = (k / 16, 64 / rows);
            let of_fp8 = (run % groups * rows + row, run / groups * 16 + k % 16);
            let of_fp4 = (k / 32 * rows + row, k % 32);
            for (side, (lane, code)) in [of_fp8, of_fp4].into_iter().enumerate() {
                assert_eq!(
                    instruction.codes_layout(side).position(0, lane, code),
                    [row, k]
                );
                assert_eq!(
                    scaled_from(instruction, side, lane, code),
                    rows * (k / 32) + row
                );
            }
        }
    }
}

/// `getMfmaF8F6F4MatrixFormat` in Triton.
#[test]
fn triton_numbers_the_formats_alike() {
    let any = instructions()[0].unscaled();
    let codes = |formats| ScaledInstruction::beside(any, formats).map(|it| it.format_codes());
    assert_eq!(codes([E4m3, E2m1]), Some([0, 4]));
    assert_eq!(codes([E2m1, E5m2]), Some([4, 1]));
    assert_eq!([[E2m1, I4], [E4m3Fnuz, E4m3]].map(codes), [None; 2]);
}
