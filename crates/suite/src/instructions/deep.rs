//! Products that switch to an MMA instruction with a larger K, where the problem's K allows it.

use anyhow::{Context, Result, ensure};
use cubecl::prelude::*;
use wavetile::{
    Distribution,
    Format::{E4m3, E5m2, F32},
    Operand, Origin, Plan, Product, Target, Tile, View,
    isa::MatrixInstruction,
    launch,
};

use crate::{
    Case, Outcome,
    case::case,
    gemm::tensor::{self, DENSE, Tensor},
};

pub(super) fn cases() -> Vec<Case> {
    vec![case!(quick an_fp8_product_is_right_whether_or_not_k_suits_the_deep_instruction)]
}

/// A is in registers and B in LDS. The product `tail` then adds the zeros beyond the end of K.
#[cube(launch, address_type = "dynamic")]
fn multiply(
    a: &View,
    b: &View,
    lds: &mut View,
    output: &mut View,
    #[comptime] copier: Distribution,
    #[comptime] product: Product,
    #[comptime] tail: Product,
) {
    lds.first_window(copier)
        .store(&b.first_window(copier).load());
    sync_cube();
    let mut sums = Tile::splat(product.accumulators(), 0.0);
    sums.multiply_accumulate(&a.first_window(product.a()).load(), lds, product);
    let k = comptime!(product.depth());
    let left = a.window(tail.a(), &Origin::at(0usize, k)).load();
    let right = b.window(tail.b(), &Origin::at(k, 0usize)).load();
    sums.multiply_accumulate(&left, &right, tail);
    output.first_window(product.accumulators()).store(&sums);
}

fn an_fp8_product_is_right_whether_or_not_k_suits_the_deep_instruction(
    client: &Client,
) -> Result<Outcome> {
    let target = Target::of(client)?;
    let all = target.arch.into_iter().flat_map(MatrixInstruction::all);
    let has_deeper = |it: &MatrixInstruction| it.greatest_depth() > it.shape[2];
    let mixed = all.filter(|it| it.formats == [E4m3, E5m2] && it.runs_on(&target));
    let instructions = Vec::from_iter(mixed.filter(has_deeper));
    if instructions.is_empty() {
        let reason = "this device has no fp8 matrix instruction of two depths";
        return Ok(Outcome::Skipped(reason.into()));
    }
    for instruction in instructions {
        let plain = Product::with_instruction(instruction, [64; 2], [2, 1])?;
        // The first product of this chain computes its transpose, so its formats are swapped.
        let [swapped, _] = plain.chain(&plain, Operand::A)?;
        ensure!(
            swapped.accumulators() != plain.accumulators(),
            "it is not swapped"
        );
        for (product, k) in [(plain, 96), (plain, 256), (swapped, 128)] {
            check(client, product.with_depth(k)?)
                .with_context(|| instruction.for_depth(k).to_string())?;
        }
    }
    Ok(Outcome::Passed)
}

fn check(client: &Client, product: Product) -> Result<()> {
    let tail = product.with_depth(product.instruction().shape[2])?;
    let ([m, n], k) = (product.accumulators().shape(), product.depth());
    let a = Tensor::drawn(client, E4m3, &[m, k], DENSE, tensor::integer)?;
    let b = Tensor::drawn(client, E5m2, &[k, n], DENSE, tensor::integer)?;
    let d = Tensor::output(client, F32, &[m, n], DENSE)?;
    let mut plan = Plan::new(client, [m, n], 2)?;
    let copier = Distribution::raked(plan.workgroup(), [k, n], 16)?;
    let layout = product.lds_layout(plan.target(), Operand::B, &copier)?;
    let (left, right) = (plan.input(&a.view)?, plan.input(&b.view)?);
    let (lds, output) = (plan.lds(&layout)?, plan.output(&d.view)?);
    plan.grid([1, 1])?;
    launch!(
        plan,
        multiply(left, right, lds, output, copier, product, tail)
    )?;
    let sums = tensor::product(&a.values, &b.values, 1, [m, n, k]);
    d.expect_integers(client, &Vec::from_iter(sums.iter().map(|sum| sum.value)))
}
