//! Chooses a tile's LDS layout from the accesses that write and read it, and caches the choice.

use std::{
    collections::HashMap,
    sync::{LazyLock, PoisonError, RwLock},
};

use num_integer::gcd;

use super::{
    BankRule, Banks, LdsAccess, LdsLayout, Swizzle,
    banks::{distinct_words, fullest_bank},
    linear::{Demand, best_swizzle},
    model::Sweep,
};
use crate::{Axis, Chip, Descriptor, Distribution, Error, Extent, Format, WIDEST_ACCESS};

/// The most groups of lanes of one access that a candidate is tried on. This bounds the time.
const SAMPLE: usize = 128;

/// The cycles that an instruction costs outside the banks: to issue it, compute its address and
/// pack its elements. Without this cost, the solver would double the instructions to save one
/// cycle.
const ISSUE: usize = 4;

type Solutions = HashMap<Box<[LdsAccess]>, Vec<(Banks, LdsLayout)>>;
static SOLVED: LazyLock<RwLock<Solutions>> = LazyLock::new(RwLock::default);

impl LdsLayout {
    /// The best layout on `target` for a tile that `writer` stores and `reader` loads.
    /// [`Banks::solve`] says what is best, and takes any number of writers and readers.
    pub fn solve(
        target: &Chip,
        format: Format,
        writer: &Distribution,
        reader: &Distribution,
    ) -> Result<Self, Error> {
        let accesses = [LdsAccess::store(*writer), LdsAccess::load(*reader)];
        Banks::of_target(target).solve(format, &accesses)
    }
}

impl Banks {
    /// The layout in which `accesses` take the fewest cycles, then the least LDS, then the fewest
    /// [terms](Swizzle::terms). Vectors stay whole and aligned. The result is cached.
    ///
    /// The tile has the smallest shape that every access covers in whole steps. The layout is
    /// row-major, unless column-major has a lower total cost. The total cost is the cycles, plus
    /// four for each instruction. Column-major is never chosen if it takes more cycles, and may
    /// take more LDS only if it saves cycles.
    pub fn solve(self, format: Format, accesses: &[LdsAccess]) -> Result<LdsLayout, Error> {
        let known = |solved: &Solutions| {
            let mut layouts = solved.get(accesses)?.iter();
            let found = layouts.find(|(banks, layout)| *banks == self && layout.format() == format);
            found.map(|&(_, layout)| layout)
        };
        if let Some(layout) = known(&SOLVED.read().unwrap_or_else(PoisonError::into_inner)) {
            return Ok(layout);
        }
        let layout = self.in_better_order(format, accesses, 1, Problem::solve)?;
        let mut solved = SOLVED.write().unwrap_or_else(PoisonError::into_inner);
        solved
            .entry(accesses.into())
            .or_default()
            .push((self, layout));
        Ok(layout)
    }

    /// The best layout for `accesses` that has no swizzle and pads each row by one vector or more.
    /// That is the usual remedy for conflicts, so it is a baseline for [`Banks::solve`]. The layout
    /// is column-major only if the solved layout is.
    pub fn best_padded(self, format: Format, accesses: &[LdsAccess]) -> Result<LdsLayout, Error> {
        let pad = |problem: &Problem| {
            let cost = |&pitch: &usize| problem.excess(pitch, &[], usize::MAX);
            let pitch = problem.pitches().skip(1).min_by_key(cost);
            problem.layout(pitch.unwrap_or(problem.line), Swizzle::NONE)
        };
        match self.solve(format, accesses)?.descriptor().stride(1) {
            Some(1) if !format.is_packed() => pad(&Problem::new(
                self,
                format,
                accesses,
                Axis::Columns,
                SAMPLE,
            )?),
            _ => self.in_better_order(format, accesses, SAMPLE, pad),
        }
    }

