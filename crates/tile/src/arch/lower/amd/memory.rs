//! AMD's instructions that reach memory, wait for it, or say where such instructions go.

use wavetile_layout::atom::buffer_flags;

use super::{Expression, NOTHING, Scalar, Type, WORD, call, constant, operands, zero};
use crate::{
    Arch, WIDEST_ACCESS,
    algebra::arch::{Operation, Work},
};

pub(super) fn expressions(arch: Arch, operation: Operation) -> Vec<Expression> {
    let resource = || Expression::Resource {
        flags: buffer_flags(arch).expect("a buffer access is emitted only where there is one"),
    };
    // The vector offset comes first here. The last argument chooses how the caches treat the access.
    let offsets = || [operands(3, WORD), operands(2, WORD), zero(32)];
    let buffer = |name: String, arguments: Vec<Expression>, result| Expression::Intrinsic {
        name: format!("llvm.amdgcn.raw.buffer.{name}"),
        arguments,
        result,
    };
    let statement = |name, arguments: &[u32]| {
        let arguments = arguments.iter().map(|&it| constant(32, it));
        call(name, arguments.collect(), NOTHING)
    };
    match operation {
        Operation::BufferLoad { bytes } => {
            let (of, arguments) = (integer(bytes), [resource()].into_iter().chain(offsets()));
            let value = buffer(format!("load.{}", of.name()), arguments.collect(), of);
            vec![resized(value, in_words(bytes))]
        }
        Operation::BufferStore { bytes } => {
            let value = resized(operands(4, in_words(bytes)), integer(bytes));
            let name = format!("store.{}", integer(bytes).name());
            let arguments = [value, resource()].into_iter().chain(offsets());
            vec![buffer(name, arguments.collect(), NOTHING)]
        }
        Operation::DirectLoad => {
            let size = constant(32, WIDEST_ACCESS as u32);
            let first = [resource(), Expression::LdsAddress(4), size];
            let arguments = first.into_iter().chain(offsets()).chain([zero(32)]);
            vec![buffer("load.lds".into(), arguments.collect(), NOTHING)]
        }
        Operation::LoadLds { bytes } => {
            let value = Expression::ReadLds(0, integer(bytes));
            vec![resized(value, in_words(bytes))]
        }
        Operation::AwaitLoads { outstanding: None } => vec![Expression::Fence],
        Operation::AwaitLoads {
            outstanding: Some(count),
        } => {
            let wait = statement("s_waitcnt", &[counters(count as u32, ANY_LDS)]);
            vec![Expression::Fence, wait, Expression::Fence]
        }
        Operation::AwaitLds => {
            let wait = statement("s_waitcnt", &[counters(ANY_GLOBAL, 0)]);
            vec![Expression::Fence, wait, Expression::Fence]
        }
        // LLVM makes the fences of `__syncthreads` wait for every direct load, so this has none.
        Operation::SyncLds => vec![
            Expression::Fence,
            statement("s_waitcnt", &[counters(ANY_GLOBAL, 0)]),
            statement("s_barrier", &[]),
            Expression::Fence,
        ],
        Operation::FirstLane => vec![call("readfirstlane", vec![operands(0, WORD)], WORD)],
        Operation::Schedule { work, count } => {
            let mask = match work {
                Work::Matrix => 0x8,
                Work::GlobalLoad => 0x20,
                Work::LdsLoad => 0x100,
                Work::LdsStore => 0x200,
            };
            let count = count.min(i32::MAX as usize) as u32;
            vec![statement("sched_group_barrier", &[mask, count, 0])]
        }
        _ => unreachable!("only NVIDIA has {operation:?}"),
    }
}

/// The greatest `vmcnt` and `lgkmcnt`, which wait for nothing.
const ANY_GLOBAL: u32 = 63;
const ANY_LDS: u32 = 15;

/// CDNA's operand of `s_waitcnt` that leaves `global` and `lds` accesses in flight.
const fn counters(global: u32, lds: u32) -> u32 {
    const ANY_EXPORTS: u32 = 7;
    (global & 15) | (ANY_EXPORTS << 4) | (lds << 8) | (global >> 4 << 14)
}

/// The integer, or the vector of words, that has `bytes`.
fn integer(bytes: usize) -> Type {
    match bytes {
        1 | 2 => Type {
            scalar: Scalar::Int(8 * bytes as u32),
            count: 1,
        },
        _ => in_words(bytes),
    }
}

fn in_words(bytes: usize) -> Type {
    Type::fill(Scalar::Int(32), bytes.div_ceil(4))
}

fn resized(value: Expression, to: Type) -> Expression {
    match value.result() == to {
        true => value,
        false => Expression::Resize(value.into(), to),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The encodings that `llvm-mc -mcpu=gfx950` gives `vmcnt(6)`, `vmcnt(20)` and `lgkmcnt(0)`.
    #[test]
    fn waits_are_encoded_as_the_assembler_encodes_them() {
        let waits = [(6, ANY_LDS), (20, ANY_LDS), (ANY_GLOBAL, 0)];
        let encoded = waits.map(|(global, lds)| counters(global, lds));
        assert_eq!(encoded, [0x0f76, 0x4f74, 0xc07f]);
    }
}
