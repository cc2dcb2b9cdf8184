//! Turns and merges the axes of a tensor, its outputs and its scales alike, so that the source runs
//! along long rows.

use wavetile::{Axis, Error, TensorView, quant::Block};

use super::tiling::is_small;

/// Views that still pair up as they did: element with element, and block with scale.
pub(super) struct Operands {
    pub source: TensorView,
    pub destinations: Vec<TensorView>,
    pub scales: TensorView,
    pub block: Block,
}

impl Operands {
    pub fn new(
        source: &TensorView,
        destinations: &[&TensorView],
        scales: &TensorView,
        block: Block,
    ) -> Result<Self, Error> {
        // A row of one element stays a small block, whichever way the axes turn.
        let block = match (block, source.matrix_lengths()) {
            (Block::Row, [_, 1]) | (Block::Column, [1, _]) => Block::Of(1, 1),
            _ => block,
        };
        let mut this = Self::unmerged(source, destinations, scales, block);
        this.merge();
        if runs_down(&this.source) {
            this = this.transposed()?;
            this.merge();
        }
        Ok(this)
    }

    pub fn unmerged(
        source: &TensorView,
        destinations: &[&TensorView],
        scales: &TensorView,
        block: Block,
    ) -> Self {
        Operands {
            source: source.clone(),
            destinations: destinations.iter().copied().cloned().collect(),
            scales: scales.clone(),
            block,
        }
    }

    pub fn transposed(self) -> Result<Self, Error> {
        let destinations = self.destinations.iter().map(TensorView::transpose);
        Ok(Operands {
            source: self.source.transpose()?,
            destinations: destinations.collect::<Result<_, _>>()?,
            scales: match self.block {
                Block::Tensor => self.scales,
                _ => self.scales.transpose()?,
            },
            block: self.block.transposed(),
        })
    }

    /// Merges neighbouring axes wherever every view allows it and no block would straddle the join.
    fn merge(&mut self) {
        // Few rows of some length gain less on the device than merging costs the host.
        if self.source.descriptor().rank() == 2
            && is_small(&self.source)
            && self.source.matrix_lengths()[1] >= 512
        {
            return;
        }
        for axis in (0..self.source.descriptor().rank() - 1).rev() {
            let descriptor = self.source.descriptor();
            let inner = descriptor.length(axis + 1);
            let keeps_blocks = match (descriptor.rank() - 2 - axis, self.block.lengths()) {
                (2.., _) | (_, [None, None]) => true,
                (1, [Some(rows), _]) => inner.is_multiple_of(rows),
                (0, [Some(1), Some(columns)]) => inner.is_multiple_of(columns),
                _ => false,
            };
            let scales = (self.block != Block::Tensor).then_some(&mut self.scales);
            let views = [&mut self.source].into_iter().chain(&mut self.destinations);
            let mut views: Vec<_> = views.chain(scales).collect();
            if keeps_blocks && views.iter().all(|view| continues(view, axis)) {
                let merged = views.iter().map(|view| {
                    let descriptor = view.descriptor().merge(axis);
                    descriptor.and_then(|descriptor| view.with_descriptor(descriptor))
                });
                if let Ok(merged) = merged.collect::<Result<Vec<_>, _>>() {
                    views
                        .iter_mut()
                        .zip(merged)
                        .for_each(|(view, new)| **view = new);
                }
            }
        }
    }
}

/// Whether `axis` takes up in memory where the next one ends.
fn continues(view: &TensorView, axis: usize) -> bool {
    let descriptor = view.descriptor();
    let [outer, inner] = [axis, axis + 1].map(|axis| descriptor.length(axis));
    let end = (descriptor.stride(axis + 1)).and_then(|stride| stride.checked_mul(inner));
    outer == 1 || inner == 1 || (end.is_some() && descriptor.stride(axis) == end)
}

/// Whether it is best walked down its columns. A vector is walked along its length.
pub(super) fn runs_down(view: &TensorView) -> bool {
    let [rows, columns] = view.matrix_lengths();
    rows > 1 && (columns == 1 || view.runs_along() == Axis::Rows)
}
