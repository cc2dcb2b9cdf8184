//! The defining laws of the host-side model, checked at every coordinate of seeded random cases.

mod algebra;
mod boxes;
mod descriptor;
mod distribution;
mod layout;

use proptest::test_runner::{Config, RngSeed};

fn seeded(cases: u32) -> Config {
    Config {
        cases,
        rng_seed: RngSeed::Fixed(2),
        failure_persistence: None,
        ..Config::default()
    }
}

/// Every index of a tensor of `lengths`, in row-major order.
fn indices(lengths: &[usize]) -> Vec<Vec<usize>> {
    lengths.iter().fold(vec![Vec::new()], |outer, &length| {
        outer
            .iter()
            .flat_map(|index| (0..length).map(move |i| [index, &[i][..]].concat()))
            .collect()
    })
}

fn extent(value: usize, is_static: bool) -> wavetile_layout::Extent {
    match is_static {
        true => wavetile_layout::Extent::Static(value),
        false => wavetile_layout::Extent::Runtime(value),
    }
}
