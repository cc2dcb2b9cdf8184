//! The best LDS layouts for a product's operands.

use super::product::{Product, Tiling, refuse};
use crate::{
    Axis, Distribution, Error, LdsLayout, Operand, Target, WIDEST_ACCESS, isa::GroupInstruction,
    lds::Boxes,
};

impl Product {
    /// The best layout in LDS for an `operand` that `writer` stores. `writer` must have the
    /// operand's shape: M x K for A and K x N for B, with any K that the product takes.
    ///
    /// The layout has the instruction's format, and is marked
    /// [as an operand](LdsLayout::as_operand). If this product can use `wgmma`, the layout is the
    /// one that `wgmma` reads. Otherwise the solver chooses it. A product reads any other layout
    /// too, but perhaps more slowly.
    pub fn lds_layout(
        &self,
        target: &Target,
        operand: Operand,
        writer: &Distribution,
    ) -> Result<LdsLayout, Error> {
        let depth = self.tiling.depth_of(operand, writer.shape())?;
        let reader = self.tiling.slice_of(depth)?.operand(operand);
        if writer.workgroup() != reader.workgroup() {
            return refuse(format!(
                "the writer of operand {operand:?} has {:?}, but the product has {:?}; make both \
                 from the same plan",
                writer.workgroup(),
                reader.workgroup()
            ));
        }
        let runs = [writer.longest_runs(|_| true).axis, operand.k_axis()];
        let for_group = runs.map(|along| self.tiling.group_layout(operand, along, depth));
        let is_wide = |it: &LdsLayout| it.swizzle().kept_bytes() >= WIDEST_ACCESS;
        if let Some(layout) = for_group.into_iter().flatten().next().filter(is_wide) {
            return Ok(layout);
        }
        // The solver prefers row-major, whereas a product prefers operands that are contiguous
        // along K.
        let solve = |[writer, reader]: [Distribution; 2]| {
            LdsLayout::solve(target, self.format(operand), &writer, &reader)
        };
        let solved = match operand {
            Operand::A => solve([*writer, reader])?,
            Operand::B => solve([writer.transposed(), reader.transposed()])?.transposed()?,
        };
        Ok(solved.as_operand())
    }

    /// Whether a product of A and B in these `layouts` runs asynchronously, between its
    /// [start](crate::Tile::start_product) and its [finish](crate::PendingProduct::finish).
    /// Otherwise `finish` does all the work.
    ///
    /// A product is asynchronous on Hopper, where it uses `wgmma`, if all of these hold: B's layout
    /// comes from [`lds_layout`](Self::lds_layout), the waves are `[n, 1]` where `n` is a multiple
    /// of four, N is at most 256, and K is a multiple of 128 bytes. B must also fit [`Boxes`] with
    /// lines of 128 bytes. If A has another layout or format, it passes through registers.
    pub fn is_asynchronous(&self, layouts: &[LdsLayout; 2]) -> bool {
        self.tiling
            .group_for(Some(&layouts[0]), &layouts[1])
            .is_some()
    }
}

impl Tiling {
    /// The K of an `operand` of this `shape`.
    pub fn depth_of(&self, operand: Operand, shape: [usize; 2]) -> Result<usize, Error> {
        let (k, other) = (operand.k_axis(), operand.k_axis().other());
        let needed = self.shape[other.index()];
        if shape[other.index()] != needed {
            return refuse(format!(
                "operand {operand:?} of a result of {:?} needs {needed} {other}, but is {shape:?}; \
                 A is M x K and B is K x N, so call `transposed` on one that lies the other way",
                self.shape
            ));
        }
        Ok(shape[k.index()])
    }

    /// The `wgmma` instruction that has this product's accumulator layout, if there is one.
    fn group(&self, transposed: [bool; 2], depth: usize) -> Option<GroupInstruction> {
        let ([m, n], instruction) = (self.shape, self.instruction);
        let (arch, formats) = (instruction.arch?, instruction.formats);
        let group = GroupInstruction::find(arch, formats, [m, n, depth], transposed)?;
        let fits =
            !self.swapped && self.waves[0].is_multiple_of(group.waves()) && self.waves[1] == 1;
        fits.then_some(group)
    }

    /// The layout in which `wgmma` reads an `operand` that is contiguous `along` an axis.
    fn group_layout(&self, operand: Operand, along: Axis, depth: usize) -> Option<LdsLayout> {
        let (k, side) = (operand.k_axis(), operand.index());
        self.group(Operand::BOTH.map(|it| it == operand && along != k), depth)?;
        let mut shape = self.shape;
        shape[k.index()] = depth;
        let boxes = Boxes::new(self.instruction.formats[side], shape, along);
        let boxes = boxes.filter(|it| it.line_bytes == Boxes::LINE)?;
        // `wgmma` cannot permute its operands, so the LDS layout applies the permutation. The
        // layout can reorder only whole lines.
        let ways = self.gathered[side];
        (ways == 1 || (operand, along) == (Operand::B, k)).then_some(())?;
        Some(boxes.interleaved(ways)?.layout().as_operand())
    }

    /// The `wgmma` instruction that reads B directly from its layout, if there is one. The
    /// instruction also reads A from LDS, if A has a suitable layout there.
    pub fn group_for(&self, a: Option<&LdsLayout>, b: &LdsLayout) -> Option<GroupInstruction> {
        let depth = b.descriptor().lengths().next()?;
        let is_transposed = |operand: Operand, layout: &LdsLayout| {
            let is_it = |&along: &Axis| self.group_layout(operand, along, depth) == Some(*layout);
            Some(Axis::BOTH.into_iter().find(is_it)? != operand.k_axis())
        };
        let (a, b) = (
            a.and_then(|a| is_transposed(Operand::A, a)),
            is_transposed(Operand::B, b)?,
        );
        let mut group = self.group([a == Some(true), b], depth)?;
        group.a_in_registers = a.is_none();
        Some(group)
    }
}
