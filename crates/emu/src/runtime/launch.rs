//! One launch, from CubeCL's request to its result: validate, compile, run, report.

use std::{
    panic::{AssertUnwindSafe, catch_unwind},
    sync::Arc,
};

use cubecl::{CompilationError, CubeDim, CubeKernel, define_kernel, prelude::KernelId};
use cubecl_environment::backtrace::BackTrace;
use cubecl_server::{
    dry_run::LaunchMode,
    kernel::BufferIOAttr,
    server::{
        BufferBinding, CubeCount, KernelArguments, KernelResource, LaunchError, ResourceLimitError,
        ServerError,
    },
};

use super::{EmulatorServer, Replay};
use crate::{
    AccessKind, Fault, Launch, Report,
    compile::compile,
    program::{Program, Region},
    report::Findings,
    run::{Buffer, Grid, RawBytes, TensorMap},
};

/// A panic in the emulator itself must fail the launch, so that its outputs do not look valid.
pub(super) fn guarded<T>(work: impl FnOnce() -> T) -> Result<T, Fault> {
    let what = "this kernel, which made the emulator itself panic";
    catch_unwind(AssertUnwindSafe(work)).map_err(|_| Fault::unsupported(what))
}

fn io(region: &Region) -> BufferIOAttr {
    let has = |kind| region.has(kind) || region.has(AccessKind::Atomic);
    if let Some(declared) = region.tensor_map {
        return declared;
    }
    match (has(AccessKind::Read), has(AccessKind::Write)) {
        (true, true) => BufferIOAttr::ReadWrite,
        (true, false) => BufferIOAttr::ReadOnly,
        (false, true) => BufferIOAttr::WriteOnly,
        (false, false) => BufferIOAttr::Dead,
    }
}

/// The error that a GPU's runtime gives in the same case, so that callers can match on it.
fn launch_error(report: &Report) -> LaunchError {
    let (reason, backtrace) = (report.to_string(), BackTrace::default());
    match report.faults[0] {
        Fault::TooMuchLds {
            bytes: requested,
            limit: max,
        } => ResourceLimitError::SharedMemory {
            requested,
            max,
            backtrace,
        }
        .into(),
        Fault::WorkgroupSize {
            size,
            limit: max,
            axis_limits,
        } if !size.contains(&0) => {
            if size
                .iter()
                .zip(axis_limits)
                .any(|(&size, limit)| size > limit)
            {
                ResourceLimitError::CubeDim {
                    requested: size.into(),
                    max: axis_limits.into(),
                    backtrace,
                }
                .into()
            } else {
                ResourceLimitError::Units {
                    requested: size.iter().product(),
                    max,
                    backtrace,
                }
                .into()
            }
        }
        Fault::ExpansionPanicked { ref message } => {
            let (kernel, message) = (report.kernel.clone(), message.clone());
            CompilationError::ExpansionPanicked {
                kernel,
                message,
                backtrace,
            }
            .into()
        }
        Fault::Unsupported { .. } | Fault::NotOnChip { .. } => {
            CompilationError::UnsupportedInstruction { reason, backtrace }.into()
        }
        Fault::Invalid { .. } => CompilationError::Validation { reason, backtrace }.into(),
        _ => LaunchError::Unknown { reason, backtrace },
    }
}

impl EmulatorServer {
    pub(super) fn handle_launch(
        &mut self,
        kernel: Arc<dyn CubeKernel>,
        count: &CubeCount,
        arguments: &KernelArguments,
        mode: LaunchMode,
    ) {
        let declared: Vec<_> = arguments.buffers_written(None).cloned().collect();
        if self.settings.recording {
            let result = self.record(kernel, count, arguments);
            return self.settle(&declared, result);
        }
        let id = kernel.id();
        let program = self.program(&id, &*kernel);
        if mode.is_skipped() {
            return;
        }
        let program = match program {
            Ok(program) => program,
            Err(report) => return self.settle(&declared, Err(self.report(report))),
        };
        if self.settings.keeps_launches
            && let Err(error) = self.record(kernel.clone(), count, arguments)
        {
            return self.settle(&declared, Err(error));
        }
        let io: Vec<_> = program.regions.iter().map(io).collect();
        let written: Vec<_> = arguments.buffers_written(Some(&io)).cloned().collect();
        if (self.memory).passes_on_failure(&id, arguments, Some(&io)) {
            return;
        }
        let result = match (self.memory)
            .ensure_written(arguments.buffers_read(Some(&io)))
            .and_then(|()| self.grid_size(&program.name, count))
        {
            Ok(size) if size.contains(&0) => return,
            Ok(size) => self.run(&program, size, arguments),
            Err(error) => Err(error),
        };
        self.settle(&written, result);
    }

    /// Keeps a report for the emulator's handle, and returns it as CubeCL's error.
    fn report(&self, report: Report) -> ServerError {
        let error = ServerError::from(launch_error(&report));
        let mut log = self.log.lock();
        log.reports.push(report);
        // A fault in a running kernel is reported to more callers than a refused launch is.
        log.untold
            .take_if(|untold| untold.is_refusal() && !error.is_refusal());
        log.untold.get_or_insert_with(|| error.clone());
        error
    }

