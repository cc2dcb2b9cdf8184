//! `wavetile dequantize`: multiplies the fp8 tensors of a checkpoint by their scales.

use std::collections::{BTreeMap, HashSet};

use anyhow::{Context, Result, anyhow, bail};
use cubecl::client::Client;
use wavetile::{Format, TensorView};
use wavetile_kernels::{Scaled, dequantize};

use crate::{
    BadUsage,
    checkpoint::{
        BLOCK_ELEMENTS, Block, Checkpoint, Entry, Files, Output, Scales, Tensor, as_scale,
        dtype_of, is_activation_scale, note_tensors, own_scales, split_name, stream, upload,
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

/// ComfyUI marks a checkpoint as scaled fp8 with a tensor of this name, which holds no data.
const MARKER: &str = "scaled_fp8";

struct Job<'a> {
    tensor: &'a Tensor,
    block: Block,
    /// With `None`, the block counts bytes, and they are copied.
    scaled: Option<(Format, Scales<'a>)>,
}

pub fn run(Arguments { files, to, device }: Arguments) -> Result<()> {
    if to.fp8_family().is_some() {
        let cause = anyhow!("{to} is an fp8 type; dequantise to f32, f16 or bf16");
        return Err(cause.context(BadUsage));
    }
    let input = Checkpoint::open(&files.input)?;
    let all = input.with_other_shards()?;
    refuse_other_layouts(&input, &all).with_context(|| files.input.display().to_string())?;
    let owners = all.values().filter(|tensor| tensor.fp8_format().is_some());
    let spent = owners.flat_map(|owner| own_scales(&owner.name, &all));
    let spent: HashSet<_> = spent.map(|scales| &scales.name).collect();
    let (markers, kept): (Vec<_>, Vec<_>) = (input.tensors.values())
        .filter(|tensor| !spent.contains(&tensor.name))
        .partition(|it| it.fp8_format().is_some() && split_name(&it.name).1 == MARKER);

    let (mut entries, mut jobs) = (Vec::new(), Vec::new());
    for &tensor in &kept {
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
    note_tensors("note: the mark of a scaled checkpoint is dropped", markers);
    note_tensors(
        "note: these scales are kept as they are, and suit only the fp8 type that they came with",
        kept.into_iter()
            .filter(|it| is_activation_scale(&it.name) || as_scale(it, &all).is_some()),
    );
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

/// Integers with scales would otherwise be copied as if they had been dequantised.
fn refuse_other_layouts(input: &Checkpoint, all: &BTreeMap<String, Tensor>) -> Result<()> {
    for scale in all.values().filter_map(|tensor| as_scale(tensor, all)) {
        let Some(owner) = scale.of.map(|owner| &all[&owner]) else {
            continue;
        };
        let here = |name| input.tensors.contains_key(name);
        if owner.fp8_format().is_none() && (here(&scale.name) || here(&owner.name)) {
            bail!(
                "{:?} is {} with the scales {:?}, an unsupported layout; only fp8 is dequantised",
                owner.name,
                owner.dtype,
                scale.name
            );
        }
    }
    Ok(())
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
