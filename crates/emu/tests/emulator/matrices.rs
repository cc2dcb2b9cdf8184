//! How each chip's matrix instructions round, both through wavetile's instructions and through `cmma`.

use cubecl::{
    cmma::{self, Matrix, MatrixIdent, MatrixLayout},
    prelude::*,
};
use half::{bf16, f16};
use wavetile::{
    Arch::{self, Gfx90a, Gfx942, Gfx1100},
    Distribution,
    Format::{self, Bf16, F16},
    isa::{self, MatrixInstruction},
};
use wavetile_emu::Emulator;

use crate::support::{ONE, arg, output, threads, upload};

const SIDE: usize = 16;

/// A, B and the sums, each row-major.
type Matrices = [[f32; SIDE * SIDE]; 3];

#[cube]
fn of_lane<T: CubePrimitive>(all: &[T], #[comptime] count: usize) -> Sequence<T> {
    let mut held = Sequence::new();
    #[unroll]
    for i in 0..count {
        held.push(all[ABSOLUTE_POS * count + i]);
    }
    held
}

#[cube(launch)]
fn by_instruction(
    a: &[u32],
    b: &[u32],
    c: &[f32],
    d: &mut [f32],
    #[comptime] it: MatrixInstruction,
) {
    let (words, count) = (
        comptime!(it.operand_words()[0]),
        comptime!(it.accumulators()),
    );
    let sums = isa::matrix_multiply(
        it,
        &of_lane(a, words),
        &of_lane(b, words),
        &of_lane(c, count),
    );
    #[unroll]
    for i in 0..count {
        d[ABSOLUTE_POS * count + i] = sums[i];
    }
}

#[cube]
fn fragment<F: Float>(values: &[F], #[comptime] ident: MatrixIdent) -> Matrix<F> {
    Matrix::<F>::from_slice(
        ident,
        SIDE,
        SIDE,
        SIDE,
        MatrixLayout::RowMajor,
        values,
        SIDE as u32,
    )
}

#[cube(launch)]
fn by_cmma(a: &[f16], b: &[f16], c: &[f32], d: &mut [f32]) {
    let sums = fragment(c, MatrixIdent::Accumulator);
    cmma::execute(
        &fragment(a, MatrixIdent::A),
        &fragment(b, MatrixIdent::B),
        &sums,
        &sums,
    );
    cmma::store(d, &sums, SIDE as u32, MatrixLayout::RowMajor);
}

/// The result of `instruction` in row-major order. If `instruction` is `None`, this uses `cmma` on f16.
fn multiply(
    client: &Client,
    instruction: Option<MatrixInstruction>,
    [a, b, c]: &Matrices,
) -> Vec<f32> {
    let order = |layout: fn(&MatrixInstruction) -> Distribution| match instruction {
        None => Vec::from_iter(0..SIDE * SIDE),
        Some(instruction) => {
            let (layout, lanes) = (layout(&instruction), instruction.wave_size);
            let registers = layout.registers();
            let at = |i| layout.position(0, i / registers, i % registers);
            Vec::from_iter((0..lanes * registers).map(|i| at(i)[0] * SIDE + at(i)[1]))
        }
    };
    let operand = |matrix: &[f32], order: Vec<usize>| {
        let code = |at: usize| match instruction.map(|it| it.formats[0]) {
            Some(Bf16) => bf16::from_f32(matrix[at]).to_bits(),
            _ => f16::from_f32(matrix[at]).to_bits(),
        };
        arg(&client.create_from_slice(u16::as_bytes(&Vec::from_iter(order.into_iter().map(code)))))
    };
    let a = operand(a, order(MatrixInstruction::a_layout));
    let b = operand(b, order(MatrixInstruction::b_layout));
    let order = order(MatrixInstruction::accumulator_layout);
    let c = arg(&upload(client, order.iter().map(|&at| c[at].to_bits())));
    let size = threads(crate::support::wave_size(client));
    let words = output(client, SIDE * SIDE, |d| match instruction {
        Some(instruction) => by_instruction::launch(client, ONE, size, a, b, c, d, instruction),
        None => by_cmma::launch(client, ONE, size, a, b, c, d),
    });
    let mut sums = vec![f32::NAN; SIDE * SIDE];
    order
        .into_iter()
        .zip(words)
        .for_each(|(at, word)| sums[at] = f32::from_bits(word));
    sums
}

fn instruction(arch: Arch, format: Format) -> Option<MatrixInstruction> {
    let is_wanted = |it: &MatrixInstruction| (it.shape, it.formats) == ([SIDE; 3], [format; 2]);
    Some(MatrixInstruction::all(arch).find(is_wanted).unwrap())
}

/// The expected bits were measured on a Radeon PRO W7900, and are published with these inputs in
/// ROCm/rocm-systems (`emulation/rocjitsu/tests/fixtures/float_dot`).
#[test]
fn gfx1100_is_as_inexact_on_small_integers_as_the_hardware() {
    let matrices = [(7, 17), (11, 17), (13, 129)]
        .map(|(step, count)| std::array::from_fn(|i| (i as i32 * step % count - count / 2) as f32));
    let client = Emulator::new(Gfx1100).client();
    for instruction in [instruction(Gfx1100, F16), instruction(Gfx1100, Bf16), None] {
        let sums = multiply(&client, instruction, &matrices);
        for (at, bits) in [
            (0, 0xbfff_ffc0),
            (1, 0xc277_fffe),
            (2, 0xc1a0_0002),
            (3, 0xc2c2_0000),
            (84, 0x3640_0000),
            (101, 0x3f80_0018),
            (143, 0xb600_0000),
            (253, 0x4274_0003),
        ] {
            assert_eq!(sums[at].to_bits(), bits, "sum {at} of {instruction:?}");
        }
    }
}

