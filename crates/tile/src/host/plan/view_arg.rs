//! Passes views and LDS blocks from a plan to a kernel.

use std::sync::{Arc, atomic::Ordering::Relaxed};

use cubecl::prelude::*;

use super::{
    Assume, Role, Stamp, StampKey,
    binding::Binding,
    class::{Class, classify},
    scalars::{self, Scalars},
    shape::{Place, Shape},
    tensor_map::{self, Mapped},
};
use crate::algebra::memory::notes::Notes;
use crate::{
    Extent, Lds, LdsLayout, Memoized, SECTOR, TensorView, View, WIDEST_ACCESS, Workgroup,
    algebra::{
        arch::{
            build::PerKernel,
            group,
            team::{Split, Teams},
        },
        emit::{
            index::{Facts, Index},
            loaded::OverflowCheck,
        },
        memory::{
            arena,
            lds::LdsExpand,
            space::{Memory, Space},
            stream::{Stream, Streams},
            tensor_map::Copies,
            view::ViewExpand,
        },
    },
    quant::Block,
};
use wavetile_layout::descriptor::{Padding, Strided};

/// The launch argument for a [`View`], from a [`Plan`](crate::Plan).
#[derive(Clone, Debug)]
pub struct ViewArg {
    stamp: Arc<Stamp>,
    numbers: Arc<Numbers>,
    shape: Memoized<Shape>,
    /// A view of LDS counts as an output.
    role: Role,
    /// The tensor, if it is an output of a plan with producers.
    output: Option<TensorView>,
    /// The map and the bytes of LDS, if the plan streams it.
    pub(super) stream: Option<(Box<Mapped>, usize)>,
}

/// The data of a view that does not depend on its plan. The tensor caches it, so that it is
/// computed once for all launches.
#[derive(Debug)]
pub(in crate::algebra) struct Numbers {
    shape: Memoized<Shape>,
    /// In bytes, as is the padding.
    values: Strided<usize>,
    padding: Vec<Padding<usize>>,
    binding: Option<Binding>,
    /// The greatest index that a kernel may compute for it.
    reach: usize,
}

/// The part of a view that goes into the JIT key.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ViewKey {
    stamp: StampKey,
    shape: Memoized<Shape>,
    writable: bool,
    /// The earlier view of global memory whose buffer this one uses.
    alias: Option<usize>,
    stream: Option<(Copies, usize)>,
}

impl std::hash::Hash for ViewKey {
    fn hash<H: std::hash::Hasher>(&self, state: &mut H) {
        let ViewKey {
            stamp,
            shape,
            writable,
            alias,
            stream,
        } = self;
        wavetile_layout::hash::in_one_piece((stamp, shape, writable, alias, stream), state);
    }
}

impl Numbers {
    fn global(tensor: &TensorView) -> Arc<Self> {
        let (format, descriptor) = (tensor.format(), tensor.descriptor());
        let mut strided = descriptor.in_bytes(format);
        // Bind only the aligned range of bytes that contains the view. The view's own span then
        // decides the address width, and the descriptor records any misalignment of the start.
        let range = tensor.buffer().binding.range();
        let (last, per_byte) = (tensor.span().end, format.per_byte());
        let end = last.next_multiple_of(WIDEST_ACCESS).min(range.end as usize);
        let first = (tensor.base() * per_byte + strided.start.get()).min(end * per_byte);
        let base = first / per_byte - first / per_byte % SECTOR;
        strided.start = Extent::Runtime(first - base * per_byte);
        let mut reach = descriptor
            .lengths()
            .fold((end - base) * per_byte, usize::max);

        let in_bytes = |padding: &Padding<usize>| padding.map(|it| it * format.bytes());
        let padding: Vec<_> = descriptor.padding().iter().map(in_bytes).collect();
        if !padding.is_empty() {
            // An index in the padding must not wrap around into the data.
            let steps = strided.parts().iter();
            let steps = steps.map(|part| part.length.get().saturating_mul(part.stride.get()));
            let distances = steps.chain(padding_numbers(&padding));
            reach = reach.max(distances.fold(0, usize::saturating_add));
        }

        let classes = classify(&strided, &padding, format);
        Arc::new(Numbers {
            shape: Shape::new(format, classes, Place::Global),
            values: strided.map(Extent::get),
            padding,
            binding: Some(Binding {
                buffer: tensor.buffer().bytes(base..end),
                bytes: base..last,
            }),
            reach,
        })
    }

    /// Whether tiles of this shape divide the last two axes exactly, and neither axis is an uneven
    /// merge.
    fn is_whole_tiles(&self, tile: [usize; 2]) -> bool {
        let [before @ .., rows, columns] = self.values.parts() else {
            return false;
        };
        rows.axis != columns.axis
            && before.last().is_none_or(|part| part.axis != rows.axis)
            && rows.length.is_multiple_of(tile[0])
            && columns.length.is_multiple_of(tile[1])
    }
}

