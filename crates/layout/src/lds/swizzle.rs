//! XOR swizzles: invertible linear maps of the bits of a byte offset.

use std::fmt;

use crate::Error;

/// An invertible linear map of the bits of a byte offset in LDS.
///
/// ```
/// use wavetile_layout::Swizzle;
///
/// // In rows of 128 bytes, XOR the number of the 16-byte vector with that of the row.
/// let swizzle = Swizzle::xor(7, 4, 3)?;
/// assert_eq!(swizzle.apply(128), 128 + 16);
/// # Ok::<(), wavetile_layout::Error>(())
/// ```
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Swizzle {
    images: [u32; Swizzle::BITS],
}

impl Swizzle {
    /// A swizzle maps this many low bits of an offset, and leaves the higher bits unchanged.
    pub const BITS: usize = 20;

    /// The map that changes nothing.
    pub const NONE: Swizzle = {
        let mut images = [0; Self::BITS];
        let mut bit = 0;
        while bit < Self::BITS {
            images[bit] = 1 << bit;
            bit += 1;
        }
        Swizzle { images }
    };

    /// The map that takes bit `i` to `images[i]`. Bits beyond the list stay as they are.
    pub fn from_images(images: &[u32]) -> Result<Self, Error> {
        let refuse = |reason: &str| {
            Err(Error::Swizzle {
                reason: format!("{images:?} {reason}"),
            })
        };
        if images.len() > Self::BITS || images.iter().any(|image| image >> Self::BITS != 0) {
            return refuse(&format!("reaches past bit {}", Self::BITS - 1));
        }
        let mut this = Self::NONE;
        this.images[..images.len()].copy_from_slice(images);
        let mut basis: Vec<u32> = Vec::new();
        for image in this.images {
            match basis
                .iter()
                .fold(image, |rest, vector| rest.min(rest ^ vector))
            {
                0 => return refuse("is not invertible, so two elements would share an offset"),
                rest => basis.push(rest),
            }
        }
        Ok(this)
    }

    /// XORs `bits` bits, starting at bit `from`, onto those starting at bit `onto`.
    pub fn xor(from: usize, onto: usize, bits: usize) -> Result<Self, Error> {
        if from.max(onto).saturating_add(bits) > Self::BITS {
            let last = Self::BITS - 1;
            let reason = format!(
                "{bits} bits from bit {} reach past bit {last}",
                from.max(onto)
            );
            return Err(Error::Swizzle { reason });
        }
        let mut images = Self::NONE.images;
        for bit in 0..bits {
            images[from + bit] ^= 1 << (onto + bit);
        }
        Self::from_images(&images)
    }

    /// This map, and then `next`.
    pub fn then(&self, next: &Swizzle) -> Swizzle {
        Swizzle {
            images: self.images.map(|image| next.apply(image as usize) as u32),
        }
    }

    /// The map that undoes this one.
    pub fn inverse(&self) -> Swizzle {
        // Gauss-Jordan elimination on pairs of an image and the offset that it comes from.
        let mut pairs: [_; Self::BITS] = std::array::from_fn(|bit| [self.images[bit], 1 << bit]);
        for bit in 0..Self::BITS {
            let has_bit = |pair: &[u32; 2]| pair[0] >> bit & 1 == 1;
            let found = pairs[bit..].iter().position(has_bit);
            pairs.swap(bit, bit + found.expect("a swizzle is invertible"));
            let pivot = pairs[bit];
            for (other, pair) in pairs.iter_mut().enumerate() {
                if other != bit && has_bit(pair) {
                    *pair = [pair[0] ^ pivot[0], pair[1] ^ pivot[1]];
                }
            }
        }
        Swizzle {
            images: pairs.map(|pair| pair[1]),
        }
    }

    /// The map as `(mask, shift)` pairs: each XORs `offset & mask`, shifted left by `shift` (right
    /// if negative), onto the offset. Their number is the cost in index arithmetic.
    pub fn terms(&self) -> Vec<(usize, isize)> {
        let mut terms: Vec<(usize, isize)> = Vec::new();
        for (from, image) in self.images.iter().enumerate() {
            let mut changed = image ^ 1 << from;
            while changed != 0 {
                let shift = changed.trailing_zeros() as isize - from as isize;
                changed &= changed - 1;
                match terms.iter_mut().find(|term| term.1 == shift) {
                    Some(term) => term.0 |= 1 << from,
                    None => terms.push((1 << from, shift)),
                }
            }
        }
        terms
    }

    /// Where the byte at `offset` goes.
    pub fn apply(&self, offset: usize) -> usize {
        let set = (0..Self::BITS).filter(|bit| offset >> bit & 1 == 1);
        set.fold(offset, |moved, bit| {
            moved ^ 1 << bit ^ self.images[bit] as usize
        })
    }

    /// [`Swizzle::apply`] from its [`terms`](Swizzle::terms), which is quicker for many offsets.
    pub(super) fn apply_terms(terms: &[(usize, isize)], offset: usize) -> usize {
        terms.iter().fold(offset, |moved, &(mask, shift)| {
            moved ^ (offset & mask).rotate_left(shift as u32)
        })
    }

    /// The bits that it reads or changes.
    fn touched(&self) -> usize {
        let moved = self
            .images
            .iter()
            .enumerate()
            .filter(|&(bit, &image)| image != 1 << bit);
        moved.fold(0, |bits, (bit, &image)| bits | 1 << bit | image as usize)
    }

    /// The size of the largest aligned blocks of bytes that the swizzle keeps contiguous and in
    /// order.
    pub fn kept_bytes(&self) -> usize {
        1 << (self.touched() | 1 << Self::BITS).trailing_zeros()
    }

    /// The bytes of memory that the offsets under `bytes` need after the swizzle.
    pub fn reach(&self, bytes: usize) -> usize {
        let changed = self
            .images
            .iter()
            .zip(0..)
            .fold(0, |all, (image, bit)| all | image ^ 1 << bit);
        // Bytes move only within blocks of this size.
        bytes.next_multiple_of((changed as usize + 1).next_power_of_two())
    }
}

/// Prints the swizzle as a C expression, such as `x ^ (x & 0x380) >> 3`.
impl fmt::Display for Swizzle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("x")?;
        self.terms()
            .into_iter()
            .try_for_each(|(mask, shift)| match shift {
                0 => write!(f, " ^ (x & {mask:#x})"),
                1.. => write!(f, " ^ (x & {mask:#x}) << {shift}"),
                _ => write!(f, " ^ (x & {mask:#x}) >> {}", -shift),
            })
    }
}

impl fmt::Debug for Swizzle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
