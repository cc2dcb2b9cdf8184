//! The compiler keeps every access of the LDS microbenchmarks, and keeps it inside its loop.
//!
//! All microbenchmarks are compiled for gfx942 and gfx950 in the solver's layout. A few are also
//! compiled for every target in CK's layout. With `WAVETILE_EXHAUSTIVE` set, all are compiled for
//! every target in both layouts, with both hoisted and recomputed offsets.

use std::collections::HashSet;

use anyhow::{Result, ensure};
use cubecl::client::Client;
use wavetile::{Arch, Target};
use wavetile_inspect::{
    compile::{Disassembly, Kind},
    main_loop::Loop,
};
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

/// The compiler may unroll a loop further, so a compiled loop holds one or more whole iterations.
fn accesses_survive(code: &Disassembly) -> Result<()> {
    let loops = Loop::all(code);
    for kind in [Kind::LdsWrite, Kind::LdsRead] {
        let moved = |it: &Loop| it.bytes(kind);
        let turns: Vec<_> = loops.iter().map(moved).filter(|&bytes| bytes > 0).collect();
        ensure!(
            !turns.is_empty() && turns.iter().all(|bytes| bytes % TURN_BYTES == 0),
            "the loops of {kind:?} move {turns:?} bytes a lane, not {TURN_BYTES} a turn"
        );
    }
    Ok(())
}
