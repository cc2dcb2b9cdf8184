//! A chip as CubeCL's C++ generator knows it, and what a device with that chip answers when asked.

use cubecl::ir::{
    ComplexKind, ContiguousElements, DeviceIdentity, DeviceProperties, ElemType, FloatKind,
    HardwareProperties, MemoryDeviceProperties, MmaProperties, OpaqueType, TargetProperties, Type,
    VectorSize,
    amd::{AMDArchitecture, AmdWmma, GfxArch},
    features::{AtomicUsage, ComplexUsage, Features, MatmulFeatures, Plane, Tma, TypeUsage},
    types::matrix::MatrixLayout,
};
use cubecl_common::profile::TimingMethod;
use cubecl_cpp::{
    cuda::{
        self,
        arch::CudaArchitecture,
        mma::{CudaCmmaCompiler, manual::contiguous_elements_cuda},
    },
    hip::{
        self,
        mma::{
            HipCmmaCompiler,
            manual::{contiguous_elements_rdna3, contiguous_elements_rdna4},
        },
    },
    register_supported_types,
};
use wavetile_layout::{Arch, Family};

/// The instruction set of any chip of AMD's or NVIDIA's, whether or not wavetile's table has it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Isa {
    /// By its name, such as `gfx950`.
    Amd(GfxArch),
    /// By its compute capability, such as 90.
    Nvidia(u32),
}

/// The numbers that a driver reports for a device.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// Lanes in a wave.
    pub wave_size: u32,
    /// Bytes of LDS that one workgroup may use.
    pub lds: usize,
    /// Threads in a workgroup.
    pub threads: u32,
    /// Threads along each axis of a workgroup.
    pub workgroup: [u32; 3],
    /// Workgroups along each axis of a launch.
    pub grid: [u32; 3],
    /// CUs or SMs.
    pub compute_units: u32,
    /// Bytes of device memory.
    pub memory: u64,
    /// Bytes in one buffer.
    pub buffer: u64,
}

impl From<Arch> for Isa {
    fn from(arch: Arch) -> Self {
        let amd = || Isa::Amd(GfxArch::parse(arch.info().name));
        arch.compute_capability().map_or_else(amd, Isa::Nvidia)
    }
}

impl Isa {
    /// The compute capability of an NVIDIA chip. It is 0 for AMD's, which thus have none of the
    /// features that come with one.
    pub fn capability(&self) -> u32 {
        match *self {
            Isa::Amd(_) => 0,
            Isa::Nvidia(capability) => capability,
        }
    }

    /// The generation of an AMD chip's WMMA instructions, if it has any.
    pub fn wmma(&self) -> Option<AmdWmma> {
        match self {
            Isa::Amd(chip) => chip.wmma(),
            Isa::Nvidia(_) => None,
        }
    }

    /// The properties that both of CubeCL's back ends give a device with this chip.
    pub fn properties(
        &self,
        identity: DeviceIdentity,
        limits: Limits,
        matmul: MatmulFeatures,
    ) -> DeviceProperties {
        let is_amd = matches!(self, Isa::Amd(_));
        let hardware = HardwareProperties {
            load_width: 128,
            vector_register_count: None,
            plane_size_min: limits.wave_size,
            plane_size_max: limits.wave_size,
            max_bindings: 1024,
            max_shared_memory_size: limits.lds,
            max_cube_count: limits.grid.into(),
            max_units_per_cube: limits.threads,
            max_cube_dim: limits.workgroup.into(),
            num_streaming_multiprocessors: Some(limits.compute_units),
            num_tensor_cores: (self.capability() >= 80).then_some(4),
            min_tensor_cores_dim: (!matmul.cmma.is_empty()).then_some(if is_amd { 16 } else { 8 }),
            num_cpu_cores: None,
            last_level_cache_size: None,
            max_vector_size: VectorSize::MAX,
            cube_mma_reserved_shared_memory: 0,
        };
        let features = Features {
            plane: Plane::Ops | Plane::NonUniformControlFlow,
            memory_reinterpret: true,
            alignment: true,
            device_memory_scope: true,
            matmul,
            ..Features::default()
        };
        let alignment = if is_amd { 256 } else { 512 };
        let memory = MemoryDeviceProperties::new(limits.buffer, alignment);
        let memory = memory.with_max_memory(limits.memory);
        let mut properties =
            DeviceProperties::new(features, memory, hardware, TimingMethod::System, identity);
        register_supported_types(&mut properties);
        if self.capability() >= 70 {
            let usage = AtomicUsage::Add | AtomicUsage::LoadStore | AtomicUsage::Exchange;
            properties.register_atomic_type_usage(atomic(FloatKind::F64, 1), usage);
            properties.register_atomic_type_usage(atomic(FloatKind::F16, 1), AtomicUsage::Add);
            properties.features.plane.insert(Plane::Sync);
        }
        if self.capability() >= 80 {
            properties.register_type_usage(ElemType::Float(FloatKind::TF32), TypeUsage::Conversion);
        }
        properties
    }

