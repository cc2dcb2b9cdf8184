//! Removes each of the library's barriers and waits in turn, and checks that a case then fails.

use std::collections::BTreeMap;

use libtest_mimic::{Completion, Failed, Trial};
use wavetile::Arch::{self, Gfx942, Gfx950, Gfx1201, Sm90};
use wavetile_emu::{
    Emulator,
    SyncKind::{self, Barrier, CopyWait, StoreWait},
};

const BOTH: &[Arch] = &[Gfx1201, Gfx942];
const ALL: &[Arch] = &[Gfx1201, Gfx942, Sm90];

/// The devices, a case, the name prefix of the kernels under test, and the barriers and waits that
/// this case is expected not to need.
type Row = (
    &'static [Arch],
    &'static str,
    &'static str,
    &'static [SyncKind],
);

/// A GEMM does not need the epilogue's last barrier, which is there for kernels that continue after
/// the epilogue. Its last wait is for copies past the end of K, and only the two-stage pipeline
/// starts such copies.
#[rustfmt::skip]
const ROWS: &[Row] = &[
    (BOTH, "a_reduction_across_waves_repeats_in_a_loop", "sum_each_tile", &[]),
    (BOTH, "reductions_and_moves_share_one_scratch_region", "share_scratch", &[]),
    (ALL, "epilogue_borrows_lds_that_is_in_use_before_and_after", "between_uses", &[]),
    (ALL, "epilogue_takes_cmma_matrices", "multiply", &[]),
    (BOTH, "gemm_refills_a_single_stage", "gemm", &[Barrier]),
    (&[Gfx950], "gemm_refills_two_stages", "gemm", &[Barrier]),
    (&[Gfx950], "gemm_refills_three_stages", "gemm", &[Barrier]),
    (BOTH, "gemm_takes_a_ragged_step_after_whole_ones", "gemm", &[]),
    (&[Gfx950], "gemm_takes_a_ragged_step_after_whole_ones", "gemm", &[CopyWait]),
    (BOTH, "gemm_refills_two_stages", "gemm", &[Barrier]),
    (BOTH, "gemm_holds_all_of_k_in_its_stages", "gemm", &[Barrier]),
    (&[Sm90], "gemm_refills_two_stages", "gemm", &[Barrier]),
    (&[Sm90], "gemm_refills_three_stages", "gemm", &[CopyWait, Barrier]),
    (&[Sm90], "gemm_holds_all_of_k_in_its_stages", "gemm", &[CopyWait, Barrier]),
    (BOTH, "a_ragged_matrix_converts_plain_and_transposed", "convert_tile", &[]),
    (BOTH, "large_tensors_with_short_rows_convert", "convert_packed", &[]),
    (BOTH, "large_tensors_with_short_rows_convert", "convert_staged", &[]),
    (BOTH, "computed_scales_reach_a_column_major_output", "quantize_tile", &[]),
    (BOTH, "a_supplied_scale_reaches_a_column_major_output", "rescale", &[]),
];

/// The rows above run without tensor copies, and these rows with them. The wait before a tile's first
/// tensor store is for the previous tile's stores. It is not needed here, because the workgroup has
/// only one tile.
const ROWS_WITH_TENSOR_COPIES: &[Row] =
    &[(&[Sm90], "gemm_refills_two_stages", "gemm", &[StoreWait])];

pub fn trials() -> Vec<Trial> {
    let mut trials = Vec::new();
    for (rows, copies) in [(ROWS, false), (ROWS_WITH_TENSOR_COPIES, true)] {
        for row @ (archs, case, ..) in rows {
            let suffix = if copies { "_with_tensor_copies" } else { "" };
            trials.extend(archs.iter().map(|&arch| {
                let name = format!("emu:{arch}::barriers_of::{case}{suffix}");
                Trial::test(name, move || {
                    probe(Emulator::new(arch).tensor_copies(copies), row)
                })
            }));
        }
    }
    trials
}

fn probe(emulator: Emulator, &(_, name, kernel, spare): &Row) -> Result<(), Failed> {
    let mut cases = wavetile_suite::cases().into_iter();
    let case = cases
        .find(|case| case.name == name)
        .ok_or("there is no such case")?;
    let emulator = emulator.with_rocwmma().probing_barriers();
    if !matches!(crate::run(&emulator.client(), case)?, Completion::Completed) {
        return Err("the case was skipped".into());
    }
    let mut points = emulator.take_sync_points();
    points.retain(|point| point.kernel.starts_with(kernel));
    // A barrier counts as needed if any launch of its kernel needs it.
    points.sort_by_key(|point| point.fault.is_some());
    let points = BTreeMap::from_iter(points.into_iter().map(|point| (point.number, point)));
    let describe = |point: &wavetile_emu::SyncPoint| match &point.fault {
        Some(fault) => format!("{} {:?}: {fault}\n", point.number, point.kind),
        None => format!("{} {:?}: nothing notices\n", point.number, point.kind),
    };
    let unnoticed = points.values().filter(|point| point.fault.is_none());
    if points.len() > spare.len() && unnoticed.map(|point| &point.kind).eq(spare) {
        return Ok(());
    }
    let table = String::from_iter(points.values().map(describe));
    Err(format!("all but {spare:?} should be noticed in `{kernel}`:\n{table}").into())
}
