//! Loops and counts agree with LLVM's own loop analysis, and with assembly that was counted by hand.

use std::{collections::BTreeMap, fmt::Write, fs};

use wavetile_inspect::{
    Error,
    compile::{Disassembly, Kind},
    main_loop::{Loop, NotModelled, Report},
};

use crate::llvm::{llvm_is_installed, run};

const MFMA: &str = "v_mfma_f32_16x16x16_bf16 a[0:3], v[0:1], v[2:3], a[0:3]";

/// Assembles lines that newlines or `|` separate.
fn assemble(chip: &str, assembly: &str) -> Disassembly {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("k.s"), assembly.replace(" | ", "\n")).unwrap();
    let line =
        format!("llvm-mc-22 -triple=amdgcn-amd-amdhsa -mcpu={chip} -filetype=obj k.s -o k.o");
    run(folder.path(), &line);
    Disassembly::new(&fs::read(folder.path().join("k.o")).unwrap()).unwrap()
}

/// The loop that holds `body` and a branch back.
fn loop_of(chip: &str, body: &str) -> Loop {
    let code = assemble(
        chip,
        &format!("top: | {body} | s_cbranch_scc1 top | s_endpgm"),
    );
    Loop::main(&code).unwrap()
}

/// The assembly and the code object that llc makes of `module`.
pub fn llc(options: &str, module: &str) -> (String, Vec<u8>) {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("k.ll"), module).unwrap();
    for output in ["-o k.s", "-filetype=obj -o k.o"] {
        let line = format!("llc-22 -mtriple=amdgcn-amd-amdhsa {options} k.ll {output}");
        run(folder.path(), &line);
    }
    let read = |name| fs::read(folder.path().join(name)).unwrap();
    (String::from_utf8(read("k.s")).unwrap(), read("k.o"))
}

/// Writes random nests of loops and branches as LLVM IR. Each block stores a number of its own, so
/// that the compiler merges none of them.
struct Nest {
    text: String,
    blocks: usize,
    rng: fastrand::Rng,
}

impl Nest {
    fn new_block(&mut self) -> usize {
        self.blocks += 1;
        self.blocks
    }

    /// Ends the present block with a choice, and starts the block `then`.
    fn branch(&mut self, [taken, other]: [usize; 2], then: usize) {
        let (bit, weight) = (self.rng.u32(0..30), self.rng.usize(0..3));
        writeln!(
            self.text,
            "%w{then} = load volatile i32, ptr addrspace(4) %flags
             %m{then} = and i32 %w{then}, {}
             %c{then} = icmp eq i32 %m{then}, 0
             br i1 %c{then}, label %b{taken}, label %b{other}, !prof !{weight}",
            1 << bit
        )
        .unwrap();
        self.start(then);
    }

    fn jump(&mut self, to: usize) {
        writeln!(self.text, "br label %b{to}").unwrap();
        self.start(to);
    }

    fn start(&mut self, block: usize) {
        let store = format!("store volatile i32 {block}, ptr addrspace(1) %out\n");
        write!(
            self.text,
            "b{block}:\n{}",
            store.repeat(self.rng.usize(1..4))
        )
        .unwrap();
    }

    fn statements(&mut self, depth: usize) {
        for _ in 0..if depth < 3 { self.rng.usize(1..=2) } else { 0 } {
            let [inner, after] = [(); 2].map(|()| self.new_block());
            if self.rng.u32(0..3) == 0 {
                self.branch([inner, after], inner);
                self.statements(depth + 1);
                self.jump(after);
            } else {
                self.jump(inner);
                self.statements(depth + 1);
                self.branch([inner, after], after);
            }
        }
    }

