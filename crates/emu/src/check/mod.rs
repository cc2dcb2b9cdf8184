//! Shadow memory: who touched which bytes, and when.

mod asynchronous;
mod global;
mod granules;
mod lds;
mod owners;
mod pages;

pub(crate) use asynchronous::{AsyncShadow, Reading, Unfinished};
pub(crate) use global::{Clock, History, Recorder};
pub(crate) use lds::{LdsFault, LdsShadow};
pub(crate) use owners::{Claimer, Owners};
