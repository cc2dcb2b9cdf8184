//! The host's description of an epilogue.

use super::Activation;
use crate::{Axis, Error, TensorView, quant::QuantizedTensor};

/// Where an epilogue's result goes, and how it is scaled on the way.
#[derive(Clone, Debug)]
pub struct Output {
    tensor: Destination<TensorView, QuantizedTensor>,
    transposed: bool,
}

/// An output: either a plain tensor `V` or a quantised tensor `Q`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Destination<V, Q> {
    Plain(V),
    /// Its scales are on the device already.
    Scaled(Q),
    /// The epilogue computes its scales.
    Quantized(Q),
    /// Row `n` of the result is added to the row of `target` that index `n` names.
    Scattered {
        target: V,
        indices: V,
        /// Whether the launch fills the target with zeros first.
        is_zeroed: bool,
    },
}

impl Destination<TensorView, QuantizedTensor> {
    /// The tensor that receives one value or code for each element of the result.
    pub(super) fn elements(&self) -> &TensorView {
        match self {
            Destination::Plain(tensor) | Destination::Scattered { target: tensor, .. } => tensor,
            Destination::Scaled(tensor) | Destination::Quantized(tensor) => tensor.codes(),
        }
    }

    /// The lengths of the result that this output receives.
    pub(super) fn lengths(&self) -> Vec<usize> {
        match self {
            Destination::Scattered {
                target, indices, ..
            } => vec![indices.descriptor().elements(), target.matrix_lengths()[1]],
            _ => self.elements().descriptor().lengths().collect(),
        }
    }

    pub(super) fn is_scattered(&self) -> bool {
        matches!(self, Destination::Scattered { .. })
    }
}

impl Output {
    /// Stores the result, rounded once to the format of `tensor`. An fp8 or e2m1 output saturates.
    pub fn new(tensor: &TensorView) -> Self {
        Self::to(Destination::Plain(tensor.clone()))
    }

    /// Divides the result by the scales that `tensor` holds already, and stores the codes.
    pub fn scaled(tensor: &QuantizedTensor) -> Self {
        Self::to(Destination::Scaled(tensor.clone()))
    }

    /// Computes a scale for each block of the result, and stores the scales and the codes. A tile
    /// must hold whole blocks, such as 1x128 or MX blocks. NVFP4's tensor scale must be on the
    /// device already.
    pub fn quantized(tensor: &QuantizedTensor) -> Self {
        Self::to(Destination::Quantized(tensor.clone()))
    }

    /// Adds row `n` of the result to row `indices[n]` of the f32 matrix `target`, on top of what
    /// `target` holds. The result has one row for each index. An index out of range, such as -1,
    /// adds nothing.
    ///
    /// The additions are [atomic](crate::Window::store_add), so a sum of several rows may differ in
    /// its last bits from run to run.
    pub fn scatter_add(target: &TensorView, indices: &TensorView) -> Self {
        Self::scattered(target, indices, false)
    }

    /// As [`scatter_add`](Self::scatter_add), but the launch fills `target` with zeros first.
    pub fn scatter_sum(target: &TensorView, indices: &TensorView) -> Self {
        Self::scattered(target, indices, true)
    }

    fn scattered(target: &TensorView, indices: &TensorView, is_zeroed: bool) -> Self {
        Self::to(Destination::Scattered {
            target: target.clone(),
            indices: indices.clone(),
            is_zeroed,
        })
    }

    fn to(tensor: Destination<TensorView, QuantizedTensor>) -> Self {
        Output {
            tensor,
            transposed: false,
        }
    }

    /// Stores the N x M transpose of the result instead. Scale blocks refer to the axes of that
    /// transposed tensor.
    #[must_use]
    pub fn transposed(self) -> Self {
        Output {
            transposed: !self.transposed,
            ..self
        }
    }

