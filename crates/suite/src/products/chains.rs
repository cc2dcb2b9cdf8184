//! One product's accumulators as an operand of the next.

use anyhow::{Context, Result, ensure};
use cubecl::prelude::*;
use wavetile::{
    Axis, Distribution,
    Format::{self, Bf16, E4m3, E4m3Fnuz, E5m2, E5m2Fnuz, F16, F32},
    Operand, Plan, Product, Reduction, Route, Target, Tile, View, launch,
    target::Fp8Family,
};

use super::{WAVES, product, signs, transposed};
use crate::{
    Case, Outcome,
    case::case,
    gemm::tensor::{DENSE, Tensor},
};

const SIDE: usize = 64;

pub(super) fn cases() -> Vec<Case> {
    vec![
        case!(accumulators_are_the_next_products_a),
        case!(accumulators_are_the_next_products_b),
        case!(independent_products_give_the_same_sums_as_a_chain),
        case!(chained_products_read_lds_and_share_their_row_sums),
    ]
}

/// Rounds and clamps to integers from -4 to 4, which every format holds. The rounding also removes
/// the error of gfx1100's inexact sums.
#[cube]
fn limited(sums: &Tile) -> Tile {
    sums.map(|sum| clamp(sum.round(), -4.0f32, 4.0f32))
}

fn limited_product(a: &[f64], b: &[f64], shape: [usize; 3]) -> Vec<f64> {
    let sums = product(a, b, shape);
    sums.iter().map(|sum| sum.clamp(-4.0, 4.0)).collect()
}

#[cube(launch, address_type = "dynamic")]
fn two_products(
    inputs: &Sequence<View>,
    output: &mut View,
    #[comptime] products: [Product; 2],
    #[comptime] operand: Operand,
) {
    let (first, second) = (comptime!(products[0]), comptime!(products[1]));
    let a = inputs[0].first_window(first.a()).load();
    let b = inputs[1].first_window(first.b()).load();
    let mut inner = Tile::splat(first.accumulators(), 0.0);
    inner.multiply_accumulate(&a, &b, first);
    let inner = limited(&inner);
    let mut sums = Tile::splat(second.accumulators(), 0.0);
    if comptime!(operand == Operand::A) {
        let other = inputs[2].first_window(second.b()).load();
        sums.multiply_accumulate(&inner, &other, second);
    } else {
        let other = inputs[2].first_window(second.a()).load();
        sums.multiply_accumulate(&other, &inner, second);
    }
    output.first_window(second.accumulators()).store(&sums);
}

/// Three different matrices. The first has `formats[0]`, and the other two have `formats[1]`.
fn matrices(client: &Client, formats: [Format; 2]) -> Result<[Tensor; 3]> {
    let all = signs(client, F32, [3 * SIDE, SIDE])?.values;
    let all = Vec::from_iter(all.iter().map(|&value| value as f32));
    let [a, b, c] = [0, 1, 2].map(|number| {
        let values = &all[number * SIDE * SIDE..][..SIDE * SIDE];
        Tensor::new(client, formats[number.min(1)], &[SIDE; 2], DENSE, values)
    });
    Ok([a?, b?, c?])
}

fn check(
    client: &Client,
    formats: [Format; 2],
    operand: Operand,
    waves: [usize; 2],
    is_chained: bool,
) -> Result<()> {
    let mut plan = Plan::new(client, [SIDE; 2], WAVES)?;
    // Without matrix instructions the kernels are long, so f32 uses only a corner of each matrix.
    let k = if formats[0] == F32 { 16 } else { SIDE };
    let mut shape = [SIDE, SIDE, k];
    shape[operand.k_axis().index()] = k;
    let [m, n, _] = shape;
    let one = Product::with_shape(&plan, shape, waves, formats)?;
    let mut products = [
        one,
        Product::with_shape(&plan, shape, waves, [formats[1]; 2])?,
    ];
    if is_chained {
        products = one.chain(&products[1], operand)?;
        let route = products[0]
            .accumulators()
            .route_to(&products[1].operand(operand))?;
        // If several lanes hold the same elements of an operand, the lanes must exchange those elements.
        let has_copies = one
            .a()
            .lane_digits()
            .iter()
            .any(|digit| digit.axis.is_none());
        let most = if has_copies {
            Route::Shuffles
        } else {
            Route::Registers
        };
        ensure!(route <= most, "the accumulators move by {route:?}");
    }
    let (tensors, mut inputs) = (matrices(client, formats)?, SequenceArg::new());
    for tensor in &tensors {
        inputs.push(plan.input(&tensor.view)?);
    }
    let d = Tensor::output(client, F32, &[m, n], DENSE)?;
    let output = plan.output(&d.view)?;
    plan.grid([1, 1])?;
    launch!(plan, two_products(inputs, output, products, operand))?;

    let corner = |number: usize, rows, columns| {
        let rows = tensors[number].values.chunks(SIDE).take(rows);
        Vec::from_iter(rows.flat_map(|row| &row[..columns]).copied())
    };
    let inner = limited_product(&corner(0, m, k), &corner(1, k, n), shape);
    let expected = match operand {
        Operand::A => product(&inner, &corner(2, k, k), shape),
        Operand::B => product(&corner(2, k, k), &inner, shape),
    };
    d.expect_integers(client, &expected)
}

