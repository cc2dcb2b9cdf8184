//! Tells the user what a plan does that they may not expect.

use std::collections::BTreeMap;

use super::plan::{Action, Task};
use crate::checkpoint::{
    Tensor, as_scale, is_input_scale, note_tensors, note_unknown_floats, split_name,
};

/// `all` holds the tensors of every shard.
pub fn print(tasks: &[Task], all: &BTreeMap<String, Tensor>) {
    let with = |test: fn(Action) -> bool| {
        (tasks.iter().filter(move |task| test(task.action))).map(|task| task.tensor)
    };
    let copied = with(|action| matches!(action, Action::Copy));
    let quantised = with(|action| matches!(action, Action::Quantize(_)));
    note_unknown_floats(copied.clone());

    let beside_floats = |it: &&Tensor| is_input_scale(&it.name) && as_scale(it, all).is_none();
    if quantised.clone().next().is_some() {
        note_tensors(
            "warning: these input scales lie beside float weights and stay as they are, since the \
             type that they were calibrated for is unknown; FNUZ needs twice OCP's value, which \
             re-encoding the OCP checkpoint gives",
            copied.clone().filter(beside_floats),
        );
    }
    if with(|action| matches!(action, Action::Reencode(_) | Action::Double(_)))
        .next()
        .is_some()
    {
        note_tensors(
            "note: these are named like scales, but stay as they are, not doubled",
            copied.filter(|it| split_name(&it.name).1.contains("scale")),
        );
        note_tensors(
            "note: re-encoding loses nothing, but these float tensors are quantised too; --skip \
             keeps them",
            quantised,
        );
    }
}
