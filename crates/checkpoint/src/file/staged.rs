//! A file that takes its name only when it is complete.

use std::{fs::File, io, path::Path};

use anyhow::{Context, Result};
use tempfile::{Builder, TempPath};

pub struct Staged {
    file: File,
    /// `None` while the file has no name at all, so that even a killed process leaves nothing
    /// behind.
    temporary: Option<TempPath>,
}

impl Staged {
    /// A file of `size` bytes on the file system of `folder`.
    pub fn create(folder: &Path, size: u64) -> Result<Self> {
        let (file, temporary) = match system::create_unnamed(folder) {
            Ok(file) => (file, None),
            Err(_) => {
                let file = partial().make_in(folder, |path| File::create_new(path))?;
                let (file, temporary) = file.into_parts();
                (file, Some(temporary))
            }
        };
        system::reserve(&file, size).with_context(|| format!("it needs {size} bytes"))?;
        Ok(Staged { file, temporary })
    }

    pub fn file(&self) -> &File {
        &self.file
    }

    /// Gives the file the name `path`. If `replace` is set and `path` is a symbolic link, the link
    /// is replaced and its target is unchanged.
    pub fn commit(self, path: &Path, replace: bool) -> Result<()> {
        if replace {
            // The old file must not be removed before the new one is on disk.
            self.file.sync_all()?;
        }
        let temporary = match self.temporary {
            Some(temporary) => temporary,
            None => partial()
                .make_in(folder_of(path), |path| system::link(&self.file, path))?
                .into_temp_path(),
        };
        let named = match replace {
            true => temporary.persist(path),
            false => temporary.persist_noclobber(path),
        };
        Ok(named.map_err(io::Error::from)?)
    }
}

/// The folder that holds `path`.
pub fn folder_of(path: &Path) -> &Path {
    let parent = path.parent().filter(|parent| *parent != Path::new(""));
    parent.unwrap_or(Path::new("."))
}

/// Names a file or a folder that is not complete yet.
pub fn partial() -> Builder<'static, 'static> {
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
        // Checks now, before the work, that the file can later be linked into its folder.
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

    /// Reserves the file's disk space. A full disk is then found before the work, and later writes
    /// need not allocate.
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
