//! Checks an epilogue's tensors, and carries them into the kernel.

use cubecl::prelude::*;

use super::{
    Activation, AddendExpand, Epilogue, EpilogueExpand, EpilogueSpec, HalfExpand, LineExpand,
    SinkExpand,
    form::{Form, Storage},
    line_block,
    spec::{Destination, check_indices, count_groups},
};
use crate::{
    Assume, Axis, Descriptor, Distribution, Error, Format, Plan, TensorView, View, ViewArg,
    ViewExpand,
    isa::{Operation, has},
    quant::{Division, QuantizedArg, QuantizedTensor, QuantizedView, QuantizedViewExpand, Scheme},
};

/// An epilogue's views `V`, scalars `S` and outputs `O`. The same struct holds the launch
/// arguments, then the JIT key, and then the values inside the kernel.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Terms<V, S, O> {
    /// The plan's tile, which a kernel may store in parts.
    tile: [usize; 2],
    alpha: Option<S>,
    /// The scales of the rows, of the columns, and of the columns of `up` if there is a gate.
    /// `bias` has the same order.
    scales: [Option<V>; 3],
    /// Whether the row scales, and whether the column scales, are one value for the whole result.
    are_single: [bool; 2],
    c: Option<(S, V)>,
    bias: [Option<V>; 3],
    activation: Activation,
    is_gated: bool,
    weights: Option<V>,
    offsets: Option<V>,
    amax: Option<V>,
    outputs: Vec<O>,
}

impl<V, S, O> Terms<V, S, O> {
    /// Visits every view and scalar, always in the order of the kernel's parameters.
    fn map<W, T, P, C>(
        self,
        context: &mut C,
        view: fn(V, &mut C) -> W,
        number: fn(S, &mut C) -> T,
        output: fn(O, &mut C) -> P,
    ) -> Terms<W, T, P> {
        Terms {
            tile: self.tile,
            are_single: self.are_single,
            alpha: self.alpha.map(|alpha| number(alpha, context)),
            scales: self
                .scales
                .map(|scales| scales.map(|scales| view(scales, context))),
            c: self
                .c
                .map(|(beta, c)| (number(beta, context), view(c, context))),
            bias: self.bias.map(|bias| bias.map(|bias| view(bias, context))),
            activation: self.activation,
            is_gated: self.is_gated,
            weights: self.weights.map(|weights| view(weights, context)),
            offsets: self.offsets.map(|offsets| view(offsets, context)),
            amax: self.amax.map(|amax| view(amax, context)),
            outputs: (self.outputs.into_iter())
                .map(|it| output(it, context))
                .collect(),
        }
    }
}

/// The launch argument for an [`Epilogue`], from [`Plan::epilogue`].
#[derive(Clone, Debug)]
pub struct EpilogueArg(Terms<ViewArg, f32, Destination<ViewArg, QuantizedArg>>);

/// The bytes of LDS that streamed stores leave free for reductions across waves.
const LEFT_FOR_REDUCTIONS: usize = 2048;

impl EpilogueArg {
    /// Makes `plan` [stream](Plan::stream) all the outputs, through at most `lds` bytes of LDS in
    /// total. It does nothing unless every output can be streamed.
    pub fn stream(&mut self, plan: &mut Plan, lds: usize) {
        let left = plan
            .target()
            .lds_limit
            .saturating_sub(plan.lds_bytes() + LEFT_FOR_REDUCTIONS);
        let each = lds.min(left) / self.0.outputs.len();
        let outputs = self.0.outputs.iter_mut().map(|output| match output {
            Destination::Plain(it) => Some(it),
            Destination::Scaled(it) | Destination::Quantized(it) => Some(it.codes_mut()),
            Destination::Scattered { .. } => None,
        });
        // A tensor copy can neither scatter, nor stop at the end of a group.
        let outputs = outputs.collect::<Option<Vec<_>>>();
        if let Some(outputs) = outputs.filter(|_| self.0.offsets.is_none())
            && outputs.iter().all(|output| plan.can_stream(output, each))
        {
            outputs
                .into_iter()
                .for_each(|output| plan.stream(output, each));
        }
    }
}

type Key<T> = <T as LaunchArg>::CompilationArg;

impl LaunchArg for Epilogue {
    type RuntimeArg = EpilogueArg;
    type CompilationArg = Terms<Key<View>, (), Destination<Key<View>, Key<QuantizedView>>>;

