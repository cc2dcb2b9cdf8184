//! Writes a safetensors file whose header comes first and whose blocks come in any order.

use std::{
    cmp::Reverse,
    collections::HashMap,
    fs::Permissions,
    io::{Seek, SeekFrom, Write},
    path::Path,
    sync::{Mutex, PoisonError},
};

use anyhow::{Context, Result, ensure};
use safetensors::{Dtype, tensor::TensorInfo};

use super::{Block, Metadata, Tensor, input::HEADER_LIMIT, staged::Staged};

/// A tensor that the output will hold.
#[derive(Clone, Debug)]
pub struct Entry {
    pub name: String,
    pub dtype: Dtype,
    pub shape: Vec<usize>,
}

impl From<&Tensor> for Entry {
    fn from(tensor: &Tensor) -> Self {
        Entry {
            name: tensor.name.clone(),
            dtype: tensor.dtype,
            shape: tensor.shape.clone(),
        }
    }
}

impl Entry {
    pub fn bytes(&self) -> usize {
        (self.shape.iter().copied()).fold(self.dtype.bitsize(), usize::saturating_mul) / 8
    }
}

/// A file being written. If it is dropped without a commit, it is deleted.
pub struct Output {
    offsets: HashMap<String, u64>,
    /// The file, and how many bytes of its tensors are still to come.
    state: Mutex<(Staged, usize)>,
}

impl Output {
    /// Starts a file with these tensors on the file system of `folder`.
    pub fn create(folder: &Path, metadata: &Metadata, mut entries: Vec<Entry>) -> Result<Self> {
        // Putting the widest types first keeps every tensor aligned, as readers that map the file
        // expect.
        entries.sort_by_key(|entry| Reverse(entry.dtype.bitsize()));
        let mut header = serde_json::Map::new();
        if let Some(metadata) = metadata {
            header.insert("__metadata__".to_owned(), serde_json::to_value(metadata)?);
        }
        let (mut offsets, mut end) = (HashMap::new(), 0_usize);
        for entry in entries {
            let start = end;
            end = end.saturating_add(entry.bytes());
            let Entry { name, dtype, shape } = entry;
            let info = TensorInfo {
                dtype,
                shape,
                data_offsets: (start, end),
            };
            let taken = header.insert(name.clone(), serde_json::to_value(info)?);
            ensure!(taken.is_none(), "two tensors would be named {name:?}");
            offsets.insert(name, start as u64);
        }
        let mut header = serde_json::to_vec(&header)?;
        header.resize(header.len().next_multiple_of(8), b' ');
        let length = header.len() as u64;
        ensure!(
            length <= HEADER_LIMIT,
            "its header would take {length} bytes, and safetensors allows {HEADER_LIMIT}; split \
             the input into shards"
        );
        serde_json::from_slice::<safetensors::tensor::Metadata>(&header)
            .context("safetensors could not read its header")?;
        offsets
            .values_mut()
            .for_each(|offset| *offset += 8 + length);

        let staged = Staged::create(folder, 8 + length + end as u64)?;
        staged
            .file()
            .write_all(&[&length.to_le_bytes(), &header[..]].concat())?;
        Ok(Output {
            offsets,
            state: Mutex::new((staged, end)),
        })
    }

    pub fn set_permissions(&self, permissions: Permissions) -> Result<()> {
        let state = self.state.lock().unwrap_or_else(PoisonError::into_inner);
        Ok(state.0.file().set_permissions(permissions)?)
    }

    /// Writes one block of the tensor `name` from its elements in row-major order. Each run of
    /// the block must start and end on a whole byte.
    pub fn write(&self, name: &str, block: &Block, bytes: &[u8]) -> Result<()> {
        let bits = 8 * bytes.len() / block.elements();
        let (length, starts) = block.runs();
        // File systems take one writer of a file at a time anyway.
        let mut state = self.state.lock().unwrap_or_else(PoisonError::into_inner);
        let mut file = state.0.file();
        for (run, start) in bytes.chunks_exact(length * bits / 8).zip(starts) {
            file.seek(SeekFrom::Start(
                self.offsets[name] + (start * bits / 8) as u64,
            ))
            .and_then(|_| file.write_all(run))
            .context("writing the output")?;
        }
        state.1 = state.1.wrapping_sub(bytes.len());
        Ok(())
    }

    /// Gives the finished file its name.
    pub fn commit(self, path: &Path, replace: bool) -> Result<()> {
        let (staged, missing) = (self.state.into_inner()).unwrap_or_else(PoisonError::into_inner);
        ensure!(
            missing == 0,
            "{} bytes were never written",
            missing as isize
        );
        staged.commit(path, replace)
    }
}
