//! Turns and merges the axes of a tensor, its outputs and its scales alike, so that the source runs
//! along long rows.

use std::ops::Range;

use wavetile::{
    Axis, Error, TensorView, WIDEST_ACCESS,
    quant::{Block, QuantizedTensor, Scheme, TensorScale},
};

use super::tiling::{has_small_matrices, is_narrow, is_small, is_tall};

/// Views that still pair up as they did: element with element, and block with scale.
#[derive(Clone)]
pub(super) struct Operands {
    pub source: TensorView,
    pub destinations: Vec<TensorView>,
    pub scales: TensorView,
    pub block: Block,
    zero_points: Option<TensorView>,
    tensor_scale: Option<TensorScale>,
}

impl Operands {
    pub fn new(
        source: &TensorView,
        destinations: &[&TensorView],
        scales: &TensorView,
        block: Block,
    ) -> Result<Self, Error> {
        Self::unmerged(source, destinations, scales, block).arranged()
    }

    /// With the scales of `tensor`, and any zero points or tensor scale. Nothing is turned or merged yet.
    pub fn of(source: &TensorView, destinations: &[&TensorView], tensor: &QuantizedTensor) -> Self {
        Operands {
            zero_points: tensor.zero_points().cloned(),
            tensor_scale: tensor.tensor_scale().cloned(),
            ..Self::unmerged(
                source,
                destinations,
                tensor.scales(),
                tensor.scheme().block(),
            )
        }
    }

    /// The tensor that has its scales and these `codes`, given the `scheme` from before it was arranged.
    pub fn tensor(&self, codes: &TensorView, scheme: Scheme) -> Result<QuantizedTensor, Error> {
        let (zero_points, tensor_scale) = (self.zero_points.as_ref(), self.tensor_scale.as_ref());
        QuantizedTensor::from_parts(
            codes,
            &self.scales,
            zero_points,
            tensor_scale,
            scheme.with_block(self.block)?,
        )
    }

    /// Turned and merged.
    pub fn arranged(self) -> Result<Self, Error> {
        let mut this = self;
        if has_small_matrices(&this.source) || is_narrow(&this.source) {
            this = this.with_fitted_block()?;
        }
        // A row of one element stays a small block, whichever way the axes turn.
        if let (Block::Row, [_, 1]) | (Block::Column, [1, _]) =
            (this.block, this.source.matrix_lengths())
        {
            this.block = Block::Of(1, 1);
        }
        this.merge();
        // Small matrices can be stacked only as rows, whichever way they lie in memory.
        let stacks = this.block == Block::Row && has_small_matrices(&this.source);
        if runs_down(&this.source) && !stacks {
            this = this.transposed()?;
            this.merge();
        }
        if has_small_matrices(&this.source) {
            this.merge_where(|_, _| true);
        }
        Ok(this)
    }

    /// The same groups of elements under the smallest block that describes them, and as rows if
    /// they can be.
    pub fn with_fitted_block(mut self) -> Result<Self, Error> {
        let (lengths, rank) = (
            self.source.matrix_lengths(),
            self.source.descriptor().rank(),
        );
        let sides = self.block.lengths();
        let [rows, columns] = [0, 1].map(|axis| sides[axis].filter(|&side| side < lengths[axis]));
        match (rows, columns) {
            _ if self.block == Block::Tensor => {}
            (None, None) if rank == 1 || self.merge_axis(rank - 2) => self.block = Block::Row,
            (Some(1), None) => self.block = Block::Row,
            (None, Some(1)) if rank > 1 => {
                self.block = Block::Column;
                return self.transposed();
            }
            _ => {
                let whole = lengths.map(usize::next_power_of_two);
                self.block = Block::Of(rows.unwrap_or(whole[0]), columns.unwrap_or(whole[1]));
            }
        }
        Ok(self)
    }

