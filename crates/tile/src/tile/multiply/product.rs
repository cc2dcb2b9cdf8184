//! A product on the host: which lane holds which element of A, B and the accumulators.
//!
//! A wave repeats one instruction along M, N and K. A product is free to number each of those axes
//! in any order, as long as the two matrices that share the axis agree. It uses that freedom to
//! *gather*: a lane's elements from several instructions become neighbours in the tile. Here four
//! lanes hold two elements of K in each of two instructions:
//!
//! ```text
//! the hardware's order   L0 L0 L1 L1 L2 L2 L3 L3 | L0 L0 L1 L1 L2 L2 L3 L3
//! gathered by 2          L0 L0 L0 L0 L1 L1 L1 L1   L2 L2 L2 L2 L3 L3 L3 L3
//! ```

use num_integer::gcd;

use crate::{
    Axis, Digit, Distribution, Error, Format, Layout, Mode, Operand, Route, Target, WIDEST_ACCESS,
    isa::{MatrixInstruction, MatrixProperties},
};
use wavetile_layout::atom::{CopyInstruction, CopyKind};

/// How a workgroup multiplies an M x K tile by a K x N tile, for
/// [`Tile::multiply_accumulate`](crate::Tile::multiply_accumulate).
///
/// Each wave repeats a matrix instruction over its share of the result. A product multiplies
/// operands of any K that is a multiple of the instruction's. Its own [depth](Self::depth) is only
/// the K of [`a`](Self::a) and [`b`](Self::b).
///
/// Where the operands' K allows it, a product takes a [deeper](MatrixInstruction::for_depth)
/// instruction in place of several of its own. On gfx950, fp8 runs twice as fast if K is a multiple of 128.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Product {
    pub(super) tiling: Tiling,
    depth: usize,
    operands: [Distribution; 2],
    accumulators: Distribution,
}

/// All that a product is, whatever its depth.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Tiling {
    /// In the formats of the product's own A and B.
    pub instruction: MatrixInstruction,
    /// Whether the instruction computes the transpose, from the transposes of B and A.
    pub swapped: bool,
    pub waves: [usize; 2],
    /// M and N.
    pub shape: [usize; 2],
    /// How many of a lane's runs of accumulators become one, along M and along N.
    pub gathered: [usize; 2],
}

pub(super) fn refuse<T>(reason: String) -> Result<T, Error> {
    Err(Error::Product { reason })
}

impl Product {
    /// The instruction that [`Product::new`] takes for these formats of A and B.
    pub fn instruction_for(target: &Target, formats: [Format; 2]) -> MatrixInstruction {
        let widened = |wide| {
            let formats = formats.map(|format| match format.fp8_family() {
                None if format != Format::E2m1 => format,
                _ => wide,
            });
            MatrixInstruction::for_target(target, formats)
        };
        // Both hold every fp8 and e2m1 value, but only in bf16 are all of them normal.
        MatrixInstruction::for_target(target, formats)
            .or_else(|| widened(Format::Bf16))
            .or_else(|| widened(Format::F16))
            .filter(|instruction| instruction.check_widening(formats).is_ok())
            .unwrap_or_else(|| MatrixInstruction::portable(target, formats))
    }

    /// With an instruction of the caller's choice, for a result of `shape`. Its depth is the least
    /// at which a lane reads its operands 16 bytes at a time, and the deepest instruction fits.
    pub fn with_instruction(
        instruction: MatrixInstruction,
        shape: [usize; 2],
        waves: [usize; 2],
    ) -> Result<Self, Error> {
        instruction.check_widening(instruction.formats)?;
        let tiling = Tiling {
            instruction,
            swapped: false,
            waves,
            shape,
            gathered: [1; 2],
        };
        tiling.product(tiling.usual_depth())
    }

    /// The same product, with [`a`](Self::a) and [`b`](Self::b) for a K of `depth`.
    pub fn with_depth(&self, depth: usize) -> Result<Self, Error> {
        self.tiling.product(depth)
    }

