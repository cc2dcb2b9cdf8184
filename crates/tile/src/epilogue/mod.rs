//! The epilogue: from a GEMM's accumulators to scaled, activated and quantised outputs.

mod activation;
mod argument;
mod fragments;
mod shuffle;
mod spec;

use cubecl::{prelude::*, unexpanded};

pub use activation::Activation;
pub use argument::EpilogueArg;
use argument::Terms;
pub use fragments::{Fragments, FragmentsExpand};
use shuffle::{Shuffle, is_wide};
use spec::Scaling;
pub use spec::{EpilogueSpec, Output};

use crate::{
    Axis, Distribution, Format, Lds, LdsExpand, Origin, OriginExpand, Overflow, Tile, TileExpand,
    ViewExpand, WIDEST_ACCESS, WindowExpand,
    isa::{self, Operation},
    kernel::kernel_type,
    quant::{Block, Scales},
};

type Float = NativeExpand<f32>;

kernel_type! {
    /// All that follows a GEMM's main loop. It is a kernel parameter, which
    /// [`Plan::epilogue`](crate::Plan::epilogue) makes from an [`EpilogueSpec`].
    Epilogue => EpilogueExpand {
        terms: Terms<ViewExpand, Float>,
    }
}

impl IntoMut for EpilogueExpand {
    fn into_mut(self, _: &Scope) -> Self {
        self
    }
}

#[allow(unused_variables, reason = "only the expanded forms run")]
impl Epilogue {
    /// Finishes and stores the tile at `origin`, whose `accumulators` may have any distribution.
    /// The whole workgroup must call it.
    ///
    /// Lanes store 16 bytes at a time. Unless they hold that much of a row already, the tile
    /// passes through `lds`, in several passes if that is small. There are barriers round that, so
    /// the main loop's LDS will do, once no [asynchronous copy](crate::PendingCopy) is under way.
    pub fn store(&mut self, accumulators: &Tile, origin: &Origin, lds: &Lds) {
        unexpanded!()
    }

    /// As [`store`](Self::store), with a `function` of the caller's own after the activation.
    pub fn store_with(
        &mut self,
        accumulators: &Tile,
        origin: &Origin,
        lds: &Lds,
        function: impl Fn(f32) -> f32,
    ) {
        unexpanded!()
    }
}

#[doc(hidden)]
impl EpilogueExpand {
    pub fn __expand_store_method(
        &mut self,
        scope: &Scope,
        accumulators: &TileExpand,
        origin: &OriginExpand,
        lds: &LdsExpand,
    ) {
        self.__expand_store_with_method(scope, accumulators, origin, lds, |_, d| d);
    }

    pub fn __expand_store_with_method(
        &mut self,
        scope: &Scope,
        accumulators: &TileExpand,
        origin: &OriginExpand,
        lds: &LdsExpand,
        function: impl Fn(&Scope, Float) -> Float,
    ) {
        let (site, terms) = (Site { scope, origin, lds }, &self.terms);
        let narrow = |(elements, _): &(ViewExpand, _)| {
            elements.format.bytes() == 1 || elements.format == Format::Bf16
        };
        let coarse =
            terms.outputs.iter().all(narrow) && isa::host_of(scope, Operation::Tanh).is_some();
        let result = site
            .sum(terms, accumulators)
            .__expand_map_method(scope, |scope, z| {
                function(
                    scope,
                    activation::activate::expand(scope, z, terms.activation, coarse),
                )
            });
        if let Some(view) = &terms.amax {
            let amax = site
                .masked(&result, &terms.outputs[0].0)
                .__expand_amax_method(scope, Block::Tensor);
            view.__expand_first_window_method(scope, amax.distribution)
                .__expand_store_max_method(scope, &amax);
        }
        for (elements, scales) in &terms.outputs {
            site.write(&result, elements, scales.as_ref());
        }
    }
}

/// The tile that one call works on.
struct Site<'a> {
    scope: &'a Scope,
    origin: &'a OriginExpand,
    lds: &'a LdsExpand,
}

