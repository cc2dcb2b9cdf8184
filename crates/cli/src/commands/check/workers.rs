//! Runs cases in several processes at once.
//!
//! On a GPU, most of a case's time goes to compiling. Threads would not speed that up, because CubeCL's
//! runtimes compile on one thread, and NVRTC parses under a global lock. Processes also isolate faults:
//! after a kernel faults, the driver fails every later call of that process.
//!
//! A worker runs the same command line with the environment variable [`VARIABLE`] set. It prints
//! [`READY`]. It then reads one case name per line from standard input, and prints each result as a line
//! of JSON.

use std::{
    env,
    io::{self, BufRead, BufReader, Write},
    process::{Child, ChildStdout, Command, Stdio},
    sync::{
        Mutex, PoisonError,
        mpsc::{self, RecvTimeoutError},
    },
    thread,
    time::Duration,
};

use anyhow::{Context, Result};
use cubecl::client::Client;
use wavetile_suite::{Case, Device};

use super::case::{Ending, run_case};
use crate::note;

/// The environment variable that makes a process a worker. Its value is the device.
const VARIABLE: &str = "WAVETILE_CHECK_WORKER";
const READY: &str = "ready";
/// If no case starts or ends for this long, the running cases are listed, since one may have hung.
const PATIENCE: Duration = Duration::from_secs(30);

/// The device to [`serve`], if this process is a worker.
pub fn assigned_device() -> Option<Device> {
    env::var(VARIABLE).ok()?.parse().ok()
}

/// A worker's main loop: runs each case that is named on standard input, until that input closes.
pub fn serve(client: &Client, cases: &[Case], out: &mut dyn Write) -> Result<()> {
    writeln!(out, "\n{READY}")?;
    out.flush()?;
    for name in io::stdin().lines() {
        let name = name?;
        let case = cases.iter().find(|case| case.name == name);
        let ending = run_case(
            case.with_context(|| format!("no case is named {name}"))?,
            client,
        );
        // Start a new line first, in case the driver has printed an unfinished one.
        writeln!(out, "\n{}", serde_json::to_string(&ending)?)?;
        out.flush()?;
    }
    Ok(())
}

/// Shares `cases` among `count` workers, and calls `report` for each as it ends. It returns the
/// cases that are left if no worker starts, as on a GPU that admits only one process.
pub fn run(
    device: Device,
    count: usize,
    mut cases: Vec<&Case>,
    mut report: impl FnMut(&Case, Ending) -> Result<()>,
) -> Result<Vec<&Case>> {
    // Workers pop cases from the end, so this starts the slow cases first. A slow case that started
    // last would leave the other workers idle.
    cases.reverse();
    cases.sort_by_key(|case| case.slow);
    let waiting = Mutex::new(cases);
    let lock = || waiting.lock().unwrap_or_else(PoisonError::into_inner);
    let (sender, news) = mpsc::channel();
    let work = move || {
        let mut worker = Worker::start(device)?;
        loop {
            let case = lock().pop()?;
            sender.send((case, None)).ok()?;
            let ending = worker.run(case);
            let has_failed = matches!(ending, Ending::Failed(_));
            sender.send((case, Some(ending))).ok()?;
            if has_failed {
                drop(worker);
                worker = Worker::start(device)?;
            }
        }
    };
    thread::scope(|scope| {
        for work in std::iter::repeat_n(work, count) {
            scope.spawn::<_, Option<()>>(work);
        }
        let (news, mut running) = (news, Vec::new());
        loop {
            match news.recv_timeout(PATIENCE) {
                Ok((case, None)) => running.push(case.name),
                Ok((case, Some(ending))) => {
                    running.retain(|&name| name != case.name);
                    report(case, ending)?;
                }
                Err(RecvTimeoutError::Timeout) => {
                    note(format_args!("still running: {}", running.join(", ")))
                }
                Err(RecvTimeoutError::Disconnected) => return anyhow::Ok(()),
            }
        }
    })?;
    Ok(lock().drain(..).rev().collect())
}

struct Worker {
    process: Child,
    answers: io::Lines<BufReader<ChildStdout>>,
}

impl Worker {
    fn start(device: Device) -> Option<Self> {
        let mut command = Command::new(env::current_exe().ok()?);
        command
            .args(env::args_os().skip(1))
            .env(VARIABLE, device.to_string());
        let mut process = command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .ok()?;
        let answers = BufReader::new(process.stdout.take()?).lines();
        let mut worker = Worker { process, answers };
        worker.answer(|line| (line == READY).then_some(()))?;
        Some(worker)
    }

    /// Reads the worker's output until `parse` accepts a line. This skips lines that the driver prints.
    fn answer<T>(&mut self, parse: impl Fn(&str) -> Option<T>) -> Option<T> {
        (&mut self.answers)
            .map_while(Result::ok)
            .find_map(|line| parse(&line))
    }

    fn run(&mut self, case: &Case) -> Ending {
        let asked = (self.process.stdin.as_mut()).and_then(|it| writeln!(it, "{}", case.name).ok());
        let ending = asked.and_then(|()| self.answer(|line| serde_json::from_str(line).ok()));
        ending.unwrap_or_else(|| {
            let status = self.process.wait();
            let status = status.map_or_else(|error| error.to_string(), |it| it.to_string());
            Ending::Failed(format!("its process ended with {status}"))
        })
    }
}

impl Drop for Worker {
    /// `wait` closes the worker's standard input, which makes the worker exit.
    fn drop(&mut self) {
        drop(self.process.wait());
    }
}
