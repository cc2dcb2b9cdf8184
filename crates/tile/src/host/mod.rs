//! The host's side of a kernel: tensors, the plan, grids and the launch.

mod element;
mod plan;
mod product;
mod quantized;
mod tensor;
mod values;

pub use element::{Dtype, Element};
pub use plan::{Grid, GridArg, GridExpand, LdsArg, Plan, ViewArg};
pub use tensor::TensorView;
