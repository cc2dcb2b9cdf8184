//! The GEMM of a mixture of experts: groups of rows, each with weights of its own.

use cubecl::prelude::*;
use wavetile::{EpilogueSpec, Error, TensorView, Tiling, quant::QuantizedTensor};

use super::{Gemm, Tuning};

/// A grouped GEMM: multiplies each group of A's rows by that group's matrix in B, accumulating in f32.
///
/// A is `[M, K]` and B is `[groups, K, N]`, in any float formats and with any strides. `offsets` is a
/// vector of integers on the device: the first row of each group, and then the end of the last.
/// Groups may have any sizes, zero included. Rows that are in no group are not written.
///
/// It allocates nothing and reads nothing back to the host, so a graph can capture it and replay it
/// with other offsets and indices. No offset or index can cause an access outside a tensor.
#[derive(Clone, Debug)]
#[must_use = "nothing is queued until `launch`"]
pub struct GroupedGemm(Gemm);

impl GroupedGemm {
    /// The product of the groups of `a` and the matrices of `b`.
    pub fn new(a: &TensorView, b: &TensorView, offsets: &TensorView) -> Self {
        Self::of(Gemm::new(a, b), offsets)
    }

    /// As [`new`](Self::new), for two quantised operands. [`Gemm::quantized`] lists their schemes.
    pub fn quantized(a: &QuantizedTensor, b: &QuantizedTensor, offsets: &TensorView) -> Self {
        Self::of(Gemm::quantized(a, b), offsets)
    }

    /// As [`new`](Self::new), for an A with no scales and a quantised B.
    /// [`Gemm::quantized_weights`] lists B's schemes.
    pub fn quantized_weights(a: &TensorView, b: &QuantizedTensor, offsets: &TensorView) -> Self {
        Self::of(Gemm::quantized_weights(a, b), offsets)
    }

    fn of(gemm: Gemm, offsets: &TensorView) -> Self {
        GroupedGemm(Gemm {
            offsets: Some(offsets.clone()),
            ..gemm
        })
    }

    /// Computes row `n` of the result from row `indices[n]` of A, with that row's block scales. The
    /// offsets then refer to the rows of the result. An index out of range, such as -1, gives a row
    /// of zeros.
    pub fn gathered(self, indices: &TensorView) -> Self {
        GroupedGemm(Gemm {
            indices: Some(indices.clone()),
            ..self.0
        })
    }

    /// See [`Gemm::tiled`].
    pub fn tiled(self, tiling: Tiling) -> Self {
        GroupedGemm(self.0.tiled(tiling))
    }

    /// See [`Gemm::tuned`]. The tuning cannot use split-K. For a gathered A, repacking means
    /// gathering it into the workspace.
    pub fn tuned(self, tuning: Tuning) -> Self {
        GroupedGemm(self.0.tuned(tuning))
    }

    /// Provides scratch memory, as [`Gemm::with_workspace`] does. On Hopper, the GEMM can then
    /// gather A's rows into the workspace first, and use tensor copies for the product.
    pub fn with_workspace(self, workspace: &TensorView) -> Self {
        GroupedGemm(self.0.with_workspace(workspace))
    }

    /// The bytes of workspace with which this GEMM runs fastest.
    pub fn workspace_bytes(
        &self,
        client: &Client,
        epilogue: &EpilogueSpec,
    ) -> Result<usize, Error> {
        self.0.workspace_bytes(client, epilogue)
    }

    /// See [`Gemm::candidates`]. The estimates assume groups of uneven sizes.
    pub fn candidates(
        &self,
        client: &Client,
        epilogue: &EpilogueSpec,
    ) -> Result<Vec<Tuning>, Error> {
        self.0.candidates(client, epilogue)
    }

    /// See [`Gemm::tune`]. The timings use the groups that the offsets describe at the time of this call.
    pub fn tune(&self, client: &Client, epilogue: &EpilogueSpec) -> Result<Tuning, Error> {
        self.0.tune(client, epilogue)
    }

    /// Queues the product with its `epilogue`, which names the outputs, and does not wait for it.
    /// The scales and the bias of the columns may be `[groups, 1, N]`.
    pub fn launch(&self, client: &Client, epilogue: &EpilogueSpec) -> Result<(), Error> {
        self.0.launch(client, epilogue)
    }
}
