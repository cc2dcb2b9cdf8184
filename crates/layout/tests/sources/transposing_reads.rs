//! gfx950's transposing reads of LDS: which element each lane must address.

use wavetile_layout::{
    Arch, Axis, Chip, Distribution,
    Format::{self, Bf16, E4m3},
    atom::{CopyInstruction, CopyKind, MatrixInstruction},
};

/// For each matrix instruction on `format`: the distribution of its K x N operand B, and that of the
/// addresses with which the lanes load B from row-major LDS.
fn loads(format: Format) -> Vec<[Distribution; 2]> {
    let all = MatrixInstruction::all(Arch::Gfx950).filter(|it| it.formats == [format; 2]);
    let load = |instruction: MatrixInstruction| {
        let (chip, wanted) = (Chip::of(Arch::Gfx950), instruction.b_layout());
        let (copy, addressed) = CopyInstruction::for_load(&chip, &wanted, format, Axis::Columns)
            .unwrap_or_else(|| panic!("{instruction} has no transposing read"));
        let bits = 8 * format.bytes();
        assert_eq!(copy.kind, CopyKind::LoadTransposed { bits });
        [wanted, addressed]
    };
    let loads = Vec::from_iter(all.map(load));
    assert!(loads.len() >= 2);
    loads
}

/// The element that each bit of a register number, and then of a lane number, stands for.
fn bases(held: Distribution, register_bits: u32) -> Vec<[usize; 2]> {
    let registers = (0..register_bits).map(|bit| held.position(0, 0, 1 << bit));
    let lanes = (0..6).map(|bit| held.position(0, 1 << bit, 0));
    registers.chain(lanes).collect()
}

/// Triton's `LinearLayoutConversions.cpp` takes the bases of the registers that one read fills and
/// those of 16 lanes, and rotates them so that the lanes' come first.
#[test]
fn triton_rotates_the_bases_of_one_read() {
    for (format, register_bits) in [(Bf16, 2), (E4m3, 3)] {
        for [wanted, addressed] in loads(format) {
            let mut expected = bases(wanted, register_bits);
            expected[..register_bits as usize + 4].rotate_left(register_bits as usize);
            assert_eq!(bases(addressed, register_bits), expected, "{wanted}");
        }
    }
}

/// In CK Tile's `DefaultTranspose`, 16 lanes address either a 4 x 16 block with four lanes for each
/// row, or an 8 x 16 block with two. Each lane then receives one column of the block.
#[test]
fn ck_tile_reads_blocks_of_16_columns() {
    for (format, rows, pieces) in [(Bf16, 4, 4), (E4m3, 8, 2)] {
        for [wanted, addressed] in loads(format) {
            for lane in 0..64 {
                for register in 0..wanted.registers() {
                    let (place, element) = (lane % 16, register % rows);
                    let [top, left] = wanted.position(0, lane - place, register - element);
                    let column = place % pieces * (16 / pieces) + element;
                    let found = [wanted, addressed].map(|it| it.position(0, lane, register));
                    let expected = [
                        [top + element, left + place],
                        [top + place / pieces, left + column],
                    ];
                    assert_eq!(found, expected, "{wanted}: lane {lane}, {register}");
                }
            }
        }
    }
}

#[test]
fn no_other_chip_or_wave_size_takes_them() {
    let [wanted, _] = loads(Bf16)[0];
    for chip in [
        Chip::of(Arch::Gfx942),
        Chip::new(Some(Arch::Gfx950), 32, true),
        Chip::new(Some(Arch::Gfx950), 64, false),
    ] {
        let found = CopyInstruction::for_load(&chip, &wanted, Bf16, Axis::Columns);
        assert_eq!(found, None, "{chip:?}");
    }
}
