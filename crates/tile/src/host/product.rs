//! The product that suits a plan.

use crate::{Error, Format, Plan, Product};

impl Product {
    /// For a result of the plan's tile on its device, with the waves in `waves` rows and columns,
    /// and A and B stored in `formats`. Its depth is a thin slice of K, for a main loop.
    ///
    /// Where the device has no matrix instruction for the formats, fp8 is widened to one that it
    /// has. Failing that, or if the instruction would flush some of the widened values to zero, the
    /// product is plain multiply-adds.
    pub fn new(plan: &Plan, waves: [usize; 2], formats: [Format; 2]) -> Result<Self, Error> {
        Self::of_result(plan, plan.tile(), waves, formats)
    }

    /// As [`new`](Self::new), for any M, N and K.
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
