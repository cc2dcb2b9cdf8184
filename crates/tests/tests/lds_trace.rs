//! Compares the bank model with the LDS addresses that the emulator records as windows run.

use std::collections::BTreeSet;

use anyhow::Result;
use cubecl::prelude::*;
use proptest::{prelude::*, test_runner::RngSeed};
use wavetile::{
    Arch, Banks, Descriptor, Distribution, Extent, Format, LdsAccess, LdsLayout, Operand, Overflow,
    Plan, Product, Swizzle, Target, TensorView, Tile, View, lds::Direction,
};
use wavetile_emu::{AccessKind, Emulator};
use wavetile_suite::shuffle::{Choice, Loops, Offsets, Shuffle};

/// An instruction's width, and the address of each active lane.
type Instruction = (usize, Vec<Option<usize>>);

/// The stores and the loads since the last call, each sorted.
fn recorded(emulator: &Emulator) -> [Vec<Instruction>; 2] {
    let trace = emulator.take_lds_trace();
    assert_eq!(emulator.take_reports(), []);
    [AccessKind::Write, AccessKind::Read].map(|kind| {
        let accesses = trace.iter().filter(|access| access.kind == kind);
        let mut found: Vec<_> = accesses
            .map(|one| (one.width, one.addresses.clone()))
            .collect();
        found.sort();
        found
    })
}

/// The worst conflict, in ways, and the total cycles.
fn conflicts(arch: Arch, direction: Direction, instructions: &[Instruction]) -> [usize; 2] {
    instructions
        .iter()
        .fold([0, 0], |[ways, cycles], (width, addresses)| {
            let cost = Banks::of(arch)
                .rule(direction, *width)
                .cost(*width, addresses);
            [ways.max(cost.ways), cycles + cost.cycles]
        })
}

/// Checks that the emulator saw `passes` of the model's store and load, and nothing else.
fn assert_as_modelled(
    emulator: &Emulator,
    layout: &LdsLayout,
    accesses: [LdsAccess; 2],
    passes: usize,
) -> Result<()> {
    let arch = emulator.arch();
    for (found, access) in recorded(emulator).iter().zip(accesses) {
        let model = Banks::of(arch).instructions(layout, &access)?;
        let instructions = model
            .addresses
            .into_iter()
            .map(|lanes| (model.width, lanes));
        let mut expected: Vec<_> = instructions.flat_map(|one| vec![one; passes]).collect();
        expected.sort();
        assert!(
            *found == expected,
            "{arch}: {access:?} on {layout}: {:?}, not {:?}",
            found.first(),
            expected[0]
        );
        let predicted = Banks::of(arch).conflicts(layout, &access)?;
        assert_eq!(
            conflicts(arch, access.direction(), found),
            [predicted.ways(), passes * predicted.cycles()]
        );
    }
    Ok(())
}

/// Returns how many microbenchmarks `arch` has.
fn run_microbenchmarks(arch: Arch) -> Result<usize> {
    let emulator = Emulator::new(arch).tracing_lds();
    let client = emulator.client();
    let target = Target::of(&client)?;
    let shuffles = Shuffle::microbenchmarks(&target)?;
    for shuffle in &shuffles {
        for choice in Choice::ALL {
            let loops = Loops::new(&client, shuffle, choice, Offsets::Recomputed, 1)?;
            loops.launch([1, 1])?;
            loops.check()?;
            let layout = shuffle.layout(&target, choice, 1)?;
            assert_as_modelled(
                &emulator,
                &layout,
                shuffle.accesses(),
                loops.passes_in_turn(),
            )?;
        }
    }
    Ok(shuffles.len())
}

#[test]
fn all_72_microbenchmarks_give_right_data_from_the_modelled_addresses_on_gfx950() -> Result<()> {
    assert_eq!(run_microbenchmarks(Arch::Gfx950)?, 72);
    Ok(())
}

#[test]
fn so_do_the_42_of_gfx942() -> Result<()> {
    assert_eq!(run_microbenchmarks(Arch::Gfx942)?, 42);
    Ok(())
}

