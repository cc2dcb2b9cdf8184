//! A kernel passes its LDS to a library call, and uses that LDS itself just before and just after the
//! call.

use anyhow::{Context, Result};
use cubecl::prelude::*;
use wavetile::{
    Distribution, Epilogue, EpilogueSpec,
    Format::{F16, F32},
    Lds, LdsLayout, Origin, Output, Plan, Product, View, launch,
};

use super::tensor::{DENSE, Tensor, integer};
use crate::{Case, Outcome, case::case};

const SIDE: usize = 32;

pub(super) fn cases() -> Vec<Case> {
    vec![case!(epilogue_borrows_lds_that_is_in_use_before_and_after)]
}

/// The kernel's own work: it copies a tile through LDS, from one wave to another.
#[derive(CubeLaunch, CubeType)]
pub(super) struct OwnUse {
    source: View,
    copies: View,
    #[cube(comptime)]
    held: Distribution,
    #[cube(comptime)]
    layout: LdsLayout,
}

/// Makes copy `number`. It has no barrier before its first access to LDS, or after its last.
#[cube]
pub(super) fn use_lds(own: &mut OwnUse, lds: &Lds, #[comptime] number: usize) {
    // The first copy's reads and the second copy's writes both run down the columns. They therefore
    // cross the rows that the library call gives to each wave.
    let writer = comptime!([own.held, own.held.transposed()][number]);
    let (reader, view) = (comptime!(writer.transposed()), lds.view(own.layout));
    view.first_window(writer)
        .store(&own.source.first_window(writer).load());
    sync_cube();
    own.copies
        .window(reader, &Origin::at(number * SIDE, 0))
        .store(&view.first_window(reader).load());
}

/// The tensors of an [`OwnUse`] that makes two copies.
pub(super) struct Copies {
    source: Tensor,
    copies: Tensor,
}

impl Copies {
    pub fn new(client: &Client) -> Result<Self> {
        Ok(Copies {
            source: Tensor::drawn(client, F32, &[SIDE; 2], DENSE, |rng| rng.f32())?,
            copies: Tensor::output(client, F32, &[2 * SIDE, SIDE], DENSE)?,
        })
    }

    pub fn argument(&self, plan: &mut Plan) -> Result<OwnUseLaunch> {
        Ok(OwnUseLaunch::new(
            plan.input(&self.source.view)?,
            plan.output(&self.copies.view)?,
            Distribution::raked(plan.workgroup(), [SIDE; 2], 4)?,
            LdsLayout::plain(F32, [SIDE; 2])?,
        ))
    }

    pub fn check(&self, client: &Client) -> Result<()> {
        self.copies
            .expect(client, &self.source.values.repeat(2))
            .context("the kernel's own use of LDS")
    }
}

#[cube(launch, address_type = "dynamic")]
fn between_uses(
    sums: &View,
    own: &mut OwnUse,
    lds: &Lds,
    epilogue: &mut Epilogue,
    #[comptime] held: Distribution,
) {
    use_lds(own, lds, 0usize);
    epilogue.store(&sums.first_window(held).load(), &Origin::at(0, 0), lds);
    use_lds(own, lds, 1usize);
}

/// The sums are f32 and twice the size of the LDS, so they take more than one pass.
fn epilogue_borrows_lds_that_is_in_use_before_and_after(client: &Client) -> Result<Outcome> {
    let shape = [2 * SIDE, SIDE];
    let sums = Tensor::drawn(client, F32, &shape, DENSE, integer)?;
    let (d, copies) = (
        Tensor::output(client, F32, &shape, DENSE)?,
        Copies::new(client)?,
    );
    let mut plan = Plan::new(client, shape, 4)?;
    let held = Product::new(&plan, [2, 2], [F16; 2])?.accumulators();
    let (input, own) = (plan.input(&sums.view)?, copies.argument(&mut plan)?);
    let lds = plan.lds_block(4 * SIDE * SIDE)?;
    let epilogue = plan.epilogue(&EpilogueSpec::new(Output::new(&d.view)))?;
    plan.grid(shape)?;
    launch!(plan, between_uses(input, own, lds, epilogue, held))?;
    d.expect(client, &sums.values)?;
    copies.check(client)?;
    Ok(Outcome::Passed)
}
