//! Computes and stores one strip, which is a part of a tile or the whole tile.

use cubecl::prelude::*;

use super::{
    Activation, Epilogue, Sink,
    activation::{activate, twice_gelu},
    form::Storage,
    load_lines,
};
use crate::{
    Axis, Distribution, Format, Lds, Origin, Tile, View,
    isa::{self, Operation},
    quant::{Block, InverseScales, QuantizedView, Scales},
};

/// A user's function of each element, as CubeCL expands a closure.
pub(super) type Function<'a> = &'a dyn Fn(&Scope, NativeExpand<f32>) -> NativeExpand<f32>;

#[derive(CubeType)]
#[expand(derive(Clone))]
pub(super) struct Strip {
    pub origin: Origin,
    /// One for each of the epilogue's halves.
    halves: Sequence<Values>,
    weights: Sequence<Tile>,
    #[cube(comptime)]
    held: Distribution,
    /// Where the strip starts in its tile.
    #[cube(comptime)]
    corner: [usize; 2],
}

/// The scales and biases of a strip, in the lanes that need them.
#[derive(CubeType)]
#[expand(derive(Clone))]
struct Values {
    scales: Sequence<Tile>,
    biases: Sequence<Tile>,
}

#[cube]
impl Strip {
    /// The strip at `corner` of the tile at `origin`.
    pub fn load(
        epilogue: &Epilogue,
        #[comptime] held: Distribution,
        origin: &Origin,
        #[comptime] corner: [usize; 2],
    ) -> Strip {
        let origin = origin.with(
            origin.row() + comptime!(corner[0]),
            origin.column() + comptime!(corner[1]),
        );
        let mut halves = Sequence::new();
        #[unroll]
        for number in 0..epilogue.halves.len() {
            let half = &epilogue.halves[number];
            halves.push(Values {
                scales: load_lines(&half.scales, held, &origin),
                biases: load_lines(&half.biases, held, &origin),
            });
        }
        Strip {
            halves,
            weights: load_lines(&epilogue.weights, held, &origin),
            origin,
            held,
            corner,
        }
    }

    /// Whether any of the strip lies inside `view`. That may be so even if it starts before row or
    /// column 0.
    pub fn meets(&self, view: &View) -> bool {
        let (down, across) = (
            comptime!(self.held.shape()[0] - 1),
            comptime!(self.held.shape()[1] - 1),
        );
        let has_rows = self.origin.row() + down < view.length(Axis::Rows) + down;
        let has_columns = self.origin.column() + across < view.length(Axis::Columns) + across;
        has_rows && has_columns
    }

    /// Finishes and stores this strip of the accumulators, which are in `halves`. With `has_bias`,
    /// they hold the bias already.
    pub fn finish(
        &self,
        epilogue: &Epilogue,
        halves: &Sequence<Tile>,
        lds: &Lds,
        #[comptime] has_bias: bool,
        #[comptime] function: Option<Function<'_>>,
    ) {
        let (activation, has_tanh) = (
            comptime!(epilogue.form.activation),
            isa::has(Operation::Tanh),
        );
        let coarse = comptime!(epilogue.form.is_coarse() && has_tanh);
        let is_gated = comptime!(epilogue.form.is_gated);
        let z = self.sum(epilogue, halves, 0usize, lds, has_bias);
        let activated = z.map(|z| activate(z, activation, coarse));
        let gated = if is_gated {
            activated * self.sum(epilogue, halves, 1usize, lds, has_bias)
        } else {
            activated
        };
        let result = scaled(
            &apply(&gated, function),
            ComptimeOption::new_None(),
            &self.weights,
        );

        #[comptime]
        if let ComptimeOption::Some(view) = &epilogue.amax {
            let amax = self
                .mask(&result, &epilogue.outputs.index(0usize).view)
                .amax(Block::Tensor);
            view.first_window(amax.distribution()).store_max(&amax);
        }
        let weights = self.weights.len();
        let is_last = comptime!(function.is_none() && !is_gated && weights == 0);
        let may_double = comptime!(coarse && activation == Activation::GeluTanh && is_last);
        #[unroll]
        for number in 0..epilogue.outputs.len() {
            let (output, storage) = (
                &epilogue.outputs[number],
                comptime!(epilogue.form.outputs[number]),
            );
            self.store(output, &z, &result, lds, storage, may_double);
        }
    }

    /// The value z before the activation, for one `half`. The result has no edge masks.
    fn sum(
        &self,
        epilogue: &Epilogue,
        halves: &Sequence<Tile>,
        #[comptime] half: usize,
        lds: &Lds,
        #[comptime] has_bias: bool,
    ) -> Tile {
        let (held, corner) = (comptime!(self.held), comptime!(self.corner));
        let values = self.halves.index(half);
        let mut z = halves
            .index(half)
            .slice(Axis::Rows, comptime!(corner[0]), comptime!(held.shape()[0]))
            .slice(
                Axis::Columns,
                comptime!(corner[1]),
                comptime!(held.shape()[1]),
            );
        z = scaled(&z, epilogue.alpha, &values.scales);
        #[comptime]
        if let ComptimeOption::Some(c) = &epilogue.c {
            let storage = comptime!(epilogue.form.c.unwrap());
            let wide = wide(held, comptime!(storage.format), lds, storage);
            let addends = c.view.window(wide, &self.origin).load().unmasked();
            z = z.zip(&addends.redistribute_in(held, lds), |z, value| {
                fma(c.beta, value, z)
            });
        }
        if comptime!(has_bias) {
            z
        } else {
            plus(&z, &values.biases)
        }
    }

