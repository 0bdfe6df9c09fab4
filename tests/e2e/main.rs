//! Every test that needs an API server. They are one binary so that they can share clusters.

mod certificates;
mod cli;
mod deploy;
mod discover;
mod drain;
mod election;
mod faults;
mod identities;
mod sandbox;
mod stored;
mod watches;
