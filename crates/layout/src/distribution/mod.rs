//! Distributions: which wave, lane and register holds each element of a tile.
//!
//! A register number, a lane number and a wave number are each read as mixed-radix digits, least
//! significant first. Each digit moves along the rows or the columns by its own step, or along
//! neither, in which case its values hold copies. Here one wave of four lanes holds a 4 x 4 tile:
//!
//! ```text
//! registers: columns 2 by 1, rows 2 by 2      L0r0 L0r1 L1r0 L1r1
//! lanes:     columns 2 by 2, rows 2 by 1      L2r0 L2r1 L3r0 L3r1
//!                                             L0r2 L0r3 L1r2 L1r3
//!                                             L2r2 L2r3 L3r2 L3r3
//! ```
//!
//! Register 3 has the digits (1, 1): column 1, row 2. Lane 1 has (1, 0): column 2. Their sum puts
//! `L1r3` at row 2, column 3.

mod accumulator;
mod digits;
mod forms;
mod pairs;
mod repeat;
mod route;
mod runs;

use std::fmt;

pub use accumulator::Accumulator;
pub(crate) use digits::Digits;
pub use digits::{Axis, Digit};
pub use route::{Choice, Exchange, Round, Route};
pub use runs::Runs;

use crate::{Error, Layout, Mode};

/// The waves of one workgroup. A `Plan` gives the one that its device runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Workgroup {
    /// Lanes in a wave.
    pub wave_size: usize,
    /// Waves in the workgroup.
    pub waves: usize,
}

impl Workgroup {
    /// Lanes in all of its waves.
    pub const fn threads(self) -> usize {
        self.wave_size.saturating_mul(self.waves)
    }
}

/// Which wave, lane and register holds each element of a tile of rows and columns.
///
/// A register holds one element here; narrow elements share machine registers.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Distribution {
    registers: Digits,
    lanes: Digits,
    waves: Digits,
}

impl std::hash::Hash for Distribution {
    fn hash<H: std::hash::Hasher>(&self, state: &mut H) {
        let Distribution {
            registers,
            lanes,
            waves,
        } = self;
        crate::hash::in_one_piece((registers, lanes, waves), state);
    }
}

impl Distribution {
    /// The most elements that one lane may hold.
    pub const MAX_REGISTERS: usize = 1024;

    /// From the digits of the register, lane and wave numbers, each least significant first.
    /// Along each axis the digits must reach every coordinate exactly once.
    pub fn new(registers: &[Digit], lanes: &[Digit], waves: &[Digit]) -> Result<Self, Error> {
        let this = Self::of_covering(registers, lanes, waves)?;
        for axis in Axis::BOTH {
            let all = registers.iter().chain(lanes).chain(waves);
            let along = all.filter(|digit| digit.axis == Some(axis) && digit.size > 1);
            let mut step = 1;
            for _ in along.clone() {
                let next = along.clone().find(|digit| digit.step == step);
                let next = next.ok_or_else(|| Error::Distribution {
                    reason: format!("no digit moves along the {axis} by {step}, in {this}"),
                });
                step *= next?.size;
            }
        }
        Ok(this)
    }

    /// Like [`Distribution::new`], for digits that are already known to reach every coordinate
    /// once.
    fn of_covering(registers: &[Digit], lanes: &[Digit], waves: &[Digit]) -> Result<Self, Error> {
        let this = Distribution {
            registers: Digits::new(registers)?,
            lanes: Digits::new(lanes)?,
            waves: Digits::new(waves)?,
        };
        let refuse = |reason| {
            Err(Error::Distribution {
                reason: format!("{reason}, in {this}"),
            })
        };
        if this.registers.iter().any(|digit| digit.axis.is_none()) {
            return refuse("only lanes and waves can replicate".into());
        }
        if !this.lanes.count().is_power_of_two() {
            return refuse(format!("{} lanes are not a wave", this.lanes.count()));
        }
        if this.registers() > Self::MAX_REGISTERS {
            let (held, most) = (this.registers(), Self::MAX_REGISTERS);
            return refuse(format!(
                "a lane would hold {held} elements, and {most} is the most"
            ));
        }
        Ok(this)
    }

