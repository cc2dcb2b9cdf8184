//! Compares every way to quantise and dequantise with the reference, both in the ready kernels and in
//! a user's kernel. All of them must give the same bytes.

use anyhow::{Context, Result, ensure};
use cubecl::prelude::*;
use fastrand::Rng;
use wavetile::{
    Axis, Distribution,
    Format::{Bf16, E2m1, F16, F32, I4, I8, U4, U8},
    Grid, Plan, TensorView, View, launch,
    quant::{Block, QuantizedTensor, QuantizedView, Recipe, Scheme},
};
use wavetile_kernels::{
    Amax, Extras, amax, amax_to_tensor_scale, dequantize, quantize, quantize_blocks, quantize_both,
    quantize_with,
};

use super::{
    layouts::pick,
    reference::{Parts, tensor_scales},
    share,
    tensors::{
        Layout, Stored, Tensor, aligned, column_major, dense, floats, odd_pitch, shifted,
        transposed,
    },
};
use crate::{Case, Outcome, case::case, reference::decode};

pub(super) fn cases() -> Vec<Case> {
    vec![
        case!(slow the_ready_calls_take_four_bit_and_int8_tensors_of_odd_layouts),
        case!(slow the_ready_calls_take_random_four_bit_and_int8_tensors),
        case!(a_users_kernel_quantises_and_dequantises_four_bit_and_int8_tensors),
        case!(the_scales_of_four_bit_codes_pass_through_loops_and_branches),
        case!(a_users_kernel_takes_slices_of_four_bit_tensors),
        case!(slow four_bit_and_int8_codes_follow_supplied_scales),
        case!(a_matrix_and_its_transpose_get_four_bit_codes_from_one_call),
        case!(four_bit_layers_share_one_tensor_scale),
        case!(four_bit_and_int8_codes_take_blocks_of_any_size),
        case!(each_four_bit_matrix_of_any_size_gets_its_own_tensor_scale),
        case!(nan_and_infinity_never_come_back_finite_from_four_bit_or_int8_codes),
    ]
}

/// One scheme of each kind, each with a layout for all of its parts.
fn schemes() -> Result<Vec<(Scheme, Layout)>> {
    let (groups, rows) = (Block::Of(1, 32), Block::Row);
    Ok(vec![
        (Scheme::MXFP4, shifted),
        (Scheme::NVFP4, odd_pitch),
        (Scheme::usual(I4, groups)?.with_zero_points()?, shifted),
        (Scheme::NVFP4_MODELOPT, aligned),
        (
            Scheme::usual(I4, groups)?.with_scale_format(F16)?,
            column_major,
        ),
        (Scheme::usual(U4, Block::ROW_128)?, odd_pitch),
        (Scheme::usual(I8, rows)?, shifted),
        (Scheme::usual(U8, groups)?.with_scale_format(Bf16)?, aligned),
    ])
}

/// Runs `check` on those of the [`schemes`] that this device tests.
fn each_scheme(client: &Client, check: impl Fn(Scheme, Layout) -> Result<()>) -> Result<Outcome> {
    for (scheme, layout) in share(client, schemes()?)? {
        check(scheme, layout).with_context(|| format!("{scheme:?}"))?;
    }
    Ok(Outcome::Passed)
}

/// With a tensor scale for each of `count` matrices, if the scheme has one.
pub(super) fn computed(values: &[f32], lengths: &[usize], scheme: Scheme, count: usize) -> Parts {
    Parts::of(
        values,
        lengths,
        scheme,
        tensor_scales(values, count, scheme),
    )
}

const LENGTHS: [usize; 3] = [2, 19, 151];

fn the_ready_calls_take_four_bit_and_int8_tensors_of_odd_layouts(
    client: &Client,
) -> Result<Outcome> {
    let (source, values) = floats(client, odd_pitch(Bf16, &LENGTHS))?;
    each_scheme(client, |scheme, layout| {
        let output = Stored::under(client, &LENGTHS, scheme, layout, &[1e30])?;
        quantize(client, &source.view, &output.tensor)?;
        let expected = computed(&values, &LENGTHS, scheme, 1);
        output.expect(&expected)?;
        // The transpose has its blocks down the columns.
        let restored = Tensor::new(client, dense(F16, &[2, 151, 19]), &[])?;
        dequantize(client, &output.tensor.transpose()?, &restored.view)?;
        let values = decode(&expected.dequantized(&LENGTHS, scheme, F16), F16);
        restored.expect_values(&transposed(&values, &LENGTHS))
    })
}

