//! Attention, forward only: dense, packed or paged, with grouped heads and an online softmax.

mod choice;
mod copies;
mod design;
mod launch;
mod parts;
mod problem;
mod schedule;
mod scores;
mod sequences;
mod softmax;
mod windows;
mod work;

use cubecl::prelude::*;
pub use design::AttentionTiling;
use problem::Problem;
pub use scores::{Pair, PairExpand, ScoreFunction, ScoreFunctionExpand, SoftCap, SoftCapLaunch};
use wavetile::{Error, Plan, TensorView};

/// `softmax(scale * Q K^T) V` for each sequence and head, summed in f32.
///
/// The queries are f16 or bf16. The keys and the values have the queries' format, or an fp8 format.
/// All three are `[batch, heads, length, depth]` with any strides, unless they are
/// [packed](Self::packed_queries) or [paged](Self::paged). The number of query heads is a multiple
/// of the number of key heads, and consecutive query heads share one key head. A query that sees no
/// key gives zeros.
///
/// A score may be any finite f32. What lies beyond a sequence's length never reaches the result.
/// Within a sequence, a masked key has the weight zero, and zero times an infinity or a NaN in V is NaN.
///
/// No offset, length or page number on the device can cause an access outside a tensor.
#[derive(Clone, Debug)]
#[must_use = "nothing is queued until `launch`"]
pub struct Attention {
    tensors: [TensorView; 3],
    scale: Option<f32>,
    window: [usize; 2],
    query_offsets: Option<TensorView>,
    key_offsets: Option<TensorView>,
    key_lengths: Option<TensorView>,
    page_table: Option<TensorView>,
    cache_scales: Option<[TensorView; 2]>,
    log_sum_exp: Option<TensorView>,
    tiling: Option<AttentionTiling>,
    workspace: Option<TensorView>,
}

impl Attention {
    /// An attention in which every query sees every key of its sequence. The depth (the head
    /// dimension) is at most 256, and the depth of the values may differ from that of the keys.
    pub fn new(q: &TensorView, k: &TensorView, v: &TensorView) -> Self {
        Attention {
            tensors: [q, k, v].map(TensorView::clone),
            scale: None,
            window: [usize::MAX; 2],
            query_offsets: None,
            key_offsets: None,
            key_lengths: None,
            page_table: None,
            cache_scales: None,
            log_sum_exp: None,
            tiling: None,
            workspace: None,
        }
    }

    /// Multiplies Q K^T by `scale`. The default is one over the square root of the depth.
    pub fn scale(mut self, scale: f32) -> Self {
        self.scale = Some(scale);
        self
    }

    /// Masks the keys after each query's position. The last query is aligned with the last key. For
    /// example, with 3 queries and 10 keys, the queries have the positions 7, 8 and 9.
    pub fn causal(self) -> Self {
        self.window(usize::MAX, 0)
    }

    /// Sets a sliding window: a query at position p sees the keys from `p - before` to `p + after`.
    /// For example, a causal window of 4096 keys is `window(4095, 0)`. Positions are as in
    /// [`causal`](Self::causal). If you set several masks, a key must pass all of them.
    pub fn window(mut self, before: usize, after: usize) -> Self {
        self.window = [before.min(self.window[0]), after.min(self.window[1])];
        self
    }

    /// Takes packed, variable-length sequences of queries. The queries and the result are
    /// `[tokens, heads, depth]`, and sequence `n` has the tokens from `offsets[n]` up to
    /// `offsets[n + 1]`. The offsets must ascend. Tokens of the result that are in no sequence are
    /// not written.
    pub fn packed_queries(mut self, offsets: &TensorView) -> Self {
        self.query_offsets = Some(offsets.clone());
        self
    }

    /// The keys and the values are `[tokens, heads, depth]`, with `offsets` as for
    /// [the queries](Self::packed_queries).
    pub fn packed_keys(mut self, offsets: &TensorView) -> Self {
        self.key_offsets = Some(offsets.clone());
        self
    }

    /// Limits sequence `n` to its first `lengths[n]` keys. The other keys have no effect, and may
    /// hold NaN.
    pub fn key_lengths(mut self, lengths: &TensorView) -> Self {
        self.key_lengths = Some(lengths.clone());
        self
    }

    /// The keys and the values are `[pages, slots, heads, depth]`. Row `n` of `table` lists the pages of
    /// sequence `n`, which has `lengths[n]` keys. A page that does not exist counts as zeros.
    pub fn paged(mut self, table: &TensorView, lengths: &TensorView) -> Self {
        self.page_table = Some(table.clone());
        self.key_lengths(lengths)
    }

    /// Sets the scales of an fp8 cache: a key or a value is its stored element times its scale.
    /// Each of the two tensors has one element, or is a vector with one element for each key head.
    pub fn cache_scales(mut self, of_keys: &TensorView, of_values: &TensorView) -> Self {
        self.cache_scales = Some([of_keys.clone(), of_values.clone()]);
        self
    }

    /// Also writes the natural logarithm of each query's sum of `exp(score)`. That is minus
    /// infinity for a query that sees no key. `output` is f32, with the lengths
    /// `[batch, heads, length]`, or `[heads, tokens]` for packed queries.
    pub fn log_sum_exp(mut self, output: &TensorView) -> Self {
        self.log_sum_exp = Some(output.clone());
        self
    }

    /// Uses `tiling` instead of the default.
    pub fn tiled(mut self, tiling: AttentionTiling) -> Self {
        self.tiling = Some(tiling);
        self
    }

    /// Provides scratch memory, with which several workgroups can share the keys of a few queries
    /// (split-KV). The workspace is any dense tensor. Its contents do not matter, and launches on
    /// one stream can share it. If it is smaller than [`workspace_bytes`](Self::workspace_bytes),
    /// the keys are split into fewer parts.
    pub fn with_workspace(mut self, workspace: &TensorView) -> Self {
        self.workspace = Some(workspace.clone());
        self
    }

    /// The bytes of workspace with which this attention runs fastest. That is 0 if the queries
    /// alone fill the device.
    pub fn workspace_bytes(&self, client: &Client, result: &TensorView) -> Result<usize, Error> {
        let problem = Problem::new(self, client, result)?;
        let form = problem.form(false)?;
        problem.workspace_bytes(form, problem.splits(form))
    }

    /// Queues the attention, and does not wait for it. `result` is f32, f16 or bf16. It has the
    /// lengths of the queries, but the depth of the values.
    pub fn launch(&self, client: &Client, result: &TensorView) -> Result<(), Error> {
        let unchanged = None::<fn(&mut Plan) -> Result<SoftCapLaunch, Error>>;
        Problem::new(self, client, result)?.launch::<SoftCap>(client, unchanged)
    }

    /// As [`launch`](Self::launch), but applies the function `F` to each score. `argument` makes
    /// the launch argument for `F`, and can bind the tensors that `F` reads with `plan.input`.
    pub fn launch_with<F: ScoreFunction>(
        &self,
        client: &Client,
        result: &TensorView,
        argument: impl FnOnce(&mut Plan) -> Result<F::RuntimeArg, Error>,
    ) -> Result<(), Error> {
        Problem::new(self, client, result)?.launch::<F>(client, Some(argument))
    }

    /// The tensors of integers that say where the sequences lie.
    fn vectors(&self) -> [Option<&TensorView>; 4] {
        [
            &self.query_offsets,
            &self.key_offsets,
            &self.key_lengths,
            &self.page_table,
        ]
        .map(Option::as_ref)
    }
}
