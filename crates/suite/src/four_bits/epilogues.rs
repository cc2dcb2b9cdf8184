//! The epilogue's four-bit outputs, plain and quantised, from accumulators that a kernel loads.

use anyhow::{Context, Result, ensure};
use cubecl::client::Client;
use fastrand::Rng;
use wavetile::{
    Activation, EpilogueSpec,
    Format::{Bf16, E2m1, F32, I4, I8, U4},
    Output, Overflow,
    quant::{Block, Scheme},
};

use wavetile_kernels::Gemm;

use super::{
    reference::Parts,
    schemes::computed,
    share,
    tensors::{
        Layout, Stored, Tensor, aligned, column_major, dense, odd_pitch, shifted, transposed,
    },
};
use crate::{
    Case, Outcome,
    case::case,
    gemm::{
        epilogues::Kernel,
        tensor::{self, DENSE},
    },
    reference::{decode, encode},
};

pub(super) fn cases() -> Vec<Case> {
    vec![
        case!(epilogue_stores_four_bit_formats_in_both_orientations),
        case!(epilogue_quantises_to_four_bit_and_int8_schemes_in_both_orientations),
        case!(epilogue_quantises_to_four_bit_schemes_after_an_activation),
        case!(epilogue_of_the_ready_gemm_gives_four_bit_codes),
    ]
}

const KERNEL: Kernel = Kernel {
    tile: [32, 64],
    lds: 8192,
    squares: false,
};

/// Accumulators from -10 to 10, with their values.
fn accumulators(client: &Client, lengths: &[usize]) -> Result<(tensor::Tensor, Vec<f32>)> {
    let mut rng = Rng::with_seed(1);
    let values = Vec::from_iter((0..lengths.iter().product()).map(|_| 20.0 * rng.f32() - 10.0));
    Ok((
        tensor::Tensor::new(client, F32, lengths, DENSE, &values)?,
        values,
    ))
}

fn epilogue_stores_four_bit_formats_in_both_orientations(client: &Client) -> Result<Outcome> {
    let rows: [(_, Layout, _); 4] = [
        (E2m1, dense, [64, 128]),
        (E2m1, shifted, [45, 77]),
        (I4, aligned, [45, 77]),
        (U4, odd_pitch, [64, 128]),
    ];
    for (format, layout, lengths) in share(client, rows)? {
        let (sums, values) = accumulators(client, &lengths)?;
        let plain = Tensor::new(client, layout(format, &lengths), &[])?;
        let turned = Tensor::new(client, layout(format, &[lengths[1], lengths[0]]), &[])?;
        let spec = EpilogueSpec::new(Output::new(&plain.view));
        KERNEL.launch(
            client,
            &sums,
            &spec.also(Output::new(&turned.view).transposed()),
        )?;
        let expected = encode(&values, format, Overflow::Saturate);
        plain.expect(&expected)?;
        turned.expect(&transposed(&expected, &lengths))?;
    }
    Ok(Outcome::Passed)
}

fn epilogue_quantises_to_four_bit_and_int8_schemes_in_both_orientations(
    client: &Client,
) -> Result<Outcome> {
    let groups = |format| Scheme::usual(format, Block::Of(1, 32))?.with_zero_points();
    // The last field says whether the epilogue computes the scales.
    let rows: [(_, Layout, _, _); 8] = [
        (Scheme::MXFP4, dense, [1, 64, 128], true),
        (Scheme::NVFP4, shifted, [2, 45, 77], true),
        (groups(I4)?, odd_pitch, [2, 45, 77], true),
        (Scheme::MXFP4, column_major, [2, 45, 77], true),
        (Scheme::NVFP4_MODELOPT, dense, [1, 64, 128], true),
        (groups(I8)?, dense, [1, 45, 77], true),
        (Scheme::NVFP4, aligned, [2, 45, 77], false),
        (groups(U4)?, shifted, [2, 45, 77], false),
    ];
    for (scheme, layout, lengths @ [batch, m, n], computes) in share(client, rows)? {
        let (sums, values) = accumulators(client, &lengths)?;
        let prepare = |values: &[f32], lengths: &[usize]| -> Result<_> {
            let expected = computed(values, lengths, scheme, batch);
            let mut held = expected.clone();
            held.codes.clear();
            if computes {
                (held.scales, held.zero_points) = Default::default();
            }
            let stored = Stored::new(client, lengths, scheme, layout, &held)?;
            let output = if computes {
                Output::quantized
            } else {
                Output::scaled
            };
            Ok((output(&stored.tensor), stored, expected))
        };
        let plain = prepare(&values, &lengths)?;
        let turned = prepare(&transposed(&values, &lengths), &[batch, n, m])?;
        KERNEL.launch(
            client,
            &sums,
            &EpilogueSpec::new(plain.0).also(turned.0.transposed()),
        )?;
        (plain.1.expect(&plain.2)).with_context(|| format!("{scheme:?}"))?;
        (turned.1.expect(&turned.2)).with_context(|| format!("the transpose in {scheme:?}"))?;
    }
    Ok(Outcome::Passed)
}

