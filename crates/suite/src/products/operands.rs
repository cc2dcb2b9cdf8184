//! Operands of any depth, from registers in any distribution and from LDS.

use anyhow::{Context, Result, ensure};
use cubecl::prelude::*;
use wavetile::{
    Arch, Axis, Distribution,
    Format::{Bf16, F16, F32},
    Lds, Operand, Origin, Plan, Product, Staging, TensorView, Tile, View,
    half::bf16,
    launch, sync_operands,
};

use super::{WAVES, integers, product, transposed};
use crate::{
    Case, Outcome,
    case::case,
    gemm::tensor::{DENSE, Tensor},
};

pub(super) fn cases() -> Vec<Case> {
    vec![
        case!(a_product_takes_any_depth_and_operands_in_any_distribution),
        case!(a_product_adds_nothing_for_what_a_map_made_of_elements_beyond_k),
        case!(a_product_ends_where_its_shorter_operand_does),
        case!(a_stage_adds_nothing_for_what_a_map_made_of_elements_beyond_k),
        case!(one_operand_in_lds_serves_two_pending_products),
        case!(a_tile_in_registers_is_multiplied_by_a_cut_view_of_lds),
    ]
}

#[cube(launch, address_type = "dynamic")]
fn of_tiles(
    a: &View,
    b: &View,
    output: &mut View,
    #[comptime] held: [Distribution; 2],
    #[comptime] product: Product,
    #[comptime] maps: bool,
) {
    let mut left = a.first_window(comptime!(held[0])).load();
    let mut right = b.first_window(comptime!(held[1])).load();
    if comptime!(maps) {
        left = left.map(|x| x + 1.0f32);
        right = right.map(|x| 4.0f32 / x);
    }
    let mut sums = Tile::splat(product.accumulators(), 0.0);
    sums.multiply_accumulate(&left, &right, product);
    output.first_window(product.accumulators()).store(&sums);
}

fn a_product_takes_any_depth_and_operands_in_any_distribution(client: &Client) -> Result<Outcome> {
    // The plan's tile has a different shape from the product's.
    let new_plan = || Plan::new(client, [64, 128], WAVES);
    let usual = Product::with_shape(&new_plan()?, [32, 64, 32], [2, 2], [F16; 2])?;
    let least = usual.instruction().shape[2];
    for (k, is_raked) in [(3 * least, false), (64, true)] {
        let (mut plan, deep) = (new_plan()?, usual.with_depth(k)?);
        let (a, b) = (
            integers(client, F16, [32, k])?,
            integers(client, F16, [k, 64])?,
        );
        let d = Tensor::output(client, F32, &[32, 64], DENSE)?;
        let raked = |shape| Distribution::raked(plan.workgroup(), shape, 8);
        let held = match is_raked {
            true => [raked([32, k])?, raked([k, 64])?],
            false => [deep.a(), deep.b()],
        };
        let (left, right) = (plan.input(&a.view)?, plan.input(&b.view)?);
        let output = plan.output(&d.view)?;
        plan.grid([1, 1])?;
        launch!(plan, of_tiles(left, right, output, held, usual, false))?;
        d.expect_integers(client, &product(&a.values, &b.values, [32, 64, k]))
            .with_context(|| format!("K is {k}"))?;
    }
    Ok(Outcome::Passed)
}

/// A and B with a ragged K, and the product of `a + 1` and `4 / b`. Beyond K those maps give 1 and
/// infinity.
fn mapped_problem(client: &Client, [m, n, k]: [usize; 3]) -> Result<([Tensor; 3], Vec<f64>)> {
    let a = integers(client, Bf16, [m, k])?;
    let b = Tensor::drawn(client, Bf16, &[k, n], DENSE, |rng| {
        [1.0, -2.0, 4.0][rng.usize(..3)]
    })?;
    let left = Vec::from_iter(a.values.iter().map(|x| x + 1.0));
    let right = Vec::from_iter(b.values.iter().map(|x| 4.0 / x));
    let d = Tensor::output(client, F32, &[m, n], DENSE)?;
    Ok(([a, b, d], product(&left, &right, [m, n, k])))
}

