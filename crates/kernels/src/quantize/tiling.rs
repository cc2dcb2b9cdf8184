//! Chooses the tile for each kind of quantisation, from a few classes of shape.

use cubecl::client::Client;
use wavetile::{
    Assume, Axis, Distribution, Error, Plan, SECTOR, Target, TensorView, ViewArg, WIDEST_ACCESS,
    quant::Block,
};

use super::{arrange::Operands, rows};
use crate::{
    LARGE_SIDE, SMALL,
    lanes::{HALF_VECTOR, TuningRow, down_columns, has_half_vectors, run_between},
};

pub(super) const THREADS: usize = 256;
/// The most elements of a block that one workgroup takes, unless the block is a row.
const LARGEST_TILE: usize = SIDE * SIDE;
const SIDE: usize = 128;
/// With fewer matrices than this, a tile that fits them is not worth another kernel.
const MANY: usize = 64;
/// The fp8 elements in the widest access.
pub(super) const CODES: usize = WIDEST_ACCESS;
/// A lane may compute a scale for each of its runs, so no chip's tuning makes a run shorter than this.
const SHORTEST_RUN: usize = 8;
/// The elements that a lane usually holds.
pub(super) const HELD: usize = 32;

/// How a kernel's work is divided. The source has its smallest stride along the columns.
#[derive(Clone, Copy, Debug)]
pub(super) struct Tiling {
    pub tile: [usize; 2],
    threads: usize,
    /// The consecutive elements of a row that each lane loads.
    run: usize,
    /// The block that each lane stores, if an output runs down the columns.
    transposed: Option<[usize; 2]>,
    /// The rows that a tile shares with the one below.
    overlap: usize,
    /// The most that the kernel relies on in the views that run along the rows.
    assume: Option<Assume>,
    /// Whether the codes that run along the rows move in half vectors, and whether those that run
    /// down the columns do.
    in_halves: [bool; 2],
}

/// An output that runs down the columns, and the block that shares a scale there.
type Output<'a> = (&'a TensorView, Block);

impl Tiling {
    fn new(tile: [usize; 2], threads: usize, run: usize) -> Self {
        Tiling {
            tile,
            threads,
            run,
            transposed: None,
            overlap: 0,
            assume: None,
            in_halves: [false; 2],
        }
    }

    /// For a kernel that needs no whole block, and may store to a `destination` along its rows.
    pub fn streaming(
        target: &Target,
        source: &TensorView,
        destination: Option<&TensorView>,
    ) -> Self {
        let sizes = [source, destination.unwrap_or(source)].map(|it| it.format().bytes());
        let tiling = Self::flat(
            source,
            run_between(sizes[0], sizes[1]),
            is_brief(source, destination),
        );
        tiling
            .fitted(target, source, [1, 1])
            .with_run_for(target, source, destination)
            .with_classes(source, destination)
            .with_halves(source, destination)
    }

    /// Shortens each lane's run to what the chip prefers.
    fn with_run_for(
        self,
        target: &Target,
        source: &TensorView,
        destination: Option<&TensorView>,
    ) -> Self {
        let preferred = TuningRow::of(target).run(self.run, source, destination);
        Tiling {
            run: preferred.max(SHORTEST_RUN).min(self.run),
            ..self
        }
    }

    /// Stops the kernel from relying on properties that gain little, so that more shapes share it.
    fn with_classes(self, source: &TensorView, destination: Option<&TensorView>) -> Self {
        let ([rows, columns], other) = (source.matrix_lengths(), destination.unwrap_or(source));
        let [narrow, wide] = match source.format().bytes() < other.format().bytes() {
            true => [source, other],
            false => [other, source],
        };
        let ends_on_vector =
            |view: &TensorView| columns.is_multiple_of(WIDEST_ACCESS / view.format().bytes());
        let assume = if !ends_on_vector(narrow) {
            // One side is realigned anyway, so the other can share that kernel. It costs up to a
            // quarter more time in short rows, which only a tall matrix would notice.
            match ends_on_vector(wide) && !narrow.is_aligned(WIDEST_ACCESS) && !is_tall(source) {
                true => Some(Assume::Contiguity),
                false => Some(Assume::Alignment),
            }
        } else if !is_brief(source, destination) {
            // One long row has a single ragged tile, whose masks cost nothing overall.
            (rows == 1 && !columns.is_multiple_of(self.tile[1])).then_some(Assume::Alignment)
        } else {
            Some(Assume::Vectors)
        };
        Tiling { assume, ..self }
    }

