//! What the runs have reached, so that a simulation that reaches nothing cannot pass.

use std::{
    collections::{BTreeMap, HashMap},
    fmt,
};

use decant_core::record::{FallbackCause, Phase, Reason};

use crate::{check::Excuse, faults::Fault};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum CoveragePoint {
    State(Phase, Reason),
    Fallback(FallbackCause),
    Fault(Fault),
    Event(&'static str),
    Excuse(Excuse),
}

/// Counts what one run has seen or, once runs are merged, how many have seen each thing.
#[derive(Default)]
pub struct Coverage(HashMap<CoveragePoint, u64>);

impl Coverage {
    pub fn count(&mut self, point: CoveragePoint) {
        self.0.insert(point, 1);
    }

    pub fn merge(&mut self, other: Self) {
        for (point, runs) in other.0 {
            *self.0.entry(point).or_default() += runs;
        }
    }

    pub fn missing(&self) -> Vec<CoveragePoint> {
        expected().filter(|it| !self.0.contains_key(it)).collect()
    }
}

fn expected() -> impl Iterator<Item = CoveragePoint> {
    use FallbackCause as Cause;
    use Reason::*;
    let states: [(Phase, &[Reason]); 11] = [
        (
            Phase::Queued,
            &[MigrationSlot, Paused, InfraAway, NoRoom, RetryingMigration],
        ),
        (
            Phase::Submitted,
            &[
                MigrationPending,
                OtherMigration,
                MigrationHeldUp,
                MigrationSlot,
            ],
        ),
        (
            Phase::Migrating,
            &[MigrationRunning, OtherMigration, PostCopy],
        ),
        (
            Phase::Waiting,
            &[
                Observing,
                Unfenced,
                NotGranted,
                PolicyInvalid,
                Paused,
                BreakerOpen,
                HostNotCordoned,
                CheckingWayBack,
                NoVm,
                DisksMissing,
                AwaitingGuest,
                Notice,
                Held,
                Schedule,
                Budget,
                Quorum,
                Deadlock,
                NoRoom,
                LastMember,
                CannotStart,
                NoSuccessor,
            ],
        ),
        (
            Phase::Draining,
            &[
                Evicting,
                PodsBlocked,
                VolumesAttached,
                GuestAway,
                NodeNotFound,
                NodeAmbiguous,
                DrainTimeout,
                HoldingRemediation,
                AwaitingSuccessor,
                Budget,
                Quorum,
                MigrationRunning,
            ],
        ),
        (
            Phase::Restarting,
            &[
                Deleting,
                CallingOff,
                AwaitingVm,
                AwaitingHost,
                AwaitingNode,
                Uncordoning,
                Settling,
                Held,
                Overdue,
                NoRoom,
            ],
        ),
        (Phase::Migrated, &[Migrated, LateSuccess]),
        (
            Phase::Restarted,
            &[Recovered, Unverified, Released, Superseded],
        ),
        (Phase::Replaced, &[Recovered]),
        (
            Phase::Cancelled,
            &[
                HostUncordoned,
                MaintenanceEnded,
                Operator,
                MarkCleared,
                NotOurs,
            ],
        ),
        (Phase::Gone, &[VmRemoved]),
    ];
    let causes = [
        Cause::NotMigratable,
        Cause::MigrationRefused,
        Cause::MigrationFailed,
        Cause::SubmissionTimeout,
        Cause::MigrationTimeout,
        Cause::DeadlineUnreadable,
        Cause::TakenOver,
        Cause::Forced,
    ];
    let events = [
        "VMIM created",
        "VMI deleted",
        "VM started",
        "Machine deleted",
        "Machine detached",
        "Machine put back",
        "host rebooted",
        "mark cleared",
        "plan compared",
        "Machine remediated",
        "Cluster API's drain blocked",
        "evacuation by KubeVirt",
        "order repeated",
        "cordon",
        "uncordon",
        "remediation mark written",
        "message lost",
        "message repeated",
        "call unanswered",
        "write failed",
        "write unanswered",
        "write conflict",
        "write by a deposed leader",
        "leader deposed by the store",
    ];
    let states = states.into_iter().flat_map(|(phase, reasons)| {
        reasons
            .iter()
            .map(move |it| CoveragePoint::State(phase, *it))
    });
    states
        .chain(causes.map(CoveragePoint::Fallback))
        .chain(Fault::ALL.iter().copied().map(CoveragePoint::Fault))
        .chain(events.map(CoveragePoint::Event))
}

impl fmt::Display for Coverage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut groups = BTreeMap::<String, Vec<String>>::new();
        for (point, runs) in &self.0 {
            let (group, name) = match point {
                CoveragePoint::State(phase, reason) => (phase.to_string(), reason.to_string()),
                CoveragePoint::Fallback(cause) => ("Fallbacks".to_owned(), cause.to_string()),
                CoveragePoint::Fault(fault) => ("Faults".to_owned(), format!("{fault:?}")),
                CoveragePoint::Event(what) => ("Events".to_owned(), (*what).to_owned()),
                CoveragePoint::Excuse(excuse) => ("Excuses".to_owned(), format!("{excuse:?}")),
            };
            groups
                .entry(group)
                .or_default()
                .push(format!("{name} {runs}"));
        }
        groups.into_iter().try_for_each(|(group, mut counts)| {
            counts.sort();
            write!(f, "\n  {group}: {}", counts.join(", "))
        })
    }
}
