//! hipRTC and NVRTC, whose functions differ only in their names.

use std::{
    ffi::{CStr, CString, c_char, c_int, c_void},
    path::{Path, PathBuf},
    ptr,
    time::SystemTime,
};

use crate::{
    Api, Error,
    library::{Library, Wanted},
};

const ROCM_REMEDY: &str = "install ROCm's hipRTC, and set ROCM_PATH if it is not in /opt/rocm";
const HIPRTC: Wanted = Wanted {
    name: "libhiprtc.so",
    versions: &["", ".8", ".7", ".6"],
    remedy: ROCM_REMEDY,
};
/// The compiler behind hipRTC.
const COMGR: Wanted = Wanted {
    name: "libamd_comgr.so",
    versions: &["", ".4", ".3", ".2"],
    remedy: ROCM_REMEDY,
};
const NVRTC: Wanted = Wanted {
    name: "libnvrtc.so",
    versions: &["", ".14", ".13", ".12"],
    remedy: "install the CUDA toolkit, 12 or later, and set CUDA_PATH if it is not in /usr/local/cuda",
};

type Program = *mut c_void;
type Strings = *const *const c_char;
type Create = unsafe extern "C" fn(
    &mut Program,
    *const c_char,
    *const c_char,
    c_int,
    Strings,
    Strings,
) -> c_int;
type Compile = unsafe extern "C" fn(Program, c_int, Strings) -> c_int;
type GetSize = unsafe extern "C" fn(Program, &mut usize) -> c_int;
type GetBytes = unsafe extern "C" fn(Program, *mut u8) -> c_int;
type Destroy = unsafe extern "C" fn(&mut Program) -> c_int;
type Version = unsafe extern "C" fn(&mut c_int, &mut c_int) -> c_int;

/// A loaded hipRTC or NVRTC.
#[derive(Debug)]
pub struct Rtc {
    api: Api,
    create: Create,
    compile: Compile,
    log: (GetSize, GetBytes),
    code: (GetSize, GetBytes),
    destroy: Destroy,
    /// Such as `gfx942` or `sm_90`.
    chips: Vec<String>,
    /// The toolkit's `include` folder.
    headers: Option<PathBuf>,
    pub(super) release: Release,
}

/// Tells one release of a compiler from another. The version alone does not: NVRTC's leaves out
/// the patch level, and hipRTC's is the same in every ROCm.
#[derive(Debug, Hash)]
pub(super) struct Release {
    pub version: [c_int; 2],
    /// The path, the size and the time of each of its libraries.
    files: Vec<(PathBuf, Option<(u64, SystemTime)>)>,
}

/// A library of a compiler.
struct Part {
    library: Library,
    file: PathBuf,
}

impl Part {
    /// `function` is one that the library itself defines.
    fn load(wanted: &Wanted, folders: &[PathBuf], function: &str) -> Result<Self, Error> {
        let library = wanted.load(folders)?;
        let file = library.file_of(function).unwrap_or(wanted.name.into());
        Ok(Part { library, file })
    }

    /// # Safety
    ///
    /// `F` must be a pointer to a function of that signature.
    unsafe fn get<F: Copy>(&self, function: &'static str) -> Result<F, Error> {
        let library = self.file.display().to_string();
        // SAFETY: the caller vouches for the type.
        unsafe { self.library.function(function) }.ok_or(Error::Function { library, function })
    }

    fn stamp(&self) -> (PathBuf, Option<(u64, SystemTime)>) {
        let metadata = self.file.metadata().ok();
        let stamp = metadata.and_then(|it| Some((it.len(), it.modified().ok()?)));
        (self.file.clone(), stamp)
    }

