//! Stands in for a hipRTC that knows gfx950, by giving clang the caller's source and options.

use std::{
    collections::HashMap,
    env,
    ffi::{CStr, c_char, c_int},
    ptr, slice,
    sync::{LazyLock, Mutex, MutexGuard},
};

use cubecl_hip_sys::*;
use wavetile_inspect::compile::Clang;

use super::{
    Fault, Outcome,
    chips::{CHIPS, WAVE_SIZE},
    live, require,
};

/// The variable that changes the minor version, as an update of ROCm would.
pub const MINOR_VERSION: &str = "HIP_STAND_IN_RTC_MINOR";

const ISA_NAMES: [&CStr; 2] = [c"amdgcn-amd-amdhsa--gfx942", c"amdgcn-amd-amdhsa--gfx950"];

#[derive(Default)]
struct Program {
    source: String,
    /// The log ends with a NUL byte, unless it is empty.
    log: Vec<u8>,
    code: Vec<u8>,
}

#[derive(Default)]
pub struct Rtc {
    programs: HashMap<usize, Program>,
    created: usize,
    compilations: usize,
}

pub(super) fn rtc() -> MutexGuard<'static, Rtc> {
    static RTC: LazyLock<Mutex<Rtc>> = LazyLock::new(Mutex::default);
    RTC.lock().unwrap()
}

/// How many programs this process has compiled.
pub fn compilations() -> usize {
    rtc().compilations
}

/// # Safety
///
/// `text` must be a C string.
unsafe fn string(text: *const c_char) -> String {
    // SAFETY: the caller promises it.
    unsafe { CStr::from_ptr(text) }
        .to_string_lossy()
        .into_owned()
}

impl Rtc {
    fn program(&mut self, handle: hiprtcProgram) -> Outcome<&mut Program> {
        live(
            self.programs.get_mut(&handle.addr()),
            "program",
            handle.addr(),
        )
    }

    pub fn version(&mut self, major: &mut c_int, minor: &mut c_int) -> Outcome {
        (*major, *minor) = (
            9,
            env::var(MINOR_VERSION).map_or(0, |it| it.parse().unwrap()),
        );
        Ok(())
    }

    pub fn isa_count(&mut self, count: &mut usize) -> Outcome {
        *count = ISA_NAMES.len();
        Ok(())
    }

    pub fn isa_name(&mut self, index: usize, name: &mut *const c_char) -> Outcome {
        *name = live(ISA_NAMES.get(index), "index of an ISA", index)?.as_ptr();
        Ok(())
    }

    /// # Safety
    ///
    /// `source` must be a C string.
    pub unsafe fn create(
        &mut self,
        handle: &mut hiprtcProgram,
        source: *const c_char,
        _name: *const c_char,
        headers: c_int,
        _texts: *mut *const c_char,
        _names: *mut *const c_char,
    ) -> Outcome {
        require!(headers == 0, "the stand-in takes no headers");
        // SAFETY: the caller promises the string.
        let source = unsafe { string(source) };
        self.created += 1;
        self.programs.insert(
            self.created,
            Program {
                source,
                ..Program::default()
            },
        );
        *handle = ptr::without_provenance_mut(self.created);
        Ok(())
    }

    /// # Safety
    ///
    /// `options` must point to `count` C strings.
    pub unsafe fn compile(
        &mut self,
        handle: hiprtcProgram,
        count: c_int,
        options: *mut *const c_char,
    ) -> Outcome {
        // SAFETY: the caller promises the strings.
        let options: Vec<_> = unsafe {
            let options = slice::from_raw_parts(options, count as usize);
            options.iter().map(|&it| string(it)).collect()
        };
        let is_named = |arch| {
            options
                .iter()
                .any(|it| it.starts_with(&format!("--offload-arch={arch}")))
        };
        let Some(chip) = CHIPS.into_iter().find(|chip| is_named(chip.arch)) else {
            return Err(Fault::Violation(format!("{options:?} name no known chip")));
        };
        self.compilations += 1;
        let program = self.program(handle)?;
        let compile =
            |clang: Clang| clang.compile_text(&program.source, &options, chip.arch, WAVE_SIZE);
        program.code = Clang::find().and_then(compile).map_err(|error| {
            program.log = format!("{error}\0").into_bytes();
            Fault::Status(hiprtcResult_HIPRTC_ERROR_COMPILATION)
        })?;
        Ok(())
    }

    pub fn log_size(&mut self, handle: hiprtcProgram, size: &mut usize) -> Outcome {
        self.program(handle).map(|it| *size = it.log.len())
    }

    pub fn code_size(&mut self, handle: hiprtcProgram, size: &mut usize) -> Outcome {
        self.program(handle).map(|it| *size = it.code.len())
    }

    /// # Safety
    ///
    /// `to` must have room for the size that [`Self::log_size`] gave.
    pub unsafe fn log(&mut self, handle: hiprtcProgram, to: *mut c_char) -> Outcome {
        let log = &self.program(handle)?.log;
        // SAFETY: the caller promises the room.
        unsafe { ptr::copy_nonoverlapping(log.as_ptr(), to.cast(), log.len()) };
        Ok(())
    }

    /// # Safety
    ///
    /// `to` must have room for the size that [`Self::code_size`] gave.
    pub unsafe fn code(&mut self, handle: hiprtcProgram, to: *mut c_char) -> Outcome {
        let code = &self.program(handle)?.code;
        require!(!code.is_empty(), "the program was not compiled");
        // SAFETY: the caller promises the room.
        unsafe { ptr::copy_nonoverlapping(code.as_ptr(), to.cast(), code.len()) };
        Ok(())
    }

    pub fn destroy(&mut self, handle: &mut hiprtcProgram) -> Outcome {
        live(
            self.programs.remove(&handle.addr()),
            "program",
            handle.addr(),
        )
        .map(drop)
    }
}
