//! Boxes against the swizzle modes of the PTX manual.

use wavetile_layout::{Axis, Format, Layout, Mode, lds::Boxes};

use crate::indices;

/// Where a tensor copy puts byte `byte` of line `line`, in a tile of so many `lines`. The modes of
/// 32, 64 and 128 bytes XOR one, two or three bits of the address from bit 7 onto those from bit 4.
fn in_hardware(mode: usize, lines: usize, line: usize, byte: usize) -> usize {
    let address = (byte / mode * lines + line) * mode + byte % mode;
    let bits = match mode {
        32 => 0b1,
        64 => 0b11,
        128 => 0b111,
        _ => panic!("there is no mode of {mode} bytes"),
    };
    address ^ (address >> 7 & bits) << 4
}

/// The shape with so many `lines` of `length` elements `along` an axis.
fn shape(along: Axis, lines: usize, length: usize) -> [usize; 2] {
    let mut shape = [lines; 2];
    shape[along.index()] = length;
    shape
}

#[test]
fn every_element_lies_where_a_tensor_copy_puts_it() {
    for format in [Format::E4m3, Format::Bf16, Format::F32] {
        for along in Axis::BOTH {
            let one_box = [(8, 32), (24, 48), (16, 64), (56, 112), (112, 128)];
            let several = [(8, 144), (16, 224), (32, 256), (8, 384), (64, 448)];
            for (lines, bytes) in one_box.into_iter().chain(several) {
                let shape = shape(along, lines, bytes / format.bytes());
                let boxes = Boxes::new(format, shape, along).unwrap();
                let (layout, mode) = (boxes.layout(), bytes.next_power_of_two().min(128));
                assert_eq!(boxes.line_bytes, mode);
                assert_eq!(boxes.bytes(), bytes.next_multiple_of(mode) * lines);
                assert!(boxes.bytes() <= layout.bytes(), "{boxes:?} overruns");
                for index in indices(&shape) {
                    let (line, element) = (index[along.other().index()], index[along.index()]);
                    let expected = in_hardware(mode, lines, line, element * format.bytes());
                    let found = layout.byte_offset(&index);
                    assert_eq!(found, Some(expected), "{index:?} of {boxes:?}");
                }
            }
        }
    }
}

#[test]
fn a_reordered_tile_lies_in_the_order_that_the_hardware_sees() {
    // The hardware's rows 0, 1, 2, 3, 4 ... are the tile's 0, 4, 8, 12, 1 ...
    let rows = vec![Mode::new(4, 4, 0), Mode::new(4, 1, 0)];
    let order = Layout::new([rows, vec![Mode::new(128, 1, 1)]]).unwrap();
    let boxes = Boxes::new(Format::F16, [16, 128], Axis::Columns).unwrap();
    let layout = boxes.reordered(&order).unwrap();
    for index in indices(&boxes.shape) {
        let found = layout.byte_offset(&[index[0] % 4 * 4 + index[0] / 4, index[1]]);
        assert_eq!(found, Some(in_hardware(128, 16, index[0], 2 * index[1])));
    }
}

#[test]
fn a_shape_that_no_copy_can_fill_has_no_boxes() {
    let huge = usize::MAX / 2 + 1;
    let refused = [
        (8, 0),
        (0, 64),
        (8, 8),
        (8, 20),
        (12, 64),
        (24, 128),
        (huge, 64),
        (8, huge),
    ];
    for along in Axis::BOTH {
        for (lines, length) in refused {
            assert_eq!(
                Boxes::new(Format::Bf16, shape(along, lines, length), along),
                None
            );
        }
    }
}
