//! Races in kernels that a user could write with the library, each beside the right kernel.

use anyhow::{Result, ensure};
use cubecl::prelude::*;
use libtest_mimic::Trial;
use wavetile::{
    Arch, Axis, Distribution, Format, Lds, LdsLayout, Origin, Plan, Product, Stage, Staging,
    TensorView, Tile, View,
};
use wavetile_emu::{AccessKind, Emulator, Fault};

const SIDE: usize = 64;
const STEPS: usize = 2;

pub fn trials() -> Vec<Trial> {
    crate::trials![
        a_main_loop_with_all_its_waits_is_clean,
        sync_cube_in_place_of_the_stages_sync_is_a_race,
        a_stage_refilled_before_finish_is_a_race,
        a_stage_refilled_before_a_product_that_waits_for_finish_is_refused,
        a_stage_refilled_between_finish_and_the_barrier_is_a_race,
        a_window_that_reads_another_workgroups_output_races_at_any_alignment,
        a_window_that_hangs_over_an_output_does_not_race_with_it,
        two_waves_race_on_one_nibble_but_not_on_neighbours,
    ]
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Form {
    Right,
    /// Also right: CubeCL's own fence, after the barrier.
    OwnFence,
    NoFence,
    /// The kernel never calls `sync`, so the product inserts its own fence.
    PlainBarriers,
    RefillBeforeFinish,
    BarrierBeforeFinish,
}

#[cube]
fn fill(stage: &Stage, operand: &View, #[comptime] staging: Staging) {
    stage
        .a()
        .store(&operand.first_window(comptime!(staging.a())).load());
    stage
        .b()
        .store(&operand.first_window(comptime!(staging.b())).load());
}

#[cube(launch)]
fn main_loop(
    operand: &View,
    lds: &Lds,
    output: &mut View,
    #[comptime] staging: Staging,
    #[comptime] form: Form,
) {
    let (stage, held) = (
        lds.stage(staging, 0),
        comptime!(staging.product().accumulators()),
    );
    let mut sums = Tile::splat(held, 0.0);
    fill(&stage, operand, staging);
    if comptime!(form != Form::PlainBarriers) {
        stage.sync();
    }
    for _ in 0..STEPS {
        if comptime!(form == Form::OwnFence) {
            sync_cube();
            sync_async_proxy_shared();
        } else if comptime!(matches!(form, Form::NoFence | Form::PlainBarriers)) {
            sync_cube();
        } else {
            stage.sync();
        }
        let product = stage.start_product(&sums);
        if comptime!(form == Form::RefillBeforeFinish) {
            sync_cube();
            fill(&stage, operand, staging);
            sums = product.finish();
        } else if comptime!(form == Form::BarrierBeforeFinish) {
            sync_cube();
            sums = product.finish();
            fill(&stage, operand, staging);
        } else {
            sums = product.finish();
            sync_cube();
            fill(&stage, operand, staging);
        }
    }
    output.window(held, &Origin::at(0, 0)).store(&sums);
}

fn faults(form: Form) -> Result<Vec<Fault>> {
    faults_on(Arch::Sm90, form)
}

/// The faults of the loop on matrices of ones. If there are none, this also checks the sums.
fn faults_on(arch: Arch, form: Form) -> Result<Vec<Fault>> {
    let emulator = Emulator::new(arch);
    let client = emulator.client();
    let ones = client.create_from_slice(&[0x80, 0x3f].repeat(SIDE * SIDE));
    let (ones, sums) = (
        TensorView::dense(&ones, Format::Bf16, &[SIDE; 2])?,
        client.empty(4 * SIDE * SIDE),
    );
    let mut plan = Plan::new(&client, [SIDE; 2], 4)?;
    let product = Product::new(&plan, [4, 1], [Format::Bf16; 2])?;
    let staging = Staging::new(plan.target(), product, [&ones; 2], SIDE)?;
    ensure!(staging.is_asynchronous() == (arch == Arch::Sm90));
    let (operand, lds) = (plan.input(&ones)?, plan.lds_block(staging.bytes())?);
    let output = plan.output(&TensorView::dense(&sums, Format::F32, &[SIDE; 2])?)?;
    let (count, size) = (CubeCount::new_single(), plan.cube_dim());
    main_loop::launch(&client, count, size, operand, lds, output, staging, form);
    if let Some(report) = emulator.take_reports().pop() {
        return Ok(report.faults);
    }
    ensure!(f32::from_bytes(&client.read_one(sums)?) == [(STEPS * SIDE) as f32; SIDE * SIDE]);
    Ok(Vec::new())
}

fn a_stage_refilled_before_a_product_that_waits_for_finish_is_refused() -> Result<()> {
    for arch in [Arch::Gfx942, Arch::Gfx1201] {
        ensure!(faults_on(arch, Form::Right)?.is_empty());
        let faults = faults_on(arch, Form::RefillBeforeFinish)?;
        let is_refused = matches!(&faults[..], [Fault::Invalid { message }] if message.contains("call `finish` first"));
        ensure!(is_refused, "{arch}: {faults:?}");
    }
    Ok(())
}

fn a_main_loop_with_all_its_waits_is_clean() -> Result<()> {
    for form in [Form::Right, Form::OwnFence, Form::PlainBarriers] {
        let faults = faults(form)?;
        ensure!(faults.is_empty(), "{form:?}: {faults:?}");
    }
    Ok(())
}

/// Checks that there are faults, and that each is `expected` and names two threads.
fn only(form: Form, expected: fn(&Fault) -> bool) -> Result<()> {
    let faults = faults(form)?;
    let is_right = |fault| expected(fault) && fault.to_string().matches(" lane ").count() == 2;
    ensure!(
        !faults.is_empty() && faults.iter().all(is_right),
        "{faults:#?}"
    );
    Ok(())
}

fn sync_cube_in_place_of_the_stages_sync_is_a_race() -> Result<()> {
    only(Form::NoFence, |fault| {
        matches!(fault, Fault::UnfencedProduct { .. })
    })
}

fn a_stage_refilled_before_finish_is_a_race() -> Result<()> {
    only(Form::RefillBeforeFinish, |fault| {
        matches!(fault, Fault::WriteDuringProduct { .. })
    })
}

/// A wave's `finish` does not wait for the other waves' products.
fn a_stage_refilled_between_finish_and_the_barrier_is_a_race() -> Result<()> {
    only(Form::BarrierBeforeFinish, |fault| {
        matches!(fault, Fault::LdsRace { first, second, .. }
            if first.kind == AccessKind::Read && first.thread.wave != second.thread.wave)
    })
}

const WIDTH: usize = 256;

/// Workgroup `w` copies tile `w + shift` of a row to tile `w`.
#[cube(launch)]
fn shift_tiles(row: &mut View, shift: usize, #[comptime] held: Distribution) {
    let tile = row
        .window(held, &Origin::at(0, (CUBE_POS + shift) * WIDTH))
        .load();
    row.window(held, &Origin::at(0, CUBE_POS * WIDTH))
        .store(&tile);
}

/// A misaligned load fetches some bytes of the next tile and discards them. That alone is not a race.
fn a_window_that_reads_another_workgroups_output_races_at_any_alignment() -> Result<()> {
    let faults = |arch: Arch, start: u64, shift: usize| {
        let emulator = Emulator::new(arch);
        let client = emulator.client();
        let buffer = client.empty(4 * 2 * WIDTH + 32).offset_start(start);
        let row = TensorView::dense(&buffer, Format::F32, &[1, 2 * WIDTH])?;
        let mut plan = Plan::new(&client, [1, WIDTH], 1)?;
        let (row, held) = (plan.output(&row)?, plan.raked(4)?);
        shift_tiles::launch(
            &client,
            CubeCount::new_1d(2),
            plan.cube_dim(),
            row,
            shift,
            held,
        );
        anyhow::Ok(
            emulator
                .take_reports()
                .pop()
                .map_or(Vec::new(), |report| report.faults),
        )
    };
    for (arch, start) in [
        (Arch::Gfx942, 0),
        (Arch::Gfx942, 4),
        (Arch::Gfx1201, 0),
        (Arch::Gfx1201, 4),
    ] {
        let [clean, racing] = [faults(arch, start, 0)?, faults(arch, start, 1)?];
        ensure!(clean.is_empty(), "{arch}, {start}: {clean:?}");
        ensure!(
            matches!(racing[..], [Fault::GlobalRace { .. }, ..]),
            "{arch}, {start}: {racing:?}"
        );
    }
    Ok(())
}

#[cube(launch)]
fn shift_right(input: &View, output: &mut View, #[comptime] held: Distribution) {
    let column = CUBE_POS * WIDTH;
    let tile = input.window(held, &Origin::at(0, column - 1)).load();
    output.window(held, &Origin::at(0, column)).store(&tile);
}

/// The input begins in the same 16-byte chunk in which the output ends. The second workgroup stores
/// to that chunk.
fn a_window_that_hangs_over_an_output_does_not_race_with_it() -> Result<()> {
    const LENGTH: usize = 2 * WIDTH - 1;
    for arch in [Arch::Gfx1201, Arch::Gfx942] {
        let client = Emulator::new(arch).client();
        let buffer = client.create_from_slice(f32::as_bytes(&[1.0; 2 * LENGTH]));
        let both = TensorView::dense(&buffer, Format::F32, &[1, 2 * LENGTH])?;
        let mut plan = Plan::new(&client, [1, WIDTH], 1)?;
        let input = plan.input(&both.slice(1, LENGTH..2 * LENGTH)?)?;
        let (output, held) = (plan.output(&both.slice(1, 0..LENGTH)?)?, plan.raked(4)?);
        shift_right::launch(
            &client,
            CubeCount::new_1d(2),
            plan.cube_dim(),
            input,
            output,
            held,
        );
        let found = client.read_one(buffer)?;
        ensure!(f32::from_bytes(&found)[..3] == [0.0, 1.0, 1.0]);
    }
    Ok(())
}

/// Wave 0 stores the first element of a row. Wave 1 then loads or `stores` the one in `column`.
#[cube(launch)]
fn share_a_byte(
    row: &mut View,
    output: &mut View,
    column: usize,
    #[comptime] held: Distribution,
    #[comptime] stores: bool,
) {
    let ones = Tile::splat(held, 1.0);
    row.until(Axis::Columns, 1usize)
        .first_window(held)
        .store(&ones);
    let other = row.slice(Axis::Columns, column, column + 1);
    let window = other.window(held, &Origin::at(CUBE_POS - 1, 0));
    if comptime!(stores) {
        window.store(&ones);
    } else {
        output.first_window(held).store(&window.load());
    }
}

fn two_waves_race_on_one_nibble_but_not_on_neighbours() -> Result<()> {
    for (in_lds, stores) in [(false, false), (false, true), (true, false), (true, true)] {
        let emulator = Emulator::new(Arch::Gfx942);
        let client = emulator.client();
        for column in [0, 1] {
            let mut plan = Plan::new(&client, [2, 64], 2)?;
            let row = match in_lds {
                true => plan.lds(&LdsLayout::plain(Format::U4, [1, 64])?)?,
                false => plan.output(&TensorView::empty(&client, Format::U4, &[1, 64])?)?,
            };
            let output = plan.output(&TensorView::empty(&client, Format::F32, &[2, 64])?)?;
            let (count, size, held) = (CubeCount::new_single(), plan.cube_dim(), plan.raked(1)?);
            share_a_byte::launch(&client, count, size, row, output, column, held, stores);
            let faults = (emulator.take_reports().pop()).map_or(Vec::new(), |it| it.faults);
            let is_expected = match (column, in_lds, stores) {
                (0, true, _) => matches!(faults[..], [Fault::LdsRace { .. }]),
                (0, _, true) => matches!(faults[..], [Fault::OverlappingStores { .. }]),
                (0, ..) => matches!(faults[..], [Fault::GlobalRace { .. }]),
                (_, true, false) => matches!(faults[..], [Fault::UnwrittenLds { .. }]),
                _ => faults.is_empty(),
            };
            ensure!(is_expected, "{column}, {in_lds}, {stores}: {faults:?}");
        }
    }
    Ok(())
}
