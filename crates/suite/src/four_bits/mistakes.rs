//! Likely mistakes with four-bit tensors. Each must be an error that names its cause.

use anyhow::{Result, ensure};
use cubecl::prelude::*;
use wavetile::{
    Axis, Descriptor, EpilogueSpec, Error,
    Format::{self, Bf16, E2m1, E4m3, E4m3Fnuz, E8m0, F16, F32, I4, I8, U4, U8},
    LdsLayout, Origin, Output, Overflow, Plan, Product, Swizzle, TensorView, Tile, launch,
    quant::{
        Block, QuantizedTensor, QuantizedView, Recipe, Scales, Scheme, TensorDivisor,
        TensorMultiplier,
    },
};
use wavetile_kernels::{
    Attention, Extras, Gemm, amax_to_tensor_scale, convert, dequantize, quantize, quantize_with,
    reencode_fnuz,
};

use crate::{Case, Outcome, case::case, windows::harness::refused};

pub(super) fn cases() -> Vec<Case> {
    vec![
        case!(a_four_bit_scheme_is_checked_when_it_is_made),
        case!(a_four_bit_tensor_is_checked_when_it_is_made),
        case!(the_ready_calls_refuse_four_bit_tensors_that_they_cannot_take),
        case!(a_kernel_that_misuses_a_four_bit_view_is_refused),
    ]
}

