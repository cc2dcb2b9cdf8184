//! What an epilogue is to do, as the host says it.

use super::Activation;
use crate::{Axis, Error, TensorView, quant::Scheme};

/// Where an epilogue's result goes, and how it is scaled on the way.
#[derive(Clone, Debug)]
pub struct Output {
    pub(super) elements: TensorView,
    pub(super) scales: Option<(Scaling, TensorView)>,
    transposed: bool,
}

/// Where an output's scales come from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Scaling {
    Supplied(Scheme),
    Computed(Scheme),
}

impl Output {
    /// The result, rounded once to the format of `elements`. Into fp8 it saturates.
    pub fn new(elements: &TensorView) -> Self {
        Output {
            elements: elements.clone(),
            scales: None,
            transposed: false,
        }
    }

    /// The result in fp8, divided by `scales` that are already on the device.
    pub fn scaled(elements: &TensorView, scales: &TensorView, scheme: Scheme) -> Self {
        Output {
            scales: Some((Scaling::Supplied(scheme), scales.clone())),
            ..Self::new(elements)
        }
    }

    /// The result in fp8, with a scale for each block that is computed and written to `scales`.
    /// A tile must hold whole blocks, such as 1x128 or MX ones.
    pub fn quantized(elements: &TensorView, scales: &TensorView, scheme: Scheme) -> Self {
        Output {
            scales: Some((Scaling::Computed(scheme), scales.clone())),
            ..Self::new(elements)
        }
    }

    /// Receives the N x M transpose of the result instead. Its blocks lie along its own rows.
    #[must_use]
    pub fn transposed(self) -> Self {
        Output {
            transposed: !self.transposed,
            ..self
        }
    }

    /// The same output, indexed as the result is.
    pub(super) fn upright(&self) -> Result<Self, Error> {
        if !self.transposed {
            return Ok(self.clone());
        }
        let scales = self.scales.as_ref().map(|(scaling, scales)| {
            let scaling = match scaling {
                Scaling::Supplied(scheme) => Scaling::Supplied(scheme.transposed()),
                Scaling::Computed(scheme) => Scaling::Computed(scheme.transposed()),
            };
            let single = scales.descriptor().rank() == 1;
            Ok::<_, Error>((
                scaling,
                if single {
                    scales.clone()
                } else {
                    scales.transpose()?
                },
            ))
        });
        Ok(Output {
            elements: self.elements.transpose()?,
            scales: scales.transpose()?,
            transposed: false,
        })
    }
}

/// The terms and outputs of an [`Epilogue`](crate::Epilogue), for [`Plan::epilogue`](crate::Plan::epilogue).
///
/// In f32, `z = alpha * scale[row] * scale[column] * accumulator + beta * c + bias`, and the
/// result is `activation(z)`. A term that is not asked for is not in the kernel. The operands may
/// have any format, and one without the result's batch axes is shared by the batch.
#[derive(Clone, Debug)]
#[must_use]
pub struct EpilogueSpec {
    pub(super) outputs: Vec<Output>,
    pub(super) alpha: f32,
    pub(super) scales: [Option<TensorView>; 2],
    pub(super) c: Option<(f32, TensorView)>,
    pub(super) bias: [Option<TensorView>; 2],
    pub(super) activation: Activation,
    pub(super) amax: Option<TensorView>,
    accumulates: bool,
}

impl EpilogueSpec {
    /// Stores the accumulators to `output`.
    pub fn new(output: Output) -> Self {
        EpilogueSpec {
            outputs: vec![output],
            alpha: 1.0,
            scales: [None, None],
            c: None,
            bias: [None, None],
            activation: Activation::None,
            amax: None,
            accumulates: false,
        }
    }

    /// Stores the same result to a further output, such as a transposed copy.
    pub fn also(mut self, output: Output) -> Self {
        self.outputs.push(output);
        self
    }

    /// Multiplies the accumulators by `alpha`.
    pub fn alpha(self, alpha: f32) -> Self {
        EpilogueSpec { alpha, ..self }
    }

