//! All that one leader has been told, and the plain questions that can be asked of it.

use std::collections::{BTreeMap, BTreeSet};

use decant_core::{
    EvacuationId, GuestId, HostId, InfraName, Input, NodeName, VmId, Written,
    command::{Action, Command, Dispatch, Target},
    machine::{Fence, Machine, MachineId},
    record::Phase,
    view::{
        GuestUpdate, InfraUpdate, MigrationLimits, MigrationState, Node, Outcome, Owner, Room, Vm,
        Vmi,
    },
};
use jiff::{SignedDuration, Timestamp};

use super::Case;
use crate::terms::PlainPolicy;

/// Whether a view is complete, and since when that has been so or not.
#[derive(Clone, Copy)]
pub struct Presence {
    pub synced: bool,
    pub since: Timestamp,
}

pub struct Knowledge {
    grace: SignedDuration,
    unheard: Presence,
    infras: BTreeMap<InfraName, Presence>,
    guests: BTreeMap<GuestId, (Presence, BTreeMap<NodeName, Node>)>,
    machines_presence: Presence,
    /// When the Machines were last lost.
    machines_lost: Timestamp,
    /// When it last heard of anything that may close a breaker.
    pub reassured: Timestamp,
    pub policies: BTreeMap<GuestId, PlainPolicy>,
    pub paused: BTreeSet<InfraName>,
    pub limits: BTreeMap<InfraName, MigrationLimits>,
    pub hosts: BTreeMap<HostId, bool>,
    pub vms: BTreeMap<VmId, Vm>,
    pub machines: BTreeMap<MachineId, Machine>,
    commands: BTreeMap<Target, (u64, Command, Option<Outcome>)>,
}

impl Presence {
    fn set(&mut self, synced: bool, now: Timestamp) {
        if self.synced != synced {
            *self = Self { synced, since: now };
        }
    }
}

impl Knowledge {
    pub fn new(now: Timestamp, grace: SignedDuration) -> Self {
        let unheard = Presence {
            synced: false,
            since: now,
        };
        Self {
            grace,
            unheard,
            infras: BTreeMap::new(),
            guests: BTreeMap::new(),
            machines_presence: unheard,
            machines_lost: now,
            reassured: now,
            policies: BTreeMap::new(),
            paused: BTreeSet::new(),
            limits: BTreeMap::new(),
            hosts: BTreeMap::new(),
            vms: BTreeMap::new(),
            machines: BTreeMap::new(),
            commands: BTreeMap::new(),
        }
    }

    pub fn on_input(&mut self, input: &Input, now: Timestamp) {
        let reassures = match input {
            Input::Control(..) | Input::Written(_, Written::Conflict(_)) => true,
            Input::Record(record) => record.status.phase == Phase::Migrated,
            Input::InfraSnapshot(_, update) | Input::InfraUpdate(_, update) => {
                let vms = update.vms.iter().flat_map(|(_, vm)| vm);
                vms.flat_map(|vm| &vm.migrations)
                    .any(|it| it.state == MigrationState::Succeeded)
            }
            _ => false,
        };
        if reassures {
            self.reassured = now;
        }
        match input {
            Input::Control(infra, control) if control.pause.is_some() => {
                self.paused.insert(infra.clone());
            }
            Input::Control(infra, _) => drop(self.paused.remove(infra)),
            Input::IdleSince(_)
            | Input::Pool(..)
            | Input::Maintenances(_)
            | Input::MaintenanceNotWritten(..)
            | Input::Survey(..) => {}
            Input::InfraSnapshot(infra, update) => {
                self.on_input(&Input::InfraLost(infra.clone()), now);
                self.vms.retain(|id, _| id.infra != *infra);
                self.infras
                    .entry(infra.clone())
                    .and_modify(|it| it.set(true, now));
                self.update_infra(infra, update);
            }
            Input::InfraUpdate(infra, update) => self.update_infra(infra, update),
            Input::InfraLost(infra) => {
                let presence = self.infras.entry(infra.clone()).or_insert(self.unheard);
                presence.set(false, now);
                (self.commands).retain(|it, _| !matches!(it, Target::Vm(id) if id.infra == *infra));
            }
            Input::GuestSnapshot(guest, update) => {
                self.on_input(&Input::GuestLost(guest.clone()), now);
                self.guests
                    .entry(guest.clone())
                    .and_modify(|it| it.0.set(true, now));
                self.update_guest(guest, update);
            }
            Input::GuestUpdate(guest, update) => self.update_guest(guest, update),
            Input::GuestLost(guest) => {
                let mut presence = self.guest(guest);
                presence.set(false, now);
                self.guests
                    .insert(guest.clone(), (presence, BTreeMap::new()));
                (self.commands).retain(|it, _| !matches!(it, Target::Node(id, _) if id == guest));
            }
            Input::Report(target, generation, report) => {
                if let Some(it) = self
                    .commands
                    .get_mut(target)
                    .filter(|it| it.0 == *generation)
                {
                    it.2 = Some(report.outcome);
                }
            }
            Input::Machine(id, machine) => put(&mut self.machines, id, machine),
            Input::MachinesSynced(synced) => {
                if self.machines_presence.synced && !synced {
                    self.machines_lost = now;
                }
                self.machines_presence.set(*synced, now);
            }
            Input::Policies(_) | Input::Record(_) | Input::RecordLost(_) | Input::Written(..) => {}
        }
    }

