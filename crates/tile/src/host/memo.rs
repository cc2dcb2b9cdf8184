//! Computes each part of a JIT key once, and caches it.

use std::{
    fmt,
    hash::{Hash, Hasher},
    ops::Deref,
    sync::{LazyLock, PoisonError, RwLock},
};

use cubecl_common::hash::{StableHash, StableHasher};
use cubecl_environment::collections::HashMap;

use crate::Error;

/// A cache of values that follow from a key, such as the products and LDS layouts of a tiling.
///
/// CubeCL clones, hashes and compares a kernel's `#[comptime]` arguments several times in every
/// launch. For a [`Memoized`] value each of those takes a few instructions, however large it is.
///
/// Values are never freed. Use keys that each identify a kernel, and keep tensor lengths out of
/// them. Values are compared by their hashes, so a value's `Hash` must cover every field that a
/// kernel reads.
///
/// ```
/// use wavetile::{Distribution, Error, Memo, Workgroup};
///
/// static COPIERS: Memo<(Workgroup, [usize; 2]), Distribution> =
///     Memo::new(|&(workgroup, tile)| Distribution::raked(workgroup, tile, 8));
///
/// let workgroup = Workgroup { waves: 4, wave_size: 64 };
/// let copier = COPIERS.get(&(workgroup, [64, 64]))?;
/// assert_eq!(copier.registers(), 16);
/// assert_eq!(copier, COPIERS.get(&(workgroup, [64, 64]))?);
/// assert_ne!(copier, COPIERS.get(&(workgroup, [32, 128]))?);
/// # Ok::<(), Error>(())
/// ```
pub struct Memo<K, V: 'static, E = Error> {
    make: fn(&K) -> Result<V, E>,
    known: LazyLock<RwLock<HashMap<K, Memoized<V>>>>,
}

/// A value from a [`Memo`], with a 128-bit hash that comparisons use in place of the value.
pub struct Memoized<V: 'static>(&'static (V, StableHash));

impl<K: Clone + Eq + Hash, V: Hash, E> Memo<K, V, E> {
    /// An empty cache, in which `make` computes the value for a key.
    pub const fn new(make: fn(&K) -> Result<V, E>) -> Self {
        Memo {
            make,
            known: LazyLock::new(RwLock::default),
        }
    }

    /// The value for `key`. Errors are not cached, so a failing key is computed again each time.
    pub fn get(&self, key: &K) -> Result<Memoized<V>, E> {
        let known = self.known.read().unwrap_or_else(PoisonError::into_inner);
        if let Some(&value) = known.get(key) {
            return Ok(value);
        }
        drop(known);
        let value = (self.make)(key)?;
        let hash = StableHasher::hash_one(&value);
        let mut known = self.known.write().unwrap_or_else(PoisonError::into_inner);
        // Another thread may have inserted the value first.
        let entry = known.entry(key.clone());
        Ok(*entry.or_insert_with(|| Memoized(Box::leak(Box::new((value, hash))))))
    }
}

impl<V> Clone for Memoized<V> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<V> Copy for Memoized<V> {}

impl<V> Deref for Memoized<V> {
    type Target = V;

    fn deref(&self) -> &V {
        &self.0.0
    }
}

impl<V> PartialEq for Memoized<V> {
    fn eq(&self, other: &Self) -> bool {
        self.0.1 == other.0.1
    }
}

impl<V> Eq for Memoized<V> {}

impl<V> Hash for Memoized<V> {
    fn hash<H: Hasher>(&self, state: &mut H) {
        state.write_u128(self.0.1);
    }
}

impl<V: fmt::Debug> fmt::Debug for Memoized<V> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.0.fmt(f)
    }
}
