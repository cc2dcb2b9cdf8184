//! The host's handle to a tensor on a device.

use std::{
    ops::Range,
    sync::{Arc, OnceLock},
};

use cubecl::{
    prelude::TensorBinding,
    server::{BufferBinding, Handle},
    std::tensor::TensorHandle,
};

use super::{Dtype, plan::Numbers};
use crate::{Axis, Descriptor, Error, Extent, Format};

/// A tensor on a device: a buffer, an element format and a descriptor. A view never reaches past
/// the end of its buffer.
///
/// A clone is cheap and shares the buffer. A view caches what plans have computed about it, so a
/// repeated call takes less host time if you keep its views.
#[derive(Clone)]
pub struct TensorView(Arc<Inner>);

struct Inner {
    buffer: Arc<Buffer>,
    format: Format,
    descriptor: Descriptor,
    matrix_lengths: [usize; 2],
    runs_along: OnceLock<Axis>,
    overlaps_itself: OnceLock<bool>,
    numbers: OnceLock<Arc<Numbers>>,
    /// The first few views that were made from it, such as its transpose.
    derived: [OnceLock<TensorView>; 3],
    /// The length of the chain of views that this one was derived through.
    depth: usize,
}

/// A view at this depth caches no derived views. Otherwise a loop of slices would build an endless
/// chain.
const DEEPEST: usize = 3;

/// The memory that views share.
#[derive(Debug)]
pub(in crate::algebra) struct Buffer {
    pub binding: BufferBinding,
    /// CubeCL reports a failed launch only for a handle, and a binding cannot become one again.
    handle: Option<Handle>,
}

impl Buffer {
    /// The `range` of bytes of its allocation.
    pub fn bytes(&self, range: Range<usize>) -> BufferBinding {
        BufferBinding {
            offset_start: Some(range.start as u64),
            offset_end: Some(self.binding.size - range.end as u64),
            ..self.binding.clone()
        }
    }
}

impl TensorView {
    /// The elements that `descriptor` picks from `handle`, which may start at any byte.
    pub fn new(handle: &Handle, format: Format, descriptor: Descriptor) -> Result<Self, Error> {
        let (binding, handle) = (handle.clone().binding(), Some(handle.clone()));
        Self::checked(Arc::new(Buffer { binding, handle }), format, descriptor, 0)
    }

    /// A row-major tensor with no gaps.
    pub fn dense(handle: &Handle, format: Format, lengths: &[usize]) -> Result<Self, Error> {
        Self::new(handle, format, Descriptor::dense(lengths)?)
    }

    /// One of CubeCL's tensors, with the strides that it has. Its elements are read as `format`.
    pub fn from_binding(tensor: TensorBinding, format: Format) -> Result<Self, Error> {
        Self::foreign(tensor, None, format)
    }

    fn foreign(
        tensor: TensorBinding,
        handle: Option<Handle>,
        format: Format,
    ) -> Result<Self, Error> {
        if tensor.tiling.is_tiled() {
            return Err(Error::ForeignTensor {
                reason: "is stored in tiles; describe its storage with `TensorView::new`".into(),
            });
        }
        let descriptor = match tensor.shape.is_empty() {
            true => Descriptor::dense(&[1]),
            false => Descriptor::new(&tensor.shape, &tensor.strides),
        };
        let binding = tensor.handle;
        Self::checked(Arc::new(Buffer { binding, handle }), format, descriptor?, 0)
    }

    fn checked(
        buffer: Arc<Buffer>,
        format: Format,
        descriptor: Descriptor,
        depth: usize,
    ) -> Result<Self, Error> {
        let (needed, held) = (
            format.bytes_for(descriptor.span()),
            buffer.binding.size_in_used() as usize,
        );
        if needed > held {
            return Err(Error::BeyondBuffer {
                view: format!("{format} {descriptor}"),
                needed,
                held,
            });
        }
        let lengths = descriptor.lengths();
        Ok(TensorView(Arc::new(Inner {
            matrix_lengths: lengths.fold([1, 1], |[_, before], length| [before, length]),
            buffer,
            format,
            descriptor,
            runs_along: OnceLock::new(),
            overlaps_itself: OnceLock::new(),
            numbers: OnceLock::new(),
            derived: Default::default(),
            depth,
        })))
    }

    /// The format of its elements.
    pub fn format(&self) -> Format {
        self.0.format
    }

    /// Where its elements lie.
    pub fn descriptor(&self) -> &Descriptor {
        &self.0.descriptor
    }

    /// Views the same buffer through another descriptor.
    pub fn with_descriptor(&self, descriptor: Descriptor) -> Result<Self, Error> {
        let kept = self.0.derived.iter().map_while(OnceLock::get);
        let mut known = [self].into_iter().chain(kept);
        if let Some(view) = known.find(|view| view.0.descriptor == descriptor) {
            return Ok(view.clone());
        }
        let Inner {
            buffer,
            format,
            derived,
            depth,
            ..
        } = &*self.0;
        let view = Self::checked(buffer.clone(), *format, descriptor, DEEPEST.min(depth + 1))?;
        let free = derived.iter().find(|slot| slot.get().is_none());
        if let Some(slot) = free.filter(|_| *depth < DEEPEST) {
            slot.get_or_init(|| view.clone());
        }
        Ok(view)
    }

