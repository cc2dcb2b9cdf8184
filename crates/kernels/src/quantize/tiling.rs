//! Chooses the tile for each kind of quantisation, from a few classes of shape.

use wavetile::{
    Distribution, Error, Format, LdsLayout, Plan, Target, TensorView, ViewArg, WIDEST_ACCESS,
    quant::Block,
};

use super::arrange::matrix;

const THREADS: usize = 256;
/// In a workgroup of a kernel that turns its tile.
const MOST_WAVES: usize = 16;
/// Under this many elements, more workgroups matter more than more loads in each.
const SMALL: usize = 1 << 20;
/// The most elements of a block that one workgroup takes, unless the block is a row.
const LARGEST_TILE: usize = 128 * 128;
/// The fp8 elements in the widest access.
const CODES: usize = WIDEST_ACCESS;
/// The most accesses in which a lane loads its share of a row.
const MOST_LOADS: usize = 7;

/// How a kernel's work is cut up. The source's finest axis is the columns.
#[derive(Clone, Copy, Debug)]
pub(super) struct Tiling {
    pub tile: [usize; 2],
    threads: usize,
    /// The neighbours in a row that each lane loads.
    run: usize,
    /// The block that each lane takes from LDS, for an output that runs down the columns.
    turned: [usize; 2],
}

impl Tiling {
    fn new(tile: [usize; 2], threads: usize, run: usize) -> Self {
        Tiling {
            tile,
            threads,
            run,
            turned: [CODES, 4],
        }
    }

    /// For a kernel that needs no whole block. Its elements are `size` bytes where they are widest.
    pub fn streaming(source: &TensorView, size: usize) -> Self {
        Self::flat(source, WIDEST_ACCESS / size, 4)
    }

    fn flat(source: &TensorView, run: usize, repeats: usize) -> Self {
        let [rows, columns] = matrix(source);
        let small = source.descriptor().elements() < SMALL;
        let area = THREADS * run * if small { 1 } else { repeats };
        let width = match columns {
            _ if rows == 1 => area,
            ..=32 => 32,
            _ if columns * 8 >= columns.next_multiple_of(512) * 7 => 512,
            _ => 128,
        };
        Self::new([area / width, width], THREADS, run)
    }

    /// One whose tile holds whole blocks, if a workgroup can.
    pub fn holding(target: &Target, source: &TensorView, block: Block) -> Option<Self> {
        let (rows, columns) = match block {
            Block::Of(rows, columns) => (rows, columns),
            Block::Row => return Self::rows(target, source),
            Block::Tensor | Block::Column => return None,
        };
        // A long run spreads the cost of a scale over more elements.
        let flat = Self::flat(source, CODES, 2);
        let area = flat.tile[0] * flat.tile[1];
        let width = flat.tile[1].min((area / rows).max(128)).max(columns);
        let tile = [rows.max(area / width), width];
        (tile[0].saturating_mul(width) <= LARGEST_TILE).then_some(Tiling { tile, ..flat })
    }

    /// The widths are 4, 5, 6 or 7 times a power of two, so that few kernels waste few lanes.
    fn rows(target: &Target, source: &TensorView) -> Option<Self> {
        let run = WIDEST_ACCESS / source.format().bytes();
        let runs = matrix(source)[1].div_ceil(run).max(4);
        let lanes = runs.div_ceil(MOST_LOADS).next_power_of_two();
        let (lanes, loads) = match lanes {
            ..=16 => (
                runs.next_power_of_two().min(32),
                runs.next_power_of_two().div_ceil(32),
            ),
            _ => (lanes, runs.div_ceil(lanes)),
        };
        let threads = lanes.max(128);
        let tile = [threads / lanes * (4 / loads).max(1), lanes * loads * run];
        (threads <= target.max_threads).then(|| Self::new(tile, threads, run))
    }

    /// For a kernel that writes elements of `size` bytes down the columns.
    pub fn turning(source: Format, size: usize) -> Self {
        let (down, across) = (
            WIDEST_ACCESS / size,
            WIDEST_ACCESS / source.bytes().max(size),
        );
        Tiling {
            turned: [down, 4 / size],
            ..Self::new([(8 * down).max(64), 128], THREADS, across)
        }
    }

    /// For a kernel that passes `source` through LDS, with whole `direct` blocks before and whole
    /// `turned` blocks after, if they fit.
    pub fn turning_blocks(
        target: &Target,
        source: Format,
        direct: Option<Block>,
        turned: Block,
    ) -> Option<Self> {
        let lds_bytes = |[height, width]: [usize; 2]| {
            let before = direct.map_or(Some(0), |block| scratch([height, width], block))?;
            let after = scratch([width, height], turned.transposed())?;
            Some(height * width * source.bytes() + before + after)
        };
        let fits = |&tile: &_| lds_bytes(tile).is_some_and(|bytes| bytes <= target.lds_limit);
        let tile = [[128, 128], [128, 64], [64, 128], [64, 64]]
            .into_iter()
            .find(fits)?;
        Some(Self::new(tile, tile[0] * tile[1] / 64, CODES))
    }

    pub fn plan(&self, target: Target) -> Result<Plan, Error> {
        let waves = self
            .threads
            .min(target.max_threads)
            .div_ceil(target.wave_size);
        Plan::for_target(target, self.tile, waves)
    }

    pub fn along_rows(&self, plan: &Plan) -> Result<Distribution, Error> {
        plan.raked(self.run)
    }

    pub fn along_columns(&self, plan: &Plan) -> Result<Distribution, Error> {
        let ([height, width], [rows, columns]) = (self.tile, self.turned);
        Ok(Distribution::blocked(plan.workgroup(), [width, height], [columns, rows])?.transposed())
    }

    /// The LDS in which a tile of `format` turns.
    pub fn staging(&self, plan: &mut Plan, format: Format) -> Result<ViewArg, Error> {
        let (writer, reader) = (self.along_rows(plan)?, self.along_columns(plan)?);
        plan.lds(&LdsLayout::solve(plan.target(), format, &writer, &reader)?)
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
