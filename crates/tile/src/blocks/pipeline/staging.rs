//! How the operands travel from global memory through LDS to the matrix instructions.

use num_integer::gcd;

use crate::{
    Axis, Banks, Distribution, Error, Format, LdsAccess, LdsLayout, Operand, Product, Target,
    TensorView, WIDEST_ACCESS, isa::CopyInstruction, lds::Boxes,
};

/// The copy distributions and LDS layouts for one step of a main loop. Pass it to
/// [`Lds::stage`](crate::Lds::stage).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Staging {
    product: Product,
    /// The distributions that copy A and B to LDS.
    copiers: [Distribution; 2],
    pub(super) layouts: [LdsLayout; 2],
    is_asynchronous: bool,
}

impl Staging {
    /// The staging of the M x K tensor `a` and the K x N tensor `b`, in steps of `depth` along K.
    /// `depth` must be a multiple of the matrix instruction's K. On Hopper it uses `wgmma` where
    /// [the product can](Product::is_asynchronous).
    pub fn new(
        target: &Target,
        product: Product,
        [a, b]: [&TensorView; 2],
        depth: usize,
    ) -> Result<Self, Error> {
        let operands = [a, b].map(|it| (it.format(), it.runs_along()));
        Self::of_formats(target, product, operands, depth)
    }

    /// As [`new`](Self::new), given only each operand's format and contiguous axis.
    pub fn of_formats(
        target: &Target,
        product: Product,
        [a, b]: [(Format, Axis); 2],
        depth: usize,
    ) -> Result<Self, Error> {
        product.instruction().check_widening([a.0, b.0])?;
        Self::unchecked(target, product, [a, b], depth)
    }

    /// As `of_formats`, but the operands may also be integer codes.
    pub(super) fn unchecked(
        target: &Target,
        product: Product,
        [a, b]: [(Format, Axis); 2],
        depth: usize,
    ) -> Result<Self, Error> {
        let copiers = [
            copier(target, product, Operand::A, a, [depth, 1])?,
            copier(target, product, Operand::B, b, [depth, 1])?,
        ];
        let [a, b] = Operand::BOTH.map(|it| product.lds_layout(target, it, &copiers[it.index()]));
        let layouts = [a?, b?];
        Ok(Staging {
            product,
            copiers,
            layouts,
            is_asynchronous: product.is_asynchronous(&layouts),
        })
    }

    /// Keeps A in LDS in its stored format, laid out as `boxes`. This applies only if that format
    /// is narrower than the instruction's, and the product is `wgmma`, for which A can be widened
    /// in registers.
    pub(super) fn with_narrow_a(mut self, boxes: Boxes) -> Self {
        if self.is_asynchronous && boxes.format.bytes() < self.layouts[0].format().bytes() {
            self.layouts[0] = boxes.layout().as_operand();
        }
        self
    }

    /// Keeps the operand on `side` in LDS as codes of the given format and contiguous axis. They
    /// are read in the distribution `reader`, or by default in the product's own.
    pub(super) fn with_codes(
        mut self,
        target: &Target,
        side: usize,
        (format, along): (Format, Axis),
        reader: Option<Distribution>,
    ) -> Result<Self, Error> {
        let (writer, operand) = (self.copiers[side], Operand::BOTH[side]);
        // NVIDIA's lanes read whole vectors from eight lines, and the layout of boxes is made for that.
        let is_nvidia = target.instruction_set().is_some_and(|arch| !arch.is_amd());
        let boxes = Boxes::new(format, writer.shape(), along)
            .filter(|_| is_nvidia && along == operand.k_axis());
        let layout = match boxes {
            Some(boxes) => boxes.layout(),
            None => {
                let own = self.product.with_depth(self.depth())?.operand(operand);
                LdsLayout::solve(target, format, &writer, &reader.unwrap_or(own))?
            }
        };
        self.layouts[side] = layout.as_operand();
        Ok(self)
    }

    /// The distribution that copies one of the `halves` of the operand on `side`. `stored` is the
    /// tensor's format and contiguous axis.
    pub(super) fn copier_of_half(
        &self,
        target: &Target,
        side: usize,
        stored: (Format, Axis),
        halves: usize,
    ) -> Result<Distribution, Error> {
        copier(
            target,
            self.product,
            Operand::BOTH[side],
            stored,
            [self.depth(), halves],
        )
    }

    /// The product that reads the staged operands.
    pub fn product(&self) -> Product {
        self.product
    }

    /// The distribution that copies A's tile. Each lane takes 16 bytes along the tensor's
    /// contiguous axis.
    pub fn a(&self) -> Distribution {
        self.copiers[0]
    }

    /// The distribution that copies B's tile.
    pub fn b(&self) -> Distribution {
        self.copiers[1]
    }

    /// The length of one step along K.
    pub fn depth(&self) -> usize {
        self.a().shape()[1]
    }

    /// The bytes of LDS for one step.
    pub fn bytes(&self) -> usize {
        self.layouts.iter().map(LdsLayout::bytes).sum()
    }

    /// Whether the product runs in the background between its [start](crate::Stage::start_product)
    /// and its [finish](crate::PendingProduct::finish). Otherwise all of it runs in `finish`.
    pub fn is_asynchronous(&self) -> bool {
        self.is_asynchronous
    }
}

/// The distribution that copies one step of one of an operand's `halves`. The tensor has the format
/// `stored`, and its contiguous axis is `runs_along`.
fn copier(
    target: &Target,
    product: Product,
    operand: Operand,
    (stored, runs_along): (Format, Axis),
    [depth, halves]: [usize; 2],
) -> Result<Distribution, Error> {
    // Everything here is in the tensor's own order, in which rows are contiguous.
    let in_order = |held: Distribution| match runs_along {
        Axis::Columns => held,
        Axis::Rows => held.transposed(),
    };
    let least = product.instruction().shape[2];
    let slice = match depth > 0 && depth.is_multiple_of(least) {
        true => gcd(depth, product.depth()),
        false => depth,
    };
    let reader = in_order(product.with_depth(slice)?.operand(operand));
    let format = product.instruction().formats[operand.index()];
    let runs_along_k = runs_along == operand.k_axis();
    let mut shape = reader.shape();
    shape[usize::from(runs_along_k)] = depth;
    shape[usize::from(!runs_along_k)] /= halves;

    // Matrix instructions need consecutive elements along K. If the load from LDS cannot transpose,
    // this copy does: each lane then takes vectors from several consecutive rows.
    let plain = LdsLayout::plain(format, reader.shape())?;
    let read = Banks::of_target(target).instructions(&plain, &LdsAccess::load(reader))?;
    let widest = CopyInstruction::for_load(target, &reader, format, Axis::Columns)
        .map_or(WIDEST_ACCESS, |(copy, _)| copy.bytes);
    let rows = match runs_along_k || read.width == widest {
        true => 1,
        false => WIDEST_ACCESS / format.bytes(),
    };
    let vector = gcd(stored.per_vector(), shape[1]);
    let workgroup = reader.workgroup();
    let vectors = ((shape[1] / vector).saturating_mul(shape[0]) / workgroup.threads()).max(1);
    let block = [gcd(gcd(vectors, shape[0]), rows), vector];
    Ok(in_order(Distribution::blocked(workgroup, shape, block)?))
}
