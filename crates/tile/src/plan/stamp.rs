//! What a plan shares with the arguments that it makes.

use std::sync::{
    Arc, OnceLock,
    atomic::{AtomicBool, Ordering::Relaxed},
};

use cubecl::prelude::*;

use crate::{
    Workgroup,
    kernel::{
        agreement,
        build::{Build, Mailbox},
    },
};

/// Offsets and indices under this leave a 32-bit kernel room to overhang and to divide quickly.
pub(super) const NARROW_LIMIT: usize = 1 << 31;

/// Every argument of a plan carries this to the launch. It is shared, because a later argument
/// can change it for all of them.
#[derive(Debug)]
pub(super) struct Stamp {
    pub workgroup: Workgroup,
    pub mailbox: Mailbox,
    /// The workgroups that the plan's first grid launches, across and down.
    pub launched: OnceLock<[u32; 2]>,
    /// Whether a later grid launches another number.
    pub grids_differ: AtomicBool,
    /// Whether the plan has bound an output.
    pub has_output: AtomicBool,
    needs_wide_addresses: AtomicBool,
}

impl Stamp {
    pub fn new(workgroup: Workgroup) -> Arc<Self> {
        Arc::new(Stamp {
            workgroup,
            mailbox: Mailbox::default(),
            launched: OnceLock::new(),
            grids_differ: false.into(),
            has_output: false.into(),
            needs_wide_addresses: false.into(),
        })
    }

    pub fn address_type(&self) -> AddressType {
        match self.needs_wide_addresses.load(Relaxed) {
            true => AddressType::U64,
            false => AddressType::U32,
        }
    }

    /// Notes that the kernel may compute `index`.
    pub fn reach(&self, index: usize) {
        if index >= NARROW_LIMIT {
            self.needs_wide_addresses.store(true, Relaxed);
        }
    }

    pub fn key(&self) -> StampKey {
        StampKey(self.workgroup, self.address_type(), self.mailbox.clone())
    }
}

/// The part of a stamp that reaches the kernel, which checks its launch against it.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct StampKey(Workgroup, AddressType, Mailbox);

impl StampKey {
    pub fn check(&self, scope: &Scope) {
        Build::with(scope, |build| build.report_to(&self.2));
        agreement::check_workgroup(scope, self.0);
        agreement::check_address_type(scope, self.1);
    }
}
