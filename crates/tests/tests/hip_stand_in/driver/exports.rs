//! The C functions of each library, and the methods that carry them out.

#![allow(non_snake_case, reason = "these are AMD's names")]

use std::{
    collections::HashMap,
    ffi::{CStr, c_char, c_int, c_uint, c_ulonglong, c_void},
    sync::LazyLock,
};

use cubecl_hip_sys::*;

use super::{Fault, Outcome, hip, rtc::rtc};

/// The name and the address of each function of a library.
pub type Functions = Vec<(&'static str, usize)>;

/// Runs a call, unless the test has set it to fail, and records any violation.
fn enter(name: &str, call: impl FnOnce() -> Outcome) -> hipError_t {
    let failure = hip().failing.get(name).copied();
    match failure.map_or_else(call, |status| Err(Fault::Status(status))) {
        Ok(()) => hipError_t_hipSuccess,
        Err(Fault::Status(status)) => status,
        Err(Fault::Violation(message)) => {
            hip().violations.push(format!("{name}: {message}"));
            hipError_t_hipErrorInvalidValue
        }
    }
}

/// Defines C functions, and `$list()`, which lists them. It compiles only if the function of the same
/// name in `$declared` takes the same arguments.
macro_rules! functions {
    ($list:ident, $state:ident, $declared:ident;
     $($name:ident($($argument:ident: $type:ty),*) => $method:ident;)*) => {
        $(
            #[allow(unused_unsafe, clippy::too_many_arguments)]
            pub unsafe extern "C" fn $name($($argument: $type),*) -> hipError_t {
                // SAFETY: this is never called.
                let _ = |$($argument: $type),*| unsafe { $declared::$name($($argument),*) };
                // SAFETY: each method needs only what AMD's function asks of its caller.
                enter(stringify!($name), || unsafe { $state().$method($($argument),*) })
            }
        )*

        pub fn $list() -> Functions {
            vec![$((stringify!($name), $name as *const () as usize)),*]
        }
    };
}

functions! {
    calls, hip, cubecl_hip_sys;
    hipInit(flags: c_uint) => init;
    hipGetDeviceCount(count: &mut c_int) => device_count;
    hipDeviceGet(device: &mut hipDevice_t, ordinal: c_int) => device;
    hipSetDevice(device: c_int) => set_device;
    hipDeviceGetName(name: *mut c_char, length: c_int, device: hipDevice_t) => device_name;
    hipDeviceTotalMem(bytes: &mut usize, device: hipDevice_t) => total_memory;
    hipDeviceGetAttribute(value: &mut c_int, which: hipDeviceAttribute_t, device: c_int) => attribute;
    hipGetDevicePropertiesR0600(place: &mut hipDeviceProp_tR0600, device: c_int) => properties;

    hipMalloc(pointer: &mut *mut c_void, bytes: usize) => allocate;
    hipFree(pointer: *mut c_void) => free;
    hipHostMalloc(pointer: &mut *mut c_void, bytes: usize, flags: c_uint) => allocate_pinned;
    hipHostFree(pointer: *mut c_void) => free_pinned;
    hipMemcpyHtoDAsync(to: hipDeviceptr_t, from: *mut c_void, bytes: usize, stream: hipStream_t) => upload;
    hipMemcpyDtoHAsync(to: *mut c_void, from: hipDeviceptr_t, bytes: usize, stream: hipStream_t) => download;

    hipStreamCreateWithFlags(stream: &mut hipStream_t, flags: c_uint) => create_stream;
    hipStreamDestroy(stream: hipStream_t) => destroy_stream;
    hipStreamSynchronize(stream: hipStream_t) => synchronize;
    hipStreamGetDevice(stream: hipStream_t, device: &mut hipDevice_t) => device_of_stream;

    hipThreadExchangeStreamCaptureMode(mode: &mut hipStreamCaptureMode) => exchange_mode;
    hipStreamIsCapturing(stream: hipStream_t, status: &mut hipStreamCaptureStatus) => is_capturing;
    hipStreamBeginCapture(stream: hipStream_t, mode: hipStreamCaptureMode) => begin_capture;
    hipStreamEndCapture(stream: hipStream_t, graph: &mut hipGraph_t) => end_capture;
    hipGraphInstantiateWithFlags(executable: &mut hipGraphExec_t, graph: hipGraph_t, flags: c_ulonglong) => instantiate;
    hipGraphLaunch(executable: hipGraphExec_t, stream: hipStream_t) => launch_graph;
    hipGraphDestroy(graph: hipGraph_t) => destroy_graph;
    hipGraphExecDestroy(executable: hipGraphExec_t) => destroy_executable;

    hipModuleLoadData(module: &mut hipModule_t, image: *const c_void) => load;
    hipModuleGetFunction(function: &mut hipFunction_t, module: hipModule_t, name: *const c_char) => function;
    hipModuleLaunchKernel(
        function: hipFunction_t, grid_x: c_uint, grid_y: c_uint, grid_z: c_uint, x: c_uint, y: c_uint, z: c_uint,
        dynamic_lds: c_uint, stream: hipStream_t, arguments: *mut *mut c_void, extra: *mut *mut c_void
    ) => launch;
}

functions! {
    hiprtc, rtc, cubecl_hip_sys;
    hiprtcVersion(major: &mut c_int, minor: &mut c_int) => version;
    hiprtcCreateProgram(
        program: &mut hiprtcProgram, source: *const c_char, name: *const c_char,
        headers: c_int, texts: *mut *const c_char, names: *mut *const c_char
    ) => create;
    hiprtcCompileProgram(program: hiprtcProgram, count: c_int, options: *mut *const c_char) => compile;
    hiprtcGetProgramLogSize(program: hiprtcProgram, size: &mut usize) => log_size;
    hiprtcGetProgramLog(program: hiprtcProgram, log: *mut c_char) => log;
    hiprtcGetCodeSize(program: hiprtcProgram, size: &mut usize) => code_size;
    hiprtcGetCode(program: hiprtcProgram, code: *mut c_char) => code;
    hiprtcDestroyProgram(program: &mut hiprtcProgram) => destroy;
}

// The bindings lack these two. The tests on gfx942 call the real ones.
functions! {
    comgr, rtc, self;
    amd_comgr_get_isa_count(count: &mut usize) => isa_count;
    amd_comgr_get_isa_name(index: usize, name: &mut *const c_char) => isa_name;
}

#[allow(non_upper_case_globals, reason = "these are AMD's names")]
extern "C" fn error_name(status: hipError_t) -> *const c_char {
    let name = match status {
        hipError_t_hipErrorInvalidValue => c"hipErrorInvalidValue",
        hipError_t_hipErrorOutOfMemory => c"hipErrorOutOfMemory",
        hipError_t_hipErrorNoDevice => c"hipErrorNoDevice",
        hipError_t_hipErrorInvalidDevice => c"hipErrorInvalidDevice",
        hipError_t_hipErrorInvalidImage => c"hipErrorInvalidImage",
        hipError_t_hipErrorIllegalAddress => c"hipErrorIllegalAddress",
        hipError_t_hipErrorLaunchOutOfResources => c"hipErrorLaunchOutOfResources",
        _ => c"hipErrorUnknown",
    };
    name.as_ptr()
}

extern "C" fn error_string(_: hipError_t) -> *const c_char {
    c"the stand-in refused the call".as_ptr()
}

pub fn amdhip64() -> Functions {
    let texts = [
        ("hipGetErrorName", error_name as *const () as usize),
        ("hipGetErrorString", error_string as *const () as usize),
    ];
    [&calls()[..], &texts].concat()
}

/// The address of a function of any of the libraries, which `library.c` asks for.
///
/// # Safety
///
/// `name` must be a C string.
pub unsafe extern "C" fn find(name: *const c_char) -> usize {
    // SAFETY: the caller promises the string.
    let name = unsafe { CStr::from_ptr(name) }.to_string_lossy();
    static ALL: LazyLock<HashMap<&str, usize>> =
        LazyLock::new(|| HashMap::from_iter([amdhip64(), hiprtc(), comgr()].concat()));
    ALL[&*name]
}