#[test]
fn so_do_those_of_each_wave32_accumulator() -> Result<()> {
    for arch in [Arch::Gfx1100, Arch::Gfx1250, Arch::Sm90] {
        assert_eq!(run_microbenchmarks(arch)?, 9);
    }
    Ok(())
}

#[test]
fn the_microbenchmarks_have_cks_names_and_its_gfx950_padding() -> Result<()> {
    let target = Target::of(&Emulator::new(Arch::Gfx950).client())?;
    let shuffles = Shuffle::microbenchmarks(&target)?;
    // Each benchmark's tile, and the byte offsets of its rows 1 and 8.
    for (name, shape, starts) in [
        ("bench_lds_fp8_16x16x128_2x2_fp8", [32, 32], [32, 260]),
        ("bench_lds_fp8_32x32x16_4x1_fp16", [128, 32], [64, 520]),
        ("bench_lds_bf16_16x16x64_1x4", [16, 64], [128, 1040]),
        ("bench_lds_fp32_32x32x4_1x4", [32, 128], [516, 4128]),
        ("bench_lds_fp16_64x4x16_4x1", [256, 4], [8, 64]),
    ] {
        let shuffle = shuffles.iter().find(|one| one.name == name).expect(name);
        let layout = shuffle.layout(&target, Choice::Ck, 1)?;
        assert_eq!(shuffle.writer.shape(), shape);
        assert_eq!(
            [1, 8].map(|row| layout.byte_offset(&[row, 0])),
            starts.map(Some),
            "{name}"
        );
    }
    Ok(())
}

/// The number of conflict ways that no layout can avoid. If 16-byte vectors stay contiguous, each
/// word keeps its position in its vector, and so can reach only a quarter of the banks.
fn least_ways(arch: Arch, direction: Direction, (width, addresses): &Instruction) -> usize {
    let rule = Banks::of(arch).rule(direction, *width);
    let ways = |group: Vec<usize>| {
        let active = group.into_iter().filter_map(|lane| addresses[lane]);
        let words: BTreeSet<_> = active.map(|address| address / 4).collect();
        let in_place = |place| words.iter().filter(|&word| word % 4 == place).count();
        let most = (0..4).map(in_place).max().unwrap();
        most.div_ceil(rule.banks / 4)
    };
    rule.groups(addresses.len())
        .into_iter()
        .map(ways)
        .max()
        .unwrap()
}

#[test]
fn the_transposing_kernel_meets_no_conflict_that_a_layout_could_avoid() -> Result<()> {
    for arch in [Arch::Gfx942, Arch::Gfx950, Arch::Gfx1100, Arch::Sm90] {
        let emulator = Emulator::new(arch).tracing_lds();
        let client = emulator.client();
        for format in [Format::F32, Format::Bf16, Format::E4m3] {
            let matrix = || client.create_from_slice(&vec![0; 256 * 256 * format.bytes()]);
            let source = TensorView::dense(&matrix(), format, &[256, 256])?.transpose()?;
            let destination = TensorView::dense(&matrix(), format, &[256, 256])?;
            wavetile_kernels::convert(&client, &source, &destination, Overflow::Saturate)?;
            for (found, direction) in recorded(&emulator)
                .iter()
                .zip([Direction::Store, Direction::Load])
            {
                let least = found
                    .iter()
                    .map(|one| least_ways(arch, direction, one))
                    .max();
                let [ways, _] = conflicts(arch, direction, found);
                assert_eq!(Some(ways), least, "{arch} {format} {direction}");
            }
        }
    }
    Ok(())
}

#[cube(launch, address_type = "dynamic")]
fn round_trip(lds: &mut View, #[comptime] writer: Distribution, #[comptime] reader: Distribution) {
    lds.first_window(writer).store(&Tile::splat(writer, 1.0f32));
    sync_cube();
    lds.first_window(reader).load();
}

/// Runs one workgroup that writes and reads `layout`, and checks it against the model.
fn assert_round_trip(
    emulator: &Emulator,
    mut plan: Plan,
    layout: &LdsLayout,
    [writer, reader]: [Distribution; 2],
) -> Result<()> {
    let lds = plan.lds(layout)?;
    plan.grid([1, 1])?;
    wavetile::launch!(plan, round_trip(lds, writer, reader))?;
    let accesses = [LdsAccess::store(writer), LdsAccess::load(reader)];
    assert_as_modelled(emulator, layout, accesses, 1)
}

