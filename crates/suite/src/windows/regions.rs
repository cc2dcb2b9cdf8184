//! Regions of views and the copies between them, in users' kernels and in large conversions.

use anyhow::Result;
use cubecl::prelude::*;
use fastrand::Rng;
use wavetile::{
    Axis, Descriptor,
    Format::{self, Bf16, E2m1, E4m3, E5m2, F16, F32},
    Grid, Lds, LdsLayout, Origin, Overflow, Plan, Product, Swizzle, TensorView, Tile, View,
    Workgroup, launch,
};

use super::{
    harness::{UNWRITTEN, counted, expect, refused, unwritten},
    strided::{Strided, check_convert},
};
use crate::{Case, Outcome, case::case, reference};

pub(super) fn cases() -> Vec<Case> {
    vec![
        case!(rows_of_any_length_and_alignment_are_copied_through_lds),
        case!(only_what_both_regions_have_is_copied),
        case!(views_that_a_copy_cannot_take_are_refused),
        case!(a_copy_to_the_operand_of_a_product_is_refused),
        case!(misaligned_rows_are_copied_out_of_swizzled_lds),
        case!(large_tensors_with_misaligned_rows_or_lines_convert),
    ]
}

/// Each workgroup copies one matrix of the batch to LDS, and from there to the output.
#[cube(launch, address_type = "dynamic")]
fn through_lds(input: &View, output: &mut View, grid: &Grid, #[comptime] workgroup: Workgroup) {
    let (rows, columns) = (input.length(Axis::Rows), input.length(Axis::Columns));
    let (origin, overflow) = (grid.origin(), comptime!(Overflow::Saturate));
    let staged = Lds::new(16384usize).dense_view(input.format(), rows, columns);
    let from = input.region(&origin, rows, columns);
    staged.copy_from(&from, workgroup, overflow);
    sync_cube();
    output
        .region(&origin, rows, columns)
        .copy_from(&staged, workgroup, overflow);
}

fn rows_of_any_length_and_alignment_are_copied_through_lds(client: &Client) -> Result<Outcome> {
    let rng = &mut Rng::with_seed(3);
    for formats in [[E4m3, E5m2], [F32, E4m3], [E4m3, F32], [F16, Bf16]] {
        for columns in [1, 7, 31, 33, 67, 301, 1023] {
            let lengths = [2, rng.usize(1..=4000 / columns).min(40), columns];
            // The source of 7 columns is column-major, and rows of 33 start at an odd address.
            let [from, to] = formats.map(|format| {
                let order = if columns == 7 && format == formats[0] {
                    [0, 2, 1]
                } else {
                    [0, 1, 2]
                };
                let view = Strided::nested(format, &lengths, &order, rng.usize(..5));
                let before = if columns == 33 { 1 } else { format.bytes() };
                view.guarded(before * (1 + 2 * rng.usize(..20)), rng.usize(..2))
            });
            let elements = from.random(rng);
            let (source, (handle, target)) =
                (from.upload(client, &elements)?.1, to.upload(client, &[])?);
            let mut plan = Plan::new(client, [1, 1], 3)?;
            let (input, output) = (plan.input(&source)?, plan.output(&target)?);
            launch!(
                plan,
                through_lds(input, output, plan.grid([2, 1, 1])?, plan.workgroup())
            )?;
            let expected =
                reference::convert(&elements, from.format, to.format, Overflow::Saturate);
            to.expect(client, handle, &expected)?;
        }
    }
    Ok(Outcome::Passed)
}

/// Copies 3 x `columns` elements from `row`, `column` of matrix `number` to the output's start.
#[cube(launch, address_type = "dynamic")]
fn cut_out(
    input: &View,
    output: &mut View,
    number: usize,
    row: usize,
    column: usize,
    columns: usize,
    #[comptime] workgroup: Workgroup,
) {
    let origin = Origin::at(row, column).in_batch(number);
    let region = input.region(&origin, 3usize, columns);
    output.copy_from(&region, workgroup, comptime!(Overflow::Saturate));
}

