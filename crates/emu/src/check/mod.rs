//! Shadow memory, which records who accessed which bytes, and when.

mod asynchronous;
mod global;
mod granules;
mod lds;
mod nibbles;
mod order;
mod owners;
mod pages;
mod team_lds;

pub(crate) use asynchronous::{AsyncShadow, Reading, Unfinished};
pub(crate) use global::{Clock, History, Recorder};
pub(crate) use lds::{LdsFault, LdsShadow};
pub(crate) use nibbles::Part;
pub(crate) use order::{Event, Knowledge, Order};
pub(crate) use owners::{Claimer, Owners};
pub(crate) use team_lds::{Conflict, TeamShadow, Visit};
