//! Finds an installed ROCm and the LLVM programs.

use std::{
    env,
    path::{Path, PathBuf},
    process::Command,
};

use crate::Error;

/// The folders to search for ROCm: `ROCM_PATH`, or else `/opt/rocm` and the set-up script's folder.
fn roots() -> Vec<PathBuf> {
    if let Some(root) = env::var_os("ROCM_PATH") {
        return vec![root.into()];
    }
    let cache = env::home_dir().map(|home| home.join(".cache/wavetile"));
    let tools = env::var_os("WAVETILE_TOOLS").map(PathBuf::from).or(cache);
    let ours = tools.map(|tools| tools.join("rocm"));
    [Some("/opt/rocm".into()), ours]
        .into_iter()
        .flatten()
        .collect()
}

fn missing(what: &str) -> Error {
    Error::MissingTool(what.to_owned())
}

/// Finds a file or folder of ROCm. `folders` lists its locations in different releases.
pub(super) fn file(folders: &[&str], name: &str) -> Result<PathBuf, Error> {
    let roots = roots();
    let folders = roots
        .iter()
        .flat_map(|root| folders.iter().map(|f| root.join(f)));
    let found = folders
        .map(|folder| folder.join(name))
        .find(|path| path.exists());
    found.ok_or_else(|| missing(&format!("ROCm's {name}")))
}

/// An LLVM program: ROCm's own, or else release 22 or the default one on the `PATH`.
pub(super) fn program(name: &str) -> Result<PathBuf, Error> {
    let on_path = |name: &str| {
        let folders = env::var_os("PATH")?;
        env::split_paths(&folders)
            .map(|folder| folder.join(name))
            .find(|path| path.is_file())
    };
    (file(&["llvm/bin"], name).ok())
        .or_else(|| on_path(&format!("{name}-22")))
        .or_else(|| on_path(name))
        .ok_or_else(|| missing(name))
}

/// Runs a program and returns what it printed.
pub(super) fn run(command: &mut Command) -> Result<String, Error> {
    let program = Path::new(command.get_program()).display().to_string();
    let failed = |log: String| Error::Compiler {
        program: program.clone(),
        log,
    };
    let output = command
        .output()
        .map_err(|error| failed(error.to_string()))?;
    if !output.status.success() {
        return Err(failed(String::from_utf8_lossy(&output.stderr).into_owned()));
    }
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}
