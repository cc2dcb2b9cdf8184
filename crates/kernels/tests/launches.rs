//! What gets launched, seen through an emulator that records and runs nothing.

use std::collections::HashSet;

use cubecl::{prelude::*, server::Handle};
use wavetile::{
    Arch, Descriptor, EpilogueSpec, Error, Format, Output, Overflow, Plan, TensorView,
    quant::{Block, QuantizedTensor, Recipe, Scheme},
};
use wavetile_emu::Emulator;
use wavetile_kernels::{
    Amax, Attention, Extras, Gemm, Tiling, amax, convert, convert_tiled, dequantize, quantize,
    quantize_both, quantize_with,
};

/// The most rows or columns of a random shape.
const LONGEST: usize = 8192;

/// How many kernels `call` needs for a thousand random shapes.
fn kernels_for_random_shapes(
    arch: Arch,
    call: impl Fn(&Client, &Memory, [usize; 2]) -> Result<(), Error>,
) -> usize {
    let emulator = Emulator::new(arch).recording();
    let (client, mut rng) = (emulator.client(), fastrand::Rng::with_seed(8));
    let memory = Memory(client.empty(1));
    for _ in 0..1000 {
        call(&client, &memory, [(); 2].map(|()| rng.usize(1..=LONGEST))).unwrap();
    }
    let launches = emulator.take_launches();
    assert!(launches.len() >= 1000);
    let kernels: HashSet<_> = launches.iter().map(|launch| launch.kernel.id()).collect();
    kernels.len()
}

/// Makes tensors on a handle's device. No kernel runs there, so the tensors need no real memory.
struct Memory(Handle);

impl Memory {
    fn tensor(&self, format: Format, lengths: &[usize]) -> TensorView {
        let bytes = lengths.iter().product::<usize>() * format.bytes();
        let handle = Handle::new(self.0.service, self.0.stream, bytes as u64);
        TensorView::dense(&handle, format, lengths).unwrap()
    }

    fn quantized(&self, block: Block, lengths: [usize; 2]) -> QuantizedTensor {
        let scheme = Scheme::new(Format::E4m3, block, Recipe::default_for(block)).unwrap();
        let scales = self.tensor(scheme.scale_format(), &block.scale_lengths(&lengths));
        QuantizedTensor::new(&self.tensor(Format::E4m3, &lengths), &scales, scheme).unwrap()
    }
}

#[test]
fn a_thousand_dense_shapes_compile_at_most_12_kernels() {
    for arch in [Arch::Gfx942, Arch::Sm90] {
        for transposes in [false, true] {
            let kernels = kernels_for_random_shapes(arch, |client, memory, [rows, columns]| {
                let source = match transposes {
                    true => memory.tensor(Format::Bf16, &[rows, columns]).transpose()?,
                    false => memory.tensor(Format::Bf16, &[rows, columns]),
                };
                let destination = memory.tensor(Format::E4m3, &source.matrix_lengths());
                convert(client, &source, &destination, Overflow::Saturate)
            });
            assert!(kernels <= 12, "{kernels} kernels on {arch}");
        }
    }
}

/// Checks that `call` needs at most `most` kernels for each of `blocks`. `call` gets a bf16 matrix,
/// and quantised tensors for that matrix and for its transpose.
fn assert_few_kernels(
    blocks: &[Block],
    most: usize,
    call: impl Fn(&Client, &Memory, &TensorView, [QuantizedTensor; 2]) -> Result<(), Error>,
) {
    for arch in [Arch::Gfx942, Arch::Sm90] {
        for &block in blocks {
            let kernels = kernels_for_random_shapes(arch, |client, memory, [m, n]| {
                let quantized = [[m, n], [n, m]].map(|lengths| memory.quantized(block, lengths));
                call(
                    client,
                    memory,
                    &memory.tensor(Format::Bf16, &[m, n]),
                    quantized,
                )
            });
            assert!(kernels <= most, "{kernels} kernels for `{block}` on {arch}");
        }
    }
}

#[test]
fn a_thousand_shapes_quantise_with_at_most_12_kernels() {
    assert_few_kernels(&Block::NAMED, 12, |client, _, wide, [output, _]| {
        quantize(client, wide, &output)
    });
}

#[test]
fn a_thousand_shapes_dequantise_with_at_most_12_kernels() {
    assert_few_kernels(&Block::NAMED, 12, |client, _, wide, [source, _]| {
        dequantize(client, &source, wide)
    });
}

#[test]
fn a_thousand_shapes_take_supplied_scales_with_at_most_12_kernels() {
    assert_few_kernels(&Block::NAMED, 12, |client, _, wide, [output, _]| {
        quantize_with(client, wide, &output, Extras::default())
    });
    assert_few_kernels(
        &Block::NAMED,
        12,
        |client, memory, wide, [output, other]| {
            let largest = memory.tensor(Format::F32, &[1]);
            let extras = Extras {
                transposed: Some(other.codes()),
                amax: Some(Amax::Reset(&largest)),
                ..Extras::default()
            };
            quantize_with(client, wide, &output, extras)
        },
    );
}

