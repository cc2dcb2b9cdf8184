//! Layouts compose and invert, and the route between two distributions follows from that.

use std::collections::HashSet;

use proptest::prelude::*;
use wavetile_layout::{
    Arch, Axis, Chip, Digit, Distribution, Format, Layout, LdsLayout, Mode, Route, Swizzle,
    Workgroup, lds::Passes,
};

use crate::{indices, seeded};

const WORKGROUP: Workgroup = Workgroup {
    wave_size: 8,
    waves: 4,
};
const SHAPE: [usize; 2] = [8, 24];

/// A layout with arbitrary modes, so that many pairs do not compose.
fn any_layout() -> impl Strategy<Value = Layout<2, 2>> {
    let step = prop::sample::select(vec![1, 1, 2, 3, 4, 6, 8]);
    let mode = (2..5_usize, prop::option::weighted(0.9, 0..2_usize), step);
    let mode = mode.prop_map(|(size, output, step)| Mode { size, output, step });
    prop::array::uniform2(prop::collection::vec(mode, 0..3))
        .prop_map(|inputs| Layout::new(inputs).unwrap())
}

/// A one-to-one map of a 16 x 16 square onto itself, which moves whole bits.
fn permutation() -> impl Strategy<Value = Layout<2, 2>> {
    let bits = Vec::from_iter((0..8).map(|bit| Mode::new(2, 1 << (bit % 4), bit / 4)));
    let halves = |bits: Vec<Mode>| Layout::new([bits[..4].to_vec(), bits[4..].to_vec()]).unwrap();
    Just(bits).prop_shuffle().prop_map(halves)
}

/// Any distribution of `SHAPE` whose factor of 3 lies in the registers. Some replicate elements.
fn distribution() -> impl Strategy<Value = Distribution> {
    let mut bits = vec![Digit::copies(2); 2];
    bits.extend(
        [1, 2, 4]
            .into_iter()
            .flat_map(|it| [Digit::rows(2, it), Digit::columns(2, it)]),
    );
    Just(bits).prop_shuffle().prop_map(|bits| {
        let mut registers = vec![Digit::columns(3, 8)];
        registers.extend(bits[5..].iter().filter(|digit| digit.axis.is_some()));
        Distribution::new(&registers, &bits[..3], &bits[3..5]).unwrap()
    })
}

fn points<const N: usize>(lengths: [usize; N]) -> impl Iterator<Item = [usize; N]> {
    indices(&lengths)
        .into_iter()
        .map(|it| it.try_into().unwrap())
}

/// The elements that some lanes of one wave hold.
fn held(it: &Distribution, wave: usize, lanes: std::ops::Range<usize>) -> HashSet<[usize; 2]> {
    let of_lane = |lane| (0..it.registers()).map(move |register| it.position(wave, lane, register));
    lanes.flat_map(of_lane).collect()
}

proptest! {
    #![proptest_config(seeded(4000))]

    #[test]
    fn a_composition_is_one_layout_after_the_other_or_an_error(a in any_layout(), b in any_layout()) {
        if let Ok(both) = a.then(&b) {
            prop_assert_eq!(both.lengths(), a.lengths());
            for point in points(a.lengths()) {
                prop_assert_eq!(both.apply(point), b.apply(a.apply(point).unwrap()));
            }
        }
    }

    #[test]
    fn an_inverse_gives_inputs_with_the_same_outputs_or_is_an_error(a in any_layout()) {
        if let Ok(inverse) = a.inverse() {
            for point in points(a.lengths()) {
                let image = a.apply(point).unwrap();
                let first = inverse.apply(image).unwrap();
                prop_assert!(a.apply(first) == Some(image) && first[0] <= point[0] && first[1] <= point[1]);
            }
        }
    }
}

