//! `wavetile convert`: casts, and perhaps transposes, the float tensors of a checkpoint.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail, ensure};
use cubecl::client::Client;
use wavetile::{Format, Overflow, TensorView};

use crate::{
    checkpoint::{
        BLOCK_ELEMENTS, Block, Checkpoint, Entry, Files, Output, Scales, Tensor, dtype_of,
        first_scale, is_activation_scale, note_tensors, note_unknown_floats, stream, upload,
    },
    device::DeviceChoice,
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
    let all = input.with_related_shards()?;
    refuse_scales(&input, &all).with_context(|| files.input.display().to_string())?;
    let (mut entries, mut jobs) = (Vec::new(), Vec::new());
    for tensor in input.tensors.values() {
        entries.push(plan(&conversion, tensor, &mut jobs)?);
    }
    note_unknown_floats(input.tensors.values());
    note_tensors(
        "note: the scales of activations are copied, not converted",
        (input.tensors.values()).filter(|tensor| is_activation_scale(&tensor.name)),
    );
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
    let is_data = !is_activation_scale(name);
    let transpose = is_data && conversion.transposes(rank);
    let (blocks, from) = match tensor.format().filter(|_| is_data) {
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
    ensure!(
        !(transpose && tensor.is_unknown_float()),
        "{name:?} is {}, which wavetile cannot transpose; save it as F32",
        tensor.dtype
    );
    jobs.extend(blocks.into_iter().map(|block| Job {
        tensor,
        block,
        from,
        transpose,
    }));
    Ok(entry)
}

fn refuse_scales(input: &Checkpoint, all: &BTreeMap<String, Tensor>) -> Result<()> {
    let Some(scale) = first_scale(input, all) else {
        return Ok(());
    };
    let name = scale.name;
    let Some(owner) = scale.of.map(|owner| &all[&owner]) else {
        bail!(
            "{name:?} holds scales, and a cast or a transpose would corrupt them; their tensor was \
             not found, so put its shard and the index beside this file and run `wavetile \
             dequantize`, or else the layout is unsupported"
        );
    };
    let remedy = match owner.fp8_format().map(|_| Scales::of(owner, all)) {
        Some(Ok(_)) => "run `wavetile dequantize` first, or `wavetile quantize` to re-encode OCP \
                        fp8 as FNUZ"
            .to_owned(),
        Some(Err(cause)) => format!("nor can `dequantize` read this unsupported layout: {cause}"),
        None => format!("scaled {} is an unsupported layout", owner.dtype),
    };
    bail!(
        "{name:?} holds the scales of {:?}, and a cast or a transpose would corrupt them; {remedy}",
        owner.name
    )
}
