//! Layouts of tiles in LDS.

mod layout;
mod swizzle;

pub use layout::LdsLayout;
pub use swizzle::Swizzle;
