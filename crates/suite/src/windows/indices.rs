//! Scalars and indices that a kernel reads from a view.

use anyhow::{Result, ensure};
use cubecl::prelude::*;
use wavetile::{
    Axis, Descriptor, Distribution, Element, Format, Grid, Origin, Plan, TensorView, Tile, View,
    Window, launch,
};

use super::harness::{Setup, counted, expect, matrix, refused, result, run, unwritten};
use crate::{Case, Outcome, case::case};

pub(super) fn cases() -> Vec<Case> {
    vec![
        case!(a_scalar_is_read_as_f32_and_is_zero_outside),
        case!(quick a_page_number_never_wraps_to_another_page),
        case!(group_offsets_bound_a_slice),
        case!(a_scalar_that_cannot_be_an_index_is_refused),
    ]
}

/// Element (row, column) of the output is element (row - 1, column - 1) of the input.
#[cube(launch, address_type = "dynamic")]
fn read_scalars(input: &View, output: &mut View, grid: &Grid, #[comptime] held: Distribution) {
    let origin = grid.origin();
    let tile = Tile::from_fn(held, |row, column| {
        input.load_scalar(&origin.with(row - 1, column - 1))
    });
    output.window(held, &origin).store(&tile);
}

fn a_scalar_is_read_as_f32_and_is_zero_outside(client: &Client) -> Result<Outcome> {
    let values = [1.0, -2.0, 3.0, 4.0, -5.0, 6.0];
    let mut bytes = vec![0];
    bytes.extend(values.iter().flat_map(|value: &f32| value.to_le_bytes()));
    let off_alignment = client.create_from_slice(&bytes).offset_start(1);
    for input in [
        matrix(client, Format::Bf16, &[2, 3], &values)?.1,
        matrix(client, Format::E4m3, &[2, 3], &values)?
            .1
            .pad(1, 0, 4)?,
        TensorView::dense(&off_alignment, Format::F32, &[2, 3])?,
        TensorView::from_slice(client, &values.map(|it| it as i8), &[2, 3])?,
        TensorView::from_slice(client, &values.map(|it| it as i64), &[2, 3])?,
    ] {
        let setup = Setup::new(client, [8, 32], &input, &[8, 32])?;
        let mut expected = vec![0.0; 8 * 32];
        expected[33..36].copy_from_slice(&values[..3]);
        expected[65..68].copy_from_slice(&values[3..]);
        expect(&result(client, run!(setup, read_scalars()))?, &expected)?;
    }
    Ok(Outcome::Passed)
}

const PAGE: usize = 8;
const WAYS: usize = 8;

/// Gathers the same pages in several ways, one into each matrix of the output. `CUBE_POS_Z` is 0. It is
/// there only to put other operations between the load and the coordinate.
#[cube(launch, address_type = "dynamic")]
fn gather_pages(
    rows: &View,
    pages: &View,
    table: &View,
    output: &mut View,
    grid: &Grid,
    #[comptime] held: Distribution,
) {
    let origin = grid.origin();
    let page = table.load_index(&Origin::at(0usize, origin.row() / PAGE));
    let mut stepped = rows.first_window(held);
    stepped.step(page, 0usize);
    let mut windows = Sequence::<Window>::new();
    windows.push(pages.pick(0usize, page).first_window(held));
    windows.push(rows.window(
        held,
        &Origin::at(
            (page ^ CUBE_POS_Z as usize) * pages.length(Axis::Rows),
            0usize,
        ),
    ));
    windows.push(
        rows.slice(Axis::Rows, page << 3, (page + 1) * PAGE)
            .first_window(held),
    );
    windows.push(stepped);
    let (z, first) = (CUBE_POS_Z as usize, page * PAGE);
    let far = first + z + z + z + z + z + z + z + z + z + z;
    windows.push(rows.window(held, &Origin::at(far, 0usize)));
    windows.push(rows.window(held, &Origin::at(page * 2 * PAGE / 2, 0usize)));
    // An overflow in the value that is not chosen does not count.
    let chosen = select(z == 0, page * PAGE, page * 0x7000_0000);
    windows.push(rows.window(held, &Origin::at(chosen, 0usize)));
    // Here the window is expanded before the assignment that may overflow.
    let mut row = 0usize;
    for turn in 0..2usize {
        let tile = rows.window(held, &Origin::at(row, 0usize)).load();
        if turn == 1 {
            output.window(held, &origin.in_batch(WAYS - 1)).store(&tile);
        }
        row = page * PAGE;
    }
    #[unroll]
    for way in 0..comptime!(WAYS - 1) {
        let tile = windows.index(way).load();
        output.window(held, &origin.in_batch(way)).store(&tile);
    }
}

