//! Times the GEMM interleaved with its peers, or compares its error with theirs.
//!
//! This process only coordinates the workers. First they compile all tasks in parallel. Then the jobs
//! are timed one at a time, and the tasks of a job alternate after each sample. They alternate
//! because the speed of a GPU at its power limit depends on what ran just before. Every result,
//! including a peer's, is checked against f64.

pub mod jobs;
pub mod ours;
pub mod reference;
mod summary;
pub mod worker;

use std::{
    env,
    ffi::OsString,
    path::PathBuf,
    sync::Mutex,
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};

use crate::timing::{OURS, Options, Record, median};
use jobs::Job;
use reference::Reference;
use worker::{Request, Task, Tune, Worker};

#[derive(clap::Args)]
pub struct Arguments {
    /// What to measure.
    #[arg(value_enum, default_value = "time")]
    mode: Mode,
    /// Also runs the peers, with `python3` and this file: benches/peers/gemm.py.
    #[arg(long, value_name = "FILE")]
    peers: Option<PathBuf>,
    /// Uses random shapes, memory orders and formats from this seed, instead of those used for tuning.
    #[arg(long)]
    seed: Option<u64>,
    /// The number of random problems.
    #[arg(long, default_value_t = 40, requires = "seed")]
    cases: usize,
    /// Gives this shape to each job that `--filter` keeps. It may be repeated.
    #[arg(long, value_name = "MxNxK", value_parser = shape)]
    shape: Vec<[usize; 3]>,
    #[command(flatten)]
    tune: Tune,
    /// Gives up on a task that takes this long to compile or to run.
    #[arg(long, value_name = "SECONDS", default_value_t = 40)]
    timeout: u64,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Mode {
    /// The time of each job.
    Time,
    /// The error of fp8 products against f64.
    Error,
}

fn shape(text: &str) -> Result<[usize; 3]> {
    let lengths: Vec<usize> = text.split('x').map(str::parse).collect::<Result<_, _>>()?;
    let shape = lengths
        .try_into()
        .ok()
        .filter(|it: &[_; 3]| !it.contains(&0));
    shape.context("a shape is three positive lengths, such as 16x4096x512")
}

impl Arguments {
    fn jobs(&self, options: &Options) -> Vec<Job> {
        let mut jobs = match (self.mode, self.seed) {
            (Mode::Error, _) => jobs::accuracy(),
            (Mode::Time, Some(seed)) => jobs::seeded(seed, self.cases),
            (Mode::Time, None) => jobs::table(),
        };
        jobs.retain(|job| options.wants(&job.name()));
        if self.shape.is_empty() {
            return jobs;
        }
        let mut reshaped = Vec::new();
        for job in jobs {
            for &shape in &self.shape {
                let job = Job {
                    shape,
                    ..job.clone()
                };
                if !reshaped.contains(&job) {
                    reshaped.push(job);
                }
            }
        }
        reshaped
    }
}

/// A task that has compiled and run.
struct Entrant {
    task: Task,
    /// The number of its job.
    job: usize,
    /// The number of the worker that compiled it.
    worker: usize,
    errors: [f64; 2],
}

struct Contest<'a> {
    options: &'a Options,
    tune: &'a Tune,
    jobs: Vec<Job>,
    references: Vec<Reference>,
}

pub fn run(options: &Options, arguments: &Arguments) -> Result<()> {
    let (start, jobs) = (Instant::now(), arguments.jobs(options));
    ensure!(!jobs.is_empty(), "no job's name contains that filter");
    let device = format!("--device={}", options.device);
    let mut commands: Vec<Vec<OsString>> = vec![vec![
        env::current_exe()?.into(),
        "gemm-worker".into(),
        device.into(),
    ]];
    commands.extend((arguments.peers.iter()).map(|file| vec!["python3".into(), file.into()]));
    let (count, timeout) = (
        options.processes.get(),
        Duration::from_secs(arguments.timeout),
    );
    let commands = commands.iter().flat_map(|command| vec![command; count]);
    let workers = commands.map(|command| Worker::start(command, timeout));
    let mut workers = workers.collect::<Result<Vec<_>>>()?;

    let counts = match arguments.mode {
        Mode::Time => [8, 32],
        Mode::Error => [64, 64],
    };
    let contest = Contest {
        options,
        tune: &arguments.tune,
        references: in_parallel(&jobs, |job| Reference::new(job, counts)),
        jobs,
    };
    let sides = workers.chunks_mut(count).enumerate();
    let sides = in_parallel(sides, |(side, workers)| {
        contest.compile(workers, side * count)
    });
    let sides = sides.into_iter().collect::<Result<Vec<_>>>()?;
    let entrants = Vec::from_iter(sides.into_iter().flatten());
    println!("compiled after {:.1?}", start.elapsed());

    let (mut records, mut failures) = (Vec::new(), 0);
    for number in 0..contest.jobs.len() {
        let entrants = Vec::from_iter(entrants.iter().filter(|it| it.job == number));
        let finished = match arguments.mode {
            Mode::Time => {
                let timed = contest.time(&mut workers, &entrants)?;
                let finished = timed.iter().any(|record| record.who == OURS);
                records.extend(timed);
                finished
            }
            Mode::Error => {
                print_errors(&contest.jobs[number], &entrants);
                entrants.iter().any(|it| it.task.who == OURS)
            }
        };
        failures += usize::from(!finished);
    }
    if arguments.mode == Mode::Time {
        println!("timed after {:.1?}", start.elapsed());
        summary::print(&contest.jobs, &records);
    }
    // A process takes a while to release the device.
    in_parallel(workers, drop);
    ensure!(failures == 0, "{failures} of our jobs failed");
    Ok(())
}

