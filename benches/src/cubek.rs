//! Times cubek's matmul as a peer of the plain GEMM, under its tensor-core strategies.

use anyhow::{Context, Result};
use cubecl::prelude::*;
use cubek_matmul::{
    definition::{MatmulElems, MatmulGlobalElems},
    launch::launch_ref,
    multi_level::{
        Strategy,
        routines::batch::{
            double_buffering::DoubleBufferingArgs, ordered_double_buffering::OrderedSelectionArgs,
            simple::SimpleArgs,
        },
    },
    routine::BlueprintStrategy::Inferred,
    strategy::Strategy as AnyStrategy,
    tiled,
};
use cubek_std::InputBinding;
use wavetile::{Format, format::Dtype};

use crate::{gemm::jobs::large, timing::Bench};

fn strategies() -> Vec<AnyStrategy> {
    let tall = || SimpleArgs {
        multi_rows: true,
        ..Default::default()
    };
    let specialized = || DoubleBufferingArgs {
        specialized: true,
        ..Default::default()
    };
    let ordered = || OrderedSelectionArgs {
        partition_k: Some(2),
        row_count: Some(8),
        rows_per_plane: Some(2),
        ..Default::default()
    };
    let multi_level = [
        Strategy::SimpleCyclicCmma(Default::default()),
        Strategy::SimpleCyclicCmma(Inferred(tall())),
        Strategy::SimpleCyclicMma(Inferred(tall())),
        Strategy::OrderedDoubleCmma(Inferred(ordered())),
        Strategy::OrderedDoubleMma(Inferred(ordered())),
        Strategy::DoubleCyclicMma(Default::default()),
        Strategy::DoubleCyclicMma(Inferred(specialized())),
        Strategy::SimpleAsyncCyclicMma(Inferred(tall())),
        Strategy::DoubleAsyncCyclicMma(Default::default()),
        Strategy::SpecializedCyclicMma(Default::default()),
        Strategy::SimpleTmaMma(Inferred(tall())),
        Strategy::DoubleTmaMma(Default::default()),
        Strategy::SpecializedTmaCmma(Default::default()),
        Strategy::SpecializedTmaMma(Default::default()),
    ];
    let tiled = tiled::Strategy::Cmma(Default::default()).into();
    multi_level
        .into_iter()
        .map(Into::into)
        .chain([tiled])
        .collect()
}

pub fn run(bench: &Bench) -> Result<()> {
    let [m, n, k] = large().shape;
    let dtype = Format::Bf16.dtype().context("CubeCL has bf16")?;
    let [a, b, d] = [m * k, k * n, m * n].map(|elements| bench.random(Format::Bf16, elements));
    let (a, b, d) = (a?, b?, d?);
    for strategy in strategies() {
        let who = format!("cubek {strategy}");
        if !bench.options.wants(&who) {
            continue;
        }
        let launch = |set: usize| {
            let [a, b, d] = [
                (&a, [k, 1], [m, k]),
                (&b, [1, k], [k, n]),
                (&d, [n, 1], [m, n]),
            ]
            .map(|(handles, strides, lengths)| {
                // SAFETY: each buffer was made with the elements that its lengths and strides span.
                unsafe {
                    TensorBinding::from_raw_parts(
                        handles[set].clone(),
                        strides.into(),
                        lengths.into(),
                    )
                }
            });
            let [a, b] = [a, b].map(|operand| InputBinding::new(operand, dtype));
            let mut types = MatmulElems::from_globals(&MatmulGlobalElems {
                lhs: dtype,
                rhs: dtype,
                out: dtype,
            });
            launch_ref(&strategy, &bench.client, a, b, d, &mut types)
                .map_err(|error| anyhow::anyhow!("{error:?}"))
        };
        match launch(0).and_then(|()| bench.confirm(&d[0])) {
            Ok(()) => bench.time(&large().name(), &who, 0, launch)?,
            Err(error) => println!(
                "{who} refused: {}",
                error.to_string().lines().next().unwrap_or_default()
            ),
        }
    }
    Ok(())
}
