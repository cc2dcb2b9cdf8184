//! The epilogue alone, on accumulators that a user's kernel loads from memory.

use anyhow::{Context, Result, ensure};
use cubecl::prelude::*;
use wavetile::{
    Activation, Axis, Distribution, Epilogue, EpilogueSpec, Format,
    Format::{Bf16, E4m3, E5m2Fnuz, E8m0, F16, F32},
    Grid, Lds, Output, Overflow, Plan, Product, View, launch,
    quant::{Block, QuantizedTensor, Recipe, Scheme},
};

use super::tensor::{
    Bounded, DENSE,
    Order::{Columns, Rows},
    Tensor, integer, positive, signed,
};
use crate::{Case, Outcome, case::case, reference, windows::harness::refused};

pub(super) fn cases() -> Vec<Case> {
    vec![
        case!(epilogue_with_beta_0_ignores_a_c_of_nan_on_full_and_edge_tiles),
        case!(epilogue_computes_every_term_in_place_and_in_batches),
        case!(epilogue_activations_match_f64_and_keep_nan),
        case!(epilogue_stores_all_seven_formats_in_passes_through_short_lds),
        case!(epilogue_quantises_both_orientations_bit_for_bit),
        case!(epilogue_takes_amax_inside_the_tensor_and_before_a_supplied_scale),
        case!(epilogue_says_how_much_lds_it_needs),
    ]
}

#[cube]
fn own(d: f32, #[comptime] squares: bool) -> f32 {
    if squares { d * d } else { d }
}

#[cube(launch, address_type = "dynamic")]
fn finish(
    accumulators: &View,
    lds: &Lds,
    epilogue: &mut Epilogue,
    grid: &Grid,
    #[comptime] held: Distribution,
    #[comptime] squares: bool,
) {
    let origin = grid.origin();
    epilogue.store_with(
        &accumulators.window(held, &origin).load(),
        &origin,
        lds,
        |d| own(d, squares),
    );
}

#[derive(Clone, Copy)]
pub(crate) struct Kernel {
    pub tile: [usize; 2],
    pub lds: usize,
    pub squares: bool,
}

const KERNEL: Kernel = Kernel {
    tile: [32, 32],
    lds: 4096,
    squares: false,
};

impl Kernel {
    /// Launches four waves that use the device's own accumulator layout.
    pub fn launch(self, client: &Client, accumulators: &Tensor, spec: &EpilogueSpec) -> Result<()> {
        let mut plan = Plan::new(client, self.tile, 4)?;
        let held = Product::new(&plan, [2, 2], [F16; 2])?.accumulators();
        let (input, lds, grid) = (
            plan.input(&accumulators.view)?,
            plan.lds_block(self.lds)?,
            plan.grid(spec.lengths()?)?,
        );
        let epilogue = plan.epilogue(spec)?;
        Ok(launch!(
            plan,
            finish(input, lds, epilogue, grid, held, self.squares)
        )?)
    }
}

fn rounded(values: impl IntoIterator<Item = f32>, format: Format) -> Vec<f64> {
    let bytes = reference::encode(
        &values.into_iter().collect::<Vec<_>>(),
        format,
        Overflow::Saturate,
    );
    reference::decode(&bytes, format)
        .into_iter()
        .map(f64::from)
        .collect()
}

fn epilogue_with_beta_0_ignores_a_c_of_nan_on_full_and_edge_tiles(
    client: &Client,
) -> Result<Outcome> {
    for side in [2, 32] {
        let repeated =
            |square: [f32; 4]| (0..side * side).map(move |i| square[i / side % 2 * 2 + i % 2]);
        let accumulators = Tensor::new(
            client,
            F32,
            &[side; 2],
            DENSE,
            &repeated([1.0, 2.0, 3.0, 4.0]).collect::<Vec<_>>(),
        )?;
        let c = Tensor::drawn(client, F32, &[side; 2], DENSE, |_| f32::NAN)?;
        KERNEL.launch(
            client,
            &accumulators,
            &EpilogueSpec::new(Output::new(&c.view))
                .alpha(2.0)
                .beta(0.0, &c.view),
        )?;
        c.expect(client, &rounded(repeated([2.0, 4.0, 6.0, 8.0]), F32))?;
    }
    Ok(Outcome::Passed)
}