    /// Stores `result` in one output. If `may_double` is set, `result` is the coarse GELU of `z`.
    fn store(
        &self,
        output: &Sink,
        z: &Tile,
        result: &Tile,
        lds: &Lds,
        #[comptime] storage: Storage,
        #[comptime] may_double: bool,
    ) {
        #[comptime]
        match &output.quantized {
            ComptimeOption::None => {
                let values = result.convert(comptime!(storage.format));
                let wide = widen(&values, lds, storage);
                if comptime!(storage.is_atomic) {
                    let window = output.view.window(wide.distribution(), &self.origin);
                    window.store_add(&wide);
                } else {
                    self.put(&wide, output);
                }
            }
            ComptimeOption::Some(tensor) => {
                let is_computed = tensor.computes_scales();
                if comptime!(is_computed) {
                    let values = if comptime!(may_double) {
                        twice_gelu(z)
                    } else {
                        result.clone()
                    };
                    // After `widen`, a block lies in a few lanes, so its amax is cheap.
                    let values = self.mask(&widen(&values, lds, storage), &output.view);
                    let (codes, scales) = quantize(&values, tensor, &self.origin, may_double);
                    // The codes go first, or the fence of a streamed store would wait for the
                    // scales' store.
                    self.put(&codes, output);
                    scales.store(&mut tensor.clone(), &self.origin);
                } else {
                    let scales = tensor.load_scales(comptime!(self.held), &self.origin);
                    let codes = result.quantize_with(&scales, tensor.scheme());
                    self.put(&widen(&codes, lds, storage), output);
                }
            }
        }
    }

    fn put(&self, tile: &Tile, output: &Sink) {
        output
            .view
            .window(tile.distribution(), &self.origin)
            .stream(tile);
    }

    /// `tile` with the edges that `view` has at this strip.
    fn mask(&self, tile: &Tile, view: &View) -> Tile {
        view.window(tile.distribution(), &self.origin).mask(tile)
    }
}

/// `tile` times `alpha` and its `scales`. A scalar factor is first multiplied into a vector of
/// scales. The tile itself is multiplied twice only if it has both row and column scales.
#[cube]
fn scaled(tile: &Tile, alpha: ComptimeOption<f32>, scales: &Sequence<Tile>) -> Tile {
    let count = scales.len();
    if comptime!(count == 0) {
        #[comptime]
        match alpha {
            ComptimeOption::Some(alpha) => tile.map(|z| z * alpha),
            ComptimeOption::None => tile.clone(),
        }
    } else {
        #[comptime]
        let first = match alpha {
            ComptimeOption::Some(alpha) => scales.index(0usize).map(|scale| alpha * scale),
            ComptimeOption::None => scales.index(0usize).clone(),
        };
        let last = scales.index(comptime!(count - 1));
        let (of_first, of_last) = (first.distribution(), last.distribution());
        if comptime!(count == 1) {
            tile * &first
        } else if comptime!([of_first, of_last].iter().any(|it| it.shape() == [1, 1])) {
            tile * (&first * last)
        } else {
            tile * &first * last
        }
    }
}

#[cube]
pub(super) fn plus(tile: &Tile, biases: &Sequence<Tile>) -> Tile {
    let mut sum = tile.clone();
    #[unroll]
    for number in 0..biases.len() {
        sum = sum.zip(&biases[number], |z, bias| z + bias);
    }
    sum
}

#[cube]
#[allow(unused_variables, reason = "they are used as the kernel is expanded")]
fn apply(tile: &Tile, #[comptime] function: Option<Function<'_>>) -> Tile {
    intrinsic!(
        |scope| tile.__expand_map_method(scope, |scope, d| function.map_or(d, |it| it(scope, d)))
    )
}

/// The same tile in a distribution for wide stores.
#[cube]
fn widen(tile: &Tile, lds: &Lds, #[comptime] storage: Storage) -> Tile {
    tile.redistribute_in(wide(tile.distribution(), tile.format(), lds, storage), lds)
}

/// [`Storage::wide`] for the LDS that was passed to the epilogue.
#[cube]
fn wide(
    #[comptime] held: Distribution,
    #[comptime] format: Format,
    lds: &Lds,
    #[comptime] storage: Storage,
) -> comptime_type!(Distribution) {
    let (room, bytes) = (lds.room(), lds.bytes());
    comptime!(storage.wide(held, format, room, bytes > 0))
}

/// The codes and the scales of `tile`. If `doubled` is set, `tile` holds twice the values to
/// quantise. Halving them here takes one multiplication for each block instead of one for each element.
#[cube]
fn quantize(
    tile: &Tile,
    tensor: &QuantizedView,
    origin: &Origin,
    #[comptime] doubled: bool,
) -> (Tile, Scales) {
    let scheme = tensor.scheme();
    if doubled {
        let amax = tile.amax(comptime!(scheme.block())).map(|amax| amax * 0.5);
        let scales = Scales::from_amax(&amax, scheme);
        let inverses = scales.inverse().values().map(|inverse| inverse * 0.5);
        (
            tile.quantize_by(&InverseScales::new(&inverses), scheme),
            scales,
        )
    } else {
        let quantized = tensor.quantize(tile, origin);
        (quantized.codes(), quantized.scales())
    }
}
