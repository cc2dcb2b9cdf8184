//! Matrices on the device with their values on the host, and the f64 reference.

use anyhow::{Result, ensure};
use cubecl::{client::Client, server::Handle};
use fastrand::Rng;
use wavetile::{Activation, Format, Overflow, TensorView};

use crate::{device::integer_tolerance, reference, windows::strided::Strided};

/// The memory order of the last two axes, with the number of padding elements after each row or column.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Order {
    Rows(usize),
    Columns(usize),
}

pub(crate) const DENSE: Order = Order::Rows(0);

pub(crate) struct Tensor {
    pub view: TensorView,
    /// As uploaded, in row-major order of the indices.
    pub values: Vec<f64>,
    layout: Strided,
    handle: Handle,
}

impl Tensor {
    /// `values` rounded to `format`, surrounded by guard bytes. With no values it is all guard
    /// bytes.
    pub fn new(
        client: &Client,
        format: Format,
        lengths: &[usize],
        order: Order,
        values: &[f32],
    ) -> Result<Self> {
        let mut axes: Vec<_> = (0..lengths.len()).collect();
        let (Order::Rows(padding) | Order::Columns(padding)) = order;
        if let Order::Columns(_) = order {
            axes[lengths.len() - 2..].reverse();
        }
        let layout = Strided::nested(format, lengths, &axes, padding).guarded(16, 16);
        let elements = match format {
            Format::E8m0 => Vec::new(),
            _ => reference::encode(values, format, Overflow::Saturate),
        };
        let (handle, view) = layout.upload(client, &elements)?;
        Ok(Tensor {
            view,
            values: decode(&elements, format),
            layout,
            handle,
        })
    }

    pub fn output(
        client: &Client,
        format: Format,
        lengths: &[usize],
        order: Order,
    ) -> Result<Self> {
        Self::new(client, format, lengths, order, &[])
    }

    /// A random tensor, seeded by its lengths.
    pub fn drawn(
        client: &Client,
        format: Format,
        lengths: &[usize],
        order: Order,
        draw: fn(&mut Rng) -> f32,
    ) -> Result<Self> {
        let mut rng = Rng::with_seed(
            lengths
                .iter()
                .fold(format as u64, |seed, &n| seed * 1009 + n as u64),
        );
        let values: Vec<_> = (0..lengths.iter().product())
            .map(|_| draw(&mut rng))
            .collect();
        Self::new(client, format, lengths, order, &values)
    }

    /// Reads the tensor back. Fails if a guard byte has changed.
    pub fn read(&self, client: &Client) -> Result<Vec<f64>> {
        let elements = self.layout.elements(&client.read_one(self.handle.clone())?);
        self.layout.expect(client, self.handle.clone(), &elements)?;
        Ok(decode(&elements, self.layout.format))
    }

    /// Checks that it holds `expected`, exactly.
    pub fn expect(&self, client: &Client, expected: &[f64]) -> Result<()> {
        self.expect_within(client, expected, 0.0)
    }

    /// Checks that it holds these results of matrix instructions on small integers, which are exact
    /// on most devices.
    pub fn expect_integers(&self, client: &Client, expected: &[f64]) -> Result<()> {
        self.expect_within(client, expected, integer_tolerance(client))
    }

    fn expect_within(&self, client: &Client, expected: &[f64], error: f64) -> Result<()> {
        let expected = Vec::from_iter(expected.iter().map(|&value| Bounded { value, error }));
        ensure_within(&self.read(client)?, &expected, |_| 0.0)
    }

    /// Checks that it holds `expected`, within their errors and one rounding to its format.
    pub fn expect_near(&self, client: &Client, expected: &[Bounded]) -> Result<()> {
        ensure_within(&self.read(client)?, expected, |index| {
            half_step(self.layout.format, expected[index].reach())
        })
    }
}

fn decode(elements: &[u8], format: Format) -> Vec<f64> {
    match format {
        Format::E8m0 => elements
            .iter()
            .map(|&byte| 2_f64.powi(i32::from(byte) - 127))
            .collect(),
        _ => reference::decode(elements, format)
            .into_iter()
            .map(f64::from)
            .collect(),
    }
}

/// A random integer from -4 to 4, which all seven formats hold exactly.
pub(crate) fn integer(rng: &mut Rng) -> f32 {
    rng.i8(-4..=4).into()
}

pub(crate) fn signed(rng: &mut Rng) -> f32 {
    rng.f32() * 2.0 - 1.0
}

pub(crate) fn positive(rng: &mut Rng) -> f32 {
    rng.f32() + 0.5
}

/// An f64 result, and the error that the device's f32 result may have.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Bounded {
    pub value: f64,
    pub error: f64,
}

const EPSILON: f64 = f32::EPSILON as f64;

