//! Computes and stores one strip of a tile's columns.

use cubecl::prelude::*;
use num_integer::lcm;

use super::{
    Float, activation,
    argument::Terms,
    shuffle::{Shuffle, is_wide},
    spec::Scaling,
};
use crate::{
    Axis, Distribution, Format, LdsExpand, OriginExpand, Overflow, Tile, TileExpand, ViewExpand,
    WIDEST_ACCESS, WindowExpand,
    isa::{self, Operation},
    quant::{Block, Scales},
};

/// No strip is narrower, since each has its own addresses and masks.
const LEAST_WIDTH: usize = 64;

impl Terms<ViewExpand, Float> {
    /// How a strip of accumulators that are `held` so is held. Where they need no LDS there are
    /// several, so that the stores of one drain while the next is computed.
    pub(super) fn strip(&self, held: Distribution) -> Distribution {
        let multiple =
            self.outputs
                .iter()
                .fold(LEAST_WIDTH, |multiple, (_, scales)| match scales {
                    Some((Scaling::Computed(scheme) | Scaling::Supplied(scheme), _)) => lcm(
                        multiple,
                        scheme.block().lengths()[1].unwrap_or(held.shape()[1]),
                    ),
                    None => multiple,
                });
        let is_direct = |strip, view: &ViewExpand| {
            view.is_contiguous(Axis::Columns) && is_wide(strip, view.format, Axis::Columns)
        };
        let narrower = |wider: &Distribution| {
            let (strip, repeat) = wider.without_repeat(Axis::Columns, multiple)?;
            let mut views = self
                .outputs
                .iter()
                .map(|output| &output.0)
                .chain(self.c.iter().map(|c| &c.1));
            let fits = repeat.step == strip.shape()[1] && repeat.step.is_multiple_of(multiple);
            (fits && self.amax.is_none() && views.all(|view| is_direct(strip, view)))
                .then_some(strip)
        };
        std::iter::successors(Some(held), narrower)
            .last()
            .unwrap_or(held)
    }
}

#[derive(Clone)]
pub(super) struct Strip {
    pub held: Distribution,
    pub origin: OriginExpand,
    /// The values of its rows and columns, in the lanes that need them.
    factors: Vec<TileExpand>,
    biases: Vec<TileExpand>,
}

impl Strip {
    pub fn load(
        scope: &Scope,
        terms: &Terms<ViewExpand, Float>,
        held: Distribution,
        origin: OriginExpand,
    ) -> Self {
        let [factors, biases] = [&terms.scales, &terms.bias].map(|views| {
            let load = |(view, block): (&Option<ViewExpand>, _)| {
                let window = view
                    .as_ref()?
                    .__expand_block_window_method(scope, held, &origin, block);
                Some(
                    window
                        .__expand_load_method(scope)
                        .__expand_unmasked_method(scope),
                )
            };
            views
                .iter()
                .zip([Block::Row, Block::Column])
                .filter_map(load)
                .collect()
        });
        Strip {
            held,
            origin,
            factors,
            biases,
        }
    }
}

/// A strip, with what it needs to be finished.
pub(super) struct Site<'a> {
    pub scope: &'a Scope,
    pub strip: &'a Strip,
    pub lds: &'a LdsExpand,
}

impl Site<'_> {
    pub fn finish(
        &self,
        terms: &Terms<ViewExpand, Float>,
        accumulators: &TileExpand,
        function: impl Fn(&Scope, Float) -> Float,
    ) {
        let scope = self.scope;
        let narrow = |(elements, _): &(ViewExpand, _)| {
            elements.format.bytes() == 1 || elements.format == Format::Bf16
        };
        let coarse =
            terms.outputs.iter().all(narrow) && isa::host_of(scope, Operation::Tanh).is_some();
        let result = self
            .sum(terms, accumulators)
            .__expand_map_method(scope, |scope, z| {
                function(
                    scope,
                    activation::activate::expand(scope, z, terms.activation, coarse),
                )
            });
        if let Some(view) = &terms.amax {
            let amax = self
                .masked(&result, &terms.outputs[0].0)
                .__expand_amax_method(scope, Block::Tensor);
            view.__expand_first_window_method(scope, amax.distribution)
                .__expand_store_max_method(scope, &amax);
        }
        for (elements, scales) in &terms.outputs {
            self.write(&result, elements, scales.as_ref());
        }
    }

    /// z, with no edges.
    fn sum(&self, terms: &Terms<ViewExpand, Float>, accumulators: &TileExpand) -> TileExpand {
        let (scope, held) = (self.scope, accumulators.distribution);
        let mut factors = self.strip.factors.clone();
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
        for bias in &self.strip.biases {
            z = z.__expand_zip_method(scope, bias, |scope, z, bias| {
                z.__expand_add_method(scope, bias)
            });
        }
        z.__expand_unmasked_method(scope)
    }

    /// The tile of `view`, `held` as the accumulators are.
    fn read(&self, view: &ViewExpand, held: Distribution) -> TileExpand {
        let load = |held| self.window(view, held).__expand_load_method(self.scope);
        match self.shuffle(view, held, view.format, true) {
            Some(shuffle) => shuffle
                .run(self.scope, &load(shuffle.whole[0]), self.lds)
                .part(self.scope, held, 0),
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
                    &self.strip.origin,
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
                    .__expand_store_method(scope, &mut scales.clone(), &self.strip.origin);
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
        WindowExpand::new(self.scope, view, held, &self.strip.origin)
    }

    fn masked(&self, tile: &TileExpand, view: &ViewExpand) -> TileExpand {
        self.window(view, tile.distribution)
            .__expand_mask_method(self.scope, tile)
    }
}
