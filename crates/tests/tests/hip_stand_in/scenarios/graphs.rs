//! Launches are captured in the caller's graph, or in CubeCL's, and replayed.

use std::mem;

use anyhow::Result;
use cubecl::future::block_on;
use cubecl_hip_sys::hipStreamDefault;
use wavetile_attach::Api;

use super::{Joined, same, wrap_each};
use crate::{
    caller::Caller,
    driver::{Chip, GFX942, hip},
    kernels::{self, BYTES, GRID, tags},
    process::Scenario,
};

pub fn scenarios() -> Vec<Scenario> {
    let mut scenarios = Vec::from(Scenario::on_both_chips(
        "a_first_call_is_captured",
        first_call,
    ));
    scenarios.extend([
        Scenario::new(
            "a_graph_outlives_later_launches_and_the_stream",
            GFX942,
            outlives,
        ),
        Scenario::new(
            "a_graph_and_the_stream_do_not_depend_on_each_other",
            GFX942,
            apart,
        ),
        Scenario::new(
            "a_stream_is_joined_and_dropped_during_a_capture",
            GFX942,
            within,
        ),
        Scenario::new("cubecls_own_graph_replays", GFX942, own_graph),
    ]);
    scenarios
}

/// The kernel is compiled and loaded inside the capture.
fn first_call(chip: Chip) -> Result<()> {
    let joined = Joined::new(chip)?;
    let graph = joined.caller.capture(|| joined.scale([1, 2, 1]))?;
    same("launches before the replay", joined.finish()?, vec![])?;
    for input in [10, 20] {
        joined.caller.write(joined.addresses[0], &[input])?;
        let launches = joined.caller.replay(graph)?;
        same("tags", tags(&launches), vec![1, 2, 1])?;
        same("input", launches[2].memory[0][0], input)?;
    }
    Ok(())
}

fn outlives(chip: Chip) -> Result<()> {
    let joined = Joined::new(chip)?;
    joined.scale([1])?;
    let graph = joined.caller.capture(|| joined.scale([1, 2]))?;
    joined.scale(100..20_000)?;
    joined.finish()?;
    same(
        "after later launches",
        tags(&joined.caller.replay(graph)?),
        vec![1, 2],
    )?;

    let Joined {
        caller,
        stream,
        buffers,
        ..
    } = joined;
    drop((stream, buffers));
    // The next stream may reuse the memory of the dropped stream, which has had time to release it.
    let next = Joined::new(chip)?;
    next.scale(100..200)?;
    next.finish()?;
    same(
        "after the stream's drop",
        tags(&caller.replay(graph)?),
        vec![1, 2],
    )
}

/// No graph relies on an upload of scalars that another graph or the stream has yet to run.
fn apart(chip: Chip) -> Result<()> {
    let (joined, other) = (Joined::new(chip)?, Caller::new(chip)?);
    joined.caller.capture(|| joined.scale([1, 2]))?;
    let second = joined.caller.capture(|| joined.scale([2]))?;
    same(
        "the second graph",
        tags(&joined.caller.replay(second)?),
        vec![2],
    )?;
    joined.scale([1])?;
    same("the stream", joined.finish()?, vec![1])?;

    joined.scale([3])?;
    let third = joined.caller.capture(|| joined.scale([3]))?;
    same(
        "a replay in another stream",
        tags(&other.replay(third)?),
        vec![3],
    )
}

/// Joins the stream during a capture, as a library that is passed a stream in each call would. While
/// a blocking stream is capturing, the default stream must not be used.
fn within(chip: Chip) -> Result<()> {
    let mut caller = Caller::on_default_stream(chip)?;
    hip().create_stream(&mut caller.stream, hipStreamDefault)?;
    let address = caller.allocate(2 * BYTES)?;
    let graph = caller.capture(|| {
        (1..=2).try_for_each(|tag| {
            let stream = caller.join()?;
            let buffers = wrap_each(&stream, [address, address, address + BYTES])?;
            stream.enqueue(|client| {
                kernels::scale(client, &buffers, GRID, tag);
                Ok(())
            })
        })
    })?;
    same("tags", tags(&caller.replay(graph)?), vec![1, 2])
}

fn own_graph(chip: Chip) -> Result<()> {
    let client = wavetile_attach::open(Api::Hip, chip.index)?;
    let buffers = [(); 3].map(|()| client.empty(BYTES));
    client.graph_prepare()?;
    kernels::scale(&client, &buffers, GRID, 1);
    client.start_capture()?;
    kernels::scale(&client, &buffers, GRID, 2);
    let graph = client.stop_capture()?;
    for _ in 0..2 {
        // SAFETY: the buffers live until the wait below.
        unsafe { graph.replay() }?;
    }
    drop(graph);
    block_on(client.sync())?;
    same("tags", tags(&mem::take(&mut hip().ran)), vec![1, 2, 2])
}
