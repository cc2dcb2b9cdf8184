//! Why a device could not be opened, or work could not be put on it.

use cubecl::{CompilationError, server::ServerError};
use cubecl_environment::backtrace::BackTrace;
use cubecl_server::{driver::DevicePoison, server::IoError};

use crate::Api;

/// Why a device could not be opened, or work could not be put on it.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each variant's message describes it")]
pub enum Error {
    #[error("could not load {library} ({reason}); {remedy}")]
    Library {
        library: &'static str,
        reason: String,
        remedy: &'static str,
    },

    #[error("{library} has no function {function}; install a later release")]
    Function {
        library: String,
        function: &'static str,
    },

    #[error(
        "found no CUDA headers, which NVRTC needs; set CUDA_PATH to the folder that has `include/cuda_fp16.h`"
    )]
    Headers,

    #[error("there is no {api}:{index}: {}", match .count {
        0 => "the driver finds no GPU".to_owned(),
        count => format!("the last is {api}:{}", count - 1),
    })]
    NoDevice {
        api: Api,
        index: usize,
        count: usize,
    },

    #[error(
        "{compiler} cannot compile for {chip}; install a release that supports this chip, and set {variable} to it"
    )]
    UnknownChip {
        /// Its name and its file.
        compiler: String,
        chip: String,
        variable: &'static str,
    },

    #[error("{compiler} failed: {log}")]
    Compiler { compiler: &'static str, log: String },

    #[error("{function} failed with {name} ({code}): {description}")]
    Driver {
        function: &'static str,
        code: i32,
        name: String,
        description: String,
    },

    #[error("cannot use the stream: {0}")]
    Stream(String),

    #[error("cannot wrap {bytes} bytes at {address:#x}: {reason}")]
    Address {
        address: u64,
        bytes: usize,
        reason: &'static str,
    },

    /// A kernel or a copy failed, and left wrapped memory unwritten.
    #[error("wrapped memory was left unwritten: {}", cause(.0))]
    Unwritten(Box<ServerError>),
}

/// The failure itself, without the layers in which CubeCL carries it to the buffers that it spoiled.
fn cause(error: &ServerError) -> String {
    match error {
        ServerError::Several { errors, .. } => Vec::from_iter(errors.iter().map(cause)).join("\n"),
        ServerError::Unwritten { root, .. } => cause(root),
        ServerError::Generic { reason, .. } => reason.clone(),
        ServerError::Launch(error) => error.to_string(),
        error => error.to_string(),
    }
}

impl Error {
    /// Whether the cause is a library or a header that is not installed, or is too old.
    pub fn is_missing_software(&self) -> bool {
        matches!(
            self,
            Error::Library { .. } | Error::Headers | Error::UnknownChip { .. }
        )
    }

    /// Whether a kernel has faulted, after which the driver fails every call in this process.
    fn poison(&self) -> Option<DevicePoison> {
        // Both drivers use these numbers: an illegal address, a time-out, an assertion, and so on.
        let is_fault = matches!(self, Error::Driver { code, .. } if matches!(code, 700 | 702 | 710 | 714..=719));
        is_fault.then(|| DevicePoison::new(self.to_string()))
    }
}

impl From<Error> for ServerError {
    fn from(error: Error) -> Self {
        let (reason, backtrace) = (error.to_string(), BackTrace::default());
        (error.poison()).map_or(ServerError::Generic { reason, backtrace }, Into::into)
    }
}

impl From<Error> for IoError {
    fn from(error: Error) -> Self {
        let unknown = IoError::Unknown {
            description: error.to_string(),
            backtrace: BackTrace::default(),
        };
        error.poison().map_or(unknown, Into::into)
    }
}

impl From<Error> for CompilationError {
    fn from(error: Error) -> Self {
        let (reason, backtrace) = (error.to_string(), BackTrace::default());
        (error.poison()).map_or(CompilationError::Generic { reason, backtrace }, Into::into)
    }
}
