//! Views: memory with its live descriptor.

use cubecl::{prelude::*, std::FastDivmodExpand};
use pliron::value::Value;

use super::{
    edge::{Edge, Edges},
    scheme::Planned,
    space::Memory,
};
use crate::{
    Axis, Format,
    algebra::{
        arch::build::refuse,
        arch::kernel_type,
        emit::{
            emitter::{Condition, Emitter},
            index::{Facts, Index},
        },
    },
};
use wavetile_layout::descriptor::{Arithmetic, Part, Strided};

kernel_type! {
    /// A tensor in global memory or in LDS, as a kernel sees it.
    ///
    /// It is a kernel parameter, which [`Plan::input`](crate::Plan::input),
    /// [`Plan::output`](crate::Plan::output) or [`Plan::lds`](crate::Plan::lds) supplies, or it is
    /// borrowed from an [`Lds`](crate::Lds).
    View => ViewExpand {
        pub(crate) memory: Memory,
        pub(crate) format: Format,
        /// Of rank 2 or more, with its start and strides in bytes.
        pub(crate) strided: Strided<Index>,
        /// For each runtime length that an uneven merge divides by.
        pub(crate) divisors: Vec<(Value, FastDivmodExpand<usize>)>,
        pub(crate) writable: bool,
        /// The quantisation that the plan checked it for, if any.
        pub(crate) planned: Option<Planned>,
    }
}

impl IntoMut for ViewExpand {
    fn into_mut(self, _: &Scope) -> Self {
        self
    }
}

#[cube]
impl View {
    /// The same memory with the last two axes swapped.
    pub fn transposed(&self) -> View {
        intrinsic!(|_| {
            let mut order: Vec<_> = (0..self.strided.rank()).collect();
            order[self.strided.rank() - 2..].reverse();
            ViewExpand {
                strided: self.strided.permuted(&order),
                planned: self.planned.map(Planned::transposed),
                ..self.clone()
            }
        })
    }

    /// The part of it that lies before `end` along `axis`, for a length that only the kernel
    /// knows. Windows mask the rest, as they do beyond any edge. A negative `end` leaves nothing.
    pub fn until(&self, #[comptime] axis: Axis, end: usize) -> View {
        intrinsic!(|scope| {
            let (emitter, end) = (Emitter::new(scope), Index::of(scope, end));
            let end = emitter.select_index(emitter.is_negative(end), 0.into(), end);
            let cut = self.strided.rank() - 2 + axis.index();
            if self.strided.axis(cut).len() > 1 {
                refuse(
                    scope,
                    format!(
                        "`until` cannot cut the {axis} of this view, because they are an uneven merge; \
                     keep the merged axes apart, or copy the tensor to a dense one"
                    ),
                );
                return self.clone();
            }
            let parts =
                self.strided
                    .parts()
                    .iter()
                    .map(|&part| match usize::from(part.axis) == cut {
                        true => Part {
                            length: emitter.min(part.length, end),
                            ..part
                        },
                        false => part,
                    });
            ViewExpand {
                strided: Strided::new(self.strided.start, parts),
                ..self.clone()
            }
        })
    }

    /// The length of the rows or the columns, which are the last two axes. A tensor of rank 1 is
    /// one row.
    pub fn length(&self, #[comptime] axis: Axis) -> usize {
        intrinsic!(|scope| {
            let emitter = Emitter::new(scope);
            emitter.expand(self.length(&emitter, self.strided.rank() - 2 + axis.index()))
        })
    }

    /// The format of its elements.
    pub fn format(&self) -> comptime_type!(Format) {
        intrinsic!(|_| self.format)
    }
}

impl ViewExpand {
    pub(crate) fn length(&self, emitter: &Emitter<'_>, axis: usize) -> Index {
        let parts = self.strided.axis(axis).iter();
        parts.fold(1.into(), |length, part| emitter.mul(length, part.length))
    }

    /// Whether neighbours along `axis` are neighbours in memory.
    pub(crate) fn is_contiguous(&self, axis: Axis) -> bool {
        let is_element = |stride: Index| stride.known() == Some(self.format.bytes());
        self.strided.is_contiguous(axis, is_element)
    }

    /// In bytes.
    pub(crate) fn offset(&self, emitter: &Emitter<'_>, index: &[Index]) -> Index {
        self.strided.offset(
            &Live {
                emitter,
                divisors: &self.divisors,
            },
            index,
        )
    }

    /// The edges of a tile of `shape` at `origin`.
    pub(crate) fn edges(
        &self,
        emitter: &Emitter<'_>,
        origin: &[Index],
        shape: [usize; 2],
    ) -> Edges {
        let rows = origin.len() - 2;
        let mut edges = [0, 1].map(|axis| {
            let (start, length) = (origin[rows + axis], self.length(emitter, rows + axis));
            Edge::of(emitter, start, length, shape[axis])
        });
        let present = (0..rows).fold(Condition::Always, |present, axis| {
            emitter.both(
                present,
                emitter.less(origin[axis], self.length(emitter, axis)),
            )
        });
        if present != Condition::Always {
            let rows = edges[0].unwrap_or(Edge::whole(shape[0]));
            let end = emitter.select_index(present, rows.end, 0.into());
            edges[0] = Some(Edge { end, ..rows });
        }
        edges
    }
}

/// The offset function's arithmetic on a kernel's values.
struct Live<'a> {
    emitter: &'a Emitter<'a>,
    divisors: &'a [(Value, FastDivmodExpand<usize>)],
}

impl Arithmetic for Live<'_> {
    type Number = Index;

    fn known(&self, number: Index) -> Option<usize> {
        number.known()
    }

    fn mul_add(&self, sum: Index, a: Index, b: Index) -> Index {
        let emitter = self.emitter;
        let shared = emitter.add(sum, emitter.mul(a.varying(), b));
        emitter.add(shared, emitter.mul(a.constant.into(), b))
    }

    fn div_rem(&self, a: Index, b: Index) -> (Index, Index) {
        let emitter = self.emitter;
        let Some((length, _)) = b.variable else {
            let length = b.constant.max(1);
            return (emitter.div(a, length), emitter.rem(a, length));
        };
        let divisor = self.divisors.iter().find(|divisor| divisor.0 == length);
        let (_, divisor) = divisor.expect("every inner runtime length has its divisor");
        let quotient = divisor.__expand_div_method(emitter.scope, emitter.value(a).into());
        let quotient = Index::variable(quotient.value(emitter.scope), Facts::multiple_of(1));
        (quotient, emitter.sub(a, emitter.mul(quotient, b)))
    }
}
