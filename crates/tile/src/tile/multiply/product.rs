//! A product on the host: which lane holds which element of A, B and the accumulators.
//!
//! A wave repeats one instruction along M, N and K. A product may permute each of those axes, as
//! long as the two matrices that share the axis use the same permutation. It chooses permutations
//! that *gather* a lane's elements: the elements from several instructions become consecutive in
//! the tile. Here four lanes hold two elements of K in each of two instructions:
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
/// operands of any K that is a multiple of the instruction's K. The product's own
/// [depth](Self::depth) sets only the K of [`a`](Self::a) and [`b`](Self::b).
///
/// If the operands' K allows it, a product replaces several of its instructions by one
/// [with a larger K](MatrixInstruction::for_depth). On gfx950, fp8 runs twice as fast if K is a
/// multiple of 128.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Product {
    pub(super) tiling: Tiling,
    depth: usize,
    operands: [Distribution; 2],
    accumulators: Distribution,
}

/// The part of a product that does not depend on its depth.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Tiling {
    /// In the formats of the product's own A and B.
    pub instruction: MatrixInstruction,
    /// Whether the instruction computes the transpose, from the transposes of B and A.
    pub swapped: bool,
    pub waves: [usize; 2],
    /// M and N.
    pub shape: [usize; 2],
    /// How many of a lane's runs of accumulators are gathered into one longer run, along M and
    /// along N.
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
        // f16 and bf16 both hold every fp8 and e2m1 value, but only in bf16 are all of those values
        // normal.
        MatrixInstruction::for_target(target, formats)
            .or_else(|| widened(Format::Bf16))
            .or_else(|| widened(Format::F16))
            .filter(|instruction| instruction.check_widening(formats).is_ok())
            .unwrap_or_else(|| MatrixInstruction::portable(target, formats))
    }

    /// A product that repeats `instruction`, for a result of `shape`. Its depth is the smallest K
    /// at which each lane reads its operands 16 bytes at a time, and the instruction's variant with
    /// the largest K fits.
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

    /// The same product, with B's columns permuted so that each lane's accumulators cover 16
    /// consecutive bytes of a row in the format `output`. The epilogue can then store them without
    /// LDS. The permutation is applied only if each wave's part of the tile is wide enough and N is
    /// a power of two.
    ///
    /// The permutation costs nothing if B is contiguous along K in LDS. Otherwise it slows the
    /// loads of B.
    pub fn for_direct_store(&self, output: Format) -> Result<Self, Error> {
        let run = WIDEST_ACCESS / output.bytes();
        let tiling = self.tiling.with_run(Axis::Columns, run);
        let gathered = tiling.product(self.depth)?;
        let is_wide = gathered.accumulators.runs(Axis::Columns)[0].len() >= run;
        // `wgmma` can read gathered columns only if N is a power of two.
        let suits = is_wide && self.tiling.shape[1].is_power_of_two();
        Ok(if suits { gathered } else { *self })
    }

    /// Rearranges this product and `next`, so that this product's accumulators can be `operand` of
    /// `next` with the least data movement. The depth of `next` becomes this product's N for
    /// operand A, or its M for operand B.
    ///
    /// For A, give both products the waves `[n, 1]`, so that each wave holds whole rows. For B,
    /// give both `[1, n]`. The accumulators then stay in their lanes on every chip with matrix
    /// instructions except gfx1100, where pairs of lanes swap them.
    ///
    /// For A, the per-row values of the two results have the same distribution, as attention's
    /// softmax needs. For B, the per-column values do.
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

    /// The product's instruction, whose K divides the operands' K. For operands with a K of `k`,
    /// the product repeats `instruction().for_depth(k)`. Operands in other formats than the
    /// instruction's are converted.
    pub fn instruction(&self) -> MatrixInstruction {
        self.tiling.instruction
    }

    /// The K of [`a`](Self::a) and [`b`](Self::b).
    pub fn depth(&self) -> usize {
        self.depth
    }

    /// The distribution in which the product uses the M x K tile of A without redistributing it.
    pub fn a(&self) -> Distribution {
        self.operand(Operand::A)
    }

    /// The distribution in which the product uses the K x N tile of B without redistributing it.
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

/// How one wave holds an axis: each lane has a `run` of consecutive elements, and `lanes` runs lie
/// side by side.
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

    /// Maps the hardware's coordinate to the tile's, along an `axis` of `length`.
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
    /// The instruction that is issued, with its operands swapped if necessary.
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

    /// Gathers each lane's accumulators along `axis` into runs whose length is as close to `run` as
    /// a wave allows.
    fn with_run(mut self, axis: Axis, run: usize) -> Self {
        let spread = Spread::of(self.atom()[2], axis);
        let runs = self.shape[axis.index()] / self.waves[axis.index()] / spread.span();
        self.gathered[axis.index()] = gcd((run / spread.run).max(1), runs);
        self
    }

    /// How one instruction distributes K, and the best number of a lane's runs to gather.
    fn along_k(&self) -> (Spread, usize) {
        let MatrixProperties {
            arch,
            shape,
            formats,
            ..
        } = *self.instruction;
        let spread = Spread::of(self.atom()[0], Axis::Columns);
        // `ldmatrix` delivers the hardware's own order. Plain loads are faster with long runs.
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

    /// The product with the smallest depth that orders K as a product of `depth` does.
    pub fn slice_of(&self, depth: usize) -> Result<Product, Error> {
        self.check_depth(depth)?;
        self.product(gcd(depth, self.usual_depth()))
    }

    /// Maps the hardware's coordinate to the tile's, along M or N.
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

    /// The distribution of an `operand` with a K of `depth`. `atom` is the operand's distribution
    /// in one instruction. The registers count one instruction's elements first, then the repeats
    /// along K, and then the repeats along M or N.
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