#[test]
fn a_thousand_shapes_give_their_amax_with_at_most_12_kernels() {
    assert_few_kernels(&Block::NAMED, 12, |client, memory, wide, [like, _]| {
        let block = like.scheme().block();
        let largest = memory.tensor(Format::F32, &block.scale_lengths(&wide.matrix_lengths()));
        amax(client, wide, Amax::Reset(&largest), block)
    });
}

/// No tile holds both whole rows and whole columns. Per-row scales therefore need the kernels of two
/// separate quantisations: one along the contiguous axis, and one along the strided axis.
#[test]
fn a_thousand_shapes_quantise_both_ways_with_at_most_12_kernels_or_27_for_rows() {
    let blocks = [Block::Tensor, Block::ROW_128, Block::SQUARE_128, Block::MX];
    for (blocks, most) in [(&blocks[..], 12), (&[Block::Row], 27)] {
        assert_few_kernels(blocks, most, |client, _, wide, [output, transposed]| {
            quantize_both(client, wide, &output, &transposed)
        });
    }
}

/// The number of kernels for a thousand bf16 layers whose N and K are multiples of `multiple`. With a
/// workspace, this includes the kernels that repack an operand or add up the parts of split-K.
fn gemm_kernels(arch: Arch, multiple: usize, has_workspace: bool) -> usize {
    kernels_for_random_shapes(arch, |client, memory, [m, n]| {
        let k = fastrand::Rng::with_seed((m * LONGEST + n) as u64).usize(1..=LONGEST);
        let [n, k] = [n, k].map(|it| it.next_multiple_of(multiple));
        let [a, b, d] = [[m, k], [n, k], [m, n]].map(|it| memory.tensor(Format::Bf16, &it));
        let workspace = memory.tensor(Format::U8, &[usize::from(has_workspace) << 30]);
        Gemm::new(&a, &b.transpose()?)
            .with_workspace(&workspace)
            .launch(client, &EpilogueSpec::new(Output::new(&d)))
    })
}

#[test]
fn a_thousand_gemm_shapes_need_few_kernels() {
    // The limit on the number of kernels without a workspace, and the limit with one.
    for (arch, multiple, most) in [
        (Arch::Gfx942, 64, [20, 33]),
        (Arch::Gfx942, 1, [28, 82]),
        (Arch::Sm90, 64, [38, 54]),
        (Arch::Sm90, 1, [54, 105]),
    ] {
        let found = [false, true].map(|it| gemm_kernels(arch, multiple, it));
        let summary = format!("{found:?} kernels on {arch} for multiples of {multiple}");
        println!("{summary}");
        assert!(found[0] <= most[0] && found[1] <= most[1], "{summary}");
    }
}

#[test]
fn a_thousand_attention_shapes_compile_at_most_13_kernels() {
    for arch in [Arch::Gfx942, Arch::Sm90] {
        let kernels = kernels_for_random_shapes(arch, |client, memory, [queries, keys]| {
            // Half of the problems are decode steps.
            let queries = if keys % 2 == 0 {
                queries
            } else {
                1 + queries % 4
            };
            let [q, result] = [(); 2].map(|()| memory.tensor(Format::Bf16, &[2, 8, queries, 128]));
            let cache = memory.tensor(Format::Bf16, &[2, 2, keys, 128]);
            let attention = Attention::new(&q, &cache, &cache).causal();
            let workspace =
                memory.tensor(Format::U8, &[attention.workspace_bytes(client, &result)?]);
            attention.with_workspace(&workspace).launch(client, &result)
        });
        assert!(kernels <= 13, "{kernels} kernels on {arch}");
    }
}

#[test]
fn addresses_are_64_bits_wide_only_where_a_span_needs_it() {
    let client = Emulator::new(Arch::Gfx942).recording().client();
    // A plan only reads a handle's size, so this one has no memory behind it.
    let small = client.empty(1);
    let huge = Handle::new(small.service, small.stream, 4_300_800_000);
    for (lengths, strides, span, expected) in [
        ([8_400_000, 512], [512, 1], 4_300_800_000, AddressType::U64),
        ([3, 100], [1 << 31, 1], 4_294_967_396, AddressType::U64),
        ([4_000_000, 512], [512, 1], 2_048_000_000, AddressType::U32),
    ] {
        let descriptor = Descriptor::new(&lengths, &strides).unwrap();
        let mut plan = Plan::new(&client, [1, 1024], 4).unwrap();
        plan.output(&TensorView::new(&huge, Format::E4m3, descriptor).unwrap())
            .unwrap();
        assert_eq!((descriptor.span(), plan.address_type()), (span, expected));
    }
}

