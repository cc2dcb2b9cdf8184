//! Tensors that the host makes from typed values and reads back.

use std::fmt::Debug;

use anyhow::{Context, Result, ensure};
use cubecl::client::Client;
use wavetile::{
    Descriptor, Element, Format, TensorView,
    float8::{F8E4M3, F8E5M2},
    half::{bf16, f16},
};

use crate::{
    Case, Outcome,
    case::case,
    reference,
    windows::harness::{expect, refused},
};

pub(crate) fn cases() -> Vec<Case> {
    vec![
        case!(typed_values_reach_the_device_as_their_bits_and_come_back),
        case!(a_strided_view_is_read_in_the_order_of_its_indices),
        case!(every_float_code_is_read_as_its_f32_value),
        case!(a_wrong_type_or_count_of_values_is_an_error),
    ]
}

fn round_trip<T: Element + PartialEq + Debug>(
    client: &Client,
    (value, format): (T, Format),
    bytes: &[u8],
) -> Result<()> {
    let tensor = TensorView::from_slice(client, &[value; 6], &[2, 3])?;
    ensure!(tensor.format() == format, "{tensor} for {value:?}");
    ensure!(tensor.to_vec::<T>(client)? == [value; 6], "{tensor}");
    let raw = tensor.with_format(Format::U8)?;
    let raw = raw.with_descriptor(Descriptor::dense(&[6 * bytes.len()])?)?;
    ensure!(raw.to_vec::<u8>(client)? == bytes.repeat(6), "{tensor}");
    Ok(())
}

fn typed_values_reach_the_device_as_their_bits_and_come_back(client: &Client) -> Result<Outcome> {
    use Format::{Bf16, E4m3, E5m2, F16, F32, I8, I32, I64, U8, U32};
    round_trip(client, (-1.5_f32, F32), &[0, 0, 0xc0, 0xbf])?;
    round_trip(client, (f16::from_f32(-1.5), F16), &[0, 0xbe])?;
    round_trip(client, (bf16::from_f32(-1.5), Bf16), &[0xc0, 0xbf])?;
    round_trip(client, (F8E4M3::from_f32(-1.5), E4m3), &[0xbc])?;
    round_trip(client, (F8E5M2::from_f32(-1.5), E5m2), &[0xbe])?;
    round_trip(client, (-2_i8, I8), &[0xfe])?;
    round_trip(client, (200_u8, U8), &[200])?;
    round_trip(client, (-2_i32, I32), &[0xfe, 0xff, 0xff, 0xff])?;
    round_trip(client, (0x8102_0304_u32, U32), &[4, 3, 2, 0x81])?;
    round_trip(client, (i64::MIN + 5, I64), &[5, 0, 0, 0, 0, 0, 0, 0x80])?;
    Ok(Outcome::Passed)
}

fn a_strided_view_is_read_in_the_order_of_its_indices(client: &Client) -> Result<Outcome> {
    let values: Vec<i32> = (0..12).collect();
    let matrix = TensorView::from_slice(client, &values, &[3, 4])?;
    let row = matrix.slice(0, 2..3)?.slice(1, 1..3)?;
    let shifted = client.create_from_slice(&[9, 1, 0, 0, 0, 2, 0, 0, 0, 9]);
    let shifted = TensorView::dense(&shifted.offset_start(1), Format::I32, &[2])?;
    for (view, expected) in [
        (
            matrix.slice(1, 1..3)?.transpose()?,
            &[1, 5, 9, 2, 6, 10][..],
        ),
        (
            row.with_descriptor(row.descriptor().broadcast(0, 2)?)?,
            &[9, 10, 9, 10],
        ),
        (matrix.slice(0, 3..3)?, &[]),
        (shifted, &[1, 2]),
    ] {
        let found = view.to_vec::<i32>(client)?;
        ensure!(found == expected, "{view} was read as {found:?}");
    }
    Ok(Outcome::Passed)
}

fn every_float_code_is_read_as_its_f32_value(client: &Client) -> Result<Outcome> {
    let halves: Vec<_> = (0..=u16::MAX).flat_map(u16::to_le_bytes).collect();
    for format in Format::ALL.into_iter().chain([Format::E8m0]) {
        let bytes = match format.bytes() {
            1 => &halves[..512],
            _ => &halves[..],
        };
        let lengths = [bytes.len() / format.bytes()];
        let tensor = TensorView::dense(&client.create_from_slice(bytes), format, &lengths)?;
        expect(&tensor.to_vec(client)?, &reference::decode(bytes, format)).context(format)?;
    }
    Ok(Outcome::Passed)
}

fn a_wrong_type_or_count_of_values_is_an_error(client: &Client) -> Result<Outcome> {
    for lengths in [[2, 2], [2, 4]] {
        let made = TensorView::from_slice(client, &[1.0_f32; 6], &lengths);
        refused(made, &format!("[6], but needs [{}]", 2 * lengths[1]))?;
    }
    refused(TensorView::from_slice(client, &[1_u8], &[]), "1 to 6 axes")?;
    refused(
        TensorView::empty(client, Format::F32, &[usize::MAX, 2]),
        "more than",
    )?;
    let halves = TensorView::empty(client, Format::Bf16, &[4])?;
    refused(halves.to_vec::<f16>(client), "its elements are not f16")?;
    let indices = TensorView::from_slice(client, &[1_i32], &[1])?;
    refused(indices.to_vec::<f32>(client), "its elements are not f32")?;
    refused(indices.to_vec::<u32>(client), "its elements are not u32")?;
    let fnuz = TensorView::from_slice(client, &[0x40_u8], &[1])?.with_format(Format::E4m3Fnuz)?;
    refused(fnuz.to_vec::<F8E4M3>(client), "its elements are not e4m3")?;
    expect(&fnuz.to_vec(client)?, &[1.0])?;
    Ok(Outcome::Passed)
}
