//! The convert kernel on layouts that have broken other libraries, and on random ones.

use anyhow::{Result, ensure};
use cubecl::{CubeElement, client::Client, std::tensor::TensorHandle};
use fastrand::Rng;
use wavetile::{
    Descriptor,
    Format::{self, Bf16, E4m3, F16, F32},
    Overflow, Plan, TensorView,
    format::Dtype,
    launch,
};
use wavetile_kernels::convert;

use super::{
    refusals::copy_tile,
    strided::{Strided, check_convert},
};
use crate::{Case, Outcome, case::case, reference};

pub(super) fn cases() -> Vec<Case> {
    vec![
        case!(quick a_transposed_view_lands_dense),
        case!(quick a_ragged_matrix_converts_plain_and_transposed),
        case!(views_may_start_at_any_byte_and_have_odd_pitches),
        case!(spaced_elements_off_their_own_alignment_keep_their_gaps),
        case!(a_masked_row_whose_offset_wraps_reads_nothing_past_the_buffer),
        case!(empty_single_and_broadcast_axes_work),
        case!(slow random_layouts_of_rank_1_to_6_agree_with_an_index_loop),
        case!(large_tensors_with_short_rows_convert),
        case!(a_view_converts_in_place),
        case!(interleaved_views_of_one_buffer_convert),
        case!(an_uneven_merge_reads_in_index_order),
        case!(cubecls_own_tensors_keep_their_pitch),
    ]
}

fn a_transposed_view_lands_dense(client: &Client) -> Result<Outcome> {
    let matrix =
        client.create_from_slice(bytemuck::cast_slice(&[1.0_f32, 2.0, 3.0, 4.0, 5.0, 6.0]));
    let (source, target) = (
        TensorView::dense(&matrix, F32, &[2, 3])?.transpose()?,
        client.empty(24),
    );
    convert(
        client,
        &source,
        &TensorView::dense(&target, F32, &[3, 2])?,
        Overflow::Saturate,
    )?;
    let found = f32::from_bytes(&client.read_one(target)?).to_vec();
    ensure!(found == [1.0, 4.0, 2.0, 5.0, 3.0, 6.0], "found {found:?}");
    Ok(Outcome::Passed)
}

fn a_ragged_matrix_converts_plain_and_transposed(client: &Client) -> Result<Outcome> {
    for lengths in [[256, 128], [208, 144], [131, 157]] {
        for order in [[0, 1], [1, 0]] {
            let from = Strided::nested(Bf16, &lengths, &[0, 1], 0);
            check_convert(
                client,
                &from,
                &Strided::nested(E4m3, &lengths, &order, 0).guarded(32, 32),
            )?;
        }
    }
    Ok(Outcome::Passed)
}

fn views_may_start_at_any_byte_and_have_odd_pitches(client: &Client) -> Result<Outcome> {
    for (from, to) in [(E4m3, E4m3), (Bf16, E4m3), (E4m3, F32), (F16, Bf16)] {
        for start in 1..16 {
            for order in [[0, 1], [1, 0]] {
                // The source ends with its buffer, so reading past it is an error on the emulator.
                let source = Strided::nested(from, &[37, 150], &[0, 1], 3).guarded(start, 0);
                let destination =
                    Strided::nested(to, &[37, 150], &order, 1).guarded(16 - start, 20);
                check_convert(client, &source, &destination)?;
            }
        }
    }
    Ok(Outcome::Passed)
}

fn spaced_elements_off_their_own_alignment_keep_their_gaps(client: &Client) -> Result<Outcome> {
    let dense = Strided::new(F32, &[152], &[1]).guarded(3, 0);
    let spaced = Strided::new(F32, &[152], &[2]).guarded(13, 16);
    check_convert(client, &dense, &spaced)?;
    check_convert(client, &spaced, &dense)?;
    Ok(Outcome::Passed)
}

fn a_masked_row_whose_offset_wraps_reads_nothing_past_the_buffer(
    client: &Client,
) -> Result<Outcome> {
    let layout = Strided::new(E4m3, &[1, 20], &[(1 << 32) - 20, 1]).guarded(1, 0);
    let (target, elements) = (
        Strided::new(E4m3, &[1, 20], &[20, 1]),
        Vec::from_iter(1..=20),
    );
    let ((_, source), (handle, destination)) = (
        layout.upload(client, &elements)?,
        target.upload(client, &[])?,
    );
    let mut plan = Plan::new(client, [2, 1024], 1)?;
    let (input, output) = (plan.input(&source)?, plan.output(&destination)?);
    plan.grid([1, 20])?;
    launch!(plan, copy_tile(input, output, plan.raked(16)?))?;
    target.expect(client, handle, &elements)?;
    Ok(Outcome::Passed)
}

fn empty_single_and_broadcast_axes_work(client: &Client) -> Result<Outcome> {
    let layouts: [(&[usize], &[usize]); 6] = [
        (&[0, 64], &[64, 1]),
        (&[1024, 1], &[1, 1024]),
        (&[1], &[9]),
        (&[1, 1, 1], &[0, 0, 0]),
        (&[40, 50], &[0, 1]),
        (&[40, 50], &[1, 0]),
    ];
    for (lengths, strides) in layouts {
        let order: Vec<_> = (0..lengths.len()).collect();
        let destination = Strided::nested(E4m3, lengths, &order, 0).guarded(16, 16);
        check_convert(
            client,
            &Strided::new(Bf16, lengths, strides).guarded(0, 16),
            &destination,
        )?;
    }
    Ok(Outcome::Passed)
}

