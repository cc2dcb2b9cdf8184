//! The host's side of a kernel: tensors, the plan, grids and the launch.

mod element;
mod memo;
mod plan;
mod product;
mod quantized;
mod tensor;
mod values;

pub use element::{Dtype, Element};
pub use memo::{Memo, Memoized};
pub use plan::{
    Assume, Grid, GridArg, GridExpand, LdsArg, Origins, OriginsExpand, Plan, QuantizedArg,
    TensorMapArgument, ViewArg,
};
pub use quantized::QuantizedTensor;
pub use tensor::TensorView;
