//! Hosts, `kubectl drain`, and the life of a VMI.

use decant_core::VmiUid;

use super::{Address, Change, Event, Run, Stage, Vmi, World};
use crate::agenda::{Agenda, Ms, SECOND, emit};

impl World {
    pub fn drain(&mut self, host: usize, agenda: &mut Agenda) {
        (self.hosts[host].cordoned, self.hosts[host].draining) = (true, true);
        self.changed(Change::Host(host));
        for (index, vm) in self.vms.iter().enumerate() {
            if vm.vmi.as_ref().is_some_and(|vmi| vmi.host == Some(host)) {
                agenda.after(1..60, Event::Evict(index));
            }
        }
    }

    /// A tool such as kured, whose last try is the only one that it lets run.
    pub fn try_drain(&mut self, host: usize, tries: u8, agenda: &mut Agenda) {
        emit!(agenda, "a tool drains {}", self.hosts[host].id);
        self.drain(host, agenda);
        if let Some(tries) = tries.checked_sub(1) {
            agenda.after(8 * SECOND..40 * SECOND, Event::DrainTimesOut(host, tries));
        }
    }

    pub(super) fn time_out(&mut self, host: usize, tries: u8, agenda: &mut Agenda) {
        emit!(agenda, "the drain of {} times out", self.hosts[host].id);
        self.uncordon(host, agenda);
        agenda.after(SECOND..40 * SECOND, Event::Drain(host, tries));
    }

    /// The marks stay.
    pub fn uncordon(&mut self, host: usize, agenda: &mut Agenda) {
        (self.hosts[host].cordoned, self.hosts[host].draining) = (false, false);
        self.changed(Change::Host(host));
        self.reschedule(agenda);
    }

    /// Has all that waits for a host try again.
    pub fn reschedule(&mut self, agenda: &mut Agenda) {
        for index in 0..self.vms.len() {
            let vm = &self.vms[index];
            if let Some(vmi) = vm.live().filter(|vmi| vmi.unschedulable) {
                agenda.after(100..5 * SECOND, Event::Boot(index, vmi.uid.clone()));
            }
            if vm.neighbour && vm.live().is_some_and(|vmi| vmi.mark.is_some()) {
                agenda.after(100..5 * SECOND, Event::Evict(index));
            }
            let unplaced = vm.vmims.iter().position(|it| it.is_unschedulable());
            if let Some(vmim) = unplaced
                && let Some(target) = self.schedule(index, agenda)
            {
                let vmim = &mut self.vms[index].vmims[vmim];
                vmim.target = Some(target);
                let next = Event::Advance(index, vmim.name.clone(), Stage::Scheduling);
                agenda.after(100..5 * SECOND, next);
                self.changed(Change::Vmims(index));
            }
        }
    }

    pub(super) fn evict(&mut self, vm: usize, agenda: &mut Agenda) {
        let it = &self.vms[vm];
        // KubeVirt goes on with its own evacuation whoever has set the mark.
        let evacuating = it.neighbour && it.live().is_some_and(|vmi| vmi.mark.is_some());
        if it.host().is_some_and(|host| {
            self.hosts[host].draining || (evacuating && self.hosts[host].mark.is_some())
        }) {
            self.evict_once(vm, agenda);
        }
    }

    /// An eviction leaves a mark that is there as it is.
    pub(super) fn evict_once(&mut self, vm: usize, agenda: &mut Agenda) {
        let Some(host) = self.vms[vm].host() else {
            return;
        };
        if self.vms[vm].vmi.iter().any(|vmi| vmi.mark.is_none()) {
            self.mark(vm, host, false, agenda.now);
        }
        let it = &self.vms[vm];
        let idle = it.is_up() && it.vmims.iter().all(|vmim| vmim.is_finished());
        if it.neighbour && idle && self.schedule(vm, agenda).is_some() {
            agenda.count("evacuation by KubeVirt");
            self.create_vmim(vm, format!("kubevirt-{}", agenda.serial()), agenda);
        }
    }

    pub fn mark(&mut self, vm: usize, host: usize, descheduled: bool, now: Ms) {
        self.edit_vmi(vm, |vmi| {
            vmi.mark = Some(host);
            vmi.marked_at = now;
            vmi.descheduled = descheduled;
        });
    }

    /// A drain that is still running marks it again at its next try.
    pub fn clear_mark(&mut self, vm: usize, agenda: &mut Agenda) {
        self.edit_vmi(vm, |vmi| vmi.mark = None);
        agenda.after(1..5 * SECOND, Event::Evict(vm));
    }

    pub fn delete_vmi(&mut self, vm: usize, agenda: &mut Agenda) {
        let Some(uid) = self.vms[vm].live().map(|vmi| vmi.uid.clone()) else {
            return;
        };
        self.edit_vmi(vm, |vmi| (vmi.terminating, vmi.ready) = (true, false));
        let shutdown = agenda.pick(&[100, 5 * SECOND, 60 * SECOND]);
        agenda.after(10..shutdown, Event::Terminated(vm, uid));
        agenda.after(40 * SECOND..50 * SECOND, Event::MissHeartbeats(vm));
    }

