//! Tensor copies (TMA): one lane moves a whole tile from global memory to LDS.

use cubecl::{ir::ContextExt, prelude::*};
use pliron::value::Value;

use super::{
    Barriers, BarriersExpand, Origin, View, ViewExpand, notes::Notes, origin::OriginExpand,
};
use crate::{
    Axis, WIDEST_ACCESS,
    algebra::{
        arch::{
            Operation,
            build::{PerKernel, refuse},
            op,
            recount::Recount,
            team::{Role, Split},
        },
        emit::{
            emitter::Emitter,
            index::{Facts, Index},
        },
    },
    lds::Boxes,
};

/// The most lines that one copy moves.
const MOST_LINES: usize = 256;

/// How the copies of one tensor map cover a tile.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(in crate::algebra) struct Copies {
    pub boxes: Boxes,
    /// The axes of the tensor.
    pub rank: usize,
    /// If the lines are an uneven merge of two axes, the length of the inner one, and otherwise 1.
    pub nested: usize,
    /// The number of workgroups that load the same tile. Each copies one part of the tile and
    /// multicasts it to all.
    pub sharers: usize,
    /// The producers of each workgroup, which divide its part among them.
    pub producers: usize,
    /// If the tensor's first axis counts pages, the lines in each.
    pub page: Option<usize>,
}

impl Copies {
    /// The lines that each copy moves, if the tile's lines can be divided evenly.
    pub fn lines(&self) -> Option<usize> {
        let (all, parts) = (self.boxes.lines(), self.sharers * self.producers);
        let copies = parts * all.div_ceil(parts * MOST_LINES);
        // No copy may reach from one page into the next. A kernel can check that only for a power of two.
        let aligned = self.page.map_or(0, |page| 1 << page.trailing_zeros());
        let lines = num_integer::gcd(all / copies, aligned);
        (all.is_multiple_of(copies) && lines.is_multiple_of(self.group())).then_some(lines)
    }

    /// A tile must start at a multiple of this many lines.
    pub fn line_multiple(&self) -> usize {
        match (self.page, self.boxes.interleave) {
            (Some(_), _) => self.lines().expect("the plan checks it"),
            (None, 1) => self.nested,
            (None, _) => self.group(),
        }
    }

    /// A copy starts and ends at a multiple of this many lines.
    pub fn group(&self) -> usize {
        self.nested.max(self.boxes.interleave * Boxes::PERIOD)
    }

    /// The coordinates of the element at `index` as an instruction takes them, innermost first.
    pub fn coordinates(&self, emitter: &Emitter<'_>, index: &[Index]) -> Vec<Value> {
        let mut index = Vec::from_iter(index.iter().rev().copied());
        if self.boxes.along == Axis::Rows {
            index.swap(0, 1);
        }
        let per_byte = self.boxes.format.per_byte();
        if per_byte > 1 {
            index[0] = emitter.floor_div(index[0], per_byte, emitter.is_negative(index[0]));
        }
        // The map then has an axis for each digit of a line's number.
        let inner_axes = match self.boxes.interleave {
            1 => usize::from(self.nested > 1),
            _ => 3,
        };
        if inner_axes > 0 {
            let group = emitter.floor_div(
                index[1],
                self.line_multiple(),
                emitter.is_negative(index[1]),
            );
            index.splice(1..2, vec![0.into(); inner_axes].into_iter().chain([group]));
        }
        let narrowed = |coordinate: Index| {
            if emitter.scope.ctx().address_type() == AddressType::U32 {
                return emitter.as_word(coordinate);
            }
            // A coordinate that does not fit 32 bits must stay outside the tensor.
            let fits = emitter.less(coordinate.plus(1 << 31), (1 << 32).into());
            emitter.as_word(emitter.select_index(fits, coordinate, (1 << 31).into()))
        };
        index.into_iter().map(narrowed).collect()
    }
}

kernel_type! {
    /// A tensor in global memory from which one lane can copy whole tiles to LDS, with Hopper's
    /// tensor memory accelerator (TMA). It is a kernel parameter, which
    /// [`Plan::tensor_map`](crate::Plan::tensor_map) supplies.
    TensorMap => TensorMapExpand {
        pub(in crate::algebra) map: Value,
        pub(in crate::algebra) copies: Copies,
        pub(in crate::algebra) table: Option<ViewExpand>,
        pub(in crate::algebra) _recount: Recount,
    }
}

impl IntoMut for TensorMapExpand {
    fn into_mut(self, _: &Scope) -> Self {
        self
    }
}

#[cube]
impl TensorMap {
    /// A map over the pages that `table` lists, in order, like [`View::paged`]. This map must come
    /// from [`Plan::paged_tensor_map`](crate::Plan::paged_tensor_map).
    ///
    /// A copy cannot stop within a page, so it also loads the unused rows of the last page.
    /// [`Window::clear`](crate::Window::clear) can overwrite those rows.
    pub fn paged(&self, table: &View) -> TensorMap {
        intrinsic!(|scope| {
            let is_new = self.copies.page.is_some() && self.table.is_none();
            let reason = "a tensor map takes one page table, and only if it comes from \
                          `Plan::paged_tensor_map`";
            let reason = (!is_new).then(|| reason.into());
            match reason.or_else(|| table.why_not_indices(&Emitter::new(scope))) {
                Some(reason) => {
                    refuse(scope, reason);
                    self.clone()
                }
                None => TensorMapExpand {
                    table: Some(table.clone()),
                    ..self.clone()
                },
            }
        })
    }

