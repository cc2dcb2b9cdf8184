//! Hashes a JIT key with few calls of the hasher. CubeCL hashes a key several times in every
//! launch, and its hashers cost more for each call than for each byte.

use std::hash::{Hash, Hasher};

/// Hashes `value` into `state`, in few calls and few bytes.
pub fn in_one_piece<H: Hasher>(value: impl Hash, state: &mut H) {
    let mut gathered = Gathered {
        state,
        bytes: [0; CAPACITY],
        count: 0,
    };
    value.hash(&mut gathered);
    gathered.flush();
}

const CAPACITY: usize = 128;

struct Gathered<'a, H> {
    state: &'a mut H,
    bytes: [u8; CAPACITY],
    count: usize,
}

impl<H: Hasher> Gathered<'_, H> {
    fn flush(&mut self) {
        self.state
            .write(&self.bytes[..std::mem::take(&mut self.count)]);
    }
}

impl<H: Hasher> Hasher for Gathered<'_, H> {
    fn finish(&self) -> u64 {
        self.state.finish()
    }

    #[inline]
    fn write(&mut self, bytes: &[u8]) {
        if bytes.len() > CAPACITY - self.count {
            self.flush();
            return self.state.write(bytes);
        }
        self.bytes[self.count..][..bytes.len()].copy_from_slice(bytes);
        self.count += bytes.len();
    }

    /// Most numbers are small, and take one byte.
    #[inline]
    fn write_usize(&mut self, number: usize) {
        let byte = u8::try_from(number).unwrap_or(u8::MAX);
        self.write(&[byte]);
        if byte == u8::MAX {
            self.write(&number.to_le_bytes());
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[test]
    fn lists_that_differ_anywhere_hash_apart() {
        let mut hashes = HashSet::new();
        for place in 0..300 {
            for number in [0_usize, 254, 255, 256, 1 << 40] {
                let mut list = [Some(1); 300];
                list[place] = Some(number);
                let mut state = std::hash::DefaultHasher::new();
                in_one_piece(list, &mut state);
                assert!(hashes.insert(state.finish()), "{number} at {place}");
            }
        }
    }
}
