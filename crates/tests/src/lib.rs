//! Compiles and runs the samples in the README and the manual.

#![cfg(doctest)]

#[doc = include_str!("../../../docs/architecture.md")]
mod architecture {}

#[doc = include_str!("../../../docs/attach.md")]
mod attach {}

#[doc = include_str!("../../../docs/attention.md")]
mod attention {}

#[doc = include_str!("../../../docs/checkpoints.md")]
mod checkpoints {}

#[doc = include_str!("../../../docs/coming-from.md")]
mod coming_from {}

#[doc = include_str!("../../../docs/descriptors.md")]
mod descriptors {}

#[doc = include_str!("../../../docs/experts.md")]
mod experts {}

#[doc = include_str!("../../../docs/formats.md")]
mod formats {}

#[doc = include_str!("../../../docs/four-bits.md")]
mod four_bits {}

#[doc = include_str!("../../../docs/gemm.md")]
mod gemm {}

#[doc = include_str!("../../../docs/launching.md")]
mod launching {}

#[doc = include_str!("../../../docs/layouts.md")]
mod layouts {}

#[doc = include_str!("../../../docs/main-loops.md")]
mod main_loops {}

#[doc = include_str!("../../../docs/pipeline.md")]
mod pipeline {}

#[doc = include_str!("../../../docs/products.md")]
mod products {}

#[doc = include_str!("../../../docs/tiles.md")]
mod tiles {}

#[doc = include_str!("../../../docs/windows.md")]
mod windows {}

#[doc = include_str!("../../../docs/lds.md")]
mod lds {}

#[doc = include_str!("../../../docs/tutorial.md")]
mod tutorial {}

#[doc = include_str!("../../../docs/occupancy.md")]
mod occupancy {}

#[doc = include_str!("../../../docs/amd.md")]
mod amd {}

#[doc = include_str!("../../../docs/targets.md")]
mod targets {}

#[doc = include_str!("../../../docs/quantisation.md")]
mod quantisation {}

#[doc = include_str!("../../../docs/testing.md")]
mod testing {}

#[doc = include_str!("../../../README.md")]
mod readme {}
