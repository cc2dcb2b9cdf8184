//! Collects instructions on virtual registers, folding constants and forwarding variables.

use std::collections::HashMap;

use crate::{
    lanes::{LaneFn, Reg, Row, unary},
    program::{Action, Instruction, Preset},
};

#[derive(Default)]
pub(super) struct Builder {
    pub instructions: Vec<Instruction>,
    /// One entry for each register.
    pub presets: Vec<Option<Preset>>,
    preset_regs: HashMap<Preset, Reg>,
    /// For a variable, a register that is known to hold its value in the active threads.
    known: HashMap<Reg, Reg>,
    /// Every variable assigned so far, in order.
    assigned: Vec<Reg>,
}

/// What was known of the variables where a block began.
pub(super) struct Checkpoint {
    known: HashMap<Reg, Reg>,
    assigned: usize,
}

impl Builder {
    pub fn fresh(&mut self, count: usize) -> Vec<Reg> {
        let first = self.presets.len();
        self.presets.resize(first + count, None);
        (first..first + count).collect()
    }

    pub fn preset(&mut self, preset: Preset) -> Reg {
        *self.preset_regs.entry(preset).or_insert_with(|| {
            self.presets.push(Some(preset));
            self.presets.len() - 1
        })
    }

    pub fn word(&mut self, value: u32) -> Reg {
        self.preset(Preset::Constant(value))
    }

    pub fn constant(&mut self, bits: u64, rows: usize) -> Vec<Reg> {
        let words = [bits as u32, (bits >> 32) as u32];
        words[..rows].iter().map(|&word| self.word(word)).collect()
    }

    fn word_of(&self, reg: Reg) -> Option<u32> {
        match self.presets[reg] {
            Some(Preset::Constant(word)) => Some(word),
            _ => None,
        }
    }

    /// The value of one or two registers, if it is constant.
    pub fn value_of(&self, regs: &[Reg]) -> Option<u64> {
        let join = |high: u64, &reg| Some(high << 32 | u64::from(self.word_of(reg)?));
        regs.iter().rev().try_fold(0, join)
    }

    pub fn push(&mut self, action: Action, ins: Vec<Reg>, outs: Vec<Reg>) {
        self.instructions.push(Instruction { action, ins, outs });
    }

    pub fn emit(&mut self, action: Action, ins: Vec<Reg>, result_rows: usize) -> Vec<Reg> {
        let outs = self.fresh(result_rows);
        self.push(action, ins, outs.clone());
        outs
    }

    pub fn compute(&mut self, function: LaneFn, ins: &[Reg]) -> Vec<Reg> {
        let result_rows = function.result_rows;
        let constants = ins.iter().map(|&reg| Some(Row::from([self.word_of(reg)?])));
        let Some(mut rows) = constants.collect::<Option<Vec<Row>>>() else {
            return self.emit(Action::Compute(function), ins.to_vec(), result_rows);
        };
        rows.resize(ins.len() + result_rows, Row::from([0]));
        let regs: Vec<Reg> = (0..rows.len()).collect();
        let (ins, outs) = regs.split_at(ins.len());
        function.run(&mut rows, ins, outs);
        outs.iter().map(|&reg| self.word(rows[reg][0])).collect()
    }

    pub fn assign(&mut self, variables: &[Reg], values: &[Reg]) {
        for (&variable, &value) in variables.iter().zip(values) {
            self.push(Action::Assign, vec![value], vec![variable]);
            self.known.insert(variable, value);
            self.assigned.push(variable);
        }
    }

    /// The current values of `variables`, in registers that later assignments leave alone.
    pub fn read(&mut self, variables: &[Reg]) -> Vec<Reg> {
        let read = |&variable: &Reg| {
            if let Some(&value) = self.known.get(&variable) {
                return value;
            }
            let value = self.compute(unary(|word: u32| word), &[variable])[0];
            self.known.insert(variable, value);
            value
        };
        variables.iter().map(read).collect()
    }

    /// Notes that `variables` may have changed.
    pub fn forget(&mut self, variables: &[Reg]) {
        for variable in variables {
            self.known.remove(variable);
        }
        self.assigned.extend(variables);
    }

    pub fn begin_if(&mut self, condition: Reg) -> Checkpoint {
        self.push(Action::If { skip: 0 }, vec![condition], vec![]);
        Checkpoint {
            known: self.known.clone(),
            assigned: self.assigned.len(),
        }
    }

    pub fn begin_else(&mut self, start: &Checkpoint) {
        self.push(Action::Else { skip: 0 }, vec![], vec![]);
        self.known.clone_from(&start.known);
    }

    pub fn begin_loop(&mut self) -> Checkpoint {
        self.push(Action::Loop, vec![], vec![]);
        Checkpoint {
            known: std::mem::take(&mut self.known),
            assigned: self.assigned.len(),
        }
    }

    pub fn leave_loop_unless(&mut self, condition: Reg) {
        self.push(Action::While { skip: 0 }, vec![condition], vec![]);
    }

    pub fn end_loop(&mut self, start: Checkpoint) {
        self.push(Action::Repeat { start: 0 }, vec![], vec![]);
        self.end(start);
    }

    pub fn end(&mut self, start: Checkpoint) {
        self.push(Action::End, vec![], vec![]);
        self.known = start.known;
        for variable in &self.assigned[start.assigned..] {
            self.known.remove(variable);
        }
    }
}
