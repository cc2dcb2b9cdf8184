//! The kernel that stores a tile to LDS in one loop and loads it in another.

use anyhow::Result;
use cubecl::{prelude::*, server::Handle};
use wavetile::{
    Descriptor, Distribution, Format, Grid, Lds, LdsLayout, Origin, Overflow, Plan, Target,
    TensorView, Tile, View, Window, launch,
};

use super::{Choice, Shuffle};
use crate::reference;

/// The bytes that a lane moves in one iteration of either loop.
pub const TURN_BYTES: usize = 128;

/// Every target's banks repeat after this many bytes.
const BANK_PERIOD: usize = 256;

/// Whether the index arithmetic runs before the loop or inside it. A real kernel costs something in
/// between.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Offsets {
    /// The tile moves within a block of LDS, as a GEMM's stages do. The compiler may compute each
    /// lane's offset within the tile before the loop.
    Hoisted,
    /// The window moves within its view, so every pass recomputes and swizzles its offsets.
    Recomputed,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Passes {
    layout: LdsLayout,
    writer: Distribution,
    reader: Distribution,
    /// The words of the tile that a lane holds.
    words: usize,
    in_turn: usize,
    /// Consecutive passes use `stages` copies of the tile, `stage_bytes` apart, before the position
    /// changes.
    stages: usize,
    stage_bytes: usize,
    /// Masks for the position. They select the byte offset in the block, and the row and column in
    /// the view. The position is 0 at run time, but the compiler cannot know that.
    moved_start: usize,
    moved_row: usize,
    moved_column: usize,
}

/// The window of pass number `pass`. `position` and `zero` are 0 at run time. The compiler cannot
/// know that, so it can neither remove an access nor hoist it out of its loop.
#[cube]
fn next_window(
    lds: &Lds,
    position: &mut usize,
    zero: usize,
    #[comptime] pass: usize,
    #[comptime] held: Distribution,
    #[comptime] passes: Passes,
) -> Window {
    let stage = comptime!(pass % passes.stages);
    if comptime!(stage == 0) {
        // With a plain addition, the compiler would see that the low bits repeat. A multiply-add also
        // runs on different execution units from the swizzle arithmetic.
        *position = *position * zero + zero;
    }
    let start = (*position & passes.moved_start) + comptime!(stage * passes.stage_bytes);
    let origin = Origin::at(
        *position & passes.moved_row,
        *position & passes.moved_column,
    );
    lds.view_at(passes.layout, start).window(held, &origin)
}

#[cube(launch, address_type = "dynamic")]
#[allow(clippy::too_many_arguments, reason = "a kernel's arguments")]
fn store_then_load(
    input: &View,
    lds: &Lds,
    output: &mut View,
    grid: &Grid,
    stores: usize,
    loads: usize,
    zero: usize,
    #[comptime] passes: Passes,
) {
    let tile = input.first_window(passes.writer).load_as(output.format());
    let mut position = zero;
    for _ in 0..stores {
        #[unroll]
        for pass in 0..passes.in_turn {
            next_window(lds, &mut position, zero, pass, passes.writer, passes).store(&tile);
        }
    }
    sync_cube();

    // The loaded words are ORed together. That keeps every load alive, and leaves the words unchanged
    // because each pass loads the same ones.
    let mut seen = Array::<u32>::new(passes.words);
    #[unroll]
    for word in 0..passes.words {
        seen[word] = 0;
    }
    for _ in 0..loads {
        #[unroll]
        for pass in 0..passes.in_turn {
            let window = next_window(lds, &mut position, zero, pass, passes.reader, passes);
            let loaded = window.load().words();
            #[unroll]
            for word in 0..passes.words {
                seen[word] |= loaded[word];
            }
        }
    }
    let mut words = Sequence::new();
    #[unroll]
    for word in 0..passes.words {
        words.push(seen[word]);
    }
    let tile = Tile::from_words(passes.reader, output.format(), &words);
    output.window(passes.reader, &grid.origin()).store(&tile);
}

