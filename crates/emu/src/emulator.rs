//! The handle that configures an emulated device and holds its reports.

use std::{
    mem::take,
    sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError},
};

use cubecl::{client::Client, server::ServerError};
use wavetile::Arch;

use crate::{Launch, LdsAccess, Report, SyncPoint, runtime};

/// The default limit on the operations of one workgroup, summed over its waves. A workgroup that
/// exceeds it is stopped.
pub const DEFAULT_STEP_LIMIT: u64 = 1 << 28;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Settings {
    pub arch: Arch,
    pub wave_size: usize,
    pub step_limit: u64,
    pub checker: bool,
    pub unwritten_outputs: bool,
    pub unread_lds: bool,
    pub recording: bool,
    pub keeps_launches: bool,
    pub lds_trace: bool,
    pub global_trace: bool,
    pub sync_probe: bool,
    pub rocwmma: bool,
    pub tensor_copies: bool,
    pub compute_units: Option<u32>,
}

impl Settings {
    pub fn new(arch: Arch) -> Self {
        Settings {
            arch,
            wave_size: arch.info().usual_wave_size,
            step_limit: DEFAULT_STEP_LIMIT,
            checker: true,
            unwritten_outputs: false,
            unread_lds: false,
            recording: false,
            keeps_launches: false,
            lds_trace: false,
            global_trace: false,
            sync_probe: false,
            rocwmma: false,
            tensor_copies: true,
            compute_units: None,
        }
    }

    /// Whether kernels may use tensor maps, barriers in LDS, teams and clusters.
    pub fn has_tensor_copies(&self) -> bool {
        self.tensor_copies
            && wavetile::isa::Operation::AwaitStores.exists_on(self.arch)
            && self.wave_size == 32
    }
}

/// The results that a device passes back to its [`Emulator`].
#[derive(Debug, Default)]
pub(crate) struct Log {
    pub reports: Vec<Report>,
    pub launches: Vec<Launch>,
    pub lds_trace: Vec<LdsAccess>,
    pub sync_points: Vec<SyncPoint>,
    pub compiled_kernels: usize,
    /// The first failed launch that has not yet been reported to a caller.
    pub untold: Option<ServerError>,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct SharedLog(Arc<Mutex<Log>>);

impl SharedLog {
    pub fn lock(&self) -> MutexGuard<'_, Log> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// One emulated GPU. Its clients may outlive it.
///
/// If a launch fails, the next `sync` fails, and so does every read of that launch's outputs. A
/// fault that is found while a kernel runs also fails the next read of any buffer.
///
/// Each method that changes a setting creates a new device. Choose all the settings before you ask
/// for a client.
pub struct Emulator {
    settings: Settings,
    log: SharedLog,
    client: OnceLock<Client>,
}

impl Emulator {
    /// An emulator of `arch`, with its usual wave size and the checker on.
    pub fn new(arch: Arch) -> Self {
        Self::with(Settings::new(arch))
    }

    fn with(settings: Settings) -> Self {
        Emulator {
            settings,
            log: SharedLog::default(),
            client: OnceLock::new(),
        }
    }

    fn change(self, change: impl FnOnce(&mut Settings)) -> Self {
        let mut settings = self.settings;
        change(&mut settings);
        Self::with(settings)
    }

    /// Sets the wave size to 32 or 64. With any other number, launches are refused.
    #[must_use]
    pub fn with_wave_size(self, lanes: usize) -> Self {
        self.change(|settings| settings.wave_size = lanes)
    }

    /// Gives an AMD chip the `cmma` shapes of CubeCL's C++ back end, which on a real GPU needs
    /// rocWMMA's headers. By default the chip has the shapes of the LLVM back end, which has none
    /// on CDNA.
    #[must_use]
    pub fn with_rocwmma(self) -> Self {
        self.change(|settings| settings.rocwmma = true)
    }

    /// Sets whether sm_90 has tensor copies (TMA), teams and clusters. By default it has them, as
    /// with CubeCL's C++ back end. Pass `false` to emulate the LLVM back end.
    #[must_use]
    pub fn tensor_copies(self, has_them: bool) -> Self {
        self.change(|settings| settings.tensor_copies = has_them)
    }

    /// Sets the number of CUs or SMs that the device reports, which is at least one. With a small
    /// number, each workgroup of a persistent grid processes several tiles, even of a small tensor.
    #[must_use]
    pub fn compute_units(self, count: usize) -> Self {
        let count = u32::try_from(count.max(1)).unwrap_or(u32::MAX);
        self.change(|settings| settings.compute_units = Some(count))
    }

