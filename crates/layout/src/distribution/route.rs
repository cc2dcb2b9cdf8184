//! How a tile gets from one distribution to another without leaving its waves, where it can.
//!
//! The new distribution, composed with the inverse of the old one, says which register, lane and
//! wave is the source of each register, lane and wave. If the source wave is always the reader's
//! own, the rest is a permutation of register bits and lane bits.
//!
//! A shuffle reads the same register in every lane. So where a register bit and a lane bit trade
//! places, each lane first swaps pairs of its registers if its lane bit is set. Then the lanes
//! shuffle, and swap pairs again. With one such bit, this transposes a 2 x 2 matrix:
//!
//! ```text
//!           start    swap    shuffle r1    swap
//! lane 0    a b      a b     a c           a c
//! lane 1    c d      d c     d b           b d
//! ```

use std::collections::HashMap;

use super::Distribution;
use crate::Error;

/// The inputs of a distribution's layout.
const REGISTER: usize = 0;
const LANE: usize = 1;
const WAVE: usize = 2;

/// What it takes to bring a tile from one distribution to another, cheapest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Route {
    /// Nothing: the distributions are equal.
    Same,
    /// Every lane has its elements already, in other registers.
    Registers,
    /// Elements change lanes, but stay in their wave.
    Shuffles,
    /// Elements pass through LDS.
    Lds,
}

/// The moves within each wave that give the part of a tile at some corner a new distribution.
///
/// A *thread bit* is a bit of the thread's number in the workgroup. The lane's bits come first.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Exchange {
    /// The elements that travel together: for each, its old and its new register.
    pub together: Vec<[usize; 2]>,
    /// The old registers among which a thread chooses before it shuffles.
    pub choices: Vec<Choice>,
    /// The new registers that come from different lanes. There is one round of shuffles for each
    /// combination of them.
    pub rounds: Vec<Round>,
    /// For each bit of the source lane, the reader's thread bit that gives it, if one does.
    pub lane_bits: Vec<Option<usize>>,
    /// What is XORed onto the source lane in every round.
    pub first_lane: usize,
}

/// A choice between two old registers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Choice {
    /// How far apart they are.
    pub distance: usize,
    /// The sender's thread bit that chooses the second. With none, it sends one after the other.
    pub thread_bit: Option<usize>,
    /// The entry of [`Exchange::rounds`] in whose second round it chooses the other one, if any.
    pub round: Option<usize>,
}

/// Two new registers that are filled in two rounds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Round {
    /// How far apart they are. With 0, the reader keeps only the first.
    pub distance: usize,
    /// What the second round XORs onto the source lane.
    pub flipped: usize,
    /// The reader's thread bit that makes it receive them in the other order, if any.
    pub thread_bit: Option<usize>,
}

impl Distribution {
    /// The cheapest way from this distribution to `other`, which must have the same shape and
    /// workgroup.
    pub fn route_to(&self, other: &Distribution) -> Result<Route, Error> {
        if (self.shape(), self.workgroup()) != (other.shape(), other.workgroup()) {
            let [from, to] = [self, other].map(|it| {
                let ([rows, columns], group) = (it.shape(), it.workgroup());
                format!(
                    "{rows} x {columns} in {} waves of {}",
                    group.waves, group.wave_size
                )
            });
            return Err(Error::Layout {
                reason: format!(
                    "a tile of {from} cannot be redistributed as one of {to}; give both \
                     distributions the same shape and workgroup, and use `transposed`, `slice` or \
                     `broadcast` to change a tile's shape"
                ),
            });
        }
        Ok(match Exchange::new(self, other, [0, 0]) {
            _ if self == other => Route::Same,
            Some(exchange) if exchange.rounds.is_empty() && exchange.keeps_lanes(0) => {
                Route::Registers
            }
            Some(_) => Route::Shuffles,
            None => Route::Lds,
        })
    }
}

impl Exchange {
    /// For the part of a tile of `from` that `to` covers from `corner` on, unless that needs LDS.
    pub fn new(from: &Distribution, to: &Distribution, corner: [usize; 2]) -> Option<Self> {
        Self::renaming(from, to, corner).or_else(|| Self::shuffling(from, to, corner))
    }

    /// Whether each lane is its own source in the round that flips the lane bits `flipped`.
    pub fn keeps_lanes(&self, flipped: usize) -> bool {
        self.is_xor() && self.first_lane == flipped
    }

    /// Whether the source lane is the reader's own, XORed with a constant.
    pub fn is_xor(&self) -> bool {
        (self.lane_bits.iter().zip(0..)).all(|(&source, bit)| source == Some(bit))
    }

    /// The exchange in which only the numbers of the registers change, if there is one.
    pub fn renaming(from: &Distribution, to: &Distribution, corner: [usize; 2]) -> Option<Self> {
        ((from.lanes, from.waves) == (to.lanes, to.waves)).then_some(())?;
        let place = |register| (from.position(0, 0, register), register);
        let old: HashMap<_, _> = (0..from.registers()).map(place).collect();
        let pair = |new| {
            let [row, column] = to.position(0, 0, new);
            Some([*old.get(&[corner[0] + row, corner[1] + column])?, new])
        };
        Some(Exchange {
            together: (0..to.registers()).map(pair).collect::<Option<_>>()?,
            lane_bits: (0..to.lanes.count().ilog2() as usize).map(Some).collect(),
            ..Self::default()
        })
    }

