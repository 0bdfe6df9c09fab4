//! The checks that an actuator makes before it touches a VM, a node or a host. No I/O and no clock.
//!
//! The actuators, the dry run and the simulation all call this code, so a guard that is lost here
//! is lost in the simulation too, whose checker then sees the harm.

mod cause;
pub mod fault;
pub mod host;
pub mod node;
pub mod vm;

pub use cause::{BlockerCause, LossCause};
