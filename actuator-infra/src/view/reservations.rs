//! Keeps a place for each VM from the moment that it is sent off until the scheduler has placed it.
//!
//! For most of that time no pod stands for it: the old one is shutting down and the next is not
//! made yet. The agent's loop admits one VM at a time, so each sees those before it.

use std::{
    collections::{BTreeMap, HashSet},
    time::{Duration, Instant},
};

use decant_runtime::k8s::Key;

use super::{Entry, View, coverage::Sight};
use crate::{
    objects::Symbol,
    room::{
        Board, Demand,
        contention::{self, Traveller},
    },
};

/// How long a place is kept once the old VMI has gone. A new Machine first has its disks cloned,
/// and after a scale-down none comes at all.
const KEPT_FOR: Duration = Duration::from_secs(600);
/// A VMIM stands for itself as soon as the watch shows it.
const KEPT_FOR_VMIM: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Departure {
    Migration,
    Restart,
    /// Its successor will have another name.
    Replacement,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Admission {
    /// With `reserved`, the caller must [`View::cancel_reservation`] unless the VM does leave.
    Granted {
        reserved: bool,
    },
    NoRoom(String),
    /// There may be room, but that is not certain yet.
    Wait(String),
}

impl Admission {
    pub const FREE: Self = Self::Granted { reserved: false };
}

struct Reservation {
    departure: Departure,
    vmi_uid: String,
    guest: Option<String>,
    demand: Demand,
    /// `None` while the old VMI shuts down, which may take any time.
    until: Option<Instant>,
}

#[derive(Default)]
pub struct Reservations(BTreeMap<Key, Reservation>);

impl Reservations {
    pub fn has(&self, key: &Key) -> bool {
        self.0.contains_key(key)
    }

    pub fn next_expiry(&self) -> Option<Instant> {
        self.0
            .values()
            .filter_map(|reservation| reservation.until)
            .min()
    }
}

impl Reservation {
    fn is_over(&self, entry: &Entry) -> bool {
        let old = entry
            .vmi
            .as_deref()
            .filter(|vmi| vmi.state.uid == self.vmi_uid);
        let stays = old.is_some_and(|vmi| !vmi.state.terminating && !entry.must_leave());
        let old_uid = Symbol::of(&self.vmi_uid);
        let placed = entry.pods.iter().any(|pod| {
            pod.host.is_some()
                && pod
                    .launcher
                    .as_ref()
                    .is_some_and(|launcher| launcher.vmi_uid != old_uid)
        });
        stays
            || placed
            || (self.departure == Departure::Migration && (old.is_none() || entry.is_migrating()))
    }
}

impl View {
    /// Decides whether a VM may set out now, and if so keeps a place for it.
    pub fn admit(&mut self, key: &Key, departure: Departure) -> Admission {
        let down = departure != Departure::Migration;
        let Some(entry) = self.entries.get(key) else {
            return Admission::FREE;
        };
        let has_disks = entry.vm.as_ref().is_some_and(|vm| !vm.disks.is_empty());
        match self.coverage.room() {
            Sight::Awaited(gap) if down => {
                return Admission::Wait(format!("room cannot be checked: {gap}"));
            }
            Sight::Clear if down && has_disks && !self.coverage.has_storage() => {
                return Admission::Wait(
                    "room cannot be checked while volumes are being listed".into(),
                );
            }
            Sight::Clear => {}
            Sight::Awaited(_) | Sight::Denied(_) => return Admission::FREE,
        }
        let Some(demand) = self.demand(entry) else {
            return Admission::FREE;
        };
        let held = self.reservations.0.get(key).map(|held| held.departure);
        let admitted = held.is_some_and(|held| !down || held != Departure::Migration);
        let any_down = || {
            self.reservations
                .0
                .values()
                .any(|it| it.departure != Departure::Migration)
        };
        if down || any_down() {
            let mut board = Board::new(&self.hosts, self.rooms.pods.clone(), |_| false);
            let hosts = match entry
                .unschedulable_target()
                .map_or_else(|| board.candidates(&demand), Err)
            {
                Ok(hosts) => hosts,
                Err(lack) if down => return Admission::NoRoom(lack),
                Err(_) => Vec::new(),
            };
            if !admitted && !hosts.is_empty() {
                let new = Traveller {
                    demand: demand.clone(),
                    hosts,
                    down,
                };
                let others = self.travellers(&mut board, &new.demand);
                if let Some(rival) = contention::rival(&board, &new, &others) {
                    let rival = rival.demand.name();
                    return Admission::Wait(format!(
                        "waiting until {rival} has a host, since the two may need the same one"
                    ));
                }
            }
        }
        if !admitted {
            self.reserve(key, departure, demand);
        }
        Admission::Granted {
            reserved: !admitted,
        }
    }

    pub fn cancel_reservation(&mut self, key: &Key) {
        self.reservations.0.remove(key);
        self.rooms.version += 1;
        self.follow_departure(key);
    }

    fn reserve(&mut self, key: &Key, departure: Departure, demand: Demand) {
        let Some(vmi) = self.entries.get(key).and_then(|entry| entry.vmi.as_deref()) else {
            return;
        };
        let kept_for = if departure == Departure::Migration {
            KEPT_FOR_VMIM
        } else {
            KEPT_FOR
        };
        let reservation = Reservation {
            departure,
            vmi_uid: vmi.state.uid.clone(),
            guest: vmi.identity.guest(key, self.external_by_default()),
            demand,
            until: (!vmi.state.terminating).then(|| Instant::now() + kept_for),
        };
        self.reservations.0.insert(key.clone(), reservation);
        self.rooms.version += 1;
    }

    /// Each reservation, and whether its VM is down.
    pub(super) fn reserved(&self) -> impl Iterator<Item = (&Key, bool, Demand)> {
        self.reservations.0.iter().map(|(key, reservation)| {
            let mut demand = reservation.demand.clone();
            let pods = self
                .entries
                .get(key)
                .into_iter()
                .flat_map(|entry| &entry.pods);
            demand.replaces.extend(pods.map(|pod| pod.key.clone()));
            (key, reservation.departure != Departure::Migration, demand)
        })
    }

    /// All but `own` that the scheduler has yet to place, and that some host could take.
    fn travellers(&self, board: &mut Board, own: &Demand) -> Vec<Traveller> {
        let movers = self
            .rooms
            .movers
            .keys()
            .filter_map(|key| self.entries.get_key_value(key));
        let moving = movers
            .filter(|(key, entry)| self.is_on_its_way(key, entry) && entry.target_host().is_none())
            .filter_map(|(_, entry)| self.demand(entry));
        let others = moving
            .chain(board.waiting_pods())
            .map(|demand| (false, demand));
        let all = self
            .reserved()
            .map(|(_, down, demand)| (down, demand))
            .chain(others);

        let mut counted: HashSet<_> = own.replaces.iter().cloned().collect();
        let mut travellers = Vec::new();
        for (down, demand) in all {
            if !counted.contains(&demand.pod.key)
                && let Ok(hosts) = board.candidates(&demand)
            {
                counted.extend(demand.replaces.iter().cloned());
                travellers.push(Traveller {
                    demand,
                    hosts,
                    down,
                });
            }
        }
        travellers
    }

    /// Call after each change of a VM. A marked VMI that is terminating gets a reservation too:
    /// it was forced, or deleted by an earlier process.
    pub(super) fn follow_departure(&mut self, key: &Key) {
        let Some(entry) = self.entries.get(key) else {
            if let Some(reservation) = self.reservations.0.get_mut(key) {
                reservation
                    .until
                    .get_or_insert_with(|| Instant::now() + KEPT_FOR);
            }
            return;
        };
        let terminating = entry.vmi.as_deref().filter(|vmi| vmi.state.terminating);
        let stopping = entry.vm.as_ref().is_none_or(|vm| vm.is_stopping());
        match self.reservations.0.get_mut(key) {
            Some(reservation) if reservation.is_over(entry) => self.cancel_reservation(key),
            Some(reservation) if reservation.departure == Departure::Migration => {}
            Some(reservation)
                if terminating.is_some_and(|vmi| vmi.state.uid == reservation.vmi_uid) =>
            {
                reservation.until = None;
            }
            Some(reservation) => drop(
                reservation
                    .until
                    .get_or_insert_with(|| Instant::now() + KEPT_FOR),
            ),
            None => {
                let Some(vmi) = terminating else { return };
                if !entry.must_leave() || entry.has_successor || self.partial.is_some() {
                    return;
                }
                let departure = match (stopping, vmi.identity.capk_machine.is_empty()) {
                    (false, _) => Departure::Restart,
                    (true, false) => Departure::Replacement,
                    (true, true) => return,
                };
                if let Some(demand) = self.demand(entry) {
                    self.reserve(key, departure, demand);
                }
            }
        }
    }

    /// A VM that has just been created takes over the place of one that its guest is replacing.
    pub(super) fn inherit_reservation(&mut self, key: &Key, guest: Option<String>) {
        let awaits = |it: &Reservation| it.departure == Departure::Replacement && it.guest == guest;
        let found = self
            .reservations
            .0
            .iter()
            .find(|(_, it)| awaits(it))
            .map(|(old, _)| old.clone());
        if let Some((old, mut reservation)) =
            found.and_then(|old| self.reservations.0.remove_entry(&old))
        {
            self.entries
                .entry(old)
                .and_modify(|entry| entry.has_successor = true);
            reservation.departure = Departure::Restart;
            reservation.until = None;
            self.reservations.0.insert(key.clone(), reservation);
        }
    }

    pub(super) fn expire_reservations(&mut self, now: Instant) {
        let before = self.reservations.0.len();
        self.reservations
            .0
            .retain(|_, it| it.until.is_none_or(|until| now < until));
        if self.reservations.0.len() < before {
            self.rooms.version += 1;
        }
    }
}
