//! The epilogue: from a GEMM's accumulators to scaled, activated and quantised outputs.

#![allow(missing_docs, reason = "`CubeType` adds a struct with no docs")]

mod activation;
mod argument;
mod form;
mod pending;
mod spec;
mod strip;

pub use activation::Activation;
pub use argument::EpilogueArg;
use cubecl::{prelude::*, unexpanded};
use form::{Form, corner};
pub use pending::{PendingEpilogue, PendingEpilogueExpand};
pub use spec::{EpilogueSpec, Output};
pub(crate) use spec::{check_indices, count_groups};
use strip::Strip;

use crate::{
    Axis, Distribution, Lds, LdsExpand, Origin, OriginExpand, Tile, TileExpand, View,
    quant::{Block, QuantizedView},
    refuse,
};

/// Everything that follows a GEMM's main loop: scales, a bias, an activation, quantisation and the stores.
///
/// It is a kernel parameter. [`Plan::epilogue`](crate::Plan::epilogue) makes its argument from an
/// [`EpilogueSpec`].
#[derive(CubeType, Clone)]
#[expand(derive(Clone))]
pub struct Epilogue {
    alpha: ComptimeOption<f32>,
    /// One element without a gate. With a gate there are two: the gate's, and then that of `up`.
    halves: Sequence<Half>,
    c: ComptimeOption<Addend>,
    /// The weights of the rows, if there are any.
    weights: Sequence<Line>,
    /// The first row of each group, if the rows are in groups.
    offsets: ComptimeOption<View>,
    amax: ComptimeOption<View>,
    outputs: Sequence<Sink>,
    #[cube(comptime)]
    form: Form,
}

/// The scales and the biases of all the accumulators, or of one half of gated ones.
#[derive(CubeType, Clone)]
#[expand(derive(Clone))]
struct Half {
    scales: Sequence<Line>,
    biases: Sequence<Line>,
}

/// One value for each of the result's rows, or for each of its columns.
#[derive(CubeType, Clone)]
#[expand(derive(Clone))]
struct Line {
    view: View,
    /// With `None`, one value serves the whole result.
    #[cube(comptime)]
    axis: Option<Axis>,
}

/// The term `beta * c`.
#[derive(CubeType, Clone)]
#[expand(derive(Clone))]
struct Addend {
    beta: f32,
    view: View,
}

/// One output: the view that receives its values or codes, and its quantised view if it has one.
#[derive(CubeType, Clone)]
#[expand(derive(Clone))]
struct Sink {
    view: View,
    quantized: ComptimeOption<QuantizedView>,
}

#[cube]
impl Epilogue {
    /// Finishes and stores the tile at `origin`. The `accumulators` may have any distribution. The
    /// whole workgroup must call this.
    ///
    /// You can store the plan's tile in several calls, if each part holds whole blocks of any
    /// computed scales. Store each element only once, because on Hopper two stores may reach memory
    /// in either order. That rule does not apply if `c` is the output.
    ///
    /// Each lane stores 16 bytes at a time. If the lanes do not hold 16 consecutive bytes of a row
    /// already, the tile is [redistributed](Tile::redistribute_in) through `lds`. The epilogue puts
    /// a barrier before and after its use of LDS, so you can pass the LDS that your main loop used.
    /// No [asynchronous copy](crate::PendingCopy) to that LDS may still be in flight.
    pub fn store(&mut self, accumulators: &Tile, origin: &Origin, lds: &Lds) {
        self.start(accumulators.distribution(), origin)
            .finish(accumulators, lds);
    }

    /// Starts to load the scales and biases of the tile at `origin`, for accumulators of the
    /// distribution `held`. Call it before a short main loop to hide the latency of those loads.
    /// They then occupy registers during the loop.
    pub fn start(&mut self, #[comptime] held: Distribution, origin: &Origin) -> PendingEpilogue {
        let fault = comptime!(self.form.fault(held.shape()));
        if comptime!(fault.is_some()) {
            refuse(comptime!(fault.unwrap()));
        }
        let (epilogue, origin) = self.in_group(origin);
        let result = comptime!(self.form.result(held));
        let epilogue = epilogue.at(result, &origin);
        let strip = comptime!(epilogue.form.strip(result));
        let mut strips = Sequence::new();
        #[unroll]
        for number in 0..comptime!(result.registers() / strip.registers()) {
            strips.push(Strip::load(
                &epilogue,
                strip,
                &origin,
                comptime!(corner(result, strip, number)),
            ));
        }
        PendingEpilogue::new(epilogue, strips, held)
    }

    /// How many registers [`start`](Epilogue::start) occupies in each lane, for accumulators of the
    /// distribution `held`. The count assumes that the main loop starts from
    /// [`initial_sums`](PendingEpilogue::initial_sums).
    #[allow(unused_variables, reason = "they are used as the kernel is expanded")]
    pub fn registers(&self, #[comptime] held: Distribution) -> comptime_type!(usize) {
        intrinsic!(|_| {
            let result = self.form.result(held);
            let values = |line: LineExpand| {
                line.axis
                    .map_or(1, |it| result.reduced(it.other()).registers())
            };
            let mut lines = Vec::from_iter(self.weights.iter_cloned());
            for half in self.halves.iter_cloned() {
                lines.extend(half.scales.iter_cloned());
                lines
                    .extend((half.biases.iter_cloned()).filter(|_| !self.form.may_start_from_bias));
            }
            lines.into_iter().map(values).sum()
        })
    }

