//! A guest's policy in plain values. The core gets it as an `EvacuationPolicy`, and the checker as
//! it is, so that a fault in reading or merging policies cannot hide in both.

use std::ops::Range;

use decant_core::{
    GuestId, VmId,
    policy::{
        FallbackMode, FreezeSpec, GrantSpec, Mode, OnDrainTimeout, OnNoRoom, Policy, PolicySpec,
        TimeoutsSpec,
    },
};

use crate::agenda::{Agenda, HOUR, MINUTE, Ms, SECOND, timestamp};

/// The home infra cluster, and one whose VMs need a grant.
pub const INFRAS: [&str; 2] = ["infra", "edge"];

#[derive(Clone, Debug)]
pub struct PlainPolicy {
    pub observe: bool,
    pub invalid: bool,
    pub acts_unfenced: bool,
    pub grants_edge: bool,
    /// `onDrainTimeout: Hold`.
    pub holds: bool,
    pub fallback: FallbackMode,
    pub budget: Budget,
    pub submission: Ms,
    /// `None` leaves it to KubeVirt's own timeout.
    pub migration: Option<Ms>,
    pub attempts: usize,
    /// `onNoRoom: StopInPlace`.
    pub stops_in_place: bool,
    pub replaces_first: bool,
    pub drain: Ms,
    pub r#return: Ms,
    pub stall: Ms,
    pub notice: Ms,
    pub settle: Ms,
    pub max_hold: Ms,
    pub freeze: Option<Range<Ms>>,
}

#[derive(Clone, Copy, Debug)]
pub enum Budget {
    Count(usize),
    Percent(usize),
}

impl PlainPolicy {
    pub fn random(agenda: &mut Agenda) -> Self {
        let mut window = || agenda.pick(&[20 * SECOND, 2 * MINUTE, 10 * MINUTE]);
        let (submission, migration, drain) = (window(), window(), window());
        let budgets = [
            Budget::Percent(10),
            Budget::Percent(50),
            Budget::Count(1),
            Budget::Count(2),
        ];
        Self {
            observe: agenda.percent(5),
            invalid: agenda.percent(3),
            acts_unfenced: agenda.percent(20),
            grants_edge: agenda.percent(90),
            holds: agenda.percent(20),
            fallback: agenda.pick(&[
                FallbackMode::Auto,
                FallbackMode::Restart,
                FallbackMode::Replace,
            ]),
            budget: agenda.pick(&budgets),
            submission,
            migration: agenda.percent(70).then_some(migration),
            attempts: agenda.pick(&[1, 2, 2, 3]),
            stops_in_place: agenda.percent(15),
            replaces_first: agenda.percent(35),
            drain,
            r#return: agenda.pick(&[MINUTE, 15 * MINUTE]),
            stall: agenda.pick(&[3 * MINUTE, 30 * MINUTE]),
            notice: agenda.pick(&[0, 0, 0, MINUTE]),
            settle: agenda.pick(&[0, 0, 30 * SECOND]),
            max_hold: agenda.pick(&[2 * MINUTE, 30 * MINUTE]),
            freeze: agenda.percent(8).then(|| {
                let from = agenda.within(-MINUTE..2 * MINUTE);
                from..from + agenda.rng.i64(MINUTE..HOUR)
            }),
        }
    }

    /// The same, without anything that makes an evacuation wait for a person.
    pub fn mended(&self) -> Self {
        Self {
            observe: false,
            invalid: false,
            acts_unfenced: true,
            grants_edge: true,
            ..self.clone()
        }
    }

    pub fn admits(&self, guest: &GuestId, vm: &VmId) -> bool {
        vm.namespace == guest.namespace && (vm.infra.as_str() == INFRAS[0] || self.grants_edge)
    }

    pub fn limit(&self, nodes: usize) -> usize {
        match self.budget {
            Budget::Count(count) => count,
            Budget::Percent(share) => (nodes * share).div_ceil(100).max(1),
        }
    }

    pub fn policy(&self, guest: &GuestId) -> Policy {
        let text = |ms: Ms| Some(format!("{}s", ms / SECOND).as_str().into());
        let mode = |acts| Some(if acts { Mode::Act } else { Mode::Observe });
        let budget = match self.budget {
            _ if self.invalid => "some".to_owned(),
            Budget::Count(count) => count.to_string(),
            Budget::Percent(share) => format!("{share}%"),
        };
        let freeze = self.freeze.iter().map(|freeze| FreezeSpec {
            from: timestamp(freeze.start).to_string(),
            to: timestamp(freeze.end).to_string(),
            time_zone: None,
            reason: None,
        });
        let grant = GrantSpec {
            infra: Some(INFRAS[1].to_owned()),
            namespace: None,
        };
        let spec = PolicySpec {
            guests: Some(vec![guest.to_string()]),
            mode: mode(!self.observe),
            timeouts: Some(TimeoutsSpec {
                submission: text(self.submission),
                migration: self.migration.and_then(text),
                migration_per_gib: None,
                drain: text(self.drain),
                r#return: text(self.r#return),
                stall: text(self.stall),
            }),
            on_drain_timeout: self.holds.then_some(OnDrainTimeout::Hold),
            migration_attempts: self.attempts.try_into().ok(),
            on_no_room: self.stops_in_place.then_some(OnNoRoom::StopInPlace),
            max_unavailable: Some(budget.as_str().into()),
            fallback: Some(self.fallback),
            replace_first: Some(self.replaces_first),
            unfenced: mode(self.acts_unfenced),
            notice: text(self.notice),
            settle: text(self.settle),
            max_hold: text(self.max_hold),
            restart_schedules: None,
            freezes: Some(freeze.collect()),
            allow_vms_from: self.grants_edge.then(|| vec![grant]),
        };
        Policy::new(guest.namespace.to_string(), spec)
    }
}