    /// The VMI stays until a run strategy or a start replaces it.
    pub fn finish_vmi(&mut self, vm: usize, agenda: &mut Agenda) {
        self.edit_vmi(vm, |vmi| (vmi.finished, vmi.ready) = (true, false));
        agenda.after(40 * SECOND..50 * SECOND, Event::MissHeartbeats(vm));
        if self.vms[vm].run == Run::Always {
            self.delete_vmi(vm, agenda);
        }
    }

    /// Its VMIMs go with it.
    pub(super) fn terminated(&mut self, vm: usize, uid: &VmiUid, agenda: &mut Agenda) {
        if self.vms[vm].vmi.as_ref().is_some_and(|vmi| vmi.uid == *uid) {
            emit!(agenda, "the VMI of {} is gone", self.vms[vm].id);
            let gone = self.edit_vm(vm);
            (gone.vmi, gone.vmims) = (None, Vec::new());
            self.changed(Change::Vmims(vm));
            self.fill_slots(agenda);
            self.reschedule(agenda);
            agenda.after(10..40, Event::Start(vm));
        }
    }

    /// The `start` subresource, which is refused while there is a VMI.
    pub fn request_start(&mut self, vm: usize, agenda: &mut Agenda) {
        if self.vms[vm].vmi.is_none() {
            let vm_object = self.edit_vm(vm);
            (vm_object.start_requested, vm_object.stopped) = (true, false);
            agenda.after(10..100, Event::Start(vm));
        }
    }

    pub(super) fn start(&mut self, vm: usize, agenda: &mut Agenda) {
        let it = &self.vms[vm];
        if it.vmi.is_none()
            && it.is_wanted()
            && !it.changing_volumes
            && (it.run == Run::Always || it.start_requested)
        {
            let uid = self.new_vmi(vm, agenda);
            agenda.after(500..40 * SECOND, Event::Boot(vm, uid));
        }
    }

    pub(super) fn new_vmi(&mut self, vm: usize, agenda: &mut Agenda) -> VmiUid {
        let uid = VmiUid::from(format!("vmi-{}", agenda.serial()));
        let vm = self.edit_vm(vm);
        vm.start_requested = false;
        vm.restarting = false;
        vm.vmi = Some(Vmi {
            uid: uid.clone(),
            version: 0,
            host: None,
            mark: None,
            marked_at: 0,
            descheduled: false,
            unschedulable: false,
            ready: false,
            terminating: false,
            finished: false,
            migration: None,
            migrating: false,
            post_copy: false,
        });
        uid
    }

    pub(super) fn boot(&mut self, vm: usize, uid: &VmiUid, agenda: &mut Agenda) {
        let it = &self.vms[vm];
        let waits = |vmi: &Vmi| vmi.uid == *uid && vmi.host.is_none();
        if !it.live().is_some_and(waits) {
            return;
        }
        let Some(host) = self.schedule(vm, agenda).filter(|_| !it.disks_missing) else {
            if it.live().is_some_and(|vmi| !vmi.unschedulable) {
                emit!(agenda, "no host takes {}", it.id);
                self.edit_vmi(vm, |vmi| vmi.unschedulable = true);
            }
            return;
        };
        emit!(agenda, "{} boots on {}", it.id, self.hosts[host].id);
        // kubeadm has written the old address into etcd's manifest.
        let moved = it.etcd && it.address == Address::Changes && self.guests[it.guest].kubeadm;
        let booted_before = it.machine.as_ref().is_some_and(|machine| machine.joined);
        self.vms[vm].etcd_dead = moved && booted_before;
        self.edit_vmi(vm, |vmi| {
            vmi.host = Some(host);
            vmi.ready = true;
            vmi.unschedulable = false;
        });
        agenda.after(SECOND..60 * SECOND, Event::Join(vm, uid.clone()));
        self.fill_slots(agenda);
    }

    /// A schedulable host for the VM, other than the one it is on. One with our taint comes last.
    pub(super) fn schedule(&self, vm: usize, agenda: &mut Agenda) -> Option<usize> {
        let vm = &self.vms[vm];
        let hosts = (0..self.hosts.len()).filter(|&host| {
            self.hosts[host].infra == vm.infra
                && !self.hosts[host].cordoned
                && self.load(host) < self.hosts[host].capacity
                && vm.pinned.is_none_or(|pinned| pinned == host)
                && vm.vmi.as_ref().is_none_or(|vmi| vmi.host != Some(host))
        });
        let preferred = hosts
            .clone()
            .filter(|&host| self.hosts[host].mark.is_none());
        agenda.any(preferred).or_else(|| agenda.any(hosts))
    }
}
