//! The functions of the HIP and CUDA drivers. Most have one signature under two names.

use std::{
    ffi::{CStr, c_char, c_int, c_uint, c_void},
    path::PathBuf,
    ptr,
    sync::OnceLock,
};

use crate::{
    Api, Error,
    library::{Library, Wanted},
};

/// A driver's pointer to a context, stream, module, function or graph.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(transparent)]
pub(crate) struct Object(pub usize);

/// An address on the device.
pub(crate) type Address = u64;

/// The mode in which a thread may allocate, or load a kernel, while any stream is being captured.
pub(crate) const RELAXED_CAPTURE: c_int = 2;
pub(crate) const OUT_OF_MEMORY: c_int = 2;
const NO_DEVICE: c_int = 100;

const HIP: Wanted = Wanted {
    name: "libamdhip64.so",
    versions: &["", ".8", ".7", ".6"],
    remedy: "install ROCm 6 or later, and set ROCM_PATH if it is not in /opt/rocm",
};

/// The name without a version may be the toolkit's stub, which only serves for linking.
const CUDA: Wanted = Wanted {
    name: "libcuda.so",
    versions: &[".1"],
    remedy: "install NVIDIA's driver",
};

/// Declares each function as `name = [HIP's name, CUDA's name] (arguments);`. An empty name means
/// that this driver's function is not used.
macro_rules! functions {
    ($($function:ident = $names:tt ($($argument:ident: $kind:ty),*);)*) => {
        /// A loaded driver.
        pub(crate) struct Driver {
            pub api: Api,
            library: Library,
            $($function: Option<unsafe extern "C" fn($($kind),*) -> c_int>,)*
        }

        #[allow(clippy::too_many_arguments, reason = "these are the driver's signatures")]
        impl Driver {
            fn bind(api: Api, library: Library) -> Self {
                Driver {
                    api,
                    // SAFETY: each signature is the one in the vendors' headers.
                    $($function: unsafe { library.function($names[api as usize]) },)*
                    library,
                }
            }

            $(
                /// # Safety
                ///
                /// The arguments must be what the vendor's documentation asks for.
                pub unsafe fn $function(&self, $($argument: $kind),*) -> Result<(), Error> {
                    let name = $names[self.api as usize];
                    let function = self.$function.ok_or_else(|| self.lacks(name))?;
                    // SAFETY: the caller vouches for the arguments.
                    match unsafe { function($($argument),*) } {
                        0 => Ok(()),
                        code => Err(self.failure(name, code)),
                    }
                }
            )*
        }
    };
}

functions! {
    init = ["hipInit", "cuInit"] (flags: c_uint);
    count_devices = ["hipGetDeviceCount", "cuDeviceGetCount"] (count: &mut c_int);
    get_device = ["hipDeviceGet", "cuDeviceGet"] (device: &mut c_int, index: c_int);
    device_name = ["hipDeviceGetName", "cuDeviceGetName"] (name: *mut u8, room: c_int, device: c_int);
    device_memory = ["hipDeviceTotalMem", "cuDeviceTotalMem_v2"] (bytes: &mut usize, device: c_int);
    device_attribute = ["hipDeviceGetAttribute", "cuDeviceGetAttribute"]
        (value: &mut c_int, attribute: c_int, device: c_int);
    device_properties = ["hipGetDevicePropertiesR0600", ""] (properties: *mut c_void, device: c_int);
    set_device = ["hipSetDevice", ""] (index: c_int);
    retain_context = ["", "cuDevicePrimaryCtxRetain"] (context: &mut Object, device: c_int);
    set_context = ["", "cuCtxSetCurrent"] (context: Object);

    create_stream = ["hipStreamCreateWithFlags", "cuStreamCreate"] (stream: &mut Object, flags: c_uint);
    destroy_stream = ["hipStreamDestroy", "cuStreamDestroy_v2"] (stream: Object);
    synchronize = ["hipStreamSynchronize", "cuStreamSynchronize"] (stream: Object);
    stream_device = ["hipStreamGetDevice", ""] (stream: Object, device: &mut c_int);
    stream_context = ["", "cuStreamGetCtx"] (stream: Object, context: &mut Object);

    capture_status = ["hipStreamIsCapturing", "cuStreamIsCapturing"] (stream: Object, status: &mut c_int);
    exchange_capture_mode = ["hipThreadExchangeStreamCaptureMode", "cuThreadExchangeStreamCaptureMode"]
        (mode: &mut c_int);
    begin_capture = ["hipStreamBeginCapture", "cuStreamBeginCapture_v2"] (stream: Object, mode: c_int);
    end_capture = ["hipStreamEndCapture", "cuStreamEndCapture"] (stream: Object, graph: &mut Object);
    instantiate_graph = ["hipGraphInstantiateWithFlags", "cuGraphInstantiateWithFlags"]
        (executable: &mut Object, graph: Object, flags: u64);
    launch_graph = ["hipGraphLaunch", "cuGraphLaunch"] (executable: Object, stream: Object);
    destroy_graph = ["hipGraphDestroy", "cuGraphDestroy"] (graph: Object);
    destroy_executable = ["hipGraphExecDestroy", "cuGraphExecDestroy"] (executable: Object);

    allocate = ["hipMalloc", "cuMemAlloc_v2"] (address: &mut Address, bytes: usize);
    free = ["hipFree", "cuMemFree_v2"] (address: Address);
    allocate_pinned = ["hipHostMalloc", "cuMemHostAlloc"] (address: &mut Address, bytes: usize, flags: c_uint);
    upload = ["hipMemcpyHtoDAsync", "cuMemcpyHtoDAsync_v2"]
        (to: Address, from: *const u8, bytes: usize, stream: Object);
    download = ["hipMemcpyDtoHAsync", "cuMemcpyDtoHAsync_v2"]
        (to: *mut u8, from: Address, bytes: usize, stream: Object);

    load_module = ["hipModuleLoadData", "cuModuleLoadData"] (module: &mut Object, code: *const u8);
    get_function = ["hipModuleGetFunction", "cuModuleGetFunction"]
        (function: &mut Object, module: Object, name: *const c_char);
    set_function_attribute = ["", "cuFuncSetAttribute"] (function: Object, attribute: c_int, value: c_int);
    launch = ["hipModuleLaunchKernel", "cuLaunchKernel"] (
        function: Object, grid_x: c_uint, grid_y: c_uint, grid_z: c_uint,
        size_x: c_uint, size_y: c_uint, size_z: c_uint, lds: c_uint,
        stream: Object, arguments: *const *const c_void, extra: *const c_void
    );

    encode_tiled = ["", "cuTensorMapEncodeTiled"] (
        map: *mut c_void, element: c_int, rank: u32, address: Address, lengths: *const u64, strides: *const u64,
        tile: *const u32,
        steps: *const u32, interleave: c_int, swizzle: c_int, prefetch: c_int, fill: c_int
    );
    encode_im2col = ["", "cuTensorMapEncodeIm2col"] (
        map: *mut c_void, element: c_int, rank: u32, address: Address, lengths: *const u64, strides: *const u64,
        lower: *const c_int, upper: *const c_int, channels: u32, pixels: u32,
        steps: *const u32, interleave: c_int, swizzle: c_int, prefetch: c_int, fill: c_int
    );
    encode_wide_im2col = ["", "cuTensorMapEncodeIm2colWide"] (
        map: *mut c_void, element: c_int, rank: u32, address: Address, lengths: *const u64, strides: *const u64,
        lower: c_int, upper: c_int, channels: u32, pixels: u32,
        steps: *const u32, interleave: c_int, mode: c_int, swizzle: c_int, prefetch: c_int, fill: c_int
    );
}

