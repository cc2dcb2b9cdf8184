//! Padded, embedded and unevenly merged views, in windows and in the ready kernels.

use anyhow::{Context, Result, ensure};
use cubecl::prelude::*;
use wavetile::{
    Axis, Distribution, EpilogueSpec, Extent, Format, Grid, LdsLayout, Output, Overflow, Plan,
    Reduction, Target, TensorView, View,
    half::f16,
    isa::{Operation, await_copies, commit_copies},
    launch,
    quant::{Block, QuantizedTensor, Recipe, Scheme},
};
use wavetile_kernels::{Gemm, convert, quantize};

use super::harness::{Setup, UNWRITTEN, counted, expect, refused, result, run, unwritten};
use crate::{Case, Outcome, case::case, device::integer_tolerance};

pub(super) fn cases() -> Vec<Case> {
    vec![
        case!(quick padding_loads_zeros_and_stores_nothing),
        case!(padding_counts_in_a_reduction),
        case!(padding_beyond_four_gibibytes_does_not_wrap_into_the_data),
        case!(convert_reads_and_writes_padded_views),
        case!(a_padded_view_is_quantised_like_its_dense_copy),
    ]
}

pub(super) fn instruction_cases() -> Vec<Case> {
    vec![
        case!(an_uneven_merge_is_copied_to_lds_in_whole_vectors),
        case!(the_gemm_takes_an_image_as_the_matrix_of_a_convolution),
    ]
}

type Transform = fn(&TensorView) -> Result<TensorView, wavetile::Error>;

/// Views of a tensor of 6 x 8 x 12. No view maps two indices to the same element.
const TRANSFORMS: [Transform; 9] = [
    |it| it.pad(0, 1, 1)?.pad(1, 2, 1)?.pad(2, 1, 2),
    |it| it.pad(2, 4, 8),
    |it| it.slice(2, 0..10)?.pad(2, 4, 2),
    // These rows are misaligned.
    |it| it.merge(1)?.slice(1, 1..90)?.pad(0, 3, 2),
    |it| it.pad(1, 1, 1)?.merge(1),
    |it| it.pad(2, 4, 4)?.merge(1)?.transpose(),
    |it| it.pad(1, 3, 3)?.slice(1, 5..13)?.embed(1, &[2, 2], &[5, 2]),
    |it| {
        it.slice(2, 0..6)?
            .split(2, Extent::Static(6))?
            .merge(1)?
            .merge(1)
    },
    |it| it.pad(1, 1, 0)?.slice(1, 0..1),
];

/// The elements of a view of a tensor that holds 1, 2, 3 and so on. This relies on `places`, which
/// the descriptor tests check.
fn elements(view: &TensorView) -> Vec<f32> {
    let places = view.descriptor().places();
    places
        .map(|place| place.map_or(0.0, |offset| (offset + 1) as f32))
        .collect()
}

/// Checks that `copy` reads and writes each of `transforms`.
fn check_copies(
    client: &Client,
    transforms: &[Transform],
    copy: impl Fn(&TensorView, &TensorView) -> Result<()>,
) -> Result<()> {
    for transform in transforms {
        let source = transform(&counted(client, &[6, 8, 12])?)?;
        let lengths: Vec<_> = source.descriptor().lengths().collect();
        let dense = unwritten(client, &lengths)?;
        copy(&source, &dense)?;
        expect(&dense.to_vec(client)?, &elements(&source)).with_context(|| format!("{source}"))?;
        expect(&source.to_vec(client)?, &elements(&source))?;

        let whole = unwritten(client, &[6, 8, 12])?;
        copy(&counted(client, &lengths)?, &transform(&whole)?)?;
        let mut expected = vec![UNWRITTEN; 6 * 8 * 12];
        for (number, place) in (1..).zip(source.descriptor().places()) {
            if let Some(offset) = place {
                expected[offset] = number as f32;
            }
        }
        expect(&whole.to_vec(client)?, &expected).with_context(|| format!("to {source}"))?;
    }
    Ok(())
}

#[cube(launch, address_type = "dynamic")]
fn copy_tiles(input: &View, output: &mut View, grid: &Grid, #[comptime] held: Distribution) {
    let origin = grid.origin();
    output
        .window(held, &origin)
        .store(&input.window(held, &origin).load());
}