    /// Calls `choose` on the row-major tile. It returns the result for the column-major tile
    /// instead if that is better.
    fn in_better_order(
        self,
        format: Format,
        accesses: &[LdsAccess],
        linear_sample: usize,
        choose: impl Fn(&Problem) -> Result<LdsLayout, Error>,
    ) -> Result<LdsLayout, Error> {
        if format.is_packed() {
            return Self::in_pairs(format, accesses, |pairs, axis| {
                choose(&Problem::new(self, Format::U8, pairs, axis, linear_sample)?)
            });
        }
        let problem = |axis| Problem::new(self, format, accesses, axis, linear_sample);
        let (rows, columns) = (problem(Axis::Columns)?, problem(Axis::Rows)?);
        let row_major = choose(&rows)?;
        let cycles = rows.cycles(&row_major);
        let is_cheaper = |other| other <= cycles && other + columns.issue() < cycles + rows.issue();
        if !is_cheaper(columns.least_cycles()) {
            return Ok(row_major);
        }
        let column_major = choose(&columns)?;
        let other = columns.cycles(&column_major);
        let is_worth_its_lds = other < cycles || column_major.bytes() <= row_major.bytes();
        Ok(match is_cheaper(other) && is_worth_its_lds {
            true => column_major,
            false => row_major,
        })
    }
}

/// A tile as contiguous lines of memory, with the accesses to it.
struct Problem {
    format: Format,
    shape: [usize; 2],
    /// The contiguous axis, and the bytes in one line.
    axis: Axis,
    line: usize,
    /// The widest access of any pass.
    vector: usize,
    /// The most LDS that padding may lead to.
    room: usize,
    passes: Vec<Pass>,
}

/// One access, as the groups of lanes that are served together.
struct Pass {
    width: usize,
    banks: usize,
    instructions: usize,
    /// A sample of its groups, and how many groups each one represents, times [`SAMPLE`].
    sample: Vec<Group>,
    weight: usize,
}

struct Group {
    /// Each lane's line, and its first byte within the line.
    places: Vec<[usize; 2]>,
    /// The ways that no layout can avoid while vectors stay whole.
    least_ways: usize,
}

impl Problem {
    /// Keeps `linear_sample` groups of each pass if it is linear, and [`SAMPLE`] if not.
    fn new(
        banks: Banks,
        format: Format,
        accesses: &[LdsAccess],
        axis: Axis,
        linear_sample: usize,
    ) -> Result<Self, Error> {
        let size = format.bytes();
        let shape = [0, 1].map(|axis| {
            let lengths = accesses.iter().map(|one| one.distribution().shape()[axis]);
            lengths.fold(1, |all, one| (all / gcd(all, one)).saturating_mul(one))
        });
        let bytes = shape[0].saturating_mul(shape[1]).saturating_mul(size);
        let name = || format!("{format} {shape:?}");
        let Some(first) = accesses.first() else {
            return Err(Error::LdsLayout {
                layout: format.to_string(),
                reason: "cannot be solved without a writer or a reader".into(),
            });
        };
        first.check_covers(shape, bytes, name)?;

        // Each access as the addresses that its lanes pass, with its runs and its width.
        let addressed = accesses.iter().map(|access| {
            let copy = banks.copy_for(access, format, axis);
            let access = copy.map_or(*access, |(_, rows)| rows);
            let runs = access.distribution().longest_runs(|along| along == axis);
            let width = access.widest(&runs, size, WIDEST_ACCESS);
            (access, runs, width)
        });
        let addressed: Vec<_> = addressed.collect();
        let vector = addressed.iter().fold(size, |widest, one| one.2.max(widest));
        let mut this = Problem {
            format,
            shape,
            axis,
            line: shape[axis.index()] * size,
            vector,
            room: (banks.chip.arch).map_or(usize::MAX, |arch| arch.info().lds_per_workgroup),
            passes: Vec::new(),
        };
        let sample = if this.is_linear() {
            linear_sample
        } else {
            SAMPLE
        };
        for (access, runs, width) in addressed {
            let sweep = Sweep::new(&access, shape, &runs, width / size);
            let rule = banks.rule(access.direction(), width);
            this.passes.push(this.pass(rule, &sweep, width, sample));
        }
        Ok(this)
    }

