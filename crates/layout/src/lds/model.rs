//! The bank model: the LDS instructions that a window makes, and their conflicts.

use super::{Banks, Direction, InstructionCost, LdsLayout};
use crate::{
    Axis, Distribution, Error, Extent, Format, WIDEST_ACCESS,
    atom::CopyInstruction,
    descriptor::{Host, Strided},
    distribution::Runs,
};

/// A store or a load of a whole tile in LDS by a window. If the window's distribution is smaller
/// than the tile, the window steps over the whole tile, as it does for a GEMM's operand.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct LdsAccess {
    distribution: Distribution,
    direction: Direction,
    width: Option<u8>,
}

/// The LDS instructions of one [`LdsAccess`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct LdsInstructions {
    /// The bytes that a lane moves in each.
    pub width: usize,
    /// For each instruction of each wave, the byte address of each active lane.
    pub addresses: Vec<Vec<Option<usize>>>,
}

/// What the bank model predicts for one [`LdsAccess`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Conflicts {
    /// The bytes that a lane moves in each instruction.
    pub width: usize,
    /// Each instruction of each wave.
    pub instructions: Vec<InstructionCost>,
    /// Whether the prediction rests on an [assumed](super::BankProperties::assumed) rule, or on the
    /// assumption that a misaligned access costs only the words that it touches.
    pub assumed: bool,
}

impl Conflicts {
    /// The ways of the worst instruction; 1 means no conflict.
    pub fn ways(&self) -> usize {
        let ways = self.instructions.iter().map(|cost| cost.ways);
        ways.max().unwrap_or(1)
    }

    /// The cycles of the whole workgroup.
    pub fn cycles(&self) -> usize {
        self.instructions.iter().map(|cost| cost.cycles).sum()
    }

    /// The cycles that the same instructions would take with no conflict.
    pub fn least_cycles(&self) -> usize {
        self.instructions.iter().map(|cost| cost.least_cycles).sum()
    }
}

impl Banks {
    /// The conflicts of `access` on `layout`.
    pub fn conflicts(self, layout: &LdsLayout, access: &LdsAccess) -> Result<Conflicts, Error> {
        let LdsInstructions { width, addresses } = self.instructions(layout, access)?;
        let rule = self.rule(access.direction, width);
        let misaligned = |address: &usize| !address.is_multiple_of(width);
        let costs = addresses.iter().map(|lanes| rule.cost(width, lanes));
        Ok(Conflicts {
            width,
            instructions: costs.collect(),
            assumed: rule.assumed || addresses.iter().flatten().flatten().any(misaligned),
        })
    }

    /// The instructions that `access` makes on the last two axes of `layout`. For `ldmatrix` and
    /// transposing reads, the addresses are those of the rows that the lanes supply.
    pub fn instructions(
        self,
        layout: &LdsLayout,
        access: &LdsAccess,
    ) -> Result<LdsInstructions, Error> {
        if layout.format().is_packed() {
            let (bytes, axis) = layout.in_pairs()?;
            return self.instructions(&bytes, &access.in_pairs(axis)?);
        }
        let (plain, format) = (access.plain_instructions(layout)?, layout.format());
        let strided = layout.descriptor().in_bytes(format);
        let is_element = |stride| stride == Extent::Static(format.bytes());
        let mut axes = Axis::BOTH.into_iter();
        let axis = axes.find(|&axis| strided.is_contiguous(axis, is_element));
        let Some((copy, rows)) = axis.and_then(|axis| self.copy_for(access, format, axis)) else {
            return Ok(plain);
        };
        let copied = rows.plain_instructions(layout)?;
        Ok(if copied.width == copy.bytes {
            copied
        } else {
            plain
        })
    }