fn only_what_both_regions_have_is_copied(client: &Client) -> Result<Outcome> {
    let (source, minus_one) = (counted(client, &[2, 5, 50])?, u32::MAX as usize);
    // The matrix, the row, the column and the columns asked for; and the shape that is copied.
    for ([number, row, column, columns], shape) in [
        ([1, 1, 3, 20], [3, 20]),
        ([0, 0, 1, 49], [3, 41]),
        ([1, 3, 45, 20], [2, 5]),
        ([2, 0, 0, 20], [0, 0]),
        ([0, 5, 0, 20], [0, 0]),
        ([0, minus_one, 0, 20], [0, 0]),
        ([0, 0, 0, minus_one], [0, 0]),
    ] {
        let target = unwritten(client, &[4, 41])?;
        let mut plan = Plan::new(client, [1, 1], 1)?;
        let (input, output) = (plan.input(&source)?, plan.output(&target)?);
        plan.grid([1, 1])?;
        launch!(
            plan,
            cut_out(
                input,
                output,
                number,
                row,
                column,
                columns,
                plan.workgroup()
            )
        )?;
        let value = |at: usize| match at / 41 < shape[0] && at % 41 < shape[1] {
            true => (1 + 250 * number + 50 * (row + at / 41) + column + at % 41) as f32,
            false => UNWRITTEN,
        };
        expect(
            &target.to_vec(client)?,
            &Vec::from_iter((0..4 * 41).map(value)),
        )?;
    }

    // A dense view that does not fit its block has no rows.
    let (source, target) = (
        counted(client, &[1, 65, 64])?,
        unwritten(client, &[1, 65, 64])?,
    );
    let mut plan = Plan::new(client, [1, 1], 1)?;
    let (input, output) = (plan.input(&source)?, plan.output(&target)?);
    launch!(
        plan,
        through_lds(input, output, plan.grid([1, 1, 1])?, plan.workgroup())
    )?;
    expect(&target.to_vec(client)?, &[UNWRITTEN; 65 * 64])?;
    Ok(Outcome::Passed)
}

#[cube(launch, address_type = "dynamic")]
fn copy_whole(input: &View, output: &mut View, #[comptime] workgroup: Workgroup) {
    output.copy_from(input, workgroup, comptime!(Overflow::Saturate));
}

fn views_that_a_copy_cannot_take_are_refused(client: &Client) -> Result<Outcome> {
    let view =
        |format: Format, descriptor| TensorView::new(&client.empty(4096), format, descriptor);
    let matrix = Descriptor::dense(&[8, 16])?;
    for (source, is_output, waves, cause) in [
        (
            view(F32, Descriptor::dense(&[2, 8, 16])?)?,
            true,
            2,
            "has batch axes",
        ),
        (
            view(F32, matrix.pad(0, 1, 1)?)?,
            true,
            2,
            "indexed or padded",
        ),
        (view(E2m1, matrix)?, true, 2, "has 4-bit elements"),
        (view(F32, matrix)?, false, 2, "stores to an input"),
        (view(F32, matrix)?, true, 1, "but launched with"),
        (view(F32, matrix)?, true, 0, "but launched with"),
    ] {
        let (mut plan, target) = (Plan::new(client, [1, 1], 2)?, view(F32, matrix)?);
        let input = plan.input(&source)?;
        plan.grid([1, 1])?;
        let output = if is_output {
            plan.output(&target)?
        } else {
            plan.input(&target)?
        };
        let workgroup = Workgroup {
            waves,
            ..plan.workgroup()
        };
        refused(launch!(plan, copy_whole(input, output, workgroup)), cause)?;
    }
    Ok(Outcome::Passed)
}

#[cube(launch, address_type = "dynamic")]
fn copy_then_multiply(
    input: &View,
    staged: &mut View,
    output: &mut View,
    #[comptime] product: Product,
) {
    let held = comptime!(product.accumulators());
    staged.copy_from(
        input,
        comptime!(held.workgroup()),
        comptime!(Overflow::Saturate),
    );
    sync_cube();
    let mut sums = Tile::splat(held, 0.0);
    sums.multiply_accumulate(&staged.read_only(), &staged.transposed(), product);
    output.first_window(held).store(&sums);
}

