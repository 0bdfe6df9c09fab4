//! `make bench`. Each benchmark measures Decant beside a baseline in the same run, and adds rows to
//! one table. A missed target shows in the table; only a wrong outcome is an error.

mod drain;
mod events;
mod failover;
mod flood;
mod guests;
mod pdb;
mod queue;
mod restarts;
mod roll;
mod scale;
mod surge;

use std::{fmt, time::Duration};

use anyhow::Result;

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
pub enum Benchmark {
    /// Nodes of 110 and of 1,100 pods, beside `kubectl drain` and bare evictions
    Drain,
    /// A pod that its PDB blocks and then frees, beside `kubectl drain`
    Pdb,
    /// The guest actuator's memory and idle load, for one guest and for many
    Guests,
    /// A full guest's ready replicas while two Machines are replaced, with and without `replaceFirst`
    Surge,
    /// A change of leader
    Failover,
    /// Forty migratable VMs on one host
    Queue,
    /// Two hundred migratable VMs through failures and an outage, beside the last release
    Restarts,
    /// A maintenance of twenty hosts, beside a script of `kubectl drain`
    Roll,
    /// One event in the core, in a small fleet and in a large one
    Events,
    /// A thousand tenants: latency, evacuations, failover, memory and idle load
    Scale,
    /// One large guest: its plan, its evacuation, its 5,000 stray cordons, and another guest meanwhile
    Large,
    /// A guest's messages of empty entries
    Flood,
}

impl Benchmark {
    pub async fn run(self) -> Result<Vec<Row>> {
        match self {
            Self::Drain => drain::run().await,
            Self::Pdb => pdb::run().await,
            Self::Guests => guests::run().await,
            Self::Surge => surge::run().await,
            Self::Failover => failover::run().await,
            Self::Queue => queue::run().await,
            Self::Restarts => restarts::run().await,
            Self::Roll => roll::run().await,
            Self::Events => events::run(),
            Self::Scale => scale::run().await,
            Self::Large => scale::large::run().await,
            Self::Flood => flood::run().await,
        }
    }
}

pub struct Row {
    pub work: String,
    pub measured: String,
    pub target: String,
    pub met: bool,
}

impl Row {
    pub fn new(
        work: impl Into<String>,
        measured: impl Into<String>,
        target: impl Into<String>,
        met: bool,
    ) -> Self {
        Self {
            work: work.into(),
            measured: measured.into(),
            target: target.into(),
            met,
        }
    }
}

/// The start of the Markdown table that rows are lines of.
pub const HEADING: &str = "| Work | Measured | Target | Met |\n|---|---|---|---|";

impl fmt::Display for Row {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let (work, measured, target) = (&self.work, &self.measured, &self.target);
        let met = if self.met { "yes" } else { "NO" };
        write!(f, "| {work} | {measured} | {target} | {met} |")
    }
}

/// The sample below which `share` (0 to 1) of the samples lie: 0.5 is the median.
fn percentile(samples: &[Duration], share: f64) -> Duration {
    let mut sorted = samples.to_vec();
    sorted.sort();
    sorted[((sorted.len() - 1) as f64 * share).round() as usize]
}
