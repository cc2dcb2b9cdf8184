//! Times the ready kernels and checks their results. `wavetile bench` runs the [`jobs`], and the
//! repository's other benchmarks share the method and the inputs.

pub mod attention;
mod conversions;
mod copy;
mod job;
mod list;
pub mod noise;
mod products;
pub mod routing;
pub mod spot;
pub mod timing;
mod work;

pub use job::{Figures, Job, is_refusal};
pub use list::{Size, jobs};
