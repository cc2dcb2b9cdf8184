//! The options that every benchmark takes, and how it times a job and records the result.

use std::{
    fs::{File, OpenOptions},
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher},
    io::Write,
    num::NonZeroUsize,
    path::PathBuf,
};

use anyhow::Result;
use cubecl::{client::Client, server::Handle};
use serde::{Deserialize, Serialize};
use wavetile::Format;
pub use wavetile_suite::bench::timing::{SETS, Sampler, median};
use wavetile_suite::{
    Device,
    bench::{
        noise::Noise,
        timing::{SAMPLES, seconds},
    },
};

/// The name of our own rows in a results file.
pub const OURS: &str = "wavetile";

/// Options that every benchmark takes.
#[derive(Clone, clap::Args)]
pub struct Options {
    /// `hip[:N]`, `cuda[:N]` or `emu:ARCH`.
    #[arg(long, global = true, default_value = "cuda")]
    pub device: Device,
    /// Appends each result to this file, as a line of JSON.
    #[arg(long, global = true)]
    pub results: Option<PathBuf>,
    /// Keeps only the jobs whose names contain one of these.
    #[arg(long, global = true)]
    pub filter: Vec<String>,
    /// A figure is the median of this many samples.
    #[arg(long, global = true, default_value_t = NonZeroUsize::new(SAMPLES).expect("it is not zero"))]
    pub samples: NonZeroUsize,
    /// Splits the jobs among this many processes. They compile in parallel, and time one at a time.
    #[arg(long, global = true, default_value = "1")]
    pub processes: NonZeroUsize,
    /// Which of those processes this is.
    #[arg(long, global = true, hide = true)]
    pub share: Option<usize>,
}

impl Options {
    pub fn wants(&self, job: &str) -> bool {
        let hash = BuildHasherDefault::<DefaultHasher>::default().hash_one(job) as usize;
        self.share
            .is_none_or(|share| hash % self.processes == share)
            && (self.filter.is_empty() || self.filter.iter().any(|part| job.contains(part)))
    }

    /// [`Bench::record`] for a benchmark that prints its own table.
    pub fn save(&self, record: &Record) -> Result<()> {
        if let Some(path) = &self.results {
            let mut file = OpenOptions::new().create(true).append(true).open(path)?;
            file.write_all((serde_json::to_string(record)? + "\n").as_bytes())?;
        }
        Ok(())
    }
}

/// One line of a results file. The peers write the same.
#[derive(Serialize, Deserialize)]
pub struct Record {
    pub job: String,
    pub who: String,
    pub microseconds: f64,
    /// The bytes moved, counting one read of each input and one write of each output. It is 0 for a
    /// job whose bandwidth does not matter.
    pub bytes: usize,
    /// What a peer needs to run the same job.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub spec: Option<serde_json::Value>,
}

pub struct Bench {
    pub client: Client,
    pub options: Options,
}

impl Bench {
    pub fn open(options: &Options) -> Result<Self> {
        Ok(Bench {
            client: options.device.open_unchecked()?,
            options: options.clone(),
        })
    }

    /// Times `launch`, which is given the number of an input set, and records the result.
    pub fn time(
        &self,
        job: &str,
        who: &str,
        bytes: usize,
        launch: impl Fn(usize) -> Result<()>,
    ) -> Result<()> {
        let microseconds = self.measure(launch)?;
        self.record(&Record {
            job: job.into(),
            who: who.into(),
            microseconds,
            bytes,
            spec: None,
        })
    }

    /// The microseconds of one launch.
    pub fn measure(&self, launch: impl Fn(usize) -> Result<()>) -> Result<f64> {
        self.seconds(1, || launch(0))?;
        let _turn = self.take_turn()?;
        self.sampler(launch)?.median_of(self.options.samples.get())
    }

    /// A graph of `launch` on each of [`SETS`] input sets.
    pub fn sampler<'a>(&'a self, launch: impl Fn(usize) -> Result<()> + 'a) -> Result<Sampler<'a>> {
        Sampler::new(&self.client, SETS, launch)
    }

    /// Keeps the other processes from timing until the returned file is dropped.
    pub fn take_turn(&self) -> Result<File> {
        // The processes lock the program's own executable.
        let turn = File::open(std::env::current_exe()?)?;
        turn.lock()?;
        Ok(turn)
    }

    /// The seconds per call, measured over `repeats` calls until the device has finished them all.
    pub fn seconds(&self, repeats: usize, call: impl Fn() -> Result<()>) -> Result<f64> {
        seconds(&self.client, repeats, call)
    }

    /// Fails if the launch that should have written `output` did not run, since a kernel that
    /// does not compile would otherwise look very fast.
    pub fn confirm(&self, output: &Handle) -> Result<()> {
        let unread = output.size_in_used().saturating_sub(16);
        self.client.read_one(output.clone().offset_end(unread))?;
        Ok(())
    }

    pub fn record(&self, record: &Record) -> Result<()> {
        let Record {
            job,
            who,
            microseconds,
            bytes,
            ..
        } = record;
        let speed = match bytes {
            0 => String::new(),
            _ => format!("{:7.0} GB/s", *bytes as f64 / microseconds / 1e3),
        };
        println!("{job:<56} {who:<12} {microseconds:10.2} us {speed}");
        self.options.save(record)
    }

    /// [`SETS`] buffers of `elements` values that are roughly standard normal.
    pub fn random(&self, format: Format, elements: usize) -> Result<Vec<Handle>> {
        let buffer = |_| {
            let handle = self.client.empty(elements * format.bytes());
            let noise = Noise {
                seed: fastrand::u32(..),
                positive: false,
            };
            noise.fill(&self.client, &handle, format, elements)?;
            Ok(handle)
        };
        (0..SETS).map(buffer).collect()
    }
}
