//! The epilogue on CubeCL's own matrix accumulators.

use anyhow::Result;
use cubecl::{
    cmma::{self, Matrix, MatrixIdent, MatrixLayout, MmaDefinition},
    ir::features::MmaConfig,
    prelude::*,
};
use half::f16;
use wavetile::{
    Arch, Axis, Distribution, Epilogue, EpilogueSpec, Format, Fragments, Lds, Origin, Output, Plan,
    Target, format::Dtype, launch,
};

use super::{
    lent_lds::{Copies, OwnUse, use_lds},
    tensor::{DENSE, Order, Tensor, integer, product},
};
use crate::{Case, Outcome, case::case};

/// The side of the square result. There is one wave for each 16 rows, and K is 16.
const SIDE: usize = 32;
const STEP: usize = 16;

/// What hipRTC says without rocWMMA. CubeCL advertises its shapes whether it is installed or not.
const NO_ROCWMMA: &str = "'rocwmma/rocwmma.hpp' file not found";

pub(super) fn cases() -> Vec<Case> {
    vec![
        case!(epilogue_takes_cmma_matrices),
        case!(epilogue_takes_the_registers_of_an_mma_definition),
    ]
}

#[cube]
fn by_cmma(a: &[f16], b: &[f16], fragments: &mut Fragments, row: usize, column: usize) {
    let left = Matrix::<f16>::from_slice(
        MatrixIdent::A,
        STEP,
        STEP,
        STEP,
        MatrixLayout::RowMajor,
        &a[row * STEP..],
        STEP as u32,
    );
    let right = Matrix::<f16>::from_slice(
        MatrixIdent::B,
        STEP,
        STEP,
        STEP,
        MatrixLayout::RowMajor,
        &b[column..],
        SIDE as u32,
    );
    let sums = Matrix::<f32>::from_value(
        MatrixIdent::Accumulator,
        STEP,
        STEP,
        STEP,
        MatrixLayout::Undefined,
        0.0,
    );
    cmma::execute(&left, &right, &sums, &sums);
    fragments.put_cmma(&sums, comptime!([STEP, STEP]), row, column);
}

/// The lane's registers of an operand whose rows are `stride` apart.
#[cube]
fn operand<N: Size>(
    definition: &MmaDefinition<f16, f16, f32>,
    matrix: &[f16],
    stride: usize,
    #[comptime] ident: MatrixIdent,
) -> Array<Vector<f16, N>> {
    let size = definition.vector_size(ident);
    let mut registers = Array::<Vector<f16, N>>::new(definition.vectors_per_lane(ident));
    #[unroll]
    for number in 0..definition.vectors_per_lane(ident) {
        let mut vector = Vector::<f16, N>::empty();
        #[unroll]
        for within in 0..size {
            let (row, column) =
                definition.position_of_nth(UNIT_POS_PLANE, (number * size + within) as u32, ident);
            vector.insert(within, matrix[row as usize * stride + column as usize]);
        }
        registers[number] = vector;
    }
    registers
}

#[cube]
fn by_mma(
    a: &[f16],
    b: &[f16],
    fragments: &mut Fragments,
    row: usize,
    column: usize,
    #[comptime] width: usize,
) {
    let definition = MmaDefinition::<f16, f16, f32>::new(STEP, width, STEP);
    let size!(NA) = definition.vector_size(MatrixIdent::A);
    let size!(NB) = definition.vector_size(MatrixIdent::B);
    let size!(NC) = definition.vector_size(MatrixIdent::Accumulator);
    let left = operand::<NA>(&definition, &a[row * STEP..], STEP, MatrixIdent::A);
    let right = operand::<NB>(&definition, &b[column..], SIDE, MatrixIdent::B);
    let mut zeros =
        Array::<Vector<f32, NC>>::new(definition.vectors_per_lane(MatrixIdent::Accumulator));
    #[unroll]
    for number in 0..definition.vectors_per_lane(MatrixIdent::Accumulator) {
        zeros[number] = Vector::new(0.0);
    }
    fragments.put_mma(
        &definition,
        &definition.execute(&left, &right, &zeros),
        row,
        column,
    );
}

