//! Tensor maps: what a copy moves, and what the driver refuses.

use anyhow::Result;
use cubecl::{
    ir::{ElemType, UIntKind, features::Tma, settings::Dim3},
    prelude::*,
};
use wavetile::{
    Arch, Axis, Barriers, Distribution, Format, Grid, Lds, LdsLayout, Plan, Product, TensorView,
    View, launch, lds::Boxes, produce,
};
use wavetile_emu::{Emulator, Fault};

use crate::support::{ONE, arg, download, faults, taken, threads};

const ROWS: usize = 64;
/// How far the input is moved down, and to the right.
const SHIFT: [usize; 2] = [3, 16];

/// Shifts the input down and to the right by `by` elements. The arithmetic wraps, so `by` may stand
/// for negative numbers.
#[cube(launch, address_type = "dynamic")]
fn shift(
    input: &wavetile::TensorMap,
    lds: &Lds,
    output: &mut View,
    grid: &Grid,
    #[comptime] layout: LdsLayout,
    #[comptime] held: Distribution,
    #[comptime] by: [usize; 2],
) {
    let full = Barriers::new(1usize, 1usize);
    produce(|| {
        let origin = grid.origin();
        let corner = origin.with(
            origin.row() - comptime!(by[0]),
            origin.column() - comptime!(by[1]),
        );
        full.expect(0, comptime!(layout.bytes()).runtime());
        input.load(&corner, &lds.view(layout), &full, 0);
    });
    full.wait(0, 0);
    let tile = lds.view(layout).first_window(held).load();
    output.window(held, &grid.origin()).stream(&tile);
}

/// Moves a tensor whose rows end inside a vector, through boxes with lines of `line` bytes.
fn check_shift(format: Format, line: usize, batch: &[usize]) -> Result<()> {
    let emulator = Emulator::new(Arch::Sm90).reporting_unwritten_outputs();
    let (client, size) = (emulator.client(), format.bytes());
    let ([rows, width], tile) = ([70, 160], [ROWS, line / size]);
    let (lengths, columns) = ([batch, &[rows, width]].concat(), width - SHIFT[1] - 3);
    let count = size * lengths.iter().product::<usize>();
    // No format has a NaN among these bytes.
    let bytes = Vec::from_iter((0..count).map(|i| (i % 101 + 1) as u8));
    let input = TensorView::dense(&client.create_from_slice(&bytes), format, &lengths)?;
    let input = input.slice(lengths.len() - 1, 0..columns)?;
    let buffer = client.empty(count);

    let mut plan = Plan::new(&client, tile, 4)?.with_producers(1, [1, 1])?;
    let boxes = Boxes::new(format, tile, Axis::Columns).unwrap();
    let (map, layout) = (
        plan.tensor_map(&input, boxes, false)?,
        boxes.layout().as_operand(),
    );
    let held = Product::new(&plan, [4, 1], [Format::Bf16; 2])?.accumulators();
    let lds = plan.lds_block(layout.bytes())?;
    let mut output = plan.output(&TensorView::dense(&buffer, format, &lengths)?)?;
    assert!(plan.can_stream(&output, layout.bytes()));
    plan.stream(&mut output, layout.bytes());
    let grid = plan.grid(lengths)?;
    launch!(plan, shift(map, lds, output, grid, layout, held, SHIFT))?;

    let expected = (0..count).map(|i| {
        let (row, column) = (i / size / width % rows, i / size % width);
        let is_inside = row >= SHIFT[0] && (SHIFT[1]..SHIFT[1] + columns).contains(&column);
        match is_inside {
            true => bytes[i - (SHIFT[0] * width + SHIFT[1]) * size],
            false => 0,
        }
    });
    let found = client.read_one(buffer)?;
    assert!(expected.eq(found.iter().copied()), "{format}, {line}");
    Ok(())
}

#[test]
fn boxes_of_every_swizzle_element_and_rank_arrive_with_zeros_outside_the_tensor() -> Result<()> {
    let batches: [&[usize]; 4] = [&[], &[2], &[2, 3], &[2, 1, 2]];
    let mut batches = batches.into_iter().cycle();
    for format in [Format::E4m3, Format::Bf16, Format::F32] {
        for (line, batch) in [32, 64, 128].into_iter().zip(&mut batches) {
            check_shift(format, line, batch)?;
        }
    }
    Ok(())
}

