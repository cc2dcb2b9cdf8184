//! A process that compiles and runs GEMMs on request. Each request and each reply is a line of JSON.
//! Ours are in `ours.rs`, and the peers' in peers/gemm.py.

use std::{
    ffi::OsString,
    io::{self, BufRead, BufReader, Write},
    process::{Child, Command, Stdio},
    sync::mpsc::{self, Receiver, RecvTimeoutError},
    thread,
    time::Duration,
};

use anyhow::{Context, Result, bail};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use wavetile_kernels::Tuning;

use super::{jobs::Job, reference::Places};

/// One way to run a job. A reply gives the elements of the result at `places`.
#[derive(Clone, Serialize, Deserialize)]
pub struct Task {
    pub job: Job,
    pub who: String,
    pub places: Places,
}

/// The tunings that are timed beside the one that our GEMM chooses.
#[derive(Clone, clap::Args, Serialize, Deserialize)]
pub struct Tune {
    /// Also times the first N of `Gemm::candidates`.
    #[arg(long = "tune", value_name = "N", default_value_t = 0)]
    pub candidates: usize,
    /// Also times this `Tuning`. It may be repeated.
    #[arg(long = "tuning", value_name = "TEXT", value_parser = tuning)]
    pub tunings: Vec<String>,
}

fn tuning(text: &str) -> Result<String> {
    Ok(text.parse::<Tuning>()?.to_string())
}

#[derive(Serialize, Deserialize)]
#[serde(tag = "do", rename_all = "snake_case")]
pub enum Request {
    /// Replies with a name for each way to run the job.
    List { job: Job, tune: Tune },
    /// Launches the task once, which compiles it, and replies with values of its result.
    Run(Task),
    /// Captures a graph of the task, replays it, and replies with values of its result.
    Load(Task),
    /// Replies with one sample of the microseconds of a task that is loaded.
    Sample { who: String },
    /// Frees the tasks that are loaded. All are of one job.
    Clear,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Reply<T> {
    Done(T),
    Failed(String),
    /// The failure left the process unable to use the device.
    Broken(String),
}

pub struct Worker {
    command: Vec<OsString>,
    timeout: Duration,
    process: Option<Process>,
}

struct Process {
    child: Child,
    replies: Receiver<io::Result<String>>,
}

impl Drop for Process {
    fn drop(&mut self) {
        // These fail only if the process has ended already.
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

impl Process {
    fn start(command: &[OsString]) -> Result<Self> {
        let mut child = Command::new(&command[0])
            .args(&command[1..])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .with_context(|| format!("cannot start {}", command[0].display()))?;
        let lines = BufReader::new(child.stdout.take().expect("it is piped")).lines();
        let (sender, replies) = mpsc::channel();
        thread::spawn(move || { lines }.try_for_each(|line| sender.send(line)));
        Ok(Process { child, replies })
    }
}

impl Worker {
    pub fn start(command: &[OsString], timeout: Duration) -> Result<Self> {
        Ok(Worker {
            command: command.to_vec(),
            timeout,
            process: Some(Process::start(command)?),
        })
    }

    /// Whether its process survived the last request.
    pub fn is_running(&self) -> bool {
        self.process.is_some()
    }

    /// Sends a request and waits for the reply. A process that fails, exits or hangs is restarted at
    /// the next request.
    pub fn ask<T: DeserializeOwned>(&mut self, request: &impl Serialize) -> Result<T> {
        let mut process = match self.process.take() {
            Some(process) => process,
            None => Process::start(&self.command)?,
        };
        let input = process.child.stdin.as_mut().expect("it is piped");
        let line = serde_json::to_string(request)? + "\n";
        (input.write_all(line.as_bytes())).context("the process ended")?;
        let line = match process.replies.recv_timeout(self.timeout) {
            Ok(line) => line?,
            Err(RecvTimeoutError::Timeout) => bail!("no reply within {:?}", self.timeout),
            Err(RecvTimeoutError::Disconnected) => bail!("the process ended"),
        };
        let reply = serde_json::from_str(&line).with_context(|| format!("it said {line}"))?;
        if !matches!(reply, Reply::Broken(_)) {
            self.process = Some(process);
        }
        match reply {
            Reply::Done(value) => Ok(value),
            Reply::Failed(reason) | Reply::Broken(reason) => bail!(reason),
        }
    }
}