    /// Whether offsets are linear in their bits. If so, all groups have the same conflicts under
    /// any swizzle.
    fn is_linear(&self) -> bool {
        self.shape.iter().all(|length| length.is_power_of_two())
    }

    fn pass(&self, rule: BankRule, sweep: &Sweep, width: usize, sample: usize) -> Pass {
        let mut groups = rule.groups(sweep.lanes());
        groups.retain(|lanes| lanes.iter().any(|&lane| sweep.position(0, lane).is_some()));
        let count = groups.len() * sweep.instructions();
        let (along, size) = (self.axis.index(), self.format.bytes());
        let group = |number: usize| {
            let lanes = groups[number % groups.len()].iter();
            let mut places: Vec<_> = lanes
                .filter_map(|&lane| sweep.position(number / groups.len(), lane))
                .map(|position| [position[1 - along], position[along] * size])
                .collect();
            places.sort_unstable();
            places.dedup();
            let offsets = places.iter().map(|[line, byte]| line * self.line + byte);
            let words = distinct_words(width, offsets);
            // Whatever the layout, each word keeps its place within a vector.
            let per_vector = self.vector.div_ceil(Banks::WORD);
            let least_ways = match self.vector < Banks::WORD {
                true => 1,
                false => fullest_bank(&words, per_vector).div_ceil(rule.banks / per_vector),
            };
            Group { places, least_ways }
        };
        // A prime step visits every group once, in an order that finds a conflict early.
        let visits = (0..count.min(sample) as u64)
            .map(|number| (number * 2_654_435_761 % count as u64) as usize);
        Pass {
            width,
            banks: rule.banks,
            instructions: sweep.instructions(),
            weight: count * SAMPLE / count.min(sample),
            sample: visits.map(group).collect(),
        }
    }

    fn solve(&self) -> Result<LdsLayout, Error> {
        if self.is_linear() {
            return self.layout(self.line, self.linear_swizzle(self.line));
        }
        let plain = self.layout(self.line, Swizzle::NONE)?;
        let fits = |layout: &LdsLayout| layout.bytes() <= self.room.max(plain.bytes());
        let simple: Vec<_> = [Swizzle::NONE]
            .into_iter()
            .chain(self.single_terms())
            .map(|swizzle| (swizzle, swizzle.terms()))
            .collect();
        let round = self.line.next_power_of_two();
        let pitches = self.pitches().filter(|&pitch| pitch < round).chain([round]);
        let pitches = pitches.chain(self.pitches().filter(|&pitch| pitch > round));

        // Candidates come cheapest first, so a later one must have fewer conflicts to win.
        let (mut best, mut fewest) = (plain, usize::MAX);
        for pitch in pitches {
            let linear = [self.line, round].contains(&pitch).then(|| {
                let swizzle = self.linear_swizzle(pitch);
                (swizzle, swizzle.terms())
            });
            for (number, (swizzle, terms)) in simple.iter().chain(&linear).enumerate() {
                // Padding plus an XOR term is accepted only if it removes every avoidable conflict.
                // Most candidates fail that test quickly.
                let both = pitch != self.line && (1..simple.len()).contains(&number);
                let Some(excess) = self.excess(pitch, terms, if both { 0 } else { fewest - 1 })
                else {
                    continue;
                };
                let layout = self.layout(pitch, *swizzle)?;
                if fits(&layout) {
                    (best, fewest) = (layout, excess);
                }
                if fewest == 0 {
                    return Ok(best);
                }
            }
        }
        Ok(best)
    }

    /// The bytes after which the banks repeat for every access.
    fn period(&self) -> usize {
        self.passes
            .iter()
            .fold(1, |most, pass| pass.banks.max(most))
            * Banks::WORD
    }

    /// The candidate row pitches: those that keep vectors aligned and differ in the banks that they
    /// hit.
    fn pitches(&self) -> impl Iterator<Item = usize> {
        (self.line..=self.line + self.period()).step_by(self.vector)
    }

