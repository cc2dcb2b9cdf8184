//! How the operands travel from global memory through LDS to the matrix instructions.

use num_integer::gcd;

use crate::{
    Axis, Digit, Distribution, Error, Format, LdsLayout, Product, Swizzle, Target, TensorView,
    WIDEST_ACCESS,
    algebra::arch::{GroupInstruction, Operation},
};

/// One step of a main loop as it passes through LDS, for [`Lds::stage`](crate::Lds::stage).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Staging {
    pub(super) product: Product,
    pub(super) operands: [Operand; 2],
    /// The instruction that reads the operands straight from LDS, if one does.
    pub(super) group: Option<GroupInstruction>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Operand {
    pub copied: Distribution,
    pub layout: LdsLayout,
}

/// The axis that K lies along, in A and in B.
const K: [Axis; 2] = [Axis::Columns, Axis::Rows];

impl Staging {
    /// For `depth` of K at a time, a multiple of [`Product::depth`], from the M x K tensor `a` and
    /// the K x N tensor `b`.
    ///
    /// On Hopper it takes `wgmma` if the instruction's format is f16 or bf16, `depth` is 64, and
    /// a multiple of four waves lie one above another, on a tile whose sides are 64, 128 or 256.
    pub fn new(
        target: &Target,
        product: Product,
        [a, b]: [&TensorView; 2],
        depth: usize,
    ) -> Result<Self, Error> {
        if depth == 0 || !depth.is_multiple_of(product.depth()) {
            let (least, instruction) = (product.depth(), product.instruction);
            return Err(Error::Product {
                reason: format!(
                    "a step of K is a multiple of {least} for {instruction}, not {depth}"
                ),
            });
        }
        product
            .instruction
            .check_widening([a.format(), b.format()])?;
        let transposed = [a.runs_along() != K[0], b.runs_along() != K[1]];
        let group = product.group_instruction(transposed, depth);
        let [a, b] = [(0, a), (1, b)].map(|(side, tensor)| {
            let slice = [product.a, product.b][side];
            let read = slice.repeated(Digit::along(
                K[side],
                depth / product.depth(),
                product.depth(),
            ))?;
            let format = product.instruction.formats[side];
            match group {
                Some(_) => {
                    Operand::for_group(tensor, read, format, K[side], [1, product.gathered][side])
                }
                None => Operand::solved(target, tensor, [slice, read], format, K[side]),
            }
        });
        Ok(Staging {
            product,
            operands: [a?, b?],
            group,
        })
    }

    /// The product that it feeds.
    pub fn product(&self) -> Product {
        self.product
    }

    /// Who copies which element of A's tile: 16 bytes a lane, along whichever of the tensor's
    /// axes is contiguous.
    pub fn a(&self) -> Distribution {
        self.operands[0].copied
    }

    /// Who copies which element of B's tile.
    pub fn b(&self) -> Distribution {
        self.operands[1].copied
    }

    /// The K of one step.
    pub fn depth(&self) -> usize {
        self.a().shape()[1]
    }

    /// The LDS of one step.
    pub fn bytes(&self) -> usize {
        self.operands
            .iter()
            .map(|operand| operand.layout.bytes())
            .sum()
    }

    /// Whether the product runs between its [start](crate::Stage::start_product) and its
    /// [finish](crate::PendingProduct::finish). Otherwise it all happens in the finish.
    pub fn is_asynchronous(&self) -> bool {
        self.group.is_some()
    }
}

impl Product {
    fn group_instruction(&self, transposed: [bool; 2], depth: usize) -> Option<GroupInstruction> {
        let ([format, _], shape) = (self.instruction.formats, self.accumulators.shape());
        let group = GroupInstruction {
            format,
            columns: shape[1],
            transposed,
        };
        let fits = Operation::StartGroupMatrix(group).exists_on(self.instruction.arch?)
            && (format.bytes(), depth) == (2, GroupInstruction::SIDE)
            && self.waves[0].is_multiple_of(GroupInstruction::WAVES)
            && self.waves[1] == 1
            && shape
                .iter()
                .all(|side| [1, 2, 4].map(|n| n * GroupInstruction::SIDE).contains(side))
            && (self.gathered == 1 || !transposed[1]);
        fits.then_some(group)
    }
}

