//! Compiles a kernel to an AMD code object with one of three real compilers.

use std::fmt;

use wavetile::Arch;

use super::{
    Disassembly, Launch, Needs, Source, clang::Clang, hiprtc::HipRtc, llvm, source::define,
};
use crate::{
    Error, binary,
    lds::{self, KernelLds},
};

/// A compiler that turns a kernel into a code object.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Compiler {
    /// CubeCL's LLVM back end, its default on a GPU. It needs the `hip` feature and lacks gfx950.
    Llvm,
    /// CubeCL's HIP source through ROCm's hipRTC, as with `hip-cpp` on a GPU.
    HipRtc,
    /// The same source through clang, with hipRTC's header and ROCm's device libraries.
    Clang,
}

impl Compiler {
    /// Every compiler. The two that CubeCL uses on a GPU come first.
    pub const ALL: [Compiler; 3] = [Compiler::Llvm, Compiler::HipRtc, Compiler::Clang];

    /// The name that the command line uses.
    pub const fn name(self) -> &'static str {
        match self {
            Compiler::Llvm => "llvm",
            Compiler::HipRtc => "hiprtc",
            Compiler::Clang => "clang",
        }
    }

    /// Succeeds if this compiler is installed and knows `arch`. The error says what is missing.
    pub fn check(self, arch: Arch) -> Result<(), Error> {
        match self {
            _ if !arch.is_amd() => Err(Error::NotAmd(arch)),
            Compiler::Llvm => llvm::check(arch),
            Compiler::HipRtc => HipRtc::find(arch).map(drop),
            Compiler::Clang => Clang::find().map(drop),
        }
    }

    /// The first of [`ALL`](Self::ALL) that can compile for `arch` here.
    pub fn for_target(arch: Arch) -> Result<Compiler, Error> {
        let mut reasons = String::new();
        for compiler in Compiler::ALL {
            match compiler.check(arch) {
                Ok(()) => return Ok(compiler),
                Err(Error::NotAmd(arch)) => return Err(Error::NotAmd(arch)),
                Err(reason) => reasons += &format!("\n  {compiler}: {reason}"),
            }
        }
        Err(Error::NoCompiler { arch, reasons })
    }

    /// One compiler for each of CubeCL's back ends. The first is LLVM, if this build has it for
    /// `arch`. The next compiles HIP source, and is hipRTC if that is installed and knows `arch`,
    /// or else clang.
    pub fn of_each_back_end(arch: Arch) -> impl Iterator<Item = Compiler> {
        let usable = |compiler: Compiler| compiler.check(arch).is_ok().then_some(compiler);
        let for_source = usable(Compiler::HipRtc).unwrap_or(Compiler::Clang);
        usable(Compiler::Llvm).into_iter().chain([for_source])
    }

    /// Compiles a kernel for the device that it was launched on.
    pub fn compile(self, launch: &Launch) -> Result<CodeObject, Error> {
        let (definition, needs) = define(launch)?;
        self.check(needs.arch)?;
        let planned = needs.wave_size;
        let (bytes, needs) = match self {
            Compiler::Llvm => llvm::compile(definition, needs)?,
            Compiler::HipRtc => {
                let source = Source::generate(definition, needs)?;
                (
                    HipRtc::find(source.needs.arch)?.compile(&source)?,
                    source.needs,
                )
            }
            Compiler::Clang => {
                let source = Source::generate(definition, needs)?;
                (Clang::find()?.compile(&source)?, source.needs)
            }
        };
        let kernel = binary::kernels(&bytes)?.swap_remove(0);
        if kernel.wave_size != planned {
            let (arch, built) = (needs.arch, kernel.wave_size);
            return Err(Error::WaveSize {
                arch,
                planned,
                built,
            });
        }
        Ok(CodeObject {
            bytes,
            needs,
            kernel,
        })
    }
}

impl fmt::Display for Compiler {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// A linked code object that holds one kernel.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct CodeObject {
    /// The ELF file.
    pub bytes: Vec<u8>,
    /// What a launch needs.
    pub needs: Needs,
    /// What the file says of its kernel.
    pub kernel: binary::Kernel,
}

impl CodeObject {
    /// The kernel's LDS report. The launch is known, so the report has no assumed workgroup size
    /// and no upper bound.
    pub fn lds(&self) -> KernelLds {
        let launch = lds::Launch {
            dynamic_lds: Some(self.needs.dynamic_lds),
            workgroup_size: Some(self.needs.workgroup_size),
        };
        KernelLds::new(&self.kernel, launch)
    }

    /// Its instructions. This needs `llvm-objdump`.
    pub fn disassemble(&self) -> Result<Disassembly, Error> {
        Disassembly::new(&self.bytes)
    }
}
