//! Sorts the axes of a conversion into a batch, rows and columns, so that each tile lies in long runs
//! of memory in both the source and the destination.

use wavetile::{Descriptor, Format, SECTOR, WIDEST_ACCESS};

use crate::SMALL;

/// A transposition merges further axes into a side of its matrix until that is this long.
const LONG_ENOUGH: usize = 512;
/// A side of this length has few ragged tiles, so it needs no further axes.
pub(super) const VERY_LONG: usize = 4096;
/// Rows of the destination are packed in LDS if they have up to this many elements.
const SHORT: usize = 128;
/// A lane can load a whole column of the source if that has up to this many elements and bytes.
const FEW: [usize; 2] = [64, 128];
/// `View::copy_from` is fast on misaligned rows from this many bytes on.
pub(super) const LONG_ROW: usize = 256;

/// Which way each side is contiguous in its matrices, and therefore which kernel converts them.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Form {
    /// Both are contiguous along the columns.
    Alike,
    /// The same, in rows that are misaligned or would fit a tile badly.
    Regions,
    /// The source is contiguous along the columns, and the destination along the rows.
    Crossed,
    /// The destination is contiguous along the columns, and the source along a few rows.
    FewRows,
    /// The destination has short rows, and the source is contiguous `along` this axis. Each `line`
    /// of rows lies end to end in the destination.
    Packed { along: wavetile::Axis, line: usize },
}

#[derive(Clone, Copy)]
pub(super) struct Axis {
    pub length: usize,
    /// Its stride in the source, and in the destination.
    pub strides: [usize; 2],
}

impl Axis {
    /// Whether its stride on one side is exactly the extent of `inner` there.
    fn continues(&self, inner: &Axis, side: usize) -> bool {
        Some(self.strides[side]) == inner.strides[side].checked_mul(inner.length)
    }
}

/// The axes of the batch, of the rows and of the columns. Each list runs from the innermost out.
pub(super) type Groups = [Vec<Axis>; 3];

pub(super) fn length(axes: &[Axis]) -> usize {
    axes.iter().map(|axis| axis.length).product()
}

/// The axes of a conversion, from the destination's innermost out, merged wherever both sides
/// allow. There is at least one. The result is `None` if a view has padding or an uneven merge.
pub(super) fn simplest(source: &Descriptor, destination: &Descriptor) -> Option<Vec<Axis>> {
    if source.is_padded() || destination.is_padded() {
        return None;
    }
    let mut axes = Vec::with_capacity(source.rank());
    for (axis, length) in source
        .lengths()
        .enumerate()
        .filter(|&(_, length)| length > 1)
    {
        axes.push(Axis {
            length,
            strides: [source.stride(axis)?, destination.stride(axis)?],
        });
    }
    axes.sort_by_key(|axis| axis.strides[1]);
    axes.dedup_by(|outer, inner| {
        let merges = outer.continues(inner, 0) && outer.continues(inner, 1);
        if merges {
            inner.length *= outer.length;
        }
        merges
    });
    if axes.is_empty() {
        axes.push(Axis {
            length: 1,
            strides: [1, 1],
        });
    }
    Some(axes)
}

/// Groups the [`simplest`] axes of a conversion between these `formats`.
pub(super) fn group(axes: Vec<Axis>, formats: [Format; 2]) -> (Form, Groups) {
    // The source's innermost axis, if that is not the destination's too.
    let finer = |&number: &usize| (1..axes[0].strides[0]).contains(&axes[number].strides[0]);
    let finest = (1..axes.len())
        .filter(finer)
        .min_by_key(|&number| axes[number].strides[0]);
    // The axes before `inner` make a row of the destination, and those before `dense` have no gaps.
    let inner = finest.unwrap_or(1);
    let dense = 1 + axes
        .windows(2)
        .take_while(|pair| pair[1].continues(&pair[0], 1))
        .count();
    let (row, sizes) = (length(&axes[..inner]), formats.map(Format::bytes));
    let may_stage = axes[0].strides[1] == 1 && !formats[1].is_packed() && length(&axes) >= SMALL;
    let is_short = row <= SHORT && !(row * sizes[1]).is_multiple_of(WIDEST_ACCESS);
    let packed = |along, groups: Groups| {
        (
            Form::Packed {
                along,
                line: length(&groups[1]),
            },
            groups,
        )
    };
    match (finest, may_stage && is_short && dense > inner) {
        (None, false) => (Form::Alike, in_order(axes, inner..usize::MAX, VERY_LONG)),
        (None, true) => packed(
            wavetile::Axis::Columns,
            in_order(axes, inner..dense, VERY_LONG),
        ),
        (Some(finest), false) => {
            transposed(axes, finest, sizes, may_stage && !formats[0].is_packed())
        }
        // Merging axes in the destination's order may prevent vector loads, so it stops earlier.
        (Some(finest), true) => in_lines(&axes, finest, sizes[1]).unwrap_or_else(|| {
            packed(
                wavetile::Axis::Rows,
                in_order(axes, inner..dense, 2 * LONG_ENOUGH),
            )
        }),
    }
}

