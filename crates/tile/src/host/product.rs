//! The product that suits a plan.

use crate::{Error, Format, Plan, Product};

impl Product {
    /// A product whose result is the plan's tile, on the plan's device. `waves` is the number of
    /// waves along M and along N, and `formats` are those in which A and B are stored. The
    /// product's depth is a small K, for one step of a main loop.
    ///
    /// If the device has no matrix instruction for the formats, fp8 is widened to a format that has
    /// one. If that is not possible either, or if the instruction would flush some widened values
    /// to zero, the product uses plain multiply-adds.
    pub fn new(plan: &Plan, waves: [usize; 2], formats: [Format; 2]) -> Result<Self, Error> {
        Self::of_result(plan, plan.tile(), waves, formats)
    }

    /// Like [`new`](Self::new), for any M, N and K.
    pub fn with_shape(
        plan: &Plan,
        [m, n, k]: [usize; 3],
        waves: [usize; 2],
        formats: [Format; 2],
    ) -> Result<Self, Error> {
        Self::of_result(plan, [m, n], waves, formats)?.with_depth(k)
    }

    fn of_result(
        plan: &Plan,
        shape: [usize; 2],
        waves: [usize; 2],
        formats: [Format; 2],
    ) -> Result<Self, Error> {
        let planned = plan.workgroup().waves;
        if waves[0].checked_mul(waves[1]) != Some(planned) {
            return Err(Error::Product {
                reason: format!(
                    "{waves:?} rows and columns of waves are not the plan's {planned} waves"
                ),
            });
        }
        Self::with_instruction(Self::instruction_for(plan.target(), formats), shape, waves)
    }
}
