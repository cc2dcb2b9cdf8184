//! On gfx950, an fp8 product uses the instruction with the largest K that fits. Operands that are not
//! contiguous along K are transposed as they are read from LDS.

use anyhow::{Result, ensure};
use cubecl::prelude::*;
use wavetile::{
    Arch, Axis, Banks, Distribution,
    Format::{self, Bf16, E4m3, E5m2, F32},
    Lds, LdsAccess, Operand, Plan, Product, Staging, Tile, View, launch,
};
use wavetile_inspect::compile::{Disassembly, placeholder};

use crate::Kernel;

const SIDE: usize = 128;

#[cube(launch, address_type = "dynamic")]
fn one_step(a: &View, b: &View, lds: &Lds, output: &mut View, #[comptime] staging: Staging) {
    let stage = lds.stage(staging, 0);
    let held = comptime!(staging.product().accumulators());
    stage.a().store(&a.first_window(staging.a()).load());
    stage.b().store(&b.first_window(staging.b()).load());
    stage.sync();
    let sums = stage.start_product(&Tile::splat(held, 0.0)).finish();
    output.first_window(held).store(&sums);
}

/// One step of a product, whose layouts in LDS must be dense and free of modelled conflicts.
fn step(client: &Client, formats: [Format; 2], depth: usize, is_along_k: bool) -> Result<()> {
    let mut plan = Plan::new(client, [SIDE; 2], 4)?;
    let product = Product::new(&plan, [2, 2], formats)?;
    let [a, b, d] = [formats[0], formats[1], F32].map(|it| placeholder(client, it, &[4096; 2]));
    let (a, b) = match is_along_k {
        true => (a?, b?.transpose()?),
        false => (a?.transpose()?, b?),
    };
    let staging = Staging::new(plan.target(), product, [&a, &b], depth)?;
    for (operand, writer) in Operand::BOTH.into_iter().zip([staging.a(), staging.b()]) {
        let layout = product.lds_layout(plan.target(), operand, &writer)?;
        let read = LdsAccess::load(product.with_depth(depth)?.operand(operand));
        for access in [LdsAccess::store(writer), read] {
            let ways = Banks::of_target(plan.target())
                .conflicts(&layout, &access)?
                .ways();
            ensure!(
                ways == 1,
                "{operand:?} has {ways}-way conflicts in {layout}"
            );
        }
        ensure!(
            layout.bytes() == SIDE * depth * formats[0].bytes(),
            "{operand:?} is padded in {layout}"
        );
    }
    let (a, b, output) = (plan.input(&a)?, plan.input(&b)?, plan.output(&d?)?);
    plan.grid([1, 1])?;
    let lds = plan.lds_block(staging.bytes())?;
    Ok(launch!(plan, one_step(a, b, lds, output, staging))?)
}

/// Checks that the kernel has `count` LDS reads, and that each is the instruction `name`.
fn reads_by(code: &Disassembly, name: &str, count: usize) -> Result<()> {
    let reads = [code.count("ds_read"), code.count(name)];
    ensure!(
        reads == [count; 2],
        "it has {reads:?} reads of LDS and {name}, not {count}"
    );
    Ok(())
}

/// A wave has 4 x 4 blocks of the result.
fn deep(depth: usize, count: usize, name: &'static str, formats: &'static str) -> Kernel {
    let launch = move |client: &_| step(client, [E4m3, E5m2], depth, true);
    Kernel::new(&format!("fp8_product_with_k_{depth}"), launch).expecting(move |_, code| {
        let text = code.to_string();
        let products = Vec::from_iter(text.lines().filter(|line| line.contains("v_mfma")));
        // A is e4m3, whose code in `cbsz` is 0 and is not printed.
        let is_right =
            |it: &&str| it.contains(name) && it.contains(formats) && !it.contains("cbsz");
        ensure!(
            products.len() == count && products.iter().all(is_right),
            "it needs {count} of {name} {formats}"
        );
        reads_by(code, "ds_read_b128", depth / 8)
    })
}

#[cube]
fn add_product(a: &View, b: &View, sums: &mut Tile, #[comptime] product: Product) {
    let left = a.first_window(product.a()).load();
    sums.multiply_accumulate(&left, &b.first_window(product.b()).load(), product);
}

/// Adds a K of 256, and then one of 64, to one block of sums.
#[cube(launch, address_type = "dynamic")]
fn with_tail(a: &View, b: &View, output: &mut View, #[comptime] products: [Product; 2]) {
    let held = comptime!(products[0].accumulators());
    let mut sums = output.first_window(held).load();
    add_product(a, b, &mut sums, comptime!(products[0]));
    add_product(a, b, &mut sums, comptime!(products[1]));
    output.first_window(held).store(&sums);
}

