//! The stored state of one evacuation: the `spec` and `status` of an `Evacuation` object.
//!
//! Every later release must open what this one stored. Add optional fields; change none.
//! The doc comments become the CRD's descriptions.

mod impact;
mod newer;
mod reason;
mod status;

use std::sync::Arc;

use jiff::{SignedDuration, Timestamp};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub use self::{newer::*, reason::*, status::*};
use crate::{
    EvacuationId, GuestId, HostId, HostName, InfraName, MaintenanceName, VmId, VmiUid, digest,
    machine::MachineId, maintenance::Notice,
};

/// Our VMIMs are named by this prefix and so many hex digits.
const MIGRATION_PREFIX: &str = "decant-";
const MIGRATION_DIGITS: usize = 16;

/// Longer than the hour that kured waits between its tries by default.
const CARRIED_FOR: SignedDuration = SignedDuration::from_hours(2);

pub(crate) fn is_our_migration(name: &str) -> bool {
    name.strip_prefix(MIGRATION_PREFIX).is_some_and(|digits| {
        digits.len() == MIGRATION_DIGITS && digits.bytes().all(|byte| byte.is_ascii_hexdigit())
    })
}

/// The name for an evacuation's VMIM. The start time is part of it because KubeVirt keeps finished
/// VMIMs for longer than we may keep the records that count the attempts.
pub(crate) fn migration_name(id: &EvacuationId, started_at: Timestamp, ended: u32) -> String {
    let hash = match (trace_id(id, started_at), ended) {
        (first, 0) => first,
        (first, _) => digest(&[&first, &ended.to_string()], 16),
    };
    format!("{MIGRATION_PREFIX}{}", &hash[..MIGRATION_DIGITS])
}

fn seconds(since: Option<Timestamp>, until: Timestamp) -> u32 {
    let seconds = since.map_or(0, |since| until.duration_since(since).as_secs());
    u32::try_from(seconds).unwrap_or(0)
}

fn trace_id(id: &EvacuationId, started_at: Timestamp) -> String {
    digest(&[id.as_str(), &started_at.as_nanosecond().to_string()], 16)
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Record {
    pub id: EvacuationId,
    pub spec: Spec,
    pub status: Status,
}

/// Which VMI is to leave which host.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Spec {
    /// The infra cluster.
    pub infra: InfraName,
    /// The host that the VMI is to leave.
    pub host: HostName,
    /// The guest cluster that the VM is a node of, as NAMESPACE/NAME.
    pub guest: GuestId,
    pub vmi: VmiRef,
    /// Counts the stored evacuations of this VM.
    #[serde(default)]
    pub attempt: u32,
    /// The VM's KubevirtMachine, in the guest's namespace, if CAPK made the VM.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub machine: Option<Arc<str>>,
}

/// The marked VirtualMachineInstance.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct VmiRef {
    pub namespace: Arc<str>,
    pub name: Arc<str>,
    pub uid: VmiUid,
}

impl Spec {
    pub fn vm(&self) -> VmId {
        VmId {
            infra: self.infra.clone(),
            namespace: self.vmi.namespace.clone(),
            name: self.vmi.name.clone(),
        }
    }

    pub fn host(&self) -> HostId {
        HostId {
            infra: self.infra.clone(),
            name: self.host.clone(),
        }
    }

    pub fn machine(&self) -> Option<MachineId> {
        Some(MachineId {
            namespace: self.guest.namespace.clone(),
            name: self.machine.clone()?,
        })
    }
}

impl Record {
    /// A record that has decided nothing yet. Its name follows from `spec` alone, so a create that
    /// is repeated, by this leader or the next, meets the first.
    pub(crate) fn open(spec: Spec, now: Timestamp) -> Self {
        let Spec {
            infra,
            vmi,
            attempt,
            ..
        } = &spec;
        let hash = digest(
            &[
                infra.as_str(),
                &vmi.namespace,
                &vmi.name,
                vmi.uid.as_str(),
                &attempt.to_string(),
            ],
            5,
        );
        // With the hash, the name stays within the 63 characters of a label value.
        let stem: String = vmi.name.chars().take(52).collect();
        let id = format!("{}-{hash}", stem.trim_end_matches(['-', '.'])).into();
        Self {
            id,
            spec,
            status: Status::new(now),
        }
    }