    /// The copy instruction that a window uses for `access`, if LDS is contiguous along `axis` and
    /// aligned for that instruction. It also returns the addresses that the lanes supply.
    pub(super) fn copy_for(
        self,
        access: &LdsAccess,
        format: Format,
        axis: Axis,
    ) -> Option<(CopyInstruction, LdsAccess)> {
        (*access == LdsAccess::load(access.distribution)).then_some(())?;
        let (copy, rows) =
            CopyInstruction::for_load(&self.chip, &access.distribution, format, axis)?;
        Some((copy, LdsAccess::load(rows)))
    }
}

impl LdsAccess {
    /// What `Window::load` does. For `load_transposed`, transpose the distribution.
    pub const fn load(distribution: Distribution) -> Self {
        LdsAccess {
            distribution,
            direction: Direction::Load,
            width: None,
        }
    }

    /// What `Window::store` does.
    pub const fn store(distribution: Distribution) -> Self {
        LdsAccess {
            direction: Direction::Store,
            ..Self::load(distribution)
        }
    }

    /// The same access by code that does not use a window, and that moves `bytes` at a time even if
    /// they are misaligned. The width is still at least one element, and at most a lane's
    /// contiguous bytes.
    pub fn with_width(self, bytes: usize) -> Result<Self, Error> {
        if !bytes.is_power_of_two() || bytes > WIDEST_ACCESS {
            let known = [1, 2, 4, 8, WIDEST_ACCESS];
            let name = bytes.to_string();
            return Err(Error::unknown_name("access width", &name, known));
        }
        Ok(LdsAccess {
            width: Some(bytes as u8),
            ..self
        })
    }

    /// The distribution of the tile in registers.
    pub const fn distribution(&self) -> &Distribution {
        &self.distribution
    }

    /// Whether it loads or stores.
    pub const fn direction(&self) -> Direction {
        self.direction
    }

    /// The same access on the bytes of a 4-bit tile, where each byte holds two neighbours along
    /// `axis`.
    pub(super) fn in_pairs(&self, axis: Axis) -> Result<Self, Error> {
        Ok(LdsAccess {
            distribution: self.distribution.in_pairs(axis)?,
            ..*self
        })
    }

    /// Its instructions if each lane moves its own elements.
    fn plain_instructions(&self, layout: &LdsLayout) -> Result<LdsInstructions, Error> {
        let (size, descriptor) = (layout.format().bytes(), layout.descriptor());
        let strided = descriptor.in_bytes(layout.format());
        let rows = strided.rank() - 2;
        let shape = [rows, rows + 1].map(|axis| {
            let parts = strided.axis(axis).iter();
            parts.map(|part| part.length.get()).product()
        });
        self.check_covers(shape, layout.bytes(), || layout.to_string())?;
        let offset = |strided: &Strided<usize>, position: [usize; 2]| {
            let mut index = vec![0; rows];
            index.extend(position);
            strided.offset(&Host, &index)
        };

        let runs = self.distribution.longest_runs(|axis| {
            strided.is_contiguous(axis, |stride| stride == Extent::Static(size))
        });
        let mut width = self.widest(&runs, size, layout.swizzle().kept_bytes());
        if self.width.is_none() {
            let promised = least_aligned(&strided, layout.alignment());
            let sweep = Sweep::new(self, shape, &runs, runs.length());
            let bits = (0..sweep.instructions())
                .flat_map(|number| (0..sweep.lanes()).map(move |lane| (number, lane)))
                .filter_map(|(number, lane)| sweep.position(number, lane))
                .fold(width, |bits, position| bits | offset(&promised, position));
            width = 1 << bits.trailing_zeros();
        }

        let (sweep, strided) = (
            Sweep::new(self, shape, &runs, width / size),
            strided.map(Extent::get),
        );
        let address = |position| layout.swizzle().apply(offset(&strided, position));
        let lanes = |number| {
            let positions = (0..sweep.lanes()).map(|lane| sweep.position(number, lane));
            positions.map(|position| position.map(address)).collect()
        };
        Ok(LdsInstructions {
            width,
            addresses: (0..sweep.instructions()).map(lanes).collect(),
        })
    }