proptest! {
    #![proptest_config(seeded(300))]

    #[test]
    fn permutations_form_a_group(a in permutation(), b in permutation(), c in permutation()) {
        let identity = Layout::identity([16, 16])?;
        prop_assert_eq!(a.then(&b)?.then(&c)?, a.then(&b.then(&c)?)?);
        prop_assert_eq!([a.then(&identity)?, identity.then(&a)?], [a.clone(), a.clone()]);
        prop_assert_eq!(a.then(&a.inverse()?)?, identity);
        prop_assert_eq!(a.then(&b)?.inverse()?, b.inverse()?.then(&a.inverse()?)?);
    }

    #[test]
    fn the_inverse_of_a_distribution_names_the_lane_that_stores(it in distribution()) {
        prop_assert_eq!(Distribution::from_layout(&it.layout())?, it);
        let holders = it.layout().inverse()?;
        for position in points(SHAPE) {
            let [register, lane, wave] = holders.apply(position).unwrap();
            prop_assert!(it.position(wave, lane, register) == position && it.stores(wave, lane));
        }
    }

    #[test]
    fn a_distribution_composed_with_an_lds_layout_gives_each_lanes_addresses(
        it in distribution(),
        padding in 0..9_usize,
        (from, onto) in (5..9_usize, 1..5_usize),
    ) {
        let swizzle = Swizzle::xor(from, onto, 2)?;
        prop_assert_eq!(swizzle.then(&swizzle.inverse()), Swizzle::NONE);
        let layout = LdsLayout::padded(Format::F16, SHAPE, padding)?.swizzled(swizzle)?;
        let (addresses, mut used) = (layout.addresses(&it)?, HashSet::new());
        for [wave, lane, register] in points([WORKGROUP.waves, WORKGROUP.wave_size, it.registers()]) {
            let position @ [row, column] = it.position(wave, lane, register);
            let plain = 2 * (row * (SHAPE[1] + padding) + column);
            let byte = plain ^ (plain >> from & 3) << onto;
            prop_assert_eq!(addresses.of(wave, lane, register), Some(byte));
            prop_assert_eq!(layout.position_at(byte)?, Some(position));
            used.insert(byte);
        }
        for byte in (0..layout.bytes() + 4).filter(|byte| !used.contains(byte)) {
            prop_assert_eq!(layout.position_at(byte)?, None);
        }
    }

    #[test]
    fn the_route_is_the_cheapest_that_can_work(from in distribution(), other in distribution(), keep in 0..3) {
        // Two random distributions seldom have the same wave digits, so some pairs are given the same
        // ones.
        let mut lower = [from.register_digits(), from.lane_digits()].concat();
        lower.retain(|digit| digit.axis.is_some());
        let to = match keep {
            0 => other,
            1 => Distribution::new(&lower, &[Digit::copies(8)], &from.wave_digits())?,
            _ => Distribution::new(&Vec::from_iter(from.register_digits().into_iter().rev()), &from.lane_digits(), &from.wave_digits())?,
        };
        for (from, to) in [(from, to), (to, from)] {
            let has_all = |count: usize| points([WORKGROUP.waves, WORKGROUP.wave_size / count]).all(|[wave, group]| {
                let lanes = group * count..(group + 1) * count;
                held(&to, wave, lanes.clone()).is_subset(&held(&from, wave, lanes))
            });
            let expected = match () {
                _ if from == to => Route::Same,
                _ if has_all(1) => Route::Registers,
                _ if has_all(WORKGROUP.wave_size) => Route::Shuffles,
                _ => Route::Lds,
            };
            prop_assert_eq!(from.route_to(&to)?, expected, "{} to {}", from, to);
        }
    }

    #[test]
    fn passes_through_short_lds_move_each_element_once(from in distribution(), to in distribution()) {
        let bytes = SHAPE[0] * SHAPE[1] * 4 / 3;
        let passes = Passes::new(&Chip::of(Arch::Gfx1201), Format::F32, [from, to], bytes)?;
        prop_assert!(passes.layout.bytes() <= bytes);
        let mut moved = HashSet::new();
        for registers in &passes.registers {
            // The writer and the reader must put each element at the same position in the pass's part
            // of the tile.
            let [written, read] = [(0, from), (1, to)].map(|(side, whole)| {
                let threads = points([WORKGROUP.waves, WORKGROUP.wave_size, registers[side].len()]);
                HashSet::<_>::from_iter(threads.map(|[wave, lane, place]| {
                    (passes.parts[side].position(wave, lane, place), whole.position(wave, lane, registers[side][place]))
                }))
            });
            prop_assert_eq!(&written, &read);
            prop_assert!(read.into_iter().all(|it| moved.insert(it.1)));
        }
        prop_assert_eq!(moved.len(), SHAPE[0] * SHAPE[1]);
    }

    #[test]
    fn a_slice_of_any_length_has_a_distribution(it in distribution(), length in 1..=SHAPE[1]) {
        let sliced = it.sliced(Axis::Columns, length)?;
        prop_assert_eq!((sliced.shape(), sliced.workgroup()), ([SHAPE[0], length], WORKGROUP));
    }
}

#[test]
fn modes_that_carry_overlap_or_overflow_are_refused() {
    let line = |modes: &[(usize, usize)]| {
        let modes = modes.iter().map(|&(size, step)| Mode::new(size, step, 0));
        Layout::<1, 1>::new([modes.collect()])
    };
    let swapped = line(&[(2, 3), (3, 1)]).unwrap();
    let doubled = line(&[(2, 1), (2, 1)]).unwrap();
    for (refused, cause) in [
        (line(&[(3, 1)]).unwrap().then(&swapped), "does not fit"),
        (line(&[(8, 1)]).unwrap().then(&swapped), "does not fit"),
        (doubled.then(&swapped), "does not fit"),
        (doubled.inverse(), "has no inverse"),
        (line(&[(0, 1)]), "a size of 1 or more"),
        (line(&[(1 << 40, 1), (1 << 40, 1)]), "reach too far"),
    ] {
        let message = refused.unwrap_err().to_string();
        assert!(message.contains(cause), "{message}");
    }
}
