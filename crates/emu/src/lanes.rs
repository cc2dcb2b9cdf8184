//! The register file, and functions that run over every thread of a workgroup at once.
//!
//! A register is a row of 32-bit words, one for each thread. As on a GPU, a 64-bit value takes two
//! registers, low word first. Narrower values are zero-extended, and a boolean is 0 or 1.

use std::{mem::take, sync::Arc};

/// The value of memory and registers that are undefined on a GPU. It is a NaN as f32, f16, bf16 and
/// e5m2, and is huge as an index.
pub(crate) const JUNK: u32 = 0xFFFD_FFFD;

pub(crate) type Reg = usize;
pub(crate) type Row = Box<[u32]>;

/// A value that fits in one or two registers.
pub(crate) trait Word: Copy + 'static {
    const ROWS: usize = size_of::<Self>().div_ceil(4);
    fn from_word(bits: u64) -> Self;
    fn to_word(self) -> u64;
}

macro_rules! words {
    ($($ty:ty: $from:expr, $to:expr;)*) => {$(
        impl Word for $ty {
            #[inline(always)]
            fn from_word(bits: u64) -> Self {
                $from(bits)
            }
            #[inline(always)]
            fn to_word(self) -> u64 {
                $to(self)
            }
        }
    )*};
}

words! {
    bool: |bits| bits as u32 != 0, u64::from;
    u32: |bits| bits as u32, u64::from;
    i32: |bits| bits as i32, |value| u64::from(value as u32);
    u64: |bits| bits, |value| value;
    i64: |bits| bits as i64, |value| value as u64;
    f32: |bits| f32::from_bits(bits as u32), |value: f32| u64::from(value.to_bits());
    f64: f64::from_bits, f64::to_bits;
}

/// Runs `work`, compiled for the host's 256-bit vectors if the host has them. Only code that is
/// inlined into the closure benefits, so mark such code `#[inline(always)]`.
#[inline(always)]
pub(crate) fn vectorised<R>(work: impl FnOnce() -> R) -> R {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") {
        #[target_feature(enable = "avx2,fma")]
        fn with_avx2<R>(work: impl FnOnce() -> R) -> R {
            work()
        }
        // SAFETY: the host has both features.
        return unsafe { with_avx2(work) };
    }
    work()
}

/// Reads one thread's value from one or two registers.
#[inline]
pub(crate) fn get(rows: &[Row], regs: &[Reg], thread: usize) -> u64 {
    let high = regs.get(1).map_or(0, |&reg| rows[reg][thread]);
    u64::from(rows[regs[0]][thread]) | u64::from(high) << 32
}

/// Writes one thread's value to one or two registers.
#[inline]
pub(crate) fn set(rows: &mut [Row], regs: &[Reg], thread: usize, value: u64) {
    rows[regs[0]][thread] = value as u32;
    if let Some(&high) = regs.get(1) {
        rows[high][thread] = (value >> 32) as u32;
    }
}

/// The registers of one typed operand.
struct Operand<'a>(&'a [u32], &'a [u32]);

impl<'a> Operand<'a> {
    /// Takes a `T` off the front of `regs`. Slicing to `threads` lets loops drop bounds checks.
    #[inline(always)]
    fn next<T: Word>(rows: &'a [Row], regs: &mut &[Reg], threads: usize) -> Self {
        let (low, high) = (regs[0], regs[T::ROWS - 1]);
        *regs = &regs[T::ROWS..];
        Operand(&rows[low][..threads], &rows[high][..threads])
    }

    #[inline(always)]
    fn at<T: Word>(&self, thread: usize) -> T {
        let high = if T::ROWS == 2 { self.1[thread] } else { 0 };
        T::from_word(u64::from(self.0[thread]) | u64::from(high) << 32)
    }
}

type Body = dyn Fn(&[Row], &[Reg], &mut [u32], &mut [u32]) + Send + Sync;

/// A pure function of each thread's own values. It runs on inactive threads too, so it must accept
/// any bits.
#[derive(Clone)]
pub(crate) struct LaneFn {
    body: Arc<Body>,
    pub result_rows: usize,
}

impl LaneFn {
    /// `outs` must not be among `ins`.
    #[inline]
    pub fn run(&self, rows: &mut [Row], ins: &[Reg], outs: &[Reg]) {
        let mut low = take(&mut rows[outs[0]]);
        if let Some(&reg) = outs.get(1) {
            let mut high = take(&mut rows[reg]);
            (self.body)(rows, ins, &mut low, &mut high);
            rows[reg] = high;
        } else {
            (self.body)(rows, ins, &mut low, &mut []);
        }
        rows[outs[0]] = low;
    }
}

macro_rules! typed_lane_fn {
    ($name:ident: $($arg:ident $ty:ident),*) => {
        pub(crate) fn $name<$($ty: Word,)* R: Word>(
            f: impl Fn($($ty),*) -> R + Copy + Send + Sync + 'static,
        ) -> LaneFn {
            let body = move |rows: &[Row], mut ins: &[Reg], low: &mut [u32], high: &mut [u32]| {
                vectorised(#[inline(always)] move || {
                    let (f, threads) = (f, low.len());
                    $(let $arg = Operand::next::<$ty>(rows, &mut ins, threads);)*
                    let high = &mut high[..if R::ROWS == 2 { threads } else { 0 }];
                    for thread in 0..threads {
                        let result = f($($arg.at(thread)),*).to_word();
                        low[thread] = result as u32;
                        if R::ROWS == 2 {
                            high[thread] = (result >> 32) as u32;
                        }
                    }
                })
            };
            LaneFn { body: Arc::new(body), result_rows: R::ROWS }
        }
    };
}

typed_lane_fn!(unary: a A);
typed_lane_fn!(binary: a A, b B);
typed_lane_fn!(ternary: a A, b B, c C);
