//! Every test that needs an API server. They are one binary so that they can share clusters.

mod election;
mod sandbox;
mod watches;
