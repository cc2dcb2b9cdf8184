//! Compares the operations with the host, and shows that they copy nothing.

use std::thread;

use anyhow::{Result, anyhow, ensure};
use burn::{
    backend::Cube,
    tensor::{DType, Device, Tensor, TensorData, activation::relu, s},
};
use burn_cubecl::{CubeBackend, tensor::CubeTensor};
use cubecl::launched::LaunchedKernels;

use crate::{
    ops::{gemm, swiglu},
    reference::{self, Matrix, map_rows, random},
};

type Check = fn(&Device) -> Result<()>;

pub const ALL: [(&str, Check); 7] = [
    ("own kernel on pitched rows, no copy", pitched),
    ("own kernel in place, in the input's memory", in_place),
    ("own kernel on two slices, no copy", slices),
    ("Burn's copy of an unaligned slice is seen", copied_slice),
    ("Gemm on transposed weights, no copy", transposed),
    ("Burn, own kernel, Gemm, then Burn again", chain),
    ("Gemm on another thread's stream", other_thread),
];

const M: usize = 70;
const N: usize = 90;
/// Rows of this length are not a multiple of the device's alignment, so Burn pads them.
const K: usize = 100;

fn pitched(device: &Device) -> Result<()> {
    let (g, u) = (random([M, K], 1), random([M, K], 2));
    let [gate, up] = [&g, &u].map(|it| upload(it, DType::BF16, device));
    let pitch = resolve(&gate)?.meta.strides()[0];
    ensure!(pitch > K, "the rows are not padded");
    let result = launching(1, device, || swiglu(gate.clone(), up))?;
    compare(result, &reference::swiglu(&g, &u))?;
    // We kept `gate`, so the kernel must not have written over it.
    compare(gate, &g)
}

fn in_place(device: &Device) -> Result<()> {
    let (g, u) = (random([M, K], 3), random([M, K], 4));
    let [gate, up] = [&g, &u].map(|it| upload(it, DType::F16, device));
    let memory = |tensor: &Tensor<2>| resolve(tensor).map(|it| it.handle.binding().memory.id());
    let before = memory(&gate)?;
    let result = launching(1, device, || swiglu(gate, up))?;
    compare(result.clone(), &reference::swiglu(&g, &u))?;
    ensure!(memory(&result)? == before, "the result is in other memory");
    Ok(())
}

fn slices(device: &Device) -> Result<()> {
    // Each half of a row is 512 bytes, so Burn's slices are views.
    halves(256, 1, device)
}

fn copied_slice(device: &Device) -> Result<()> {
    // Burn copies these slices with a kernel of its own. This shows that the kernel count detects a
    // copy.
    halves(K, 2, device)
}

fn halves(half: usize, kernels: usize, device: &Device) -> Result<()> {
    let values = random([M, 2 * half], 5);
    let both = upload(&values, DType::BF16, device);
    let result = launching(kernels, device, || {
        let gate = both.clone().slice(s![.., ..half]);
        swiglu(gate, both.slice(s![.., half..]))
    })?;
    let g = map_rows(&values, |row| row[..half].to_vec());
    let u = map_rows(&values, |row| row[half..].to_vec());
    compare(result, &reference::swiglu(&g, &u))
}

fn transposed(device: &Device) -> Result<()> {
    let (x, w) = (random([M, K], 6), random([N, K], 7));
    let [input, weights] = [&x, &w].map(|it| upload(it, DType::BF16, device));
    let result = launching(1, device, || gemm(input, weights.transpose()))?;
    compare(result, &reference::linear(&x, &w))
}

fn chain(device: &Device) -> Result<()> {
    let (g, u, w) = (random([M, K], 8), random([M, K], 9), random([N, K], 10));
    let [gate, up, weights] = [&g, &u, &w].map(|it| upload(it, DType::F32, device));
    let hidden = swiglu(gate * 0.5 + 1.0, up);
    let result = relu(gemm(hidden, weights.transpose()) - 1.0).sum_dim(1);

    let g = map_rows(&g, |row| row.iter().map(|g| g * 0.5 + 1.0).collect());
    let y = reference::linear(&reference::swiglu(&g, &u), &w);
    let total = |row: &[f64]| vec![row.iter().map(|y| (y - 1.0).max(0.0)).sum()];
    compare(result, &map_rows(&y, total))
}

fn other_thread(device: &Device) -> Result<()> {
    let (x, w) = (random([M, K], 11), random([N, K], 12));
    let [input, weights] = [&x, &w].map(|it| upload(it, DType::BF16, device));
    // Burn's negations are queued on this thread's stream, and the product on the other's.
    let input = -input;
    let product = thread::spawn(|| gemm(input, weights.transpose())).join();
    let product = product.map_err(|_| anyhow!("the thread panicked"))?;
    compare(-product, &reference::linear(&x, &w))
}

fn upload(values: &Matrix, dtype: DType, device: &Device) -> Tensor<2> {
    let data = TensorData::new(values.concat(), [values.len(), values[0].len()]);
    Tensor::from_data(data, (device, dtype))
}

/// The buffer and the strides behind a tensor.
fn resolve(tensor: &Tensor<2>) -> Result<CubeTensor> {
    let queued = tensor.clone().try_into_primitive::<Cube>();
    let queued = queued.map_err(|error| anyhow!("{error:?}"))?;
    let fusion = queued.client.clone();
    Ok(fusion.resolve_tensor_float::<CubeBackend>(queued))
}

/// Runs `work`, which must launch this many different kernels. Burn copies a tensor with a kernel,
/// so if only ours ran, nothing was copied.
fn launching(
    kernels: usize,
    device: &Device,
    work: impl FnOnce() -> Tensor<2>,
) -> Result<Tensor<2>> {
    device.sync()?;
    let launched = LaunchedKernels::new();
    let result = work();
    device.sync()?;
    let found = launched.finish().len();
    ensure!(found == kernels, "{found} kernels ran, and not {kernels}");
    Ok(result)
}

/// Allows half a step of the tensor's type, and a little for arithmetic in f32.
fn compare(tensor: Tensor<2>, expected: &Matrix) -> Result<()> {
    let (shape, expected_shape) = (tensor.dims(), [expected.len(), expected[0].len()]);
    ensure!(shape == expected_shape, "the shape is {shape:?}");
    let rounding = match tensor.dtype() {
        DType::BF16 => 1.0 / 256.0,
        DType::F16 => 1.0 / 2048.0,
        _ => 0.0,
    };
    let found = tensor.try_into_data()?.try_into_vec_as::<f64>()?;
    for (index, (found, expected)) in found.into_iter().zip(expected.concat()).enumerate() {
        let bound = (rounding + 1e-5) * expected.abs() + 1e-5;
        let is_close = (found - expected).abs() <= bound;
        ensure!(is_close, "element {index} is {found}, and not {expected}");
    }
    Ok(())
}
