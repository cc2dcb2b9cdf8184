//! Makes a ROCm folder whose files are the installed ones, apart from the stand-in libraries.

use std::{
    collections::BTreeMap, env, fs, os::unix::fs::symlink, path::Path, process::Command,
    sync::Mutex,
};

use anyhow::{Result, ensure};
use wavetile_inspect::compile::{Clang, Compiler};

use crate::driver::{
    GFX942,
    exports::{self, Functions},
};

/// Which hipRTC the folder has.
#[derive(Clone, Copy, PartialEq)]
pub enum Rtc {
    /// AMD's own, with its comgr.
    Installed,
    /// The stand-in that knows gfx950 and counts its compilations.
    Newer,
}

/// Tells the libraries where this program has their functions.
///
/// # Safety
///
/// The process must have only one thread.
pub unsafe fn connect() {
    // SAFETY: no other thread reads the environment.
    unsafe {
        env::set_var(
            "HIP_STAND_IN_FIND",
            format!("{:p}", exports::find as *const ()),
        )
    };
}

/// Writes a shared library that exports `functions`.
pub fn write_library(path: &Path, soname: &str, functions: Functions) -> Result<()> {
    static BUILT: Mutex<BTreeMap<String, Vec<u8>>> = Mutex::new(BTreeMap::new());
    let mut built = BUILT.lock().unwrap();
    if let Some(bytes) = built.get(soname) {
        return Ok(fs::write(path, bytes)?);
    }
    let exports: String = functions
        .iter()
        .map(|it| format!("EXPORT({})\n", it.0))
        .collect();
    let source = tempfile::Builder::new().suffix(".c").tempfile()?;
    fs::write(&source, include_str!("library.c").to_owned() + &exports)?;
    // Rust links with this compiler too.
    let mut cc = Command::new("cc");
    cc.args([
        "-shared",
        "-fPIC",
        "-Wall",
        "-Werror",
        &format!("-Wl,-soname,{soname}"),
        "-o",
    ]);
    let output = cc.arg(path).arg(source.path()).output()?;
    ensure!(
        output.status.success(),
        "{}",
        String::from_utf8_lossy(&output.stderr)
    );
    built.insert(soname.to_owned(), fs::read(path)?);
    Ok(())
}

/// Links each entry of `from` into the new folder `to`, unless `is_left_out` holds for its name.
fn link_entries(from: &Path, to: &Path, is_left_out: impl Fn(&str) -> bool) -> Result<()> {
    fs::create_dir(to)?;
    for entry in fs::read_dir(from)? {
        let name = entry?.file_name();
        if !is_left_out(&name.to_string_lossy()) {
            symlink(from.join(&name), to.join(&name))?;
        }
    }
    Ok(())
}

/// Makes the folder `root`, for `ROCM_PATH`. The real `libamdhip64` is never in it.
pub fn install(root: &Path, rtc: Rtc) -> Result<()> {
    let mut libraries = vec![("libamdhip64.so", exports::amdhip64())];
    match rtc {
        Rtc::Installed => Compiler::HipRtc.check(GFX942.arch)?,
        Rtc::Newer => {
            libraries.push(("libhiprtc.so", exports::hiprtc()));
            libraries.push(("libamd_comgr.so", exports::comgr()));
        }
    }
    let (real, lib) = (Clang::find()?.rocm().canonicalize()?, root.join("lib"));
    link_entries(&real, root, |name| name == "lib")?;
    let is_replaced = |name: &str| libraries.iter().any(|it| name.starts_with(it.0));
    link_entries(&real.join("lib"), &lib, is_replaced)?;
    for (name, functions) in libraries {
        write_library(&lib.join(name), &format!("{name}.7"), functions)?;
    }
    Ok(())
}