    /// This output's tensor as M x N, with any transposition undone.
    pub(super) fn upright(&self) -> Result<Destination<TensorView, QuantizedTensor>, Error> {
        Ok(match &self.tensor {
            tensor if !self.transposed => tensor.clone(),
            Destination::Plain(tensor) => Destination::Plain(tensor.transpose()?),
            Destination::Scaled(tensor) => Destination::Scaled(tensor.transpose()?),
            Destination::Quantized(tensor) => Destination::Quantized(tensor.transpose()?),
            Destination::Scattered { .. } => {
                return Err(Error::Product {
                    reason: "a scattered output cannot be `transposed`; pass the transpose of its \
                             tensor to `scatter_add` or `scatter_sum`"
                        .into(),
                });
            }
        })
    }

    /// Swaps `rows` and `columns` if this output is transposed.
    fn oriented<T: Copy>(&self, [rows, columns]: [T; 2]) -> [T; 2] {
        match self.transposed {
            true => [columns, rows],
            false => [rows, columns],
        }
    }
}

/// The terms and outputs of an [`Epilogue`](crate::Epilogue), for [`Plan::epilogue`](crate::Plan::epilogue).
///
/// The epilogue computes `z = alpha * scale[row] * scale[column] * accumulator + beta * c + bias`
/// in f32, and the result is `activation(z)`. A term that you do not ask for is not compiled into
/// the kernel. The terms' tensors may have any float format. A tensor without the result's batch
/// axes is broadcast over the batch.
#[derive(Clone, Debug)]
#[must_use]
pub struct EpilogueSpec {
    pub(super) outputs: Vec<Output>,
    pub(super) alpha: f32,
    pub(super) scales: [Option<TensorView>; 2],
    pub(super) c: Option<(f32, TensorView)>,
    pub(super) bias: [Option<TensorView>; 2],
    pub(super) activation: Activation,
    pub(super) is_gated: bool,
    pub(super) weights: Option<TensorView>,
    pub(super) offsets: Option<TensorView>,
    pub(super) amax: Option<TensorView>,
    /// Whether the amax keeps what it holds, and is not zeroed first.
    pub(super) accumulates: bool,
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
            is_gated: false,
            weights: None,
            offsets: None,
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

    /// Multiplies the accumulators by one scale for each row or each column. `scales` is a vector,
    /// or has the lengths `[.., M, 1]` or `[.., 1, N]`. If it has a single element, that scales the
    /// whole result.
    pub fn scales(mut self, axis: Axis, scales: &TensorView) -> Self {
        self.scales[axis.index()] = Some(scales.clone());
        self
    }

    /// Adds `beta * c`. If `beta` is 0, `c` is not read. `c` may be the same view as an output.
    pub fn beta(self, beta: f32, c: &TensorView) -> Self {
        EpilogueSpec {
            c: (beta != 0.0).then(|| (beta, c.clone())),
            ..self
        }
    }

    /// Adds one value for each row or each column. `bias` has the same shapes as in
    /// [`scales`](Self::scales). The bias of a linear layer has one value for each column.
    pub fn bias(mut self, axis: Axis, bias: &TensorView) -> Self {
        self.bias[axis.index()] = Some(bias.clone());
        self
    }

    /// Applies `activation` after all terms.
    pub fn activation(self, activation: Activation) -> Self {
        EpilogueSpec { activation, ..self }
    }

    /// Makes the result `activation(gate) * up`, where `gate` is the first half of the columns of z
    /// and `up` is the second half. B, and any column scales or bias, are therefore twice as wide
    /// as the result. A gated epilogue cannot have [`beta`](Self::beta).
    ///
    /// A tile of accumulators is then twice as wide as the plan's tile: it has the gate's columns,
    /// and then the same columns of `up`. A [pipeline](crate::PipelineSpec) arranges that for you.
    pub fn gated(self, activation: Activation) -> Self {
        EpilogueSpec {
            is_gated: true,
            ..self.activation(activation)
        }
    }

    /// Multiplies each row by its weight, after the bias and the activation. `weights` has the same
    /// shapes as the row [`scales`](Self::scales).
    pub fn weighted(self, weights: &TensorView) -> Self {
        EpilogueSpec {
            weights: Some(weights.clone()),
            ..self
        }
    }