    fn register(arg: EpilogueArg, launcher: &mut KernelLauncher) -> Self::CompilationArg {
        use Destination::{Plain, Quantized, Scaled, Scattered};
        let output = |output, launcher: &mut KernelLauncher| match output {
            Plain(it) => Plain(View::register(it, launcher)),
            Scaled(it) => Scaled(QuantizedView::register(it, launcher)),
            Quantized(it) => Quantized(QuantizedView::register(it, launcher)),
            Scattered {
                target, indices, ..
            } => Scattered {
                target: View::register(target, launcher),
                indices: View::register(indices, launcher),
                // The plan does the zeroing, so `scatter_add` and `scatter_sum` share one kernel.
                is_zeroed: false,
            },
        };
        (arg.0).map(
            launcher,
            View::register,
            <f32 as LaunchArg>::register,
            output,
        )
    }

    fn expand(key: &Self::CompilationArg, builder: &mut KernelBuilder) -> EpilogueExpand {
        let terms = key.clone().map(
            builder,
            |key, builder| View::expand(&key, builder),
            |(), builder| <f32 as LaunchArg>::expand(&(), builder),
            expand_output,
        );
        terms.into_epilogue(&builder.scope)
    }
}

/// An output inside the kernel: the view that receives its values or codes, its quantised view if
/// it has one, and whether the values are added atomically.
type ExpandedOutput = (ViewExpand, Option<QuantizedViewExpand>, bool);

impl Terms<ViewExpand, NativeExpand<f32>, ExpandedOutput> {
    fn into_epilogue(self, scope: &Scope) -> EpilogueExpand {
        let storage = |view: &ViewExpand, is_atomic| Storage {
            format: view.__expand_format_method(scope),
            contiguous: [Axis::Columns, Axis::Rows]
                .into_iter()
                .find(|&axis| view.__expand_is_contiguous_method(scope, axis)),
            needs_no_move: false,
            is_atomic,
            adds_vectors: has::expand(scope, Operation::AddFloats { count: 4 }),
        };
        let is_scaled = self.alpha.is_some() || self.scales.iter().any(Option::is_some);
        let block = |it: &QuantizedViewExpand| {
            let scheme = it.__expand_scheme_method(scope);
            (scheme.block(), it.__expand_computes_scales_method(scope))
        };
        let form = Form {
            tile: self.tile,
            activation: self.activation,
            outputs: self.outputs.iter().map(|it| storage(&it.0, it.2)).collect(),
            blocks: self
                .outputs
                .iter()
                .flat_map(|it| &it.1)
                .map(block)
                .collect(),
            c: self.c.as_ref().map(|it| storage(&it.1, false)),
            has_amax: self.amax.is_some(),
            may_start_from_bias: !is_scaled && !self.is_gated,
            is_gated: self.is_gated,
        };
        let lines = |views: [Option<ViewExpand>; 2], are_single: [bool; 2]| {
            let line = |(view, axis): (Option<_>, Axis)| {
                let axis = (!are_single[axis.index()]).then_some(axis);
                Some(LineExpand { view: view?, axis })
            };
            sequence(scope, views.into_iter().zip(Axis::BOTH).filter_map(line))
        };
        let half = |half: usize| {
            let of_half = |views: &[Option<_>; 3]| [views[0].clone(), views[1 + half].clone()];
            HalfExpand {
                scales: lines(of_half(&self.scales), self.are_single),
                biases: lines(of_half(&self.bias), [false; 2]),
            }
        };
        let halves = sequence(scope, (0..=usize::from(self.is_gated)).map(half));
        let sink = |(view, quantized, _): ExpandedOutput| SinkExpand {
            view,
            quantized: option(quantized),
        };
        EpilogueExpand {
            alpha: option(self.alpha),
            halves,
            c: option(self.c.map(|(beta, view)| AddendExpand { beta, view })),
            weights: lines([self.weights, None], [false; 2]),
            offsets: option(self.offsets),
            amax: option(self.amax),
            outputs: sequence(scope, self.outputs.into_iter().map(sink)),
            form,
        }
    }
}

fn option<T: CubeType>(value: Option<T::ExpandType>) -> ComptimeOptionExpand<T> {
    value.map_or(ComptimeOptionExpand::None, ComptimeOptionExpand::Some)
}

fn sequence<T: CubeType>(
    scope: &Scope,
    values: impl Iterator<Item = T::ExpandType>,
) -> SequenceExpand<T> {
    let mut sequence = Sequence::__expand_new(scope);
    values.for_each(|value| sequence.__expand_push_method(scope, value));
    sequence
}

fn expand_output(
    key: Destination<Key<View>, Key<QuantizedView>>,
    builder: &mut KernelBuilder,
) -> ExpandedOutput {
    match key {
        Destination::Plain(key) => (View::expand(&key, builder), None, false),
        Destination::Scaled(key) | Destination::Quantized(key) => {
            let view = QuantizedView::expand(&key, builder);
            (
                view.__expand_codes_method(&builder.scope),
                Some(view),
                false,
            )
        }
        Destination::Scattered {
            target, indices, ..
        } => {
            let [target, indices] = [target, indices].map(|key| View::expand(&key, builder));
            (
                target.__expand_indexed_method(&builder.scope, &indices),
                None,
                true,
            )
        }
    }
}

