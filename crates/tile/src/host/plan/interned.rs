//! Keeps one copy of each value that is part of a JIT key.
//!
//! CubeCL clones, hashes and compares a kernel's key several times in every launch. For an interned
//! value each of those takes a few instructions. The copies are never freed, but there are no more
//! of them than of the kernels that CubeCL keeps.

use std::{
    fmt,
    hash::{Hash, Hasher},
    ops::Deref,
    sync::{LazyLock, PoisonError, RwLock},
};

use cubecl_common::hash::{StableHash, StableHasher};
use cubecl_environment::collections::HashMap;

/// The one copy of a value.
pub(super) struct Interned<T: 'static>(&'static (T, StableHash));

/// All the interned values of one type.
pub(super) struct Interner<T: 'static>(LazyLock<RwLock<HashMap<&'static T, Interned<T>>>>);

impl<T: Clone + Eq + Hash> Interner<T> {
    pub const fn new() -> Self {
        Interner(LazyLock::new(RwLock::default))
    }

    pub fn intern(&self, value: &T) -> Interned<T> {
        let known = self.0.read().unwrap_or_else(PoisonError::into_inner);
        if let Some(&interned) = known.get(value) {
            return interned;
        }
        drop(known);
        let new = Box::leak(Box::new((value.clone(), StableHasher::hash_one(value))));
        let mut known = self.0.write().unwrap_or_else(PoisonError::into_inner);
        // Another thread may have been first.
        *known.entry(&new.0).or_insert(Interned(new))
    }
}

impl<T> Clone for Interned<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Interned<T> {}

impl<T> Deref for Interned<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0.0
    }
}

impl<T> PartialEq for Interned<T> {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self.0, other.0)
    }
}

impl<T> Eq for Interned<T> {}

/// The hash names a kernel in CubeCL's cache on disk, so it follows from the value and not from its
/// address.
impl<T> Hash for Interned<T> {
    fn hash<H: Hasher>(&self, state: &mut H) {
        state.write_u128(self.0.1);
    }
}

impl<T: fmt::Debug> fmt::Debug for Interned<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.0.fmt(f)
    }
}
