//! Every quantisation kernel compiles, on aligned and on odd shapes, and none reduces by `ds_bpermute`.

use anyhow::{Result, ensure};
use cubecl::client::Client;
use wavetile::{
    Format::{self, Bf16, E4m3, E4m3Fnuz, E5m2, E5m2Fnuz, F16, F32},
    TensorView,
    quant::{Block, QuantizedTensor, Recipe, Scheme},
};
use wavetile_inspect::compile::placeholder;
use wavetile_kernels::{
    Amax, Extras, dequantize, quantize, quantize_both, quantize_with, reencode_fnuz,
};

use crate::Kernel;

const ALIGNED: [usize; 2] = [1024, 7168];
const ODD: [usize; 2] = [1023, 4099];

/// An unquantised tensor, its quantised form, and the quantised form of its transpose.
struct Tensors<'a> {
    wide: &'a TensorView,
    first: &'a QuantizedTensor,
    second: &'a QuantizedTensor,
}

type Call = fn(&Client, Tensors<'_>) -> Result<()>;

pub fn kernels() -> [Kernel; 10] {
    let one: Call = |client, it| Ok(quantize(client, it.wide, it.first)?);
    let both: Call = |client, it| Ok(quantize_both(client, it.wide, it.first, it.second)?);
    let back: Call = |client, it| Ok(dequantize(client, it.first, it.wide)?);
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

fn cast(client: &Client, it: Tensors<'_>) -> Result<()> {
    let extras = Extras {
        transposed: Some(it.second.codes()),
        amax: Some(Amax::Reset(it.second.scales())),
        ..Extras::default()
    };
    Ok(quantize_with(client, it.wide, it.first, extras)?)
}

fn reencode(client: &Client, Tensors { first, .. }: Tensors<'_>) -> Result<()> {
    let (scheme, format) = (first.scheme(), first.scheme().format().sibling());
    let scheme = Scheme::new(format, scheme.block(), scheme.recipe())?;
    let output = QuantizedTensor::new(&first.codes().with_format(format)?, first.scales(), scheme)?;
    Ok(reencode_fnuz(client, first, &output)?)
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
        let wide = &placeholder(client, wide, &shape)?;
        let first = &QuantizedTensor::empty(client, scheme, &shape)?;
        let second = &QuantizedTensor::empty(client, scheme, &[shape[1], shape[0]])?;
        call(
            client,
            Tensors {
                wide,
                first,
                second,
            },
        )
    })
    .expecting(move |_, code| {
        // A store to rows that are not aligned passes bytes between lanes by `ds_bpermute`.
        let permutes = code.count("ds_bpermute");
        ensure!(
            shape != ALIGNED || permutes == 0,
            "it has {permutes} ds_bpermute"
        );
        Ok(())
    })
}
