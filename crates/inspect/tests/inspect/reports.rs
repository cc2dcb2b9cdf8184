//! What the report says of code objects that are not the usual GEMM.

use std::fs;

use wavetile_inspect::{Error, compile::Kind, main_loop::Report};

use crate::{
    llvm::{llvm_is_installed, run},
    main_loops::llc,
};

fn report(chip: &str, module: &str) -> Report {
    Report::of_code_object(&llc(&format!("-mcpu={chip}"), module).1).unwrap()
}

/// A kernel that runs `before`, and then `body` in a loop whose trip count differs between lanes.
fn looping(before: &str, body: &str) -> String {
    format!(
        "define amdgpu_kernel void @k(ptr addrspace(8) %buffer) {{
         entry:
           %lane = call i32 @llvm.amdgcn.workitem.id.x()
           {before}
           br label %turn
         turn:
           %i = phi i32 [0, %entry], [%next, %turn]
           {body}
           %next = add i32 %i, 1
           %more = icmp ult i32 %next, %lane
           br i1 %more, label %turn, label %end
         end:
           ret void }}\n"
    )
}

#[test]
fn a_waterfall_loop_is_part_of_the_main_loop_and_never_the_main_loop() {
    if !llvm_is_installed("waterfall loops") {
        return;
    }
    let store = |value: &str, scalar_offset: &str| {
        format!(
            "call void @llvm.amdgcn.raw.ptr.buffer.store.i32(i32 {value}, ptr addrspace(8) %buffer, \
             i32 {value}, i32 {scalar_offset}, i32 0)\n"
        )
    };
    for chip in ["gfx908", "gfx942", "gfx1030", "gfx1151", "gfx1201"] {
        // The scalar offset differs among the lanes in one of the two stores.
        let body = store("%i", "%lane") + &store("%lane", "0");
        let both = report(chip, &looping(&store("7", "%lane"), &body));
        let main = both.main_loop().unwrap();
        assert_eq!(
            (main.depth, main.count(Kind::GlobalStore)),
            (0, 2),
            "{both}"
        );
        assert!(
            both.to_string()
                .contains("lanes: 2, of which 1 in the main loop"),
            "{both}"
        );

        // A loop that lanes leave one by one is not a waterfall loop, even if it uses `readfirstlane`.
        let first = "%own = xor i32 %i, %lane\n%first = call i32 @llvm.amdgcn.readfirstlane.i32(i32 %own)\n";
        let plain = report(
            chip,
            &looping("", &(first.to_owned() + &store("%i", "%first"))),
        );
        assert!(
            plain.main_loop().is_some() && !plain.to_string().contains("waterfall"),
            "{plain}"
        );

        let no_loop = looping(&store("7", "%lane"), "").replace("%next, %lane", "%next, 0");
        let alone = report(chip, &no_loop);
        assert!(
            alone.main_loop().is_none() && alone.to_string().contains("lanes: 1\n"),
            "{alone}"
        );
    }
}

#[test]
fn a_call_in_the_main_loop_is_named() {
    if !llvm_is_installed("calls in a main loop") {
        return;
    }
    let function =
        "define internal void @f() noinline { call void @llvm.amdgcn.s.sleep(i32 1)\nret void }";
    for chip in ["gfx942", "gfx1201", "gfx1250"] {
        let report = report(chip, &(looping("", "call void @f()") + function)).to_string();
        assert!(
            report.contains("whose functions are not counted: 1"),
            "{report}"
        );
    }
}

#[test]
fn agprs_are_among_the_vgprs_except_on_gfx908() {
    if !llvm_is_installed("the report's registers") {
        return;
    }
    for (chip, last_agpr, expected) in [
        ("gfx942", 15, "56 VGPRs, of which 16 are AGPRs"),
        ("gfx908", 15, ": 40 VGPRs, 16 AGPRs"),
        ("gfx908", 63, "at most 64 VGPRs, 64 AGPRs"),
    ] {
        let uses = format!("call void asm sideeffect \"\", \"~{{v39}},~{{a{last_agpr}}}\"()");
        let report = report(
            chip,
            &looping(&uses, "").replace(
                "(8) %buffer) {",
                "(8) %buffer) \"amdgpu-flat-work-group-size\"=\"64,64\" {",
            ),
        )
        .to_string();
        assert!(report.contains(expected), "{report}");
    }
}

#[test]
fn a_bundle_is_refused_with_the_way_to_get_its_code_object() {
    if !llvm_is_installed("the report of a bundle") {
        return;
    }
    let folder = tempfile::tempdir().unwrap();
    fs::write(
        folder.path().join("k.o"),
        llc("-mcpu=gfx942", &looping("", "")).1,
    )
    .unwrap();
    let target = "hipv4-amdgcn-amd-amdhsa--gfx942";
    run(
        folder.path(),
        &format!(
            "clang-offload-bundler-22 --type=bc --targets={target} --input=k.o --output=k.bundle"
        ),
    );
    let bundle = fs::read(folder.path().join("k.bundle")).unwrap();
    assert!(matches!(
        Report::of_code_object(&bundle),
        Err(Error::NotACodeObject)
    ));
}