fn check_random(client: &Client, rng: &mut Rng) -> Result<()> {
    let layouts = [dense, dense, aligned, shifted, odd_pitch, column_major];
    let (scheme, _) = pick(rng, &schemes()?);
    let (own, groups) = (scheme.block(), Block::Of(1, 8 << rng.u8(..5)));
    let block = pick(rng, &[own, own, own.transposed(), groups, Block::Of(2, 1)]);
    let scheme = scheme.with_block(block)?;
    let batch = pick(rng, &[1, 1, 3]);
    let mut side = || {
        pick(
            &mut rng.fork(),
            &[rng.usize(1..20), rng.usize(1..200), 32 * rng.usize(1..6)],
        )
    };
    let lengths = [batch, side(), side()];
    let mut wide = || pick(rng, &layouts)(pick(rng, &[F32, F16, Bf16]), &lengths);
    let (from, to) = (wide(), wide());
    let (count, layout) = (pick(rng, &[1, batch]), pick(rng, &layouts));

    let (source, values) = floats(client, from)?;
    let output = Stored::under(client, &lengths, scheme, layout, &vec![1e30; count])?;
    let (expected, restored) = (
        computed(&values, &lengths, scheme, count),
        Tensor::new(client, to, &[])?,
    );
    let check = || {
        quantize(client, &source.view, &output.tensor)?;
        output.expect(&expected)?;
        dequantize(client, &output.tensor, &restored.view)?;
        restored.expect(&expected.dequantized(&lengths, scheme, restored.view.format()))
    };
    check().with_context(|| format!("{} to {} in {scheme:?}", source.view, output.tensor))
}

fn the_ready_calls_take_random_four_bit_and_int8_tensors(client: &Client) -> Result<Outcome> {
    for seed in share(client, 0..12)? {
        check_random(client, &mut Rng::with_seed(seed)).with_context(|| format!("seed {seed}"))?;
    }
    Ok(Outcome::Passed)
}

#[cube(launch, address_type = "dynamic")]
fn store(input: &View, output: &mut QuantizedView, grid: &Grid, #[comptime] held: Distribution) {
    let origin = grid.origin();
    output.store(&input.window(held, &origin).load(), &origin);
}

#[cube(launch, address_type = "dynamic")]
fn load(input: &QuantizedView, output: &mut View, grid: &Grid, #[comptime] held: Distribution) {
    let origin = grid.origin();
    output
        .window(held, &origin)
        .store(&input.load(held, &origin));
}

fn a_users_kernel_quantises_and_dequantises_four_bit_and_int8_tensors(
    client: &Client,
) -> Result<Outcome> {
    let (source, values) = floats(client, dense(F32, &LENGTHS))?;
    each_scheme(client, |scheme, layout| {
        let expected = computed(&values, &LENGTHS, scheme, 2);
        let stored = Stored::under(client, &LENGTHS, scheme, layout, &expected.tensor_scales)?;
        let mut plan = Plan::new(client, [2, 256], 4)?;
        let (input, output) = (
            plan.input(&source.view)?,
            plan.quantized_output(&stored.tensor)?,
        );
        // A block spans many lanes, and the longer blocks span several waves.
        launch!(
            plan,
            store(input, output, plan.grid(LENGTHS)?, plan.raked(1)?)
        )?;
        stored.expect(&expected)?;

        let restored = Tensor::new(client, dense(F32, &LENGTHS), &[])?;
        let mut plan = Plan::new(client, [16, 64], 2)?;
        let (input, output) = (
            plan.quantized_input(&stored.tensor)?,
            plan.output(&restored.view)?,
        );
        launch!(
            plan,
            load(input, output, plan.grid(LENGTHS)?, plan.raked(8)?)
        )?;
        restored.expect(&expected.dequantized(&LENGTHS, scheme, F32))
    })
}