#[test]
fn the_model_counts_ldmatrix_just_where_a_window_takes_it_and_the_solver_suits_it() -> Result<()> {
    let emulator = Emulator::new(Arch::Sm90).tracing_lds();
    let (client, banks) = (emulator.client(), Banks::of(Arch::Sm90));
    let plan = || Plan::new(&client, [64, 64], 4);
    for format in [Format::Bf16, Format::E4m3] {
        let product = Product::with_shape(&plan()?, [64; 3], [2, 2], [format; 2])?;
        let writer = plan()?.raked(16 / format.bytes())?;
        for operand in Operand::BOTH {
            let reader = product.operand(operand);
            let solved = LdsLayout::solve(plan()?.target(), format, &writer, &reader)?;
            // Misaligned rows rule out the instruction.
            let unaligned = LdsLayout::padded(format, [64, 64], 4)?;
            let [fast, slow] = [solved, unaligned].map(|layout| {
                assert_round_trip(&emulator, plan()?, &layout, [writer, reader])?;
                anyhow::Ok(banks.conflicts(&layout, &LdsAccess::load(reader))?)
            });
            let (fast, slow) = (fast?, slow?);
            assert!(slow.width <= 4, "{format} {operand:?}");
            // The instruction cannot transpose single bytes.
            if (format, operand) != (Format::E4m3, Operand::B) {
                assert_eq!((fast.width, fast.ways()), (16, 1), "{format} {operand:?}");
            }
        }
    }
    Ok(())
}

/// A layout with `padding` after each row, which is static, runtime or swizzled by `kind`.
fn layout(format: Format, shape: [usize; 2], padding: usize, kind: usize) -> Result<LdsLayout> {
    let padded = LdsLayout::padded(format, shape, padding)?;
    let strides = [Extent::Runtime(shape[1] + padding), Extent::Static(1)];
    let live = Descriptor::mixed(&shape.map(Extent::Static), &strides)?;
    Ok(match kind {
        0 => padded,
        1 => LdsLayout::with_capacity(
            format,
            live,
            padded.bytes(),
            format.bytes() << padding.trailing_zeros().min(2),
        )?,
        onto => padded.swizzled(Swizzle::xor(7, onto, 2)?)?,
    })
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 48,
        rng_seed: RngSeed::Fixed(5),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn any_window_on_any_layout_uses_the_modelled_addresses(
        arch in prop::sample::select(&Arch::ALL[..]),
        format in prop::sample::select(&[Format::F32, Format::F16, Format::E4m3][..]),
        shape in prop::array::uniform2(prop::sample::select(&[8, 16, 24, 32, 48][..])),
        blocks in prop::array::uniform4(prop::sample::select(&[1, 2, 4, 8][..])),
        waves in 1..=3_usize,
        padding in prop::sample::select(&[0, 1, 2, 4, 8][..]),
        kind in 0..=5_usize,
    ) {
        let emulator = Emulator::new(arch).tracing_lds();
        let client = emulator.client();
        let mut plan = Plan::new(&client, shape, waves)?;
        let writer = plan.blocked([blocks[0], blocks[1]])?;
        let turned = [shape[1], shape[0]];
        let reader = Distribution::blocked(plan.workgroup(), turned, [blocks[2], blocks[3]])?.transposed();
        let layout = match kind {
            5 => LdsLayout::solve(plan.target(), format, &writer, &reader)?,
            _ => layout(format, shape, padding, kind).unwrap(),
        };
        let lds = match kind {
            5 => plan.lds_tile(format, &writer, &reader)?,
            _ => plan.lds(&layout)?,
        };
        let (size, addresses) = (plan.cube_dim(), plan.address_type());
        round_trip::launch(&client, CubeCount::new_single(), size, addresses, lds, writer, reader);
        let accesses = [LdsAccess::store(writer), LdsAccess::load(reader)];
        assert_as_modelled(&emulator, &layout, accesses, 1).unwrap();
    }
}
