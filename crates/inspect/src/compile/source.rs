//! Turns a kernel into HIP or CUDA C++, with CubeCL's own generator.

use std::fmt;

use cubecl::{Compiler, ir::amd::GfxArch, prelude::KernelDefinition};
use cubecl_cpp::{
    shared::{CompilationOptions, CppCompiler, CppSupportedFeatures},
    target::{Cuda, Hip},
};
use wavetile::Arch;

use super::{Launch, rocm};
use crate::Error;

/// What a launch of a compiled kernel needs.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Needs {
    /// The name of the kernel's entry point.
    pub kernel: String,
    /// The architecture that it was planned and compiled for.
    pub arch: Arch,
    /// Lanes in a wave.
    pub wave_size: usize,
    /// Threads in a workgroup.
    pub workgroup_size: usize,
    /// Bytes of dynamic LDS. All of CubeCL's LDS is dynamic.
    pub dynamic_lds: usize,
}

impl fmt::Display for Needs {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{} for {}: wave size {}, workgroup size {}, dynamic LDS {} bytes",
            self.kernel, self.arch, self.wave_size, self.workgroup_size, self.dynamic_lds
        )
    }
}

/// A kernel as HIP C++, or as CUDA C++ for an NVIDIA target.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Source {
    /// The source, as hipRTC or NVRTC would be given it.
    pub text: String,
    /// What a launch needs.
    pub needs: Needs,
}

impl Source {
    /// Generates the source of a kernel, for the device that it was launched on.
    pub fn new(launch: &Launch) -> Result<Self, Error> {
        let (definition, needs) = define(launch)?;
        Self::generate(definition, needs)
    }

    pub(super) fn generate(definition: KernelDefinition, mut needs: Needs) -> Result<Self, Error> {
        // These repeat what cubecl-hip and cubecl-cuda choose when they open such a device.
        let cuda = !needs.arch.is_amd();
        let has_clusters = needs.arch.compute_capability() >= Some(90);
        let options = CompilationOptions {
            warp_size: needs.wave_size,
            supports_features: CppSupportedFeatures {
                fast_math: true,
                grid_constants: cuda,
                clusters: has_clusters,
                fast_tanh: cuda,
                elect_sync: has_clusters,
                dp4a: cuda,
            },
            amd_wmma: GfxArch::parse(needs.arch.info().name).wmma(),
        };
        let generated = match cuda {
            true => CppCompiler::<Cuda>::default().compile(definition, &options)?,
            false => CppCompiler::<Hip>::default().compile(definition, &options)?,
        };
        needs.dynamic_lds = generated.shared_memory_size;
        let text = generated.source;
        Ok(Source { text, needs })
    }

    /// cubecl-hip's options for hipRTC, and the target that it leaves to the device.
    pub(super) fn hip_options(&self) -> Vec<String> {
        let Needs {
            arch, wave_size, ..
        } = self.needs;
        let mut options = vec![
            "-std=c++17".into(),
            "-O3".into(),
            format!("--offload-arch={arch}"),
        ];
        // Only a kernel that names `bf16` includes a header.
        let headers = rocm::file(&["include"], "hip").ok();
        options.extend(headers.map(|hip| format!("-I{}", hip.with_file_name("").display())));
        if wave_size == 64 {
            options.push("-mwavefrontsize64".into());
        }
        options
    }
}

/// Expands a kernel. Its LDS is known only once a back end has laid it out, and is 0 here.
pub(super) fn define(launch: &Launch) -> Result<(KernelDefinition, Needs), Error> {
    let definition = wavetile::target::for_compiler(|| launch.definition())?;
    let size = definition.settings.cube_dim;
    let needs = Needs {
        kernel: definition.settings.kernel_name.clone(),
        arch: launch.arch,
        wave_size: launch.wave_size,
        workgroup_size: [size.x, size.y, size.z]
            .iter()
            .map(|&n| n as usize)
            .product(),
        dynamic_lds: 0,
    };
    Ok((definition, needs))
}
