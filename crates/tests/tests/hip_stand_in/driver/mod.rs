//! The stand-in: HIP's calls for a machine with two GPUs. It checks each call, and runs no kernel.
//!
//! It shares no code with `wavetile-attach`. Its types and constants are those that bindgen made
//! from AMD's headers for `cubecl-hip-sys`.

mod capture;
mod chips;
mod code_object;
pub mod exports;
mod launch;
mod memory;
mod rtc;
mod streams;

use std::{
    collections::HashMap,
    fmt, ptr,
    sync::{Arc, LazyLock, Mutex, MutexGuard},
};

pub use chips::{Chip, GFX942, GFX950};
use code_object::{Function, Module};
use cubecl_hip_sys::hipError_t;
pub use launch::Ran;
pub use rtc::{MINOR_VERSION, compilations};

/// The state of the driver. Each map is keyed by the handles that it gave out.
#[derive(Default)]
pub struct Hip {
    /// The launches that have run, in their order.
    pub ran: Vec<Ran>,
    /// The rules that callers of the library broke. Any of them fails the test.
    pub violations: Vec<String>,
    /// The calls that are to fail, by name.
    pub failing: HashMap<&'static str, hipError_t>,
    handles: usize,
    memory: memory::Memory,
    streams: HashMap<usize, streams::Stream>,
    graphs: HashMap<usize, capture::Graph>,
    executables: HashMap<usize, capture::Graph>,
    modules: HashMap<usize, Arc<Module>>,
    functions: HashMap<usize, Function>,
}

/// The driver of this process.
pub fn hip() -> MutexGuard<'static, Hip> {
    static HIP: LazyLock<Mutex<Hip>> = LazyLock::new(|| {
        let streams = streams::default_streams();
        Mutex::new(Hip {
            streams,
            ..Hip::default()
        })
    });
    HIP.lock().unwrap()
}

impl Hip {
    /// No handle is given out twice, so the use of a destroyed handle is always detected.
    fn new_handle<T>(&mut self, handle: &mut *mut T) -> usize {
        self.handles += 1;
        *handle = ptr::without_provenance_mut(0x1000 + 8 * self.handles);
        handle.addr()
    }
}

/// Why a call failed.
#[derive(Debug)]
pub enum Fault {
    /// An error that a correct program can get, such as "there is no such device".
    Status(hipError_t),
    /// A mistake of the caller's. A real driver may refuse it, crash, or give a wrong result.
    Violation(String),
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Fault::Status(status) => write!(f, "HIP's error {status}"),
            Fault::Violation(message) => f.write_str(message),
        }
    }
}

impl std::error::Error for Fault {}

type Outcome<T = ()> = Result<T, Fault>;

/// Returns a violation with this message unless the condition holds.
macro_rules! require {
    ($condition:expr, $($message:tt)+) => {
        let holds: bool = $condition;
        if !holds {
            return Err($crate::driver::Fault::Violation(format!($($message)+)));
        }
    };
}
use require;

/// What a look-up of `handle` found, or else a violation.
fn live<T>(found: Option<T>, kind: &str, handle: usize) -> Outcome<T> {
    found.ok_or_else(|| Fault::Violation(format!("{handle:#x} is not a live {kind}")))
}
