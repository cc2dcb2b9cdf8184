//! Runs a scenario in a process of its own, since libraries and loaded kernels belong to a process.

use std::{
    env,
    path::PathBuf,
    process::{Command, ExitCode},
};

use anyhow::{Result, ensure};
use tempfile::TempDir;

use crate::{
    driver::{Chip, GFX942, GFX950, hip},
    rocm::{self, Rtc},
};

/// The variable that names the scenario of a child process.
pub const SCENARIO: &str = "HIP_STAND_IN_SCENARIO";

pub type Body = fn(Chip) -> Result<()>;

/// What one process does.
pub struct Scenario {
    pub name: String,
    pub rtc: Rtc,
    chip: Chip,
    body: Body,
}

impl Scenario {
    /// A scenario uses the installed hipRTC on gfx942, and the stand-in hipRTC on gfx950.
    pub fn new(name: &str, chip: Chip, body: Body) -> Self {
        let rtc = if chip == GFX942 {
            Rtc::Installed
        } else {
            Rtc::Newer
        };
        let name = format!("{name}::{}", chip.arch);
        Scenario {
            name,
            rtc,
            chip,
            body,
        }
    }

    pub fn on_both_chips(name: &str, body: Body) -> [Self; 2] {
        [GFX942, GFX950].map(|chip| Scenario::new(name, chip, body))
    }

    /// Runs it in this process. A violation fails it even if the caller ignored the call's error.
    pub fn run_here(&self) -> ExitCode {
        let result = (self.body)(self.chip).and_then(|()| Ok(hip().finish()?));
        let mut failures = hip().violations.clone();
        failures.extend(result.err().map(|error| format!("{error:#}")));
        eprint!("{}", failures.join("\n"));
        ExitCode::from(u8::from(!failures.is_empty()))
    }
}

/// A ROCm folder and a kernel cache, which several processes can use one after another.
pub struct Machine(TempDir);

impl Machine {
    pub fn new(rtc: Rtc) -> Result<Self> {
        let machine = Machine(tempfile::tempdir()?);
        rocm::install(&machine.rocm(), rtc)?;
        Ok(machine)
    }

    pub fn rocm(&self) -> PathBuf {
        self.0.path().join("rocm")
    }

    pub fn cache(&self) -> PathBuf {
        self.0.path().join("cache")
    }

    /// Runs a scenario with more `variables` in its environment, and returns what it printed.
    pub fn run(&self, scenario: &Scenario, variables: &[(&str, &str)]) -> Result<String> {
        let mut child = Command::new(env::current_exe()?);
        child
            .env(SCENARIO, &scenario.name)
            .envs(variables.iter().copied());
        child
            .env("ROCM_PATH", self.rocm())
            .env("WAVETILE_CACHE", self.cache());
        let output = child.current_dir(&self.0).output()?;
        let errors = String::from_utf8_lossy(&output.stderr);
        ensure!(output.status.success(), "{errors}\n({})", output.status);
        Ok(String::from_utf8(output.stdout)?)
    }
}
