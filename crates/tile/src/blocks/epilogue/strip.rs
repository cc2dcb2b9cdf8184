//! Computes and stores one strip of a tile.

use cubecl::prelude::*;
use num_integer::lcm;

use super::{
    Float, Function,
    activation::{self, Activation},
    argument::Terms,
    shuffle::{Shuffle, is_wide},
};
use crate::{
    Axis, Distribution, Format, LdsExpand, Origin, OriginExpand, Tile, TileExpand, ViewExpand,
    WIDEST_ACCESS, WindowExpand,
    algebra::arch::{self, Operation, build::refuse},
    quant::{Block, InverseScales, QuantizedView, Scales},
};

/// No strip is cut shorter or narrower, since each has its own addresses and masks.
const LEAST_SIDE: usize = 64;

impl Terms<ViewExpand, Float> {
    /// Fails the kernel if a part of the plan's tile, of `shape`, cuts a block of computed scales.
    /// Each part would store a scale of its own in the one place.
    pub(super) fn check_part(&self, scope: &Scope, shape: [usize; 2]) {
        for (_, scales) in &self.outputs {
            let Some(view) = scales.as_ref().filter(|view| view.scales.writable) else {
                continue;
            };
            let (block, tile) = (view.scheme.block(), self.tile);
            if (0..2).any(|axis| shape[axis] < block.lengths()[axis].unwrap_or(tile[axis])) {
                refuse(
                    scope,
                    format!(
                        "a part of {shape:?} of a tile of {tile:?} does not hold whole blocks \
                     (`{block}`) of computed scales; give the epilogue parts that do"
                    ),
                );
            }
        }
    }

