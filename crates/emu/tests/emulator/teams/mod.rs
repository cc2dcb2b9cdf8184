//! Producer and consumer teams, LDS barriers, tensor copies and clusters. Only `emu:sm_90` has them.

mod boxes;
mod hazards;
mod order;
mod pages;
mod products;
mod ring;
mod tamper;
