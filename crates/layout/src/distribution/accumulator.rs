//! The layouts of matrix instructions' results, and the distribution in which CK Tile's CShuffle
//! reads them back.

use std::{fmt, str::FromStr};

use super::{Axis, Digit, Distribution, Workgroup};
use crate::{Arch, Error, Family, Format};

/// The layout of a matrix instruction's f32 result over one wave.
///
/// ```
/// use wavetile_layout::Accumulator;
///
/// // Four waves, two down and two across, each with one 32 x 32 result.
/// let block = Accumulator::Mfma32x32.block([2, 2], [1, 1])?;
/// assert_eq!((block.shape(), block.registers()), ([64, 64], 16));
/// # Ok::<(), wavetile_layout::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Accumulator {
    /// CDNA's MFMA 32x32.
    Mfma32x32,
    /// CDNA's MFMA 16x16.
    Mfma16x16,
    /// CDNA's MFMA 4x4, with its sixteen blocks side by side.
    Mfma4x64,
    /// CDNA's MFMA 4x4, with its sixteen blocks one above another.
    Mfma64x4,
    /// RDNA 3's WMMA 16x16.
    WmmaRdna3,
    /// The WMMA 16x16 of RDNA 4 and gfx1250.
    WmmaRdna4,
    /// NVIDIA's `mma` m16n8.
    Mma16x8,
}

impl Accumulator {
    /// Every layout.
    pub const ALL: [Accumulator; 7] = [
        Accumulator::Mfma32x32,
        Accumulator::Mfma16x16,
        Accumulator::Mfma4x64,
        Accumulator::Mfma64x4,
        Accumulator::WmmaRdna3,
        Accumulator::WmmaRdna4,
        Accumulator::Mma16x8,
    ];

    /// The layouts of one architecture's own instructions.
    pub fn of(arch: Arch) -> &'static [Accumulator] {
        use Accumulator::*;
        match arch.family() {
            Family::Cdna1 | Family::Cdna2 | Family::Cdna3 | Family::Cdna4 => {
                &[Mfma32x32, Mfma16x16, Mfma4x64, Mfma64x4]
            }
            Family::Rdna2 => &[],
            Family::Rdna3 => &[WmmaRdna3],
            Family::Rdna4 | Family::Gfx125 => &[WmmaRdna4],
            Family::Ampere | Family::Ada | Family::Hopper | Family::Blackwell => &[Mma16x8],
        }
    }

    /// The layout of `arch` that has this name, or this shape, such as `16x16`.
    pub fn find(arch: Arch, text: &str) -> Result<Self, Error> {
        if Self::of(arch).is_empty() {
            return Err(Error::NoAccumulator { arch });
        }
        let own = Self::of(arch).iter().copied();
        let found = own.clone().find(|layout| layout.answers_to(text));
        found.ok_or_else(|| {
            let known = own.map(|layout| format!("{} ({layout})", layout.shape_name()));
            Error::unknown_name("accumulator for this architecture", text, known)
        })
    }

    fn answers_to(self, text: &str) -> bool {
        let [rows, columns] = self.shape();
        [
            self.name(),
            &self.shape_name(),
            &format!("m{rows}n{columns}"),
        ]
        .iter()
        .any(|name| name.eq_ignore_ascii_case(text))
    }

    /// Its unique name.
    pub const fn name(self) -> &'static str {
        match self {
            Accumulator::Mfma32x32 => "mfma-32x32",
            Accumulator::Mfma16x16 => "mfma-16x16",
            Accumulator::Mfma4x64 => "mfma-4x64",
            Accumulator::Mfma64x4 => "mfma-64x4",
            Accumulator::WmmaRdna3 => "wmma-rdna3",
            Accumulator::WmmaRdna4 => "wmma-rdna4",
            Accumulator::Mma16x8 => "mma-16x8",
        }
    }

    fn shape_name(self) -> String {
        let [rows, columns] = self.shape();
        format!("{rows}x{columns}")
    }

    /// The rows and columns of one instruction's result.
    pub fn shape(self) -> [usize; 2] {
        self.wave().shape()
    }

    /// One instruction's result, held by one wave.
    pub fn wave(self) -> Distribution {
        let (rows, columns) = (Digit::rows, Digit::columns);
        let none = rows(1, 1);
        let (registers, lanes) = match self {
            Accumulator::Mfma32x32 => ([rows(4, 1), rows(4, 8)], [columns(32, 1), rows(2, 4)]),
            Accumulator::Mfma16x16 => ([rows(4, 1), none], [columns(16, 1), rows(4, 4)]),
            Accumulator::Mfma4x64 => ([rows(4, 1), none], [columns(64, 1), none]),
            Accumulator::Mfma64x4 => ([rows(4, 1), none], [columns(4, 1), rows(16, 4)]),
            Accumulator::WmmaRdna3 => ([rows(8, 2), none], [columns(16, 1), rows(2, 1)]),
            Accumulator::WmmaRdna4 => ([rows(8, 1), none], [columns(16, 1), rows(2, 8)]),
            Accumulator::Mma16x8 => ([columns(2, 1), rows(2, 8)], [columns(4, 2), rows(8, 1)]),
        };
        Distribution::new(&registers, &lanes, &[]).expect("each row of the table fills its shape")
    }

    /// A workgroup's tile of these accumulators: [`Distribution::arranged`] applied to
    /// [`Accumulator::wave`].
    pub fn block(self, waves: [usize; 2], repeats: [usize; 2]) -> Result<Distribution, Error> {
        self.wave().arranged(waves, repeats)
    }
}

