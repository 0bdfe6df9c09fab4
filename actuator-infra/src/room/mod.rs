//! Whether another host can take a VM: kube-scheduler's default filters, on what has been seen.
//!
//! A [`Board`] is a private copy of the cluster on which VMs are placed one after another. That
//! says who can expect a host. Since the scheduler may choose differently, [`contention`] says
//! whether it is also safe to take a VM down while others are on their way.
//!
//! Left out: preemption, host ports, limits on attached volumes, and quotas. No I/O and no clock.

mod board;
pub mod contention;
mod demand;
mod peers;
mod pods;

pub use self::{board::Board, demand::Demand, pods::Pods};

#[cfg(test)]
mod tests;
