//! Every gate that lies ahead of a VM, not only the first. It changes nothing.

use jiff::Timestamp;

use super::{
    context::{Context, Interest},
    gates::{self, Candidate},
    phases,
    record::{Method, Reason, Status},
    stored,
    wait::Wait,
};
use crate::plan::PlannedAction;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Gate {
    pub reason: String,
    pub message: String,
    /// When it opens by itself.
    pub until: Option<Timestamp>,
    pub(crate) kind: GateKind,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum GateKind {
    /// The tenant's doing, which gives way after a time that only an evacuation counts.
    Stall,
    /// It opens when other evacuations have ended.
    Passing,
    Timed,
    /// It needs a person.
    Blocks,
}

#[derive(Clone, Debug, Default)]
pub struct Outlook {
    pub gates: Vec<Gate>,
    /// When notice, hold, schedules and freezes all allow a drain, if that is not now.
    pub earliest_start: Option<Timestamp>,
    /// How it would leave once the gates are open.
    pub(crate) action: PlannedAction,
    pub(crate) pinned: bool,
    pub(crate) is_member: bool,
    /// How many of its guest's nodes may be down.
    pub(crate) budget: usize,
    /// Its tenant has said that the restart may begin now.
    pub(crate) waived: bool,
    /// Decant may write to its node.
    pub(crate) may_tell: bool,
}

impl Gate {
    pub(crate) fn blocking(reason: impl ToString, message: String) -> Self {
        Self {
            reason: reason.to_string(),
            message,
            until: None,
            kind: GateKind::Blocks,
        }
    }

    pub(crate) fn timed(reason: Reason, message: String, until: Timestamp) -> Self {
        Self {
            until: Some(until),
            kind: GateKind::Timed,
            ..Self::blocking(reason, message)
        }
    }

    /// It will not open without a person.
    pub fn blocks(&self) -> bool {
        self.kind == GateKind::Blocks
    }

    fn of(wait: &Wait) -> Self {
        let shown = wait.show();
        let kind = match wait {
            Wait::Notice { .. } | Wait::Held(_) | Wait::Schedule(_) | Wait::Freeze { .. } => {
                GateKind::Timed
            }
            Wait::Stalling(..) | Wait::GuestAway => GateKind::Stall,
            Wait::Observed { .. } => GateKind::Blocks,
            _ if shown.alert => GateKind::Blocks,
            _ => GateKind::Passing,
        };
        Self {
            reason: shown.reason.to_string(),
            message: shown.message,
            until: wait.until(),
            kind,
        }
    }
}

/// What lies between the VM and its drain. For a VM that can migrate, that is only what would keep
/// it from doing so, unless `if_restarted`.
pub(crate) fn outlook(status: &Status, cx: &Context, if_restarted: bool) -> Option<Outlook> {
    let (it, (facts, _)) = (cx.running()?, stored::read(status));
    let migrates = facts.fallback.is_none() && phases::obstacle(cx, it).is_none();
    let mut candidate = Candidate::new(cx, &facts, it);
    let mut outlook = Outlook::default();
    let mut waits = if migrates && !if_restarted {
        gates::all_shut(gates::BEFORE_MIGRATION, &mut candidate)
    } else {
        candidate.node = cx.find_node(&facts, it);
        outlook.pinned = cx.pinned(it.vm).is_some();
        outlook.is_member = cx.is_member(it.vm);
        outlook.budget = cx.budget(Interest::Any).limit;
        outlook.waived = cx
            .node(&candidate.node)
            .is_some_and(|(_, node)| node.restart_allowed);
        outlook.may_tell = cx.granted && cx.observed().is_none();
        gates::all_shut(gates::BEFORE_DRAIN, &mut candidate)
    };
    if !migrates {
        outlook.action = match cx.method(it.vm) {
            Method::Restart => PlannedAction::Restart,
            Method::Replace => PlannedAction::Replace,
        };
        if cx.granted && !cx.sees_guest() {
            waits.push(Wait::GuestAway);
        }
    }
    // A member that Decant has taken down is no cause for an alert.
    if waits.iter().any(|it| matches!(it, Wait::MemberAway(_))) {
        waits.retain(|it| !matches!(it, Wait::Quorum { .. }));
    }
    outlook.gates = waits.iter().map(Gate::of).collect();
    let timed = outlook.gates.iter().filter(|it| it.kind == GateKind::Timed);
    outlook.earliest_start = timed.filter_map(|it| it.until).max();
    Some(outlook)
}
