//! What specialises the main loop, worked out once for each class of problem.

use std::{
    hash::{Hash, Hasher},
    sync::{LazyLock, Mutex, PoisonError},
};

use cubecl_common::hash::{StableHash, StableHasher};
use cubecl_environment::collections::HashMap;
use wavetile::{Axis, Error, Format, Plan, Product, Staging, Target, TensorView};

use super::GemmTiling;

/// All that a pipeline depends on.
type Class = (Target, GemmTiling, [(Format, Axis); 2], Option<Format>);

static KNOWN: LazyLock<Mutex<HashMap<Class, Pipeline>>> = LazyLock::new(Mutex::default);

/// Every launch copies, hashes and compares it several times, so it is small.
#[derive(Clone, Copy, Debug, Eq)]
pub(super) struct Pipeline {
    /// The hash of its class, from which the staging and the stages follow.
    class: StableHash,
    pub staging: &'static Staging,
    pub stages: usize,
    /// Whether the stages hold all of K, so that none is filled twice.
    pub holds_all: bool,
}

impl PartialEq for Pipeline {
    fn eq(&self, other: &Self) -> bool {
        (self.class, self.holds_all) == (other.class, other.holds_all)
    }
}

impl Hash for Pipeline {
    fn hash<H: Hasher>(&self, state: &mut H) {
        (self.class, self.holds_all).hash(state);
    }
}

impl Pipeline {
    /// Whether the barrier for each step's operands lies within the product of the step before,
    /// so that the matrix cores never wait for it.
    pub fn awaits_early(&self) -> bool {
        self.staging.is_asynchronous() && self.stages > 2
    }

    /// For `operands` A and B, and an output whose rows are contiguous in `row_format`, if any is.
    pub fn new(
        plan: &Plan,
        tiling: GemmTiling,
        operands: [&TensorView; 2],
        row_format: Option<Format>,
    ) -> Result<Self, Error> {
        let class = (
            *plan.target(),
            tiling,
            operands.map(|it| (it.format(), it.runs_along())),
            row_format,
        );
        let [_, k] = operands[0].matrix_lengths();
        let holds_all = k <= tiling.depth.saturating_mul(tiling.stages);
        let known = || KNOWN.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(&pipeline) = known().get(&class) {
            return Ok(Pipeline {
                holds_all,
                ..pipeline
            });
        }
        let mut product = Product::new(plan, tiling.waves, operands.map(TensorView::format))?;
        if let Some(format) = row_format
            && operands[1].runs_along() == Axis::Rows
        {
            product = product.for_direct_store(format)?;
        }
        let staging = Staging::new(plan.target(), product, operands, tiling.depth)?;
        let pipeline = Pipeline {
            class: StableHasher::hash_one(&class),
            staging: Box::leak(Box::new(staging)),
            stages: tiling.stages,
            holds_all,
        };
        known().insert(class, pipeline);
        Ok(pipeline)
    }
}