    /// The same product with B's columns assigned so that each lane sums 16 bytes of neighbours in
    /// an `output` row, if a wave is wide enough and N is a power of two. The epilogue then needs no LDS for it.
    ///
    /// It is free when B runs along K in LDS, and slows B's loads otherwise.
    pub fn for_direct_store(&self, output: Format) -> Result<Self, Error> {
        let run = WIDEST_ACCESS / output.bytes();
        let tiling = self.tiling.with_run(Axis::Columns, run);
        let gathered = tiling.product(self.depth)?;
        let is_wide = gathered.accumulators.runs(Axis::Columns)[0].len() >= run;
        // `wgmma` can read gathered columns only if they are a power of two.
        let suits = is_wide && self.tiling.shape[1].is_power_of_two();
        Ok(if suits { gathered } else { *self })
    }

    /// This product and `next`, arranged so that the accumulators of this one are `operand` of
    /// `next` at the least cost. The depth of `next` becomes the N of this one for A, and its M for B.
    ///
    /// For A, give both products the waves `[n, 1]`, so that each wave holds whole rows. For B,
    /// give both `[1, n]`. The accumulators then stay in their lanes on every chip with matrix
    /// instructions but gfx1100, where pairs of lanes swap them. Values for each row (for B, each
    /// column) of the two results have the same distribution, as attention's softmax needs.
    pub fn chain(&self, next: &Product, operand: Operand) -> Result<[Product; 2], Error> {
        let (k, shape) = (operand.k_axis(), self.tiling.shape);
        let (shared, [own, other]) = (k.other(), [self, next].map(|it| it.accumulators));
        if (shape[shared.index()], own.workgroup())
            != (next.tiling.shape[shared.index()], other.workgroup())
        {
            return refuse(format!(
                "a result of {shape:?} in {} waves cannot be operand {operand:?} of one of {:?} in \
                 {} waves; give both products the same {shared} and waves",
                own.workgroup().waves,
                next.tiling.shape,
                other.workgroup().waves
            ));
        }
        let independent = [*self, next.with_depth(shape[k.index()])?];
        let arranged = |swapped: [bool; 2]| {
            let [first, second] = [0, 1].map(|number| Tiling {
                swapped: swapped[number],
                ..independent[number].tiling
            });
            let second = second.product(shape[k.index()]).ok()?;
            let wanted = second.operand(operand);
            // A lane that needs all of K gets it from other lanes, in whole words.
            let run = match Spread::of(wanted, k) {
                Spread { lanes: 1, .. } => WIDEST_ACCESS / second.format(operand).bytes(),
                Spread { run, .. } => run,
            };
            let first = first.with_run(k, run).product(self.depth).ok()?;
            let route = first.accumulators.route_to(&wanted).ok()?;
            let reduced = first.accumulators.reduced(k);
            let mismatches = [wanted, second.accumulators].map(|it| it.reduced(k) != reduced);
            (route != Route::Lds)
                .then_some(((route.max(Route::Registers), mismatches), [first, second]))
        };
        let choices = [[false, false], [true, true], [true, false], [false, true]];
        let best = choices
            .into_iter()
            .filter_map(arranged)
            .min_by_key(|it| it.0);
        Ok(best.map_or(independent, |(_, products)| products))
    }

    /// Its instruction, whose K divides that of the operands. For operands with a K of `k`, it
    /// repeats `instruction().for_depth(k)`. Operands in other formats are converted.
    pub fn instruction(&self) -> MatrixInstruction {
        self.tiling.instruction
    }

    /// The K of [`a`](Self::a) and [`b`](Self::b).
    pub fn depth(&self) -> usize {
        self.depth
    }

    /// The distribution in which the M x K tile of A needs no move.
    pub fn a(&self) -> Distribution {
        self.operand(Operand::A)
    }

    /// The distribution in which the K x N tile of B needs no move.
    pub fn b(&self) -> Distribution {
        self.operand(Operand::B)
    }

