//! The core's front door: inputs, and settling them into writes and commands.
//!
//! An input only marks what it touches. Settling decides those things again, and nothing else.

mod input;
mod orders;
mod query;
mod settle;
mod store;

use std::{
    cell::RefCell,
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};

pub use self::{input::Input, orders::OrderRefused, query::HostSummary, store::Written};
use crate::{
    EvacuationId, GuestId, InfraName, VmId,
    breaker::Breaker,
    clock::after,
    command::{Commands, Dispatch},
    fleet::Fleet,
    index::Timers,
    ledger::Ledger,
    machine::MachineId,
    pacing::Pacing,
    policy::{Policy, Rules},
    record::{Order, Record},
};

/// The decider's flags.
#[derive(Clone, Debug)]
pub struct Settings {
    /// The infra cluster whose VMs reach the guests of their own namespace without a grant.
    pub home_infra: InfraName,
    /// How long an absent agent is waited for before going on without it.
    pub agent_grace: SignedDuration,
    pub retention: SignedDuration,
    pub retention_count: usize,
    pub breaker_failures: usize,
    pub breaker_namespaces: usize,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            home_infra: "infra".into(),
            // Agents retry every few seconds, so this covers a restart of their pod.
            agent_grace: SignedDuration::from_secs(30),
            retention: SignedDuration::from_hours(7 * 24),
            retention_count: 2000,
            breaker_failures: 10,
            breaker_namespaces: 3,
        }
    }
}

/// What operators have said of an infra cluster. It is stored.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Control {
    /// Present while it is paused.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pause: Option<Order>,
    /// The latest resume. Migrations that failed before it no longer count.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub resume: Option<Order>,
}

/// What settling asks of the world.
#[derive(Debug, Default)]
pub struct Output {
    /// To be stored by compare-and-swap. Each must be answered with [`Input::Written`].
    pub writes: Vec<Record>,
    /// Finished records to delete from the store. The core has forgotten them.
    pub expired: Vec<EvacuationId>,
    pub dispatches: Vec<Dispatch>,
    /// Records whose stored version has changed, each with the version before.
    pub stored: Vec<(Option<Record>, Record)>,
    /// When to settle again if nothing happens.
    pub wake: Option<Timestamp>,
}

/// The state of one term of leadership.
#[derive(Clone, Debug)]
pub struct Core {
    pub(crate) settings: Settings,
    epoch: u64,
    /// The highest epoch in any record.
    latest_epoch: u64,
    pub(crate) fleet: Fleet,
    pub(crate) ledger: Ledger,
    pub(crate) commands: Commands,
    pub(crate) policies: Vec<Policy>,
    rules: RefCell<BTreeMap<GuestId, Arc<Rules>>>,
    infras: BTreeMap<InfraName, InfraState>,
    dirty: Dirty,
    timers: Timers<Subject>,
    stored: Vec<(Option<Record>, Record)>,
}

#[derive(Clone, Debug, Default)]
struct InfraState {
    control: Control,
    pacing: Pacing,
    breaker: Breaker,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Subject {
    Vm(VmId),
    Guest(GuestId),
    Machines,
}

/// What must be decided again.
#[derive(Clone, Debug, Default)]
struct Dirty {
    vms: BTreeSet<VmId>,
    /// Guests whose census has changed, which concerns all their fallbacks.
    censuses: BTreeSet<GuestId>,
    /// Guests whose nodes may need other commands.
    nodes: BTreeSet<GuestId>,
    machines: BTreeSet<MachineId>,
    /// Infra clusters in which a migration slot may be to give.
    lines: BTreeSet<InfraName>,
    drafts: BTreeSet<EvacuationId>,
}

impl Core {
    /// Starts a term with all that is stored. Policies and controls must be applied before the
    /// first settling.
    pub fn new(settings: Settings, epoch: u64, records: Vec<Record>, now: Timestamp) -> Self {
        let mut core = Self {
            settings,
            epoch,
            latest_epoch: epoch,
            fleet: Fleet::new(now),
            ledger: Ledger::default(),
            commands: Commands::default(),
            policies: Vec::new(),
            rules: RefCell::default(),
            infras: BTreeMap::new(),
            dirty: Dirty::default(),
            timers: Timers::default(),
            stored: Vec::new(),
        };
        for record in records {
            core.latest_epoch = core.latest_epoch.max(record.status.epoch);
            core.adopt(record);
        }
        core.stored.clear();
        core.await_machines(now);
        core
    }

    fn await_machines(&mut self, now: Timestamp) {
        self.fleet.machines_overdue = false;
        self.timers.set(
            &Subject::Machines,
            Some(after(now, self.settings.agent_grace)),
        );
    }

    /// The epoch of a later leader that has written to the store. This core then decides nothing more.
    pub fn deposed_by(&self) -> Option<u64> {
        (self.latest_epoch > self.epoch).then_some(self.latest_epoch)
    }

    fn infra_state(&mut self, infra: &InfraName) -> &mut InfraState {
        self.infras.entry(infra.clone()).or_default()
    }
}