/// The activation is approximate, so each dequantised value only has to be within one quantisation step.
fn epilogue_quantises_to_four_bit_schemes_after_an_activation(client: &Client) -> Result<Outcome> {
    let (lengths, groups) = ([32, 64], Block::Of(1, 32));
    let (sums, values) = accumulators(client, &lengths)?;
    let gelu = |&z: &f32| 0.5 * z * (1.0 + (0.797_884_6 * (z + 0.044_715 * z * z * z)).tanh());
    let exact = Vec::from_iter(values.iter().map(gelu));
    // The last field is the greatest error of a value of up to 10.
    let schemes = [
        (Scheme::NVFP4, 1.8),
        (Scheme::usual(U4, groups)?, 0.4),
        (Scheme::usual(I8, groups)?, 0.05),
        (Scheme::MXFP4, 2.0),
    ];
    for (scheme, error) in share(client, schemes)? {
        let output = Stored::under(client, &lengths, scheme, dense, &[200.0])?;
        let spec = EpilogueSpec::new(Output::quantized(&output.tensor));
        KERNEL.launch(client, &sums, &spec.activation(Activation::GeluTanh))?;
        let found = decode(&output.read()?.dequantized(&lengths, scheme, F32), F32);
        for (found, exact) in found.iter().zip(&exact) {
            ensure!(
                (found - exact).abs() <= error,
                "{exact} became {found} in {scheme:?}"
            );
        }
    }
    Ok(Outcome::Passed)
}

/// On Hopper, aligned outputs are stored by tensor copies.
fn epilogue_of_the_ready_gemm_gives_four_bit_codes(client: &Client) -> Result<Outcome> {
    let rows: [(_, Layout, _); 4] = [
        (Scheme::NVFP4, shifted, [37, 77]),
        (Scheme::usual(U4, Block::Of(1, 32))?, dense, [70, 128]),
        (Scheme::MXFP4, aligned, [70, 173]),
        (Scheme::NVFP4_MODELOPT, column_major, [64, 96]),
    ];
    for (scheme, layout, lengths @ [m, n]) in share(client, rows)? {
        let operand =
            |rows| tensor::Tensor::drawn(client, Bf16, &[rows, 64], DENSE, tensor::integer);
        let gemm = Gemm::new(&operand(m)?.view, &operand(n)?.view.transpose()?);
        // RDNA 3's sums are inexact, so the reference quantises the sums that the device computed.
        let sums = Tensor::new(client, dense(F32, &lengths), &[])?;
        let output = Stored::under(client, &lengths, scheme, layout, &[2.0])?;
        let spec = EpilogueSpec::new(Output::quantized(&output.tensor));
        gemm.launch(client, &spec.also(Output::new(&sums.view)))?;
        let tensor_scales = vec![2.0; usize::from(scheme.has_tensor_scale())];
        (output.expect(&Parts::of(&sums.values()?, &lengths, scheme, tensor_scales)))
            .with_context(|| format!("{scheme:?}"))?;
    }
    Ok(Outcome::Passed)
}
