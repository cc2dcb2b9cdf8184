//! The LDS that pending products have yet to read.
//!
//! Without `wgmma`, a product is computed when `finish` is called. A write to an operand before
//! `finish` would then not be a race, so the emulator's checker could not report it. Such a kernel
//! is rejected at compile time instead.

use cubecl::prelude::*;
use pliron::value::Value;

use crate::{
    ViewExpand,
    algebra::arch::build::{PerKernel, refuse},
};

/// The bytes of a view of LDS.
#[derive(Clone, Copy, PartialEq)]
struct Region {
    array: Value,
    /// The fingerprint of its first byte's address.
    start: u64,
    bytes: u64,
}

impl Region {
    fn of(scope: &Scope, view: &ViewExpand) -> Option<Self> {
        let (array, start) = view.memory.lds_place()?;
        // A part with a runtime length or stride counts as one element.
        let reaches = (view.strided.parts().iter())
            .filter_map(|part| Some(part.length.known()?.saturating_sub(1) * part.stride.known()?));
        Some(Region {
            array,
            start: start.fingerprint(scope),
            bytes: (reaches.sum::<usize>() + view.format.bytes()).div_ceil(view.format.per_byte())
                as u64,
        })
    }

    /// Whether the two are sure to share a byte.
    fn meets(self, other: Self) -> bool {
        let starts_in = |a: Self, b: Self| a.start.wrapping_sub(b.start) < b.bytes;
        self.array == other.array && (starts_in(self, other) || starts_in(other, self))
    }
}

#[derive(Default)]
struct Awaited(Vec<Region>);

impl PerKernel for Awaited {}

impl ViewExpand {
    /// Records that a pending product will read this view when the product finishes.
    pub(super) fn begin_wait(&self, scope: &Scope) {
        let region = Region::of(scope, self);
        Awaited::with(scope, |awaited| awaited.0.extend(region));
    }

    /// Undoes one [`begin_wait`](Self::begin_wait). Another product may still need the view.
    pub(super) fn end_wait(&self, scope: &Scope) {
        let region = Region::of(scope, self);
        Awaited::with(scope, |awaited| {
            let found = awaited.0.iter().position(|&it| Some(it) == region);
            found.map(|number| awaited.0.remove(number));
        });
    }

    /// Rejects the kernel if a write to this view would change an operand of a pending product.
    pub(in crate::algebra) fn check_not_awaited(&self, scope: &Scope) {
        let is_awaited = |region: Region| {
            Awaited::with(scope, |awaited| awaited.0.iter().any(|it| it.meets(region)))
        };
        if Region::of(scope, self).is_some_and(is_awaited) {
            refuse(
                scope,
                "an operand in LDS is written between `start_product` and `finish`, so the product \
                 would read the new values; call `finish` first, or write to another stage",
            );
        }
    }
}