#[cube(launch, address_type = "dynamic")]
fn multiply(
    a: &[f16],
    b: &[f16],
    own: &mut OwnUse,
    lds: &Lds,
    epilogue: &mut Epilogue,
    #[comptime] held: Distribution,
    #[comptime] width: usize,
    #[comptime] manual: bool,
) {
    use_lds(own, lds, 0usize);
    let mut fragments = Fragments::new(lds, held);
    // The waves take their rows from the bottom up, so that each wave's sums must move to another wave.
    let row = SIDE - STEP - (UNIT_POS / PLANE_DIM) as usize * STEP;
    for step in 0..SIDE / width {
        if manual {
            by_mma(a, b, &mut fragments, row, step * width, width);
        } else {
            by_cmma(a, b, &mut fragments, row, step * width);
        }
    }
    epilogue.store(&fragments.tile(), &Origin::at(0, 0), lds);
    use_lds(own, lds, 1usize);
}

fn epilogue_takes_cmma_matrices(client: &Client) -> Result<Outcome> {
    let configs = client.properties().features.matmul.cmma.iter();
    check(
        client,
        configs.filter(|config| config.n as usize == STEP),
        false,
    )
}

fn epilogue_takes_the_registers_of_an_mma_definition(client: &Client) -> Result<Outcome> {
    check(client, client.properties().features.matmul.mma.iter(), true)
}

fn skipped(reason: &str) -> Result<Outcome> {
    Ok(Outcome::Skipped(reason.into()))
}

fn check<'a>(
    client: &Client,
    mut configs: impl Iterator<Item = &'a MmaConfig>,
    manual: bool,
) -> Result<Outcome> {
    let wanted = [Format::F16, Format::F16, Format::F32].map(Format::dtype);
    let Some(config) = configs.find(|it| {
        [it.a_type, it.b_type, it.cd_type].map(Some) == wanted && [it.m, it.k] == [STEP as u32; 2]
    }) else {
        return skipped("CubeCL has no such f16 instruction on this device");
    };
    if Target::of(client)?.arch.map(Arch::family) == Some(wavetile::Family::Gfx125) {
        return skipped("CubeCL gives gfx1250 the instructions of RDNA 4, on which LLVM aborts");
    }
    let a = Tensor::drawn(client, Format::F16, &[SIDE, STEP], DENSE, integer)?.values;
    let b = Tensor::drawn(client, Format::F16, &[STEP, SIDE], DENSE, integer)?.values;
    let [left, right] = [&a, &b].map(|values| {
        let halves: Vec<_> = values.iter().map(|&value| f16::from_f64(value)).collect();
        // SAFETY: the buffer is made from that many elements.
        unsafe {
            BufferArg::from_raw_parts(
                client.create_from_slice(f16::as_bytes(&halves)),
                halves.len(),
            )
        }
    });
    let bias = Tensor::drawn(client, Format::F32, &[SIDE], DENSE, integer)?;
    let d = Tensor::output(client, Format::F16, &[SIDE; 2], Order::Rows(8))?;

    let mut plan = Plan::new(client, [SIDE; 2], SIDE / STEP)?;
    let (lds, held) = (
        plan.lds_block(Fragments::bytes(plan.tile()))?,
        plan.raked(8)?,
    );
    let copies = Copies::new(client)?;
    let own = copies.argument(&mut plan)?;
    let epilogue =
        plan.epilogue(&EpilogueSpec::new(Output::new(&d.view)).bias(Axis::Columns, &bias.view))?;
    plan.grid([SIDE; 2])?;
    let launched = launch!(
        plan,
        multiply(
            left,
            right,
            own,
            lds,
            epilogue,
            held,
            config.n as usize,
            manual
        )
    );
    if launched
        .as_ref()
        .is_err_and(|error| error.to_string().contains(NO_ROCWMMA))
    {
        return skipped("CubeCL's C++ back end needs rocWMMA's headers, which are not installed");
    }
    launched?;
    let sums = product(&a, &b, 1, [SIDE, SIDE, STEP])
        .into_iter()
        .zip(bias.values.iter().cycle());
    let expected = Vec::from_iter(sums.map(|(sum, bias)| sum.value + bias));
    d.expect_integers(client, &expected)?;
    copies.check(client)?;
    Ok(Outcome::Passed)
}
