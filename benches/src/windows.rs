//! Measures the overhead of windows, by comparing each kernel with a hand-indexed equivalent.

use anyhow::Result;
use cubecl::{prelude::*, server::Handle};
use wavetile::{
    Descriptor, Distribution, Extent, Format, Grid, LdsLayout, Plan, Target, TensorView, View,
    launch,
};

use crate::timing::{Bench, OURS};

/// Four f32, which is 16 bytes.
type Quad = Vector<f32, Const<4>>;

const THREADS: usize = 256;
const TILE: [usize; 2] = [32, 128];
const QUADS_ACROSS: usize = TILE[1] / 4;
const ROWS_AT_ONCE: usize = THREADS / QUADS_ACROSS;
const ACCESSES: usize = TILE[0] / ROWS_AT_ONCE;
const LDS_PITCH: usize = TILE[1] + 4;
const LDS_BYTES: usize = TILE[0] * LDS_PITCH * 4;

/// Copies a tile, and passes it through LDS `trips` times on the way.
#[cube(launch, address_type = "dynamic")]
fn by_window(
    input: &View,
    lds: &mut View,
    output: &mut View,
    grid: &Grid,
    #[comptime] held: Distribution,
    #[comptime] swapped: Distribution,
    #[comptime] trips: usize,
) {
    let origin = grid.origin();
    let mut tile = input.window(held, &origin).load().unmasked();
    for _ in 0..trips {
        lds.first_window(held).store(&tile);
        sync_cube();
        let words = lds.first_window(swapped).load().words();
        tile = wavetile::Tile::from_words(held, Format::F32, &words);
        sync_cube();
    }
    output.window(held, &origin).store(&tile);
}

/// The pitches are in units of [`Quad`]. `fixed` overrides them with constants.
#[cube(launch)]
fn by_hand(
    input: &[Quad],
    output: &mut [Quad],
    pitch: usize,
    lds_pitch: usize,
    #[comptime] fixed: Option<(usize, usize)>,
    #[comptime] trips: usize,
) {
    let mut pitch = pitch;
    let mut lds_pitch = lds_pitch;
    if comptime!(fixed.is_some()) {
        pitch = comptime!(fixed.unwrap().0).runtime();
        lds_pitch = comptime!(fixed.unwrap().1).runtime();
    }
    let (row, quad) = (
        UNIT_POS as usize / QUADS_ACROSS,
        UNIT_POS as usize % QUADS_ACROSS,
    );
    let start = (CUBE_POS_Y as usize * comptime!(TILE[0]) + row) * pitch
        + CUBE_POS_X as usize * QUADS_ACROSS
        + quad;
    let mut lds = Shared::<[Quad]>::new_aligned_slice(comptime!(LDS_BYTES / 16), 16usize);
    let mut held = Array::<Quad>::new(ACCESSES);
    #[unroll]
    for access in 0..ACCESSES {
        held[access] = input[start + access * ROWS_AT_ONCE * pitch];
    }
    for _ in 0..trips {
        #[unroll]
        for access in 0..ACCESSES {
            lds[(row + access * ROWS_AT_ONCE) * lds_pitch + quad] = held[access];
        }
        sync_cube();
        #[unroll]
        for access in 0..ACCESSES {
            held[access] = lds[(row * ACCESSES + access) * lds_pitch + quad];
        }
        sync_cube();
    }
    #[unroll]
    for access in 0..ACCESSES {
        output[start + access * ROWS_AT_ONCE * pitch] = held[access];
    }
}

/// A window kernel and its hand-indexed equivalent.
#[derive(Clone, Copy)]
pub struct Twins {
    pub lengths: [usize; 2],
    pub is_static: bool,
    pub trips: usize,
}

impl Twins {
    pub fn launch_window(self, client: &Client, input: &Handle, output: &Handle) -> Result<()> {
        let kind = if self.is_static {
            Extent::Static
        } else {
            Extent::Runtime
        };
        let matrix = Descriptor::mixed(
            &self.lengths.map(kind),
            &[kind(self.lengths[1]), Extent::Static(1)],
        )?;
        let staged = Descriptor::mixed(
            &TILE.map(Extent::Static),
            &[kind(LDS_PITCH), Extent::Static(1)],
        )?;
        let mut plan = Plan::new(client, TILE, THREADS / Target::of(client)?.wave_size)?;
        let input = plan.input(&TensorView::new(input, Format::F32, matrix)?)?;
        let output = plan.output(&TensorView::new(output, Format::F32, matrix)?)?;
        let lds = plan.lds(&LdsLayout::with_capacity(
            Format::F32,
            staged,
            LDS_BYTES,
            16,
        )?)?;
        let (grid, held, swapped) = (
            plan.grid(self.lengths)?,
            plan.raked(4)?,
            plan.blocked([ACCESSES, 4])?,
        );
        launch!(
            plan,
            by_window(input, lds, output, grid, held, swapped, self.trips)
        )?;
        Ok(())
    }

    pub fn launch_hand(self, client: &Client, input: &Handle, output: &Handle) -> Result<()> {
        let [rows, columns] = self.lengths;
        let pitches = (columns / 4, LDS_PITCH / 4);
        anyhow::ensure!(
            input.size().min(output.size()) as usize >= rows * columns * 4,
            "a buffer is too small"
        );
        // SAFETY: both buffers hold the matrix, as checked above.
        let [input, output] = [input, output]
            .map(|it| unsafe { BufferArg::from_raw_parts(it.clone(), rows * columns / 4) });
        let count = CubeCount::new_2d((columns / TILE[1]) as u32, (rows / TILE[0]) as u32);
        let (size, fixed) = (
            CubeDim::new_1d(THREADS as u32),
            self.is_static.then_some(pitches),
        );
        by_hand::launch(
            client, count, size, input, output, pitches.0, pitches.1, fixed, self.trips,
        );
        Ok(())
    }
}

pub fn run(bench: &Bench) -> Result<()> {
    let client = &bench.client;
    for (place, lengths, trips) in [
        ("global memory", [8192, 7168], 0),
        ("a loop in LDS", [2048, 7168], 64),
    ] {
        let elements = lengths[0] * lengths[1];
        let (inputs, outputs) = (
            bench.random(Format::F32, elements)?,
            bench.random(Format::F32, elements)?,
        );
        for (strides, is_static) in [("static", true), ("runtime", false)] {
            let (twins, job) = (
                Twins {
                    lengths,
                    is_static,
                    trips,
                },
                format!("windows: {place}, {strides} strides"),
            );
            let bytes = 2 * elements * 4 * trips.max(1);
            bench.time(&job, OURS, bytes, |set| {
                twins.launch_window(client, &inputs[set], &outputs[set])
            })?;
            let ours = client.read_one(outputs[0].clone())?;
            bench.time(&job, "by hand", bytes, |set| {
                twins.launch_hand(client, &inputs[set], &outputs[set])
            })?;
            anyhow::ensure!(
                ours[..] == client.read_one(outputs[0].clone())?[..],
                "the twins of `{job}` disagree"
            );
        }
    }
    Ok(())
}
