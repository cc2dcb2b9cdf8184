//! Quantisation on the host, one element at a time. It shares no arithmetic with the kernels, and
//! is itself tested against NumPy.

use wavetile::{
    Format, Overflow,
    quant::{Block, Division, ScaleRounding, Scheme},
};

use crate::reference::{decode, encode};

/// For each element of a row-major tensor of `lengths`, the number of its block.
pub fn block_numbers(lengths: &[usize], block: Block) -> impl Iterator<Item = usize> + use<> {
    let length = |back| {
        lengths
            .len()
            .checked_sub(back)
            .map_or(1, |axis| lengths[axis])
    };
    let (rows, columns) = (length(2), length(1));
    let [height, width] = block.lengths();
    let (height, width) = (height.unwrap_or(rows), width.unwrap_or(columns));
    (0..lengths.iter().product()).map(move |number: usize| {
        let (matrix, row) = (number / columns / rows, number / columns % rows);
        let band = matrix * rows.div_ceil(height) + row / height;
        match block {
            Block::Tensor => 0,
            _ => band * columns.div_ceil(width) + number % columns / width,
        }
    })
}

/// Expands one value for each block to one value for each element.
pub fn spread(values: &[f32], lengths: &[usize], block: Block) -> Vec<f32> {
    block_numbers(lengths, block)
        .map(|number| values[number])
        .collect()
}

/// The greatest magnitude of each block, or NaN.
pub fn amax(values: &[f32], lengths: &[usize], block: Block) -> Vec<f32> {
    let mut largest = vec![0.0_f32; block.scale_lengths(lengths).iter().product()];
    for (value, number) in values.iter().zip(block_numbers(lengths, block)) {
        if value.is_nan() || value.abs() > largest[number] {
            largest[number] = value.abs();
        }
    }
    largest
}

fn divide(a: f32, b: f32, division: Division) -> f32 {
    match division {
        Division::Exact => a / b,
        Division::ByReciprocal => a * (1.0 / b),
    }
}

fn scale(amax: f32, scheme: Scheme) -> f32 {
    let recipe = scheme.recipe();
    if !amax.is_finite() {
        return if recipe.is_mx() { f32::NAN } else { amax };
    }
    let amax = amax.max(recipe.floor);
    let quotient = divide(amax, scheme.bound(), recipe.scale);
    let log = |value: f32| f64::from(value).log2();
    let exponent = match recipe.rounding {
        ScaleRounding::None => return quotient,
        ScaleRounding::PowerOfTwo | ScaleRounding::MxUp => log(quotient).ceil(),
        ScaleRounding::MxFloor => log(amax).floor() - log(scheme.bound()).floor(),
        ScaleRounding::MxEven => {
            (f64::from(amax) / 0.875).log2().floor() - log(scheme.bound()).floor()
        }
        other => panic!("{other:?} is not for fp8"),
    };
    exponent.clamp(-127.0, 127.0).exp2() as f32
}

/// The codes and the scales.
pub fn quantize(values: &[f32], lengths: &[usize], scheme: Scheme) -> (Vec<u8>, Vec<f32>) {
    let largest = amax(values, lengths, scheme.block()).into_iter();
    let scales: Vec<_> = largest.map(|amax| scale(amax, scheme)).collect();
    (quantize_with(values, lengths, &scales, scheme), scales)
}

/// Quantises with the given scales, and returns the codes.
pub fn quantize_with(values: &[f32], lengths: &[usize], scales: &[f32], scheme: Scheme) -> Vec<u8> {
    let pairs = values.iter().zip(spread(scales, lengths, scheme.block()));
    rounded(
        pairs.map(|(&x, scale)| divide(x, scale, scheme.recipe().element)),
        scheme,
    )
}

/// The codes of values that are scaled already.
pub fn rounded(values: impl Iterator<Item = f32>, scheme: Scheme) -> Vec<u8> {
    let bound = scheme.bound();
    let values: Vec<_> = values.map(|value| value.clamp(-bound, bound)).collect();
    encode(&values, scheme.format(), Overflow::Saturate)
}

/// Dequantises `codes` in format `from` to the bytes of format `to`, given the scale of each code.
pub fn dequantize(codes: &[u8], from: Format, scales: &[f32], to: Format) -> Vec<u8> {
    let product = |(q, &scale): (f32, &f32)| match q.is_finite() && scale.is_finite() {
        true => (q * scale).clamp(-to.largest(), to.largest()),
        false => q * scale,
    };
    let products: Vec<_> = decode(codes, from)
        .into_iter()
        .zip(scales)
        .map(product)
        .collect();
    encode(&products, to, Overflow::Saturate)
}
