//! Writes a safetensors file whose header comes first and whose blocks come in any order.

use std::{
    cmp::Reverse,
    collections::HashMap,
    io::{Seek, SeekFrom, Write},
    path::PathBuf,
    sync::{Mutex, PoisonError},
};

use anyhow::{Context, Result, ensure};
use safetensors::{Dtype, tensor::TensorInfo};

use super::{Block, Checkpoint, Files, Tensor, staged::Staged};

/// A tensor that the output will hold.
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

/// A file being written. Unless it is committed, nothing is left of it.
pub struct Output {
    path: PathBuf,
    offsets: HashMap<String, u64>,
    /// The file, and how many bytes of its tensors are still to come.
    state: Mutex<(Staged, usize)>,
}

impl Output {
    /// Starts a file with these tensors and the metadata of `input`.
    pub fn create(files: &Files, input: &Checkpoint, entries: Vec<Entry>) -> Result<Self> {
        Self::start(files, input, entries).with_context(|| files.output.display().to_string())
    }

    fn start(files: &Files, input: &Checkpoint, mut entries: Vec<Entry>) -> Result<Self> {
        let same = files.output.canonicalize().ok() == Some(files.input.canonicalize()?);
        ensure!(!same, "it is the input too; write to another file");

        // Widest first leaves every tensor aligned, as readers that map the file expect.
        entries.sort_by_key(|entry| Reverse(entry.dtype.bitsize()));
        let mut header = serde_json::Map::new();
        if let Some(metadata) = &input.metadata {
            header.insert("__metadata__".to_owned(), serde_json::to_value(metadata)?);
        }
        let (mut offsets, mut end) = (HashMap::new(), 0);
        for Entry { name, dtype, shape } in entries {
            let start = end;
            if !shape.contains(&0) {
                end += shape.iter().product::<usize>() * dtype.bitsize() / 8;
            }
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
        offsets
            .values_mut()
            .for_each(|offset| *offset += 8 + length);

        let staged = Staged::create(&files.output, 8 + length + end as u64, files.force)?;
        staged
            .file()
            .write_all(&[&length.to_le_bytes(), &header[..]].concat())?;
        Ok(Output {
            path: files.output.clone(),
            offsets,
            state: Mutex::new((staged, end)),
        })
    }

    /// Writes one block of the tensor `name` from its elements in row-major order.
    pub fn write(&self, name: &str, block: &Block, bytes: &[u8]) -> Result<()> {
        let size = bytes.len() / block.elements();
        let (length, starts) = block.runs();
        // File systems take one writer of a file at a time anyway.
        let mut state = self.state.lock().unwrap_or_else(PoisonError::into_inner);
        let mut file = state.0.file();
        for (run, start) in bytes.chunks_exact(length * size).zip(starts) {
            file.seek(SeekFrom::Start(self.offsets[name] + (start * size) as u64))
                .and_then(|_| file.write_all(run))
                .with_context(|| format!("writing {}", self.path.display()))?;
        }
        state.1 = state.1.wrapping_sub(bytes.len());
        Ok(())
    }

    /// Gives the finished file its name.
    pub fn commit(self) -> Result<()> {
        let (staged, missing) = (self.state.into_inner()).unwrap_or_else(PoisonError::into_inner);
        ensure!(
            missing == 0,
            "{} bytes were never written",
            missing as isize
        );
        staged
            .commit()
            .with_context(|| self.path.display().to_string())
    }
}
