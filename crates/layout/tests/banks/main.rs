//! Accumulator layouts, the bank model and the layout solver, on the host.

mod accumulators;
mod model;
mod reference;
mod solver;
