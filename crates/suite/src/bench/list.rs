//! The jobs of `wavetile bench`, with their shapes on a GPU and on an emulator.

use anyhow::Result;
use cubecl::client::Client;
use wavetile::{
    Format::{Bf16, E4m3, E4m3Fnuz},
    Target,
    quant::{Block, Scheme},
    target::Fp8Family,
};

use super::{
    attention::{Cache, Problem},
    conversions::{Conversion, Kind},
    job::{Bound, Job},
    products::{Dense, Experts, Operands},
};

/// How large the jobs are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Size {
    /// The shapes in the README's table, or smaller ones where the device has too little memory or
    /// too few compute units.
    Full,
    /// Shapes that an emulator runs quickly.
    Tiny,
}

impl Size {
    fn pick<T>(self, full: T, tiny: T) -> T {
        match self {
            Size::Full => full,
            Size::Tiny => tiny,
        }
    }
}

/// Every job. The fp8 jobs use the e4m3 variant that the chip has instructions for, or else OCP's.
pub fn jobs(client: &Client, size: Size) -> Result<Vec<Job>> {
    let target = Target::of(client)?;
    let fp8 = match target.arch.and_then(|arch| arch.info().native_fp8) {
        Some(Fp8Family::Fnuz) => E4m3Fnuz,
        _ => E4m3,
    };
    let [per_row, in_blocks] = [Block::Row, Block::ROW_128].map(|it| Scheme::usual(fp8, it));
    let (per_row, in_blocks) = (per_row?, in_blocks?);

    let aligned = size.pick([16384, 7168], [32, 256]);
    let odd = size.pick([8191, 4099], [31, 67]);
    let conversion =
        |name: &str, kind, lengths| Job::new(name, Conversion { kind, lengths }, Bound::Memory);
    let dense =
        |name: &str, operands, (lengths, bound)| Job::new(name, Dense { operands, lengths }, bound);
    let square = (size.pick([8192; 3], [64, 64, 128]), Bound::Arithmetic);
    let few_rows = (size.pick([16, 14336, 4096], [16, 64, 256]), Bound::Memory);
    let experts = Experts {
        rows: size.pick(8192, 64),
        experts: size.pick(128, 4),
        weights: size.pick([1536, 2048], [64, 64]),
    };
    let prefill = Problem {
        format: Bf16,
        cache: Cache::Dense,
        shape: size.pick([2, 32, 8, 8192, 8192, 128], [1, 2, 1, 64, 64, 64]),
        is_causal: true,
        is_packed: false,
    };
    let decode = Problem {
        cache: Cache::Paged(fp8),
        shape: size.pick([64, 32, 8, 1, 4096, 128], [2, 4, 2, 1, 64, 64]),
        is_causal: false,
        ..prefill
    };

    use {Kind::*, Operands::*};
    let mut jobs = vec![
        conversion(&format!("convert bf16 to {fp8}"), Convert(fp8), aligned),
        conversion(&format!("transpose {fp8}"), Transpose(fp8), aligned),
        conversion("transpose bf16", Transpose(Bf16), odd),
        conversion(
            &format!("quantise to {fp8} per row"),
            Quantize(per_row),
            odd,
        ),
        conversion(
            &format!("quantise to {fp8} 1x128"),
            Quantize(in_blocks),
            aligned,
        ),
        conversion("quantise to mxfp4", Quantize(Scheme::MXFP4), aligned),
        conversion(
            &format!("dequantise {fp8} 1x128"),
            Dequantize(in_blocks),
            aligned,
        ),
        dense("gemm bf16", Both(Bf16), square),
        dense(&format!("gemm {fp8}"), Both(fp8), square),
        dense(
            &format!("gemm on {fp8} weights"),
            ScaledWeights(fp8),
            few_rows,
        ),
        dense(
            "gemm on mxfp4 weights",
            QuantizedWeights(Scheme::MXFP4),
            few_rows,
        ),
        Job::new("grouped gemm bf16, gated", experts, Bound::Memory),
        Job::new("attention bf16, causal", prefill, Bound::Arithmetic),
        Job::new(&format!("attention {fp8}, decode"), decode, Bound::Memory),
    ];
    if size == Size::Full {
        jobs.iter_mut().for_each(|job| job.fit(client, &target));
    }
    Ok(jobs)
}