impl Operand {
    /// In the layout that the solver finds for the copy and for the product's reads. `slice` is
    /// one of those, and `read` all of a step's.
    fn solved(
        target: &Target,
        tensor: &TensorView,
        [slice, read]: [Distribution; 2],
        format: Format,
        k: Axis,
    ) -> Result<Self, Error> {
        let load = Operation::LoadMatrices {
            count: 4,
            transposed: true,
        };
        let loads_matrices = target
            .instruction_set()
            .is_some_and(|arch| load.exists_on(arch));
        let matrices = |axis| {
            slice
                .matrix_rows(format, axis)
                .and(read.matrix_rows(format, axis))
                .filter(|_| loads_matrices)
        };
        // Instructions want runs along K. Unless the load from LDS can transpose, the copy does.
        let contiguous = tensor.runs_along();
        let axis = if matrices(contiguous).is_some() {
            contiguous
        } else {
            k
        };
        let copied = copier(
            tensor,
            read,
            if axis == contiguous {
                1
            } else {
                WIDEST_ACCESS / format.bytes()
            },
        )?;
        let read = matrices(axis).map_or(read, |matrices| matrices.rows);
        Ok(Operand {
            copied,
            layout: solve_along(target, format, [copied, read], axis)?,
        })
    }

    /// In the layout that `wgmma` reads. It cannot deal out `gathered` columns, so the layout does.
    fn for_group(
        tensor: &TensorView,
        read: Distribution,
        format: Format,
        k: Axis,
        gathered: usize,
    ) -> Result<Self, Error> {
        let (axis, line) = (tensor.runs_along(), GroupInstruction::LINE.ilog2() as usize);
        let shape = [axis.other(), axis].map(|axis| read.shape()[axis.index()]);
        let mut images: [u32; Swizzle::BITS] = std::array::from_fn(|bit| 1 << bit);
        if axis == k {
            // The two bits of a column that pick a lane move up, past those that pick a repeat.
            images[line + 1..][..gathered.ilog2() as usize + 2].rotate_left(2);
        } else {
            // A long line is cut into one for each block.
            images[line..][..shape[1].ilog2() as usize]
                .rotate_left(GroupInstruction::SIDE.ilog2() as usize);
        }
        let swizzle = Swizzle::from_images(&images)?.then(&Swizzle::xor(
            line,
            WIDEST_ACCESS.ilog2() as usize,
            3,
        )?);
        let layout = turned(LdsLayout::plain(format, shape)?.swizzled(swizzle)?, axis)?;
        Ok(Operand {
            copied: copier(tensor, read, 1)?,
            layout,
        })
    }
}

/// Who copies the tile that `read` covers, with vectors from up to `lines` neighbouring lines in
/// each lane.
fn copier(tensor: &TensorView, read: Distribution, lines: usize) -> Result<Distribution, Error> {
    let (workgroup, axis) = (read.workgroup(), tensor.runs_along());
    let [along, across] = [axis, axis.other()].map(|axis| read.shape()[axis.index()]);
    let vector = gcd(WIDEST_ACCESS / tensor.format().bytes(), along);
    let vectors = (along / vector * across / workgroup.threads()).max(1);
    let copied = Distribution::blocked(
        workgroup,
        [across, along],
        [gcd(gcd(vectors, across), lines), vector],
    )?;
    Ok(if axis == Axis::Columns {
        copied
    } else {
        copied.transposed()
    })
}

/// A `layout` whose rows are lines along `axis`, indexed by row and column again.
fn turned(layout: LdsLayout, axis: Axis) -> Result<LdsLayout, Error> {
    match axis {
        Axis::Columns => Ok(layout),
        Axis::Rows => LdsLayout::new(layout.format(), layout.descriptor().transpose()?)?
            .swizzled(*layout.swizzle()),
    }
}

/// The best layout for a writer and a reader that runs along `axis`, unless the other axis is
/// better for both.
pub(crate) fn solve_along(
    target: &Target,
    format: Format,
    users: [Distribution; 2],
    axis: Axis,
) -> Result<LdsLayout, Error> {
    let [writer, reader] = if axis == Axis::Columns {
        users
    } else {
        users.map(|user| user.transposed())
    };
    turned(LdsLayout::solve(target, format, &writer, &reader)?, axis)
}
