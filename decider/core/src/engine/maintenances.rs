//! The maintenances, and how far each status has come on its way into the store.
//!
//! Only the watch says what is stored. A write is conditional on the version that it last showed, so
//! once it shows another, no earlier write can land. Commands follow what is stored (invariant 2).

use std::sync::Arc;

use decant_guards::fault;
use imbl::OrdMap;
use jiff::{SignedDuration, Timestamp};

use super::{Core, Timer};
use crate::{
    HostId, HostName, InfraName, MaintenanceName,
    clock::{Clock, after},
    command::SurveyRequest,
    index::{Index, put},
    maintenance::{
        self, Context, HostPhase, HostStatus, Maintenance, ReleaseRefused, STATUS_VERSION, Status,
    },
    record::Order,
    view::Survey,
};

/// A step looks at every VM of its hosts, so the next one waits this long for each host.
const REST_PER_HOST: SignedDuration = SignedDuration::from_millis(2);
/// A change that is only shown to people waits this long, and a little longer for a large status.
const SHOW_INTERVAL: SignedDuration = SignedDuration::from_secs(1);

#[derive(Clone, Debug, Default)]
pub(crate) struct Maintenances {
    /// The store has been listed, so a host's mark that no maintenance explains is a stray one.
    pub synced: bool,
    entries: OrdMap<MaintenanceName, Entry>,
    /// The hosts that are not done.
    by_host: Index<HostId, MaintenanceName>,
    pub surveys: OrdMap<HostId, (SurveyRequest, Arc<Survey>)>,
    pub requests: OrdMap<HostId, SurveyRequest>,
    pub dirty: bool,
    /// In a dry run they stay as they are.
    pub stand_still: bool,
    rests_until: Option<Timestamp>,
}

#[derive(Clone, Debug)]
struct Entry {
    stored: Arc<Maintenance>,
    infra: InfraName,
    /// The statuses that were sent on this version. Any one of them may land.
    sent: Vec<Arc<Status>>,
    writing: bool,
    written_at: Timestamp,
    /// Accepted, and not stored yet.
    orders: Vec<(HostName, Order)>,
}

impl Entry {
    fn host_id(&self, host: &HostStatus) -> HostId {
        HostId {
            infra: self.infra.clone(),
            name: host.name.clone(),
        }
    }

    fn is_active(&self) -> bool {
        self.stored.unreadable.is_none() && !self.stored.status.is_complete()
    }

    fn versions(&self) -> impl Iterator<Item = &Status> {
        self.sent
            .iter()
            .map(Arc::as_ref)
            .chain([&self.stored.status])
    }
}

impl Maintenances {
    pub fn all(&self) -> impl Iterator<Item = &Arc<Maintenance>> {
        self.entries.values().map(|it| &it.stored)
    }

    pub fn get(&self, name: &MaintenanceName) -> Option<&Arc<Maintenance>> {
        self.entries.get(name).map(|it| &it.stored)
    }

    pub fn hosts(&self) -> impl Iterator<Item = &HostId> {
        self.by_host.keys()
    }

    /// The maintenances that have yet to finish a host, as they are stored.
    pub fn of_host<'a>(
        &'a self,
        id: &HostId,
    ) -> impl Iterator<Item = (&'a Maintenance, &'a HostStatus)> + use<'a> {
        let name = id.name.clone();
        let maintenances = self.by_host.get(id).filter_map(|it| self.get(it));
        maintenances.filter_map(move |it| Some((&**it, it.status.host(&name)?)))
    }

    /// The maintenance that is emptying a host, and since when. `None` in an emergency.
    pub fn rolling_since(&self, id: &HostId) -> Option<(&MaintenanceName, Timestamp)> {
        let emptying = self
            .of_host(id)
            .filter(|(_, it)| it.phase == HostPhase::Evacuating);
        let (maintenance, host) = emptying.max_by_key(|(_, it)| it.emergency.is_some())?;
        let since = host.started_at.filter(|_| host.emergency.is_none())?;
        Some((&maintenance.name, since))
    }

    /// The phases that a host has, or may turn out to have.
    pub fn phases<'a>(
        &'a self,
        id: &HostId,
    ) -> impl Iterator<Item = (&'a MaintenanceName, HostPhase)> + use<'a> {
        let (infra, host) = (id.infra.clone(), id.name.clone());
        let entries = self.entries.iter().filter(move |(_, it)| it.infra == infra);
        let versions =
            entries.flat_map(|(name, it)| it.versions().map(move |status| (name, status)));
        versions.filter_map(move |(name, status)| Some((name, status.host(&host)?.phase)))
    }

    /// The hosts that other maintenances have started, or may turn out to have.
    pub fn under_way<'a>(
        &'a self,
        infra: &'a InfraName,
        besides: &'a MaintenanceName,
    ) -> impl Iterator<Item = (&'a HostName, HostPhase)> {
        let others = self
            .entries
            .iter()
            .filter(move |(name, it)| *name != besides && it.infra == *infra);
        let hosts = others
            .flat_map(|(_, it)| it.versions())
            .flat_map(|it| &it.hosts);
        hosts
            .filter(|it| it.phase.is_under_way() && !fault!("others-take-no-place"))
            .map(|it| (&it.name, it.phase))
    }
}

