//! Works out which elements share each scale, from a config and from the shape of the scales.

use std::collections::BTreeSet;

use anyhow::{Result, bail};
use serde_json::Value;
use wavetile::quant;

use crate::{file::Block, folder::Config};

/// The side of the largest block that a kernel is given.
const LARGEST_SIDE: usize = 128;

/// The blocks that a checkpoint says it has, in rows and columns.
#[derive(Clone, Debug, Default)]
pub struct Stated {
    pub blocks: Vec<[usize; 2]>,
    /// A statement of a block in a form that is not understood.
    pub unreadable: Option<String>,
    /// Whether the statement certainly describes this checkpoint. If so, no other block may be
    /// inferred from a shape.
    pub is_binding: bool,
    /// The kinds of integer weights that a config of compressed-tensors lists.
    pub integers: Vec<Integers>,
}

#[derive(Clone, Copy, Debug)]
pub struct Integers {
    pub bits: usize,
    /// Whether they have no zero points.
    pub is_symmetric: bool,
}

impl Stated {
    pub fn of(config: &Config, is_binding: bool) -> Self {
        let mut stated = Stated {
            is_binding,
            ..Stated::default()
        };
        config.quantizations().for_each(|it| stated.collect("", it));
        stated
    }

    /// Finds the blocks of weights at any depth of `value`, which is the member `key` of a config.
    fn collect(&mut self, key: &str, value: &Value) {
        let length = |value: &Value| {
            let whole = value.as_f64().filter(|it| *it >= 1.0 && it.fract() == 0.0);
            whole.map(|it| it as usize)
        };
        let pair = |value: &Value| match value {
            Value::String(text) => {
                let (rows, columns) = text.split_once('x')?;
                Some([rows, columns].map(|it| it.parse().unwrap_or(0)))
                    .filter(|it| !it.contains(&0))
            }
            _ => Some([length(&value[0])?, length(&value[1])?]),
        };
        if key == "weights" && value["type"] == "int" {
            self.integers
                .extend(length(&value["num_bits"]).map(|bits| Integers {
                    bits,
                    is_symmetric: value["symmetric"] != false,
                }));
        }
        let statements = match key {
            "weight_block_size" => vec![value],
            "weights" | "weight" => vec![&value["block_structure"], &value["block_size"]],
            _ => Vec::new(),
        };
        if let Some(statement) = statements.iter().find(|it| !it.is_null()) {
            match pair(statement) {
                Some(block) => self.blocks.push(block),
                None => self.unreadable = Some(statement.to_string()),
            }
        } else if !statements.is_empty() {
            self.blocks
                .extend(length(&value["group_size"]).map(|size| [1, size]));
        }
        match value {
            Value::Object(members) => members.iter().for_each(|(key, it)| self.collect(key, it)),
            Value::Array(items) => {
                (items.iter().filter(|it| it.is_object())).for_each(|it| self.collect(key, it))
            }
            _ => {}
        }
    }
}

/// The elements of a tensor that share a scale. The scales are in row-major order.
#[derive(Clone, Debug)]
pub struct Grouping {
    /// The tensor's shape, with unit axes in front if it has fewer than two.
    shape: Vec<usize>,
    /// How many consecutive elements along each axis share a scale. This is at most the axis's
    /// length.
    groups: Vec<usize>,
    /// Whether the checkpoint states this grouping.
    pub is_stated: bool,
}

/// Whether `scales` is the shape of one scale for each `per` of `shape`. Other programs leave out
/// a last length of 1.
pub fn has_shape_of(scales: &[usize], shape: &[usize], per: quant::Block) -> bool {
    let expected = per.scale_lengths(shape);
    let may_omit = matches!(per, quant::Block::Tensor | quant::Block::Row);
    expected == scales || (may_omit && expected.split_last() == Some((&1, scales)))
}

/// With unit axes in front, if it has fewer than two.
fn as_matrices(shape: &[usize]) -> Vec<usize> {
    [&vec![1; 2_usize.saturating_sub(shape.len())], shape].concat()
}

impl Grouping {
    /// For a format that has only one block.
    pub fn of(shape: &[usize], per: quant::Block) -> Self {
        let shape = as_matrices(shape);
        Grouping {
            groups: groups_of(per, &shape),
            shape,
            is_stated: true,
        }
    }

