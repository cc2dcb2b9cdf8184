//! Every quantisation kernel compiles, on aligned and on odd shapes.

use anyhow::Result;
use cubecl::client::Client;
use wavetile::{
    Format::{self, Bf16, E4m3, E4m3Fnuz, E5m2, E5m2Fnuz, F16, F32},
    TensorView,
    quant::{Block, Recipe, Scheme},
};
use wavetile_inspect::compile::placeholder;
use wavetile_kernels::{
    Amax, Outputs, Scaled, Supplied, dequantize, quantize, quantize_both, quantize_with,
    reencode_fnuz,
};

use crate::Kernel;

const ALIGNED: [usize; 2] = [1024, 7168];
const ODD: [usize; 2] = [1023, 4099];

/// A wide tensor, and the elements and scales of it and of its transpose.
struct Tensors<'a> {
    wide: &'a TensorView,
    first: Scaled<'a>,
    second: Scaled<'a>,
    scheme: Scheme,
}

type Call = fn(&Client, Tensors<'_>) -> Result<()>;

pub fn kernels() -> [Kernel; 10] {
    let one: Call = |client, it| Ok(quantize(client, it.wide, it.first, it.scheme)?);
    let both: Call = |client, it| {
        Ok(quantize_both(
            client, it.wide, it.first, it.second, it.scheme,
        )?)
    };
    let back: Call = |client, it| Ok(dequantize(client, it.first, it.wide, it.scheme.block())?);
    [
        kernel("quantize", one, (Bf16, E4m3Fnuz), Block::ROW_128, ALIGNED),
        kernel("quantize", one, (Bf16, E4m3), Block::Row, ODD),
        kernel("quantize", one, (F32, E5m2), Block::SQUARE_128, ALIGNED),
        kernel("quantize", one, (F16, E4m3), Block::MX, ALIGNED),
        kernel("quantize", one, (F16, E5m2Fnuz), Block::Tensor, ALIGNED),
        kernel("quantize_both", both, (Bf16, E4m3), Block::ROW_128, ALIGNED),
        kernel("quantize_both", both, (Bf16, E4m3Fnuz), Block::MX, ALIGNED),
        kernel(
            "quantize_with",
            cast,
            (Bf16, E4m3Fnuz),
            Block::Tensor,
            [1023, 4096],
        ),
        kernel(
            "dequantize",
            back,
            (Bf16, E4m3Fnuz),
            Block::SQUARE_128,
            ALIGNED,
        ),
        kernel("reencode", reencode, (Bf16, E4m3), Block::MX, ALIGNED),
    ]
}

fn cast(
    client: &Client,
    Tensors {
        wide,
        first,
        second,
        scheme,
    }: Tensors<'_>,
) -> Result<()> {
    let outputs = Outputs {
        elements: Some(first.elements),
        transposed: Some(second.elements),
        amax: Some(Amax::Reset(second.scales)),
    };
    Ok(quantize_with(
        client,
        wide,
        Supplied::Scales(first.scales),
        outputs,
        scheme,
    )?)
}

fn reencode(client: &Client, Tensors { first, .. }: Tensors<'_>) -> Result<()> {
    let elements = &first
        .elements
        .with_format(first.elements.format().sibling())?;
    Ok(reencode_fnuz(client, first, Scaled { elements, ..first })?)
}

fn kernel(
    name: &str,
    call: Call,
    (wide, fp8): (Format, Format),
    block: Block,
    shape: [usize; 2],
) -> Kernel {
    Kernel::new(&format!("{name}_{block}_{wide}_{fp8}"), move |client| {
        let scheme = Scheme::new(fp8, block, Recipe::named("default", block)?)?;
        let pair = |shape: &[usize]| {
            let scales = placeholder(client, scheme.scale_format(), &block.scale_lengths(shape))?;
            anyhow::Ok([placeholder(client, fp8, shape)?, scales])
        };
        let pairs = [pair(&shape)?, pair(&[shape[1], shape[0]])?];
        let [first, second] = pairs
            .each_ref()
            .map(|[elements, scales]| Scaled { elements, scales });
        call(
            client,
            Tensors {
                wide: &placeholder(client, wide, &shape)?,
                first,
                second,
                scheme,
            },
        )
    })
}
