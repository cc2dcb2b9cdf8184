//! Combinations of scale blocks and tiles: those that fit, and those that must be refused.

use anyhow::{Context, Result};
use cubecl::prelude::*;
use wavetile::{
    Distribution, Epilogue, EpilogueSpec,
    Format::{Bf16, E4m3, F32},
    Lds, Origin, Output, Plan, View, launch,
    quant::{Block, QuantizedTensor, Recipe, Scheme},
};
use wavetile_kernels::Gemm;

use super::{
    epilogues::quantized,
    tensor::{DENSE, Tensor, expect_quantized, integer, product},
};
use crate::{Case, Outcome, case::case, device::integer_tolerance, windows::harness::refused};

pub(super) fn instruction_cases() -> Vec<Case> {
    vec![case!(gemm_chooses_a_tiling_that_holds_wide_blocks)]
}

pub(super) fn other_cases() -> Vec<Case> {
    vec![
        case!(epilogue_in_parts_takes_only_blocks_that_each_part_holds),
        case!(gemm_divides_by_supplied_scales_of_uneven_blocks_if_a_tile_nests_with_them),
        case!(gemm_and_epilogue_refuse_on_the_host_what_no_kernel_can_do),
    ]
}

/// An fp8 result with its scales.
struct Scaled {
    elements: Tensor,
    scales: Tensor,
    tensor: QuantizedTensor,
}

impl Scaled {
    fn new(client: &Client, lengths: [usize; 2], block: Block) -> Result<Self> {
        let elements = Tensor::output(client, E4m3, &lengths, DENSE)?;
        let scales = Tensor::output(client, F32, &block.scale_lengths(&lengths), DENSE)?;
        let scheme = Scheme::new(E4m3, block, Recipe::DEFAULT)?;
        let tensor = QuantizedTensor::new(&elements.view, &scales.view, scheme)?;
        Ok(Scaled {
            elements,
            scales,
            tensor,
        })
    }

    fn spec(&self, output: fn(&QuantizedTensor) -> Output) -> EpilogueSpec {
        EpilogueSpec::new(output(&self.tensor))
    }

    /// Checks that it holds `values`, quantised in runs of `length` along each row.
    fn expect(&self, client: &Client, values: &[f64], length: usize) -> Result<()> {
        let [_, columns] = self.elements.view.matrix_lengths();
        let [codes, scales] = quantized(values, columns, length, E4m3, |amax| amax / 448.0);
        self.scales.expect(client, &scales)?;
        self.elements.expect(client, &codes)
    }
}

fn gemm_chooses_a_tiling_that_holds_wide_blocks(client: &Client) -> Result<Outcome> {
    for (n, block) in [(64, Block::Row), (256, Block::Of(1, 256))] {
        let a = Tensor::drawn(client, Bf16, &[16, 16], DENSE, integer)?;
        let b = Tensor::drawn(client, Bf16, &[16, n], DENSE, integer)?;
        let d = Scaled::new(client, [16, n], block)?;
        Gemm::new(&a.view, &b.view).launch(client, &d.spec(Output::quantized))?;
        let sums = product(&a.values, &b.values, 1, [16, n, 16]);
        if integer_tolerance(client) == 0.0 {
            let sums: Vec<_> = sums.iter().map(|sum| sum.value).collect();
            d.expect(client, &sums, n).context(block)?;
        } else {
            expect_quantized(client, &d.elements, &d.scales, n, &sums).context(block)?;
        }
    }
    // This tile's operands would fill 64 KiB of LDS, and leave none for the amax reduction. Without
    // matrix instructions, the GEMM takes shorter steps of K, which fit.
    let target = wavetile::Target::of(client)?;
    let instruction = wavetile::Product::instruction_for(&target, [Bf16; 2]);
    if target.lds_limit <= 65536 && instruction.arch.is_some() {
        let a = Tensor::drawn(client, Bf16, &[256, 256], DENSE, integer)?;
        let d = Scaled::new(client, [256, 256], Block::Of(256, 256))?;
        let launched = Gemm::new(&a.view, &a.view).launch(client, &d.spec(Output::quantized));
        anyhow::ensure!(
            launched.is_err_and(|error| error.to_string().contains("use smaller blocks"))
        );
    }
    Ok(Outcome::Passed)
}

