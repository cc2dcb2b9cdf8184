//! Writes the input of `rocprofv3`, and reads conflicts and occupancy out of its CSV files.
//!
//! ```
//! use wavetile::Arch;
//! use wavetile_inspect::counters::{Options, analyse};
//!
//! let csv = "Dispatch_Id,Kernel_Name,Counter_Name,Counter_Value\n\
//!            1,shuffle,SQ_LDS_BANK_CONFLICT,300\n\
//!            1,shuffle,SQ_LDS_IDX_ACTIVE,400\n";
//! let report = analyse(Arch::Gfx942, csv, &Options::default())?;
//! assert_eq!(report.kernels[0].conflicts_per_access, Some(3.0));
//! # Ok::<(), wavetile_inspect::Error>(())
//! ```

mod checks;
mod names;
mod number;
mod table;
mod traced;

use std::collections::HashMap;

pub use checks::{Check, Outcome};
pub use names::{Counter, caveat, input_file};
use serde::Serialize;
use table::Dispatch;
pub use traced::{Doubt, TracedOccupancy};
use wavetile::Arch;

use crate::Error;

/// Facts that the CSV file lacks, and a filter for the report.
#[derive(Clone, Debug, Default)]
pub struct Options {
    /// The launch's dynamic LDS in bytes. `rocprofv3` leaves it out of `LDS_Block_Size`.
    pub dynamic_lds: Option<usize>,
    /// Lists only the kernels of this name. The checks still cover the whole run.
    pub kernel: Option<String>,
}

/// What a counter CSV or a kernel trace shows.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Report {
    /// The kernels, in the order of their first dispatch.
    pub kernels: Vec<KernelCounters>,
    /// The checks. A kernel trace has none.
    pub checks: Vec<Check>,
}

impl Report {
    /// Whether no check failed.
    pub fn passed(&self) -> bool {
        !(self.checks.iter()).any(|check| matches!(check.outcome, Outcome::Failed(_)))
    }
}

/// One kernel, summed over its dispatches. A ratio is `None` where a counter is missing or its
/// divisor is zero.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct KernelCounters {
    /// The kernel's name.
    pub kernel: String,
    /// How often it ran.
    pub dispatches: usize,
    /// Conflict cycles, divided by the active LDS cycles that were not conflicts.
    pub conflicts_per_access: Option<f64>,
    /// Conflict cycles, divided by the number of LDS instructions.
    pub conflicts_per_instruction: Option<f64>,
    /// One entry for each distinct launch size.
    pub occupancy: Vec<TracedOccupancy>,
}

/// Reads the text of a `counter_collection.csv` or a `kernel_trace.csv` that came from `arch`.
pub fn analyse(arch: Arch, csv: &str, options: &Options) -> Result<Report, Error> {
    let needed = names::names(arch)?.join(" ");
    let nothing_usable = |what: &str| Error::Csv(format!("{what}; on {arch}, collect {needed}"));
    let table = table::read(arch, csv).map_err(|error| match error {
        Error::Csv(what) => nothing_usable(&what),
        other => other,
    })?;
    if table.dispatches.is_empty() {
        return Err(nothing_usable("the file has no dispatches"));
    }

    let mut places = HashMap::new();
    let mut runs: Vec<Vec<&Dispatch>> = Vec::new();
    for dispatch in &table.dispatches {
        let place = *places.entry(dispatch.kernel.as_str()).or_insert(runs.len());
        runs.resize_with(runs.len().max(place + 1), Vec::new);
        runs[place].push(dispatch);
    }
    if let Some(name) = &options.kernel {
        let Some(&place) = places.get(name.as_str()) else {
            return Err(Error::missing_kernel(name, places.into_keys()));
        };
        runs = vec![runs.swap_remove(place)];
    }
    let summarise = |runs: &Vec<_>| summarise(arch, runs, options.dynamic_lds);
    let kernels: Vec<_> = runs.iter().map(summarise).collect();

    if !table.has_counters {
        if kernels.iter().all(|kernel| kernel.occupancy.is_empty()) {
            return Err(nothing_usable(
                "the file has no Counter_Name column, and lacks one of a kernel trace's \
                 Workgroup_Size_X, LDS_Block_Size, VGPR_Count and SGPR_Count",
            ));
        }
        let checks = Vec::new();
        return Ok(Report { kernels, checks });
    }
    let checks = checks::judge(arch, &table.dispatches);
    let per_instruction = [Counter::BankConflicts, Counter::LdsInstructions];
    if (checks.iter()).all(|check| matches!(check.outcome, Outcome::NotChecked(_)))
        && (table.dispatches.iter()).all(|dispatch| dispatch.pair(per_instruction).is_none())
    {
        let mut held = table.other_counters;
        let known = table.dispatches.iter().flat_map(|d| d.counts.keys());
        held.extend(known.filter_map(|counter| counter.name(arch).map(str::to_owned)));
        let held: Vec<_> = held.into_iter().take(Counter::ALL.len()).collect();
        let what = format!("nothing follows from its counters ({})", held.join(" "));
        return Err(nothing_usable(&what));
    }
    Ok(Report { kernels, checks })
}

impl Dispatch {
    fn pair(&self, [a, b]: [Counter; 2]) -> Option<[u64; 2]> {
        Some([*self.counts.get(&a)?, *self.counts.get(&b)?])
    }
}

fn summarise(arch: Arch, runs: &[&Dispatch], dynamic_lds: Option<usize>) -> KernelCounters {
    // Only dispatches that have both counters count, so that the sums cover the same work.
    let conflicts_with = |other| {
        let pairs = (runs.iter()).filter_map(|run| run.pair([Counter::BankConflicts, other]));
        pairs.fold((0.0, 0.0), |sum, [a, b]| {
            (sum.0 + a as f64, sum.1 + b as f64)
        })
    };
    let ratio = |conflicts: f64, divisor: f64| (divisor > 0.0).then(|| conflicts / divisor);
    let (conflicts, active) = conflicts_with(Counter::LdsActive);
    let (conflicts_too, instructions) = conflicts_with(Counter::LdsInstructions);

    let mut launches: Vec<_> = runs.iter().filter_map(|run| run.launch).collect();
    launches.sort();
    launches.dedup();
    KernelCounters {
        kernel: runs[0].kernel.clone(),
        dispatches: runs.len(),
        conflicts_per_access: ratio(conflicts, active - conflicts),
        conflicts_per_instruction: ratio(conflicts_too, instructions),
        occupancy: (launches.into_iter())
            .map(|launch| launch.occupancy(arch, dynamic_lds))
            .collect(),
    }
}
