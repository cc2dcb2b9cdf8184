//! Counter files in every supported form give the ratios and verdicts that were worked out by hand.

use wavetile::Arch;
use wavetile_inspect::counters::{Doubt, Options, Outcome, Report, analyse, input_file};

const CONFLICTS: &str = "SQ_LDS_BANK_CONFLICT";
const ACTIVE: &str = "SQ_LDS_IDX_ACTIVE";

/// A counter CSV of one kernel, from dispatch, counter and value.
fn csv(rows: &[(u32, &str, &str)]) -> String {
    let mut text = "Dispatch_Id,Kernel_Name,Counter_Name,Counter_Value\n".to_owned();
    for (dispatch, counter, value) in rows {
        text += &format!("{dispatch},\"k(int, int)\",{counter},\"{value}\"\n");
    }
    text
}

fn read(text: &str) -> Result<Report, String> {
    analyse(Arch::Gfx942, text, &Options::default()).map_err(|error| error.to_string())
}

#[test]
fn the_input_file_has_the_targets_own_names() {
    let file = |arch| input_file(arch).unwrap();
    assert!(file(Arch::Gfx950).starts_with("pmc: SQ_LDS_BANK_CONFLICT SQ_LDS_IDX_ACTIVE "));
    assert!(file(Arch::Gfx1201).starts_with("pmc: SQC_LDS_BANK_CONFLICT SQC_LDS_IDX_ACTIVE "));
    assert!(!file(Arch::Gfx1100).contains("TA_TOTAL_WAVEFRONTS"));
    assert!(file(Arch::Gfx1250).contains(" TX_VCA_VCA_BUSY TX_VCA_TOTAL_WAVEFRONTS "));
    assert!(input_file(Arch::Sm90).is_err());
    // ROCm/rocm-systems PR 9454 gave gfx1103 its first counters.
    let caveat = wavetile_inspect::counters::caveat(Arch::Gfx1103);
    assert!(caveat.is_some_and(|it| it.contains("recent ROCm")));
    // `counter_defs.yaml` in rocprofiler-sdk has no others for these two.
    let (mi100, rx6800) = (file(Arch::Gfx908), file(Arch::Gfx1030));
    assert_eq!(mi100, "pmc: SQ_LDS_BANK_CONFLICT SQ_INSTS_LDS TA_TA_BUSY\n");
    assert_eq!(
        rx6800,
        "pmc: SQC_LDS_BANK_CONFLICT SQC_LDS_IDX_ACTIVE SQ_INSTS_LDS TA_TA_BUSY\n"
    );
}

#[test]
fn conflicts_per_access_sum_over_the_dispatches_that_have_both_counters() {
    let rows = [
        (1, CONFLICTS, "300.000000"),
        (1, ACTIVE, "400.000000"),
        (2, CONFLICTS, "0.00000000e+00"),
        (2, ACTIVE, "100.000000"),
        (3, CONFLICTS, "999.000000"),
    ];
    let kernel = &read(&csv(&rows)).unwrap().kernels[0];
    assert_eq!(
        (kernel.dispatches, kernel.conflicts_per_access),
        (3, Some(1.5))
    );
}

#[test]
fn two_counters_give_conflicts_per_instruction_and_name_what_the_checks_lack() {
    let report = read(&csv(&[(1, CONFLICTS, "64"), (1, "SQ_INSTS_LDS", "16")])).unwrap();
    assert_eq!(report.kernels[0].conflicts_per_instruction, Some(4.0));
    assert_eq!(report.kernels[0].conflicts_per_access, None);
    let lacks = Outcome::NotChecked("lacks SQ_LDS_IDX_ACTIVE".to_owned());
    assert_eq!(report.checks[0].outcome, lacks);
    assert!(report.passed());
}

#[test]
fn nothing_divides_by_zero() {
    for (count, sound) in [("0", true), ("5", false)] {
        let rows = [
            (1, CONFLICTS, count),
            (1, ACTIVE, count),
            (1, "SQ_INSTS_LDS", "0"),
        ];
        let report = read(&csv(&rows)).unwrap();
        assert_eq!(report.kernels[0].conflicts_per_access, None);
        assert_eq!(report.kernels[0].conflicts_per_instruction, None);
        assert_eq!(report.passed(), sound);
    }
}

#[test]
fn a_warm_instruction_cache_passes_and_an_impossible_or_silent_one_fails() {
    let passes = |dispatches: [[&str; 3]; 2]| {
        let names = ["SQC_ICACHE_REQ", "SQC_ICACHE_HITS", "SQC_ICACHE_MISSES"];
        let rows: Vec<_> = (dispatches.iter().zip(1..))
            .flat_map(|(values, id)| names.iter().zip(values).map(move |(n, v)| (id, *n, *v)))
            .collect();
        read(&csv(&rows)).unwrap().passed()
    };
    assert!(passes([["10", "7", "3"], ["0", "0", "0"]]));
    assert!(!passes([["10", "7", "3"], ["0", "1", "0"]]));
    assert!(!passes([["10", "7", "11"], ["0", "0", "0"]]));
    assert!(!passes([["0", "0", "0"], ["0", "0", "0"]]));
}

