//! Compiles HIP source with clang, against the header and libraries that hipRTC would use.

use std::{fs, path::PathBuf, process::Command};

use object::{Object, ObjectSection, ObjectSymbol};
use wavetile::Arch;
use wavetile_attach::compile::hip_options;

use super::{Source, rocm};
use crate::Error;

/// clang, set up to take the place of a hipRTC that is too old for a chip.
#[derive(Debug)]
pub struct Clang {
    program: PathBuf,
    builtins: PathBuf,
    bitcode: PathBuf,
}

impl Clang {
    /// Finds clang and the files of ROCm that it needs.
    pub fn find() -> Result<Self, Error> {
        let folders = ["amdgcn/bitcode", "lib/amdgcn/bitcode"];
        Ok(Clang {
            program: rocm::program("clang")?,
            builtins: rocm::file(&["lib"], "libhiprtc-builtins.so")?,
            bitcode: rocm::file(&folders, "ockl.bc")?.with_file_name(""),
        })
    }

    /// The ROCm whose header and libraries it uses.
    pub fn rocm(&self) -> PathBuf {
        let mut folder = self.builtins.with_file_name("");
        folder.pop();
        folder
    }

    pub(super) fn compile(&self, source: &Source) -> Result<Vec<u8>, Error> {
        let (arch, wave_size) = (source.needs.arch, source.needs.wave_size);
        // Only a kernel that names `bf16` includes a header.
        let headers = rocm::file(&["include"], "hip").map(|hip| hip.with_file_name(""));
        let options = hip_options(arch.info().name, wave_size, headers.ok().as_deref());
        self.compile_text(&source.text, &options, arch, wave_size)
    }

    /// Compiles `text` to a code object, as hipRTC would with these `options`. They must choose
    /// `arch` and `wave_size`.
    pub fn compile_text(
        &self,
        text: &str,
        options: &[String],
        arch: Arch,
        wave_size: usize,
    ) -> Result<Vec<u8>, Error> {
        let folder = tempfile::tempdir()?;
        let path = |name: &str| folder.path().join(name);
        fs::write(path("hiprtc.h"), self.header()?)?;
        fs::write(path("kernel.hip"), text)?;

        let mut clang = Command::new(&self.program);
        clang.args(options);
        clang.args(["-x", "hip", "--cuda-device-only", "--no-gpu-bundle-output"]);
        clang.args(["-nogpuinc", "-nogpulib", "-D__HIPCC_RTC__", "-w"]);
        clang.arg(format!("-D__AMDGCN_WAVEFRONT_SIZE={wave_size}"));
        clang.arg("-include").arg(path("hiprtc.h"));
        let isa = format!("oclc_isa_version_{}", &arch.to_string()["gfx".len()..]);
        let wave = match wave_size {
            64 => "oclc_wavefrontsize64_on",
            _ => "oclc_wavefrontsize64_off",
        };
        #[rustfmt::skip]
        let libraries = [
            "ocml", "ockl", "oclc_abi_version_600", "oclc_daz_opt_off", "oclc_finite_only_off",
            "oclc_unsafe_math_off", "oclc_correctly_rounded_sqrt_on", wave, &isa,
        ];
        // ROCm releases differ in which control libraries they have. If a kernel needs a missing
        // one, the link fails.
        let libraries = libraries.map(|name| self.bitcode.join(format!("{name}.bc")));
        for library in libraries.iter().filter(|library| library.exists()) {
            clang
                .args(["-Xclang", "-mlink-builtin-bitcode", "-Xclang"])
                .arg(library);
        }
        rocm::run(
            clang
                .arg(path("kernel.hip"))
                .arg("-o")
                .arg(path("kernel.co")),
        )?;
        Ok(fs::read(path("kernel.co"))?)
    }

    /// hipRTC keeps all of HIP's device header as text inside a library.
    fn header(&self) -> Result<Vec<u8>, Error> {
        let library = fs::read(&self.builtins)?;
        let header = || {
            let file = object::File::parse(&*library).ok()?;
            let data = |name: &str, size: u64| {
                let symbol = file.dynamic_symbols().find(|s| s.name() == Ok(name))?;
                let section = file.section_by_index(symbol.section_index()?).ok()?;
                section.data_range(symbol.address(), size).ok()?
            };
            let size = u32::from_le_bytes(data("__hipRTC_header_size", 4)?.try_into().ok()?);
            data("__hipRTC_header", size.into()).map(<[u8]>::to_vec)
        };
        header().ok_or_else(|| Error::damaged(self.builtins.display(), "no __hipRTC_header"))
    }
}
