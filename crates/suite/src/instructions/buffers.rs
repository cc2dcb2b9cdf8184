//! Windows at the edges of a tensor, and copies to LDS. On AMD the former use buffer instructions,
//! and on gfx950 the latter are direct loads. Each case runs on the device's own path and on the
//! portable one.

use anyhow::{Context, Result, ensure};
use cubecl::prelude::*;
use wavetile::{
    Distribution, Format, Lds, LdsLayout, Origin, Plan, Swizzle, TensorView, View,
    isa::{await_copies, commit_copies, sync_lds},
    launch,
};

use super::harness::{Path, take};
use crate::{Case, Outcome, case::case};

pub(super) fn cases() -> Vec<Case> {
    vec![
        case!(quick a_buffer_access_beyond_an_edge_loads_zeros_and_stores_nothing),
        case!(quick a_direct_load_arrives_swizzled_while_later_ones_are_in_flight),
        case!(a_wait_for_direct_loads_allows_for_smaller_groups),
    ]
}

const TILE: [usize; 2] = [32, 128];
/// The allocation's width in tiles, and its number of rows. The views lie inside the allocation.
const TILES: usize = 6;
const WHOLE: [usize; 2] = [TILE[0] + 2, TILES * TILE[1]];
const UNWRITTEN: u8 = 0xee;

/// Bytes that are never zero, and that repeat neither along a row nor down a column.
fn byte(row: usize, column: usize) -> u8 {
    1 + ((row * 89 + column) % 233) as u8
}

/// The whole allocation, and its view of `lengths` from row 1 on.
fn tensor(
    client: &Client,
    fill: impl Fn(usize, usize) -> u8,
    [rows, columns]: [usize; 2],
) -> Result<[TensorView; 2]> {
    let bytes = Vec::from_iter((0..WHOLE[0] * WHOLE[1]).map(|i| fill(i / WHOLE[1], i % WHOLE[1])));
    let whole = TensorView::from_slice(client, &bytes, &WHOLE)?;
    let part = whole.slice(0, 1..1 + rows)?.slice(1, 0..columns)?;
    Ok([whole, part])
}

/// Runs `kernel` from a view with the lengths `from` to one with the lengths `to`, and checks every
/// byte of the output's allocation.
fn check(
    client: &Client,
    [from, to]: [[usize; 2]; 2],
    kernel: impl FnOnce(Plan, &TensorView, &TensorView) -> Result<()>,
) -> Result<()> {
    let [_, input] = tensor(client, byte, from)?;
    let [whole, output] = tensor(client, |_, _| UNWRITTEN, to)?;
    let plan = Plan::new(client, TILE, 2)?;
    plan.grid([1, 1])?;
    kernel(plan, &input, &output)?;
    for (i, found) in whole.to_vec::<u8>(client)?.into_iter().enumerate() {
        let (row, column) = (i / WHOLE[1], i % WHOLE[1]);
        let is_in = |[rows, columns]: [usize; 2]| (1..=rows).contains(&row) && column < columns;
        let expected = match (is_in(to), is_in(from)) {
            (false, _) => UNWRITTEN,
            (true, false) => 0,
            (true, true) => byte(row, column),
        };
        ensure!(
            found == expected,
            "from {from:?} to {to:?}, byte {column} of row {row} is {found}, not {expected}"
        );
    }
    Ok(())
}

/// The window keeps stepping beyond the end of the allocation.
#[cube(launch, address_type = "dynamic")]
fn copy_along(
    input: &View,
    output: &mut View,
    #[comptime] held: Distribution,
    #[comptime] path: Path,
) {
    take(path);
    let (mut from, mut to) = (input.first_window(held), output.first_window(held));
    for _ in 0..TILES + 2 {
        to.store(&from.load());
        from.step(0, 1);
        to.step(0, 1);
    }
}

