//! The bank model, against the published tables and cases worked by hand.

use wavetile_layout::{
    Arch, Banks, Descriptor, Distribution, Extent, Format, LdsAccess, LdsLayout, Swizzle,
    Workgroup, lds::Direction,
};

use crate::reference;

const WAVE: Workgroup = Workgroup {
    wave_size: 32,
    waves: 1,
};
const NVIDIA: Banks = Banks::of(Arch::Sm90);

/// Lane `l` holds all of row `l`.
fn lane_per_row(columns: usize) -> LdsAccess {
    LdsAccess::load(Distribution::raked(WAVE, [32, columns], columns).unwrap())
}

#[test]
fn every_rule_has_the_published_banks_groups_and_assumptions() {
    for arch in Arch::ALL {
        for direction in [Direction::Load, Direction::Store] {
            for width in [1, 2, 4, 8, 16] {
                let (banks, group_of, assumed) = reference::rule(arch, direction, width);
                let rule = Banks::of(arch).rule(direction, width);
                let lanes = arch.info().usual_wave_size;
                let members = |group| (0..lanes).filter(|&l| group_of[l] == group).collect();
                let mut expected: Vec<Vec<usize>> = (0..lanes).map(members).collect();
                expected.retain(|lanes| !lanes.is_empty());
                assert_eq!(
                    (rule.banks, rule.groups(lanes), rule.assumed),
                    (banks, expected, assumed),
                    "{arch} {direction} {width}"
                );
            }
        }
    }
}

#[test]
fn a_column_of_words_conflicts_by_the_common_factor_of_pitch_and_banks() {
    for (pitch, ways) in [(1, 1), (2, 2), (24, 8), (32, 32), (33, 1)] {
        let layout = LdsLayout::padded(Format::F32, [32, 1], pitch - 1).unwrap();
        let found = NVIDIA.conflicts(&layout, &lane_per_row(1)).unwrap();
        let found = [found.ways(), found.cycles(), found.least_cycles()];
        assert_eq!(found, [ways, ways, 1], "{pitch}");
    }
}

#[test]
fn lanes_in_one_word_do_not_conflict_and_copies_do_not_store() {
    let group = Workgroup { waves: 2, ..WAVE };
    let held = Distribution::raked(group, [1, 8], 1).unwrap();
    let layout = LdsLayout::plain(Format::E4m3, [1, 8]).unwrap();
    let [load, store] = [LdsAccess::load(held), LdsAccess::store(held)]
        .map(|access| NVIDIA.conflicts(&layout, &access).unwrap());
    assert_eq!([load.cycles(), store.cycles()], [2, 1]);
    assert!(load.assumed);
}

#[test]
fn a_window_narrows_to_what_padding_swizzle_and_runtime_strides_allow() {
    let width = |layout: LdsLayout| {
        NVIDIA
            .instructions(&layout, &lane_per_row(4))
            .unwrap()
            .width
    };
    let padded = |padding| LdsLayout::padded(Format::F32, [32, 4], padding).unwrap();
    assert_eq!([0, 1, 2, 4].map(padded).map(width), [16, 4, 8, 16]);
    let swizzle = Swizzle::xor(7, 3, 1).unwrap();
    assert_eq!(width(padded(0).swizzled(swizzle).unwrap()), 8);
    let strides = [Extent::Runtime(8), Extent::Static(1)];
    let live = Descriptor::mixed(&[32, 4].map(Extent::Static), &strides).unwrap();
    let promised = |alignment| LdsLayout::with_capacity(Format::F32, live, 1024, alignment);
    assert_eq!([4, 16].map(|a| width(promised(a).unwrap())), [4, 16]);
}

#[test]
fn a_misaligned_access_counts_every_word_and_says_that_this_is_assumed() {
    // Eight lanes at a pitch of 5 words touch words 0 to 38, so banks 0 to 6 can be accessed twice.
    let layout = LdsLayout::padded(Format::F32, [32, 4], 1).unwrap();
    let wide = lane_per_row(4).with_width(16).unwrap();
    let found = NVIDIA.conflicts(&layout, &wide).unwrap();
    assert_eq!((found.width, found.ways(), found.assumed), (16, 2, true));
    assert!(!NVIDIA.conflicts(&layout, &lane_per_row(4)).unwrap().assumed);
}

#[test]
fn cks_plain_layout_conflicts_in_11_of_24_stores_on_gfx942_up_to_8_ways() {
    let mut stores = Vec::new();
    for (format, accesses) in reference::cshuffle_problems() {
        let plain = LdsLayout::plain(format, accesses[0].distribution().shape()).unwrap();
        let [store, _] = accesses.map(|access| {
            let found = Banks::of(Arch::Gfx942).conflicts(&plain, &access).unwrap();
            let expected = reference::conflicts(Arch::Gfx942, &plain, &access, found.width);
            assert_eq!([found.ways(), found.cycles()], expected, "{plain}");
            found.ways()
        });
        stores.push(store);
    }
    let conflicted = stores.iter().filter(|&&ways| ways > 1).count();
    assert_eq!((stores.len(), conflicted), (24, 11));
    assert_eq!(stores.iter().max(), Some(&8));
}

#[test]
fn what_cannot_be_modelled_is_refused_with_its_numbers() {
    let refusal = |shape| {
        let layout = LdsLayout::plain(Format::F32, shape).unwrap();
        let refused = NVIDIA.conflicts(&layout, &lane_per_row(4));
        refused.unwrap_err().to_string()
    };
    assert!(refusal([48, 4]).contains("windows of [32, 4]"));
    assert!(refusal([1 << 20, 4]).contains("16777216 bytes"));
    assert!(lane_per_row(4).with_width(12).is_err());
    assert!(NVIDIA.solve(Format::F32, &[]).is_err());
}