impl ViewArg {
    pub(super) fn global(
        stamp: &Arc<Stamp>,
        tensor: &TensorView,
        tile: [usize; 2],
        role: Role,
    ) -> Self {
        let numbers = tensor
            .numbers()
            .get_or_init(|| Numbers::global(tensor))
            .clone();
        let tile = tile.map(|length| 1_usize << length.trailing_zeros());
        let shape = match numbers.is_whole_tiles(tile) {
            true => numbers.shape.in_whole_tiles(tile),
            false => numbers.shape,
        };
        stamp.reach(numbers.reach);
        if role == Role::Output {
            stamp.has_output.store(true, Relaxed);
        }
        ViewArg {
            stamp: stamp.clone(),
            shape,
            numbers,
            role,
            output: (role == Role::Output && stamp.teams.get().is_some()).then(|| tensor.clone()),
            stream: None,
        }
    }

    /// The same argument, but the kernel is specialised for fewer properties of the tensor. More
    /// shapes then share one compiled kernel, which may use narrower accesses or more masks.
    #[must_use]
    pub fn assuming(mut self, assume: Assume) -> Self {
        if self.shape.place == Place::Global {
            self.shape = self.shape.assuming(assume);
        }
        self
    }

    /// The same argument for a kernel that also knows if the rows are aligned to 2, 4 or 8 bytes.
    /// Otherwise it knows only the view's alignment class: 16 bytes, one element or one byte. For a
    /// four-bit format, the classes are 16 bytes, one byte and one nibble.
    ///
    /// Use it where a lane loads only a few bytes of each row, such as its scales in a main loop.
    /// Each such alignment compiles a separate kernel. It has no effect on a padded view.
    #[must_use]
    pub fn with_exact_alignment(mut self) -> Self {
        let (
            Numbers {
                values, padding, ..
            },
            format,
        ) = (&*self.numbers, self.shape.format);
        if self.shape.place != Place::Global || !padding.is_empty() {
            return self;
        }
        let (mut bytes, mut elements) = (WIDEST_ACCESS * format.per_byte(), format.per_vector());
        for (part, class) in values.parts().iter().zip(self.shape.classes.parts()) {
            if class.stride == Class::Static(format.bytes()) {
                elements |= part.length;
            } else if part.length > 1 {
                bytes |= part.stride;
            }
        }
        let [bytes, elements] = [bytes | values.start, elements].map(|it| 1 << it.trailing_zeros());
        self.shape = self.shape.aligned(bytes, elements);
        self
    }

    /// The same argument for a view with one value for each `block`. The kernel then knows if the
    /// view has a single row or column, and [`View::block_window`] need not test that at run time.
    /// A view of integers or of e2m1 must be passed so, if one block spans an axis.
    #[must_use]
    pub fn per_block(mut self, block: Block) -> Self {
        let values = &self.numbers.values;
        let is_single = [0, 1].map(|side| {
            let parts = values.axis(values.rank() - 2 + side);
            block.lengths()[side].is_none() && matches!(parts, [only] if only.length == 1)
        });
        if self.shape.place == Place::Global && is_single.contains(&true) {
            self.shape = self.shape.with_single(is_single);
        }
        self
    }

    /// Its tensor, if the plan may stream it and has not done so yet.
    pub(super) fn streamable(&self) -> Option<&TensorView> {
        self.output.as_ref().filter(|_| self.stream.is_none())
    }

    pub(super) fn lds(stamp: &Arc<Stamp>, layout: &LdsLayout) -> Self {
        let strided = layout.descriptor().in_bytes(layout.format());
        let alignment = layout.alignment() * layout.format().per_byte();
        let parts = strided.parts().iter().map(|part| {
            let stride = Class::of(part.stride, alignment);
            part.with(Class::of(part.length, 1), stride)
        });
        let classes = Strided::new(Class::of(strided.start, alignment), parts);
        let place = Place::Lds {
            bytes: layout.bytes(),
            swizzle: *layout.swizzle(),
            is_operand: layout.is_operand(),
        };
        let shape = Shape::new(layout.format(), (classes, Vec::new()), place);
        let numbers = Numbers {
            shape,
            values: strided.map(Extent::get),
            padding: Vec::new(),
            binding: None,
            reach: 0,
        };
        ViewArg {
            stamp: stamp.clone(),
            numbers: Arc::new(numbers),
            shape,
            role: Role::Output,
            output: None,
            stream: None,
        }
    }
}

/// The numbers of any padding, which are passed after the lengths and the strides.
fn padding_numbers<T: Copy>(padding: &[Padding<T>]) -> impl Iterator<Item = T> {
    padding.iter().flat_map(|it| [it.before, it.extent])
}

/// The lengths that the offset function divides by.
fn inner_lengths<T: Copy>(strided: &Strided<T>) -> impl Iterator<Item = T> {
    let pairs = strided.parts().windows(2);
    pairs.filter_map(|pair| (pair[0].axis == pair[1].axis).then_some(pair[1].length))
}

