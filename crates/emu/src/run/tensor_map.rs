//! Tensor maps: what the driver accepts, and which bytes of a tensor a box covers.

use std::ops::Range;

use cubecl::prelude::{OobFill, TensorMapFormat, TensorMapInterleave, TensorMapSwizzle};
use cubecl_server::server::TensorMapMeta;

use crate::{Fault, Memory};

/// The bytes that a tensor copy moves at once.
pub(super) const VECTOR: usize = 16;

/// Its axes are in the hardware's order, with the contiguous one first.
pub(crate) struct TensorMap {
    pub(super) element_bytes: usize,
    lengths: Vec<usize>,
    /// In bytes.
    strides: Vec<usize>,
    /// The lengths of a box.
    tile: Vec<usize>,
    /// The bytes within which vectors are swizzled. It is one vector if there is no swizzle.
    pub(super) swizzle: usize,
}

impl TensorMap {
    /// Refuses what `cuTensorMapEncodeTiled` refuses. The tensor is `memory`, and starts `origin`
    /// bytes into its allocation.
    pub fn new(meta: &TensorMapMeta, memory: &Memory, origin: usize) -> Result<Self, Fault> {
        let unsupported = |what: &str| Err(Fault::unsupported(format!("tensor maps with {what}")));
        let TensorMapFormat::Tiled(tiled) = &meta.format else {
            return unsupported("im2col");
        };
        let swizzle = match meta.swizzle {
            TensorMapSwizzle::None => VECTOR,
            TensorMapSwizzle::B32 => 32,
            TensorMapSwizzle::B64 => 64,
            TensorMapSwizzle::B128 => 128,
            _ => return unsupported("the swizzles of chips after Hopper"),
        };
        if meta.interleave != TensorMapInterleave::None
            || meta.oob_fill != OobFill::Zero
            || meta.elem_stride.iter().any(|&stride| stride != 1)
        {
            return unsupported("interleaving, a fill of NaN or gaps between elements");
        }
        let element_bytes = meta.elem_ty.size();
        let outer = meta.metadata.strides().iter().rev().skip(1);
        let strides = [&1].into_iter().chain(outer);
        let map = TensorMap {
            element_bytes,
            lengths: meta.metadata.shape().iter().rev().copied().collect(),
            strides: Vec::from_iter(strides.map(|it| it.saturating_mul(element_bytes))),
            tile: tiled.tile_size.iter().rev().copied().collect(),
            swizzle,
        };
        if let Some(reason) = map.refusal(origin) {
            let memory = memory.clone();
            return Err(Fault::TensorMap { memory, reason });
        }
        if swizzle > map.line_bytes() {
            return unsupported("lines that are shorter than their swizzle");
        }
        Ok(map)
    }

    fn refusal(&self, origin: usize) -> Option<String> {
        let TensorMap { lengths, tile, .. } = self;
        let (rank, strides) = (self.rank(), &self.strides[1..]);
        let is_stride = |&it: &usize| it.is_multiple_of(VECTOR) && (it as u64) < 1 << 40;
        Some(if !(1..=5).contains(&rank) || tile.len() != rank {
            let of_box = tile.len();
            format!("a tensor and its box need the same 1 to 5 axes, not {rank} and {of_box}")
        } else if !origin.is_multiple_of(VECTOR) {
            format!("it starts at byte {origin}, which is not a multiple of {VECTOR}")
        } else if !lengths
            .iter()
            .all(|&it| (1..=1 << 32).contains(&(it as u64)))
        {
            format!("its lengths must be from 1 to 2^32, not {lengths:?}")
        } else if !strides.iter().all(is_stride) {
            format!("its strides must be multiples of {VECTOR} bytes below 2^40, not {strides:?}")
        } else if !tile.iter().all(|it| (1..=256).contains(it)) {
            format!("the lengths of a box must be from 1 to 256, not {tile:?}")
        } else if !self.line_bytes().is_multiple_of(VECTOR)
            || self.swizzle > VECTOR && self.line_bytes() > self.swizzle
        {
            format!(
                "a line of a box must be a multiple of {VECTOR} bytes and no longer than its \
                 swizzle, not {} bytes",
                self.line_bytes()
            )
        } else {
            return None;
        })
    }

    pub(super) fn rank(&self) -> usize {
        self.lengths.len()
    }

    /// The bytes of a box along the contiguous axis.
    pub(super) fn line_bytes(&self) -> usize {
        self.tile[0] * self.element_bytes
    }

    pub(super) fn box_bytes(&self) -> usize {
        self.tile.iter().product::<usize>() * self.element_bytes
    }

    /// For the box at `corner`, returns the byte range of a line that lies inside the tensor. Also
    /// returns each line that has such bytes, with the offset of its first one in the tensor.
    pub(super) fn lines(&self, corner: &[i32]) -> (Range<usize>, Vec<(usize, usize)>) {
        let inside = |axis: usize| {
            let clamp = |at: i64| (at - i64::from(corner[axis])).clamp(0, self.tile[axis] as i64);
            clamp(0) as usize..clamp(self.lengths[axis] as i64) as usize
        };
        let offset = |axis: usize, step: usize| {
            (step.wrapping_add_signed(corner[axis] as isize)).saturating_mul(self.strides[axis])
        };
        let own = inside(0);
        let mut lines = Vec::from_iter(own.clone().take(1).map(|first| (0, offset(0, first))));
        for axis in (1..self.rank()).rev() {
            let within = |(line, start): (usize, usize)| {
                inside(axis).map(move |step| {
                    let line = line * self.tile[axis] + step;
                    (line, start.saturating_add(offset(axis, step)))
                })
            };
            lines = lines.into_iter().flat_map(within).collect();
        }
        let bytes = own.start * self.element_bytes..own.end * self.element_bytes;
        (bytes, lines)
    }
}
