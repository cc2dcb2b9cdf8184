//! Compiles HIP source with hipRTC, as CubeCL's C++ back end does on a GPU.

use std::{
    ffi::{CStr, CString, c_char, c_int, c_void},
    ptr,
    sync::OnceLock,
};

use libloading::Library;
use wavetile::Arch;

use super::{Source, rocm};
use crate::Error;

type Program = *mut c_void;
type Strings = *const *const c_char;
type Create = unsafe extern "C" fn(
    *mut Program,
    *const c_char,
    *const c_char,
    c_int,
    Strings,
    Strings,
) -> c_int;
type Compile = unsafe extern "C" fn(Program, c_int, Strings) -> c_int;
type GetSize = unsafe extern "C" fn(Program, *mut usize) -> c_int;
type GetBytes = unsafe extern "C" fn(Program, *mut u8) -> c_int;
type Destroy = unsafe extern "C" fn(*mut Program) -> c_int;
type IsaCount = unsafe extern "C" fn(*mut usize) -> c_int;
type IsaName = unsafe extern "C" fn(usize, *mut *const c_char) -> c_int;

pub(super) struct HipRtc {
    create: Create,
    compile: Compile,
    log: (GetSize, GetBytes),
    code: (GetSize, GetBytes),
    destroy: Destroy,
    /// Such as `amdgcn-amd-amdhsa--gfx942`.
    targets: Vec<String>,
    _libraries: [Library; 2],
}

impl HipRtc {
    /// A target that hipRTC does not know would crash it, so that is checked here.
    pub fn find(arch: Arch) -> Result<&'static Self, Error> {
        static LOADED: OnceLock<Result<HipRtc, String>> = OnceLock::new();
        let rtc = rocm::file(&["lib"], "libhiprtc.so")?;
        let comgr = rocm::file(&["lib"], "libamd_comgr.so")?;
        // SAFETY: these are ROCm's libraries, which `bind` expects, and loading them only runs
        // their own initialisers.
        let load = || unsafe { Self::bind(Library::new(rtc)?, Library::new(comgr)?) };
        let loaded = LOADED.get_or_init(|| load().map_err(|error| error.to_string()));
        let this = loaded.as_ref().map_err(failed)?;
        match (this.targets.iter()).any(|target| target.ends_with(&format!("-{arch}"))) {
            true => Ok(this),
            false => Err(Error::MissingTool(format!("a hipRTC that knows {arch}"))),
        }
    }

    /// # Safety
    ///
    /// The libraries must be hipRTC and comgr, whose C signatures the types above repeat.
    unsafe fn bind(rtc: Library, comgr: Library) -> Result<Self, libloading::Error> {
        // SAFETY: the signatures are right, comgr's names are static C strings, and the
        // libraries are kept for as long as their functions.
        unsafe {
            let mut count = 0;
            comgr.get::<IsaCount>(b"amd_comgr_get_isa_count")?(&mut count);
            let isa_name = *comgr.get::<IsaName>(b"amd_comgr_get_isa_name")?;
            let name = |index| {
                let mut name = ptr::null();
                let found = isa_name(index, &mut name) == 0;
                found.then(|| CStr::from_ptr(name).to_string_lossy().into_owned())
            };
            Ok(HipRtc {
                create: *rtc.get(b"hiprtcCreateProgram")?,
                compile: *rtc.get(b"hiprtcCompileProgram")?,
                log: (
                    *rtc.get(b"hiprtcGetProgramLogSize")?,
                    *rtc.get(b"hiprtcGetProgramLog")?,
                ),
                code: (*rtc.get(b"hiprtcGetCodeSize")?, *rtc.get(b"hiprtcGetCode")?),
                destroy: *rtc.get(b"hiprtcDestroyProgram")?,
                targets: (0..count).filter_map(name).collect(),
                _libraries: [rtc, comgr],
            })
        }
    }

    pub fn compile(&self, source: &Source) -> Result<Vec<u8>, Error> {
        let text = CString::new(source.text.as_str()).map_err(failed)?;
        let options = source.hip_options().into_iter().map(CString::new);
        let options = options.collect::<Result<Vec<_>, _>>().map_err(failed)?;
        let pointers: Vec<_> = options.iter().map(|option| option.as_ptr()).collect();
        let (mut program, none) = (ptr::null_mut(), ptr::null());
        // SAFETY: the strings outlive the calls, the program is used only between its creation
        // and its destruction, and each buffer has the size that hipRTC asked for.
        unsafe {
            if (self.create)(&mut program, text.as_ptr(), ptr::null(), 0, none, none) != 0 {
                return Err(failed("it could not create a program"));
            }
            let built = (self.compile)(program, pointers.len() as c_int, pointers.as_ptr()) == 0;
            let (get_size, get_bytes) = if built { self.code } else { self.log };
            let mut size = 0;
            let sized = get_size(program, &mut size) == 0;
            let mut bytes = vec![0; size];
            let fetched = sized && size > 0 && get_bytes(program, bytes.as_mut_ptr()) == 0;
            (self.destroy)(&mut program);
            match built && fetched {
                true => Ok(bytes),
                false => Err(failed(String::from_utf8_lossy(&bytes).trim_matches('\0'))),
            }
        }
    }
}

fn failed(log: impl ToString) -> Error {
    Error::Compiler {
        program: "hipRTC".to_owned(),
        log: log.to_string(),
    }
}