    /// Divides the result's rows into groups.
    /// [`PipelineSpec::grouped`](crate::PipelineSpec::grouped) describes the `offsets`, and a
    /// grouped pipeline calls this for you.
    ///
    /// The first batch coordinate of an origin is then its group's number, and the epilogue stores
    /// only rows of that group. The column scales and bias may be `[groups, 1, N]`.
    pub fn grouped(self, offsets: &TensorView) -> Self {
        EpilogueSpec {
            offsets: Some(offsets.clone()),
            ..self
        }
    }

    /// Writes the result's greatest magnitude to `amax`, which has one f32 element. The magnitude
    /// is taken before any output's scale.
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

    /// The activation that the epilogue applies after all terms.
    pub fn activation_function(&self) -> Activation {
        self.activation
    }

    /// The lengths of the result: any batch axes, then M and N.
    pub fn lengths(&self) -> Result<Vec<usize>, Error> {
        Ok(self.outputs[0].upright()?.lengths())
    }

    /// The columns of the product for each column of the result: 2 if the epilogue is
    /// [gated](Self::gated), and otherwise 1.
    pub fn halves(&self) -> usize {
        1 + usize::from(self.is_gated)
    }

    /// The lengths of the product. They are those of the result, but N counts both [halves](Self::halves).
    pub fn product_lengths(&self) -> Result<Vec<usize>, Error> {
        let mut lengths = self.lengths()?;
        if let Some(columns) = lengths.last_mut() {
            *columns = columns.saturating_mul(self.halves());
        }
        Ok(lengths)
    }

    /// Whether the epilogue only stores the unchanged accumulators to one f32 tensor.
    pub fn only_stores_sums(&self) -> bool {
        let is_f32 = |it: &Output| matches!(&it.tensor, Destination::Plain(it) if it.format() == crate::Format::F32);
        let others = [&self.amax, &self.weights, &self.offsets];
        let mut tensors = self.scales.iter().chain(&self.bias).chain(others);
        matches!(&self.outputs[..], [only] if is_f32(only))
            && tensors.all(Option::is_none)
            && (self.alpha, self.activation) == (1.0, Activation::None)
            && self.c.is_none()
            && !self.is_gated
    }

    /// Whether a second launch could give a different result. That is so if `c` shares memory with
    /// an output, if the amax is accumulated, or if an output is [added to](Output::scatter_add).
    pub fn reads_an_output(&self) -> bool {
        let adds = |it: &Output| {
            matches!(
                it.tensor,
                Destination::Scattered {
                    is_zeroed: false,
                    ..
                }
            )
        };
        self.accumulates || self.is_in_place() || self.outputs.iter().any(adds)
    }

    /// Whether `c` shares memory with an output.
    pub(crate) fn is_in_place(&self) -> bool {
        let is_output = |c| {
            self.outputs
                .iter()
                .any(|it| it.tensor.elements().overlaps(c))
        };
        self.c.as_ref().is_some_and(|(_, c)| is_output(c))
    }

    /// The numbers that a tile's height and width must be multiples of, so that the tile holds
    /// whole blocks of computed scales.
    pub fn tile_multiple(&self) -> [usize; 2] {
        let blocks = self.computed_blocks([1; 2]);
        blocks.fold([1; 2], |multiple, block| {
            [0, 1].map(|axis| num_integer::lcm(multiple[axis], block[axis]))
        })
    }

    /// Whether the epilogue computes an amax or scales. The kernel then needs a little LDS for
    /// reductions, besides the LDS that it passes to the epilogue.
    pub fn reduces(&self) -> bool {
        self.amax.is_some() || self.computed_blocks([1; 2]).next().is_some()
    }

    /// The tensor of the only output, if there is exactly one, it is not scattered, and there is no
    /// `c` or gate.
    pub(crate) fn only_tensor(&self) -> Option<&TensorView> {
        match (&self.outputs[..], &self.c) {
            ([only], None) if !self.is_gated && !only.tensor.is_scattered() => {
                Some(only.tensor.elements())
            }
            _ => None,
        }
    }

