//! The decider's decisions, as a synchronous function of what it is told.
//!
//! Records, observations, policies and the time go into [`Core::apply`]. [`Core::reconcile`] returns
//! the records to store, the commands to send and when to call again. Nothing here reads a clock
//! or does I/O, so a ten-minute scenario runs in microseconds and replays exactly.
//!
//! `step` holds the life of one evacuation, `desire` turns records into commands, and `engine`
//! joins the two under one rule: a command is sent only once the record behind it is stored.

mod advice;
mod breaker;
mod budget;
mod clock;
pub mod command;
mod desire;
mod diagnose;
mod engine;
mod fleet;
mod id;
mod index;
mod ledger;
pub mod machine;
mod matching;
mod pacing;
pub mod plan;
pub mod policy;
pub mod record;
mod step;
#[cfg(test)]
mod tests;
pub mod view;

pub use self::{
    advice::Advice,
    diagnose::{Check, Finding},
    engine::{Control, Core, HostSummary, Input, OrderRefused, Output, Settings, Written},
    id::*,
};
