//! CK Tile's load-and-convert test, with values that identify their position, and a taller matrix.
//!
//! Sixteen waves move a 512 x 32 tile along the columns. Each step goes through LDS, whose strides
//! are static, runtime or swizzled, and converts as it comes out.

use anyhow::{Context, Result};
use cubecl::prelude::*;
use fastrand::Rng;
use wavetile::{
    Descriptor, Distribution, Extent,
    Format::{self, Bf16, E4m3, F16},
    Grid, LdsLayout, Overflow, Plan, Swizzle, View, launch,
};

use super::strided::Strided;
use crate::{Case, Outcome, case::case, reference};

const TILE: [usize; 2] = [512, 32];
const COLUMNS: usize = 256;

pub(super) fn cases() -> Vec<Case> {
    vec![
        case!(quick runtime_strides_carry_f16_to_fp8_plain_and_transposed),
        case!(ck_tiles_load_and_convert_test_passes_for_all_seven_pairs),
        case!(static_swizzled_and_wholly_runtime_layouts_give_the_same),
    ]
}

fn runtime_strides_carry_f16_to_fp8_plain_and_transposed(client: &Client) -> Result<Outcome> {
    run(client, &[(F16, E4m3)], &[600], &[Layout::Runtime])
}

fn ck_tiles_load_and_convert_test_passes_for_all_seven_pairs(client: &Client) -> Result<Outcome> {
    let pairs = [
        (F16, F16),
        (F16, E4m3),
        (E4m3, F16),
        (Bf16, Bf16),
        (Bf16, E4m3),
        (E4m3, Bf16),
        (E4m3, E4m3),
    ];
    run(client, &pairs, &[256, 600], &[Layout::Runtime])
}

fn static_swizzled_and_wholly_runtime_layouts_give_the_same(client: &Client) -> Result<Outcome> {
    run(
        client,
        &[(Bf16, E4m3)],
        &[600],
        &[Layout::Static, Layout::Swizzled, Layout::Unaligned],
    )
}

#[derive(Clone, Copy, Debug)]
enum Layout {
    Static,
    Runtime,
    Swizzled,
    /// Runtime lengths, an odd runtime pitch, and a swizzle.
    Unaligned,
}

impl Layout {
    fn of(self, format: Format) -> Result<LdsLayout> {
        let (size, swizzle) = (format.bytes(), Swizzle::xor(7, 4, 3)?);
        let pitched = |lengths: [Extent; 2], pitch: usize, alignment| {
            let descriptor =
                Descriptor::mixed(&lengths, &[Extent::Runtime(pitch), Extent::Static(1)])?;
            LdsLayout::with_capacity(format, descriptor, TILE[0] * 48 * size, alignment)
        };
        Ok(match self {
            Layout::Static => LdsLayout::padded(format, TILE, 8)?,
            Layout::Runtime => pitched(TILE.map(Extent::Static), 40, 8 * size)?,
            Layout::Swizzled => LdsLayout::plain(format, TILE)?.swizzled(swizzle)?,
            Layout::Unaligned => pitched(TILE.map(Extent::Runtime), 33, size)?.swizzled(swizzle)?,
        })
    }
}

#[cube(launch, address_type = "dynamic")]
fn load_and_convert(
    input: &View,
    lds: &mut View,
    output: &mut View,
    grid: &Grid,
    steps: usize,
    #[comptime] written: Distribution,
    #[comptime] read: Distribution,
) {
    let mut source = input.window(written, &grid.origin());
    let mut target = output.window(read, &grid.origin());
    for _ in 0..steps {
        lds.first_window(written).store(&source.load());
        sync_cube();
        target.store(&lds.first_window(read).load_as(output.format()));
        sync_cube();
        source.step(0usize, 1usize);
        target.step(0usize, 1usize);
    }
}

fn run(
    client: &Client,
    pairs: &[(Format, Format)],
    heights: &[usize],
    layouts: &[Layout],
) -> Result<Outcome> {
    for &pair in pairs {
        for &rows in heights {
            for (&layout, transposes) in layouts
                .iter()
                .flat_map(|layout| [(layout, false), (layout, true)])
            {
                once(client, pair, rows, layout, transposes)
                    .with_context(|| format!("{pair:?} through {layout:?} LDS"))?;
            }
        }
    }
    Ok(Outcome::Passed)
}

fn once(
    client: &Client,
    (from, to): (Format, Format),
    rows: usize,
    layout: Layout,
    transposes: bool,
) -> Result<()> {
    let source = Strided::nested(from, &[rows, COLUMNS], &[0, 1], 0);
    let target = Strided::nested(
        to,
        &[rows, COLUMNS],
        if transposes { &[1, 0] } else { &[0, 1] },
        0,
    )
    .guarded(64, 64);
    let elements = source.random(&mut Rng::with_seed(1));
    let (handle, output) = target.upload(client, &[])?;

    let mut plan = Plan::new(client, TILE, 16)?;
    let (input, output) = (
        plan.input(&source.upload(client, &elements)?.1)?,
        plan.output(&output)?,
    );
    let (lds, grid, written) = (
        plan.lds(&layout.of(from)?)?,
        plan.grid([rows, 1])?,
        plan.raked(8)?,
    );
    // In both cases, the waves that read a tile are not the waves that wrote it.
    let read = match transposes {
        true => Distribution::raked(plan.workgroup(), [TILE[1], TILE[0]], 8)?.transposed(),
        false => plan.blocked([2, 8])?,
    };
    let steps = COLUMNS / TILE[1];
    launch!(
        plan,
        load_and_convert(input, lds, output, grid, steps, written, read)
    )?;
    target.expect(
        client,
        handle,
        &reference::convert(&elements, from, to, Overflow::Saturate),
    )
}
