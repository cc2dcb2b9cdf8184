//! A file that takes its name only when it is complete.

use std::{
    fs::File,
    io,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use tempfile::{Builder, TempPath};

pub struct Staged {
    file: File,
    /// `None` while the file has no name at all, so that not even a kill leaves it behind.
    temporary: Option<TempPath>,
    path: PathBuf,
    replace: bool,
}

impl Staged {
    /// Refuses an existing `path` unless it may be replaced.
    pub fn create(path: &Path, size: u64, force: bool) -> Result<Self> {
        let replace = path.symlink_metadata().is_ok();
        let spelling = path.to_string_lossy();
        let names_a_file =
            (path.file_name()).is_some_and(|name| spelling.ends_with(&*name.to_string_lossy()));
        ensure!(
            names_a_file && !path.is_dir(),
            "it is a folder; name a file"
        );
        ensure!(!replace || force, "it exists; --force replaces it");
        ensure!(!path.exists() || path.is_file(), "it is not a regular file");
        let (file, temporary) = match system::create_unnamed(folder_of(path)) {
            Ok(file) => (file, None),
            Err(_) => {
                let file = partial().make_in(folder_of(path), |path| File::create_new(path))?;
                let (file, temporary) = file.into_parts();
                (file, Some(temporary))
            }
        };
        system::reserve(&file, size).with_context(|| format!("it needs {size} bytes"))?;
        let path = path.to_owned();
        Ok(Staged {
            file,
            temporary,
            path,
            replace,
        })
    }

    pub fn file(&self) -> &File {
        &self.file
    }

    pub fn commit(self) -> Result<()> {
        if self.replace {
            // The old file must not go before the new one is on disk.
            self.file.sync_all()?;
        }
        let temporary = match self.temporary {
            Some(temporary) => temporary,
            None => partial()
                .make_in(folder_of(&self.path), |path| system::link(&self.file, path))?
                .into_temp_path(),
        };
        let named = match self.replace {
            true => temporary.persist(&self.path),
            false => temporary.persist_noclobber(&self.path),
        };
        Ok(named.map_err(io::Error::from)?)
    }
}

pub(super) fn folder_of(path: &Path) -> &Path {
    let parent = path.parent().filter(|parent| *parent != Path::new(""));
    parent.unwrap_or(Path::new("."))
}

fn partial() -> Builder<'static, 'static> {
    let mut builder = Builder::new();
    builder.prefix("wavetile-").suffix(".partial");
    builder
}

#[cfg(target_os = "linux")]
mod system {
    use std::os::fd::AsRawFd;

    use rustix::{
        fs::{AtFlags, CWD, FallocateFlags, Mode, OFlags},
        io::Errno,
    };

    use super::{File, Path, io};

    pub fn create_unnamed(folder: &Path) -> io::Result<File> {
        let flags = OFlags::TMPFILE | OFlags::WRONLY | OFlags::CLOEXEC;
        let file = File::from(rustix::fs::open(folder, flags, Mode::from_raw_mode(0o666))?);
        // Find out now, and not after the work, whether it can be reached to be linked.
        std::fs::metadata(alias(&file))?;
        Ok(file)
    }

    pub fn link(file: &File, path: &Path) -> io::Result<()> {
        Ok(rustix::fs::linkat(
            CWD,
            alias(file),
            CWD,
            path,
            AtFlags::SYMLINK_FOLLOW,
        )?)
    }

    /// A full disk then shows before the work, and writes have no blocks to find.
    pub fn reserve(file: &File, size: u64) -> io::Result<()> {
        match rustix::fs::fallocate(file, FallocateFlags::empty(), 0, size) {
            Err(Errno::OPNOTSUPP) => Ok(()),
            result => Ok(result?),
        }
    }

    fn alias(file: &File) -> String {
        format!("/proc/self/fd/{}", file.as_raw_fd())
    }
}

#[cfg(not(target_os = "linux"))]
mod system {
    use super::{File, Path, io};

    pub fn create_unnamed(_: &Path) -> io::Result<File> {
        Err(io::ErrorKind::Unsupported.into())
    }

    pub fn reserve(file: &File, size: u64) -> io::Result<()> {
        file.set_len(size)
    }

    pub fn link(_: &File, _: &Path) -> io::Result<()> {
        Err(io::ErrorKind::Unsupported.into())
    }
}
