//! Runs Decant's real programs in the sandbox.
//!
//! A [`Scenario`] is the usual set-up in one call. For any other, make an [`Install`] and start
//! each [`Service`] from it.

mod chart;
mod collector;
mod install;
mod proxy;
mod puppet;
mod scenario;
mod service;

pub use chart::render;
pub use collector::{Collector, Span};
pub use install::{INFRA, Install, in_guest_kubeconfig};
pub use proxy::Proxy;
pub use puppet::{Heard, Puppet};
pub use scenario::{Scenario, Setup};
pub use service::{Launch, Program, Service};