#[test]
fn the_address_unit_must_be_busy_for_longer_than_its_wavefronts() {
    for (busy, sound) in [("9", true), ("8", false)] {
        let rows = [(1, "TA_TA_BUSY", busy), (1, "TA_TOTAL_WAVEFRONTS", "8")];
        assert_eq!(read(&csv(&rows)).unwrap().passed(), sound);
    }
}

#[test]
fn a_file_with_nothing_usable_is_refused_with_the_counters_to_collect() {
    let from_rdna = csv(&[
        (1, "SQC_LDS_BANK_CONFLICT", "1"),
        (1, "SQC_LDS_IDX_ACTIVE", "2"),
    ]);
    for text in [
        from_rdna,
        csv(&[(1, "SQ_WAVES", "4")]),
        csv(&[]),
        String::new(),
    ] {
        let message = read(&text).unwrap_err();
        assert!(
            message.contains("collect SQ_LDS_BANK_CONFLICT"),
            "{message}"
        );
    }
}

#[test]
fn a_spreadsheets_copy_gives_the_same_report() {
    let clean = read(&csv(&[(1, CONFLICTS, "16384"), (1, ACTIVE, "1232768")]));
    let saved = "\u{feff}Run 7;;;\r\n;;;\r\n\
                 Kernel_Name;Dispatch_Id;Counter_Name;Counter_Value\r\n\
                 k(int,\u{a0}int);1;SQ_LDS_BANK_CONFLICT;16.384\r\n\
                 k(int, int);1;SQ_LDS_IDX_ACTIVE; 1.232.768,00\r\n;;;\r\n";
    assert_eq!(read(saved).unwrap(), clean.unwrap());
}

#[test]
fn a_count_may_have_any_exponent_that_keeps_its_digits() {
    for (value, count) in [("0E-06", 0.), ("1.6384E+4", 16384.), ("250e-1", 25.)] {
        let rows = [(1, CONFLICTS, value), (1, "SQ_INSTS_LDS", "1")];
        let kernel = &read(&csv(&rows)).unwrap().kernels[0];
        assert_eq!(kernel.conflicts_per_instruction, Some(count), "{value}");
    }
}

#[test]
fn a_count_that_is_rounded_ambiguous_or_no_count_is_named_with_its_line() {
    for (value, cause) in [
        ("1.23E+11", "lost its last digits"),
        ("16,000", "could be 16 or 16000"),
        ("-4", "not a whole number"),
        ("2.5", "not a whole number"),
        ("25e-1", "not a whole number"),
        ("NaN", "not a whole number"),
        ("", "is empty"),
    ] {
        let message = read(&csv(&[(1, CONFLICTS, "1"), (1, ACTIVE, value)])).unwrap_err();
        assert!(
            message.starts_with("line 3") && message.contains(cause),
            "{message}"
        );
    }
    let unquoted = csv(&[]) + "1,k,SQ_LDS_IDX_ACTIVE,16,384\n";
    assert!(read(&unquoted).unwrap_err().contains("5 cells"));
}

#[test]
fn a_trace_gives_an_upper_bound_until_dynamic_lds_is_supplied() {
    let trace = "Dispatch_Id,Kernel_Name,LDS_Block_Size,VGPR_Count,Accum_VGPR_Count,SGPR_Count,\
                 Workgroup_Size_X,Workgroup_Size_Y,Workgroup_Size_Z\n\
                 1,gemm,0,64,64,32,64,4,1\n2,gemm,0,64,64,32,64,4,1\n";
    for (dynamic_lds, expected) in [(None, (4, true)), (Some(68608), (2, false))] {
        let options = Options {
            dynamic_lds,
            kernel: None,
        };
        let report = analyse(Arch::Gfx950, trace, &options).unwrap();
        let [launch] = &report.kernels[0].occupancy[..] else {
            panic!("{report:?}");
        };
        assert_eq!((launch.workgroups_per_cu, launch.upper_bound), expected);
    }
}

/// The number of 256-thread workgroups that fit, and the doubts about it. `columns` and `cells` are
/// added to the CSV after the LDS column.
fn traced(
    arch: Arch,
    [lds, dynamic]: [usize; 2],
    columns: &str,
    cells: &str,
) -> (usize, Vec<Doubt>) {
    let trace = format!(
        "Dispatch_Id,Kernel_Name,Workgroup_Size,LDS_Block_Size,{columns}\n1,k,256,{lds},{cells}\n"
    );
    let options = Options {
        dynamic_lds: Some(dynamic),
        kernel: None,
    };
    let launch = &analyse(arch, &trace, &options).unwrap().kernels[0].occupancy[0];
    assert_eq!(launch.upper_bound, !launch.doubts.is_empty());
    (launch.workgroups_per_cu, launch.doubts.clone())
}

const REGISTERS: &str = "VGPR_Count,Accum_VGPR_Count,SGPR_Count";

