//! Reads the header of a safetensors file, and then any block of any tensor.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    io::{self, Read},
    path::{Path, PathBuf},
    sync::Arc,
    time::SystemTime,
};

use anyhow::{Context, Result, bail, ensure};
use safetensors::{Dtype, tensor::Metadata as Header};
use wavetile::Format;

use super::{Block, dtype_of};

/// The format's own limit on a header.
pub(super) const HEADER_LIMIT: u64 = 100_000_000;

/// Tensors by their names.
pub type Tensors = BTreeMap<String, Tensor>;
/// The text metadata in a file's header, if it has any.
pub type Metadata = Option<BTreeMap<String, String>>;

/// The header of one file.
#[derive(Clone, Debug)]
pub struct Shard {
    pub path: PathBuf,
    pub metadata: Metadata,
    pub tensors: Tensors,
}

/// One tensor, which stays in its file until a block is asked for.
#[derive(Clone, Debug)]
pub struct Tensor {
    pub name: String,
    pub dtype: Dtype,
    pub shape: Vec<usize>,
    pub bytes: usize,
    source: Arc<Source>,
    offset: u64,
}

/// The file stays open, so its tensors are still read if another file takes its name.
#[derive(Debug)]
struct Source {
    path: PathBuf,
    file: File,
    version: Version,
}

/// A file's size and the time of its last change.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Version(u64, Option<SystemTime>);

impl Version {
    pub fn of(facts: &fs::Metadata) -> Self {
        Version(facts.len(), facts.modified().ok())
    }

    /// Refuses `file`, which was opened at `path`, unless it still has this version.
    pub fn check(self, file: &File, path: &Path) -> Result<()> {
        ensure!(
            Version::of(&file.metadata()?) == self,
            "{} was changed while it was being read; run the command again",
            path.display()
        );
        Ok(())
    }
}

impl Shard {
    /// Checks that the header is sound and accounts for every byte of the file.
    pub fn open(path: &Path) -> Result<Self> {
        Self::read_header(path).with_context(|| path.display().to_string())
    }

    fn read_header(path: &Path) -> Result<Self> {
        ensure!(
            path.metadata()?.is_file(),
            "not a regular file; name one .safetensors file"
        );
        let mut file = File::open(path)?;
        let version @ Version(size, _) = Version::of(&file.metadata()?);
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
        let header: Header = serde_json::from_slice(&header).context("damaged header")?;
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

        let path = path.to_owned();
        let source = Arc::new(Source {
            path: path.clone(),
            file,
            version,
        });
        let tensors = header.tensors().into_iter().map(|(name, info)| {
            let tensor = Tensor {
                name: name.clone(),
                dtype: info.dtype,
                shape: info.shape.clone(),
                bytes: info.data_offsets.1 - info.data_offsets.0,
                source: source.clone(),
                offset: data + info.data_offsets.0 as u64,
            };
            (name, tensor)
        });
        Ok(Shard {
            metadata: header.metadata().clone().map(BTreeMap::from_iter),
            tensors: tensors.collect(),
            path,
        })
    }
}

impl Tensor {
    /// Its format, if it is one of wavetile's floats.
    pub fn format(&self) -> Option<Format> {
        let mut floats = Format::ALL.into_iter().chain([Format::E2m1]);
        floats.find(|&format| dtype_of(format) == self.dtype)
    }

    /// Its format, if that is f32, f16 or bf16.
    pub fn wide_format(&self) -> Option<Format> {
        self.format().filter(|format| format.bytes() > 1)
    }

    /// Its format, if that is one of the four fp8.
    pub fn fp8_format(&self) -> Option<Format> {
        self.format().filter(|format| format.fp8_family().is_some())
    }

    /// Whether it holds floats of a type that wavetile lacks.
    pub fn is_unknown_float(&self) -> bool {
        use Dtype::{C64, F6_E2M3, F6_E3M2, F64};
        matches!(self.dtype, F64 | C64 | F6_E2M3 | F6_E3M2)
    }

    /// The file that it lies in.
    pub fn path(&self) -> &Path {
        &self.source.path
    }

    /// The elements of a block, `bits` each, in row-major order with no gaps. Of two elements in a
    /// byte, the first is the low nibble.
    pub fn read(&self, block: &Block, bits: usize) -> Result<Vec<u8>> {
        let mut bytes = vec![0; (block.elements() * bits).div_ceil(8)];
        if bytes.is_empty() {
            return Ok(bytes);
        }
        let (length, starts) = block.runs();
        let Source {
            path,
            file,
            version,
        } = &*self.source;
        let read = starts.enumerate().try_for_each(|(run, start)| {
            let [from, to, count] = [start, run * length, length].map(|it| it * bits);
            let offset = self.offset + (from / 8) as u64;
            if (from | to | count) % 8 == 0 {
                return read_at(file, &mut bytes[to / 8..][..count / 8], offset);
            }
            // The run starts or ends inside a byte, so its nibbles are moved one at a time.
            let mut covering = vec![0; (from % 8 + count).div_ceil(8)];
            read_at(file, &mut covering, offset)?;
            for bit in (0..count).step_by(4) {
                let (from, to) = (from % 8 + bit, to + bit);
                bytes[to / 8] |= (covering[from / 8] >> (from % 8) & 0xF) << (to % 8);
            }
            Ok(())
        });
        // Keeping a file open does not protect it from another program's writes.
        version.check(file, path)?;
        read.with_context(|| format!("reading {:?} from {}", self.name, path.display()))?;
        Ok(bytes)
    }

    /// All of its bytes.
    pub fn read_all(&self) -> Result<Vec<u8>> {
        self.read(&Block::all(&[self.bytes]), 8)
    }

    /// All the values of a tensor of I32 or I64.
    pub fn read_integers(&self) -> Result<Vec<i64>> {
        let bytes = self.read_all()?;
        Ok(match self.dtype {
            Dtype::I32 => (bytes.as_chunks().0.iter())
                .map(|&it| i32::from_le_bytes(it).into())
                .collect(),
            Dtype::I64 => (bytes.as_chunks().0.iter())
                .map(|&it| i64::from_le_bytes(it))
                .collect(),
            dtype => bail!("{:?} is {dtype}; save it as I32 or I64", self.name),
        })
    }
}

#[cfg(unix)]
fn read_at(file: &File, bytes: &mut [u8], offset: u64) -> io::Result<()> {
    std::os::unix::fs::FileExt::read_exact_at(file, bytes, offset)
}

/// Here the threads share the file's position, so only one reads at a time.
#[cfg(not(unix))]
fn read_at(mut file: &File, bytes: &mut [u8], offset: u64) -> io::Result<()> {
    static TURN: std::sync::Mutex<()> = std::sync::Mutex::new(());
    let _turn = TURN.lock();
    io::Seek::seek(&mut file, io::SeekFrom::Start(offset))?;
    file.read_exact(bytes)
}
