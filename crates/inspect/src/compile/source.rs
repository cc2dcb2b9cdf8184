//! A recorded launch as HIP or CUDA C++.

use std::fmt;

use cubecl::prelude::KernelDefinition;
use wavetile::Arch;
use wavetile_attach::compile::Generator;

use super::Launch;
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
        let source = Generator::new(&needs.arch.into(), needs.wave_size).generate(definition)?;
        needs.dynamic_lds = source.dynamic_lds();
        let text = source.text;
        Ok(Source { text, needs })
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
