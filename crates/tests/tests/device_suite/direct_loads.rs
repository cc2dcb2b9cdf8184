//! gfx950's direct loads on the emulator: where they write, and the mistakes that a user can make.

use anyhow::{Result, bail, ensure};
use cubecl::prelude::*;
use libtest_mimic::Trial;
use wavetile::{
    Arch::{self, Gfx950, Sm90},
    Distribution, Format, Lds, LdsLayout, Plan, Swizzle, TensorView, View,
    isa::{await_copies, commit_copies, sync_lds},
    launch,
};
use wavetile_emu::{AccessKind, Emulator, Fault};

pub fn trials() -> Vec<Trial> {
    crate::trials![
        lanes_write_where_tritons_direct_loads_do,
        waves_write_where_hipkittens_direct_loads_do,
        a_read_before_the_wait_for_its_copy_is_reported,
        a_read_after_the_wait_but_before_a_barrier_is_a_race,
        a_copy_to_lds_that_other_waves_still_read_is_a_race,
        sync_lds_does_not_order_global_memory,
    ]
}

const TILE: [usize; 2] = [32, 128];
const WAVES: usize = 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Form {
    Right,
    NoWait,
    /// The wait leaves in flight the copy group that the kernel then reads.
    LaxWait,
    NoBarrier,
    EarlyRefill,
    /// The kernel reads back what another wave has stored to global memory.
    ReadsOutput,
}

/// Copies the input to two stages, and stores the first.
#[cube(launch, address_type = "dynamic")]
fn stage_twice(
    input: &View,
    lds: &Lds,
    output: &mut View,
    #[comptime] layout: LdsLayout,
    #[comptime] held: [Distribution; 2],
    #[comptime] form: Form,
) {
    let (copier, reader) = (comptime!(held[0]), comptime!(held[1]));
    let (from, first) = (input.first_window(copier), lds.view(layout));
    from.start_copy(&first.first_window(copier)).finish();
    commit_copies();
    let second = lds.view_at(layout, comptime!(layout.bytes()));
    from.start_copy(&second.first_window(copier)).finish();
    commit_copies();
    if comptime!(form != Form::NoWait) {
        await_copies(comptime!(1 + usize::from(form == Form::LaxWait)));
    }
    if comptime!(form != Form::NoBarrier) {
        sync_lds();
    }
    (output.first_window(reader)).store(&first.first_window(reader).load());
    if comptime!(form == Form::EarlyRefill) {
        from.start_copy(&first.first_window(copier)).finish();
        commit_copies();
    }
    await_copies(0usize);
    if comptime!(form == Form::ReadsOutput) {
        sync_lds();
        (second.first_window(copier)).store(&output.first_window(copier).load());
    }
}

/// The faults of a launch. If it has none, its result is checked.
fn run(emulator: &Emulator, form: Form) -> Result<Vec<Fault>> {
    let client = emulator.client();
    let bytes = Vec::from_iter((0..TILE[0] * TILE[1]).map(|i| (i % 251) as u8));
    let input = TensorView::from_slice(&client, &bytes, &TILE)?;
    let result = TensorView::empty(&client, Format::U8, &TILE)?;
    let layout = LdsLayout::plain(Format::U8, TILE)?.swizzled(Swizzle::xor(7, 4, 3)?)?;
    let mut plan = Plan::new(&client, TILE, WAVES)?;
    plan.grid([1, 1])?;
    let (input, output) = (plan.input(&input)?, plan.output(&result)?);
    let (lds, held) = (
        plan.lds_block(2 * layout.bytes())?,
        [plan.raked(16)?, plan.raked(4)?],
    );
    launch!(plan, stage_twice(input, lds, output, layout, held, form))?;
    if let Ok(found) = result.to_vec::<u8>(&client) {
        ensure!(found == bytes, "{form:?} gave other bytes, and no fault");
    }
    let reports = emulator.take_reports().into_iter();
    Ok(reports.flat_map(|report| report.faults).collect())
}

fn expect(arch: Arch, form: Form, is_expected: fn(&Fault) -> bool) -> Result<()> {
    let clean = run(&Emulator::new(arch), Form::Right)?;
    ensure!(clean.is_empty(), "the right kernel has {clean:?}");
    match run(&Emulator::new(arch), form)?.first() {
        Some(fault) if is_expected(fault) => Ok(()),
        other => bail!("{form:?} on {arch} gave {other:?}"),
    }
}

/// The address of each lane in each write to LDS, ordered by load and then by wave.
fn writes() -> Result<Vec<Vec<usize>>> {
    let emulator = Emulator::new(Gfx950).tracing_lds();
    run(&emulator, Form::Right)?;
    let trace = emulator.take_lds_trace().into_iter();
    let writes = trace.filter(|it| it.kind == AccessKind::Write && it.width == 16);
    let writes = Vec::from_iter(writes.map(|it| it.addresses.into_iter().flatten().collect()));
    ensure!(writes.len() == 2 * 2 * WAVES, "{} writes", writes.len());
    Ok(writes)
}

/// Triton lowers a copy to a direct load only if each lane's address is the previous lane's address
/// plus the size of the load (`canCoalesceWriteIntoSharedMemory`). A swizzle must therefore not
/// appear in the LDS addresses.
fn lanes_write_where_tritons_direct_loads_do() -> Result<()> {
    for addresses in writes()? {
        let steps = Vec::from_iter(addresses.windows(2).map(|it| it[1].wrapping_sub(it[0])));
        ensure!(steps == [16; 63], "{addresses:?}");
    }
    Ok(())
}

/// In HipKittens' loads to shared tiles, load `i` of wave `w` starts at `(i * waves + w) * 1024`.
fn waves_write_where_hipkittens_direct_loads_do() -> Result<()> {
    for (number, addresses) in writes()?.into_iter().enumerate() {
        let [first, last] = [addresses[0], addresses[63]];
        ensure!(
            [first, last + 16] == [number * 1024, (number + 1) * 1024],
            "{addresses:?}"
        );
    }
    Ok(())
}

fn a_read_before_the_wait_for_its_copy_is_reported() -> Result<()> {
    for arch in [Gfx950, Sm90] {
        for form in [Form::NoWait, Form::LaxWait] {
            expect(arch, form, |it| matches!(it, Fault::ReadDuringCopy { .. }))?;
        }
    }
    Ok(())
}

fn a_read_after_the_wait_but_before_a_barrier_is_a_race() -> Result<()> {
    expect(Gfx950, Form::NoBarrier, |it| {
        matches!(it, Fault::LdsRace { .. })
    })
}

fn a_copy_to_lds_that_other_waves_still_read_is_a_race() -> Result<()> {
    expect(Gfx950, Form::EarlyRefill, |it| {
        matches!(it, Fault::LdsRace { .. })
    })
}

fn sync_lds_does_not_order_global_memory() -> Result<()> {
    expect(Gfx950, Form::ReadsOutput, |it| {
        matches!(it, Fault::GlobalRace { .. })
    })
}
