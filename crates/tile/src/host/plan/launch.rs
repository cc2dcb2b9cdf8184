//! Launches a kernel as it was planned, and returns what is wrong with it.

use std::{
    collections::HashSet,
    fmt,
    sync::{LazyLock, PoisonError, RwLock, atomic::Ordering::Relaxed},
};

use cubecl::{launched::LaunchedKernels, prelude::*};
use cubecl_common::{device::ServiceId, hash::StableHash};

use super::Plan;
use crate::{Error, algebra::arch::build::Mailbox};

/// Launches a kernel with the workgroup count, workgroup size and address type of its [`Plan`].
///
/// The kernel is declared with `#[cube(launch, address_type = "dynamic")]`, and the plan has made
/// one [grid](Plan::grid). The result is an [`Error`] if the kernel breaks a rule of wavetile, for
/// example by storing to an input or by taking more LDS through wavetile than the device has. Such
/// a kernel does not run, and reading one of its outputs fails until something else writes it.
/// CubeCL's own errors, such as those of the GPU's compiler, arrive when an output is read.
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
    ($plan:expr, $($kernel:ident)::+ ($($argument:expr),* $(,)?)) => {
        $crate::launch!(@bind $plan, [$($kernel)::+], [], $($argument,)*)
    };
    // The arguments are made first, since making one can change the plan.
    (@bind $plan:expr, $kernel:tt, [$($bound:ident)*], $next:expr, $($rest:expr,)*) => {
        match $next {
            argument => $crate::launch!(@bind $plan, $kernel, [$($bound)* argument], $($rest,)*),
        }
    };
    (@bind $plan:expr, [$($kernel:ident)::+], [$($bound:ident)*],) => {
        $plan.launch_with(stringify!($($kernel)::+), |client, count, size, addresses| {
            $($kernel)::+::launch(client, count, size, addresses, $($bound),*)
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
    /// What [`launch!`] calls. Call it yourself for a kernel with generic parameters: `launch` must
    /// pass what it is given to the kernel's own `launch` function, and `kernel` names it in errors.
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
        let &[across, down] = self.stamp.launched.get().ok_or_else(|| {
            refusal("its plan has no grid; call `Plan::grid`, with `[1, 1]` for one workgroup")
        })?;
        if self.stamp.grids_differ.load(Relaxed) {
            return Err(refusal(
                "its plan made grids of different sizes; make a plan for each launch",
            ));
        }

        // CubeCL builds kernels on a thread of its own. Its list of launched kernels tells whether
        // this one is new, and so whether that thread is worth waiting for.
        let (launched, mailbox) = (LaunchedKernels::new(), Mailbox::open());
        let count = CubeCount::Static(across, down, 1);
        self.stamp.launching(&mailbox, || {
            launch(client, count, self.cube_dim(), self.address_type())
        });
        let (launched, device) = (launched.finish(), client.service_id());
        let built = BUILT.read().unwrap_or_else(PoisonError::into_inner);
        if launched.iter().all(|&it| built.contains(&(device, it))) {
            return Ok(());
        }
        drop(built);

        client
            .check([])
            .map_err(|error| refusal(&error.to_string()))?;
        if let Some(mistake) = mailbox.mistake() {
            return Err(refusal(mistake));
        }
        // The list has the launches of other threads too, of which this call knows nothing.
        if launched.len() == 1 {
            let mut built = BUILT.write().unwrap_or_else(PoisonError::into_inner);
            built.extend(launched.into_iter().map(|it| (device, it)));
        }
        Ok(())
    }
}
