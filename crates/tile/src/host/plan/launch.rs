//! Launches a kernel as it was planned, and returns any error that compiling it finds.

use std::{
    fmt,
    sync::{LazyLock, PoisonError, RwLock, atomic::Ordering::Relaxed},
};

use cubecl::{
    launched::LaunchedKernels,
    prelude::*,
    server::{LaunchError, ResourceLimitError, ServerError},
};
use cubecl_common::{device::ServiceId, hash::StableHash};
use cubecl_environment::collections::HashSet;

use super::{Plan, Role, stamp::Count, tensor_map, zero};
use crate::{Error, algebra::arch::build::Mailbox};

/// Launches a kernel with the workgroup count, workgroup size and address type of its [`Plan`].
///
/// The kernel must be declared with `#[cube(launch, address_type = "dynamic")]`, and the plan must
/// have made one [grid](Plan::grid). If that grid has no tiles, the kernel is not started. Give a
/// generic kernel its types as in `launch!(plan, kernel::<f32>(..))`.
///
/// The result is an [`Error`] if the kernel breaks a rule of wavetile, for example by storing to an
/// input. It is also an error if the kernel takes more LDS than the device has, or if CubeCL or the
/// GPU's compiler rejects the kernel. A rejected kernel does not run. Reading one of its outputs
/// then fails, until something else writes that output.
///
/// The first launch of each kernel waits until the kernel is compiled. No launch waits for a GPU.
///
/// ```
/// use cubecl::prelude::*;
/// use wavetile::{Distribution, Error, Grid, Plan, TensorView, View, launch};
///
/// #[cube(launch, address_type = "dynamic")]
/// fn copy(input: &View, output: &mut View, grid: &Grid, #[comptime] held: Distribution) {
///     let origin = grid.origin();
///     output.window(held, &origin).store(&input.window(held, &origin).load());
/// }
///
/// fn run(client: &Client, from: &TensorView, to: &TensorView) -> Result<(), Error> {
///     let mut plan = Plan::new(client, [32, 64], 4)?;
///     let (input, output) = (plan.input(from)?, plan.output(to)?);
///     let (grid, held) = (plan.grid(from.descriptor().lengths())?, plan.raked(4)?);
///     launch!(plan, copy(input, output, grid, held))
/// }
/// # fn main() {}
/// ```
#[macro_export]
macro_rules! launch {
    ($plan:expr, $($kernel:ident)::+ $(::<$($generic:ty),+>)? ($($argument:expr),* $(,)?)) => {
        $crate::launch!(@bind $plan, [$($kernel)::+ [$($($generic),+)?]], [], $($argument,)*)
    };
    // The arguments are made first, since making one can change the plan.
    (@bind $plan:expr, $kernel:tt, [$($bound:ident)*], $next:expr, $($rest:expr,)*) => {
        match $next {
            argument => $crate::launch!(@bind $plan, $kernel, [$($bound)* argument], $($rest,)*),
        }
    };
    (@bind $plan:expr, [$($kernel:ident)::+ [$($generic:ty),*]], [$($bound:ident)*],) => {
        $plan.launch_with(stringify!($($kernel)::+), |client, count, size, addresses| {
            $($kernel)::+::launch::<$($generic),*>(client, count, size, addresses, $($bound),*)
        })
    };
}

/// The kernels that have been built with no mistake, on each device.
static BUILT: LazyLock<RwLock<HashSet<(ServiceId, StableHash)>>> = LazyLock::new(RwLock::default);

/// The client of a plan.
pub(super) struct Launcher(pub Client);

impl fmt::Debug for Launcher {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.0.name())
    }
}