    /// How a strip of accumulators that are `held` so is held. Where they need no LDS there are
    /// several, so that the stores of one drain while the next is computed.
    pub(super) fn strip(&self, held: Distribution) -> Distribution {
        let is_direct = |strip, view: &ViewExpand| {
            view.is_contiguous(Axis::Columns) && is_wide(strip, view.format, Axis::Columns)
        };
        let cut = |larger: &Distribution, axis: Axis| {
            let blocks = self
                .outputs
                .iter()
                .filter_map(|output| output.1.as_ref())
                .map(|view| {
                    let length = view.scheme.block().lengths()[axis.index()];
                    length.or((!view.scales.writable).then_some(1))
                });
            let multiple = blocks.fold(LEAST_SIDE, |multiple, length| {
                lcm(multiple, length.unwrap_or(held.shape()[axis.index()]))
            });
            let (strip, repeat) = larger.without_repeat(axis, multiple)?;
            let mut views = self
                .outputs
                .iter()
                .map(|output| &output.0)
                .chain(self.c.iter().map(|c| &c.1));
            let fits =
                repeat.step == strip.shape()[axis.index()] && repeat.step.is_multiple_of(multiple);
            (fits && self.amax.is_none() && views.all(|view| is_direct(strip, view)))
                .then_some(strip)
        };
        let smaller =
            |larger: &Distribution| Axis::BOTH.into_iter().find_map(|axis| cut(larger, axis));
        std::iter::successors(Some(held), smaller)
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
    pub biases: Vec<TileExpand>,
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

pub(super) fn plus(scope: &Scope, tile: TileExpand, biases: &[TileExpand]) -> TileExpand {
    let add = |scope: &Scope, z: Float, bias| z.__expand_add_method(scope, bias);
    biases
        .iter()
        .fold(tile, |z, bias| z.__expand_zip_method(scope, bias, add))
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
        function: Option<Function<'_>>,
    ) {
        let scope = self.scope;
        let narrow = |(elements, _): &(ViewExpand, _)| {
            elements.format.bytes() == 1 || elements.format == Format::Bf16
        };
        let coarse =
            terms.outputs.iter().all(narrow) && arch::host_of(scope, Operation::Tanh).is_some();
        let z = self.sum(terms, accumulators);
        let result = z.__expand_map_method(scope, |scope, z| {
            let d = activation::activate::expand(scope, z, terms.activation, coarse);
            function.map_or(d, |function| function(scope, d))
        });
        let may_double = coarse && terms.activation == Activation::GeluTanh && function.is_none();
        if let Some(view) = &terms.amax {
            let amax = self
                .masked(&result, &terms.outputs[0].0)
                .__expand_amax_method(scope, Block::Tensor);
            view.__expand_first_window_method(scope, amax.distribution)
                .__expand_store_max_method(scope, &amax);
        }
        for (elements, scales) in &terms.outputs {
            let tile = match scales {
                None => self.widened(
                    result.__expand_convert_method(scope, elements.format),
                    elements,
                ),
                Some(view) if !view.scales.writable => {
                    let (held, origin) = (z.distribution, &self.strip.origin);
                    let scales = view.__expand_load_scales_method(scope, held, origin);
                    self.widened(
                        result.__expand_quantize_with_method(scope, &scales, view.scheme),
                        elements,
                    )
                }
                Some(view) => {
                    let source = match may_double {
                        true => z.__expand_map_method(scope, activation::twice_gelu::expand),
                        false => result.clone(),
                    };
                    // After the shuffle a block lies in a few lanes, where its amax is cheap.
                    let source = self.masked(&self.widened(source, elements), elements);
                    quantize::expand(
                        scope,
                        &source,
                        &mut view.clone(),
                        &self.strip.origin,
                        may_double,
                    )
                }
            };
            self.window(elements, tile.distribution)
                .__expand_store_method(scope, &tile);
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
        let mut z = accumulators.clone();
        for factor in &factors {
            z = z.__expand_zip_method(scope, factor, times);
        }
        if let Some((beta, c)) = &terms.c {
            z = z.__expand_zip_method(scope, &self.read(c, held), |scope, z, c| {
                fma::expand(scope, *beta, c, z)
            });
        }
        plus(scope, z, &self.strip.biases).__expand_unmasked_method(scope)
    }

    /// The tile of `view`, `held` as the accumulators are.
    fn read(&self, view: &ViewExpand, held: Distribution) -> TileExpand {
        let load = |held| self.window(view, held).__expand_load_method(self.scope);
        match self.shuffle(view, held, view.format, true) {
            Some(shuffle) => shuffle
                .run(self.scope, &load(shuffle.whole[0]), self.lds)
                .part(self.scope, held, [0, 0]),
            None => load(held),
        }
    }

    /// The same tile, held for wide stores to `view`.
    fn widened(&self, tile: TileExpand, view: &ViewExpand) -> TileExpand {
        match self.shuffle(view, tile.distribution, tile.format, false) {
            Some(shuffle) => shuffle.run(self.scope, &tile, self.lds),
            None => tile,
        }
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
            &arch::target(self.scope)?,
            held,
            runs,
            format,
            self.lds.bytes,
            backwards,
        )
        .inspect_err(|error| refuse(self.scope, error))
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

/// Stores the scales of `tile` and gives its elements. If it is `doubled`, they are those of half
/// of it, which takes one product for each block instead of one for each element.
#[cube]
fn quantize(
    tile: &Tile,
    view: &mut QuantizedView,
    origin: &Origin,
    #[comptime] doubled: bool,
) -> Tile {
    let scheme = view.scheme();
    if doubled {
        let amax = tile.amax(comptime!(scheme.block())).map(|amax| amax * 0.5);
        let scales = Scales::from_amax(&amax, scheme);
        scales.store(view, origin);
        let inverses = scales.inverse().values().map(|inverse| inverse * 0.5);
        tile.quantize_by(&InverseScales::new(&inverses), scheme)
    } else {
        let quantized = tile.quantize(scheme);
        quantized.scales().store(view, origin);
        quantized.codes()
    }
}