    fn record(
        &mut self,
        kernel: Arc<dyn CubeKernel>,
        count: &CubeCount,
        arguments: &KernelArguments,
    ) -> Result<(), ServerError> {
        let cube_count = self.grid_size(kernel.name(), count)?;
        let cube_dim = CubeDim(kernel.id().cube_dim);
        self.log.lock().launches.push(Launch {
            kernel,
            arch: self.settings.arch,
            wave_size: self.settings.wave_size,
            cube_dim,
            cube_count,
            replay: Replay::new(self.settings, arguments),
        });
        Ok(())
    }

    fn program(&mut self, id: &KernelId, kernel: &dyn CubeKernel) -> Result<Arc<Program>, Report> {
        if let Some(program) = self.programs.get(id) {
            return Ok(program.clone());
        }
        let refusal = |name: &str, fault| Findings::from(fault).into_report(name);
        let definition = define_kernel(kernel).map_err(|error| {
            let message = match error {
                CompilationError::ExpansionPanicked { message, .. } => message,
                other => other.to_string(),
            };
            refusal(kernel.name(), Fault::ExpansionPanicked { message })
        })?;
        let size = definition.settings.cube_dim;
        let program = self
            .check_workgroup([size.x, size.y, size.z])
            .and_then(|()| guarded(|| compile(&definition, self.settings))?)
            .map_err(|fault| refusal(&definition.settings.kernel_name, fault))?;
        self.log.lock().compiled_kernels += 1;
        Ok(self
            .programs
            .entry(id.clone())
            .or_insert(Arc::new(program))
            .clone())
    }

    fn check_workgroup(&self, size: [u32; 3]) -> Result<(), Fault> {
        let lanes = self.settings.wave_size;
        if !matches!(lanes, 32 | 64) {
            return Err(Fault::WaveSize { lanes });
        }
        let hardware = &self.utilities.properties.hardware;
        let (limit, axis_limits) = (
            hardware.max_units_per_cube,
            <[u32; 3]>::from(hardware.max_cube_dim),
        );
        let axes_fit = size
            .iter()
            .zip(axis_limits)
            .all(|(&size, limit)| size <= limit);
        if axes_fit && (1..=limit).contains(&size.iter().product()) {
            return Ok(());
        }
        Err(Fault::WorkgroupSize {
            size,
            limit,
            axis_limits,
        })
    }

    fn grid_size(&mut self, kernel: &str, count: &CubeCount) -> Result<[u32; 3], ServerError> {
        let limit = <[u32; 3]>::from(self.utilities.properties.hardware.max_cube_count);
        let size = match count {
            CubeCount::Static(x, y, z) => Some([*x, *y, *z]),
            CubeCount::Dynamic(buffer) => {
                self.memory.ensure_written([buffer])?;
                self.memory
                    .resource(buffer)?
                    .read()
                    .get(..12)
                    .map(bytemuck::pod_read_unaligned)
            }
        };
        let fault = match size {
            Some(size) if size.iter().zip(limit).all(|(&size, limit)| size <= limit) => {
                return Ok(size);
            }
            Some(size) => Fault::GridTooLarge { size, limit },
            None => Fault::Invalid {
                message: "a cube count in a buffer needs 12 bytes".to_owned(),
            },
        };
        Err(self.report(Findings::from(fault).into_report(kernel)))
    }

    fn run(
        &mut self,
        program: &Program,
        size: [u32; 3],
        arguments: &KernelArguments,
    ) -> Result<(), ServerError> {
        let refuse = |server: &Self, fault: Fault| {
            server.report(Findings::from(fault).into_report(&program.name))
        };
        if !(size[0] as usize).is_multiple_of(program.cluster) {
            let cluster = program.cluster;
            return Err(refuse(self, Fault::PartialCluster { size, cluster }));
        }
        let bindings: Vec<&BufferBinding> = arguments.buffers().collect();
        let mut buffers = Vec::new();
        for (index, binding) in bindings.iter().enumerate() {
            let (start, len) = self.memory.resource(binding)?.raw_parts();
            let is_alias = |other: &&BufferBinding| other.memory.id() == binding.memory.id();
            let origin = binding.range().start as usize;
            let map = match &arguments.resources[index] {
                KernelResource::TensorMap(it) => {
                    let map = TensorMap::new(&it.map, &program.regions[index].memory, origin);
                    Some(map.map_err(|fault| refuse(self, fault))?)
                }
                KernelResource::Buffer(_) => None,
            };
            buffers.push(Buffer {
                // SAFETY: `arguments` keeps the zero-initialised allocation alive, and the server
                // does nothing else until the grid has run.
                bytes: unsafe { RawBytes::new(start, len) },
                first_alias: bindings.iter().position(is_alias).unwrap_or(index),
                origin,
                map,
                allocation_size: binding.size as usize,
                is_mutable: arguments
                    .declared_io
                    .get(index)
                    .is_none_or(|io| io.is_writable()),
            });
        }
        let grid = Grid {
            program,
            settings: self.settings,
            size,
            buffers: &buffers,
            arguments: bytemuck::cast_slice(&arguments.info.data),
            skipped: None,
        };
        let run = || {
            if self.settings.sync_probe {
                let points = grid.probe();
                self.log.lock().sync_points.extend(points);
            }
            grid.run()
        };
        let findings = guarded(run).map_or_else(Findings::from, |outcome| {
            self.log.lock().lds_trace.extend(outcome.lds_trace);
            outcome.findings
        });
        match findings.is_empty() {
            true => Ok(()),
            false => Err(self.report(findings.into_report(&program.name))),
        }
    }
}
