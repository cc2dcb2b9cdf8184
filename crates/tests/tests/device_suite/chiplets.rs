//! On a chip with several L2 caches, each chiplet takes a contiguous range of a banded grid's tiles.

use std::collections::HashSet;

use anyhow::{Result, ensure};
use cubecl::prelude::*;
use libtest_mimic::Trial;
use wavetile::{Arch, Assume, Distribution, Grid, Plan, Target, TensorView, Tile, View, launch};
use wavetile_emu::Emulator;

pub fn trials() -> Vec<Trial> {
    crate::trials![
        chiplets_follow_from_the_compute_units,
        every_tile_is_taken_once_for_any_count,
        runs_are_those_of_ck_tile_and_aiter,
        runs_are_those_of_mojos_chunked_order,
        bands_of_8_by_chiplet_bring_few_operand_bytes_into_each_l2,
    ]
}

/// Adds the workgroup's number plus 1 to each of its tiles.
#[cube(launch, address_type = "dynamic")]
fn sign_tiles(output: &mut View, grid: &Grid, #[comptime] held: Distribution) {
    for origin in grid.tiles() {
        let signature = Tile::splat(held, (CUBE_POS + 1) as f32);
        output.window(held, &origin).store_add(&signature);
    }
}

/// The workgroup of each tile, in row-major order. A grid with `resident` is persistent.
fn owners(
    client: &Client,
    lengths: &[usize],
    band: usize,
    resident: Option<usize>,
) -> Result<Vec<usize>> {
    let zeros = vec![0.0_f32; lengths.iter().product()];
    let tensor = TensorView::from_slice(client, &zeros, lengths)?;
    let mut plan = Plan::new(client, [1, 1], 1)?;
    let (output, lengths) = (plan.output(&tensor)?, lengths.iter().copied());
    let grid = match resident {
        Some(resident) => plan.persistent_grid(lengths, band, resident)?,
        None => plan.grid_in_bands(lengths, band)?,
    };
    launch!(
        plan,
        sign_tiles(output.assuming(Assume::Nothing), grid, plan.raked(1)?)
    )?;
    let signatures = tensor.to_vec::<f32>(client)?;
    ensure!(!signatures.contains(&0.0), "no workgroup took some tile");
    Ok(signatures.iter().map(|&it| it as usize - 1).collect())
}

/// The CUs and XCDs are those of AMD's table of GPU specifications and its guide to partitions.
fn chiplets_follow_from_the_compute_units() -> Result<()> {
    for (product, arch, compute_units, expected) in [
        ("MI300X", Arch::Gfx942, 304, 8),
        ("MI300A", Arch::Gfx942, 228, 6),
        ("MI300X in CPX mode", Arch::Gfx942, 38, 1),
        ("MI355X", Arch::Gfx950, 256, 8),
        ("MI250X", Arch::Gfx90a, 110, 1),
        ("H100", Arch::Sm90, 132, 1),
    ] {
        let client = Emulator::new(arch).compute_units(compute_units).client();
        let found = Target::of(&client)?.chiplets();
        ensure!(found == expected, "{found} chiplets on {product}");
    }
    Ok(())
}

/// A chip with one L2 shows the order of the tiles in the bands. On a chip with several, the first
/// tiles in that order must go to the workgroups of the first chiplet, the next to those of the
/// second, and so on.
fn every_tile_is_taken_once_for_any_count() -> Result<()> {
    let (mut rng, single) = (
        fastrand::Rng::with_seed(15),
        Emulator::new(Arch::Gfx90a).client(),
    );
    for (compute_units, chiplets) in [(304, 8), (228, 6), (76, 2), (5, 8)] {
        let client = Emulator::new(Arch::Gfx942)
            .compute_units(compute_units)
            .client();
        let lines = (1..=33).map(|count| vec![count, 1]);
        let random = (0..25).map(|_| vec![rng.usize(1..4), rng.usize(1..20), rng.usize(1..20)]);
        for lengths in Vec::from_iter(lines.chain(random)) {
            let band = rng.usize(1..10);
            let places = owners(&single, &lengths, band, None)?;
            let mut turns = Vec::from_iter(0..places.len());
            turns.sort_by_key(|turn| turn % chiplets);
            for (resident, workgroups) in [(None, usize::MAX), (Some(1), compute_units)] {
                let expected = places.iter().map(|&place| turns[place] % workgroups);
                let found = owners(&client, &lengths, band, resident)?;
                ensure!(
                    found.iter().copied().eq(expected),
                    "{lengths:?} in bands of {band} on {compute_units} CUs, {resident:?}: {found:?}"
                );
            }
        }
    }
    Ok(())
}

