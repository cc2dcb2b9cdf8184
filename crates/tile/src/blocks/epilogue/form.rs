//! What is known of an epilogue at compile time, and the distributions that follow from that.
//!
//! The epilogue may cut a tile into *strips*, and compute and store one strip after another.

use num_integer::{gcd, lcm};

use super::Activation;
use crate::{Axis, Digit, Distribution, Format, SECTOR, WIDEST_ACCESS, quant::Block};

/// The least height and width to which a strip is cut. Each strip costs its own addresses and masks.
const LEAST_SIDE: usize = 64;

/// How the elements of an output, or of `c`, lie in memory.
#[derive(Clone, Copy, Debug)]
pub struct Storage {
    pub format: Format,
    /// The axis with a stride of 1, if there is one.
    pub contiguous: Option<Axis>,
    /// Whether each lane accesses the elements that it accumulated, even if few of them are consecutive.
    pub needs_no_move: bool,
    /// Whether stores to this tensor are atomic additions. `adds_vectors` says whether the device
    /// has a vector atomic add.
    pub is_atomic: bool,
    pub adds_vectors: bool,
}

#[derive(Clone, Debug)]
pub struct Form {
    /// The plan's tile, which a kernel may store in parts.
    pub tile: [usize; 2],
    pub activation: Activation,
    pub outputs: Vec<Storage>,
    /// The block of each quantised output, and whether the epilogue computes its scales.
    pub blocks: Vec<(Block, bool)>,
    pub c: Option<Storage>,
    pub has_amax: bool,
    /// Whether the accumulators can be initialised with the bias. They can if the epilogue has no
    /// factor and no gate.
    pub may_start_from_bias: bool,
    pub is_gated: bool,
}

impl Form {
    /// The reason why accumulators of `shape` cannot be stored in one call, if there is one. For
    /// example, they must not cut a block of computed scales: each part would store a different
    /// scale to the same address.
    pub fn fault(&self, shape: [usize; 2]) -> Option<String> {
        let tile = self.tile;
        if self.is_gated && shape[1] != 2 * tile[1] {
            return Some(format!(
                "a gated epilogue on tiles of {tile:?} needs accumulators of {} columns, the gate's \
                 and then those of `up`, but they are {shape:?}",
                2 * tile[1]
            ));
        }
        let is_cut =
            |block: Block| (0..2).any(|it| shape[it] < block.lengths()[it].unwrap_or(tile[it]));
        let (block, _) = self.blocks.iter().find(|it| it.1 && is_cut(it.0))?;
        Some(format!(
            "a part of {shape:?} of a tile of {tile:?} does not hold whole blocks (`{block}`) of \
             computed scales; give the epilogue parts that do"
        ))
    }

    /// A distribution close to `held`, in which each lane has the same columns of the gate and of `up`.
    pub fn paired(&self, held: Distribution) -> Distribution {
        let ([rows, _], half) = (held.shape(), self.tile[1]);
        let is_paired = |it: Distribution| 2 * it.registers() == held.registers();
        if !self.is_gated || held.sliced(Axis::Columns, half).is_ok_and(is_paired) {
            return held;
        }
        // Keeping the register digits of `held` lets the tile move through LDS in several passes.
        let smaller = held.without_repeat(Axis::Columns, 1).map(|it| it.0);
        let smaller = smaller.filter(|&it| is_paired(it));
        let raked = || Distribution::raked(held.workgroup(), [rows, half], 1);
        let one = smaller.map_or_else(raked, Ok);
        one.and_then(|it| it.repeated(Digit::columns(2, half)))
            .unwrap_or(held)
    }

    /// The distribution of the result, given that of the accumulators.
    pub fn result(&self, held: Distribution) -> Distribution {
        match self.is_gated {
            true => (self.paired(held).sliced(Axis::Columns, self.tile[1])).unwrap_or(held),
            false => held,
        }
    }

    /// This epilogue, for the case that tensor copies store every output. Tensor copies take the
    /// rows in any distribution, and their buffers leave little LDS for redistributing `c`.
    pub fn streamed(mut self) -> Self {
        for storage in self.outputs.iter_mut().chain(&mut self.c) {
            storage.needs_no_move = true;
        }
        self
    }

    /// Whether every output has so few bits that its rounding hides the error of the hardware's tanh.
    pub fn is_coarse(&self) -> bool {
        let is_narrow = |format: Format| format.fp8_family().is_some() || format == Format::Bf16;
        self.outputs.iter().all(|it| is_narrow(it.format))
    }

