//! `wavetile dequantize`: multiplies the fp8 tensors of a checkpoint by their scales.

use std::collections::HashSet;

use anyhow::{Context, Result, ensure};
use cubecl::client::Client;
use wavetile::{Format, TensorView};
use wavetile_kernels::{Scaled, dequantize};

use crate::{
    checkpoint::{
        BLOCK_ELEMENTS, Block, Checkpoint, Entry, Files, Output, Scales, Tensor, dtype_of,
        named_as_scales, stream, upload,
    },
    device::DeviceChoice,
    note,
};

/// Multiply the fp8 tensors of a safetensors file by their scales, and drop the scales
#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    files: Files,
    /// The type that the fp8 tensors become: f32, f16 or bf16
    #[arg(long, value_name = "TYPE")]
    to: Format,
    #[command(flatten)]
    device: DeviceChoice,
}

struct Job<'a> {
    tensor: &'a Tensor,
    block: Block,
    /// With `None`, the block counts bytes, and they are copied.
    scaled: Option<(Format, Scales<'a>)>,
}

pub fn run(Arguments { files, to, device }: Arguments) -> Result<()> {
    ensure!(
        to.fp8_family().is_none(),
        "{to} is an fp8 type; dequantise to f32, f16 or bf16"
    );
    let input = Checkpoint::open(&files.input)?;
    let all = input.with_other_shards()?;
    let owners = all.values().filter(|tensor| tensor.fp8_format().is_some());
    let spent = owners.flat_map(|owner| named_as_scales(&owner.name, &all));
    let spent: HashSet<_> = spent.map(|scales| &scales.name).collect();

    let (mut entries, mut jobs) = (Vec::new(), Vec::new());
    for tensor in input
        .tensors
        .values()
        .filter(|tensor| !spent.contains(&tensor.name))
    {
        let mut entry = Entry::from(tensor);
        let (blocks, scaled) = match tensor.fp8_format() {
            Some(from) => {
                let scales =
                    Scales::of(tensor, &all).with_context(|| files.input.display().to_string())?;
                entry.dtype = dtype_of(to);
                (
                    Block::cut_per(&tensor.shape, scales.per),
                    Some((from, scales)),
                )
            }
            None => (Block::cut_flat(tensor.bytes, BLOCK_ELEMENTS), None),
        };
        entries.push(entry);
        jobs.extend(blocks.into_iter().map(|block| Job {
            tensor,
            block,
            scaled,
        }));
    }
    if spent.is_empty() {
        note("note: there is no fp8 tensor, so all is copied unchanged");
    }
    let output = Output::create(&files, &input, entries)?;
    let client = device.open()?;

    let work = |Job {
                    tensor,
                    block,
                    scaled,
                }: &Job| {
        let bytes = tensor.read(block, 1)?;
        let Some((from, scales)) = scaled else {
            return output.write(&tensor.name, block, &bytes);
        };
        let values = dequantized(&client, bytes, block, [*from, to], scales)
            .with_context(|| format!("dequantising {:?}", tensor.name))?;
        output.write(&tensor.name, block, &values)
    };
    stream(&client, &jobs, |job| job.block.elements(), work)?;
    output.commit()
}

fn dequantized(
    client: &Client,
    codes: Vec<u8>,
    block: &Block,
    [from, to]: [Format; 2],
    &Scales {
        tensor,
        format,
        per,
    }: &Scales,
) -> Result<cubecl::bytes::Bytes> {
    let lengths = block.lengths();
    let scales = upload(client, tensor.read(&block.of_scales(per), format.bytes())?);
    let source = Scaled {
        elements: &TensorView::dense(&upload(client, codes), from, &lengths)?,
        scales: &TensorView::dense(&scales, format, &per.scale_lengths(&lengths))?,
    };
    let result = client.empty(block.elements() * to.bytes());
    dequantize(
        client,
        source,
        &TensorView::dense(&result, to, &lengths)?,
        per,
    )?;
    Ok(client.read_one(result)?)
}
