//! Decant's command line.

fn main() {}