    /// The distribution of one strip, given that of the whole tile. A tile that needs no LDS is cut
    /// into several strips, so that the stores of one strip overlap the arithmetic of the next.
    pub fn strip(&self, held: Distribution) -> Distribution {
        let cut = |larger: &Distribution, axis: Axis| {
            let side = |&(block, is_computed): &(Block, bool)| {
                let whole = if is_computed {
                    held.shape()[axis.index()]
                } else {
                    1
                };
                block.lengths()[axis.index()].unwrap_or(whole)
            };
            let multiple = self.blocks.iter().map(side).fold(LEAST_SIDE, lcm);
            let (strip, repeat) = larger.without_repeat(axis, multiple)?;
            let fits =
                repeat.step == strip.shape()[axis.index()] && repeat.step.is_multiple_of(multiple);
            let is_direct = |it: &Storage| {
                it.contiguous == Some(Axis::Columns) && it.is_wide(strip) && !it.needs_no_move
            };
            let are_direct = self.outputs.iter().chain(&self.c).all(is_direct);
            (fits && are_direct && !self.has_amax).then_some(strip)
        };
        let smaller =
            |larger: &Distribution| Axis::BOTH.into_iter().find_map(|axis| cut(larger, axis));
        std::iter::successors(Some(held), smaller)
            .last()
            .unwrap_or(held)
    }
}

/// Where strip `number` starts in a tile of the distribution `held`. Strips are numbered row by row.
pub fn corner(held: Distribution, strip: Distribution, number: usize) -> [usize; 2] {
    let [height, width] = strip.shape();
    let across = held.shape()[1] / width;
    [number / across * height, number % across * width]
}

impl Storage {
    fn axis(self) -> Axis {
        self.contiguous.unwrap_or(Axis::Columns)
    }

    /// Whether `held` allows 16-byte accesses that fill whole sectors, with no two waves holding
    /// the same element.
    fn is_wide(self, held: Distribution) -> bool {
        let run = held.runs(self.axis())[0].len();
        let is_next = |digit: &Digit| (digit.axis, digit.step) == (Some(self.axis()), run);
        let bytes = run * self.format.bytes();
        bytes.is_multiple_of(WIDEST_ACCESS)
            && (held.lane_digits().iter().any(is_next) || bytes.is_multiple_of(SECTOR))
            && held.wave_digits().iter().all(|digit| digit.axis.is_some())
    }

    /// `held`, with each lane's consecutive elements spread over consecutive lanes. A shuffle can
    /// do that. A scalar atomic add takes one element from each lane, and is fastest if those
    /// elements fill whole sectors.
    fn spread(self, held: Distribution) -> Option<Distribution> {
        let (axis, run) = (self.axis(), held.runs(self.axis())[0].len());
        let (mut registers, mut lanes) = (held.register_digits(), held.lane_digits());
        let is_across = |it: &Digit| it.axis == Some(axis.other()) && it.size.is_multiple_of(run);
        let (place, along) = (
            lanes.iter().position(is_across)?,
            Digit::along(axis, run, 1),
        );
        let across = lanes[place];
        *registers.iter_mut().find(|it| **it == along)? = Digit {
            size: run,
            ..across
        };
        let rest = Digit::along(axis.other(), across.size / run, across.step * run);
        lanes.splice(place..=place, [along, rest]);
        Distribution::new(&registers, &lanes, &held.wave_digits()).ok()
    }

    /// A distribution for 16-byte accesses to this tensor. A tile of `format` must be able to reach
    /// it from `held` through `lds` bytes of LDS.
    ///
    /// If the tile does not fit in that LDS, the result shares register digits with `held`, so that
    /// the tile can move in several passes. If not even one pass fits, the result is `held` itself.
    /// The exception is LDS that the user passed (`is_lent`): the redistribution then reports that
    /// it is too small.
    pub fn wide(
        self,
        held: Distribution,
        format: Format,
        lds: usize,
        is_lent: bool,
    ) -> Distribution {
        if self.is_atomic && !self.adds_vectors {
            return self.spread(held).unwrap_or(held);
        }
        if self.needs_no_move {
            // With a row's elements in neighbouring registers, fp8 codes need no repacking.
            return held.with_registers_along(self.axis());
        }
        if self.is_wide(held) {
            return held;
        }
        let axis = self.axis();
        let vector = gcd(
            WIDEST_ACCESS / self.format.bytes(),
            held.shape()[axis.index()],
        );
        let upright = |it: Distribution| {
            if axis == Axis::Rows {
                it.transposed()
            } else {
                it
            }
        };
        let (mut part, mut repeats, mut wide) = (held, Vec::new(), held);
        loop {
            let raked = Distribution::raked(part.workgroup(), upright(part).shape(), vector);
            let whole = raked.and_then(|raked| {
                (repeats.iter().rev()).try_fold(upright(raked), |it, &repeat| it.repeated(repeat))
            });
            if let Ok(whole) = whole {
                wide = whole;
                if part.shape().iter().product::<usize>() * format.bytes() <= lds {
                    return wide;
                }
            }
            let smaller = part.without_repeat(axis.other(), 1);
            let Some((smaller, repeat)) = smaller.or_else(|| part.without_repeat(axis, vector))
            else {
                return if is_lent { wide } else { held };
            };
            part = smaller;
            repeats.push(repeat);
        }
    }
}
