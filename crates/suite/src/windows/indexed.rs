//! Views whose rows, or pages of rows, come from a tensor of indices.

use anyhow::Result;
use cubecl::prelude::*;
use wavetile::{
    Axis, Distribution, Format, Grid, LdsLayout, Origin, Plan, TensorView, Tile, View,
    isa::{await_copies, commit_copies},
    launch,
};

use super::harness::{UNWRITTEN, counted, counting, expect, refused, unwritten};
use crate::{Case, Outcome, case::case};

pub(super) fn cases() -> Vec<Case> {
    vec![
        case!(quick a_gather_loads_zeros_for_an_index_out_of_range),
        case!(quick a_scatter_stores_and_adds_only_to_rows_in_range),
        case!(pages_are_gathered_in_the_order_of_their_table),
        case!(a_gather_by_unsuitable_indices_is_refused),
    ]
}

const TILE: [usize; 2] = [8, 32];
/// Row indices into a view of 8 rows. The view is a tensor of 9 rows without its first row.
const INDICES: [i64; 11] = [7, -1, 0, 3, 8, 1 << 32, 5, i64::MIN, 2, (1 << 27) + 1, 6];

/// The row of the whole tensor that each of the [`INDICES`] names.
fn named_rows() -> impl Iterator<Item = Option<usize>> {
    INDICES
        .into_iter()
        .map(|it| (0..8).contains(&it).then(|| it as usize + 1))
}

/// Matrices of `rows` rows: aligned, with rows that are misaligned, and column-major.
fn layouts(make: impl Fn(&[usize]) -> Result<TensorView>, rows: usize) -> Result<[TensorView; 3]> {
    Ok([
        make(&[rows, 64])?,
        make(&[rows, 67])?,
        make(&[40, rows])?.transpose()?,
    ])
}

/// Gathers in three ways, one into each matrix of the output: by a new window, by one that has moved,
/// and by a copy to LDS.
#[cube(launch, address_type = "dynamic")]
fn gather(
    input: &View,
    indices: &View,
    lds: &mut View,
    output: &mut View,
    grid: &Grid,
    #[comptime] held: Distribution,
) {
    let (origin, rows) = (
        grid.origin(),
        input.slice(Axis::Rows, 1usize, 9usize).indexed(indices),
    );
    let window = rows.window(held, &origin);
    window.start_copy(&lds.first_window(held)).finish();
    commit_copies();
    let moved = rows
        .window(held, &origin.with(origin.row(), 0))
        .moved(0, origin.column());
    output
        .window(held, &origin.in_batch(0usize))
        .store(&window.load());
    output
        .window(held, &origin.in_batch(1usize))
        .store(&moved.load());
    await_copies(0usize);
    sync_cube();
    output
        .window(held, &origin.in_batch(2usize))
        .store(&lds.first_window(held).load());
}

fn a_gather_loads_zeros_for_an_index_out_of_range(client: &Client) -> Result<Outcome> {
    let indices = TensorView::from_slice(client, &INDICES, &[INDICES.len()])?;
    for input in layouts(|lengths| counted(client, lengths), 9)? {
        let (values, [_, columns]) = (input.to_vec::<f32>(client)?, input.matrix_lengths());
        // The last row of the output lies beyond the indices.
        let lengths = [INDICES.len() + 1, columns];
        let result = unwritten(client, &[3, lengths[0], columns])?;
        let mut plan = Plan::new(client, TILE, 1)?;
        let (input, indices) = (plan.input(&input)?, plan.input(&indices)?);
        let (lds, output) = (
            plan.lds(&LdsLayout::plain(Format::F32, TILE)?)?,
            plan.output(&result)?,
        );
        launch!(
            plan,
            gather(
                input,
                indices,
                lds,
                output,
                plan.grid(lengths)?,
                plan.raked(4)?
            )
        )?;
        let row = |row: Option<usize>| {
            row.map_or(vec![0.0; columns], |it| {
                values[it * columns..][..columns].into()
            })
        };
        let expected = Vec::from_iter(named_rows().chain([None]).flat_map(row));
        expect(&result.to_vec(client)?, &expected.repeat(3))?;
    }
    Ok(Outcome::Passed)
}

#[cube(launch, address_type = "dynamic")]
fn scatter(
    input: &View,
    indices: &View,
    output: &mut View,
    grid: &Grid,
    #[comptime] held: Distribution,
    #[comptime] adds: bool,
) {
    let origin = grid.origin();
    let rows = output.slice(Axis::Rows, 1usize, 9usize).indexed(indices);
    let (window, tile) = (
        rows.window(held, &origin),
        input.window(held, &origin).load(),
    );
    if adds {
        window.store_add(&tile);
    } else {
        window.store(&tile);
    }
}