fn random_layouts_of_rank_1_to_6_agree_with_an_index_loop(client: &Client) -> Result<Outcome> {
    let rng = &mut Rng::with_seed(2);
    for _ in 0..60 {
        let (rank, mut room) = (rng.usize(1..=6), 30_000);
        let length = |_| {
            let most = room.min(rng.choice([3, 9, 40, 300]).expect("there are choices"));
            let length = rng.usize(1..=most);
            room /= length;
            length
        };
        let lengths: Vec<_> = (0..rank).map(length).collect();
        let [from, to] = [0, 16].map(|after| {
            let mut order: Vec<_> = (0..rank).collect();
            rng.shuffle(&mut order);
            let format = rng.choice(Format::ALL).expect("there are formats");
            let mut layout =
                Strided::nested(format, &lengths, &order, rng.usize(0..2) * rng.usize(0..9));
            if rng.usize(0..8) == 0 {
                layout.strides.iter_mut().for_each(|stride| *stride *= 2);
            }
            layout.guarded(rng.usize(0..2) * rng.usize(0..40), after)
        });
        check_convert(client, &from, &to)?;
    }
    Ok(Outcome::Passed)
}

/// Only tensors of a million elements get the kernels and tiles for short rows.
fn large_tensors_with_short_rows_convert(client: &Client) -> Result<Outcome> {
    let layouts = [
        (&[350_003, 3][..], &[1, 0][..], 0, [Bf16, E4m3]),
        (&[3, 350_003], &[1, 0], 0, [E4m3, F16]),
        (&[45_601, 23], &[0, 1], 2, [E4m3, E4m3]),
        (&[7, 11, 401, 35], &[2, 1, 0, 3], 0, [F16, Bf16]),
        (&[3, 1301, 27, 10], &[1, 0, 3, 2], 0, [F16, F32]),
        (&[5, 35_003, 2, 3], &[2, 0, 3, 1], 1, [F32, E4m3]),
    ];
    for (lengths, order, padding, [from, to]) in layouts {
        let dense: Vec<_> = (0..lengths.len()).collect();
        let destination = Strided::nested(to, lengths, &dense, 0).guarded(4 * padding, 32);
        check_convert(
            client,
            &Strided::nested(from, lengths, order, padding),
            &destination,
        )?;
    }
    Ok(Outcome::Passed)
}

fn a_view_converts_in_place(client: &Client) -> Result<Outcome> {
    let layout = Strided::nested(F16, &[70, 333], &[0, 1], 2).guarded(6, 16);
    let elements = layout.random(&mut Rng::with_seed(3));
    let (handle, view) = layout.upload(client, &elements)?;
    convert(client, &view, &view.with_format(Bf16)?, Overflow::Saturate)?;
    layout.expect(
        client,
        handle,
        &reference::convert(&elements, F16, Bf16, Overflow::Saturate),
    )?;
    Ok(Outcome::Passed)
}

fn interleaved_views_of_one_buffer_convert(client: &Client) -> Result<Outcome> {
    let layout = Strided::nested(E4m3, &[50, 2, 77], &[0, 1, 2], 0);
    let elements = layout.random(&mut Rng::with_seed(4));
    let (handle, view) = layout.upload(client, &elements)?;
    convert(
        client,
        &view.slice(1, 0..1)?,
        &view.slice(1, 1..2)?,
        Overflow::Saturate,
    )?;
    let expected: Vec<u8> = elements
        .chunks(2 * 77)
        .flat_map(|row| row[..77].repeat(2))
        .collect();
    layout.expect(client, handle, &expected)?;
    Ok(Outcome::Passed)
}

fn an_uneven_merge_reads_in_index_order(client: &Client) -> Result<Outcome> {
    let from = Strided::nested(F16, &[7, 30, 21], &[1, 0, 2], 0);
    let to = Strided::nested(F16, &[210, 21], &[0, 1], 0);
    let elements = from.random(&mut Rng::with_seed(5));
    let ((_, source), (handle, destination)) =
        (from.upload(client, &elements)?, to.upload(client, &[])?);
    let merged: Descriptor = source.descriptor().merge(0)?;
    convert(
        client,
        &source.with_descriptor(merged)?,
        &destination,
        Overflow::Saturate,
    )?;
    to.expect(client, handle, &elements)?;
    Ok(Outcome::Passed)
}

fn cubecls_own_tensors_keep_their_pitch(client: &Client) -> Result<Outcome> {
    let layout = Strided::nested(F32, &[9, 50], &[0, 1], 0);
    let elements = layout.random(&mut Rng::with_seed(6));
    let dtype = F32.dtype().expect("CubeCL has f32");
    let pitched = TensorHandle::empty(client, [9, 50], dtype);
    convert(
        client,
        &layout.upload(client, &elements)?.1,
        &TensorView::try_from(&pitched)?,
        Overflow::Saturate,
    )?;
    let found = client
        .read_tensor(vec![pitched.into_copy_descriptor()])?
        .remove(0);
    ensure!(found[..] == elements, "CubeCL read back other values");
    Ok(Outcome::Passed)
}
