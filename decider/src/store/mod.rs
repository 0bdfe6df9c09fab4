//! What the decider keeps in Kubernetes: Evacuations, maintenances, policies, and what operators have said of
//! infra clusters.

pub mod controls;
pub mod coverage;
pub mod crd;
pub mod evacuations;
mod finished;
mod later;
pub mod maintenances;
pub mod object;
pub mod policies;
#[cfg(test)]
mod tests;
