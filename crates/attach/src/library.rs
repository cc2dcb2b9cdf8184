//! Finds and loads the vendors' shared libraries.

use std::{
    env,
    path::{Path, PathBuf},
};

use crate::{Api, Error};

/// A library to look for.
pub(crate) struct Wanted {
    /// Its file name, without a version.
    pub name: &'static str,
    /// What may follow the name, in the order to try.
    pub versions: &'static [&'static str],
    /// What to do if it is missing.
    pub remedy: &'static str,
}

/// A loaded library. It is never unloaded, so its functions stay valid.
pub(crate) struct Library(&'static libloading::Library);

impl Api {
    /// The variable that names the folder of its toolkit.
    pub(crate) fn variable(self) -> &'static str {
        match self {
            Api::Hip => "ROCM_PATH",
            Api::Cuda => "CUDA_PATH",
        }
    }

    /// The folders that may hold its toolkit's libraries: where the user says, or else where the
    /// vendor's packages put them.
    pub(crate) fn library_folders(self) -> Vec<PathBuf> {
        let usual: &[&str] = match self {
            Api::Hip => &["/opt/rocm"],
            Api::Cuda => &["/usr/local/cuda", "/opt/cuda"],
        };
        let roots = match env::var_os(self.variable()) {
            Some(root) => vec![PathBuf::from(root)],
            None => usual.iter().map(PathBuf::from).collect(),
        };
        let folders = |root: PathBuf| ["lib", "lib64"].map(|name| root.join(name));
        roots.into_iter().flat_map(folders).collect()
    }
}

impl Wanted {
    fn names(&self) -> impl Iterator<Item = String> {
        (self.versions.iter()).map(|version| format!("{}{version}", self.name))
    }

    /// The copy that this process has loaded already, if it has one.
    pub fn loaded(&self) -> Option<Library> {
        self.names()
            .find_map(|name| system::loaded(&name).map(Library::keep))
    }

    /// Loads it from the first of `folders` that has it, or else from the system's search path.
    pub fn load(&self, folders: &[PathBuf]) -> Result<Library, Error> {
        // SAFETY: loading a vendor's library runs only its own initialisers.
        let load = |path: &Path| unsafe { libloading::Library::new(path) };
        let mut files = folders
            .iter()
            .flat_map(|it| self.names().map(|name| it.join(name)));
        let loaded = match files.find(|file| file.exists()) {
            Some(file) => load(&file).map_err(|error| error.to_string()),
            None => (self.names().find_map(|name| load(name.as_ref()).ok())).ok_or_else(|| {
                let folders = folders
                    .iter()
                    .map(|it| format!("in {}, nor ", it.display()));
                format!(
                    "it is not {}on the library path",
                    String::from_iter(folders)
                )
            }),
        };
        loaded.map(Library::keep).map_err(|reason| Error::Library {
            library: self.name,
            reason,
            remedy: self.remedy,
        })
    }
}

impl Library {
    fn keep(library: libloading::Library) -> Self {
        Library(Box::leak(Box::new(library)))
    }

    /// Its function of this `name`, if it has one.
    ///
    /// # Safety
    ///
    /// `F` must be a pointer to a function of that signature.
    pub unsafe fn function<F: Copy>(&self, name: &str) -> Option<F> {
        // SAFETY: the caller vouches for the type, and the library is never unloaded.
        unsafe { self.0.get(name.as_bytes()).ok().map(|symbol| *symbol) }
    }

    /// The file that defines `function`, with its links resolved.
    pub fn file_of(&self, function: &str) -> Option<PathBuf> {
        // SAFETY: the pointer is only compared with the addresses of the loaded files.
        let address = unsafe { self.function(function) }?;
        system::file_at(address)?.canonicalize().ok()
    }
}

#[cfg(unix)]
mod system {
    use std::{
        ffi::{CStr, OsStr, c_void},
        mem::MaybeUninit,
        os::unix::ffi::OsStrExt,
        path::PathBuf,
    };

    use libloading::os::unix::{Library, RTLD_LAZY};

    pub fn loaded(name: &str) -> Option<libloading::Library> {
        // SAFETY: with this flag nothing is loaded, so no initialiser runs.
        let library = unsafe { Library::open(Some(name), RTLD_LAZY | libc::RTLD_NOLOAD) };
        library.ok().map(Into::into)
    }

    pub fn file_at(address: *const c_void) -> Option<PathBuf> {
        let mut found = MaybeUninit::uninit();
        // SAFETY: `dladdr` takes any address. When it succeeds, it has filled in `found`, whose
        // file name is a C string that lasts as long as the library.
        let name = unsafe {
            (libc::dladdr(address, found.as_mut_ptr()) != 0)
                .then(|| CStr::from_ptr(found.assume_init().dli_fname))
        };
        Some(OsStr::from_bytes(name?.to_bytes()).into())
    }
}

/// Only Linux's libraries are looked for, so these are never reached with one.
#[cfg(not(unix))]
mod system {
    pub fn loaded(_: &str) -> Option<libloading::Library> {
        None
    }

    pub fn file_at(_: *const std::ffi::c_void) -> Option<std::path::PathBuf> {
        None
    }
}