/// Checks that on an MI300X, each workgroup of a row of `count` tiles takes the `expected` one.
fn takes(count: usize, expected: impl Fn(usize) -> usize) -> Result<()> {
    let found = owners(&Emulator::new(Arch::Gfx942).client(), &[1, count], 1, None)?;
    let is_right = |workgroup| found[expected(workgroup)] == workgroup;
    ensure!((0..count).all(is_right), "{count} tiles: {found:?}");
    Ok(())
}

/// CK Tile's `RemapXCD` and aiter's `remap_xcd` put workgroup i on XCD i mod 8. They give the first
/// XCDs an eighth of the tiles rounded up, and the others one tile fewer.
fn runs_are_those_of_ck_tile_and_aiter() -> Result<()> {
    [5, 8, 61, 304].into_iter().try_for_each(|count: usize| {
        let (longest, long_runs) = (count.div_ceil(8), (count - 1) % 8 + 1);
        takes(count, |workgroup| {
            let xcd = workgroup % 8;
            xcd * longest - xcd.saturating_sub(long_runs) + workgroup / 8
        })
    })
}

/// The manual of Mojo's `chiplet_transform_chunked`: workgroups 0, 1 and 8 run on XCDs 0, 1 and 0,
/// and with chunks of 64 the first XCD takes tiles 0 to 63 and the second 64 to 127.
fn runs_are_those_of_mojos_chunked_order() -> Result<()> {
    takes(512, |workgroup| workgroup % 8 * 64 + workgroup / 8)
}

/// The MiB of bf16 operands that each of 8 L2 caches reads, with the tile order of the chip `order`.
/// The result has `side` x `side` tiles of 256 x 256, and K is 8192.
///
/// The model runs `at_once` workgroups at a time. Workgroups that run together on a chiplet read each
/// distinct panel of A or B once. Nothing stays in the cache for later workgroups.
fn mebibytes_into_l2(order: Arch, side: usize, band: usize, at_once: usize) -> Result<usize> {
    const PANEL: usize = (256 * 8192 * 2) >> 20;
    let owners = owners(&Emulator::new(order).client(), &[side; 2], band, None)?;
    let mut panels = HashSet::new();
    for (tile, workgroup) in owners.into_iter().enumerate() {
        let together = (workgroup % 8, workgroup / at_once);
        panels.extend([(together, 'A', tile / side), (together, 'B', tile % side)]);
    }
    Ok(panels.len() * PANEL / 8)
}

/// It prints the table of docs/launching.md. The pipeline gives such tiles a band of 8.
fn bands_of_8_by_chiplet_bring_few_operand_bytes_into_each_l2() -> Result<()> {
    for (arch, side) in [
        (Arch::Gfx942, 32),
        (Arch::Gfx942, 35),
        (Arch::Gfx950, 32),
        (Arch::Gfx950, 35),
    ] {
        let at_once = arch.info().typical_compute_units;
        let of_bands = |order| -> Result<Vec<_>> {
            let each = [1, 2, 4, 8, 16].map(|band| mebibytes_into_l2(order, side, band, at_once));
            each.into_iter().collect()
        };
        // gfx90a has one L2, so its grid has the plain order.
        let (plain, ours) = (of_bands(Arch::Gfx90a)?, of_bands(arch)?);
        println!("{arch}, {side} x {side} tiles: plain {plain:?}, by chiplet {ours:?}");
        let is_no_better = |&other: &usize| other * 105 >= ours[3] * 100;
        ensure!(plain.iter().chain(&ours).all(is_no_better));
        ensure!(plain[3] * 2 > ours[3] * 3);
    }
    Ok(())
}
