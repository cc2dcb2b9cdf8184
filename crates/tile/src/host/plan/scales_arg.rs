//! Passes the scales of a quantised tensor from a plan to a kernel.

use cubecl::prelude::*;

use super::{Assume, Plan, ViewArg, view_arg::ViewKey};
use crate::{
    Error, TensorView, View,
    quant::{Block, QuantizedTensor, ScalesView, ScalesViewExpand, Scheme},
};

/// The launch argument for a [`ScalesView`], from [`Plan::scales_input`].
#[derive(Clone, Debug)]
pub struct ScalesArg(ScaleParts<ViewArg>);

/// The views `V` of a quantised tensor other than its codes. The same struct holds the launch
/// arguments and the JIT key.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ScaleParts<V> {
    scales: V,
    zero_points: Option<Box<V>>,
    tensor_scale: Option<Box<V>>,
    scheme: Scheme,
}

impl std::hash::Hash for ScaleParts<ViewKey> {
    fn hash<H: std::hash::Hasher>(&self, state: &mut H) {
        let ScaleParts {
            scales,
            zero_points,
            tensor_scale,
            scheme,
        } = self;
        (scales, zero_points, tensor_scale).hash(state);
        wavetile_layout::hash::in_one_piece(scheme, state);
    }
}

impl ScalesArg {
    /// [`ViewArg::assuming`] for its scales and zero points.
    #[must_use]
    pub fn assuming(mut self, assume: Assume) -> Self {
        self.0.scales = self.0.scales.assuming(assume);
        self.0.zero_points = self.0.zero_points.map(|it| it.assuming(assume).into());
        self
    }

    /// [`ViewArg::with_exact_alignment`] for its scales and zero points.
    #[must_use]
    pub fn with_exact_alignment(mut self) -> Self {
        self.0.scales = self.0.scales.with_exact_alignment();
        self.0.zero_points = self
            .0
            .zero_points
            .map(|it| it.with_exact_alignment().into());
        self
    }
}

impl Plan {
    /// The argument for a [`ScalesView`], which has every part of `tensor` except its codes. You
    /// can then bind the codes separately, as an output or as the operand of a pipeline.
    pub fn scales_input(&mut self, tensor: &QuantizedTensor) -> Result<ScalesArg, Error> {
        self.scales_arg(tensor, Self::input)
    }

    /// `bind` makes the arguments of the scales and the zero points. A kernel only reads a tensor scale.
    pub(super) fn scales_arg(
        &mut self,
        tensor: &QuantizedTensor,
        bind: fn(&mut Self, &TensorView) -> Result<ViewArg, Error>,
    ) -> Result<ScalesArg, Error> {
        let scheme = tensor.scheme();
        let mut of_blocks = |view| bind(self, view).map(|it| it.per_block(scheme.block()));
        let scales = of_blocks(tensor.scales())?;
        let zero_points = tensor.zero_points().map(of_blocks).transpose()?;
        let tensor_scale = tensor
            .tensor_scale()
            .map(|it| self.input(it.view()))
            .transpose()?;
        Ok(ScalesArg(ScaleParts {
            scales,
            zero_points: zero_points.map(Box::new),
            tensor_scale: tensor_scale
                .map(|it| it.assuming(Assume::Nothing).per_block(Block::Tensor).into()),
            scheme,
        }))
    }
}

impl LaunchArg for ScalesView {
    type RuntimeArg = ScalesArg;
    type CompilationArg = ScaleParts<ViewKey>;

    fn register(ScalesArg(arg): ScalesArg, launcher: &mut KernelLauncher) -> ScaleParts<ViewKey> {
        ScaleParts {
            scales: View::register(arg.scales, launcher),
            zero_points: arg
                .zero_points
                .map(|it| View::register(*it, launcher).into()),
            tensor_scale: arg
                .tensor_scale
                .map(|it| View::register(*it, launcher).into()),
            scheme: arg.scheme,
        }
    }

    fn expand(key: &ScaleParts<ViewKey>, builder: &mut KernelBuilder) -> ScalesViewExpand {
        ScalesViewExpand {
            scales: View::expand(&key.scales, builder),
            zero_points: key.zero_points.as_ref().map(|it| View::expand(it, builder)),
            tensor_scale: key
                .tensor_scale
                .as_ref()
                .map(|it| View::expand(it, builder)),
            scheme: key.scheme,
        }
    }
}
