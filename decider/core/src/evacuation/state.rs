//! The state of one evacuation: its stage, with only that stage's data, and the facts that outlast one.

use jiff::Timestamp;

use super::record::{
    Attempts, DrainProgress, Fallback, FallbackCause, InheritedCordon, LeftMark, NodeRef, Order,
    Overridden, Phase, Replacement,
};

#[derive(Clone, Debug)]
pub(crate) enum Stage {
    /// Just opened, or only observed.
    Undecided,
    Queued(Queued),
    Submitted(Submitted),
    Migrating(Migrating),
    Waiting(Waiting),
    Surging(Surging),
    Draining(Draining),
    Drained(Drained),
    Deleting(Deleting),
    Returning(Returning),
    Ended(Ended),
}

/// In line for one of KubeVirt's migration slots.
#[derive(Clone, Debug)]
pub(crate) struct Queued {
    pub retry_at: Option<Timestamp>,
    pub deadline: Option<Timestamp>,
}

/// Our VMIM is to exist, and has not started.
#[derive(Clone, Debug)]
pub(crate) struct Submitted {
    pub behind_others: bool,
    /// `None` if the stored one is missing or unreadable.
    pub deadline: Option<Timestamp>,
}

/// A migration has started, ours or someone else's.
#[derive(Clone, Debug)]
pub(crate) struct Migrating {
    /// `None` if the stored one is missing or unreadable.
    pub deadline: Option<Timestamp>,
}

/// It has fallen back, and some gate before the drain is shut.
#[derive(Clone, Debug, Default)]
pub(crate) struct Waiting {
    /// When the present wait ends. It is only shown: each gate goes by its own stored start.
    pub until: Option<Timestamp>,
    pub forecast: Forecast,
}

/// The times that the tenant is told.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Forecast {
    pub earliest_start: Option<Timestamp>,
    pub restart_by: Option<Timestamp>,
}

/// The Machine is detached from its pool, and its successor has until the deadline to be Ready.
#[derive(Clone, Debug)]
pub(crate) struct Surging {
    pub deadline: Option<Timestamp>,
}

/// The node holds a budget slot, and its pods have until the deadline to leave.
#[derive(Clone, Debug)]
pub(crate) struct Draining {
    pub since: Timestamp,
    pub deadline: Option<Timestamp>,
    pub drained_at: Option<Timestamp>,
    pub node_found_at: Option<Timestamp>,
    /// A gate was shut when the window ended.
    pub held: bool,
}

/// The node is drained and keeps its slot, and the VM has one more try at migrating.
#[derive(Clone, Debug)]
pub(crate) enum Drained {
    Submitted(Submitted),
    Migrating(Migrating),
}

/// The delete is commanded, and the VM has not been seen to come back.
#[derive(Clone, Debug)]
pub(crate) struct Deleting {
    pub takedown: Takedown,
    pub calling_off: bool,
    /// A gate has shut since the delete was decided.
    pub held_since: Option<Timestamp>,
    /// What the record last said of the delete.
    pub said: Option<String>,
}

/// The VMI is gone, and its node or a replacement is awaited.
#[derive(Clone, Debug)]
pub(crate) struct Returning {
    pub takedown: Takedown,
    pub new_vmi: Option<crate::VmiUid>,
    pub back_at: Option<Timestamp>,
    pub steady_since: Option<Timestamp>,
    pub held_since: Option<Timestamp>,
    pub catching_up: bool,
}

/// What holds from the decision to delete until the node is back.
#[derive(Clone, Debug)]
pub(crate) struct Takedown {
    /// The Machine is deleted, not the VMI.
    pub replacing: bool,
    /// `None` if the VM has no Machine that anything would replace.
    pub machine: Option<Replacement>,
    pub nodes_before: u32,
    pub control_plane: bool,
    /// The end of the return window.
    pub deadline: Option<Timestamp>,
    pub overdue: bool,
}

#[derive(Clone, Debug)]
pub(crate) struct Ended {
    pub phase: Phase,
    pub left_mark: Option<LeftMark>,
}

/// What one stage learns and a later one needs. `Status` describes each field.
#[derive(Clone, Debug)]
pub(crate) struct Facts {
    pub host_cordoned: bool,
    pub host_unschedulable: bool,
    pub needs_cordon: bool,
    pub migration: Option<String>,
    pub followed: Option<String>,
    pub fallback: Option<Fallback>,
    pub attempts: Attempts,
    pub window_extended: bool,
    pub node: Option<NodeRef>,
    pub tenant: TenantClocks,
    pub drain: Option<DrainProgress>,
    pub pinned: bool,
    pub detached: Option<Replacement>,
    pub no_successor: Option<String>,
    pub warning: Option<String>,
    pub maintenance: Option<crate::MaintenanceName>,
    pub emergency: Option<Overridden>,
    pub inherited: Inherited,
    pub orders: Orders,
}

/// The clocks of the waits that a tenant is given, or can bring about.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct TenantClocks {
    pub announced_at: Option<Timestamp>,
    pub held_since: Option<Timestamp>,
    pub stalled_since: Option<Timestamp>,
    pub notice_given: u32,
    pub hold_given: u32,
}

/// What CAPK had done about this eviction before Decant took it over.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Inherited {
    pub taken_over: bool,
    pub deadline: Option<Timestamp>,
    pub cordon: Option<InheritedCordon>,
}

#[derive(Clone, Debug)]
pub(crate) struct Orders {
    pub cancel: Option<Order>,
    /// With or without the drain.
    pub forced: bool,
    pub skip_drain: Option<Order>,
    pub release: Option<Order>,
}

impl Facts {
    pub fn note_fallback(&mut self, cause: FallbackCause, message: String, at: Timestamp) {
        self.fallback.get_or_insert(Fallback { cause, message, at });
    }

    pub fn fallback_cause(&self) -> Option<FallbackCause> {
        self.fallback.as_ref().map(|fallback| fallback.cause)
    }
}

impl Stage {
    pub fn takedown(&self) -> Option<&Takedown> {
        match self {
            Self::Deleting(Deleting { takedown, .. })
            | Self::Returning(Returning { takedown, .. }) => Some(takedown),
            _ => None,
        }
    }
}
