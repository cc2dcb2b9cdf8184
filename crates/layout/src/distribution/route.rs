//! How to redistribute a tile within each wave, where that is possible.
//!
//! The new distribution, composed with the inverse of the old one, gives the source register, lane
//! and wave of every destination register. If the source wave is always the reader's own wave, the
//! redistribution is a permutation of register bits and lane bits.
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

/// The ways to move a tile from one distribution to another, cheapest first.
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

/// The moves within each wave that redistribute the part of a tile that starts at some corner.
///
/// A *thread bit* is a bit of the thread's number in the workgroup. The lane's bits come first.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Exchange {
    /// The elements that move together, each as its old and its new register.
    pub together: Vec<[usize; 2]>,
    /// The old registers among which a thread chooses before it shuffles.
    pub choices: Vec<Choice>,
    /// The new registers that come from different lanes. There is one round of shuffles for each
    /// combination of them.
    pub rounds: Vec<Round>,
    /// For each bit of the source lane's number, the reader's thread bit that supplies it, if any.
    pub lane_bits: Vec<Option<usize>>,
    /// What is XORed onto the source lane in every round.
    pub first_lane: usize,
}

/// A choice between two old registers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Choice {
    /// How far apart they are.
    pub distance: usize,
    /// The sender's thread bit that selects the second register. With `None`, the sender sends both
    /// in turn.
    pub thread_bit: Option<usize>,
    /// The entry of [`Exchange::rounds`], if any, whose second round inverts the choice.
    pub round: Option<usize>,
}

/// Two new registers that are filled in two rounds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Round {
    /// How far apart the registers are. If it is 0, the reader keeps only the first.
    pub distance: usize,
    /// What the second round XORs onto the source lane.
    pub flipped: usize,
    /// The reader's thread bit, if any, that reverses the order in which the two registers arrive.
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
    /// The exchange for the part of a `from` tile that `to` covers, starting at `corner`. It is
    /// `None` if that move needs LDS.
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

    /// The exchange that only renumbers registers, if there is one.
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
        // Adding the corner to a coordinate must not carry from one digit of the source into the
        // next.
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

    /// Records that a bit of the reader's register or thread number supplies a bit of the source's
    /// register or lane number. Each argument is an input of the distribution's layout, and the
    /// bit's place value in that input.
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

    /// So far, each choice depends on a thread bit of the reader, but the sender must make the
    /// choice. This step finds a bit of the source lane's number that tells the sender each choice.
    fn route_choices(mut self, from: &Distribution) -> Self {
        let lane_bits = self.lane_bits.len();
        let holds_copies = |&bit: &usize| from.lanes.position(1 << bit) == [0, 0];
        let mut spare: Vec<_> = (0..lane_bits).filter(holds_copies).collect();
        // A sender is in its reader's wave, so the two have the same wave bits.
        let choices = self.choices.iter_mut();
        let by_lane =
            choices.filter_map(|it| Some((it.thread_bit.filter(|&bit| bit < lane_bits)?, it)));
        let mut waiting = Vec::from_iter(by_lane);
        // A choice uses its own bit if it can, because fewer lanes then need a shuffle.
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