/// Copies the rows from `first` on. In both tensors, the row axis merges the tokens with their
/// `heads` heads.
fn check_merged_rows(heads: usize, first: usize) -> Result<()> {
    const TOKENS: usize = 37;
    let (client, tile) = (Emulator::new(Arch::Sm90).client(), [ROWS, 32]);
    let lengths = [heads, TOKENS, tile[1]];
    let values = Vec::from_iter((1..=heads * TOKENS * tile[1]).map(|it| it as f32));
    let input = TensorView::from_slice(&client, &values, &lengths)?;
    let result = TensorView::empty(&client, Format::F32, &lengths)?;
    let merged = |it: &TensorView| it.permute(&[1, 0, 2])?.merge(0);

    let mut plan = Plan::new(&client, tile, 4)?.with_producers(1, [1, 1])?;
    let boxes = Boxes::new(Format::F32, tile, Axis::Columns).unwrap();
    let (map, layout) = (
        plan.tensor_map(&merged(&input)?, boxes, false)?,
        boxes.layout().as_operand(),
    );
    let held = Product::new(&plan, [4, 1], [Format::Bf16; 2])?.accumulators();
    let (lds, mut output) = (
        plan.lds_block(layout.bytes())?,
        plan.output(&merged(&result)?)?,
    );
    assert!(plan.can_stream(&output, layout.bytes()));
    plan.stream(&mut output, layout.bytes());
    let grid = plan.grid([TOKENS * heads, tile[1]])?;
    let by = [first.wrapping_neg(), 0];
    launch!(plan, shift(map, lds, output, grid, layout, held, by))?;

    let skipped = first / heads * tile[1];
    let of_head = |head: &[f32]| [&head[skipped..], &vec![0.0; skipped]].concat();
    let expected = Vec::from_iter(values.chunks(TOKENS * tile[1]).flat_map(of_head));
    assert_eq!(result.to_vec::<f32>(&client)?, expected);
    Ok(())
}

#[test]
fn merged_rows_are_copied_both_ways_if_their_inner_axis_divides_a_box() -> Result<()> {
    for heads in [2, 4, 8, 16] {
        check_merged_rows(heads, 3 * heads)?;
    }
    for (heads, first, cause) in [(4, 2, "a multiple of 4 rows"), (3, 0, "uneven merge")] {
        let error = check_merged_rows(heads, first).unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
    Ok(())
}

#[cube(launch)]
fn take_map(_map: &TensorMap<u32, Tiled>) {}

/// The faults of a tensor map of 32-bit words with a 64-byte swizzle, at a byte offset in its buffer.
fn map_faults(
    emulator: &Emulator,
    start: u64,
    tensor: [&[usize]; 2],
    tile: &[usize],
) -> Vec<Fault> {
    let client = emulator.client();
    let (buffer, [lengths, strides]) = (client.empty(1 << 16).offset_start(start), tensor);
    // SAFETY: the kernel does not touch the tensor.
    let tensor = unsafe { TensorArg::from_raw_parts(buffer, strides.into(), lengths.into()) };
    let tile_size = tile.into();
    let map = TensorMapArg::new(
        TiledArgs { tile_size },
        tensor,
        ElemType::UInt(UIntKind::U32),
    );
    take_map::launch(
        &client,
        ONE,
        threads(32),
        map.with_swizzle(TensorMapSwizzle::B64),
    );
    taken(emulator)
}

#[test]
fn a_map_that_the_driver_refuses_is_refused() {
    let emulator = Emulator::new(Arch::Sm90);
    let refused = |start, tensor, tile, why| {
        let faults = map_faults(&emulator, start, tensor, tile);
        let is_refused =
            matches!(&faults[..], [Fault::TensorMap { reason, .. }] if reason.contains(why));
        assert!(is_refused, "{why}: {faults:?}");
    };
    let matrix: [&[usize]; 2] = [&[8, 32], &[32, 1]];
    assert_eq!(map_faults(&emulator, 16, matrix, &[256, 16]), []);
    refused(8, matrix, &[8, 16], "starts at byte 8");
    refused(0, [&[8, 32], &[34, 1]], &[8, 16], "strides");
    refused(0, [&[8, 32], &[1 << 38, 1]], &[8, 16], "strides");
    refused(0, [&[0, 32], &[32, 1]], &[8, 16], "lengths must");
    refused(0, [&[1; 6], &[4; 6]], &[4; 6], "1 to 5 axes");
    refused(0, matrix, &[257, 16], "from 1 to 256");
    refused(0, matrix, &[8, 32], "not 128 bytes");
    refused(0, matrix, &[8, 6], "not 24 bytes");
}

#[test]
fn only_hopper_with_the_cpp_back_end_has_tensor_copies() {
    let hopper = || Emulator::new(Arch::Sm90);
    let has = |it: &Emulator| it.client().properties().features.tma.contains(Tma::Base);
    assert!(has(&hopper()));
    for emulator in [
        hopper().tensor_copies(false),
        hopper().with_wave_size(64),
        Emulator::new(Arch::Gfx1201),
    ] {
        assert!(!has(&emulator));
        let faults = map_faults(&emulator, 0, [&[8, 32], &[32, 1]], &[8, 16]);
        assert!(
            matches!(faults[..], [Fault::NotOnChip { .. }]),
            "{faults:?}"
        );
    }
}

#[cube(launch, cluster_dim = Dim3::new_1d(2))]
fn ranks(out: &mut [u32]) {
    out[CUBE_POS] = 10 * CUBE_CLUSTER_DIM + CUBE_POS_CLUSTER;
}

#[test]
fn a_grid_is_whole_clusters() {
    let emulator = Emulator::new(Arch::Sm90);
    let (client, one) = (emulator.client(), threads(1));
    let out = client.empty(16);
    ranks::launch(&client, CubeCount::new_1d(4), one, arg(&out));
    assert_eq!(download(&client, &out), [20, 21, 20, 21]);
    let launch = |client: &Client, out| ranks::launch(client, CubeCount::new_1d(3), one, out);
    let (size, cluster) = ([3, 1, 1], 2);
    assert_eq!(
        faults(&emulator, 4, launch),
        [Fault::PartialCluster { size, cluster }]
    );
}