fn epilogue_computes_every_term_in_place_and_in_batches(client: &Client) -> Result<Outcome> {
    let lengths @ [batch, m, n] = [2, 37, 43];
    let accumulators = Tensor::drawn(client, F32, &lengths, DENSE, signed)?;
    let c = Tensor::drawn(client, F16, &lengths, Rows(1), signed)?;
    let row_scales = Tensor::drawn(client, F32, &[batch, m, 1], DENSE, positive)?;
    let column_scales = Tensor::drawn(client, F32, &[n], DENSE, positive)?;
    let row_bias = Tensor::drawn(client, Bf16, &[m], DENSE, signed)?;
    let one_bias = Tensor::new(client, F16, &[1], DENSE, &[0.25])?;
    let spec = EpilogueSpec::new(Output::new(&c.view))
        .alpha(1.5)
        .scales(Axis::Rows, &row_scales.view)
        .scales(Axis::Columns, &column_scales.view)
        .beta(-0.75, &c.view)
        .bias(Axis::Rows, &row_bias.view)
        .bias(Axis::Columns, &one_bias.view);
    Kernel {
        lds: 1024,
        ..KERNEL
    }
    .launch(client, &accumulators, &spec)?;
    let z = |i: usize| {
        let scaled =
            1.5 * row_scales.values[i / n] * column_scales.values[i % n] * accumulators.values[i];
        Bounded::sum([
            scaled,
            -0.75 * c.values[i],
            row_bias.values[i / n % m],
            0.25,
        ])
    };
    c.expect_near(client, &(0..batch * m * n).map(z).collect::<Vec<_>>())?;
    Ok(Outcome::Passed)
}

fn epilogue_activations_match_f64_and_keep_nan(client: &Client) -> Result<Outcome> {
    let mut values: Vec<_> = (-500..500).map(|step| step as f32 / 41.0).collect();
    values.extend([-1e30, -1e4, -100.0, 100.0, 1e4, 1e30, 1e-20, f32::NAN]);
    let accumulators = Tensor::new(client, F32, &[63, 16], DENSE, &values)?;
    for activation in [
        Activation::Relu,
        Activation::Silu,
        Activation::GeluErf,
        Activation::GeluTanh,
    ] {
        let d = Tensor::output(client, F32, &[63, 16], DENSE)?;
        KERNEL.launch(
            client,
            &accumulators,
            &EpilogueSpec::new(Output::new(&d.view)).activation(activation),
        )?;
        let mut found = d.read(client)?;
        ensure!(
            found.pop().is_some_and(f64::is_nan),
            "{activation:?} lost a NaN"
        );
        let exact = accumulators.values[..found.len()]
            .iter()
            .map(|&value| Bounded { value, error: 0.0 });
        let expected: Vec<_> = exact.map(|z| z.activated(activation, false)).collect();
        super::tensor::ensure_within(&found, &expected, |_| 0.0)
            .with_context(|| format!("{activation:?}"))?;
    }
    Ok(Outcome::Passed)
}

fn epilogue_stores_all_seven_formats_in_passes_through_short_lds(
    client: &Client,
) -> Result<Outcome> {
    let lengths = [100, 80];
    let accumulators = Tensor::drawn(client, F32, &lengths, DENSE, |rng| signed(rng) * 30.0)?;
    let orders = [DENSE, Columns(12), Rows(3)].into_iter().cycle();
    let outputs = Format::ALL
        .into_iter()
        .zip(orders)
        .map(|(format, order)| Tensor::output(client, format, &lengths, order));
    let outputs = outputs.collect::<Result<Vec<_>>>()?;
    let first = EpilogueSpec::new(Output::new(&outputs[0].view));
    let spec = outputs[1..]
        .iter()
        .fold(first, |spec, d| spec.also(Output::new(&d.view)));
    Kernel {
        tile: [96, 32],
        lds: 4096,
        squares: true,
    }
    .launch(client, &accumulators, &spec)?;
    for d in outputs {
        let squares = accumulators.values.iter().map(|&x| x as f32 * x as f32);
        d.expect(client, &rounded(squares, d.view.format()))
            .with_context(|| d.view.to_string())?;
    }
    Ok(Outcome::Passed)
}

/// The codes and scales of `rows` in blocks of `length`, where `scale` takes a block's amax.
pub(super) fn quantized(
    values: &[f64],
    columns: usize,
    length: usize,
    format: Format,
    scale: fn(f32) -> f32,
) -> [Vec<f64>; 2] {
    let (mut codes, mut scales) = (Vec::new(), Vec::new());
    for block in values.chunks(columns).flat_map(|row| row.chunks(length)) {
        let scale = scale(
            block
                .iter()
                .fold(0.0, |amax: f32, &x| amax.max(x.abs() as f32)),
        );
        codes.extend(rounded(block.iter().map(|&x| x as f32 / scale), format));
        scales.push(scale.into());
    }
    [codes, scales]
}

