//! Chooses the tile for each kind of quantisation, from a few classes of shape.

use cubecl::client::Client;
use wavetile::{
    Distribution, Error, Format, Plan, SECTOR, Target, TensorView, ViewArg, WIDEST_ACCESS,
    quant::Block,
};

use crate::{
    SMALL,
    lanes::{down_columns, run_between},
};

const THREADS: usize = 256;
/// In a workgroup of a kernel that turns its tile.
const MOST_WAVES: usize = 16;
/// The most elements of a block that one workgroup takes, unless the block is a row.
const LARGEST_TILE: usize = SIDE * SIDE;
const SIDE: usize = 128;
/// With fewer matrices than this, a tile that fits them is not worth another kernel.
const MANY: usize = 64;
/// The fp8 elements in the widest access.
const CODES: usize = WIDEST_ACCESS;
/// The elements that a lane usually holds, and the most bytes of a row that it may.
const HELD: usize = 32;
const MOST_HELD_BYTES: usize = 128;

/// How a kernel's work is cut up. The source's finest axis is the columns.
#[derive(Clone, Copy, Debug)]
pub(super) struct Tiling {
    pub tile: [usize; 2],
    threads: usize,
    /// The neighbours in a row that each lane loads.
    run: usize,
    /// The block that each lane takes from LDS, for an output that runs down the columns.
    turned: [usize; 2],
    /// The rows that a tile shares with the one below.
    overlap: usize,
}

impl Tiling {
    fn new(tile: [usize; 2], threads: usize, run: usize) -> Self {
        Tiling {
            tile,
            threads,
            run,
            turned: [CODES, 4],
            overlap: 0,
        }
    }

    /// For a kernel that needs no whole block, and stores elements of `size` bytes.
    pub fn streaming(target: &Target, source: &TensorView, size: usize) -> Self {
        let run = run_between(source.format().bytes(), size);
        Self::flat(source, run).fitted(target, source, [1, 1])
    }

    /// Shrinks a tile that is much larger than the matrices, though not below `least`. Its sides
    /// are powers of two.
    fn fitted(self, target: &Target, source: &TensorView, least: [usize; 2]) -> Self {
        if !has_small_matrices(source) && !is_narrow(source) {
            return self;
        }
        let [rows, columns] = source.matrix_lengths().map(usize::next_power_of_two);
        let (area, wave) = (self.tile[0] * self.tile[1], target.wave_size);
        let width = self.tile[1].min(columns).max(least[1]);
        let height = (area / width).min(rows).max(least[0]).max(wave / width);
        let threads = (height * width / HELD).clamp(wave, self.threads.max(wave));
        let run = self.run.min(width).min(height * width / threads);
        Self::new([height, width], threads, run)
    }

    fn flat(source: &TensorView, run: usize) -> Self {
        let [rows, columns] = source.matrix_lengths();
        let (threads, held) = match rows {
            _ if is_small(source) => (THREADS, run),
            1 => (2 * THREADS, HELD / 2),
            _ => (THREADS, HELD),
        };
        let width = match columns {
            _ if rows == 1 => threads * held,
            ..=32 => 32,
            _ => {
                let padded = |width| columns.next_multiple_of(width);
                let fills = |&width: &usize| padded(width) * 5 <= padded(128) * 6;
                [512, 256].into_iter().find(fills).unwrap_or(128)
            }
        };
        Self::new([threads * held / width, width], threads, run)
    }

    /// One whose tile holds whole blocks, if a workgroup can.
    pub fn holding(target: &Target, source: &TensorView, block: Block) -> Option<Self> {
        let (rows, columns) = match block {
            Block::Of(rows, columns) => (rows, columns),
            Block::Row if is_narrow(source) => (1, source.matrix_lengths()[1].next_power_of_two()),
            Block::Row => return Self::rows(target, source),
            Block::Tensor | Block::Column => return None,
        };
        // A long run spreads the cost of realigning, which one long row seldom needs.
        let run = CODES
            / if source.matrix_lengths()[0] == 1 {
                2
            } else {
                1
            };
        let flat = Self::flat(source, run);
        let area = flat.tile[0] * flat.tile[1];
        let width = flat.tile[1].min((area / rows).max(128)).max(columns);
        let tile = [rows.max(area / width), width];
        let area = tile[0].saturating_mul(width);
        let tiling = Self::new(tile, flat.threads.max(area / HELD), run);
        (area <= LARGEST_TILE).then(|| tiling.fitted(target, source, [rows, columns]))
    }

    /// The widths are 5 to 8 times a power of two, so that few kernels waste few lanes.
    fn rows(target: &Target, source: &TensorView) -> Option<Self> {
        let (columns, wave) = (source.matrix_lengths()[1], target.wave_size);
        let runs = columns.div_ceil(CODES).max(1);
        let power = runs.checked_next_power_of_two()?;
        let runs = runs.next_multiple_of(if power > 32 {
            (power / 8).max(32)
        } else {
            power.min(8)
        });
        let lanes = wave.min(1 << runs.trailing_zeros());
        let usual = if is_small(source) { 1 } else { HELD / CODES };
        let most = MOST_HELD_BYTES / source.format().bytes() / CODES;
        let (mut waves, mut loads) = if runs < 32 {
            (1, runs / lanes)
        } else {
            (runs / lanes, 1)
        };
        while waves % 2 == 0 && (loads < usual || (loads < most && waves * wave > 2 * THREADS)) {
            (waves, loads) = (waves / 2, loads * 2);
        }
        let stacked = (THREADS / 2 / (waves * wave)).max(1);
        let tile = [wave / lanes * stacked * usual.div_ceil(loads), runs * CODES];
        // A wave pays once for the ragged ends of all its rows, so it takes more if they are short.
        let run = match runs {
            16 | 32 | 64 if !columns.is_multiple_of(CODES) => usual * CODES,
            _ => CODES,
        };
        let threads = stacked * waves * wave;
        (threads <= target.max_threads).then(|| Self::new(tile, threads, run))
    }