impl Contest<'_> {
    /// Has `workers` compile and run all of their tasks. They are of one kind, and are numbered from
    /// `first`.
    fn compile(&self, workers: &mut [Worker], first: usize) -> Result<Vec<Entrant>> {
        let mut tasks = Vec::new();
        for (number, job) in self.jobs.iter().enumerate() {
            let request = Request::List {
                job: job.clone(),
                tune: self.tune.clone(),
            };
            let names: Option<Vec<String>> = reported(job, "listing", workers[0].ask(&request));
            ensure!(workers[0].is_running(), "a worker does not start");
            tasks.extend(names.into_iter().flatten().map(|who| {
                let (job, places) = (job.clone(), self.references[number].places.clone());
                (number, Task { job, who, places })
            }));
        }
        let queue = Mutex::new(tasks.into_iter().enumerate());
        let next = || queue.lock().expect("no thread panics with it").next();
        let shares = in_parallel(workers.iter_mut().zip(first..), |(worker, number)| {
            let mut entrants = Vec::new();
            while let Some((order, (job, task))) = next() {
                let outcome = self.checked(worker, job, &Request::Run(task.clone()));
                if let Some(errors) = reported(&task.job, &task.who, outcome) {
                    entrants.push((
                        order,
                        Entrant {
                            task,
                            job,
                            worker: number,
                            errors,
                        },
                    ));
                }
                reported(
                    &self.jobs[job],
                    "freeing",
                    worker.ask::<()>(&Request::Clear),
                );
            }
            entrants
        });
        let mut entrants = Vec::from_iter(shares.into_iter().flatten());
        entrants.sort_by_key(|(order, _)| *order);
        Ok(entrants.into_iter().map(|(_, entrant)| entrant).collect())
    }

    /// Sends `request` for a job, checks the result, and returns its errors against f64.
    fn checked(&self, worker: &mut Worker, job: usize, request: &Request) -> Result<[f64; 2]> {
        let found: Vec<_> = worker.ask(request)?;
        self.references[job].check(&found)?;
        Ok(self.references[job].errors(&found))
    }

    /// Times the tasks of one job in rounds. Each round starts with a different task.
    fn time(&self, workers: &mut [Worker], entrants: &[&Entrant]) -> Result<Vec<Record>> {
        let load = |it: &&Entrant| {
            let request = Request::Load(it.task.clone());
            let outcome = self.checked(&mut workers[it.worker], it.job, &request);
            reported(&it.task.job, &it.task.who, outcome).map(|_| Vec::new())
        };
        let mut samples: Vec<Option<Vec<f64>>> = entrants.iter().map(load).collect();
        for round in 0..self.options.samples.get() {
            for turn in (0..entrants.len()).map(|turn| (turn + round) % entrants.len()) {
                let Entrant { task, worker, .. } = entrants[turn];
                samples[turn] = samples[turn].take().and_then(|mut samples| {
                    let outcome = workers[*worker].ask(&Request::Sample {
                        who: task.who.clone(),
                    });
                    samples.push(reported(&task.job, &task.who, outcome)?);
                    Some(samples)
                });
            }
        }
        let mut records = Vec::new();
        for (Entrant { task, worker, .. }, samples) in entrants.iter().zip(samples) {
            reported(
                &task.job,
                "freeing",
                workers[*worker].ask::<()>(&Request::Clear),
            );
            records.extend(samples.map(|samples| Record {
                job: task.job.name(),
                who: task.who.clone(),
                microseconds: median(samples),
                bytes: 0,
                spec: None,
            }));
        }
        for record in &records {
            println!(
                "{} {:9.1} us {}",
                record.job, record.microseconds, record.who
            );
            self.options.save(record)?;
        }
        Ok(records)
    }
}

fn print_errors(job: &Job, entrants: &[&Entrant]) {
    for Entrant { task, errors, .. } in entrants {
        let ([frobenius, largest], name) = (errors, job.name());
        println!(
            "{name:<48} Frobenius {frobenius:.3e}, maximum {largest:.3e}  {}",
            task.who
        );
    }
}

/// Prints a failure and returns `None`, so that the run can continue with the other tasks.
fn reported<T>(job: &Job, who: &str, outcome: Result<T>) -> Option<T> {
    let print = |error| {
        println!(
            "FAILED {}, {who}: {:.600}",
            job.name(),
            format!("{error:#}")
        )
    };
    outcome.map_err(print).ok()
}

/// Maps each item on a thread of its own.
fn in_parallel<T: Send, U: Send>(
    items: impl IntoIterator<Item = T>,
    map: impl Fn(T) -> U + Sync,
) -> Vec<U> {
    thread::scope(|scope| {
        let threads = Vec::from_iter(items.into_iter().map(|item| scope.spawn(|| map(item))));
        let results = threads.into_iter().map(|thread| thread.join());
        results.map(|it| it.expect("it does not panic")).collect()
    })
}
