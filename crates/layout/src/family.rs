//! The families of chips: one for each instruction set.

use std::fmt;

use crate::Arch;

/// Chips that have the same instructions. Every table of instructions is keyed by family, so a new
/// chip of a known family needs only one row in the table of [`Arch`].
///
/// In a kernel, ask for the capability that you need, with `wavetile::isa::has`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Family {
    /// MI100. Its MFMA takes f16, and keeps the accumulators in a separate register file.
    Cdna1,
    /// MI200. Its MFMA also takes bf16.
    Cdna2,
    /// MI300. It adds FNUZ fp8.
    Cdna3,
    /// MI350 and MI355. They have OCP fp8, and MFMAs with twice the K.
    Cdna4,
    /// Radeon RX 6000. It has no matrix instruction.
    Rdna2,
    /// Radeon RX 7000, and the RDNA 3.5 of Ryzen AI. Their WMMA takes f16 and bf16.
    Rdna3,
    /// Radeon RX 9000. It adds OCP fp8.
    Rdna4,
    /// AMD's wave32 data-centre chips, with a WMMA of their own.
    Gfx125,
    /// A100 and GeForce RTX 30: `mma.sync`, `ldmatrix` and `cp.async`.
    Ampere,
    /// L40 and GeForce RTX 40. They add fp8.
    Ada,
    /// H100 and H200. They add `wgmma`, tensor copies and clusters.
    Hopper,
    /// B200 and GeForce RTX 50. They have no `wgmma`, and wavetile uses no tensor copy on them.
    Blackwell,
}

/// The two families of 8-bit floats.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Fp8Family {
    /// e4m3 and e5m2.
    Ocp,
    /// e4m3fnuz and e5m2fnuz.
    Fnuz,
}

/// What the chips of a family share. [`ArchInfo`](crate::ArchInfo) describes the fields.
pub(crate) struct Row {
    name: &'static str,
    example: Arch,
    pub usual_wave_size: usize,
    pub lds_granule: usize,
    pub native_fp8: Option<Fp8Family>,
    pub chiplets: usize,
    pub cache_line: usize,
}

impl Family {
    /// Every family.
    pub const ALL: [Family; 12] = [
        Family::Cdna1,
        Family::Cdna2,
        Family::Cdna3,
        Family::Cdna4,
        Family::Rdna2,
        Family::Rdna3,
        Family::Rdna4,
        Family::Gfx125,
        Family::Ampere,
        Family::Ada,
        Family::Hopper,
        Family::Blackwell,
    ];

    #[rustfmt::skip]
    pub(crate) const fn row(self) -> Row {
        use {Arch::*, Family::*, Fp8Family::*};
        let (name, example, usual_wave_size, lds_granule, native_fp8, chiplets, cache_line) = match self {
            Cdna1 =>     ("CDNA 1",    Gfx908,  64,  512, None,       1,  64),
            Cdna2 =>     ("CDNA 2",    Gfx90a,  64,  512, None,       1,  64),
            Cdna3 =>     ("CDNA 3",    Gfx942,  64,  512, Some(Fnuz), 8, 128),
            Cdna4 =>     ("CDNA 4",    Gfx950,  64, 1280, Some(Ocp),  8, 128),
            Rdna2 =>     ("RDNA 2",    Gfx1030, 32, 1024, None,       1, 128),
            Rdna3 =>     ("RDNA 3",    Gfx1100, 32, 1024, None,       1, 128),
            Rdna4 =>     ("RDNA 4",    Gfx1201, 32, 1024, Some(Ocp),  1, 128),
            Gfx125 =>    ("GFX 12.5",  Gfx1250, 32, 2048, Some(Ocp),  1, 128),
            Ampere =>    ("Ampere",    Sm80,    32,  128, None,       1, 128),
            Ada =>       ("Ada",       Sm89,    32,  128, Some(Ocp),  1, 128),
            Hopper =>    ("Hopper",    Sm90,    32,  128, Some(Ocp),  1, 128),
            Blackwell => ("Blackwell", Sm120,   32,  128, Some(Ocp),  1, 128),
        };
        Row { name, example, usual_wave_size, lds_granule, native_fp8, chiplets, cache_line }
    }

    /// One representative chip of the family, for example for a test of its instructions.
    pub const fn example(self) -> Arch {
        self.row().example
    }

    /// Whether AMD makes it.
    pub const fn is_amd(self) -> bool {
        !matches!(
            self,
            Family::Ampere | Family::Ada | Family::Hopper | Family::Blackwell
        )
    }

    /// Whether it is one of AMD's wave64 data-centre families, which have MFMA and AGPRs.
    pub const fn is_cdna(self) -> bool {
        matches!(
            self,
            Family::Cdna1 | Family::Cdna2 | Family::Cdna3 | Family::Cdna4
        )
    }

    /// Whether it is one of AMD's graphics families, whose CUs are paired in WGPs and run waves of
    /// either size.
    pub const fn is_rdna(self) -> bool {
        matches!(self, Family::Rdna2 | Family::Rdna3 | Family::Rdna4)
    }
}

impl fmt::Display for Family {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.row().name)
    }
}
