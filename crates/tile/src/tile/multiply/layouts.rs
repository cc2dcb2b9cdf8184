//! The layouts in which a product wants its operands in LDS.

use super::product::{Product, Tiling, refuse};
use crate::{
    Axis, Distribution, Error, Layout, LdsLayout, Mode, Operand, Target, WIDEST_ACCESS,
    isa::GroupInstruction,
};

impl Product {
    /// The best layout in LDS for an `operand` that `writer` stores. The writer's shape is the
    /// operand's: M x K for A and K x N for B, with any K that the product takes.
    ///
    /// The layout has the instruction's format, and is marked [as an operand](LdsLayout::as_operand).
    /// It is the one that `wgmma` reads if this product can use that, and otherwise the solver's.
    /// A product reads any other layout too, but perhaps more slowly.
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
        let transposed = writer.longest_runs(|_| true).axis != operand.k_axis();
        let group = self.tiling.group([transposed; 2], depth);
        let for_group = group.and_then(|group| self.tiling.group_layout(group, operand, depth));
        if let Some(layout) = for_group.filter(|it| it.swizzle().kept_bytes() >= WIDEST_ACCESS) {
            return Ok(layout);
        }
        // The solver leans to row-major, and a product to lines along K.
        let solve = |[writer, reader]: [Distribution; 2]| {
            LdsLayout::solve(target, self.format(operand), &writer, &reader)
        };
        let solved = match operand {
            Operand::A => solve([*writer, reader])?,
            Operand::B => solve([writer.transposed(), reader.transposed()])?.transposed()?,
        };
        Ok(solved.as_operand())
    }

    /// Whether a product of A and B in these `layouts` runs between its
    /// [start](crate::Tile::start_product) and its [finish](crate::PendingProduct::finish).
    /// Otherwise it all happens in the finish.
    ///
    /// It does on Hopper, by `wgmma`, if both layouts come from [`lds_layout`](Self::lds_layout),
    /// the format is f16 or bf16, the waves are `[n, 1]` for a multiple of four, M and K are powers
    /// of two from 64, and N is 64, 128 or 256.
    pub fn is_asynchronous(&self, layouts: &[LdsLayout; 2]) -> bool {
        self.tiling.group_for(layouts).is_some()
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

    /// The instruction that leaves the accumulators where this product has them, if there is one.
    fn group(&self, transposed: [bool; 2], depth: usize) -> Option<GroupInstruction> {
        let ([rows, columns], instruction) = (self.shape, self.instruction);
        let group =
            GroupInstruction::find(instruction.arch?, instruction.formats, columns, transposed)?;
        let fits = !self.swapped
            && self.waves[0].is_multiple_of(group.waves())
            && self.waves[1] == 1
            && rows.is_power_of_two()
            && depth.is_power_of_two()
            && depth >= group.shape()[2];
        fits.then_some(group)
    }

    /// The hardware cannot gather, so the layout does.
    fn group_layout(
        &self,
        group: GroupInstruction,
        operand: Operand,
        depth: usize,
    ) -> Option<LdsLayout> {
        let order = Layout::new(Axis::BOTH.map(|axis| match axis == operand.k_axis() {
            true => vec![Mode::new(depth, 1, axis.index())],
            false => self.order(axis),
        }));
        Some(
            group
                .operand_layout(operand, &order.ok()?)
                .ok()?
                .as_operand(),
        )
    }

    /// The instruction that reads A and B in these `layouts` by itself, if there is one.
    pub fn group_for(&self, layouts: &[LdsLayout; 2]) -> Option<GroupInstruction> {
        let depth = layouts[0].descriptor().lengths().next_back()?;
        let transposed = Operand::BOTH.map(|operand| {
            let descriptor = layouts[operand.index()].descriptor();
            descriptor.stride(operand.k_axis().index()) != Some(1)
        });
        let group = self.group(transposed, depth)?;
        let fits = |operand: Operand| {
            self.group_layout(group, operand, depth) == Some(layouts[operand.index()])
        };
        Operand::BOTH.into_iter().all(fits).then_some(group)
    }
}
