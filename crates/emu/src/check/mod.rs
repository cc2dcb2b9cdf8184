//! Shadow memory: who touched which bytes, and when.

mod global;
mod granules;
mod lds;

pub(crate) use global::{Claimer, Owners};
pub(crate) use lds::{LdsFault, LdsShadow};
