//! The solver's layouts, judged by the reference count of conflicts.

use std::collections::BTreeSet;

use proptest::{prelude::*, test_runner::RngSeed};
use wavetile_layout::{
    Accumulator, Arch, Axis, Banks, Digit, Distribution, Format, LdsAccess, LdsLayout, Swizzle,
    Workgroup,
};

use crate::reference;

/// Checks that `layout` keeps each access as wide as the plain layout does, keeps vectors contiguous
/// and aligned, and gives each element its own address. Returns the conflict ways and the cycles of
/// each access.
fn judge(arch: Arch, layout: &LdsLayout, accesses: &[LdsAccess]) -> Vec<[usize; 2]> {
    let (size, shape) = (layout.format().bytes(), accesses[0].distribution().shape());
    let offsets: Vec<_> = (0..shape[0] * shape[1])
        .map(|n| layout.byte_offset(&[n / shape[1], n % shape[1]]).unwrap())
        .collect();
    assert_eq!(BTreeSet::from_iter(&offsets).len(), offsets.len());
    assert!(offsets.iter().all(|offset| offset + size <= layout.bytes()));
    let plain = LdsLayout::plain(layout.format(), shape).unwrap();
    let count = |access: &LdsAccess| {
        let width = Banks::of(arch).instructions(&plain, access).unwrap().width;
        for vector in offsets.chunks(width / size) {
            let whole = (vector[0]..).step_by(size).take(vector.len());
            assert!(vector[0].is_multiple_of(width) && whole.eq(vector.iter().copied()));
        }
        let expected = reference::conflicts(arch, layout, access, width);
        let found = Banks::of(arch).conflicts(layout, access).unwrap();
        assert_eq!(
            (found.width, [found.ways(), found.cycles()]),
            (width, expected)
        );
        expected
    };
    accesses.iter().map(count).collect()
}

fn assert_conflict_free(arch: Arch, layout: &LdsLayout, accesses: &[LdsAccess]) {
    let costs = judge(arch, layout, accesses);
    assert!(
        costs.iter().all(|cost| cost[0] == 1),
        "{arch} {layout}: {costs:?}"
    );
}

#[test]
fn all_24_cshuffle_problems_are_conflict_free_in_no_extra_lds_and_23_take_one_term() {
    for arch in [Arch::Gfx942, Arch::Gfx950] {
        let mut terms = Vec::new();
        for (format, accesses) in reference::cshuffle_problems() {
            let layout = Banks::of(arch).solve(format, &accesses).unwrap();
            assert_conflict_free(arch, &layout, &accesses);
            let [rows, columns] = accesses[0].distribution().shape();
            assert_eq!(layout.bytes(), rows * columns * format.bytes());
            let plain = LdsLayout::plain(format, [rows, columns]).unwrap();
            let needless = judge(arch, &plain, &accesses)
                .iter()
                .all(|cost| cost[0] == 1);
            assert_eq!(layout == plain, needless, "{arch} {layout}");
            terms.push(layout.swizzle().terms().len());
        }
        terms.sort_unstable();
        assert_eq!(terms[22..], [1, 2], "{arch}");
    }
}

#[test]
fn the_wave32_accumulators_are_conflict_free_too() {
    for arch in [Arch::Gfx1100, Arch::Gfx1201, Arch::Gfx1250, Arch::Sm90] {
        for format in [Format::F32, Format::F16, Format::E4m3] {
            for waves in [[4, 1], [2, 2], [1, 4]] {
                let writer = Accumulator::of(arch)[0].block(waves, [1, 1]).unwrap();
                let reader = Distribution::cshuffle(writer.workgroup(), writer.shape(), format);
                let accesses = [LdsAccess::store(writer), LdsAccess::load(reader.unwrap())];
                let layout = Banks::of(arch).solve(format, &accesses).unwrap();
                let (layout, accesses) = in_rows(layout, accesses);
                assert_conflict_free(arch, &layout, &accesses);
            }
        }
    }
}