    /// Finds the grouping. It tries a stated block first, then the named blocks, and then any other
    /// block that the shapes determine uniquely.
    pub fn find(original: &[usize], scales: &[usize], stated: &Stated) -> Result<Self> {
        let shape = as_matrices(original);
        let aligned = alignments(scales, shape.len());
        let fitting = |per: quant::Block| {
            let fits = |counts: &Vec<usize>| per.scale_lengths(&shape) == *counts;
            has_shape_of(scales, original, per)
                || (scales.len() > shape.len() && aligned.iter().any(fits))
        };
        let among = |blocks: &mut dyn Iterator<Item = quant::Block>| -> BTreeSet<_> {
            let blocks = blocks.filter(|&per| fitting(per));
            blocks.map(|per| groups_of(per, &shape)).collect()
        };

        let as_stated = stated.blocks.iter().map(|&[r, c]| quant::Block::Of(r, c));
        let mut found = among(&mut as_stated.clone());
        let is_stated = !found.is_empty();
        if found.is_empty() {
            found = among(&mut quant::Block::NAMED.into_iter());
        }
        let is_inferred = found.is_empty();
        if is_inferred {
            let may_divide = scales.len() >= shape.len();
            found.extend(
                aligned
                    .iter()
                    .flat_map(|it| inferred(&shape, it, may_divide)),
            );
        }
        let is_broadcast = |groups: &Vec<usize>| {
            (groups.iter().zip(&shape)).all(|(&group, &length)| group == 1 || group == length)
        };
        let is_guess = !is_stated && !found.iter().any(is_broadcast);
        if is_guess && stated.is_binding {
            if let Some(block) = as_stated.clone().next() {
                bail!(
                    "the checkpoint states blocks of {block}, which would give {original:?} \
                     scales of the shape {:?}",
                    block.scale_lengths(original)
                );
            }
            if let Some(text) = &stated.unreadable {
                bail!("the checkpoint states its block as {text}; write it as [ROWS, COLUMNS]");
            }
        }
        // Some kernels store their scales transposed, which could be mistaken for an unusual block.
        if let (true, [leading @ .., rows, columns]) = (is_guess && is_inferred, scales) {
            let transposed = [leading, &[*columns, *rows]].concat();
            let fits = |per: &quant::Block| per.scale_lengths(original) == transposed;
            if let Some(per) = quant::Block::NAMED.into_iter().find(fits) {
                bail!(
                    "that fits {per} blocks of {original:?} only if the scales are transposed; \
                     save them as {transposed:?}, or for another block {STATE_IT}"
                );
            }
        }
        match Vec::from_iter(found).as_mut_slice() {
            [groups] => Ok(Grouping {
                groups: std::mem::take(groups),
                shape,
                is_stated,
            }),
            [] => bail!(
                "that fits no block of {original:?}; {STATE_IT}, or save them as {}",
                quant::Block::NAMED
                    .map(|per| format!("{:?} ({per})", per.scale_lengths(original)))
                    .join(" or ")
            ),
            [first, second, ..] => {
                bail!(
                    "that fits blocks of both {first:?} and {second:?} in {original:?}; {STATE_IT}"
                )
            }
        }
    }

    /// Whether `per` groups the elements in the same way.
    pub fn is(&self, per: quant::Block) -> bool {
        self.groups == groups_of(per, &self.shape)
    }

    /// How many consecutive elements of a row share a scale.
    pub fn columns(&self) -> usize {
        self.groups[self.groups.len() - 1]
    }

    /// How many scales lie along each axis.
    pub fn counts(&self) -> Vec<usize> {
        let axes = self.shape.iter().zip(&self.groups);
        axes.map(|(length, &group)| length.div_ceil(group))
            .collect()
    }

    /// The library's block for this grouping, or `None` if some but not all matrices share scales.
    /// If several blocks fit a small tensor, this is the one that gives the shape `scales`.
    pub fn block(&self, scales: &[usize]) -> Option<quant::Block> {
        let [.., rows, columns] = self.groups[..] else {
            return None;
        };
        let others = [quant::Block::Column, quant::Block::Of(rows, columns)];
        let names = quant::Block::NAMED.into_iter().chain(others);
        (names.filter(|&per| self.is(per)))
            .min_by_key(|per| per.scale_lengths(&self.shape) != scales)
    }

    /// A block that the kernels take, each of which lies within one group.
    pub fn kernel_block(&self) -> quant::Block {
        let side = |back: usize| {
            let axis = self.shape.len() - back;
            match self.groups[axis] {
                group if group >= self.shape[axis] => LARGEST_SIDE,
                group => LARGEST_SIDE.min(1 << group.trailing_zeros()),
            }
        };
        quant::Block::Of(side(2), side(1))
    }