/// An MFMA may use the previous MFMA's accumulators with no wait only if both are the same
/// instruction. LLVM 22 omits the wait for any pair (its pull request 218363). It does wait before
/// and after a vector ALU instruction, so each chain of MFMAs starts with one.
fn two_depths() -> Kernel {
    let launch = |client: &Client| {
        let mut plan = Plan::new(client, [16; 2], 1)?;
        let product = Product::new(&plan, [1, 1], [E4m3; 2])?;
        let products = [product.with_depth(256)?, product.with_depth(64)?];
        let [a, b, d] = [E4m3, E4m3, F32].map(|it| placeholder(client, it, &[4096; 2]));
        let (a, b, d) = (
            plan.input(&a?)?,
            plan.input(&b?.transpose()?)?,
            plan.output(&d?)?,
        );
        plan.grid([1, 1])?;
        Ok(launch!(plan, with_tail(a, b, d, products))?)
    };
    Kernel::new("fp8_products_of_two_depths", launch).expecting(|_, code| {
        let (xor, deep, shallow) = ("v_xor_b32", "v_mfma_f32_16x16x128", "v_mfma_f32_16x16x32");
        let kind = |name: &str| {
            [xor, deep, shallow]
                .into_iter()
                .find(|it| name.starts_with(it))
        };
        let order = Vec::from_iter(code.mnemonics().filter_map(kind));
        ensure!(
            order == [xor, deep, deep, xor, shallow, shallow],
            "it has {order:?}"
        );
        Ok(())
    })
}

/// With 128 bytes of K, a lane reads 256 bytes.
fn across_k(format: Format) -> Kernel {
    let launch = move |client: &_| step(client, [format; 2], 128 / format.bytes(), false);
    Kernel::new(&format!("{format}_product_across_k"), launch).expecting(move |_, code| {
        ensure!(code.count("v_perm") == 0, "it transposes in registers");
        reads_by(code, &format!("ds_read_b64_tr_b{}", 8 * format.bytes()), 32)
    })
}

/// Loads a tile from LDS transposed, before a branch or inside it.
#[cube(launch, address_type = "dynamic")]
fn transpose(
    input: &View,
    lds: &mut View,
    output: &mut View,
    #[comptime] held: [Distribution; 2],
    #[comptime] is_in_branch: bool,
) {
    let (copier, reader) = (comptime!(held[0]), comptime!(held[1]));
    lds.first_window(copier)
        .store(&input.first_window(copier).load());
    sync_cube();
    if comptime!(!is_in_branch) || input.length(Axis::Rows) > 1 {
        let tile = lds.first_window(reader).load_transposed();
        output.first_window(reader).store(&tile);
    }
}

fn window(client: &Client, is_in_branch: bool) -> Result<()> {
    let mut plan = Plan::new(client, [64; 2], 4)?;
    let reader = Product::with_shape(&plan, [64; 3], [4, 1], [Bf16; 2])?.a();
    let held = [plan.blocked([1, 8])?, reader];
    let [x, y] = [(); 2].map(|()| placeholder(client, Bf16, &[4096; 2]));
    let (x, y) = (plan.input(&x?)?, plan.output(&y?)?);
    let lds = plan.lds_tile(Bf16, &held[0], &reader.transposed())?;
    plan.grid([1, 1])?;
    Ok(launch!(plan, transpose(x, lds, y, held, is_in_branch))?)
}

pub fn kernels() -> [Kernel; 7] {
    let plain = Kernel::new("transposing_window", |client| window(client, false));
    let in_branch = Kernel::new("transposing_window_in_a_branch", |client| {
        window(client, true)
    });
    [
        deep(64, 32, "v_mfma_f32_16x16x32_fp8_bf8", ""),
        deep(128, 16, "v_mfma_f32_16x16x128_f8f6f4", "blgp:1"),
        two_depths(),
        across_k(Bf16),
        across_k(E4m3),
        plain.expecting(|_, code| reads_by(code, "ds_read_b64_tr_b16", 4)),
        in_branch.expecting(|_, code| {
            let reads = ["ds_read_b64_tr_b16", "ds_read_u16"].map(|name| code.count(name));
            ensure!(
                reads == [4, 16],
                "it has {reads:?} transposing and plain reads"
            );
            Ok(())
        }),
    ]
    .map(|kernel| kernel.only_on(Arch::Gfx950))
}
