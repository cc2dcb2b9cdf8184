//! Functions of the scores that a user supplies.

#![allow(
    missing_docs,
    reason = "`#[cube]` and `CubeType` add items with no docs"
)]

use cubecl::prelude::*;

/// The query and the key that a score belongs to.
#[derive(CubeType)]
pub struct Pair {
    /// The sequence's number in the batch.
    pub sequence: usize,
    /// The query's head.
    pub head: usize,
    /// The query's number in its sequence.
    pub query: usize,
    /// The key's number in its sequence.
    pub key: usize,
    /// The query's position minus the key's. Positions align the last query with the last key.
    pub distance: i32,
}

/// A function that [`Attention::launch_with`](crate::Attention::launch_with) applies to each score.
///
/// Implement it on a struct that derives `CubeLaunch` and `CubeType`. Its fields are then kernel
/// arguments, such as numbers or views.
#[cube]
pub trait ScoreFunction: LaunchArg + CubeType + Send + Sync {
    /// The new value of `score`, which has been scaled already. Return minus infinity to mask the
    /// key. A large finite mask such as -1e9 also works. If all of a query's keys have such a
    /// mask, they still share its weight, as in PyTorch.
    ///
    /// This function is also called for masked keys, and for pairs beyond the ends of a sequence.
    /// Those results are ignored, but the indices may be out of range. Read any tensor with
    /// `load_scalar`, which checks its bounds.
    fn apply(&self, score: f32, pair: &Pair) -> f32;
}

/// Keeps each score between `-cap` and `cap`, as `cap * tanh(score / cap)`.
#[derive(CubeLaunch, CubeType)]
pub struct SoftCap {
    /// A positive number.
    pub cap: f32,
}

#[cube]
impl ScoreFunction for SoftCap {
    fn apply(&self, score: f32, _pair: &Pair) -> f32 {
        self.cap * (score * self.cap.recip()).tanh()
    }
}
