//! Compares tensor-copy boxes with the swizzle modes of the PTX manual.

use wavetile_layout::{Axis, Format, lds::Boxes};

use crate::indices;

/// Where a tensor copy puts byte `byte` of line `line`, in a tile of `lines` lines. The swizzle modes
/// of 32, 64 and 128 bytes take one, two or three address bits, starting at bit 7. They XOR these
/// onto the bits that start at bit 4.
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

/// The shape of `lines` lines, each of which has `length` elements along the axis `along`.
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
fn interleaved_lines_give_each_lane_of_wgmma_a_run_of_neighbours() {
    for (ways, lines, length) in [(2, 16, 64), (2, 64, 128), (8, 64, 64), (8, 256, 128)] {
        let boxes = Boxes::new(Format::F16, [length, lines], Axis::Rows).unwrap();
        let layout = boxes.interleaved(ways).unwrap().layout();
        for index in indices(&boxes.shape) {
            // A lane accumulates two of every eight lines that the hardware sees, and four lanes
            // share a row.
            let (k, line) = (index[0], index[1]);
            let (lane, register) = (line % 8 / 2, line / 8 * 2 + line % 2);
            let run = 2 * ways;
            let column = (register / run * 4 + lane) * run + register % run;
            let expected = in_hardware(128, lines, line, 2 * k);
            assert_eq!(layout.byte_offset(&[k, column]), Some(expected));
        }
        assert_eq!([0, 3, lines / 4].map(|it| boxes.interleaved(it)), [None; 3]);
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
