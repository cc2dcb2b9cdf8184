//! Only the table of chips refers to a chip by name, so that adding a chip to a family takes one row.

use std::{
    fs,
    path::{Path, PathBuf},
};

use wavetile::{Arch, Target};
use wavetile_emu::Emulator;

/// The table of chips, and that of families with their examples.
const TABLES: [&str; 2] = ["layout/src/arch.rs", "layout/src/family.rs"];

/// Elsewhere, a chip's name may only follow one of these, which choose a chip to emulate.
const CHOICES: [&str; 6] = [
    "Emulator(Arch::",
    "Emulator::new(Arch::",
    "Settings::new(Arch::",
    "Isa::from(Arch::",
    "multiply(Arch::",
    "for arch in [Arch::",
];

fn files(path: PathBuf) -> Vec<PathBuf> {
    match fs::read_dir(&path) {
        Ok(entries) => entries.flat_map(|it| files(it.unwrap().path())).collect(),
        Err(_) => vec![path],
    }
}

/// The lines of `source` that name a chip, apart from comments, unit tests and [`CHOICES`].
fn naming_a_chip(source: &str) -> Vec<&str> {
    let names = Arch::ALL.map(|arch| format!("{arch:?}"));
    let lines = source.lines().take_while(|&line| line != "#[cfg(test)]");
    let names_one = |line: &&str| {
        let code = line.split("//").next().unwrap_or_default();
        let mut words = code.split(|c: char| !c.is_alphanumeric());
        words.any(|word| names.iter().any(|name| name == word))
            && !CHOICES.iter().any(|choice| code.contains(choice))
    };
    lines.filter(names_one).collect()
}

#[test]
fn no_code_outside_the_table_asks_for_a_chip_by_name() {
    let crates = Path::new(env!("CARGO_MANIFEST_DIR")).with_file_name("");
    let sources = fs::read_dir(crates).unwrap();
    let mut paths = Vec::from_iter(sources.flat_map(|it| files(it.unwrap().path().join("src"))));
    paths.retain(|path| path.extension().is_some_and(|it| it == "rs"));
    let (mut tables, mut faults) = (0, Vec::new());
    for path in paths {
        let source = fs::read_to_string(&path).unwrap();
        let lines = naming_a_chip(&source);
        if TABLES.iter().any(|table| path.ends_with(table)) {
            tables += usize::from(!lines.is_empty());
        } else {
            faults.extend(lines.iter().map(|it| format!("{}: {it}", path.display())));
        }
    }
    assert_eq!(tables, TABLES.len(), "the search finds nothing");
    assert_eq!(faults, [""; 0], "ask for a capability, or for the family");
}

/// `cubecl-hip` reports the driver's `gcnArchName` with its features, and `cubecl-cuda` the compute
/// capability with no letter after it.
#[test]
fn a_real_gpu_is_known_by_cubecls_fingerprint() {
    let client = Emulator::new(Arch::Gfx942).client();
    let arch_of = |fingerprint: &str| {
        let mut properties = client.properties().clone();
        properties.identity.fingerprint = fingerprint.to_owned();
        Target::from_properties(&properties).unwrap().arch
    };
    for (fingerprint, arch) in [
        ("hip-kernel_gfx908:sramecc+:xnack-", Some(Arch::Gfx908)),
        ("hip-kernel_gfx90a:sramecc+:xnack-", Some(Arch::Gfx90a)),
        ("hip-kernel_gfx1151", Some(Arch::Gfx1151)),
        ("ptx_sm86", Some(Arch::Sm86)),
        ("ptx_sm100", Some(Arch::Sm100)),
        ("ptx_sm120", Some(Arch::Sm120)),
        // These chips are not in the table, and must not be mistaken for a similar chip.
        ("hip-kernel_gfx1031", None),
        ("hip-kernel_gfx1152", None),
        ("hip-kernel_gfx941:sramecc+:xnack-", None),
        ("ptx_sm87", None),
        ("ptx_sm103", None),
    ] {
        assert_eq!(arch_of(fingerprint), arch, "{fingerprint}");
    }
}
