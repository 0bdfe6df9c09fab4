//! Decant's sandbox, end-to-end scenarios, demo and benchmarks.
