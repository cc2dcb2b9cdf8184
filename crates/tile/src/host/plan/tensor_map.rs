//! Passes tensor maps (TMA descriptors) from a plan to a kernel.

use std::sync::Arc;

use cubecl::{
    ir::{
        ElemType, UIntKind,
        attributes::{ATTR_BUFFER_IO, FuncInterface},
    },
    prelude::*,
    zspace::{Shape, Strides, metadata::Metadata},
};
use pliron::value::Value;

use super::{Plan, Role, Stamp, StampKey, ViewArg, stamp::NARROW_LIMIT};
use crate::{
    Axis, Error, TensorMap, TensorView, WIDEST_ACCESS,
    algebra::memory::{
        notes::Notes,
        tensor_map::{Copies, TensorMapExpand},
    },
    algebra::{
        arch::{Operation, op, recount::Recount},
        emit::emitter::Emitter,
    },
    lds::Boxes,
};

/// The most axes that a tensor map has.
const MOST_AXES: usize = 5;
/// The strides of a tensor map are less than this many bytes.
const STRIDE_LIMIT: u64 = 1 << 40;
/// The rows that one wave holds in the accumulators of `wgmma`, and so in a box that it stores.
const ROWS_OF_WAVE: usize = 16;

/// A tensor and the copies that move its tiles.
#[derive(Clone, Debug)]
pub(super) struct Mapped {
    tensor: TensorView,
    pub copies: Copies,
}

impl TensorView {
    /// The alignment of the tensor's start and outer strides in bytes, up to 128, if tensor copies
    /// can move the tensor along `axis`. Tensor copies are fastest with an alignment of 128.
    ///
    /// Tensor copies need an alignment of 16 bytes, and `axis` must be contiguous. The tensor must
    /// have two to five axes. No axis may be empty, padded, broadcast or an uneven merge.
    pub fn line_alignment(&self, axis: Axis) -> Option<usize> {
        let (bytes, nested) = self.for_map(axis)?;
        (nested == 1).then_some(bytes)
    }

    /// The alignment of the lines, and [the length of the inner axis](Copies::nested) if the rows
    /// are an uneven merge.
    fn for_map(&self, axis: Axis) -> Option<(usize, usize)> {
        let (descriptor, format) = (self.descriptor(), self.format());
        let (size, per_byte) = (format.bytes(), format.per_byte());
        let (rank, parts) = (descriptor.rank(), descriptor.parts());
        if rank < 2 || parts.len() > MOST_AXES || descriptor.is_padded() {
            return None;
        }
        let nested = match parts[rank - 2..] {
            [_, _] => 1,
            [outer, inner, _]
                if axis == Axis::Columns
                    && [outer, inner]
                        .iter()
                        .all(|it| usize::from(it.axis) == rank - 2) =>
            {
                Some(inner.length.get()).filter(|&it| it > 1 && ROWS_OF_WAVE.is_multiple_of(it))?
            }
            _ => return None,
        };
        (self.matrix_lengths()[0] < NARROW_LIMIT).then_some(())?;
        // The numbers of a packed format count nibbles.
        let mut bits =
            (self.base() * per_byte + descriptor.start() * size) | (Boxes::LINE * per_byte);
        for (number, part) in parts.iter().enumerate() {
            let (length, stride) = (part.length.get(), part.stride.get().saturating_mul(size));
            let is_line = number == parts.len() - 2 + axis.index();
            let is_stride = if is_line {
                stride == size
            } else {
                (1..STRIDE_LIMIT).contains(&(stride as u64))
            };
            ((1..NARROW_LIMIT).contains(&length) && (is_stride || length == 1)).then_some(())?;
            (!is_line || length.is_multiple_of(per_byte)).then_some(())?;
            if !is_line && length > 1 {
                bits |= stride;
            }
        }
        Some(((1 << bits.trailing_zeros()) / per_byte, nested)).filter(|it| it.0 >= WIDEST_ACCESS)
    }
}

