//! What a plan shares with the arguments that it makes.

use std::{
    cell::{Cell, RefCell},
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use cubecl::prelude::*;

use crate::{
    TensorView, Workgroup,
    algebra::arch::{
        agreement,
        build::{Build, Mailbox, PerKernel, refuse},
        team::{Split, Teams},
    },
};

/// Offsets and indices below this limit leave a 32-bit kernel room for windows past the edge, and
/// for fast division.
pub(super) const NARROW_LIMIT: usize = 1 << 31;

thread_local! {
    /// The plan whose `launch!` is running on this thread, and the mailbox that receives its
    /// errors.
    static LAUNCHING: Cell<Option<(*const Stamp, Mailbox)>> = const { Cell::new(None) };
    /// The inputs with tensor maps that this launch has been given, by any plan.
    static MAPPED: RefCell<Vec<TensorView>> = const { RefCell::new(Vec::new()) };
}

/// The state that a plan shares with all its arguments, which carry it to the launch. It is shared
/// because a later argument can change it for the earlier ones.
#[derive(Debug)]
pub(super) struct Stamp {
    pub workgroup: Workgroup,
    /// Set if the plan has producer waves.
    pub teams: OnceLock<Teams>,
    /// The workgroups that the plan's first grid launches.
    pub launched: OnceLock<Count>,
    /// Whether a later grid launches another number.
    pub grids_differ: AtomicBool,
    /// Whether the plan has bound an output.
    pub has_output: AtomicBool,
    /// Whether the launch must zero an output first.
    pub has_zeroed_output: AtomicBool,
    needs_wide_addresses: AtomicBool,
}

/// The size of a launch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Count {
    /// The workgroups across and down. There is at least one.
    pub workgroups: [u32; 2],
    /// Whether the grid has no tiles.
    pub is_empty: bool,
}

impl Stamp {
    pub fn new(workgroup: Workgroup) -> Arc<Self> {
        Arc::new(Stamp {
            workgroup,
            teams: OnceLock::new(),
            launched: OnceLock::new(),
            grids_differ: false.into(),
            has_output: false.into(),
            has_zeroed_output: false.into(),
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

    /// Runs `launch`, whose arguments must come from this plan and report their errors to
    /// `mailbox`. Returns the launch's inputs that have tensor maps.
    pub fn launching(self: &Arc<Self>, mailbox: Mailbox, launch: impl FnOnce()) -> Vec<TensorView> {
        /// Ends the launch even if it panics.
        struct Launching;
        impl Drop for Launching {
            fn drop(&mut self) {
                LAUNCHING.set(None);
                MAPPED.take();
            }
        }
        LAUNCHING.set(Some((Arc::as_ptr(self), mailbox)));
        let _launching = Launching;
        launch();
        MAPPED.take()
    }

    /// For an input with a tensor map that is being added to a launch.
    pub fn note_mapped(tensor: TensorView) {
        if LAUNCHING.get().is_some() {
            MAPPED.with_borrow_mut(|mapped| mapped.push(tensor));
        }
    }

    /// For an argument that is being added to a launch.
    pub fn key(&self) -> StampKey {
        let launching = LAUNCHING.get();
        StampKey {
            workgroup: self.workgroup,
            teams: self.teams.get().copied(),
            address_type: self.address_type(),
            is_foreign: launching
                .as_ref()
                .is_some_and(|it| !std::ptr::eq(it.0, self)),
            skips_zeroing: launching.is_none() && self.has_zeroed_output.load(Relaxed),
            mailbox: launching.map(|it| it.1).unwrap_or_default(),
        }
    }
}

/// The part of a stamp that reaches the kernel, which checks its launch against it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct StampKey {
    workgroup: Workgroup,
    teams: Option<Teams>,
    address_type: AddressType,
    /// Whether `launch!` was given another plan than the one that made the argument.
    is_foreign: bool,
    /// Whether an output needs zeros, which only `launch!` writes.
    skips_zeroing: bool,
    mailbox: Mailbox,
}

impl StampKey {
    /// Whether the launch returns the kernel's mistakes to its caller.
    pub fn is_reported(&self) -> bool {
        self.mailbox.is_open()
    }

    pub fn check(&self, scope: &Scope) {
        Build::with(scope, |build| build.report_to(self.mailbox));
        if self.is_foreign {
            refuse(
                scope,
                "another plan made one of its arguments; make them all with the plan that you pass \
                 to `launch!`",
            );
        }
        if self.skips_zeroing {
            refuse(
                scope,
                "its plan has an output that must be zeroed first, such as an amax, and CubeCL's \
                 own `launch` does not do that; start the kernel with `launch!`",
            );
        }
        if let Some(teams) = self.teams {
            Split::declare(scope, teams, self.workgroup);
        }
        agreement::check_launch(scope, self.workgroup);
        agreement::check_address_type(scope, self.address_type);
    }
}
