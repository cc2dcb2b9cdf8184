//! LDS layouts: one-to-one, and within the bytes that they claim.

use std::collections::HashSet;

use proptest::prelude::*;
use wavetile_layout::{Descriptor, Extent, Format, LdsLayout, Swizzle};

use crate::{extent, indices, seeded};

proptest! {
    #![proptest_config(seeded(200))]

    #[test]
    fn an_lds_layout_is_one_to_one(
        format in prop::sample::select(Format::ALL.to_vec()),
        shape in prop::array::uniform2(1..24_usize),
        padding in 0..5_usize,
        is_static in prop::array::uniform4(any::<bool>()),
        xors in prop::collection::vec((2..11_usize, 2..11_usize), 0..6),
    ) {
        let lengths = [extent(shape[0], is_static[0]), extent(shape[1], is_static[1])];
        let strides = [extent(shape[1] + padding, is_static[2]), extent(1, is_static[3])];
        let size = format.bytes();
        let descriptor = Descriptor::mixed(&lengths, &strides).unwrap();
        let mut layout = LdsLayout::with_capacity(format, descriptor, descriptor.span() * size, size).unwrap();
        for &(from, onto) in xors.iter().filter(|xor| xor.0 != xor.1) {
            layout = layout.swizzled(Swizzle::xor(from, onto, 1).unwrap()).unwrap();
        }
        let mut taken = HashSet::new();
        for index in indices(&shape) {
            let plain = (index[0] * (shape[1] + padding) + index[1]) * size;
            let flips = xors.iter().filter(|xor| xor.0 != xor.1);
            let expected = flips.fold(plain, |x, &(from, onto)| x ^ (x >> from & 1) << onto);
            prop_assert_eq!(layout.byte_offset(&index), Some(expected));
            prop_assert!(expected + size <= layout.bytes() && taken.insert(expected));
        }
    }
}

#[test]
fn a_layout_that_could_lose_data_is_refused() {
    let fixed = |strides: [usize; 2]| {
        Descriptor::mixed(&[Extent::Static(8); 2], &strides.map(Extent::Static))
    };
    let pitched = Descriptor::mixed(
        &[Extent::Static(8); 2],
        &[Extent::Runtime(12), Extent::Static(1)],
    )
    .unwrap();
    let plain = LdsLayout::plain(Format::F32, [8, 8]).unwrap();
    for (refused, cause) in [
        (
            LdsLayout::new(Format::F16, fixed([0, 0]).unwrap()),
            "two elements in one place",
        ),
        (LdsLayout::new(Format::F16, pitched), "has runtime numbers"),
        (
            LdsLayout::with_capacity(Format::F16, pitched, 128, 8),
            "needs 184 bytes, but its capacity is 128",
        ),
        (
            LdsLayout::with_capacity(Format::F16, pitched, 256, 16),
            "12, which is not a multiple of 16 bytes",
        ),
        (plain.swizzled(Swizzle::xor(5, 1, 1).unwrap()), "torn apart"),
    ] {
        let message = refused.unwrap_err().to_string();
        assert!(message.contains(cause), "{message}");
    }
    assert!(
        Swizzle::from_images(&[3, 3])
            .unwrap_err()
            .to_string()
            .contains("not invertible")
    );
}
