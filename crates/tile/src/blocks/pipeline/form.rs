//! The compile-time parameters of a pipeline, computed once for each class of problem.

use std::ops::Deref;

use super::{
    Staging, Tiling,
    pieces::{Piece, gated_box, pieces},
    scales::{Coded, Scaled},
};
use crate::{
    Axis, Distribution, Error, Format, LdsLayout, Memo, Memoized, Operand, Plan, Product, Target,
    TensorView, WIDEST_ACCESS,
    isa::{MxOperands, Operation},
    lds::Boxes,
};

/// All that a [`Design`] depends on.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Class {
    target: Target,
    tiling: Tiling,
    /// The format and the contiguous axis of A and of B.
    operands: [(Format, Axis); 2],
    /// The formats in which A and B are multiplied. `coded` says how each is quantised.
    multiplied: [Format; 2],
    coded: [Option<Coded>; 2],
    are_mx: bool,
    can_copy: bool,
    /// Whether buffer loads can read both operands. `can_load_directly` says the same of direct
    /// loads to LDS.
    has_buffers: bool,
    can_load_directly: bool,
    /// Whether tensor copies can interleave the columns of B for an fp8 output.
    can_interleave: bool,
    row_format: Option<Format>,
    /// 2 if B is gated, or else 1.
    halves: usize,
}

/// The tensors that a pipeline reads, and whether A's rows are grouped or gathered.
#[derive(Clone, Copy)]
pub struct Sources<'a> {
    /// A and B, or A and the first half of a gated B.
    pub operands: [&'a TensorView; 2],
    pub up: Option<&'a TensorView>,
    pub is_grouped: bool,
    pub is_gathered: bool,
    /// See [`PipelineSpec::formats`](super::PipelineSpec::formats).
    pub multiplied: [Format; 2],
    pub coded: [Option<Coded>; 2],
    /// Whether both operands have an e8m0 scale for every 32 elements along K, and neither is reordered.
    pub are_mx: bool,
}

impl Sources<'_> {
    /// Whether `suits` holds for A with each half of B. It is false for a column-major A whose rows
    /// are grouped or gathered, because a vector would then span several of those rows.
    fn all(&self, suits: impl Fn([&TensorView; 2]) -> bool) -> bool {
        let [a, b] = self.operands;
        let is_cut = (self.is_grouped || self.is_gathered) && a.runs_along() == Axis::Rows;
        !is_cut && suits([a, b]) && self.up.is_none_or(|up| suits([a, up]))
    }
}

/// With this interleave of B's columns, each lane accumulates 16 consecutive columns. The epilogue
/// then loads their biases and stores their fp8 codes with an eighth of the instructions.
const INTERLEAVE: usize = 8;

static DESIGNS: Memo<Class, Design> = Memo::new(Design::fastest);

/// Whether a main loop can move A and B in aligned vectors that no edge cuts. The loop sees only
/// whole steps of K, so only an edge of M or N could cut a vector.
pub fn has_whole_vectors(operands: [&TensorView; 2]) -> bool {
    Operand::BOTH
        .into_iter()
        .zip(operands)
        .all(|(operand, tensor)| {
            let along = tensor.runs_along();
            let length = tensor.matrix_lengths()[along.index()];
            tensor.line_alignment(along).is_some()
                && (along == operand.k_axis()
                    || length.is_multiple_of(tensor.format().per_vector()))
        })
}

/// How the stages are filled.
#[derive(Debug, Hash)]
#[allow(
    clippy::large_enum_variant,
    reason = "there is one for each class, and it never moves"
)]
pub enum Path {
    /// Producer waves issue tensor copies. These are the boxes of one piece of each operand.
    Copies([Boxes; 2]),
    /// All the waves copy through windows. These are the distributions of one piece of each operand.
    Windows([Distribution; 2]),
}

/// The product that the hardware computes, and the LDS of its two operands.
#[derive(Debug, Hash)]
pub struct Design {
    pub tiling: Tiling,
    /// Whether the hardware computes the transpose of the result, from the transposes of B and A.
    pub is_swapped: bool,
    pub product: Product,
    pub layouts: [LdsLayout; 2],
    pub is_asynchronous: bool,
    /// The bytes in an element of the left and of the right operand, in global memory.
    pub stored_sizes: [usize; 2],
    /// Whether buffer loads read both operands, so that a step has no branch.
    pub has_buffers: bool,
    /// Whether both operands use AMD's direct loads to LDS, whose waits count instructions.
    pub is_direct: bool,
    pub path: Path,
    /// 2 if B is gated, or else 1.
    pub halves: usize,
    pub pieces: Vec<Piece>,
    /// The quantised operands: each half of the left operand, and then each half of the right one.
    pub scaled: Vec<Scaled>,
    /// The operands' distributions for a scaled MMA, if the product uses one.
    pub mx: Option<MxOperands>,
}

