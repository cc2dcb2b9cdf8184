//! How the convert and quantise kernels distribute a tile over lanes, on each kind of chip.
//!
//! NVIDIA's parameters were timed on an H100. AMD's follow published advice, the compiled code and
//! models; docs/quantisation.md has the figures.

use wavetile::{
    Axis, Banks, Distribution, Error, Plan, Target, TensorView, WIDEST_ACCESS, lds::Direction,
};

use crate::LARGE_SIDE;

/// The tuning parameters for one kind of chip.
#[derive(Clone, Copy, Debug)]
pub(crate) struct TuningRow {
    /// The most consecutive 16-byte loads that a lane makes in aligned rows. With several, a
    /// narrower result is stored in whole vectors, but each load uses only part of the cache lines
    /// that it touches.
    most_adjacent_loads: Option<usize>,
    /// The most bytes that each lane holds of a tile that passes through LDS in one piece. With
    /// fewer bytes, the same amount of LDS keeps more waves running.
    staged_bytes: usize,
    /// Whether the lanes that store a column together are limited to one pass over the LDS banks.
    short_columns: bool,
}

/// NVIDIA's caches fetch 32-byte sectors, and its SMs have plenty of LDS for each wave. An unknown
/// device gets these parameters too.
const NVIDIA: TuningRow = TuningRow {
    most_adjacent_loads: None,
    staged_bytes: 256,
    short_columns: false,
};

/// A wave of 32 lanes needs whole vectors to store 512 bytes at once. The authors of aiter timed one
/// and two adjacent loads on gfx1250, and two were faster.
const AMD_WAVE_32: TuningRow = TuningRow {
    most_adjacent_loads: None,
    staged_bytes: 64,
    short_columns: true,
};

/// A wave of 64 lanes stores 512 bytes with half vectors, so its loads can use whole cache lines.
/// IREE's guide to the MI300 advises such accesses, and CK Tile's quantisation makes them.
const AMD_WAVE_64: TuningRow = TuningRow {
    most_adjacent_loads: Some(1),
    ..AMD_WAVE_32
};

impl TuningRow {
    pub fn of(target: &Target) -> Self {
        match (target.arch.is_some_and(|it| it.is_amd()), target.wave_size) {
            (false, _) => NVIDIA,
            (true, ..=32) => AMD_WAVE_32,
            (true, _) => AMD_WAVE_64,
        }
    }

    /// The `usual` number of consecutive elements in a lane, limited to the loads that the chip
    /// prefers. A misaligned row keeps the usual number, which spreads the cost of realigning it.
    pub fn run(
        &self,
        usual: usize,
        source: &TensorView,
        destination: Option<&TensorView>,
    ) -> usize {
        let mut views = destination.into_iter().chain([source]);
        match self.most_adjacent_loads {
            Some(loads) if views.all(|view| view.is_aligned(WIDEST_ACCESS)) => {
                usual.min(loads * WIDEST_ACCESS / source.format().bytes())
            }
            _ => usual,
        }
    }

    /// The elements of `source` that each lane holds of a tile that passes through LDS in one piece.
    pub fn staged(&self, source: &TensorView) -> usize {
        (self.staged_bytes / source.format().bytes()).min(64)
    }
}

/// The consecutive elements in a lane, given the bytes in a `loaded` and in a `stored` element.
/// They fill one 16-byte store, unless that would need more than two 16-byte loads.
pub(crate) fn run_between(loaded: usize, stored: usize) -> usize {
    (WIDEST_ACCESS / stored).min(2 * WIDEST_ACCESS / loaded)
}

/// The bytes in half of the widest access.
pub(crate) const HALF_VECTOR: usize = WIDEST_ACCESS / 2;

/// Whether a kernel should access `view` in half vectors along `axis`: its rows start and end on
/// those, but not on whole vectors. They then need no realigning. That takes a further kernel,
/// which only a large matrix is worth.
pub(crate) fn has_half_vectors(view: &TensorView, axis: Axis) -> bool {
    let (lengths, format) = (view.matrix_lengths(), view.format());
    lengths.iter().any(|&length| length > LARGE_SIDE)
        && !format.is_packed()
        && view.has_vectors_along(axis)
        && (lengths[axis.index()] * format.bytes()).is_multiple_of(HALF_VECTOR)
        && view.is_aligned(HALF_VECTOR)
        && !view.is_aligned(WIDEST_ACCESS)
}

/// The most consecutive lanes that should go down one column of `destination`, if the chip has a limit.
///
/// Those lanes read different rows of LDS, which were written 16 bytes at a time. There is
/// therefore a bank conflict unless the banks have 16 bytes for each lane. The limit still lets
/// them store whole cache lines.
pub(crate) fn lanes_down_a_column(target: &Target, destination: &TensorView) -> Option<usize> {
    let banks = Banks::of_target(target)
        .rule(Direction::Load, Banks::WORD)
        .banks;
    let is_limited = TuningRow::of(target).short_columns && destination.is_aligned(WIDEST_ACCESS);
    is_limited.then_some(banks * Banks::WORD / WIDEST_ACCESS)
}

/// [`Plan::blocked`], but with neighbouring lanes down a column: all of a wave, or `most` of them.
pub(crate) fn down_columns(
    plan: &Plan,
    [rows, columns]: [usize; 2],
    most: Option<usize>,
) -> Result<Distribution, Error> {
    let ([height, width], workgroup) = (plan.tile(), plan.workgroup());
    let run = most.unwrap_or(workgroup.wave_size);
    Ok(
        Distribution::blocked_in_runs(workgroup, [width, height], [columns, rows], run)?
            .transposed(),
    )
}
