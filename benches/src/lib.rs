//! Benchmarks of wavetile beside its peers.
