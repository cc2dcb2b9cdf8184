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
/// The queries are f16 or bf16. The keys and the values have the same format, or an fp8 one. All are
/// `[batch, heads, length, depth]`, with any strides, unless they are [packed](Self::packed_queries) or
/// [paged](Self::paged). The heads of the queries are a multiple of those of the keys, and neighbouring
/// ones share their keys. A query that sees no key gives zeros.
///
/// A query may give NaN if its greatest score is beyond about ±1e8, unless that comes from a
/// [function](Self::launch_with). An infinite or NaN value may also reach the queries that a causal
/// mask or a window hides it from.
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
    /// In which every query sees every key of its sequence. A head has a depth of up to 256, and the
    /// values may have another depth than the keys.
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

    /// Multiplies the products by `scale`, in place of one over the square root of the depth.
    pub fn scale(mut self, scale: f32) -> Self {
        self.scale = Some(scale);
        self
    }

    /// Hides the keys after each query's position. The last query is level with the last key, so with
    /// fewer queries than keys, every query sees the keys that came before them all.
    pub fn causal(self) -> Self {
        self.window(usize::MAX, 0)
    }

    /// Shows each query only the key at its own position, the `before` keys before that, and the `after`
    /// keys after it. So a causal window of 4096 keys is `window(4095, 0)`. Positions are as in
    /// [`causal`](Self::causal), and a key must pass every such limit that you set.
    pub fn window(mut self, before: usize, after: usize) -> Self {
        self.window = [before.min(self.window[0]), after.min(self.window[1])];
        self
    }

    /// The queries and the result are `[tokens, heads, depth]`, and sequence `n` has the tokens from
    /// `offsets[n]` up to `offsets[n + 1]`. The offsets ascend. Other tokens of the result stay as they are.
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

    /// Sequence `n` has only its first `lengths[n]` keys. The others have no effect, and may hold NaN.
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

    /// A key or a value is its element times a scale, as in an fp8 cache. Each of the two tensors has
    /// one element, or is a vector with one for each head.
    pub fn cache_scales(mut self, of_keys: &TensorView, of_values: &TensorView) -> Self {
        self.cache_scales = Some([of_keys.clone(), of_values.clone()]);
        self
    }

    /// Also writes the natural logarithm of each query's sum of `exp(score)`, which is minus infinity if
    /// it sees no key. The tensor is f32: `[batch, heads, length]`, or `[heads, tokens]` for packed queries.
    pub fn log_sum_exp(mut self, output: &TensorView) -> Self {
        self.log_sum_exp = Some(output.clone());
        self
    }

    /// With a tiling of your choice.
    pub fn tiled(mut self, tiling: AttentionTiling) -> Self {
        self.tiling = Some(tiling);
        self
    }

    /// Lends it memory, with which several workgroups can share the keys of a few queries. Any dense
    /// tensor will do, whatever it holds, and launches on one stream can share it. With fewer than
    /// [`workspace_bytes`](Self::workspace_bytes), it splits the keys into fewer parts.
    pub fn with_workspace(mut self, workspace: &TensorView) -> Self {
        self.workspace = Some(workspace.clone());
        self
    }

    /// The bytes of workspace with which it runs fastest. If the queries fill the device, that is none.
    pub fn workspace_bytes(&self, client: &Client, result: &TensorView) -> Result<usize, Error> {
        let problem = Problem::new(self, client, result)?;
        let form = problem.form(false)?;
        problem.workspace_bytes(form, problem.splits(form))
    }

    /// Queues it, and does not wait. `result` is f32, f16 or bf16. It has the lengths of the queries,
    /// with the depth of the values.
    pub fn launch(&self, client: &Client, result: &TensorView) -> Result<(), Error> {
        let unchanged = None::<fn(&mut Plan) -> Result<SoftCapLaunch, Error>>;
        Problem::new(self, client, result)?.launch::<SoftCap>(client, unchanged)
    }

    /// As [`launch`](Self::launch), with a function of each score. `argument` makes that function's
    /// launch argument, and can bind the tensors that it reads with `plan.input`.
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