impl Plan {
    /// The function behind [`launch!`]. Call it yourself for a kernel that the macro cannot name.
    /// The closure `launch` must pass its arguments on to the kernel's own `launch` function.
    /// `kernel` is the kernel's name in error messages.
    pub fn launch_with(
        &self,
        kernel: &'static str,
        launch: impl FnOnce(&Client, CubeCount, CubeDim, AddressType),
    ) -> Result<(), Error> {
        let refusal = |reason: &str| Error::Launch {
            kernel,
            reason: reason.to_owned(),
        };
        let Some(Launcher(client)) = &self.client else {
            return Err(refusal("its plan has no client; make it with `Plan::new`"));
        };
        let &Count {
            workgroups: [across, down],
            is_empty,
        } = self.stamp.launched.get().ok_or_else(|| {
            refusal("its plan has no grid; call `Plan::grid`, with `[1, 1]` for one workgroup")
        })?;
        if self.stamp.grids_differ.load(Relaxed) {
            return Err(refusal(
                "its plan made grids of different sizes; make a plan for each launch",
            ));
        }
        let device = client.service_id();
        let mut tensors = self.tensors.iter().map(|(tensor, _)| tensor);
        if let Some(tensor) = tensors.find(|it| it.buffer().binding.service != device) {
            return Err(refusal(&format!(
                "the tensor {tensor} is on another device; make it with the plan's client"
            )));
        }
        for tensor in &self.zeroed {
            zero::launch(client, self, tensor)?;
        }
        if is_empty {
            return Ok(());
        }

        // CubeCL compiles kernels on a separate thread. Its list of launched kernels tells whether
        // this kernel is new. Only then do we wait for that thread.
        let (launched, mailbox) = (LaunchedKernels::new(), Mailbox::open());
        let count = CubeCount::Static(across, down, 1);
        let mapped = self.stamp.launching(mailbox, || {
            launch(client, count, self.cube_dim(), self.address_type())
        });
        let launched = launched.finish();
        let built = BUILT.read().unwrap_or_else(PoisonError::into_inner);
        if launched.iter().all(|&it| built.contains(&(device, it))) {
            return Ok(());
        }
        drop(built);

        client
            .check([])
            .map_err(|error| refusal(&error.to_string()))?;
        let by_runtime = self.refusal_by_runtime(client);
        if let Some(reason) = mailbox.take_mistake().or(by_runtime) {
            for tensor in &mapped {
                tensor_map::restore(client, tensor);
            }
            return Err(refusal(&reason));
        }
        // The list may also have other threads' launches, which this call has not checked.
        if launched.len() == 1 {
            let mut built = BUILT.write().unwrap_or_else(PoisonError::into_inner);
            built.extend(launched.into_iter().map(|it| (device, it)));
        }
        Ok(())
    }

    /// Why CubeCL or the GPU's compiler refused the kernel that was just launched, if either did.
    /// CubeCL then marks every output with the failure, and asking for that waits for no GPU.
    fn refusal_by_runtime(&self, client: &Client) -> Option<String> {
        let outputs = self.tensors.iter().filter(|it| it.1 == Role::Output);
        let handles = outputs.filter_map(|(tensor, _)| tensor.handle());
        let handles = handles.filter(|handle| handle.size_in_used() > 0);
        let reasons = handles.map(|handle| own_refusal(&client.check([&handle]).err()?));
        reasons.collect::<Option<Vec<_>>>()?.pop()
    }
}

/// The message, if `error` says that this kernel was rejected. It is `None` for a failure that an
/// input passed on to the output, and for a fault that the emulator found at run time.
fn own_refusal(error: &ServerError) -> Option<String> {
    match error {
        ServerError::Several { errors, .. } => errors.iter().find_map(own_refusal),
        ServerError::Unwritten { chain, root, .. } if chain.is_empty() => own_refusal(root),
        ServerError::Launch(LaunchError::TooManyResources(ResourceLimitError::SharedMemory {
            requested,
            max,
            ..
        })) => Some(format!(
            "with its own `Shared` arrays it takes {requested} bytes of LDS, and the device has \
             {max} for a workgroup; use a smaller tile or smaller arrays"
        )),
        ServerError::Launch(error) if error.is_refusal() => Some(error.to_string()),
        _ => None,
    }
}