/// Fails, and lists every result that is not an error with the expected cause.
fn all_refused<T>(
    results: impl IntoIterator<Item = (Result<T, Error>, &'static str)>,
) -> Result<Outcome> {
    let numbered = results.into_iter().enumerate();
    let wrong = Vec::from_iter(numbered.filter_map(|(number, (result, cause))| {
        Some(format!(
            "mistake {number}: {}",
            refused(result, cause).err()?
        ))
    }));
    ensure!(wrong.is_empty(), "{}", wrong.join("\n"));
    Ok(Outcome::Passed)
}

fn groups(format: Format) -> Result<Scheme, Error> {
    Scheme::usual(format, Block::Of(1, 32))
}

fn a_four_bit_scheme_is_checked_when_it_is_made(_: &Client) -> Result<Outcome> {
    let new = |format, recipe| Scheme::new(format, Block::NV, recipe);
    all_refused([
        (new(E4m3, Recipe::NV), "NVFP4 has e2m1 codes"),
        (new(I4, Recipe::NV_MODELOPT), "NVFP4 has e2m1 codes"),
        (
            new(E2m1, Recipe::NV.with_bound(4.0)),
            "NVFP4 has e2m1 codes",
        ),
        (
            new(E2m1, Recipe::NV.with_power_of_two()),
            "`with_power_of_two`",
        ),
        (new(E2m1, Recipe::INTEGER), "is for integer codes"),
        (new(U4, Recipe::DEFAULT), "`Recipe::INTEGER`"),
        (new(I4, Recipe::INTEGER.with_bound(8.0)), "from 4 to 7"),
        (
            new(I4, Recipe::INTEGER.with_power_of_two()),
            "`with_power_of_two`",
        ),
        (Scheme::usual(Format::I32, Block::Row), "4 or 8 bits"),
        (Scheme::named(E2m1, Block::NV, "mx-even"), "modelopt"),
        (Scheme::MXFP4.with_zero_points(), "need integer codes"),
        (
            Scheme::NVFP4.with_scale_format(F16),
            "only `Recipe::INTEGER`",
        ),
        (groups(I4)?.with_scale_format(E4m3), "f32, f16 or bf16"),
    ])
}

fn a_four_bit_tensor_is_checked_when_it_is_made(client: &Client) -> Result<Outcome> {
    let empty = |format, lengths: &[usize]| TensorView::empty(client, format, lengths);
    let bytes = empty(U8, &[3])?;
    let nibbles = |length| bytes.reinterpreted(I4, Descriptor::dense(&[length])?);
    refused(nibbles(7), "needs 4 bytes, but its buffer has 3")?;
    refused(nibbles(6)?.to_vec::<u8>(client), "not u8")?;
    refused(bytes.with_format(E2m1), "call `reinterpreted`")?;
    let torn = LdsLayout::plain(U4, [64, 64])?.swizzled(Swizzle::xor(5, 0, 3)?);
    refused(torn, "torn apart")?;

    let (codes, scales, one) = (
        empty(E2m1, &[4, 64])?,
        empty(E4m3, &[4, 4])?,
        empty(F32, &[1])?,
    );
    let divided = |scale: &TensorView, scheme| {
        QuantizedTensor::with_tensor_scale(&codes, &scales, TensorDivisor(scale.clone()), scheme)
    };
    let multiplier = TensorMultiplier(one.clone());
    let (integers, steps) = (empty(I4, &[4, 64])?, empty(F32, &[4, 2])?);
    let shifted = |zeros: TensorView, scheme| {
        QuantizedTensor::with_zero_points(&integers, &steps, &zeros, scheme)
    };
    let (plain, asymmetric) = (groups(I4)?, groups(I4)?.with_zero_points()?);
    let new = QuantizedTensor::new;
    all_refused([
        (
            new(&codes, &scales, Scheme::NVFP4),
            "`QuantizedTensor::with_tensor_scale`",
        ),
        (
            divided(&one, Scheme::NVFP4_MODELOPT),
            "`TensorDivisor` goes with `Recipe::NV`",
        ),
        (
            QuantizedTensor::with_tensor_scale(&codes, &scales, multiplier, Scheme::NVFP4),
            "`TensorMultiplier` goes with `Recipe::NV_MODELOPT`",
        ),
        (
            divided(&one, Scheme::MXFP4.with_block(Block::NV)?),
            "`TensorDivisor` goes with",
        ),
        (
            divided(&empty(Bf16, &[1])?, Scheme::NVFP4),
            "format bf16, but needs f32",
        ),
        (
            divided(&empty(F32, &[4, 1])?, Scheme::NVFP4),
            "[4, 1], but needs [1]",
        ),
        (
            new(&empty(U8, &[4, 32])?, &empty(E8m0, &[4, 2])?, Scheme::MXFP4),
            "needs e2m1",
        ),
        (
            new(&codes, &empty(U8, &[4, 2])?, Scheme::MXFP4),
            "scales has the format u8",
        ),
        (
            new(&integers, &steps, asymmetric),
            "`QuantizedTensor::with_zero_points`",
        ),
        (
            new(&empty(U4, &[4, 64])?, &steps, groups(U4)?),
            "`QuantizedTensor::with_zero_points`",
        ),
        (
            shifted(empty(I4, &[4, 2])?, plain),
            "`Scheme::with_zero_points`",
        ),
        (
            shifted(empty(I8, &[4, 2])?, asymmetric),
            "format i8, but needs i4",
        ),
        (
            shifted(empty(I4, &[2, 4])?, asymmetric),
            "[2, 4], but needs [4, 2]",
        ),
    ])
}

fn the_ready_calls_refuse_four_bit_tensors_that_they_cannot_take(
    client: &Client,
) -> Result<Outcome> {
    let empty = |format, lengths: &[usize]| TensorView::empty(client, format, lengths);
    let square = |format| empty(format, &[64, 64]);
    let quantized = |scheme| QuantizedTensor::empty(client, scheme, &[64, 64]);
    let (wide, narrow) = (square(Bf16)?, square(E2m1)?);
    let (mx, nv, unsigned) = (
        quantized(Scheme::MXFP4)?,
        quantized(Scheme::NVFP4)?,
        quantized(groups(U4)?)?,
    );
    let inverses = |output: &QuantizedTensor| {
        let inverses = empty(F32, &Vec::from_iter(output.scales().descriptor().lengths()))?;
        let extras = Extras {
            inverse_scales: Some(&inverses),
            ..Extras::default()
        };
        quantize_with(client, &wide, output, extras)
    };
    let halves = QuantizedTensor::new(&square(I4)?, &empty(F16, &[64, 2])?, groups(I4)?)?;
    let aliased = QuantizedTensor::with_zero_points(
        unsigned.codes(),
        unsigned.scales(),
        &unsigned
            .codes()
            .slice(1, 63..64)?
            .with_descriptor(Descriptor::dense(&[64, 2])?)?,
        groups(U4)?,
    )?;
    let long = |scheme| {
        let output = QuantizedTensor::empty(client, scheme, &[2, 70_001])?;
        quantize(client, &empty(Bf16, &[2, 70_001])?, &output)
    };
    let row = empty(U4, &[64])?;
    let fnuz = quantized(Scheme::usual(E4m3Fnuz, Block::MX)?)?;
    let result = EpilogueSpec::new(Output::new(&square(F32)?));
    let gemm =
        |a: &TensorView, b: &TensorView, spec: &EpilogueSpec| Gemm::new(a, b).launch(client, spec);
    let heads = |format| empty(format, &[1, 1, 64, 64]);
    let indices = TensorView::from_slice(client, &[0_i32; 64], &[64])?;
    all_refused([
        (quantize(client, &narrow, &mx), "source has the format e2m1"),
        (
            dequantize(client, &mx, &narrow),
            "destination has the format e2m1",
        ),
        (
            amax_to_tensor_scale(client, &TensorDivisor(wide.clone()).into()),
            "needs f32",
        ),
        (
            quantize(client, &wide, &halves),
            "`Scheme::with_scale_format`",
        ),
        (quantize(client, &wide, &aliased), "overlaps"),
        (inverses(&nv), "leave `inverse_scales` out"),
        (inverses(&unsigned), "leave `inverse_scales` out"),
        (long(Scheme::usual(U8, Block::Row)?), "use smaller blocks"),
        (
            long(Scheme::usual(I8, Block::Row)?.with_scale_format(Bf16)?),
            "needs f32",
        ),
        (reencode_fnuz(client, &mx, &fnuz), "needs e4m3 or e5m2"),
        (
            convert(
                client,
                &row.slice(0, 0..32)?,
                &row.slice(0, 31..63)?,
                Overflow::Saturate,
            ),
            "overlaps",
        ),
        (gemm(&wide, &square(I4)?, &result), "an operand holds i4"),
        (
            gemm(&wide, &wide, &result.clone().bias(Axis::Columns, &row)),
            "the bias has the format u4",
        ),
        (
            gemm(
                &wide,
                &wide,
                &EpilogueSpec::new(Output::scatter_add(&narrow, &indices)),
            ),
            "format e2m1, but needs f32",
        ),
        (
            Attention::new(&heads(Bf16)?, &heads(E2m1)?, &heads(E2m1)?)
                .launch(client, &heads(Bf16)?),
            "keys has the format e2m1",
        ),
    ])
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Mistake {
    AsIndices,

    AtomicSum,
    AtomicMaximum,
    ProductOfCodes,
    /// The kernel quantises a tile with this scheme, and stores it to the output.
    Quantize(Scheme),
    FromAmax,
    PlainScales,
    Inverse,
}

/// `input` and `output` have the same scheme.
#[cube(launch, address_type = "dynamic")]
fn mistaken(
    input: &QuantizedView,
    output: &mut QuantizedView,
    #[comptime] product: Product,
    #[comptime] mistake: Mistake,
) {
    let (origin, held, scheme) = (Origin::at(0, 0), product.accumulators(), output.scheme());
    let (tile, target) = (input.load(held, &origin), output.codes().first_window(held));
    if comptime!(mistake == Mistake::AsIndices) {
        target.store(
            &input
                .codes()
                .indexed(&input.codes().row(0))
                .first_window(held)
                .load(),
        );
    } else if comptime!(mistake == Mistake::AtomicSum) {
        target.store_add(&tile);
    } else if comptime!(mistake == Mistake::AtomicMaximum) {
        target.store_max(&tile);
    } else if comptime!(mistake == Mistake::ProductOfCodes) {
        let (a, b) = (
            input.codes().first_window(product.a()),
            input.codes().first_window(product.b()),
        );
        let mut sums = Tile::splat(held, 0.0);
        sums.multiply_accumulate(&a.load(), &b.load(), product);
        target.store(&sums);
    } else if comptime!(mistake == Mistake::FromAmax) {
        Scales::from_amax(&tile.amax(comptime!(scheme.block())), scheme).store(output, &origin);
    } else if comptime!(mistake == Mistake::PlainScales) {
        let scales = Scales::load(&input.scales(), held, &origin, comptime!(scheme.block()));
        target.store(&tile.quantize_with(&scales, scheme));
    } else if comptime!(mistake == Mistake::Inverse) {
        target.store(&tile.quantize_by(&input.load_scales(held, &origin).inverse(), scheme));
    } else {
        let quantized = tile.quantize(comptime!(match mistake {
            Mistake::Quantize(other) => other,
            _ => scheme,
        }));
        target.store(&quantized.codes());
        quantized.scales().store(output, &origin);
    }
}

fn a_kernel_that_misuses_a_four_bit_view_is_refused(client: &Client) -> Result<Outcome> {
    let (signed, unsigned, nv) = (groups(I4)?, groups(U4)?, Scheme::NVFP4);
    let run = |scheme, mistake| {
        let mut plan = Plan::new(client, [32, 32], 1)?;
        let product = Product::with_shape(&plan, [32, 32, 32], [1, 1], [F16; 2])?;
        let tensor = || QuantizedTensor::empty(client, scheme, &[32, 32]);
        let (input, output) = (
            plan.quantized_input(&tensor()?)?,
            plan.quantized_output(&tensor()?)?,
        );
        plan.grid([1, 1])?;
        launch!(plan, mistaken(input, output, product, mistake))
    };
    let (own_scheme, own_view) = ("own `scheme()`", "tensor's `QuantizedView`");
    let rows = [
        (signed, Mistake::AsIndices, "indices cannot be i4"),
        (signed, Mistake::AtomicSum, "this one holds i4"),
        (Scheme::MXFP4, Mistake::AtomicMaximum, "this one holds e2m1"),
        (signed, Mistake::ProductOfCodes, "an operand holds i4"),
        (nv, Mistake::Quantize(nv), own_view),
        (
            nv,
            Mistake::Quantize(Scheme::MXFP4.with_block(Block::NV)?),
            own_scheme,
        ),
        (
            signed.with_zero_points()?,
            Mistake::Quantize(signed),
            own_scheme,
        ),
        (
            signed,
            Mistake::Quantize(signed.with_scale_format(Bf16)?),
            own_scheme,
        ),
        (
            signed,
            Mistake::Quantize(unsigned),
            "to u4 are stored in a view of i4",
        ),
        (
            Scheme::MXFP4,
            Mistake::Quantize(signed),
            "to i4 are stored in a view of e2m1",
        ),
        (nv, Mistake::FromAmax, own_view),
        (unsigned, Mistake::FromAmax, own_view),
        (unsigned, Mistake::PlainScales, own_view),
        (nv, Mistake::PlainScales, own_view),
        (unsigned, Mistake::Inverse, "call `quantize_with`"),
    ];
    all_refused(rows.map(|(scheme, mistake, cause)| (run(scheme, mistake), cause)))
}