/// Checks 16-bit formats, the device's own two fp8 formats, and f32, which uses plain multiply-adds.
fn in_every_format(client: &Client, operand: Operand, waves: [usize; 2]) -> Result<Outcome> {
    let fp8 = match Target::of(client)?
        .arch
        .and_then(|arch| arch.info().native_fp8)
    {
        Some(Fp8Family::Fnuz) => [E5m2Fnuz, E4m3Fnuz],
        _ => [E5m2, E4m3],
    };
    for formats in [[Bf16; 2], fp8, [F32; 2]] {
        check(client, formats, operand, waves, true).with_context(|| format!("{formats:?}"))?;
    }
    Ok(Outcome::Passed)
}

fn accumulators_are_the_next_products_a(client: &Client) -> Result<Outcome> {
    in_every_format(client, Operand::A, [WAVES, 1])
}

fn accumulators_are_the_next_products_b(client: &Client) -> Result<Outcome> {
    in_every_format(client, Operand::B, [1, WAVES])
}

fn independent_products_give_the_same_sums_as_a_chain(client: &Client) -> Result<Outcome> {
    for waves in [[WAVES, 1], [2, 2]] {
        check(client, [F16; 2], Operand::A, waves, false).with_context(|| format!("{waves:?}"))?;
    }
    Ok(Outcome::Passed)
}

/// Attention's data flow: P = f(Q K^T) and then P V, with all three in LDS. It adds each row's sum
/// of P to the result.
#[cube(launch, address_type = "dynamic")]
fn like_attention(
    inputs: &Sequence<View>,
    tiles: &Sequence<View>,
    output: &mut View,
    #[comptime] copier: Distribution,
    #[comptime] products: [Product; 2],
) {
    let (first, second) = (comptime!(products[0]), comptime!(products[1]));
    let keys = inputs[1].first_window(copier).load().transposed();
    tiles[0]
        .first_window(copier)
        .store(&inputs[0].first_window(copier).load());
    tiles[1]
        .first_window(comptime!(copier.transposed()))
        .store(&keys);
    tiles[2]
        .first_window(copier)
        .store(&inputs[2].first_window(copier).load());
    sync_cube();
    let mut scores = Tile::splat(first.accumulators(), 0.0);
    scores.multiply_accumulate(&tiles[0], &tiles[1], first);
    let weights = limited(&scores);
    let mut sums = Tile::splat(second.accumulators(), 0.0);
    sums.multiply_accumulate(&weights, &tiles[2], second);
    let totals = weights.unmasked().reduce(Axis::Columns, Reduction::Sum);
    let window = output.first_window(second.accumulators());
    window.store(&sums.zip(&totals, |sum, total| sum + total));
}

fn chained_products_read_lds_and_share_their_row_sums(client: &Client) -> Result<Outcome> {
    let mut plan = Plan::new(client, [SIDE; 2], WAVES)?;
    let one = Product::new(&plan, [WAVES, 1], [Bf16; 2])?;
    let products @ [first, second] = one.chain(&one, Operand::A)?;
    let (tensors, copier) = (matrices(client, [Bf16; 2])?, plan.raked(8)?);
    let roles = [
        (first, Operand::A, copier),
        (first, Operand::B, copier.transposed()),
        (second, Operand::B, copier),
    ];
    let (mut inputs, mut tiles) = (SequenceArg::new(), SequenceArg::new());
    for (tensor, (product, operand, writer)) in tensors.iter().zip(roles) {
        inputs.push(plan.input(&tensor.view)?);
        tiles.push(plan.lds(&product.lds_layout(plan.target(), operand, &writer)?)?);
    }
    let d = Tensor::output(client, F32, &[SIDE; 2], DENSE)?;
    let output = plan.output(&d.view)?;
    plan.grid([1, 1])?;
    launch!(
        plan,
        like_attention(inputs, tiles, output, copier, products)
    )?;

    let [q, k, v] = tensors.map(|tensor| tensor.values);
    let weights = limited_product(&q, &transposed(&k, SIDE), [SIDE; 3]);
    let mut expected = product(&weights, &v, [SIDE; 3]);
    for (sums, weights) in expected.chunks_mut(SIDE).zip(weights.chunks(SIDE)) {
        let total: f64 = weights.iter().sum();
        sums.iter_mut().for_each(|sum| *sum += total);
    }
    d.expect_integers(client, &expected)?;
    Ok(Outcome::Passed)
}