    /// If the rows are in groups: the epilogue of the group at `origin`, and the origin relative to
    /// that group.
    fn in_group(&self, origin: &Origin) -> (Epilogue, Origin) {
        #[comptime]
        match &self.offsets {
            ComptimeOption::None => (self.clone(), origin.clone()),
            ComptimeOption::Some(offsets) => {
                let group = origin.batch(0usize);
                let start = offsets.load_index(&Origin::at(0, group));
                let end = offsets.load_index(&Origin::at(0, group + 1));
                (
                    self.cut(Axis::Rows, start, end),
                    origin.with(origin.row() - start, origin.column()),
                )
            }
        }
    }

    /// This epilogue, specialised for whether tensor copies store a tile of `held` at `origin`.
    #[allow(unused_variables, reason = "they are used as the kernel is expanded")]
    fn at(&self, #[comptime] held: Distribution, origin: &Origin) -> Epilogue {
        intrinsic!(|scope| {
            let streams = |output: SinkExpand| {
                let window = output.view.__expand_window_method(scope, held, origin);
                window.__expand_streams_method(scope)
            };
            let mut epilogue = self.clone();
            if self.outputs.iter_cloned().all(streams) {
                epilogue.form = epilogue.form.streamed();
            }
            epilogue
        })
    }

    /// Restricts the epilogue to the result's rows or columns from `start` up to `end`. The kernel
    /// may compute those bounds. As in [`View::slice`], origins are then relative to `start`.
    /// Nothing outside the range is read, written or counted in an amax.
    pub fn slice(&self, #[comptime] axis: Axis, start: usize, end: usize) -> Epilogue {
        if comptime!(axis == Axis::Rows && self.offsets.is_some()) {
            refuse(comptime!(String::from(
                "a grouped epilogue keeps to the rows of each group by itself, so its rows cannot \
                 be sliced; call `store` on the whole epilogue"
            )));
        }
        self.cut(axis, start, end)
    }

    fn cut(&self, #[comptime] axis: Axis, start: usize, end: usize) -> Epilogue {
        let mut outputs = Sequence::new();
        #[unroll]
        for number in 0..self.outputs.len() {
            let output = &self.outputs[number];
            #[comptime]
            let quantized = match &output.quantized {
                ComptimeOption::Some(it) => ComptimeOption::new_Some(it.slice(axis, start, end)),
                ComptimeOption::None => ComptimeOption::new_None(),
            };
            let view = output.view.slice(axis, start, end);
            outputs.push(Sink { view, quantized });
        }
        #[comptime]
        let c = match &self.c {
            ComptimeOption::Some(c) => ComptimeOption::new_Some(Addend {
                beta: c.beta,
                view: c.view.slice(axis, start, end),
            }),
            ComptimeOption::None => ComptimeOption::new_None(),
        };
        let mut halves = Sequence::new();
        #[unroll]
        for number in 0..self.halves.len() {
            let half = &self.halves[number];
            halves.push(Half {
                scales: slice_lines(&half.scales, axis, start, end),
                biases: slice_lines(&half.biases, axis, start, end),
            });
        }
        Epilogue {
            alpha: self.alpha,
            halves,
            c,
            weights: slice_lines(&self.weights, axis, start, end),
            offsets: self.offsets.clone(),
            amax: self.amax.clone(),
            outputs,
            form: comptime!(self.form.clone()),
        }
    }
}

#[cube]
fn slice_lines(
    lines: &Sequence<Line>,
    #[comptime] axis: Axis,
    start: usize,
    end: usize,
) -> Sequence<Line> {
    let mut sliced = Sequence::new();
    #[unroll]
    for number in 0..lines.len() {
        let line = &lines[number];
        if comptime!(line.axis == Some(axis)) {
            let view = line.view.slice(axis, start, end);
            sliced.push(Line {
                view,
                axis: comptime!(line.axis),
            });
        } else {
            sliced.push(line.clone());
        }
    }
    sliced
}

/// The elements that share one value of a [`Line`] along `axis`.
fn line_block(axis: Option<Axis>) -> Block {
    axis.map_or(Block::Tensor, |axis| {
        [Block::Row, Block::Column][axis.index()]
    })
}

/// The values of `lines` for the tile at `origin`, each in the lanes that need it.
#[cube]
fn load_lines(
    lines: &Sequence<Line>,
    #[comptime] held: Distribution,
    origin: &Origin,
) -> Sequence<Tile> {
    let mut tiles = Sequence::new();
    #[unroll]
    for number in 0..lines.len() {
        let line = &lines[number];
        let block = comptime!(line_block(line.axis));
        tiles.push(
            line.view
                .block_window(held, origin, block)
                .load()
                .unmasked(),
        );
    }
    tiles
}

impl Epilogue {
    /// As [`store`](Self::store), but applies your `function` to each element after the activation.
    #[allow(unused_variables, reason = "only the expanded form runs")]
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

// `#[cube]` cannot declare a function that takes a closure, so this expansion is written by hand.
#[doc(hidden)]
impl EpilogueExpand {
    pub fn __expand_store_with_method(
        &mut self,
        scope: &Scope,
        accumulators: &TileExpand,
        origin: &OriginExpand,
        lds: &LdsExpand,
        function: impl Fn(&Scope, NativeExpand<f32>) -> NativeExpand<f32>,
    ) {
        let held = accumulators.__expand_distribution_method(scope);
        self.__expand_start_method(scope, held, origin)
            .started
            .__expand_finish_method(scope, accumulators, lds, Some(&function));
    }
}
