//! The four-bit and integer schemes on the host, one element at a time. It shares no arithmetic with
//! the kernels, and is itself tested against the libraries that define the recipes.

use wavetile::{
    Format, Overflow,
    quant::{ScaleRounding, Scheme},
};

use crate::{
    quantization::reference::{amax, block_numbers},
    reference::{decode, decode_exact, encode},
};

/// What a quantised tensor holds, in row-major order. A part that its scheme lacks is empty.
#[derive(Clone, Debug, Default)]
pub(crate) struct Parts {
    pub codes: Vec<u8>,
    pub scales: Vec<f32>,
    pub zero_points: Vec<u8>,
    /// One for the tensor, or one for each matrix.
    pub tensor_scales: Vec<f32>,
}

fn rounded(value: f32, format: Format) -> f32 {
    decode(&encode(&[value], format, Overflow::Saturate), format)[0]
}

/// The number of codes of an integer format, and the offset that the format adds to a signed code.
fn range(format: Format) -> (f32, f32) {
    match format {
        Format::I4 => (16.0, 0.0),
        Format::U4 => (16.0, 8.0),
        Format::I8 => (256.0, 0.0),
        Format::U8 => (256.0, 128.0),
        _ => (0.0, 0.0),
    }
}

/// The tensor scale of each of `count` equal parts of `values`, if the scheme has one.
pub(super) fn tensor_scales(values: &[f32], count: usize, scheme: Scheme) -> Vec<f32> {
    let scale = |part: &[f32]| {
        let amax = part.iter().fold(0.0_f32, |amax, x| amax.max(x.abs()));
        let scale = match scheme.recipe().rounding {
            ScaleRounding::NvMultiplier => amax / 2688.0,
            // PyTorch computes `number / tensor` as `tensor.reciprocal() * number`.
            _ => amax.recip() * 2688.0,
        };
        if scale == 0.0 || scale.is_infinite() {
            1.0
        } else {
            scale
        }
    };
    let parts = values.chunks(values.len() / count);
    (parts.filter(|_| scheme.has_tensor_scale()).map(scale)).collect()
}

fn mx_scale(amax: f32, scheme: Scheme) -> f32 {
    let (amax, bound) = (f64::from(amax), f64::from(scheme.format().largest()));
    let exponent = match scheme.recipe().rounding {
        ScaleRounding::MxFloor => amax.log2().floor() - bound.log2().floor(),
        ScaleRounding::MxEven => (amax / 0.875).log2().floor() - bound.log2().floor(),
        _ => (amax / bound).log2().ceil(),
    };
    exponent.clamp(-127.0, 127.0).exp2() as f32
}

fn nv_scale(amax: f32, tensor_scale: f32, scheme: Scheme) -> f32 {
    let or = |scale: f32, other: f32| if scale == 0.0 { other } else { scale };
    match scheme.recipe().rounding {
        ScaleRounding::NvMultiplier => {
            let scale = or(amax / (6.0 * tensor_scale), 1.0);
            rounded(scale.max(1.0 / 512.0), Format::E4m3)
        }
        _ => or(rounded(tensor_scale * (amax / 6.0), Format::E4m3), 0.125),
    }
}

/// The scale and the signed zero point of a block with the range `low` to `high`, which includes 0.
fn integer_scale([low, high]: [f32; 2], scheme: Scheme) -> (f32, f32) {
    let ((count, _), format) = (range(scheme.format()), scheme.scale_format());
    let scale = match scheme.has_zero_points() {
        true => (high - low) / (count - 1.0),
        false => high.max(-low) / ((count - 1.0) / 2.0),
    };
    let zero = (-count / 2.0 - low / scale).clamp(-count / 2.0, count / 2.0 - 1.0);
    let scale = match rounded(scale.min(format.largest()), format) {
        0.0 => 0.5_f32.powi(format.mantissa_bits() as i32),
        scale => scale,
    };
    (scale, (zero.round_ties_even() as i32) as f32)
}

impl Parts {
    /// Quantises finite `values` with the given tensor scales, and computes the block scales and zero
    /// points.
    pub fn of(values: &[f32], lengths: &[usize], scheme: Scheme, tensor_scales: Vec<f32>) -> Self {
        let largest = amax(values, lengths, scheme.block());
        let mut bounds = vec![[0.0_f32; 2]; largest.len()];
        for (&value, number) in values.iter().zip(block_numbers(lengths, scheme.block())) {
            bounds[number] = [bounds[number][0].min(value), bounds[number][1].max(value)];
        }
        let of_block = |number: usize| match scheme.format() {
            format if format.is_integer() => integer_scale(bounds[number], scheme),
            _ if scheme.has_tensor_scale() => {
                let tensor_scale = tensor_scales[number * tensor_scales.len() / largest.len()];
                (nv_scale(largest[number], tensor_scale, scheme), 0.0)
            }
            _ => (mx_scale(largest[number], scheme), 0.0),
        };
        let (scales, zeros): (Vec<_>, Vec<_>) = (0..largest.len()).map(of_block).unzip();
        let zeros = zeros.iter().filter(|_| scheme.has_zero_points());
        let zeros = Vec::from_iter(zeros.map(|zero| zero + range(scheme.format()).1));
        let parts = Parts {
            codes: Vec::new(),
            scales,
            zero_points: encode(&zeros, scheme.format(), Overflow::Saturate),
            tensor_scales,
        };
        parts.with_codes_of(values, lengths, scheme)
    }

    /// Quantises `values` with the existing scales and zero points.
    pub fn with_codes_of(self, values: &[f32], lengths: &[usize], scheme: Scheme) -> Self {
        let (format, offset) = (scheme.format(), range(scheme.format()).1);
        let code = |(x, (step, zero)): (&f32, (f32, f32))| match format.is_integer() {
            // Round the sum as a signed code, before adding the offset. f32 has finer steps near zero.
            true => (x / step + (zero - offset)).round_ties_even() + offset,
            false => x / step,
        };
        let codes = Vec::from_iter(values.iter().zip(self.steps(lengths, scheme)).map(code));
        Parts {
            codes: encode(&codes, format, Overflow::Saturate),
            ..self
        }
    }

    /// For each element, its combined block and tensor scale, and its zero point.
    fn steps(&self, lengths: &[usize], scheme: Scheme) -> Vec<(f32, f32)> {
        let zeros = decode_exact(&self.zero_points, scheme.format());
        let step = |number: usize| {
            let matrix = number * self.tensor_scales.len() / self.scales.len();
            let scale = match (self.tensor_scales.get(matrix), scheme.recipe().rounding) {
                (None, _) => self.scales[number],
                (Some(multiplier), ScaleRounding::NvMultiplier) => self.scales[number] * multiplier,
                (Some(divisor), _) => self.scales[number] / divisor,
            };
            (scale, zeros.get(number).map_or(0.0, |&zero| zero as f32))
        };
        block_numbers(lengths, scheme.block()).map(step).collect()
    }

    /// The values, as the bytes of `to`. A product that overflows saturates.
    pub fn dequantized(&self, lengths: &[usize], scheme: Scheme, to: Format) -> Vec<u8> {
        let codes = decode_exact(&self.codes, scheme.format()).into_iter();
        let value = |(code, (step, zero)): (f64, (f32, f32))| {
            ((code as f32 - zero) * step).clamp(-to.largest(), to.largest())
        };
        let values = Vec::from_iter(codes.zip(self.steps(lengths, scheme)).map(value));
        encode(&values, to, Overflow::Saturate)
    }
}
