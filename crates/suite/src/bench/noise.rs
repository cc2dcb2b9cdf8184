//! Inputs that are roughly standard normal. Each is a hash of its offset, so the host and the peers
//! can compute the same values.

use anyhow::Result;
use cubecl::{prelude::*, server::Handle};
use wavetile::{
    Descriptor, Distribution, Format, Grid, Overflow, Plan, TensorView, Tile, View, launch,
};

use crate::reference::{decode, encode};

/// A value for each offset, from -3 to 3.
#[derive(Clone, Copy)]
pub struct Noise {
    /// Each seed gives different values.
    pub seed: u32,
    /// Whether it takes the magnitude of each value.
    pub positive: bool,
}

impl Noise {
    /// Queues a kernel that writes the first `elements` values to `handle`.
    pub fn fill(
        self,
        client: &Client,
        handle: &Handle,
        format: Format,
        elements: usize,
    ) -> Result<()> {
        self.fill_vector(client, &TensorView::dense(handle, format, &[elements])?)
    }

    fn fill_vector(self, client: &Client, vector: &TensorView) -> Result<()> {
        let mut plan = Plan::new(client, [1, 1024], 4)?;
        let (output, elements) = (plan.output(vector)?, vector.descriptor().elements());
        let (grid, held) = (plan.grid([elements])?, plan.raked(4)?);
        let (seed, positive) = (self.seed, u32::from(self.positive));
        Ok(launch!(plan, fill(output, grid, seed, positive, held))?)
    }

    /// The value that [`Noise::fill`] writes at each offset.
    pub fn on_host(self, format: Format) -> impl Fn(usize) -> f64 {
        let value = |level: u16| (f32::from(level) - 1534.5) / 512.0;
        let signed = |value: f32| if self.positive { value.abs() } else { value };
        let values = Vec::from_iter((0..=3 * 1023).map(value).map(signed));
        let rounded = decode(&encode(&values, format, Overflow::Saturate), format);
        move |offset| {
            let mut bits = (offset as u32 ^ self.seed).wrapping_mul(0x9e37_79b1);
            bits = (bits ^ (bits >> 15)).wrapping_mul(0x85eb_ca77);
            bits ^= bits >> 13;
            rounded[((bits & 1023) + ((bits >> 10) & 1023) + (bits >> 22)) as usize].into()
        }
    }
}

/// A row-major tensor of noise, whose elements the host can compute without reading it.
pub struct Input {
    /// The tensor.
    pub view: TensorView,
    pub(super) handle: Handle,
    element: Box<dyn Fn(usize) -> f64>,
}

impl Input {
    /// Each `number` gives different values. Tensors in f32 or e8m0 are scales or routing weights, so
    /// their values are positive.
    pub fn new(client: &Client, format: Format, lengths: &[usize], number: usize) -> Result<Self> {
        let noise = Noise {
            seed: (number as u32 + 1).wrapping_mul(0x9e37_79b9),
            positive: matches!(format, Format::F32 | Format::E8m0),
        };
        let elements = lengths.iter().product::<usize>();
        let handle = client.empty(format.bytes_for(elements));
        noise.fill(client, &handle, format, elements)?;
        Ok(Input {
            view: TensorView::dense(&handle, format, lengths)?,
            handle,
            element: Box::new(noise.on_host(format)),
        })
    }

    /// One element. A `row` past the end of `matrix` continues into the following matrices.
    pub fn at(&self, matrix: usize, row: usize, column: usize) -> f64 {
        let [rows, columns] = self.view.matrix_lengths();
        (self.element)((matrix * rows + row) * columns + column)
    }

    pub(super) fn row(&self, row: usize) -> Vec<f32> {
        let columns = 0..self.view.matrix_lengths()[1];
        columns.map(|it| self.at(0, row, it) as f32).collect()
    }
}

/// Overwrites the bytes of a tensor in any format with noise, so that a launch that writes nothing
/// fails its check. The tensor is dense, and starts at the start of its buffer.
pub fn spoil(client: &Client, tensor: &TensorView) -> Result<()> {
    let bytes = tensor.format().bytes_for(tensor.descriptor().elements());
    let bytes = tensor.reinterpreted(Format::E4m3, Descriptor::dense(&[bytes])?)?;
    let noise = Noise {
        seed: 0,
        positive: false,
    };
    noise.fill_vector(client, &bytes)
}

#[cube(launch, address_type = "dynamic")]
fn fill(output: &mut View, grid: &Grid, seed: u32, positive: u32, #[comptime] held: Distribution) {
    let origin = grid.origin();
    let start = origin.column();
    let tile = Tile::from_fn(held, |_row, column| {
        noise((start + column) as u32 ^ seed, positive)
    });
    output.window(held, &origin).store(&tile);
}

/// The sum of three fields of a hash, which is bell-shaped.
#[cube]
fn noise(number: u32, positive: u32) -> f32 {
    let mut bits = number * 0x9e37_79b1u32;
    bits = (bits ^ (bits >> 15)) * 0x85eb_ca77u32;
    bits ^= bits >> 13;
    let level = (bits & 1023) + ((bits >> 10) & 1023) + (bits >> 22);
    let value = (f32::cast_from(level) - 1534.5) / 512.0;
    select(positive != 0, value.abs(), value)
}