    fn update_infra(&mut self, infra: &InfraName, update: &InfraUpdate) {
        self.limits
            .extend(update.limits.map(|it| (infra.clone(), it)));
        for (name, host) in &update.hosts {
            let (infra, name) = (infra.clone(), name.clone());
            put(
                &mut self.hosts,
                &HostId { infra, name },
                &host.as_ref().map(|it| it.cordoned),
            );
        }
        for (id, vm) in &update.vms {
            put(&mut self.vms, id, vm);
        }
    }

    fn update_guest(&mut self, guest: &GuestId, update: &GuestUpdate) {
        if let Some((_, nodes)) = self.guests.get_mut(guest) {
            update
                .iter()
                .for_each(|(name, node)| put(nodes, name, node));
        }
    }

    pub fn commanded(&mut self, dispatch: &Dispatch) {
        let command = dispatch.command.clone();
        let command = command.map(|command| (dispatch.generation, command, None));
        put(&mut self.commands, &dispatch.target, &command);
    }

    /// Whether the dispatch asks for what is being asked for already.
    pub fn stands(&self, dispatch: &Dispatch) -> bool {
        let standing = self.commands.get(&dispatch.target).map(|it| &it.1.action);
        standing == dispatch.command.as_ref().map(|it| &it.action)
    }

    /// Whether a command of the evacuation has had no report yet.
    pub fn awaits_report(&self, id: &EvacuationId) -> bool {
        let mut commands = self.commands.values();
        commands.any(|(_, command, outcome)| {
            command.evacuation.as_ref() == Some(id) && outcome.is_none()
        })
    }

    pub fn infra(&self, infra: &InfraName) -> Presence {
        self.infras.get(infra).copied().unwrap_or(self.unheard)
    }

    pub fn guest(&self, guest: &GuestId) -> Presence {
        self.guests.get(guest).map_or(self.unheard, |it| it.0)
    }

    /// `None` unless the guest is in view.
    pub fn nodes(&self, guest: &GuestId) -> Option<&BTreeMap<NodeName, Node>> {
        let (presence, nodes) = self.guests.get(guest)?;
        presence.synced.then_some(nodes)
    }

    pub fn within_grace(&self, since: Timestamp, now: Timestamp) -> bool {
        now < since + self.grace
    }
}

fn put<K: Ord + Clone, V: Clone>(map: &mut BTreeMap<K, V>, key: &K, value: &Option<V>) {
    match value {
        Some(value) => map.insert(key.clone(), value.clone()),
        None => map.remove(key),
    };
}

