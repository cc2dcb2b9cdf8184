//! The table of copy instructions, and whether one of them can deliver a distribution.

use super::table::NVIDIA;
use num_integer::gcd;

use crate::{Arch, Axis, Chip, Distribution, Error, Family, Format, Layout, Mode, WIDEST_ACCESS};

/// What a [`CopyInstruction`] does.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum CopyKind {
    /// `ldmatrix.x4`: four 8 x 8 matrices of 16-bit elements, from LDS to registers.
    LoadMatrices {
        /// Whether each matrix is transposed on the way.
        transposed: bool,
    },
    /// `ds_read_b64_tr_b16` or `ds_read_b64_tr_b8`. Each group of 16 lanes reads 4 or 8 lines of 16
    /// elements from LDS, and each lane gets one element of every line. All the lanes of the wave
    /// must be active.
    LoadTransposed {
        /// The bits in an element: 16 or 8.
        bits: usize,
    },
    /// `cp.async`: an asynchronous copy from global memory to LDS.
    Asynchronous,
    /// `buffer_load .. lds`: an asynchronous copy from global memory to LDS, in which a wave's
    /// lanes fill consecutive bytes of LDS.
    Direct,
}

/// An instruction in which each lane passes the address of some aligned bytes. Those bytes may
/// arrive in other lanes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct CopyInstruction {
    /// What it does.
    pub kind: CopyKind,
    /// The bytes at each lane's address.
    pub bytes: usize,
    families: &'static [Family],
    /// The bits of the widest element that windows use it for.
    widest_element: usize,
    /// Maps (byte, lane) of the destination to the byte within the source and the lane that
    /// supplied its address.
    sources: [&'static [Mode]; 2],
}

/// The inputs and outputs of an exchange. They are also the inputs of a distribution's layout.
const BYTE: usize = 0;
const LANE: usize = 1;
const WAVE: usize = 2;

const fn byte(size: usize, step: usize) -> Mode {
    Mode::new(size, step, BYTE)
}

const fn lane(size: usize, step: usize) -> Mode {
    Mode::new(size, step, LANE)
}

#[rustfmt::skip]
const ROWS: &[CopyInstruction] = &[
    // Lane `8 m + r` addresses row `r` of matrix `m`. Word `m` of lane `l` is word `l % 4` of row `l / 4`.
    CopyInstruction {
        kind: CopyKind::LoadMatrices { transposed: false },
        bytes: 16, families: NVIDIA, widest_element: 16,
        sources: [&[byte(4, 1), lane(4, 8)], &[byte(4, 4), lane(8, 1)]],
    },
    // Word `m` of lane `l` is element `l / 4` of rows `2 (l % 4)` and `2 (l % 4) + 1`.
    CopyInstruction {
        kind: CopyKind::LoadMatrices { transposed: true },
        bytes: 16, families: NVIDIA, widest_element: 16,
        sources: [&[byte(2, 1), lane(2, 1), lane(4, 8)], &[lane(4, 2), byte(8, 2)]],
    },
    // Among 16 lanes, element `n` of lane `l` is element `l % 4` of lane `4 n + l / 4`.
    CopyInstruction {
        kind: CopyKind::LoadTransposed { bits: 16 },
        bytes: 8, families: &[Family::Cdna4], widest_element: 16,
        sources: [&[byte(2, 1), lane(4, 4)], &[byte(4, 2), lane(4, 1), lane(4, 16)]],
    },
    // Among 16 lanes, element `n` of lane `l` is element `l % 8` of lane `2 n + l / 8`.
    CopyInstruction {
        kind: CopyKind::LoadTransposed { bits: 8 },
        bytes: 8, families: &[Family::Cdna4], widest_element: 8,
        sources: [&[lane(8, 2)], &[byte(8, 1), lane(2, 1), lane(4, 16)]],
    },
    CopyInstruction {
        kind: CopyKind::Asynchronous,
        bytes: 16, families: NVIDIA, widest_element: 64,
        sources: [&[byte(16, 1)], &[lane(32, 1)]],
    },
    CopyInstruction {
        kind: CopyKind::Direct,
        bytes: 16, families: &[Family::Cdna4], widest_element: 64,
        sources: [&[byte(16, 1)], &[lane(64, 1)]],
    },
];

impl CopyInstruction {
    /// The instruction of this `kind`, if `arch` has one.
    pub fn find(arch: Arch, kind: CopyKind) -> Option<Self> {
        Self::all(arch).find(|copy| copy.kind == kind)
    }

    fn all(arch: Arch) -> impl Iterator<Item = Self> {
        let rows = ROWS.iter().copied();
        rows.filter(move |copy| copy.families.contains(&arch.family()))
    }

    /// The instruction that a window uses to load a tile in the `wanted` distribution from LDS that
    /// is contiguous along `axis`. It is `None` unless `chip` has an instruction that fits and is
    /// faster than plain loads.
    ///
    /// The result includes the distribution of the addresses that the lanes supply. Each access of
    /// that distribution is one instruction, which fills the next registers of `wanted`. Windows
    /// and the bank model both call this function.
    pub fn for_load(
        chip: &Chip,
        wanted: &Distribution,
        format: Format,
        axis: Axis,
    ) -> Option<(Self, Distribution)> {
        let mut loads = Self::all(chip.instruction_set()?).filter(|copy| {
            !matches!(copy.kind, CopyKind::Asynchronous | CopyKind::Direct)
                && (8..=copy.widest_element).contains(&format.bits())
        });
        loads.find_map(|copy| {
            let addressed = copy.addressed(wanted, format).ok()?;
            let (elements, run) = (copy.bytes / format.bytes(), addressed.runs(axis).remove(0));
            // If neighbouring lanes read the same line, plain loads are just as fast.
            let is_another_line = |lane| {
                let position = addressed.position(0, lane, 0);
                position[axis.index()] == 0 && position != [0, 0]
            };
            let gains = match copy.kind {
                CopyKind::LoadMatrices { .. } => [1, 2, 4].into_iter().all(is_another_line),
                _ => chip.wave_size == chip.arch?.info().usual_wave_size,
            };
            // Windows cut a longer run into the widest accesses.
            let length = gcd(run.len(), WIDEST_ACCESS / format.bytes());
            let fits = gains && length == elements && run.iter().copied().eq(0..run.len());
            fits.then_some((copy, addressed))
        })
    }

    /// The distribution of the elements that the lanes must address, so that the data arrives in
    /// the `wanted` distribution. It is the inverse of the exchange, composed with `wanted`.
    fn addressed(&self, wanted: &Distribution, format: Format) -> Result<Distribution, Error> {
        let (size, workgroup) = (format.bytes(), wanted.workgroup());
        let elements = self.bytes / size;
        let as_bytes = Layout::<2, 2>::new([
            vec![byte(elements, size)],
            vec![lane(workgroup.wave_size, 1)],
        ])?;
        let exchange = as_bytes
            .then(&Layout::<2, 2>::new(self.sources.map(<[Mode]>::to_vec))?)?
            .then(&as_bytes.inverse()?)?;
        let repeats = Mode::new(wanted.registers().div_ceil(elements), elements, BYTE);
        let repeated = Layout::<3, 3>::new([
            [exchange.modes(BYTE), &[repeats]].concat(),
            exchange.modes(LANE).to_vec(),
            vec![Mode::new(workgroup.waves, 1, WAVE)],
        ])?;
        Distribution::from_layout(&repeated.inverse()?.then(&wanted.layout())?)
    }
}
