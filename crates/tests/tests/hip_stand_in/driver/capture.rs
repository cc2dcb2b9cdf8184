//! Stream capture, the calls that it forbids, and graphs.

use std::{
    cell::Cell,
    ffi::c_ulonglong,
    thread::{self, ThreadId},
};

use cubecl_hip_sys::*;

use super::{
    Chip, Hip, Outcome, live, require,
    streams::{Kind, Work},
};

const GLOBAL: hipStreamCaptureMode = hipStreamCaptureMode_hipStreamCaptureModeGlobal;
const RELAXED: hipStreamCaptureMode = hipStreamCaptureMode_hipStreamCaptureModeRelaxed;

thread_local!(static MODE: Cell<hipStreamCaptureMode> = const { Cell::new(GLOBAL) });

pub(super) struct Capture {
    pub work: Vec<Work>,
    mode: hipStreamCaptureMode,
    thread: ThreadId,
}

impl Capture {
    /// Whether the capture restricts this thread's calls, and must be ended by this thread.
    fn binds_this_thread(&self) -> bool {
        self.mode != RELAXED && self.thread == thread::current().id()
    }
}

#[derive(Clone)]
pub(super) struct Graph {
    chip: Chip,
    work: Vec<Work>,
}

impl Hip {
    /// Guards a call that allocates, frees, loads or waits, which a capture may forbid.
    pub(super) fn unless_capturing(&self) -> Outcome {
        let mode = MODE.get();
        let forbids = |it: &Capture| it.binds_this_thread() || (mode, it.mode) == (GLOBAL, GLOBAL);
        let mut captures = self.streams.values().filter_map(|it| it.capture.as_ref());
        require!(
            mode == RELAXED || !captures.any(forbids),
            "a capture forbids this call, unless the thread's mode is relaxed"
        );
        Ok(())
    }

    pub fn exchange_mode(&mut self, mode: &mut hipStreamCaptureMode) -> Outcome {
        require!(*mode <= RELAXED, "{mode} is not a capture mode");
        *mode = MODE.replace(*mode);
        Ok(())
    }

    pub fn is_capturing(
        &mut self,
        handle: hipStream_t,
        status: &mut hipStreamCaptureStatus,
    ) -> Outcome {
        // Even this query counts as a use of the default stream.
        self.implicit_waits(handle)?;
        *status = match self.stream(handle)?.capture {
            Some(_) => hipStreamCaptureStatus_hipStreamCaptureStatusActive,
            None => hipStreamCaptureStatus_hipStreamCaptureStatusNone,
        };
        Ok(())
    }

    pub fn begin_capture(&mut self, handle: hipStream_t, mode: hipStreamCaptureMode) -> Outcome {
        let stream = self.stream(handle)?;
        require!(mode <= RELAXED, "{mode} is not a capture mode");
        require!(
            stream.kind != Kind::Default,
            "the default stream cannot capture"
        );
        require!(stream.capture.is_none(), "the stream is capturing already");
        let (work, thread) = (Vec::new(), thread::current().id());
        stream.capture = Some(Capture { work, mode, thread });
        Ok(())
    }

    pub fn end_capture(&mut self, handle: hipStream_t, graph: &mut hipGraph_t) -> Outcome {
        let stream = self.stream(handle)?;
        let capture = live(stream.capture.take(), "capturing stream", handle.addr())?;
        require!(
            capture.mode == RELAXED || capture.binds_this_thread(),
            "another thread began the capture"
        );
        let (chip, work) = (stream.chip, capture.work);
        let key = self.new_handle(graph);
        self.graphs.insert(key, Graph { chip, work });
        Ok(())
    }

    pub fn instantiate(
        &mut self,
        executable: &mut hipGraphExec_t,
        graph: hipGraph_t,
        flags: c_ulonglong,
    ) -> Outcome {
        require!(flags == 0, "the stand-in lacks the flags {flags:#x}");
        let graph = live(self.graphs.get(&graph.addr()), "graph", graph.addr())?.clone();
        let key = self.new_handle(executable);
        self.executables.insert(key, graph);
        Ok(())
    }

    pub fn launch_graph(&mut self, executable: hipGraphExec_t, stream: hipStream_t) -> Outcome {
        let found = self.executables.get(&executable.addr());
        let Graph { chip, work } = live(found, "executable graph", executable.addr())?.clone();
        require!(
            self.stream(stream)?.chip == chip,
            "the graph is for another device"
        );
        work.into_iter()
            .try_for_each(|work| self.submit(stream, work))
    }

    pub fn destroy_graph(&mut self, graph: hipGraph_t) -> Outcome {
        live(self.graphs.remove(&graph.addr()), "graph", graph.addr()).map(drop)
    }

    pub fn destroy_executable(&mut self, executable: hipGraphExec_t) -> Outcome {
        let found = self.executables.remove(&executable.addr());
        live(found, "executable graph", executable.addr()).map(drop)
    }
}