/// Dequantises rows of tiles. Every second iteration uses the scales that the previous iteration
/// loaded.
#[cube(launch, address_type = "dynamic")]
fn load_ahead(
    input: &QuantizedView,
    output: &mut View,
    grid: &Grid,
    #[comptime] held: Distribution,
) {
    let (first, width) = (grid.origin(), comptime!(held.shape()[1]));
    let mut ahead = input.load_scales(held, &first);
    for turn in 0..input.codes().length(Axis::Columns).div_ceil(width) {
        let origin = first.with(first.row(), turn * width);
        let scales = if turn.is_multiple_of(2) {
            ahead.clone()
        } else {
            input.load_scales(held, &origin)
        };
        ahead = input.load_scales(held, &first.with(first.row(), (turn + 1) * width));
        let codes = input.codes().window(held, &origin).load();
        output
            .window(held, &origin)
            .store(&codes.dequantize(&scales, F32));
    }
}

fn the_scales_of_four_bit_codes_pass_through_loops_and_branches(
    client: &Client,
) -> Result<Outcome> {
    let (_, values) = floats(client, dense(F32, &LENGTHS))?;
    each_scheme(client, |scheme, layout| {
        let parts = computed(&values, &LENGTHS, scheme, 2);
        let stored = Stored::new(client, &LENGTHS, scheme, layout, &parts)?;
        let restored = Tensor::new(client, dense(F32, &LENGTHS), &[])?;
        let mut plan = Plan::new(client, [16, 32], 2)?;
        let (input, output) = (
            plan.quantized_input(&stored.tensor)?,
            plan.output(&restored.view)?,
        );
        launch!(
            plan,
            load_ahead(input, output, plan.grid([2, 19, 1])?, plan.raked(4)?)
        )?;
        restored.expect(&parts.dequantized(&LENGTHS, scheme, F32))
    })
}

/// Requantises the rows from 3 on and the columns from 32 on, to the start of `output`.
#[cube(launch, address_type = "dynamic")]
fn requantize_corner(
    input: &QuantizedView,
    output: &mut QuantizedView,
    grid: &Grid,
    #[comptime] held: Distribution,
) {
    let (origin, rows) = (grid.origin(), input.slice(Axis::Rows, 3, 19));
    let corner = rows.slice(Axis::Columns, 32, 151);
    output.store(&corner.load(held, &origin), &origin);
}

fn a_users_kernel_takes_slices_of_four_bit_tensors(client: &Client) -> Result<Outcome> {
    let groups = Scheme::usual(U4, Block::Of(1, 32))?;
    let (_, values) = floats(client, dense(F32, &LENGTHS))?;
    for (from, to) in share(
        client,
        [(Scheme::NVFP4, groups), (groups, Scheme::NVFP4_MODELOPT)],
    )? {
        let (parts, lengths) = (computed(&values, &LENGTHS, from, 2), [2, 16, 119]);
        let values = decode(&parts.dequantized(&LENGTHS, from, F32), F32);
        let rows = values
            .chunks(19 * 151)
            .flat_map(|matrix| matrix.chunks(151).skip(3));
        let corner = Vec::from_iter(rows.flat_map(|row| &row[32..]).copied());
        let expected = computed(&corner, &lengths, to, 2);

        let source = Stored::new(client, &LENGTHS, from, shifted, &parts)?;
        let target = Stored::under(client, &lengths, to, shifted, &expected.tensor_scales)?;
        let mut plan = Plan::new(client, [8, 64], 2)?;
        let input = plan.quantized_input(&source.tensor)?;
        let output = plan.quantized_output(&target.tensor)?;
        launch!(
            plan,
            requantize_corner(input, output, plan.grid(lengths)?, plan.raked(4)?)
        )?;
        (target.expect(&expected)).with_context(|| format!("from {from:?}"))?;
    }
    Ok(Outcome::Passed)
}