impl Design {
    /// The design for these `sources`. `row_format` is the format of a row-major output, if there
    /// is one.
    pub fn of(
        plan: &Plan,
        tiling: Tiling,
        sources: Sources,
        row_format: Option<Format>,
    ) -> Result<Memoized<Self>, Error> {
        let operands = sources.operands;
        let can_copy = |it: &TensorView| it.line_alignment(it.runs_along()).is_some();
        let has = |operation: Operation| {
            let arch = plan.target().instruction_set();
            arch.is_some_and(|arch| operation.exists_on(arch)) && sources.all(has_whole_vectors)
        };
        let class = Class {
            has_buffers: has(Operation::BufferLoad {
                bytes: WIDEST_ACCESS,
            }),
            can_load_directly: has(Operation::DirectLoad),
            target: *plan.target(),
            tiling,
            operands: operands.map(|it| (it.format(), it.runs_along())),
            multiplied: sources.multiplied,
            coded: sources.coded,
            are_mx: sources.are_mx,
            can_copy: plan.target().has_tensor_copies
                && !sources.is_gathered
                && sources.all(|operands| operands.into_iter().all(can_copy)),
            can_interleave: row_format.is_some_and(|format| format.bytes() == 1)
                && operands[1].descriptor().rank() == 2
                && sources.up.is_none()
                && [operands[1].matrix_lengths()[1], tiling.tile[1] / 2]
                    .iter()
                    .all(|it| it.is_multiple_of(INTERLEAVE * Boxes::PERIOD)),
            row_format,
            halves: 1 + usize::from(sources.up.is_some()),
        };
        DESIGNS.get(&class)
    }

    /// With one row of waves, the design computes the transpose of the result if that allows `wgmma`.
    fn fastest(&class: &Class) -> Result<Self, Error> {
        let swapped = (class.tiling.waves[0] == 1).then(|| Self::new(class, true).ok());
        match swapped.flatten().filter(|it| it.is_asynchronous) {
            Some(design) => Ok(design),
            None => Self::new(class, false),
        }
    }

    fn new(class: Class, is_swapped: bool) -> Result<Self, Error> {
        let Class {
            target,
            tiling,
            mut operands,
            mut multiplied,
            mut coded,
            ..
        } = class;
        let Tiling {
            mut tile,
            mut waves,
            depth,
            ..
        } = tiling;
        if is_swapped {
            operands = [operands[1], operands[0]].map(|(format, along)| (format, along.other()));
            multiplied.reverse();
            coded.reverse();
            tile.reverse();
            waves.reverse();
        }
        let instruction = Product::instruction_for(&target, multiplied);
        let mut product = Product::with_instruction(instruction, tile, waves)?;
        let shapes = [[tile[0], depth], [depth, tile[1]]];
        let [a, b] =
            [0, 1].map(|side| Boxes::new(operands[side].0, shapes[side], operands[side].1));
        let layout = |boxes: Boxes| boxes.layout().as_operand();
        let boxes = a.zip(b).map(<[Boxes; 2]>::from);
        let boxes = boxes.filter(|it| class.can_copy && product.is_asynchronous(&it.map(layout)));
        let mut halves = [1, class.halves];
        halves.rotate_left(is_swapped.into());
        let piece = |side: usize, whole: Boxes| match halves[side] {
            1 => Some(whole),
            _ => gated_box(side, whole),
        };
        let copied = |[a, b]: [Boxes; 2]| Some([piece(0, a)?, piece(1, b)?]);
        let row_format = class
            .row_format
            .filter(|_| !is_swapped && operands[1].1 == Axis::Rows);
        let mx_operands = |product: Product| {
            let product = product.with_depth(depth).ok().filter(|_| class.are_mx)?;
            product.mx_operands(operands.map(|it| it.0))
        };
        let (layouts, path) = match boxes.and_then(|it| Some((it, copied(it)?))) {
            Some(([a, mut b], mut copied)) => {
                if let Some((format, interleaved)) = row_format
                    .filter(|_| class.can_interleave)
                    .zip(b.interleaved(INTERLEAVE))
                {
                    (product, b) = (product.for_direct_store(format)?, interleaved);
                    copied[1] = b;
                }
                ([a, b].map(layout), Path::Copies(copied))
            }
            None => {
                product =
                    row_format.map_or(Ok(product), |format| product.for_direct_store(format))?;
                instruction.check_widening(multiplied)?;
                let mut staging = Staging::unchecked(&target, product, operands, depth)?;
                for side in (0..2).filter(|&side| coded[side].is_some()) {
                    let reader = mx_operands(product).map(|it| it.codes[side]);
                    staging = staging.with_codes(&target, side, operands[side], reader)?;
                }
                let staging = a.map_or(staging, |boxes| staging.with_narrow_a(boxes));
                let copier = |side: usize| {
                    staging.copier_of_half(&target, side, operands[side], halves[side])
                };
                (staging.layouts, Path::Windows([copier(0)?, copier(1)?]))
            }
        };
        let of_side = |side: usize| {
            let piece = match &path {
                Path::Copies(boxes) => boxes[side].shape,
                Path::Windows(copiers) => copiers[side].shape(),
            };
            pieces(side, shapes[side], halves[side], piece)
        };
        let (mut scaled, mx) = (Vec::new(), mx_operands(product));
        for (side, coded) in (0..2).filter_map(|side| Some((side, coded[side]?))) {
            let wanted = product.with_depth(depth)?.operand(Operand::BOTH[side]);
            let mut own = Scaled::new(
                side,
                mx.map_or(wanted, |it| it.blocks[side]),
                halves[side],
                coded,
            )?;
            if let Some(mx) = mx {
                (own.codes, own.stored) = (mx.codes[side], mx.codes[side]);
            }
            scaled.extend(std::iter::repeat_n(own, halves[side]));
        }
        Ok(Design {
            scaled,
            mx,
            tiling,
            is_swapped,
            product,
            layouts,
            is_asynchronous: product.is_asynchronous(&layouts),
            stored_sizes: operands.map(|it| it.0.bytes()),
            has_buffers: class.has_buffers,
            is_direct: class.can_load_directly
                && operands.map(|it| it.0) == layouts.map(|it| it.format()),
            halves: class.halves,
            pieces: [of_side(0), of_side(1)].concat(),
            path,
        })
    }

