//! Computes the scales of a tile's blocks, as each recipe says.

#![allow(missing_docs, reason = "`#[cube]` adds a module with no docs")]

use cubecl::prelude::*;

use super::{arithmetic, scales::measured};
use crate::{
    Format, Reduction, Tile, TileExpand,
    algebra::arch::build::refuse,
    quant::{ScaleRounding, Scales, ScalesExpand, Scheme},
};

/// The NVFP4 tensor scales under `scheme`, for tensors whose greatest absolute values are `amax`. A
/// tensor of zeros gets 1, and one that holds NaN or infinity gets NaN.
#[cube]
pub fn tensor_scales(amax: &Tile, #[comptime] scheme: Scheme) -> Tile {
    if comptime!(!scheme.has_tensor_scale()) {
        crate::refuse(comptime!(format!("{scheme:?} has no tensor scale")));
    }
    amax.map(|amax| arithmetic::tensor_scale(amax, scheme))
}

/// `values` times the tensor `scale` of `scheme`, or divided by it.
#[cube]
pub(super) fn under_tensor_scale(values: &Tile, scale: &Tile, #[comptime] scheme: Scheme) -> Tile {
    if comptime!(scheme.recipe().rounding == ScaleRounding::NvDivisor) {
        values / scale
    } else {
        values * scale
    }
}

/// Rounds the `scales` of integer codes to the format in which they are stored. Zero becomes that
/// format's epsilon, and a finite scale that is too large for f16 saturates.
#[cube]
fn as_stored(scales: &Tile, #[comptime] scheme: Scheme) -> Tile {
    let format = comptime!(scheme.scale_format());
    let epsilon = comptime!(0.5_f32.powi(format.mantissa_bits() as i32));
    let finite = if comptime!(format == Format::F16) {
        scales.map(|scale| arithmetic::saturated_product(1.0, scale, comptime!(format.largest())))
    } else {
        scales.clone()
    };
    finite
        .convert(format)
        .map(|scale| arithmetic::unless_zero(scale, epsilon))
}

/// The scales and the zero points that spread the range of each `block` of `tile` over all the codes.
#[cube]
fn from_ranges(
    tile: &Tile,
    #[comptime] block: [usize; 2],
    #[comptime] scheme: Scheme,
) -> (Tile, Tile) {
    let (rows, columns, bound) = (
        comptime!(block[0]),
        comptime!(block[1]),
        comptime!(scheme.bound()),
    );
    // A maximum that propagates NaN is one instruction on NVIDIA, and a minimum is three.
    let least = -(-tile)
        .reduce_blocks(rows, columns, Reduction::Max)
        .max(0.0f32);
    let greatest = tile
        .reduce_blocks(rows, columns, Reduction::Max)
        .max(0.0f32);
    let scales = (greatest - &least) / comptime!(2.0 * bound);
    // Both divisions use the scale before it is rounded. A block of zeros gives NaN, which converts
    // to 0.
    let zero_points = (least / &scales).map(|it| comptime!(-0.5 - bound).runtime() - it);
    (
        as_stored(&scales, scheme),
        to_codes(&zero_points, comptime!(scheme.format())),
    )
}

/// Rounds `values` to signed integers of the width of `format`. If `format` is unsigned, half of
/// its range is then added.
#[cube]
pub(super) fn to_codes(values: &Tile, #[comptime] format: Format) -> Tile {
    let offset = comptime!(unsigned_offset(format));
    if comptime!(offset == 0) {
        values.convert(format)
    } else {
        let signed = comptime!(if format.is_packed() {
            Format::I4
        } else {
            Format::I8
        });
        (values.convert(signed) + offset).convert(format)
    }
}

/// The difference between an unsigned code of `format` and the matching signed code.
pub(super) fn unsigned_offset(format: Format) -> i32 {
    match format.integer_range() {
        Some((0, _)) => 1 << (format.bits() - 1),
        _ => 0,
    }
}

impl ScalesExpand {
    /// The scales of each block of `tile`. NVFP4 needs its `tensor_scale`.
    pub(super) fn of_tile(
        scope: &Scope,
        tile: &TileExpand,
        scheme: Scheme,
        tensor_scale: Option<&TileExpand>,
    ) -> Self {
        let (shape, block) = (tile.distribution.shape(), scheme.block());
        let scales = if scheme.has_zero_points() {
            let floats = tile.read(scope).in_f32(scope).tile(scope);
            let (values, zero_points) =
                from_ranges::expand(scope, &floats, block.within(shape), scheme);
            ScalesExpand {
                zero_points: Some(zero_points.into()),
                ..Scales::__expand_new(scope, &values, block)
            }
        } else {
            Self::from_amax(
                scope,
                &tile.__expand_amax_method(scope, block),
                scheme,
                tensor_scale,
            )
        };
        ScalesExpand {
            scheme: Some(scheme),
            measured: Some(shape),
            ..scales
        }
    }

    pub(super) fn from_amax(
        scope: &Scope,
        amax: &TileExpand,
        scheme: Scheme,
        tensor_scale: Option<&TileExpand>,
    ) -> Self {
        if scheme.has_zero_points() || scheme.has_tensor_scale() && tensor_scale.is_none() {
            refuse(
                scope,
                "this scheme has zero points or a tensor scale, so a block's amax does not decide \
                 its scale; call `quantize` or `store` on the tensor's `QuantizedView`",
            );
        }
        let (values, stored) = match tensor_scale {
            Some(tensor_scale) => {
                let scale = |scope: &Scope, amax, of_tensor| {
                    arithmetic::nv_scale::expand(scope, amax, of_tensor, scheme)
                };
                let stored = (amax.__expand_zip_method(scope, tensor_scale, scale))
                    .__expand_convert_method(scope, scheme.scale_format());
                (
                    under_tensor_scale::expand(scope, &stored, tensor_scale, scheme),
                    Some(stored.into()),
                )
            }
            None => {
                let scale = |scope: &Scope, amax| arithmetic::scale::expand(scope, amax, scheme);
                let values = amax.__expand_map_method(scope, scale);
                match scheme.recipe().rounding {
                    ScaleRounding::Integer => (as_stored::expand(scope, &values, scheme), None),
                    _ => (values, None),
                }
            }
        };
        ScalesExpand {
            values,
            stored,
            zero_points: None,
            are_rebiased: false,
            block: scheme.block(),
            scheme: Some(scheme),
            measured: measured(scope, amax.history, scheme.block()),
        }
    }
}
