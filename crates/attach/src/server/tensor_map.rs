//! Encodes the tensor maps of Hopper's tensor copies (TMA).

use std::ffi::c_int;

use cubecl::{
    ir::{AddressType, ElemType, FloatKind, IntKind},
    server::{LaunchError, ServerError},
};
use cubecl_environment::backtrace::BackTrace;
use cubecl_server::{
    server::TensorMapMeta,
    tma::{OobFill, TensorMapFormat, TensorMapInterleave, TensorMapPrefetch, TensorMapSwizzle},
};

use crate::driver::{Address, Driver};

/// The most axes that a tensor map has.
const MOST_AXES: usize = 5;

/// `CUtensorMap`.
#[repr(C, align(128))]
pub(super) struct TensorMap([u8; 128]);

impl TensorMap {
    pub fn encode(
        driver: &Driver,
        map: &TensorMapMeta,
        address: Address,
        indices: AddressType,
    ) -> Result<Self, ServerError> {
        let refuse = |cause: &dyn std::fmt::Display| {
            let reason = format!(
                "a tensor map was refused: {cause}. It needs at most {MOST_AXES} axes, a start and \
                 strides that are multiples of 16 bytes, and a box of at most 256 along each axis, \
                 whose rows fit its swizzle. It is at {address:#x}: {map:?}"
            );
            let backtrace = BackTrace::default();
            ServerError::from(LaunchError::Unknown { reason, backtrace })
        };
        let (rank, size) = (map.metadata.rank(), map.elem_ty.expand_size(indices));
        let element =
            element(map.elem_ty, size).ok_or_else(|| refuse(&"no map has such elements"))?;
        if !(1..=MOST_AXES).contains(&rank) {
            return Err(refuse(&format_args!("it has {rank} axes")));
        }
        let lengths = innermost_first(map.metadata.shape().iter().map(|&it| it as u64));
        // The innermost stride is one element, and is not passed.
        let outer_strides = map.metadata.strides().iter().take(rank - 1);
        let strides = innermost_first(outer_strides.map(|&it| (it * size) as u64));
        let steps = innermost_first(map.elem_stride.iter().map(|&it| it as u32));
        let interleave = match map.interleave {
            TensorMapInterleave::None => 0,
            TensorMapInterleave::B16 => 1,
            TensorMapInterleave::B32 => 2,
        };
        let swizzle = match map.swizzle {
            TensorMapSwizzle::None => 0,
            TensorMapSwizzle::B32 => 1,
            TensorMapSwizzle::B64 => 2,
            TensorMapSwizzle::B128 => 3,
            TensorMapSwizzle::B128Atom32B => 4,
            TensorMapSwizzle::B128Atom32BFlip8B => 5,
            TensorMapSwizzle::B128Atom64B => 6,
        };
        let prefetch = match map.prefetch {
            TensorMapPrefetch::None => 0,
            TensorMapPrefetch::B64 => 1,
            TensorMapPrefetch::B128 => 2,
            TensorMapPrefetch::B256 => 3,
        };
        let fill = c_int::from(map.oob_fill == OobFill::NaN);

        let mut encoded = TensorMap([0; _]);
        let (to, rank) = ((&raw mut encoded).cast(), rank as u32);
        let (lengths, strides, steps) = (lengths.as_ptr(), strides.as_ptr(), steps.as_ptr());
        // SAFETY: `to` has the size and the alignment of a map, and every array has `MOST_AXES`
        // numbers, which is no fewer than `rank`. The driver checks the numbers themselves.
        #[rustfmt::skip]
        let result = unsafe {
            match &map.format {
                TensorMapFormat::Tiled(it) => driver.encode_tiled(
                    to, element, rank, address, lengths, strides,
                    innermost_first(it.tile_size.iter().map(|&it| it as u32)).as_ptr(),
                    steps, interleave, swizzle, prefetch, fill,
                ),
                TensorMapFormat::Im2col(it) => driver.encode_im2col(
                    to, element, rank, address, lengths, strides,
                    innermost_first(it.pixel_box_lower_corner.iter().copied()).as_ptr(),
                    innermost_first(it.pixel_box_upper_corner.iter().copied()).as_ptr(),
                    it.channels_per_pixel, it.pixels_per_column,
                    steps, interleave, swizzle, prefetch, fill,
                ),
                TensorMapFormat::Im2colWide(it) => driver.encode_wide_im2col(
                    to, element, rank, address, lengths, strides,
                    it.pixel_box_lower_corner_width, it.pixel_box_upper_corner_width,
                    it.channels_per_pixel, it.pixels_per_column,
                    steps, interleave, 0, swizzle, prefetch, fill,
                ),
            }
        };
        result.map(|()| encoded).map_err(|error| refuse(&error))
    }
}

/// The numbers of the axes in the driver's order, and then zeros.
fn innermost_first<T: Copy + Default>(axes: impl DoubleEndedIterator<Item = T>) -> [T; MOST_AXES] {
    let mut axes = axes.rev();
    std::array::from_fn(|_| axes.next().unwrap_or_default())
}

/// The `CUtensorMapDataType` of elements of `size` bytes. Those with no type of their own are moved
/// as unsigned integers.
fn element(kind: ElemType, size: usize) -> Option<c_int> {
    Some(match (kind, size) {
        (ElemType::Int(IntKind::I32), _) => 3,
        (ElemType::Int(IntKind::I64), _) => 5,
        (ElemType::Float(FloatKind::F16), _) => 6,
        (ElemType::Float(FloatKind::F32 | FloatKind::Flex32), _) => 7,
        (ElemType::Float(FloatKind::F64), _) => 8,
        (ElemType::Float(FloatKind::BF16), _) => 9,
        (ElemType::Float(FloatKind::TF32), _) => 11,
        (ElemType::Float(FloatKind::E2M1x2), _) => 13,
        (_, 1) => 0,
        (_, 2) => 1,
        (_, 4) => 2,
        (_, 8) => 4,
        _ => return None,
    })
}
