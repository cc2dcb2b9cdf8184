//! Measures the error of a converted tensor, on the host, from the bytes that were written.

use std::ops::{AddAssign, Range};

use wavetile::{Format, quant};

use super::values::{CHUNK, decode, decode_into};

/// Sums are kept in this many parts, so that the compiler can use vector instructions.
const LANES: usize = 8;

/// How a tensor's new values differ from its old ones.
#[derive(Clone, Copy, Debug, Default)]
pub struct Loss {
    /// The sums of the squares of the errors and of the old values, where those are finite.
    errors: f64,
    values: f64,
    /// The finite elements that were too large for the new format, or for the recipe's bound.
    pub overflowed: usize,
    /// The elements that were not zero and became zero.
    pub zeroed: usize,
    /// The elements that were NaN or infinite in the input.
    pub not_finite: usize,
    /// The infinities that a conversion made finite.
    pub(super) lost_infinities: usize,
    /// The NaNs that a conversion made finite, since the new format has no NaN.
    pub(super) lost_nans: usize,
}

/// Elements in row-major order, with at least one byte for each, and their format.
pub type Stored<'a> = (&'a [u8], Format);

impl Loss {
    /// The RMS of the errors, divided by the RMS of the values. This is `None` if finite values
    /// became NaN or infinite.
    pub fn error(&self) -> Option<f64> {
        let ratio = if self.values > 0.0 {
            self.errors / self.values
        } else {
            0.0
        };
        ratio.is_finite().then(|| ratio.sqrt())
    }

    /// The loss of elements that kept their values.
    pub(super) fn exact((bytes, format): Stored) -> Loss {
        let count = |bytes| {
            decode(bytes, format)
                .iter()
                .filter(|it| !it.is_finite())
                .count()
        };
        Loss {
            not_finite: bytes.chunks(CHUNK * format.bytes()).map(count).sum(),
            ..Loss::default()
        }
    }

    /// The loss when `old` elements became `new` ones times `scale`. Elements above `limit` count
    /// as overflowed.
    pub(super) fn of(
        old: Stored,
        new: Stored,
        range: Range<usize>,
        scale: f32,
        limit: f64,
    ) -> Loss {
        #[cfg(target_arch = "x86_64")]
        if is_x86_feature_detected!("avx2") {
            #[target_feature(enable = "avx2")]
            fn with_avx2(
                old: Stored,
                new: Stored,
                range: Range<usize>,
                scale: f32,
                limit: f64,
            ) -> Loss {
                Loss::measure(old, new, range, scale, limit)
            }
            // SAFETY: the host has that feature.
            return unsafe { with_avx2(old, new, range, scale, limit) };
        }
        Loss::measure(old, new, range, scale, limit)
    }

    #[inline(always)]
    fn measure(old: Stored, new: Stored, range: Range<usize>, scale: f32, limit: f64) -> Loss {
        let mut loss = Loss::default();
        // The greatest f32 that is not above the limit.
        let limit = match limit as f32 {
            rounded if f64::from(rounded) > limit => rounded.next_down(),
            rounded => rounded,
        };
        let [mut before, mut after] = [[0.0; CHUNK]; 2];
        let [mut errors, mut values] = [[0.0; LANES]; 2];
        for start in range.clone().step_by(CHUNK) {
            let count = CHUNK.min(range.end - start);
            let padded = count.next_multiple_of(LANES);
            for ((bytes, format), values) in [(old, &mut before), (new, &mut after)] {
                decode_into(
                    &bytes[start * format.bytes()..],
                    format,
                    &mut values[..count],
                );
                values[count..padded].fill(0.0);
            }
            let (before, after) = (&mut before[..padded], &mut after[..padded]);
            let [mut overflowed, mut zeroed, mut not_finite] = [0_u32; 3];
            for (x, q) in before.iter_mut().zip(after.iter_mut()) {
                let is_finite = x.abs() < f32::INFINITY;
                (*x, *q) = if is_finite { (*x, *q) } else { (0.0, 0.0) };
                not_finite += u32::from(!is_finite);
                overflowed += u32::from(x.abs() > limit);
                zeroed += u32::from((*x != 0.0) & (*q == 0.0));
            }
            loss.overflowed += overflowed as usize;
            loss.zeroed += zeroed as usize;
            loss.not_finite += not_finite as usize;
            for (x, q) in before
                .as_chunks::<LANES>()
                .0
                .iter()
                .zip(after.as_chunks::<LANES>().0)
            {
                for lane in 0..LANES {
                    let x = f64::from(x[lane]);
                    let error = x - f64::from(q[lane]) * f64::from(scale);
                    errors[lane] += error * error;
                    values[lane] += x * x;
                }
            }
        }
        (loss.errors, loss.values) = (errors.iter().sum(), values.iter().sum());
        loss
    }

    /// Sums `measure` over each run of consecutive elements that share a scale, in a stack of
    /// matrices that has a scale for each `block`. `measure` also gets the index of that scale.
    pub(super) fn over_groups(
        [matrices, rows, columns]: [usize; 3],
        block: quant::Block,
        measure: impl Fn(Range<usize>, usize) -> Loss,
    ) -> Loss {
        let [height, width] = block.lengths();
        let (height, width) = (height.unwrap_or(rows), width.unwrap_or(columns));
        let mut loss = Loss::default();
        for line in 0..matrices * rows {
            let band = match block {
                quant::Block::Tensor => 0,
                _ => line / rows * rows.div_ceil(height) + line % rows / height,
            };
            let (end, first) = ((line + 1) * columns, band * columns.div_ceil(width));
            for (start, scale) in (line * columns..end).step_by(width).zip(first..) {
                loss += measure(start..end.min(start + width), scale);
            }
        }
        loss
    }
}

impl AddAssign for Loss {
    fn add_assign(&mut self, other: Loss) {
        self.errors += other.errors;
        self.values += other.values;
        self.overflowed += other.overflowed;
        self.zeroed += other.zeroed;
        self.not_finite += other.not_finite;
        self.lost_infinities += other.lost_infinities;
        self.lost_nans += other.lost_nans;
    }
}