    /// The same buffer and descriptor, read in another format. To read packed bytes as 4-bit elements,
    /// which have other lengths, use [`reinterpreted`](Self::reinterpreted).
    pub fn with_format(&self, format: Format) -> Result<Self, Error> {
        if format.is_packed() && !self.0.format.is_packed() {
            let expected = "another 4-bit one; for packed bytes, call `reinterpreted` with a \
                            descriptor that counts the 4-bit elements";
            return Err(Error::Format {
                what: "tensor that gets a 4-bit format",
                found: self.0.format,
                expected: expected.into(),
            });
        }
        Self::checked(self.0.buffer.clone(), format, self.0.descriptor, 0)
    }

    /// See [`Descriptor::slice`].
    pub fn slice(&self, axis: usize, range: Range<usize>) -> Result<Self, Error> {
        self.with_descriptor(self.0.descriptor.slice(axis, range)?)
    }

    /// See [`Descriptor::permute`].
    pub fn permute(&self, order: &[usize]) -> Result<Self, Error> {
        self.with_descriptor(self.0.descriptor.permute(order)?)
    }

    /// See [`Descriptor::transpose`].
    pub fn transpose(&self) -> Result<Self, Error> {
        self.with_descriptor(self.0.descriptor.transpose()?)
    }

    /// See [`Descriptor::split`].
    pub fn split(&self, axis: usize, inner: impl Into<Extent>) -> Result<Self, Error> {
        self.with_descriptor(self.0.descriptor.split(axis, inner)?)
    }

    /// See [`Descriptor::merge`].
    pub fn merge(&self, axis: usize) -> Result<Self, Error> {
        self.with_descriptor(self.0.descriptor.merge(axis)?)
    }

    /// See [`Descriptor::broadcast`].
    pub fn broadcast(&self, axis: usize, length: impl Into<Extent>) -> Result<Self, Error> {
        self.with_descriptor(self.0.descriptor.broadcast(axis, length)?)
    }

    /// See [`Descriptor::pad`].
    pub fn pad(&self, axis: usize, before: usize, after: usize) -> Result<Self, Error> {
        self.with_descriptor(self.0.descriptor.pad(axis, before, after)?)
    }

    /// See [`Descriptor::embed`].
    pub fn embed<T: Copy + Into<Extent>>(
        &self,
        axis: usize,
        lengths: &[T],
        steps: &[T],
    ) -> Result<Self, Error> {
        self.with_descriptor(self.0.descriptor.embed(axis, lengths, steps)?)
    }

    /// The lengths of its last two axes. A vector is one row.
    pub fn matrix_lengths(&self) -> [usize; 2] {
        self.0.matrix_lengths
    }

    /// Whichever of the last two axes has its elements closer together in memory.
    pub fn runs_along(&self) -> Axis {
        *self.0.runs_along.get_or_init(|| self.closest_axis())
    }

    fn closest_axis(&self) -> Axis {
        let [rows, columns] = Axis::BOTH.map(|side| {
            let axis = (self.0.descriptor.rank() + side.index()).checked_sub(2)?;
            let stride = self.0.descriptor.stride(axis);
            let stride = stride.or_else(|| self.has_vectors_along(side).then_some(1))?;
            Some((stride != 1, self.0.descriptor.length(axis) == 1, stride))
        });
        match rows.is_some() && (columns.is_none() || rows < columns) {
            true => Axis::Rows,
            false => Axis::Columns,
        }
    }

    /// Whether a window can use vector accesses along `axis`. That needs a stride of one element.
    /// In an uneven merge, the innermost part must have that stride.
    pub fn has_vectors_along(&self, axis: Axis) -> bool {
        let Some(number) = (self.0.descriptor.rank() + axis.index()).checked_sub(2) else {
            return false;
        };
        // Every launch asks this, and the plain case needs no copy of the descriptor.
        if let Some(stride) = self.0.descriptor.stride(number) {
            return stride == 1;
        }
        let strided = self.0.descriptor.in_bytes(self.0.format);
        let parts = strided.axis(strided.rank() - 2 + axis.index());
        super::plan::class::has_vectors(parts, self.0.format)
    }

    /// Checks that the tensor has `lengths`. It may instead have only the last two or more of them,
    /// in which case a batch shares it. `what` names the tensor in the error.
    pub fn check_shared_by(&self, what: &'static str, lengths: &[usize]) -> Result<(), Error> {
        let (found, rank) = (|| self.0.descriptor.lengths(), self.0.descriptor.rank());
        let shared = lengths
            .len()
            .checked_sub(rank)
            .map(|first| &lengths[first..]);
        if rank >= 2 && shared.is_some_and(|shared| found().eq(shared.iter().copied())) {
            return Ok(());
        }
        Err(Error::Lengths {
            what,
            found: found().collect(),
            expected: lengths.to_vec(),
        })
    }