    /// The distribution of a tile of the result.
    pub fn accumulators(&self) -> Distribution {
        match self.is_swapped {
            true => self.product.accumulators().transposed(),
            false => self.product.accumulators(),
        }
    }

    /// The LDS of one stage.
    pub fn stage_bytes(&self) -> usize {
        self.layouts.iter().map(LdsLayout::bytes).sum()
    }

    /// The bytes that tensor copies bring for one stage.
    pub fn copied_bytes(&self) -> usize {
        match &self.path {
            Path::Copies(boxes) => self.pieces.iter().map(|it| boxes[it.side].bytes()).sum(),
            Path::Windows(_) => 0,
        }
    }

    /// The side that A is on: left (0) or right (1).
    pub fn side_of_a(&self) -> usize {
        self.is_swapped.into()
    }

    /// The layout in which a tensor copy writes `piece`, and its first byte within a stage.
    pub fn copied_to(&self, piece: Piece) -> (LdsLayout, usize) {
        let Path::Copies(boxes) = &self.path else {
            unreachable!("windows copy to a part of the operand's own view");
        };
        let within = self.layouts[piece.side].byte_offset(&piece.to);
        let start =
            piece.side * self.layouts[0].bytes() + within.expect("a piece lies in its operand");
        (boxes[piece.side].layout().as_operand(), start)
    }

    /// The distribution that copies a piece of the left operand (0) or the right one (1) through windows.
    pub fn copier(&self, side: usize) -> Distribution {
        match &self.path {
            Path::Windows(copiers) => copiers[side],
            Path::Copies(_) => unreachable!("tensor copies have no distribution"),
        }
    }
}

/// Everything about a pipeline that is known at compile time. It is kept small, because every
/// launch copies, hashes and compares it several times.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Form {
    pub(super) design: Memoized<Design>,
    /// Whether the stages hold all of a tile's K, so that no stage is refilled.
    pub(super) holds_all: bool,
    /// Whether a partial last step is fetched outside the loop. The loop then needs no masks along K.
    pub(super) has_passes: bool,
    pub(super) is_split: bool,
    pub(super) is_persistent: bool,
    /// Whether the rows of A are in groups or gathered.
    pub(super) chooses_rows: bool,
    /// The workgroups in a cluster.
    pub(super) cluster: usize,
}

impl Form {
    /// Whether a step refills its own stage, after all the waves have read it. That needs a second
    /// barrier. In return, a single stage can prefetch, and two stages can keep two steps of direct
    /// loads in flight.
    pub(super) fn refills_own_stage(&self) -> bool {
        !self.holds_all && self.tiling.stages <= 1 + usize::from(self.is_direct)
    }

    /// The prefetch distance, in steps.
    pub(super) fn lead(&self) -> usize {
        self.tiling.stages - usize::from(!self.holds_all && !self.refills_own_stage())
    }

    /// Whether the waves wait for a step's operands while the previous step's product is still
    /// running. The matrix cores then stay busy during that barrier.
    pub(super) fn looks_ahead(&self) -> bool {
        let has_windows = matches!(self.path, Path::Windows(_));
        has_windows && !self.holds_all && self.is_asynchronous && self.tiling.stages > 2
    }
}

impl Deref for Form {
    type Target = Design;

    fn deref(&self) -> &Design {
        &self.design
    }
}
