//! Cluster API: pools, the health check and the deletion of a Machine. Also what CAPK leaves of an
//! eviction that it began.

use std::collections::BTreeMap;

use decant_core::machine::{self, CapkEviction, Detachment, Fence, Remediation};

use super::{Change, Event, Naming, Room, Vm, World};
use crate::agenda::{Agenda, MINUTE, Ms, SECOND, emit, timestamp};

#[derive(Clone)]
pub struct Machine {
    pub created: Ms,
    pub deleting: bool,
    /// Cluster API is told neither to drain its node nor to wait for its volumes.
    pub skips_drain: bool,
    /// Its pool needs no new Machine in its place.
    pub succeeded: bool,
    pub remediation: Remediation,
    pub fence: Fence,
    pub eviction: Option<CapkEviction>,
    /// `None` unless a KubeadmControlPlane owns it.
    pub etcd_healthy: Option<bool>,
    /// Its node has been Ready at some time.
    pub joined: bool,
    /// It has our note, with the time of the newest Machine before it was detached.
    pub detached: Option<Detachment>,
    /// It has `delete-machine`.
    pub surplus: bool,
    unready_since: Option<Ms>,
}

impl Machine {
    pub fn new(created: Ms, fence: Fence) -> Self {
        Self {
            created,
            deleting: false,
            skips_drain: false,
            succeeded: false,
            remediation: Remediation::Allowed,
            fence,
            eviction: None,
            etcd_healthy: None,
            joined: false,
            detached: None,
            surplus: false,
            unready_since: None,
        }
    }
}

impl Vm {
    pub fn pool(&self) -> &'static str {
        if self.etcd { "members" } else { "workers" }
    }
}

impl World {
    /// The VM's Machine, as the decider's watch shows it.
    pub fn show_machine(&self, vm: usize) -> Option<machine::Machine> {
        let (vm, guest) = (&self.vms[vm], &self.guests[self.vms[vm].guest]);
        let it = vm.machine.as_ref()?;
        Some(machine::Machine {
            uid: vm.id.name.to_string(),
            guest: guest.id.clone(),
            pool: Some(vm.pool().to_owned()),
            paused: guest.paused,
            control_plane: vm.control_plane,
            kubeadm: vm.etcd && guest.kubeadm,
            etcd_healthy: it.etcd_healthy,
            skips_drain: it.skips_drain,
            hooks: Vec::new(),
            detachable: !vm.etcd,
            detachment: it.detached,
            surplus: it.surplus,
            created: timestamp(it.created),
            deleting: it.deleting,
            joining: !it.joined,
            remediation: it.remediation,
            fence: it.fence,
            eviction: it.eviction.clone(),
            ..Default::default()
        })
    }

    /// The seats of a guest that its pools are to fill.
    fn pooled_seats(&self, guest: usize) -> impl Iterator<Item = usize> {
        (0..self.vms.len()).filter(move |&seat| {
            let it = &self.vms[seat];
            (it.guest, it.seat) == (guest, seat) && it.machine_id.is_some() && !it.retired
        })
    }

