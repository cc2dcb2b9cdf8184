//! Bank conflicts and the use of cache lines, from the addresses that the emulator sees in a launch.

use std::collections::{BTreeMap, HashMap, HashSet};

use wavetile::{Arch, Banks, WIDEST_ACCESS, lds::Direction};
use wavetile_emu::{AccessKind, Fault, Trace, WaveAccess};

use crate::compile::{Instruction, Kind, Launch};

/// The modelled cost of the memory accesses of a launch's first workgroup.
///
/// The emulator runs that workgroup with the launch's own scalars and with zeros in every buffer.
/// If the kernel reads an address or a loop count from a buffer, it therefore reads 0.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Model {
    /// The bank conflicts of each class of LDS access that the run saw.
    pub conflicts: Vec<Conflicts>,
    /// The cache lines that each class of global access touched.
    pub lines: Vec<LineUse>,
    /// The number of LDS loads, stores and atomics in the kernel's source, after unrolling.
    pub lds_accesses: usize,
    /// How many of those have no figure: those that the run did not reach, and atomics.
    pub lds_not_modelled: usize,
    /// Whether the workgroup reached its end within [`STEPS`](Self::STEPS).
    pub finished: bool,
}

/// A class of accesses: the loads or the stores of one width, either inside or outside the loops of
/// the kernel's source.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Class {
    /// Whether they lie in a loop.
    pub in_loop: bool,
    /// Whether they load or store.
    pub direction: Direction,
    /// The bytes that each lane moves.
    pub width: usize,
}

/// What the LDS accesses of one class cost together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Conflicts {
    /// The accesses.
    pub class: Class,
    /// The degree of the worst conflict, such as 4 for a 4-way conflict. 1 means no conflict.
    pub ways: usize,
    /// The cycles that the banks take to serve them all.
    pub cycles: usize,
    /// The cycles that they would take with no conflict.
    pub least_cycles: usize,
    /// Whether the chip's bank rule for them is assumed, and not published.
    pub assumed: bool,
}

/// How fully the global accesses of one class use the cache lines that they touch. Each instruction
/// of each wave is counted separately.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct LineUse {
    /// The accesses.
    pub class: Class,
    /// The bytes in a line.
    pub line: usize,
    /// The distinct bytes that they move.
    pub used: usize,
    /// The bytes of the lines that they touch.
    pub touched: usize,
}

/// Why a report has no modelled figures.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum NotModelled {
    /// The report was made from a code object alone.
    #[error("a code object does not tell its addresses")]
    NoLaunch,
    /// The emulator refused the kernel, or met a fault in it.
    #[error("the emulator could not run the kernel on buffers of zeros: {0}")]
    Emulator(Box<Fault>),
}

/// Each lane's address in one instruction of one wave, and how many times it was executed.
type Repeated = (Vec<Option<usize>>, usize);

/// Sorts accesses into classes, those in loops first. Atomics are left out, and an access that is
/// wider than any instruction becomes several.
fn classes(trace: &Trace, accesses: &[WaveAccess]) -> Vec<(Class, Vec<Repeated>)> {
    // A loop repeats the same few LDS addresses, so each set is costed only once.
    let mut repeats = HashMap::<_, usize>::new();
    for it in accesses.iter().filter(|it| it.kind != AccessKind::Atomic) {
        let key = (
            !trace.is_in_loop(it),
            it.kind == AccessKind::Write,
            it.width,
        );
        *repeats.entry((key, &it.addresses)).or_default() += 1;
    }
    let mut classes = BTreeMap::<_, Vec<_>>::new();
    for (((is_outside, stores, bytes), addresses), times) in repeats {
        let width = bytes.min(WIDEST_ACCESS);
        let part = |start| Vec::from_iter(addresses.iter().map(|&it| Some(it? + start)));
        let parts = (0..bytes).step_by(width).map(|start| (part(start), times));
        classes
            .entry((is_outside, stores, width))
            .or_default()
            .extend(parts);
    }
    let named = classes
        .into_iter()
        .map(|((is_outside, stores, width), all)| {
            let direction = if stores {
                Direction::Store
            } else {
                Direction::Load
            };
            (
                Class {
                    in_loop: !is_outside,
                    direction,
                    width,
                },
                all,
            )
        });
    named.collect()
}

impl Conflicts {
    fn new(arch: Arch, (class, accesses): (Class, Vec<Repeated>)) -> Self {
        let rule = Banks::of(arch).rule(class.direction, class.width);
        let (mut ways, mut cycles, mut least_cycles) = (1, 0, 0);
        for (addresses, times) in accesses {
            let cost = rule.cost(class.width, &addresses);
            ways = cost.ways.max(ways);
            cycles += times * cost.cycles;
            least_cycles += times * cost.least_cycles;
        }
        Conflicts {
            class,
            ways,
            cycles,
            least_cycles,
            assumed: rule.assumed,
        }
    }

    /// Whether a compiled instruction of the main loop could be one of these accesses.
    pub(super) fn stands_for(&self, instruction: &Instruction) -> bool {
        let kind = match self.class.direction {
            Direction::Load => Kind::LdsRead,
            Direction::Store => Kind::LdsWrite,
        };
        self.class.in_loop && (kind, self.class.width) == (instruction.kind(), instruction.width())
    }
}

impl LineUse {
    fn new(arch: Arch, (class, accesses): (Class, Vec<Repeated>)) -> Self {
        let (line, mut used, mut touched) = (arch.info().cache_line, 0, 0);
        for (addresses, times) in accesses {
            let mut starts: Vec<_> = addresses.into_iter().flatten().collect();
            starts.sort_unstable();
            let mut end = 0_usize;
            for start in starts {
                let next = start + class.width;
                used += times * (next - start.max(end));
                touched +=
                    times * line * (next.div_ceil(line) - (start / line).max(end.div_ceil(line)));
                end = next;
            }
        }
        LineUse {
            class,
            line,
            used,
            touched,
        }
    }
}

impl Model {
    /// The run stops after this many operations, summed over the workgroup's waves.
    pub const STEPS: u64 = 1 << 21;

    /// Models a recorded launch. It needs no compiler.
    pub fn of_launch(launch: &Launch) -> Result<Self, NotModelled> {
        let trace = launch.trace(Self::STEPS);
        let trace = trace.map_err(|fault| NotModelled::Emulator(Box::new(fault)))?;
        let costed = trace.lds.iter().filter(|it| it.kind != AccessKind::Atomic);
        let costed: HashSet<_> = costed.map(|it| it.instruction).collect();
        let [lds, global] = [&trace.lds, &trace.global].map(|it| classes(&trace, it).into_iter());
        let in_source = trace.lds_instructions.iter();
        Ok(Model {
            conflicts: lds.map(|it| Conflicts::new(launch.arch, it)).collect(),
            lines: global.map(|it| LineUse::new(launch.arch, it)).collect(),
            lds_accesses: in_source.len(),
            lds_not_modelled: in_source.filter(|it| !costed.contains(*it)).count(),
            finished: trace.finished,
        })
    }

    /// The worst bank conflict inside the kernel's loops, where 1 means none. It is `None` if the
    /// run saw no LDS access in a loop.
    pub fn ways_in_loops(&self) -> Option<usize> {
        let in_loops = self.conflicts.iter().filter(|it| it.class.in_loop);
        in_loops.map(|it| it.ways).max()
    }
}
