//! The published bank tables and CK's CShuffle problems, spelled out with none of the model's code.

use std::collections::{BTreeMap, BTreeSet};

use wavetile_layout::{
    Accumulator, Arch, Distribution, Family, Format, LdsAccess, LdsLayout, lds::Direction,
};

/// The bank counts, and then the lane groups of 4-, 8- and 16-byte reads and writes. `?` marks an
/// assumption.
fn table(arch: Arch) -> ([usize; 2], &'static str) {
    match arch.family() {
        Family::Cdna1 | Family::Cdna2 | Family::Rdna2 => ([32, 32], "32? 16? A? 32? 16? 8?"),
        Family::Cdna3 => ([32, 32], "32 16 A 32 16 8"),
        Family::Cdna4 => ([64, 32], "64? 32 B 32 16 8?"),
        Family::Rdna3 => ([32, 32], "32 16 A 32? 16? 8?"),
        Family::Rdna4 => ([32, 32], "32 16 8 32? 16? 8?"),
        Family::Gfx125 => ([64, 64], "32? 32? 16? 32? 32? 16?"),
        family if !family.is_amd() => ([32, 32], "32 16 8 32 16 8"),
        family => panic!("add the published banks of {family}"),
    }
}

/// The banks, the group of each lane, and whether that is assumed.
pub fn rule(arch: Arch, direction: Direction, width: usize) -> (usize, [usize; 64], bool) {
    let (banks, entries) = table(arch);
    let writes = usize::from(direction == Direction::Store);
    let entry = entries.split(' ').nth(3 * writes + width / 8).unwrap();
    let group = |lane: usize| match entry.trim_end_matches('?') {
        "A" => lane / 32 * 4 + [0, 1, 2, 3, 1, 0, 3, 2][lane % 32 / 4],
        "B" => lane / 32 * 2 + [0, 1, 1, 0, 1, 0, 0, 1][lane % 32 / 4],
        run => lane / run.parse::<usize>().unwrap(),
    };
    let assumed = entry.ends_with('?') || width < 4;
    (banks[writes], std::array::from_fn(group), assumed)
}

/// The worst conflict, in ways, and the total cycles, if each lane moves `width` bytes of a row at a
/// time.
pub fn conflicts(arch: Arch, layout: &LdsLayout, access: &LdsAccess, width: usize) -> [usize; 2] {
    let (banks, groups, _) = rule(arch, access.direction(), width);
    let (held, size) = (access.distribution(), layout.format().bytes());
    let mut words = BTreeMap::<_, BTreeMap<_, BTreeSet<_>>>::new();
    for wave in 0..held.workgroup().waves {
        for (lane, group) in groups[..held.workgroup().wave_size].iter().enumerate() {
            for register in 0..held.registers() {
                let position = held.position(wave, lane, register);
                let idle = access.direction() == Direction::Store && !held.stores(wave, lane);
                if idle || !(position[1] * size).is_multiple_of(width) {
                    continue;
                }
                let address = layout.byte_offset(&position).unwrap();
                for word in address / 4..=(address + width - 1) / 4 {
                    let group = words.entry((wave, register, group)).or_default();
                    group.entry(word % banks).or_default().insert(word);
                }
            }
        }
    }
    let ways = || {
        let fullest = |banks: &BTreeMap<_, _>| banks.values().map(BTreeSet::len).max().unwrap();
        words.values().map(fullest)
    };
    [ways().max().unwrap(), ways().sum()]
}

/// The 24 distinct problems among CK's 72 benchmarks: a format, and its store and load.
pub fn cshuffle_problems() -> Vec<(Format, [LdsAccess; 2])> {
    use Accumulator::*;
    let mut problems = Vec::new();
    for (format, layouts) in [
        (Format::F32, &[Mfma32x32, Mfma16x16][..]),
        (Format::F16, &[Mfma32x32, Mfma16x16, Mfma4x64, Mfma64x4]),
        (Format::E4m3, &[Mfma32x32, Mfma16x16]),
    ] {
        for layout in layouts {
            for waves in [[4, 1], [2, 2], [1, 4]] {
                let writer = layout.block(waves, [1, 1]).unwrap();
                let reader = Distribution::cshuffle(writer.workgroup(), writer.shape(), format);
                let store = LdsAccess::store(writer).with_width(format.bytes()).unwrap();
                problems.push((format, [store, LdsAccess::load(reader.unwrap())]));
            }
        }
    }
    problems
}
