//! A kernel's view of every part of a quantised tensor except its codes.

use cubecl::prelude::*;

use super::recipes::under_tensor_scale;
use crate::{
    Distribution, Origin, OriginExpand, Tile, TileExpand, ViewExpand,
    quant::{Block, Scales, ScalesExpand, Scheme},
};

kernel_type! {
    /// The scales of a quantised tensor in a kernel, with any zero points or tensor scale.
    ///
    /// It is a kernel parameter, which [`Plan::scales_input`](crate::Plan::scales_input) supplies.
    /// Use it if you load the codes in another way, such as through LDS.
    ScalesView => ScalesViewExpand {
        pub(in crate::algebra) scales: ViewExpand,
        pub(in crate::algebra) zero_points: Option<ViewExpand>,
        pub(in crate::algebra) tensor_scale: Option<ViewExpand>,
        pub(in crate::algebra) scheme: Scheme,
    }
}

impl IntoMut for ScalesViewExpand {
    fn into_mut(self, _: &Scope) -> Self {
        self
    }
}

#[cube]
impl ScalesView {
    /// The scales of the tile of `distribution` at `origin`. They include any tensor scale.
    pub fn load(&self, #[comptime] distribution: Distribution, origin: &Origin) -> Scales {
        intrinsic!(|scope| {
            let mut scales = self.load_blocks(scope, distribution, origin);
            if let Some(of_tensor) = self.load_tensor_scale(scope, distribution, origin) {
                let values =
                    under_tensor_scale::expand(scope, &scales.values, &of_tensor, self.scheme);
                scales.stored = Some(std::mem::replace(&mut scales.values, values).into());
            }
            scales
        })
    }

    /// Multiplies `tile` by the tensor scale of the matrix at `origin`. If the scheme's tensor
    /// scale is a divisor, it multiplies by the reciprocal. Without a tensor scale, it returns
    /// `tile` unchanged.
    ///
    /// Call it on the sums of a product whose operand was
    /// [without its tensor scale](crate::quant::QuantizedTensor::without_tensor_scale).
    pub fn apply_tensor_scale(&self, tile: &Tile, origin: &Origin) -> Tile {
        intrinsic!(
            |scope| match self.load_tensor_scale(scope, tile.distribution, origin) {
                Some(scale) => times_tensor_scale::expand(scope, tile, &scale, self.scheme),
                None => tile.__expand_clone_method(scope),
            }
        )
    }

    /// The tensor's scheme.
    pub fn scheme(&self) -> comptime_type!(Scheme) {
        intrinsic!(|_| self.scheme)
    }
}

#[cube]
fn times_tensor_scale(tile: &Tile, scale: &Tile, #[comptime] scheme: Scheme) -> Tile {
    tile * under_tensor_scale(&Tile::splat(scale.distribution(), 1.0), scale, scheme)
}

/// The values of `view`, one for each `block` of the tile of `distribution` at `origin`.
fn load_per_block(
    scope: &Scope,
    view: &ViewExpand,
    distribution: Distribution,
    origin: &OriginExpand,
    block: Block,
) -> TileExpand {
    let window = view.__expand_block_window_method(scope, distribution, origin, block);
    window.__expand_load_method(scope)
}

impl ScalesViewExpand {
    /// The scales as they are stored, and any zero points.
    fn load_blocks(
        &self,
        scope: &Scope,
        distribution: Distribution,
        origin: &OriginExpand,
    ) -> ScalesExpand {
        let block = self.scheme.block();
        let load = |view| load_per_block(scope, view, distribution, origin, block);
        ScalesExpand {
            zero_points: self.zero_points.as_ref().map(|it| load(it).into()),
            ..Scales::__expand_new(scope, &load(&self.scales), block)
        }
    }

    /// The tensor scale that goes with the tile of `distribution` at `origin`, if the scheme has one.
    pub(super) fn load_tensor_scale(
        &self,
        scope: &Scope,
        distribution: Distribution,
        origin: &OriginExpand,
    ) -> Option<TileExpand> {
        let scale = load_per_block(
            scope,
            self.tensor_scale.as_ref()?,
            distribution,
            origin,
            Block::Tensor,
        );
        Some(scale.__expand_unmasked_method(scope))
    }
}
