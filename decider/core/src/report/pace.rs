//! How long things usually take here: the medians of what is on record, or a guess where nothing is.

use jiff::SignedDuration;

use crate::{
    Core,
    maintenance::assess::{Assessment, USUAL_RESTART},
    record::{Phase, Record},
    view::MigrationLimits,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Pace {
    pub migration: SignedDuration,
    /// From a node's cordon until it is back.
    pub restart: SignedDuration,
    /// From an empty host until it is done.
    pub host_work: SignedDuration,
}

impl Default for Pace {
    fn default() -> Self {
        Self {
            migration: SignedDuration::from_mins(1),
            restart: USUAL_RESTART,
            host_work: SignedDuration::from_mins(10),
        }
    }
}

impl Core {
    pub(super) fn pace(&self) -> Pace {
        let took = |ended: &'static [Phase], began: Phase| {
            let records = self
                .records()
                .filter(move |it| ended.contains(&it.status.phase));
            records.filter_map(move |Record { status, .. }| {
                let start = status
                    .history
                    .iter()
                    .rfind(|it| it.phase < began)
                    .map_or(status.started_at, |it| it.at);
                let start = status
                    .history
                    .iter()
                    .find(|it| it.phase == began && it.at >= start)?
                    .at;
                Some(status.finished_at?.duration_since(start))
            })
        };
        let hosts = self
            .maintenances
            .all()
            .flat_map(|it| &it.status.hosts)
            .filter(|it| it.back_at.is_some());
        let work = hosts.filter_map(|it| Some(it.finished_at?.duration_since(it.empty_at?)));
        let guess = Pace::default();
        Pace {
            migration: median(took(&[Phase::Migrated], Phase::Submitted))
                .unwrap_or(guess.migration),
            restart: median(took(&[Phase::Restarted, Phase::Replaced], Phase::Draining))
                .unwrap_or(guess.restart),
            host_work: median(work).unwrap_or(guess.host_work),
        }
    }
}

fn median(spans: impl Iterator<Item = SignedDuration>) -> Option<SignedDuration> {
    let mut spans: Vec<_> = spans.collect();
    spans.sort();
    spans.get(spans.len() / 2).copied()
}

fn times(span: SignedDuration, count: usize) -> SignedDuration {
    span.saturating_mul(count.try_into().unwrap_or(i32::MAX))
}

impl Pace {
    /// Restarts run beside migrations.
    pub(super) fn round(self, hosts: &[&Assessment], limits: MigrationLimits) -> SignedDuration {
        let migrating = |it: &&Assessment| {
            times(
                self.migration,
                it.vms.iter().filter(|it| !it.restarts()).count(),
            )
        };
        let migrations: Vec<_> = hosts.iter().map(migrating).collect();
        let restarts = hosts
            .iter()
            .flat_map(|it| it.restarts.values())
            .map(|it| it.rounds())
            .max();
        let restarts = times(self.restart, restarts.unwrap_or(0));
        Self::through_slots(&migrations, limits).max(restarts) + self.host_work
    }

    /// How long KubeVirt's slots take over so much migrating from each host.
    pub(super) fn through_slots(
        by_host: &[SignedDuration],
        limits: MigrationLimits,
    ) -> SignedDuration {
        let share = |span: SignedDuration, slots: usize| {
            span / i32::try_from(slots).unwrap_or(i32::MAX).max(1)
        };
        let all = by_host
            .iter()
            .fold(SignedDuration::ZERO, |sum, it| sum.saturating_add(*it));
        by_host
            .iter()
            .map(|it| share(*it, limits.per_host))
            .fold(share(all, limits.per_cluster), SignedDuration::max)
    }
}
