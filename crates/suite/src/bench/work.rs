//! What every kind of job provides: its size, its tensors, its launch and its check.

use anyhow::Result;
use cubecl::client::Client;
use wavetile::{Format, TensorView};

/// One kernel at one shape.
pub(super) trait Work {
    /// Its lengths, as the report shows them.
    fn shape(&self) -> String;

    /// The bytes that it moves, counting one read of each input and one write of each output.
    fn bytes(&self) -> usize;

    /// The multiplications and additions of its matrix products.
    fn flops(&self) -> usize {
        0
    }

    /// The same kernel with about half of the work or less, or `None` if the job cannot shrink.
    fn smaller(&self) -> Option<Box<dyn Work>>;

    /// Queues the kernels that fill an input set. Each `number` gives different values.
    fn set(&self, client: &Client, number: usize, workspace: &mut Workspace) -> Result<Set>;
}

type Step = Box<dyn Fn(&Client) -> Result<()>>;

/// The tensors of one launch, which its closures own.
pub(super) struct Set {
    pub launch: Step,
    /// Compares a few elements of the outputs with a reference on the host.
    pub check: Step,
    /// The tensors that the launch writes. Each is dense, and starts at the start of its buffer.
    pub outputs: Vec<TensorView>,
}

/// The workspace that the input sets of a job share.
#[derive(Default)]
pub(super) struct Workspace(Option<TensorView>);

impl Workspace {
    /// The first call allocates the workspace. All the sets have one shape, so they all ask for the
    /// same `bytes`.
    pub fn of(&mut self, client: &Client, bytes: usize) -> Result<TensorView> {
        Ok(match &self.0 {
            Some(workspace) => workspace.clone(),
            None => {
                let workspace = TensorView::empty(client, Format::U8, &[bytes.max(16)])?;
                self.0.insert(workspace).clone()
            }
        })
    }
}