    /// For a VM whose host is supposed to be drained. It is never stored.
    pub(crate) fn supposed(spec: Spec, now: Timestamp) -> Self {
        Self {
            id: EvacuationId::default(),
            spec,
            status: Status::new(now),
        }
    }

    /// Stands in for a record whose status cannot be read. It may have fallen back already, and
    /// fallback is one-way, so it must not migrate.
    pub fn damaged(id: EvacuationId, spec: Spec, now: Timestamp) -> Self {
        let mut status = Status::new(now);
        status.needs_cordon = true;
        status.fallback = Some(Fallback {
            cause: FallbackCause::DeadlineUnreadable,
            message: "its stored status could not be read".to_owned(),
            at: now,
        });
        Self { id, spec, status }
    }

    /// The W3C trace ID, which any leader derives alike.
    pub fn trace_id(&self) -> String {
        trace_id(&self.id, self.status.started_at)
    }

    pub fn is_active(&self) -> bool {
        !self.status.phase.is_final()
    }

    /// It has ended and nothing depends on it any more.
    pub(crate) fn is_spent(&self) -> bool {
        !self.is_active()
            && self.status.left_mark.is_none()
            && self.status.inherited_cordon != Some(InheritedCordon::Adopting)
    }

    /// It stands for its VMI's mark, so that no other record is opened for that.
    pub(crate) fn covers_mark(&self) -> bool {
        self.is_active() || self.status.left_mark.is_some()
    }

    /// When it last gave one of KubeVirt's migration slots back.
    pub(crate) fn migration_ended_at(&self) -> Option<Timestamp> {
        let mut pairs = self.status.history.windows(2);
        let pair = pairs.rfind(|it| it[0].phase.is_migration() && !it[1].phase.is_migration())?;
        Some(pair[1].at)
    }

    pub(crate) fn migrated_at(&self) -> Option<Timestamp> {
        (self.status.phase == Phase::Migrated).then_some(self.status.phase_since)
    }

    /// How it would know its Machine's successor.
    pub(crate) fn replacement(&self) -> Option<&Replacement> {
        match &self.status.restart {
            Some(restart) => restart.replacement.as_ref().or(restart.machine.as_ref()),
            None => self.status.detached.as_ref(),
        }
    }

    /// Counts the notice and the hold of an evacuation that was called off a short while ago. A tool
    /// such as kured times out, uncordons and tries again, and would otherwise never get through.
    pub(crate) fn carry_on_from(&mut self, earlier: &Self) {
        let (was, status) = (&earlier.status, &mut self.status);
        let Some(ended) = was.finished_at else { return };
        if was.phase == Phase::Cancelled
            && was.ordered(OrderKind::Cancel).is_none()
            && earlier.spec.vmi == self.spec.vmi
            && status.started_at.duration_since(ended) <= CARRIED_FOR
        {
            let until_then = |since| seconds(since, ended);
            status.notice_given = was
                .notice_given
                .saturating_add(until_then(was.announced_at));
            status.hold_given = was.hold_given.saturating_add(until_then(was.held_since));
        }
    }

    /// Notes its maintenance, and counts the notice and the hold that came before the host's turn.
    pub(crate) fn join(&mut self, maintenance: &MaintenanceName, notice: Option<&Notice>) {
        let status = &mut self.status;
        status.maintenance = Some(maintenance.clone());
        if let Some(it) = notice {
            status.notice_given = status
                .notice_given
                .max(seconds(it.announced_at, status.started_at));
            status.hold_given = status
                .hold_given
                .max(seconds(it.held_since, status.started_at));
        }
    }

    /// Sends it back to ask for a budget slot again, and returns whether it had one.
    pub(crate) fn give_up_slot(&mut self) -> bool {
        let status = &mut self.status;
        let had_slot = status.phase.holds_slot();
        if had_slot {
            status.phase = Phase::Waiting;
            status.reason = Reason::FallingBack;
            status.deadline = None;
            status.last_migration = None;
            status.detached = None;
            status.restart = None;
        }
        had_slot
    }
}