impl fmt::Display for Accumulator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for Accumulator {
    type Err = Error;

    /// Takes a [name](Self::name) or a shape, in any letter case. `16x16` is the MFMA layout; use
    /// [`Accumulator::find`] for a given architecture's.
    fn from_str(text: &str) -> Result<Self, Error> {
        Self::ALL
            .into_iter()
            .find(|layout| layout.answers_to(text))
            .ok_or_else(|| Error::unknown_name("accumulator", text, Self::ALL))
    }
}

impl Distribution {
    /// Tiles a larger shape with this one-wave distribution. `waves` is the number of waves down
    /// and across, and the waves are numbered row by row. That arrangement is then repeated
    /// `repeats` times down and across. A lane's registers hold one repeat after another, row by
    /// row.
    pub fn arranged(&self, waves: [usize; 2], repeats: [usize; 2]) -> Result<Self, Error> {
        let mut covered = self.shape();
        let mut extend = |mut digits: Vec<Digit>, counts: [usize; 2]| {
            for axis in [Axis::Columns, Axis::Rows] {
                let (count, length) = (counts[axis.index()], &mut covered[axis.index()]);
                digits.push(Digit::along(axis, count, *length));
                *length = length.saturating_mul(count);
            }
            digits
        };
        let waves = extend(self.wave_digits(), waves);
        let registers = extend(self.register_digits(), repeats);
        Self::new(&registers, &self.lane_digits(), &waves)
    }

    /// The distribution in which CK Tile's CShuffle epilogue reads a tile of `format` back from
    /// LDS. It is raked, with the widest vectors that leave no lane idle, and each lane's rows are
    /// adjacent.
    pub fn cshuffle(
        workgroup: Workgroup,
        shape: [usize; 2],
        format: Format,
    ) -> Result<Self, Error> {
        let share = shape[0].saturating_mul(shape[1]) / workgroup.threads().max(1);
        let vector = [shape[1], share.max(1), format.per_vector()]
            .into_iter()
            .fold(0, num_integer::gcd);
        let raked = Self::raked(workgroup, shape, vector)?;
        let repeats = raked.register_digits().into_iter();
        let repeats: usize = repeats
            .filter(|digit| digit.axis == Some(Axis::Rows))
            .map(|digit| digit.size)
            .product();
        // In a raked distribution, the repeats down the tile have the largest step. Here they have
        // the smallest.
        let restep = |digits: Vec<Digit>, step: &dyn Fn(usize) -> usize| -> Vec<Digit> {
            let moved = |digit: Digit| match digit.axis {
                Some(Axis::Rows) => Digit::rows(digit.size, step(digit.step)),
                _ => digit,
            };
            digits.into_iter().map(moved).collect()
        };
        Self::new(
            &restep(raked.register_digits(), &|_| 1),
            &restep(raked.lane_digits(), &|step| step * repeats),
            &restep(raked.wave_digits(), &|step| step * repeats),
        )
    }
}
