//! Runs the start of a recorded launch, long after its device and its buffers are gone.

use cubecl_server::{
    server::{KernelArguments, KernelResource},
    storage::ComputeStorage,
};

use super::{launch::guarded, storage::HostStorage};
use crate::{
    Fault, Launch, Trace,
    compile::compile,
    emulator::Settings,
    program::{Action, Program},
    run::{Buffer, Grid, RawBytes},
};

/// The arguments of a launch, without the contents of its buffers.
#[derive(Clone)]
pub(crate) struct Replay {
    settings: Settings,
    /// The scalars and the metadata.
    pub arguments: Vec<u8>,
    /// Where each buffer lies in its allocation.
    pub buffers: Vec<std::ops::Range<u64>>,
    has_tensor_maps: bool,
}

impl Replay {
    pub fn new(settings: Settings, arguments: &KernelArguments) -> Self {
        let is_map = |it: &KernelResource| matches!(it, KernelResource::TensorMap(_));
        Replay {
            settings,
            arguments: bytemuck::cast_slice(&arguments.info.data).to_vec(),
            buffers: arguments.buffers().map(|it| it.range()).collect(),
            has_tensor_maps: arguments.resources.iter().any(is_map),
        }
    }

    pub fn trace(&self, launch: &Launch, steps: u64) -> Result<Trace, Fault> {
        if self.has_tensor_maps {
            return Err(Fault::unsupported("a trace of a launch with tensor maps"));
        }
        let settings = Settings {
            step_limit: steps,
            checker: false,
            unread_lds: false,
            lds_trace: true,
            global_trace: true,
            ..self.settings
        };
        let definition = launch.definition().map_err(invalid)?;
        let program = guarded(|| compile(&definition, settings))??;

        // The system hands out zeroed pages as they are touched, so large buffers cost little.
        let mut storage = HostStorage::default();
        let mut buffers = Vec::new();
        for (index, range) in self.buffers.iter().enumerate() {
            let handle = storage.alloc(range.end).map_err(invalid)?;
            let (start, size) = storage.get(&handle).map_err(invalid)?.raw_parts();
            let origin = range.start as usize;
            buffers.push(Buffer {
                // SAFETY: `storage` owns these zeroed bytes until the run has ended, and nothing
                // else refers to them.
                bytes: unsafe { RawBytes::new(start.wrapping_add(origin), size - origin) },
                first_alias: index,
                origin,
                allocation_size: size,
                is_mutable: true,
                map: None,
            });
        }
        let grid = Grid {
            program: &program,
            settings,
            size: launch.cube_count.map(|count| count.max(1)),
            buffers: &buffers,
            arguments: &self.arguments,
            skipped: None,
        };
        let mut trace = outline(&program);
        for outcome in guarded(|| grid.run_first())? {
            trace.lds.extend(outcome.lds_trace);
            trace.global.extend(outcome.global_trace);
            match outcome.findings.into_report("").faults.pop() {
                Some(Fault::StepLimit { .. }) => trace.finished = false,
                Some(fault) => return Err(fault),
                None => {}
            }
        }
        Ok(trace)
    }
}

fn invalid(error: impl ToString) -> Fault {
    let message = error.to_string();
    Fault::Invalid { message }
}

/// A trace that has the program's LDS instructions and loops, and no access yet.
fn outline(program: &Program) -> Trace {
    let (mut instructions, mut loops) = (Vec::new(), Vec::new());
    for (number, instruction) in program.instructions.iter().enumerate() {
        match instruction.action {
            Action::Memory(action) if action.is_lds => instructions.push(number),
            Action::Repeat { start } => loops.push(start..number),
            _ => {}
        }
    }
    Trace {
        lds: Vec::new(),
        global: Vec::new(),
        lds_instructions: instructions,
        loops,
        finished: true,
    }
}
