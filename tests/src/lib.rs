//! Decant's sandbox: real Kubernetes control planes on loopback, stand-ins for the kubelet and for
//! KubeVirt, and a harness that runs Decant's own programs against them.
//!
//! Wrap each test in [`run`]. Objects are plain JSON, so that the stand-ins share no type, and no
//! mistake, with the product.

pub mod bench;
pub mod capk;
pub mod cluster;
pub mod demo;
pub mod guest;
pub mod harness;
pub mod kubevirt;
pub mod nodes;
pub mod process;
mod runner;
pub mod tools;
pub mod upgrade;
mod upstream;

pub use cluster::{Cluster, Object, kind};
pub use guest::Guest;
pub use harness::Scenario;
pub use runner::{block_on, eventually, log_dir, patience, repository, run, secs, stays};

fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}