/// The value that `call` writes through its argument.
pub(crate) fn returned<T: Default>(
    call: impl FnOnce(&mut T) -> Result<(), Error>,
) -> Result<T, Error> {
    let mut value = T::default();
    call(&mut value).map(|()| value)
}

impl Driver {
    /// Loads the driver, once for the process.
    pub fn get(api: Api) -> Result<&'static Driver, Error> {
        static DRIVERS: [OnceLock<Driver>; 2] = [OnceLock::new(), OnceLock::new()];
        let kept = &DRIVERS[api as usize];
        if let Some(driver) = kept.get() {
            return Ok(driver);
        }
        let library = match api {
            // The caller's pointers and streams mean nothing to a second copy of HIP, and PyTorch
            // brings a copy of its own.
            Api::Hip => HIP
                .loaded()
                .map_or_else(|| HIP.load(&api.library_folders()), Ok)?,
            Api::Cuda => CUDA.load(&[])?,
        };
        Ok(kept.get_or_init(|| Driver::bind(api, library)))
    }

    /// Starts the driver, and counts its GPUs.
    pub fn device_count(&self) -> Result<usize, Error> {
        // SAFETY: both may be called at any time.
        let count = unsafe { (self.init(0)).and_then(|()| returned(|it| self.count_devices(it))) };
        match count {
            Err(Error::Driver {
                code: NO_DEVICE, ..
            }) => Ok(0),
            count => Ok(count? as usize),
        }
    }

    /// The driver's own file.
    pub fn file(&self) -> Option<PathBuf> {
        self.library
            .file_of(["hipInit", "cuInit"][self.api as usize])
    }

    #[cold]
    fn lacks(&self, function: &'static str) -> Error {
        let library = self.file().unwrap_or_default().display().to_string();
        Error::Function { library, function }
    }

    #[cold]
    fn failure(&self, function: &'static str, code: c_int) -> Error {
        Error::Driver {
            function,
            code,
            name: self.error_text("Name", code),
            description: self.error_text("String", code),
        }
    }

    /// The `Name` or the `String` of an error code.
    fn error_text(&self, part: &str, code: c_int) -> String {
        type Returns = unsafe extern "C" fn(c_int) -> *const c_char;
        type Writes = unsafe extern "C" fn(c_int, &mut *const c_char) -> c_int;
        let mut text = ptr::null();
        // SAFETY: these are the functions' signatures. They take any code, and give a static C
        // string or null.
        unsafe {
            if let Some(get) = self
                .library
                .function::<Returns>(&format!("hipGetError{part}"))
            {
                text = get(code);
            } else if let Some(get) = self
                .library
                .function::<Writes>(&format!("cuGetError{part}"))
            {
                get(code, &mut text);
            }
            let text = (!text.is_null()).then(|| CStr::from_ptr(text).to_string_lossy());
            text.map_or("an unknown error".to_owned(), Into::into)
        }
    }
}
