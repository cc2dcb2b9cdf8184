//! Quantisation as ready calls: quantise, dequantise, amax and re-encode.
//!
//! No call allocates, reads back or waits. Views may have any strides, and so may scales.

mod arrange;
mod computed;
mod maxima;
mod reencode;
mod rescale;
mod rows;
mod tensor_scale;
mod tiling;

use cubecl::prelude::*;
use wavetile::{
    Error, Format, Plan, Target, TensorView, ViewArg,
    quant::{Block, QuantizedTensor, TensorScale},
};

use rescale::Rescaling;

/// The formats that hold values with no scale.
const UNSCALED: [Format; 3] = [Format::F32, Format::F16, Format::Bf16];

/// Where the greatest magnitudes go: an f32 view, aligned to 4 bytes.
#[derive(Clone, Copy, Debug)]
pub enum Amax<'a> {
    /// In place of what it holds.
    Reset(&'a TensorView),
    /// Into the running maximum that it holds, which is not negative.
    Accumulate(&'a TensorView),
}

impl<'a> Amax<'a> {
    fn view(self) -> &'a TensorView {
        let (Amax::Reset(view) | Amax::Accumulate(view)) = self;
        view
    }

    /// The argument for `view`, which has this amax's elements, in a kernel that raises them.
    fn bind(self, plan: &mut Plan, view: &TensorView) -> Result<ViewArg, Error> {
        match self {
            Amax::Reset(_) => plan.zeroed_output(view),
            Amax::Accumulate(_) => plan.output(view),
        }
    }
}

/// What [`quantize_with`] does besides writing the codes, from the same read.
#[derive(Clone, Copy, Debug, Default)]
pub struct Extras<'a> {
    /// The reciprocals of the output's scales. With them the codes are `x * r`, as in Transformer
    /// Engine, and the output's own scales are not read.
    pub inverse_scales: Option<&'a TensorView>,
    /// Receives the same codes with the last two axes swapped.
    pub transposed: Option<&'a TensorView>,
    /// Receives the amax of the whole source, with the lengths `[1]`.
    pub amax: Option<Amax<'a>>,
}

/// Computes the scales of `source`, and quantises it.
///
/// It is one kernel and one read where a workgroup can hold a block: up to 128 by 128, or a row of
/// up to 128 KiB that runs along memory in both tensors. Any other block, such as the whole tensor,
/// is read twice and needs f32 scales, aligned to 4 bytes. With e8m0 scales, a row, a column or a
/// whole tensor of that size is read once in any layout, more slowly where it runs across memory.
///
/// NVFP4's tensor scale takes a further read. If you have it already, call [`quantize_blocks`].
pub fn quantize(
    client: &Client,
    source: &TensorView,
    output: &QuantizedTensor,
) -> Result<(), Error> {
    check_quantizing(source, output)?;
    output.check_holds_computed_scales()?;
    computed::one(client, source, output, false)
}

/// As [`quantize`], but under the tensor scale that `output` holds already, so NVFP4 takes one read.
pub fn quantize_blocks(
    client: &Client,
    source: &TensorView,
    output: &QuantizedTensor,
) -> Result<(), Error> {
    check_quantizing(source, output)?;
    output.check_holds_computed_scales()?;
    computed::one(client, source, output, true)
}

/// Replaces the amax that `scale` holds with NVFP4's tensor scale for that amax.
///
/// To give several layers one tensor scale, [accumulate](Amax::Accumulate) their [`amax`] in its view,
/// call this once, and then call [`quantize_blocks`] for each layer.
pub fn amax_to_tensor_scale(client: &Client, scale: &TensorScale) -> Result<(), Error> {
    scale.view().check_format("tensor scale", &[Format::F32])?;
    maxima::into_scales(client, scale.view(), scale.scheme())
}

/// [`quantize`] of `source` into `output`, and of its transpose into `transposed`, each with its
/// own scales. Blocks of up to 128 by 128 take one kernel and one read.
pub fn quantize_both(
    client: &Client,
    source: &TensorView,
    output: &QuantizedTensor,
    transposed: &QuantizedTensor,
) -> Result<(), Error> {
    for (source, output) in [(source, output), (&source.transpose()?, transposed)] {
        check_quantizing(source, output)?;
        output.check_holds_computed_scales()?;
    }
    computed::both(client, source, output, transposed)
}