    /// Shortens each lane's run to half a vector of codes, if that saves realigning them.
    fn with_halves(self, source: &TensorView, destination: Option<&TensorView>) -> Self {
        let mut views = destination.into_iter().chain([source]);
        if !views.any(|it| it.format().bytes() == 1 && has_half_vectors(it, Axis::Columns)) {
            return self;
        }
        Tiling {
            run: self.run.min(HALF_VECTOR),
            assume: Some(Assume::Vectors),
            in_halves: [true, self.in_halves[1]],
            ..self
        }
    }

    /// Gives the argument of a `view` that runs along the rows the class that this kernel relies on.
    pub fn shared(&self, argument: ViewArg, view: &TensorView) -> ViewArg {
        let argument = self.assume.into_iter().fold(argument, ViewArg::assuming);
        match self.in_halves[0] && view.format().bytes() == 1 {
            true => argument.with_exact_alignment(),
            false => argument,
        }
    }

    /// The same for the output that runs down the columns.
    pub fn shared_transposed(&self, argument: ViewArg) -> ViewArg {
        match self.in_halves[1] {
            true => argument.with_exact_alignment(),
            false => argument,
        }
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

    fn flat(source: &TensorView, run: usize, is_brief: bool) -> Self {
        let [rows, columns] = source.matrix_lengths();
        let (threads, held) = match rows {
            _ if is_brief => (THREADS, run),
            1 => (2 * THREADS, HELD / 2),
            _ => (THREADS, HELD),
        };
        let padded = |width| columns.next_multiple_of(width);
        let fills = |&width: &usize| padded(width) * 5 <= padded(SIDE) * 6;
        // Where rows are not aligned, each edge of a tile splits a sector, so width counts for more.
        let wider: &[usize] = match (columns.is_multiple_of(run), is_brief) {
            (is_aligned, false) if !is_aligned || is_tall(source) => &[512, 256],
            (true, _) => &[512],
            (false, _) => &[],
        };
        let width = match columns {
            _ if rows == 1 => threads * held,
            ..=32 if is_tall(source) => 32,
            _ => wider.iter().copied().find(fills).unwrap_or(SIDE),
        };
        Self::new([threads * held / width, width], threads, run)
    }

    /// A tiling whose tile holds whole blocks, if a workgroup can hold them.
    pub fn holding(target: &Target, operands: &Operands) -> Option<Self> {
        let (source, destination) = (&operands.source, Some(&operands.destinations[0]));
        let (rows, columns) = match operands.block {
            Block::Of(rows, columns) => (rows, columns),
            Block::Row if is_narrow(source) => (1, source.matrix_lengths()[1].next_power_of_two()),
            Block::Row => {
                let (tile, threads, run) = rows::choose(target, source)?;
                let mut tiling = Self::new(tile, threads, run).with_classes(source, destination);
                // Shorter runs would spread each of several rows over more waves.
                if tile[0] == 1 {
                    tiling = tiling.with_run_for(target, source, destination);
                }
                tiling.assume = match source.matrix_lengths() {
                    [_, columns] if columns.is_multiple_of(CODES) => Some(Assume::Vectors),
                    [1, _] => Some(Assume::Contiguity),
                    _ => tiling.assume,
                };
                return Some(tiling);
            }
            Block::Tensor | Block::Column => return None,
        };
        // A long run spreads the cost of realigning, which one long row seldom needs. Four-bit codes
        // need it all the same, to store 8 bytes at a time and share the work on their scale.
        let run = match source.matrix_lengths() {
            [1, _] if !operands.destinations[0].format().is_packed() => CODES / 2,
            _ => CODES,
        };
        let flat = Self::flat(source, run, is_brief(source, destination));
        let area = flat.tile[0] * flat.tile[1];
        let width = flat.tile[1].min((area / rows).max(128)).max(columns);
        let tile = [rows.max(area / width), width];
        let area = tile[0].saturating_mul(width);
        let tiling = Self::new(tile, flat.threads.max(area / HELD), run);
        let tiling = (area <= LARGEST_TILE).then(|| tiling.fitted(target, source, [rows, columns]));
        let tiling = tiling?.with_run_for(target, source, destination);
        Some(
            tiling
                .with_classes(source, destination)
                .with_halves(source, destination),
        )
    }

    /// For a kernel that writes an `output` down its columns, under scales that it loads, and may
    /// write a `direct` one along its rows.
    pub fn transposing(
        target: &Target,
        source: &TensorView,
        direct: Option<&TensorView>,
        output: Output<'_>,
    ) -> Self {
        let size = output.0.format().bytes();
        let (down, run) = (
            WIDEST_ACCESS / size,
            run_between(source.format().bytes(), size),
        );
        let tiling = Tiling {
            transposed: Some([down, 4 / size]),
            ..Self::new([(8 * down).max(64), 128], THREADS, run)
        };
        let block_rows = output.1.lengths()[0].unwrap_or(1);
        tiling
            .for_columns_of(output.0, block_rows)
            .with_run_for(target, source, direct)
            .with_classes(source, direct)
            .with_halves(source, direct)
    }

    /// Where the columns are misaligned, tiles overlap so that each sector has one writer. They
    /// cannot if that would cut blocks of `block_rows`.
    fn for_columns_of(self, destination: &TensorView, block_rows: usize) -> Self {
        match SECTOR / destination.format().bytes() {
            overlap
                if block_rows <= overlap
                    && !self.in_halves[1]
                    && splits_sectors(destination, self.tile[0]) =>
            {
                Tiling { overlap, ..self }
            }
            _ => self,
        }
    }

    /// As [`transposing`](Self::transposing), for a kernel that computes the scales of both
    /// outputs, if a tile can hold their blocks.
    pub fn transposing_blocks(
        target: &Target,
        source: &TensorView,
        direct: Option<Output<'_>>,
        output: Output<'_>,
    ) -> Option<Self> {
        let mut block = [1, 1];
        for (_, own) in direct.into_iter().chain([output]) {
            let [rows, columns] = own.lengths();
            block = [block[0].max(rows?), block[1].max(columns?)];
        }
        let fits = |[height, width]: [usize; 2], lds| {
            block[0] <= height
                && block[1] <= width
                && height * width * source.format().bytes() <= lds
        };
        let in_halves = has_half_vectors(output.0, Axis::Rows);
        // Tiles that cannot overlap split fewer sectors if they are taller.
        let tall = Some([256, 128]).filter(|&tile| {
            block[0] > SECTOR
                && !in_halves
                && splits_sectors(output.0, tile[0])
                && fits(tile, target.lds_limit / 2)
        });
        let mut usual = [[128, 128], [128, 64], [64, 128], [64, 64]].into_iter();
        let tile = tall.or_else(|| usual.find(|&tile| fits(tile, target.lds_limit)))?;
        let held = TuningRow::of(target).staged(source).max(CODES);
        // A lane has a run in each half of the tile; see `rows_at_a_time`.
        let down = if in_halves { HALF_VECTOR } else { CODES };
        let tiling = Tiling {
            transposed: Some([down, held / down]),
            in_halves: [false, in_halves],
            ..Self::new(tile, tile[0] * tile[1] / held, CODES.min(held / 2))
        };
        let codes = direct.map(|it| it.0);
        Some(
            tiling
                .for_columns_of(output.0, block[0])
                .with_run_for(target, source, codes)
                .with_classes(source, codes)
                .with_halves(source, codes),
        )
    }

    /// The rows of a tile to quantise at a time, while the whole tile stays in registers for a
    /// second output. With half a tile at a time, the kernel takes a third fewer registers, but realigning `codes`
    /// twice would cost more than that gains. Overlapping tiles must be stored whole, since only a
    /// window of the tile's shape knows which rows are its own.
    pub fn rows_at_a_time(&self, codes: &TensorView, block: Block) -> usize {
        let [rows, half] = [self.tile[0], self.tile[0] / 2];
        let may_halve = self.overlap == 0 && (self.in_halves[0] || codes.is_aligned(WIDEST_ACCESS));
        match block.lengths()[0] {
            Some(side) if side <= half && may_halve => half,
            _ => rows,
        }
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

    /// The distribution in which an output that runs down the columns is stored, if there is one.
    pub fn along_columns(&self, plan: &Plan) -> Result<Option<Distribution>, Error> {
        self.transposed
            .map(|block| down_columns(plan, block, None))
            .transpose()
    }
}

/// What a kernel relies on in a view with one element for each `block`. Unless blocks are narrower
/// than a lane's run, no lane has neighbouring elements of it, so all its layouts share a kernel.
pub(super) fn assumed_of_scales(block: Block) -> Assume {
    match block.lengths()[1] {
        Some(..CODES) => Assume::Alignment,
        _ => Assume::Nothing,
    }
}

/// Whether tiles of `height` rows meet at misaligned addresses in the columns of `destination`.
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
    (1..CODES).contains(&columns) && rows >= LARGE_SIDE
}

/// Whether it has so many rows that a tile much wider than they are would take noticeably longer.
pub(super) fn is_tall(view: &TensorView) -> bool {
    let [_, columns] = view.matrix_lengths();
    view.descriptor().elements() > columns.saturating_mul(LARGE_SIDE)
}

/// Whether a kernel is over so soon that each lane should do as little as it can. The amax of one
/// row gains nothing from that, since each further workgroup adds an atomic update.
fn is_brief(source: &TensorView, destination: Option<&TensorView>) -> bool {
    is_small(source) && (destination.is_some() || source.matrix_lengths()[0] > 1)
}

pub(super) fn is_small(source: &TensorView) -> bool {
    source.descriptor().elements() < SMALL
}