/// The scales and zero points are those of smaller values, so many codes saturate.
fn four_bit_and_int8_codes_follow_supplied_scales(client: &Client) -> Result<Outcome> {
    let (source, values) = floats(client, dense(Bf16, &LENGTHS))?;
    let smaller = Vec::from_iter(values.iter().rev().map(|x| 0.3 * x));
    each_scheme(client, |scheme, layout| {
        let supplied = computed(&smaller, &LENGTHS, scheme, 2);
        let expected = supplied.clone().with_codes_of(&values, &LENGTHS, scheme);
        let ready = Stored::new(client, &LENGTHS, scheme, layout, &supplied)?;
        let turned = Tensor::new(client, shifted(scheme.format(), &[2, 151, 19]), &[])?;
        let greatest = TensorView::empty(client, F32, &[1])?;
        let extras = Extras {
            transposed: Some(&turned.view),
            amax: Some(Amax::Reset(&greatest)),
            ..Extras::default()
        };
        quantize_with(client, &source.view, &ready.tensor, extras)?;
        ready.expect(&expected)?;
        turned.expect(&transposed(&expected.codes, &LENGTHS))?;
        let amax = values.iter().fold(0.0_f32, |amax, x| amax.max(x.abs()));
        ensure!(greatest.to_vec::<f32>(client)? == [amax], "a wrong amax");

        let own = Stored::new(client, &LENGTHS, scheme, layout, &supplied)?;
        let mut plan = Plan::new(client, [8, 64], 2)?;
        let (input, output) = (plan.input(&source.view)?, plan.scaled_output(&own.tensor)?);
        launch!(
            plan,
            store(input, output, plan.grid(LENGTHS)?, plan.raked(4)?)
        )?;
        own.expect(&expected).context("in a user's kernel")
    })
}

fn a_matrix_and_its_transpose_get_four_bit_codes_from_one_call(client: &Client) -> Result<Outcome> {
    let groups = Scheme::usual(U4, Block::Of(1, 32))?;
    let rows: [(_, _, Layout, _); 4] = [
        (Scheme::MXFP4, Scheme::MXFP4, dense, [128, 192]),
        (Scheme::NVFP4, Scheme::NVFP4_MODELOPT, shifted, [45, 151]),
        (groups, groups, odd_pitch, [45, 151]),
        (Scheme::MXFP4, Scheme::NVFP4, dense, [64, 96]),
    ];
    for (first, second, layout, lengths) in share(client, rows)? {
        let ((source, values), swapped) = (
            floats(client, dense(Bf16, &lengths))?,
            [lengths[1], lengths[0]],
        );
        let plain = Stored::under(client, &lengths, first, layout, &[1e30])?;
        let turned = Stored::under(client, &swapped, second, layout, &[1e30])?;
        quantize_both(client, &source.view, &plain.tensor, &turned.tensor)?;
        (plain.expect(&computed(&values, &lengths, first, 1)))
            .with_context(|| format!("{first:?}"))?;
        (turned.expect(&computed(
            &transposed(&values, &lengths),
            &swapped,
            second,
            1,
        )))
        .with_context(|| format!("the transpose in {second:?}"))?;
    }
    Ok(Outcome::Passed)
}

fn four_bit_layers_share_one_tensor_scale(client: &Client) -> Result<Outcome> {
    let lengths = [5, 64];
    let (_, large) = floats(client, dense(F32, &lengths))?;
    let layers = [large.iter().map(|x| 0.1 * x).collect(), large];
    for scheme in share(client, [Scheme::NVFP4, Scheme::NVFP4_MODELOPT])? {
        let output = Stored::under(client, &lengths, scheme, dense, &[0.0])?;
        let shared = output.tensor.tensor_scale().context("no tensor scale")?;
        let source = |values: &[f32]| TensorView::from_slice(client, values, &lengths);
        for layer in layers.iter().rev() {
            amax(
                client,
                &source(layer)?,
                Amax::Accumulate(shared.view()),
                Block::Tensor,
            )?;
        }
        amax_to_tensor_scale(client, shared)?;
        for layer in &layers {
            quantize_blocks(client, &source(layer)?, &output.tensor)?;
            let scale = tensor_scales(&layers.concat(), 1, scheme);
            output.expect(&Parts::of(layer, &lengths, scheme, scale))?;
        }
    }
    Ok(Outcome::Passed)
}

