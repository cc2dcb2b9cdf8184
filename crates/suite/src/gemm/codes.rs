//! Quantised operands of random codes and scales, with their values on the host.

use anyhow::Result;
use cubecl::client::Client;
use fastrand::Rng;
use wavetile::{
    Descriptor, Format, Overflow, TensorView,
    quant::{Block, QuantizedTensor, Recipe, Scheme, TensorDivisor, TensorMultiplier, TensorScale},
};

use crate::reference;

/// The magnitudes of e2m1, from OCP's specification.
pub(super) const E2M1: [f32; 8] = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0];

/// Matrices whose blocks lie along their rows, such as N x K weights.
pub(super) struct Codes {
    pub tensor: QuantizedTensor,
    /// `(q - z) * s` of each element, in row-major order.
    products: Vec<f32>,
    /// The factor that each matrix's tensor scale applies to its values.
    factors: Vec<f64>,
}

/// Integer codes in groups of `length`, or in whole rows, with scales of `scale_format`.
pub(super) fn integers(
    format: Format,
    length: Option<usize>,
    scale_format: Format,
) -> Result<Scheme> {
    let block = length.map_or(Block::Row, |length| Block::Of(1, length));
    Ok(Scheme::new(format, block, Recipe::INTEGER)?.with_scale_format(scale_format)?)
}

/// A random element of `format`: its bits and its value. If `is_scale`, the value is positive.
fn draw(rng: &mut Rng, format: Format, is_scale: bool) -> (u32, f32) {
    let code = rng.u32(..) >> (32 - format.bits());
    match format {
        Format::E2m1 => (
            code,
            E2M1[code as usize % 8] * [1.0, -1.0][code as usize / 8],
        ),
        Format::I4 => (code, (code ^ 8) as f32 - 8.0),
        Format::I8 => (code, (code ^ 128) as f32 - 128.0),
        Format::U4 | Format::U8 => (code, code as f32),
        Format::E8m0 => (124 + code % 5, 2_f32.powi(code as i32 % 5 - 3)),
        _ => {
            let value = if is_scale {
                rng.f32() + 0.25
            } else {
                8.0 * rng.f32() - 4.0
            };
            let bytes = reference::encode(&[value], format, Overflow::Saturate);
            let code = reference::codes(&bytes, format).sum();
            (code, reference::decode(&bytes, format)[0])
        }
    }
}

/// A tensor of random elements with their values. With `is_across`, its columns are contiguous.
fn drawn(
    client: &Client,
    rng: &mut Rng,
    (format, is_scale): (Format, bool),
    (lengths, is_across): (&[usize], bool),
) -> Result<(TensorView, Vec<f32>)> {
    let (mut stored, rank) = (lengths.to_vec(), lengths.len());
    stored[rank - 2..].rotate_left(is_across.into());
    let dense = Descriptor::dense(&stored)?;
    let descriptor = if is_across { dense.transpose()? } else { dense };
    let (mut bytes, mut values) = (
        vec![0_u8; (descriptor.span() * format.bits()).div_ceil(8)],
        Vec::new(),
    );
    for place in descriptor.places().flatten() {
        let (code, value) = draw(rng, format, is_scale);
        for bit in 0..format.bits() {
            let at = place * format.bits() + bit;
            bytes[at / 8] |= ((code >> bit & 1) as u8) << (at % 8);
        }
        values.push(value);
    }
    Ok((
        TensorView::new(&client.create_from_slice(&bytes), format, descriptor)?,
        values,
    ))
}

impl Codes {
    /// Random codes and scales, seeded by the lengths. Each matrix has its own tensor scale, if the
    /// scheme has one.
    pub fn new(
        client: &Client,
        scheme: Scheme,
        lengths: &[usize],
        is_across: bool,
    ) -> Result<Self> {
        let rng = &mut Rng::with_seed(lengths.iter().product::<usize>() as u64);
        let (blocks, batch) = (
            scheme.block().scale_lengths(lengths),
            &lengths[..lengths.len() - 2],
        );
        let of_codes = (scheme.format(), false);
        let (codes, q) = drawn(client, rng, of_codes, (lengths, is_across))?;
        let (scales, s) = drawn(
            client,
            rng,
            (scheme.scale_format(), true),
            (&blocks, is_across),
        )?;
        let (zero_points, z) = drawn(client, rng, of_codes, (&blocks, false))?;
        let (of_tensor, g) = drawn(
            client,
            rng,
            (Format::F32, true),
            (&[batch, &[1, 1]].concat(), false),
        )?;
        let (tensor_scale, power): (Option<TensorScale>, _) = match scheme.recipe() {
            recipe if recipe == Recipe::NV => (Some(TensorDivisor(of_tensor).into()), -1),
            recipe if recipe.is_nv() => (Some(TensorMultiplier(of_tensor).into()), 1),
            _ => (None, 0),
        };
        let (k, in_row) = (lengths[lengths.len() - 1], blocks[blocks.len() - 1]);
        let product = |(index, code): (usize, &f32)| {
            let block = index / k * in_row + index % k / scheme.block().lengths()[1].unwrap_or(k);
            (code
                - if scheme.has_zero_points() {
                    z[block]
                } else {
                    0.0
                })
                * s[block]
        };
        let zero_points = scheme.has_zero_points().then_some(&zero_points);
        Ok(Codes {
            tensor: QuantizedTensor::from_parts(
                &codes,
                &scales,
                zero_points,
                tensor_scale.as_ref(),
                scheme,
            )?,
            products: q.iter().enumerate().map(product).collect(),
            factors: g.iter().map(|&it| f64::from(it).powi(power)).collect(),
        })
    }

    /// Its values as a GEMM uses them: rounded to `format`, and then scaled by any tensor scale.
    pub fn values(&self, format: Format) -> Vec<f64> {
        let bytes = reference::encode(&self.products, format, Overflow::Saturate);
        let in_matrix = self.products.len() / self.factors.len();
        let rounded = reference::decode(&bytes, format).into_iter().enumerate();
        rounded
            .map(|(index, it)| f64::from(it) * self.factors[index / in_matrix])
            .collect()
    }
}
