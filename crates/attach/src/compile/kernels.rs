//! The kernels that are loaded on one device, and the two levels of the cache behind them.
//!
//! The first level is keyed by the program's build and the kernel's JIT key, so a hit does not even
//! expand the kernel. Its entry names one of the second level, which is keyed by the generated
//! source. After the program is rebuilt, kernels are therefore generated again, but only those that
//! changed are compiled.

use std::{
    collections::HashMap,
    ffi::{CString, c_int},
    sync::{Arc, Mutex, PoisonError},
};

use cubecl::{
    CompilationError, CubeKernel,
    config::{CubeClRuntimeConfig, RuntimeConfig},
    ir::DeviceProperties,
    prelude::KernelId,
    server::{LaunchError, ResourceLimitError},
};
use cubecl_common::hash::{StableHash, StableHasher};
use cubecl_environment::backtrace::BackTrace;
use cubecl_server::validation::{validate_cube_dim, validate_units};
use wavetile::Target;
use wavetile_server::Isa;

use super::{Generator, Rtc, cache::Cache, source::Interface};
use crate::{
    Api, Error,
    device::Device,
    driver::{Driver, Object, returned},
};

/// `CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES`, which is 48 KiB until it is raised.
const DYNAMIC_LDS_LIMIT: c_int = 8;

/// A loaded kernel. It is never unloaded, since a graph may refer to it.
pub(crate) struct Kernel {
    pub function: Object,
    pub interface: Interface,
}

/// A kernel once it is loaded. A stream that needs it while another builds it waits on the lock.
type Slot = Mutex<Option<&'static Kernel>>;

pub(crate) struct Kernels {
    generator: Generator,
    rtc: Rtc,
    target: String,
    /// Stands for the compiler, its options, the chip and this crate's version.
    toolchain: StableHash,
    cache: Option<Cache>,
    loaded: Mutex<HashMap<KernelId, Arc<Slot>>>,
}

impl Kernels {
    pub fn new(rtc: Rtc, target: &str, isa: &Isa, properties: &DeviceProperties) -> Self {
        let wave_size = properties.hardware.plane_size_max as usize;
        let mut generator = Generator::new(isa, wave_size);
        generator.options.supports_features.fast_tanh &= rtc.release.version >= [12, 8];
        let options = rtc.options(target, wave_size);
        Kernels {
            toolchain: StableHasher::hash_one(&(env!("CARGO_PKG_VERSION"), &rtc.release, options)),
            generator,
            rtc,
            target: target.to_owned(),
            cache: Cache::from_environment(),
            loaded: Mutex::default(),
        }
    }

    /// Whether a kernel takes its scalars and its buffers' lengths by value, and not in a buffer.
    pub fn takes_info_by_value(&self) -> bool {
        self.generator.options.supports_features.grid_constants
    }

    /// Loads a kernel on `device`, which these kernels belong to and which the thread has entered.
    pub fn get(
        &self,
        device: &Device,
        kernel: &dyn CubeKernel,
    ) -> Result<&'static Kernel, LaunchError> {
        let id = kernel.id();
        validate_cube_dim(&device.properties, &id)?;
        validate_units(&device.properties, &id)?;
        let mut loaded = self.loaded.lock().unwrap_or_else(PoisonError::into_inner);
        let slot = loaded.entry(id.clone()).or_default().clone();
        drop(loaded);
        let mut slot = slot.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(kernel) = *slot {
            return Ok(kernel);
        }

        let key = self.key_of_kernel(&id, &device.properties);
        let (interface, code) = match key.and_then(|key| self.cached(key)) {
            Some(cached) => cached,
            None => self.build(
                kernel,
                key,
                device.properties.hardware.max_shared_memory_size,
            )?,
        };
        let kernel = load(device.driver, interface, &code).map_err(CompilationError::from)?;
        Ok(*slot.insert(Box::leak(Box::new(kernel))))
    }

    /// The key of the first level. A program that was linked with no build id has none.
    fn key_of_kernel(&self, id: &KernelId, properties: &DeviceProperties) -> Option<StableHash> {
        self.cache.as_ref()?;
        // A user's type may leave fields out of its `Hash`, or of its `Debug`, so both count.
        let kernel = (id.stable_hash(), id.stable_format());
        // The target differs from the properties when the device runs as an older chip.
        let target = Target::from_properties(properties).ok();
        let device = (
            &properties.hardware,
            &properties.identity.fingerprint,
            target,
        );
        let checks = format!("{:?}", CubeClRuntimeConfig::get().compilation.check_mode);
        let key = (buildid::build_id()?, self.toolchain, kernel, device, checks);
        Some(StableHasher::hash_one(&key))
    }

    fn cached(&self, key: StableHash) -> Option<(Interface, Vec<u8>)> {
        let cache = self.cache.as_ref()?;
        let (interface, key_of_code) = rmp_serde::from_slice(&cache.get(key)?).ok()?;
        Some((interface, cache.get(key_of_code)?))
    }

    /// Generates a kernel's source, compiles it unless its code is cached, and fills in both levels.
    fn build(
        &self,
        kernel: &dyn CubeKernel,
        key: Option<StableHash>,
        lds_limit: usize,
    ) -> Result<(Interface, Vec<u8>), LaunchError> {
        let source = self.generator.source_of(kernel)?;
        if source.dynamic_lds() > lds_limit {
            return Err(LaunchError::from(ResourceLimitError::SharedMemory {
                requested: source.dynamic_lds(),
                max: lds_limit,
                backtrace: BackTrace::default(),
            }));
        }
        let key_of_code = StableHasher::hash_one(&(self.toolchain, &source.text));
        let cache = self.cache.as_ref();
        let code = match cache.and_then(|cache| cache.get(key_of_code)) {
            Some(code) => code,
            None => {
                let wave_size = self.generator.options.warp_size;
                let code = self.rtc.compile(&source.text, &self.target, wave_size);
                let code = code.map_err(CompilationError::from)?;
                cache.inspect(|cache| cache.put(key_of_code, &code));
                code
            }
        };
        if let (Some(cache), Some(key)) = (cache, key)
            && let Ok(entry) = rmp_serde::to_vec(&(&source.interface, key_of_code))
        {
            cache.put(key, &entry);
        }
        Ok((source.interface, code))
    }
}

fn load(driver: &Driver, interface: Interface, code: &[u8]) -> Result<Kernel, Error> {
    // HIP does not promise to copy the code, and the module is never unloaded.
    let code = match driver.api {
        Api::Hip => code.to_vec().leak(),
        Api::Cuda => code,
    };
    let name = CString::new(interface.entry_point.as_str()).unwrap_or_default();
    // SAFETY: the code is what the compiler made for this chip, as its checksum has confirmed if it
    // comes from the cache, and `name` is a C string.
    unsafe {
        let module = returned(|it| driver.load_module(it, code.as_ptr()))?;
        let function = returned(|it| driver.get_function(it, module, name.as_ptr()))?;
        if driver.api == Api::Cuda {
            driver.set_function_attribute(function, DYNAMIC_LDS_LIMIT, interface.lds as c_int)?;
        }
        Ok(Kernel {
            function,
            interface,
        })
    }
}