#[test]
fn registers_that_the_file_does_not_establish_give_an_upper_bound() {
    use Arch::{Gfx90a, Gfx942, Gfx950, Gfx1201, Gfx1250};
    use Doubt::{HalvedVgprs, MissingVgprs, RoundedCounts};
    let without_agprs = "VGPR_Count,SGPR_Count";
    for (arch, columns, cells, expected) in [
        // One kernel of 128 + 128 registers, as a recent release and an older one report it.
        (Gfx950, REGISTERS, "128,128,32", (2, vec![])),
        (Gfx950, REGISTERS, "128,0,32", (4, vec![HalvedVgprs])),
        (Gfx942, REGISTERS, "128,0,32", (4, vec![])),
        // gfx908 has two register files, each with 256 registers.
        (Arch::Gfx908, REGISTERS, "64,128,32", (2, vec![])),
        (Gfx942, without_agprs, "128,32", (4, vec![MissingVgprs])),
        (Gfx90a, without_agprs, "128,32", (4, vec![MissingVgprs])),
        (Gfx942, REGISTERS, "0,0,32", (8, vec![MissingVgprs])),
        (Gfx1201, without_agprs, "192,128", (4, vec![])),
        (Gfx1250, REGISTERS, "128,0,128", (4, vec![HalvedVgprs])),
        // A reported 112 means 97 to 112 SGPRs, and more than 100 reduce the occupancy by one wave.
        (Gfx942, REGISTERS, "32,0,112", (8, vec![RoundedCounts])),
        (Gfx942, REGISTERS, "128,0,112", (4, vec![])),
    ] {
        let found = traced(arch, [0, 0], columns, cells);
        assert_eq!(found, expected, "{arch} {columns} {cells}");
    }
}

#[test]
fn lds_that_the_file_does_not_establish_gives_an_upper_bound() {
    let fit = |arch, lds| traced(arch, lds, REGISTERS, "16,16,32");
    // 32000 bytes are 25 granules and fit five times, but the profiler reports them as 32256.
    assert_eq!(
        fit(Arch::Gfx950, [32256, 0]),
        (5, vec![Doubt::RoundedCounts])
    );
    assert_eq!(fit(Arch::Gfx942, [32256, 0]), (2, vec![]));
    // A WGP's 128 KiB hold three of these workgroups. In CU mode, each half of the WGP holds only one.
    assert_eq!(fit(Arch::Gfx1100, [40960, 0]), (3, vec![Doubt::CuMode]));
}

#[test]
fn dynamic_lds_is_counted_once_in_a_file_from_rocpd() {
    let (lds, from_rocpd) = ([16384, 16384], format!("{REGISTERS},Guid"));
    assert_eq!(traced(Arch::Gfx942, lds, &from_rocpd, "16,0,32,a1").0, 4);
    assert_eq!(traced(Arch::Gfx942, lds, REGISTERS, "16,0,32").0, 2);
}

#[test]
fn joined_traces_keep_each_launch_of_one_dispatch_number() {
    let text = "Dispatch_Id,Kernel_Name,Workgroup_Size,LDS_Block_Size,VGPR_Count,SGPR_Count\n\
                1,k,256,0,128,32\n1,k,256,0,256,32\n";
    let report = read(text).unwrap();
    let launches = report.kernels[0].occupancy.iter();
    let fits = Vec::from_iter(launches.map(|it| it.workgroups_per_cu));
    assert_eq!(fits, [4, 2]);
}

#[test]
fn a_line_has_one_number_whatever_ends_the_lines() {
    let text = csv(&[(1, CONFLICTS, "1")]) + "\n1,k,SQ_LDS_IDX_ACTIVE,-4\n";
    for (mark, end) in [("", "\n"), ("", "\r\n"), ("", "\r"), ("\u{feff}", "\r\n")] {
        let message = read(&format!("{mark}{}", text.replace('\n', end))).unwrap_err();
        assert!(message.starts_with("line 4"), "{end:?}: {message}");
    }
}

#[test]
fn a_sum_takes_the_place_of_the_rows_that_it_totals() {
    let mut rows = [
        (1, CONFLICTS, "100"),
        (1, CONFLICTS, "200"),
        (1, ACTIVE, "400"),
        (1, "SQ_LDS_BANK_CONFLICT_sum", "300"),
    ];
    for _ in 0..rows.len() {
        let kernel = &read(&csv(&rows)).unwrap().kernels[0];
        assert_eq!(kernel.conflicts_per_access, Some(3.0));
        rows.rotate_left(1);
    }
}

#[test]
fn joined_passes_are_not_added_together_and_keep_their_own_columns() {
    let joined = csv(&[(1, CONFLICTS, "300"), (1, ACTIVE, "400")])
        + "Counter_Value,Dispatch_Id,Kernel_Name,Counter_Name\n\
           300,1,\"k(int, int)\",SQ_LDS_BANK_CONFLICT\n100,1,\"k(int, int)\",SQ_INSTS_LDS\n";
    let kernel = &read(&joined).unwrap().kernels[0];
    assert_eq!(kernel.conflicts_per_access, Some(3.0));
    assert_eq!(kernel.conflicts_per_instruction, Some(3.0));
}
