//! Checks, as a kernel is expanded, that it was launched the way that it was planned.

use cubecl::{
    ir::{ContextExt, attributes::EntrypointInterface},
    prelude::*,
};

use super::build::refuse;
use crate::{Target, Workgroup};

pub(in crate::algebra) fn check_workgroup(scope: &Scope, planned: Workgroup) {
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
    if launched != planned.threads() {
        refuse(
            scope,
            format!(
                "planned for {} threads ({waves} waves of {wave_size}), but launched with {launched}; \
             pass `plan.cube_dim()`",
                planned.threads()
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