fn a_copy_to_the_operand_of_a_product_is_refused(client: &Client) -> Result<Outcome> {
    let mut plan = Plan::new(client, [32, 32], 1)?;
    let product = Product::new(&plan, [1, 1], [F16; 2])?;
    let input = plan.input(&counted(client, &[32, 20])?)?;
    let staged = plan.lds(&LdsLayout::plain(F16, [32, 32])?)?;
    let output = plan.output(&unwritten(client, &[32, 32])?)?;
    plan.grid([1, 1])?;
    refused(
        launch!(plan, copy_then_multiply(input, staged, output, product)),
        "writes no zeros",
    )?;
    Ok(Outcome::Passed)
}

/// Leaves out the first column.
#[cube(launch, address_type = "dynamic")]
fn shift_left(
    input: &View,
    staged: &mut View,
    output: &mut View,
    #[comptime] workgroup: Workgroup,
) {
    let overflow = comptime!(Overflow::Saturate);
    staged.copy_from(input, workgroup, overflow);
    sync_cube();
    output.copy_from(
        &staged.slice(Axis::Columns, 1usize, 32usize),
        workgroup,
        overflow,
    );
}

fn misaligned_rows_are_copied_out_of_swizzled_lds(client: &Client) -> Result<Outcome> {
    let (mut plan, target) = (Plan::new(client, [8, 32], 2)?, unwritten(client, &[8, 31])?);
    let (input, output) = (
        plan.input(&counted(client, &[8, 32])?)?,
        plan.output(&target)?,
    );
    let staged = plan.lds(&LdsLayout::plain(F32, [8, 32])?.swizzled(Swizzle::xor(7, 4, 3)?)?)?;
    plan.grid([1, 1])?;
    launch!(plan, shift_left(input, staged, output, plan.workgroup()))?;
    let expected = (0..8 * 31).map(|at| (at / 31 * 32 + at % 31 + 2) as f32);
    expect(&target.to_vec(client)?, &Vec::from_iter(expected))?;
    Ok(Outcome::Passed)
}

/// Only tensors of a million elements or more take the kernels that copy regions.
fn large_tensors_with_misaligned_rows_or_lines_convert(client: &Client) -> Result<Outcome> {
    for (formats, lengths, order, padding) in [
        ([Bf16, E4m3], &[891, 1179][..], &[0, 1][..], [11, 2]),
        // Each tile holds several lines of 81 x 65 elements.
        ([E4m3, E5m2], &[23, 9, 81, 65], &[3, 1, 0, 2], [0, 0]),
    ] {
        let in_order = Vec::from_iter(0..lengths.len());
        let from = Strided::nested(formats[0], lengths, order, padding[0]).guarded(0, 1);
        let to = Strided::nested(formats[1], lengths, &in_order, padding[1]);
        check_convert(client, &from, &to.guarded(4, 3))?;
    }
    Ok(Outcome::Passed)
}

/// Converts a permutation of about a million elements for each of the `seeds`.
pub fn check_random_permutations(client: &Client, seeds: std::ops::Range<u64>) -> Result<()> {
    for seed in seeds {
        let rng = &mut Rng::with_seed(seed);
        let multiple = [1, 1, 8][rng.usize(..3)];
        let length = |_| rng.usize(2..100).next_multiple_of(multiple);
        let mut lengths = Vec::from_iter((0..seed % 3 + 1).map(length));
        lengths.push((1_usize << 20).div_ceil(lengths.iter().product()));
        rng.shuffle(&mut lengths);
        let [from, to] = [[E4m3, Bf16, F32, E2m1], [E5m2, E4m3, F16, F32]].map(|formats| {
            let mut order = Vec::from_iter(0..lengths.len());
            rng.shuffle(&mut order);
            let (format, padding) = (formats[rng.usize(..4)], rng.usize(..4) / 3);
            Strided::nested(format, &lengths, &order, padding).starting_at(rng.usize(..2) * 3)
        });
        check_convert(client, &from, &to.guarded(0, 5))?;
    }
    Ok(())
}
