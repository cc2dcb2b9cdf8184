//! A tensor on a device, as the host names it.

use std::{ops::Range, sync::Arc};

use cubecl::{
    prelude::TensorBinding,
    server::{BufferBinding, Handle},
    std::tensor::TensorHandle,
};

use super::Dtype;
use crate::{Axis, Descriptor, Error, Extent, Format};

/// A buffer, the format of its elements and where they lie. It never reaches past its buffer.
#[derive(Clone, Debug)]
pub struct TensorView {
    pub(crate) buffer: Arc<Buffer>,
    format: Format,
    descriptor: Descriptor,
}

/// The memory that views share.
#[derive(Debug)]
pub(crate) struct Buffer {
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
        Self::checked(Arc::new(Buffer { binding, handle }), format, descriptor)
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
        Self::checked(Arc::new(Buffer { binding, handle }), format, descriptor?)
    }

    fn checked(buffer: Arc<Buffer>, format: Format, descriptor: Descriptor) -> Result<Self, Error> {
        let (needed, held) = (
            descriptor.span() * format.bytes(),
            buffer.binding.size_in_used() as usize,
        );
        if needed > held {
            return Err(Error::BeyondBuffer {
                view: format!("{format} {descriptor}"),
                needed,
                held,
            });
        }
        Ok(TensorView {
            buffer,
            format,
            descriptor,
        })
    }

    /// The format of its elements.
    pub fn format(&self) -> Format {
        self.format
    }

    /// Where its elements lie.
    pub fn descriptor(&self) -> &Descriptor {
        &self.descriptor
    }

    /// Other elements of the same buffer.
    pub fn with_descriptor(&self, descriptor: Descriptor) -> Result<Self, Error> {
        Self::checked(self.buffer.clone(), self.format, descriptor)
    }

    /// The same buffer and descriptor, read in another format.
    pub fn with_format(&self, format: Format) -> Result<Self, Error> {
        Self::checked(self.buffer.clone(), format, self.descriptor)
    }

    /// See [`Descriptor::slice`].
    pub fn slice(&self, axis: usize, range: Range<usize>) -> Result<Self, Error> {
        self.with_descriptor(self.descriptor.slice(axis, range)?)
    }

    /// See [`Descriptor::permute`].
    pub fn permute(&self, order: &[usize]) -> Result<Self, Error> {
        self.with_descriptor(self.descriptor.permute(order)?)
    }

    /// See [`Descriptor::transpose`].
    pub fn transpose(&self) -> Result<Self, Error> {
        self.with_descriptor(self.descriptor.transpose()?)
    }

    /// See [`Descriptor::split`].
    pub fn split(&self, axis: usize, inner: impl Into<Extent>) -> Result<Self, Error> {
        self.with_descriptor(self.descriptor.split(axis, inner)?)
    }

    /// See [`Descriptor::merge`].
    pub fn merge(&self, axis: usize) -> Result<Self, Error> {
        self.with_descriptor(self.descriptor.merge(axis)?)
    }

    /// See [`Descriptor::broadcast`].
    pub fn broadcast(&self, axis: usize, length: impl Into<Extent>) -> Result<Self, Error> {
        self.with_descriptor(self.descriptor.broadcast(axis, length)?)
    }

    /// See [`Descriptor::pad`].
    pub fn pad(&self, axis: usize, before: usize, after: usize) -> Result<Self, Error> {
        self.with_descriptor(self.descriptor.pad(axis, before, after)?)
    }

    /// See [`Descriptor::embed`].
    pub fn embed<T: Copy + Into<Extent>>(
        &self,
        axis: usize,
        lengths: &[T],
        steps: &[T],
    ) -> Result<Self, Error> {
        self.with_descriptor(self.descriptor.embed(axis, lengths, steps)?)
    }

    /// The lengths of its last two axes. A vector is one row.
    pub fn matrix_lengths(&self) -> [usize; 2] {
        let mut lengths = self.descriptor.lengths().rev();
        let [columns, rows] = [(); 2].map(|()| lengths.next().unwrap_or(1));
        [rows, columns]
    }

    /// Of its last two axes, the one along which its elements lie closest.
    pub fn runs_along(&self) -> Axis {
        let [rows, columns] = Axis::BOTH.map(|side| {
            let axis = (self.descriptor.rank() + side.index()).checked_sub(2)?;
            let stride = self.descriptor.stride(axis);
            let stride = stride.or_else(|| self.has_vectors_along(side).then_some(1))?;
            Some((stride != 1, self.descriptor.length(axis) == 1, stride))
        });
        match rows.is_some() && (columns.is_none() || rows < columns) {
            true => Axis::Rows,
            false => Axis::Columns,
        }
    }

    /// Whether a window can move neighbours along `axis` together. That needs a stride of one
    /// element; in an uneven merge, that of the innermost part.
    pub fn has_vectors_along(&self, axis: Axis) -> bool {
        let Some(number) = (self.descriptor.rank() + axis.index()).checked_sub(2) else {
            return false;
        };
        // Every launch asks this, and the plain case needs no copy of the descriptor.
        if let Some(stride) = self.descriptor.stride(number) {
            return stride == 1;
        }
        let strided = self.descriptor.in_bytes(self.format);
        let parts = strided.axis(strided.rank() - 2 + axis.index());
        super::plan::class::has_vectors(parts, self.format.bytes())
    }

    /// Checks that it has `lengths`, or only the last two or more of them, so that a batch shares
    /// it. `what` names it in the error.
    pub fn check_shared_by(&self, what: &'static str, lengths: &[usize]) -> Result<(), Error> {
        let found: Vec<_> = self.descriptor.lengths().collect();
        if found.len() >= 2 && lengths.ends_with(&found) {
            return Ok(());
        }
        Err(Error::Lengths {
            what,
            found,
            expected: lengths.to_vec(),
        })
    }

    /// Checks that it has one of `formats`. `what` names it in the error.
    pub fn check_format(&self, what: &'static str, formats: &[Format]) -> Result<(), Error> {
        if formats.contains(&self.format) {
            return Ok(());
        }
        let names: Vec<_> = formats.iter().map(|format| format.name()).collect();
        Err(Error::Format {
            what,
            found: self.format,
            expected: names.join(" or "),
        })
    }

    /// Checks that a kernel can update its elements atomically, for which each must be aligned.
    /// `what` names it in the error.
    pub fn check_atomic(&self, what: &'static str) -> Result<(), Error> {
        let bytes = self.format.bytes();
        if self.is_aligned(bytes) {
            return Ok(());
        }
        let view = self.to_string();
        Err(Error::Alignment { what, view, bytes })
    }

    /// Whether it starts on a multiple of `bytes`, and every stride of more than one element is one.
    pub fn is_aligned(&self, bytes: usize) -> bool {
        let strided = self.descriptor.in_bytes(self.format).map(Extent::get);
        let steps = strided
            .parts()
            .iter()
            .filter(|part| part.length > 1)
            .map(|part| part.stride);
        let padding = self.descriptor.padding().iter();
        let mut places = steps
            .filter(|&stride| stride != self.format.bytes())
            .chain(padding.map(|it| it.before * self.format.bytes()))
            .chain([self.base() + strided.start]);
        places.all(|place| place.is_multiple_of(bytes))
    }

    /// The byte of its allocation at which offset 0 lies.
    pub(crate) fn base(&self) -> usize {
        self.buffer.binding.range().start as usize
    }

    /// The bytes of its allocation, from its first element to the end of its last.
    pub(crate) fn span(&self) -> Range<usize> {
        let [first, end] = [self.descriptor.start(), self.descriptor.span()]
            .map(|offset| self.base() + offset * self.format.bytes());
        first.min(end)..end
    }

    /// A handle for its [`span`](Self::span), unless it was made from a binding.
    pub(crate) fn handle(&self) -> Option<Handle> {
        let (mut handle, bytes) = (self.buffer.handle.clone()?, self.buffer.bytes(self.span()));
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
        write!(f, "{} {}", self.format, self.descriptor)
    }
}
