//! The systems that own VMs and can replace them. The core sees only their Machines.

pub mod capk;
