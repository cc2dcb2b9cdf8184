//! One matrix multiply-accumulate of a wave, on the matrix cores or by plain multiply-adds.

#![allow(missing_docs, reason = "`#[cube]` adds a module with no docs")]

use cubecl::prelude::*;
use wavetile_layout::atom::{MatrixInstruction, PORTABLE_BLOCK};

use super::promote;
use crate::{
    Format, Overflow,
    algebra::{
        arch::{Operation, forwarding, target},
        tile::convert_words,
    },
};

/// `accumulators + a * b`, in f32. The whole wave must call it.
///
/// `a` and `b` are the lane's elements, packed into words in the order of the instruction's
/// [`a_layout`](MatrixInstruction::a_layout) and [`b_layout`](MatrixInstruction::b_layout).
/// The accumulators follow its [`accumulator_layout`](MatrixInstruction::accumulator_layout).
#[cube]
#[allow(unused_variables, reason = "they are used as the kernel is expanded")]
pub fn matrix_multiply(
    #[comptime] instruction: MatrixInstruction,
    a: &Sequence<u32>,
    b: &Sequence<u32>,
    accumulators: &Sequence<f32>,
) -> Sequence<f32> {
    intrinsic!(|scope| {
        let refuse = |reason: String| {
            crate::algebra::arch::build::refuse(
                scope,
                format!("`matrix_multiply` by {instruction}: {reason}"),
            );
            accumulators.clone()
        };
        if !target(scope).is_some_and(|target| instruction.runs_on(&target)) {
            return refuse("this device cannot run it; use `MatrixInstruction::for_target`".into());
        }
        if let Err(error) = instruction.check_widening(instruction.formats) {
            return refuse(error.to_string());
        }
        let [a_words, b_words] = instruction.operand_words();
        let needed = [a_words, b_words, instruction.accumulators()];
        let given = [a.len(), b.len(), accumulators.len()];
        if given != needed {
            return refuse(format!(
                "a lane passes {needed:?} words of A, words of B and accumulators, not {given:?}"
            ));
        }

        let words = a
            .iter_cloned()
            .chain(b.iter_cloned())
            .map(|word| word.read_value(scope));
        let before = Vec::from_iter(accumulators.iter_cloned().map(|sum| sum.read_value(scope)));
        let start = |&sum| match instruction.has_short_sums() {
            true => NativeExpand::<f32>::from(0.0).value(scope),
            false => sum,
        };
        let operands = Vec::from_iter(words.chain(before.iter().map(start)));
        let Some(mut results) =
            forwarding::emit_matrix(scope, Operation::Matrix(instruction), operands)
        else {
            return multiply_add::expand(scope, instruction, a, b, accumulators);
        };
        if instruction.has_short_sums() {
            promote(scope, &mut results, &before, None);
        }
        let mut sums = Sequence::__expand_new(scope);
        for result in results {
            sums.__expand_push_method(scope, result.into());
        }
        sums
    })
}

/// In the portable layouts each lane holds the whole rows and columns that its sums need.
#[cube]
fn multiply_add(
    #[comptime] instruction: MatrixInstruction,
    a: &Sequence<u32>,
    b: &Sequence<u32>,
    accumulators: &Sequence<f32>,
) -> Sequence<f32> {
    let depth = comptime!(instruction.shape[2]);
    let rows = widen(a, comptime!(instruction.formats[0]));
    let columns = widen(b, comptime!(instruction.formats[1]));
    let mut sums = Sequence::new();
    #[unroll]
    for i in 0..accumulators.len() {
        let mut sum = accumulators[i];
        #[unroll]
        for step in 0..depth {
            // Alternate between the two halves of K. If consecutive steps use two elements of one
            // word, AMD's compiler may choose `v_dot2`, which may round differently from two
            // multiply-adds.
            let k = comptime!(step % 2 * depth / 2 + step / 2);
            let left = rows[comptime!(i / PORTABLE_BLOCK * depth + k)];
            let right = columns[comptime!(i % PORTABLE_BLOCK * depth + k)];
            sum = fma(f32::reinterpret(left), f32::reinterpret(right), sum);
        }
        sums.push(sum);
    }
    sums
}

#[cube]
fn widen(words: &Sequence<u32>, #[comptime] from: Format) -> Sequence<u32> {
    let held = words.len();
    let count = comptime!(held * 4 / from.bytes());
    convert_words(words, count, from, Format::F32, Overflow::Saturate)
}