fn a_product_adds_nothing_for_what_a_map_made_of_elements_beyond_k(
    client: &Client,
) -> Result<Outcome> {
    let ([a, b, d], expected) = mapped_problem(client, [32, 32, 37])?;
    let mut plan = Plan::new(client, [32, 32], WAVES)?;
    let product = Product::with_shape(&plan, [32, 32, 64], [2, 2], [Bf16; 2])?;
    let (a, b) = (plan.input(&a.view)?, plan.input(&b.view)?);
    let output = plan.output(&d.view)?;
    plan.grid([1, 1])?;
    let held = [product.a(), product.b()];
    launch!(plan, of_tiles(a, b, output, held, product, true))?;
    d.expect_integers(client, &expected)?;
    Ok(Outcome::Passed)
}

fn a_product_ends_where_its_shorter_operand_does(client: &Client) -> Result<Outcome> {
    let (side, k) = (32, 37);
    let short = integers(client, Bf16, [k, side])?;
    let mut values = Vec::from_iter(short.values.iter().map(|&it| bf16::from_f64(it)));
    values.resize(64 * side, bf16::NAN);
    let long = TensorView::from_slice(client, &values, &[64, side])?;
    let expected = product(
        &transposed(&short.values, side),
        &short.values,
        [side, side, k],
    );
    for (a, b) in [(&short.view, &long), (&long, &short.view)] {
        let d = Tensor::output(client, F32, &[side; 2], DENSE)?;
        let mut plan = Plan::new(client, [side; 2], WAVES)?;
        let product = Product::with_shape(&plan, [side, side, 64], [2, 2], [Bf16; 2])?;
        let (a, b) = (plan.input(&a.transpose()?)?, plan.input(b)?);
        let output = plan.output(&d.view)?;
        plan.grid([1, 1])?;
        let held = [product.a(), product.b()];
        launch!(plan, of_tiles(a, b, output, held, product, false))?;
        d.expect_integers(client, &expected)?;
    }
    Ok(Outcome::Passed)
}

#[cube(launch, address_type = "dynamic")]
fn through_a_stage(a: &View, b: &View, lds: &Lds, output: &mut View, #[comptime] staging: Staging) {
    let (stage, held) = (
        lds.stage(staging, 0),
        comptime!(staging.product().accumulators()),
    );
    let left = a.first_window(staging.a()).load();
    let right = b.first_window(staging.b()).load();
    stage.a().store(&left.map(|x| x + 1.0f32));
    stage.b().store(&right.map(|x| 4.0f32 / x).convert(Bf16));
    stage.sync();
    let sums = stage.start_product(&Tile::splat(held, 0.0)).finish();
    output.first_window(held).store(&sums);
}

fn a_stage_adds_nothing_for_what_a_map_made_of_elements_beyond_k(
    client: &Client,
) -> Result<Outcome> {
    let ([a, b, d], expected) = mapped_problem(client, [64, 64, 37])?;
    let mut plan = Plan::new(client, [64, 64], WAVES)?;
    let product = Product::new(&plan, [WAVES, 1], [Bf16; 2])?;
    let staging = Staging::new(plan.target(), product, [&a.view, &b.view], 64)?;
    let (a, b) = (plan.input(&a.view)?, plan.input(&b.view)?);
    let output = plan.output(&d.view)?;
    plan.grid([1, 1])?;
    let lds = plan.lds_block(staging.bytes())?;
    launch!(plan, through_a_stage(a, b, lds, output, staging))?;
    d.expect_integers(client, &expected)?;
    Ok(Outcome::Passed)
}

/// X times a K x N matrix, and the same X times the transpose of an N x K matrix.
#[cube(launch, address_type = "dynamic")]
fn gate_and_up(
    inputs: &Sequence<View>,
    tiles: &Sequence<View>,
    output: &mut View,
    #[comptime] copiers: [Distribution; 3],
    #[comptime] product: Product,
) {
    #[unroll]
    for number in 0..3usize {
        let copier = comptime!(copiers[number]);
        let loaded = inputs[number].first_window(copier).load();
        if comptime!(number == 2) {
            tiles[number]
                .transposed()
                .first_window(copier)
                .store(&loaded);
        } else {
            tiles[number].first_window(copier).store(&loaded);
        }
    }
    sync_operands();
    let held = product.accumulators();
    let zeros = Tile::splat(held, 0.0);
    let gate = zeros.start_product(&tiles[0], &tiles[1], product);
    let up = zeros.start_product(&tiles[0], &tiles[2], product);
    output.first_window(held).store(&gate.finish());
    output.window(held, &Origin::at(64, 0)).store(&up.finish());
}

