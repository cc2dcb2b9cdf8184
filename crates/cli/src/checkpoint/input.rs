//! Reads the header of a safetensors file, and then any block of any tensor.

use std::{
    collections::BTreeMap,
    fs::File,
    io::{self, Read, Seek, SeekFrom},
    path::Path,
    sync::Arc,
};

use anyhow::{Context, Result, bail, ensure};
use safetensors::{Dtype, tensor::Metadata};
use serde::Deserialize;
use wavetile::Format;

use super::{
    Block, dtype_of,
    scales::{is_quantised, owner_names},
};

/// The format's own limit on a header.
const HEADER_LIMIT: u64 = 100_000_000;

/// The header of one file.
pub struct Checkpoint {
    pub path: Arc<Path>,
    pub metadata: Option<BTreeMap<String, String>>,
    pub tensors: BTreeMap<String, Tensor>,
}

/// One tensor, which stays in its file until a block is asked for.
#[derive(Clone, Debug)]
pub struct Tensor {
    pub name: String,
    pub dtype: Dtype,
    pub shape: Vec<usize>,
    pub bytes: usize,
    path: Arc<Path>,
    offset: u64,
}

impl Checkpoint {
    /// Checks that the header is sound and accounts for every byte of the file.
    pub fn open(path: &Path) -> Result<Self> {
        Self::read_header(path.into()).with_context(|| path.display().to_string())
    }

    fn read_header(path: Arc<Path>) -> Result<Self> {
        let facts = path.metadata()?;
        ensure!(
            facts.is_file(),
            "not a regular file; name one .safetensors file"
        );
        let (mut file, size) = (File::open(&path)?, facts.len());
        ensure!(size > 8, "not a safetensors file: it has only {size} bytes");
        let mut start = [0; 9];
        file.read_exact(&mut start)?;
        ensure!(
            &start != b"version h",
            "not a safetensors file, but Git LFS's pointer to one; run `git lfs pull`"
        );
        let [length @ .., brace] = start;
        let length = u64::from_le_bytes(length);
        ensure!(
            (brace == b'{' || brace.is_ascii_whitespace()) && (2..=HEADER_LIMIT).contains(&length),
            "not a safetensors file: it does not start with a JSON header of at most \
             {HEADER_LIMIT} bytes"
        );
        let data = 8 + length;
        ensure!(
            data <= size,
            "truncated: its header alone needs {data} bytes, and it has {size}"
        );

        let mut header = vec![brace; length as usize];
        file.read_exact(&mut header[1..])?;
        let header: Metadata = serde_json::from_slice(&header).context("damaged header")?;
        let needed = data.saturating_add(header.data_len() as u64);
        ensure!(
            needed <= size,
            "truncated: its tensors need {needed} bytes, and it has {size}"
        );
        ensure!(
            needed == size,
            "damaged: {} bytes follow its last tensor",
            size - needed
        );

        let tensors = header.tensors().into_iter().map(|(name, info)| {
            let tensor = Tensor {
                name: name.clone(),
                dtype: info.dtype,
                shape: info.shape.clone(),
                bytes: info.data_offsets.1 - info.data_offsets.0,
                path: path.clone(),
                offset: data + info.data_offsets.0 as u64,
            };
            (name, tensor)
        });
        Ok(Checkpoint {
            metadata: header.metadata().clone().map(BTreeMap::from_iter),
            tensors: tensors.collect(),
            path,
        })
    }

    /// The tensors of the whole checkpoint: this file's, and those of the other shards that an
    /// index file beside it names. A shard may be absent unless it would part a tensor of this file
    /// from its scales.
    pub fn with_other_shards(&self) -> Result<BTreeMap<String, Tensor>> {
        #[derive(Deserialize)]
        struct Index {
            weight_map: BTreeMap<String, String>,
        }

        let mut tensors = self.tensors.clone();
        let mut listed = BTreeMap::new();
        let folder = super::staged::folder_of(&self.path);
        // A folder that cannot be listed has no index that could be found.
        for entry in folder.read_dir().into_iter().flatten() {
            let path = entry?.path();
            let name = path.file_name().unwrap_or_default().to_string_lossy();
            if !(name.contains(".safetensors.")
                && name.contains(".index.")
                && name.ends_with("json"))
            {
                continue;
            }
            let index = File::open(&path).map(io::BufReader::new);
            let index: Index = match index.and_then(|file| Ok(serde_json::from_reader(file)?)) {
                Ok(index) => index,
                Err(error) => bail!("{}: not a checkpoint's index: {error}", path.display()),
            };
            let mut shards: Vec<_> = index.weight_map.values().map(Path::new).collect();
            shards.sort_unstable();
            shards.dedup();
            let own = |shard: &Path| shard.file_name() == self.path.file_name();
            if !shards.iter().any(|shard| own(shard)) {
                continue;
            }
            for shard in shards.into_iter().filter(|shard| !own(shard)) {
                if folder.join(shard).exists() {
                    for (name, tensor) in Checkpoint::open(&folder.join(shard))?.tensors {
                        tensors.entry(name).or_insert(tensor);
                    }
                }
            }
            listed.extend(index.weight_map);
        }
        listed.retain(|name, _| !tensors.contains_key(name));
        (self.check_none_is_needed(&listed, &tensors))
            .with_context(|| self.path.display().to_string())?;
        Ok(tensors)
    }

    /// `absent` gives the shard of each tensor that an index lists and that was not `found`.
    fn check_none_is_needed(
        &self,
        absent: &BTreeMap<String, String>,
        found: &BTreeMap<String, Tensor>,
    ) -> Result<()> {
        let refuse = |here: &str, there: &str| {
            bail!(
                "{here:?} goes with {there:?}, which the index puts in {:?}, but that shard is \
                 missing or lacks it; put the shard beside this file",
                absent[there]
            )
        };
        for scale in absent.keys() {
            let quantised_here = |name: &String| self.tensors.get(name).is_some_and(is_quantised);
            if let Some(owner) = owner_names(scale).into_iter().find(quantised_here) {
                return refuse(&owner, scale);
            }
        }
        for scale in self.tensors.keys() {
            let known = |name: &String| found.contains_key(name) || absent.contains_key(name);
            let owner = owner_names(scale).into_iter().find(known);
            if let Some(owner) = owner.filter(|owner| absent.contains_key(owner)) {
                return refuse(scale, &owner);
            }
        }
        Ok(())
    }
}

impl Tensor {
    /// Its format, if it is one of wavetile's floats.
    pub fn format(&self) -> Option<Format> {
        (Format::ALL.into_iter()).find(|&format| dtype_of(format) == self.dtype)
    }

    /// The elements of a block, `size` bytes each, in row-major order with no gaps.
    pub fn read(&self, block: &Block, size: usize) -> Result<Vec<u8>> {
        let mut bytes = vec![0; block.elements() * size];
        let (length, starts) = block.runs();
        // Each call opens the file anew, so that threads do not share a position.
        let read = File::open(&self.path).and_then(|mut file| {
            for (run, start) in bytes.chunks_exact_mut(length * size).zip(starts) {
                file.seek(SeekFrom::Start(self.offset + (start * size) as u64))?;
                file.read_exact(run)?;
            }
            Ok(())
        });
        read.with_context(|| format!("reading {:?} from {}", self.name, self.path.display()))?;
        Ok(bytes)
    }
}
