//! What the core knows of the clusters and their policies. Nothing here knows of evacuations.

mod eviction;
pub mod fleet;
pub mod guest;
mod host;
pub mod id;
pub mod machine;
pub mod matching;
pub mod policy;
pub mod view;
