//! Four-bit tiles that pass through LDS, where two waves may write the two halves of one byte.

use anyhow::{Context, Result};
use cubecl::prelude::*;
use wavetile::{
    Distribution,
    Format::{E2m1, U4},
    Grid, LdsLayout, Plan, Swizzle, View,
    isa::{await_copies, commit_copies},
    launch,
};

use super::{
    share,
    tensors::{Layout, Tensor, aligned, dense, drawn, odd_pitch, shifted, transposed},
};
use crate::{Case, Outcome, case::case};

pub(super) fn cases() -> Vec<Case> {
    vec![
        case!(four_bit_tiles_are_transposed_through_any_lds_layout),
        case!(a_four_bit_window_is_copied_into_lds),
    ]
}

const TILE: [usize; 2] = [64, 64];

/// The first store leaves different codes in LDS, which the second store must replace.
#[cube(launch, address_type = "dynamic")]
fn transpose(
    input: &View,
    lds: &mut View,
    output: &mut View,
    grid: &Grid,
    #[comptime] writer: Distribution,
    #[comptime] reader: Distribution,
) {
    let origin = grid.origin();
    for turn in 0..2usize {
        let place = origin.with(origin.row() + 1 - turn, origin.column());
        lds.first_window(writer)
            .store(&input.window(writer, &place).load());
        sync_cube();
    }
    let tile = lds.first_window(reader).load_transposed();
    output.window(reader, &origin.transposed()).store(&tile);
}

fn four_bit_tiles_are_transposed_through_any_lds_layout(client: &Client) -> Result<Outcome> {
    let (plan, lengths) = (Plan::new(client, TILE, 4)?, [71, 99]);
    let (plain, padded) = (LdsLayout::plain(E2m1, TILE)?, |gap| {
        LdsLayout::padded(E2m1, TILE, gap)
    });
    let (blocks, runs) = (plan.blocked([2, 8])?, plan.raked(16)?);
    // Neighbours in a row belong to different waves in the last of these.
    let (single, across) = (plan.raked(1)?, plan.raked(1)?.transposed());
    // If a row has no layout, the solver chooses one.
    let rows = [
        (None, blocks, blocks),
        (None, runs, plan.raked(8)?),
        (None, across, runs),
        (Some(plain), across, blocks),
        (Some(plain.transposed()?), runs, runs),
        (Some(padded(1)?), runs, blocks),
        (Some(padded(2)?), single, runs),
        (Some(padded(32)?), blocks, across),
        (Some(plain.swizzled(Swizzle::xor(5, 3, 2)?)?), runs, blocks),
        (Some(plain.swizzled(Swizzle::xor(5, 2, 3)?)?), blocks, runs),
    ];
    let (source, elements) = drawn(client, aligned(E2m1, &lengths), 1)?;
    for (number, (layout, writer, reader)) in share(client, rows.into_iter().enumerate())? {
        let target = Tensor::new(client, aligned(E2m1, &[99, 71]), &[])?;
        let mut plan = Plan::new(client, TILE, 4)?;
        let lds = match layout {
            Some(layout) => plan.lds(&layout)?,
            None => plan.lds_tile(E2m1, &writer, &reader.transposed())?,
        };
        let (input, output) = (plan.input(&source.view)?, plan.output(&target.view)?);
        let grid = plan.grid(lengths)?;
        (launch!(plan, transpose(input, lds, output, grid, writer, reader)).map_err(Into::into))
            .and_then(|()| target.expect(&transposed(&elements, &lengths)))
            .with_context(|| format!("layout {number}"))?;
    }
    Ok(Outcome::Passed)
}

#[cube(launch, address_type = "dynamic")]
fn stage(
    input: &View,
    lds: &mut View,
    output: &mut View,
    grid: &Grid,
    #[comptime] held: Distribution,
) {
    let origin = grid.origin();
    input
        .window(held, &origin)
        .start_copy(&lds.first_window(held))
        .finish();
    commit_copies();
    await_copies(0usize);
    sync_cube();
    output
        .window(held, &origin)
        .store(&lds.first_window(held).load());
}

fn a_four_bit_window_is_copied_into_lds(client: &Client) -> Result<Outcome> {
    let sources: [(Layout, _); 4] = [
        (dense, 256),
        (aligned, 199),
        (shifted, 199),
        (odd_pitch, 256),
    ];
    for (layout, columns) in sources {
        let lengths = [37, columns];
        let (source, elements) = drawn(client, layout(U4, &lengths), 2)?;
        let target = Tensor::new(client, aligned(U4, &lengths), &[])?;
        let mut plan = Plan::new(client, [32, 128], 2)?;
        let lds = plan.lds(&LdsLayout::plain(U4, [32, 128])?)?;
        let (input, output) = (plan.input(&source.view)?, plan.output(&target.view)?);
        let (grid, held) = (plan.grid(lengths)?, plan.raked(32)?);
        launch!(plan, stage(input, lds, output, grid, held))?;
        (target.expect(&elements)).with_context(|| format!("from {}", source.view))?;
    }
    Ok(Outcome::Passed)
}