    /// The branch weights make the compiler move rare blocks out of line.
    fn module(seed: u64) -> String {
        let (text, rng) = (String::new(), fastrand::Rng::with_seed(seed));
        let mut nest = Nest {
            text,
            blocks: 0,
            rng,
        };
        nest.statements(0);
        format!(
            "define amdgpu_kernel void @k(ptr addrspace(4) %flags, ptr addrspace(1) %out) {{
             {} ret void }}
             !0 = !{{!\"branch_weights\", i32 1, i32 2000}}
             !1 = !{{!\"branch_weights\", i32 2000, i32 1}}
             !2 = !{{!\"branch_weights\", i32 1, i32 1}}",
            nest.text
        )
    }
}

/// The depth and the instructions of each loop, according to the comments that LLVM puts on each
/// block. `s_branch` is left out, since a block may end in one that runs only on leaving the loop.
fn loops_in_comments(assembly: &str) -> Vec<(usize, usize)> {
    let (mut parents, mut sizes) = (BTreeMap::<_, Vec<_>>::new(), BTreeMap::<_, usize>::new());
    let (mut block, mut header, mut outer) = ("", None, Vec::new());
    for line in assembly.lines() {
        let after = |mark: &str| line.split_once(mark)?.1.split([' ', ':']).next();
        if line.starts_with(".LBB") || line.starts_with("; %bb.") {
            (block, header, outer) = (after(".L").unwrap_or(""), None, Vec::new());
        }
        header = after("in Loop: Header=").or(header);
        outer.extend(after("Parent Loop "));
        if line.contains("Loop Header: Depth") {
            header = Some(block);
            parents.insert(block, outer.clone());
        }
        let is_instruction =
            (line.strip_prefix('\t')).is_some_and(|it| it.starts_with(char::is_lowercase));
        if let Some(header) = header.filter(|_| is_instruction && !line.contains("s_branch")) {
            *sizes.entry(header).or_default() += 1;
        }
    }
    let whole = |(header, outer): (&&str, &Vec<_>)| {
        let within = sizes
            .iter()
            .filter(|(it, _)| *it == header || parents[*it].contains(header));
        (outer.len(), within.map(|(_, size)| size).sum())
    };
    let mut loops: Vec<_> = parents.iter().map(whole).collect();
    loops.sort_unstable();
    loops
}

#[test]
fn loops_are_those_of_llvms_comments_in_any_layout_and_with_long_branches() {
    if !llvm_is_installed("the loops of LLVM's comments") {
        return;
    }
    let (mut nested, mut long) = (0, 0);
    for seed in 0..24 {
        let chip = ["gfx942", "gfx1100", "gfx1201", "gfx1250"][seed as usize % 4];
        // With 6-bit offsets, a branch cannot reach further than 32 words.
        let bits = if seed < 16 { 16 } else { 6 };
        // Tail duplication would give some loops a second entry, and LLVM's comments omit such loops.
        let options = format!("-mcpu={chip} -amdgpu-s-branch-bits={bits} -tail-dup-placement=0");
        let (assembly, object) = llc(&options, &Nest::module(seed));
        let report = Report::of_code_object(&object).unwrap();
        let size = |it: &Loop| {
            it.instructions
                .iter()
                .filter(|it| it.name() != "s_branch")
                .count()
        };
        let mut found = Vec::from_iter(report.loops.iter().map(|it| (it.depth, size(it))));
        found.sort_unstable();
        assert_eq!(
            found,
            loops_in_comments(&assembly),
            "seed {seed}:\n{assembly}"
        );
        nested += found.iter().filter(|(depth, _)| *depth > 0).count();
        long += assembly.matches("post_").count();
    }
    assert!(
        nested > 20 && long > 20,
        "{nested} inner loops, {long} long branches"
    );
}

#[test]
fn the_main_loop_is_the_innermost_that_has_the_most_matrix_instructions() {
    if !llvm_is_installed("the choice of the main loop") {
        return;
    }
    let main = |assembly: &str| {
        let code = assemble(
            "gfx942",
            &format!("{} | s_endpgm", assembly.replace('M', MFMA)),
        );
        Loop::main(&code).map(|it| (it.count(Kind::Matrix), it.instructions.len(), it.depth))
    };
    assert_eq!(main("M | s_cbranch_scc1 end | M | end:"), None);
    // A branch backwards is not always a loop.
    assert_eq!(
        main("s_branch b | a: | M | s_endpgm | b: | s_branch a"),
        None
    );
    assert_eq!(main("a: | s_cbranch_scc1 a"), Some((0, 1, 0)));
    // The inner loop is the main loop, even if the outer loop has more MMAs in its peeled steps.
    let nested =
        "a: | b: | M | s_cbranch_scc1 b | M | M | s_cbranch_scc0 c | s_endpgm | c: | s_nop 0";
    assert_eq!(
        main(&format!("top: | s_nop 0 | {nested} | s_branch top")),
        Some((1, 2, 1))
    );
    // A loop that only waits for a flag is a part of the main loop.
    let spinning = "a: | M | b: | s_sleep 1 | s_cbranch_vccz b | M | s_cbranch_scc1 a";
    assert_eq!(main(spinning), Some((2, 5, 0)));
    let long = "a: | s_nop 0 | s_nop 0 | s_nop 0 | s_cbranch_scc1 a";
    assert_eq!(
        main(&format!("{long} | b: | M | s_cbranch_scc1 b")),
        Some((1, 2, 0))
    );
    assert_eq!(
        main(&format!("{long} | M | b: | s_cbranch_scc1 b")),
        Some((0, 4, 0))
    );
    // A loop with two entries.
    let entered_twice = "s_cbranch_scc0 b | a: | M | b: | M | s_cbranch_scc1 a";
    assert_eq!(main(entered_twice), Some((2, 3, 0)));
}

#[test]
fn printed_assembly_has_labels_and_assembles_to_the_same_code() {
    if !llvm_is_installed("the labels of assembly") {
        return;
    }
    let code = assemble(
        "gfx942",
        "s_branch b | a: | s_nop 0 | b: | s_cbranch_scc1 a | s_endpgm",
    );
    let text = "s_branch L1\nL0:\ns_nop 0\nL1:\ns_cbranch_scc1 L0\ns_endpgm\n";
    assert_eq!(code.to_string(), text);
    assert_eq!(assemble("gfx942", text).to_string(), text);
    assert_eq!(Loop::main(&code).unwrap().label, "L1");
}

#[test]
fn each_spelling_has_its_kind_and_its_bytes() {
    use Kind::*;
    if !llvm_is_installed("the kinds of instructions") {
        return;
    }
    #[rustfmt::skip]
    let chips: [(_, &[_]); 4] = [
        ("gfx950", &[
            (MFMA, Matrix, 0),
            ("v_accvgpr_read_b32 v0, a0", VectorAlu, 0),
            ("s_load_dwordx2 s[0:1], s[2:3], 0", Scalar, 0),
            ("buffer_load_dwordx4 v[0:3], v4, s[0:3], s4 offen", GlobalLoad, 16),
            ("buffer_load_short_d16_hi v0, v4, s[0:3], 0 offen", GlobalLoad, 2),
            ("buffer_load_dwordx4 v4, s[0:3], s4 offen sc0 lds", DirectLoad, 16),
            ("global_load_lds_dword v[0:1], off", DirectLoad, 4),
            ("buffer_store_dwordx3 v[0:2], v4, s[0:3], 0 offen", GlobalStore, 12),
            ("ds_read2st64_b64 v[0:3], v4 offset1:4", LdsRead, 16),
            ("ds_read_b64_tr_b16 v[0:1], v4", LdsRead, 8),
            ("ds_read_u8 v0, v4", LdsRead, 1),
            ("ds_write2_b32 v4, v0, v1 offset1:1", LdsWrite, 8),
            ("ds_bpermute_b32 v0, v1, v2", OtherMemory, 0),
            ("scratch_load_dword v0, off, off", OtherMemory, 0),
            ("s_barrier", Barrier, 0),
            ("s_nop 3", Nop, 0),
        ]),
        ("gfx1100", &[
            ("v_wmma_f32_16x16x16_bf16 v[0:7], v[8:15], v[16:23], v[0:7]", Matrix, 0),
            ("v_dual_mov_b32 v0, v2 :: v_dual_mov_b32 v1, v3", VectorAlu, 0),
            ("global_load_d16_hi_u8 v0, v[2:3], off", GlobalLoad, 1),
            ("buffer_store_b128 v[0:3], v4, s[0:3], 0 offen", GlobalStore, 16),
            ("ds_load_2addr_stride64_b64 v[0:3], v4 offset1:1", LdsRead, 16),
            ("ds_store_b16_d16_hi v4, v0", LdsWrite, 2),
            ("ds_storexchg_rtn_b32 v0, v4, v1", OtherMemory, 0),
            ("buffer_gl0_inv", OtherMemory, 0),
            ("s_waitcnt_depctr 0xfff", Nop, 0),
        ]),
        ("gfx1201", &[
            ("global_load_tr_b128 v[0:3], v[4:5], off", GlobalLoad, 16),
            ("s_barrier_signal -1", Scalar, 0),
            ("s_barrier_wait -1", Barrier, 0),
            ("s_wait_alu 0xfffe", Nop, 0),
            ("s_wait_kmcnt 0", Wait, 0),
        ]),
        ("gfx1250", &[
            ("global_load_async_to_lds_b128 v0, v[2:3], off", DirectLoad, 16),
            ("ds_load_tr16_b128 v[0:3], v4", LdsRead, 16),
        ]),
    ];
    for (chip, rows) in chips {
        let code = assemble(chip, &Vec::from_iter(rows.iter().map(|it| it.0)).join("\n"));
        assert_eq!(code.instructions().len(), rows.len());
        for (found, &(text, kind, bytes)) in code.instructions().iter().zip(rows) {
            assert_eq!((found.kind(), found.bytes()), (kind, bytes), "{text}");
        }
    }
}

/// On gfx9 the operand 0x0f76 means `vmcnt(6)`. On gfx12 a wait for two counters has the first in
/// bits 13 to 8, and the second in bits 5 to 0.
#[test]
fn each_wait_has_its_counts_and_says_whether_it_waits_for_all_loads() {
    if !llvm_is_installed("the counts of waits") {
        return;
    }
    #[rustfmt::skip]
    let rows: [(_, _, &[_], _); 12] = [
        ("gfx950", "s_waitcnt 0x0f76", &[("vmcnt", 6)], false),
        ("gfx950", "s_waitcnt vmcnt(20) lgkmcnt(0)", &[("vmcnt", 20), ("lgkmcnt", 0)], false),
        ("gfx950", "s_waitcnt 0", &[("vmcnt", 0), ("expcnt", 0), ("lgkmcnt", 0)], true),
        ("gfx1100", "s_waitcnt vmcnt(0)", &[("vmcnt", 0)], true),
        ("gfx1100", "s_waitcnt_vmcnt null, 0", &[("vmcnt", 0)], true),
        ("gfx1100", "s_waitcnt_vscnt null, 0", &[("vscnt", 0)], false),
        ("gfx1201", "s_wait_loadcnt 0", &[("loadcnt", 0)], true),
        ("gfx1201", "s_wait_loadcnt 16", &[("loadcnt", 16)], false),
        ("gfx1201", "s_wait_loadcnt_dscnt 0x300", &[("loadcnt", 3), ("dscnt", 0)], false),
        ("gfx1201", "s_wait_loadcnt_dscnt 0x5", &[("loadcnt", 0), ("dscnt", 5)], true),
        ("gfx1201", "s_wait_idle", &[("idle", 0)], true),
        ("gfx1250", "s_wait_asynccnt 0", &[("asynccnt", 0)], true),
    ];
    for (chip, text, counts, drains) in rows {
        let main = loop_of(chip, text);
        assert_eq!(main.instructions[0].wait_counts(), counts, "{text}");
        assert_eq!(main.waits_for_all_loads(), usize::from(drains), "{text}");
    }
}

#[test]
fn agpr_moves_count_as_vector_alu_and_a_dual_issue_pair_counts_once() {
    if !llvm_is_installed("the count of vector ALU instructions") {
        return;
    }
    let moves = "v_accvgpr_read_b32 v0, a0 | v_accvgpr_write_b32 a0, v0 | v_mov_b32 v0, 0";
    let main = loop_of("gfx942", &format!("{moves} | {MFMA}"));
    assert_eq!((main.count(Kind::VectorAlu), main.agpr_moves()), (3, 2));
    assert!(main.to_string().contains("AGPR moves: 2"), "{main}");
    let main = loop_of("gfx1201", "v_dual_mov_b32 v0, v2 :: v_dual_mov_b32 v1, v3");
    assert_eq!(main.count(Kind::VectorAlu), 1);
    assert!(main.to_string().contains("each counted once: 1"), "{main}");
}

#[test]
fn a_code_object_gives_llvms_spills_and_no_figure_that_was_not_modelled() {
    if !llvm_is_installed("the report of a code object") {
        return;
    }
    // The 32 values stay live across a statement that clobbers every register, so they must spill.
    let all = String::from_iter((0..256).map(|it| format!(",~{{v{it}}}")));
    let kernel = |name: &str| {
        format!(
            "define amdgpu_kernel void @{name}() \"amdgpu-flat-work-group-size\"=\"32,32\" {{
               %x = call <32 x i32> asm sideeffect \"\", \"=v\"()
               call void asm sideeffect \"\", \"{}\"()
               call void asm sideeffect \"\", \"v\"(<32 x i32> %x)
               ret void }}\n",
            &all[1..]
        )
    };
    let (assembly, object) = llc("-mcpu=gfx1100", &kernel("k"));
    assert!(assembly.contains(".vgpr_spill_count: 32"), "{assembly}");
    let report = Report::of_code_object(&object).unwrap();
    assert_eq!(
        (report.kernel.spilled_vgprs, &report.model),
        (32, &Err(NotModelled::NoLaunch))
    );
    for part in ["has no loop", "kernel: 32 VGPRs, 0 SGPRs", "not modelled"] {
        assert!(report.to_string().contains(part), "{report}");
    }
    let (_, object) = llc("-mcpu=gfx1100", &(kernel("a") + &kernel("b")));
    assert!(matches!(
        Report::of_code_object(&object),
        Err(Error::SeveralKernels(2))
    ));
}