impl Core {
    pub(super) fn set_maintenances(&mut self, all: Vec<Arc<Maintenance>>) {
        if !std::mem::replace(&mut self.maintenances.synced, true) {
            self.touch_marked_hosts();
            self.touch_everything();
        }
        let mut gone = self.maintenances.entries.clone();
        for maintenance in all {
            let known = gone.remove(&maintenance.name);
            if known
                .as_ref()
                .is_none_or(|it| it.stored.version != maintenance.version)
            {
                self.set_maintenance(&maintenance.name.clone(), Some(maintenance));
            }
        }
        gone.keys()
            .for_each(|name| self.set_maintenance(name, None));
    }

    fn set_maintenance(&mut self, name: &MaintenanceName, new: Option<Arc<Maintenance>>) {
        let known = self.maintenances.entries.get(name);
        let new = new.map(|stored| {
            let known = known.filter(|it| it.stored.uid == stored.uid);
            let mut orders = known.map(|it| it.orders.clone()).unwrap_or_default();
            orders.retain(|(host, order)| stored.accept(host, order) == Ok(true));
            let infra = stored.status.infra.as_ref().or(stored.spec.infra.as_ref());
            Entry {
                infra: infra.unwrap_or(&self.settings.home_infra).clone(),
                sent: Vec::new(),
                writing: false,
                written_at: known.map_or(Timestamp::MIN, |it| it.written_at),
                orders,
                stored,
            }
        });
        self.latest_epoch = new
            .iter()
            .map(|it| it.stored.status.epoch)
            .fold(self.latest_epoch, u64::max);
        let old = put(&mut self.maintenances.entries, name, new.clone());
        let terms = |it: &Option<Entry>| {
            it.as_ref()
                .map(|it| (it.stored.spec.clone(), it.stored.unreadable.clone()))
        };
        let same_terms = terms(&old) == terms(&new);
        for (entry, other, present) in [(&old, &new, false), (&new, &old, true)] {
            let Some(entry) = entry else { continue };
            for host in &entry.stored.status.hosts {
                let id = entry.host_id(host);
                let unfinished = present && host.phase != HostPhase::Done;
                self.maintenances.by_host.set(&id, name, unfinished);
                let acts_on = |it: &'_ HostStatus| {
                    (
                        it.phase,
                        it.emergency,
                        it.notice.clone(),
                        it.boot_id.clone(),
                    )
                };
                let other = other
                    .as_ref()
                    .and_then(|it| it.stored.status.host(&host.name));
                if !same_terms || other.map(acts_on) != Some(acts_on(host)) {
                    self.touch_host(&id);
                }
            }
        }
        if !same_terms {
            self.touch_marked_hosts();
        }
        self.maintenances.dirty = true;
    }

    pub(super) fn maintenance_write_failed(&mut self, name: &MaintenanceName, version: &str) {
        let entry = self.maintenances.entries.get_mut(name);
        if let Some(entry) = entry.filter(|it| it.stored.version == version) {
            entry.writing = false;
        }
    }

    /// Accepts an order to release a host or to leave it out. It counts once the maintenance shows it.
    pub fn release_host(
        &mut self,
        name: &MaintenanceName,
        host: HostName,
        order: Order,
    ) -> Result<(), ReleaseRefused> {
        let entry = self
            .maintenances
            .entries
            .get_mut(name)
            .ok_or(ReleaseRefused::Unknown)?;
        if entry.stored.accept(&host, &order)? {
            entry.orders.push((host, order));
            self.maintenances.dirty = true;
        }
        Ok(())
    }

    /// Returns the maintenances whose status is to be written.
    pub(super) fn decide_maintenances(&mut self, now: Timestamp) -> Vec<Maintenance> {
        let active = self
            .maintenances
            .entries
            .values()
            .filter(|it| it.is_active());
        let mut active: Vec<_> = active.cloned().collect();
        if !self.maintenances.dirty || active.is_empty() || self.maintenances.stand_still {
            return Vec::new();
        }
        if let Some(until) = self.maintenances.rests_until.filter(|until| *until > now) {
            self.timers.set(&Timer::Maintenances, Some(until));
            return Vec::new();
        }
        self.maintenances.dirty = false;
        let hosts: usize = active.iter().map(|it| it.stored.status.hosts.len()).sum();
        let rest = REST_PER_HOST * i32::try_from(hosts).unwrap_or(0);
        self.maintenances.rests_until = Some(after(now, rest));

        // A leader first writes every status, which makes its predecessor's late writes fail.
        let may_start = active.iter().all(|it| it.stored.status.epoch == self.epoch);
        active.sort_by_key(|it| (it.stored.spec.within.is_none(), it.stored.status.started_at));
        let clock = Clock::new(now);
        for entry in &active {
            // Steering begins at this time, also while a write is under way.
            let Maintenance { spec, status, .. } = &*entry.stored;
            if spec
                .not_before
                .is_some_and(|time| clock.passed(time) && time >= entry.written_at)
            {
                self.dirty
                    .hosts
                    .extend(status.hosts.iter().map(|it| entry.host_id(it)));
            }
        }
        let idle = active.iter().filter(|it| !it.writing);
        let writes: Vec<_> = idle
            .filter_map(|it| self.step_maintenance(it, may_start, rest, &clock))
            .collect();
        // What one has sent counts for the others already.
        if !writes.is_empty() && active.len() > 1 {
            clock.wake_at(after(now, rest.max(REST_PER_HOST)));
        }
        self.timers.set(&Timer::Maintenances, clock.wake());
        writes
    }

    fn step_maintenance(
        &mut self,
        entry: &Entry,
        may_start: bool,
        rest: SignedDuration,
        clock: &Clock,
    ) -> Option<Maintenance> {
        let stored = &*entry.stored;
        let mut status = stored.status.clone();
        for (name, order) in &entry.orders {
            let hosts = status.hosts.iter_mut().filter(|it| it.name == *name);
            hosts.for_each(|it| it.released = Some(order.clone()));
        }
        let cx = Context {
            core: self,
            maintenance: stored,
            spec: &stored.spec,
            infra: &entry.infra,
            may_start,
            clock,
        };
        for (name, request) in maintenance::step(&mut status, &cx) {
            let infra = entry.infra.clone();
            self.request_survey(HostId { infra, name }, request);
        }

        let can_wait = || {
            status.decides_as(&stored.status)
                && !clock.passed(after(entry.written_at, SHOW_INTERVAL + rest * 10))
        };
        if status.epoch == self.epoch
            && entry.sent.is_empty()
            && (status == stored.status || can_wait())
        {
            return None;
        }
        status.version = STATUS_VERSION;
        status.epoch = self.epoch;
        status.revision += 1;
        let entry = self.maintenances.entries.get_mut(&stored.name)?;
        let phases = |it: &Status| it.hosts.iter().map(|it| it.phase).collect::<Vec<_>>();
        entry
            .sent
            .retain(|earlier| phases(earlier) != phases(&status));
        entry.sent.push(Arc::new(status.clone()));
        entry.writing = true;
        entry.written_at = clock.now;
        Some(Maintenance {
            status,
            ..stored.clone()
        })
    }

    /// One that is still unanswered stands, unless other hosts have begun or ended meanwhile.
    fn request_survey(&mut self, id: HostId, request: SurveyRequest) {
        let (asked, answered) = (
            self.maintenances.requests.get(&id),
            self.maintenances.surveys.get(&id),
        );
        let open = asked.filter(|asked| answered.is_none_or(|(answered, _)| answered != *asked));
        if open.is_none_or(|it| (&it.beside, it.hosts_out) != (&request.beside, request.hosts_out))
        {
            self.maintenances.requests.insert(id.clone(), request);
            self.dirty.hosts.insert(id);
        }
    }
}
