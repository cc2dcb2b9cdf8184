//! A complete GEMM of your own, as fast as the library's `Gemm`.

use cubecl::prelude::*;
use wavetile::{Epilogue, EpilogueSpec, Error, Pipeline, PipelineSpec, TensorView, Tile, launch};

#[cube(launch, address_type = "dynamic")]
fn gemm(pipeline: &Pipeline, epilogue: &mut Epilogue) {
    for tile in pipeline.tiles() {
        let mut sums = Tile::splat(tile.accumulators(), 0.0);
        for step in tile.steps() {
            step.accumulate(&mut sums);
        }
        epilogue.store(&sums, &tile.origin(), &tile.lds());
    }
}

/// Queues the product of `a` and `b`, with the epilogue that `spec` describes.
pub fn multiply(
    client: &Client,
    a: &TensorView,
    b: &TensorView,
    spec: &EpilogueSpec,
) -> Result<(), Error> {
    let (plan, pipeline, epilogue) = PipelineSpec::new(a, b).plan(client, spec)?;
    launch!(plan, gemm(pipeline, epilogue))
}
