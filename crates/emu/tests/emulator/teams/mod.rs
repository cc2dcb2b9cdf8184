//! Teams, barriers in LDS, tensor copies and clusters, which only `emu:sm_90` has.

mod boxes;
mod hazards;
mod order;
mod pages;
mod products;
mod ring;
mod tamper;