    /// Multiplies by one scale for each of the rows or the columns: a vector, or `[.., M, 1]` or
    /// `[.., 1, N]`. A single element scales them all.
    pub fn scales(mut self, axis: Axis, scales: &TensorView) -> Self {
        self.scales[axis.index()] = Some(scales.clone());
        self
    }

    /// Adds `beta * c`. With a `beta` of 0, `c` is not read. It may be the very view of an output.
    pub fn beta(self, beta: f32, c: &TensorView) -> Self {
        EpilogueSpec {
            c: (beta != 0.0).then(|| (beta, c.clone())),
            ..self
        }
    }

    /// Adds one value for each of the rows or the columns, shaped as for [`scales`](Self::scales).
    /// A linear layer's bias has one for each column.
    pub fn bias(mut self, axis: Axis, bias: &TensorView) -> Self {
        self.bias[axis.index()] = Some(bias.clone());
        self
    }

    /// Applies `activation` after all terms.
    pub fn activation(self, activation: Activation) -> Self {
        EpilogueSpec { activation, ..self }
    }

    /// Writes the result's greatest magnitude, before any output's scale, to the one f32 of `amax`.
    pub fn amax(self, amax: &TensorView) -> Self {
        EpilogueSpec {
            amax: Some(amax.clone()),
            accumulates: false,
            ..self
        }
    }

    /// As [`amax`](Self::amax), but keeps what `amax` holds if that is greater.
    pub fn accumulated_amax(self, amax: &TensorView) -> Self {
        EpilogueSpec {
            accumulates: true,
            ..self.amax(amax)
        }
    }

    /// The amax that must be zeroed before the kernel runs.
    pub(super) fn amax_to_reset(&self) -> Option<&TensorView> {
        self.amax.as_ref().filter(|_| !self.accumulates)
    }

    /// The lengths of the result: any batch axes, then M and N.
    pub fn lengths(&self) -> Result<Vec<usize>, Error> {
        Ok(self.outputs[0]
            .upright()?
            .elements
            .descriptor()
            .lengths()
            .collect())
    }

    /// What the rows and columns of a tile must be multiples of, to hold whole blocks.
    pub fn tile_multiple(&self) -> [usize; 2] {
        let mut multiple = [1; 2];
        for output in &self.outputs {
            if let Some((Scaling::Computed(scheme), _)) = output.scales {
                let scheme = if output.transposed {
                    scheme.transposed()
                } else {
                    scheme
                };
                for (multiple, length) in multiple.iter_mut().zip(scheme.block().lengths()) {
                    *multiple = num_integer::lcm(*multiple, length.unwrap_or(1));
                }
            }
        }
        multiple
    }

    /// Checks that a `tile` of the result holds whole blocks of computed scales, which for a scale
    /// per row means whole rows, and that it nests with the blocks of supplied ones.
    pub fn check_tile(&self, tile: [usize; 2]) -> Result<(), Error> {
        for output in &self.outputs {
            let elements = &output.elements;
            let own = if output.transposed {
                [tile[1], tile[0]]
            } else {
                tile
            };
            let reason = match output.scales {
                Some((Scaling::Computed(scheme), _))
                    if !scheme.block().is_whole_in(own, elements) =>
                {
                    format!(
                        "a tile of {tile:?} does not hold whole blocks (`{}`) of {elements}; use a tile \
                     that does or smaller blocks, or store the result unscaled and quantise that",
                        scheme.block()
                    )
                }
                Some((Scaling::Supplied(scheme), _)) if !scheme.block().nests_with(own) => format!(
                    "a tile of {tile:?} does not nest with the blocks (`{}`) of {elements}; use a \
                     tile whose sides divide a block's, or are multiples of them",
                    scheme.block()
                ),
                _ => continue,
            };
            return Err(Error::Tiling { reason });
        }
        Ok(())
    }

    /// The narrowest format among the outputs whose rows are contiguous, for
    /// [`Product::for_direct_store`](crate::Product::for_direct_store).
    pub fn row_format(&self) -> Option<crate::Format> {
        let outputs = self
            .outputs
            .iter()
            .filter_map(|output| output.upright().ok());
        let rows = outputs.filter(|output| output.elements.runs_along() == Axis::Columns);
        rows.map(|output| output.elements.format())
            .min_by_key(|format| format.bytes())
    }
}
