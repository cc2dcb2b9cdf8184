//! The LDS microbenchmarks keep all of their accesses, inside their loops.
//!
//! All of them are compiled for gfx942 and gfx950 in the solved layout, and a few for every target
//! in CK's layout too. With `WAVETILE_EXHAUSTIVE` set, all are for every target in both layouts,
//! with their offsets hoisted and recomputed.

use std::collections::HashSet;

use anyhow::{Result, ensure};
use cubecl::client::Client;
use wavetile::{Arch, Target};
use wavetile_inspect::compile::Disassembly;
use wavetile_suite::shuffle::{Choice, Loops, Offsets, Shuffle, TURN_BYTES};

use crate::Kernel;

pub fn kernels() -> [Kernel; 1] {
    [Kernel::new("cshuffle", launch).expecting(|_, code| accesses_survive(code))]
}

/// Launches each distinct kernel among the target's microbenchmarks.
fn launch(client: &Client) -> Result<()> {
    let (target, mut seen) = (Target::of(client)?, HashSet::new());
    let exhaustive = std::env::var_os("WAVETILE_EXHAUSTIVE").is_some();
    let in_full = matches!(target.arch, Some(Arch::Gfx942 | Arch::Gfx950));
    for shuffle in Shuffle::microbenchmarks(&target)? {
        for choice in [Choice::Ck, Choice::Solved] {
            let layout = shuffle.layout(&target, choice, 1)?;
            let usual = shuffle.name.ends_with("2x2_fp8") || (in_full && choice == Choice::Solved);
            for (offsets, wanted) in [(Offsets::Hoisted, usual), (Offsets::Recomputed, false)] {
                if (wanted || exhaustive) && seen.insert((shuffle.writer, layout, offsets)) {
                    Loops::new(client, &shuffle, choice, offsets, 1)?.launch([1, 1])?;
                }
            }
        }
    }
    Ok(())
}

/// The compiler may unroll a loop further, so each moves one or more whole turns.
fn accesses_survive(code: &Disassembly) -> Result<()> {
    let text = code.to_string();
    let lines: Vec<_> = text.lines().collect();
    // A branch's distance is printed as 16 bits with no sign.
    let goes_back = |line: &str| {
        let distance = line
            .rsplit(' ')
            .next()
            .and_then(|text| text.parse::<u16>().ok());
        distance.is_some_and(|distance| distance.cast_signed() < 0)
    };
    let blocks = lines.split_inclusive(|line| line.starts_with("s_cbranch"));
    let loops: Vec<_> = blocks
        .filter(|block| goes_back(block[block.len() - 1]))
        .collect();
    for verbs in [["ds_write", "ds_store"], ["ds_read", "ds_load"]] {
        let moved = |block: &&[&str]| -> usize {
            let names = block.iter().filter_map(|line| line.split(' ').next());
            let kinds =
                names.filter_map(|name| verbs.iter().find_map(|verb| name.strip_prefix(verb)));
            kinds.map(bytes).sum()
        };
        let turns: Vec<_> = loops.iter().map(moved).filter(|&bytes| bytes > 0).collect();
        ensure!(
            !turns.is_empty() && turns.iter().all(|bytes| bytes % TURN_BYTES == 0),
            "the loops of {verbs:?} move {turns:?} bytes a lane, not {TURN_BYTES} a turn"
        );
    }
    Ok(())
}

/// What an instruction moves for a lane, from the end of its name: `_b16_d16_hi`, `2st64_b32`.
fn bytes(kind: &str) -> usize {
    let bits = |part: &str| part.strip_prefix(['b', 'u', 'i'])?.parse::<usize>().ok();
    let addresses = if kind.starts_with('2') || kind.starts_with("_2addr") {
        2
    } else {
        1
    };
    addresses * kind.split('_').find_map(bits).unwrap_or(0) / 8
}
