//! `lds` and `counters` keep the output formats and exit statuses that scripts rely on.

use serde_json::{Value, json};

use crate::{
    fixture::{bundle, code_object, host_library},
    program::{Folder, assert_mentions},
};

fn library() -> Folder {
    let folder = Folder::new();
    let kernels = [("gemm", 0, 64), ("copy", 100, 64)];
    let objects = ["gfx950", "gfx906"].map(|target| (target, code_object(target, &kernels)));
    folder.write("lib.so", host_library(".hip_fatbin", &[bundle(&objects)]));
    folder
}

#[test]
fn lds_json_has_the_promised_keys_with_null_for_what_is_unknown() {
    let folder = library();
    let rows = |options: &str| -> Vec<Value> {
        let line = format!("lds lib.so --kernel gemm --format json {options}");
        let rows: Vec<Value> = serde_json::from_str(&folder.run(&line, 0).out).unwrap();
        let keys = "target kernel wave_size static_lds dynamic_lds allocated_lds workgroups_per_cu";
        let pick = |row: &Value| {
            keys.split(' ')
                .map(|k| row.get(k).unwrap().clone())
                .collect()
        };
        rows.iter().map(pick).collect()
    };
    assert_eq!(rows("")[0], json!(["gfx950", "gemm", 64, 0, null, 0, 8]));
    assert_eq!(rows("--workgroup 64")[0][6], 32);
    let expected = [
        json!(["gfx950", "gemm", 64, 0, 68608, 69120, 2]),
        json!(["gfx906", "gemm", 64, 0, 68608, null, null]),
    ];
    assert_eq!(rows("--dynamic 68608"), expected);
}

#[test]
fn the_lds_table_marks_what_is_unknown_or_assumed() {
    let table = library().run("lds lib.so", 0).out;
    assert_mentions(&table, &["unknown", "<= 8 per CU", "upper bound", "256*"]);
}

#[test]
fn a_missing_kernel_or_file_is_named_and_bad_usage_has_its_own_status() {
    let folder = library();
    let refusal = folder.run("lds lib.so --kernel gem", 1).err;
    assert_mentions(&refusal, &["lib.so", "`gem`", "`gemm`"]);
    assert_mentions(&folder.run("lds absent.co", 1).err, &["absent.co"]);
    folder.run("lds lib.so --workgroup 0", 2);
    folder.run("counters --target gfx9000", 2);
    folder.run("counters --target sm_90", 2);
}

#[test]
fn counters_prints_only_the_input_file_and_fails_on_a_broken_check() {
    let folder = Folder::new();
    let input = folder.run("counters --target gfx1250", 0).out;
    assert!(input.starts_with("pmc: ") && input.lines().count() == 1);
    let csv = "Dispatch_Id,Kernel_Name,Counter_Name,Counter_Value\n\
               1,k,SQ_LDS_BANK_CONFLICT,30\n1,k,SQ_LDS_IDX_ACTIVE,50\n";
    folder.write("sound.csv", csv);
    let report = folder.run("counters --target gfx942 sound.csv", 0).out;
    assert_mentions(&report, &["1.500", "lacks SQC_ICACHE_REQ"]);
    folder.write("cold.csv", format!("{csv}1,k,SQC_ICACHE_REQ,0\n"));
    let report = folder.run("counters --target gfx942 cold.csv", 1).out;
    assert_mentions(&report, &["FAILED", "0 on every dispatch"]);
}

#[test]
fn counters_marks_each_doubtful_occupancy_in_every_form() {
    let folder = Folder::new();
    let trace = "Dispatch_Id,Kernel_Name,Workgroup_Size,LDS_Block_Size,VGPR_Count,\
                 Accum_VGPR_Count,SGPR_Count\n1,halved,256,0,128,0,32\n2,whole,256,0,128,128,32\n";
    folder.write("trace.csv", trace);
    let report = |options: &str| {
        folder
            .run(&format!("counters trace.csv --dynamic 0 {options}"), 0)
            .out
    };
    let table = report("--target gfx950");
    assert_mentions(
        &table,
        &["<= 4 per CU", "  2 per CU", "upper bound", "half"],
    );
    assert!(!table.contains("--dynamic"), "{table}");
    assert_mentions(&report("--target gfx1201"), &["32*", "* assumed"]);

    let json: Value = serde_json::from_str(&report("--target gfx950 --format json")).unwrap();
    let marks = [0, 1].map(|kernel| {
        let launch = &json["kernels"][kernel]["occupancy"][0];
        json!([launch["upper_bound"], launch["doubts"]])
    });
    assert_eq!(marks, [json!([true, ["halved_vgprs"]]), json!([false, []])]);
}

#[test]
fn a_rocpd_database_is_named_with_the_command_that_converts_it() {
    let folder = Folder::new();
    for (name, word) in [("1_results.db", "1_results.db"), ("a;b", "'a;b'")] {
        folder.write(name, b"SQLite format 3\0\x10\0\x01\x01\xff");
        let refusal = folder
            .run(&format!("counters --target gfx942 {name}"), 1)
            .err;
        let command = format!("`rocpd convert -i {word} --output-format csv`");
        assert_mentions(&refusal, &["rocpd (SQLite) database", &command]);
    }
}

#[test]
fn builds_of_one_processor_are_told_apart_by_their_features() {
    let (folder, ids) = (Folder::new(), ["gfx942:xnack+", "gfx942:xnack-"]);
    folder.write(
        "both",
        bundle(&ids.map(|id| (id, code_object(id, &[("k", 0, 64)])))),
    );
    assert_mentions(&folder.run("lds both", 0).out, &ids);
    for format in ["csv", "json"] {
        let report = folder.run(&format!("lds both --format {format}"), 0).out;
        assert_mentions(&report, &[":xnack+", ":xnack-"]);
    }
}
