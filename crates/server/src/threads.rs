//! Starts a thread for each server, and ends it once the server has no client left.

use std::sync::{
    Arc, Mutex, PoisonError, Weak,
    atomic::{AtomicU32, Ordering},
};

use cubecl::client::Client;
use cubecl_common::{device::DeviceId, device_handle::DeviceHandle};
use cubecl_server::server::{Server, ServerStorage, ServerUtilities};

/// CubeCL keeps one thread for each device id, whatever the runtime, so ours stay clear of the
/// small numbers that others use. [`start`] gives out the ids after this one.
pub const FIRST_DEVICE: DeviceId = DeviceId {
    type_id: 0x8000,
    index_id: 0,
};

/// A server that [`start`] can run.
pub trait Close: ServerStorage {
    /// Releases what the server holds of a driver. Its `Drop` runs as its thread exits, when the
    /// driver's own thread-local state may be gone.
    fn close(&mut self) {}
}

/// A started server. CubeCL polls on its thread until it is shut down.
struct Running {
    id: DeviceId,
    /// Every client holds these, so they tell when the last one is gone.
    utilities: Weak<ServerUtilities>,
    holders_without_clients: usize,
    stop: fn(DeviceId),
}

static RUNNING: Mutex<Vec<Running>> = Mutex::new(Vec::new());

/// Starts the server that `make` builds for a new device id.
pub fn start<S: Close>(make: impl FnOnce(DeviceId) -> S) -> Client {
    static NEXT: AtomicU32 = AtomicU32::new(1);
    stop_unused();
    let number = NEXT.fetch_add(1, Ordering::Relaxed);
    let id = DeviceId {
        type_id: FIRST_DEVICE.type_id | (number >> 16) as u16,
        index_id: number as u16,
    };
    let server = make(id);
    let utilities = Arc::downgrade(&Server::utilities(&server));
    drop(Client::init(id, server));
    let holders_without_clients = utilities.strong_count();
    let client = Client::load::<S>(id);
    let running = Running {
        id,
        utilities,
        holders_without_clients,
        stop: stop::<S>,
    };
    (RUNNING.lock().unwrap_or_else(PoisonError::into_inner)).push(running);
    client
}

/// Ends the threads and frees the memory of the servers that have no client left.
pub fn stop_unused() {
    let is_unused =
        |server: &mut Running| server.utilities.strong_count() <= server.holders_without_clients;
    let mut running = RUNNING.lock().unwrap_or_else(PoisonError::into_inner);
    let unused: Vec<_> = running.extract_if(.., is_unused).collect();
    drop(running);
    for server in unused {
        (server.stop)(server.id);
    }
}

fn stop<S: Close>(id: DeviceId) {
    // The shutdown runs every task that is still queued.
    DeviceHandle::<S>::new(id).submit(S::close);
    DeviceHandle::<S>::shutdown(id);
}