/// A shuffle in one layout. It converts random accumulators to a narrow format, and writes one output
/// tile for each workgroup.
pub struct Loops {
    client: Client,
    passes: Passes,
    workgroups: usize,
    values: Vec<f32>,
    input: Handle,
    output: Handle,
}

impl Loops {
    /// Allocates the buffers.
    pub fn new(
        client: &Client,
        shuffle: &Shuffle,
        choice: Choice,
        offsets: Offsets,
        workgroups: usize,
    ) -> Result<Self> {
        let Shuffle {
            format,
            writer,
            reader,
            ..
        } = *shuffle;
        let ([rows, columns], held) = (writer.shape(), reader.registers() * format.bytes());
        let (hoisted, in_turn) = (offsets == Offsets::Hoisted, TURN_BYTES / held);
        let layout = shuffle.layout(&Target::of(client)?, choice, if hoisted { 1 } else { 2 })?;
        // Each shuffle has its own seed, so that data left in memory by an earlier shuffle cannot
        // pass the check.
        let seed = shuffle
            .name
            .bytes()
            .fold((2 * choice as u64) + offsets as u64, |seed, byte| {
                seed.rotate_left(7) ^ u64::from(byte)
            });
        let mut random = fastrand::Rng::with_seed(seed);
        let value = |_| (random.f32() - 0.5) * 2f32.powi(random.i32(-3..9));
        let values: Vec<_> = (0..rows * columns).map(value).collect();
        Ok(Loops {
            client: client.clone(),
            passes: Passes {
                layout,
                writer,
                reader,
                words: held / size_of::<u32>(),
                in_turn,
                stages: if hoisted { in_turn.div_ceil(4) } else { 1 },
                stage_bytes: layout.bytes().next_multiple_of(BANK_PERIOD),
                moved_start: if hoisted { BANK_PERIOD } else { 0 },
                moved_row: layout.descriptor().length(0) - rows,
                moved_column: layout.descriptor().length(1) - columns,
            },
            workgroups,
            input: client.create_from_slice(bytemuck::cast_slice(&values)),
            output: client.empty(workgroups * values.len() * format.bytes()),
            values,
        })
    }

    /// How many times a workgroup moves the tile in one iteration of either loop.
    pub fn passes_in_turn(&self) -> usize {
        self.passes.in_turn
    }

    /// Queues the kernel, with this many iterations of its loop of stores and of its loop of loads.
    pub fn launch(&self, [stores, loads]: [usize; 2]) -> Result<()> {
        let Loops { client, passes, .. } = self;
        let tile @ [rows, columns] = passes.writer.shape();
        let lengths = [self.workgroups * rows, columns];
        let mut plan = Plan::new(client, tile, passes.writer.workgroup().waves)?;
        let input = TensorView::new(&self.input, Format::F32, Descriptor::dense_static(&tile)?)?;
        let output = Descriptor::dense_static(&lengths)?;
        let output = TensorView::new(&self.output, passes.layout.format(), output)?;
        let (input, output) = (plan.input(&input)?, plan.output(&output)?);
        let lds = plan.lds_block(passes.stages * passes.stage_bytes + passes.moved_start)?;
        let grid = plan.grid(lengths)?;
        launch!(
            plan,
            store_then_load(input, lds, output, grid, stores, loads, 0, *passes)
        )?;
        Ok(())
    }

    /// Fails unless every workgroup of the last launch wrote the converted input.
    pub fn check(&self) -> Result<()> {
        let format = self.passes.layout.format();
        let expected = reference::encode(&self.values, format, Overflow::Saturate);
        let found = self.client.read_one(self.output.clone())?;
        let mut tiles = found.chunks(expected.len()).take(self.workgroups);
        tiles.try_for_each(|tile| reference::ensure_same(tile, &expected, format))
    }
}
