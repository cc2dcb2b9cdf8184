//! How a quantised tensor travels from a plan into a kernel.

use cubecl::prelude::*;

use super::{Assume, Plan, ViewArg, view_arg::ViewKey};
use crate::{
    Error, View,
    quant::{QuantizedTensor, QuantizedView, QuantizedViewExpand, Scheme},
};

/// With blocks of this many elements, the scales are too few for wide stores to gain anything.
const LARGE_BLOCK: usize = 32;

/// The launch argument for a [`QuantizedView`], from a [`Plan`].
#[derive(Clone, Debug)]
pub struct QuantizedArg(Parts<ViewArg>);

/// A quantised tensor's views `V`, which are first launch arguments and then a JIT key.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Parts<V> {
    codes: V,
    scales: V,
    scheme: Scheme,
    tile: [usize; 2],
    holds_blocks: bool,
}

impl std::hash::Hash for Parts<ViewKey> {
    fn hash<H: std::hash::Hasher>(&self, state: &mut H) {
        let Parts {
            codes,
            scales,
            scheme,
            tile,
            holds_blocks,
        } = self;
        (codes, scales).hash(state);
        wavetile_layout::hash::in_one_piece((scheme, tile, holds_blocks), state);
    }
}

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
    /// The argument for a [`QuantizedView`] whose codes and scales the kernel writes.
    pub fn quantized_output(&mut self, tensor: &QuantizedTensor) -> Result<QuantizedArg, Error> {
        tensor.check_holds_computed_scales()?;
        let (codes, mut scales) = (self.output(tensor.codes())?, self.output(tensor.scales())?);
        let block = tensor.scheme().block();
        let [rows, columns] = block.lengths().map(|it| it.unwrap_or(LARGE_BLOCK));
        if rows.saturating_mul(columns) >= LARGE_BLOCK {
            scales = scales.assuming(Assume::Nothing);
        }
        let mut arg = self.quantized_arg(tensor, codes, scales);
        let holds = |shape| block.is_whole_in(shape, tensor.codes());
        arg.0.holds_blocks = holds(self.tile) && holds(self.step);
        Ok(arg)
    }

    /// The argument for a [`QuantizedView`] whose scales are on the device already. The kernel
    /// divides by them, and writes only the codes.
    pub fn scaled_output(&mut self, tensor: &QuantizedTensor) -> Result<QuantizedArg, Error> {
        let (codes, scales) = (self.output(tensor.codes())?, self.input(tensor.scales())?);
        Ok(self.quantized_arg(tensor, codes, scales))
    }

    /// The argument for a [`QuantizedView`] that the kernel loads from.
    pub fn quantized_input(&mut self, tensor: &QuantizedTensor) -> Result<QuantizedArg, Error> {
        let (codes, scales) = (self.input(tensor.codes())?, self.input(tensor.scales())?);
        Ok(self.quantized_arg(tensor, codes, scales))
    }

    fn quantized_arg(&self, of: &QuantizedTensor, codes: ViewArg, scales: ViewArg) -> QuantizedArg {
        QuantizedArg(Parts {
            codes,
            scales: scales.per_block(of.scheme().block()),
            scheme: of.scheme(),
            tile: self.tile,
            holds_blocks: true,
        })
    }
}

impl LaunchArg for QuantizedView {
    type RuntimeArg = QuantizedArg;
    type CompilationArg = Parts<ViewKey>;

    fn register(QuantizedArg(arg): QuantizedArg, launcher: &mut KernelLauncher) -> Parts<ViewKey> {
        Parts {
            codes: View::register(arg.codes, launcher),
            scales: View::register(arg.scales, launcher),
            scheme: arg.scheme,
            tile: arg.tile,
            holds_blocks: arg.holds_blocks,
        }
    }

    fn expand(key: &Parts<ViewKey>, builder: &mut KernelBuilder) -> QuantizedViewExpand {
        QuantizedViewExpand {
            codes: View::expand(&key.codes, builder),
            scales: View::expand(&key.scales, builder),
            scheme: key.scheme,
            tile: key.tile,
            holds_blocks: key.holds_blocks,
        }
    }
}