    /// For a kernel that writes `destination` down its columns, under scales for each `block`.
    pub fn turning(source: Format, destination: &TensorView, block: Block) -> Self {
        let size = destination.format().bytes();
        let (down, run) = (WIDEST_ACCESS / size, run_between(source.bytes(), size));
        let tiling = Tiling {
            turned: [down, 4 / size],
            ..Self::new([(8 * down).max(64), 128], THREADS, run)
        };
        tiling.for_columns_of(destination, block.lengths()[0].unwrap_or(1))
    }

    /// Where the columns are off alignment, tiles overlap so that each sector has one writer. They
    /// cannot if that would cut blocks of `block_rows`.
    fn for_columns_of(self, destination: &TensorView, block_rows: usize) -> Self {
        match SECTOR / destination.format().bytes() {
            overlap if block_rows <= overlap && splits_sectors(destination, self.tile[0]) => {
                Tiling { overlap, ..self }
            }
            _ => self,
        }
    }

    /// For a kernel that passes `source` through LDS, with whole `direct` blocks before and whole
    /// `turned` blocks after, if they fit.
    pub fn turning_blocks(
        target: &Target,
        source: Format,
        direct: Option<Block>,
        (destination, turned): (&TensorView, Block),
    ) -> Option<Self> {
        let lds_bytes = |[height, width]: [usize; 2]| {
            let before = direct.map_or(Some(0), |block| scratch([height, width], block))?;
            let after = scratch([width, height], turned.transposed())?;
            Some(height * width * source.bytes() + before + after)
        };
        let fits = |tile, limit| lds_bytes(tile).is_some_and(|bytes| bytes <= limit);
        let rows = |block: Block| block.lengths()[0].unwrap_or(usize::MAX);
        let tallest = rows(turned).max(direct.map_or(1, rows));
        // Tiles that cannot overlap split fewer sectors if they are taller.
        let tall = Some([256, 128]).filter(|&tile| {
            tallest > SECTOR
                && splits_sectors(destination, tile[0])
                && fits(tile, target.lds_limit / 2)
        });
        let mut usual = [[128, 128], [128, 64], [64, 128], [64, 64]].into_iter();
        let tile = tall.or_else(|| usual.find(|&tile| fits(tile, target.lds_limit)))?;
        Some(Self::new(tile, tile[0] * tile[1] / 64, CODES).for_columns_of(destination, tallest))
    }

    pub fn plan(&self, client: &Client, target: &Target) -> Result<Plan, Error> {
        let waves = self
            .threads
            .min(target.max_threads)
            .div_ceil(target.wave_size);
        Plan::new(client, self.tile, waves)?.overlapping([self.overlap, 0])
    }

    pub fn along_rows(&self, plan: &Plan) -> Result<Distribution, Error> {
        plan.raked(self.run)
    }

    pub fn along_columns(&self, plan: &Plan) -> Result<Distribution, Error> {
        down_columns(plan, self.turned)
    }

    /// The LDS in which a tile of `format` turns.
    pub fn staging(&self, plan: &mut Plan, format: Format) -> Result<ViewArg, Error> {
        let (writer, reader) = (self.along_rows(plan)?, self.along_columns(plan)?);
        plan.lds_tile(format, &writer, &reader)
    }
}

/// The most LDS that the amax of a tile's blocks takes while lanes lie along its rows, if it holds
/// whole blocks. Each wave that a block spans adds a word.
fn scratch([height, width]: [usize; 2], block: Block) -> Option<usize> {
    match block {
        Block::Of(rows, columns) if rows <= height && columns <= width => {
            let waves = if rows == 1 { 0 } else { rows.min(MOST_WAVES) };
            Some(height / rows * (width / columns) * waves * size_of::<f32>())
        }
        _ => None,
    }
}

/// Whether tiles of `height` rows meet off alignment in the columns of `destination`.
fn splits_sectors(destination: &TensorView, height: usize) -> bool {
    let descriptor = destination.descriptor();
    let pitch =
        descriptor.stride(descriptor.rank() - 1).unwrap_or(0) * destination.format().bytes();
    !pitch.is_multiple_of(WIDEST_ACCESS) && destination.matrix_lengths()[0] > height
}

/// Whether it is a stack of many matrices, each of which fills at most a quarter of its tiles.
pub(super) fn has_small_matrices(view: &TensorView) -> bool {
    let lengths = view.matrix_lengths();
    let [area, padded] = [lengths, lengths.map(|it| it.next_multiple_of(SIDE))]
        .map(|[rows, columns]| rows.saturating_mul(columns));
    area > 0 && area <= padded / 4 && view.descriptor().elements() / area >= MANY
}

/// Whether it has a great many rows, each shorter than the widest access.
pub(super) fn is_narrow(view: &TensorView) -> bool {
    let [rows, columns] = view.matrix_lengths();
    (1..CODES).contains(&columns) && rows >= MANY * SIDE
}

pub(super) fn is_small(source: &TensorView) -> bool {
    source.descriptor().elements() < SMALL
}
