//! The properties of an emulated device. They are those that CubeCL 0.11 reports on the real chip,
//! with its default LLVM back end.
//!
//! They include features that the emulator cannot run, so that a kernel chooses the same path as on
//! the real chip. Hopper also has the tensor copies of the C++ back end.

use cubecl::ir::{
    DeviceIdentity, DeviceProperties, ElemType, FloatKind,
    features::{MatmulFeatures, MmaConfig, Tma},
};
use wavetile::target::EMULATOR_FINGERPRINT;
use wavetile_server::{Isa, Limits};

use crate::{emulator::Settings, program::MAX_THREADS};

/// No buffer is larger, whatever the chip allows, since it has to fit the host.
const MAX_BUFFER_BYTES: u64 = 16 << 30;

pub(super) fn properties(settings: Settings) -> DeviceProperties {
    let info = settings.arch.info();
    let identity = DeviceIdentity {
        name: format!("emu:{}", info.name),
        fingerprint: format!("{EMULATOR_FINGERPRINT}{}", info.name),
        physical: None,
    };
    let memory = (info.typical_gibibytes as u64) << 30;
    let limits = Limits {
        wave_size: u32::try_from(settings.wave_size).unwrap_or(u32::MAX),
        lds: info.lds_per_workgroup,
        threads: MAX_THREADS as u32,
        workgroup: [1024, 1024, if settings.arch.is_amd() { 1024 } else { 64 }],
        grid: [i32::MAX as u32, 65535, 65535],
        compute_units: (settings.compute_units).unwrap_or(info.typical_compute_units as u32),
        memory,
        buffer: MAX_BUFFER_BYTES.min(memory / 4),
    };
    let isa = Isa::from(settings.arch);
    let mut properties = isa.properties(identity, limits, matrix_features(settings));
    if settings.has_tensor_copies() {
        properties.features.tma.insert(Tma::Base);
        properties.features.cube_cluster = true;
    }
    properties
}

/// The tables of CubeCL's C++ back end, without what its LLVM back end does not lower.
pub(crate) fn matrix_features(settings: Settings) -> MatmulFeatures {
    let isa = Isa::from(settings.arch);
    let mut features = isa.matrix_features();
    if settings.arch.is_amd() {
        let [f16, bf16, f32] =
            [FloatKind::F16, FloatKind::BF16, FloatKind::F32].map(ElemType::Float);
        let is_lowered = |it: &MmaConfig| {
            isa.wmma().is_some()
                && [f16, bf16].contains(&it.a_type)
                && it.b_type == it.a_type
                && [it.a_type, f32].contains(&it.cd_type)
        };
        (features.cmma).retain(|it| settings.rocwmma || is_lowered(it));
    } else {
        features.cmma.retain(|it| it.a_type.is_float());
        (features.mma).retain(|it| !it.a_type.is_float() || it.a_type.size_bits() >= 16);
        features.scaled_mma.clear();
    }
    // CubeCL counts the registers of an `MmaDefinition` for 32 lanes.
    features.mma.retain(|_| settings.wave_size == 32);
    features
}