    /// The width of the access, on `runs` of elements of `size` bytes, in a layout that keeps each
    /// `kept` bytes contiguous.
    pub(super) fn widest(&self, runs: &Runs, size: usize, kept: usize) -> usize {
        let asked = self.width.map_or(WIDEST_ACCESS, usize::from).max(size);
        runs.widest(size, asked.min(kept))
    }

    /// Refuses a tile that no LDS holds, or that whole steps of the window do not cover.
    pub(super) fn check_covers(
        &self,
        shape: [usize; 2],
        bytes: usize,
        layout: impl FnOnce() -> String,
    ) -> Result<(), Error> {
        let (window, most) = (self.distribution.shape(), 1 << super::Swizzle::BITS);
        let reason = if bytes > most {
            format!("takes {bytes} bytes, and the bank model stops at {most}; use a smaller tile")
        } else if (0..2).any(|axis| shape[axis] == 0 || !shape[axis].is_multiple_of(window[axis])) {
            format!("is not a whole number of windows of {window:?}")
        } else {
            return Ok(());
        };
        let layout = layout();
        Err(Error::LdsLayout { layout, reason })
    }
}

/// `strided`, with the worst alignment of its runtime start and strides that the kernel must allow
/// for.
fn least_aligned(strided: &Strided<Extent>, alignment: usize) -> Strided<usize> {
    let promised = |number| match number {
        Extent::Static(value) => value,
        Extent::Runtime(_) => alignment,
    };
    let parts = strided.parts().iter();
    let parts = parts.map(|part| part.with(part.length.get(), promised(part.stride)));
    Strided::new(promised(strided.start), parts)
}

/// The element at which each lane of each instruction starts: the sum of one entry of each list.
pub(super) struct Sweep {
    lanes: Vec<Option<[usize; 2]>>,
    pieces: Vec<[usize; 2]>,
    waves: Vec<[usize; 2]>,
    origins: Vec<[usize; 2]>,
}

impl Sweep {
    /// For `access` over a tile of `shape`, moving `elements` of a run at a time.
    pub fn new(access: &LdsAccess, shape: [usize; 2], runs: &Runs, elements: usize) -> Self {
        let held = &access.distribution;
        let (workgroup, window) = (held.workgroup(), held.shape());
        let active = |wave, lane| access.direction == Direction::Load || held.stores(wave, lane);
        let steps = |axis: Axis| (0..shape[axis.index()]).step_by(window[axis.index()]);
        let pieces = runs.registers.iter();
        Sweep {
            lanes: (0..workgroup.wave_size)
                .map(|lane| active(0, lane).then(|| held.position(0, lane, 0)))
                .collect(),
            pieces: pieces
                .flat_map(|run| run.iter().step_by(elements))
                .map(|&register| held.position(0, 0, register))
                .collect(),
            waves: (0..workgroup.waves)
                .filter(|&wave| active(wave, 0))
                .map(|wave| held.position(wave, 0, 0))
                .collect(),
            origins: steps(Axis::Rows)
                .flat_map(|row| steps(Axis::Columns).map(move |column| [row, column]))
                .collect(),
        }
    }

    pub fn lanes(&self) -> usize {
        self.lanes.len()
    }

    pub fn instructions(&self) -> usize {
        self.pieces.len() * self.waves.len() * self.origins.len()
    }

    /// The row and column for one lane of instruction `number`, if the lane is active.
    pub fn position(&self, mut number: usize, lane: usize) -> Option<[usize; 2]> {
        let mut sum = self.lanes[lane]?;
        for list in [&self.pieces, &self.waves, &self.origins] {
            let [row, column] = list[number % list.len()];
            sum = [sum[0] + row, sum[1] + column];
            number /= list.len();
        }
        Some(sum)
    }
}