fn padding_loads_zeros_and_stores_nothing(client: &Client) -> Result<Outcome> {
    check_copies(client, &TRANSFORMS, |from, to| {
        let mut plan = Plan::new(client, [32, 32], 2)?;
        let held = match [from, to].iter().any(|it| it.runs_along() == Axis::Rows) {
            true => plan.raked(4)?.transposed(),
            false => plan.raked(4)?,
        };
        let (input, output) = (plan.input(from)?, plan.output(to)?);
        let grid = plan.grid(from.descriptor().lengths())?;
        Ok(launch!(plan, copy_tiles(input, output, grid, held))?)
    })?;
    Ok(Outcome::Passed)
}

fn convert_reads_and_writes_padded_views(client: &Client) -> Result<Outcome> {
    let transforms = [TRANSFORMS[0], TRANSFORMS[4], TRANSFORMS[8]];
    check_copies(client, &transforms, |from, to| {
        Ok(convert(client, from, to, Overflow::Saturate)?)
    })?;
    Ok(Outcome::Passed)
}

fn a_padded_view_is_quantised_like_its_dense_copy(client: &Client) -> Result<Outcome> {
    let blocks = [Block::Row, Block::Of(4, 4), Block::Column, Block::Tensor];
    for (block, transform) in blocks
        .into_iter()
        .zip([0, 4, 5, 1].map(|it| TRANSFORMS[it]))
    {
        let padded = transform(&counted(client, &[6, 8, 12])?)?;
        let lengths: Vec<_> = padded.descriptor().lengths().collect();
        let dense = TensorView::from_slice(client, &elements(&padded), &lengths)?;
        let scheme = Scheme::new(Format::E4m3, block, Recipe::DEFAULT)?;
        let quantised = |source| -> Result<Vec<f32>> {
            let output = QuantizedTensor::empty(client, scheme, &lengths)?;
            quantize(client, source, &output)?;
            Ok([
                output.codes().to_vec(client)?,
                output.scales().to_vec(client)?,
            ]
            .concat())
        };
        expect(&quantised(&padded)?, &quantised(&dense)?).with_context(|| format!("{block}"))?;
    }
    let scheme = Scheme::new(Format::E4m3, Block::Row, Recipe::DEFAULT)?;
    let codes = TensorView::empty(client, Format::E4m3, &[3, 8])?;
    let scales = counted(client, &[2, 1])?.pad(0, 1, 0)?;
    refused(
        QuantizedTensor::new(&codes, &scales, scheme),
        "every block needs a scale",
    )?;
    Ok(Outcome::Passed)
}

#[cube(launch, address_type = "dynamic")]
fn row_minima(input: &View, output: &mut View, grid: &Grid, #[comptime] held: Distribution) {
    let tile = input.window(held, &grid.origin()).load();
    output
        .window(comptime!(held.reduced(Axis::Columns)), &grid.origin())
        .store(&tile.reduce(Axis::Columns, Reduction::Min));
}

fn padding_counts_in_a_reduction(client: &Client) -> Result<Outcome> {
    let matrix = counted(client, &[2, 5])?;
    for (input, minima) in [(matrix.pad(1, 0, 1)?, [0.0, 0.0]), (matrix, [1.0, 6.0])] {
        let setup = Setup::new(client, [8, 32], &input, &[2, 1])?;
        expect(&result(client, run!(setup, row_minima()))?, &minima)?;
    }
    Ok(Outcome::Passed)
}

fn padding_beyond_four_gibibytes_does_not_wrap_into_the_data(client: &Client) -> Result<Outcome> {
    // Rows 1 and 2 lie 4 and 8 GiB after row 0.
    let padded = counted(client, &[32])?.pad(0, 0, 1 << 31)?;
    let input = padded.embed(0, &[3, 32], &[1 << 30, 1])?;
    let setup = Setup::new(client, [8, 32], &input, &[3, 32])?;
    let expected: Vec<_> = (1..=96)
        .map(|n| if n <= 32 { n as f32 } else { 0.0 })
        .collect();
    expect(&result(client, run!(setup, copy_tiles()))?, &expected)?;
    Ok(Outcome::Passed)
}

