//! Why a file could not be read, or a kernel compiled.

use std::fmt::Display;

use wavetile::Arch;

/// An error, whose message gives the cause and the remedy.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message explains its variant and fields")]
pub enum Error {
    #[error(transparent)]
    Io(#[from] std::io::Error),

    #[error("not an AMD code object, a clang offload bundle or a host library that holds them")]
    ForeignBinary,

    #[error("no AMD kernels: {0}")]
    NoKernels(&'static str),

    #[error("damaged {part}: {reason}")]
    Damaged { part: String, reason: String },

    #[error(
        "a compressed bundle expands to {size} bytes, and the limit is {limit}; extract one \
         target with clang-offload-bundler"
    )]
    BundleTooLarge { size: u64, limit: u64 },

    #[error("kernel `{kernel}` has no descriptor: the symbol `{symbol}` is missing")]
    MissingDescriptor { kernel: String, symbol: String },

    #[error("no kernel is named `{name}`; the file has {known}")]
    MissingKernel { name: String, known: String },

    #[error(
        "this is an offload bundle or a host file, and not one code object; extract one with \
         `clang-offload-bundler --unbundle`, or compile with `--no-gpu-bundle-output`"
    )]
    NotACodeObject,

    #[error("a main loop is that of one kernel, but the code object holds {0}")]
    SeveralKernels(usize),

    #[error("{0} is not an AMD target")]
    NotAmd(Arch),

    #[error(transparent)]
    Plan(#[from] wavetile::Error),

    #[error("CubeCL could not compile the kernel: {0}")]
    Kernel(String),

    #[error("needs {0}")]
    MissingTool(String),

    #[error(
        "no compiler for {arch}{reasons}\ninstall ROCm (ROCM_PATH says where, if not in \
         /opt/rocm), or run scripts/setup-amd-compilers"
    )]
    NoCompiler { arch: Arch, reasons: String },

    #[error("{program} failed: {log}")]
    Compiler { program: String, log: String },

    #[error(
        "the code holds `{0}`, which is no instruction of its target, or one that this \
         llvm-objdump does not know"
    )]
    Undecodable(String),

    #[error("the kernel was planned for waves of {planned}, but on {arch} it gets {built}")]
    WaveSize {
        arch: Arch,
        planned: usize,
        built: usize,
    },

    #[error("line {line}: {reason}")]
    CsvLine { line: u64, reason: String },

    #[error("{0}")]
    Csv(String),
}

impl From<cubecl::CompilationError> for Error {
    fn from(error: cubecl::CompilationError) -> Self {
        Error::Kernel(error.to_string())
    }
}

impl Error {
    pub(crate) fn damaged(part: impl Display, reason: impl Display) -> Self {
        Error::Damaged {
            part: part.to_string(),
            reason: reason.to_string(),
        }
    }

    /// Lists a few of the known names. Names that contain the wanted name come first.
    pub(crate) fn missing_kernel<'a>(name: &str, known: impl Iterator<Item = &'a str>) -> Self {
        const SHOWN: usize = 5;
        let mut known: Vec<_> = known.collect();
        known.sort_unstable_by_key(|other| (!other.contains(name), *other));
        known.dedup();
        let shown = known.iter().take(SHOWN).map(|name| format!("`{name}`"));
        let mut list = shown.collect::<Vec<_>>().join(", ");
        if known.len() > SHOWN {
            list += &format!(" and {} more", known.len() - SHOWN);
        }
        Error::MissingKernel {
            name: name.to_owned(),
            known: list,
        }
    }
}