    fn shuffling(from: &Distribution, to: &Distribution, corner: [usize; 2]) -> Option<Self> {
        let holders = from.layout().inverse().ok()?;
        let (sources, first) = (to.layout().then(&holders).ok()?, holders.apply(corner)?);
        // The corner must add to the source of every coordinate, with no carry.
        for axis in (0..2).filter(|&axis| corner[axis] > 0) {
            let holder =
                |coordinate| holders.apply([0, 1].map(|it| coordinate * usize::from(it == axis)));
            for coordinate in 0..to.shape()[axis] {
                let (start, within) = (holder(corner[axis])?, holder(coordinate)?);
                let sum = [REGISTER, LANE, WAVE].map(|it| start[it] + within[it]);
                (holder(corner[axis] + coordinate)? == sum).then_some(())?;
            }
        }
        for wave in 0..to.waves.count() {
            let source = first[WAVE] + sources.apply([0, 0, wave])?[WAVE];
            (from.waves.position(wave) == from.waves.position(source)).then_some(())?;
        }

        let wave_size = to.lanes.count();
        let mut this = Exchange {
            together: vec![[first[REGISTER], 0]],
            lane_bits: vec![None; wave_size.ilog2() as usize],
            first_lane: first[LANE],
            ..Self::default()
        };
        for (input, unit) in [(REGISTER, 1), (LANE, 1), (WAVE, wave_size)] {
            for (mode, distance) in sources.placed_modes(input) {
                match (input, mode.output) {
                    (_, None) | (WAVE, Some(WAVE)) => {}
                    (_, Some(WAVE)) => return None,
                    (REGISTER, Some(REGISTER)) => {
                        let lower = std::mem::take(&mut this.together);
                        for value in 0..mode.size {
                            let moved = |&[old, new]: &[usize; 2]| {
                                [old + value * mode.step, new + value * distance]
                            };
                            this.together.extend(lower.iter().map(moved));
                        }
                    }
                    (_, Some(output)) => {
                        for bit in 0..log2(mode.size)? {
                            let reader = (input, (distance * unit) << bit);
                            this.add_bit(reader, (output, mode.step << bit))?;
                        }
                    }
                }
            }
        }
        Some(this.route_choices(from))
    }

    /// Adds a bit of the reader's register or thread that gives a bit of the source's register or
    /// lane. Each is an input of a distribution, and the value of the bit there.
    fn add_bit(&mut self, reader: (usize, usize), source: (usize, usize)) -> Option<()> {
        match (reader, source) {
            (_, (LANE, lane)) if self.first_lane & lane != 0 => return None,
            ((REGISTER, distance), (_, lane)) => self.rounds.push(Round {
                distance,
                flipped: 1 << log2(lane)?,
                thread_bit: None,
            }),
            ((_, thread), (LANE, lane)) => self.lane_bits[log2(lane)?] = Some(log2(thread)?),
            ((_, thread), (_, distance)) => self.choices.push(Choice {
                distance,
                thread_bit: Some(log2(thread)?),
                round: None,
            }),
        }
        Some(())
    }

    /// So far each choice has the reader's thread bit, but it is the sender who chooses. This finds
    /// a bit of the source lane that can carry each choice to the sender.
    fn route_choices(mut self, from: &Distribution) -> Self {
        let lane_bits = self.lane_bits.len();
        let holds_copies = |&bit: &usize| from.lanes.position(1 << bit) == [0, 0];
        let mut spare: Vec<_> = (0..lane_bits).filter(holds_copies).collect();
        // A sender is in its reader's wave, so the two have the same wave bits.
        let choices = self.choices.iter_mut();
        let by_lane =
            choices.filter_map(|it| Some((it.thread_bit.filter(|&bit| bit < lane_bits)?, it)));
        let mut waiting = Vec::from_iter(by_lane);
        // A choice takes its own bit if it can, since then fewer lanes need a shuffle.
        for needs_own in [true, false] {
            waiting.retain_mut(|(own, choice)| {
                let suits = |bit| !needs_own || bit == *own;
                let bit_of = |round: &Round| round.flipped.ilog2() as usize;
                let is_free = |round: &Round| round.thread_bit.is_none() && suits(bit_of(round));
                choice.round = self.rounds.iter().position(is_free);
                let carrier = if let Some(number) = choice.round {
                    self.rounds[number].thread_bit = Some(*own);
                    bit_of(&self.rounds[number])
                } else if let Some(place) = spare.iter().position(|&bit| suits(bit)) {
                    spare.remove(place)
                } else {
                    return true;
                };
                (choice.thread_bit, self.lane_bits[carrier]) = (Some(carrier), Some(*own));
                false
            });
        }
        // Several readers share one sender, so it sends both registers and each reader chooses.
        for (own, choice) in waiting {
            (choice.thread_bit, choice.round) = (None, Some(self.rounds.len()));
            self.rounds.push(Round {
                distance: 0,
                flipped: 0,
                thread_bit: Some(own),
            });
        }
        for bit in spare {
            self.lane_bits[bit] = Some(bit);
        }
        self
    }
}

fn log2(number: usize) -> Option<usize> {
    number.is_power_of_two().then(|| number.ilog2() as usize)
}