    /// Replaces [`DEFAULT_STEP_LIMIT`].
    #[must_use]
    pub fn with_step_limit(self, steps: u64) -> Self {
        self.change(|settings| settings.step_limit = steps)
    }

    /// Turns the checker off. An access that is out of bounds or misaligned is still an error, and so
    /// is a deadlock.
    #[must_use]
    pub fn without_checker(self) -> Self {
        self.change(|settings| settings.checker = false)
    }

    /// Makes the checker also report the bytes of a launch's outputs that it did not write.
    #[must_use]
    pub fn reporting_unwritten_outputs(self) -> Self {
        self.change(|settings| (settings.checker, settings.unwritten_outputs) = (true, true))
    }

    /// Makes the checker also report LDS bytes that a workgroup wrote and never read.
    #[must_use]
    pub fn reporting_unread_lds(self) -> Self {
        self.change(|settings| (settings.checker, settings.unread_lds) = (true, true))
    }

    /// Keeps launches for [`take_launches`](Self::take_launches) instead of running them.
    #[must_use]
    pub fn recording(self) -> Self {
        self.change(|settings| settings.recording = true)
    }

    /// Runs launches as usual, and also keeps for [`take_launches`](Self::take_launches) each one
    /// whose kernel could be built.
    #[must_use]
    pub fn keeping_launches(self) -> Self {
        self.change(|settings| settings.keeps_launches = true)
    }

    /// Keeps the LDS accesses of each launch's first workgroup for
    /// [`take_lds_trace`](Self::take_lds_trace).
    #[must_use]
    pub fn tracing_lds(self) -> Self {
        self.change(|settings| settings.lds_trace = true)
    }

    /// Also repeats each launch once for each of its barriers and waits, with that one left out.
    /// [`take_sync_points`](Self::take_sync_points) returns what the checker found. The extra runs
    /// change no buffer.
    #[must_use]
    pub fn probing_barriers(self) -> Self {
        self.change(|settings| (settings.checker, settings.sync_probe) = (true, true))
    }

    /// The emulated architecture.
    pub fn arch(&self) -> Arch {
        self.settings.arch
    }

    /// The lanes in a wave.
    pub fn wave_size(&self) -> usize {
        self.settings.wave_size
    }

    /// A client of this device.
    pub fn client(&self) -> Client {
        let start = || runtime::start(self.settings, self.log.clone());
        self.client.get_or_init(start).clone()
    }

    /// How many distinct kernels the launches so far have compiled.
    pub fn compiled_kernels(&self) -> usize {
        self.settled_log().compiled_kernels
    }

    /// Takes one report for each launch that failed since the last call. After this call, those
    /// failures no longer fail `sync`, but they still fail reads of those launches' outputs.
    pub fn take_reports(&self) -> Vec<Report> {
        let mut log = self.settled_log();
        log.untold = None;
        take(&mut log.reports)
    }

    /// The launches since the last call, when [`recording`](Self::recording) or
    /// [`keeping_launches`](Self::keeping_launches).
    pub fn take_launches(&self) -> Vec<Launch> {
        take(&mut self.settled_log().launches)
    }

    /// The LDS accesses since the last call, in order, when [`tracing_lds`](Self::tracing_lds).
    pub fn take_lds_trace(&self) -> Vec<LdsAccess> {
        take(&mut self.settled_log().lds_trace)
    }

    /// The barriers and waits of each launch since the last call, when
    /// [`probing_barriers`](Self::probing_barriers).
    pub fn take_sync_points(&self) -> Vec<SyncPoint> {
        take(&mut self.settled_log().sync_points)
    }

    /// The log, after every queued launch has run.
    fn settled_log(&self) -> MutexGuard<'_, Log> {
        if let Some(client) = self.client.get() {
            client.flush().expect("the emulator's flush cannot fail");
        }
        self.log.lock()
    }
}

impl std::fmt::Debug for Emulator {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Emulator").field(&self.settings).finish()
    }
}

impl Drop for Emulator {
    fn drop(&mut self) {
        if self.client.take().is_some() {
            wavetile_server::stop_unused();
        }
    }
}

/// Runs a test on gfx1201 (wave32) and then on gfx942 (wave64), with the checker on.
///
/// # Panics
///
/// If the test panics, or any of its launches failed, even one whose output it never read.
#[track_caller]
pub fn on_both_wave_sizes(mut test: impl FnMut(&Client)) {
    for arch in [Arch::Gfx1201, Arch::Gfx942] {
        let emulator = Emulator::new(arch);
        let device = format!("emu:{arch}, wave{}", emulator.wave_size());
        // The test harness shows this beside a failure.
        println!("on {device}");
        test(&emulator.client());
        if let Some(report) = emulator.take_reports().first() {
            panic!("on {device}: {report}");
        }
    }
}
