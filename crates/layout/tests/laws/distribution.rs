//! Distributions: in every form, exactly one lane stores each element.

use std::collections::HashMap;

use proptest::prelude::*;
use wavetile_layout::{Axis, Digit, Distribution, Workgroup};

use crate::{indices, seeded};

fn blocked() -> impl Strategy<Value = (Distribution, [usize; 2])> {
    let factor = || prop::sample::select(vec![1, 2, 3, 4, 6, 8, 16]);
    let block = (1..3_usize, prop::sample::select(vec![1, 2, 3, 4]));
    (
        prop::sample::select(vec![32, 64]),
        1..7_usize,
        block,
        factor(),
        factor(),
    )
        .prop_map(|(wave_size, waves, (height, width), down, across)| {
            let shape = [height * down, width * across];
            (
                Distribution::blocked(Workgroup { wave_size, waves }, shape, [height, width])
                    .unwrap(),
                shape,
            )
        })
}

/// Each wave, lane and register.
fn holders(distribution: &Distribution) -> Vec<Vec<usize>> {
    let Workgroup { wave_size, waves } = distribution.workgroup();
    indices(&[waves, wave_size, distribution.registers()])
}

/// The wave, lane, row and column of every element that is held, in order.
fn elements_of_lanes(distribution: &Distribution) -> Vec<([usize; 2], [usize; 2])> {
    let element = |at: Vec<usize>| ([at[0], at[1]], distribution.position(at[0], at[1], at[2]));
    let mut elements: Vec<_> = holders(distribution).into_iter().map(element).collect();
    elements.sort();
    elements
}

fn assert_one_storing_owner(distribution: &Distribution, shape: [usize; 2]) {
    let storing = holders(distribution)
        .into_iter()
        .filter(|at| distribution.stores(at[0], at[1]));
    let mut stored: Vec<_> = storing
        .map(|at| distribution.position(at[0], at[1], at[2]).to_vec())
        .collect();
    stored.sort();
    assert_eq!(stored, indices(&shape), "{distribution}");
}

proptest! {
    #![proptest_config(seeded(100))]

    #[test]
    fn each_element_has_exactly_one_storing_owner((distribution, [rows, columns]) in blocked()) {
        assert_one_storing_owner(&distribution, [rows, columns]);
        assert_one_storing_owner(&distribution.transposed(), [columns, rows]);
        assert_one_storing_owner(&distribution.reduced(Axis::Rows), [1, columns]);
        assert_one_storing_owner(&distribution.reduced(Axis::Columns), [rows, 1]);
    }

    #[test]
    fn short_runs_still_cover_the_tile((whole, shape) in blocked(), power in 0..8) {
        let workgroup = whole.workgroup();
        let found = Distribution::blocked_in_runs(workgroup, shape, [1, 1], 1_usize << power);
        let usual = Distribution::blocked(workgroup, shape, [1, 1]);
        if let (Ok(found), Ok(usual)) = (found, usual) {
            assert_one_storing_owner(&found, shape);
            prop_assert_eq!(found.registers(), usual.registers());
        }
    }

    #[test]
    fn a_column_and_a_row_pair_to_the_tile_that_they_come_from((whole, _) in blocked()) {
        let [row, column] = Axis::BOTH.map(|axis| whole.reduced(axis));
        prop_assert_eq!(column.paired_with(&whole), Some(whole));
        let paired = column.paired_with(&row).expect("they come from one tile");
        prop_assert_eq!(row.paired_with(&column), Some(paired));
        prop_assert_eq!(elements_of_lanes(&paired), elements_of_lanes(&whole));
    }

    #[test]
    fn two_tiles_of_one_shape_pair_only_if_each_lane_holds_the_same_elements(
        (first, shape) in blocked(),
        block in prop::array::uniform2(1..3_usize),
    ) {
        if let Ok(second) = Distribution::blocked(first.workgroup(), shape, block) {
            let are_alike = elements_of_lanes(&first) == elements_of_lanes(&second);
            prop_assert_eq!(first.paired_with(&second), are_alike.then_some(first));
        }
    }

    #[test]
    fn a_lane_holds_the_value_of_each_block_that_it_holds_part_of(
        (distribution, _) in blocked(),
        block in prop::array::uniform2(prop::sample::select(vec![1, 2, 4])),
    ) {
        // Blocks that do not divide the tile, or cut a digit unevenly, are refused.
        if let Ok(coarse) = distribution.per_block(block) {
            let mut held: HashMap<_, Vec<_>> = HashMap::new();
            for at in holders(&coarse) {
                held.entry((at[0], at[1])).or_default().push(coarse.position(at[0], at[1], at[2]));
            }
            for at in holders(&distribution) {
                let [row, column] = distribution.position(at[0], at[1], at[2]);
                prop_assert!(held[&(at[0], at[1])].contains(&[row / block[0], column / block[1]]));
            }
        }
    }
}

#[test]
fn the_case_worked_in_the_module_comment_holds() {
    let registers = [Digit::columns(2, 1), Digit::rows(2, 2)];
    let distribution =
        Distribution::new(&registers, &[Digit::columns(2, 2), Digit::rows(2, 1)], &[]).unwrap();
    assert_eq!(distribution.position(0, 1, 3), [2, 3]);
    assert_eq!(
        distribution,
        Distribution::raked(
            Workgroup {
                wave_size: 4,
                waves: 1
            },
            [4, 4],
            2
        )
        .unwrap()
    );
}

#[test]
fn sixteen_waves_take_two_accesses_a_lane_on_wave64_and_four_on_wave32() {
    for (wave_size, accesses) in [(64, 2), (32, 4)] {
        let raked = Distribution::raked(
            Workgroup {
                wave_size,
                waves: 16,
            },
            [512, 32],
            8,
        )
        .unwrap();
        assert_eq!(raked.runs(Axis::Columns).len(), accesses);
    }
}

#[test]
fn digits_that_skip_or_repeat_a_coordinate_are_refused() {
    for step in [1, 4] {
        let error = Distribution::new(&[Digit::columns(2, 1)], &[Digit::columns(32, step)], &[])
            .unwrap_err();
        assert!(
            error
                .to_string()
                .contains("no digit moves along the columns by 2"),
            "{error}"
        );
    }
}

#[test]
fn lanes_go_down_the_rows_after_a_run() {
    let workgroup = Workgroup {
        wave_size: 32,
        waves: 2,
    };
    let found = Distribution::blocked_in_runs(workgroup, [2, 64], [1, 2], 8).unwrap();
    let places =
        [(0, 7), (0, 8), (0, 16), (1, 0)].map(|(wave, lane)| found.position(wave, lane, 0));
    assert_eq!(places, [[0, 14], [1, 0], [0, 16], [0, 32]]);
    assert!(Distribution::blocked_in_runs(workgroup, [2, 64], [1, 2], 0).is_err());
}
