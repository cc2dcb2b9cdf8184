//! Compiles with CubeCL's LLVM back end, which the `hip` feature brings in.

use cubecl::{ir::amd::GfxArch, prelude::KernelDefinition};
use wavetile::Arch;

use super::Needs;
use crate::Error;

fn missing_feature() -> Error {
    Error::MissingTool("a build with the `hip` feature".to_owned())
}

pub(super) fn check(arch: Arch) -> Result<(), Error> {
    if GfxArch::parse(arch.info().name).plane_dim().is_none() {
        return Err(Error::MissingTool(format!("a CubeCL that knows {arch}")));
    }
    cfg!(feature = "hip")
        .then_some(())
        .ok_or_else(missing_feature)
}

#[cfg(feature = "hip")]
pub(super) fn compile(kernel: KernelDefinition, needs: Needs) -> Result<(Vec<u8>, Needs), Error> {
    use cubecl::{
        Compiler,
        hip::{HipCompilationOptions, HipCompiler, HipRepresentation, compiler::HipBackend},
    };

    let options = HipCompilationOptions {
        arch: Some(GfxArch::parse(needs.arch.info().name)),
        ..Default::default()
    };
    match HipCompiler::new(HipBackend::Llvm).compile(kernel, &options)? {
        HipRepresentation::Llvm(module) => {
            let dynamic_lds = module.shared_memory_size;
            Ok((
                module.code_object.to_vec(),
                Needs {
                    dynamic_lds,
                    ..needs
                },
            ))
        }
        HipRepresentation::Cpp(_) => unreachable!("the LLVM back end makes no C++"),
    }
}

#[cfg(not(feature = "hip"))]
pub(super) fn compile(_: KernelDefinition, _: Needs) -> Result<(Vec<u8>, Needs), Error> {
    Err(missing_feature())
}
