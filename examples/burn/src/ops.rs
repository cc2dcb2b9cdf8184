//! Two wavetile kernels as operations on Burn's tensors. This is the file to copy into your crate.

use burn::{
    backend::{Backend, Dispatch, TensorMetadata, backend_extension, tensor::FloatTensor},
    tensor::{Shape, Tensor},
};
use burn_cubecl::{CubeBackend, ops::numeric::empty_device_dtype, tensor::CubeTensor};
use cubecl::{prelude::*, std::tensor::TensorHandle};
use wavetile::{Distribution, EpilogueSpec, Error, Grid, Output, Plan, TensorView, View, launch};
use wavetile_kernels::Gemm;

/// `silu(gate) * up`. The result takes the memory of `gate` if no other tensor shares it.
pub fn swiglu(gate: Tensor<2>, up: Tensor<2>) -> Tensor<2> {
    assert_eq!(gate.dims(), up.dims(), "`gate` and `up` differ in shape");
    Tensor::from_dispatch(Dispatch::swiglu(gate.into_dispatch(), up.into_dispatch()))
}

/// The product of `a` and `b`, in the type of `a`.
pub fn gemm(a: Tensor<2>, b: Tensor<2>) -> Tensor<2> {
    Tensor::from_dispatch(Dispatch::gemm(a.into_dispatch(), b.into_dispatch()))
}

// Fusion queues an operation and runs it later, so it needs each result's type and shape beforehand.
#[backend_extension(Cube, Fusion)]
trait WavetileOps: Backend {
    #[fusion(dtype = gate, shape = gate)]
    fn swiglu(gate: FloatTensor<Self>, up: FloatTensor<Self>) -> FloatTensor<Self>;

    #[fusion(dtype = a, shape = Shape::new([a[0], b[1]]))]
    fn gemm(a: FloatTensor<Self>, b: FloatTensor<Self>) -> FloatTensor<Self>;
}

// These methods cannot return an error. Fusion catches a panic, and reports it when the result is read.
impl WavetileOps for CubeBackend {
    fn swiglu(gate: CubeTensor, up: CubeTensor) -> CubeTensor {
        // Check ownership before making a view, because a view counts as one more owner of the memory.
        let result = match gate.can_mut() && gate.is_nonoverlapping() {
            true => gate.clone(),
            false => empty_like(&gate, gate.shape()),
        };
        launch_swiglu(&gate, &up, &result).unwrap_or_else(|error| panic!("swiglu: {error}"));
        result
    }

    fn gemm(a: CubeTensor, b: CubeTensor) -> CubeTensor {
        let result = empty_like(&a, Shape::new([a.shape()[0], b.shape()[1]]));
        launch_gemm(&a, &b, &result).unwrap_or_else(|error| panic!("gemm: {error}"));
        result
    }
}

/// The same memory, with Burn's type, offset and strides.
fn view(tensor: &CubeTensor) -> Result<TensorView, Error> {
    TensorView::try_from(&TensorHandle::from(tensor.clone()))
}

/// A new tensor with the device and the type of `other`.
fn empty_like(other: &CubeTensor, shape: Shape) -> CubeTensor {
    let (client, device) = (other.client.clone(), other.device.clone());
    empty_device_dtype(client, device, shape, other.dtype)
}

#[cube(launch, address_type = "dynamic")]
fn swiglu_tiles(
    gate: &View,
    up: &View,
    output: &mut View,
    grid: &Grid,
    #[comptime] held: Distribution,
) {
    let origin = grid.origin();
    let gate = gate.window(held, &origin).load();
    let up = up.window(held, &origin).load();
    let product = gate.zip(&up, |g, u| g / (1.0 + (-g).exp()) * u);
    output.window(held, &origin).store(&product);
}

fn launch_swiglu(gate: &CubeTensor, up: &CubeTensor, result: &CubeTensor) -> Result<(), Error> {
    let mut plan = Plan::new(&gate.client, [16, 128], 4)?;
    let (gate, up, result) = (view(gate)?, view(up)?, view(result)?);
    let (grid, held) = (plan.grid(gate.matrix_lengths())?, plan.raked(8)?);
    let (gate, up) = (plan.elementwise_input(&gate)?, plan.input(&up)?);
    let output = plan.output(&result)?;
    launch!(plan, swiglu_tiles(gate, up, output, grid, held))
}

fn launch_gemm(a: &CubeTensor, b: &CubeTensor, result: &CubeTensor) -> Result<(), Error> {
    let epilogue = EpilogueSpec::new(Output::new(&view(result)?));
    Gemm::new(&view(a)?, &view(b)?).launch(&a.client, &epilogue)
}