fn a_scatter_stores_and_adds_only_to_rows_in_range(client: &Client) -> Result<Outcome> {
    for adds in [false, true] {
        // Only a scatter-add may have the same row index twice.
        let repeats = 1 + usize::from(adds);
        let count = repeats * INDICES.len();
        let indices = TensorView::from_slice(client, &INDICES.repeat(repeats), &[count])?;
        for result in &layouts(|lengths| unwritten(client, lengths), 10)?[..4 - repeats] {
            let lengths = [count + 1, result.matrix_lengths()[1]];
            let mut plan = Plan::new(client, TILE, 1)?;
            let (input, indices) = (
                plan.input(&counted(client, &lengths)?)?,
                plan.input(&indices)?,
            );
            let output = plan.output(result)?;
            launch!(
                plan,
                scatter(
                    input,
                    indices,
                    output,
                    plan.grid(lengths)?,
                    plan.raked(4)?,
                    adds
                )
            )?;
            let (mut expected, values) = (
                vec![UNWRITTEN; 10 * lengths[1]],
                counting(count * lengths[1]),
            );
            for (row, values) in Vec::from_iter(named_rows())
                .repeat(repeats)
                .into_iter()
                .zip(values.chunks(lengths[1]))
            {
                let targets = row.map_or(&mut [][..], |it| &mut expected[it * lengths[1]..]);
                for (target, value) in targets.iter_mut().zip(values) {
                    *target = if adds { *target + value } else { *value };
                }
            }
            expect(&result.to_vec(client)?, &expected)?;
        }
    }
    Ok(Outcome::Passed)
}

/// Gathers the rows from 4 up to `end` of head 1, with a window that steps.
#[cube(launch, address_type = "dynamic")]
fn gather_pages(
    cache: &View,
    table: &View,
    end: usize,
    output: &mut View,
    grid: &Grid,
    #[comptime] held: Distribution,
) {
    let origin = grid.origin();
    let rows = cache
        .paged(1usize, &table.row(origin.batch(0usize)))
        .pick(0usize, 1usize);
    let mut from = rows.slice(Axis::Rows, 4usize, end).first_window(held);
    let mut to = output.window(held, &origin);
    for _ in 0..to.steps(Axis::Rows) {
        to.store(&from.load());
        from.step(1, 0);
        to.step(1, 0);
    }
}

fn pages_are_gathered_in_the_order_of_their_table(client: &Client) -> Result<Outcome> {
    let numbers = [2, 0, -1, 1, 1, 3, 2, 2];
    let table = TensorView::from_slice(client, &numbers, &[2, 4])?;
    // In the last layout the slot axis is contiguous, and the page size is a compile-time constant.
    let by_slot = counted(client, &[2, 3, 32, 8])?;
    let by_slot = by_slot.with_descriptor(wavetile::Descriptor::dense_static(&[2, 3, 32, 8])?)?;
    for cache in [counted(client, &[2, 3, 5, 32])?, by_slot.transpose()?] {
        let (values, [slots, columns]) = (cache.to_vec::<f32>(client)?, cache.matrix_lengths());
        let (end, result) = (4 * slots - 2, unwritten(client, &[2, 40, columns])?);
        let mut plan = Plan::new(client, TILE, 1)?;
        let (cache, table, output) = (
            plan.input(&cache)?,
            plan.input(&table)?,
            plan.output(&result)?,
        );
        launch!(
            plan,
            gather_pages(
                cache,
                table,
                end,
                output,
                plan.grid([2, 1, 1])?,
                plan.blocked([4, 2])?
            )
        )?;
        let row = |(pages, row): (&[i32], usize)| match pages.get(row / slots).filter(|_| row < end)
        {
            Some(&page @ 0..3) => {
                values[((3 + page as usize) * slots + row % slots) * columns..][..columns].into()
            }
            _ => vec![0.0; columns],
        };
        let rows = numbers
            .chunks(4)
            .flat_map(|pages| (4..44).map(move |row| (pages, row)));
        expect(&result.to_vec(client)?, &Vec::from_iter(rows.flat_map(row)))?;
    }
    Ok(Outcome::Passed)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Mistake {
    Swapped,
    ByAMatrix,
    ByAnOutput,
    OfLds,
    Twice,
    NoPageAxis,
}

#[cube(launch, address_type = "dynamic")]
fn misuse(
    data: &View,
    table: &View,
    counts: &View,
    lds: &mut View,
    #[comptime] held: Distribution,
    #[comptime] mistake: Mistake,
) {
    let indices = table.row(0usize);
    let rows = match mistake {
        Mistake::Swapped => indices.indexed(data),
        Mistake::ByAMatrix => data.indexed(table),
        Mistake::ByAnOutput => data.indexed(counts),
        Mistake::OfLds => lds.indexed(&indices),
        Mistake::Twice => data.indexed(&indices).indexed(&indices),
        Mistake::NoPageAxis => data.paged(0usize, &indices),
    };
    let tile: Tile = rows.window(held, &Origin::at(0, 0)).load();
    counts.first_window(held).store(&tile);
}

fn a_gather_by_unsuitable_indices_is_refused(client: &Client) -> Result<Outcome> {
    for (mistake, cause) in [
        (Mistake::Swapped, "indices must be integers"),
        (Mistake::ByAMatrix, "indices must be one row"),
        (Mistake::ByAnOutput, "bind them with `Plan::input`"),
        (Mistake::OfLds, "a view of LDS cannot be indexed"),
        (Mistake::Twice, "indexed already"),
        (Mistake::NoPageAxis, "no batch axis 0"),
    ] {
        let mut plan = Plan::new(client, TILE, 1)?;
        let data = plan.input(&counted(client, &TILE)?)?;
        let table = plan.input(&TensorView::from_slice(client, &[0_i32; 8], &[8, 1])?)?;
        let counts = plan.output(&TensorView::empty(client, Format::I32, &[32])?)?;
        let lds = plan.lds(&LdsLayout::plain(Format::F32, TILE)?)?;
        plan.grid([1, 1])?;
        refused(
            launch!(
                plan,
                misuse(data, table, counts, lds, plan.raked(4)?, mistake)
            ),
            cause,
        )?;
    }
    Ok(Outcome::Passed)
}
