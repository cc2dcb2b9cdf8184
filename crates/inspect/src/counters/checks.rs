//! Consistency checks on the counters.

use serde::Serialize;
use wavetile::Arch;

use super::{
    Counter::{self, *},
    table::Dispatch,
};

/// One consistency check, applied to a whole run.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Check {
    /// The relation, in words.
    pub check: &'static str,
    /// The result of the check.
    #[serde(flatten)]
    pub outcome: Outcome,
}

/// The result of a check.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(tag = "result", content = "detail", rename_all = "snake_case")]
pub enum Outcome {
    /// The relation holds.
    Passed,
    /// The relation does not hold. The text gives the first dispatch that breaks it, with the
    /// values.
    Failed(String),
    /// The check could not be made. The text names the missing counters.
    NotChecked(String),
}

/// A relation between two counters of one dispatch.
type Relation = (&'static str, [Counter; 2], fn(u64, u64) -> bool);

const RELATIONS: [Relation; 4] = [
    (
        "bank conflicts leave LDS some active cycles",
        [BankConflicts, LdsActive],
        |conflicts, active| conflicts < active || conflicts == 0,
    ),
    (
        "the address unit's busy cycles exceed its wavefronts",
        [AddressBusy, AddressWaves],
        |busy, waves| busy > waves || waves == 0,
    ),
    (
        "instruction cache hits are at most its requests",
        [CacheHits, CacheRequests],
        |hits, requests| hits <= requests,
    ),
    (
        "instruction cache misses are at most its requests",
        [CacheMisses, CacheRequests],
        |misses, requests| misses <= requests,
    ),
];

pub(super) fn judge(arch: Arch, dispatches: &[Dispatch]) -> Vec<Check> {
    let mut checks: Vec<_> = (RELATIONS.into_iter())
        .map(|(check, counters, holds)| Check {
            check,
            outcome: relation(arch, dispatches, counters, holds),
        })
        .collect();
    checks.push(Check {
        check: "some dispatch has instruction cache traffic",
        outcome: cache_traffic(arch, dispatches),
    });
    checks
}

fn relation(
    arch: Arch,
    dispatches: &[Dispatch],
    counters: [Counter; 2],
    holds: fn(u64, u64) -> bool,
) -> Outcome {
    let pairs: Vec<_> = (dispatches.iter())
        .filter_map(|dispatch| Some((dispatch, dispatch.pair(counters)?)))
        .collect();
    if pairs.is_empty() {
        return Outcome::NotChecked(lacking(arch, dispatches, &counters));
    }
    let mut broken = pairs.iter().filter(|(_, [a, b])| !holds(*a, *b));
    let Some((dispatch, [a, b])) = broken.next() else {
        return Outcome::Passed;
    };
    let [first, second] = counters.map(|counter| counter.name(arch).unwrap_or_default());
    Outcome::Failed(format!(
        "dispatch {} of `{}` has {first} {a} and {second} {b} ({} of {} dispatches fail)",
        dispatch.id,
        dispatch.kernel,
        1 + broken.count(),
        pairs.len()
    ))
}

/// A dispatch on a warm cache may have no traffic, but the first dispatch has to fetch its code.
fn cache_traffic(arch: Arch, dispatches: &[Dispatch]) -> Outcome {
    let counts = |counter| (dispatches.iter()).filter_map(move |d| d.counts.get(&counter));
    let cache = [CacheRequests, CacheHits, CacheMisses];
    if cache.into_iter().flat_map(counts).any(|&count| count > 0) {
        Outcome::Passed
    } else if counts(CacheRequests).next().is_some() {
        Outcome::Failed("SQC_ICACHE_REQ is 0 on every dispatch".to_owned())
    } else {
        Outcome::NotChecked(lacking(arch, dispatches, &[CacheRequests]))
    }
}

/// Says why no dispatch has all of `counters`.
fn lacking(arch: Arch, dispatches: &[Dispatch], counters: &[Counter]) -> String {
    let Some(names) = (counters.iter().map(|c| c.name(arch))).collect::<Option<Vec<_>>>() else {
        return format!("{arch} has no TA_TOTAL_WAVEFRONTS");
    };
    let absent: Vec<_> = (counters.iter().zip(&names))
        .filter(|(counter, _)| !dispatches.iter().any(|d| d.counts.contains_key(counter)))
        .map(|(_, name)| *name)
        .collect();
    if absent.is_empty() {
        format!("needs {} from one pass", names.join(" and "))
    } else {
        format!("lacks {}", absent.join(" and "))
    }
}
