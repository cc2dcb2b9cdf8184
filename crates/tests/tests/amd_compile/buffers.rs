//! Buffer accesses and direct loads rely on nothing that the hardware does not promise.

use anyhow::{Result, bail, ensure};
use cubecl::prelude::*;
use wavetile::{
    Arch, Distribution, Format, Lds, LdsLayout, Origin, Plan, View,
    isa::Operation,
    isa::{await_copies, commit_copies},
    launch,
};
use wavetile_inspect::compile::{Disassembly, Kind, placeholder};

use crate::Kernel;

pub fn kernels() -> [Kernel; 2] {
    let refill = Kernel::new("direct_load_over_what_was_just_read", run_refill)
        .only_on(Arch::Gfx950)
        .expecting(reads_before_refill);
    let shifted = Kernel::new("window_that_may_start_left_of_its_view", run)
        .only_where(|arch| Operation::BufferLoad { bytes: 16 }.exists_on(arch))
        .expecting(adds_no_immediate_offset);
    [shifted, refill]
}

/// The column may be negative. A lane's first vector is then before the buffer, and its second inside.
#[cube(launch, address_type = "dynamic")]
fn copy_at(input: &View, output: &mut View, shift: usize, #[comptime] held: Distribution) {
    let origin = Origin::at(0usize, shift * 4);
    let tile = input.window(held, &origin).load();
    output.window(held, &origin).store(&tile);
}

fn run(client: &Client) -> Result<()> {
    // The rows are aligned, but they end inside a vector.
    let matrix = || anyhow::Ok(placeholder(client, Format::F32, &[100, 1000])?.slice(1, 0..999)?);
    let mut plan = Plan::new(client, [1, 1024], 1)?;
    let (input, output) = (plan.input(&matrix()?)?, plan.output(&matrix()?)?);
    plan.grid([1, 1])?;
    Ok(launch!(plan, copy_at(input, output, 0, plan.raked(4)?))?)
}

/// LLVM splits a vector offset of `x + 1024` into `x` and an immediate offset, even if `x` may be
/// negative. Sources disagree on what happens if that sum wraps: LLVM's pull request 207821 treats it
/// as out of range, and AMD's rocjitsu emulator does not. No kernel may rely on either behaviour.
fn adds_no_immediate_offset(_: Arch, code: &Disassembly) -> Result<()> {
    ensure!(code.count("buffer_load") > 0 && code.count("buffer_store") > 0);
    let mut texts = code.instructions().iter().map(|it| it.text());
    match texts.find(|it| it.starts_with("buffer_") && it.contains(" offset:")) {
        Some(text) => bail!("the offsets of `{text}` may wrap"),
        None => Ok(()),
    }
}

/// Each lane reads only what it has copied itself, so the kernel needs no barrier.
#[cube(launch, address_type = "dynamic")]
fn refill(
    input: &View,
    lds: &Lds,
    output: &mut View,
    #[comptime] layout: LdsLayout,
    #[comptime] held: Distribution,
) {
    let (from, stage) = (
        input.first_window(held),
        lds.view(layout).first_window(held),
    );
    from.start_copy(&stage).finish();
    commit_copies();
    await_copies(0usize);
    let first = stage.load();
    from.moved(0usize, 256usize).start_copy(&stage).finish();
    commit_copies();
    await_copies(0usize);
    output.first_window(held).store(&(&first + stage.load()));
}

fn run_refill(client: &Client) -> Result<()> {
    let (tile, layout) = ([4, 256], LdsLayout::plain(Format::F32, [4, 256])?);
    let matrix = || placeholder(client, Format::F32, &[4, 512]);
    let mut plan = Plan::new(client, tile, 1)?;
    let (input, output) = (plan.input(&matrix()?)?, plan.output(&matrix()?)?);
    let (lds, held) = (plan.lds_block(layout.bytes())?, plan.raked(4)?);
    plan.grid([1, 1])?;
    Ok(launch!(plan, refill(input, lds, output, layout, held))?)
}

/// The hardware may reorder a wave's direct loads and its other LDS accesses (LLVM's pull request
/// 142018).
fn reads_before_refill(_: Arch, code: &Disassembly) -> Result<()> {
    let (mut is_reading, mut loads) = (false, 0);
    for instruction in code.instructions() {
        is_reading |= instruction.name().starts_with("ds_read");
        is_reading &= !instruction.wait_counts().contains(&("lgkmcnt", 0));
        if instruction.kind() == Kind::DirectLoad {
            ensure!(!is_reading, "`{}` may overtake a read", instruction.text());
            loads += 1;
        }
    }
    ensure!(loads == 8, "it has {loads} direct loads");
    Ok(())
}
