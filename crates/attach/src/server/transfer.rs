//! Copies between the host and the device.

use cubecl_common::bytes::{AllocationProperty, Bytes};
use cubecl_server::server::{CopyDescriptor, ServerError};
use wavetile_server::Rows;

use super::{Server, locate, storage::MOST_PINNED};

/// Uploads keep this many pinned bytes at most, before one of them waits for the stream.
const MOST_IN_FLIGHT: usize = 512 << 20;

/// The sources of the uploads that the device may not have finished.
#[derive(Default)]
pub(super) struct InFlight {
    sources: Vec<Bytes>,
    bytes: usize,
}

impl InFlight {
    pub fn is_empty(&self) -> bool {
        self.sources.is_empty()
    }
}

impl Server {
    /// Waits until the device has run all the work on the stream.
    pub(super) fn wait(&mut self) -> Result<(), ServerError> {
        self.queue()?.wait()?;
        self.in_flight = InFlight::default();
        // SAFETY: the stream has finished, and the pools retire nothing that a graph holds.
        unsafe { self.memory.pools().storage().free_retired() };
        Ok(())
    }

    /// A buffer for a copy: a pinned one, unless it is large or the host has none to spare.
    pub(super) fn host_buffer(&self, size: usize) -> Bytes {
        let pinned = (1..=MOST_PINNED)
            .contains(&size)
            .then(|| self.device.pinned.take(size).ok());
        (pinned.flatten()).unwrap_or_else(|| Bytes::from_bytes_vec(vec![0; size]))
    }

    pub(super) fn download(
        &mut self,
        tensors: &[CopyDescriptor],
    ) -> Result<Vec<Bytes>, ServerError> {
        let queue = self.queue()?;
        queue.forbid_capture("read tensors")?;
        (self.memory).tell(tensors.iter().map(|tensor| &tensor.handle))?;
        let mut read = |tensor: &CopyDescriptor| {
            let (rows, (address, _)) =
                (Rows::of(tensor)?, locate(&mut self.memory, &tensor.handle)?);
            let mut bytes = self.host_buffer(rows.span());
            if !bytes.is_empty() {
                // SAFETY: both buffers hold the span. The wait below ends the copy, or finds that
                // the device has faulted and will write nothing more.
                unsafe {
                    (queue.driver).download(bytes.as_mut_ptr(), address, rows.span(), queue.stream)
                }?;
            }
            self.wait()?;
            Ok(match rows.is_dense() {
                true => bytes,
                false => Bytes::from_bytes_vec(rows.gather(&bytes)),
            })
        };
        tensors.iter().map(&mut read).collect()
    }

    /// This does not wait for the device, unless `data` is large.
    pub(super) fn upload(
        &mut self,
        tensor: &CopyDescriptor,
        data: Bytes,
    ) -> Result<(), ServerError> {
        let queue = self.queue()?;
        queue.forbid_capture("copy data from the host")?;
        let (rows, (address, _)) = (Rows::of(tensor)?, locate(&mut self.memory, &tensor.handle)?);
        rows.check_holds(&data)?;
        if data.is_empty() {
            return Ok(());
        }
        let is_pinned = |bytes: &Bytes| matches!(bytes.property(), AllocationProperty::Pinned);
        let source = if !rows.is_dense() {
            // Only a new tensor is written with gaps, and the gaps are its own padding.
            let mut padded = self.host_buffer(rows.span());
            rows.scatter(&data, &mut padded);
            padded
        } else if is_pinned(&data) || data.len() > MOST_PINNED {
            data
        } else {
            let mut staged = self.host_buffer(data.len());
            staged.copy_from_slice(&data);
            staged
        };
        // SAFETY: the tensor has room for the source, which is kept until the stream has finished.
        unsafe { (queue.driver).upload(address, source.as_ptr(), source.len(), queue.stream) }?;
        // The pool's smallest buffer counts, so that many small uploads are limited too.
        self.in_flight.bytes += source.len().max(32 << 10);
        let must_wait = !is_pinned(&source) || self.in_flight.bytes > MOST_IN_FLIGHT;
        self.in_flight.sources.push(source);
        if must_wait { self.wait() } else { Ok(()) }
    }
}