/// The same problem, transposed if `layout` is column-major. The reference counts along rows.
fn in_rows(layout: LdsLayout, [store, load]: [LdsAccess; 2]) -> (LdsLayout, [LdsAccess; 2]) {
    if layout.descriptor().stride(1) == Some(1) {
        return (layout, [store, load]);
    }
    let [writer, reader] = [store, load].map(|access| access.distribution().transposed());
    (
        layout.transposed().unwrap(),
        [LdsAccess::store(writer), LdsAccess::load(reader)],
    )
}

#[test]
fn a_tile_that_is_read_as_b_is_column_major_although_that_narrows_its_stores() {
    let (wave_size, waves) = (64, 4);
    let writer = Distribution::blocked(Workgroup { wave_size, waves }, [64, 128], [4, 8]).unwrap();
    let registers = [Digit::rows(8, 1), Digit::columns(8, 16), Digit::rows(2, 32)];
    let lanes = [Digit::columns(16, 1), Digit::rows(4, 8)];
    let reader = Distribution::new(&registers, &lanes, &[Digit::copies(waves)]).unwrap();
    let accesses = [LdsAccess::store(writer), LdsAccess::load(reader)];
    let solved = Banks::of(Arch::Gfx942).solve(Format::Bf16, &accesses);
    let (layout, accesses) = in_rows(solved.unwrap(), accesses);
    assert_eq!(layout.descriptor().length(0), 128);
    // Each of the four waves reads 16 KiB, at 128 bytes a cycle.
    let [store, load] = judge(Arch::Gfx942, &layout, &accesses)[..] else {
        panic!("there are two accesses");
    };
    assert_eq!((store[1] + load[1], load), (768, [1, 512]));
}

/// One wave of 32 lanes stores `shape` in vectors, and then loads it with one lane for each row.
fn rows_then_columns(shape: [usize; 2], vector: usize) -> [LdsAccess; 2] {
    let (wave_size, waves) = (32, 1);
    let writer = Distribution::raked(Workgroup { wave_size, waves }, shape, vector);
    let registers = [Digit::columns(shape[1], 1), Digit::rows(shape[0] / 32, 32)];
    let reader = Distribution::new(&registers, &[Digit::rows(32, 1)], &[]);
    [
        LdsAccess::store(writer.unwrap()),
        LdsAccess::load(reader.unwrap()),
    ]
}

#[test]
fn rows_of_128_bytes_get_the_textbook_swizzle_or_the_textbook_padding() {
    let (banks, accesses) = (Banks::of(Arch::Sm90), rows_then_columns([32, 64], 8));
    let solved = banks.solve(Format::F16, &accesses).unwrap();
    assert_eq!(solved.swizzle(), &Swizzle::xor(7, 4, 3).unwrap());
    assert_eq!(
        banks.best_padded(Format::F16, &accesses),
        LdsLayout::padded(Format::F16, [32, 64], 8)
    );
}

#[test]
fn sizes_that_are_not_powers_of_two_take_no_padding_where_a_swizzle_will_do() {
    for arch in [Arch::Sm90, Arch::Gfx1100] {
        for shape in [[96, 64], [32, 48], [32, 96], [96, 80], [32, 24], [32, 192]] {
            let accesses = rows_then_columns(shape, 8);
            let solved = Banks::of(arch).solve(Format::F16, &accesses).unwrap();
            assert_conflict_free(arch, &solved, &accesses);
            assert_eq!(solved.bytes(), shape[0] * shape[1] * 2);
        }
    }
}

#[test]
fn a_tile_of_96_columns_is_padded_until_it_is_conflict_free() {
    let writer = Accumulator::Mfma16x16.block([2, 2], [1, 3]).unwrap();
    let reader = Distribution::cshuffle(writer.workgroup(), [32, 96], Format::F32).unwrap();
    let accesses = [LdsAccess::store(writer), LdsAccess::load(reader)];
    let solved = Banks::of(Arch::Gfx942)
        .solve(Format::F32, &accesses)
        .unwrap();
    assert_conflict_free(Arch::Gfx942, &solved, &accesses);
    assert!(solved.bytes() <= 32 * 128 * 4, "{solved}");
}

