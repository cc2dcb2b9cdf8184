//! Every command escapes a name from a file, so that it cannot act as a control code, a formula or
//! markup.

use safetensors::Dtype::{F8_E4M3, F32};
use serde_json::Value;
use wavetile::{Accumulator, Arch, Format};
use wavetile_inspect::banks::Comparison;

use crate::{
    convert::{floats, with_input},
    fixture::code_object,
    program::{Folder, Printed, assert_mentions},
};

/// A name with two escape sequences that clear the screen, bidirectional controls and a line break.
const NAME: &str = "a\u{1b}[2J\u{9b}2J\u{7f}\u{202e}\u{2066}\nerror: é";
const SHOWN: &str = r"a\u{1b}[2J\u{9b}2J\u{7f}\u{202e}\u{2066}";

#[track_caller]
fn assert_is_text(Printed { out, err }: &Printed) {
    let both = format!("{out}{err}");
    let plain = |it: char| matches!(it, ' '..='~' | '\n' | 'é');
    assert!(both.chars().all(plain), "{both:?}");
    assert!(!both.contains("\nerror: é"), "{both}");
}

#[track_caller]
fn assert_is_shown(printed: &Printed) {
    assert_is_text(printed);
    assert_mentions(&format!("{}{}", printed.out, printed.err), &[SHOWN]);
}

#[test]
fn lds_spells_out_control_characters_in_every_form() {
    let folder = Folder::new();
    folder.write("k", code_object("gfx942", &[(NAME, 0, 64)]));
    assert_is_shown(&folder.run("lds k", 0));
    assert_is_shown(&folder.run("lds k --format csv", 0));
    assert_is_shown(&folder.run("lds k --kernel other", 1));

    let json = folder.run("lds k --format json --dynamic 70000", 0);
    assert_is_text(&json);
    assert_mentions(&json.err, &["warning: ", SHOWN]);
    let rows: Value = serde_json::from_str(&json.out).unwrap();
    assert_eq!(rows[0]["kernel"], NAME);
}

#[test]
fn counters_spells_out_control_characters_from_any_cell() {
    let folder = Folder::new();
    let header = "Dispatch_Id,Kernel_Name,Counter_Name,Counter_Value";
    let broken = format!("1,\"{NAME}\",SQ_LDS_BANK_CONFLICT,5\n1,\"{NAME}\",SQ_LDS_IDX_ACTIVE,5");
    for (text, options) in [
        (format!("{header}\n{broken}"), ""),
        (format!("{header}\n{broken}"), "--kernel other"),
        (format!("{header}\n1,k,\"{NAME}\",1"), ""),
        (format!("{header}\n1,k,SQ_INSTS_LDS,\"{NAME}\""), ""),
        (format!("{header},\"{NAME}\",\"{NAME}\""), ""),
    ] {
        folder.write("run", text);
        assert_is_shown(&folder.run(&format!("counters --target gfx942 run {options}"), 1));
    }
}

#[test]
fn checkpoint_commands_spell_out_a_tensors_name() {
    let without_scales = with_input(&[(NAME, F8_E4M3, &[1, 1], &[0])]);
    assert_is_shown(&without_scales.run("dequantize in out --to f32", 1));
    let wide = with_input(&[(NAME, F32, &[1, 1], &floats(&[1.]))]);
    assert_is_shown(&wide.run("quantize in out --to e4m3 --scale row", 0));
}

#[test]
fn a_files_own_name_is_spelled_out() {
    let (folder, name) = (Folder::new(), "a\u{9b}2J\u{202e}");
    for (line, status) in [("lds", 1), ("lds first", 2)] {
        let printed = folder.run(&format!("{line} {name}"), status);
        assert_is_text(&printed);
        assert_mentions(&printed.err, &[r"a\u{9b}2J\u{202e}"]);
    }
}

#[test]
fn a_name_is_no_formula_in_csv() {
    let folder = Folder::new();
    for (name, cell) in [
        ("=1+1", "'=1+1"),
        ("@SUM(A1)", "'@SUM(A1)"),
        (" -1", "' -1"),
        ("\t+1", r"\t+1"),
        ("a;=1+1", "a;'=1+1"),
        ("a-b", "a-b"),
    ] {
        folder.write("k", code_object("gfx950", &[(name, 0, 64)]));
        let csv = folder.run("lds k --format csv", 0).out;
        assert_mentions(&csv, &[&format!("gfx950,{cell},64,")]);
    }
}

#[test]
fn a_title_is_no_markup_in_svg() {
    let accumulator = Accumulator::find(Arch::Gfx942, "16x16").unwrap();
    let comparison = Comparison::cshuffle(Arch::Gfx942, Format::F32, accumulator, [1; 2], [1; 2]);
    let svg = comparison.unwrap().svg("</text>&\u{1b}\u{ffff}.").unwrap();
    assert_mentions(&svg, &[">&lt;/text&gt;&amp;  .</text>"]);
}
