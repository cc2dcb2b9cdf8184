//! AMD's buffer resources, through which the hardware checks the bounds of an access.

use crate::Arch;

/// The vector offset of a lane that must touch no memory. No buffer reaches this far, and adding a
/// scalar offset from inside a buffer to it cannot wrap.
pub const OUT_OF_RANGE: usize = 1 << 31;

/// The last word of a buffer resource for untyped bytes, if wavetile uses buffer accesses on
/// `arch`.
///
/// The value is Triton's. CK Tile's differs only in the format fields, which these accesses ignore.
/// gfx1250 has another resource layout, which we could not confirm from a second source.
pub fn buffer_flags(arch: Arch) -> Option<u32> {
    const FORMAT: u32 = 7 << 12 | 4 << 15;
    /// RDNA wants bit 24 set, and must be told to compare the byte offset with the bound.
    const CHECK_OFFSET: u32 = 1 << 24 | 3 << 28;
    match arch.family() {
        family if family.is_cdna() => Some(FORMAT),
        family if family.is_rdna() => Some(FORMAT | CHECK_OFFSET),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Arch::{Gfx90a, Gfx908, Gfx942, Gfx950, Gfx1030, Gfx1100, Gfx1201};

    const CDNA: [Arch; 4] = [Gfx908, Gfx90a, Gfx942, Gfx950];
    const RDNA: [Arch; 3] = [Gfx1030, Gfx1100, Gfx1201];

    /// Triton 3.9 puts these in its code objects, and masks a lane with an offset of 2^31.
    #[test]
    fn resources_are_tritons() {
        assert_eq!(CDNA.map(buffer_flags), [Some(0x27000); 4]);
        assert_eq!(RDNA.map(buffer_flags), [Some(0x3102_7000); 3]);
        assert_eq!(OUT_OF_RANGE, 0x8000_0000);
    }

    /// CK Tile's `CK_TILE_BUFFER_RESOURCE_3RD_DWORD` differs in the format fields, bits 12 to 18.
    /// Only typed accesses read those fields, but they must not be all zero.
    #[test]
    fn resources_are_ck_tiles_but_for_the_format() {
        const FORMAT: u32 = 0x7f << 12;
        let cdna = CDNA.map(|arch| (arch, 0x0002_0000));
        let rdna = RDNA
            .into_iter()
            .zip([0x3101_4000, 0x3100_4000, 0x3100_4000]);
        for (arch, expected) in rdna.chain(cdna) {
            let flags = buffer_flags(arch).unwrap();
            assert_eq!(flags & !FORMAT, expected & !FORMAT, "{arch}");
            assert_ne!(flags & FORMAT, 0, "{arch}");
        }
    }
}