fn one_operand_in_lds_serves_two_pending_products(client: &Client) -> Result<Outcome> {
    let [m, n, k] = [64, 64, 128];
    let mut plan = Plan::new(client, [2 * m, n], WAVES)?;
    let tiled = Product::with_shape(&plan, [m, n, 32], [WAVES, 1], [Bf16; 2])?;
    let (mut inputs, mut tiles) = (SequenceArg::new(), SequenceArg::new());
    let (mut values, mut copiers, mut layouts) = (Vec::new(), Vec::new(), Vec::new());
    for (number, shape) in [[m, k], [k, n], [n, k]].into_iter().enumerate() {
        // The seed depends on the format, so the first and the last matrix get different values.
        let tensor = integers(client, [Bf16, Bf16, F32][number], shape)?;
        let copier = Distribution::raked(plan.workgroup(), shape, 8)?;
        let (operand, writer) = match number {
            0 => (Operand::A, copier),
            1 => (Operand::B, copier),
            _ => (Operand::B, copier.transposed()),
        };
        let layout = tiled.lds_layout(plan.target(), operand, &writer)?;
        inputs.push(plan.input(&tensor.view)?);
        tiles.push(plan.lds(&layout)?);
        values.push(tensor.values);
        copiers.push(copier);
        layouts.push(layout);
    }
    let has_wgmma = tiled.instruction().arch.map(Arch::family) == Some(wavetile::Family::Hopper);
    for b in &layouts[1..] {
        ensure!(
            tiled.is_asynchronous(&[layouts[0], *b]) == has_wgmma,
            "B in {b}"
        );
    }
    let d = Tensor::output(client, F32, &[2 * m, n], DENSE)?;
    let output = plan.output(&d.view)?;
    plan.grid([1, 1])?;
    let copiers = [copiers[0], copiers[1], copiers[2]];
    launch!(plan, gate_and_up(inputs, tiles, output, copiers, tiled))?;
    let results = [values[1].clone(), transposed(&values[2], k)];
    let expected = results.map(|b| product(&values[0], &b, [m, n, k]));
    d.expect_integers(client, &expected.concat())?;
    Ok(Outcome::Passed)
}

/// The product of A and the first rows of B, which lie in LDS. `ends` has that many rows.
#[cube(launch, address_type = "dynamic")]
fn with_a_cut_view(
    a: &View,
    b: &View,
    ends: &View,
    lds: &mut View,
    output: &mut View,
    #[comptime] copier: Distribution,
    #[comptime] product: Product,
) {
    lds.first_window(copier)
        .store(&b.first_window(copier).load());
    sync_cube();
    let left = a.first_window(product.a()).load();
    let mut sums = Tile::splat(product.accumulators(), 0.0);
    let right = lds.until(Axis::Rows, ends.length(Axis::Rows));
    sums.multiply_accumulate(&left, &right, product);
    output.first_window(product.accumulators()).store(&sums);
}

fn a_tile_in_registers_is_multiplied_by_a_cut_view_of_lds(client: &Client) -> Result<Outcome> {
    let (side, cut) = (64, 41);
    let mut plan = Plan::new(client, [side; 2], WAVES)?;
    let tiled = Product::with_shape(&plan, [side; 3], [2, 2], [F16; 2])?;
    let (a, b) = (
        integers(client, F16, [side; 2])?,
        integers(client, Bf16, [side; 2])?,
    );
    let (copier, d) = (
        plan.blocked([4, 8])?,
        Tensor::output(client, F32, &[side; 2], DENSE)?,
    );
    let (left, right) = (plan.input(&a.view)?, plan.input(&b.view)?);
    let ends = plan.input(&b.view.slice(0, 0..cut)?)?;
    let lds = plan.lds_tile(F16, &copier, &tiled.b())?;
    let output = plan.output(&d.view)?;
    plan.grid([1, 1])?;
    launch!(
        plan,
        with_a_cut_view(left, right, ends, lds, output, copier, tiled)
    )?;
    let mut kept = b.values;
    kept[cut * side..].fill(0.0);
    d.expect_integers(client, &product(&a.values, &kept, [side; 3]))?;
    Ok(Outcome::Passed)
}