impl Site<'_> {
    /// z, with no edges.
    fn sum(&self, terms: &Terms<ViewExpand, Float>, accumulators: &TileExpand) -> TileExpand {
        let (scope, held) = (self.scope, accumulators.distribution);
        let vectors = |views: &[Option<ViewExpand>; 2]| {
            let load = |axis: Axis| Some(self.vector(views[axis.index()].as_ref()?, held, axis));
            Axis::BOTH.into_iter().filter_map(load).collect::<Vec<_>>()
        };
        let (mut factors, biases) = (vectors(&terms.scales), vectors(&terms.bias));
        let times = |scope: &Scope, a: Float, b: Float| a.__expand_mul_method(scope, b);
        match (terms.alpha, factors.first_mut()) {
            (Some(alpha), Some(first)) => {
                *first = first.__expand_map_method(scope, |scope, scale| times(scope, alpha, scale))
            }
            (Some(alpha), None) => factors.push(Tile::__expand_splat(scope, held, alpha)),
            (None, _) => {}
        }
        let mut z = accumulators.read(scope);
        for factor in &factors {
            z = z.__expand_zip_method(scope, factor, times);
        }
        if let Some((beta, c)) = &terms.c {
            z = z.__expand_zip_method(scope, &self.read(c, held), |scope, z, c| {
                fma::expand(scope, *beta, c, z)
            });
        }
        for bias in &biases {
            z = z.__expand_zip_method(scope, bias, |scope, z, bias| {
                z.__expand_add_method(scope, bias)
            });
        }
        z.__expand_unmasked_method(scope)
    }

    /// The values of the tile's rows or columns, in the lanes that need them.
    fn vector(&self, view: &ViewExpand, held: Distribution, axis: Axis) -> TileExpand {
        let block = [Block::Row, Block::Column][axis.index()];
        let window = view.__expand_block_window_method(self.scope, held, self.origin, block);
        window
            .__expand_load_method(self.scope)
            .__expand_unmasked_method(self.scope)
    }

    /// The tile of `view`, `held` as the accumulators are.
    fn read(&self, view: &ViewExpand, held: Distribution) -> TileExpand {
        let load = |held| self.window(view, held).__expand_load_method(self.scope);
        match self.shuffle(view, held, view.format, true) {
            Some(shuffle) => shuffle
                .run(self.scope, &load(shuffle.whole[0]), self.lds)
                .renumbered(self.scope, held),
            None => load(held),
        }
    }

    fn write(
        &self,
        result: &TileExpand,
        view: &ViewExpand,
        scales: Option<&(Scaling, ViewExpand)>,
    ) {
        let scope = self.scope;
        let widened =
            |tile: TileExpand| match self.shuffle(view, tile.distribution, tile.format, false) {
                Some(shuffle) => shuffle.run(scope, &tile, self.lds),
                None => tile,
            };
        let elements = match scales {
            None => widened(result.converted(scope, view.format, Overflow::default())),
            Some((Scaling::Supplied(scheme), scales)) => {
                let scales = Scales::__expand_load(
                    scope,
                    scales,
                    result.distribution,
                    self.origin,
                    scheme.block(),
                );
                widened(result.__expand_quantize_with_method(scope, &scales, *scheme))
            }
            // After the shuffle a block lies in a few lanes, where its amax is cheap.
            Some((Scaling::Computed(scheme), scales)) => {
                let quantized = self
                    .masked(&widened(result.clone()), view)
                    .__expand_quantize_method(scope, *scheme);
                quantized
                    .__expand_scales_method(scope)
                    .__expand_store_method(scope, &mut scales.clone(), self.origin);
                quantized.__expand_elements_method(scope)
            }
        };
        self.window(view, elements.distribution)
            .__expand_store_method(scope, &elements);
    }

    /// The trip in `format` that wide accesses to `view` need, if they need one.
    fn shuffle(
        &self,
        view: &ViewExpand,
        held: Distribution,
        format: Format,
        backwards: bool,
    ) -> Option<Shuffle> {
        let axis = [Axis::Columns, Axis::Rows]
            .into_iter()
            .find(|&axis| view.is_contiguous(axis))
            .unwrap_or(Axis::Columns);
        if is_wide(held, view.format, axis) {
            return None;
        }
        let runs = (axis, WIDEST_ACCESS / view.format.bytes());
        Shuffle::new(
            &isa::target(self.scope)?,
            held,
            runs,
            format,
            self.lds.bytes,
            backwards,
        )
        .inspect_err(|error| self.scope.push_error(error.to_string()))
        .ok()
    }

    fn window(&self, view: &ViewExpand, held: Distribution) -> WindowExpand {
        WindowExpand::new(self.scope, view, held, self.origin)
    }

    fn masked(&self, tile: &TileExpand, view: &ViewExpand) -> TileExpand {
        self.window(view, tile.distribution)
            .__expand_mask_method(self.scope, tile)
    }
}
