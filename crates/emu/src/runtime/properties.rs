//! What an emulated device answers when asked.

use cubecl::ir::{
    AddressType, DeviceIdentity, DeviceProperties, ElemType, FloatKind, HardwareProperties,
    IntKind, MemoryDeviceProperties, Type, UIntKind, VectorSize,
    features::{AtomicUsage, Features, MmaConfig, Plane, TypeUsage},
};
use cubecl_common::profile::TimingMethod;
use wavetile::{Arch, target::EMULATOR_FINGERPRINT};

use crate::{emulator::Settings, program::MAX_THREADS};

/// Allocations start at multiples of this, as on a GPU.
pub(super) const ALIGNMENT: usize = 256;

/// The largest buffer. Each one is filled with junk, so it really takes the host's memory.
pub(super) const MAX_BUFFER_BYTES: u64 = 16 << 30;

pub(super) fn properties(settings: Settings) -> DeviceProperties {
    let (info, is_amd) = (settings.arch.info(), settings.arch.is_amd());
    let wave_size = u32::try_from(settings.wave_size).unwrap_or(u32::MAX);
    let hardware = HardwareProperties {
        load_width: 128,
        vector_register_count: None,
        plane_size_min: wave_size,
        plane_size_max: wave_size,
        max_bindings: 1024,
        max_shared_memory_size: info.lds_per_workgroup,
        max_cube_count: (i32::MAX as u32, 65535, 65535),
        max_units_per_cube: MAX_THREADS as u32,
        max_cube_dim: (1024, 1024, if is_amd { 1024 } else { 64 }),
        num_streaming_multiprocessors: None,
        num_tensor_cores: None,
        min_tensor_cores_dim: None,
        num_cpu_cores: None,
        last_level_cache_size: None,
        max_vector_size: VectorSize::MAX,
        cube_mma_reserved_shared_memory: 0,
    };
    let features = Features {
        plane: Plane::Ops | Plane::Sync | Plane::NonUniformControlFlow,
        memory_reinterpret: true,
        alignment: true,
        device_memory_scope: true,
        ..Features::default()
    };
    let identity = DeviceIdentity {
        name: format!("emu:{}", info.name),
        fingerprint: format!("{EMULATOR_FINGERPRINT}{}", info.name),
        physical: None,
    };
    let memory = MemoryDeviceProperties::new(MAX_BUFFER_BYTES, ALIGNMENT as u64);
    let mut properties =
        DeviceProperties::new(features, memory, hardware, TimingMethod::System, identity);
    register_types(&mut properties);
    register_matrices(&mut properties, settings);
    properties
}

/// CubeCL has no matrices on gfx1250, and takes an emulator's `MmaDefinition` for a wave32 one.
fn register_matrices(properties: &mut DeviceProperties, settings: Settings) {
    if settings.arch == Arch::Gfx1250 {
        return;
    }
    for a_type in [FloatKind::F16, FloatKind::BF16].map(ElemType::Float) {
        let cd_type = ElemType::Float(FloatKind::F32);
        let config = MmaConfig {
            a_type,
            b_type: a_type,
            cd_type,
            m: 16,
            n: 16,
            k: 16,
        };
        let matmul = &mut properties.features.matmul;
        matmul
            .cmma
            .extend((settings.wave_size >= 32).then_some(config));
        matmul
            .mma
            .extend((settings.wave_size == 32).then_some(config));
    }
}

fn register_types(properties: &mut DeviceProperties) {
    use FloatKind::{BF16, E4M3, E5M2, F16, F32, F64, Flex32, UE8M0};
    properties.register_address_type(AddressType::U32);
    properties.register_address_type(AddressType::U64);
    let unsigned = [UIntKind::U8, UIntKind::U16, UIntKind::U32, UIntKind::U64].map(ElemType::UInt);
    let signed = [IntKind::I8, IntKind::I16, IntKind::I32, IntKind::I64].map(ElemType::Int);
    let floats = [F16, BF16, F32, F64].map(ElemType::Float);
    for ty in [unsigned, signed, floats].concat() {
        properties.register_type_usage(ty, TypeUsage::all());
        if ty.size() >= 4 {
            properties.register_atomic_type_usage(Type::atomic(ty), AtomicUsage::all());
        }
    }
    for ty in [ElemType::Index, ElemType::Bool, ElemType::Float(Flex32)] {
        properties.register_type_usage(ty, TypeUsage::all());
    }
    for ty in [E4M3, E5M2, UE8M0].map(ElemType::Float) {
        properties.register_type_usage(ty, TypeUsage::Conversion | TypeUsage::Buffer);
    }
}