fn a_buffer_access_beyond_an_edge_loads_zeros_and_stores_nothing(
    client: &Client,
) -> Result<Outcome> {
    // The first views are whole tiles, the next end on a vector, and the last end inside one.
    let whole = [[32, 256], [32, 512]];
    let views = [whole, [[19, 272], [27, 400]], [[31, 263], [5, 649]]];
    let narrow = [1, 2, 4, 8].map(|width| (Path::Device, width, views[1]));
    let wide = Path::BOTH.map(|path| views.map(|views| (path, 16, views)));
    for (path, width, views) in wide.into_iter().flatten().chain(narrow) {
        check(client, views, |mut plan, input, output| {
            let (input, output, held) =
                (plan.input(input)?, plan.output(output)?, plan.raked(width)?);
            Ok(launch!(plan, copy_along(input, output, held, path))?)
        })
        .with_context(|| format!("{path:?} path, {width} bytes at a time"))?;
    }
    Ok(Outcome::Passed)
}

const STAGES: usize = 3;

/// Two copies are in flight while the kernel reads a third tile, in another distribution. With
/// `skips`, the last groups contain no copy, so a wait cannot rely on the size of a group.
#[cube(launch, address_type = "dynamic")]
#[allow(
    clippy::if_same_then_else,
    reason = "only the second condition is a branch of the kernel"
)]
fn copy_through_ring(
    input: &View,
    lds: &Lds,
    output: &mut View,
    #[comptime] layout: LdsLayout,
    #[comptime] held: [Distribution; 2],
    #[comptime] skips: bool,
    #[comptime] path: Path,
) {
    take(path);
    let (copier, reader, bytes) = (
        comptime!(held[0]),
        comptime!(held[1]),
        comptime!(layout.bytes()),
    );
    for step in 0..TILES + STAGES - 1 {
        let from = input.window(copier, &Origin::at(0, step * comptime!(TILE[1])));
        let to = lds.view_at(layout, step % STAGES * bytes);
        if comptime!(!skips) {
            from.start_copy(&to.first_window(copier)).finish();
        } else if step < TILES {
            from.start_copy(&to.first_window(copier)).finish();
        }
        commit_copies();
        if step >= STAGES - 1 {
            let done = step - (STAGES - 1);
            await_copies(comptime!(STAGES - 1));
            sync_lds();
            let stage = lds.view_at(layout, done % STAGES * bytes);
            let to = output.window(reader, &Origin::at(0, done * comptime!(TILE[1])));
            to.store(&stage.first_window(reader).load());
            sync_lds();
        }
    }
    await_copies(0usize);
}

fn check_ring(
    client: &Client,
    swizzle: Swizzle,
    from: [usize; 2],
    skips: bool,
    path: Path,
) -> Result<()> {
    let layout = LdsLayout::plain(Format::U8, TILE)?.swizzled(swizzle)?;
    check(client, [from, [32, WHOLE[1]]], |mut plan, input, output| {
        let (input, output) = (plan.input(input)?, plan.output(output)?);
        let (lds, held) = (
            plan.lds_block(STAGES * layout.bytes())?,
            [plan.raked(16)?, plan.raked(4)?],
        );
        Ok(launch!(
            plan,
            copy_through_ring(input, lds, output, layout, held, skips, path)
        )?)
    })
    .with_context(|| format!("{path:?} path, swizzle {swizzle}"))
}

fn a_direct_load_arrives_swizzled_while_later_ones_are_in_flight(
    client: &Client,
) -> Result<Outcome> {
    let usual = Swizzle::xor(7, 4, 3)?;
    // This swizzle is not its own inverse, and it moves chunks between rows.
    let crossed = Swizzle::xor(9, 7, 2)?.then(&Swizzle::xor(7, 4, 3)?);
    // These two copies go through registers. In the first, the swizzle moves a chunk into another
    // wave's part of LDS. In the second, the tensor's edge falls inside a chunk.
    let refused = [(Swizzle::xor(4, 10, 2)?, [19, 272]), (usual, [19, 263])];
    let taken = [
        (Swizzle::NONE, [19, 272]),
        (usual, [32, 512]),
        (crossed, [19, 272]),
    ];
    for (swizzle, from) in taken.into_iter().chain(refused) {
        check_ring(client, swizzle, from, false, Path::Device)?;
    }
    check_ring(client, usual, [19, 272], false, Path::Portable)?;
    Ok(Outcome::Passed)
}

fn a_wait_for_direct_loads_allows_for_smaller_groups(client: &Client) -> Result<Outcome> {
    check_ring(client, Swizzle::NONE, [32, WHOLE[1]], true, Path::Device)?;
    Ok(Outcome::Passed)
}
