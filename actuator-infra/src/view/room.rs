//! Hands out room to the VMs that have to leave, so that no two are promised the same place.
//!
//! The order is: what is on its way already, then the VMs that were promised a place before, then
//! the rest by the age of their marks. A newly marked VM joins the end of the last allocation.

use std::{
    collections::{BTreeSet, HashMap, HashSet},
    sync::Arc,
    time::Instant,
};

use decant_proto::v1::{Room, RoomState};
use decant_runtime::k8s::Key;

use super::{Entry, View, coverage::Sight, survey::Bases};
use crate::{
    objects::{Host, Pod, Shape, Symbol},
    room::{Board, Demand, Pods},
};

/// An allocation is followed by a rest this many times as long, so that a busy cluster cannot keep
/// the agent from its commands.
const REST: u32 = 10;
/// Plans that are asked for at the same time, beyond which they are worked out again.
const PLANS: usize = 4;

#[derive(Default)]
pub struct Rooms {
    pub pods: Pods,
    shapes: HashSet<Arc<Shape>>,
    /// How many shapes were in use at the last sweep.
    shapes_in_use: usize,
    /// The VMs that are marked or migrating, numbered in the order in which that was seen.
    pub movers: HashMap<Key, u64>,
    /// Grows with each change that can matter.
    pub version: u64,
    current: Option<Allocation>,
    plans: Vec<(BTreeSet<String>, Allocation)>,
    pub(super) surveys: Bases,
}

pub(super) struct Allocation {
    pub board: Board,
    pub verdicts: HashMap<Key, Verdict>,
    /// What has been placed on each host.
    pub arrivals: HashMap<Symbol, Vec<Demand>>,
    version: u64,
    rests_until: Instant,
}

#[derive(PartialEq)]
pub(super) struct Verdict {
    pub room: Room,
    pub host: Option<Symbol>,
}

impl Verdict {
    /// Places a VM, if it has a demand.
    pub fn of(board: &mut Board, demand: Option<&Demand>, preferred: Option<Symbol>) -> Self {
        let placed = demand.map(|demand| (board.place(demand, preferred), &demand.pod.launcher));
        let host = placed.as_ref().and_then(|(host, _)| host.clone().ok());
        let room = match placed {
            None => unchecked("its VMI has no launcher pod"),
            Some((Err(lack), _)) => room(RoomState::None, lack),
            Some((_, Some(launcher))) if launcher.has_resource_claims => {
                unchecked("its devices come from ResourceClaims")
            }
            Some(_) => room(RoomState::Fits, String::new()),
        };
        Self { room, host }
    }
}

impl Allocation {
    fn is_usable(&self, version: u64) -> bool {
        self.version == version || Instant::now() < self.rests_until
    }

    fn add(&mut self, key: &Key, demand: Option<Demand>, preferred: Option<Symbol>) {
        let verdict = Verdict::of(&mut self.board, demand.as_ref(), preferred);
        if let Some((host, demand)) = verdict.host.zip(demand) {
            self.arrivals.entry(host).or_default().push(demand);
        }
        self.verdicts.insert(key.clone(), verdict);
    }
}

fn room(state: RoomState, message: String) -> Room {
    Room {
        state: state.into(),
        message,
    }
}

fn unchecked(why: &str) -> Room {
    room(RoomState::Unspecified, why.to_owned())
}

impl Rooms {
    /// Has the next allocation made at once.
    pub fn reset(&mut self) {
        self.current = None;
        self.plans.clear();
        self.surveys = Bases::default();
    }

    #[cfg(test)]
    pub fn skip_rest(&mut self) {
        self.current
            .iter_mut()
            .for_each(|it| it.rests_until = Instant::now());
    }

    /// Lets the pod share its shape with its like.
    fn intern(&mut self, mut pod: Pod) -> Arc<Pod> {
        match self.shapes.get(&pod.shape) {
            Some(shape) => pod.shape = shape.clone(),
            None => drop(self.shapes.insert(pod.shape.clone())),
        }
        if self.shapes.len() > 2 * self.shapes_in_use {
            self.shapes.retain(|shape| Arc::strong_count(shape) > 1);
            self.shapes_in_use = self.shapes.len();
        }
        Arc::new(pod)
    }
}

