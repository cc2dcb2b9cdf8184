//! Reads one AMDGPU ELF: its metadata notes, and the descriptor of each kernel that they name.

use std::collections::HashMap;

use object::{
    Endianness, Object, ObjectSection, ObjectSymbol,
    read::elf::{ElfFile64, ElfSymbol64, SectionHeader},
};
use serde::Deserialize;
use wavetile::Arch;

use super::Kernel;
use crate::Error;

const NT_AMDGPU_METADATA: u32 = 32;

#[derive(Deserialize)]
struct Metadata {
    #[serde(rename = "amdhsa.target")]
    target: Option<String>,
    #[serde(rename = "amdhsa.kernels", default)]
    kernels: Vec<KernelMetadata>,
}

#[derive(Deserialize)]
struct KernelMetadata {
    #[serde(rename = ".name")]
    name: String,
    #[serde(rename = ".symbol")]
    symbol: String,
    #[serde(rename = ".vgpr_count")]
    vgprs: u32,
    #[serde(rename = ".agpr_count", default)]
    agprs: u32,
    #[serde(rename = ".sgpr_count")]
    sgprs: u32,
    #[serde(rename = ".vgpr_spill_count", default)]
    spilled_vgprs: u32,
    #[serde(rename = ".sgpr_spill_count", default)]
    spilled_sgprs: u32,
    #[serde(rename = ".max_flat_workgroup_size")]
    max_workgroup_size: u32,
}

/// `part` names the object in errors.
pub(super) fn kernels(bytes: &[u8], part: &str) -> Result<Vec<Kernel>, Error> {
    let file = ElfFile64::<Endianness>::parse(bytes).map_err(|e| Error::damaged(part, e))?;
    let notes = metadata_notes(&file).map_err(|e| Error::damaged(part, e))?;
    // Stripping leaves the dynamic symbols, and an unlinked object has only the others.
    let descriptors: HashMap<_, _> = (file.symbols().chain(file.dynamic_symbols()))
        .filter_map(|symbol| Some((symbol.name().ok()?, symbol)))
        .filter(|(name, _)| name.ends_with(".kd"))
        .collect();
    if let (true, Some(symbol)) = (notes.is_empty(), descriptors.keys().min()) {
        let reason = format!("it has `{symbol}` but no NT_AMDGPU_METADATA note");
        return Err(Error::damaged(part, reason));
    }

    let mut kernels = Vec::new();
    for note in notes {
        let metadata: Metadata = rmp_serde::from_slice(note)
            .map_err(|e| Error::damaged(format!("metadata note of the {part}"), e))?;
        let target = match &metadata.target {
            Some(id) => processor_of_id(id).to_owned(),
            None => processor_of_flags(file.elf_header().e_flags.get(file.endian())),
        };
        let id = metadata.target.as_deref().unwrap_or_default();
        let features = id.find(':').map_or("", |colon| &id[colon..]);
        for kernel in metadata.kernels {
            let Some(symbol) = descriptors.get(kernel.symbol.as_str()) else {
                let (kernel, symbol) = (kernel.name, kernel.symbol);
                return Err(Error::MissingDescriptor { kernel, symbol });
            };
            let descriptor = descriptor(&file, symbol).ok_or_else(|| {
                let reason = format!("the 64 bytes of `{}` are not in the file", kernel.symbol);
                Error::damaged(part, reason)
            })?;
            kernels.push(describe(&target, features, kernel, descriptor));
        }
    }
    Ok(kernels)
}

/// An object that was linked from several objects has one note for each of them.
fn metadata_notes<'a>(file: &ElfFile64<'a>) -> object::Result<Vec<&'a [u8]>> {
    let mut found = Vec::new();
    for section in file.elf_section_table().iter() {
        for note in section
            .notes(file.endian(), file.data())?
            .into_iter()
            .flatten()
        {
            let note = note?;
            if note.name() == b"AMDGPU" && note.n_type(file.endian()) == NT_AMDGPU_METADATA {
                found.push(note.desc());
            }
        }
    }
    Ok(found)
}

fn descriptor<'a>(file: &ElfFile64<'a>, symbol: &ElfSymbol64<'a, '_>) -> Option<&'a [u8; 64]> {
    let section = file.section_by_index(symbol.section_index()?).ok()?;
    let bytes = section.data_range(symbol.address(), 64).ok()??;
    bytes.try_into().ok()
}

fn describe(
    target: &str,
    features: &str,
    metadata: KernelMetadata,
    descriptor: &[u8; 64],
) -> Kernel {
    let word = |byte: usize| u32::from_le_bytes(descriptor.as_chunks().0[byte / 4]) as usize;
    let (resources, properties) = (word(48), word(56));
    let wave32 = properties >> 10 & 1 == 1;
    let vgpr_block = match (target.parse::<Arch>(), target) {
        (Ok(arch), _) if !arch.family().is_rdna() => arch.info().vgpr_granule,
        // These are outside the table of chips.
        (_, "gfx1251") => 16,
        (_, "gfx940" | "gfx941" | "gfx9-4-generic") => 8,
        _ if wave32 => 8,
        _ => 4,
    };
    Kernel {
        target: target.to_owned(),
        features: features.to_owned(),
        name: metadata.name,
        wave_size: if wave32 { 32 } else { 64 },
        static_lds: word(0),
        scratch: word(4),
        vgprs: metadata.vgprs as usize,
        agprs: metadata.agprs as usize,
        sgprs: metadata.sgprs as usize,
        spilled_vgprs: metadata.spilled_vgprs as usize,
        spilled_sgprs: metadata.spilled_sgprs as usize,
        requested_vgprs: ((resources & 0x3F) + 1) * vgpr_block,
        max_workgroup_size: metadata.max_workgroup_size as usize,
        cu_mode: resources >> 29 & 1 == 0,
    }
}

/// `amdgcn-amd-amdhsa--gfx942:xnack-` gives `gfx942`.
fn processor_of_id(id: &str) -> &str {
    let name = id.split_once(':').map_or(id, |(name, _)| name);
    name.find("gfx").map_or(name, |start| &name[start..])
}

/// Version 3 objects and hand-written assembly name their processor only in the ELF header.
fn processor_of_flags(flags: u32) -> String {
    #[rustfmt::skip]
    const MACHINES: [(u32, &str); 19] = [
        (0x2C, "900"), (0x2F, "906"), (0x30, "908"), (0x3F, "90a"), (0x40, "940"), (0x4B, "941"),
        (0x4C, "942"), (0x4F, "950"), (0x33, "1010"), (0x36, "1030"), (0x41, "1100"),
        (0x46, "1101"), (0x47, "1102"), (0x44, "1103"), (0x43, "1150"), (0x4A, "1151"),
        (0x48, "1200"), (0x4E, "1201"), (0x49, "1250"),
    ];
    let machine = flags & 0xFF;
    match MACHINES.iter().find(|(number, _)| *number == machine) {
        Some((_, name)) => format!("gfx{name}"),
        None => format!("amdgcn-mach-{machine:#x}"),
    }
}