fn four_bit_and_int8_codes_take_blocks_of_any_size(client: &Client) -> Result<Outcome> {
    let rows = [
        (Scheme::usual(I8, Block::Row)?, [2, 70_001]),
        (Scheme::usual(I4, Block::Tensor)?, [37, 301]),
        (Scheme::usual(U4, Block::Column)?, [301, 37]),
        (Scheme::usual(U4, Block::Tensor)?, [7, 301]),
        (
            Scheme::usual(I8, Block::Row)?.with_scale_format(Bf16)?,
            [2, 20_001],
        ),
        (Scheme::usual(U4, Block::SQUARE_128)?, [137, 301]),
        (Scheme::new(E2m1, Block::Row, Recipe::MX_EVEN)?, [37, 301]),
    ];
    for (scheme, lengths) in share(client, rows)? {
        let (source, values) = floats(client, dense(Bf16, &lengths))?;
        let output = Stored::under(client, &lengths, scheme, dense, &[])?;
        (quantize(client, &source.view, &output.tensor).map_err(Into::into))
            .and_then(|()| output.expect(&computed(&values, &lengths, scheme, 1)))
            .with_context(|| format!("{scheme:?}"))?;
    }
    Ok(Outcome::Passed)
}

fn each_four_bit_matrix_of_any_size_gets_its_own_tensor_scale(client: &Client) -> Result<Outcome> {
    let rows: [(Layout, &[usize]); 4] = [
        (dense, &[2, 150, 1100]),
        (column_major, &[3, 40, 24]),
        (dense, &[2, 3, 1, 16]),
        (shifted, &[70, 3, 5]),
    ];
    for (layout, lengths) in share(client, rows)? {
        let count = lengths[..lengths.len() - 2].iter().product();
        let (source, values) = floats(client, layout(F32, lengths))?;
        let output = Stored::under(client, lengths, Scheme::NVFP4, dense, &vec![1e30; count])?;
        quantize(client, &source.view, &output.tensor)?;
        (output.expect(&computed(&values, lengths, Scheme::NVFP4, count)))
            .with_context(|| format!("from {}", source.view))?;
    }
    // An empty matrix gets the same tensor scale as a matrix of zeros.
    for (lengths, count) in [([2, 0, 16], 1), ([2, 3, 0], 2)] {
        let output = Stored::under(client, &lengths, Scheme::NVFP4, dense, &vec![1e30; count])?;
        quantize(
            client,
            &TensorView::empty(client, F32, &lengths)?,
            &output.tensor,
        )?;
        let found = output.read()?.tensor_scales;
        ensure!(found == vec![1.0; count], "{found:?} for {lengths:?}");
    }
    Ok(Outcome::Passed)
}

fn nan_and_infinity_never_come_back_finite_from_four_bit_or_int8_codes(
    client: &Client,
) -> Result<Outcome> {
    let (lengths, place) = ([3, 256], 256 + 77);
    type Call = fn(&Client, &TensorView, &QuantizedTensor) -> Result<(), wavetile::Error>;
    each_scheme(client, |scheme, _| {
        // `quantize_blocks` keeps the supplied, finite tensor scale, so a NaN or infinity ruins only
        // one block.
        let calls: [(Call, _); 2] = [
            (quantize, !scheme.has_tensor_scale()),
            (quantize_blocks, true),
        ];
        for (call, spares_other_rows) in calls {
            for poison in [f32::NAN, -f32::NAN, f32::INFINITY, f32::NEG_INFINITY] {
                let mut values = vec![1.0; 3 * 256];
                values[place] = poison;
                let source = Tensor::of(client, dense(Bf16, &lengths), &values)?;
                let output = Stored::under(client, &lengths, scheme, dense, &[1.0])?;
                let restored = TensorView::empty(client, F32, &lengths)?;
                call(client, &source.view, &output.tensor)?;
                dequantize(client, &output.tensor, &restored)?;
                let found = restored.to_vec::<f32>(client)?;
                ensure!(
                    !found[place].is_finite(),
                    "{poison} came back as {}",
                    found[place]
                );
                let is_near = |x: &f32| (x - 1.0).abs() < 0.1;
                let is_spared = found[..256].iter().chain(&found[512..]).all(is_near);
                ensure!(
                    is_spared || !spares_other_rows,
                    "{poison} reached another row"
                );
            }
        }
        Ok(())
    })
}