    /// The chips that comgr knows.
    fn amd_chips(&self) -> Result<Vec<String>, Error> {
        type Count = unsafe extern "C" fn(&mut usize) -> c_int;
        type Name = unsafe extern "C" fn(usize, &mut *const c_char) -> c_int;
        // SAFETY: these are comgr's signatures, and its names are static C strings.
        unsafe {
            let mut count = 0;
            self.get::<Count>("amd_comgr_get_isa_count")?(&mut count);
            let get_name = self.get::<Name>("amd_comgr_get_isa_name")?;
            let chip = |index| {
                let mut name = ptr::null();
                let name = (get_name(index, &mut name) == 0).then(|| CStr::from_ptr(name))?;
                // A name is like `amdgcn-amd-amdhsa--gfx942`.
                Some(name.to_str().ok()?.split_once("--")?.1.to_owned())
            };
            Ok((0..count).filter_map(chip).collect())
        }
    }

    /// The chips that NVRTC knows.
    fn nvidia_chips(&self) -> Result<Vec<String>, Error> {
        type Fill = unsafe extern "C" fn(*mut c_int) -> c_int;
        // SAFETY: these are NVRTC's signatures, and the list has the length that it asked for.
        unsafe {
            let mut count = 0;
            self.get::<Fill>("nvrtcGetNumSupportedArchs")?(&mut count);
            let mut capabilities = vec![0; count as usize];
            self.get::<Fill>("nvrtcGetSupportedArchs")?(capabilities.as_mut_ptr());
            Ok(capabilities.iter().map(|it| format!("sm_{it}")).collect())
        }
    }
}

impl Rtc {
    /// Loads the compiler from the first of `folders` that has it, or else from the system's
    /// library path. Its headers are in the `include` folder of the same toolkit.
    pub fn load(api: Api, folders: &[PathBuf]) -> Result<Self, Error> {
        let name = |names: [&'static str; 2]| names[api as usize];
        let version = name(["hiprtcVersion", "nvrtcVersion"]);
        let rtc = Part::load([&HIPRTC, &NVRTC][api as usize], folders, version)?;
        let mut release = Release {
            version: [0; 2],
            files: vec![rtc.stamp()],
        };
        let chips = match api {
            Api::Hip => {
                let comgr = Part::load(&COMGR, folders, "amd_comgr_get_isa_count")?;
                release.files.push(comgr.stamp());
                comgr.amd_chips()?
            }
            Api::Cuda => rtc.nvidia_chips()?,
        };

        // Debian keeps a library one folder deeper than the toolkits do.
        let parents = folders.iter().filter_map(|folder| folder.parent());
        let roots = rtc.file.ancestors().skip(2).take(2).chain(parents);
        let mut includes = roots.map(|root| root.join("include"));
        let headers = includes.find(|it| it.join(name(["hip", "cuda_fp16.h"])).exists());
        // hipRTC has its own copy of all but the header for bf16, which few kernels need.
        if api == Api::Cuda && headers.is_none() {
            return Err(Error::Headers);
        }

        // SAFETY: the types above repeat the signatures in `hiprtc.h` and `nvrtc.h`.
        unsafe {
            let [major, minor] = &mut release.version;
            rtc.get::<Version>(version)?(major, minor);
            Ok(Rtc {
                api,
                create: rtc.get(name(["hiprtcCreateProgram", "nvrtcCreateProgram"]))?,
                compile: rtc.get(name(["hiprtcCompileProgram", "nvrtcCompileProgram"]))?,
                log: (
                    rtc.get(name(["hiprtcGetProgramLogSize", "nvrtcGetProgramLogSize"]))?,
                    rtc.get(name(["hiprtcGetProgramLog", "nvrtcGetProgramLog"]))?,
                ),
                code: (
                    rtc.get(name(["hiprtcGetCodeSize", "nvrtcGetCUBINSize"]))?,
                    rtc.get(name(["hiprtcGetCode", "nvrtcGetCUBIN"]))?,
                ),
                destroy: rtc.get(name(["hiprtcDestroyProgram", "nvrtcDestroyProgram"]))?,
                chips,
                headers,
                release,
            })
        }
    }

    fn name(&self) -> &'static str {
        ["hipRTC", "NVRTC"][self.api as usize]
    }

