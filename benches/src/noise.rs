//! Inputs that are roughly standard normal. Each is a hash of its offset, so the host and the peers
//! can compute the same values.

use anyhow::Result;
use cubecl::{prelude::*, server::Handle};
use wavetile::{Distribution, Format, Grid, Overflow, Plan, TensorView, Tile, View, launch};
use wavetile_kernels::convert;
use wavetile_suite::reference::{decode, encode};

#[derive(Clone, Copy)]
pub struct Noise {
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
        let mut plan = Plan::new(client, [1, 1024], 4)?;
        let output = plan.output(&TensorView::dense(handle, format, &[elements])?)?;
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

/// Fills a matrix with NaN, so that a launch that writes nothing cannot pass for right.
pub fn spoil(client: &Client, matrix: &TensorView) -> Result<()> {
    let [rows, columns] = matrix.matrix_lengths();
    let row = TensorView::from_slice(client, &vec![f32::NAN; columns], &[columns])?;
    Ok(convert(
        client,
        &row.broadcast(0, rows)?,
        matrix,
        Overflow::default(),
    )?)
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
