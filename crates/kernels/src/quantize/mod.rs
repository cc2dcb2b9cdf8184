//! Scaled fp8 as ready calls: quantise, dequantise, amax and re-encode.
//!
//! No call allocates, reads back or waits. Views may have any strides, and so may scales.

mod arrange;
mod computed;
mod maxima;
mod reencode;
mod rescale;
mod tiling;

use cubecl::prelude::*;
use wavetile::{
    Error, Format, Plan, Target, TensorView,
    quant::{Block, Scheme},
};

use rescale::Rescaling;

/// A quantised tensor: fp8 elements, and the scales that dequantise them.
#[derive(Clone, Copy, Debug)]
pub struct Scaled<'a> {
    /// The fp8 elements.
    pub elements: &'a TensorView,
    /// One scale for each block, with the lengths that [`Block::scale_lengths`] gives.
    pub scales: &'a TensorView,
}

/// What the caller has on the device for each block.
#[derive(Clone, Copy, Debug)]
pub enum Supplied<'a> {
    /// The `s` that dequantises: `q = x / s`, as the recipe divides.
    Scales(&'a TensorView),
    /// Its reciprocal: `q = x * r`.
    InverseScales(&'a TensorView),
}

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
}

/// What [`quantize_with`] writes from its one read.
#[derive(Clone, Copy, Debug, Default)]
pub struct Outputs<'a> {
    /// The fp8 elements, with the source's lengths.
    pub elements: Option<&'a TensorView>,
    /// The same elements with the last two axes swapped. The supplied scales still apply to them.
    pub transposed: Option<&'a TensorView>,
    /// The amax of the whole source, with the lengths `[1]`.
    pub amax: Option<Amax<'a>>,
}

/// Computes the scales of `source`, and quantises it.
///
/// It is one kernel and one read where a workgroup can hold a block: up to 128 by 128, or a row of
/// up to 128 KiB that runs along memory in both tensors. Any other block, such as the whole tensor,
/// is read twice and needs f32 scales, aligned to 4 bytes. With e8m0 scales, a row, a column or a
/// whole tensor of that size is read once in any layout, more slowly where it runs across memory.
pub fn quantize(
    client: &Client,
    source: &TensorView,
    output: Scaled<'_>,
    scheme: Scheme,
) -> Result<(), Error> {
    check_quantizing(source, output, scheme)?;
    computed::one(client, source, output, scheme)
}

/// [`quantize`] of `source` into `output`, and of its transpose into `transposed`, each with its
/// own scales. Blocks of up to 128 by 128 take one kernel and one read.
pub fn quantize_both(
    client: &Client,
    source: &TensorView,
    output: Scaled<'_>,
    transposed: Scaled<'_>,
    scheme: Scheme,
) -> Result<(), Error> {
    check_quantizing(source, output, scheme)?;
    check_quantizing(&source.transpose()?, transposed, scheme)?;
    computed::both(client, source, output, transposed, scheme)
}

/// Quantises with scales that are on the device already. The same read can also give a transposed
/// copy and the amax, as delayed scaling needs.
pub fn quantize_with(
    client: &Client,
    source: &TensorView,
    supplied: Supplied<'_>,
    outputs: Outputs<'_>,
    scheme: Scheme,
) -> Result<(), Error> {
    let (scales, rescaling) = match supplied {
        Supplied::Scales(view) => (view, Rescaling::Divide(scheme)),
        Supplied::InverseScales(view) => (view, Rescaling::Multiply(scheme)),
    };
    check_unscaled(source)?;
    check_supplied(source, scales, scheme.block())?;
    let transposed = outputs.transposed.map(TensorView::transpose).transpose()?;
    let destinations: Vec<_> = outputs.elements.into_iter().chain(&transposed).collect();
    for destination in &destinations {
        check_lengths(source, destination)?;
        scheme.check_elements(destination)?;
    }
    if let Some(amax) = outputs.amax {
        maxima::check(source, amax, Block::Tensor)?;
    }
    let block = scheme.block();
    let operands = arrange::Operands::new(source, &destinations, scales, block)?;
    rescale::run(client, &operands, outputs.amax, rescaling)
}

/// Multiplies each element by the scale of its `block` in f32, and rounds to the format of
/// `destination`. The product of a finite element and a finite scale saturates.
pub fn dequantize(
    client: &Client,
    source: Scaled<'_>,
    destination: &TensorView,
    block: Block,
) -> Result<(), Error> {
    let Scaled { elements, scales } = source;
    if elements.format().fp8_family().is_none() || destination.format().bytes() == 1 {
        let (from, to) = (elements.format(), destination.format());
        return refuse(format!(
            "dequantising takes fp8 to f32, f16 or bf16, not {from} to {to}"
        ));
    }
    check_lengths(elements, destination)?;
    check_supplied(elements, scales, block)?;
    let operands = arrange::Operands::new(elements, &[destination], scales, block)?;
    let rescaling = Rescaling::Dequantize(destination.format());
    rescale::run(client, &operands, None, rescaling)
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
pub fn reencode_fnuz(client: &Client, source: Scaled<'_>, output: Scaled<'_>) -> Result<(), Error> {
    reencode::run(client, source, output)
}

fn refuse<T>(reason: String) -> Result<T, Error> {
    Err(Error::Quantization { reason })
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

fn check_unscaled(source: &TensorView) -> Result<(), Error> {
    match source.format() {
        Format::F32 | Format::F16 | Format::Bf16 => Ok(()),
        format => refuse(format!("the source is {format}; dequantise it first")),
    }
}

fn check_quantizing(source: &TensorView, output: Scaled<'_>, scheme: Scheme) -> Result<(), Error> {
    check_unscaled(source)?;
    check_lengths(source, output.elements)?;
    check_block(scheme.block())?;
    scheme.check(output.elements, output.scales)
}

fn check_supplied(elements: &TensorView, scales: &TensorView, block: Block) -> Result<(), Error> {
    if scales.format().fp8_family().is_some() {
        let format = scales.format();
        return refuse(format!("scales are f32, f16, bf16 or e8m0, not {format}"));
    }
    check_block(block)?;
    block.check_scales(elements, scales)
}

fn check_block(block: Block) -> Result<(), Error> {
    let mut lengths = block.lengths().into_iter().flatten();
    match lengths.all(usize::is_power_of_two) {
        true => Ok(()),
        false => refuse(format!(
            "the ready kernels take blocks whose sides are powers of two, not {block}"
        )),
    }
}

/// Checks the memory of a call of several kernels, before the first of them writes.
fn check_apart(target: Target, source: &TensorView, outputs: &[&TensorView]) -> Result<(), Error> {
    let mut plan = Plan::for_target(target, [1, 1], 1)?;
    plan.input(source)?;
    outputs.iter().try_for_each(|it| plan.output(it).map(drop))
}
