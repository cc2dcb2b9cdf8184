//! Counts a workgroup's LDS. The plan and the kernel both use this code.

use crate::{Error, WIDEST_ACCESS};

/// A workgroup's LDS: blocks that last for the whole kernel, and one scratch region that its
/// reductions and redistributions use in turn.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Arena {
    limit: usize,
    blocks: usize,
    scratch: usize,
}

impl Arena {
    /// An empty arena of at most `limit` bytes.
    pub const fn new(limit: usize) -> Self {
        Arena {
            limit,
            blocks: 0,
            scratch: 0,
        }
    }

    /// The bytes that are in use.
    pub const fn bytes(&self) -> usize {
        self.blocks + self.scratch
    }

    /// The bytes of the scratch region.
    pub const fn scratch(&self) -> usize {
        self.scratch
    }

    /// The bytes that the scratch region can grow to.
    pub const fn room_for_scratch(&self) -> usize {
        self.limit.saturating_sub(self.blocks)
    }

    /// Adds a block of `bytes`.
    pub fn add_block(&mut self, bytes: usize) -> Result<(), Error> {
        self.blocks += self.fitted(self.bytes(), bytes)?;
        Ok(())
    }

    /// Makes the scratch region at least `bytes` long.
    pub fn grow_scratch(&mut self, bytes: usize) -> Result<(), Error> {
        self.scratch = self.scratch.max(self.fitted(self.blocks, bytes)?);
        Ok(())
    }

    /// `more`, rounded up to whole vectors, if that fits beside the `taken` bytes.
    fn fitted(&self, taken: usize, more: usize) -> Result<usize, Error> {
        if more > self.limit.saturating_sub(taken) {
            return Err(Error::TooMuchLds {
                taken,
                more,
                total: taken.saturating_add(more),
                limit: self.limit,
            });
        }
        Ok(more.next_multiple_of(WIDEST_ACCESS))
    }
}
