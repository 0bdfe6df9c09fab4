//! Between `decant.v1` messages and the core's types.

pub mod commands;
pub mod inbound;
pub mod maintenance;
pub mod outbound;
