//! The product of two tiles on the matrix cores: who holds which operand, and the multiplication.

use crate::{
    Axis, Digit, Distribution, Error, Format, Target, WIDEST_ACCESS, isa::MatrixInstruction,
};

/// How a workgroup multiplies an M x K tile by a K x N tile, for
/// [`Tile::multiply_accumulate`](crate::Tile::multiply_accumulate).
///
/// Each wave repeats a matrix instruction over its share of the result. K is a
/// thin [slice](Self::depth), which a main loop steps through.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Product {
    pub(crate) instruction: MatrixInstruction,
    pub(crate) waves: [usize; 2],
    /// How often a wave repeats the instruction along M, N and K.
    pub(crate) repeats: [usize; 3],
    /// How many of the repeats along N interleave their columns.
    pub(crate) gathered: usize,
    pub(crate) a: Distribution,
    pub(crate) b: Distribution,
    pub(crate) accumulators: Distribution,
}

impl Product {
    /// The instruction that [`Product::new`] takes for these formats of A and B.
    pub fn instruction_for(target: &Target, formats: [Format; 2]) -> MatrixInstruction {
        // Both hold every fp8 value, but only in bf16 are all of them normal.
        let wide = if formats.contains(&Format::F16) {
            Format::F16
        } else {
            Format::Bf16
        };
        let widened = formats.map(|format| format.fp8_family().map_or(format, |_| wide));
        MatrixInstruction::for_target(target, formats)
            .or_else(|| MatrixInstruction::for_target(target, widened))
            .filter(|instruction| instruction.check_widening(formats).is_ok())
            .unwrap_or_else(|| MatrixInstruction::portable(target, formats))
    }

    /// With an instruction of the caller's choice, for a result of `shape`.
    pub fn with_instruction(
        instruction: MatrixInstruction,
        shape: [usize; 2],
        waves: [usize; 2],
    ) -> Result<Self, Error> {
        let least = [0, 1].map(|axis| instruction.shape[axis].saturating_mul(waves[axis]));
        if (0..2).any(|axis| shape[axis] == 0 || !shape[axis].is_multiple_of(least[axis])) {
            return Err(Error::Product {
                reason: format!(
                    "{waves:?} waves of {instruction} need a tile that is a multiple of {least:?}, not {shape:?}"
                ),
            });
        }
        // A sum may take K in any order. Where a lane holds one short run, several instructions
        // share a longer one, so that LDS is read 16 bytes at a time.
        let narrowest = instruction.formats[0]
            .bytes()
            .min(instruction.formats[1].bytes());
        let (a, depth) = (instruction.a_layout(), instruction.shape[2]);
        let along_k = match a.runs(Axis::Columns)[0].len() {
            run if run == a.registers() || run == depth => (WIDEST_ACCESS / narrowest / run).max(1),
            _ => 1,
        };
        Self::build(
            instruction,
            waves,
            [shape[0] / least[0], shape[1] / least[1], along_k],
            1,
        )
    }

    /// The same product with B's columns dealt out so that each lane sums 16 bytes of neighbours
    /// in an `output` row, if a wave is wide enough. The epilogue then needs no LDS for it.
    ///
    /// It is free when B runs along K in LDS, and slows B's loads otherwise.
    pub fn for_direct_store(&self, output: Format) -> Result<Self, Error> {
        let run = self.instruction.accumulator_layout().runs(Axis::Columns)[0].len();
        match WIDEST_ACCESS / output.bytes() / run {
            gathered if self.repeats[1].is_multiple_of(gathered) => {
                Self::build(self.instruction, self.waves, self.repeats, gathered)
            }
            _ => Ok(*self),
        }
    }

    fn build(
        instruction: MatrixInstruction,
        waves: [usize; 2],
        repeats: [usize; 3],
        gathered: usize,
    ) -> Result<Self, Error> {
        let [m, n, _] = instruction.shape;
        let (a, b, sums) = (
            instruction.a_layout(),
            instruction.b_layout(),
            instruction.accumulator_layout(),
        );
        let [k_run, n_run] = [a, sums].map(|layout| layout.runs(Axis::Columns)[0].len());
        let along_m = Digit::rows(repeats[0], m * waves[0]);
        let along_n = |layout: Distribution| {
            layout
                .repeated(Digit::columns(gathered, n_run))?
                .repeated(Digit::columns(repeats[1] / gathered, n * gathered))
        };
        let a = a.repeated(Digit::columns(repeats[2], k_run))?;
        let b = along_n(b.repeated(Digit::rows(repeats[2], k_run))?)?;
        let sums = along_n(sums)?;
        let [down, across] = [
            (Some(Axis::Rows), waves[0]),
            (Some(Axis::Columns), waves[1]),
        ];
        Ok(Product {
            instruction,
            waves,
            repeats,
            gathered,
            a: a.across_waves([(None, waves[1]), down])?
                .repeated(along_m)?,
            b: b.across_waves([across, (None, waves[0])])?,
            accumulators: sums.across_waves([across, down])?.repeated(along_m)?,
        })
    }

    /// The instruction that it repeats. Operands in other formats than its own are converted.
    pub fn instruction(&self) -> MatrixInstruction {
        self.instruction
    }

    /// The K of one multiplication.
    pub fn depth(&self) -> usize {
        self.instruction.shape[2] * self.repeats[2]
    }

    /// Who holds the M x K tile of A.
    pub fn a(&self) -> Distribution {
        self.a
    }

    /// Who holds the K x N tile of B.
    pub fn b(&self) -> Distribution {
        self.b
    }

    /// Who holds the M x N accumulators.
    pub fn accumulators(&self) -> Distribution {
        self.accumulators
    }
}