/// Whether `term` has a single value, which is broadcast to every row or column.
fn is_single(term: &TensorView) -> bool {
    term.descriptor().elements() == 1 && !term.descriptor().is_padded()
}

fn check_float(what: &'static str, term: &TensorView) -> Result<(), Error> {
    match term.format() {
        found if found.is_integer() => Err(Error::Format {
            what,
            found,
            expected: "a float format; `convert` it first".into(),
        }),
        _ => Ok(()),
    }
}

impl Plan {
    /// Makes the argument for an [`Epilogue`] on this plan's tiles. It checks every tensor in
    /// `spec`, and refuses a plan whose tiles [overlap](Plan::overlapping).
    ///
    /// An amax that is not accumulated is a [zeroed output](Plan::zeroed_output). With such an
    /// amax, you must start the kernel with [`launch!`](crate::launch).
    pub fn epilogue(&mut self, spec: &EpilogueSpec) -> Result<EpilogueArg, Error> {
        let lengths = spec.lengths()?;
        if lengths.len() < 2 {
            return Err(Error::Lengths {
                what: "result",
                expected: [&[1], &lengths[..]].concat(),
                found: lengths,
            });
        }
        if self.step() != self.tile() {
            return Err(Error::Tiling {
                reason: "an epilogue's tiles cannot overlap; make its plan without `overlapping`"
                    .into(),
            });
        }
        spec.check_tile(self.tile())?;
        let are_single = spec
            .scales
            .each_ref()
            .map(|it| it.as_ref().is_some_and(is_single));
        let groups = spec.offsets.as_ref().map(|offsets| {
            spec.check_blocks_of_groups()?;
            count_groups(offsets, &lengths)
        });
        // Each group may have its own column scales and bias.
        let of_columns = [groups.transpose()?.as_slice(), &spec.product_lengths()?].concat();
        let mut vectors =
            |what, [rows, columns]: &[Option<TensorView>; 2], are_single: [bool; 2]| {
                let mut bind = |tensor: Option<&TensorView>, axis: Axis, half: usize| {
                    let side = (!are_single[axis.index()]).then_some(axis);
                    let lengths = [&lengths, &of_columns][axis.index()];
                    let part = [half, spec.halves()];
                    tensor
                        .map(|it| self.vector(what, it, side, lengths, part))
                        .transpose()
                };
                Ok::<_, Error>([
                    bind(rows.as_ref(), Axis::Rows, 0)?,
                    bind(columns.as_ref(), Axis::Columns, 0)?,
                    bind(columns.as_ref().filter(|_| spec.is_gated), Axis::Columns, 1)?,
                ])
            };
        let (scales, bias) = (
            vectors("vector of scales", &spec.scales, are_single)?,
            vectors("bias", &spec.bias, [false; 2])?,
        );
        let weights = spec.weights.as_ref();
        let weights = weights
            .map(|it| self.vector("vector of weights", it, Some(Axis::Rows), &lengths, [0, 1]));
        let weights = weights.transpose()?;
        let offsets = spec
            .offsets
            .as_ref()
            .map(|it| self.indices(it))
            .transpose()?;
        if spec.is_gated && spec.c.is_some() {
            return Err(Error::Product {
                reason: "a gated epilogue has no term `beta * c`; leave out `beta`".into(),
            });
        }
        let c = spec.c.as_ref().map(|(beta, c)| {
            check_float("tensor c", c)?;
            c.check_shared_by("tensor c", &lengths)?;
            Ok::<_, Error>((*beta, self.elementwise_input(c)?))
        });
        let c = c.transpose()?;
        let outputs = spec
            .outputs
            .iter()
            .map(|output| self.epilogue_output(output, &lengths, spec.activation));
        let outputs = outputs.collect::<Result<_, _>>()?;
        let amax = spec
            .amax
            .as_ref()
            .map(|amax| self.amax_output(amax, spec.accumulates))
            .transpose()?;
        Ok(EpilogueArg(Terms {
            tile: self.tile(),
            alpha: (spec.alpha != 1.0).then_some(spec.alpha),
            scales,
            are_single,
            c,
            bias,
            activation: spec.activation,
            is_gated: spec.is_gated,
            weights,
            offsets,
            amax,
            outputs,
        }))
    }

    /// Binds a vector of indices or offsets. Its elements are loaded one at a time, so the kernel
    /// is not specialised for its alignment.
    pub(crate) fn indices(&mut self, vector: &TensorView) -> Result<ViewArg, Error> {
        Ok(self.input(vector)?.assuming(Assume::Nothing))
    }

