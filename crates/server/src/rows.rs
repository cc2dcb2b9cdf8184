//! Copies between a tensor's rows, which may have gaps between them, and dense bytes.

use cubecl_environment::backtrace::BackTrace;
use cubecl_server::server::{CopyDescriptor, IoError, ServerError};

/// Whether the rows are dense and evenly spaced, which is what GPUs can copy.
pub fn has_plain_rows(shape: &[usize], strides: &[usize]) -> bool {
    let rank = shape.len();
    let is_nested =
        |axis: usize| shape[axis] == 1 || strides[axis] == strides[axis + 1] * shape[axis + 1];
    shape.contains(&0)
        || (rank == 0 || strides[rank - 1] == 1 || shape[rank - 1] == 1)
            && (0..rank.saturating_sub(2)).all(is_nested)
}

/// Where the rows of a tensor lie in its buffer, in bytes.
#[derive(Clone, Copy, Debug)]
pub struct Rows {
    count: usize,
    width: usize,
    pitch: usize,
}

impl Rows {
    /// Fails if the tensor has no [plain rows](has_plain_rows), or reaches past its buffer.
    pub fn of(tensor: &CopyDescriptor) -> Result<Self, IoError> {
        let (shape, rank) = (&tensor.shape, tensor.shape.len());
        let width = shape.last().unwrap_or(&1) * tensor.elem_size;
        let rows = Rows {
            count: match width {
                0 => 0,
                _ => shape.iter().rev().skip(1).product(),
            },
            width,
            pitch: match rank {
                0 | 1 => width,
                _ => tensor.strides[rank - 2] * tensor.elem_size,
            },
        };
        let fits = rows.span() as u64 <= tensor.handle.size_in_used();
        if !fits || !has_plain_rows(shape, &tensor.strides) {
            let backtrace = BackTrace::capture();
            return Err(IoError::UnsupportedStrides { backtrace });
        }
        Ok(rows)
    }

    /// The bytes from the start of the first row to the end of the last.
    pub fn span(self) -> usize {
        (self.count.checked_sub(1)).map_or(0, |last| last * self.pitch + self.width)
    }

    /// Whether each row starts where the one before it ends.
    pub fn is_dense(self) -> bool {
        self.count <= 1 || self.pitch == self.width
    }

    /// The rows of `stored`, one after the other.
    pub fn gather(self, stored: &[u8]) -> Vec<u8> {
        let mut bytes = Vec::with_capacity(self.count * self.width);
        for row in 0..self.count {
            bytes.extend_from_slice(&stored[row * self.pitch..][..self.width]);
        }
        bytes
    }

    /// Fails if `data` is more than the rows hold. Less is allowed, and fills the first rows.
    pub fn check_holds(self, data: &[u8]) -> Result<(), ServerError> {
        let (given, held) = (data.len(), self.count * self.width);
        if given <= held {
            return Ok(());
        }
        Err(ServerError::Validation {
            message: format!("{given} bytes were written to a tensor of {held}"),
            backtrace: BackTrace::capture(),
        })
    }

    /// Copies `data`, which the rows [hold](Self::check_holds), into the rows of `stored`.
    pub fn scatter(self, data: &[u8], stored: &mut [u8]) {
        for (row, bytes) in data.chunks(self.width.max(1)).enumerate() {
            stored[row * self.pitch..][..bytes.len()].copy_from_slice(bytes);
        }
    }
}