impl<'a> Case<'a> {
    pub fn vm(&self) -> Option<&'a Vm> {
        self.known.vms.get(&self.record.spec.vm())
    }

    /// The record's own VMI, unless it is gone or on its way out.
    pub fn vmi(&self) -> Option<&'a Vmi> {
        let vmi = self.vm()?.vmi.as_ref()?;
        (vmi.uid == self.record.spec.vmi.uid && !vmi.terminating).then_some(vmi)
    }

    /// The VMI that has followed it.
    pub fn new_vmi(&self) -> Option<&'a Vmi> {
        let vmi = self.vm()?.vmi.as_ref()?;
        (vmi.uid != self.record.spec.vmi.uid).then_some(vmi)
    }

    pub fn has_left(&self) -> bool {
        let host = self.vmi().and_then(|vmi| vmi.host.as_ref());
        host.is_some_and(|host| *host != self.record.spec.host)
    }

    pub fn in_post_copy(&self) -> bool {
        self.vmi().is_some_and(|vmi| vmi.post_copy)
    }

    pub fn host_cordoned(&self) -> Option<bool> {
        self.known.hosts.get(&self.record.spec.host()).copied()
    }

    pub fn is_granted(&self) -> bool {
        let spec = &self.record.spec;
        self.terms.admits(&spec.guest, &spec.vm())
    }

    pub fn is_paused(&self) -> bool {
        self.known.paused.contains(&self.record.spec.infra)
    }

    pub fn in_emergency(&self) -> bool {
        self.checker.excuse_emergency(self.record)
    }

    pub fn is_forced(&self) -> bool {
        self.record.status.is_forced() && self.checker.was_forced(&self.record.id)
    }

    pub fn machine(&self) -> Option<&'a Machine> {
        self.known.machines.get(&self.record.spec.machine()?)
    }

    pub fn is_unfenced(&self) -> bool {
        self.record.spec.machine.is_some()
            && !self.terms.acts_unfenced
            && self.machine().is_none_or(|it| it.fence != Fence::InForce)
    }

    pub fn is_observed(&self) -> bool {
        self.terms.observe || self.is_unfenced()
    }

    pub fn lacks_room(&self) -> bool {
        self.record.status.detached.is_none()
            && self.vm().is_some_and(|vm| {
                vm.preflight
                    .iter()
                    .any(|it| matches!(it.room, Room::None(_)))
                    || vm
                        .unfinished_migrations()
                        .any(|it| it.unschedulable.is_some())
            })
    }

    /// It can come back only on its own host.
    pub fn is_pinned(&self) -> bool {
        let preflight = self.vm().and_then(|vm| vm.preflight.as_ref());
        preflight.is_some_and(|it| it.pinned.is_some())
            || (self.terms.stops_in_place && self.lacks_room())
    }

    pub fn is_member(&self) -> bool {
        let mut nodes = self.nodes().into_iter().flat_map(|it| it.values());
        self.vm().is_some_and(|vm| vm.control_plane)
            || self
                .record
                .status
                .node
                .iter()
                .any(|node| node.control_plane)
            || nodes.any(|node| node.control_plane || node.etcd)
    }

    pub fn owner(&self) -> Option<Owner> {
        self.vm().map(|vm| vm.owner)
    }

    /// `None` until the actuator has looked.
    pub fn disks_missing(&self) -> Option<bool> {
        Some(!self.vm()?.preflight.as_ref()?.disk_problems.is_empty())
    }

    /// The guest's nodes, if they are in view and the VM may know of them.
    pub fn nodes(&self) -> Option<&'a BTreeMap<NodeName, Node>> {
        (self.known.nodes(&self.record.spec.guest)).filter(|_| self.is_granted())
    }

    pub fn node(&self) -> Option<&'a Node> {
        self.nodes()?.get(&self.record.status.node.as_ref()?.name)
    }

    /// The infra cluster is out of view, or Cluster API is and may still be waited for.
    pub fn is_blind(&self) -> bool {
        let known = self.known;
        let unknown = !known.machines_presence.synced
            || self.machine().is_some_and(|it| it.fence == Fence::Unknown);
        !known.infra(&self.record.spec.infra).synced
            || (self.record.spec.machine.is_some()
                && unknown
                && known.within_grace(known.machines_lost, self.now))
    }

    /// The guest's agent has been away for less than the grace time.
    pub fn guest_just_left(&self) -> bool {
        let guest = self.known.guest(&self.record.spec.guest);
        self.is_granted() && !guest.synced && self.known.within_grace(guest.since, self.now)
    }

    /// The same, or it has had no time to follow the infra actuator back.
    pub fn guest_is_awaited(&self) -> bool {
        let infra = self.known.infra(&self.record.spec.infra);
        self.guest_just_left()
            || (self.nodes().is_none() && self.known.within_grace(infra.since, self.now))
    }

    /// How this evacuation's present command for `target` is going, if `is` picks that command.
    pub fn outcome(&self, target: &Target, is: impl FnOnce(&Action) -> bool) -> Option<Outcome> {
        let (_, command, outcome) = self.known.commands.get(target)?;
        let ours = command.evacuation.as_ref() == Some(&self.record.id);
        outcome.filter(|_| ours && is(&command.action))
    }

    pub fn vm_outcome(&self) -> Option<Outcome> {
        self.outcome(&Target::Vm(self.record.spec.vm()), |_| true)
    }

    pub fn has_passed(&self, time: Option<Timestamp>) -> bool {
        time.is_some_and(|time| time <= self.now)
    }
}
