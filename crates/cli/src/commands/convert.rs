//! `wavetile convert`: casts, and perhaps transposes, the float tensors of a checkpoint.

use anyhow::{Context, Result, bail, ensure};
use cubecl::client::Client;
use safetensors::Dtype;
use wavetile::{Format, Overflow, TensorView};

use crate::{
    checkpoint::{
        BLOCK_ELEMENTS, Block, Checkpoint, Entry, Files, Output, Tensor, dtype_of, first_scale,
        stream, upload,
    },
    device::DeviceChoice,
    note,
};

/// A block's rows become the runs that are written. Writes take turns and reads do not, so it is
/// the reads that are short.
const TRANSPOSED_ROWS: usize = 16384;

/// Convert the float tensors of a safetensors file to another type
#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    files: Files,
    #[command(flatten)]
    conversion: Conversion,
    #[command(flatten)]
    device: DeviceChoice,
}

/// What `convert` does to a tensor.
#[derive(clap::Args)]
pub struct Conversion {
    /// The type to write: f32, f16, bf16, e4m3, e5m2, e4m3fnuz or e5m2fnuz
    #[arg(long, value_name = "TYPE")]
    to: Format,
    /// Swap the last two axes of every float tensor of rank 2 or more
    #[arg(long)]
    transpose: bool,
    /// Let overflow in fp8 give NaN (infinity in e5m2), not the largest finite value
    #[arg(long)]
    no_saturate: bool,
}

impl Conversion {
    /// Converts a dense stack of matrices into a new buffer.
    pub fn launch(
        &self,
        client: &Client,
        source: &TensorView,
        transpose: bool,
    ) -> Result<cubecl::server::Handle> {
        let source = if transpose {
            source.transpose()?
        } else {
            source.clone()
        };
        let lengths: Vec<_> = source.descriptor().lengths().collect();
        let result = client.empty(source.descriptor().elements() * self.to.bytes());
        let destination = TensorView::dense(&result, self.to, &lengths)?;
        let overflow = match self.no_saturate {
            true => Overflow::NonFinite,
            false => Overflow::Saturate,
        };
        wavetile_kernels::convert(client, &source, &destination, overflow)?;
        Ok(result)
    }

    pub fn transposes(&self, rank: usize) -> bool {
        self.transpose && rank >= 2
    }
}

struct Job<'a> {
    tensor: &'a Tensor,
    block: Block,
    /// With `None`, the block counts bytes, and they are copied.
    from: Option<Format>,
    transpose: bool,
}

pub fn run(arguments: Arguments) -> Result<()> {
    let Arguments {
        files,
        conversion,
        device,
    } = arguments;
    let input = Checkpoint::open(&files.input)?;
    refuse_scales(&input).with_context(|| files.input.display().to_string())?;
    let (mut entries, mut jobs) = (Vec::new(), Vec::new());
    for tensor in input.tensors.values() {
        entries.push(plan(&conversion, tensor, &mut jobs)?);
    }
    let output = Output::create(&files, &input, entries)?;
    let client = device.open()?;

    let size = |job: &Job| job.from.map_or(1, Format::bytes);
    let work = |job: &Job| {
        let (name, block) = (&job.tensor.name, &job.block);
        let bytes = job.tensor.read(block, size(job))?;
        let Some(from) = job.from else {
            return output.write(name, block, &bytes);
        };
        let source = TensorView::dense(&upload(&client, bytes), from, &block.lengths())?;
        let converted = (conversion.launch(&client, &source, job.transpose))
            .and_then(|result| Ok(client.read_one(result)?))
            .with_context(|| format!("converting {name:?}"))?;
        let place = if job.transpose {
            &block.transposed()
        } else {
            block
        };
        output.write(name, place, &converted)
    };
    stream(&client, &jobs, |job| job.block.elements() * size(job), work)?;
    output.commit()
}

/// Adds the jobs of one tensor, and says what it becomes.
fn plan<'a>(conversion: &Conversion, tensor: &'a Tensor, jobs: &mut Vec<Job<'a>>) -> Result<Entry> {
    let mut entry = Entry::from(tensor);
    let (name, rank) = (&tensor.name, tensor.shape.len());
    let transpose = conversion.transposes(rank);
    let (blocks, from) = match tensor.format() {
        Some(from) if transpose => {
            entry.shape.swap(rank - 2, rank - 1);
            let blocks = Block::cut(&tensor.shape, BLOCK_ELEMENTS, TRANSPOSED_ROWS, [256, 256]);
            (blocks, Some(from))
        }
        Some(from) if from != conversion.to => (
            Block::cut_flat(tensor.bytes / from.bytes(), BLOCK_ELEMENTS),
            Some(from),
        ),
        _ => (Block::cut_flat(tensor.bytes, BLOCK_ELEMENTS), None),
    };
    if from.is_some() {
        entry.dtype = dtype_of(conversion.to);
    }
    let dtype = tensor.dtype;
    if let Dtype::F64 | Dtype::C64 | Dtype::F4 | Dtype::F6_E2M3 | Dtype::F6_E3M2 = dtype {
        ensure!(
            !transpose,
            "{name:?} is {dtype}, which wavetile cannot transpose; save it as F32"
        );
        note(format_args!(
            "note: {name:?} stays {dtype}, which wavetile does not convert"
        ));
    }
    jobs.extend(blocks.into_iter().map(|block| Job {
        tensor,
        block,
        from,
        transpose,
    }));
    Ok(entry)
}

fn refuse_scales(input: &Checkpoint) -> Result<()> {
    let Some(scale) = first_scale(input)? else {
        return Ok(());
    };
    let owner = scale
        .of
        .map_or("a quantised tensor".to_owned(), |name| format!("{name:?}"));
    bail!(
        "{:?} holds the scales of {owner}, and a cast or a transpose would corrupt them; run \
         `wavetile dequantize` first, or `wavetile quantize` to re-encode OCP fp8 as FNUZ",
        scale.name
    )
}
