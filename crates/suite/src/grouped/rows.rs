//! Checks that each row is multiplied by its group's weights, in a user's own kernel on the
//! pipeline.

use anyhow::{Context, Result};
use cubecl::client::Client;
use wavetile::{
    EpilogueSpec,
    Format::{Bf16, F16, F32},
    Output, PipelineSpec, Schedule, launch,
};

use super::experts::{Experts, Routing, output};
use crate::{
    Case, Outcome,
    case::case,
    gemm::{
        pipeline::{
            own::plain,
            problem::{Cut, LAYER, SWAPPED, UPRIGHT},
        },
        tensor::Order::{Columns, Rows},
    },
};

pub(super) fn cases() -> Vec<Case> {
    vec![
        case!(grouped_rows_meet_their_own_weights_whatever_the_offsets_are),
        case!(grouped_tiles_are_counted_by_persistent_workgroups_in_pairs),
        case!(grouped_rows_are_gathered_and_a_missing_one_is_zeros),
        case!(grouped_operands_may_have_any_strides),
    ]
}

/// The routings cover empty and uneven groups with unused rows before and after them, offsets outside
/// the result, one group with all the rows, no rows, and no groups.
fn routings() -> [Routing; 5] {
    [
        Routing::new(150, &[3, 3, 73, 74, 74, 74, 138, 141, 141]),
        Routing::new(70, &[-4, 10, 41, 1 << 30, i32::MAX, -1]),
        Routing::new(70, &[0, 0, 70, 70]),
        Routing::new(70, &[0, 0]),
        Routing::new(0, &[0, 0, 0]),
    ]
}

/// Two tiles along N. K is two whole steps of bf16 and a partial one.
const WEIGHTS: [usize; 2] = [72, 144];

fn check(client: &Client, experts: &Experts, spec: PipelineSpec, cut: Cut) -> Result<()> {
    let columns = experts.b.view.matrix_lengths()[1];
    let d = output(client, F32, [experts.routing.rows, columns])?;
    let (plan, pipeline, epilogue) = spec
        .grouped(&experts.offsets)
        .tiled(experts.tiling(client, cut)?)
        .plan(client, &EpilogueSpec::new(Output::new(&d.view)))?;
    launch!(plan, plain(pipeline, epilogue))?;
    let expected = experts.expected(columns, |group, row, column| {
        experts.sum(group, row, column)
    });
    d.expect_near(client, &expected)
        .with_context(|| format!("with the offsets {:?}", experts.routing.offsets))
}

fn pipeline(experts: &Experts) -> PipelineSpec {
    PipelineSpec::new(&experts.a.view, &experts.b.view)
}

fn grouped_rows_meet_their_own_weights_whatever_the_offsets_are(
    client: &Client,
) -> Result<Outcome> {
    for routing in routings() {
        let experts = Experts::new(client, routing, false, WEIGHTS, LAYER)?;
        // On Hopper, the second warpgroup has nothing to do in a group of up to 64 rows.
        check(client, &experts, pipeline(&experts), ([128, 64], [8, 1]))?;
    }
    Ok(Outcome::Passed)
}

fn grouped_tiles_are_counted_by_persistent_workgroups_in_pairs(client: &Client) -> Result<Outcome> {
    // The long group has more than one band of tiles.
    let long = Routing::new(330, &[0, 1, 300, 300, 330]);
    for (routing, cluster) in [long]
        .into_iter()
        .chain(routings())
        .zip([[2, 1], [1, 2]].into_iter().cycle())
    {
        let experts = Experts::new(client, routing, false, WEIGHTS, LAYER)?;
        let schedule = Schedule {
            resident: Some(1),
            cluster,
            ..Schedule::default()
        };
        check(
            client,
            &experts,
            pipeline(&experts).scheduled(schedule),
            SWAPPED,
        )?;
    }
    Ok(Outcome::Passed)
}

fn grouped_rows_are_gathered_and_a_missing_one_is_zeros(client: &Client) -> Result<Outcome> {
    for routing in routings() {
        let experts = Experts::new(client, routing, true, WEIGHTS, LAYER)?;
        check(
            client,
            &experts,
            pipeline(&experts).gathered(&experts.tokens),
            UPRIGHT,
        )?;
    }
    Ok(Outcome::Passed)
}

fn grouped_operands_may_have_any_strides(client: &Client) -> Result<Outcome> {
    // A is aligned, but each group starts inside one of its vectors.
    let (routing, orders) = (
        Routing::new(48, &[0, 3, 3, 37, 48]),
        [(F16, Columns(0)), (F16, Rows(0))],
    );
    let experts = Experts::new(client, routing.clone(), false, WEIGHTS, orders)?;
    check(client, &experts, pipeline(&experts), UPRIGHT)?;
    let experts = Experts::new(
        client,
        routing,
        true,
        [21, 67],
        [(Bf16, Rows(2)), (Bf16, Columns(0))],
    )?;
    check(
        client,
        &experts,
        pipeline(&experts).gathered(&experts.tokens),
        SWAPPED,
    )?;
    Ok(Outcome::Passed)
}
