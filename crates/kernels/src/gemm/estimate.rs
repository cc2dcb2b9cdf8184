//! Estimates the time of a tuning.

use super::{Problem, Tuning, choice::Source};

impl Problem<'_> {
    /// In microseconds on an H100.
    pub(super) fn estimate(&self, source: Source, tuning: &Tuning, resident: usize) -> f32 {
        let Tuning {
            tiling, schedule, ..
        } = tuning;
        let ([rows, columns], [m, n]) = (tiling.tile, self.matrix());
        let units = self.target.compute_units.unwrap_or(1).max(1);
        let cluster = schedule.cluster;
        let tiles = self.tiles([rows * cluster[0], columns * cluster[1]])
            * cluster[0]
            * cluster[1]
            * schedule.parts;
        let k = self.depth.div_ceil(tiling.depth).div_ceil(schedule.parts) * tiling.depth;
        let rate = if self.instruction.formats[0].bytes() == 1 {
            5.6e6
        } else {
            3.1e6
        };
        let fetched = (rows.min(m) * source.sizes[0] / cluster[1]
            + columns.min(n) * source.sizes[1] / cluster[0]) as f32;
        let mut each =
            ((rows * columns) as f32 / rate + fetched / 400e3).max(fetched / 60e3) * k as f32;
        if !source.is_aligned || !source.has_producers && self.target.has_tensor_copies {
            each *= 4.0;
        }
        each += (rows * columns) as f32 / 30e3 / resident as f32;
        let bytes = (self.depth * (m * source.sizes[0] + n * source.sizes[1]) + m * n * 2) as f32;
        let main = tiles.div_ceil(units) as f32 * each;
        let mut time = main.max(bytes / 3e6) + 0.05 * main;
        if schedule.parts > 1 {
            time += 2.5 + (schedule.parts * m * n * 8) as f32 / 4e6;
        }
        for side in 0..2 {
            if source.repacks[side] {
                time += 2.5 + ([m, n][side] * self.depth * 2 * source.sizes[side]) as f32 / 2.5e6;
            }
        }
        time
    }
}