    /// Binds one value for each row or column of the result, as a matrix with one column or one
    /// row. With no `axis`, one value serves the whole result. A vector for the columns is cut into
    /// `halves` parts, and only part number `half` is bound.
    fn vector(
        &mut self,
        what: &'static str,
        tensor: &TensorView,
        axis: Option<Axis>,
        lengths: &[usize],
        [half, halves]: [usize; 2],
    ) -> Result<ViewArg, Error> {
        check_float(what, tensor)?;
        let (mut expected, mut tile, rows) = (lengths.to_vec(), self.tile(), lengths.len() - 2);
        for shared in Axis::BOTH.into_iter().filter(|&it| Some(it) != axis) {
            (expected[rows + shared.index()], tile[shared.index()]) = (1, 1);
        }
        let descriptor = tensor.descriptor();
        let matrix = match axis {
            _ if is_single(tensor) => {
                Descriptor::new(&expected[rows..], &[0, 0])?.offset_by(descriptor.start())?
            }
            Some(axis) if descriptor.rank() == 1 => {
                descriptor.broadcast(axis.other().index(), 1)?
            }
            _ => *descriptor,
        };
        let mut matrix = tensor.with_descriptor(matrix)?;
        matrix.check_shared_by(what, &expected)?;
        if halves > 1 && axis == Some(Axis::Columns) {
            let (last, width) = (matrix.descriptor().rank() - 1, expected[rows + 1] / halves);
            matrix = matrix.slice(last, half * width..(half + 1) * width)?;
        }
        Ok(self
            .input_in_tiles(&matrix, tile)?
            .per_block(line_block(axis)))
    }

    fn epilogue_output(
        &mut self,
        output: &super::Output,
        lengths: &[usize],
        activation: Activation,
    ) -> Result<Destination<ViewArg, QuantizedArg>, Error> {
        let output = output.upright()?;
        let found = output.lengths();
        if found != lengths {
            return Err(Error::Lengths {
                what: "further output (once upright)",
                found,
                expected: lengths.to_vec(),
            });
        }
        Ok(match &output {
            Destination::Plain(tensor) => Destination::Plain(self.output(tensor)?),
            Destination::Scaled(tensor) => Destination::Scaled(self.scaled_output(tensor)?),
            Destination::Quantized(tensor)
                if !activation.is_approximate() || !may_approximate(tensor.scheme()) =>
            {
                Destination::Quantized(self.quantized_output(tensor)?)
            }
            Destination::Quantized(tensor) => {
                let scheme = tensor.scheme();
                let mut recipe = scheme.recipe();
                // Exact division costs three times as much, and the activation's error hides its
                // last bit.
                (recipe.scale, recipe.element) = (Division::ByReciprocal, Division::ByReciprocal);
                let scheme = Scheme::new(scheme.format(), scheme.block(), recipe)?;
                let tensor = QuantizedTensor::new(tensor.codes(), tensor.scales(), scheme)?;
                Destination::Quantized(self.quantized_output(&tensor)?)
            }
            &Destination::Scattered {
                ref target,
                ref indices,
                is_zeroed,
            } => {
                const WHAT: &str = "tensor that rows are added to";
                check_indices("vector of indices", indices)?;
                target.check_format(WHAT, &[Format::F32])?;
                target.check_shared_by(WHAT, &target.matrix_lengths())?;
                target.check_atomic(WHAT)?;
                Destination::Scattered {
                    target: match is_zeroed {
                        true => self.zeroed_output(target)?,
                        false => self.output(target)?,
                    },
                    indices: self.indices(indices)?,
                    is_zeroed,
                }
            }
        })
    }

    fn amax_output(&mut self, amax: &TensorView, accumulates: bool) -> Result<ViewArg, Error> {
        amax.check_format("amax", &[Format::F32])?;
        if amax.descriptor().elements() != 1 {
            return Err(Error::Lengths {
                what: "amax",
                found: amax.descriptor().lengths().collect(),
                expected: vec![1],
            });
        }
        amax.check_atomic("amax")?;
        // Each wave passes its own amax to the others through LDS.
        let threads = self.workgroup().threads();
        let held = Distribution::raked(self.workgroup(), [1, threads], 1)?;
        self.reserve_reduction(&held, held.shape())?;
        match accumulates {
            true => self.output(amax),
            false => self.zeroed_output(amax),
        }
    }
}

/// Whether `scheme` may multiply by reciprocals instead of dividing. The reciprocal of an NVFP4 or
/// integer scale may overflow.
fn may_approximate(scheme: Scheme) -> bool {
    !scheme.has_tensor_scale() && !scheme.format().is_integer()
}
