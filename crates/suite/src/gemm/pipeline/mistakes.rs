//! Likely mistakes with a pipeline. Each must give the same error on every device.

use anyhow::{Context, Result};
use cubecl::prelude::*;
use wavetile::{
    Axis, Distribution, Epilogue, EpilogueSpec,
    Format::{Bf16, F32},
    Output, Pipeline, PipelineTile, Tile, launch,
};
use wavetile_kernels::sum_parts;

use super::{
    own::plain,
    problem::{LAYER, Problem, UPRIGHT, split},
};
use crate::{
    Case, Outcome,
    case::case,
    gemm::tensor::{DENSE, Tensor},
    windows::harness::refused,
};

pub(super) fn cases() -> Vec<Case> {
    vec![
        case!(a_pipeline_refuses_misplaced_loops_and_leaves_its_inputs_readable),
        case!(a_pipeline_refuses_a_second_pipeline_and_a_second_grid),
        case!(a_pipeline_passes_the_failure_of_an_operand_to_its_result_alone),
        case!(a_split_pipeline_refuses_all_but_a_store_of_its_parts),
    ]
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Mistake {
    NoTiles,
    TilesTwice,
    TilesInBranch,
    TerminatesBeforeTiles,
    BreaksTiles,
    TerminatesInTile,
    NoSteps,
    StepsTwice,
    StepsInBranch,
    StepsInLoop,
    BreaksSteps,
    TerminatesInStep,
    StoresToStep,
    LdsBeforeSteps,
    LdsInStep,
    SumsInOtherDistribution,
}

/// `one` is 1, which the compiler does not know. `raked` has the shape of both A's and D's tiles.
#[cube(launch, address_type = "dynamic")]
fn mistaken(
    pipeline: &Pipeline,
    epilogue: &mut Epilogue,
    one: usize,
    #[comptime] raked: Distribution,
    #[comptime] mistake: Mistake,
) {
    if comptime!(mistake == Mistake::TerminatesBeforeTiles) {
        if one == 0 {
            terminate!();
        }
        all_tiles(pipeline, epilogue, one, raked, mistake);
    } else if comptime!(mistake == Mistake::TilesInBranch) {
        if one == 1 {
            all_tiles(pipeline, epilogue, one, raked, mistake);
        }
    } else if comptime!(mistake != Mistake::NoTiles) {
        all_tiles(pipeline, epilogue, one, raked, mistake);
    }
    if comptime!(mistake == Mistake::TilesTwice) {
        all_tiles(pipeline, epilogue, one, raked, mistake);
    }
}

#[cube]
#[allow(clippy::collapsible_if, reason = "the outer test is at compile time")]
fn all_tiles(
    pipeline: &Pipeline,
    epilogue: &mut Epilogue,
    one: usize,
    #[comptime] raked: Distribution,
    #[comptime] mistake: Mistake,
) {
    let usual = pipeline.accumulators();
    let held = comptime!([usual, raked][usize::from(mistake == Mistake::SumsInOtherDistribution)]);
    for tile in pipeline.tiles() {
        let mut sums = Tile::splat(held, 0.0);
        if comptime!(mistake == Mistake::LdsBeforeSteps) {
            epilogue.store(&sums, &tile.origin(), &tile.lds());
        }
        if comptime!(mistake == Mistake::StepsInBranch) {
            if one == 1 {
                all_steps(&tile, &mut sums, one, raked, mistake);
            }
        } else if comptime!(mistake == Mistake::StepsInLoop) {
            for _ in 0..one {
                all_steps(&tile, &mut sums, one, raked, mistake);
            }
        } else if comptime!(mistake != Mistake::NoSteps) {
            all_steps(&tile, &mut sums, one, raked, mistake);
            if comptime!(mistake == Mistake::StepsTwice) {
                all_steps(&tile, &mut sums, one, raked, mistake);
            }
            epilogue.store(&sums, &tile.origin(), &tile.lds());
        }
        if comptime!(mistake == Mistake::BreaksTiles) {
            if one == 0 {
                break;
            }
        }
        if comptime!(mistake == Mistake::TerminatesInTile) {
            if one == 0 {
                terminate!();
            }
        }
    }
}

#[cube]
#[allow(clippy::collapsible_if, reason = "the outer test is at compile time")]
fn all_steps(
    tile: &PipelineTile,
    sums: &mut Tile,
    one: usize,
    #[comptime] raked: Distribution,
    #[comptime] mistake: Mistake,
) {
    for step in tile.steps() {
        if comptime!(mistake == Mistake::StoresToStep) {
            step.a().first_window(raked).store(&Tile::splat(raked, 0.0));
        }
        if comptime!(mistake == Mistake::LdsInStep) {
            sums.redistribute_in(raked, &tile.lds());
        }
        if comptime!(mistake == Mistake::BreaksSteps) {
            if one == 0 {
                break;
            }
        }
        if comptime!(mistake == Mistake::TerminatesInStep) {
            if one == 0 {
                terminate!();
            }
        }
        step.accumulate(sums);
    }
}

fn a_pipeline_refuses_misplaced_loops_and_leaves_its_inputs_readable(
    client: &Client,
) -> Result<Outcome> {
    use Mistake::*;
    const TILES: &str = "`pipeline.tiles()` must run exactly once";
    const STEPS: &str = "`tile.steps()` must run exactly once";
    const LEAVES: &str = "leaves a loop of a pipeline";
    const EARLY: &str = "`tile.lds()` is used before";
    let problem = Problem::new(client, [72, 80, 144], LAYER)?;
    let spec = problem.pipeline().tiled(problem.tiling(client, UPRIGHT)?);
    for (mistake, cause) in [
        (NoTiles, "never loops over its pipeline"),
        (TilesTwice, TILES),
        (TilesInBranch, TILES),
        (TerminatesBeforeTiles, TILES),
        (BreaksTiles, LEAVES),
        (TerminatesInTile, LEAVES),
        (NoSteps, STEPS),
        (StepsTwice, STEPS),
        (StepsInBranch, STEPS),
        (StepsInLoop, STEPS),
        (BreaksSteps, LEAVES),
        (TerminatesInStep, LEAVES),
        (StoresToStep, "read-only"),
        (LdsBeforeSteps, EARLY),
        (LdsInStep, EARLY),
        (
            SumsInOtherDistribution,
            "the accumulators have the distribution",
        ),
    ] {
        let (plan, pipeline, epilogue) = spec.plan(client, &problem.result(client)?.1)?;
        let raked = plan.raked(4)?;
        let launched = launch!(plan, mistaken(pipeline, epilogue, 1, raked, mistake));
        refused(launched, cause)
            .and_then(|()| problem.a.expect(client, &problem.a.values))
            .and_then(|()| problem.b.expect(client, &problem.b.values))
            .with_context(|| format!("{mistake:?}"))?;
    }
    Ok(Outcome::Passed)
}

#[cube(launch, address_type = "dynamic")]
fn two_pipelines(first: &Pipeline, second: &Pipeline, epilogue: &mut Epilogue) {
    for tile in first.tiles() {
        let mut sums = Tile::splat(second.accumulators(), 0.0);
        for step in tile.steps() {
            step.accumulate(&mut sums);
        }
        epilogue.store(&sums, &tile.origin(), &tile.lds());
    }
}

fn a_pipeline_refuses_a_second_pipeline_and_a_second_grid(client: &Client) -> Result<Outcome> {
    let problem = Problem::new(client, [72, 80, 144], LAYER)?;
    let other = Problem::new(client, [72, 80, 16], LAYER)?;
    let planned = |problem: &Problem| {
        let spec = problem.pipeline().tiled(problem.tiling(client, UPRIGHT)?);
        anyhow::Ok(spec.plan(client, &problem.result(client)?.1)?)
    };
    let ((plan, first, epilogue), (_, second, _)) = (planned(&problem)?, planned(&other)?);
    refused(plan.grid([72, 80]), "has its grid already")?;
    let launched = launch!(plan, two_pipelines(first, second, epilogue));
    refused(launched, "another plan made one of its arguments")?;
    for operand in [&problem.a, &problem.b, &other.a, &other.b] {
        operand.expect(client, &operand.values)?;
    }
    Ok(Outcome::Passed)
}

/// A refused kernel should have written A. The GEMM that follows cannot run, but it must leave B
/// readable.
fn a_pipeline_passes_the_failure_of_an_operand_to_its_result_alone(
    client: &Client,
) -> Result<Outcome> {
    let problem = Problem::new(client, [72, 80, 144], LAYER)?;
    let earlier = Problem::new(client, [72, 144, 16], LAYER)?;
    let tiling = problem.tiling(client, UPRIGHT)?;
    let (plan, pipeline, epilogue) = (earlier.pipeline().tiled(tiling))
        .plan(client, &EpilogueSpec::new(Output::new(&problem.a.view)))?;
    let (raked, mistake) = (plan.raked(4)?, Mistake::NoSteps);
    refused(
        launch!(plan, mistaken(pipeline, epilogue, 1, raked, mistake)),
        "exactly once",
    )?;
    // The first launch of a kernel takes a different code path from the later ones.
    for _ in 0..2 {
        let (d, spec) = problem.result(client)?;
        let (plan, pipeline, epilogue) = problem.pipeline().tiled(tiling).plan(client, &spec)?;
        launch!(plan, plain(pipeline, epilogue))?;
        refused(d.read(client), "exactly once")?;
        problem.b.expect(client, &problem.b.values)?;
    }
    Ok(Outcome::Passed)
}

fn a_split_pipeline_refuses_all_but_a_store_of_its_parts(client: &Client) -> Result<Outcome> {
    let problem = Problem::new(client, [8, 16, 144], LAYER)?;
    let tensor = |format, lengths: &[usize]| {
        anyhow::Ok(Tensor::output(client, format, lengths, DENSE)?.view)
    };
    let to = |format, lengths: &[usize]| {
        anyhow::Ok(EpilogueSpec::new(Output::new(&tensor(format, lengths)?)))
    };
    for spec in [
        to(F32, &[2, 8, 16])?.bias(Axis::Columns, &tensor(F32, &[16])?),
        to(Bf16, &[2, 8, 16])?,
        to(F32, &[3, 8, 16])?,
        to(F32, &[8, 16])?,
    ] {
        let planned = problem.pipeline().scheduled(split(2)).plan(client, &spec);
        refused(planned, "apply the other terms with `sum_parts`")?;
    }
    let result = to(F32, &[8, 16])?;
    for (parts, cause) in [
        (tensor(Bf16, &[2, 8, 16])?, "needs f32"),
        (tensor(F32, &[2, 16, 8])?, "needs [2, 8, 16]"),
        (tensor(F32, &[8, 16])?, "has the lengths [8, 16]"),
    ] {
        refused(sum_parts(client, &parts, &result), cause)?;
    }
    Ok(Outcome::Passed)
}
