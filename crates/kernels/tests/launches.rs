//! What gets launched, seen through an emulator that records and runs nothing.

use std::collections::HashSet;

use cubecl::{prelude::*, server::Handle};
use wavetile::{Arch, Descriptor, Format, Overflow, Plan, TensorView};
use wavetile_emu::Emulator;
use wavetile_kernels::convert;

#[test]
fn a_thousand_dense_shapes_compile_at_most_12_kernels() {
    const LONGEST: usize = 8192;
    for (arch, transposes) in [Arch::Gfx942, Arch::Sm90]
        .into_iter()
        .flat_map(|arch| [(arch, false), (arch, true)])
    {
        let emulator = Emulator::new(arch).recording();
        let client = emulator.client();
        let [input, output] = [2, 1].map(|size| client.empty(size * LONGEST * LONGEST));
        let mut rng = fastrand::Rng::with_seed(8);
        for _ in 0..1000 {
            let [rows, columns] = [(); 2].map(|()| rng.usize(1..=LONGEST));
            let source = TensorView::dense(&input, Format::Bf16, &[rows, columns]).unwrap();
            let source = if transposes {
                source.transpose().unwrap()
            } else {
                source
            };
            let lengths: Vec<_> = source.descriptor().lengths().collect();
            let destination = TensorView::dense(&output, Format::E4m3, &lengths).unwrap();
            convert(&client, &source, &destination, Overflow::Saturate).unwrap();
        }
        let launches = emulator.take_launches();
        let kernels: HashSet<_> = launches.iter().map(|launch| launch.kernel.id()).collect();
        assert_eq!(launches.len(), 1000);
        assert!(kernels.len() <= 12, "{} kernels on {arch}", kernels.len());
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
