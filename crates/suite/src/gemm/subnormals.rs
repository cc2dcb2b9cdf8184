//! Every fp8 code as an operand. Widening one must not make a subnormal that the chip flushes.

use anyhow::{Context, Result, ensure};
use cubecl::client::Client;
use wavetile::{
    EpilogueSpec, Format,
    Format::{Bf16, E4m3, E4m3Fnuz, E5m2, E5m2Fnuz, F16, F32},
    Output, TensorView,
};
use wavetile_kernels::Gemm;

use super::tensor::{DENSE, Tensor};
use crate::{Case, Outcome, case::case, reference};

pub(super) fn cases() -> Vec<Case> {
    vec![case!(gemm_keeps_every_fp8_code_that_it_widens)]
}

/// Multiplies the 256 codes of `format`, as A or as B, by a single 1 in `partner`.
fn times_one(client: &Client, format: Format, partner: Format, is_a: bool) -> Result<()> {
    let codes = Vec::from_iter(0..=u8::MAX);
    let lengths = if is_a { [256, 1] } else { [1, 256] };
    let all = TensorView::dense(&client.create_from_slice(&codes), format, &lengths)?;
    let one = Tensor::new(client, partner, &[1, 1], DENSE, &[1.0])?.view;
    let d = Tensor::output(client, F32, &lengths, DENSE)?;
    let gemm = if is_a {
        Gemm::new(&all, &one)
    } else {
        Gemm::new(&one, &all)
    };
    gemm.launch(client, &EpilogueSpec::new(Output::new(&d.view)))?;
    let expected = reference::decode(&codes, format).into_iter().map(f64::from);
    for (code, (found, value)) in d.read(client)?.into_iter().zip(expected).enumerate() {
        // The tolerance allows for RDNA 3's inexact last bits. A flushed value has an error of 100%.
        let is_near = value.is_finite() && (found - value).abs() <= value.abs() / 65536.0;
        ensure!(
            is_near || found == value || found.is_nan() && value.is_nan(),
            "code {code:#04x} times 1 is {found}, not {value}"
        );
    }
    Ok(())
}

/// The other operand decides the wide format: f16 if that operand is f16, and otherwise bf16.
fn gemm_keeps_every_fp8_code_that_it_widens(client: &Client) -> Result<Outcome> {
    for (format, partner, is_a) in [
        (E5m2, F16, true),
        (E5m2Fnuz, F16, false),
        (E4m3, F16, false),
        (E4m3Fnuz, F16, true),
        (E5m2Fnuz, E5m2, true),
        (E5m2, Bf16, false),
    ] {
        times_one(client, format, partner, is_a)
            .with_context(|| format!("{format} with {partner}"))?;
    }
    Ok(Outcome::Passed)
}
