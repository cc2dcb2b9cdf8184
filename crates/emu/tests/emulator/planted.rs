//! Kernels with faults that can be switched on. `wavetile-bench planted` runs the same ones on a
//! GPU. Each launcher returns whether the output was right.

use anyhow::Result;
use cubecl::{prelude::*, server::Handle};
use wavetile::{Distribution, Format, Plan, TensorView, View};

/// Which barrier a loop over tiles lacks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Missing {
    Nothing,
    /// The one between writing a tile to LDS and reading it.
    BeforeRead,
    /// The one between reading a tile and writing the next over it.
    BeforeReuse,
}

/// The side of a square tile of words.
const SIDE: usize = 32;
const TILES: usize = 2;
const WORDS: usize = TILES * SIDE * SIDE;

#[cube]
fn barrier_unless(#[comptime] missing: bool) {
    if comptime!(!missing) {
        sync_cube();
    }
}

#[cube(launch)]
fn by_hand(input: &[u32], output: &mut [u32], #[comptime] missing: Missing) {
    let mut lds = Shared::<[u32]>::new_slice(SIDE * SIDE);
    let thread = UNIT_POS as usize;
    for tile in 0..TILES {
        lds[thread] = input[tile * SIDE * SIDE + thread];
        barrier_unless(comptime!(missing == Missing::BeforeRead));
        output[tile * SIDE * SIDE + thread] = lds[thread % SIDE * SIDE + thread / SIDE];
        barrier_unless(comptime!(missing == Missing::BeforeReuse));
    }
}

#[cube(launch, address_type = "dynamic")]
fn by_windows(
    input: &View,
    lds: &mut View,
    output: &mut View,
    #[comptime] held: Distribution,
    #[comptime] missing: Missing,
) {
    let mut from = input.first_window(held);
    let mut to = output.first_window(held);
    for _ in 0..TILES {
        lds.first_window(held).store(&from.load());
        barrier_unless(comptime!(missing == Missing::BeforeRead));
        to.store(&lds.first_window(held).load_transposed());
        barrier_unless(comptime!(missing == Missing::BeforeReuse));
        from.step(1, 0);
        to.step(1, 0);
    }
}

/// An input in which each word holds its own index, and an output of the same size.
fn buffers(client: &Client, words: usize) -> [Handle; 2] {
    let positions: Vec<u32> = (0..words as u32).collect();
    [
        client.create_from_slice(u32::as_bytes(&positions)),
        client.empty(4 * words),
    ]
}

fn holds(client: &Client, output: Handle, expected: impl Fn(usize) -> usize) -> Result<bool> {
    let bytes = client.read_one(output)?;
    let mut words = u32::from_bytes(&bytes).iter().enumerate();
    Ok(words.all(|(at, &word)| word as usize == expected(at)))
}

fn transposed(at: usize) -> usize {
    let (tile, row, column) = (at / SIDE / SIDE, at / SIDE % SIDE, at % SIDE);
    (tile * SIDE + column) * SIDE + row
}

/// Transposes two tiles through one LDS buffer, with a thread for each word.
pub fn transpose_by_hand(client: &Client, missing: Missing) -> Result<bool> {
    let [input, output] = buffers(client, WORDS);
    // SAFETY: each buffer holds that many words.
    let [from, to] =
        [&input, &output].map(|it| unsafe { BufferArg::from_raw_parts(it.clone(), WORDS) });
    let size = CubeDim::new_1d((SIDE * SIDE) as u32);
    by_hand::launch(client, CubeCount::new_single(), size, from, to, missing);
    holds(client, output, transposed)
}

/// The same, with windows and four waves.
pub fn transpose_by_windows(client: &Client, missing: Missing) -> Result<bool> {
    let [input, output] = buffers(client, WORDS);
    let view = |handle| TensorView::dense(handle, Format::F32, &[TILES * SIDE, SIDE]);
    let mut plan = Plan::new(client, [SIDE, SIDE], 4)?;
    let (from, to) = (plan.input(&view(&input)?)?, plan.output(&view(&output)?)?);
    let held = plan.raked(4)?;
    let lds = plan.lds_tile(Format::F32, &held, &held.transposed())?;
    let (count, size, addresses) = (
        CubeCount::new_single(),
        plan.cube_dim(),
        plan.address_type(),
    );
    by_windows::launch(client, count, size, addresses, from, lds, to, held, missing);
    holds(client, output, transposed)
}

/// The two faults of CK Tile's load-and-convert test.
#[derive(Clone, Copy, Debug, Default)]
pub struct CkFaults {
    /// LDS loads compute the distance between a lane's accesses from a descriptor whose strides are
    /// zero.
    pub zero_strides: bool,
    /// The launch has 1024 threads, but the distribution is for 512.
    pub surplus_threads: bool,
}

/// The tile's rows, each of four 16-byte chunks. 512 threads cover half of them in one access.
const ROWS: usize = 256;
const CHUNKS: usize = 4;
const ROWS_PER_ACCESS: usize = 512 / CHUNKS;
const ACCESSES: usize = ROWS / ROWS_PER_ACCESS;

type Chunk = Vector<u32, Const<4>>;

#[cube(launch)]
fn like_ck(input: &[Chunk], output: &mut [Chunk], stride: usize, load_stride: usize) {
    let mut lds = Shared::<[Chunk]>::new_slice(ROWS * CHUNKS);
    let (row, chunk) = (UNIT_POS as usize / CHUNKS, UNIT_POS as usize % CHUNKS);
    let first = row * stride + chunk;
    #[unroll]
    for access in 0..ACCESSES {
        let down = access * ROWS_PER_ACCESS;
        if row + down < ROWS {
            lds[first + down * stride] = input[(row + down) * CHUNKS + chunk];
        }
    }
    sync_cube();
    // The accesses run in reverse order, so that the surplus waves store last. That is the order in
    // which CK's test passed despite its faults.
    #[unroll]
    for access in 0..ACCESSES {
        let down = (ACCESSES - 1 - access) * ROWS_PER_ACCESS;
        if row + down < ROWS {
            output[(row + down) * CHUNKS + chunk] = lds[first + down * load_stride];
        }
    }
}

/// Copies one tile through LDS that has runtime strides.
pub fn copy_like_ck(client: &Client, faults: CkFaults) -> Result<bool> {
    let [input, output] = buffers(client, 4 * ROWS * CHUNKS);
    // SAFETY: each buffer holds that many chunks.
    let [from, to] =
        [&input, &output].map(|it| unsafe { BufferArg::from_raw_parts(it.clone(), ROWS * CHUNKS) });
    let size = CubeDim::new_1d(if faults.surplus_threads { 1024 } else { 512 });
    let load_stride = if faults.zero_strides { 0 } else { CHUNKS };
    like_ck::launch(
        client,
        CubeCount::new_single(),
        size,
        from,
        to,
        CHUNKS,
        load_stride,
    );
    holds(client, output, |at| at)
}