/// These bits come from the same measurements, for the two-term dot product that WMMA repeats. The
/// other steps of K add zeros here, which changes none of the results.
#[test]
fn gfx1100_treats_subnormals_zeros_and_overflow_as_the_hardware_does() {
    let client = Emulator::new(Gfx1100).client();
    for (format, a, b, sum, expected) in [
        (F16, [0xbc00, 0x3c00], [0x0000, 0x3c00], 0, 0x3f7f_ffff),
        (F16, [0x0001, 0x0000], [0x0001, 0x3c00], 0, 0x2780_0000),
        (F16, [0x0001, 0x0000], [0x8001, 0x3c00], 0, 0xa788_0000),
        (F16, [0x4d6c, 0xcd6c], [0x78af, 0x78af], 0, 0xbd00_0000),
        (
            F16,
            [0xf3f3, 0x058e],
            [0x1c4a, 0x2b24],
            0xb8ee_d486,
            0xc288_6106,
        ),
        (
            F16,
            [0xfc00, 0x8000],
            [0x3c00, 0x0401],
            0x0080_0000,
            0xff80_0000,
        ),
        (Bf16, [0x0001, 0x0000], [0x4980, 0x3f80], 0, 0),
        (Bf16, [0x0080, 0x0080], [0x3f00, 0x3f00], 0, 0x0080_0000),
        (Bf16, [0x7f7f, 0xff7f], [0x7f7f, 0x7f7f], 0, 0xff80_0000),
        (
            Bf16,
            [0x629b, 0xc395],
            [0x3359, 0xd963],
            0xdc60_025c,
            0x5d50_4185u32,
        ),
    ] {
        let value = |code: u16| match format {
            F16 => f16::from_bits(code).to_f32(),
            _ => bf16::from_bits(code).to_f32(),
        };
        let mut matrices = [[0.0; SIDE * SIDE]; 3];
        for k in 0..2 {
            (matrices[0][k], matrices[1][k * SIDE]) = (value(a[k]), value(b[k]));
        }
        matrices[2][0] = f32::from_bits(sum);
        let found = multiply(&client, instruction(Gfx1100, format), &matrices)[0];
        assert_eq!(found.to_bits(), expected, "{format} {a:x?} {b:x?}");
    }
}

/// The bound of docs/gemm.md, in which an f16 subnormal counts as 2^-14.
#[test]
fn gfx1100_keeps_the_manuals_bound_on_operands_of_every_magnitude() {
    let (client, mut rng) = (Emulator::new(Gfx1100).client(), fastrand::Rng::with_seed(2));
    for _ in 0..100 {
        let least = rng.i32(-24..14);
        let exponents = least..=rng.i32(least..15);
        let mut draw =
            |_| f16::from_f32((rng.f32() - 0.5) * 2f32.powi(rng.i32(exponents.clone()))).to_f32();
        let [a, b] = [(); 2].map(|()| std::array::from_fn(&mut draw));
        let sums = multiply(
            &client,
            instruction(Gfx1100, F16),
            &[a, b, [0.0; SIDE * SIDE]],
        );
        for (at, sum) in sums.into_iter().enumerate() {
            let terms = (0..SIDE)
                .map(|k| [a[at / SIDE * SIDE + k], b[k * SIDE + at % SIDE]].map(f64::from));
            let size = |x: f64| {
                if x == 0.0 {
                    x
                } else {
                    x.abs().max(2f64.powi(-14))
                }
            };
            let exact: f64 = terms.clone().map(|[x, y]| x * y).sum();
            let magnitude: f64 = terms.map(|[x, y]| size(x) * size(y)).sum();
            let bound = (SIDE + 4) as f64 * 2f64.powi(-23) * magnitude;
            assert!(
                (f64::from(sum) - exact).abs() <= bound,
                "{sum} is not {exact} within {bound}"
            );
        }
    }
}

#[test]
fn gfx90a_flushes_subnormal_operands_and_results_where_gfx942_keeps_them() {
    let (f16_least, f32_least) = (2f32.powi(-14), f32::MIN_POSITIVE);
    for arch in [Gfx90a, Gfx942] {
        let client = Emulator::new(arch).with_rocwmma().client();
        for (instruction, [a, b], is_flushed) in [
            (instruction(arch, F16), [f16_least, 4.0], false),
            (instruction(arch, F16), [f16_least / 2.0, 4.0], true),
            (instruction(arch, F16), [4.0, -f16_least / 2.0], true),
            (None, [f16_least / 2.0, 4.0], true),
            (instruction(arch, Bf16), [f32_least, 4.0], false),
            (instruction(arch, Bf16), [f32_least / 2.0, 4.0], true),
            (instruction(arch, Bf16), [f32_least, 0.5], true),
        ] {
            let mut matrices = [[0.0; SIDE * SIDE]; 3];
            (matrices[0][0], matrices[1][0]) = (a, b);
            let expected = if is_flushed && arch == Gfx90a {
                0.0
            } else {
                a * b
            };
            assert_eq!(
                multiply(&client, instruction, &matrices)[0],
                expected,
                "{a} x {b} on {arch}"
            );
        }
    }
}
