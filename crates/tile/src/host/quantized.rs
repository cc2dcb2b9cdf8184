//! Checks quantised tensors against their schemes, and binds them to a plan.

use crate::{
    Error, Plan, TensorView, ViewArg,
    algebra::memory::scheme::{Part, Planned, refuse},
    quant::{Block, Scheme},
};

impl Block {
    /// Checks that `scales` has one element for each block of `elements`.
    pub fn check_scales(self, elements: &TensorView, scales: &TensorView) -> Result<(), Error> {
        self.check()?;
        let elements = elements.descriptor();
        let expected = || self.counts(elements.rank(), elements.lengths());
        if scales.descriptor().lengths().eq(expected()) {
            return Ok(());
        }
        Err(Error::Lengths {
            what: "tensor of scales",
            found: scales.descriptor().lengths().collect(),
            expected: expected().collect(),
        })
    }

    /// Whether tiles of `shape` hold whole blocks of `elements`.
    pub(crate) fn is_whole_in(self, shape: [usize; 2], elements: &TensorView) -> bool {
        let whole = (0..2).all(|axis| match self.lengths()[axis] {
            Some(length) => shape[axis].is_multiple_of(length),
            None => shape[axis] >= elements.matrix_lengths()[axis],
        });
        let mut batches = elements.descriptor().lengths().rev().skip(2);
        whole && (self != Block::Tensor || batches.all(|batch| batch <= 1))
    }
}

impl Scheme {
    /// Checks that `elements` and `scales` can receive a tensor quantised so.
    pub fn check(self, elements: &TensorView, scales: &TensorView) -> Result<(), Error> {
        self.check_elements(elements)?;
        self.check_scale_format(scales.format())?;
        self.block().check_scales(elements, scales)
    }

    /// Checks that `elements` has the scheme's format.
    pub fn check_elements(self, elements: &TensorView) -> Result<(), Error> {
        match (self.format(), elements.format()) {
            (format, found) if format == found => Ok(()),
            (format, found) => refuse(format!(
                "the scheme makes {format}, but the output is {found}"
            )),
        }
    }
}

impl TensorView {
    /// Checks that an amax can be raised atomically in each of its elements, which are f32. `what`
    /// names it in the error.
    pub fn check_atomic(&self, what: &str) -> Result<(), Error> {
        match self.is_aligned(size_of::<f32>()) {
            true => Ok(()),
            false => refuse(format!(
                "the {what} ({self}) is raised atomically, so it must start at a multiple of 4 bytes"
            )),
        }
    }
}

impl Plan {
    /// The arguments for the two views that [`Quantized::store`](crate::quant::Quantized::store) takes.
    /// It checks their formats and lengths, and that a tile holds whole blocks. The kernel must
    /// quantise with the same `scheme`.
    pub fn quantized_output(
        &mut self,
        scheme: Scheme,
        elements: &TensorView,
        scales: &TensorView,
    ) -> Result<[ViewArg; 2], Error> {
        scheme.check(elements, scales)?;
        let (tile, step, block) = (self.tile(), self.step(), scheme.block());
        if !(block.is_whole_in(tile, elements) && block.is_whole_in(step, elements)) {
            return refuse(format!(
                "a tile of {tile:?} does not hold whole blocks (`{block}`) of {elements}; use a \
                 tile that does, or bind both views with `Plan::output`, find amax first and use \
                 `Tile::quantize_with`"
            ));
        }
        let planned = |part| Planned { scheme, tile, part };
        Ok([
            self.output(elements)?.planned(planned(Part::Codes)),
            self.output(scales)?.planned(planned(Part::Scales)),
        ])
    }
}
