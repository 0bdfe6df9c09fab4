//! Migrates and restarts KubeVirt VMs at the decider's command.

fn main() {}