    /// Fails if the compiler does not know `target`, such as `gfx950:xnack-` or `sm_90`.
    pub fn check(&self, target: &str) -> Result<(), Error> {
        let chip = target.split_once(':').map_or(target, |(chip, _)| chip);
        if self.chips.iter().any(|known| known == chip) {
            return Ok(());
        }
        Err(Error::UnknownChip {
            compiler: format!("{} ({})", self.name(), self.release.files[0].0.display()),
            chip: chip.to_owned(),
            variable: self.api.variable(),
        })
    }

    /// Whether the toolkit has this header.
    pub(crate) fn has_header(&self, name: &str) -> bool {
        (self.headers.as_ref()).is_some_and(|folder| folder.join(name).exists())
    }

    /// The options for `target`.
    pub(super) fn options(&self, target: &str, wave_size: usize) -> Vec<String> {
        let headers = self.headers.as_deref();
        if self.api == Api::Hip {
            return hip_options(target, wave_size, headers);
        }
        // Hopper's own instructions, such as wgmma, need the suffix.
        let capability = target.trim_start_matches("sm_").parse().unwrap_or(0);
        let suffix = if capability >= 90 { "a" } else { "" };
        let mut options = vec![format!("--gpu-architecture={target}{suffix}")];
        // From 12.9 on, NVRTC would keep a second copy of each kernel in the driver's cache.
        options.extend((self.release.version >= [12, 9]).then(|| "--no-cache".to_owned()));
        // CUDA 13 moved the C++ library's headers into `cccl`.
        let folders = headers
            .into_iter()
            .flat_map(|it| [it.to_owned(), it.join("cccl")]);
        options.extend(folders.map(|it| format!("--include-path={}", it.display())));
        options
    }

    /// Compiles C++ to a code object or a cubin for `target`, whose waves have `wave_size` lanes.
    pub fn compile(&self, source: &str, target: &str, wave_size: usize) -> Result<Vec<u8>, Error> {
        // hipRTC crashes on a target that it does not know.
        self.check(target)?;
        let failed = |log: &dyn ToString| Error::Compiler {
            compiler: self.name(),
            log: log.to_string(),
        };
        let text = CString::new(source).map_err(|error| failed(&error))?;
        let options = self
            .options(target, wave_size)
            .into_iter()
            .map(CString::new);
        let options: Vec<_> = options
            .collect::<Result<_, _>>()
            .map_err(|error| failed(&error))?;
        let pointers: Vec<_> = options.iter().map(|option| option.as_ptr()).collect();
        let (mut program, none) = (ptr::null_mut(), ptr::null());
        // SAFETY: the strings outlive the calls, the program is used only between its creation
        // and its destruction, and each buffer has the size that the compiler asked for.
        unsafe {
            if (self.create)(&mut program, text.as_ptr(), ptr::null(), 0, none, none) != 0 {
                return Err(failed(&"it could not create a program"));
            }
            let built = (self.compile)(program, pointers.len() as c_int, pointers.as_ptr()) == 0;
            let (get_size, get_bytes) = if built { self.code } else { self.log };
            let mut size = 0;
            let sized = get_size(program, &mut size) == 0;
            let mut bytes = vec![0; size];
            let fetched = sized && size > 0 && get_bytes(program, bytes.as_mut_ptr()) == 0;
            (self.destroy)(&mut program);
            if built && fetched {
                return Ok(bytes);
            }
            let mut log = String::from_utf8_lossy(&bytes).replace('\0', "");
            if self.headers.is_none() && source.contains("#include") {
                log += "\nThis kernel needs ROCm's headers; install them, and set ROCM_PATH if they \
                        are not in /opt/rocm/include";
            }
            Err(failed(&log))
        }
    }
}

/// The options that hipRTC is given, which clang takes too. `headers` is ROCm's `include` folder.
pub fn hip_options(target: &str, wave_size: usize, headers: Option<&Path>) -> Vec<String> {
    let mut options = vec![
        "-std=c++17".into(),
        "-O3".into(),
        format!("--offload-arch={target}"),
    ];
    options.extend(headers.map(|folder| format!("-I{}", folder.display())));
    if wave_size == 64 {
        options.push("-mwavefrontsize64".into());
    }
    options
}
