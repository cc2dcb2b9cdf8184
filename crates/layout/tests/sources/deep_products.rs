//! gfx950's `f8f6f4` matrix instructions, on fp8.

use wavetile_layout::{
    Arch,
    Format::{self, E4m3, E5m2},
    atom::MatrixInstruction,
};

fn instructions() -> Vec<MatrixInstruction> {
    let all = MatrixInstruction::all(Arch::Gfx950);
    let deep = Vec::from_iter(all.filter(|it| it.name().ends_with("f8f6f4")));
    assert_eq!(deep.len(), 8, "two shapes, and four pairs of formats");
    deep
}

/// A lane, one of its bytes, and where the table puts that in A and in the transpose of B.
fn places(instruction: MatrixInstruction) -> impl Iterator<Item = (usize, usize, [[usize; 2]; 2])> {
    let layouts = [instruction.a_layout(), instruction.b_layout().transposed()];
    (0..64 * 32).map(move |i| {
        let (lane, byte) = (i / 32, i % 32);
        (lane, byte, layouts.map(|it| it.position(0, lane, byte)))
    })
}

fn codes_are(instruction: MatrixInstruction, formats_by_code: [Format; 2]) {
    let codes = instruction.format_codes().unwrap();
    let named = codes.map(|code| formats_by_code[code as usize]);
    assert_eq!(named, instruction.formats);
}

/// The register maps of its `mx_mfma_op` test, and the `cbsz` values in `amd_xdlops.hpp`.
#[test]
fn composable_kernel_gives_a_lane_two_runs_of_16() {
    for instruction in instructions() {
        let (rows, second_run) = match instruction.shape {
            [16, 16, 128] => (16, 64),
            _ => (32, 32),
        };
        for (lane, byte, found) in places(instruction) {
            let k = 16 * (lane / rows) + byte % 16 + byte / 16 * second_run;
            assert_eq!(found, [[lane % rows, k]; 2], "{instruction}");
        }
        codes_are(instruction, [E4m3, E5m2]);
    }
}

/// Compares with `getSingleSubgroupLayout` in IREE, and with `mfmaTypeSelectCode` in MLIR, through
/// which IREE compiles. IREE gives each lane 32 consecutive elements of K. The product is the same as
/// long as one permutation of K turns IREE's layouts of both A and B into the table's.
#[test]
fn iree_differs_only_in_how_it_numbers_k() {
    for instruction in instructions() {
        let [rows, _, depth] = instruction.shape;
        let mut renumbered = vec![None; depth];
        for (lane, byte, found) in places(instruction) {
            for [row, k] in found {
                assert_eq!(row, lane % rows, "{instruction}");
                let theirs = 32 * (lane / rows) + byte;
                assert_eq!(*renumbered[theirs].get_or_insert(k), k, "{instruction}");
            }
        }
        renumbered.sort_unstable();
        assert!(renumbered.into_iter().eq((0..depth).map(Some)));
        codes_are(instruction, [E4m3, E5m2]);
    }
}

/// Because of this property, a product can pass the registers of several instructions to one
/// instruction with a larger K.
#[test]
fn a_deeper_instruction_keeps_each_lanes_rows_and_accumulators() {
    let mut replaced = 0;
    for thin in Arch::ALL.into_iter().flat_map(MatrixInstruction::all) {
        let deep = thin.for_depth(thin.greatest_depth());
        assert_eq!(thin.for_depth(3 * thin.shape[2]), thin);
        if deep == thin {
            continue;
        }
        replaced += 1;
        assert_eq!(deep.formats, thin.formats);
        assert_eq!(deep.accumulator_layout(), thin.accumulator_layout());
        assert_eq!(thin.a_layout(), thin.b_layout().transposed());
        for (lane, byte, found) in places(deep) {
            let layout = thin.a_layout();
            let [row, _] = layout.position(0, lane, byte % layout.registers());
            assert_eq!(found.map(|it| it[0]), [row; 2], "{deep}");
        }
    }
    assert_eq!(replaced, 8);
}
