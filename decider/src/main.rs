//! Keeps the deadlines of evacuations and commands the actuators.

fn main() {}
