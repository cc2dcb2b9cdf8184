//! Turns a kernel into HIP or CUDA C++, with CubeCL's own generator.

use cubecl::{CompilationError, Compiler, CubeKernel, define_kernel, prelude::KernelDefinition};
use cubecl_cpp::{
    shared::{CompilationOptions, CppCompiler, CppSupportedFeatures},
    target::{Cuda, Hip},
};
use cubecl_environment::backtrace::BackTrace;
use cubecl_server::kernel::BufferIOAttr;
use serde::{Deserialize, Serialize};
use wavetile_server::Isa;

/// A kernel as HIP or CUDA C++.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Source {
    /// What hipRTC or NVRTC is given.
    pub text: String,
    pub(super) interface: Interface,
}

/// What a launch needs to know of a kernel's code.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Interface {
    pub entry_point: String,
    /// Bytes of dynamic LDS.
    pub lds: usize,
    /// What the kernel does with each buffer, if the generator wrote it.
    pub io: Option<Vec<BufferIOAttr>>,
}

impl Source {
    /// Bytes of dynamic LDS. All of CubeCL's LDS is dynamic.
    pub fn dynamic_lds(&self) -> usize {
        self.interface.lds
    }
}

/// CubeCL's C++ generator, set up for one chip.
#[derive(Clone, Debug)]
pub struct Generator {
    is_cuda: bool,
    pub(super) options: CompilationOptions,
}

impl Generator {
    /// It has the options that `cubecl-hip` and `cubecl-cuda` choose for such a chip.
    pub fn new(isa: &Isa, wave_size: usize) -> Self {
        let capability = isa.capability();
        let options = CompilationOptions {
            warp_size: wave_size,
            supports_features: CppSupportedFeatures {
                fast_math: true,
                dp4a: capability >= 61,
                grid_constants: capability >= 70,
                fast_tanh: capability >= 75,
                clusters: capability >= 90,
                elect_sync: capability >= 90,
            },
            amd_wmma: isa.wmma(),
        };
        let is_cuda = matches!(isa, Isa::Nvidia(_));
        Generator { is_cuda, options }
    }

    /// The source of a kernel that has been expanded.
    pub fn generate(&self, kernel: KernelDefinition) -> Result<Source, CompilationError> {
        let entry_point = kernel.settings.kernel_name.clone();
        let generated = match self.is_cuda {
            true => CppCompiler::<Cuda>::default().compile(kernel, &self.options)?,
            false => CppCompiler::<Hip>::default().compile(kernel, &self.options)?,
        };
        let interface = Interface {
            entry_point,
            lds: generated.shared_memory_size,
            io: CppCompiler::<Hip>::buffer_io(&generated),
        };
        let text = generated.source;
        Ok(Source { text, interface })
    }

    /// The source of any kernel, including one that brings its own C++.
    pub(super) fn source_of(&self, kernel: &dyn CubeKernel) -> Result<Source, CompilationError> {
        let Some(own) = kernel.source() else {
            return self.generate(define_kernel(kernel)?);
        };
        if own.lang != CppCompiler::<Hip>::default().lang_tag() {
            return Err(CompilationError::Generic {
                reason: format!(
                    "`{}` is written in {}, and not in C++",
                    kernel.name(),
                    own.lang
                ),
                backtrace: BackTrace::default(),
            });
        }
        let interface = Interface {
            entry_point: own.entrypoint_name,
            lds: 0,
            io: None,
        };
        let text = own.source;
        Ok(Source { text, interface })
    }
}
