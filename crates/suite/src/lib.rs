//! The wavetile device suite: cases that run unchanged on every device.

mod algebra;
pub mod attention;
mod barriers;
pub mod bench;
mod case;
mod conversion;
mod device;
mod four_bits;
mod gemm;
mod grouped;
mod instructions;
mod launching;
mod products;
mod quantization;
mod random;
pub mod redistribution;
pub mod reference;
pub mod shuffle;
mod tensors;
mod windows;

pub use case::{Case, Outcome};
pub use device::Device;
pub use gemm::pipeline::candidates::check_candidates;
pub use grouped::random::check_random_groups;
pub use windows::regions::check_random_permutations;

/// Every case.
pub fn cases() -> Vec<Case> {
    let mut cases = instruction_cases();
    cases.extend(tensors::cases());
    cases.extend(launching::cases());
    cases.extend(conversion::portable_cases());
    cases.extend(windows::cases());
    cases.extend(algebra::cases());
    cases.extend(random::cases());
    cases.extend(redistribution::cases());
    cases.extend(barriers::cases());
    cases.extend(gemm_cases());
    cases.extend(grouped::cases());
    cases.extend(products::other_cases());
    cases.extend(attention::cases());
    cases.extend(shuffle::cases());
    cases.extend(quantization::cases());
    cases.extend(four_bits::cases());
    cases
}

/// The cases that exercise each architecture's own instructions, and so are worth running on
/// every emulated one.
pub fn instruction_cases() -> Vec<Case> {
    [
        conversion::cases(),
        instructions::cases(),
        gemm::instruction_cases(),
        products::instruction_cases(),
        windows::instruction_cases(),
    ]
    .concat()
}

/// The cases of the GEMM and the epilogue that [`instruction_cases`] leaves out.
pub fn gemm_cases() -> Vec<Case> {
    gemm::other_cases()
}
