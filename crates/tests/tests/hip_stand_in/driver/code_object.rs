//! Loads a code object, and reads the metadata that its compiler wrote.

use std::{
    ffi::{CStr, c_char, c_void},
    slice,
    sync::Arc,
};

use anyhow::{Context, Result, ensure};
use cubecl_hip_sys::*;
use object::{
    LittleEndian, elf,
    read::elf::{FileHeader, SectionHeader},
};
use serde::Deserialize;

use super::{
    Chip, Fault, Hip, Outcome,
    chips::{WAVE_SIZE, current},
    live, require,
};

type Header = elf::FileHeader64<LittleEndian>;

/// The type of the note that holds the metadata.
const NT_AMDGPU_METADATA: u32 = 32;

#[derive(Deserialize)]
struct Metadata {
    #[serde(rename = "amdhsa.target")]
    target: String,
    #[serde(rename = "amdhsa.kernels")]
    kernels: Vec<Kernel>,
}

#[derive(Clone, Deserialize)]
pub struct Kernel {
    #[serde(rename = ".name")]
    pub name: String,
    #[serde(rename = ".args", default)]
    pub arguments: Vec<Argument>,
    #[serde(rename = ".wavefront_size")]
    pub wave_size: usize,
    #[serde(rename = ".max_flat_workgroup_size")]
    pub max_workgroup: u64,
    #[serde(rename = ".group_segment_fixed_size")]
    pub static_lds: usize,
}

#[derive(Clone, Deserialize)]
pub struct Argument {
    #[serde(rename = ".value_kind")]
    pub kind: String,
    #[serde(rename = ".size")]
    pub size: usize,
}

pub struct Module {
    /// The code object.
    pub bytes: Vec<u8>,
    pub chip: Chip,
    kernels: Vec<Kernel>,
}

#[derive(Clone)]
pub struct Function {
    pub module: Arc<Module>,
    pub kernel: Kernel,
}

/// HIP is given no length, and takes the file to end with its section headers.
///
/// # Safety
///
/// `image` must point to a whole ELF file, or to 64 bytes that do not start like one.
unsafe fn read_image(image: *const u8) -> Result<Vec<u8>> {
    // SAFETY: the caller promises the header, and the bytes that the header describes.
    let first = |bytes| unsafe { slice::from_raw_parts(image, bytes) }.to_vec();
    let start = first(size_of::<Header>());
    let header = Header::parse(&*start)?;
    ensure!(
        header.e_machine(LittleEndian) == elf::EM_AMDGPU,
        "it is not for an AMD GPU"
    );
    ensure!(
        header.e_type(LittleEndian) == elf::ET_DYN,
        "it is not linked"
    );
    let table =
        usize::from(header.e_shnum(LittleEndian)) * usize::from(header.e_shentsize(LittleEndian));
    Ok(first(header.e_shoff(LittleEndian) as usize + table))
}

fn read_metadata(bytes: &[u8]) -> Result<Metadata> {
    let mut metadata = None;
    for section in Header::parse(bytes)?.section_headers(LittleEndian, bytes)? {
        for note in section.notes(LittleEndian, bytes)?.into_iter().flatten() {
            let note = note?;
            if note.name() == b"AMDGPU" && note.n_type(LittleEndian) == NT_AMDGPU_METADATA {
                metadata = Some(rmp_serde::from_slice(note.desc())?);
            }
        }
    }
    metadata.context("it has no metadata")
}

impl Hip {
    /// # Safety
    ///
    /// As for [`read_image`].
    pub unsafe fn load(&mut self, handle: &mut hipModule_t, image: *const c_void) -> Outcome {
        self.unless_capturing()?;
        let damaged = |error| Fault::Violation(format!("the image is no code object: {error}"));
        // SAFETY: the caller promises the same.
        let bytes = unsafe { read_image(image.cast()) }.map_err(damaged)?;
        let Metadata { target, kernels } = read_metadata(&bytes).map_err(damaged)?;

        // A feature that the code object does not name, such as `xnack`, may have either value.
        let chip = current();
        let mut parts = target.trim_start_matches("amdgcn-amd-amdhsa--").split(':');
        require!(
            parts.all(|part| chip.target.split(':').any(|it| it == part)),
            "the code object is for {target}, and the device is a {}",
            chip.target
        );
        for Kernel {
            name, wave_size, ..
        } in &kernels
        {
            require!(*wave_size == WAVE_SIZE, "{name} has waves of {wave_size}");
        }
        let key = self.new_handle(handle);
        self.modules.insert(
            key,
            Arc::new(Module {
                bytes,
                chip,
                kernels,
            }),
        );
        Ok(())
    }

    /// # Safety
    ///
    /// `name` must be a C string.
    pub unsafe fn function(
        &mut self,
        handle: &mut hipFunction_t,
        module: hipModule_t,
        name: *const c_char,
    ) -> Outcome {
        // SAFETY: the caller promises the string.
        let name = unsafe { CStr::from_ptr(name) }.to_string_lossy();
        let module = live(self.modules.get(&module.addr()), "module", module.addr())?.clone();
        let Some(kernel) = module.kernels.iter().find(|it| it.name == name).cloned() else {
            return Err(Fault::Violation(format!(
                "the module has no kernel `{name}`"
            )));
        };
        let key = self.new_handle(handle);
        self.functions.insert(key, Function { module, kernel });
        Ok(())
    }
}
