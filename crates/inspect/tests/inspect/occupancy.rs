//! The LDS report gives the figures worked by hand, and marks what it does not know.

use wavetile::Arch;
use wavetile_inspect::{
    binary::kernels,
    lds::{KernelLds, Launch},
    occupancy::{Limit, Usage, occupancy},
};

use crate::fixture::code_object;

fn row(target: &str, lds: u32, dynamic_lds: Option<usize>, threads: Option<usize>) -> KernelLds {
    let wave_size = if target.starts_with("gfx9") { 64 } else { 32 };
    let kernels = kernels(&code_object(target, &[("k", lds, wave_size)])).unwrap();
    let launch = Launch {
        dynamic_lds,
        workgroup_size: threads,
    };
    KernelLds::new(&kernels[0], launch)
}

#[test]
fn dynamic_lds_of_68608_bytes_on_gfx950_allocates_69120_and_fits_twice() {
    let row = row("gfx950", 0, Some(68608), None);
    assert_eq!(row.allocated_lds, Some(69120));
    assert_eq!(row.workgroups_per_cu, Some(2));
    assert_eq!((row.limited_by, row.upper_bound), (Some(Limit::Lds), false));
}

#[test]
fn the_granule_can_cost_a_workgroup() {
    // 5 x 32768 is all of gfx950's LDS, but 32768 rounds up to 33280.
    assert_eq!(row("gfx950", 32768, None, None).workgroups_per_cu, Some(4));
}

#[test]
fn what_the_launch_did_not_say_is_marked() {
    let row = row("gfx1201", 40000, None, None);
    assert!(row.upper_bound && row.workgroup_size_assumed);
    assert_eq!((row.dynamic_lds, row.workgroup_size), (None, 256));
    assert_eq!((row.workgroups_per_cu, row.unit), (Some(3), Some("WGP")));
}

#[test]
fn a_target_outside_the_table_is_listed_without_occupancy() {
    let row = row("gfx1010", 100, Some(5), None);
    assert_eq!((row.target.as_str(), row.static_lds), ("gfx1010", 100));
    assert_eq!((row.allocated_lds, row.workgroups_per_cu), (None, None));
}

#[test]
fn a_launch_past_a_limit_fits_no_workgroup_and_says_why() {
    // A WGP has these 81920 bytes of LDS, but they exceed the limit for one workgroup.
    let too_much_lds = row("gfx1100", 49152, Some(32768), None);
    assert_eq!(too_much_lds.workgroups_per_cu, Some(0));
    assert!(too_much_lds.warnings[0].contains("81920"));
    let too_many_threads = row("gfx942", 0, None, Some(512));
    assert_eq!(too_many_threads.workgroups_per_cu, Some(0));
    assert!(too_many_threads.warnings[0].contains("at most 256"));
}

#[test]
fn only_gfx1250_warns_of_m0_and_only_past_64_kib() {
    assert!(row("gfx1250", 65536, Some(1), None).warnings[0].contains("M0"));
    assert!(row("gfx1250", 65536, Some(0), None).warnings.is_empty());
    assert!(row("gfx950", 65536, Some(1), None).warnings.is_empty());
}

#[test]
fn each_resource_is_named_when_it_runs_out_first() {
    let plain = Usage::new(64, 256);
    for (arch, usage, expected) in [
        (Arch::Gfx942, plain, (8, Limit::WaveSlots)),
        (
            Arch::Gfx942,
            Usage {
                vgprs: 129,
                ..plain
            },
            (3, Limit::Vgprs),
        ),
        (
            Arch::Gfx942,
            Usage {
                sgprs: 102,
                ..plain
            },
            (7, Limit::Sgprs),
        ),
        (Arch::Gfx1250, Usage::new(32, 64), (16, Limit::Barriers)),
        // The CUDA programming guide gives these 1536 threads, and 16 or 24 blocks.
        (Arch::Sm86, Usage::new(32, 256), (6, Limit::WaveSlots)),
        (Arch::Sm86, Usage::new(32, 32), (16, Limit::Barriers)),
        (Arch::Sm89, Usage::new(32, 32), (24, Limit::Barriers)),
        // Four blocks would fit if CUDA did not add 1 KiB to each.
        (
            Arch::Sm90,
            Usage {
                lds: 57 << 10,
                ..Usage::new(32, 128)
            },
            (3, Limit::Lds),
        ),
        // Three workgroups fit in a WGP. In CU mode, only one fits in each half.
        (
            Arch::Gfx1100,
            Usage {
                lds: 40000,
                cu_mode: true,
                ..plain
            },
            (2, Limit::Lds),
        ),
    ] {
        let fit = occupancy(arch, &usage);
        assert_eq!((fit.workgroups, fit.limit), expected, "{arch} {usage:?}");
    }
}
