//! The sign of a zero survives the rounding of an epilogue's last product.

use anyhow::{Result, ensure};
use cubecl::client::Client;
use wavetile::{
    EpilogueSpec,
    Format::{Bf16, F16, F32},
    Output,
};
use wavetile_kernels::Gemm;

use super::tensor::{DENSE, Tensor};
use crate::{Case, Outcome, case::case};

pub(super) fn cases() -> Vec<Case> {
    vec![case!(
        a_negative_alpha_times_zero_is_stored_as_negative_zero
    )]
}

fn a_negative_alpha_times_zero_is_stored_as_negative_zero(client: &Client) -> Result<Outcome> {
    const LENGTHS: [usize; 2] = [32, 32];
    // f32 operands take plain multiply-adds, whose sum of zeros is +0 on every device.
    let zeros = Tensor::drawn(client, F32, &LENGTHS, DENSE, |_| 0.0)?.view;
    for format in [F16, Bf16] {
        let d = Tensor::output(client, format, &LENGTHS, DENSE)?;
        let epilogue = EpilogueSpec::new(Output::new(&d.view)).alpha(-2.0);
        Gemm::new(&zeros, &zeros).launch(client, &epilogue)?;
        let found = d.read(client)?;
        let wrong = found.iter().find(|it| it.to_bits() != (-0.0_f64).to_bits());
        ensure!(wrong.is_none(), "{format} holds {wrong:?}, not -0");
    }
    Ok(Outcome::Passed)
}