#[cube(launch, address_type = "dynamic")]
fn in_halves(sums: &View, epilogue: &mut Epilogue, lds: &Lds, #[comptime] held: Distribution) {
    #[unroll]
    for half in 0..2usize {
        let origin = Origin::at(0, half * 64);
        epilogue.store(&sums.window(held, &origin).load(), &origin, lds);
    }
}

fn epilogue_in_parts_takes_only_blocks_that_each_part_holds(client: &Client) -> Result<Outcome> {
    let sums = Tensor::drawn(client, F32, &[16, 128], DENSE, integer)?;
    let stored = |block| {
        let d = Scaled::new(client, [16, 128], block)?;
        let mut plan = Plan::new(client, [16, 128], 1)?;
        let (input, lds) = (plan.input(&sums.view)?, plan.lds_block(8192)?);
        let held = Distribution::raked(plan.workgroup(), [16, 64], 16)?;
        let epilogue = plan.epilogue(&d.spec(Output::quantized))?;
        plan.grid([16, 128])?;
        launch!(plan, in_halves(input, epilogue, lds, held))?;
        anyhow::Ok(d)
    };
    stored(Block::MX)?.expect(client, &sums.values, 32)?;
    for block in [Block::Row, Block::Tensor, Block::ROW_128] {
        let launched = stored(block);
        refused(launched, "a part of [16, 64] of a tile of [16, 128]").context(block)?;
    }
    Ok(Outcome::Passed)
}

/// Hopper has tiles that are 96 wide.
fn gemm_divides_by_supplied_scales_of_uneven_blocks_if_a_tile_nests_with_them(
    client: &Client,
) -> Result<Outcome> {
    let [m, n, k] = [16, 144, 16];
    let a = Tensor::drawn(client, Bf16, &[m, k], DENSE, integer)?;
    let b = Tensor::drawn(client, Bf16, &[k, n], DENSE, integer)?;
    let scales = Tensor::drawn(client, F32, &[m, n / 48], DENSE, |rng| {
        (1 << rng.u8(..6)) as f32
    })?;
    let d = Tensor::output(client, E4m3, &[m, n], DENSE)?;
    let scheme = Scheme::new(E4m3, Block::Of(1, 48), Recipe::DEFAULT)?;
    let output = Output::scaled(&QuantizedTensor::new(&d.view, &scales.view, scheme)?);
    let launched = Gemm::new(&a.view, &b.view).launch(client, &EpilogueSpec::new(output));
    if launched.is_err() {
        refused(launched, "call `quantize`")?;
        return Ok(Outcome::Passed);
    }
    let mut expected = product(&a.values, &b.values, 1, [m, n, k]);
    for (index, sum) in expected.iter_mut().enumerate() {
        sum.value /= scales.values[index / 48];
    }
    d.expect_near(client, &expected)?;
    Ok(Outcome::Passed)
}

fn gemm_and_epilogue_refuse_on_the_host_what_no_kernel_can_do(client: &Client) -> Result<Outcome> {
    let plan = || Plan::new(client, [32, 64], 1);
    let uneven = Scaled::new(client, [16, 96], Block::Of(1, 48))?;
    let supplied = uneven.spec(Output::scaled);
    refused(plan()?.epilogue(&supplied), "does not nest")?;
    let plain = EpilogueSpec::new(Output::new(&uneven.elements.view));
    refused(
        plan()?.overlapping([8, 0])?.epilogue(&plain),
        "cannot overlap",
    )?;
    let amax = wavetile::TensorView::dense(
        &client.create_from_slice(&[0; 16]).offset_start(2),
        F32,
        &[1],
    )?;
    refused(plan()?.epilogue(&plain.amax(&amax)), "multiple of 4 bytes")?;

    let long_rows = Scaled::new(client, [16, 4096], Block::Row)?.spec(Output::quantized);
    for (n, spec) in [
        (
            272,
            Scaled::new(client, [16, 272], Block::Of(1, 136))?.spec(Output::scaled),
        ),
        (96, uneven.spec(Output::quantized)),
        (4096, long_rows),
    ] {
        let a = Tensor::output(client, Bf16, &[16, 16], DENSE)?;
        let b = Tensor::output(client, Bf16, &[16, n], DENSE)?;
        refused(
            Gemm::new(&a.view, &b.view).launch(client, &spec),
            "call `quantize`",
        )?;
    }
    Ok(Outcome::Passed)
}
