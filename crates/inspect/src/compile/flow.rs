//! The control flow of a disassembly: its branch targets and its loops.
//!
//! A loop is a set of instructions that can all reach one another. Removing a loop's entry leaves
//! the loops inside it. A loop with one entry is what compilers call a natural loop. The order of
//! the basic blocks in memory does not matter.

use std::collections::{BTreeMap, BTreeSet};

use super::{Instruction, instruction::number};

/// An instruction's address and its first 32 bits.
pub(super) struct Word {
    address: u64,
    bits: u32,
}

impl Word {
    /// Reads the comment that `llvm-objdump` puts after an instruction: `1AE0: BF820008 ...`.
    pub fn read(comment: &str) -> Option<Word> {
        let (address, encoding) = comment.split_once(':')?;
        Some(Word {
            address: u64::from_str_radix(address.trim(), 16).ok()?,
            bits: u32::from_str_radix(encoding.split_whitespace().next()?, 16).ok()?,
        })
    }
}

/// A loop. Instructions are identified by their indices in the disassembly.
pub(crate) struct Cycle {
    /// The label of the instruction that the loop is entered at.
    pub label: String,
    /// Its instructions in address order, those of inner loops included.
    pub members: Vec<usize>,
    /// How many loops it lies in.
    pub depth: usize,
}

#[derive(Clone, Debug)]
pub(super) struct Flow {
    /// For each instruction, those that may run just after it.
    next: Vec<Vec<usize>>,
    /// For each instruction, those that may run just before it.
    previous: Vec<Vec<usize>>,
    /// From each branch to its target.
    targets: BTreeMap<usize, usize>,
    /// The targets, in order.
    labels: Vec<usize>,
}

/// The address that the instruction at `index` may jump to.
fn destination(instructions: &[Instruction], words: &[Word], index: usize) -> Option<u64> {
    let literal = |it: &Instruction| number(it.text().rsplit(' ').next()?);
    let from = |index: usize, distance: i64| words.get(index)?.address.checked_add_signed(distance);
    let instruction = &instructions[index];
    match instruction.name() {
        // The low 16 bits count words from the next instruction.
        name if name.starts_with("s_branch") || name.starts_with("s_cbranch") => {
            from(index, 4 + 4 * i64::from(words[index].bits as i16))
        }
        "s_add_pc_i64" => from(index + 1, literal(instruction)? as i32 as i64),
        // To jump over 128 KiB, LLVM reads the program counter, adds to it and writes it back.
        "s_setpc_b64" | "s_set_pc_i64" => {
            let mut near = (index.saturating_sub(8)..index).rev();
            let read =
                near.find(|&at| matches!(instructions[at].name(), "s_getpc_b64" | "s_get_pc_i64"))?;
            let mut between = instructions[read..index].iter();
            let sum = between.find(|it| it.name().starts_with("s_add_"))?;
            from(read + 1, literal(sum)? as i32 as i64)
        }
        _ => None,
    }
}

fn falls_through(instruction: &Instruction) -> bool {
    let ends = [
        "s_branch",
        "s_endpgm",
        "s_setpc",
        "s_set_pc",
        "s_add_pc",
        "s_code_end",
    ];
    !ends.iter().any(|it| instruction.name().starts_with(it))
}

impl Flow {
    pub fn new(instructions: &[Instruction], words: &[Word]) -> Self {
        let count = instructions.len();
        let (mut next, mut previous) = (vec![Vec::new(); count], vec![Vec::new(); count]);
        let mut targets = BTreeMap::new();
        for (index, instruction) in instructions.iter().enumerate() {
            let place = |address| words.binary_search_by_key(&address, |it| it.address).ok();
            let target = destination(instructions, words, index).and_then(place);
            targets.extend(target.map(|target| (index, target)));
            let following = (falls_through(instruction) && index + 1 < count).then_some(index + 1);
            for successor in following.into_iter().chain(target) {
                next[index].push(successor);
                previous[successor].push(index);
            }
        }
        let labels = BTreeSet::from_iter(targets.values().copied());
        Flow {
            next,
            previous,
            targets,
            labels: labels.into_iter().collect(),
        }
    }

    /// The instruction that the branch at `index` leads to.
    pub fn target(&self, index: usize) -> Option<usize> {
        self.targets.get(&index).copied()
    }

    /// The label of an instruction that a branch leads to.
    pub fn label(&self, index: usize) -> Option<String> {
        Some(format!("L{}", self.labels.binary_search(&index).ok()?))
    }

    /// The loops, each before those inside it, and otherwise in address order.
    pub fn cycles(&self) -> Vec<Cycle> {
        let mut cycles = Vec::new();
        self.add_cycles((0..self.next.len()).collect(), 0, &mut cycles);
        cycles
    }

    /// Adds the loops that lie wholly in `region`.
    fn add_cycles(&self, region: BTreeSet<usize>, depth: usize, cycles: &mut Vec<Cycle>) {
        for members in self.components(region) {
            let mut body = BTreeSet::from_iter(members.iter().copied());
            let is_entry = |at: &&usize| self.previous[**at].iter().any(|it| !body.contains(it));
            let entry = *members.iter().find(is_entry).unwrap_or(&members[0]);
            body.remove(&entry);
            cycles.push(Cycle {
                label: self.label(entry).unwrap_or_default(),
                members,
                depth,
            });
            self.add_cycles(body, depth + 1, cycles);
        }
    }

    /// The strongly connected components of `region` that hold a cycle, by Kosaraju's algorithm.
    fn components(&self, mut region: BTreeSet<usize>) -> Vec<Vec<usize>> {
        let (mut unvisited, mut finished) = (region.clone(), Vec::new());
        while let Some(&start) = unvisited.first() {
            finished.extend(search(&self.next, start, &mut unvisited));
        }
        let starts = finished.into_iter().rev();
        let mut components: Vec<_> = starts
            .map(|start| search(&self.previous, start, &mut region))
            .filter(|it| it.len() > 1 || it.iter().any(|at| self.next[*at].contains(at)))
            .collect();
        components.iter_mut().for_each(|it| it.sort_unstable());
        components.sort_unstable();
        components
    }
}

/// Removes from `unvisited` every node that a depth-first search from `start` reaches, and returns
/// those nodes in post-order.
fn search(edges: &[Vec<usize>], start: usize, unvisited: &mut BTreeSet<usize>) -> Vec<usize> {
    let (mut path, mut finished) = (Vec::from_iter(unvisited.take(&start)), Vec::new());
    while let Some(&last) = path.last() {
        match edges[last].iter().find_map(|next| unvisited.take(next)) {
            Some(next) => path.push(next),
            None => finished.extend(path.pop()),
        }
    }
    finished
}