#[test]
fn every_shape_gets_a_tiling_that_its_device_can_launch() {
    const MOST: usize = 6 << 20;
    let mut rng = fastrand::Rng::with_seed(9);
    for arch in Arch::ALL {
        let emulator = Emulator::new(arch).recording();
        let client = emulator.client();
        let buffers = [(); 2].map(|()| client.empty(4 * MOST + 16));
        for _ in 0..400 {
            // Short axes of every magnitude, and one that makes the tensor large.
            let limits: Vec<usize> = (0..rng.usize(1..=3)).map(|_| 4 << rng.u32(0..6)).collect();
            let mut lengths: Vec<_> = limits.iter().map(|&most| rng.usize(2..=most)).collect();
            lengths.push(MOST / lengths.iter().product::<usize>() / rng.usize(1..=3));
            let [source, destination] = buffers.each_ref().map(|buffer| {
                let mut order: Vec<_> = (0..lengths.len()).collect();
                rng.shuffle(&mut order);
                let stored: Vec<_> = order.iter().map(|&axis| lengths[axis]).collect();
                let mut back: Vec<_> = (0..order.len()).collect();
                back.sort_by_key(|&place| order[place]);
                let buffer = buffer.clone().offset_start(rng.u64(0..2) * rng.u64(0..16));
                let view = TensorView::dense(&buffer, rng.choice(Format::ALL).unwrap(), &stored);
                view.unwrap().permute(&back).unwrap()
            });
            let launched = convert(&client, &source, &destination, Overflow::Saturate);
            assert!(
                launched.is_ok(),
                "{source} to {destination} on {arch}: {launched:?}"
            );
        }
        assert_eq!(emulator.take_launches().len(), 400);
    }
}

#[test]
fn a_view_that_is_kept_gets_the_kernel_that_a_new_one_would() {
    let emulator = Emulator::new(Arch::Gfx942).recording();
    let (client, memory) = (emulator.client(), Memory(emulator.client().empty(1)));
    let tensors = || [Format::Bf16, Format::E4m3].map(|it| memory.tensor(it, &[96, 320]));
    let kept = tensors();
    for tile in [[32, 64], [64, 64], [16, 128], [32, 64]] {
        for [source, destination] in [kept.clone(), tensors()] {
            let [source, destination] =
                [source, destination].map(|it| it.slice(1, 0..192).unwrap());
            let usual = Tiling::usual(&client, &source, &destination).unwrap();
            let tiling = Some(Tiling { tile, ..usual });
            convert_tiled(&client, &source, &destination, Overflow::Saturate, tiling).unwrap();
        }
        let ids = Vec::from_iter(emulator.take_launches().iter().map(|it| it.kernel.id()));
        assert!(ids.len() == 2 && ids[0] == ids[1], "{tile:?}");
    }
}

#[test]
fn a_long_chain_of_slices_is_freed_without_deep_recursion() {
    let client = Emulator::new(Arch::Gfx942).recording().client();
    let whole = Memory(client.empty(1)).tensor(Format::U8, &[100_001]);
    let shorter = |view: TensorView, length| view.slice(0, 1..length).unwrap();
    let last = (2..=100_001).rev().fold(whole.clone(), shorter);
    assert_eq!(last.descriptor().start(), 100_000);
}

#[test]
fn a_tensor_of_another_device_is_refused() {
    let [own, other] = [Arch::Gfx942, Arch::Gfx1201].map(|arch| Emulator::new(arch).client());
    let source = TensorView::from_slice(&other, &[1.0_f32; 4], &[4]).unwrap();
    let destination = TensorView::empty(&own, Format::Bf16, &[4]).unwrap();
    let launched = convert(&own, &source, &destination, Overflow::Saturate);
    assert!(launched.unwrap_err().to_string().contains("another device"));
    assert!(source.to_vec::<f32>(&own).is_err());
}

#[test]
fn a_tile_that_is_larger_than_a_misaligned_matrix_covers_it() {
    let client = Emulator::new(Arch::Gfx942).client();
    let bytes = Vec::from_iter((0..1025 * 1031).map(|n| (n % 251) as u8));
    let whole = TensorView::from_slice(&client, &bytes, &[1025, 1031]).unwrap();
    let source = whole.slice(1, 0..1029).unwrap();
    let destination = TensorView::empty(&client, Format::U8, &[1025, 1029]).unwrap();
    let usual = Tiling::usual(&client, &source, &destination).unwrap();
    let tile = [usize::MAX, 1 << 31];
    let tiling = Some(Tiling { tile, ..usual });
    convert_tiled(&client, &source, &destination, Overflow::Saturate, tiling).unwrap();
    let expected = Vec::from_iter(bytes.chunks(1031).flat_map(|row| &row[..1029]).copied());
    assert!(destination.to_vec::<u8>(&client).unwrap() == expected);
}
