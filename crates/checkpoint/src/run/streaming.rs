//! Runs jobs on a few threads, so that reading, device work and writing overlap.

use std::{
    iter,
    sync::atomic::{AtomicUsize, Ordering},
    thread,
};

use anyhow::{Result, anyhow};
use cubecl::{bytes::Bytes, client::Client, server::Handle};
use cubecl_environment::stream::StreamId;
use wavetile::{Target, target::RuntimeKind};

/// The bytes that one job should read. With [`MOST_THREADS`], this bounds memory.
pub const BLOCK_BYTES: usize = 1 << 22;
const MOST_THREADS: usize = 16;

/// Does `work` on every job and returns the results in the jobs' order. The first error stops it.
pub fn stream<Job: Sync, Done: Send>(
    client: &Client,
    jobs: &[Job],
    work: impl Fn(&Job) -> Result<Done> + Sync,
) -> Result<Vec<Done>> {
    let next = AtomicUsize::new(0);
    let worker = || {
        let claim = || Some(next.fetch_add(1, Ordering::Relaxed)).filter(|&i| i < jobs.len());
        let run = |index: usize| {
            let done =
                work(&jobs[index]).inspect_err(|_| next.store(jobs.len(), Ordering::Relaxed));
            Ok((index, done?))
        };
        iter::from_fn(claim).map(run).collect::<Result<Vec<_>>>()
    };

    let cores = thread::available_parallelism().map_or(1, usize::from);
    let threads = match Target::of(client)?.runtime {
        // The emulator needs most of the cores, and threads that wait for it would only spin.
        RuntimeKind::Emulator => 2 + cores / 4,
        _ => cores,
    };
    let threads = threads.clamp(2, MOST_THREADS);
    let results: Vec<_> = thread::scope(|scope| {
        // Each stream has its own pool of pinned memory, so the workers share one.
        let shared = StreamId::current();
        let spawn = |_| scope.spawn(move || shared.executes(worker));
        let workers: Vec<_> = (0..threads).map(spawn).collect();
        workers.into_iter().map(|worker| worker.join()).collect()
    });
    let mut all = Vec::with_capacity(jobs.len());
    for result in results {
        all.extend(result.map_err(|_| anyhow!("stopped by the internal fault above"))??);
    }
    all.sort_unstable_by_key(|&(index, _)| index);
    Ok(all.into_iter().map(|(_, done)| done).collect())
}

/// Copies bytes to the device.
pub fn upload(client: &Client, bytes: Vec<u8>) -> Handle {
    let mut bytes = Bytes::from_bytes_vec(bytes);
    // Otherwise the device's one thread would make every job's copy into pinned memory.
    client.staging(iter::once(&mut bytes), false);
    client.create(bytes)
}
