//! The attention of a real model's layer, beside transformers and PyTorch's own bf16 kernel.

use anyhow::{Result, ensure};
use cubecl::client::Client;
use safetensors::SafeTensors;
use wavetile::{Format, TensorView};
use wavetile_kernels::Attention;

use crate::{Case, Outcome, case::case, reference};

const VARIABLE: &str = "WAVETILE_ATTENTION_LAYER";

pub(super) fn cases() -> Vec<Case> {
    vec![case!(attention_matches_a_layer_of_smollm2)]
}

fn attention_matches_a_layer_of_smollm2(client: &Client) -> Result<Outcome> {
    let Some(path) = std::env::var_os(VARIABLE) else {
        return Ok(Outcome::Skipped(format!(
            "set {VARIABLE} to the file that oracles/attention_layer.py writes"
        )));
    };
    let bytes = std::fs::read(path)?;
    let file = SafeTensors::deserialize(&bytes)?;
    let [q, k, v] = ["q", "k", "v"].map(|name| -> Result<_> {
        let tensor = file.tensor(name)?;
        Ok(TensorView::dense(
            &client.create_from_slice(tensor.data()),
            Format::Bf16,
            tensor.shape(),
        )?)
    });
    let result = TensorView::empty(client, Format::Bf16, file.tensor("q")?.shape())?;
    Attention::new(&q?, &k?, &v?)
        .causal()
        .launch(client, &result)?;

    let exact = reference::decode(file.tensor("transformers")?.data(), Format::F32);
    // The greatest error, and the L2 norm of all the errors.
    let errors = |found: Vec<f32>| {
        let errors = found
            .into_iter()
            .zip(&exact)
            .map(|(found, exact)| f64::from(found - exact).abs());
        errors.fold([0.0_f64; 2], |[most, all], it| {
            [most.max(it), all.hypot(it)]
        })
    };
    let ours = errors(result.to_vec(client)?);
    let peers = errors(reference::decode(
        file.tensor("pytorch")?.data(),
        Format::Bf16,
    ));
    ensure!(
        (0..2).all(|it| ours[it] <= 2.0 * peers[it]),
        "the errors are {ours:?}, and PyTorch's are {peers:?}"
    );
    Ok(Outcome::Passed)
}
