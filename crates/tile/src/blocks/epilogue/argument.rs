//! Checks an epilogue's tensors, and carries them into the kernel.

use cubecl::prelude::*;

use super::{Activation, Epilogue, EpilogueExpand, EpilogueSpec, spec::Scaling};
use crate::{
    Axis, Descriptor, Distribution, Error, Format, Plan, TensorView, Tile, View, ViewArg,
    quant::{Division, Scheme},
};

/// An epilogue's views `V` and numbers `S`: launch arguments, then a JIT key, then kernel values.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Terms<V, S> {
    /// The plan's tile, which a kernel may store in parts.
    pub(super) tile: [usize; 2],
    pub(super) alpha: Option<S>,
    pub(super) scales: [Option<V>; 2],
    pub(super) c: Option<(S, V)>,
    pub(super) bias: [Option<V>; 2],
    pub(super) activation: Activation,
    pub(super) amax: Option<V>,
    pub(super) outputs: Vec<(V, Option<(Scaling, V)>)>,
}

impl<V, S> Terms<V, S> {
    /// Visits every view and number in one fixed order, which is that of the kernel's parameters.
    fn map<W, T, C>(
        self,
        context: &mut C,
        view: fn(V, &mut C) -> W,
        number: fn(S, &mut C) -> T,
    ) -> Terms<W, T> {
        Terms {
            tile: self.tile,
            alpha: self.alpha.map(|alpha| number(alpha, context)),
            scales: self
                .scales
                .map(|scales| scales.map(|scales| view(scales, context))),
            c: self
                .c
                .map(|(beta, c)| (number(beta, context), view(c, context))),
            bias: self.bias.map(|bias| bias.map(|bias| view(bias, context))),
            activation: self.activation,
            amax: self.amax.map(|amax| view(amax, context)),
            outputs: (self.outputs.into_iter())
                .map(|(elements, scales)| {
                    (
                        view(elements, context),
                        scales.map(|(scaling, scales)| (scaling, view(scales, context))),
                    )
                })
                .collect(),
        }
    }
}

/// The launch argument for an [`Epilogue`], from [`Plan::epilogue`].
#[derive(Clone, Debug)]
pub struct EpilogueArg(Terms<ViewArg, f32>);

impl LaunchArg for Epilogue {
    type RuntimeArg = EpilogueArg;
    type CompilationArg = Terms<<View as LaunchArg>::CompilationArg, ()>;

    fn register(arg: EpilogueArg, launcher: &mut KernelLauncher) -> Self::CompilationArg {
        arg.0
            .map(launcher, View::register, <f32 as LaunchArg>::register)
    }

    fn expand(key: &Self::CompilationArg, builder: &mut KernelBuilder) -> EpilogueExpand {
        let terms = key.clone().map(
            builder,
            |key, builder| View::expand(&key, builder),
            |(), builder| <f32 as LaunchArg>::expand(&(), builder),
        );
        EpilogueExpand { terms }
    }
}

