//! What the runs have reached, so that a simulation that reaches nothing cannot pass.

use std::{collections::BTreeMap, fmt};

use decant_core::record::{FallbackCause, Phase, Reason};

use crate::faults::Fault;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Sight {
    Stand(Phase, Reason),
    Fallback(FallbackCause),
    Fault(Fault),
    Event(&'static str),
}

/// Counts what one run has seen or, once runs are merged, how many have seen each thing.
#[derive(Default)]
pub struct Coverage(BTreeMap<Sight, u64>);

impl Coverage {
    pub fn count(&mut self, sight: Sight) {
        self.0.insert(sight, 1);
    }

    pub fn merge(&mut self, other: Self) {
        for (sight, runs) in other.0 {
            *self.0.entry(sight).or_default() += runs;
        }
    }

    pub fn missing(&self) -> Vec<Sight> {
        expected().filter(|it| !self.0.contains_key(it)).collect()
    }
}

fn expected() -> impl Iterator<Item = Sight> {
    use FallbackCause as Cause;
    use Reason::*;
    let stands: [(Phase, &[Reason]); 11] = [
        (Phase::Queued, &[MigrationSlot, Paused, InfraAway]),
        (Phase::Submitted, &[MigrationPending, OtherMigration]),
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
            &[HostUncordoned, Operator, MarkCleared, NotOurs],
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
        "mark cleared",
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
    let stands = stands
        .into_iter()
        .flat_map(|(phase, reasons)| reasons.iter().map(move |it| Sight::Stand(phase, *it)));
    stands
        .chain(causes.map(Sight::Fallback))
        .chain(Fault::ALL.iter().copied().map(Sight::Fault))
        .chain(events.map(Sight::Event))
}

impl fmt::Display for Coverage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut heading = String::new();
        for (sight, runs) in &self.0 {
            let (group, name) = match sight {
                Sight::Stand(phase, reason) => (phase.to_string(), reason.to_string()),
                Sight::Fallback(cause) => ("Fallbacks".to_owned(), cause.to_string()),
                Sight::Fault(fault) => ("Faults".to_owned(), format!("{fault:?}")),
                Sight::Event(what) => ("Events".to_owned(), (*what).to_owned()),
            };
            if group == heading {
                write!(f, ", {name} {runs}")?;
            } else {
                write!(f, "\n  {group}: {name} {runs}")?;
                heading = group;
            }
        }
        Ok(())
    }
}
