//! Runs Decant's real programs in the sandbox.
//!
//! A [`Scenario`] is the usual set-up in one call. For any other, make an [`Install`] and start
//! each [`Service`] from it.

mod chart;
mod collector;
mod fake_decider;
mod install;
mod proxy;
mod scenario;
mod service;

pub use chart::render;
pub use collector::{Collector, Span};
pub use fake_decider::{FakeDecider, Received};
pub use install::{INFRA, Install, in_guest_kubeconfig};
pub use proxy::Proxy;
pub use scenario::{Scenario, Setup};
pub use service::{Launch, Program, Service, as_released, released_dir};
