//! Passes a quantised tensor from a plan to a kernel.

use cubecl::prelude::*;

use super::{Assume, Plan, ScalesArg, ViewArg, scales_arg::ScaleParts, view_arg::ViewKey};
use crate::{
    Error, View,
    quant::{QuantizedTensor, QuantizedView, QuantizedViewExpand, ScalesView},
};

/// With blocks of at least this many elements, there are too few scales for wide stores to help.
const LARGE_BLOCK: usize = 32;

/// The launch argument for a [`QuantizedView`], from a [`Plan`].
#[derive(Clone, Debug)]
pub struct QuantizedArg(Parts<ViewArg, ScalesArg>);

/// A quantised tensor's codes `V` and scales `S`. The same struct holds the launch arguments and
/// the JIT key.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Parts<V, S> {
    codes: V,
    scales: S,
    tile: [usize; 2],
    holds_blocks: bool,
}

type Key = Parts<ViewKey, ScaleParts<ViewKey>>;

impl QuantizedArg {
    /// [`ViewArg::assuming`] for its codes.
    #[must_use]
    pub fn assuming(mut self, assume: Assume) -> Self {
        self.0.codes = self.0.codes.assuming(assume);
        self
    }

    /// The argument for its codes, for [`Plan::stream`].
    pub fn codes_mut(&mut self) -> &mut ViewArg {
        &mut self.0.codes
    }
}

impl Plan {
    /// The argument for a [`QuantizedView`] whose codes and scales the kernel writes. It reads any
    /// tensor scale, which must be on the device already.
    pub fn quantized_output(&mut self, tensor: &QuantizedTensor) -> Result<QuantizedArg, Error> {
        tensor.check_holds_computed_scales()?;
        let (codes, mut scales) = (
            self.output(tensor.codes())?,
            self.scales_arg(tensor, Self::output)?,
        );
        let block = tensor.scheme().block();
        let [rows, columns] = block.lengths().map(|it| it.unwrap_or(LARGE_BLOCK));
        if rows.saturating_mul(columns) >= LARGE_BLOCK {
            scales = scales.assuming(Assume::Nothing);
        }
        let mut arg = self.quantized_arg(codes, scales);
        let holds = |shape| block.is_whole_in(shape, tensor.codes());
        arg.0.holds_blocks = holds(self.tile) && holds(self.step);
        Ok(arg)
    }

    /// The argument for a [`QuantizedView`] whose scales are on the device already. The kernel
    /// divides by them, and writes only the codes.
    pub fn scaled_output(&mut self, tensor: &QuantizedTensor) -> Result<QuantizedArg, Error> {
        let (codes, scales) = (self.output(tensor.codes())?, self.scales_input(tensor)?);
        Ok(self.quantized_arg(codes, scales))
    }

    /// The argument for a [`QuantizedView`] that the kernel loads from.
    pub fn quantized_input(&mut self, tensor: &QuantizedTensor) -> Result<QuantizedArg, Error> {
        let (codes, scales) = (self.input(tensor.codes())?, self.scales_input(tensor)?);
        Ok(self.quantized_arg(codes, scales))
    }

    fn quantized_arg(&self, codes: ViewArg, scales: ScalesArg) -> QuantizedArg {
        QuantizedArg(Parts {
            codes,
            scales,
            tile: self.tile,
            holds_blocks: true,
        })
    }
}

impl LaunchArg for QuantizedView {
    type RuntimeArg = QuantizedArg;
    type CompilationArg = Key;

    fn register(QuantizedArg(arg): QuantizedArg, launcher: &mut KernelLauncher) -> Key {
        Parts {
            codes: View::register(arg.codes, launcher),
            scales: ScalesView::register(arg.scales, launcher),
            tile: arg.tile,
            holds_blocks: arg.holds_blocks,
        }
    }

    fn expand(key: &Key, builder: &mut KernelBuilder) -> QuantizedViewExpand {
        QuantizedViewExpand {
            codes: View::expand(&key.codes, builder),
            scales: ScalesView::expand(&key.scales, builder),
            tile: key.tile,
            holds_blocks: key.holds_blocks,
        }
    }
}
