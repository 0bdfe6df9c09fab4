//! The decider's decisions, as a synchronous function of what it is told.
//!
//! Records, observations, policies and the time go into [`Core::apply`]. [`Core::reconcile`] returns
//! the records to store, the commands to send and when to call again. Nothing here reads a clock
//! or does I/O, so a ten-minute scenario runs in microseconds and replays exactly.
//!
//! | Module | Job |
//! |---|---|
//! | `model` | What is known of the clusters, indexed |
//! | `evacuation` | The life of one evacuation: its phases, and the gates that can hold it back |
//! | `maintenance` | Which hosts are emptied when |
//! | `cleanup` | Undoing what no record asks for |
//! | `engine` | What to decide again, and when; no command is sent before its record is stored |
//! | `report` | Advice, diagnosis and dry runs, on a snapshot |

mod cleanup;
mod clock;
pub mod command;
mod engine;
mod evacuation;
mod index;
pub mod maintenance;
mod model;
mod report;
#[cfg(test)]
mod tests;

pub use self::{
    engine::{Control, Core, Input, Output, Settings, Written},
    evacuation::{
        orders::OrderRefused,
        outlook::{Gate, Outlook},
        record,
    },
    model::{id::*, machine, policy, view},
    report::{
        advice::Advice,
        diagnose::{Check, Finding},
        inventory::HostSummary,
        pace::Pace,
        plan, roll,
    },
};
