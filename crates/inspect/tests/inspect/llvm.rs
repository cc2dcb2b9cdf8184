//! The reader and the occupancy model agree with LLVM's own tools.

use std::{fmt::Write as _, fs, io::Write as _, path::Path, process::Command};

use wavetile::Arch;
use wavetile_inspect::{
    binary::kernels_in_file,
    compile::Disassembly,
    lds::{self, Launch},
};

/// Whether LLVM 22 is installed. The test harness captures printed output, so the notice of a skip is
/// written directly to stderr.
pub fn llvm_is_installed(test: &str) -> bool {
    let tools = [
        "llc-22",
        "llvm-mc-22",
        "ld.lld-22",
        "clang-offload-bundler-22",
    ];
    let missing = |tool: &&str| Command::new(tool).arg("--version").output().is_err();
    let Some(tool) = tools.into_iter().find(missing) else {
        return true;
    };
    let reason = format!("{tool} is not installed; run scripts/setup-amd-compilers");
    assert!(std::env::var_os("WAVETILE_NO_SKIP").is_none(), "{reason}");
    let _ = writeln!(std::io::stderr(), "skipped {test}: {reason}");
    false
}

pub fn run(folder: &Path, line: &str) {
    let mut words = line.split_whitespace();
    let mut command = Command::new(words.next().unwrap());
    let output = command.args(words).current_dir(folder).output().unwrap();
    let errors = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "{line}: {errors}");
}

/// Kernels `k0`, `k1`... that take the given threads, LDS bytes and registers.
fn module(kernels: &[(usize, usize, &str)]) -> String {
    let mut text = String::new();
    for (i, (threads, lds, registers)) in kernels.iter().enumerate() {
        let (operand, constraint) = match lds {
            0 => (String::new(), ""),
            _ => (format!("ptr addrspace(3) @lds{i}"), "s,"),
        };
        writeln!(
            text,
            "@lds{i} = internal addrspace(3) global [{lds} x i8] poison, align 4
             define amdgpu_kernel void @k{i}()
                 \"amdgpu-flat-work-group-size\"=\"{threads},{threads}\" {{
               call void asm sideeffect \"\", \"{constraint}{registers}\"({operand})
               ret void
             }}"
        )
        .unwrap();
    }
    text
}

#[test]
fn occupancy_equals_llcs_over_a_sweep_of_registers_lds_and_workgroup_sizes() {
    if !llvm_is_installed("the occupancy sweep") {
        return;
    }
    let folder = tempfile::tempdir().unwrap();
    let amd = Arch::ALL.into_iter().filter(|arch| arch.is_amd());
    let usual = amd.map(|arch| (arch, arch.info().usual_wave_size));
    for (arch, wave) in
        usual.chain([Arch::Gfx1030, Arch::Gfx1100, Arch::Gfx1102, Arch::Gfx1201].map(|it| (it, 64)))
    {
        let info = arch.info();
        let vgprs = [
            0, 23, 24, 27, 47, 48, 63, 64, 72, 95, 96, 120, 127, 128, 168, 192, 255,
        ];
        let mut registers = vgprs.map(|last| format!("~{{v{last}}}")).to_vec();
        registers.extend(
            [
                "~{s73}", "~{s74}", "~{s81}", "~{s82}", "~{s93}", "~{s94}", "~{s99}",
            ]
            .map(String::from),
        );
        if info.usual_wave_size == 64 {
            registers.extend(["~{v60},~{a2}", "~{v127},~{a128}"].map(String::from));
        }
        let mut sweep = Vec::new();
        for waves in [1, 2, 4, 8] {
            for lds in [0, 3000, 9000, 21000, 33000, info.lds_per_workgroup] {
                // llc ignores the LDS allocation granule, so its occupancy is right only for whole
                // granules.
                let lds = lds.next_multiple_of(info.lds_granule);
                let fits = |r: &&String| waves < 8 || !r.contains("a128");
                sweep.extend(
                    registers
                        .iter()
                        .filter(fits)
                        .map(|r| (waves * wave, lds, &**r)),
                );
            }
        }
        fs::write(folder.path().join("k.ll"), module(&sweep)).unwrap();
        let chip = format!("amdgcn-amd-amdhsa -mcpu={arch} -mattr=+wavefrontsize{wave}");
        run(
            folder.path(),
            &format!("llc-22 -mtriple={chip} k.ll -o k.s"),
        );
        let assemble = format!("llvm-mc-22 -triple={chip} -filetype=obj k.s -o k.o");
        run(folder.path(), &assemble);

        let assembly = fs::read_to_string(folder.path().join("k.s")).unwrap();
        let theirs: Vec<usize> = (assembly.lines())
            .filter_map(|line| line.strip_prefix("; Occupancy: ")?.parse().ok())
            .collect();
        let ours = lds::report(&folder.path().join("k.o"), None, Launch::default()).unwrap();
        assert_eq!((ours.len(), theirs.len()), (sweep.len(), sweep.len()));
        for ((row, theirs), case) in ours.iter().zip(theirs).zip(&sweep) {
            assert_eq!((row.wave_size, row.static_lds), (wave, case.1));
            // llc counts every wave that the registers allow, even if its whole workgroup does not fit.
            let whole = (case.0 / wave).div_ceil(4);
            let expected = Some(theirs / whole * whole);
            assert_eq!(row.waves_per_simd, expected, "{arch} wave{wave} {case:?}");
        }
    }
}

