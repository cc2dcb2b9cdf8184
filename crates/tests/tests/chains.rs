//! Any two products can be chained: every instruction, shape and arrangement of waves.

use anyhow::Result;
use cubecl::prelude::*;
use proptest::{prelude::*, sample::Index, test_runner::RngSeed};
use wavetile::{
    Arch, Axis, Format, Operand, Plan, Product, Route, Target, TensorView, Tile, View,
    isa::MatrixInstruction, launch,
};
use wavetile_emu::Emulator;

#[test]
fn accumulators_stay_in_their_lanes_for_every_pair_of_instructions_of_one_size() -> Result<()> {
    for arch in Arch::ALL {
        let all = Vec::from_iter(MatrixInstruction::all(arch));
        let pairs = all.iter().flat_map(|a| all.iter().map(move |b| [*a, *b]));
        for pair in pairs.filter(|[a, b]| a.shape[0] == b.shape[0]) {
            for (operand, waves) in [(Operand::A, [2, 1]), (Operand::B, [1, 2])] {
                let [first, next] = pair.map(|it| Product::with_instruction(it, [128; 2], waves));
                let [first, next] = first?.chain(&next?, operand)?;
                let expected = match arch.family() {
                    wavetile::Family::Rdna3 => Route::Shuffles,
                    _ => Route::Registers,
                };
                let route = first.accumulators().route_to(&next.operand(operand))?;
                assert_eq!(
                    route.max(Route::Registers),
                    expected,
                    "{pair:?} {operand:?}"
                );
                let [ours, theirs] =
                    [first, next].map(|it| it.accumulators().reduced(operand.k_axis()));
                assert_eq!(ours, theirs, "{pair:?} {operand:?}");
            }
        }
    }
    Ok(())
}

/// `(x x) x` or `x (x x)`, on parts of one matrix.
#[cube(launch, address_type = "dynamic")]
fn cubed(
    x: &View,
    output: &mut View,
    #[comptime] first: Product,
    #[comptime] second: Product,
    #[comptime] operand: Operand,
) {
    let (a, b) = (x.first_window(first.a()), x.first_window(first.b()));
    let mut inner = Tile::splat(first.accumulators(), 0.0);
    inner.multiply_accumulate(&a.load(), &b.load(), first);
    let inner = inner.map(|sum| clamp(sum.round(), -4.0f32, 4.0f32));
    let mut sums = Tile::splat(second.accumulators(), 0.0);
    if comptime!(operand == Operand::A) {
        sums.multiply_accumulate(&inner, &x.first_window(second.b()).load(), second);
    } else {
        sums.multiply_accumulate(&x.first_window(second.a()).load(), &inner, second);
    }
    output.first_window(second.accumulators()).store(&sums);
}

/// The side of the matrix, of which each operand is a corner.
const SIDE: usize = 384;

/// Runs a chain whose first product has this `shape`, and whose second adds a side of `last`.
fn check(
    client: &Client,
    instructions: [MatrixInstruction; 2],
    operand: Operand,
    waves: [usize; 2],
    ([m, n, k], last): ([usize; 3], usize),
) -> Result<()> {
    let mut shape = [m, n];
    shape[operand.k_axis().index()] = last;
    let first = Product::with_instruction(instructions[0], [m, n], waves)?.with_depth(k)?;
    let next = Product::with_instruction(instructions[1], shape, waves)?;
    let [first, second] = first.chain(&next, operand)?;

    let value =
        |row: usize, column: usize| ((row * 37 + column * 11 + row * column) % 7 / 3) as f32 - 1.0;
    let values = Vec::from_iter((0..SIDE * SIDE).map(|at| value(at / SIDE, at % SIDE)));
    let x = TensorView::from_slice(client, &values, &[SIDE; 2])?;
    let d = TensorView::empty(client, Format::F32, &shape)?;
    let mut plan = Plan::new(client, shape, waves[0] * waves[1])?;
    let (x, output) = (plan.input(&x)?, plan.output(&d)?);
    plan.grid(shape)?;
    launch!(plan, cubed(x, output, first, second, operand))?;

    let sum = |at: usize| (0..k).map(|i| value(at / n, i) * value(i, at % n)).sum();
    let inner = Vec::from_iter((0..m * n).map(|at| f32::clamp(sum(at), -4.0, 4.0)));
    for (at, found) in d.to_vec::<f32>(client)?.into_iter().enumerate() {
        let (row, column) = (at / shape[1], at % shape[1]);
        let expected: f32 = match operand.k_axis() {
            Axis::Columns => (0..n).map(|i| inner[row * n + i] * value(i, column)).sum(),
            Axis::Rows => (0..m).map(|i| value(row, i) * inner[i * n + column]).sum(),
        };
        // Only gfx1100 is inexact, and its error is far smaller than that of a misplaced element.
        assert_eq!(found.round(), expected, "at {row}, {column}");
    }
    Ok(())
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 48,
        rng_seed: RngSeed::Fixed(5),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn any_chain_gives_the_product_of_its_three_matrices(
        arch in prop::sample::select(&Arch::ALL[..]),
        choices in any::<[Index; 2]>(),
        operand in prop::sample::select(&Operand::BOTH[..]),
        waves in prop::sample::select(&[[1, 1], [2, 1], [1, 2], [3, 1], [2, 2]][..]),
        repeats in prop::array::uniform4(1..=3_usize),
    ) {
        let client = Emulator::new(arch).client();
        let portable = MatrixInstruction::portable(&Target::of(&client).unwrap(), [Format::F16; 2]);
        let all = Vec::from_iter(MatrixInstruction::all(arch).chain([portable]));
        let instructions = choices.map(|choice| *choice.get(&all));
        // The least length along an axis that suits both instructions in any role.
        let least = |axis: usize| {
            let sides = instructions.iter().map(|it| it.shape[0].max(it.shape[1]) * waves[axis]);
            let side = sides.max().unwrap();
            (1..).map(|count| count * side).find(|it| it % instructions[1].shape[2] == 0).unwrap()
        };
        let length = |axis, count: usize| least(axis) * count.min(96 / least(axis)).max(1);
        let shape = [length(0, repeats[0]), length(1, repeats[1]), instructions[0].shape[2] * repeats[2]];
        let last = length(operand.k_axis().index(), repeats[3]);
        check(&client, instructions, operand, waves, (shape, last)).unwrap();
    }
}