impl Mapped {
    pub fn register(&self, launcher: &mut KernelLauncher) {
        let (descriptor, boxes) = (self.tensor.descriptor(), self.copies.boxes);
        let (rank, size) = (descriptor.parts().len(), boxes.format.bytes());
        // A map moves 4-bit elements as bytes.
        let per_byte = boxes.format.per_byte();
        // The length, the stride and the length of a box, for each axis of the map.
        let mut axes = Vec::from_iter(descriptor.parts().iter().map(|it| match it.length.get() {
            1 => [1, WIDEST_ACCESS / size, 1],
            length => [length, it.stride.get() / per_byte, 1],
        }));
        if boxes.along == Axis::Rows {
            axes.swap(rank - 2, rank - 1);
        }
        let (lines, [length, pitch, _]) = (
            self.copies.lines().expect("the plan checks it"),
            axes[rank - 2],
        );
        axes[rank - 1] = [
            axes[rank - 1][0] / per_byte,
            1,
            boxes.line_length() / per_byte,
        ];
        match self.copies.nested {
            1 => axes[rank - 2][2] = lines,
            nested => (axes[rank - 3][2], axes[rank - 2][2]) = (lines / nested, nested),
        }
        if boxes.interleave > 1 {
            let mut digits = boxes
                .line_order()
                .map(|[size, step]| [size, step * pitch, size]);
            let group = self.copies.group();
            digits[3] = [length / group, group * pitch, lines / group];
            axes.splice(rank - 2..rank - 1, digits.into_iter().rev());
        }
        let field = |number: usize| axes.iter().map(move |it| it[number]);
        let kind = match size {
            1 => UIntKind::U8,
            2 => UIntKind::U16,
            _ => UIntKind::U32,
        };
        // CubeCL uploads the tensor's lengths and strides, although our kernels never read them. We
        // pass the same ones every time, so that CubeCL finds them in its cache.
        let bytes = self.tensor.buffer().bytes(self.tensor.span());
        // SAFETY: the binding holds at least the one element that these describe.
        let tensor =
            unsafe { TensorBinding::from_raw_parts_binding(bytes, [1].into(), [1].into()) };
        // If the lines are not aligned to cache lines, prefetching would fetch bytes that
        // neighbouring copies fetch too.
        let prefetch = match self.tensor.for_map(boxes.along) {
            Some((Boxes::LINE, _)) => TensorMapPrefetch::B256,
            _ => TensorMapPrefetch::B128,
        };
        let tiles = TiledArgs {
            tile_size: field(2).collect(),
        };
        let mut map =
            TensorMapArg::<Tiled>::new(tiles, tensor.into_tensor_arg(), ElemType::UInt(kind))
                .with_elem_stride(axes.iter().map(|_| 1_usize).collect())
                .with_prefetch(prefetch)
                .with_swizzle(match boxes.line_bytes {
                    32 => TensorMapSwizzle::B32,
                    64 => TensorMapSwizzle::B64,
                    _ => TensorMapSwizzle::B128,
                });
        map.metadata.metadata =
            Metadata::new(Shape::from_iter(field(0)), Strides::from_iter(field(1)));
        launcher.register_tensor_map(map, size);
    }
}

/// The kernel's next parameter, which is a tensor map that it uses as `io` says.
pub(super) fn parameter(builder: &mut KernelBuilder, io: BufferIOAttr) -> Value {
    let (map, function) = (builder.tensor_map(), builder.scope.state().entry_func);
    let ctx = builder.scope.ctx();
    let number = function.get_entry_block(ctx).deref(ctx).get_num_arguments() - 1;
    function.set_arg_attr(ctx, number, &ATTR_BUFFER_IO, Box::new(io));
    let emitter = Emitter::new(&builder.scope);
    emitter.when(
        emitter.less(emitter.thread(usize::MAX), 1.into()),
        |emitter| {
            op::emit(emitter.scope, Operation::PrefetchMap, [map.into()]);
        },
    );
    map
}

/// The launch argument for a [`TensorMap`], from [`Plan::tensor_map`].
#[derive(Clone, Debug)]
pub struct TensorMapArgument {
    stamp: Arc<Stamp>,
    mapped: Mapped,
}

/// The part of a tensor map that goes into the JIT key.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TensorMapKey(StampKey, Copies);

impl std::hash::Hash for TensorMapKey {
    fn hash<H: std::hash::Hasher>(&self, state: &mut H) {
        wavetile_layout::hash::in_one_piece((self.0, self.1), state);
    }
}