#[test]
fn stripped_objects_are_read_from_the_bundlers_plain_and_compressed_output() {
    if !llvm_is_installed("reading real bundles") {
        return;
    }
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path();
    let source = module(&[(64, 1234, "~{v9}"), (256, 40000, "~{v99}")]);
    fs::write(path.join("k.ll"), source).unwrap();
    let mut bundler = "clang-offload-bundler-22 --type=bc --output=k.hipfb".to_owned();
    for target in ["gfx942", "gfx1030"] {
        let llc = "llc-22 -mtriple=amdgcn-amd-amdhsa -filetype=obj k.ll -o k.o";
        run(path, &format!("{llc} -mcpu={target}"));
        run(path, &format!("ld.lld-22 -shared -s k.o -o {target}.co"));
        bundler += &format!(" --input={target}.co --targets=hipv4-amdgcn-amd-amdhsa--{target}");
    }
    for options in ["", "--compress"] {
        run(path, &format!("{bundler} {options}"));
        let kernels = kernels_in_file(&path.join("k.hipfb")).unwrap();
        let found: Vec<_> = (kernels.iter())
            .map(|k| (&*k.target, &*k.name, k.wave_size, k.static_lds))
            .collect();
        let expected = [
            ("gfx942", "k0", 64, 1234),
            ("gfx942", "k1", 64, 40000),
            ("gfx1030", "k0", 32, 1234),
            ("gfx1030", "k1", 32, 40000),
        ];
        assert_eq!(found, expected, "{options}");
    }
}

#[test]
fn code_that_is_empty_or_holds_an_undecodable_word_has_no_disassembly() {
    if !llvm_is_installed("refusing bad code") {
        return;
    }
    let folder = tempfile::tempdir().unwrap();
    let disassemble = |assembly: &str| {
        fs::write(folder.path().join("k.s"), assembly).unwrap();
        let chip = "-triple=amdgcn-amd-amdhsa -mcpu=gfx942";
        run(
            folder.path(),
            &format!("llvm-mc-22 {chip} -filetype=obj k.s -o k.o"),
        );
        let code = Disassembly::new(&fs::read(folder.path().join("k.o")).unwrap());
        code.map_or_else(|error| error.to_string(), |code| code.to_string())
    };
    assert_eq!(disassemble("s_nop 0\ns_endpgm"), "s_nop 0\ns_endpgm\n");
    assert!(
        disassemble("s_nop 0\n.long 0xffffffff\ns_endpgm").contains("holds `.long 0xffffffff`")
    );
    assert!(disassemble("").contains("no instruction"));
}
