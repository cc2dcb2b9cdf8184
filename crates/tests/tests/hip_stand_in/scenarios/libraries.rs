//! Which libraries are loaded, and the errors for those that are missing or too old.

use std::{env, fs, path::PathBuf};

use anyhow::{Result, ensure};
use libloading::Library;
use wavetile_attach::{Api, compile};
use wavetile_inspect::compile::Compiler;

use super::{Joined, fails_naming, same};
use crate::{
    driver::{Chip, GFX950},
    process::Scenario,
    rocm::{Rtc, write_library},
};

pub fn scenarios() -> Vec<Scenario> {
    let mut too_old = Scenario::new("a_hiprtc_that_is_too_old_is_named", GFX950, too_old);
    too_old.rtc = Rtc::Installed;
    let mut scenarios = vec![
        Scenario::new("a_missing_driver_is_named", GFX950, |chip| {
            missing(chip, "libamdhip64")
        }),
        Scenario::new("a_missing_hiprtc_is_named", GFX950, |chip| {
            missing(chip, "libhiprtc")
        }),
        Scenario::new("a_driver_that_is_loaded_already_wins", GFX950, loaded),
        too_old,
    ];
    scenarios.extend(Scenario::on_both_chips(
        "the_compilers_log_is_in_its_error",
        log,
    ));
    scenarios
}

fn library(name: &str) -> Result<PathBuf> {
    Ok(PathBuf::from(env::var("ROCM_PATH")?).join(format!("lib/{name}.so")))
}

fn launch(chip: Chip) -> Result<()> {
    let joined = Joined::new(chip)?;
    joined.scale([1])?;
    same("tags", joined.finish()?, vec![1])
}

fn missing(chip: Chip, name: &str) -> Result<()> {
    let open = || wavetile_attach::open(Api::Hip, chip.index);
    fs::write(library(name)?, "not a library")?;
    fails_naming(open(), &[name, "ROCM_PATH"])?;

    // If that file is missing, it is correct to load a copy from the system's library path.
    fs::remove_file(library(name)?)?;
    // SAFETY: ROCm's libraries run only their own initialisers.
    let is_on_path = |version| unsafe { Library::new(format!("{name}.so{version}")) }.is_ok();
    match ["", ".6", ".7", ".8"].into_iter().any(is_on_path) {
        true => Ok(()),
        false => fails_naming(open(), &[name, "ROCM_PATH"]),
    }
}

/// PyTorch loads its own copy of the library. In this test, the copy in `ROCM_PATH` has no functions.
fn loaded(chip: Chip) -> Result<()> {
    let own = env::current_dir()?.join("libamdhip64.so");
    fs::rename(library("libamdhip64")?, &own)?;
    write_library(&library("libamdhip64")?, "libamdhip64.so.6", Vec::new())?;
    // SAFETY: the stand-in has no initialiser.
    let _library = unsafe { Library::new(own) }?;
    launch(chip)
}

/// hipRTC 6.3 would crash on gfx950. An installed one that knows the chip must work.
fn too_old(chip: Chip) -> Result<()> {
    let result = launch(chip);
    if Compiler::HipRtc.check(chip.arch).is_ok() {
        return result;
    }
    fails_naming(result, &["hipRTC", "gfx950"])?;
    ensure!(
        wavetile_attach::device_count(Api::Hip)? == 2,
        "the devices are no longer counted"
    );
    Ok(())
}

fn log(chip: Chip) -> Result<()> {
    let rtc = compile::Rtc::load(Api::Hip, &[library("libhiprtc")?.with_file_name("")])?;
    let result = rtc.compile(
        "__global__ void wrong() { undeclared_name(); }",
        chip.target,
        64,
    );
    fails_naming(result, &["hipRTC", "undeclared_name"])
}