impl LaunchArg for TensorMap {
    type RuntimeArg = TensorMapArgument;
    type CompilationArg = TensorMapKey;

    fn register(arg: TensorMapArgument, launcher: &mut KernelLauncher) -> TensorMapKey {
        arg.mapped.register(launcher);
        Stamp::note_mapped(arg.mapped.tensor);
        TensorMapKey(arg.stamp.key(), arg.mapped.copies)
    }

    fn expand(
        &TensorMapKey(stamp, copies): &TensorMapKey,
        builder: &mut KernelBuilder,
    ) -> TensorMapExpand {
        stamp.check(&builder.scope);
        Notes::note_rank(&builder.scope, copies.rank);
        let map = parameter(builder, BufferIOAttr::ReadOnly);
        TensorMapExpand {
            map,
            copies,
            table: None,
            _recount: Recount::new(&builder.scope),
        }
    }
}

impl Plan {
    /// The argument for a [`TensorMap`] that copies tiles of `tensor` to LDS as `boxes`. With
    /// `is_shared`, the workgroups of a cluster load the same tiles, and each fetches only a part.
    ///
    /// The plan must have [producers](Plan::with_producers), and the tensor must
    /// [suit a map](TensorView::line_alignment). If its columns are contiguous, its rows may also be an
    /// uneven merge of two axes whose inner one has a length of 2, 4, 8 or 16. Tiles must then start at a
    /// multiple of that length.
    pub fn tensor_map(
        &mut self,
        tensor: &TensorView,
        boxes: Boxes,
        is_shared: bool,
    ) -> Result<TensorMapArgument, Error> {
        self.map_of(tensor, boxes, is_shared, None)
    }

    /// Like `tensor_map`, for a paged tensor. The first axis must count pages, and each matrix must
    /// be one page. For example, permute a cache of `[pages, slots, heads, depth]` to
    /// `[pages, heads, slots, depth]` first.
    ///
    /// The kernel attaches the page table with [`TensorMap::paged`]. The lines of one tile of
    /// `boxes` can then come from several pages.
    ///
    /// A page must have a multiple of 8 lines. A tile must start at a multiple of the greatest
    /// power of two that divides both the tile's lines and a page's lines. Each page needs separate
    /// copies, so small pages are faster [with four producers](Plan::with_four_producers).
    pub fn paged_tensor_map(
        &mut self,
        tensor: &TensorView,
        boxes: Boxes,
    ) -> Result<TensorMapArgument, Error> {
        let page = tensor.matrix_lengths()[boxes.along.other().index()];
        if tensor.descriptor().rank() < 3 || !page.is_multiple_of(Boxes::PERIOD) {
            let reason = format!(
                "a tensor map of pages needs an axis that counts them, and a multiple of {} {} in \
                 each, which {tensor} does not have",
                Boxes::PERIOD,
                boxes.along.other()
            );
            return Err(Error::Tiling { reason });
        }
        self.map_of(tensor, boxes, false, Some(page))
    }

    fn map_of(
        &mut self,
        tensor: &TensorView,
        boxes: Boxes,
        is_shared: bool,
        page: Option<usize>,
    ) -> Result<TensorMapArgument, Error> {
        let refuse = |reason| Err(Error::Tiling { reason });
        let Some(teams) = self.stamp.teams.get() else {
            return refuse("a tensor map needs a plan with producers; see `with_producers`".into());
        };
        tensor.check_format("tensor of a tensor map", &[boxes.format])?;
        let may_merge = page.is_none() && boxes.interleave == 1;
        let Some((_, nested)) = tensor
            .for_map(boxes.along)
            .filter(|it| it.1 == 1 || may_merge)
        else {
            return refuse(format!(
                "tensor copies cannot move {tensor} along its {}; they need that axis to be \
                 contiguous, and the start and other strides to be multiples of {WIDEST_ACCESS} bytes. \
                 There are at most {MOST_AXES} axes, none of them empty, padded or broadcast. Only the \
                 rows may be an uneven merge, with an inner length of 2, 4, 8 or 16",
                boxes.along
            ));
        };
        let copies = Copies {
            boxes,
            nested,
            rank: tensor.descriptor().rank(),
            sharers: if is_shared { teams.cluster.into() } else { 1 },
            producers: teams.producers.into(),
            page,
        };
        let lines = tensor.matrix_lengths()[boxes.along.other().index()];
        if boxes.interleave > 1 && (copies.rank > 2 || !lines.is_multiple_of(copies.group())) {
            return refuse(format!(
                "tensor copies can interleave the lines only of a single matrix that has a multiple \
                 of {} of them, not those of {tensor}",
                copies.group()
            ));
        }
        if copies.lines().is_none() {
            return refuse(format!(
                "the {} lines of a tile do not divide into equal copies for {} producers; each \
                 copy needs a multiple of {}",
                boxes.lines(),
                copies.sharers * copies.producers,
                copies.group()
            ));
        }
        self.note(tensor, Role::Input)?;
        let (stamp, tensor) = (self.stamp.clone(), tensor.clone());
        Ok(TensorMapArgument {
            stamp,
            mapped: Mapped { tensor, copies },
        })
    }

