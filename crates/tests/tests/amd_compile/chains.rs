//! One product's accumulators become the next one's operand with no trip through LDS.

use anyhow::{Result, ensure};
use cubecl::prelude::*;
use wavetile::{
    Arch, Family,
    Format::{self, Bf16, E4m3, E4m3Fnuz, F32},
    Grid, Operand, Plan, Product, Target, Tile, View, launch,
};
use wavetile_inspect::compile::{Disassembly, placeholder};

use crate::Kernel;

const SIDE: usize = 64;
const WAVES: usize = 4;

/// The operands come straight from global memory. Any LDS access or cross-lane move in the kernel
/// therefore belongs to the hand-over between the two products.
#[cube(launch, address_type = "dynamic")]
fn two_products(
    x: &View,
    y: &View,
    output: &mut View,
    grid: &Grid,
    #[comptime] first: Product,
    #[comptime] second: Product,
    #[comptime] operand: Operand,
) {
    let origin = grid.origin();
    let mut inner = Tile::splat(first.accumulators(), 0.0);
    let a = x.window(first.a(), &origin).load();
    inner.multiply_accumulate(&a, &y.window(first.b(), &origin).load(), first);
    let mut sums = Tile::splat(second.accumulators(), 0.0);
    if comptime!(operand == Operand::A) {
        sums.multiply_accumulate(&inner, &y.window(second.b(), &origin).load(), second);
    } else {
        sums.multiply_accumulate(&x.window(second.a(), &origin).load(), &inner, second);
    }
    output.window(second.accumulators(), &origin).store(&sums);
}

fn launch(client: &Client, format: Format, operand: Operand, is_chained: bool) -> Result<()> {
    let format = match Target::of(client)?.arch {
        Some(Arch::Gfx942) if format == E4m3 => E4m3Fnuz,
        _ => format,
    };
    let waves = match operand {
        Operand::A => [WAVES, 1],
        Operand::B => [1, WAVES],
    };
    let mut plan = Plan::new(client, [SIDE; 2], WAVES)?;
    let one = Product::with_shape(&plan, [SIDE; 3], waves, [format; 2])?;
    let [first, second] = if is_chained {
        one.chain(&one, operand)?
    } else {
        [one; 2]
    };
    let [x, y, d] = [format, format, F32].map(|format| placeholder(client, format, &[4096; 2]));
    let (x, y) = (plan.input(&x?)?, plan.input(&y?.transpose()?)?);
    let (output, grid) = (plan.output(&d?)?, plan.grid([4096; 2])?);
    Ok(launch!(
        plan,
        two_products(x, y, output, grid, first, second, operand)
    )?)
}

/// The accesses to LDS, the barriers, and the moves between lanes.
fn counts(code: &Disassembly) -> [usize; 3] {
    let crosses_lanes = |name: &&str| {
        let kinds = ["permute", "swizzle", "permlane", "dpp", "readlane"];
        kinds.iter().any(|kind| name.contains(kind))
    };
    let own = code.mnemonics().filter(|name| !crosses_lanes(name));
    [
        own.filter(|name| name.starts_with("ds_")).count(),
        code.count("s_barrier"),
        code.mnemonics().filter(crosses_lanes).count(),
    ]
}

/// Without matrix instructions, products of this size do not fit in the registers.
fn has_bf16_instruction(arch: Arch) -> bool {
    !matches!(arch.family(), Family::Cdna1 | Family::Rdna2)
}

pub fn kernels() -> [Kernel; 4] {
    let chained = |name, format, operand| {
        Kernel::new(name, move |client| launch(client, format, operand, true)).expecting(
            |arch, code| {
                // On RDNA 3 a lane needs 32 words of bf16, from itself and from its partner.
                let swaps = if arch.family() == Family::Rdna3 {
                    32
                } else {
                    0
                };
                let found @ [accesses, barriers, moves] = counts(code);
                ensure!(
                    (accesses, barriers) == (0, 0) && moves <= swaps,
                    "it has {found:?} accesses to LDS, barriers and moves between lanes"
                );
                ensure!(
                    code.count("v_mfma") + code.count("v_wmma") > 0,
                    "it has no matrix instruction"
                );
                Ok(())
            },
        )
    };
    // This control shows that the counts above would detect such work.
    let independent = Kernel::new("chain_of_independent_products", |client| {
        launch(client, Bf16, Operand::A, false)
    });
    [
        chained("chain_of_bf16_as_a", Bf16, Operand::A),
        chained("chain_of_bf16_as_b", Bf16, Operand::B),
        chained("chain_of_fp8_as_a", E4m3, Operand::A),
        independent.expecting(|_, code| {
            ensure!(counts(code) != [0; 3], "it moves nothing between lanes");
            Ok(())
        }),
    ]
    .map(|kernel| kernel.only_where(has_bf16_instruction))
}
