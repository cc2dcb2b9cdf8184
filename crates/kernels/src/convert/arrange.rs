//! Reorders and merges the axes of two views, alike in both, into a batch of matrices whose tiles
//! lie in long runs of memory on both sides.

use std::cmp::Reverse;

use wavetile::{Descriptor, Error, TensorView};

/// A transposition merges further axes into a side of its matrix until that is this long.
const LONG_ENOUGH: usize = 512;

/// Two views of the same elements as before, which still pair up index by index.
pub(super) struct Arranged {
    pub source: TensorView,
    pub destination: TensorView,
    /// Whether the source runs along the columns and the destination along the rows.
    pub transposes: bool,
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
        let Some(mut axes) = simplest_axes(source.descriptor(), destination.descriptor()) else {
            let (source, destination) = (source.clone(), destination.clone());
            return Ok(Arranged {
                source,
                destination,
                transposes: false,
            });
        };
        // Each group lists its axes from the innermost out.
        let innermost = axes.pop().unwrap_or(Axis {
            length: 1,
            strides: [1, 1],
        });
        let mut sides = [Vec::new(), vec![innermost]];
        let finer = |axis: &Axis| (1..innermost.strides[0]).contains(&axis.strides[0]);
        let finest = (0..axes.len())
            .filter(|&n| finer(&axes[n]))
            .min_by_key(|&n| axes[n].strides[0]);
        if let Some(finest) = finest {
            sides[0].push(axes.remove(finest));
            lengthen(&mut sides, &mut axes);
        }
        axes.reverse();
        if finest.is_none() {
            keep_source_runs_together(&innermost, &mut axes);
        }
        let groups = [&axes, &sides[1], &sides[0]];
        Ok(Arranged {
            source: regroup(source, groups, 0)?,
            destination: regroup(destination, groups, 1)?,
            transposes: finest.is_some(),
        })
    }
}

/// The axes in the destination's order of memory, merged wherever both sides allow; `None` if a
/// view has an uneven merge of its own.
fn simplest_axes(source: &Descriptor, destination: &Descriptor) -> Option<Vec<Axis>> {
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
    axes.sort_by_key(|axis| Reverse(axis.strides[1]));
    axes.dedup_by(|inner, outer| {
        let merges = outer.continues(inner, 0) && outer.continues(inner, 1);
        if merges {
            *outer = Axis {
                length: outer.length * inner.length,
                ..*inner
            };
        }
        merges
    });
    Some(axes)
}

/// Gives each side, the shorter first, the axes that continue its run of memory.
fn lengthen(sides: &mut [Vec<Axis>; 2], rest: &mut Vec<Axis>) {
    loop {
        let length = |side: usize| {
            sides[side]
                .iter()
                .map(|axis| axis.length)
                .product::<usize>()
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
            .filter(|&side| length(side) < LONG_ENOUGH);
        let Some((side, number)) = short.filter_map(next).min_by_key(|&(side, _)| length(side))
        else {
            return;
        };
        sides[side].push(rest.remove(number));
    }
}

/// Where both sides share their innermost axis, brings the source's next axes forward, to just
/// after those that give the destination a long run. Short rows then meet their neighbours in the
/// cache on both sides.
fn keep_source_runs_together(innermost: &Axis, outer: &mut [Axis]) {
    let (mut run, mut kept) = (innermost.length, 0);
    while run < LONG_ENOUGH && kept < outer.len() {
        run *= outer[kept].length;
        kept += 1;
    }
    outer[kept..].sort_by_key(|axis| axis.strides[0]);
}

/// One side's view with one axis for each group that is not empty.
fn regroup(view: &TensorView, groups: [&Vec<Axis>; 3], side: usize) -> Result<TensorView, Error> {
    let (mut lengths, mut strides, mut rank) =
        ([0; wavetile::MAX_RANK], [0; wavetile::MAX_RANK], 0);
    for axis in groups.iter().flat_map(|group| group.iter().rev()) {
        (lengths[rank], strides[rank]) = (axis.length, axis.strides[side]);
        rank += 1;
    }
    let mut descriptor = Descriptor::new(&lengths[..rank], &strides[..rank])?
        .offset_by(view.descriptor().start())?;
    for (axis, group) in groups.iter().filter(|group| !group.is_empty()).enumerate() {
        for _ in 1..group.len() {
            descriptor = descriptor.merge(axis)?;
        }
    }
    view.with_descriptor(descriptor)
}