    /// How many Machines each of the guest's pools asks for.
    pub fn replicas(&self, guest: usize) -> BTreeMap<&'static str, usize> {
        let mut replicas = BTreeMap::new();
        for (index, vm) in self.vms.iter().enumerate() {
            if vm.guest == guest && vm.machine_id.is_some() {
                *replicas.entry(vm.pool()).or_default() +=
                    usize::from(vm.seat == index && !vm.retired);
            }
        }
        replicas
    }

    /// How many Machines that serve the VM's pool is short of.
    pub fn lacking_in_pool_of(&self, vm: usize) -> usize {
        let (guest, pool) = (self.vms[vm].guest, self.vms[vm].pool());
        let serves = |&(index, it): &(usize, &Vm)| {
            (it.guest, it.pool()) == (guest, pool)
                && it.is_in_pool()
                && it.machine.iter().all(|it| !it.deleting)
                && self.works(index)
        };
        let serving = self.vms.iter().enumerate().filter(serves).count();
        self.replicas(guest)[pool].saturating_sub(serving)
    }

    /// Changes the VM's Machine, if it has one.
    pub fn edit_machine(&mut self, vm: usize, edit: impl FnOnce(&mut Machine)) {
        if let Some(machine) = &mut self.vms[vm].machine {
            edit(machine);
            self.changed(Change::Machine(vm));
        }
    }

    pub(super) fn update_machine_status(&mut self, vm: usize, agenda: &mut Agenda) {
        let (it, guest) = (&self.vms[vm], &self.guests[self.vms[vm].guest]);
        if it.machine.is_none() {
            return;
        }
        let ready = self.node_of(vm).is_some_and(|node| node.shown.ready);
        let etcd_healthy = (it.etcd && guest.kubeadm).then(|| self.member_is_up(vm));
        let (timeout, changed) = (
            guest.health_check,
            self.changes.contains(&Change::Machine(vm)),
        );
        let Some(machine) = &mut self.vms[vm].machine else {
            return;
        };
        machine.joined |= ready;
        if ready || !machine.joined {
            machine.unready_since = None;
        } else if machine.unready_since.is_none() || changed {
            let since = *machine.unready_since.get_or_insert(agenda.now);
            if let Some(timeout) = timeout {
                agenda.at(
                    (since + timeout).max(agenda.now + 10),
                    Event::HealthCheck(vm),
                );
            }
        }
        if machine.etcd_healthy != etcd_healthy {
            self.edit_machine(vm, |machine| machine.etcd_healthy = etcd_healthy);
        }
    }

    pub(super) fn check_health(&mut self, vm: usize, agenda: &mut Agenda) {
        let (it, guest) = (&self.vms[vm], &self.guests[self.vms[vm].guest]);
        let due = it.machine.as_ref().is_some_and(|machine| {
            let down = machine.unready_since.zip(guest.health_check);
            down.is_some_and(|(since, timeout)| since + timeout <= agenda.now)
                && machine.remediation == Remediation::Allowed
                && !machine.deleting
                && it.is_in_pool()
        });
        // A control plane replaces a member only if the others make a quorum.
        let others =
            (0..self.vms.len()).filter(|&other| other != vm && self.vms[other].guest == it.guest);
        let safe = !it.etcd || others.filter(|&other| self.member_is_up(other)).count() >= 2;
        if due && safe && !guest.paused {
            emit!(agenda, "the health check deletes Machine {}", it.id);
            agenda.count("Machine remediated");
            self.delete_machine(vm, agenda);
        }
    }

    /// Also has Cluster API look again at one that it is deleting already.
    pub fn delete_machine(&mut self, vm: usize, agenda: &mut Agenda) {
        self.edit_machine(vm, |machine| machine.deleting = true);
        agenda.after(100..30 * SECOND, Event::RemoveMachine(vm));
    }

    /// Cluster API drains the node within its PDBs, however long that takes. Then the VM is deleted,
    /// and Machine and Node may be gone while its VMI still runs.
    pub(super) fn remove_machine(&mut self, vm: usize, agenda: &mut Agenda) {
        let it = &self.vms[vm];
        let Some(machine) = it.machine.as_ref().filter(|it| it.deleting) else {
            return;
        };
        let (guest, name) = (it.guest, it.node.clone());
        let node = self
            .node_of(vm)
            .filter(|_| !machine.skips_drain && !it.removed);
        if let (Some(node), Some(name)) = (node, &name) {
            let blocked = node.blocked && node.has_pods;
            if !node.shown.cordoned {
                self.edit_node(guest, name, |node| node.shown.cordoned = true);
            }
            if blocked {
                return agenda.count("Cluster API's drain blocked");
            }
        }
        self.edit_vm(vm).removed = true;
        self.delete_vmi(vm, agenda);
        if self.vms[vm].vmi.is_some() && agenda.percent(70) {
            return agenda.after(SECOND..MINUTE, Event::RemoveMachine(vm));
        }
        emit!(agenda, "Machine {} is gone", self.vms[vm].id);
        self.vms[vm].machine = None;
        self.vms[vm].node = None;
        if let Some(name) = name {
            self.delete_node(guest, &name);
        }
        self.changed(Change::Machine(vm));
        self.fill_pools(guest, agenda);
    }

    /// A new Machine is made only once the old one is gone.
    pub(super) fn fill_pools(&mut self, guest: usize, agenda: &mut Agenda) {
        let is_empty = |seat: &usize| !self.in_seat(*seat).any(|vm| self.vms[vm].is_in_pool());
        let empty: Vec<_> = self.pooled_seats(guest).filter(is_empty).collect();
        if !self.guests[guest].paused {
            empty
                .into_iter()
                .for_each(|seat| self.add_machine(seat, agenda));
        }
    }

    /// The VMs that have filled a seat.
    pub fn in_seat(&self, seat: usize) -> impl Iterator<Item = usize> + Clone {
        (seat..self.vms.len()).filter(move |&vm| self.vms[vm].seat == seat)
    }

    fn add_machine(&mut self, seat: usize, agenda: &mut Agenda) {
        let (old, index) = (self.vms[seat].clone(), self.vms.len());
        let name = format!("{}r{index}", old.id.namespace);
        emit!(agenda, "Machine {name} is made in the place of {}", old.id);
        let mut peers = self.vms.iter().filter(|it| it.guest == old.guest);
        let fence = peers.find_map(|it| Some(it.machine.as_ref()?.fence));
        let mut new = Vm {
            labelled: true,
            node: Some(name.as_str().into()),
            naming: Naming::ProviderId,
            stopped: false,
            removed: false,
            start_requested: true,
            restarting: false,
            changing_volumes: false,
            etcd_dead: false,
            room: Room::Unchecked,
            vmi: None,
            vmims: Vec::new(),
            machine: Some(Machine::new(agenda.now, fence.unwrap_or(Fence::InForce))),
            capk_cordoned: false,
            ..old
        };
        new.id.name = name.into();
        if let Some(id) = &mut new.machine_id {
            id.name = new.id.name.clone();
        }
        self.vms.push(new);
        self.changed(Change::Machine(index));
        self.changed(Change::Vm(index));
        agenda.after(SECOND..30 * SECOND, Event::Start(index));
    }

    /// The pool asks for one worker less, and this one goes.
    pub fn scale_down(&mut self, vm: usize, agenda: &mut Agenda) -> Option<()> {
        let Vm {
            guest, seat, etcd, ..
        } = self.vms[vm];
        if etcd || self.vms[seat].retired || self.guests[guest].paused {
            return None;
        }
        self.vms[seat].retired = true;
        self.changed(Change::Pools(guest));
        for vm in self
            .in_seat(seat)
            .filter(|&vm| self.vms[vm].is_in_pool())
            .collect::<Vec<_>>()
        {
            self.edit_machine(vm, |machine| machine.succeeded = true);
            self.delete_machine(vm, agenda);
        }
        Some(())
    }

    /// A worker's successor is made first, and it goes once that has joined.
    pub fn roll_out(&mut self, vm: usize, agenda: &mut Agenda) -> Option<()> {
        let Vm {
            guest, seat, etcd, ..
        } = self.vms[vm];
        let machines = self
            .in_seat(seat)
            .filter(|&vm| self.vms[vm].machine.is_some());
        if etcd
            || machines.count() != 1
            || !self.vms[vm].is_in_pool()
            || self.vms[seat].retired
            || self.guests[guest].paused
        {
            return None;
        }
        self.edit_machine(vm, |machine| machine.succeeded = true);
        self.add_machine(seat, agenda);
        Some(())
    }

    pub(super) fn finish_rollout(&mut self, joined: usize, agenda: &mut Agenda) {
        let older = self
            .in_seat(self.vms[joined].seat)
            .filter(|&vm| vm < joined);
        for vm in older.collect::<Vec<_>>() {
            if self.vms[vm].is_in_pool() && self.vms[vm].machine.iter().any(|it| !it.deleting) {
                self.delete_machine(vm, agenda);
            }
        }
    }

    pub fn pause_pools(&mut self, guest: usize, paused: bool, agenda: &mut Agenda) {
        self.guests[guest].paused = paused;
        for vm in 0..self.vms.len() {
            if self.vms[vm].guest == guest {
                self.edit_machine(vm, |_| {});
            }
        }
        agenda.after(100..SECOND, Event::FillPools(guest));
        agenda.after(100..SECOND, Event::TrimPools(guest));
    }

    pub fn begin_capk_eviction(&mut self, vm: usize, agenda: &mut Agenda) {
        let mut time = || timestamp(agenda.within(-MINUTE..5 * MINUTE)).to_string();
        let (deadline, submission) = (time(), time());
        let submitted = agenda.pick(&[None, Some("draining"), Some("true"), Some(&submission)]);
        let cordoned = agenda.percent(60);
        if submitted == Some(&submission) && self.vms[vm].migratable && agenda.percent(70) {
            self.create_vmim(vm, format!("capk-{vm}"), agenda);
        }
        self.edit_machine(vm, |machine| {
            machine.eviction = Some(CapkEviction {
                deadline: Some(deadline),
                submitted: submitted.map(str::to_owned),
                cordoned,
            });
        });
        let it = &mut self.vms[vm];
        it.capk_cordoned = cordoned;
        if let (guest, Some(node), true) = (it.guest, it.node.clone(), cordoned) {
            self.edit_node(guest, &node, |node| node.shown.cordoned = true);
        }
    }
}
