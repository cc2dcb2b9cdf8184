//! The `wavetile` program opens gfx950 with no further option.

use std::{fs, process::ExitCode};

use anyhow::{Result, ensure};
use wavetile_inspect::compile::Disassembly;

use crate::{
    driver::{Chip, GFX950, hip},
    process::Scenario,
};

pub fn scenarios() -> Vec<Scenario> {
    vec![Scenario::new(
        "wavetile_convert_takes_device_hip",
        GFX950,
        convert,
    )]
}

fn convert(_: Chip) -> Result<()> {
    let header = br#"{"w":{"dtype":"F32","shape":[8,16],"data_offsets":[0,512]}}"#;
    let data = Vec::from_iter((0..128).flat_map(|it| (it as f32).to_le_bytes()));
    fs::write(
        "in",
        [&(header.len() as u64).to_le_bytes()[..], header, &data].concat(),
    )?;
    let status = wavetile_cli::run("wavetile convert in out --to bf16 --device hip".split(' '));
    ensure!(status == ExitCode::SUCCESS, "the command failed");

    let hip = hip();
    let mut launches = hip.ran.iter();
    let Some(ran) = launches.find(|ran| ran.memory.iter().any(|it| it.starts_with(&data))) else {
        anyhow::bail!("no launch was given the tensor");
    };
    let code = Disassembly::new(&ran.launch.function.module.bytes)?;
    ensure!(
        code.count("v_cvt_pk_bf16_f32") > 0,
        "{code}lacks gfx950's convert"
    );
    Ok(())
}
