//! How views and LDS blocks travel from a plan into a kernel.

use std::sync::{Arc, atomic::Ordering::Relaxed};

use cubecl::prelude::*;

use super::{
    Divisor, DivisorKey, Role, Stamp, StampKey,
    binding::Binding,
    class::{Class, classify},
};
use crate::algebra::memory::notes::Notes;
use crate::{
    Extent, Format, Lds, LdsLayout, SECTOR, Swizzle, TensorView, View, WIDEST_ACCESS,
    algebra::{
        arch::{build::PerKernel, group},
        emit::index::{Facts, Index},
        memory::{
            arena,
            lds::LdsExpand,
            space::{Memory, Space},
            view::ViewExpand,
        },
    },
};
use wavetile_layout::descriptor::{Padding, Part, Strided};

/// The launch argument for a [`View`], from a [`Plan`](crate::Plan).
#[derive(Clone, Debug)]
pub struct ViewArg {
    stamp: Arc<Stamp>,
    binding: Option<Binding>,
    values: Strided<usize>,
    padding: Vec<Padding<usize>>,
    shape: Shape,
}

/// The most that a kernel may rely on in a view, for [`ViewArg::assuming`]. Without it, a kernel
/// is also specialised for whether the tensor ends on a whole tile.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Assume {
    /// Which axis is contiguous, whether the rows are aligned, and whether they end on a whole
    /// vector of 16 bytes.
    Vectors,
    /// Which axis is contiguous, and whether the rows are aligned to 16 bytes.
    Alignment,
    /// Only which axis is contiguous.
    Contiguity,
    /// Neither, so the kernel accesses one element at a time. That suits a small view of scales.
    Nothing,
}

/// The static part of a view.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct Shape {
    format: Format,
    classes: Strided<Class>,
    padding: Vec<Padding<Class>>,
    place: Place,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
enum Place {
    Global {
        writable: bool,
    },
    Lds {
        bytes: usize,
        swizzle: Swizzle,
        is_operand: bool,
    },
}

/// All of a view that is in its kernel's JIT key.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ViewKey {
    stamp: StampKey,
    shape: Shape,
    divisors: Vec<DivisorKey>,
    /// The earlier view of global memory whose buffer this one uses.
    alias: Option<usize>,
}

impl std::hash::Hash for ViewKey {
    fn hash<H: std::hash::Hasher>(&self, state: &mut H) {
        let ViewKey {
            stamp,
            shape,
            divisors,
            alias,
        } = self;
        wavetile_layout::hash::in_one_piece((stamp, shape, divisors, alias), state);
    }
}

impl ViewArg {
    pub(super) fn global(
        stamp: &Arc<Stamp>,
        tensor: &TensorView,
        tile: [usize; 2],
        role: Role,
    ) -> Self {
        let (format, descriptor) = (tensor.format(), tensor.descriptor());
        let mut strided = descriptor.in_bytes(format);
        // Bind only the aligned bytes round the view, so that its span alone decides the address
        // width, and a start off alignment is the descriptor's to know.
        let range = tensor.buffer.binding.range();
        let last = tensor.base() + descriptor.span() * format.bytes();
        let end = last.next_multiple_of(WIDEST_ACCESS).min(range.end as usize);
        let first = (tensor.base() + strided.start.get()).min(end);
        let base = first - first % SECTOR;
        strided.start = Extent::Runtime(first - base);
        let buffer = tensor.buffer.bytes(base..end);
        stamp.reach(descriptor.lengths().fold(end - base, usize::max));

        let writable = role == Role::Output;
        stamp.has_output.fetch_or(writable, Relaxed);

        let in_bytes = |padding: &Padding<usize>| padding.map(|it| it * format.bytes());
        let padding: Vec<_> = descriptor.padding().iter().map(in_bytes).collect();
        if !padding.is_empty() {
            // An index in the padding must not wrap round into the data.
            let steps = strided.parts().iter();
            let steps = steps.map(|part| part.length.get().saturating_mul(part.stride.get()));
            let distances = steps.chain(padding_numbers(&padding));
            stamp.reach(distances.fold(0, usize::saturating_add));
        }

        let (classes, padding_classes) = classify(&strided, &padding, format, tile);
        let shape = Shape {
            format,
            classes,
            padding: padding_classes,
            place: Place::Global { writable },
        };
        ViewArg {
            stamp: stamp.clone(),
            binding: Some(Binding {
                buffer,
                bytes: base..last,
                role,
            }),
            values: strided.map(Extent::get),
            padding,
            shape,
        }
    }

    /// The same argument for a kernel that relies on less of what is true of its tensor. More
    /// shapes then share one compiled kernel, which may use narrower accesses or more masks.
    #[must_use]
    pub fn assuming(mut self, assume: Assume) -> Self {
        if self.binding.is_none() {
            return self;
        }
        let (classes, size) = (&self.shape.classes, self.shape.format.bytes());
        let stride = |class| match (class, assume) {
            (Class::MultipleOf(bytes), Assume::Contiguity | Assume::Nothing) => {
                Class::MultipleOf(bytes.min(size))
            }
            (Class::Static(_), Assume::Nothing) => Class::MultipleOf(size),
            _ => class,
        };
        let parts = classes.parts().iter().map(|part| Part {
            length: match part.length {
                Class::MultipleOf(elements)
                    if assume == Assume::Vectors && part.stride == Class::Static(size) =>
                {
                    Class::MultipleOf(elements.min(WIDEST_ACCESS / size))
                }
                Class::MultipleOf(_) => Class::MultipleOf(1),
                length => length,
            },
            stride: stride(part.stride),
            ..*part
        });
        self.shape.classes = Strided::new(stride(classes.start), parts);
        for padding in &mut self.shape.padding {
            *padding = padding.map(stride);
        }
        self
    }