    /// The scale, or the zero point, of each `per` of `block`. Each `per` must lie within one
    /// group. `read` gives a block of them as they are stored, one for each group.
    pub fn gather(
        &self,
        block: &Block,
        per: quant::Block,
        read: impl FnOnce(&Block) -> Result<Vec<u8>>,
    ) -> Result<Vec<u8>> {
        let (wanted, rank, counts) = (block.of_scales(per), self.shape.len(), self.counts());
        let matrix = |mut index: usize| {
            let (mut found, mut stride) = (0, 1);
            for axis in (0..rank - 2).rev() {
                found += index % self.shape[axis] / self.groups[axis] * stride;
                (index, stride) = (index / self.shape[axis], stride * counts[axis]);
            }
            found
        };
        let along = |side: usize| -> Vec<usize> {
            let (step, group) = (
                per.lengths()[side].unwrap_or(1),
                self.groups[rank - 2 + side],
            );
            let range = wanted.ranges[1 + side].clone();
            range.map(|index| index * step / group).collect()
        };
        let indices = [
            wanted.ranges[0].clone().map(matrix).collect(),
            along(0),
            along(1),
        ];

        let covering = Block {
            stack: Block::all(&counts).stack,
            ranges: indices.each_ref().map(|indices| {
                let (least, most) = (indices.iter().min(), indices.iter().max());
                *least.unwrap_or(&0)..most.map_or(0, |most| most + 1)
            }),
        };
        let (stored, [_, height, width]) = (read(&covering)?, covering.lengths());
        let size = stored.len() / covering.elements();
        let [first_matrix, first_row, first_column] = covering.ranges.map(|range| range.start);
        let mut bytes = Vec::with_capacity(wanted.elements() * size);
        for matrix in &indices[0] {
            for row in &indices[1] {
                let line = ((matrix - first_matrix) * height + row - first_row) * width;
                for column in &indices[2] {
                    bytes.extend_from_slice(
                        &stored[(line + column - first_column) * size..][..size],
                    );
                }
            }
        }
        Ok(bytes)
    }
}

const STATE_IT: &str = "state the block as `weight_block_size` in the `quantization_config` of a \
                        config.json beside the file";

fn groups_of(per: quant::Block, shape: &[usize]) -> Vec<usize> {
    let group = |(axis, &length): (usize, &usize)| {
        let group = match (axis + 2).checked_sub(shape.len()) {
            Some(side) => per.lengths()[side],
            None => (per != quant::Block::Tensor).then_some(1),
        };
        group.unwrap_or(length).min(length).max(1)
    };
    shape.iter().enumerate().map(group).collect()
}

/// The shapes of `rank` axes that `scales` could stand for: with unit axes added at either end, or
/// with some of its unit axes left out.
fn alignments(scales: &[usize], rank: usize) -> BTreeSet<Vec<usize>> {
    if let Some(missing) = rank.checked_sub(scales.len()) {
        let units = &vec![1; missing][..];
        return [[units, scales].concat(), [scales, units].concat()].into();
    }
    // No program adds more than a unit axis for each real one, and the choices grow quickly.
    if scales.len() > 12 {
        return BTreeSet::new();
    }
    let choices = (0..1_u32 << scales.len()).filter(|kept| kept.count_ones() as usize == rank);
    let keep = |kept: u32| {
        let axes = scales.iter().enumerate();
        let axes = axes.filter(move |(axis, _)| kept >> axis & 1 == 1);
        axes.map(|(_, &length)| length).collect::<Vec<_>>()
    };
    let others = |shape: &[usize]| shape.iter().filter(|&&length| length != 1).count();
    let shapes = choices.map(keep);
    shapes.filter(|it| others(it) == others(scales)).collect()
}

/// The groupings of `shape` that have `counts` scales along each axis. A block must divide the
/// axis's length. If a power of two gives the same number of scales, that is a second candidate.
fn inferred(shape: &[usize], counts: &[usize], may_divide: bool) -> Vec<Vec<usize>> {
    let mut found = vec![Vec::new()];
    for (axis, (&length, &count)) in shape.iter().zip(counts).enumerate() {
        let mut groups = match count {
            _ if count == length => vec![1],
            1 => vec![length.max(1)],
            2.. if may_divide && axis + 2 >= shape.len() && length > 0 && length % count == 0 => {
                vec![length / count, (length / count).next_power_of_two()]
            }
            _ => return Vec::new(),
        };
        groups.retain(|&group| length == 0 || length.div_ceil(group) == count);
        let extend = |start: &Vec<usize>| {
            let longer = groups.iter().map(|&group| [start, &[group][..]].concat());
            longer.collect::<Vec<_>>()
        };
        found = found.iter().flat_map(extend).collect();
    }
    found
}