    /// For each output with computed scales: the rows and columns of a `tile` that share one scale.
    pub(crate) fn computed_blocks(&self, tile: [usize; 2]) -> impl Iterator<Item = [usize; 2]> {
        self.outputs.iter().filter_map(move |output| {
            let Destination::Quantized(tensor) = &output.tensor else {
                return None;
            };
            let block = output.oriented(tensor.scheme().block().lengths());
            Some([0, 1].map(|axis| block[axis].unwrap_or(tile[axis])))
        })
    }

    /// Checks that a `tile` of the result suits the outputs' scale blocks.
    ///
    /// If the scales are computed, the tile must hold whole blocks; with a scale for each row, that
    /// means whole rows. If the scales are supplied, each side of the tile must be a multiple or a
    /// divisor of the block's side.
    pub fn check_tile(&self, tile: [usize; 2]) -> Result<(), Error> {
        for output in &self.outputs {
            let own = output.oriented(tile);
            let reason = match &output.tensor {
                Destination::Quantized(it) if !it.scheme().block().is_whole_in(own, it.codes()) => {
                    format!(
                        "a tile of {tile:?} does not hold whole blocks of {it}; use a tile that \
                         does or smaller blocks, or store the result unscaled and quantise that"
                    )
                }
                Destination::Scaled(it) if !it.scheme().block().nests_with(own) => format!(
                    "a tile of {tile:?} does not nest with the blocks of {it}; use a tile whose \
                     sides divide a block's, or are multiples of them"
                ),
                _ => continue,
            };
            return Err(Error::Tiling { reason });
        }
        Ok(())
    }

    /// Checks that the end of a group cannot fall inside a scale block of an output.
    pub(super) fn check_blocks_of_groups(&self) -> Result<(), Error> {
        let rows = |it: &QuantizedTensor| it.scheme().block().lengths()[0];
        for output in &self.outputs {
            let tensor = match output.upright()? {
                Destination::Quantized(it) if rows(&it) != Some(1) => it,
                Destination::Scaled(it) if rows(&it) > Some(1) => it,
                _ => continue,
            };
            return Err(Error::Quantization {
                reason: format!(
                    "several rows of {tensor} share a scale, but a group may end among them; use \
                     blocks of one row, such as 1x128"
                ),
            });
        }
        Ok(())
    }

    /// The narrowest format among the outputs whose rows are contiguous and not scattered, for
    /// [`Product::for_direct_store`](crate::Product::for_direct_store).
    pub fn row_format(&self) -> Option<crate::Format> {
        let outputs = self
            .outputs
            .iter()
            .filter_map(|output| output.upright().ok());
        let rows =
            outputs.filter(|it| !it.is_scattered() && it.elements().runs_along() == Axis::Columns);
        rows.map(|output| output.elements().format())
            .min_by_key(|format| format.bytes())
    }
}

/// Checks that `tensor` is a vector of integers, and returns its length. `what` names it in the error.
pub(crate) fn check_indices(what: &'static str, tensor: &TensorView) -> Result<usize, Error> {
    use crate::Format::{I8, I32, I64, U8, U32};
    tensor.check_format(what, &[I32, I64, U32, I8, U8])?;
    let descriptor = tensor.descriptor();
    match descriptor.rank() {
        1 => Ok(descriptor.elements()),
        _ => Err(Error::Lengths {
            what,
            found: descriptor.lengths().collect(),
            expected: vec![descriptor.elements()],
        }),
    }
}

/// Checks the `offsets` of the groups in a result of `lengths`, and returns the number of groups.
pub(crate) fn count_groups(offsets: &TensorView, lengths: &[usize]) -> Result<usize, Error> {
    let reason = match check_indices("vector of offsets", offsets)? {
        0 => "the offsets are empty; they hold the first row of each group, and then the end of the last".into(),
        _ if lengths.len() != 2 => {
            format!("a result in groups is one matrix with the rows of all groups, not {lengths:?}")
        }
        count => return Ok(count - 1),
    };
    Err(Error::Product { reason })
}
