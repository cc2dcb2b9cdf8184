//! A GEMM on CubeCL's `cmma`, which gains bias, GELU and fp8 output from one epilogue call.
//!
//! Run it with `cargo run -p wavetile-kernels --example cmma_gemm`.

mod layer;

use cubecl::{
    bytes::Bytes,
    cmma::{self, Matrix, MatrixIdent, MatrixLayout},
    prelude::*,
    std::tensor::TensorHandle,
};
use wavetile::{Arch, Distribution, Epilogue, Fragments, Grid, Lds, Plan, half::f16, launch};
use wavetile_emu::Emulator;

use layer::{K, Layer, M, N, values};

/// The side of a `cmma` matrix. This GEMM needs lengths that are multiples of its tile.
const SIDE: usize = 16;

/// The workgroup has eight waves side by side, each with one accumulator matrix.
#[cube(launch, address_type = "dynamic")]
fn gemm(
    a: &Tensor<f16>,
    weights: &Tensor<f16>,
    lds: &Lds,
    epilogue: &mut Epilogue,
    grid: &Grid,
    #[comptime] held: Distribution,
) {
    let origin = grid.origin();
    let column = (UNIT_POS / PLANE_DIM) as usize * SIDE;
    let (a, weights) = (
        &a[origin.row() * K..],
        &weights[(origin.column() + column) * K..],
    );
    let sums = Matrix::<f32>::from_value(
        MatrixIdent::Accumulator,
        SIDE,
        SIDE,
        SIDE,
        MatrixLayout::Undefined,
        0.0,
    );
    for step in 0..K / SIDE {
        let left = operand(&a[step * SIDE..], MatrixIdent::A, MatrixLayout::RowMajor);
        let right = operand(
            &weights[step * SIDE..],
            MatrixIdent::B,
            MatrixLayout::ColMajor,
        );
        cmma::execute(&left, &right, &sums, &sums);
    }
    let mut fragments = Fragments::new(lds, held);
    fragments.put_cmma(&sums, comptime!([SIDE, SIDE]), 0, column);
    epilogue.store(&fragments.tile(), &origin, lds);
}

#[cube]
fn operand(values: &[f16], #[comptime] ident: MatrixIdent, layout: MatrixLayout) -> Matrix<f16> {
    Matrix::<f16>::from_slice(ident, SIDE, SIDE, SIDE, layout, values, K as u32)
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    for arch in [Arch::Gfx942, Arch::Gfx1201, Arch::Sm90] {
        // CDNA has `cmma` only on CubeCL's C++ back end, through rocWMMA.
        let client = Emulator::new(arch).with_rocwmma().client();
        let layer = Layer::new(&client)?;
        // `cmma` reads CubeCL's own tensors, and a kernel may have those beside wavetile's.
        let [a, weights] = [M, N].map(|rows| {
            let buffer = client.create(Bytes::from_elems(values(rows * K)));
            TensorHandle::new_contiguous([rows, K], buffer, f16::elem_type_native()).into_arg()
        });

        let mut plan = Plan::new(&client, [SIDE, 8 * SIDE], 8)?;
        let lds = plan.lds_block(Fragments::bytes(plan.tile()))?;
        let (grid, held) = (plan.grid([M, N])?, plan.raked(16)?);
        let epilogue = plan.epilogue(&layer.spec)?;
        launch!(plan, gemm(a, weights, lds, epilogue, grid, held))?;

        layer.check(&client, arch)?;
    }
    Ok(())
}