/// Gathers `numbers` from 3 pages, and then one more page, whose number lies beyond the table.
fn check_pages<T: Element + Into<i64>>(
    client: &Client,
    numbers: &[T],
    is_wide: bool,
) -> Result<()> {
    let table = TensorView::from_slice(client, numbers, &[numbers.len()])?;
    let (rows, height) = (
        counted(client, &[3 * PAGE, 32])?,
        (numbers.len() + 1) * PAGE,
    );
    let output = unwritten(client, &[WAYS, height, 32])?;
    let mut plan = Plan::new(client, [PAGE, 32], 2)?;
    if is_wide {
        let very_long = Descriptor::new(&[1 << 31], &[0])?;
        plan.input(&rows.with_descriptor(very_long)?)?;
    }
    let (rows, pages) = (plan.input(&rows)?, plan.input(&rows.split(0, PAGE)?)?);
    let (table, view) = (plan.input(&table)?, plan.output(&output)?);
    let (grid, held) = (plan.grid([height, 32])?, plan.raked(4)?);
    ensure!((plan.address_type() == AddressType::U64) == is_wide);
    launch!(plan, gather_pages(rows, pages, table, view, grid, held))?;

    let area = PAGE as i64 * 32;
    let page = |number: i64| {
        (0..area).map(move |n| match number {
            0..3 => (number * area + n + 1) as f32,
            _ => 0.0,
        })
    };
    let numbers = numbers.iter().map(|&number| number.into()).chain([-1]);
    let expected: Vec<_> = numbers.flat_map(page).collect();
    expect(&output.to_vec(client)?, &expected.repeat(WAYS))
}

fn a_page_number_never_wraps_to_another_page(client: &Client) -> Result<Outcome> {
    // Each large number would alias page 0 or 1 if it overflowed when multiplied by 8 rows, or if it
    // were truncated to 32 bits.
    let (wraps, far) = (1 << 29, 1 << 61);
    check_pages::<i8>(client, &[2, -1, 0, 3, i8::MIN, 1], false)?;
    check_pages::<u8>(client, &[2, 255, 0, 3, 128, 1], false)?;
    check_pages::<i32>(
        client,
        &[2, -1, 1, wraps + 1, -wraps, i32::MIN, i32::MAX],
        false,
    )?;
    check_pages::<u32>(
        client,
        &[2, u32::MAX, 1, 1 << 31, (1 << 31) + 1, 1 << 30],
        false,
    )?;
    let long = [
        2,
        -1,
        1,
        (1 << 32) + 1,
        -(1 << 32),
        far + 1,
        -far,
        i64::MIN,
        i64::MAX,
    ];
    check_pages::<i64>(client, &long, false)?;
    check_pages::<i64>(client, &long, true)?;
    Ok(Outcome::Passed)
}

/// Each matrix of the output gets the rows of one group.
#[cube(launch, address_type = "dynamic")]
fn split_groups(
    input: &View,
    output: &mut View,
    grid: &Grid,
    offsets: &View,
    #[comptime] held: Distribution,
) {
    let origin = grid.origin();
    let start = offsets.load_index(&Origin::at(0usize, origin.batch(0usize)));
    let end = offsets.load_index(&Origin::at(0usize, origin.batch(0usize) + 1));
    let tile = input
        .slice(Axis::Rows, start, end)
        .window(held, &origin)
        .load();
    output.window(held, &origin).store(&tile);
}

fn group_offsets_bound_a_slice(client: &Client) -> Result<Outcome> {
    let offsets = [0_i64, 3, 3, 14, 1 << 40, 2];
    let table = TensorView::from_slice(client, &offsets, &[6])?;
    let input = counted(client, &[20, 32])?;
    let mut setup = Setup::new(client, [8, 32], &input, &[6, 16, 32])?;
    let table = setup.plan.input(&table)?;
    let group = |rows: std::ops::Range<usize>| {
        let values = (rows.start * 32..rows.end * 32).map(|n| (n + 1) as f32);
        values.chain(std::iter::repeat(0.0)).take(16 * 32)
    };
    let groups = [0..3, 0..0, 3..14, 14..20, 0..0, 0..0];
    let expected: Vec<_> = groups.into_iter().flat_map(group).collect();
    expect(
        &result(client, run!(setup, split_groups(table)))?,
        &expected,
    )?;
    Ok(Outcome::Passed)
}

#[cube(launch, address_type = "dynamic")]
fn index_by_row(input: &View, output: &mut View, grid: &Grid, #[comptime] held: Distribution) {
    let row = input.load_index(&Origin::at(grid.origin().row(), 0usize));
    output
        .window(held, &Origin::at(row, 0usize))
        .store(&Tile::splat(held, 1.0));
}

fn a_scalar_that_cannot_be_an_index_is_refused(client: &Client) -> Result<Outcome> {
    for (table, cause) in [
        (
            counted(client, &[4, 1])?,
            "needs a view of integers, but this one holds f32",
        ),
        (
            TensorView::from_slice(client, &[0_i32; 4], &[4])?,
            "is at `Origin::at(0, i)`",
        ),
    ] {
        let setup = Setup::new(client, [8, 32], &table, &[8, 32])?;
        refused(run!(setup, index_by_row()).0, cause)?;
    }
    Ok(Outcome::Passed)
}
