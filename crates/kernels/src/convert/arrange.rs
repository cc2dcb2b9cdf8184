//! Reorders and merges the axes of two views, alike in both, into a batch of matrices whose tiles
//! lie in long runs of memory on both sides.

use wavetile::{Descriptor, Error, Format, TensorView};

use crate::SMALL;

/// A transposition merges further axes into a side of its matrix until that is this long.
const LONG_ENOUGH: usize = 512;
/// Otherwise the rows take further axes until there are this many, so that few tiles are ragged.
const ENOUGH_ROWS: usize = 4096;
/// Rows of the destination up to this length are worth packing.
const SHORT: usize = 64;

/// Two views of the same elements as before, which still pair up index by index.
pub(super) struct Arranged {
    pub source: TensorView,
    pub destination: TensorView,
    pub form: Form,
}

/// How the two sides run through their matrices.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Form {
    /// Both along the columns.
    Alike,
    /// The source along the columns, and the destination along the rows.
    Crossed,
    /// The destination along short rows that lie end to end, and the source along this axis.
    Packed(wavetile::Axis),
}

#[derive(Clone, Copy)]
struct Axis {
    length: usize,
    /// In the source, and in the destination.
    strides: [usize; 2],
}

impl Axis {
    /// Whether it takes up, on one side, where `inner` ends.
    fn continues(&self, inner: &Axis, side: usize) -> bool {
        Some(self.strides[side]) == inner.strides[side].checked_mul(inner.length)
    }
}

impl Arranged {
    pub fn new(source: &TensorView, destination: &TensorView) -> Result<Self, Error> {
        let Some(axes) = simplest_axes(source.descriptor(), destination.descriptor()) else {
            let (source, destination) = (source.clone(), destination.clone());
            return Ok(Arranged {
                source,
                destination,
                form: Form::Alike,
            });
        };
        let (form, mut groups) = group(axes, destination.format());
        // Workgroups that run together then meet the source's neighbours in the cache too.
        groups[0].sort_by_key(|axis| axis.strides[0]);
        Ok(Arranged {
            source: regroup(source, &groups, 0)?,
            destination: regroup(destination, &groups, 1)?,
            form,
        })
    }
}

/// Sorts axes into the batch, the rows and the columns. Every list runs from the innermost out.
fn group(mut axes: Vec<Axis>, format: Format) -> (Form, [Vec<Axis>; 3]) {
    let finer = |&number: &usize| (1..axes[0].strides[0]).contains(&axes[number].strides[0]);
    let finest = (1..axes.len())
        .filter(finer)
        .min_by_key(|&number| axes[number].strides[0]);
    let inner = finest.unwrap_or(1);
    let dense = 1 + axes
        .windows(2)
        .take_while(|pair| pair[1].continues(&pair[0], 1))
        .count();
    let row = length(&axes[..inner]);
    let packs = axes[0].strides[1] == 1
        && dense > inner
        && row <= SHORT
        && !row.is_multiple_of(format.per_vector())
        && !format.is_packed()
        && length(&axes) >= SMALL;
    let (form, most, enough) = match (finest, packs) {
        (Some(finest), false) => {
            let mut sides = [vec![axes.remove(finest)], vec![axes.remove(0)]];
            lengthen(&mut sides, &mut axes);
            let [columns, rows] = sides;
            return (Form::Crossed, [axes, rows, columns]);
        }
        // A merge would end the source's vectors, so it has to gain more here.
        (Some(_), true) => (Form::Packed(wavetile::Axis::Rows), dense, 2 * LONG_ENOUGH),
        (None, true) => (Form::Packed(wavetile::Axis::Columns), dense, ENOUGH_ROWS),
        (None, false) => (Form::Alike, axes.len(), ENOUGH_ROWS),
    };
    let end = (inner..most).find(|&end| length(&axes[inner..end]) >= enough);
    let batch = axes.split_off(end.unwrap_or(most));
    (form, [batch, axes.split_off(inner), axes])
}

fn length(axes: &[Axis]) -> usize {
    axes.iter().map(|axis| axis.length).product()
}

/// One or more axes, from the destination's innermost out, merged wherever both sides allow; `None`
/// if a view has padding or an uneven merge of its own.
fn simplest_axes(source: &Descriptor, destination: &Descriptor) -> Option<Vec<Axis>> {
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

/// Gives each side, the shorter first, the axes that continue its run of memory.
fn lengthen(sides: &mut [Vec<Axis>; 2], rest: &mut Vec<Axis>) {
    loop {
        let length = |side: usize| length(&sides[side]);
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
            .filter(|&side| length(side) < LONG_ENOUGH);
        let Some((side, number)) = short.filter_map(next).min_by_key(|&(side, _)| length(side))
        else {
            return;
        };
        sides[side].push(rest.remove(number));
    }
}

/// One side's view with one axis for each group that is not empty.
fn regroup(view: &TensorView, groups: &[Vec<Axis>; 3], side: usize) -> Result<TensorView, Error> {
    let (mut lengths, mut strides, mut rank) =
        ([0; wavetile::MAX_RANK], [0; wavetile::MAX_RANK], 0);
    for axis in groups.iter().flat_map(|group| group.iter().rev()) {
        (lengths[rank], strides[rank]) = (axis.length, axis.strides[side]);
        rank += 1;
    }
    let mut descriptor = Descriptor::new(&lengths[..rank], &strides[..rank])?;
    if let start @ 1.. = view.descriptor().start() {
        descriptor = descriptor.offset_by(start)?;
    }
    for (axis, group) in groups.iter().filter(|group| !group.is_empty()).enumerate() {
        for _ in 1..group.len() {
            descriptor = descriptor.merge(axis)?;
        }
    }
    view.with_descriptor(descriptor)
}
