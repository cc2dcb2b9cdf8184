//! Rounding to f16 is an instruction of its own, whatever arithmetic comes before it.
//!
//! LLVM would fold a product and its rounding into `v_fma_mixlo_f16 a, b, 0`, which adds +0 and so
//! turns -0 into +0.

use anyhow::ensure;
use cubecl::prelude::*;
use wavetile::{
    Activation, EpilogueSpec,
    Format::{E4m3, F16, F32},
    Output, Overflow,
    format::convert_words,
    quant::{Block, QuantizedTensor, Recipe, Scheme},
};
use wavetile_inspect::compile::placeholder;
use wavetile_kernels::{Gemm, dequantize};

use crate::Kernel;

const LENGTHS: [usize; 2] = [256, 256];

pub fn kernels() -> [Kernel; 4] {
    let gemm = |name, finish: fn(EpilogueSpec) -> EpilogueSpec| {
        Kernel::new(name, move |client| {
            let [a, b, d] = [F16; 3].map(|format| placeholder(client, format, &LENGTHS));
            let epilogue = finish(EpilogueSpec::new(Output::new(&d?)));
            Ok(Gemm::new(&a?, &b?.transpose()?).launch(client, &epilogue)?)
        })
    };
    [
        gemm("f16_after_alpha", |it| it.alpha(-2.0)),
        gemm("f16_after_silu", |it| it.activation(Activation::Silu)),
        Kernel::new("f16_after_dequantize", |client| {
            let scheme = Scheme::new(E4m3, Block::ROW_128, Recipe::DEFAULT)?;
            let source = QuantizedTensor::empty(client, scheme, &LENGTHS)?;
            let wide = placeholder(client, F16, &LENGTHS)?;
            Ok(dequantize(client, &source, &wide)?)
        }),
        Kernel::new("f16_after_products_and_sums", |client| {
            // SAFETY: each buffer holds that many words.
            let buffer = || unsafe { BufferArg::from_raw_parts(client.empty(8192), 2048) };
            let (count, size) = (CubeCount::new_single(), CubeDim::new_1d(64));
            products_and_sums::launch(client, count, size, buffer(), buffer(), 3.0);
            Ok(())
        }),
    ]
    .map(|kernel| {
        kernel.expecting(|_, code| {
            let converts = code.count("v_cvt_f16_f32") + code.count("v_cvt_pk_f16_f32");
            ensure!(converts > 0, "nothing is rounded to f16");
            Ok(())
        })
    })
}

/// Rounds one to four values of each kind: products, sums of products, and products that are uniform
/// across lanes. The compiler treats a single element, or a value in a scalar register, differently
/// from a pair in vector registers.
#[cube(launch)]
fn products_and_sums(input: &[f32], output: &mut [u32], factor: f32) {
    #[unroll]
    for form in 0..12usize {
        let count = comptime!(form % 4 + 1);
        let mut floats = Sequence::new();
        #[unroll]
        for i in 0..count {
            let float = match comptime!(form / 4) {
                0 => input[ABSOLUTE_POS + 4 * form + i] * factor,
                1 => input[ABSOLUTE_POS + 4 * form + i] * factor + input[i],
                _ => input[4 * form + i] * factor,
            };
            floats.push(u32::reinterpret(float));
        }
        let pairs = convert_words(&floats, count, F32, F16, Overflow::Saturate);
        #[unroll]
        for i in 0..pairs.len() {
            output[ABSOLUTE_POS + 64 * (2 * form + i)] = pairs[i];
        }
    }
}