/// Without `finish`, the data arrives only if the copy is asynchronous, which needs 16-byte accesses.
#[cube(launch, address_type = "dynamic")]
fn copy_through_lds(
    input: &View,
    output: &mut View,
    lds: &mut View,
    #[comptime] finishes: bool,
    #[comptime] held: Distribution,
) {
    let staged = lds.first_window(held);
    let copy = input.first_window(held).start_copy(&staged);
    if finishes {
        copy.finish();
    }
    commit_copies();
    await_copies(0usize);
    sync_cube();
    output.first_window(held).store(&staged.load());
}

fn an_uneven_merge_is_copied_to_lds_in_whole_vectors(client: &Client) -> Result<Outcome> {
    let arch = Target::of(client)?.instruction_set();
    let finishes = !arch.is_some_and(|arch| Operation::StartCopy { cached: false }.exists_on(arch));
    let (slots, depth) = (50, 96);
    let byte = |n: usize| (n % 251) as u8;
    let bytes: Vec<_> = (0..slots * depth).map(byte).collect();
    for inner in [Extent::Static(16), Extent::Runtime(16), Extent::Static(48)] {
        let (cache, length) = (
            TensorView::from_slice(client, &bytes, &[bytes.len()])?,
            inner.get(),
        );
        let cache = cache.split(0, inner)?.split(0, slots)?;
        let input = cache.permute(&[1, 0, 2])?.merge(1)?;
        let output = TensorView::empty(client, Format::U8, &[slots, depth])?;
        let mut plan = Plan::new(client, [64, 128], 2)?;
        let views = (plan.input(&input)?, plan.output(&output)?);
        let lds = plan.lds(&LdsLayout::plain(Format::U8, [64, 128])?)?;
        plan.grid([slots, depth])?;
        // A lane's 32 bytes lie in two separate places in the KV cache, but are contiguous in LDS.
        let held = plan.raked(32)?;
        launch!(
            plan,
            copy_through_lds(views.0, views.1, lds, finishes, held)
        )?;
        let element = |n: usize| {
            let (slot, d) = (n / depth, n % depth);
            byte((d / length * slots + slot) * length + d % length)
        };
        let found = output.to_vec::<u8>(client)?;
        ensure!(
            found.into_iter().eq((0..slots * depth).map(element)),
            "{input} is copied wrongly"
        );
    }
    Ok(Outcome::Passed)
}

fn the_gemm_takes_an_image_as_the_matrix_of_a_convolution(client: &Client) -> Result<Outcome> {
    let ([n, h, w, c], [ho, wo], filters) = ([2, 7, 6, 8], [4, 3], 5);
    let value = |index: usize| (index * 7 % 11) as f32 - 5.0;
    let tensor = |lengths: &[usize]| {
        let values = (0..lengths.iter().product()).map(|index| f16::from_f32(value(index)));
        TensorView::from_slice(client, &values.collect::<Vec<_>>(), lengths)
    };
    // The filter is 3 x 3, with a stride, a dilation and a padding of 2.
    let padded = tensor(&[n, h, w, c])?.pad(1, 2, 2)?.pad(2, 2, 2)?;
    let patches = padded
        .embed(2, &[wo, 3], &[2, 2])?
        .embed(1, &[ho, 3], &[2, 2])?;
    let patches = patches.permute(&[0, 1, 3, 2, 4, 5])?;
    let a = patches.merge(0)?.merge(0)?.merge(1)?.merge(1)?;
    let output = unwritten(client, &[n * ho * wo, filters])?;
    Gemm::new(&a, &tensor(&[filters, 9 * c])?.transpose()?)
        .launch(client, &EpilogueSpec::new(Output::new(&output)))?;

    for (at, found) in output.to_vec::<f32>(client)?.into_iter().enumerate() {
        let (pixel, filter) = (at / filters, at % filters);
        let term = |k: usize| {
            let y = (2 * (pixel / wo % ho + k / c / 3))
                .checked_sub(2)
                .filter(|&y| y < h)?;
            let x = (2 * (pixel % wo + k / c % 3))
                .checked_sub(2)
                .filter(|&x| x < w)?;
            let input = value(((pixel / (ho * wo) * h + y) * w + x) * c + k % c);
            Some(input * value(filter * 9 * c + k))
        };
        let expected: f32 = (0..9 * c).filter_map(term).sum();
        let error = f64::from(found - expected).abs();
        ensure!(
            error <= integer_tolerance(client),
            "value {at} is {found}, not {expected}"
        );
    }
    Ok(Outcome::Passed)
}