    /// [`a`](Self::a) or [`b`](Self::b).
    pub fn operand(&self, operand: Operand) -> Distribution {
        self.operands[operand.index()]
    }

    /// The distribution of the M x N accumulators.
    pub fn accumulators(&self) -> Distribution {
        self.accumulators
    }

    pub(super) fn format(&self, operand: Operand) -> Format {
        self.tiling.instruction.formats[operand.index()]
    }
}

/// How one wave holds an axis: each lane has a `run` of neighbours, and `lanes` runs lie side by side.
#[derive(Clone, Copy)]
struct Spread {
    run: usize,
    lanes: usize,
}

impl Spread {
    fn of(held: Distribution, axis: Axis) -> Self {
        let digits = held.lane_digits().into_iter();
        let along = digits.filter(|digit| digit.axis == Some(axis));
        Spread {
            run: held.runs(axis)[0].len(),
            lanes: along.map(|digit| digit.size).product(),
        }
    }

    /// The length that one run of every lane covers.
    fn span(self) -> usize {
        self.run * self.lanes
    }

    /// From the hardware's coordinate to the tile's, along an `axis` of `length`.
    fn gathering(self, gathered: usize, length: usize, axis: Axis) -> Vec<Mode> {
        let (Spread { run, lanes }, span) = (self, self.span() * gathered);
        let modes = [
            (run, 1),
            (lanes, run * gathered),
            (gathered, run),
            (length / span, span),
        ];
        Vec::from(modes.map(|(size, step)| Mode::new(size, step, axis.index())))
    }
}

impl Tiling {
    /// The instruction as the hardware is given it.
    pub fn issued(&self) -> MatrixInstruction {
        match self.swapped {
            true => self.instruction.with_swapped_formats(),
            false => self.instruction,
        }
    }

    /// How one wave holds A, B and the accumulators of one instruction.
    pub fn atom(&self) -> [Distribution; 3] {
        let issued = self.issued();
        let [a, b, sums] = [
            issued.a_layout(),
            issued.b_layout(),
            issued.accumulator_layout(),
        ];
        match self.swapped {
            true => [b, a, sums].map(|layout| layout.transposed()),
            false => [a, b, sums],
        }
    }

    /// The instructions that a wave repeats along M and along N.
    pub fn repeats(&self) -> [usize; 2] {
        let one = self.atom()[2].shape();
        [0, 1].map(|axis| self.shape[axis] / self.waves[axis] / one[axis])
    }

    /// With runs of accumulators along `axis` that are as near to `run` long as a wave allows.
    fn with_run(mut self, axis: Axis, run: usize) -> Self {
        let spread = Spread::of(self.atom()[2], axis);
        let runs = self.shape[axis.index()] / self.waves[axis.index()] / spread.span();
        self.gathered[axis.index()] = gcd((run / spread.run).max(1), runs);
        self
    }

    /// How one instruction holds K, and how many of a lane's runs it would best gather.
    fn along_k(&self) -> (Spread, usize) {
        let MatrixProperties {
            arch,
            shape,
            formats,
            ..
        } = *self.instruction;
        let spread = Spread::of(self.atom()[0], Axis::Columns);
        // A matrix load delivers the hardware's own order. Plain loads want long runs.
        let load = CopyKind::LoadMatrices { transposed: false };
        if arch.is_some_and(|arch| CopyInstruction::find(arch, load).is_some()) {
            return (spread, 1);
        }
        let vector = WIDEST_ACCESS / formats[0].bytes().min(formats[1].bytes());
        (spread, vector.max(shape[2] / spread.lanes) / spread.run)
    }

    fn usual_depth(&self) -> usize {
        let (spread, gathered) = self.along_k();
        (self.instruction.greatest_depth()).max(spread.span() * gathered)
    }

