//! Shuffles: one distribution stores a tile to LDS and another loads it, many times over. The LDS
//! microbenchmarks time them, and the cases here check their data.

mod kernel;
mod list;

use anyhow::{Context, Result};
use cubecl::client::Client;
use wavetile::{
    Arch, Banks, Descriptor, Distribution, Error, Extent, Format, LdsAccess, LdsLayout, Target,
};

pub use kernel::{Loops, Offsets, TURN_BYTES};

use crate::{Case, Outcome, case::case};

/// One tile that is stored to LDS and loaded again.
#[derive(Clone, Debug)]
pub struct Shuffle {
    /// The benchmark's name.
    pub name: String,
    /// The format in LDS.
    pub format: Format,
    /// The distribution that stores the tile.
    pub writer: Distribution,
    /// The distribution that loads the tile.
    pub reader: Distribution,
}

/// A way to choose a shuffle's layout.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Choice {
    /// CK Tile's: plain, except that gfx950 gets a word of padding after each 256 bytes of rows.
    Ck,
    /// [`Banks::best_padded`].
    Padded,
    /// [`Banks::solve`].
    Solved,
}

impl Choice {
    /// Every choice.
    pub const ALL: [Choice; 3] = [Choice::Ck, Choice::Padded, Choice::Solved];
}

impl Shuffle {
    /// Its store, and then its load.
    pub fn accesses(&self) -> [LdsAccess; 2] {
        [LdsAccess::store(self.writer), LdsAccess::load(self.reader)]
    }

    /// The layout of `tiles` of its tiles, one after another in memory.
    pub fn layout(
        &self,
        target: &Target,
        choice: Choice,
        tiles: usize,
    ) -> Result<LdsLayout, Error> {
        let (banks, format) = (Banks::of_target(target), self.format);
        let mut shape @ [rows, columns] = self.writer.shape();
        let one = match choice {
            Choice::Ck if target.arch.map(Arch::family) == Some(wavetile::Family::Cdna4) => {
                let group = (256 / (columns * format.bytes())).max(1);
                let pitch = group * columns + Banks::WORD / format.bytes();
                let groups = Descriptor::mixed(
                    &[tiles * rows / group, group, columns].map(Extent::Static),
                    &[pitch, columns, 1].map(Extent::Static),
                )?;
                return LdsLayout::new(format, groups.merge(0)?);
            }
            Choice::Ck => LdsLayout::plain(format, shape)?,
            Choice::Padded => banks.best_padded(format, &self.accesses())?,
            Choice::Solved => banks.solve(format, &self.accesses())?,
        };
        let strides = [0, 1].map(|axis| one.descriptor().stride(axis).unwrap_or(0));
        shape[usize::from(strides[0] < strides[1])] *= tiles;
        let [shape, strides] = [shape, strides].map(|pair| pair.map(Extent::Static));
        LdsLayout::new(format, Descriptor::mixed(&shape, &strides)?)?.swizzled(*one.swizzle())
    }
}

pub(crate) fn cases() -> Vec<Case> {
    vec![
        case!(cshuffle_tiles_pass_through_lds_unchanged),
        case!(results_and_transpositions_pass_through_lds_unchanged),
    ]
}

fn cshuffle_tiles_pass_through_lds_unchanged(client: &Client) -> Result<Outcome> {
    check(
        client,
        &Shuffle::microbenchmarks(&Target::of(client)?)?,
        Offsets::Hoisted,
    )
}

fn results_and_transpositions_pass_through_lds_unchanged(client: &Client) -> Result<Outcome> {
    check(
        client,
        &Shuffle::working_tiles(&Target::of(client)?)?,
        Offsets::Recomputed,
    )
}

fn check(client: &Client, shuffles: &[Shuffle], offsets: Offsets) -> Result<Outcome> {
    for shuffle in shuffles {
        for choice in [Choice::Ck, Choice::Solved] {
            let loops = Loops::new(client, shuffle, choice, offsets, 1)?;
            loops.launch([1, 1])?;
            loops
                .check()
                .with_context(|| format!("{}, {choice:?}", shuffle.name))?;
        }
    }
    Ok(Outcome::Passed)
}
