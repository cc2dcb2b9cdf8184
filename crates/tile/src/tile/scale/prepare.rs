//! Prepares the scales of a product's operand, once for all its slices of K.

use cubecl::prelude::*;

use crate::{Axis, Format, Reduction, Tile, TileExpand, quant::ScalesExpand};

/// Rebiasing takes about as long for one scale as it saves on this many codes.
const CODES_FOR_EACH_SCALE: usize = 16;

impl ScalesExpand {
    /// Prepares the scales for `codes` that are dequantised to `format` in slices along `k`. If
    /// each slice would have to convert its own few scales, all the scales are converted now
    /// instead.
    pub(in crate::algebra::tile) fn prepared(
        mut self,
        scope: &Scope,
        codes: Format,
        format: Format,
        k: Axis,
    ) -> Self {
        if self.suit_halves(scope, codes, format) {
            // The two scales in a word are then for the same slice.
            let held = self.values.distribution.with_registers_along(k.other());
            let values = self.values.__expand_unmasked_method(scope);
            self.values = (values.__expand_redistribute_method(scope, held))
                .__expand_convert_method(scope, format);
        }
        self
    }

    /// Saves one multiplication for each pair of e2m1 `codes` in a product's A, if the saving
    /// outweighs the cost.
    ///
    /// An e2m1 code that is shifted into a bf16's bit positions has 2^-126 times its value. The
    /// rebiased scales include the factor 2^126 to compensate. That factor could overflow, so each
    /// row of scales is first divided by a power of two. The function returns those powers, and the
    /// caller multiplies each row's sums by its power.
    pub(in crate::algebra::tile) fn rebias(
        &mut self,
        scope: &Scope,
        codes: &TileExpand,
        format: Format,
    ) -> Option<TileExpand> {
        let held = self.values.distribution;
        let suits = (codes.format, format) == (Format::E2m1, Format::Bf16)
            && self.suit_halves(scope, codes.format, format)
            && held.shape()[0] == codes.distribution.shape()[0]
            && held.registers() * CODES_FOR_EACH_SCALE <= codes.distribution.registers()
            && !held.crosses_waves(held.whole(Axis::Columns));
        suits.then_some(())?;
        let values = self.values.__expand_unmasked_method(scope);
        let values =
            values.__expand_redistribute_method(scope, held.with_registers_along(Axis::Rows));
        let powers;
        (self.values, powers) = rebiased::expand(scope, &values);
        self.are_rebiased = true;
        Some(powers)
    }
}

/// `scales * 2^126 / p`, which is exact in bf16, and the power of two `p` of each row.
#[cube]
fn rebiased(scales: &Tile) -> (Tile, Tile) {
    let (held, format) = (scales.distribution(), scales.format());
    let (values, greatest) = if comptime!(format == Format::E4m3) {
        let largest = Tile::splat(
            comptime!(held.reduced(Axis::Columns)),
            comptime!(format.largest()),
        );
        (scales.clone(), largest)
    } else {
        let values = scales.convert(Format::Bf16);
        let greatest = values.reduce(Axis::Columns, Reduction::AbsMax);
        (values, greatest)
    };
    // The smallest power of two, at least 1, that divides the greatest magnitude to less than 4.
    let powers = greatest.map(|magnitude| {
        let binade = max(
            u32::reinterpret(magnitude) & 0x7f80_0000,
            comptime!(2f32.to_bits()).runtime(),
        );
        f32::reinterpret(binade - comptime!(1_u32 << 23))
    });
    let factors = powers
        .map(|power| f32::reinterpret(comptime!((253_u32 + 127) << 23) - u32::reinterpret(power)));
    ((values * factors).convert(Format::Bf16), powers)
}
