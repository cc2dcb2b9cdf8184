//! The scales of a tile's blocks and their reciprocals: two types, so that neither passes for the
//! other.

use cubecl::prelude::*;

use super::{Block, Scheme, arithmetic};
use crate::{
    Distribution, Origin, OriginExpand, Tile, TileExpand, View, ViewExpand, Window, WindowExpand,
    kernel::{emitter::Emitter, kernel_type},
};

kernel_type! {
    /// For each block of a tile, the `s` that dequantises it: `x = q * s`.
    Scales => ScalesExpand {
        pub(super) values: TileExpand,
        pub(super) block: Block,
        /// The scheme that computed them, if one did.
        pub(super) scheme: Option<Scheme>,
    }
}

kernel_type! {
    /// For each block of a tile, the `r` that quantises it: `q = x * r`. Transformer Engine calls
    /// this the scale.
    InverseScales => InverseScalesExpand {
        pub(super) values: TileExpand,
    }
}

impl IntoMut for ScalesExpand {
    fn into_mut(self, _: &Scope) -> Self {
        self
    }
}

impl IntoMut for InverseScalesExpand {
    fn into_mut(self, _: &Scope) -> Self {
        self
    }
}

#[cube]
impl View {
    /// In a view with one element for each `block` of some tensor, the window that goes with that
    /// tensor's window of `distribution` at `origin`. The origin is a whole number of tiles.
    ///
    /// With [`Block::Column`] it reads a vector of weights or biases that all rows share.
    pub fn block_window(
        &self,
        #[comptime] distribution: Distribution,
        origin: &Origin,
        #[comptime] block: Block,
    ) -> Window {
        intrinsic!(|scope| {
            let per_block = distribution.per_block(block.within(distribution.shape()));
            let per_block = per_block.unwrap_or_else(|error| {
                scope.push_error(error.to_string());
                distribution
            });
            block_window(scope, self, per_block, origin, block)
        })
    }
}

fn block_window(
    scope: &Scope,
    view: &ViewExpand,
    per_block: Distribution,
    origin: &OriginExpand,
    block: Block,
) -> WindowExpand {
    let emitter = Emitter::new(scope);
    let corner = [0, 1].map(|axis| match block.lengths()[axis] {
        Some(length) => emitter.div(origin.corner()[axis], length.max(1)),
        None => 0.into(),
    });
    let step = |axis: usize| {
        let (step, length) = (origin.steps[axis]?, block.lengths()[axis]?);
        if !step.is_multiple_of(length) {
            scope.push_error(format!("tiles that lie {step} apart cut blocks of {block}"));
        }
        step.checked_div(length)
    };
    let origin = OriginExpand {
        steps: [0, 1].map(step),
        ..origin.replaced(corner)
    };
    WindowExpand::new(scope, view, per_block, &origin)
}

#[cube]
impl Scales {
    /// The scales that `scheme` gives blocks whose greatest magnitudes are `amax`.
    pub fn from_amax(amax: &Tile, #[comptime] scheme: Scheme) -> Scales {
        intrinsic!(|scope| {
            let scale = |scope: &Scope, amax| arithmetic::scale::expand(scope, amax, scheme);
            ScalesExpand {
                values: amax.__expand_map_method(scope, scale),
                block: scheme.block(),
                scheme: Some(scheme),
            }
        })
    }

    /// Any `values`, one for each `block`.
    pub fn new(values: &Tile, #[comptime] block: Block) -> Scales {
        intrinsic!(|scope| ScalesExpand {
            values: values.read(scope),
            block,
            scheme: None,
        })
    }

    /// From `view`, the scales of the tile of `distribution` at `origin`.
    pub fn load(
        view: &View,
        #[comptime] distribution: Distribution,
        origin: &Origin,
        #[comptime] block: Block,
    ) -> Scales {
        let values = view.block_window(distribution, origin, block).load();
        Scales::new(&values, block)
    }

    /// Stores them in `view`, for the tile at `origin`.
    pub fn store(&self, view: &mut View, origin: &Origin) {
        intrinsic!(|scope| {
            if let Some(Err(error)) = self.scheme.map(|it| it.check_scale_format(view.format)) {
                return scope.push_error(error.to_string());
            }
            block_window(scope, view, self.values.distribution, origin, self.block)
                .__expand_store_method(scope, &self.values)
        })
    }

    /// One value for each block.
    pub fn values(&self) -> Tile {
        intrinsic!(|_| self.values.clone())
    }

    /// `1 / s`, rounded once.
    pub fn inverse(&self) -> InverseScales {
        intrinsic!(|scope| {
            let invert = |scope: &Scope, scale| match self.scheme {
                Some(it) => arithmetic::reciprocal::expand(scope, scale, it.recipe().rounding),
                None => arithmetic::divide::expand(scope, 1.0.into(), scale),
            };
            InverseScalesExpand {
                values: self.values.__expand_map_method(scope, invert),
            }
        })
    }
}

#[cube]
impl InverseScales {
    /// Any `values`, one for each block.
    pub fn new(values: &Tile) -> InverseScales {
        intrinsic!(|scope| InverseScalesExpand {
            values: values.read(scope)
        })
    }

    /// From `view`, the inverse scales of the tile of `distribution` at `origin`.
    pub fn load(
        view: &View,
        #[comptime] distribution: Distribution,
        origin: &Origin,
        #[comptime] block: Block,
    ) -> InverseScales {
        InverseScales::new(&view.block_window(distribution, origin, block).load())
    }

    /// One value for each block.
    pub fn values(&self) -> Tile {
        intrinsic!(|_| self.values.clone())
    }
}
