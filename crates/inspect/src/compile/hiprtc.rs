//! Compiles HIP source with hipRTC, as `wavetile-attach` and CubeCL's C++ back end do on a GPU.

use std::sync::OnceLock;

use wavetile::Arch;
use wavetile_attach::{Api, compile::Rtc};

use super::{Source, rocm};
use crate::Error;

pub(super) struct HipRtc(&'static Rtc);

impl HipRtc {
    pub fn find(arch: Arch) -> Result<Self, Error> {
        static LOADED: OnceLock<Result<Rtc, wavetile_attach::Error>> = OnceLock::new();
        let folder = rocm::file(&["lib"], "libhiprtc.so")?.with_file_name("");
        let loaded = LOADED.get_or_init(|| Rtc::load(Api::Hip, &[folder]));
        let rtc = loaded.as_ref().map_err(|error| failed(error.clone()))?;
        match rtc.check(arch.info().name) {
            Ok(()) => Ok(HipRtc(rtc)),
            Err(_) => Err(Error::MissingTool(format!("a hipRTC that knows {arch}"))),
        }
    }

    pub fn compile(&self, source: &Source) -> Result<Vec<u8>, Error> {
        let (target, wave_size) = (source.needs.arch.info().name, source.needs.wave_size);
        (self.0.compile(&source.text, target, wave_size)).map_err(failed)
    }
}

fn failed(error: wavetile_attach::Error) -> Error {
    Error::Compiler {
        program: "hipRTC".to_owned(),
        log: match error {
            wavetile_attach::Error::Compiler { log, .. } => log,
            other => other.to_string(),
        },
    }
}