impl View {
    pub(super) fn set_pod(&mut self, key: &Key, pod: Option<Pod>) {
        if self.rooms.pods.get(key).map(Arc::as_ref) == pod.as_ref() {
            return;
        }
        self.rooms.version += 1;
        let old = self.rooms.pods.remove(key);
        let new = pod.map(|pod| self.rooms.intern(pod));
        let vm = |pod: &Pod| {
            let name = pod.launcher.as_ref()?.vm.clone();
            Some(Key {
                namespace: key.namespace.clone(),
                name,
            })
        };
        if let Some(vm) = old.as_deref().and_then(vm) {
            self.edit(&vm, |entry| entry.pods.retain(|pod| pod.key != *key));
        }
        let Some(pod) = new else { return };
        self.rooms.pods.insert(pod.clone());
        if let Some(vm) = vm(&pod).filter(|vm| self.coverage.watches_vm(vm)) {
            self.edit(&vm, |entry| entry.pods.push(pod));
        }
    }

    pub(super) fn demand(&self, entry: &Entry) -> Option<Demand> {
        Demand::of_vm(
            entry.vm.as_deref(),
            entry.vmi.as_deref()?,
            &entry.pods,
            self,
        )
    }

    /// Whether it will take a place on another host without another word from the decider.
    pub(super) fn is_on_its_way(&self, key: &Key, entry: &Entry) -> bool {
        let kubevirt_evacuates = entry.vmi.as_ref().is_some_and(|vmi| {
            entry.must_leave()
                && !vmi.identity.is_external(self.external_by_default())
                && vmi.state.not_migratable.is_empty()
                && self.is_drained(&vmi.state.host)
        });
        !self.reservations.has(key) && (entry.is_migrating() || kubevirt_evacuates)
    }

    fn is_drained(&self, host: &str) -> bool {
        self.hosts.get(host).is_some_and(|host| host.is_drained())
    }

    /// With `leaving`, it supposes that those hosts are drained too.
    pub(super) fn allocate(&self, leaving: &BTreeSet<String>) -> Allocation {
        self.allocate_without(leaving, None)
    }

    /// Hosts that are `closed` keep their VMs, and take no more.
    pub(super) fn allocate_without(
        &self,
        leaving: &BTreeSet<String>,
        closed: Option<fn(&Host) -> bool>,
    ) -> Allocation {
        let began = Instant::now();
        let earlier = self.rooms.current.as_ref().map(|current| &current.verdicts);
        let promised = |key: &Key| earlier?.get(key)?.host;
        let is_leaving = |entry: &Entry| {
            entry
                .vmi
                .as_ref()
                .is_some_and(|vmi| leaving.contains(&vmi.state.host))
        };

        let residents = leaving.iter().filter_map(|host| self.residents.get(host));
        let staying = residents
            .flatten()
            .filter(|key| !self.rooms.movers.contains_key(key));
        let keys = self.rooms.movers.keys().chain(staying);
        let mut vms: Vec<_> = keys
            .filter_map(|key| self.entries.get_key_value(key))
            .collect();
        vms.retain(|(key, entry)| {
            let waits = entry.must_leave() && self.checked.contains(key);
            !self.reservations.has(key)
                && (waits || is_leaving(entry) || self.is_on_its_way(key, entry))
        });
        vms.sort_by_cached_key(|(key, entry)| {
            let vmi = entry.vmi.as_deref();
            let drained =
                is_leaving(entry) || vmi.is_some_and(|vmi| self.is_drained(&vmi.state.host));
            let ours = entry
                .identity()
                .and_then(|it| it.guest(key, self.external_by_default()))
                .is_some();
            (
                (
                    entry.target_host().is_none(),
                    !self.is_on_its_way(key, entry),
                    ours,
                ),
                // A mark that outlived its drain may stay for weeks, and must not keep the room.
                !drained,
                promised(key).is_none(),
                vmi.and_then(|vmi| vmi.marked_at)
                    .unwrap_or(jiff::Timestamp::MAX),
                (
                    self.rooms.movers.get(key).copied().unwrap_or(u64::MAX),
                    *key,
                ),
            )
        });
        let reserved = self
            .reserved()
            .map(|(key, _, demand)| (key, Some(demand), None));
        let rest = vms
            .into_iter()
            .map(|(key, entry)| (key, self.demand(entry), entry.target_host()));
        let vms: Vec<_> = reserved.chain(rest).collect();

        let closed = closed
            .into_iter()
            .flat_map(|is_closed| self.hosts.values().filter(move |host| is_closed(host)));
        let closed: HashSet<_> = closed.map(|host| Symbol::of(&host.name)).collect();
        let mut board = Board::new(&self.hosts, self.rooms.pods.clone(), |host| {
            leaving.contains(host) || (!closed.is_empty() && closed.contains(&Symbol::of(host)))
        });
        let counted: HashSet<_> = vms
            .iter()
            .flat_map(|(_, demand, _)| demand)
            .flat_map(|it| &it.replaces)
            .collect();
        let mut waiting = board.waiting_pods();
        waiting.retain(|it| !counted.contains(&it.pod.key));
        let mut allocation = Allocation {
            board,
            verdicts: HashMap::new(),
            arrivals: HashMap::new(),
            version: self.rooms.version,
            rests_until: began,
        };
        for pod in waiting {
            // One that finds no host takes no room.
            if let Ok(host) = allocation.board.place(&pod, None) {
                allocation.arrivals.entry(host).or_default().push(pod);
            }
        }
        for (key, demand, target) in vms {
            // A closed host keeps what the scheduler has put there already.
            if target.is_none_or(|host| !closed.contains(&host)) {
                allocation.add(key, demand, target.or(promised(key)));
            }
        }
        allocation.rests_until = Instant::now() + began.elapsed() * REST;
        allocation
    }

