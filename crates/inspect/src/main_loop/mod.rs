//! What a compiled kernel's main loop does: its instructions by kind, its registers, spills and
//! waits, and its modelled bank conflicts and use of cache lines. It needs no GPU.
//!
//! ```no_run
//! # use wavetile_inspect::{Error, compile::{Compiler, Kind, Launch}, main_loop::Report};
//! # fn print(launch: &Launch) -> Result<(), Error> {
//! let object = Compiler::for_target(launch.arch)?.compile(launch)?;
//! let report = Report::of_launch(launch, &object)?;
//! println!("{report}");
//! if let Some(main_loop) = report.main_loop() {
//!     assert!(main_loop.count(Kind::VectorAlu) < main_loop.count(Kind::Matrix));
//! }
//! # Ok(())
//! # }
//! ```

mod model;
mod print;

pub use model::{Class, Conflicts, LineUse, Model, NotModelled};

use crate::{
    Error, binary,
    compile::{CodeObject, Disassembly, Instruction, Kind, Launch},
};

/// One loop of a compiled kernel. Each instruction in it counts once, even one that a branch may
/// skip or that an inner loop repeats.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Loop {
    /// The label in the [`Disassembly`] at which the loop is entered, such as `L7`.
    pub label: String,
    /// How many loops it lies in.
    pub depth: usize,
    /// Its instructions in address order, those of inner loops included.
    pub instructions: Vec<Instruction>,
}

impl Loop {
    /// Every loop of the code. An outer loop comes before the loops inside it.
    pub fn all(code: &Disassembly) -> Vec<Loop> {
        let instruction = |&index: &usize| code.instructions()[index].clone();
        let cycles = code.cycles().into_iter();
        let loops = cycles.map(|cycle| Loop {
            label: cycle.label,
            depth: cycle.depth,
            instructions: cycle.members.iter().map(instruction).collect(),
        });
        loops.collect()
    }

    /// The main loop of the code, or `None` if it has no loop.
    ///
    /// This is the innermost loop with the most matrix instructions. An inner loop with no matrix
    /// instruction counts as part of its outer loop. If no loop has a matrix instruction, the main
    /// loop is the innermost loop with the most instructions. A [waterfall
    /// loop](Self::is_waterfall) is never the main loop.
    pub fn main(code: &Disassembly) -> Option<Loop> {
        let mut loops = Loop::all(code);
        Some(loops.swap_remove(main_of(&loops)?))
    }

    /// Its instructions of one kind.
    pub fn of_kind(&self, kind: Kind) -> impl Iterator<Item = &Instruction> {
        (self.instructions.iter()).filter(move |it| it.kind() == kind)
    }

    /// How many instructions of one kind it has.
    pub fn count(&self, kind: Kind) -> usize {
        self.of_kind(kind).count()
    }

    /// The bytes that its loads or stores of one kind move for each lane.
    pub fn bytes(&self, kind: Kind) -> usize {
        self.of_kind(kind).map(Instruction::bytes).sum()
    }

    /// How many of its vector ALU instructions are AGPR moves.
    pub fn agpr_moves(&self) -> usize {
        self.count_where(Instruction::is_agpr_move)
    }

    /// How many of its waits last until no load from global memory is outstanding.
    pub fn waits_for_all_loads(&self) -> usize {
        self.count_where(Instruction::waits_for_all_loads)
    }

    /// Whether this is a waterfall loop. The compiler puts such a loop around an instruction that
    /// needs a scalar operand, when it cannot prove that the operand is the same in all lanes. The
    /// loop runs once for each distinct value.
    pub fn is_waterfall(&self) -> bool {
        let working =
            (self.instructions.iter()).filter(|it| !matches!(it.kind(), Kind::Nop | Kind::Wait));
        let [.., masks, branch] = Vec::from_iter(working)[..] else {
            return false;
        };
        // Each iteration deactivates the lanes that it served. Other loops deactivate lanes with
        // `s_andn2`.
        let flips = ["s_xor_b64 exec,", "s_xor_b32 exec_lo,"];
        (flips.iter().any(|it| masks.text().starts_with(it)) || masks.name().contains("_wrexec_"))
            && branch.name() == "s_cbranch_execnz"
            && self.count_where(|it| it.name().starts_with("v_readfirstlane")) > 0
    }

    fn count_where(&self, holds: impl Fn(&Instruction) -> bool) -> usize {
        self.instructions.iter().filter(|it| holds(it)).count()
    }
}

/// The loops that lie inside the one at `index`.
fn inside(loops: &[Loop], index: usize) -> impl Iterator<Item = &Loop> {
    (loops[index + 1..].iter()).take_while(move |it| it.depth > loops[index].depth)
}

fn main_of(loops: &[Loop]) -> Option<usize> {
    let multiplies = |it: &Loop| it.count(Kind::Matrix) > 0;
    let any_multiplies = loops.iter().any(multiplies);
    let qualifies = |it: &Loop| match any_multiplies {
        true => multiplies(it),
        false => !it.is_waterfall(),
    };
    (0..loops.len())
        .filter(|&index| qualifies(&loops[index]) && !inside(loops, index).any(qualifies))
        .max_by_key(|&index| {
            (
                loops[index].count(Kind::Matrix),
                loops[index].instructions.len(),
            )
        })
}

/// The report of one compiled kernel. It prints as `wavetile compile` shows it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Report {
    /// Its registers, spills and scratch memory.
    pub kernel: binary::Kernel,
    /// The kernel's loops. An outer loop comes before the loops inside it.
    pub loops: Vec<Loop>,
    /// Its modelled bank conflicts and use of cache lines, or why there are no figures.
    pub model: Result<Model, NotModelled>,
}

impl Report {
    /// The report of a recorded launch, and of the `object` that a compiler made from it.
    pub fn of_launch(launch: &Launch, object: &CodeObject) -> Result<Self, Error> {
        Ok(Report {
            kernel: object.kernel.clone(),
            loops: Loop::all(&object.disassemble()?),
            model: Model::of_launch(launch),
        })
    }

    /// The report of a code object that holds one kernel, from any compiler. Its addresses are
    /// unknown, so nothing is modelled.
    pub fn of_code_object(bytes: &[u8]) -> Result<Self, Error> {
        let kernels = <[_; 1]>::try_from(binary::kernels(bytes)?);
        let [kernel] = kernels.map_err(|all| Error::SeveralKernels(all.len()))?;
        Ok(Report {
            kernel,
            loops: Loop::all(&Disassembly::new(bytes)?),
            model: Err(NotModelled::NoLaunch),
        })
    }

    /// The [main loop](Loop::main), or `None` if the kernel has no loop.
    pub fn main_loop(&self) -> Option<&Loop> {
        Some(&self.loops[main_of(&self.loops)?])
    }

    /// The names of the main loop's LDS instructions that match no modelled access. This happens
    /// when the compiler merges or splits the source's accesses into another width.
    pub fn unmodelled(&self) -> Vec<&str> {
        let costs = self.model.iter().flat_map(|it| &it.conflicts);
        let is_modelled = |it: &Instruction| costs.clone().any(|cost| cost.stands_for(it));
        let instructions = self.main_loop().into_iter().flat_map(|it| &it.instructions);
        let mut names: Vec<_> = instructions
            .filter(|it| matches!(it.kind(), Kind::LdsRead | Kind::LdsWrite) && !is_modelled(it))
            .map(Instruction::name)
            .collect();
        names.sort_unstable();
        names.dedup();
        names
    }
}
