//! Cases for the GEMM and the epilogue.

mod blocks;
mod codes;
pub(crate) mod epilogues;
mod fragments;
mod lent_lds;
pub(crate) mod pipeline;
mod pipelines;
mod products;
mod ranges;
mod scaled;
mod signed_zero;
mod subnormals;
pub(crate) mod tensor;
mod weights;

use crate::Case;

/// The cases that use the matrix instructions, and so differ on every architecture.
pub(crate) fn instruction_cases() -> Vec<Case> {
    [
        products::instruction_cases(),
        fragments::cases(),
        subnormals::cases(),
        blocks::instruction_cases(),
        weights::instruction_cases(),
        scaled::cases(),
    ]
    .concat()
}

/// The other cases.
pub(crate) fn other_cases() -> Vec<Case> {
    [
        products::other_cases(),
        pipeline::cases(),
        pipelines::cases(),
        epilogues::cases(),
        lent_lds::cases(),
        ranges::cases(),
        blocks::other_cases(),
        signed_zero::cases(),
        weights::other_cases(),
    ]
    .concat()
}
