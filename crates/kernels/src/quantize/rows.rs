//! The tile for a scale per row, which must hold a whole row.
//!
//! Each width of tile is a kernel of its own, so there are few widths, and some lanes lie beyond the
//! end of the row. Those lanes move no memory, but they take registers and issue instructions. An
//! aligned row needs few instructions for each byte, so it can leave half of its tile empty. A row
//! that must be realigned needs more, so its widths lie closer together.

use wavetile::{Target, TensorView, WIDEST_ACCESS};

use super::tiling::{CODES, HELD, THREADS, is_tall};

/// In elements. Each is at most twice the one before.
const ALIGNED_WIDTHS: &[usize] = &[512, 1024, 2048, 4096, 8192];
/// From 2048 on, each is at most 5/3 of the one before.
const REALIGNED_WIDTHS: &[usize] = &[512, 1024, 2048, 3072, 5120, 6144, 8192];
/// The most bytes of a row that a lane may hold.
const MOST_HELD_BYTES: usize = 128;

/// The tile, its threads and the neighbours that each lane loads, if a workgroup can hold a row.
pub(super) fn choose(target: &Target, source: &TensorView) -> Option<([usize; 2], usize, usize)> {
    let ([_, columns], wave) = (source.matrix_lengths(), target.wave_size);
    let is_aligned = columns.is_multiple_of(CODES) && source.is_aligned(WIDEST_ACCESS);
    let runs = width(source, is_aligned)? / CODES;
    let lanes = wave.min(1 << runs.trailing_zeros());
    // With a CU for each row, the kernel takes as long as one workgroup does. A long row is then
    // shared among twice as many waves.
    let rows = source.descriptor().elements() / columns.max(1);
    let is_spread = is_aligned && runs > THREADS && rows <= target.compute_units.unwrap_or(0);
    let usual = if is_spread { 1 } else { HELD / CODES };
    let most = MOST_HELD_BYTES / source.format().bytes() / CODES;
    let (mut waves, mut loads) = match runs {
        ..32 => (1, runs / lanes),
        _ => (runs / lanes, 1),
    };
    while waves % 2 == 0 && (loads < usual || (loads < most && waves * wave > 2 * THREADS)) {
        (waves, loads) = (waves / 2, loads * 2);
    }
    let stacked = (THREADS / 2 / (waves * wave)).max(1);
    let tile = [wave / lanes * stacked * usual.div_ceil(loads), runs * CODES];
    // A wave pays once for the ragged ends of all its rows, so it takes more if they are short.
    let run = match runs {
        16 | 32 | 64 if !is_aligned => HELD,
        _ => CODES,
    };
    let threads = stacked * waves * wave;
    (threads <= target.max_threads).then_some((tile, threads, run))
}

fn width(source: &TensorView, is_aligned: bool) -> Option<usize> {
    let [_, columns] = source.matrix_lengths();
    let widths = if is_aligned {
        ALIGNED_WIDTHS
    } else {
        REALIGNED_WIDTHS
    };
    let power = columns.max(CODES).checked_next_power_of_two()?;
    Some(match widths.iter().find(|&&width| width >= columns) {
        // A tile that fits is worth a further kernel once there are a great many rows.
        Some(&width) if is_tall(source) && width == widths[0] => {
            columns.max(CODES).next_multiple_of(power.min(128))
        }
        Some(_) if is_tall(source) && !is_aligned => columns.next_multiple_of((power / 8).max(256)),
        Some(&width) => width,
        // Few such workgroups fit a CU, so their lanes should not be idle.
        None => columns.next_multiple_of(power / 4),
    })
}
