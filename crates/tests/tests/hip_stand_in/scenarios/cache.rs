//! The cache of kernels on disk, as several processes in turn find it.

use std::{
    fs::{self, File},
    hash::{DefaultHasher, Hash, Hasher},
    path::{Path, PathBuf},
    time::SystemTime,
};

use anyhow::{Context, Result, ensure};

use super::{Joined, Test, same};
use crate::{
    driver::{Chip, GFX942, GFX950, MINOR_VERSION, compilations},
    process::{Machine, Scenario},
    rocm::Rtc,
};

pub const TESTS: [Test; 3] = [
    ("the_cache_serves_only_the_same_chip_and_compiler", keys),
    ("damaged_entries_of_the_cache_are_rebuilt", damage),
    ("a_cache_that_cannot_be_written_is_no_error", unwritable),
];

pub fn steps() -> [Scenario; 2] {
    [step(GFX942), step(GFX950)]
}

/// Launches a kernel, and prints the number of compilations and a hash of the code that ran.
fn step(chip: Chip) -> Scenario {
    Scenario::new("one_launch", chip, |chip| {
        let joined = Joined::new(chip)?;
        joined.scale([1])?;
        let mut code = DefaultHasher::new();
        joined.caller.synchronize()?[0]
            .launch
            .function
            .module
            .bytes
            .hash(&mut code);
        print!("{} {}", compilations(), code.finish());
        Ok(())
    })
}

/// Runs a process that must compile `expected` times, and gives the hash of its code.
fn compiles(
    machine: &Machine,
    chip: Chip,
    variables: &[(&str, &str)],
    expected: usize,
) -> Result<String> {
    let printed = machine.run(&step(chip), variables)?;
    let (count, code) = printed.split_once(' ').context("it printed no count")?;
    same("compilations", count.parse()?, expected)?;
    Ok(code.to_owned())
}

fn files(path: &Path) -> Vec<PathBuf> {
    match fs::read_dir(path) {
        Ok(entries) => entries.flat_map(|it| files(&it.unwrap().path())).collect(),
        Err(_) => vec![path.to_owned()],
    }
}

fn keys() -> Result<()> {
    let machine = Machine::new(Rtc::Newer)?;
    let code = compiles(&machine, GFX950, &[], 1)?;
    compiles(&machine, GFX942, &[], 1).context("another chip")?;
    compiles(&machine, GFX950, &[(MINOR_VERSION, "1")], 1).context("another version")?;
    same(
        "code",
        compiles(&machine, GFX950, &[], 0).context("the same again")?,
        code,
    )?;
    for library in ["lib/libhiprtc.so", "lib/libamd_comgr.so"] {
        File::open(machine.rocm().join(library))?.set_modified(SystemTime::UNIX_EPOCH)?;
        compiles(&machine, GFX950, &[], 1).with_context(|| format!("another {library}"))?;
    }
    Ok(())
}

fn damage() -> Result<()> {
    type Harm = fn(&mut Vec<u8>);
    let harms: [(&str, Harm); 4] = [
        ("truncated", |bytes| bytes.truncate(bytes.len() - 1)),
        ("flipped at the start", |bytes| bytes[0] ^= 1),
        ("flipped in the middle", |bytes| {
            let middle = bytes.len() / 2;
            bytes[middle] ^= 1;
        }),
        ("empty", Vec::clear),
    ];
    let machine = Machine::new(Rtc::Newer)?;
    compiles(&machine, GFX950, &[], 1)?;
    for (name, harm) in harms {
        for path in files(&machine.cache()) {
            let mut bytes = fs::read(&path)?;
            harm(&mut bytes);
            fs::write(path, bytes)?;
        }
        let code = compiles(&machine, GFX950, &[], 1).context(name)?;
        same(
            "code",
            compiles(&machine, GFX950, &[], 0).context("once rebuilt")?,
            code,
        )?;
    }
    Ok(())
}

/// Root ignores permissions, so this makes the cache unwritable by putting a file in the folder's place.
fn unwritable() -> Result<()> {
    let machine = Machine::new(Rtc::Newer)?;
    fs::write(machine.cache(), "a file")?;
    compiles(&machine, GFX950, &[], 1)?;
    ensure!(
        fs::read(machine.cache())? == b"a file",
        "the file was replaced"
    );
    Ok(())
}
