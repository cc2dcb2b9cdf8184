//! The last passes: drop dead code, link jumps, and pack registers so that they stay in cache.

use super::builder::Builder;
use crate::{
    lanes::Reg,
    program::{Action, Instruction, Preset},
};

pub(super) struct Code {
    pub instructions: Vec<Instruction>,
    pub registers: usize,
    pub presets: Vec<(Reg, Preset)>,
}

pub(super) fn finish(builder: Builder) -> Code {
    let mut instructions = builder.instructions;
    drop_dead_code(&mut instructions, builder.presets.len());
    link(&mut instructions);
    allocate(instructions, &builder.presets)
}

fn drop_dead_code(instructions: &mut Vec<Instruction>, registers: usize) {
    let is_live = |instruction: &Instruction, needed: &[bool]| {
        !matches!(instruction.action, Action::Compute(_) | Action::Assign)
            || instruction.outs.iter().any(|&reg| needed[reg])
    };
    let mut needed = vec![false; registers];
    // A loop carries values backwards, so one pass may not be enough.
    let mut changed = true;
    while std::mem::take(&mut changed) {
        for instruction in instructions.iter().rev() {
            if is_live(instruction, &needed) {
                for &reg in &instruction.ins {
                    changed |= !std::mem::replace(&mut needed[reg], true);
                }
            }
        }
    }
    instructions.retain(|instruction| is_live(instruction, &needed));
}

fn link(instructions: &mut [Instruction]) {
    let mut unlinked = Vec::new();
    let mut loops = Vec::new();
    for here in 0..instructions.len() {
        if matches!(instructions[here].action, Action::Else { .. } | Action::End)
            && let Some(from) = unlinked.pop()
            && let Instruction { action, .. } = &mut instructions[from]
            && let Action::If { skip } | Action::Else { skip } | Action::While { skip } = action
        {
            *skip = here;
        }
        match &mut instructions[here].action {
            Action::If { .. } | Action::Else { .. } | Action::While { .. } => unlinked.push(here),
            Action::Loop => loops.push(here + 1),
            Action::Repeat { start } => *start = loops.pop().expect("loops are nested"),
            _ => {}
        }
    }
}

/// For each instruction, the registers that are not needed after it.
fn last_uses(instructions: &[Instruction], registers: usize) -> Vec<Vec<Reg>> {
    let mut loop_ends = vec![0; instructions.len()];
    for (here, instruction) in instructions.iter().enumerate() {
        if let Action::Repeat { start } = instruction.action {
            loop_ends[start - 1] = here;
        }
    }
    let mut lives: Vec<Option<(usize, usize)>> = vec![None; registers];
    let mut open_loops = Vec::new();
    for (here, instruction) in instructions.iter().enumerate() {
        match instruction.action {
            Action::Loop => open_loops.push(here),
            Action::Repeat { .. } => drop(open_loops.pop()),
            _ => {}
        }
        for &reg in instruction.ins.iter().chain(&instruction.outs) {
            let (first, last) = lives[reg].get_or_insert((here, here));
            // A value from before a loop is needed in every iteration.
            let entered = open_loops.iter().find(|&&start| start > *first);
            *last = entered.map_or(here, |&start| loop_ends[start]);
        }
    }
    let mut last_uses = vec![Vec::new(); instructions.len()];
    for (reg, life) in lives.into_iter().enumerate() {
        if let Some((_, last)) = life {
            last_uses[last].push(reg);
        }
    }
    last_uses
}

fn allocate(mut instructions: Vec<Instruction>, virtual_presets: &[Option<Preset>]) -> Code {
    let last_uses = last_uses(&instructions, virtual_presets.len());
    let mut placed: Vec<Option<Reg>> = vec![None; virtual_presets.len()];
    let (mut registers, mut free, mut presets) = (0, Vec::new(), Vec::new());
    for (instruction, dead) in instructions.iter_mut().zip(last_uses) {
        for reg in instruction.ins.iter_mut().chain(&mut instruction.outs) {
            let preset = virtual_presets[*reg];
            *reg = *placed[*reg].get_or_insert_with(|| {
                let reused = if preset.is_none() { free.pop() } else { None };
                reused.unwrap_or_else(|| {
                    presets.extend(preset.map(|preset| (registers, preset)));
                    registers += 1;
                    registers - 1
                })
            });
        }
        let reusable = dead
            .into_iter()
            .filter(|&reg| virtual_presets[reg].is_none());
        free.extend(reusable.filter_map(|reg| placed[reg]));
    }
    Code {
        instructions,
        registers,
        presets,
    }
}