    /// As a function from (register, lane, wave) to (row, column), which composes and inverts.
    pub fn layout(&self) -> Layout<3, 2> {
        let mode = |digit: Digit| Mode {
            size: digit.size,
            output: digit.axis.map(Axis::index),
            step: digit.step,
        };
        let inputs = [self.registers, self.lanes, self.waves];
        Layout::new(inputs.map(|digits| digits.iter().map(mode).collect()))
            .expect("a distribution's digits are small")
    }

    /// The distribution whose [`layout`](Self::layout) this is.
    pub fn from_layout(layout: &Layout<3, 2>) -> Result<Self, Error> {
        let digit = |mode: &Mode| Digit {
            axis: mode.output.map(|output| Axis::BOTH[output]),
            size: mode.size,
            step: mode.step,
        };
        let [registers, lanes, waves] =
            [0, 1, 2].map(|input| Vec::from_iter(layout.modes(input).iter().map(digit)));
        Self::new(&registers, &lanes, &waves)
    }

    fn digits(&self) -> impl Iterator<Item = Digit> + '_ {
        self.registers
            .iter()
            .chain(self.lanes.iter())
            .chain(self.waves.iter())
    }

    /// The digits of a register number, least significant first.
    pub fn register_digits(&self) -> Vec<Digit> {
        self.registers.iter().collect()
    }

    /// The digits of a lane number, least significant first.
    pub fn lane_digits(&self) -> Vec<Digit> {
        self.lanes.iter().collect()
    }

    /// The digits of a wave number, least significant first.
    pub fn wave_digits(&self) -> Vec<Digit> {
        self.waves.iter().collect()
    }

    /// The tile's rows and columns.
    pub fn shape(&self) -> [usize; 2] {
        Axis::BOTH.map(|axis| {
            self.digits()
                .filter(|digit| digit.axis == Some(axis))
                .map(|d| d.size)
                .product()
        })
    }

    /// The workgroup that holds the tile.
    pub fn workgroup(&self) -> Workgroup {
        Workgroup {
            wave_size: self.lanes.count(),
            waves: self.waves.count(),
        }
    }

    /// The elements that each lane holds.
    pub fn registers(&self) -> usize {
        self.registers.count()
    }

    /// The row and column that a register holds.
    pub fn position(&self, wave: usize, lane: usize, register: usize) -> [usize; 2] {
        let parts = [
            self.waves.position(wave),
            self.lanes.position(lane),
            self.registers.position(register),
        ];
        [0, 1].map(|axis| parts.iter().map(|part| part[axis]).sum())
    }

    /// Whether this lane stores its elements. If several lanes hold copies of an element, only the
    /// first stores it.
    pub fn stores(&self, wave: usize, lane: usize) -> bool {
        self.waves.is_first_copy(wave) && self.lanes.is_first_copy(lane)
    }

    /// A lane's registers, grouped into runs of consecutive elements along `axis`. All runs have
    /// the same length.
    pub fn runs(&self, axis: Axis) -> Vec<Vec<usize>> {
        let mut length = 1;
        while let Some(digit) = self
            .registers
            .iter()
            .find(|d| d.axis == Some(axis) && d.step == length)
        {
            length *= digit.size;
        }
        let mut runs: Vec<([usize; 2], Vec<usize>)> = Vec::new();
        for register in 0..self.registers() {
            let mut start = self.registers.position(register);
            let within = start[axis.index()] % length;
            start[axis.index()] -= within;
            match runs.iter_mut().rev().find(|run| run.0 == start) {
                Some(run) => run.1[within] = register,
                None => runs.push((start, vec![register; length])),
            }
        }
        runs.into_iter().map(|run| run.1).collect()
    }
}

impl fmt::Display for Distribution {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Distribution {
            registers,
            lanes,
            waves,
        } = self;
        write!(f, "registers [{registers}] lanes [{lanes}] waves [{waves}]")
    }
}

impl fmt::Debug for Distribution {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