    /// Where each block holds several whole rows that are too short to load well, the same blocks
    /// as long rows. The ragged last block of each matrix is a part of its own. The parts have
    /// no destinations.
    pub fn narrow_blocks_as_rows(&self) -> Option<Vec<Self>> {
        let (source, [rows, columns]) = (&self.source, self.source.matrix_lengths());
        let (Block::Of(height, width), axis) =
            (self.block, source.descriptor().rank().checked_sub(2)?)
        else {
            return None;
        };
        let is_cut = (2..rows).contains(&height) && width >= columns && columns < WIDEST_ACCESS;
        if !is_cut || !(has_small_matrices(source) || is_narrow(source)) || !continues(source, axis)
        {
            return None;
        }
        let whole = rows / height;
        let part = |blocks: Range<usize>, rows_in_each: usize| {
            let start = blocks.start * height;
            let band = source
                .descriptor()
                .slice(axis, start..start + blocks.len() * rows_in_each)?;
            let source =
                source.with_descriptor(band.merge(axis)?.split(axis, rows_in_each * columns)?)?;
            Self::new(&source, &[], &self.scales.slice(axis, blocks)?, Block::Row)
        };
        let last = (rows % height > 0).then(|| part(whole..whole + 1, rows % height));
        // Views whose axes cannot be sliced stay as they are.
        let parts = [part(0..whole, height)].into_iter().chain(last);
        parts.collect::<Result<_, Error>>().ok()
    }

    /// A tensor that has one scale, as one row.
    pub fn into_one_row(mut self) -> Self {
        if self.block == Block::Tensor {
            self.merge_where(|_, _| true);
            if self.source.descriptor().rank() == 1 {
                self.block = Block::Row;
            }
        }
        self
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
            zero_points: None,
            tensor_scale: None,
        }
    }

    pub fn transposed(self) -> Result<Self, Error> {
        let destinations = self.destinations.iter().map(TensorView::transpose);
        let of_blocks = |view: &TensorView| match self.block {
            Block::Tensor => Ok(view.clone()),
            _ => view.transpose(),
        };
        Ok(Operands {
            source: self.source.transpose()?,
            destinations: destinations.collect::<Result<_, _>>()?,
            scales: of_blocks(&self.scales)?,
            zero_points: self.zero_points.as_ref().map(of_blocks).transpose()?,
            tensor_scale: self.tensor_scale,
            block: self.block.transposed(),
        })
    }

    /// Merges the axes that continue in memory, wherever no block would straddle the join.
    fn merge(&mut self) {
        // A small matrix gains less on the device than merging costs the host, unless its rows are
        // short. Under one scale every dense matrix merges, so all of them share kernels.
        if self.source.descriptor().rank() == 2
            && self.block != Block::Tensor
            && is_small(&self.source)
            && !is_tall(&self.source)
        {
            return;
        }
        self.merge_where(continues);
    }

    /// Merges each axis with the next if every view passes `test`. Where an axis does not continue
    /// in memory, each access then costs a division.
    fn merge_where(&mut self, test: fn(&TensorView, usize) -> bool) {
        for axis in (0..self.source.descriptor().rank() - 1).rev() {
            let descriptor = self.source.descriptor();
            let inner = descriptor.length(axis + 1);
            let keeps_blocks = match (descriptor.rank() - 2 - axis, self.block.lengths()) {
                (2.., _) | (_, [None, None]) => true,
                (1, [Some(rows), _]) => inner.is_multiple_of(rows),
                (0, [Some(1), Some(columns)]) => inner.is_multiple_of(columns),
                _ => false,
            };
            if keeps_blocks && self.views().all(|view| test(view, axis)) {
                self.merge_axis(axis);
            }
        }
    }

    /// Merges `axis` with the next in every view, or else in none.
    fn merge_axis(&mut self, axis: usize) -> bool {
        // Matrices that each have a tensor scale must stay apart.
        if (self.tensor_scale.as_ref()).is_some_and(|it| it.view().descriptor().rank() > 1) {
            return false;
        }
        let merge = |view: &mut TensorView| view.with_descriptor(view.descriptor().merge(axis)?);
        let Ok(merged) = self.views().map(merge).collect::<Result<Vec<_>, _>>() else {
            return false;
        };
        self.views().zip(merged).for_each(|(view, new)| *view = new);
        true
    }

    /// Those that have the source's axes.
    fn views(&mut self) -> impl Iterator<Item = &mut TensorView> {
        let has_axes = self.block != Block::Tensor;
        let scales = [&mut self.scales]
            .into_iter()
            .chain(&mut self.zero_points)
            .filter(move |_| has_axes);
        let elements = [&mut self.source].into_iter().chain(&mut self.destinations);
        elements.chain(scales)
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

/// Whether a tile should be redistributed through LDS on its way to `destination`. Small matrices
/// would fill too little of such a tile.
pub(super) fn needs_transposing(destination: &TensorView) -> bool {
    runs_down(destination) && !has_small_matrices(destination) && !is_narrow(destination)
}
