//! The host's side of a kernel: tensors, the plan, grids and the launch.

mod element;
mod memo;
mod plan;
mod product;
mod quantized;
mod reordered;
mod tensor;
mod tensor_scale;
mod values;

pub use element::{Dtype, Element};
pub use memo::{Memo, Memoized};
pub use plan::{
    Assume, Grid, GridArg, GridExpand, LdsArg, Origins, OriginsExpand, Plan, QuantizedArg,
    ScalesArg, TensorMapArgument, ViewArg,
};
pub use quantized::QuantizedTensor;
pub use tensor::TensorView;
pub use tensor_scale::{TensorDivisor, TensorMultiplier, TensorScale};
