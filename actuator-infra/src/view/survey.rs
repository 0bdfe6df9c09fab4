//! What a drain of a host would meet, before anyone drains it.
//!
//! A maintenance asks this of hundreds of hosts at once. What they have in common, the VMs on their
//! way and those of the hosts being emptied, is placed once. Each survey goes on from a fork of that.

use std::{
    collections::{BTreeSet, HashMap},
    time::{Duration, Instant},
};

use decant_proto::v1::{HostSurvey, RoomState, SurveyedVm};
use decant_runtime::k8s::Key;

use super::{
    View,
    coverage::Sight,
    name,
    room::{Allocation, Verdict},
};
use crate::{
    objects::{Host, Symbol},
    room::{Board, Demand},
};

/// Bases for different sets of leaving hosts, as of a roll and a plan beside it.
const BASES: usize = 4;
/// A base keeps an old version of the pods alive.
const KEPT_FOR: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct Bases(Vec<Base>);

struct Base {
    beside: BTreeSet<String>,
    made_at: Instant,
    version: u64,
    anywhere: Allocation,
    /// With the hosts closed that await their own turn.
    steered: Allocation,
}

impl Bases {
    pub fn expire(&mut self) {
        self.0.retain(|base| base.made_at.elapsed() < KEPT_FOR);
    }
}

impl Allocation {
    /// A board on which `host` is leaving too, and what was bound for it has gone elsewhere.
    fn fork(&mut self, host: &str, vms: &[(&Key, Option<Demand>)]) -> Board {
        let host = Symbol::of(host);
        let displaced = self.arrivals.get(&host).into_iter().flatten();
        let own = vms.iter().filter_map(|(_, demand)| demand.as_ref());
        let mut board = self.board.fork(host, displaced.clone().chain(own));
        for demand in displaced {
            let _ = board.place(demand, None);
        }
        board
    }
}

impl View {
    /// Why no survey can be made now.
    pub fn survey_gap(&self) -> Option<String> {
        match (self.partial(), self.coverage.room()) {
            (Some(gap), _) => Some(gap.to_owned()),
            (None, Sight::Awaited(gap)) => Some(gap),
            _ if !self.coverage.has_storage() => Some("volumes are being listed".to_owned()),
            _ => None,
        }
    }

    /// Supposes that `host` and `beside` are drained. It goes by the cluster as it was at
    /// `asked_at` or later. Call it only without a [`View::survey_gap`].
    pub fn survey(
        &mut self,
        host: &str,
        beside: &BTreeSet<String>,
        asked_at: Instant,
    ) -> HostSurvey {
        let mut base = self.take_base(beside, asked_at);
        let mut vms: Vec<_> = self.running_on(host).collect();
        // KubeVirt's own evacuations go first.
        vms.sort_by_key(|(key, entry)| {
            let guest = entry
                .identity()
                .and_then(|it| it.guest(key, self.external_by_default()));
            guest.is_some()
        });
        let demands: Vec<_> = vms
            .iter()
            .map(|(key, entry)| (*key, self.demand(entry)))
            .collect();

        let mut verdicts = HashMap::new();
        if let Some(Base { anywhere, .. }) = &mut base {
            let mut board = anywhere.fork(host, &demands);
            for (key, demand) in &demands {
                if !anywhere.verdicts.contains_key(*key) {
                    verdicts.insert(*key, Verdict::of(&mut board, demand.as_ref(), None));
                }
            }
        }
        let mut survey = HostSurvey::default();
        let mut movable = Vec::new();
        for ((key, entry), (_, demand)) in vms.into_iter().zip(demands) {
            let shared = base.as_ref().and_then(|it| it.anywhere.verdicts.get(key));
            let room = self
                .verdict(verdicts.get(key).or(shared), entry)
                .ok()
                .flatten();
            let checked = room
                .as_ref()
                .is_some_and(|it| it.state() != RoomState::Unspecified);
            let way_back = entry.check(key, host, room, self.hosts().map(AsRef::as_ref), self);
            if checked && way_back.pinned.is_empty() {
                movable.push((key, demand));
            }
            survey.vms.push(SurveyedVm {
                name: Some(name(key)),
                way_back: Some(way_back),
            });
        }
        if let Some(Base { steered, .. }) = &mut base {
            let mut board = steered.fork(host, &movable);
            survey.moves_twice =
                movable
                    .iter()
                    .any(|(key, demand)| match steered.verdicts.get(*key) {
                        Some(verdict) => verdict.host.is_none(),
                        None => demand
                            .as_ref()
                            .is_some_and(|it| board.place(it, None).is_err()),
                    });
        }
        self.rooms.surveys.0.splice(0..0, base);
        survey
    }

    /// `None` where room is unchecked.
    fn take_base(&mut self, beside: &BTreeSet<String>, asked_at: Instant) -> Option<Base> {
        if self.coverage.room() != Sight::Clear {
            return None;
        }
        let (version, bases) = (self.rooms.version, &mut self.rooms.surveys.0);
        let kept = bases.iter().position(|base| base.beside == *beside);
        let kept = kept.map(|index| bases.remove(index));
        bases.truncate(BASES - 1);
        let current = kept.filter(|base| base.version == version || base.made_at > asked_at);
        Some(current.unwrap_or_else(|| Base {
            beside: beside.clone(),
            made_at: Instant::now(),
            version,
            anywhere: self.allocate(beside),
            steered: self.allocate_without(beside, Some(Host::is_steered)),
        }))
    }
}
