//! The matrix instructions that a group of waves runs on operands in LDS.

use super::{
    Operand,
    table::{self, Blocks, Operands},
};
use crate::{Arch, Axis, Descriptor, Error, Extent, Format, Layout, LdsLayout, Mode, Swizzle};

/// Four of Hopper's `wgmma` in a row, by which a group of four waves adds the product of a 64 x 64
/// and a 64 x N matrix of 16-bit elements to its accumulators.
///
/// An operand is blocks of 64 lines of 128 bytes, one block for every 64 of M or N. The 16-byte
/// vectors of a line are swizzled by the low three bits of its number. Wave `w` of the group sums
/// rows `16 w` on, as `mma.sync` 16x8 side by side would.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct GroupInstruction {
    /// The architecture that has it.
    pub arch: Arch,
    /// f16 or bf16, for both operands.
    pub format: Format,
    /// N: 64, 128 or 256.
    pub columns: usize,
    /// For A and for B, whether lines run along M or N, and not along K.
    pub transposed: [bool; 2],
}

/// The shape of one block of A times one block of B, and how the blocks lie in LDS.
fn blocks(arch: Arch, formats: [Format; 2]) -> Option<([usize; 3], Blocks)> {
    table::rows(arch, formats).find_map(|row| match row.operands {
        Operands::Lds(blocks) => Some((row.shape, blocks)),
        Operands::Registers(_) => None,
    })
}

impl GroupInstruction {
    /// The swizzle acts on addresses, so an operand starts at a multiple of its period.
    pub const ALIGNMENT: usize = 1024;

    /// The instruction of `arch` for these formats of A and B and a result of `columns`, if it has one.
    pub fn find(
        arch: Arch,
        formats: [Format; 2],
        columns: usize,
        transposed: [bool; 2],
    ) -> Option<Self> {
        let ([_, n, _], blocks) = blocks(arch, formats)?;
        let fits = columns.is_power_of_two() && (n..=n * blocks.most_of_b).contains(&columns);
        fits.then_some(GroupInstruction {
            arch,
            format: formats[0],
            columns,
            transposed,
        })
    }

    /// Whether `arch` has any such instruction.
    pub fn exists_on(arch: Arch) -> bool {
        let mut formats = Format::ALL.into_iter();
        formats.any(|format| blocks(arch, [format; 2]).is_some())
    }

    fn row(self) -> ([usize; 3], Blocks) {
        blocks(self.arch, [self.format; 2]).expect("`find` took it from the table")
    }

    /// The waves in a group.
    pub fn waves(self) -> usize {
        self.row().1.waves
    }

    /// M, N and K.
    pub fn shape(self) -> [usize; 3] {
        let [m, _, k] = self.row().0;
        [m, self.columns, k]
    }

    /// The bytes in a line.
    pub fn line_bytes(self) -> usize {
        self.shape()[2] * self.format.bytes()
    }

    /// The bytes in a block.
    pub fn block_bytes(self) -> usize {
        self.shape()[0] * self.line_bytes()
    }

    /// The accumulators that each lane holds.
    pub fn accumulators(self) -> usize {
        self.shape()[0] * self.columns / (self.waves() * self.arch.info().usual_wave_size)
    }

    /// The layout in which it reads `operand`, whose sides must be powers of two. The blocks for
    /// all of M or N come first, and then those for the next K.
    ///
    /// `order` takes the row and column at which the hardware sees an element to those of the tile.
    pub fn operand_layout(
        self,
        operand: Operand,
        order: &Layout<2, 2>,
    ) -> Result<LdsLayout, Error> {
        let ((block, Blocks { swizzle, .. }), shape) = (self.row(), order.lengths());
        let (k_axis, size) = (operand.k_axis(), self.format.bytes());
        let along = match self.transposed[operand.index()] {
            true => k_axis.other(),
            false => k_axis,
        };
        let across_k = shape[k_axis.other().index()];
        let in_hardware = Layout::<2, 1>::new(Axis::BOTH.map(|axis| {
            let (length, next_block) = match axis == k_axis {
                true => (block[2], across_k * self.line_bytes()),
                false => (block[operand.index()], self.block_bytes()),
            };
            let step = if axis == along {
                size
            } else {
                self.line_bytes()
            };
            let blocks = Mode::new(shape[axis.index()] / length, next_block, 0);
            vec![Mode::new(length, step, 0), blocks]
        }))?;

        // A dense tile has the same offsets with their bits in another order, which is a swizzle.
        let mut strides = [shape[along.index()]; 2];
        strides[along.index()] = 1;
        let [lengths, strides] = [shape, strides].map(|pair| pair.map(Extent::Static));
        let dense = LdsLayout::new(self.format, Descriptor::mixed(&lengths, &strides)?)?;
        let positions = dense.offsets()?.inverse()?;
        let moved = positions.then(&order.inverse()?)?.then(&in_hardware)?;
        let images: [u32; Swizzle::BITS] = std::array::from_fn(|bit| {
            let image = moved.apply([1 << bit]).filter(|_| 1 << bit >= size);
            image.map_or(1 << bit, |[offset]| offset as u32)
        });
        let [from, onto, bits] = swizzle;
        dense.swizzled(Swizzle::from_images(&images)?.then(&Swizzle::xor(from, onto, bits)?))
    }
}
