//! Builds code objects, bundles and host libraries byte by byte, so that tests need no compiler.

use serde_json::json;

/// A kernel of 40 VGPRs and at most 256 threads: its name, static LDS and wave size.
pub type Kernel<'a> = (&'a str, u32, u32);

pub fn code_object(target: &str, kernels: &[Kernel]) -> Vec<u8> {
    let (mut descriptors, mut symbols, mut names) = (Vec::new(), vec![0; 24], vec![0]);
    let mut listed = Vec::new();
    for &(name, lds, wave_size) in kernels {
        symbols.extend((names.len() as u32).to_le_bytes());
        symbols.extend([0x11, 0, 2, 0]);
        symbols.extend(words([descriptors.len() as u64, 64]));
        names.extend(format!("{name}.kd\0").bytes());
        let mut descriptor = [0; 64];
        descriptor[..4].copy_from_slice(&lds.to_le_bytes());
        descriptor[51] = 0x20;
        descriptor[57] = if wave_size == 32 { 4 } else { 0 };
        descriptors.extend(descriptor);
        listed.push(json!({
            ".name": name, ".symbol": format!("{name}.kd"), ".vgpr_count": 40, ".sgpr_count": 16,
            ".max_flat_workgroup_size": 256, ".group_segment_fixed_size": 7,
        }));
    }
    let target = format!("amdgcn-amd-amdhsa--{target}");
    let metadata = json!({ "amdhsa.target": target, "amdhsa.kernels": listed });
    let metadata = rmp_serde::to_vec(&metadata).unwrap();
    let mut note = [7, metadata.len() as u32, 32]
        .map(u32::to_le_bytes)
        .concat();
    note.extend(b"AMDGPU\0\0".iter().chain(&metadata));
    note.resize(note.len().next_multiple_of(4), 0);
    let sections = [
        (".rodata", 1, descriptors),
        (".strtab", 3, names),
        (".symtab", 2, symbols),
        (".note", 7, note),
    ];
    elf(224, &sections)
}

pub fn bundle(objects: &[(&str, Vec<u8>)]) -> Vec<u8> {
    let mut header = b"__CLANG_OFFLOAD_BUNDLE__".to_vec();
    let mut entries = vec![("host-x86_64-unknown-linux-gnu-".to_owned(), &[][..])];
    entries.extend(
        objects
            .iter()
            .map(|(target, bytes)| (format!("hipv4-amdgcn-amd-amdhsa--{target}"), &bytes[..])),
    );
    header.extend(words([entries.len() as u64]));
    let mut body = Vec::new();
    for (id, bytes) in entries {
        header.extend(words(
            [512 + body.len(), bytes.len(), id.len()].map(|n| n as u64),
        ));
        header.extend(id.bytes());
        body.extend(bytes);
    }
    header.resize(512, 0);
    [header, body].concat()
}

/// An x86-64 library whose section `name` holds `contents`, each padded to a page.
pub fn host_library(name: &str, contents: &[Vec<u8>]) -> Vec<u8> {
    let mut section = Vec::new();
    for content in contents {
        section.extend(content);
        section.resize(section.len().next_multiple_of(4096), 0);
    }
    elf(62, &[(name, 1, section)])
}

fn words<const N: usize>(values: [u64; N]) -> Vec<u8> {
    values.map(u64::to_le_bytes).concat()
}

/// The sections, as name, type and bytes, are numbered from 2. Symbols are named in section 3.
fn elf(machine: u8, sections: &[(&str, u64, Vec<u8>)]) -> Vec<u8> {
    let names: String = sections.iter().map(|s| format!("{}\0", s.0)).collect();
    let name_table = [("", 3, format!("\0{names}").into_bytes())];
    let (mut file, mut headers, mut name_at) = (vec![0; 64], vec![0; 64], 0);
    for (name, kind, bytes) in name_table.iter().chain(sections) {
        let (offset, size) = (file.len() as u64, bytes.len() as u64);
        let (link, entry_size) = if *kind == 2 { (3, 24) } else { (0, 0) };
        headers.extend(words([
            name_at | kind << 32,
            0,
            0,
            offset,
            size,
            link,
            4,
            entry_size,
        ]));
        name_at += name.len() as u64 + 1;
        file.extend(bytes);
        file.resize(file.len().next_multiple_of(8), 0);
    }
    let headers_at = words([file.len() as u64]);
    file[..7].copy_from_slice(b"\x7fELF\x02\x01\x01");
    file[16..21].copy_from_slice(&[3, 0, machine, 0, 1]);
    file[40..48].copy_from_slice(&headers_at);
    file[58..63].copy_from_slice(&[64, 0, sections.len() as u8 + 2, 0, 1]);
    [file, headers].concat()
}