impl Bounded {
    /// The product with `other`, rounded to f32.
    pub fn times(self, other: Bounded) -> Bounded {
        let product = Bounded::sum([self.value * other.value]);
        Bounded {
            error: product.error + self.error * other.reach() + other.error * self.reach(),
            ..product
        }
    }

    /// The sum of these terms. The error bound allows each addition to truncate instead of rounding.
    pub fn sum(terms: impl IntoIterator<Item = f64>) -> Self {
        let (count, value, size) = terms
            .into_iter()
            .fold((0.0, 0.0, 0.0), |(n, sum, size), term: f64| {
                (n + 1.0, sum + term, size + term.abs())
            });
        Bounded {
            value,
            error: (count + 4.0) * EPSILON * size,
        }
    }

    pub fn plus(self, term: f64) -> Self {
        let sum = Self::sum([self.value, term]);
        Bounded {
            error: sum.error + self.error,
            ..sum
        }
    }

    /// No activation has a slope above 1.13. With `coarse`, GELU may take the hardware's tanh.
    pub fn activated(self, activation: Activation, coarse: bool) -> Self {
        let z = self.value;
        let (value, error) = match activation {
            Activation::None => (z, 0.0),
            Activation::Relu => (z.max(0.0), 0.0),
            Activation::Silu => (z / (1.0 + (-z).exp()), 2_f64.powi(-18)),
            Activation::GeluErf => (
                z / 2.0 * (1.0 + libm::erf(z / 2_f64.sqrt())),
                2_f64.powi(-18),
            ),
            Activation::GeluTanh => {
                let argument = (2.0 / std::f64::consts::PI).sqrt() * (z + 0.044715 * z.powi(3));
                (
                    z / 2.0 * (1.0 + argument.tanh()),
                    2_f64.powi(if coarse { -12 } else { -18 }),
                )
            }
        };
        Bounded {
            value,
            error: 1.13 * self.error + error * z.abs(),
        }
    }

    pub fn reach(self) -> f64 {
        self.value.abs() + self.error
    }
}

/// The most that rounding a value of `magnitude` to `format` moves it.
pub(crate) fn half_step(format: Format, magnitude: f64) -> f64 {
    let least_normal = 2_f64.powi(1 - format.bias() as i32);
    magnitude.max(least_normal) / f64::from(2 << format.mantissa_bits())
}

pub(crate) fn ensure_within(
    found: &[f64],
    expected: &[Bounded],
    more: impl Fn(usize) -> f64,
) -> Result<()> {
    ensure!(
        found.len() == expected.len(),
        "{} elements, not {}",
        found.len(),
        expected.len()
    );
    for (index, (found, Bounded { value, error })) in found.iter().zip(expected).enumerate() {
        let error = error + more(index);
        ensure!(
            (found - value).abs() <= error,
            "element {index} is {found}, not {value} within {error}"
        );
    }
    Ok(())
}

/// The product of row-major batches of M x K and K x N matrices. The shorter batch repeats.
pub(crate) fn product(a: &[f64], b: &[f64], batch: usize, [m, n, k]: [usize; 3]) -> Vec<Bounded> {
    let element = |index: usize| {
        let (matrix, row, column) = (index / (m * n), index / n % m, index % n);
        Bounded::sum((0..k).map(|i| {
            a[((matrix * m + row) * k + i) % a.len()] * b[((matrix * k + i) * n + column) % b.len()]
        }))
    };
    (0..batch * m * n).map(element).collect()
}

/// Checks fp8 `elements` and their `scales` under the default recipe. Each block is `length`
/// consecutive elements of a row.
pub(crate) fn expect_quantized(
    client: &Client,
    elements: &Tensor,
    scales: &Tensor,
    length: usize,
    expected: &[Bounded],
) -> Result<()> {
    let (format, columns) = (elements.layout.format, elements.layout.lengths[1]);
    let scale = |block: &[Bounded]| {
        let most = |of: fn(&Bounded) -> f64| {
            block.iter().map(of).fold(0.0, f64::max) / f64::from(format.largest())
        };
        Bounded {
            value: most(|d| d.value.abs().max(1e-10)),
            error: most(|d| d.error),
        }
    };
    let blocks: Vec<_> = expected
        .chunks(columns)
        .flat_map(|row| row.chunks(length))
        .map(scale)
        .collect();
    scales.expect_near(client, &blocks)?;
    let scales = scales.read(client)?;
    let scale = |index: usize| {
        scales[index / columns * columns.div_ceil(length) + index % columns / length]
    };
    let found: Vec<_> = elements
        .read(client)?
        .iter()
        .enumerate()
        .map(|(index, q)| q * scale(index))
        .collect();
    ensure_within(&found, expected, |index| {
        half_step(format, expected[index].reach() / scale(index)) * scale(index)
    })
}