    /// Each swizzle that XORs a run of higher bits onto bank bits.
    fn single_terms(&self) -> impl Iterator<Item = Swizzle> {
        let low = self.vector.max(Banks::WORD).ilog2() as usize;
        let top = self.period().ilog2() as usize;
        let high = (self.lines() * self.line).ilog2() as usize;
        let runs =
            (1..=top - low).flat_map(move |bits| (low..=top - bits).map(move |onto| (onto, bits)));
        runs.flat_map(move |(onto, bits)| {
            (onto + 1..=high).filter_map(move |from| Swizzle::xor(from, onto, bits).ok())
        })
    }

    fn lines(&self) -> usize {
        self.shape[self.axis.other().index()]
    }

    /// The best swizzle if every group has the same pattern as the first, as it does in a linear
    /// problem.
    fn linear_swizzle(&self, pitch: usize) -> Swizzle {
        let bytes = self.lines() * pitch;
        if bytes > 1 << Swizzle::BITS {
            return Swizzle::NONE;
        }
        let demand = |pass: &Pass| {
            let places = pass.sample[0].places.iter();
            let offsets = places.map(|[line, byte]| line * pitch + byte);
            let words = distinct_words(pass.width, offsets);
            Demand::new(&words, pass.banks, pass.weight)
        };
        let demands: Vec<_> = self.passes.iter().map(demand).collect();
        best_swizzle(&demands, self.vector.max(Banks::WORD), bytes)
    }

    /// A candidate's avoidable cycles, times [`SAMPLE`], unless that is more than `limit`.
    fn excess(&self, pitch: usize, terms: &[(usize, isize)], limit: usize) -> Option<usize> {
        let (mut slots, mut excess) = (Vec::new(), 0);
        let address = |[line, byte]: &[usize; 2]| Swizzle::apply_terms(terms, line * pitch + byte);
        for number in 0..SAMPLE {
            for pass in &self.passes {
                let Some(group) = pass.sample.get(number) else {
                    continue;
                };
                // Two aligned accesses conflict in all of their banks or in none, so one slot
                // represents each access.
                let unit = pass.width.max(Banks::WORD).ilog2();
                slots.clear();
                slots.extend(group.places.iter().map(|place| address(place) >> unit));
                if pass.width < Banks::WORD {
                    slots.sort_unstable();
                    slots.dedup();
                }
                let ways = fullest_bank(&slots, (pass.banks * Banks::WORD) >> unit);
                excess += ways.saturating_sub(group.least_ways) * pass.weight;
                if excess > limit {
                    return None;
                }
            }
        }
        Some(excess)
    }

    /// The cycles that its instructions cost outside the banks, times [`SAMPLE`].
    fn issue(&self) -> usize {
        let instructions = self.passes.iter().map(|pass| pass.instructions);
        instructions.sum::<usize>() * ISSUE * SAMPLE
    }

    /// The cycles that no layout can avoid, times [`SAMPLE`].
    fn least_cycles(&self) -> usize {
        let cycles = |pass: &Pass| {
            let ways = pass.sample.iter().map(|group| group.least_ways);
            ways.sum::<usize>() * pass.weight
        };
        self.passes.iter().map(cycles).sum()
    }

    /// The cycles of one of its layouts, times [`SAMPLE`].
    fn cycles(&self, layout: &LdsLayout) -> usize {
        let stride = layout.descriptor().stride(self.axis.other().index());
        let pitch = stride.map_or(self.line, |stride| stride * self.format.bytes());
        let excess = self.excess(pitch, &layout.swizzle().terms(), usize::MAX);
        self.least_cycles() + excess.expect("nothing is past this limit")
    }

    fn layout(&self, pitch: usize, swizzle: Swizzle) -> Result<LdsLayout, Error> {
        let mut strides = [pitch / self.format.bytes(); 2];
        strides[self.axis.index()] = 1;
        let [lengths, strides] = [self.shape, strides].map(|pair| pair.map(Extent::Static));
        LdsLayout::new(self.format, Descriptor::mixed(&lengths, &strides)?)?.swizzled(swizzle)
    }
}