    /// Brings the verdicts up to date, or as near as the rest allows.
    pub(super) fn refresh_room(&mut self) {
        self.rooms.surveys.expire();
        if self.checked.is_empty() {
            self.rooms.current = None;
        }
        if self.checked.is_empty() || self.partial.is_some() || self.coverage.room() != Sight::Clear
        {
            return;
        }
        let version = self.rooms.version;
        if !self
            .rooms
            .current
            .as_ref()
            .is_some_and(|current| current.is_usable(version))
        {
            let new = self.allocate(&BTreeSet::new());
            let old = self.rooms.current.as_ref().map(|old| &old.verdicts);
            let changed = |key: &&Key| old.and_then(|old| old.get(*key)) != new.verdicts.get(*key);
            self.recheck(self.checked.iter().filter(changed).cloned().collect());
            self.rooms.current = Some(new);
        }
        let Some(mut current) = self.rooms.current.take() else {
            return;
        };
        for key in self
            .touched
            .keys()
            .filter(|key| self.checked.contains(*key))
        {
            if let Some(entry) = self.entries.get(key).filter(|entry| entry.must_leave())
                && !current.verdicts.contains_key(key)
            {
                current.add(key, self.demand(entry), None);
            }
        }
        self.rooms.current = Some(current);
    }

    /// When [`View::take_delta`] may have something to say though nothing else has changed.
    pub fn next_wake(&self) -> Option<Instant> {
        let active = self.partial.is_none() && self.coverage.room() == Sight::Clear;
        let outdated = self
            .rooms
            .current
            .as_ref()
            .filter(|it| active && it.version != self.rooms.version);
        outdated
            .map(|it| it.rests_until)
            .into_iter()
            .chain(self.reservations.next_expiry())
            .min()
    }

    /// The verdict on a VM that has to leave. An error while the pods are being listed.
    pub(super) fn room(&self, key: &Key, entry: &Entry) -> Result<Option<Room>, String> {
        let current = self.rooms.current.as_ref();
        self.verdict(current.and_then(|it| it.verdicts.get(key)), entry)
    }

    pub(super) fn verdict(
        &self,
        allocated: Option<&Verdict>,
        entry: &Entry,
    ) -> Result<Option<Room>, String> {
        match (self.coverage.room(), entry.unschedulable_target()) {
            (Sight::Awaited(gap), _) => Err(gap),
            (Sight::Denied(why), _) => Ok(Some(unchecked(&why))),
            (Sight::Clear, Some(lack)) => Ok(Some(room(RoomState::None, lack))),
            (Sight::Clear, None) => Ok(allocated.map(|it| it.room.clone())),
        }
    }

    /// The verdict on a VM if all of `leaving` were drained. A plan asks about its VMs one by one,
    /// and all are answered from one allocation.
    pub fn room_in_plan(
        &mut self,
        key: &Key,
        leaving: BTreeSet<String>,
    ) -> Result<Option<Room>, String> {
        let version = self.rooms.version;
        self.rooms.plans.retain(|(_, plan)| plan.is_usable(version));
        let knows =
            |(hosts, plan): &(_, Allocation)| *hosts == leaving && plan.verdicts.contains_key(key);
        if self.coverage.room() == Sight::Clear && !self.rooms.plans.iter().any(knows) {
            self.rooms.plans.truncate(PLANS - 1);
            self.rooms
                .plans
                .insert(0, (leaving.clone(), self.allocate(&leaving)));
        }
        let plan = self
            .rooms
            .plans
            .iter()
            .find(|plan| knows(plan))
            .map(|(_, plan)| plan);
        let entry = self
            .entries
            .get(key)
            .ok_or_else(|| format!("there is no VM {key}"))?;
        self.verdict(plan.and_then(|it| it.verdicts.get(key)), entry)
    }
}