    pub(super) fn lds(stamp: &Arc<Stamp>, layout: &LdsLayout) -> Self {
        let strided = layout.descriptor().in_bytes(layout.format());
        let parts = strided.parts().iter().map(|part| {
            let stride = Class::of(part.stride, layout.alignment());
            part.with(Class::of(part.length, 1), stride)
        });
        let shape = Shape {
            format: layout.format(),
            classes: Strided::new(Class::of(strided.start, layout.alignment()), parts),
            padding: Vec::new(),
            place: Place::Lds {
                bytes: layout.bytes(),
                swizzle: *layout.swizzle(),
                is_operand: layout.is_operand(),
            },
        };
        ViewArg {
            stamp: stamp.clone(),
            binding: None,
            values: strided.map(Extent::get),
            padding: Vec::new(),
            shape,
        }
    }
}

/// The start, then each length and stride: the order in which they are passed.
fn numbers<T: Copy>(strided: &Strided<T>) -> impl Iterator<Item = T> {
    let parts = strided
        .parts()
        .iter()
        .flat_map(|part| [part.length, part.stride]);
    std::iter::once(strided.start).chain(parts)
}

/// The numbers of any padding, which are passed next.
fn padding_numbers<T: Copy>(padding: &[Padding<T>]) -> impl Iterator<Item = T> {
    padding.iter().flat_map(|it| [it.before, it.extent])
}

/// The lengths that the offset function divides by.
fn inner_lengths<T: Copy>(strided: &Strided<T>) -> impl Iterator<Item = T> {
    strided
        .axes()
        .flat_map(|parts| &parts[1..])
        .map(|part| part.length)
}

impl LaunchArg for View {
    type RuntimeArg = ViewArg;
    type CompilationArg = ViewKey;

    fn register(arg: ViewArg, launcher: &mut KernelLauncher) -> ViewKey {
        let (stamp, has_output) = (arg.stamp.key(), arg.stamp.has_output.load(Relaxed));
        let alias = arg
            .binding
            .and_then(|it| it.register(launcher, stamp.is_reported(), has_output));
        let classes = &arg.shape.classes;
        let is_runtime = |&(class, _): &(Class, usize)| matches!(class, Class::MultipleOf(_));
        for (_, value) in numbers(classes)
            .zip(numbers(&arg.values))
            .filter(is_runtime)
        {
            <usize as LaunchArg>::register(value, launcher);
        }
        for value in padding_numbers(&arg.padding) {
            <usize as LaunchArg>::register(value, launcher);
        }
        let divisors = inner_lengths(classes)
            .zip(inner_lengths(&arg.values))
            .filter(is_runtime)
            .map(|(_, length)| Divisor::register(length.max(1), launcher))
            .collect();
        ViewKey {
            stamp,
            shape: arg.shape,
            divisors,
            alias,
        }
    }

    fn expand(
        ViewKey {
            stamp,
            shape,
            divisors,
            alias,
        }: &ViewKey,
        builder: &mut KernelBuilder,
    ) -> ViewExpand {
        stamp.check(&builder.scope);
        let (memory, writable) = match shape.place {
            Place::Global { writable } => {
                let slice = <[u8]>::expand(&BufferCompilationArg { inplace: None }, builder);
                let bytes = Index::of(&builder.scope, slice.__extract_length(&builder.scope));
                let array = slice.__extract_list(&builder.scope);
                let own = Memory {
                    array,
                    space: Space::Global { bytes },
                };
                let memory = Notes::with(&builder.scope, |notes| {
                    let memory = alias.map_or(own, |earlier| notes.buffers[earlier]);
                    notes.buffers.push(memory);
                    memory
                });
                (memory, writable)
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
                (
                    Memory {
                        space,
                        ..arena::block(&builder.scope, bytes, alignment)
                    },
                    true,
                )
            }
        };
        let mut number = |class| match class {
            Class::Static(value) => value.into(),
            Class::MultipleOf(alignment) => {
                let value = <usize as LaunchArg>::expand(&(), builder).read_value(&builder.scope);
                let number = Index::variable(value, Facts::multiple_of(alignment));
                number.note_non_negative(&builder.scope, None);
                number
            }
        };
        let strided = shape.classes.map(&mut number);
        let padding = shape.padding.iter().map(|it| it.map(&mut number)).collect();
        let divisors = inner_lengths(&strided)
            .filter_map(|length| length.variable)
            .zip(divisors)
            .map(|((length, _), key)| (length, Divisor::expand(key, builder)))
            .collect();
        Notes::note_rank(&builder.scope, strided.rank());
        ViewExpand {
            memory,
            format: shape.format,
            strided,
            padding,
            divisors,
            selection: Default::default(),
            writable,
        }
    }
}

/// The launch argument for an [`Lds`] block, from [`Plan::lds_block`](crate::Plan::lds_block).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct LdsArg {
    pub(super) bytes: usize,
}

impl LaunchArg for Lds {
    type RuntimeArg = LdsArg;
    type CompilationArg = LdsArg;

    fn register(arg: LdsArg, _: &mut KernelLauncher) -> LdsArg {
        arg
    }

    fn expand(arg: &LdsArg, builder: &mut KernelBuilder) -> LdsExpand {
        Lds::__expand_new(&builder.scope, arg.bytes)
    }
}
