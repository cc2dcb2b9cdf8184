//! What the softmax, top-k and RMSNorm examples share: a workgroup that holds whole rows.

use cubecl::client::Client;
use wavetile::{Digit, Distribution, Error, Plan, Target};

/// How a workgroup holds its rows in registers.
#[derive(Clone, Copy, Debug)]
pub struct Tiling {
    /// The number of rows in one workgroup.
    pub rows: usize,
    /// The number of waves that share each row. With one wave, a reduction needs no LDS and no barrier.
    pub waves: usize,
    /// The number of consecutive elements that a lane loads at once.
    pub vector: usize,
}

impl Tiling {
    /// Gives each lane about 32 elements. If the rows are short, a workgroup takes several.
    pub fn usual(client: &Client, columns: usize) -> Result<Tiling, Error> {
        let target = Target::of(client)?;
        let most = target.max_threads / target.wave_size;
        let waves = columns.div_ceil(32 * target.wave_size).clamp(1, most);
        Ok(Tiling {
            rows: (4 / waves).max(1),
            waves,
            // Misaligned rows are realigned in registers, and a longer vector spreads that cost.
            vector: if columns.is_multiple_of(8) { 8 } else { 16 },
        })
    }

    /// A plan whose tile is at least `columns` wide, and the distribution of that tile.
    pub fn plan(self, client: &Client, columns: usize) -> Result<(Plan, Distribution), Error> {
        let Tiling {
            rows,
            waves,
            vector,
        } = self;
        let lanes = Target::of(client)?.wave_size;
        let pass = waves * lanes * vector;
        let passes = columns.div_ceil(pass).max(1);
        let held = Distribution::new(
            &[Digit::columns(vector, 1), Digit::columns(passes, pass)],
            &[Digit::columns(lanes, vector)],
            &[Digit::columns(waves, lanes * vector), Digit::rows(rows, 1)],
        )?;
        Ok((Plan::new(client, held.shape(), waves * rows)?, held))
    }
}
