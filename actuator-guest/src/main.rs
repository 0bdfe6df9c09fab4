//! Cordons, drains and uncordons guest nodes at the decider's command.

fn main() {}