impl Plan {
    /// The argument for an [`Epilogue`] on this plan's tiles. It checks every tensor in `spec`,
    /// and refuses a plan whose tiles [overlap](Plan::overlapping).
    ///
    /// If `spec` has an amax that is not accumulated, this queues the kernel that zeroes it on
    /// `client`. So call it last, and once for each launch.
    pub fn epilogue(&mut self, client: &Client, spec: &EpilogueSpec) -> Result<EpilogueArg, Error> {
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
        let mut vectors = |what, tensors: &[Option<TensorView>; 2]| {
            let [rows, columns] = Axis::BOTH.map(|axis| {
                let tensor = tensors[axis.index()].as_ref();
                tensor
                    .map(|tensor| self.vector(what, tensor, axis, &lengths))
                    .transpose()
            });
            Ok::<_, Error>([rows?, columns?])
        };
        let (scales, bias) = (
            vectors("vector of scales", &spec.scales)?,
            vectors("bias", &spec.bias)?,
        );
        let c = spec.c.as_ref().map(|(beta, c)| {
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
            .map(|amax| self.amax_output(amax))
            .transpose()?;
        if let Some(amax) = spec.amax_to_reset() {
            let mut plan = Plan::for_target(*self.target(), [1, 1], 1)?;
            let (amax, held) = (plan.output(amax)?, plan.raked(1)?);
            zero::launch(client, CubeCount::new_single(), plan.cube_dim(), amax, held);
        }
        Ok(EpilogueArg(Terms {
            tile: self.tile(),
            alpha: (spec.alpha != 1.0).then_some(spec.alpha),
            scales,
            c,
            bias,
            activation: spec.activation,
            amax,
            outputs,
        }))
    }

    /// One value for each of the result's rows or columns, as a matrix of one column or row.
    fn vector(
        &mut self,
        what: &'static str,
        tensor: &TensorView,
        axis: Axis,
        lengths: &[usize],
    ) -> Result<ViewArg, Error> {
        let (mut expected, mut tile, rows) = (lengths.to_vec(), self.tile(), lengths.len() - 2);
        (
            expected[rows + axis.other().index()],
            tile[axis.other().index()],
        ) = (1, 1);
        let descriptor = tensor.descriptor();
        let matrix = if descriptor.elements() == 1 {
            Descriptor::new(&expected[rows..], &[0, 0])?.offset_by(descriptor.start())?
        } else if descriptor.rank() == 1 {
            descriptor.broadcast(axis.other().index(), 1)?
        } else {
            *descriptor
        };
        let matrix = tensor.with_descriptor(matrix)?;
        matrix.check_shared_by(what, &expected)?;
        self.input_in_tiles(&matrix, tile)
    }

    fn epilogue_output(
        &mut self,
        output: &super::Output,
        lengths: &[usize],
        activation: Activation,
    ) -> Result<(ViewArg, Option<(Scaling, ViewArg)>), Error> {
        let super::Output {
            elements, scales, ..
        } = &output.upright()?;
        let found: Vec<_> = elements.descriptor().lengths().collect();
        if found != lengths {
            return Err(Error::Lengths {
                what: "further output (once upright)",
                found,
                expected: lengths.to_vec(),
            });
        }
        Ok(match scales {
            None => (self.output(elements)?, None),
            Some((scaling @ Scaling::Supplied(scheme), scales)) => {
                scheme.check(elements, scales)?;
                (
                    self.output(elements)?,
                    Some((*scaling, self.input(scales)?)),
                )
            }
            Some((Scaling::Computed(scheme), scales)) => {
                let mut recipe = scheme.recipe();
                // An exact quotient costs three times as much, and its last bit is noise here.
                if activation.is_approximate() {
                    (recipe.scale, recipe.element) =
                        (Division::ByReciprocal, Division::ByReciprocal);
                }
                let scheme = Scheme::new(scheme.format(), scheme.block(), recipe)?;
                let [elements, scales] = self.quantized_output(scheme, elements, scales)?;
                (elements, Some((Scaling::Computed(scheme), scales)))
            }
        })
    }

    fn amax_output(&mut self, amax: &TensorView) -> Result<ViewArg, Error> {
        if (amax.format(), amax.descriptor().elements()) != (Format::F32, 1) {
            return Err(Error::Quantization {
                reason: format!("amax is one f32, not {amax}"),
            });
        }
        amax.check_atomic("amax")?;
        // Each wave passes its own amax to the others through LDS.
        let threads = self.workgroup().threads();
        let held = Distribution::raked(self.workgroup(), [1, threads], 1)?;
        self.reserve_reduction(&held, held.shape())?;
        self.output(amax)
    }
}

#[cube(launch)]
fn zero(amax: &mut View, #[comptime] held: Distribution) {
    amax.first_window(held).store(&Tile::splat(held, 0.0));
}
