//! Graphs: those that the client captures, and the buffers that any graph needs.
//!
//! A graph has the addresses of its launches' buffers, so the pools must not give those to another
//! tensor. A graph of the client's holds them until it is dropped. Nothing tells when the caller's
//! own graph is destroyed, so the buffers in that one are held for good.

use std::collections::HashMap;

use cubecl_environment::stream::StreamId;
use cubecl_server::{
    id::GraphId,
    memory_management::{ManagedMemoryBinding, ManagedMemoryId},
    server::{BufferBinding, DeviceCaptures, ServerError, StreamCaptureState},
    storage::StorageId,
};

use super::queue::Queue;
use crate::driver::{Object, RELAXED_CAPTURE, returned};

type Held = HashMap<ManagedMemoryId, (ManagedMemoryBinding, StorageId)>;

pub(super) struct Graphs {
    /// What `Client::is_capturing` reads.
    phase: StreamCaptureState,
    /// The buffers of the client's capture that is under way, and its first failure.
    recording: Option<(Held, Option<ServerError>)>,
    executables: HashMap<GraphId, (Object, Held)>,
    held_for_caller: Held,
}

impl Graphs {
    pub fn new(captures: &DeviceCaptures) -> Self {
        Graphs {
            phase: captures.stream(),
            recording: None,
            executables: HashMap::new(),
            held_for_caller: Held::new(),
        }
    }

    /// Keeps a buffer of the server's own for the graph that is being captured.
    pub fn hold(&mut self, buffer: &BufferBinding, allocation: StorageId) {
        let held = self
            .recording
            .as_mut()
            .map_or(&mut self.held_for_caller, |it| &mut it.0);
        held.insert(buffer.memory.id(), (buffer.memory.clone(), allocation));
    }

    /// A graph that lacks a piece of its work must not be made.
    pub fn note(&mut self, result: &Result<(), ServerError>) {
        if let (Some((_, failure)), Err(error)) = (&mut self.recording, result) {
            failure.get_or_insert_with(|| error.clone());
        }
    }

    /// Whether the client has no graph of its own.
    pub fn is_empty(&self) -> bool {
        self.executables.is_empty()
    }

    /// The allocations that the caller's graphs use.
    pub fn of_caller(&self) -> impl Iterator<Item = StorageId> {
        self.held_for_caller.values().map(|it| it.1)
    }

    pub fn prepare(&mut self, owner: StreamId) -> Result<(), ServerError> {
        self.phase.prepare(owner)
    }

    pub fn begin(&mut self, queue: Queue) -> Result<(), ServerError> {
        self.phase.begin()?;
        // SAFETY: a `Queue` holds a live stream.
        let begun = unsafe { queue.driver.begin_capture(queue.stream, RELAXED_CAPTURE) };
        begun.inspect_err(|_| self.phase.abort())?;
        self.recording = Some(Default::default());
        Ok(())
    }

    pub fn end(&mut self, queue: Queue, caller: StreamId) -> Result<GraphId, ServerError> {
        // This also ends a capture that was only prepared.
        self.phase.end(caller).inspect_err(|_| self.phase.abort())?;
        let ((held, failure), driver) = (self.recording.take().unwrap_or_default(), queue.driver);
        // SAFETY: the stream is being captured, and the graph is destroyed after its last use.
        let executable = unsafe {
            let graph = returned(|it| driver.end_capture(queue.stream, it))?;
            let executable = match failure {
                Some(failure) => Err(failure),
                None => returned(|it| driver.instantiate_graph(it, graph, 0)).map_err(Into::into),
            };
            driver.destroy_graph(graph)?;
            executable?
        };
        let id = GraphId::new();
        self.executables.insert(id, (executable, held));
        Ok(id)
    }

    pub fn replay(&self, graph: GraphId, queue: Queue) -> Result<(), ServerError> {
        let unknown = || ServerError::graph_state("this client has no such graph");
        let (executable, _) = self.executables.get(&graph).ok_or_else(unknown)?;
        // SAFETY: the graph is alive, and holds the server's buffers that it uses.
        Ok(unsafe { queue.driver.launch_graph(*executable, queue.stream) }?)
    }

    /// Destroys one of the client's graphs, or all of them. The stream must have finished.
    pub fn destroy(&mut self, graph: Option<GraphId>, queue: Queue) {
        for (_, (executable, _)) in self
            .executables
            .extract_if(|id, _| graph.is_none_or(|it| it == *id))
        {
            // SAFETY: it was alive, and is not used again. A failure only leaks it.
            drop(unsafe { queue.driver.destroy_executable(executable) });
        }
    }
}
