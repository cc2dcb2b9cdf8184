//! What each architecture calls the counters that wavetile reads.

use wavetile::{Arch, Family};

use crate::Error;

/// A hardware counter, by its meaning.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Counter {
    /// Cycles that LDS stalled on bank conflicts.
    BankConflicts,
    /// Cycles that LDS was active, those stalls included.
    LdsActive,
    /// LDS instructions issued.
    LdsInstructions,
    /// Cycles that the address unit was busy.
    AddressBusy,
    /// Waves that the address unit processed.
    AddressWaves,
    /// Instruction cache requests.
    CacheRequests,
    /// Instruction cache hits.
    CacheHits,
    /// Instruction cache misses.
    CacheMisses,
}

impl Counter {
    /// Every counter.
    pub const ALL: [Counter; 8] = [
        Counter::BankConflicts,
        Counter::LdsActive,
        Counter::LdsInstructions,
        Counter::AddressBusy,
        Counter::AddressWaves,
        Counter::CacheRequests,
        Counter::CacheHits,
        Counter::CacheMisses,
    ];

    /// Its name in `rocprofv3`, if `arch` has it.
    pub fn name(self, arch: Arch) -> Option<&'static str> {
        use Family::{Cdna1, Gfx125, Rdna2, Rdna3};
        let family = arch.family();
        Some(match (self, family) {
            _ if !family.is_amd() => return None,
            (Counter::LdsActive, Cdna1)
            | (Counter::AddressWaves, Cdna1 | Rdna2 | Rdna3)
            | (Counter::CacheRequests | Counter::CacheHits | Counter::CacheMisses, Cdna1 | Rdna2) =>
            {
                return None;
            }
            (Counter::BankConflicts, _) if family.is_cdna() => "SQ_LDS_BANK_CONFLICT",
            (Counter::BankConflicts, _) => "SQC_LDS_BANK_CONFLICT",
            (Counter::LdsActive, _) if family.is_cdna() => "SQ_LDS_IDX_ACTIVE",
            (Counter::LdsActive, _) => "SQC_LDS_IDX_ACTIVE",
            (Counter::LdsInstructions, _) => "SQ_INSTS_LDS",
            (Counter::AddressBusy, Gfx125) => "TX_VCA_VCA_BUSY",
            (Counter::AddressBusy, _) => "TA_TA_BUSY",
            (Counter::AddressWaves, Gfx125) => "TX_VCA_TOTAL_WAVEFRONTS",
            (Counter::AddressWaves, _) => "TA_TOTAL_WAVEFRONTS",
            (Counter::CacheRequests, _) => "SQC_ICACHE_REQ",
            (Counter::CacheHits, _) => "SQC_ICACHE_HITS",
            (Counter::CacheMisses, _) => "SQC_ICACHE_MISSES",
        })
    }
}

/// The names of all the counters that `arch` has.
pub(super) fn names(arch: Arch) -> Result<Vec<&'static str>, Error> {
    if !arch.is_amd() {
        return Err(Error::NotAmd(arch));
    }
    Ok(Counter::ALL.iter().filter_map(|c| c.name(arch)).collect())
}

/// The text for `rocprofv3 -i FILE`. It is one pass, so all counters land in one CSV.
pub fn input_file(arch: Arch) -> Result<String, Error> {
    Ok(format!("pmc: {}\n", names(arch)?.join(" ")))
}

/// A warning about the counters of `arch`, if their names or their availability are uncertain.
pub fn caveat(arch: Arch) -> Option<&'static str> {
    match arch.family() {
        Family::Rdna3 => {
            Some("only recent ROCm releases have counters on gfx1103, gfx1150 and gfx1151")
        }
        Family::Rdna4 => Some("only recent ROCm releases have TA_TOTAL_WAVEFRONTS on RDNA 4"),
        Family::Gfx125 => Some("the LDS counters' names on gfx1250 are assumed (?) from gfx1201"),
        _ => None,
    }
}
