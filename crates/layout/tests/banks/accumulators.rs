//! Accumulator layouts and the CShuffle reader, against their formulas at every coordinate.

use wavetile_layout::{Accumulator, Arch, Distribution, Format};

/// Lanes, registers, and the row and column of register `r` of lane `l`.
type Formula = (usize, usize, fn(usize, usize) -> [usize; 2]);

fn formula(layout: Accumulator) -> Formula {
    match layout {
        Accumulator::Mfma32x32 => (64, 16, |l, r| [8 * (r / 4) + 4 * (l / 32) + r % 4, l % 32]),
        Accumulator::Mfma16x16 => (64, 4, |l, r| [4 * (l / 16) + r, l % 16]),
        Accumulator::Mfma4x64 => (64, 4, |l, r| [r, l]),
        Accumulator::Mfma64x4 => (64, 4, |l, r| [4 * (l / 4) + r, l % 4]),
        Accumulator::WmmaRdna3 => (32, 8, |l, r| [2 * r + l / 16, l % 16]),
        Accumulator::WmmaRdna4 => (32, 8, |l, r| [8 * (l / 16) + r, l % 16]),
        Accumulator::Mma16x8 => (32, 4, |l, r| [l / 4 + 8 * (r / 2), 2 * (l % 4) + r % 2]),
    }
}

fn coordinates(counts: [usize; 3]) -> impl Iterator<Item = [usize; 3]> {
    let [waves, lanes, registers] = counts;
    (0..waves * lanes * registers)
        .map(move |n| [n / registers / lanes, n / registers % lanes, n % registers])
}

#[test]
fn every_accumulator_follows_its_formula_in_every_arrangement() {
    for layout in Accumulator::ALL {
        let (lanes, registers, at) = formula(layout);
        let [m, n] = at(lanes - 1, registers - 1).map(|last| last + 1);
        assert_eq!(layout.shape(), [m, n]);
        for waves in [[1, 1], [4, 1], [2, 2], [1, 4], [3, 2]] {
            for repeats in [[1, 1], [2, 3]] {
                let block = layout.block(waves, repeats).unwrap();
                let counts = [
                    waves[0] * waves[1],
                    lanes,
                    registers * repeats[0] * repeats[1],
                ];
                let workgroup = block.workgroup();
                assert_eq!(
                    [workgroup.waves, workgroup.wave_size, block.registers()],
                    counts
                );
                for [w, l, r] in coordinates(counts) {
                    let ([row, column], repeat) = (at(l, r % registers), r / registers);
                    let expected = [
                        (repeat / repeats[1] * waves[0] + w / waves[1]) * m + row,
                        (repeat % repeats[1] * waves[1] + w % waves[1]) * n + column,
                    ];
                    assert_eq!(block.position(w, l, r), expected, "{layout} {waves:?}");
                }
            }
        }
    }
}

#[test]
fn the_cshuffle_reader_follows_cks_formula() {
    for layout in Accumulator::ALL {
        for waves in [[4, 1], [2, 2], [1, 4]] {
            for format in [Format::F32, Format::F16, Format::E4m3] {
                let block = layout.block(waves, [1, 1]).unwrap();
                let ([m, n], lanes) = (block.shape(), block.workgroup().wave_size);
                let x = n.min(16 / format.bytes()).min(m * n / (4 * lanes));
                let c = n / x;
                let repeats = m * c / (4 * lanes);
                let reader = Distribution::cshuffle(block.workgroup(), [m, n], format).unwrap();
                assert_eq!(reader.registers(), repeats * x);
                for [w, l, r] in coordinates([4, lanes, repeats * x]) {
                    let expected = [(lanes * w / c + l / c) * repeats + r / x, l % c * x + r % x];
                    assert_eq!(reader.position(w, l, r), expected, "{layout} {waves:?}");
                }
            }
        }
    }
}

#[test]
fn a_shape_names_the_architectures_own_layout() {
    let find = Accumulator::find;
    assert_eq!(find(Arch::Gfx942, "16x16"), Ok(Accumulator::Mfma16x16));
    assert_eq!(find(Arch::Gfx1100, "16X16"), Ok(Accumulator::WmmaRdna3));
    assert_eq!(find(Arch::Gfx1250, "16x16"), Ok(Accumulator::WmmaRdna4));
    assert_eq!(find(Arch::Sm90, "m16n8"), Ok(Accumulator::Mma16x8));
    let refusal = find(Arch::Sm90, "32x32").unwrap_err().to_string();
    assert!(
        refusal.contains("32x32") && refusal.contains("16x8"),
        "{refusal}"
    );
    for layout in Accumulator::ALL {
        assert_eq!(layout.to_string().parse(), Ok(layout));
    }
}

#[test]
fn an_empty_or_huge_arrangement_is_refused() {
    for waves in [[0, 1], [1, usize::MAX], [1 << 40, 1 << 40]] {
        assert!(Accumulator::Mfma32x32.block(waves, [1, 1]).is_err());
        assert!(Accumulator::Mfma32x32.block([1, 1], waves).is_err());
    }
}
