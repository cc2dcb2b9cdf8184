//! One launch: load the kernel, gather its arguments, and put it on the stream.

use std::{
    ffi::c_void,
    panic::{AssertUnwindSafe, catch_unwind},
    ptr,
};

use cubecl::{CompilationError, CubeKernel, prelude::KernelId};
use cubecl_environment::backtrace::BackTrace;
use cubecl_server::{
    dry_run::LaunchMode,
    server::{
        CopyDescriptor, CubeCount, KernelArguments, KernelResource, LaunchError, ServerError,
    },
};

use super::{Server, tensor_map::TensorMap};
use crate::{compile::Kernel, driver::Address};

/// The values of a launch's arguments. The server keeps these lists to save allocating them.
#[derive(Default)]
pub(super) struct Values {
    addresses: Vec<Address>,
    maps: Vec<TensorMap>,
    /// Where each argument's value lies, which is what the driver takes.
    pointers: Vec<usize>,
}

impl Server {
    pub(super) fn handle_launch(
        &mut self,
        kernel: &dyn CubeKernel,
        count: &CubeCount,
        arguments: &KernelArguments,
        mode: LaunchMode,
    ) {
        let id = kernel.id();
        let loaded = self.kernel(&id, kernel);
        if mode.is_skipped() {
            return;
        }
        let kernel = match loaded {
            Ok(kernel) => kernel,
            Err(error) => return self.settle(arguments.buffers_written(None), Err(error.into())),
        };
        let io = kernel.interface.io.as_deref();
        if self.memory.passes_on_failure(&id, arguments, io) {
            return self.graphs.note(&Err(ServerError::Skipped));
        }
        let grid = self.memory.ensure_written(arguments.buffers_read(io));
        let result = match grid.and_then(|()| self.grid(count)) {
            Ok(grid) if grid.contains(&0) => return,
            Ok(grid) => self.run(kernel, &id, grid, arguments),
            Err(error) => Err(error),
        };
        self.settle(arguments.buffers_written(io), result);
    }

    fn kernel(
        &mut self,
        id: &KernelId,
        kernel: &dyn CubeKernel,
    ) -> Result<&'static Kernel, LaunchError> {
        if let Some(kernel) = self.kernels.get(id) {
            return Ok(kernel);
        }
        // CubeCL's thread would only log a panic of the generator, and leave the outputs unmarked.
        let load = AssertUnwindSafe(|| self.device.kernels.get(self.device, kernel));
        let loaded = catch_unwind(load).map_err(|_| CompilationError::Generic {
            reason: "CubeCL's C++ generator panicked; standard error has the message".into(),
            backtrace: BackTrace::default(),
        })??;
        self.kernels.insert(id.clone(), loaded);
        Ok(loaded)
    }

    /// The workgroups along each axis. If a buffer holds them, this waits for the device.
    fn grid(&mut self, count: &CubeCount) -> Result<[u32; 3], ServerError> {
        match count {
            &CubeCount::Static(x, y, z) => Ok([x, y, z]),
            CubeCount::Dynamic(buffer) => {
                // Reading them must not count as telling the caller of a failure.
                self.memory.ensure_written([buffer])?;
                let counts = CopyDescriptor::new(buffer.clone(), [3].into(), [1].into(), 4);
                Ok(bytemuck::pod_read_unaligned(&self.download(&[counts])?[0]))
            }
        }
    }

    fn run(
        &mut self,
        kernel: &Kernel,
        id: &KernelId,
        [x, y, z]: [u32; 3],
        arguments: &KernelArguments,
    ) -> Result<(), ServerError> {
        // As a refusal, this error is also returned by the `launch!` that first launches a kernel.
        let queue = self
            .queue()
            .map_err(|it| LaunchError::from(CompilationError::from(it)))?;
        let info = &arguments.info;
        let is_by_value = self.device.kernels.takes_info_by_value();
        let in_buffer = &info.data[if is_by_value {
            info.dynamic_metadata_offset
        } else {
            0
        }..];
        let has_buffer = !is_by_value || !in_buffer.is_empty();
        // A capture matters only to memory that this server could free or reuse.
        let uses_own_memory =
            has_buffer || arguments.buffers().any(|it| !self.memory.is_foreign(it));
        let is_capturing = uses_own_memory && queue.is_capturing()?;

        let Values {
            addresses,
            maps,
            pointers,
        } = &mut self.values;
        addresses.clear();
        maps.clear();
        for (buffer, resource) in arguments.buffers().zip(&arguments.resources) {
            let (address, allocation) = super::locate(&mut self.memory, buffer)?;
            if let Some(allocation) = allocation.filter(|_| is_capturing) {
                self.graphs.hold(buffer, allocation);
            }
            addresses.push(address);
            if let KernelResource::TensorMap(it) = resource {
                maps.push(TensorMap::encode(
                    queue.driver,
                    &it.map,
                    address,
                    id.address_type,
                )?);
            }
        }
        if has_buffer {
            addresses.push(match is_capturing {
                true => self
                    .device
                    .info
                    .address_for_graph(in_buffer, queue.driver)?,
                false => self.info.address_of(in_buffer, queue, &self.device.info)?,
            });
        }

        // The kernel takes its buffers and tensor maps in order, and then the two forms of `info`.
        let mut maps = maps.iter();
        pointers.clear();
        pointers.extend(addresses.iter().enumerate().map(|(index, address)| {
            let is_map = matches!(
                arguments.resources.get(index),
                Some(KernelResource::TensorMap(_))
            );
            let map = is_map.then(|| maps.next()).flatten();
            let value = map.map_or(ptr::from_ref(address).cast::<c_void>(), |it| {
                ptr::from_ref(it).cast()
            });
            value.expose_provenance()
        }));
        pointers.extend(is_by_value.then(|| info.data.as_ptr().expose_provenance()));

        let (size, lds) = (id.cube_dim, kernel.interface.lds as u32);
        // SAFETY: CubeCL's launcher built the arguments for this kernel's signature, and the driver
        // copies their values before it returns. The server's own buffers are reused only in the
        // order of this stream, and the caller of `Stream::wrap` vouches for the others.
        #[rustfmt::skip]
        let launched = unsafe {
            queue.driver.launch(
                kernel.function, x, y, z, size.x, size.y, size.z, lds,
                queue.stream, pointers.as_ptr().cast(), ptr::null(),
            )
        };
        Ok(launched?)
    }
}