    /// Lets [`Window::stream`](crate::Window::stream) store `output` by tensor copies (TMA stores),
    /// staged through at most `lds` bytes of LDS. This call does nothing unless the output
    /// [can be streamed](Plan::can_stream).
    pub fn stream(&mut self, output: &mut ViewArg, lds: usize) {
        if let Some((mapped, bytes)) = self.stream_of(output, lds)
            && self.lds.add_block(bytes).is_ok()
        {
            // Tensor copies mask their own edges, so more shapes can share the kernel.
            *output = output.clone().assuming(super::Assume::Vectors);
            output.stream = Some((Box::new(mapped), bytes));
        }
    }

    /// Whether `output` can be [streamed](Plan::stream) through `lds` bytes.
    ///
    /// Streaming needs all of these: the plan has [producers](Plan::with_producers), the tensor
    /// [suits a map](Plan::tensor_map) along its columns, the tensor's rows are whole vectors of 16
    /// bytes, its elements are whole bytes, and the rows of the plan's tile are multiples of 32
    /// bytes.
    pub fn can_stream(&self, output: &ViewArg, lds: usize) -> bool {
        self.stream_of(output, lds).is_some()
    }

    /// The tensor map for streaming `output`, and the LDS that the stream takes.
    fn stream_of(&self, output: &ViewArg, lds: usize) -> Option<(Mapped, usize)> {
        let (tensor, [rows, columns]) = (output.streamable()?.clone(), self.tile);
        let (format, rank) = (tensor.format(), tensor.descriptor().rank());
        let row_bytes = columns
            .checked_mul(format.bytes())
            .filter(|_| !format.is_packed())?;
        let line = num_integer::gcd(row_bytes, Boxes::LINE);
        let boxes = Boxes::new(format, [ROWS_OF_WAVE, line / format.bytes()], Axis::Columns)?;
        let slot = self.workgroup().waves * ROWS_OF_WAVE * line;
        let bytes = lds
            .min(self.spare_lds())
            .min(rows.saturating_mul(row_bytes))
            / slot
            * slot;
        let (_, nested) = tensor.for_map(Axis::Columns)?;
        let suits = (tensor.matrix_lengths()[1] * format.bytes()).is_multiple_of(WIDEST_ACCESS);
        let copies = Copies {
            boxes,
            rank,
            nested,
            sharers: 1,
            producers: 1,
            page: None,
        };
        (suits && bytes > 0).then_some((Mapped { tensor, copies }, bytes))
    }
}

/// Does nothing, but CubeCL treats it as a kernel that writes `bytes`.
#[cube(launch)]
fn touch(bytes: &mut [u8], count: u32) {
    if count > 0 {
        bytes[0] = 0;
    }
}

/// CubeCL marks the tensor of every map as unwritten when a kernel is refused, even one that the
/// kernel only reads. This function clears that mark.
pub(super) fn restore(client: &Client, tensor: &TensorView) {
    let bytes = tensor.buffer().bytes(tensor.span());
    // SAFETY: a mapped tensor has at least one byte.
    let bytes = unsafe { BufferArg::from_raw_parts_binding(bytes, 1) };
    touch::launch(
        client,
        CubeCount::new_single(),
        CubeDim::new_single(),
        bytes,
        0,
    );
}
