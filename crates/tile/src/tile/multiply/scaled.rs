//! Products of two MX operands, on a chip whose matrix instruction applies their scales in
//! hardware.

use cubecl::prelude::*;
use pliron::value::Value;

use super::{
    factors::Source,
    product::{Product, Tiling},
};
use crate::{
    Distribution, Error, Format, Mode, Operand,
    algebra::{
        arch::{Operation, forwarding},
        emit::{emitter::Emitter, word::Word, words},
        memory::edge::Edge,
        tile::contents::Contents,
    },
    isa::ScaledInstruction,
    quant::Block,
};

const BLOCK: usize = ScaledInstruction::BLOCK;

/// The distributions in which a [`Product`] takes two MX operands, where the instruction applies
/// their scales. Operands in other distributions are redistributed. Each array has the value for A
/// and then for B.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct MxOperands {
    /// The instruction that is issued.
    pub instruction: ScaledInstruction,
    /// The distributions in which the codes need no redistribution.
    pub codes: [Distribution; 2],
    /// The distributions to pass when you load the scales. With fp8, they differ from the
    /// distributions of the codes.
    pub blocks: [Distribution; 2],
}

impl Product {
    /// How this product takes MX operands, with the codes of A and B in these `formats` and one
    /// e8m0 scale for each 32 elements along K.
    ///
    /// It is `None` unless the chip has a [`ScaledInstruction`] whose K divides this product's
    /// depth. Without such an instruction, the product dequantises MX operands.
    pub fn mx_operands(&self, formats: [Format; 2]) -> Option<MxOperands> {
        self.tiling.mx_operands(formats, self.depth())
    }
}

impl Tiling {
    fn mx_operands(&self, mut formats: [Format; 2], depth: usize) -> Option<MxOperands> {
        formats.rotate_left(self.swapped.into());
        let instruction = ScaledInstruction::beside(self.instruction, formats)?;
        (depth.is_multiple_of(instruction.unscaled().shape[2])).then_some(())?;
        // The scales tie each code to its place along K, so K keeps the hardware's order.
        let held = |operand: Operand, atom: Distribution| {
            let in_order = vec![Mode::new(depth, 1, operand.k_axis().index())];
            let atom = [atom, atom.transposed()][operand.index()];
            self.operand(operand, atom, depth, in_order).ok()
        };
        let issued = |operand: Operand| operand.index() ^ usize::from(self.swapped);
        let [a, b] = Operand::BOTH.map(|it| held(it, instruction.codes_layout(issued(it))));
        let [of_a, of_b] = Operand::BOTH.map(|it| held(it, instruction.blocks_layout()));
        Some(MxOperands {
            instruction,
            codes: [a?, b?],
            blocks: [of_a?, of_b?],
        })
    }
}

/// Two MX operands, in the distributions that the scaled instruction needs.
#[derive(Clone)]
pub(super) struct MxFactors {
    tiling: Tiling,
    instruction: ScaledInstruction,
    /// The words of each operand's codes.
    codes: [Vec<Value>; 2],
    /// A word for each of its scales, which is in the low byte.
    scales: [Vec<Value>; 2],
}

impl MxFactors {
    /// For `sources` with a K of `depth`, if both are MX tiles and the chip has the instruction.
    pub fn new(
        scope: &Scope,
        tiling: Tiling,
        sources: &[Source; 2],
        depth: usize,
    ) -> Result<Option<Self>, Error> {
        let [
            Source::Registers(a, Some(of_a)),
            Source::Registers(b, Some(of_b)),
        ] = sources
        else {
            return Ok(None);
        };
        let are_mx =
            of_a.are_exponents_of(Block::MX) && of_b.are_exponents_of(Block::MX.transposed());
        let Some(mx) = tiling
            .mx_operands([a.format, b.format], depth)
            .filter(|_| are_mx)
        else {
            return Ok(None);
        };
        let emitter = Emitter::new(scope);
        let edges = [a.read(scope).edges[1], b.read(scope).edges[0]];
        let inside = Edge::intersection(&emitter, edges[0], edges[1]);
        let blocks_inside = inside.map(|edge| Edge {
            first: emitter.div(edge.first, BLOCK),
            end: emitter.div(emitter.min(edge.end, depth.into()).plus(BLOCK - 1), BLOCK),
        });

        let (mut codes, mut scales) = <([Vec<Value>; 2], [Vec<Value>; 2])>::default();
        for (operand, tile, own) in [(Operand::A, a, of_a), (Operand::B, b, of_b)] {
            let (side, k) = (operand.index(), operand.k_axis());
            // Values beyond the end of K are arbitrary, and a NaN scale would give NaN even for a
            // block of zeros.
            let cut = |tile: Contents, edge| {
                let mut edges = [None; 2];
                edges[k.index()] = edge;
                tile.zeroed_beyond(scope, edges)
            };
            let tile = tile.__expand_redistribute_method(scope, mx.codes[side]);
            codes[side] = cut(tile.read(scope), inside).words;

            let own = own.part(scope, mx.blocks[side].shape(), (k, 0), mx.blocks[side])?;
            let own = own
                .__expand_values_method(scope)
                .__expand_convert_method(scope, Format::E8m0);
            let own = cut(own.read(scope), blocks_inside);
            scales[side].extend((0..own.distribution.registers()).map(|number| {
                let (four, place) = words::byte(&own.words, number);
                (Word::new(&emitter, four) >> (8 * u32::from(place))).value
            }));
        }
        Ok(Some(MxFactors {
            tiling,
            instruction: mx.instruction,
            codes,
            scales,
        }))
    }

    /// Adds the product to `sums`, one instruction at a time.
    pub fn add_to(&self, scope: &Scope, sums: &mut [Value]) {
        let [rows, columns] = self.tiling.repeats();
        let (depth, count) = (self.scales[0].len() / rows, sums.len() / rows / columns);
        // The codes and the scale of one instruction, by its repeat along M or N and along K.
        let part = |side: usize, repeat: usize, k: usize| {
            let (codes, scales) = (&self.codes[side], &self.scales[side]);
            let (number, length) = (repeat * depth + k, codes.len() / scales.len());
            (&codes[number * length..][..length], scales[number])
        };
        for k in 0..depth {
            for (number, own) in sums.chunks_mut(count).enumerate() {
                let mut parts = [part(0, number / columns, k), part(1, number % columns, k)];
                parts.rotate_left(self.tiling.swapped.into());
                let [(a, of_a), (b, of_b)] = parts;
                let operands = [a, b, own, &[of_a, of_b]].concat();
                let after = forwarding::emit_matrix(
                    scope,
                    Operation::ScaledMatrix(self.instruction),
                    operands,
                );
                own.copy_from_slice(&after.unwrap_or_else(|| {
                    let reason = format!(
                        "this device cannot run {}; use `Product::new`",
                        self.instruction
                    );
                    crate::algebra::arch::build::refuse(scope, reason);
                    own.to_vec()
                }));
            }
        }
    }
}