    /// Checks that it has one of `formats`. `what` names it in the error.
    pub fn check_format(&self, what: &'static str, formats: &[Format]) -> Result<(), Error> {
        if formats.contains(&self.0.format) {
            return Ok(());
        }
        let names: Vec<_> = formats.iter().map(|format| format.name()).collect();
        Err(Error::Format {
            what,
            found: self.0.format,
            expected: names.join(" or "),
        })
    }

    /// Checks that every element is aligned, as atomic updates need. `what` names the tensor in the
    /// error.
    pub fn check_atomic(&self, what: &'static str) -> Result<(), Error> {
        let bytes = self.0.format.bytes();
        if self.is_aligned(bytes) {
            return Ok(());
        }
        let view = self.to_string();
        Err(Error::Alignment { what, view, bytes })
    }

    /// Whether it may share memory with `other`. The two halves of a byte count as separate.
    pub fn overlaps(&self, other: &TensorView) -> bool {
        fn place(tensor: &TensorView) -> (&Descriptor, usize, usize) {
            (
                tensor.descriptor(),
                tensor.format().bits() / 4,
                2 * tensor.base(),
            )
        }
        self.buffer().binding.memory.id() == other.buffer().binding.memory.id()
            && wavetile_layout::descriptor::share_bytes(place(self), place(other))
    }

    /// The same buffer as a tensor of any `format` and `descriptor`, whose offsets count elements of
    /// that format from the start of the buffer.
    pub fn reinterpreted(&self, format: Format, descriptor: Descriptor) -> Result<Self, Error> {
        Self::checked(self.0.buffer.clone(), format, descriptor, DEEPEST)
    }

    /// Whether its start, and every stride of more than one element, is a multiple of `bytes`.
    pub fn is_aligned(&self, bytes: usize) -> bool {
        let (descriptor, size) = (&self.0.descriptor, self.0.format.bytes());
        let parts = descriptor
            .parts()
            .iter()
            .filter(|part| part.length.get() > 1);
        let steps = parts
            .map(|part| part.stride.get())
            .filter(|&stride| stride != 1);
        let steps = steps.chain(descriptor.padding().iter().map(|it| it.before));
        let start = self.base() * self.0.format.per_byte() + descriptor.start() * size;
        let mut places = steps.map(|step| step.saturating_mul(size)).chain([start]);
        places.all(|place| place.is_multiple_of(bytes * self.0.format.per_byte()))
    }

    pub(in crate::algebra) fn buffer(&self) -> &Buffer {
        &self.0.buffer
    }

    /// The cached result of [`Descriptor::overlaps_itself`].
    pub(in crate::algebra) fn overlaps_itself(&self) -> bool {
        *(self.0.overlaps_itself).get_or_init(|| self.0.descriptor.overlaps_itself())
    }

    /// The numbers that the first plan to bind this view computed.
    pub(in crate::algebra) fn numbers(&self) -> &OnceLock<Arc<Numbers>> {
        &self.0.numbers
    }

    /// The byte of its allocation at which offset 0 lies.
    pub(in crate::algebra) fn base(&self) -> usize {
        self.0.buffer.binding.range().start as usize
    }

    /// The bytes of its allocation, from its first element to the end of its last.
    pub(in crate::algebra) fn span(&self) -> Range<usize> {
        let (format, descriptor) = (self.0.format, &self.0.descriptor);
        let first = self.base() + descriptor.start() * format.bytes() / format.per_byte();
        let end = self.base() + format.bytes_for(descriptor.span());
        first.min(end)..end
    }

    /// A handle for its [`span`](Self::span), unless it was made from a binding.
    pub(in crate::algebra) fn handle(&self) -> Option<Handle> {
        let (mut handle, bytes) = (
            self.0.buffer.handle.clone()?,
            self.0.buffer.bytes(self.span()),
        );
        (handle.offset_start, handle.offset_end) = (bytes.offset_start, bytes.offset_end);
        Some(handle)
    }
}

impl TryFrom<&TensorHandle> for TensorView {
    type Error = Error;

    fn try_from(tensor: &TensorHandle) -> Result<Self, Error> {
        let format = Format::from_dtype(tensor.dtype).ok_or_else(|| Error::ForeignTensor {
            reason: format!(
                "holds {}, which is none of wavetile's formats; name one with `TensorView::from_binding`",
                tensor.dtype
            ),
        })?;
        Self::foreign(
            tensor.clone().binding(),
            Some(tensor.handle.clone()),
            format,
        )
    }
}

impl std::fmt::Display for TensorView {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} {}", self.0.format, self.0.descriptor)
    }
}

impl std::fmt::Debug for TensorView {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{self} in {:?}", self.0.buffer.binding)
    }
}
