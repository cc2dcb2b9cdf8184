//! Chooses the tile for the conversions that end in `View::copy_from`. The tile is fitted closely to
//! the short side of the matrix, so its lengths need not be powers of two.

use wavetile::{Axis, Format, Target, TensorView, WIDEST_ACCESS};

use super::{
    kernels::WIDTH_UNIT,
    tiling::{THREADS, Tiling, fills},
};
use crate::lanes::run_between;

/// A lane loads up to about this many vectors of a tile that passes through LDS.
const LOADS: usize = 8;

/// The format of a tile in LDS: the narrower of the two, unless that has four bits. With formats of
/// one size, the tile is converted as it leaves LDS, where no lane is idle.
pub(super) fn staged_format(views: [&TensorView; 2]) -> Format {
    let [from, to] = views.map(TensorView::format);
    if from.is_packed() || to.bytes() < from.bytes() {
        to
    } else {
        from
    }
}

/// The bytes that an element takes as it is loaded, or in LDS if that is more.
fn loaded_size(views: [&TensorView; 2]) -> usize {
    views[0].format().bytes().max(staged_format(views).bytes())
}

/// Regions in which each lane loads 64 bytes or four vectors, and twice that for an output of bytes.
/// Each row is cut into equal parts: the fewest that fill a region well.
pub(super) fn region(sizes: [usize; 2], [rows, columns]: [usize; 2]) -> Tiling {
    let vector = run_between(sizes[0], sizes[1]);
    let per_lane = (64 / sizes[0]).min(4 * vector) * if sizes[1] == 1 { 2 } else { 1 };
    let area = THREADS * per_lane;
    let shape = |parts: usize| {
        let width = columns.div_ceil(parts).next_multiple_of(WIDTH_UNIT);
        [(area / width).min(rows), width]
    };
    let fewest = columns.div_ceil(area);
    let full = (fewest..fewest + 4)
        .map(shape)
        .find(|it| fills(it[0] * it[1], area));
    Tiling::plain(full.unwrap_or(shape(fewest)), vector)
}

/// Each lane loads whole columns of the tile, and neighbouring lanes take neighbouring columns.
pub(super) fn few_rows(target: &Target, views: [&TensorView; 2]) -> Tiling {
    let ([rows, columns], size) = (views[0].matrix_lengths(), loaded_size(views));
    let height = rows.next_multiple_of((WIDEST_ACCESS / size).min(rows.next_power_of_two()));
    let mut per_lane = 1
        << (LOADS * WIDEST_ACCESS / (height * size))
            .clamp(1, 4)
            .ilog2();
    while per_lane > 1 && !fills(columns, THREADS * per_lane) {
        per_lane /= 2;
    }
    Tiling {
        block: [1, target.wave_size],
        ..Tiling::plain([height, THREADS * per_lane], height)
    }
}

/// Short rows that are packed into lines of `line` rows, from a source that has vectors down its
/// columns. A wave loads 4 columns at once, since more lanes in one column would store to the same
/// banks of LDS. It loads 2 if that leaves fewer lanes idle.
pub(super) fn transposed_lines(target: &Target, views: [&TensorView; 2], line: usize) -> Tiling {
    let [rows, columns] = views[0].matrix_lengths();
    let (vector, waves) = (
        WIDEST_ACCESS / loaded_size(views),
        THREADS / target.wave_size,
    );
    let across = if fills(columns, 4) { 4 } else { 2 };
    let groups = columns.div_ceil(across);
    let waves_across = groups.div_ceil(LOADS).next_power_of_two().min(waves);
    let loads = groups.div_ceil(waves_across);
    let lanes_down = target.wave_size / across * (waves / waves_across);
    let height = lanes_down * vector * (LOADS / loads).max(1);
    // A tile has whole lines or a part of one, so a shorter tile may have fewer idle lanes.
    let used = |height: usize| match height / line {
        count @ 1.. if rows > line => (count * line) as f32 / height as f32,
        _ => line as f32 / line.next_multiple_of(height) as f32,
    };
    let half = lanes_down * vector * (LOADS / loads).div_ceil(2).max(1);
    let height = if used(half) > used(height) + 0.1 {
        half
    } else {
        height
    };
    Tiling {
        block: [1, across],
        ..Tiling::plain([height, across * waves_across * loads], vector)
    }
}

/// Short rows that are packed into lines, from any other source. It is finest `along` that axis.
pub(super) fn lines(views: [&TensorView; 2], along: Axis) -> Tiling {
    let (width, size) = (
        views[0].matrix_lengths()[1].next_power_of_two(),
        loaded_size(views),
    );
    let vector = match views[0].has_vectors_along(along) {
        true => width.min(8).min(WIDEST_ACCESS / size),
        false => 1,
    };
    let per_lane = 64 / views[1].format().bytes().max(size.min(2));
    Tiling::plain([THREADS * per_lane / width, width], vector)
}
