//! Workspaces and tunings that the GEMM must refuse before it writes anything.

use anyhow::{Context, Result, ensure};
use cubecl::client::Client;
use wavetile::{
    Axis, Descriptor, EpilogueSpec,
    Format::{self, E4m3, F32},
    Output, TensorView,
    quant::{Block, QuantizedTensor, Recipe, Scheme},
};
use wavetile_kernels::{Gemm, Tuning};

use super::problem::{LAYER, NAN_BYTE, Problem, UPRIGHT, split, tiling};
use crate::{Case, Outcome, case::case, windows::harness::refused};

pub(super) fn cases() -> Vec<Case> {
    vec![
        case!(a_gemm_refuses_a_bad_workspace_before_it_writes),
        case!(a_gemm_refuses_a_bad_tuning_before_it_writes),
    ]
}

fn a_gemm_refuses_a_bad_workspace_before_it_writes(client: &Client) -> Result<Outcome> {
    // One buffer is divided into slots, with a tensor at the start of each. A slot is large enough to
    // be the workspace.
    const SLOT: usize = 1 << 14;
    const NAMES: [&str; 7] = ["A", "B", "A's scales", "B's scales", "D", "bias", "amax"];
    let length = (NAMES.len() + 2) * SLOT;
    let memory = TensorView::from_slice(client, &vec![NAN_BYTE; length], &[length])?;
    let tensor = |slot: usize, format: Format, lengths: &[usize]| {
        let descriptor = Descriptor::dense(lengths)?.offset_by(slot * SLOT / format.bytes())?;
        memory.reinterpreted(format, descriptor)
    };
    let scheme = |block| Scheme::new(E4m3, block, Recipe::DEFAULT);
    let (a, b) = (tensor(0, E4m3, &[8, 256])?, tensor(1, E4m3, &[256, 8])?);
    let a = QuantizedTensor::new(&a, &tensor(2, F32, &[8, 2])?, scheme(Block::ROW_128)?)?;
    let b = QuantizedTensor::new(&b, &tensor(3, F32, &[2, 1])?, scheme(Block::SQUARE_128)?)?;
    let spec = EpilogueSpec::new(Output::new(&tensor(4, F32, &[8, 8])?))
        .bias(Axis::Columns, &tensor(5, F32, &[8])?)
        .amax(&tensor(6, F32, &[1])?);
    let gemm = Gemm::quantized(&a, &b).tuned(Tuning {
        tiling: tiling(client, [E4m3; 2], UPRIGHT)?,
        schedule: split(2),
        repacks: [true; 2],
    });
    let launch = |workspace: TensorView| {
        gemm.clone()
            .with_workspace(&workspace)
            .launch(client, &spec)
    };

    for (slot, name) in NAMES.into_iter().enumerate() {
        refused(launch(tensor(slot, E4m3, &[SLOT])?), "overlaps").context(name)?;
    }
    let free = tensor(NAMES.len(), E4m3, &[2 * SLOT])?;
    let needed = gemm.workspace_bytes(client, &spec)?;
    let too_small = format!("needs {needed} bytes, but {} were lent", needed - 1);
    for (workspace, cause) in [
        (free.split(0, 256)?.slice(1, 0..128)?, "lend a dense tensor"),
        (
            free.slice(0, 0..16)?.broadcast(0, SLOT)?,
            "lend a dense tensor",
        ),
        (
            free.slice(0, 0..16)?.pad(0, 0, SLOT)?,
            "lend a dense tensor",
        ),
        (free.slice(0, 4..SLOT)?, "a multiple of 16 bytes"),
        (free.slice(0, 0..needed - 1)?, &too_small),
    ] {
        refused(launch(workspace), cause)?;
    }
    refused(gemm.launch(client, &spec), "pass more to `with_workspace`")?;
    let bytes = memory.to_vec::<u8>(client)?;
    ensure!(
        bytes.iter().all(|&it| it == NAN_BYTE),
        "a refused GEMM wrote"
    );
    Ok(Outcome::Passed)
}

fn a_gemm_refuses_a_bad_tuning_before_it_writes(client: &Client) -> Result<Outcome> {
    const BYTES: usize = 1 << 14;
    const HUGE: usize = usize::MAX / 2 + 1;
    let problem = Problem::new(client, [8, 8, 64], LAYER)?;
    let (d, spec) = problem.result(client)?;
    let junk = d.read(client)?;
    let workspace = TensorView::from_slice(client, &[NAN_BYTE; BYTES], &[BYTES])?;
    let gemm = problem.gemm.clone().with_workspace(&workspace);
    let good = Tuning {
        repacks: [true; 2],
        ..problem.tuning(client, UPRIGHT, split(2))?
    };
    type Spoil = fn(&mut Tuning);
    let spoilers: [(Spoil, &str); 17] = [
        (|it| it.tiling.tile = [0, 64], "is empty"),
        (|it| it.tiling.tile = [60, 64], "60"),
        (|it| it.tiling.stages = 32, "bytes of LDS"),
        (|it| it.tiling.tile = [HUGE; 2], "use a smaller tile"),
        (|it| it.tiling.waves = [0, 1], "0 waves"),
        (|it| it.tiling.waves = [3, 1], "3"),
        (|it| it.tiling.waves = [HUGE; 2], "waves"),
        (|it| it.tiling.depth = 0, "but is 0"),
        (|it| it.tiling.depth = 20, "but is 20"),
        (|it| it.tiling.depth = HUGE, "use a smaller tile"),
        (|it| it.tiling.stages = 0, "needs at least"),
        (|it| it.tiling.stages = HUGE, "at most 32"),
        (|it| it.schedule.parts = 0, "at least one part"),
        (
            |it| it.schedule.parts = HUGE,
            "pass more to `with_workspace`",
        ),
        (|it| it.schedule.resident = Some(0), "resident"),
        (|it| it.schedule.cluster = [0, 1], "one workgroup or two"),
        (|it| it.schedule.cluster = [2, 2], "one workgroup or two"),
    ];
    for (spoil, cause) in spoilers {
        let mut tuning = good;
        spoil(&mut tuning);
        refused(gemm.clone().tuned(tuning).launch(client, &spec), cause).context(tuning)?;
    }
    ensure!(
        workspace.to_vec::<u8>(client)? == [NAN_BYTE; BYTES],
        "a refused GEMM wrote"
    );
    d.expect(client, &junk)?;
    Ok(Outcome::Passed)
}