impl LaunchArg for View {
    type RuntimeArg = ViewArg;
    type CompilationArg = ViewKey;

    fn register(arg: ViewArg, launcher: &mut KernelLauncher) -> ViewKey {
        let (stamp, has_output) = (arg.stamp.key(), arg.stamp.has_output.load(Relaxed));
        let (
            Numbers {
                values,
                padding,
                binding,
                ..
            },
            classes,
        ) = (&*arg.numbers, &arg.shape.classes);
        let bind = |it: &Binding| it.register(launcher, arg.role, stamp.is_reported(), has_output);
        let alias = binding.as_ref().and_then(bind);

        // In the order in which `Strided::map` visits them.
        let mut scalars = Scalars::new(launcher);
        let mut pass = |class, value| {
            if let Class::MultipleOf(_) = class {
                scalars.push(value);
            }
        };
        pass(classes.start, values.start);
        for (class, value) in classes.parts().iter().zip(values.parts()) {
            pass(class.length, value.length);
            pass(class.stride, value.stride);
        }
        padding_numbers(padding).for_each(|value| scalars.push(value));
        for (class, length) in inner_lengths(classes).zip(inner_lengths(values)) {
            if let Class::MultipleOf(_) = class {
                scalars.push_divisor(length);
            }
        }
        drop(scalars);
        let stream = arg.stream.map(|(mapped, bytes)| {
            mapped.register(launcher);
            (mapped.copies, bytes)
        });
        ViewKey {
            stream,
            stamp,
            shape: arg.shape,
            writable: arg.role == Role::Output,
            alias,
        }
    }

    fn expand(key: &ViewKey, builder: &mut KernelBuilder) -> ViewExpand {
        let ViewKey {
            stamp,
            shape,
            writable,
            alias,
            stream,
        } = *key;
        stamp.check(&builder.scope);
        let memory = match shape.place {
            Place::Global => {
                let slice = <[u8]>::expand(&BufferCompilationArg { inplace: None }, builder);
                let bytes = Index::of(&builder.scope, slice.__extract_length(&builder.scope));
                let array = slice.__extract_list(&builder.scope);
                let own = Memory {
                    array,
                    space: Space::Global { bytes },
                };
                Notes::with(&builder.scope, |notes| {
                    let memory = alias.map_or(own, |earlier| notes.buffers[earlier]);
                    notes.buffers.push(memory);
                    memory
                })
            }
            Place::Lds {
                bytes,
                swizzle,
                is_operand,
            } => {
                let alignment = match is_operand {
                    true => group::operand_alignment(&builder.scope),
                    false => WIDEST_ACCESS,
                };
                let space = Space::Lds {
                    start: 0.into(),
                    swizzle,
                    is_operand,
                };
                Memory {
                    space,
                    ..arena::block(&builder.scope, bytes, alignment)
                }
            }
        };
        let mut number = |class| match class {
            Class::Static(value) => value.into(),
            Class::MultipleOf(alignment) => {
                let value = scalars::number(builder).read_value(&builder.scope);
                let number = Index::variable(value, Facts::multiple_of(alignment));
                number.note_non_negative(&builder.scope, None);
                number
            }
        };
        let strided = shape.classes.map(&mut number);
        let padding = shape.padding.iter().map(|it| it.map(&mut number)).collect();
        let divisors = inner_lengths(&strided)
            .filter_map(|length| length.variable)
            .map(|(length, _)| (length, scalars::divisor(builder)))
            .collect();
        Notes::note_rank(&builder.scope, strided.rank());
        let view = ViewExpand {
            memory,
            format: shape.format,
            strided,
            padding,
            divisors,
            selection: Default::default(),
            writable,
            _overflow_check: OverflowCheck::new(&builder.scope),
        };
        if let Some((copies, bytes)) = stream {
            let stream = Stream {
                view: view.identity(),
                map: tensor_map::parameter(builder, BufferIOAttr::WriteOnly),
                copies,
                lds: Lds::__expand_new(&builder.scope, bytes),
                filled: None,
            };
            Streams::with(&builder.scope, |streams| streams.all.push(stream));
        }
        view
    }
}

/// The launch argument for an [`Lds`] block, from [`Plan::lds_block`](crate::Plan::lds_block).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct LdsArg {
    pub(super) bytes: usize,
    /// The teams and the consumers, if the plan has producers.
    pub(super) teams: Option<(Teams, Workgroup)>,
}

impl LaunchArg for Lds {
    type RuntimeArg = LdsArg;
    type CompilationArg = LdsArg;

    fn register(arg: LdsArg, _: &mut KernelLauncher) -> LdsArg {
        arg
    }

    fn expand(arg: &LdsArg, builder: &mut KernelBuilder) -> LdsExpand {
        if let Some((teams, consumers)) = arg.teams {
            Split::declare(&builder.scope, teams, consumers);
        }
        Lds::__expand_new(&builder.scope, arg.bytes)
    }
}