#[test]
fn a_gemm_operand_suits_every_step_of_two_readers_whichever_way_it_lies() {
    let (wave_size, waves) = (64, 4);
    let writer = Distribution::raked(Workgroup { wave_size, waves }, [64, 64], 8).unwrap();
    let [narrow, tall] = [16, 32].map(|rows| {
        let lanes = [Digit::rows(rows, 1), Digit::columns(64 / rows, 8)];
        let waves = [Digit::copies(2), Digit::rows(2, rows)];
        Distribution::new(&[Digit::columns(8, 1)], &lanes, &waves).unwrap()
    });
    let banks = Banks::of(Arch::Gfx942);
    for turn in [
        |held: Distribution| held,
        |held: Distribution| held.transposed(),
    ] {
        let [writer, narrow, tall] = [writer, narrow, tall].map(turn);
        let accesses = [
            LdsAccess::store(writer),
            LdsAccess::load(narrow),
            LdsAccess::load(tall),
        ];
        let layout = banks.solve(Format::F16, &accesses).unwrap();
        assert_eq!(layout.bytes(), 64 * 64 * 2);
        // 8 KiB move at 128 bytes a cycle. Each reader holds two copies of the tile, and so loads
        // twice the bytes.
        for (access, cycles) in accesses.iter().zip([64, 128, 128]) {
            let found = banks.conflicts(&layout, access).unwrap();
            assert_eq!((found.width, found.cycles()), (16, cycles), "{layout}");
        }
    }
}

#[test]
fn wider_stores_down_the_columns_are_not_bought_with_conflicts() {
    let writer = Accumulator::Mfma32x32.block([4, 1], [3, 1]).unwrap();
    let reader = Distribution::cshuffle(writer.workgroup(), [384, 32], Format::F32).unwrap();
    let accesses = [LdsAccess::store(writer), LdsAccess::load(reader)];
    let solved = Banks::of(Arch::Gfx942)
        .solve(Format::F32, &accesses)
        .unwrap();
    assert_eq!(Ok(solved), LdsLayout::plain(Format::F32, [384, 32]));
    assert_conflict_free(Arch::Gfx942, &solved, &accesses);
}

/// A distribution of a 32 x 64 tile. It assigns the 11 index bits first to registers and then to
/// lanes. The lowest `vector` bits come first, and the others follow in `order`.
fn dealt(order: &[usize], vector: usize, wave_size: usize) -> Distribution {
    let bits = (0..vector).chain(order.iter().copied().filter(|&bit| bit >= vector));
    let digits: Vec<_> = bits
        .map(|bit| match bit {
            ..6 => Digit::columns(2, 1 << bit),
            _ => Digit::rows(2, 1 << (bit - 6)),
        })
        .collect();
    let (registers, lanes) = digits.split_at(11 - wave_size.ilog2() as usize);
    Distribution::new(registers, lanes, &[]).unwrap()
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 96,
        rng_seed: RngSeed::Fixed(5),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn any_two_distributions_with_equal_vectors_are_solved_without_conflict(
        arch in prop::sample::select(&Arch::ALL[..]),
        format in prop::sample::select(&[Format::F32, Format::F16, Format::E4m3][..]),
        orders in prop::array::uniform2(Just(Vec::from_iter(0..11)).prop_shuffle()),
        vector in 1..=4_usize,
    ) {
        let [writer, reader] = orders.map(|order| dealt(&order, vector, arch.info().usual_wave_size));
        prop_assume!(writer.runs(Axis::Rows)[0].len() == 1);
        let width = (format.bytes() << vector).min(16);
        let accesses = [LdsAccess::store(writer), LdsAccess::load(reader)]
            .map(|access| access.with_width(width).unwrap());
        let layout = Banks::of(arch).solve(format, &accesses).unwrap();
        assert_conflict_free(arch, &layout, &accesses);
        prop_assert_eq!(layout.bytes(), 2048 * format.bytes());
    }
}
