//! Likely mistakes with products. Each must be an error that names its cause.

use anyhow::{Context, Result};
use cubecl::prelude::*;
use wavetile::{
    Axis, Distribution,
    Format::{Bf16, F32},
    Lds, LdsLayout, Operand, Plan, Product, Tile, View, launch,
};

use super::{WAVES, integers};
use crate::{
    Case, Outcome,
    case::case,
    gemm::tensor::{DENSE, Tensor},
    windows::harness::refused,
};

pub(super) fn cases() -> Vec<Case> {
    vec![
        case!(a_product_refuses_on_the_host_shapes_that_cannot_work),
        case!(a_product_refuses_operands_and_accumulators_that_do_not_fit),
    ]
}

fn a_product_refuses_on_the_host_shapes_that_cannot_work(client: &Client) -> Result<Outcome> {
    let plan = Plan::new(client, [64, 64], WAVES)?;
    let with_shape = |shape, waves| Product::with_shape(&plan, shape, waves, [Bf16; 2]);
    let product = with_shape([64, 32, 64], [WAVES, 1])?;
    for depth in [0, 4, 100] {
        refused(product.with_depth(depth), "K must be a multiple of")?;
    }
    refused(product.with_depth(1 << 40), "use a smaller tile")?;
    refused(
        with_shape([64, 64, 64], [2, 1]),
        "are not the plan's 4 waves",
    )?;
    refused(
        with_shape([64, 4, 64], [WAVES, 1]),
        "need a tile that is a multiple of",
    )?;

    let taller = with_shape([128, 32, 64], [WAVES, 1])?;
    refused(product.chain(&taller, Operand::A), "the same rows")?;
    let wider = with_shape([64, 64, 64], [WAVES, 1])?;
    refused(product.chain(&wider, Operand::B), "the same columns")?;

    let layout = |operand, writer| product.lds_layout(plan.target(), operand, &writer);
    let weights = Distribution::raked(plan.workgroup(), [32, 64], 8)?;
    refused(layout(Operand::B, weights), "call `transposed`")?;
    let alone = Plan::new(client, [64, 64], 1)?.raked(8)?;
    refused(layout(Operand::A, alone), "from the same plan")?;
    Ok(Outcome::Passed)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Mistake {
    OtherAccumulators,
    UnequalDepths,
    OperandsExchanged,
    GlobalView,
    WrittenWhileAnotherProductWaits,
    SameStageWrittenEarly,
    PartOfOperandWrittenEarly,
}

/// `product` is 64 x 32 x 64, and `lds` holds its A.
#[cube(launch, address_type = "dynamic")]
fn mistaken(
    input: &View,
    lds: &mut View,
    output: &mut View,
    #[comptime] product: Product,
    #[comptime] mistake: Mistake,
) {
    let a = input.first_window(product.a()).load();
    let b = input.first_window(product.b()).load();
    let mut sums = Tile::splat(product.accumulators(), 0.0);
    if comptime!(mistake == Mistake::OtherAccumulators) {
        a.clone().multiply_accumulate(&a, &b, product);
    } else if comptime!(mistake == Mistake::UnequalDepths) {
        sums.multiply_accumulate(&a, &b.slice(Axis::Rows, 0usize, 32usize), product);
    } else if comptime!(mistake == Mistake::OperandsExchanged) {
        sums.multiply_accumulate(&b, &a, product);
    } else if comptime!(mistake == Mistake::GlobalView) {
        sums.multiply_accumulate(input, &b, product);
    } else if comptime!(mistake != Mistake::WrittenWhileAnotherProductWaits) {
        let layout = comptime!(LdsLayout::plain(Bf16, [64, 64]).expect("it is small"));
        let (bytes, stage) = (comptime!(layout.bytes()), input.length(Axis::Rows));
        let shift = comptime!(128 * usize::from(mistake == Mistake::PartOfOperandWrittenEarly));
        let block = Lds::new(comptime!(3 * bytes));
        let pending = sums.start_product(&block.view_at(layout, stage % 2 * bytes), &b, product);
        let written = block.view_at(layout, stage % 2 * bytes + shift);
        written.first_window(product.a()).store(&a);
        sums = pending.finish();
    } else {
        let first = sums.start_product(lds, &b, product);
        let second = sums.start_product(lds, &b, product);
        sums = first.finish();
        lds.first_window(product.a()).store(&a);
        sums = sums.zip(&second.finish(), |x, y| x + y);
    }
    output.first_window(product.accumulators()).store(&sums);
}

fn a_product_refuses_operands_and_accumulators_that_do_not_fit(client: &Client) -> Result<Outcome> {
    let matrix = integers(client, Bf16, [64, 64])?;
    for (mistake, remedy) in [
        (Mistake::OtherAccumulators, "`Product::accumulators`"),
        (Mistake::UnequalDepths, "A has 64 columns and B has 32 rows"),
        (Mistake::OperandsExchanged, "needs 32 columns"),
        (Mistake::GlobalView, "load a tile from it"),
        (
            Mistake::WrittenWhileAnotherProductWaits,
            "call `finish` first",
        ),
        (Mistake::SameStageWrittenEarly, "call `finish` first"),
        (Mistake::PartOfOperandWrittenEarly, "call `finish` first"),
    ] {
        let mut plan = Plan::new(client, [64, 32], WAVES)?;
        let product = Product::with_shape(&plan, [64, 32, 64], [WAVES, 1], [Bf16; 2])?;
        let input = plan.input(&matrix.view)?;
        let lds = plan.lds(&LdsLayout::plain(Bf16, [64, 64])?)?;
        let output = plan.output(&Tensor::output(client, F32, &[64, 32], DENSE)?.view)?;
        plan.grid([1, 1])?;
        let launched = launch!(plan, mistaken(input, lds, output, product, mistake));
        refused(launched, remedy).with_context(|| format!("{mistake:?}"))?;
    }
    Ok(Outcome::Passed)
}
