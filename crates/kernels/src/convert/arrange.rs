//! Reorders and merges the axes of two views, in the same way for both, into a batch of matrices.

use wavetile::{Descriptor, Error, TensorView, WIDEST_ACCESS};

use super::axes::{self, Form, Groups, LONG_ROW, VERY_LONG, length};
use crate::SMALL;

/// Two views of the same elements as before. They still pair up index by index, except that a
/// [`Form::Packed`] has each line of the destination as one row.
pub(super) struct Arranged {
    pub source: TensorView,
    pub destination: TensorView,
    pub form: Form,
}

impl Arranged {
    pub fn new(source: &TensorView, destination: &TensorView) -> Result<Self, Error> {
        let Some(axes) = axes::simplest(source.descriptor(), destination.descriptor()) else {
            let (source, destination) = (source.clone(), destination.clone());
            return Ok(Arranged {
                source,
                destination,
                form: Form::Alike,
            });
        };
        let (mut form, mut groups) =
            axes::group(axes, [source, destination].map(TensorView::format));
        // Workgroups that run together then read neighbouring memory of the source.
        groups[0].sort_by_key(|axis| axis.strides[0]);
        let source = regroup(source, &groups, 0)?;
        let destination = match form {
            Form::Packed { line, .. } => as_lines(destination, groups, line)?,
            _ => regroup(destination, &groups, 1)?,
        };
        if form == Form::Alike && suits_regions([&source, &destination]) {
            form = Form::Regions;
        }
        Ok(Arranged {
            source,
            destination,
            form,
        })
    }
}

/// Whether `View::copy_from` would be faster than windows.
fn suits_regions(views: [&TensorView; 2]) -> bool {
    let is_contiguous = |view: &&TensorView| {
        let descriptor = view.descriptor();
        descriptor.stride(descriptor.rank() - 1) == Some(1) && !view.format().is_packed()
    };
    let ([_, columns], destination) = (views[1].matrix_lengths(), views[1]);
    let fits_badly = columns < VERY_LONG && !columns.is_power_of_two();
    destination.descriptor().elements() >= SMALL
        && views.iter().all(is_contiguous)
        && columns * destination.format().bytes() >= LONG_ROW
        && (fits_badly || !destination.is_aligned(WIDEST_ACCESS))
}

/// The destination of a [`Form::Packed`], with each `line` of its rows as one row.
fn as_lines(view: &TensorView, groups: Groups, line: usize) -> Result<TensorView, Error> {
    let [batch, mut rows, mut columns] = groups;
    let inner = (0..=rows.len()).find(|&end| length(&rows[..end]) == line);
    columns.extend(rows.drain(..inner.expect("a line is made of whole axes")));
    let is_one_line = rows.is_empty();
    let lines = regroup(view, &[batch, rows, columns], 1)?;
    let (descriptor, last) = (lines.descriptor(), lines.descriptor().rank() - 1);
    match is_one_line {
        true => lines.with_descriptor(descriptor.split(last, descriptor.length(last))?),
        false => Ok(lines),
    }
}

/// One side's view with one axis for each group that is not empty.
fn regroup(view: &TensorView, groups: &Groups, side: usize) -> Result<TensorView, Error> {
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
