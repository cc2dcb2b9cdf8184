//! Exchanges between lanes use DPP and swaps, and not `ds_bpermute`.

use anyhow::{Result, ensure};
use cubecl::prelude::*;
use wavetile::{Arch, Family, Target, isa};
use wavetile_inspect::compile::Disassembly;

use crate::Kernel;

#[cube(launch)]
fn exchange(words: &mut [u32], #[comptime] levels: u32) {
    let mut word = words[ABSOLUTE_POS];
    #[unroll]
    for level in 0..levels {
        word = word * 3 - isa::exchange_lanes(word, comptime!(1usize << level));
    }
    words[ABSOLUTE_POS] = word;
}

pub fn kernel() -> Kernel {
    let launch = |client: &Client| {
        let levels = Target::of(client)?.wave_size.ilog2();
        // SAFETY: the buffer holds a word for each thread.
        let words = unsafe { BufferArg::from_raw_parts(client.empty(4 * 64), 64) };
        let (count, size) = (CubeCount::new_single(), CubeDim::new_1d(64));
        exchange::launch(client, count, size, words, levels);
        Ok(())
    };
    Kernel::new("exchange_lanes", launch).expecting(|arch, code| {
        let in_row = "quad_perm:[1,0,3,2] quad_perm:[2,3,0,1] row_shr:4 row_shl:4 row_ror:8";
        let (in_row, across_rows) = match arch.family() {
            Family::Cdna4 => (in_row, "v_permlane16_swap v_permlane32_swap"),
            family if family.is_cdna() => (in_row, "swizzle(SWAP,16) ds_bpermute"),
            _ => (
                "row_xmask:1 row_xmask:2 row_xmask:4 row_xmask:8",
                "v_permlanex16",
            ),
        };
        let text = code.to_string();
        for name in in_row.split(' ').chain(across_rows.split(' ')) {
            ensure!(text.matches(name).count() == 1, "it needs one {name}");
        }
        let permutes = across_rows.matches("ds_bpermute").count();
        ensure!(
            code.count("ds_bpermute") == permutes,
            "it has a needless ds_bpermute"
        );
        folds_no_move(code)
    })
}

/// LLVM 22 folds a DPP move into some instructions in such a way that the wrong operand moves (its
/// pull requests 216835 and 218393). For gfx1100 it also emits DPP instructions with a constant
/// operand, which its own assembler refuses (201494).
fn folds_no_move(code: &Disassembly) -> Result<()> {
    let is_folded = |name: &&str| name.ends_with("_dpp") && *name != "v_mov_b32_dpp";
    let folded = code.mnemonics().find(is_folded);
    ensure!(folded.is_none(), "DPP is folded into {folded:?}");
    Ok(())
}

/// The kernel reduces across lanes, and never by `ds_bpermute`.
pub fn reduces_without_permutes(arch: Arch, code: &Disassembly) -> Result<()> {
    ensure!(
        code.mnemonics().any(|it| it.ends_with("_dpp")),
        "it has no DPP"
    );
    ensure!(code.count("ds_bpermute") == 0, "it has ds_bpermute");
    if arch.family() == Family::Rdna3 {
        folds_no_move(code)?;
    }
    Ok(())
}