    fn check_depth(&self, depth: usize) -> Result<(), Error> {
        let (instruction, least) = (self.instruction, self.instruction.shape[2]);
        if depth == 0 || !depth.is_multiple_of(least) {
            return refuse(format!(
                "K must be a multiple of {least} for {instruction}, but is {depth}; load operands \
                 with a K of {}, since a window gives zeros beyond the edge of its view",
                depth
                    .max(1)
                    .checked_next_multiple_of(least)
                    .unwrap_or(least)
            ));
        }
        Ok(())
    }

    /// The thinnest product that takes K in the same order as one of `depth` does.
    pub fn slice_of(&self, depth: usize) -> Result<Product, Error> {
        self.check_depth(depth)?;
        self.product(gcd(depth, self.usual_depth()))
    }

    /// From the hardware's coordinate to the tile's, along M or N.
    pub fn order(&self, axis: Axis) -> Vec<Mode> {
        let (gathered, length) = (self.gathered[axis.index()], self.shape[axis.index()]);
        Spread::of(self.atom()[2], axis).gathering(gathered, length, axis)
    }

    pub fn product(self, depth: usize) -> Result<Product, Error> {
        let Tiling { waves, shape, .. } = self;
        let [a, b, sums] = self.atom();
        let ([m, n], instruction) = (sums.shape(), self.instruction);
        let least = [m.saturating_mul(waves[0]), n.saturating_mul(waves[1])];
        if (0..2).any(|axis| shape[axis] == 0 || !shape[axis].is_multiple_of(least[axis])) {
            return refuse(format!(
                "{waves:?} waves of {instruction} need a tile that is a multiple of {least:?}, not {shape:?}"
            ));
        }
        self.check_depth(depth)?;

        let [rows, columns] = self.repeats();
        let (along_m, along_n) = (Digit::rows(rows, least[0]), Digit::columns(columns, n));
        let [down, across] = Axis::BOTH.map(|axis| (Some(axis), waves[axis.index()]));
        let sums = (sums.repeated(along_n)?.across_waves([across, down])?).repeated(along_m)?;

        let (spread, gathered) = self.along_k();
        let k_order = |axis| spread.gathering(gcd(gathered, depth / spread.span()), depth, axis);
        Ok(Product {
            tiling: self,
            depth,
            operands: [
                self.operand(Operand::A, a, depth, k_order(Axis::Columns))?,
                self.operand(Operand::B, b, depth, k_order(Axis::Rows))?,
            ],
            accumulators: ordered(sums, Axis::BOTH.map(|axis| self.order(axis)))?,
        })
    }

    /// An `operand` with a K of `depth`, of which one instruction takes an `atom`. Registers count
    /// that instruction's elements, then its repeats along K, and then those along M or N.
    pub fn operand(
        &self,
        operand: Operand,
        atom: Distribution,
        depth: usize,
        k_order: Vec<Mode>,
    ) -> Result<Distribution, Error> {
        let (waves, [rows, columns]) = (self.waves, self.repeats());
        let [down, across] = Axis::BOTH.map(|axis| (Some(axis), waves[axis.index()]));
        match (operand, atom.shape()) {
            (Operand::A, [m, k]) => {
                let held = (atom.repeated(Digit::columns(depth / k, k))?)
                    .across_waves([(None, waves[1]), down])?
                    .repeated(Digit::rows(rows, m * waves[0]))?;
                ordered(held, [self.order(Axis::Rows), k_order])
            }
            (Operand::B, [k, n]) => {
                let held = (atom.repeated(Digit::rows(depth / k, k))?)
                    .repeated(Digit::columns(columns, n))?
                    .across_waves([across, (None, waves[0])])?;
                ordered(held, [k_order, self.order(Axis::Columns)])
            }
        }
    }
}

/// `held`, with each axis numbered in another `order`.
fn ordered(held: Distribution, order: [Vec<Mode>; 2]) -> Result<Distribution, Error> {
    Distribution::from_layout(&held.layout().then(&Layout::new(order)?)?)
}
