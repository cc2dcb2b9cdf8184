//! Spans past 4 GiB, and grids past 65535 tiles on a side.

use anyhow::{Result, ensure};
use cubecl::{client::Client, server::Handle};
use wavetile::{Descriptor, Format::E4m3, Overflow, Target, TensorView, target::RuntimeKind};
use wavetile_kernels::{Tiling, convert, convert_tiled};

use crate::{Case, Outcome, case::case};

pub(super) fn cases() -> Vec<Case> {
    vec![
        case!(rows_2_gib_apart_do_not_alias),
        case!(a_span_of_4300800000_elements_reaches_its_last_row),
        case!(a_matrix_of_262141_rows_reach_the_last_plain_and_transposed),
        case!(more_than_65535_tile_rows_reach_the_last),
    ]
}

/// A case needs a few buffers of 4.3 GB, and CubeCL limits a buffer to a quarter of the memory. A 16
/// GiB card is therefore too small.
pub(super) fn lacks_room(client: &Client) -> Option<Outcome> {
    let memory = &client.properties().memory;
    let quarter = memory.max_memory().map_or(u64::MAX, |all| all / 4);
    (memory.max_page_size.min(quarter) < 4_300_800_000)
        .then(|| Outcome::Skipped("it needs a device with buffers of 4.3 GB".into()))
}

/// Bytes whose values identify their position, with a period that is prime.
fn pattern(bytes: usize) -> Vec<u8> {
    (0..bytes).map(|number| (number % 251) as u8).collect()
}

pub(super) fn part(
    client: &Client,
    handle: &Handle,
    start: usize,
    bytes: usize,
) -> Result<Vec<u8>> {
    let after = handle.size_in_used() - (start + bytes) as u64;
    Ok(client
        .read_one(handle.clone().offset_start(start as u64).offset_end(after))?
        .to_vec())
}

fn rows_2_gib_apart_do_not_alias(client: &Client) -> Result<Outcome> {
    if let Some(skipped) = lacks_room(client) {
        return Ok(skipped);
    }
    let (rows, spread) = (pattern(3 * 100), Descriptor::new(&[3, 100], &[1 << 31, 1])?);
    let (far, back) = (client.empty(spread.span()), client.empty(rows.len()));
    let distant = TensorView::new(&far, E4m3, spread)?;
    let near = TensorView::dense(&client.create_from_slice(&rows), E4m3, &[3, 100])?;
    convert(client, &near, &distant, Overflow::Saturate)?;
    convert(
        client,
        &distant,
        &TensorView::dense(&back, E4m3, &[3, 100])?,
        Overflow::Saturate,
    )?;
    for (row, expected) in rows.chunks(100).enumerate() {
        ensure!(
            part(client, &far, row << 31, 100)? == expected,
            "row {row} is not where it belongs"
        );
    }
    ensure!(
        client.read_one(back)?[..] == rows,
        "the rows came back changed"
    );
    Ok(Outcome::Passed)
}

fn a_span_of_4300800000_elements_reaches_its_last_row(client: &Client) -> Result<Outcome> {
    if let Some(skipped) = lacks_room(client) {
        return Ok(skipped);
    }
    if Target::of(client)?.runtime == RuntimeKind::Emulator {
        return Ok(Outcome::Skipped(
            "it fills 8.6 GB, which is a job for a GPU".into(),
        ));
    }
    let (rows, columns) = (8_400_000, 512);
    // Element (r, c) is byte r + c of the pattern.
    let source = client.create_from_slice(&pattern(rows + columns));
    let source = TensorView::new(&source, E4m3, Descriptor::new(&[rows, columns], &[1, 1])?)?;
    let (plain, turned) = (client.empty(rows * columns), client.empty(rows * columns));
    let middle = TensorView::dense(&plain, E4m3, &[rows, columns])?;
    convert(client, &source, &middle, Overflow::Saturate)?;
    convert(
        client,
        &middle.transpose()?,
        &TensorView::dense(&turned, E4m3, &[columns, rows])?,
        Overflow::Saturate,
    )?;
    let expected = pattern(rows + columns);
    for row in [0, 8_388_607, 8_388_608, rows - 1] {
        ensure!(
            part(client, &plain, row * columns, columns)? == expected[row..][..columns],
            "row {row} is wrong"
        );
    }
    for column in [0, columns - 1] {
        ensure!(
            part(client, &turned, column * rows, rows)? == expected[column..][..rows],
            "column {column} is wrong"
        );
    }
    Ok(Outcome::Passed)
}

fn transposes(client: &Client, [rows, columns]: [usize; 2], tiling: Option<Tiling>) -> Result<()> {
    let bytes = pattern(rows * columns);
    let (source, target) = (client.create_from_slice(&bytes), client.empty(bytes.len()));
    let source = TensorView::dense(&source, E4m3, &[rows, columns])?;
    let destination = TensorView::dense(&target, E4m3, &[columns, rows])?.transpose()?;
    convert_tiled(client, &source, &destination, Overflow::Saturate, tiling)?;
    let found = client.read_one(target)?;
    for row in [0, rows / 2, rows - 1] {
        let same =
            (0..columns).all(|column| found[column * rows + row] == bytes[row * columns + column]);
        ensure!(same, "row {row} of {rows} x {columns} is wrong");
    }
    Ok(())
}

fn a_matrix_of_262141_rows_reach_the_last_plain_and_transposed(client: &Client) -> Result<Outcome> {
    transposes(client, [262_141, 128], None)?;
    transposes(client, [128, 262_141], None)?;
    Ok(Outcome::Passed)
}

fn more_than_65535_tile_rows_reach_the_last(client: &Client) -> Result<Outcome> {
    let tiling = Tiling {
        tile: [1, 1],
        threads: 1,
        vector: 1,
        block: [1, 1],
        band: 1,
        overlap: 0,
    };
    transposes(client, [2, 70_001], Some(tiling))?;
    Ok(Outcome::Passed)
}
