//! Windows keep their 16-byte accesses on padded and merged views and at origins that change, and
//! add atomically.

#[path = "../../../kernels/examples/convolution/kernel.rs"]
mod convolution;

use anyhow::{Result, ensure};
use cubecl::prelude::*;
use wavetile::{
    Arch, Axis, Distribution, Extent, Format, Grid, Origin, Plan, TensorView, View, launch,
};
use wavetile_inspect::compile::{Disassembly, placeholder};

use crate::{Kernel, gemm::moves_only};

pub fn kernels() -> Vec<Kernel> {
    let convolution = Kernel::new("convolution_as_a_gemm", |client| {
        let tensor = |lengths| placeholder(client, Format::F16, lengths);
        let (images, output) = (tensor(&[8, 56, 56, 64])?, tensor(&[8, 56, 56, 128])?);
        let filters = tensor(&[128, 3, 3, 64])?;
        Ok(convolution::convolve(client, &images, &filters, &output)?)
    });
    let merged = Kernel::new("cache_of_merged_bytes", |client| {
        for inner in [Extent::Static(16), Extent::Runtime(16)] {
            let cache = || -> Result<TensorView> {
                let bytes = placeholder(client, Format::E4m3, &[8 * 1000 * 16])?;
                let cache = bytes.split(0, inner)?.split(0, 1000)?;
                Ok(cache.permute(&[1, 0, 2])?.merge(1)?)
            };
            let mut plan = Plan::new(client, [32, 128], 4)?;
            let (input, output) = (plan.input(&cache()?)?, plan.output(&cache()?)?);
            let (grid, held) = (plan.grid([1000, 128])?, plan.raked(16)?);
            launch!(plan, copy(input, output, grid, held))?;
        }
        Ok(())
    });
    let moving = Kernel::new("origins_that_change", |client| {
        let matrix = || placeholder(client, Format::Bf16, &[1000, 4096]);
        let mut plan = Plan::new(client, [32, 64], 4)?;
        let (input, output) = (plan.input(&matrix()?)?, plan.output(&matrix()?)?);
        let table = plan.input(&placeholder(client, Format::I64, &[8])?)?;
        let (grid, held) = (plan.grid([1000, 1])?, plan.raked(8)?);
        Ok(launch!(
            plan,
            copy_along_rows(input, output, table, grid, held)
        )?)
    });
    let atomic = Kernel::new("atomic_sums", |client| {
        for format in [Format::F32, Format::I32] {
            let matrix = || placeholder(client, format, &[1000, 100]);
            let mut plan = Plan::new(client, [16, 64], 4)?;
            let (input, output) = (plan.input(&matrix()?)?, plan.output(&matrix()?)?);
            let (grid, held) = (plan.grid([1000, 100])?, plan.raked(4)?);
            launch!(plan, add(input, output, grid, held))?;
        }
        Ok(())
    });
    vec![
        convolution.expecting(moves_vectors),
        merged.expecting(moves_vectors),
        moving.expecting(|_, code| {
            // The index takes 8 bytes, unless a scalar instruction loads it.
            let mut loads = code.global_loads();
            loads.retain(|&width| width != 8);
            moves_only(loads, &[16])?;
            moves_only(code.global_stores(), &[16])
        }),
        atomic.expecting(|_, code| {
            let (stores, atomics) = (code.global_stores().len(), code.count("global_atomic"));
            ensure!(
                stores == 0 && atomics >= 4,
                "{stores} stores and {atomics} atomics"
            );
            Ok(())
        }),
    ]
}

fn moves_vectors(_: Arch, code: &Disassembly) -> Result<()> {
    moves_only(code.global_loads(), &[16])?;
    moves_only(code.global_stores(), &[16])
}

#[cube(launch, address_type = "dynamic")]
fn copy(input: &View, output: &mut View, grid: &Grid, #[comptime] held: Distribution) {
    let origin = grid.origin();
    output
        .window(held, &origin)
        .store(&input.window(held, &origin).load());
}

#[cube(launch, address_type = "dynamic")]
fn add(input: &View, output: &mut View, grid: &Grid, #[comptime] held: Distribution) {
    let origin = grid.origin();
    output
        .window(held, &origin)
        .store_add(&input.window(held, &origin).load());
}

/// Every value of the column is a multiple of 64, so no narrow access may be left in the code.
#[cube(launch, address_type = "dynamic")]
fn copy_along_rows(
    input: &View,
    output: &mut View,
    table: &View,
    grid: &Grid,
    #[comptime] held: Distribution,
) {
    let (start, page) = (grid.origin(), table.load_index(&Origin::at(0usize, 0usize)));
    let part = input.slice(Axis::Columns, page * 64, input.length(Axis::Columns));
    let mut origin = if page == 0 {
        start.with(start.row(), 128usize)
    } else {
        start.with(start.row(), page * 64)
    };
    for _ in 0..page {
        output
            .window(held, &origin)
            .store(&part.window(held, &origin).load());
        origin = origin.with(origin.row(), origin.column() + 64);
    }
}