/// Writes the codes of `output`, under the scales that it holds already. The same read can also
/// give a transposed copy and the amax, as delayed scaling needs.
pub fn quantize_with(
    client: &Client,
    source: &TensorView,
    output: &QuantizedTensor,
    extras: Extras<'_>,
) -> Result<(), Error> {
    check_quantizing(source, output)?;
    let scheme = output.scheme();
    let (scaled, rescaling) = match extras.inverse_scales {
        None => (output.clone(), Rescaling::Divide),
        Some(_) if scheme.has_zero_points() || scheme.has_tensor_scale() => {
            return Err(Error::Quantization {
                reason: "inverse scales have no zero points and no tensor scale, but this scheme \
                         has one of those; leave `inverse_scales` out"
                    .into(),
            });
        }
        Some(inverses) => (
            QuantizedTensor::new(output.codes(), inverses, scheme)?,
            Rescaling::Multiply,
        ),
    };
    let transposed = extras.transposed.map(TensorView::transpose).transpose()?;
    if let Some(transposed) = &transposed {
        check_lengths(source, transposed)?;
        transposed.check_format("transposed output", &[scheme.format()])?;
    }
    if let Some(amax) = extras.amax {
        maxima::check(source, amax, Block::Tensor)?;
    }
    let destinations: Vec<_> = [output.codes()].into_iter().chain(&transposed).collect();
    let operands = arrange::Operands::of(source, &destinations, &scaled).arranged()?;
    rescale::run(client, (&operands, scheme), extras.amax, rescaling)
}

/// Multiplies each code by the scale of its block in f32, and rounds to the format of
/// `destination`. The product of a finite code and a finite scale saturates.
pub fn dequantize(
    client: &Client,
    source: &QuantizedTensor,
    destination: &TensorView,
) -> Result<(), Error> {
    dequantize_within(client, source, destination, destination.format())
}

/// As [`dequantize`], but a product saturates at the largest value of `range`. If that is too large
/// for `destination`, the product becomes infinite.
pub(crate) fn dequantize_within(
    client: &Client,
    source: &QuantizedTensor,
    destination: &TensorView,
    range: Format,
) -> Result<(), Error> {
    let (codes, block) = (source.codes(), source.scheme().block());
    destination.check_format("destination", &UNSCALED)?;
    check_lengths(codes, destination)?;
    check_block(block)?;
    let operands = arrange::Operands::of(codes, &[destination], source).arranged()?;
    let rescaling = Rescaling::Dequantize(range, destination.format());
    rescale::run(client, (&operands, source.scheme()), None, rescaling)
}

/// The greatest magnitude in each `block` of `source`. It keeps NaN.
pub fn amax(
    client: &Client,
    source: &TensorView,
    output: Amax<'_>,
    block: Block,
) -> Result<(), Error> {
    maxima::check(source, output, block)?;
    maxima::run(client, source, output, block)
}

/// Re-encodes OCP fp8 for a chip that has FNUZ: the codes stay and the scales double, so no finite
/// value changes. `output` may be the very same memory as `source`.
///
/// -0 becomes 0, and NaN and infinity become NaN. A scale of 2^127 or more has no double, and its
/// block then dequantises to no finite number.
pub fn reencode_fnuz(
    client: &Client,
    source: &QuantizedTensor,
    output: &QuantizedTensor,
) -> Result<(), Error> {
    reencode::run(client, source, output)
}

fn check_lengths(source: &TensorView, destination: &TensorView) -> Result<(), Error> {
    let [expected, found] = [source, destination].map(TensorView::descriptor);
    if found.lengths().eq(expected.lengths()) {
        return Ok(());
    }
    Err(Error::Lengths {
        what: "output",
        found: found.lengths().collect(),
        expected: expected.lengths().collect(),
    })
}

fn check_quantizing(source: &TensorView, output: &QuantizedTensor) -> Result<(), Error> {
    source.check_format("source", &UNSCALED)?;
    check_lengths(source, output.codes())?;
    check_block(output.scheme().block())
}

fn check_block(block: Block) -> Result<(), Error> {
    let mut lengths = block.lengths().into_iter().flatten();
    match lengths.all(usize::is_power_of_two) {
        true => Ok(()),
        false => Err(Error::Quantization {
            reason: format!(
                "the ready kernels take blocks whose sides are powers of two, not {block}"
            ),
        }),
    }
}

/// Checks the memory of a call of several kernels, before the first of them writes.
fn check_apart(target: Target, source: &TensorView, outputs: &[&TensorView]) -> Result<(), Error> {
    let mut plan = Plan::for_target(target, [1, 1], 1)?;
    plan.input(source)?;
    outputs.iter().try_for_each(|it| plan.output(it).map(drop))
}
