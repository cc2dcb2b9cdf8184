//! Transposes and merges the axes of a source tensor so that its rows are long and contiguous. Its
//! outputs and scales are rearranged in the same way.

use std::ops::Range;

use wavetile::{
    Axis, Error, TensorView, WIDEST_ACCESS,
    quant::{Block, QuantizedTensor, Scheme, TensorScale},
};

use super::tiling::{has_small_matrices, is_narrow, is_small, is_tall};

/// The views of one call. They are always rearranged together, so each source element keeps its
/// destination element, and each block keeps its scale.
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

    /// Operands that use the scales of `tensor`, and its zero points and tensor scale if it has
    /// them. No axes are transposed or merged yet.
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

    /// Builds a quantised tensor from `codes` and the scales of these operands. `scheme` is the
    /// original scheme; its block is replaced with the rearranged one.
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

    /// Transposes the operands if the source is column-major, and merges their axes where possible.
    pub fn arranged(self) -> Result<Self, Error> {
        let mut this = self;
        if has_small_matrices(&this.source) || is_narrow(&this.source) {
            this = this.with_fitted_block()?;
        }
        // A row or column of one element becomes a 1x1 block, which stays small however the axes
        // are transposed or merged.
        if let (Block::Row, [_, 1]) | (Block::Column, [1, _]) =
            (this.block, this.source.matrix_lengths())
        {
            this.block = Block::Of(1, 1);
        }
        this.merge();
        // A batch of small matrices with a scale per row can be merged only by stacking their rows,
        // so it is not transposed even if it is column-major.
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

    /// Replaces the block with the smallest one that groups the same elements. Where possible, it
    /// rearranges the views so that each block is one row.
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

    /// If each block consists of several whole rows that are too short to load efficiently, returns
    /// operands in which each block is one long row.
    ///
    /// The first part covers the full blocks. If each matrix ends with a partial block, a second
    /// part covers those. The parts have no destinations.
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
        // If a view cannot be sliced in this way, the caller uses the original operands.
        let parts = [part(0..whole, height)].into_iter().chain(last);
        parts.collect::<Result<_, Error>>().ok()
    }

    /// If the whole tensor has one scale, flattens it into a single row where possible.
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

    /// Merges adjacent axes that one stride can describe, unless a block would then cross the
    /// boundary between two of the original rows or matrices.
    fn merge(&mut self) {
        // For a small matrix, merging costs more host time than it saves on the device, unless the
        // rows are short. A matrix with a per-tensor scale is merged regardless, so that all dense
        // matrices share the same kernels.
        if self.source.descriptor().rank() == 2
            && self.block != Block::Tensor
            && is_small(&self.source)
            && !is_tall(&self.source)
        {
            return;
        }
        self.merge_where(continues);
    }

    /// Merges each axis with the next if the blocks stay intact and every view passes `test`. If
    /// one stride cannot describe the two axes, each access to the merged axis costs a division.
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

    /// Merges `axis` with the next axis in every view, and returns true. If any view cannot be
    /// merged, changes nothing and returns false.
    fn merge_axis(&mut self, axis: usize) -> bool {
        // If each matrix of a batch has its own tensor scale, the matrices must stay separate.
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

    /// The views that have the same axes as the source. A per-tensor scale is not among them.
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

/// Whether one stride can describe `axis` and the next axis together. It can if a step along `axis`
/// spans the whole of the next axis, or if either has length 1.
fn continues(view: &TensorView, axis: usize) -> bool {
    let descriptor = view.descriptor();
    let [outer, inner] = [axis, axis + 1].map(|axis| descriptor.length(axis));
    let end = (descriptor.stride(axis + 1)).and_then(|stride| stride.checked_mul(inner));
    outer == 1 || inner == 1 || (end.is_some() && descriptor.stride(axis) == end)
}

/// Whether `view` is best traversed column by column, because it is column-major or has only one
/// column. A single row is always traversed as a row.
pub(super) fn runs_down(view: &TensorView) -> bool {
    let [rows, columns] = view.matrix_lengths();
    rows > 1 && (columns == 1 || view.runs_along() == Axis::Rows)
}

/// Whether a tile should be redistributed through LDS on its way to `destination`. Small matrices
/// would fill too little of such a tile.
pub(super) fn needs_transposing(destination: &TensorView) -> bool {
    runs_down(destination) && !has_small_matrices(destination) && !is_narrow(destination)
}