fn epilogue_quantises_both_orientations_bit_for_bit(client: &Client) -> Result<Outcome> {
    let [m, n] = [48, 160];
    let accumulators = Tensor::drawn(client, F32, &[m, n], DENSE, |rng| {
        signed(rng) * 2_f32.powi(rng.i32(-6..6))
    })?;
    let plain = [
        Tensor::output(client, E4m3, &[m, n], DENSE)?,
        Tensor::output(client, F32, &[m, 2], Columns(0))?,
    ];
    let turned = [
        Tensor::output(client, E5m2Fnuz, &[n, m], DENSE)?,
        Tensor::output(client, E8m0, &[n, 2], DENSE)?,
    ];
    let spec = EpilogueSpec::new(Output::quantized(&QuantizedTensor::new(
        &plain[0].view,
        &plain[1].view,
        Scheme::new(E4m3, Block::ROW_128, Recipe::DEFAULT)?,
    )?))
    .also(
        Output::quantized(&QuantizedTensor::new(
            &turned[0].view,
            &turned[1].view,
            Scheme::new(E5m2Fnuz, Block::MX, Recipe::MX)?,
        )?)
        .transposed(),
    );
    Kernel {
        tile: [32, 128],
        lds: 8192,
        ..KERNEL
    }
    .launch(client, &accumulators, &spec)?;
    let transposed: Vec<_> = (0..m * n)
        .map(|i| accumulators.values[i % m * n + i / m])
        .collect();
    let expected = [
        quantized(&accumulators.values, n, 128, E4m3, |amax| amax / 448.0),
        quantized(&transposed, m, 32, E5m2Fnuz, |amax| {
            f64::from(amax * (1.0 / 57344.0)).log2().ceil().exp2() as f32
        }),
    ];
    for (tensor, expected) in [plain, turned]
        .iter()
        .flatten()
        .zip(expected.iter().flatten())
    {
        tensor
            .expect(client, expected)
            .with_context(|| tensor.view.to_string())?;
    }
    Ok(Outcome::Passed)
}

fn epilogue_takes_amax_inside_the_tensor_and_before_a_supplied_scale(
    client: &Client,
) -> Result<Outcome> {
    // Beyond the edges the accumulators are 0. If they were not masked, the bias there would be the
    // amax.
    let accumulators = Tensor::drawn(client, F32, &[40, 48], DENSE, |rng| integer(rng) + 100.0)?;
    let one = |value| Tensor::new(client, F32, &[1], DENSE, &[value]);
    let (bias, scale, d) = (
        one(-101.0)?,
        one(0.01)?,
        Tensor::output(client, E4m3, &[40, 48], DENSE)?,
    );
    let output = Output::scaled(&QuantizedTensor::new(
        &d.view,
        &scale.view,
        Scheme::new(E4m3, Block::Tensor, Recipe::DEFAULT)?,
    )?);
    let spec = EpilogueSpec::new(output).bias(Axis::Columns, &bias.view);
    let (fresh, running) = (one(7.0)?, one(7.0)?);
    KERNEL.launch(client, &accumulators, &spec.clone().amax(&fresh.view))?;
    KERNEL.launch(client, &accumulators, &spec.accumulated_amax(&running.view))?;
    fresh.expect(client, &[5.0])?;
    running.expect(client, &[7.0])?;
    d.expect(
        client,
        &rounded(
            accumulators
                .values
                .iter()
                .map(|&x| (x as f32 - 101.0) / 0.01),
            E4m3,
        ),
    )?;
    Ok(Outcome::Passed)
}

fn epilogue_says_how_much_lds_it_needs(client: &Client) -> Result<Outcome> {
    let accumulators = Tensor::drawn(client, F32, &[32, 32], DENSE, integer)?;
    let d = Tensor::output(client, F16, &[32, 32], DENSE)?;
    let spec = EpilogueSpec::new(Output::new(&d.view));
    let launched = Kernel { lds: 16, ..KERNEL }.launch(client, &accumulators, &spec);
    refused(launched, "but 16 are available")?;
    Ok(Outcome::Passed)
}
