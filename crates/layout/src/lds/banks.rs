//! Each family's LDS banks and lane groups, and what one instruction costs in them.

use std::fmt;

use crate::{Arch, Chip, Family};

/// Whether an LDS instruction reads or writes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Direction {
    /// From LDS to registers.
    Load,
    /// From registers to LDS.
    Store,
}

impl fmt::Display for Direction {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Direction::Load => "load",
            Direction::Store => "store",
        })
    }
}

/// The LDS banks of one architecture. Its methods are the bank model and the layout solver.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Banks {
    pub(super) chip: Chip,
}

/// How the banks serve one kind of instruction. Its [fields](BankProperties) are read-only.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BankRule(BankProperties);

impl std::ops::Deref for BankRule {
    type Target = BankProperties;

    fn deref(&self) -> &BankProperties {
        &self.0
    }
}

/// The fields of a [`BankRule`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct BankProperties {
    /// The banks that this instruction sees. Word `n` lies in bank `n % banks`.
    pub banks: usize,
    /// Two lanes are in the same group if the XOR of their numbers is an XOR of some of these
    /// values. For example, `[1, 2, 4]` groups each 8 consecutive lanes.
    pub span: &'static [usize],
    /// Whether this rule is an assumption, and not a published figure or measurement.
    pub assumed: bool,
}

/// What one LDS instruction of one wave costs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct InstructionCost {
    /// The most distinct words in one bank within a group of lanes; 1 means no conflict.
    pub ways: usize,
    /// The sum of the ways of all its groups of lanes. NVIDIA calls these cycles wavefronts.
    pub cycles: usize,
    /// Its cycles with no conflict: one for each group that has an active lane.
    pub least_cycles: usize,
}

const RUN_8: &[usize] = &[1, 2, 4];
const RUN_16: &[usize] = &[1, 2, 4, 8];
const RUN_32: &[usize] = &[1, 2, 4, 8, 16];
const RUN_64: &[usize] = &[1, 2, 4, 8, 16, 32];
/// Lanes 0-3 with 20-23, 4-7 with 16-19, and so on.
const SPLIT_8: &[usize] = &[1, 2, 20];
/// Lanes 0-3 with 12-15 and 20-27, and so on.
const SPLIT_16: &[usize] = &[1, 2, 12, 20];

/// The banks, and the groups for 4, 8 and 16 bytes, each with whether it is assumed.
type Row = (usize, [(&'static [usize], bool); 3]);

/// From the LDS measurements in nod-ai/amd-shark-ai and HipKittens, and Triton's AMD back end.
fn row(arch: Option<Arch>, direction: Direction) -> Row {
    use {Direction::*, Family::*};
    let known = |span| (span, false);
    let assumed = |span| (span, true);
    match (arch.map(Arch::family), direction) {
        (Some(Cdna1 | Cdna2 | Rdna2), Load) => (32, [RUN_32, RUN_16, SPLIT_8].map(assumed)),
        (Some(Cdna3 | Rdna3), Load) => (32, [RUN_32, RUN_16, SPLIT_8].map(known)),
        (Some(Cdna4), Load) => (64, [assumed(RUN_64), known(RUN_32), known(SPLIT_16)]),
        (Some(Cdna4), Store) => (32, [known(RUN_32), known(RUN_16), assumed(RUN_8)]),
        (Some(Gfx125), _) => (64, [RUN_32, RUN_32, RUN_16].map(assumed)),
        (Some(Cdna3), Store)
        | (Some(Rdna4), Load)
        | (Some(Ampere | Ada | Hopper | Blackwell), _) => (32, [RUN_32, RUN_16, RUN_8].map(known)),
        (Some(Cdna1 | Cdna2 | Rdna2 | Rdna3 | Rdna4), Store) | (None, _) => {
            (32, [RUN_32, RUN_16, RUN_8].map(assumed))
        }
    }
}

impl Banks {
    /// The bytes in one word of a bank.
    pub const WORD: usize = 4;
    /// No rule has more banks.
    const MOST: usize = 64;

    /// The banks of `arch`.
    pub const fn of(arch: Arch) -> Self {
        Self::of_target(&Chip::of(arch))
    }

    /// The banks of a device. A device that is not in the table is assumed to have the most common
    /// kind.
    pub const fn of_target(target: &Chip) -> Self {
        Banks { chip: *target }
    }

    /// The rule for an access of `width` bytes. An access of less than a word is assumed to behave
    /// like a word.
    pub fn rule(self, direction: Direction, width: usize) -> BankRule {
        let (banks, groups) = row(self.chip.arch, direction);
        let (span, assumed) = groups[match width {
            ..=4 => 0,
            5..=8 => 1,
            _ => 2,
        }];
        BankRule(BankProperties {
            banks,
            span,
            assumed: assumed || width < Self::WORD,
        })
    }
}

impl BankRule {
    /// The groups of a wave of `wave_size` lanes. Only lanes of one group can conflict.
    pub fn groups(&self, wave_size: usize) -> Vec<Vec<usize>> {
        let differences = self.span.iter().fold(vec![0], |all, step| {
            all.iter().flat_map(|&lane| [lane, lane ^ step]).collect()
        });
        let group = |first: usize| {
            let lanes = differences.iter().map(|difference| first ^ difference);
            let mut lanes: Vec<_> = lanes.filter(|&lane| lane < wave_size).collect();
            lanes.sort_unstable();
            lanes
        };
        (0..wave_size)
            .filter(|&lane| differences.iter().all(|step| lane <= lane ^ step))
            .map(group)
            .collect()
    }

    /// The ways of one group, whose lanes each move `width` bytes at one of `addresses`.
    pub fn ways(&self, width: usize, addresses: impl Iterator<Item = usize>) -> usize {
        fullest_bank(&distinct_words(width, addresses), self.banks)
    }

    /// The cost of an instruction in which each active lane moves `width` bytes at its address.
    pub fn cost(&self, width: usize, addresses: &[Option<usize>]) -> InstructionCost {
        let mut cost = InstructionCost::default();
        for group in self.groups(addresses.len()) {
            let ways = self.ways(width, group.iter().filter_map(|&lane| addresses[lane]));
            cost.ways = cost.ways.max(ways);
            cost.cycles += ways;
            cost.least_cycles += ways.min(1);
        }
        cost
    }
}

/// The numbers of the words that accesses of `width` bytes touch.
pub(super) fn distinct_words(width: usize, addresses: impl Iterator<Item = usize>) -> Vec<usize> {
    let touched = |address: usize| address / Banks::WORD..(address + width).div_ceil(Banks::WORD);
    let mut words: Vec<_> = addresses.flat_map(touched).collect();
    words.sort_unstable();
    words.dedup();
    words
}

/// The largest number of `words` that lie in one bank. `banks` is a power of two.
pub(super) fn fullest_bank(words: &[usize], banks: usize) -> usize {
    let (mut counts, mut most) = ([0_u32; Banks::MOST], 0);
    for word in words {
        let count = &mut counts[word & (banks - 1)];
        *count += 1;
        most = most.max(*count);
    }
    most as usize
}
