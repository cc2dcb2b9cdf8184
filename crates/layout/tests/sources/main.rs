//! The tables of instructions, against the formulas of independent sources.

mod deep_products;
mod lane_moves;
mod scaled_products;
mod transposing_reads;
