//! Ready-made kernels that quantise, dequantise, compute an amax and re-encode fp8.
//!
//! No call allocates memory, reads data back to the host or waits for the device. All views,
//! including those of scales, may have any strides.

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

/// The formats of unquantised values, which need no scale.
const UNSCALED: [Format; 3] = [Format::F32, Format::F16, Format::Bf16];

/// Where to write an amax (the largest magnitude). The view must be f32, and aligned to 4 bytes.
#[derive(Clone, Copy, Debug)]
pub enum Amax<'a> {
    /// Overwrites the values in the view.
    Reset(&'a TensorView),
    /// Updates a running maximum in the view. The values already there must not be negative.
    Accumulate(&'a TensorView),
}

impl<'a> Amax<'a> {
    fn view(self) -> &'a TensorView {
        let (Amax::Reset(view) | Amax::Accumulate(view)) = self;
        view
    }

    /// Binds `view`, which covers elements of this amax, as the output of a kernel that updates it
    /// with an atomic maximum. For `Reset`, the view is zeroed first.
    fn bind(self, plan: &mut Plan, view: &TensorView) -> Result<ViewArg, Error> {
        match self {
            Amax::Reset(_) => plan.zeroed_output(view),
            Amax::Accumulate(_) => plan.output(view),
        }
    }
}

/// Optional inputs and outputs of [`quantize_with`]. The source is still read only once.
#[derive(Clone, Copy, Debug, Default)]
pub struct Extras<'a> {
    /// The reciprocals of the output's scales. If they are given, each value `x` is quantised as
    /// `x * r`, where `r` is its block's reciprocal, as in Transformer Engine. The output's own
    /// scales are then not read.
    pub inverse_scales: Option<&'a TensorView>,
    /// Receives the same codes with the last two axes swapped.
    pub transposed: Option<&'a TensorView>,
    /// Receives the amax of the whole source. Its view must have the lengths `[1]`.
    pub amax: Option<Amax<'a>>,
}

/// Computes the scales of `source`, and quantises it.
///
/// If a block fits in one workgroup, the call launches one kernel and reads the source once. That
/// is the case for blocks of up to 128 by 128, and for rows of up to 128 KiB that are contiguous in
/// both tensors. For any other block, such as the whole tensor, the source is read twice, and the
/// scales must be f32 and aligned to 4 bytes.
///
/// With e8m0 scales, a row, a column or a whole tensor of up to 128 KiB is read once in any layout,
/// although more slowly if it is not contiguous.
///
/// Computing NVFP4's tensor scale takes one more read of the source. If you already have that
/// scale, call [`quantize_blocks`].
pub fn quantize(
    client: &Client,
    source: &TensorView,
    output: &QuantizedTensor,
) -> Result<(), Error> {
    check_quantizing(source, output)?;
    output.check_holds_computed_scales()?;
    computed::one(client, source, output, false)
}

/// Like [`quantize`], but uses the tensor scale that is already in `output`, so quantising to NVFP4
/// reads the source only once.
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

/// Quantises `source` into `output`, and its transpose into `transposed`, as [`quantize`] does.
/// Each output gets its own scales. For blocks of up to 128 by 128, the call launches one kernel
/// and reads the source once.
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

/// Quantises `source` with the scales that are already in `output`. The same pass can also write a
/// transposed copy and the amax, which delayed scaling needs.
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

/// Like [`dequantize`], but a product saturates at the largest value of the format `range`. A
/// product that is still too large for `destination` becomes infinite.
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

/// Computes the largest magnitude in each `block` of `source`. If a block contains a NaN, its amax
/// is NaN.
pub fn amax(
    client: &Client,
    source: &TensorView,
    output: Amax<'_>,
    block: Block,
) -> Result<(), Error> {
    maxima::check(source, output, block)?;
    maxima::run(client, source, output, block)
}

/// Re-encodes OCP fp8 for a chip that uses the FNUZ formats. The codes keep their bits and the
/// scales are doubled, so no finite value changes. `output` may be exactly the same memory as
/// `source`.
///
/// -0 becomes 0, and both NaN and infinity become NaN. Doubling a scale of 2^127 or more overflows,
/// so no element of its block then dequantises to a finite number.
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

/// Checks that the source and the outputs do not overlap in memory. A call that launches several
/// kernels checks this first, so that it fails before anything is written.
fn check_apart(target: Target, source: &TensorView, outputs: &[&TensorView]) -> Result<(), Error> {
    let mut plan = Plan::for_target(target, [1, 1], 1)?;
    plan.input(source)?;
    outputs.iter().try_for_each(|it| plan.output(it).map(drop))
}