    /// Starts to copy the tile at `origin` to the view `to`, which has the map's layout. Elements
    /// outside the tensor arrive as zero. The origin must be a multiple of 16 bytes along the
    /// contiguous axis.
    ///
    /// The copy reports its bytes to barrier `number` of `barriers`, which must
    /// [expect](Barriers::expect) them. Read the tile after waiting at that barrier. Windows cannot
    /// store to a block of LDS that tensor copies fill.
    ///
    /// If the map is shared, every workgroup of the cluster must call this with the same arguments,
    /// and only when all of them have finished reading `to`.
    /// [Four producers](crate::Plan::with_four_producers) must also all call it with the same
    /// arguments.
    pub fn load(&self, origin: &Origin, to: &View, barriers: &Barriers, number: usize) {
        intrinsic!(|scope| {
            let Copies { boxes, .. } = self.copies;
            let (layout, along) = (boxes.layout(), boxes.along);
            let start = origin.corner(scope)[along.index()];
            let multiple = self.copies.line_multiple();
            if to.operand_layout(scope) != Some(layout.as_operand()) {
                let reason = format!(
                    "a tensor copy needs a whole view of LDS in its map's layout, {layout}, marked \
                     with `as_operand`, at a multiple of {} bytes",
                    Boxes::ALIGNMENT
                );
                refuse(scope, reason);
            } else if start.alignment() < boxes.format.per_vector() {
                let reason = format!(
                    "a tensor copy must start at a multiple of {WIDEST_ACCESS} bytes along the \
                     {along}; write that coordinate as a product, such as `step * 64`"
                );
                refuse(scope, reason);
            } else if self.copies.producers > 1 && Split::of(scope).role != Role::Producer {
                let reason = "this plan's four producers divide each tensor copy among them, so start \
                              it inside `produce`";
                refuse(scope, reason);
            } else if self.copies.page.is_some() && self.table.is_none() {
                let reason = "this tensor map is of pages, but has no table; copy from \
                              `map.paged(&table)`";
                refuse(scope, reason);
            } else if origin.corner(scope)[along.other().index()].alignment() < multiple {
                let reason = format!(
                    "a tensor copy of pages, or of merged or interleaved lines, must start at a \
                     multiple of {multiple} {}; write that coordinate as a product, such as `step * {multiple}`",
                    along.other()
                );
                refuse(scope, reason);
            } else {
                Notes::with(scope, |notes| notes.filled_by_copies.push(to.memory.array));
                self.copy(scope, origin, to, barriers, number);
            }
        })
    }
}

impl TensorMapExpand {
    fn copy(
        &self,
        scope: &Scope,
        origin: &OriginExpand,
        to: &ViewExpand,
        barriers: &BarriersExpand,
        number: NativeExpand<usize>,
    ) {
        let (emitter, copies) = (Emitter::new(scope), self.copies);
        let Copies {
            boxes,
            rank,
            sharers,
            producers,
            page,
            ..
        } = copies;
        let (lines, share) = (
            copies.lines().expect("the plan checks it"),
            boxes.lines() / sharers / producers,
        );
        let part = match Split::of(scope).wave.filter(|_| producers > 1) {
            Some(wave) => emitter.rem(Index::variable(wave, Facts::multiple_of(1)), producers),
            None => emitter.rem(emitter.workgroup(), sharers),
        };
        let own = emitter.mul(part, share.into());
        let (barrier, batch) = (
            barriers.address(&emitter, number),
            origin.batch_coordinates(scope, rank - usize::from(page.is_some())),
        );
        let (along, across) = (boxes.along.index(), boxes.along.other().index());
        // The first line of each copy within the tile, and the index of its first element in the tensor.
        // All the pages are looked up first, so that those loads are in flight together.
        let starts = (0..share).step_by(lines).map(|line| {
            let (line, mut corner) = (own.plus(line), origin.corner(scope));
            corner[across] = emitter.add(corner[across], line);
            let page = self.table.as_ref().zip(page).map(|(table, page)| {
                let entry = table.entry(&emitter, emitter.div(corner[across], page));
                corner[across] = emitter.rem(corner[across], page);
                entry
            });
            (line, [page.as_slice(), &batch, &corner].concat())
        });
        let starts = Vec::from_iter(starts);
        for (line, mut index) in starts {
            for number in 0..boxes.count() {
                let offset =
                    emitter.mul(line.plus(number * boxes.lines()), boxes.line_bytes.into());
                let mut operands = vec![
                    to.memory.chunk_before_swizzle(&emitter, offset),
                    barrier,
                    self.map,
                ];
                operands.extend(copies.coordinates(&emitter, &index));
                let load = Operation::LoadBox {
                    rank: operands.len() - 3,
                    workgroups: sharers,
                };
                op::emit(scope, load, operands.into_iter().map(Into::into));
                index[rank - 2 + along] = index[rank - 2 + along].plus(boxes.line_length());
            }
        }
    }
}
