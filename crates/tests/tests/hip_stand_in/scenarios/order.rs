//! Launches are in the caller's stream when `enqueue` returns, and it does not wait for them.

use std::thread;

use anyhow::Result;
use cubecl_hip_sys::hipError_t_hipErrorOutOfMemory;

use super::{Joined, same};
use crate::{
    caller::Caller,
    driver::{Chip, GFX942, GFX950, hip},
    kernels::{self, GRID},
    process::Scenario,
};

pub fn scenarios() -> Vec<Scenario> {
    vec![
        Scenario::new(
            "launches_take_turns_with_the_callers_work",
            GFX942,
            |chip| in_order(Caller::new(chip)?),
        ),
        Scenario::new(
            "launches_take_turns_in_the_default_stream",
            GFX942,
            |chip| in_order(Caller::on_default_stream(chip)?),
        ),
        Scenario::new("many_waiting_launches_keep_their_scalars", GFX942, many),
        Scenario::new(
            "streams_and_devices_do_not_depend_on_each_other",
            GFX950,
            apart,
        ),
        Scenario::new("memory_for_scalars_is_reused_without_a_wait", GFX942, reuse),
        Scenario::new("threads_share_a_stream", GFX942, threads),
    ]
}

fn in_order(caller: Caller) -> Result<()> {
    let joined = Joined::of(caller)?;
    for tag in 1..=3 {
        joined
            .caller
            .write(joined.addresses[0], &[10 * tag as u8])?;
        joined.scale([tag])?;
    }
    joined.caller.write(joined.addresses[0], &[99])?;
    same("launches that were waited for", hip().ran.len(), 0)?;
    let launches = joined.caller.synchronize()?;
    let seen = Vec::from_iter(launches.iter().map(|ran| (ran.stream, ran.memory[0][0])));
    let stream = joined.caller.stream.addr();
    same(
        "streams and inputs",
        seen,
        vec![(stream, 10), (stream, 20), (stream, 30)],
    )?;
    same("tags", kernels::tags(&launches), vec![1, 2, 3])
}

/// Far more distinct scalars than a cache of them would keep, and then the first ones again.
fn many(chip: Chip) -> Result<()> {
    let (joined, tags) = (Joined::new(chip)?, (0..20_000).chain(0..100));
    joined.scale(tags.clone())?;
    same("launches that were waited for", hip().ran.len(), 0)?;
    let found = joined.finish()?;
    same("launches", found.len(), 20_100)?;
    same(
        "the first wrong tag",
        found.into_iter().zip(tags).find(|(a, b)| a != b),
        None,
    )
}

/// Another stream may reuse the memory for scalars only after the first stream has finished with it.
fn reuse(chip: Chip) -> Result<()> {
    let [first, second, third] = [Joined::new(chip)?, Joined::new(chip)?, Joined::new(chip)?];
    first.scale(0..5000)?;
    drop(first.stream);
    same("launches that the drop waited for", hip().ran.len(), 0)?;
    second.scale(5000..10_000)?;
    same(
        "the second's tags",
        second.finish()?,
        (5000..10_000).collect(),
    )?;
    let launches = first.caller.synchronize()?;
    same(
        "the first's tags",
        kernels::tags(&launches),
        (0..5000).collect(),
    )?;

    hip()
        .failing
        .insert("hipMalloc", hipError_t_hipErrorOutOfMemory);
    for tags in [0..5000, 5000..10_000, 10_000..15_000] {
        third.scale(tags.clone())?;
        same("the third's tags", third.finish()?, tags.collect())?;
    }
    Ok(())
}

/// Each stream launches with the same scalars as the previous stream, whose upload has not yet run.
fn apart(chip: Chip) -> Result<()> {
    let all = [Joined::new(chip)?, Joined::new(chip)?, Joined::new(GFX942)?];
    for joined in &all {
        joined.scale([5])?;
    }
    all.iter()
        .rev()
        .try_for_each(|joined| same("tags", joined.finish()?, vec![5]))
}

/// The new threads have never chosen a device.
fn threads(chip: Chip) -> Result<()> {
    let joined = Joined::new(chip)?;
    let (stream, buffers) = (&joined.stream, &joined.buffers);
    let launch = |tag| {
        stream.enqueue(|client| {
            kernels::scale(client, buffers, GRID, tag);
            anyhow::Ok(())
        })
    };
    thread::scope(|scope| {
        let spawn = |first: u32| scope.spawn(move || (first..first + 50).try_for_each(launch));
        [0, 50, 100]
            .map(spawn)
            .into_iter()
            .try_for_each(|it| it.join().unwrap())
    })?;
    let mut tags = joined.finish()?;
    // The sort is stable, so it keeps the order of each thread's launches.
    tags.sort_by_key(|tag| tag / 50);
    same("tags", tags, (0..150).collect())
}
