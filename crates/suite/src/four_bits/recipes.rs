//! Each recipe, bit for bit against the library that defines it.

use anyhow::{Context, Result};
use cubecl::client::Client;
use wavetile::{
    Format::{Bf16, E2m1, F32},
    quant::{Block, Recipe, Scheme},
};
use wavetile_kernels::{dequantize, quantize};

use super::{
    oracle::{Trial, matrix, trials},
    reference::{Parts, tensor_scales},
    share,
    tensors::{Stored, Tensor, dense},
};
use crate::{
    Case, Outcome,
    case::case,
    reference::{bytes, decode},
};

pub(super) fn cases() -> Vec<Case> {
    vec![
        case!(four_bit_mx_and_the_even_rule_match_torchao_and_compressed_tensors),
        case!(four_bit_nv_matches_compressed_tensors_and_modelopt),
        case!(four_bit_integers_match_compressed_tensors),
        case!(int8_rows_match_compressed_tensors),
        case!(four_bit_recipes_keep_their_rules_where_the_libraries_do_not),
    ]
}

fn check(client: &Client, trial: &Trial) -> Result<()> {
    let (lengths, scheme) = (&trial.lengths, trial.scheme);
    let source = Tensor::new(client, dense(trial.source, lengths), &trial.input)?;
    let output = Stored::under(client, lengths, scheme, dense, &vec![1e30; lengths[0]])?;
    let restored = Tensor::new(client, dense(F32, lengths), &[])?;
    quantize(client, &source.view, &output.tensor)?;
    dequantize(client, &output.tensor, &restored.view)?;
    let compared = trial.compare(&output.read()?, &restored.read()?);
    if compared.is_err() {
        // A digest cannot say which element is wrong.
        let expected = trial.on_the_host();
        output.expect(&expected)?;
        restored.expect(&expected.dequantized(lengths, scheme, F32))?;
    }
    compared?;
    // Some chips multiply in the 16-bit format itself.
    if trial.source != F32 {
        let narrow = Tensor::new(client, dense(trial.source, lengths), &[])?;
        dequantize(client, &output.tensor, &narrow.view)?;
        narrow.expect(&output.read()?.dequantized(lengths, scheme, trial.source))?;
    }
    Ok(())
}

fn as_the_libraries_do(client: &Client, words: &[&str]) -> Result<Outcome> {
    for trial in share(client, trials(words)?)? {
        check(client, &trial).context(trial.name)?;
    }
    Ok(Outcome::Passed)
}

fn four_bit_mx_and_the_even_rule_match_torchao_and_compressed_tensors(
    client: &Client,
) -> Result<Outcome> {
    as_the_libraries_do(client, &["mx"])
}

fn four_bit_nv_matches_compressed_tensors_and_modelopt(client: &Client) -> Result<Outcome> {
    as_the_libraries_do(client, &["nv"])
}

fn four_bit_integers_match_compressed_tensors(client: &Client) -> Result<Outcome> {
    as_the_libraries_do(client, &["i4", "u4"])
}

fn int8_rows_match_compressed_tensors(client: &Client) -> Result<Outcome> {
    as_the_libraries_do(client, &["i8", "u8"])
}

/// The inputs are tiny blocks, the largest values, f32 values one step above a threshold, -0, and all
/// zeros. `oracles/four_bit_recipes.py --differences` shows what the libraries give for them.
fn four_bit_recipes_keep_their_rules_where_the_libraries_do_not(
    client: &Client,
) -> Result<Outcome> {
    let mx = |recipe| Scheme::new(E2m1, Block::MX, recipe);
    let schemes = [
        (mx(Recipe::MX)?, F32),
        (mx(Recipe::MX_FLOOR)?, Bf16),
        (Scheme::MXFP4, Bf16),
        (Scheme::NVFP4, Bf16),
        (Scheme::NVFP4_MODELOPT, Bf16),
    ];
    for (scheme, format) in share(client, schemes)? {
        let lengths = [6, 14, 256];
        let mut input = [254, 131, 5, 2, 0, 0].map(|top| matrix(format, 256, top));
        input[5] = bytes([1 << (8 * format.bytes() - 1); 14 * 256], format);
        let (input, values) = (input.concat(), decode(&input.concat(), format));
        let expected = Parts::of(&values, &lengths, scheme, tensor_scales(&values, 6, scheme));

        let source = Tensor::new(client, dense(format, &lengths), &input)?;
        let output = Stored::under(client, &lengths, scheme, dense, &[1e30; 6])?;
        let restored = Tensor::new(client, dense(F32, &lengths), &[])?;
        quantize(client, &source.view, &output.tensor)?;
        dequantize(client, &output.tensor, &restored.view)?;
        (output.expect(&expected))
            .and_then(|()| restored.expect(&expected.dequantized(&lengths, scheme, F32)))
            .with_context(|| format!("{scheme:?}"))?;
    }
    Ok(Outcome::Passed)
}
