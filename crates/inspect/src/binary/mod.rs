//! Finds the kernels in a code object, an offload bundle or a host library.

mod bundle;
mod code_object;

use std::{fs::File, io, path::Path};

pub use bundle::DECOMPRESSION_LIMIT;
use object::{Endianness, Object, ObjectSection, elf, read::elf::ElfFile64};

use crate::Error;

/// The resources of one kernel, as its code object states them.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Kernel {
    /// The processor, such as `gfx942`, without its features.
    pub target: String,
    /// What follows the processor in its target id, such as `:sramecc+:xnack-`.
    pub features: String,
    /// The name as the object spells it, which for C++ is mangled.
    pub name: String,
    /// Lanes in a wave.
    pub wave_size: usize,
    /// Bytes of LDS that the descriptor asks for. A launch may add dynamic LDS.
    pub static_lds: usize,
    /// Bytes of scratch memory per lane.
    pub scratch: usize,
    /// Vector registers that the code uses, AGPRs included. CDNA 1 has a separate register file for
    /// AGPRs, so there this is the greater of the two counts.
    pub vgprs: usize,
    /// Accumulator registers.
    pub agprs: usize,
    /// Scalar registers.
    pub sgprs: usize,
    /// Vector registers that the compiler spilled.
    pub spilled_vgprs: usize,
    /// Scalar registers that the compiler spilled.
    pub spilled_sgprs: usize,
    /// Vector registers that the descriptor asks for. A compiler may raise this number to limit
    /// occupancy.
    pub requested_vgprs: usize,
    /// The largest workgroup that the kernel was compiled for.
    pub max_workgroup_size: usize,
    /// Whether the descriptor's WGP mode bit is clear. It only has a meaning on RDNA.
    pub cu_mode: bool,
}

/// The kernels of a file, in the file's order. See [`kernels`].
pub fn kernels_in_file(path: &Path) -> Result<Vec<Kernel>, Error> {
    let file = File::open(path)?;
    if !file.metadata()?.is_file() {
        return Err(io::Error::other("not a regular file").into());
    }
    // SAFETY: the map is only read, and is dropped before this returns. As with any mapped
    // input, no other process may rewrite the file meanwhile.
    kernels(&unsafe { memmap2::Mmap::map(&file)? })
}

fn is_amd(file: &ElfFile64<Endianness>) -> bool {
    file.elf_header().e_machine.get(file.endian()) == elf::EM_AMDGPU
}

/// Whether the file is an offload bundle or a host binary. Those may contain code objects, but are
/// not code objects themselves.
pub(crate) fn is_container(bytes: &[u8]) -> bool {
    bundle::starts(bytes) || ElfFile64::parse(bytes).is_ok_and(|file| !is_amd(&file))
}

/// The kernels of a code object, of concatenated offload bundles (plain or compressed), or of a
/// host library or program with a `.hip_fatbin` section. Finding none is an error.
pub fn kernels(bytes: &[u8]) -> Result<Vec<Kernel>, Error> {
    let kernels = if bundle::starts(bytes) {
        bundle::kernels(bytes)?
    } else if bytes.starts_with(&elf::ELFMAG) {
        let damaged = |reason| Error::damaged("ELF file", reason);
        let file = ElfFile64::<Endianness>::parse(bytes).map_err(damaged)?;
        if is_amd(&file) {
            code_object::kernels(bytes, "code object")?
        } else {
            let section = file.section_by_name(".hip_fatbin");
            let section = section.ok_or(Error::NoKernels(
                "it is a host file with no .hip_fatbin section",
            ))?;
            bundle::kernels(section.data().map_err(damaged)?)?
        }
    } else {
        return Err(Error::ForeignBinary);
    };
    if kernels.is_empty() {
        return Err(Error::NoKernels("it holds no compiled kernel"));
    }
    Ok(kernels)
}