/// The axes before `rows` become the columns. The rows take as many of the axes in that range as
/// they need to be `enough`.
fn in_order(mut axes: Vec<Axis>, rows: std::ops::Range<usize>, enough: usize) -> Groups {
    let (start, most) = (rows.start, rows.end.min(axes.len()));
    let end = (start..most).find(|&end| length(&axes[start..end]) >= enough);
    let batch = axes.split_off(end.unwrap_or(most));
    [batch, axes.split_off(start), axes]
}

/// Packs short rows into one line for each run of the source's `finest` axis. The rows then follow
/// the source's memory from one line to the next. That needs lines that are long enough to store
/// well, in elements of `size` bytes.
fn in_lines(axes: &[Axis], finest: usize, size: usize) -> Option<(Form, Groups)> {
    let (line, mut batch) = (axes[finest], axes[finest + 1..].to_vec());
    let next = batch.remove(batch.iter().position(|it| it.continues(&line, 0))?);
    let bytes = length(&axes[..=finest]) * size;
    let stores_well = bytes >= LONG_ROW || bytes.is_multiple_of(2 * SECTOR);
    let form = Form::Packed {
        along: wavetile::Axis::Rows,
        line: line.length,
    };
    (stores_well && line.length < VERY_LONG)
        .then(|| (form, [batch, vec![line, next], axes[..finest].to_vec()]))
}

/// Makes one side of the matrix from the source's `finest` axis, and the other from the
/// destination's.
fn transposed(
    mut axes: Vec<Axis>,
    finest: usize,
    sizes: [usize; 2],
    may_stage: bool,
) -> (Form, Groups) {
    let mut sides = [vec![axes.remove(finest)], vec![axes.remove(0)]];
    lengthen(&mut sides, &mut axes, sizes, [LONG_ENOUGH; 2]);
    let lengths = sides.each_ref().map(|side| length(side));
    let bytes = [0, 1].map(|side| lengths[side] * sizes[side]);
    let has_few_rows = sides[0][0].strides[0] == 1
        && lengths[0] <= FEW[0]
        && bytes[0] <= FEW[1]
        && lengths[1] >= LONG_ENOUGH / 2;
    if may_stage && has_few_rows && !(bytes[0] | bytes[1]).is_multiple_of(WIDEST_ACCESS) {
        lengthen(&mut sides, &mut axes, sizes, [0, VERY_LONG]);
        let [rows, columns] = sides;
        return (Form::FewRows, [axes, rows, columns]);
    }
    let [columns, rows] = sides;
    (Form::Crossed, [axes, rows, columns])
}

/// Gives each side the axes that continue its run of memory, until it has `enough` elements. The
/// side with the shorter run chooses first. A short run costs the destination more than the source,
/// since a store to part of a sector is slow.
fn lengthen(
    sides: &mut [Vec<Axis>; 2],
    rest: &mut Vec<Axis>,
    sizes: [usize; 2],
    enough: [usize; 2],
) {
    loop {
        let length = |side: usize| length(&sides[side]);
        let cost = |side: usize| match length(side) * sizes[side] {
            bytes if side == 1 && !bytes.is_multiple_of(SECTOR) => bytes / 4,
            bytes => bytes,
        };
        let next = |side: usize| {
            let outermost = sides[side].last()?;
            Some((
                side,
                rest.iter()
                    .position(|axis| axis.continues(outermost, side))?,
            ))
        };
        let short = [0, 1]
            .into_iter()
            .filter(|&side| length(side) < enough[side]);
        let Some((side, number)) = short.filter_map(next).min_by_key(|&(side, _)| cost(side))
        else {
            return;
        };
        sides[side].push(rest.remove(number));
    }
}
