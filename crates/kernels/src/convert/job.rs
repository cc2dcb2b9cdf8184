//! Plans and launches the kernel for each form of conversion.

use cubecl::prelude::*;
use wavetile::{
    Axis, Distribution, Error, LdsArg, LdsLayout, Overflow, Plan, Target, TensorView,
    WIDEST_ACCESS, launch,
};

use super::{
    Tiling,
    arrange::Arranged,
    axes::Form,
    copied::staged_format,
    kernels::{
        LinesLaunch, Staging, WIDTH_UNIT, convert_packed, convert_region, convert_staged,
        convert_tile,
    },
};
use crate::lanes::{down_columns, lanes_down_a_column};

/// One conversion, between arranged views.
pub(super) struct Job<'a> {
    client: &'a Client,
    waves: usize,
    source: &'a TensorView,
    destination: &'a TensorView,
    tiling: Tiling,
    overflow: Overflow,
}

impl<'a> Job<'a> {
    pub fn new(
        client: &'a Client,
        target: &Target,
        views: &'a Arranged,
        tiling: Tiling,
        overflow: Overflow,
    ) -> Self {
        Job {
            client,
            waves: tiling.threads.div_ceil(target.wave_size),
            source: &views.source,
            destination: &views.destination,
            tiling,
            overflow,
        }
    }

    pub fn launch(&self, form: Form) -> Result<(), Error> {
        match form {
            Form::Alike => self.in_tiles(false),
            Form::Crossed => self.in_tiles(true),
            Form::Regions => self.in_regions(),
            Form::FewRows => self.staged(),
            Form::Packed { along, line } => self.packed(along, line),
        }
    }

    fn in_tiles(&self, transposes: bool) -> Result<(), Error> {
        let (tiling, destination, overflow) = (self.tiling, self.destination, self.overflow);
        let mut plan = Plan::new(self.client, tiling.tile, self.waves)?;
        if transposes {
            plan = plan.overlapping([tiling.overlap, 0])?;
        }
        let (input, output) = (
            plan.elementwise_input(self.source)?,
            plan.output(destination)?,
        );
        let lengths = self.source.descriptor().lengths();
        let grid = match transposes {
            true => plan.grid_in_bands(lengths, tiling.band)?,
            false => plan.grid(lengths)?,
        };
        // Lanes that store less than a vector each would leave cache lines partly used.
        let stored = tiling.block[0].saturating_mul(destination.format().bytes());
        let written = transposes.then(|| {
            let most = lanes_down_a_column(plan.target(), destination);
            down_columns(
                &plan,
                tiling.block,
                most.filter(|_| stored >= WIDEST_ACCESS),
            )
        });
        let (read, written) = (plan.raked(tiling.vector)?, written.transpose()?);
        launch!(
            plan,
            convert_tile(input, output, grid, read, written, overflow)
        )
    }

    fn in_regions(&self) -> Result<(), Error> {
        let lengths = self.source.matrix_lengths();
        let [rows, columns] = [0, 1].map(|axis| self.tiling.tile[axis].clamp(1, lengths[axis]));
        let units = columns.div_ceil(WIDTH_UNIT);
        let mut plan = Plan::new(self.client, [1, 1], self.waves)?;
        let (input, output) = (
            plan.elementwise_input(self.source)?,
            plan.output(self.destination)?,
        );
        let grid = plan.grid(counts(self.source, [rows, units * WIDTH_UNIT]))?;
        let (workgroup, overflow) = (plan.workgroup(), self.overflow);
        launch!(
            plan,
            convert_region(input, output, grid, rows, units, workgroup, overflow)
        )
    }

    fn staged(&self) -> Result<(), Error> {
        let mut plan = Plan::new(self.client, self.tiling.tile, self.waves)?;
        let (input, output) = (plan.input(self.source)?, plan.output(self.destination)?);
        let (staging, lds) = self.staging(&mut plan, Axis::Rows)?;
        let (grid, overflow) = (
            plan.grid(self.source.descriptor().lengths())?,
            self.overflow,
        );
        launch!(
            plan,
            convert_staged(input, lds, output, grid, staging, overflow)
        )
    }

    /// Each `line` of the source's rows is one row of the destination.
    fn packed(&self, along: Axis, line: usize) -> Result<(), Error> {
        let (tile, [rows, columns]) = (self.tiling.tile, self.source.matrix_lengths());
        if tile[1] < columns {
            let reason = format!("a tile of {tile:?} cannot pack rows of {columns}");
            return Err(Error::Tiling { reason });
        }
        let mut plan = Plan::new(self.client, [1, 1], self.waves)?;
        let (input, output) = (plan.input(self.source)?, plan.output(self.destination)?);
        let (staging, lds) = self.staging(&mut plan, along)?;
        let (count, vector) = (
            (tile[0].min(rows) / line).max(1),
            self.source.format().per_vector(),
        );
        let step = if rows > line { count * line } else { 0 };
        let unit = if step.is_multiple_of(vector) {
            vector
        } else {
            1
        };
        let lines = LinesLaunch::new(count, step / unit, unit, count == 1);
        let grid = plan.grid(counts(self.destination, [count, tile[0] * columns]))?;
        let overflow = self.overflow;
        launch!(
            plan,
            convert_packed(input, lds, output, grid, lines, staging, overflow)
        )
    }

    /// For a source that is contiguous `along` an axis of the tile.
    fn staging(&self, plan: &mut Plan, along: Axis) -> Result<(Staging, LdsArg), Error> {
        let (Tiling { tile, vector, .. }, workgroup) = (self.tiling, plan.workgroup());
        let read = match along {
            Axis::Columns => Distribution::raked(workgroup, tile, vector)?,
            Axis::Rows => {
                let (shape, across) = ([tile[1], tile[0]], self.tiling.block[1]);
                let down = (workgroup.wave_size / across.max(1)).max(1);
                Distribution::blocked_in_runs(workgroup, shape, [1, vector], down)?.transposed()
            }
        };
        let layout = LdsLayout::plain(staged_format([self.source, self.destination]), tile)?;
        Ok((Staging { read, layout }, plan.lds_block(layout.bytes())?))
    }
}

/// The number of parts of this `shape` along each axis of `view`.
fn counts(view: &TensorView, shape: [usize; 2]) -> Vec<usize> {
    let mut counts = Vec::from_iter(view.descriptor().lengths());
    for (count, length) in counts.iter_mut().rev().zip([shape[1], shape[0]]) {
        *count = count.div_ceil(length);
    }
    counts
}