    /// Adds the features that only the C++ back end has, all of them NVIDIA's.
    pub fn add_cpp_features(&self, properties: &mut DeviceProperties) {
        use FloatKind::{BF16, E2M1, E2M1x2, E2M3, E3M2, F16, F32, UE8M0};
        let capability = self.capability();
        let add = AtomicUsage::Add | AtomicUsage::LoadStore | AtomicUsage::Exchange;
        let stored = TypeUsage::Conversion | TypeUsage::Buffer;
        if capability >= 70 {
            for complex in [ComplexKind::C32, ComplexKind::C64].map(ElemType::Complex) {
                let usage = ComplexUsage::Core | ComplexUsage::Compare | ComplexUsage::Math;
                properties.register_type_usage(complex, stored);
                properties.register_complex_usage(complex, usage);
            }
            properties.register_atomic_type_usage(atomic(F16, 2), add);
            properties.register_opaque_type(OpaqueType::Barrier);
        }
        properties.features.copy_async = capability >= 80;
        if capability >= 90 {
            properties.features.tma.insert(Tma::Base);
            properties.features.cube_cluster = true;
            properties.register_opaque_type(OpaqueType::TensorMap);
            for half in [F16, BF16] {
                properties.register_atomic_type_usage(atomic(half, 2), add);
                properties.register_atomic_type_usage(atomic(half, 4), add | AtomicUsage::MinMax);
                properties.register_atomic_type_usage(atomic(half, 8), add | AtomicUsage::MinMax);
            }
            properties.register_atomic_type_usage(atomic(F32, 2), add);
            properties.register_atomic_type_usage(atomic(F32, 4), add);
        }
        if capability >= 100 {
            properties.features.tma |= Tma::Im2colWide | Tma::SwizzleAtomicity;
            properties.register_type_usage(ElemType::Float(E2M1), TypeUsage::Conversion);
            for narrow in [E2M1x2, E2M3, E3M2, UE8M0] {
                properties.register_type_usage(ElemType::Float(narrow), stored);
            }
        }
    }

    /// The matrix operations of CubeCL's own that the C++ back end generates.
    pub fn matrix_features(&self) -> MatmulFeatures {
        let mut features = MatmulFeatures::default();
        match self {
            Isa::Amd(chip) => {
                // CubeCL does not know CDNA 4, which has every shape that CDNA 3 has in rocWMMA.
                let family = match chip.name().parse().map(Arch::family) {
                    Ok(Family::Cdna4) => AMDArchitecture::GFX94,
                    _ => chip.family(),
                };
                let cmma = HipCmmaCompiler::RocWmma.supported_cmma_combinations(&family);
                features.cmma.extend(cmma);
                (features.mma).extend(hip::supported_mma_combinations(&family));
            }
            &Isa::Nvidia(version) => {
                let chip = CudaArchitecture {
                    version,
                    tensor_cores: true,
                };
                (features.cmma).extend(CudaCmmaCompiler::Cpp.supported_cmma_combinations(&chip));
                features.mma.extend(cuda::supported_mma_combinations(&chip));
                (features.scaled_mma).extend(cuda::supported_scaled_mma_combinations(&chip));
                let halves = [FloatKind::F16, FloatKind::BF16].map(ElemType::Float);
                if version >= 75 {
                    features.ldmatrix = halves.into();
                }
                if version >= 90 {
                    features.stmatrix = halves.into();
                }
            }
        }
        features
    }

    /// How many registers an `MmaDefinition` has, and how they form vectors.
    pub fn target_properties(&self) -> TargetProperties {
        let (copies, register_layout_acc, contiguous): (_, _, fn(&_, _, _) -> _) = match self {
            Isa::Nvidia(_) => (1, MatrixLayout::RowMajor, contiguous_elements_cuda),
            _ if self.wmma() == Some(AmdWmma::Rdna4) => {
                (1, MatrixLayout::ColMajor, contiguous_elements_rdna4)
            }
            _ => (2, MatrixLayout::ColMajor, contiguous_elements_rdna3),
        };
        TargetProperties {
            mma: MmaProperties {
                register_layout_acc,
                register_duplication_a: copies,
                register_duplication_b: copies,
                contiguous_elements: ContiguousElements::new(contiguous),
                ..MmaProperties::default()
            },
        }
    }
}

fn atomic(kind: FloatKind, vector_size: VectorSize) -> Type {
    Type::atomic(Type::new(ElemType::Float(kind)).with_vector_size(vector_size))
}
