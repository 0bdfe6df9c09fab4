//! Every test that needs an API server. They are one binary so that they can share clusters.

mod cli;
mod deploy;
mod discover;
mod drain;
mod election;
mod sandbox;
mod watches;
