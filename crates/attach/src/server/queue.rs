//! The stream that a server works on.

use std::ffi::c_uint;

use crate::{
    Api, Error,
    device::Device,
    driver::{Driver, Object, returned},
};

/// A stream with this flag does not wait for the default stream.
const NON_BLOCKING: c_uint = 1;

/// A stream that may be used now, from a thread that has entered its device.
#[derive(Clone, Copy)]
pub(super) struct Queue {
    pub driver: &'static Driver,
    pub stream: Object,
}

/// Whose the stream is.
#[derive(Clone, Copy, Debug)]
pub(super) enum Ownership {
    /// The server has no stream yet, or has let go of it.
    Closed,
    Own(Object),
    /// The server may use it only while a call of `Stream::enqueue` lends it.
    Callers {
        stream: Object,
        loans: usize,
    },
}

impl Ownership {
    /// Enters `device`, and takes the `callers` stream or else creates one.
    pub fn connect(device: &Device, callers: Option<Object>) -> Result<Self, Error> {
        device.enter()?;
        let driver = device.driver;
        let Some(stream) = callers else {
            return Ok(Ownership::Own(Queue::create(driver)?.stream));
        };
        // SAFETY: the caller of `Stream::join` vouches for the stream.
        let is_of_device = unsafe {
            match driver.api {
                Api::Hip => {
                    returned(|it| driver.stream_device(stream, it))? as usize == device.index
                }
                Api::Cuda => returned(|it| driver.stream_context(stream, it))? == device.context,
            }
        };
        if !is_of_device {
            let (api, index) = (driver.api, device.index);
            let context = if api == Api::Cuda {
                "the primary context of "
            } else {
                ""
            };
            return Err(Error::Stream(format!(
                "it does not belong to {context}{api}:{index}"
            )));
        }
        Ok(Ownership::Callers { stream, loans: 0 })
    }

    /// The stream, if the server may use it now.
    pub fn queue(self, driver: &'static Driver) -> Result<Queue, Error> {
        match self {
            Ownership::Own(stream) | Ownership::Callers { stream, loans: 1.. } => {
                Ok(Queue { driver, stream })
            }
            _ => Err(Error::Stream(
                "its client was used outside `Stream::enqueue`, where the work would not be in \
                 order with the caller's own"
                    .into(),
            )),
        }
    }
}

impl Queue {
    /// A new stream on the device that the thread has entered.
    pub fn create(driver: &'static Driver) -> Result<Self, Error> {
        // SAFETY: both drivers have this flag.
        let stream = returned(|it| unsafe { driver.create_stream(it, NON_BLOCKING) })?;
        Ok(Queue { driver, stream })
    }

    /// Whether work that is put on the stream is being recorded in a graph.
    pub fn is_capturing(self) -> Result<bool, Error> {
        // SAFETY: a `Queue` holds a live stream.
        Ok(returned(|it| unsafe { self.driver.capture_status(self.stream, it) })? != 0)
    }

    /// Fails if the stream is being captured. `action` is what that rules out. The driver would
    /// refuse it too, but would spoil the capture in doing so.
    pub fn forbid_capture(self, action: &str) -> Result<(), Error> {
        match self.is_capturing()? {
            false => Ok(()),
            true => Err(Error::Stream(format!(
                "it is being captured in a graph, so {action} before the capture begins or after it ends"
            ))),
        }
    }

    /// Waits until the device has run all the work on the stream.
    pub fn wait(self) -> Result<(), Error> {
        self.forbid_capture("wait for it")?;
        // SAFETY: a `Queue` holds a live stream.
        unsafe { self.driver.synchronize(self.stream) }
    }
}
