//! Checks, while a kernel is expanded, that its launch matches its plan.

use cubecl::{
    ir::{ContextExt, attributes::EntrypointInterface},
    prelude::*,
};

use super::{
    build::refuse,
    team::{PRODUCER_WAVES, Role, Split},
};
use crate::{Target, Workgroup};

/// Checks that the threads that run this point of the kernel are the `planned` workgroup of a distribution.
pub(in crate::algebra) fn check_workgroup(scope: &Scope, planned: Workgroup) {
    let split = Split::of(scope);
    if split.planned.is_some() && split.role != Role::Consumers {
        refuse(
            scope,
            "a window or a tile is used where producer waves run, but no distribution includes \
             them; use it after `produce`",
        );
    }
    check_launch(scope, planned);
}

/// Checks the wave size and the workgroup size of the launch.
pub(in crate::algebra) fn check_launch(scope: &Scope, planned: Workgroup) {
    let state = scope.state();
    let Workgroup { wave_size, waves } = planned;
    match state
        .device_properties
        .as_deref()
        .map(Target::from_properties)
    {
        None => refuse(scope, "a kernel with windows must be expanded for a device"),
        Some(Err(error)) => refuse(scope, error),
        Some(Ok(target)) if target.wave_size != wave_size => refuse(
            scope,
            format!(
                "planned for waves of {wave_size} lanes, but the device's have {}; make the plan from \
             the client that launches the kernel",
                target.wave_size
            ),
        ),
        Some(Ok(_)) => {}
    }
    let launched = state
        .entry_func
        .get_entrypoint_abi(scope.ctx())
        .map(|abi| abi.cube_dim);
    let launched = launched.map_or(0, |size| {
        size.x as usize * size.y as usize * size.z as usize
    });
    let producers = Split::of(scope).planned.map_or(0, |_| PRODUCER_WAVES);
    let (waves, threads) = (waves + producers, planned.threads() + producers * wave_size);
    if launched != threads {
        refuse(
            scope,
            format!(
                "planned for {threads} threads ({waves} waves of {wave_size}), but launched with {launched}; \
             pass `plan.cube_dim()`"
            ),
        );
    }
}

pub(in crate::algebra) fn check_address_type(scope: &Scope, planned: AddressType) {
    let [planned, launched] = [planned, scope.ctx().address_type()].map(|kind| 8 * kind.size());
    if planned != launched {
        refuse(
            scope,
            format!(
                "planned for {planned}-bit addresses, but launched with {launched}-bit ones; declare \
             `address_type = \"dynamic\"` and pass `plan.address_type()`"
            ),
        );
    }
}
