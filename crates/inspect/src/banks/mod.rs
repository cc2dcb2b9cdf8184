//! Compares plain, padded and solved LDS layouts under the bank model.

mod picture;

use serde::Serialize;
use wavetile::{
    Accumulator, Arch, Banks, Distribution, Error, Format, LdsAccess, LdsLayout, lds::Conflicts,
};

/// Three layouts of one tile, for one writer and one reader.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Comparison {
    /// Row-major with no gaps.
    pub plain: Candidate,
    /// The best padding of each row, with no swizzle.
    pub padded: Candidate,
    /// The solver's choice.
    pub solved: Candidate,
    #[serde(skip)]
    arch: Arch,
    #[serde(skip)]
    accesses: [LdsAccess; 2],
}

/// One layout and its costs.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Candidate {
    /// The layout itself.
    #[serde(skip)]
    pub layout: LdsLayout,
    /// The tile's rows and columns.
    pub shape: [usize; 2],
    /// The LDS that it takes.
    pub bytes: usize,
    /// The byte offset `x` of an element, before any swizzle.
    pub index: String,
    /// The swizzle of `x`, as C would spell it.
    pub swizzle: String,
    /// The swizzle's terms. Each costs at most an AND, a shift and an XOR.
    pub index_terms: usize,
    /// The cost of the writer's stores.
    pub store: Cost,
    /// The cost of the reader's loads.
    pub load: Cost,
    /// The byte offset of each element, in row-major order.
    pub offsets: Vec<usize>,
}

/// The totals of [`Conflicts`], for the whole workgroup.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Cost {
    /// The bytes that a lane moves in each instruction.
    pub width: usize,
    /// The instructions of all waves.
    pub instructions: usize,
    /// The conflict degree of the worst instruction, such as 4 for a 4-way conflict. 1 means no
    /// conflict.
    pub ways: usize,
    /// The cycles that all the instructions take.
    pub cycles: usize,
    /// The cycles that they would take with no conflict.
    pub least_cycles: usize,
    /// Whether this rests on an assumption about the banks.
    pub assumed: bool,
}

impl From<Conflicts> for Cost {
    fn from(conflicts: Conflicts) -> Self {
        Cost {
            width: conflicts.width,
            instructions: conflicts.instructions.len(),
            ways: conflicts.ways(),
            cycles: conflicts.cycles(),
            least_cycles: conflicts.least_cycles(),
            assumed: conflicts.assumed,
        }
    }
}

impl Comparison {
    /// Compares the layouts for a tile of `format` that `store` writes and `load` reads.
    pub fn new(
        arch: Arch,
        format: Format,
        store: LdsAccess,
        load: LdsAccess,
    ) -> Result<Self, Error> {
        let (banks, accesses) = (Banks::of(arch), [store, load]);
        let solved = banks.solve(format, &accesses)?;
        let shape = [0, 1].map(|axis| solved.descriptor().length(axis));
        let candidate = |layout: LdsLayout| {
            let (descriptor, swizzle) = (layout.descriptor(), layout.swizzle());
            let [row, column] =
                [0, 1].map(|axis| descriptor.stride(axis).unwrap_or(0) * format.bytes());
            let offsets = descriptor.offsets();
            Ok::<_, Error>(Candidate {
                layout,
                shape,
                bytes: layout.bytes(),
                index: format!("{row} * row + {column} * column"),
                swizzle: swizzle.to_string(),
                index_terms: swizzle.terms().len(),
                store: banks.conflicts(&layout, &store)?.into(),
                load: banks.conflicts(&layout, &load)?.into(),
                offsets: offsets
                    .map(|offset| swizzle.apply(offset * format.bytes()))
                    .collect(),
            })
        };
        Ok(Comparison {
            plain: candidate(LdsLayout::plain(format, shape)?)?,
            padded: candidate(banks.best_padded(format, &accesses)?)?,
            solved: candidate(solved)?,
            arch,
            accesses,
        })
    }

    /// Compares the layouts for a CShuffle epilogue. A [block](Accumulator::block) of accumulators
    /// is stored one element at a time, and read back as [`Distribution::cshuffle`].
    pub fn cshuffle(
        arch: Arch,
        format: Format,
        accumulator: Accumulator,
        waves: [usize; 2],
        repeats: [usize; 2],
    ) -> Result<Self, Error> {
        let writer = accumulator.block(waves, repeats)?;
        let (workgroup, limit) = (writer.workgroup(), arch.info().lds_per_workgroup);
        if workgroup.threads() > MOST_THREADS {
            return Err(Error::Workgroup {
                waves: workgroup.waves,
                wave_size: workgroup.wave_size,
                limit: MOST_THREADS,
            });
        }
        let bytes = LdsLayout::plain(format, writer.shape())?.bytes();
        if bytes > limit {
            return Err(Error::TooMuchLds {
                taken: 0,
                more: bytes,
                total: bytes,
                limit,
            });
        }
        let reader = Distribution::cshuffle(workgroup, writer.shape(), format)?;
        let store = LdsAccess::store(writer).with_width(format.bytes())?;
        Self::new(arch, format, store, LdsAccess::load(reader))
    }

    /// Each candidate with its name.
    pub fn candidates(&self) -> [(&'static str, &Candidate); 3] {
        [
            ("plain", &self.plain),
            ("padded", &self.padded),
            ("solved", &self.solved),
        ]
    }

    /// Whether any of its costs rests on an assumption.
    pub fn assumed(&self) -> bool {
        let mut candidates = self.candidates().into_iter();
        candidates.any(|(_, one)| one.store.assumed || one.load.assumed)
    }
}

/// The largest workgroup of every architecture in the table.
const MOST_THREADS: usize = 1024;

impl Candidate {
    /// Its whole offset function, such as `x ^ (x & 0x100) >> 3, for x = 64 * row + 2 * column`.
    pub fn formula(&self) -> String {
        match self.index_terms {
            0 => self.index.clone(),
            _ => format!("{}, for x = {}", self.swizzle, self.index),
        }
    }
}

impl Cost {
    /// A short summary, such as `4-way`. `none?` means no conflict under an assumed bank rule.
    pub fn verdict(&self) -> String {
        let mark = if self.assumed { "?" } else { "" };
        match self.ways {
            1 => format!("none{mark}"),
            ways => format!("{ways}-way{mark}"),
        }
    }
}
