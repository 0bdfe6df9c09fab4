//! The core's front door: inputs, and reconciling them into writes and commands.
//!
//! An input only marks what it touches. Reconciling decides those things again, and nothing else.
//! The engine knows no phase: it asks an evacuation what it needs to know.

mod breaker;
pub(crate) mod cache;
mod commands;
mod dirty;
mod hosts;
mod input;
mod lines;
mod maintenances;
mod open;
pub(crate) mod outbox;
mod pacing;
mod peers;
mod prune;
mod reconcile;
mod store;

use imbl::OrdMap;
use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};

use self::{
    breaker::Breaker, cache::RecordCache, dirty::Dirty, lines::Lines, maintenances::Maintenances,
    outbox::Outbox, pacing::Pacing,
};
pub use self::{input::Input, store::Written};
use crate::{
    EvacuationId, GuestId, InfraName, NodeName, VmId,
    clock::after,
    command::Dispatch,
    index::Timers,
    maintenance::Maintenance,
    model::fleet::Fleet,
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
    /// How long a host of a maintenance may take over a phase before it alerts.
    pub host_timeout: SignedDuration,
    /// After this long, and a little longer in a large fleet, a blocked host is surveyed again.
    pub resurvey: SignedDuration,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            home_infra: "infra".into(),
            // Agents retry every few seconds, so this covers a restart of their pod.
            agent_grace: SignedDuration::from_secs(30),
            retention: SignedDuration::from_hours(31 * 24),
            retention_count: 5000,
            breaker_failures: 10,
            breaker_namespaces: 3,
            host_timeout: SignedDuration::from_mins(30),
            resurvey: SignedDuration::from_secs(5),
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

/// What reconciling asks of the world.
#[derive(Debug, Default)]
pub struct Output {
    /// To be stored by compare-and-swap. Each must be answered with [`Input::Written`].
    pub writes: Vec<Record>,
    /// Each status is to be stored if the object still has that version. The watch shows the result,
    /// and a failure is answered with [`Input::MaintenanceNotWritten`].
    pub maintenance_writes: Vec<Maintenance>,
    /// Finished records to delete from the store. The core has forgotten them.
    pub expired: Vec<EvacuationId>,
    pub dispatches: Vec<Dispatch>,
    /// Records whose stored version has changed, each with the version before.
    pub stored: Vec<(Option<Record>, Record)>,
    /// When to reconcile again if nothing happens.
    pub wake: Option<Timestamp>,
}

/// The state of one term of leadership. A clone is a snapshot, and costs the same at any size.
#[derive(Clone, Debug)]
pub struct Core {
    pub(crate) settings: Settings,
    epoch: u64,
    /// The highest epoch in any record.
    latest_epoch: u64,
    pub(crate) fleet: Fleet,
    pub(crate) cache: RecordCache,
    pub(crate) maintenances: Maintenances,
    pub(crate) outbox: Outbox,
    pub(crate) infras: OrdMap<InfraName, InfraState>,
    lines: Lines,
    dirty: Dirty,
    timers: Timers<Timer>,
    stored: Vec<(Option<Record>, Record)>,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct InfraState {
    pub control: Control,
    pacing: Pacing,
    breaker: Breaker,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Timer {
    Vm(VmId),
    Node(GuestId, NodeName),
    Machines,
    Maintenances,
    Prune,
}

impl Core {
    /// Starts a term with all that is stored. Policies and controls must be applied before the
    /// first reconcile.
    pub fn new(settings: Settings, epoch: u64, records: Vec<Record>, now: Timestamp) -> Self {
        let mut core = Self {
            fleet: Fleet::new(settings.home_infra.clone(), now),
            settings,
            epoch,
            latest_epoch: epoch,
            cache: RecordCache::default(),
            maintenances: Maintenances::default(),
            outbox: Outbox::default(),
            infras: OrdMap::new(),
            lines: Lines::default(),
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
            &Timer::Machines,
            Some(after(now, self.settings.agent_grace)),
        );
    }

    /// The epoch of a later leader that has written to the store. This core then decides nothing more.
    pub fn deposed_by(&self) -> Option<u64> {
        (self.latest_epoch > self.epoch).then_some(self.latest_epoch)
    }

    pub fn pause(&self, infra: &InfraName) -> Option<&Order> {
        self.infras.get(infra)?.control.pause.as_ref()
    }

    pub fn breaker_is_open(&self, infra: &InfraName) -> bool {
        self.infras
            .get(infra)
            .is_some_and(|it| it.breaker.is_open(&self.settings, None))
    }

    fn infra_state(&mut self, infra: &InfraName) -> &mut InfraState {
        self.infras.entry(infra.clone()).or_default()
    }
}
