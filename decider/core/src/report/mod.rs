//! What people are told. All of it only reads, so it runs on a snapshot, off the deciding task.

pub mod advice;
pub mod diagnose;
mod dry_run;
mod failing;
pub mod inventory;
mod outlook;
pub mod pace;
pub mod plan;
pub mod roll;
