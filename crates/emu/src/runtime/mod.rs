//! The emulator as CubeCL sees it: a runtime and its devices.

mod launch;
mod properties;
mod replay;
mod server;
mod storage;

use cubecl::{
    client::Client,
    ir::TargetProperties,
    zspace::{Shape, Strides},
};
use cubecl_common::device::{Device, DeviceId};
use cubecl_server::runtime::Runtime;
use wavetile::Arch;
use wavetile_server::{FIRST_DEVICE, Isa, has_plain_rows};

pub use self::server::EmulatorServer;
pub(crate) use self::{properties::matrix_features, replay::Replay};
use crate::emulator::{Settings, SharedLog};

/// Starts a device of its own.
pub(crate) fn start(settings: Settings, log: SharedLog) -> Client {
    wavetile_server::start(|id| EmulatorServer::new(id, settings, log))
}

/// The one device of an [`EmulatorRuntime`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct EmulatorDevice;

impl Device for EmulatorDevice {
    fn from_id(_: DeviceId) -> Self {
        EmulatorDevice
    }

    fn to_id(&self) -> DeviceId {
        FIRST_DEVICE
    }
}

/// The emulator for code that is generic over a CubeCL [`Runtime`]: gfx942 with `WAVE_SIZE`
/// lanes and [rocWMMA](crate::Emulator::with_rocwmma), and the checker off. Each thread, and so each test, has a device of its own.
#[derive(Clone, Copy, Debug)]
pub struct EmulatorRuntime<const WAVE_SIZE: usize>;

impl<const WAVE_SIZE: usize> Runtime for EmulatorRuntime<WAVE_SIZE> {
    type Server = EmulatorServer;
    type Device = EmulatorDevice;

    fn client(_: &EmulatorDevice) -> Client {
        use std::{cell::RefCell, collections::HashMap};
        thread_local!(static CLIENTS: RefCell<HashMap<usize, Client>> = RefCell::default());
        let settings = Settings {
            wave_size: WAVE_SIZE,
            checker: false,
            rocwmma: true,
            ..Settings::new(Arch::Gfx942)
        };
        let new = || start(settings, SharedLog::default());
        CLIENTS.with_borrow_mut(|clients| clients.entry(WAVE_SIZE).or_insert_with(new).clone())
    }

    fn can_read_tensor(shape: &Shape, strides: &Strides) -> bool {
        has_plain_rows(shape, strides)
    }

    fn target_properties() -> TargetProperties {
        Isa::from(Arch::Gfx942).target_properties()
    }

    fn enumerate_devices(_: u16) -> Vec<DeviceId> {
        vec![EmulatorDevice.to_id()]
    }
}
