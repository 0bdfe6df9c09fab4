//! VMIMs: their admission, KubeVirt's slots, their behaviour and what deleting one does.

use super::{Change, Event, Vm, World};
use crate::agenda::{Agenda, MINUTE, Ms, SECOND, emit};

/// A VMIM's name and the time of its creation, which together serve as its UID.
pub type VmimId = (String, Ms);

#[derive(Clone)]
pub struct Vmim {
    pub name: String,
    created: Ms,
    pub stage: Stage,
    pub withdrawn: bool,
    pub ended: Option<Ms>,
    /// A ResourceQuota keeps it Pending.
    pub held_up: bool,
    behaviour: Behaviour,
    source: Option<usize>,
    pub(super) target: Option<usize>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Stage {
    Pending,
    /// It holds a slot, and has not reached the VMI.
    Scheduling,
    Running,
    /// The VMI is on its new host, and the VMIM does not say so yet.
    Moved,
    Succeeded,
    Failed,
}

#[derive(Clone, Copy, PartialEq)]
enum Behaviour {
    Succeeds,
    Slow,
    Fails,
    NeverStarts,
    /// It runs until KubeVirt's timeout ends it.
    Diverges,
    /// It runs until it is deleted.
    Hangs,
    PostCopy,
}

impl Vmim {
    pub fn id(&self) -> VmimId {
        (self.name.clone(), self.created)
    }

    pub fn is(&self, id: &VmimId) -> bool {
        (&self.name, self.created) == (&id.0, id.1)
    }

    pub fn is_finished(&self) -> bool {
        matches!(self.stage, Stage::Succeeded | Stage::Failed)
    }

    pub fn holds_slot(&self) -> bool {
        self.stage != Stage::Pending && !self.is_finished()
    }

    pub fn is_unschedulable(&self) -> bool {
        self.stage == Stage::Scheduling && self.target.is_none()
    }
}

impl Vm {
    /// The host on which a migration holds a place for it.
    pub fn target(&self) -> Option<usize> {
        let moving = |it: &&Vmim| matches!(it.stage, Stage::Scheduling | Stage::Running);
        self.vmims.iter().filter(moving).find_map(|it| it.target)
    }
}

impl World {
    /// Admission is the caller's. A VMIM names its VMI by name alone.
    pub fn create_vmim(&mut self, vm: usize, name: String, agenda: &mut Agenda) {
        let it = &self.vms[vm];
        let busy = it.busy && self.node_of(vm).is_some_and(|node| node.has_pods);
        let held_up = self.guests[it.guest].quota_full && !it.neighbour;
        let behaviour = match agenda.rng.u8(..100) {
            _ if self.faultless => Behaviour::Succeeds,
            0..50 if it.neighbour => Behaviour::Slow,
            _ if it.neighbour => Behaviour::Succeeds,
            _ if self.infras[it.infra].broken => Behaviour::Fails,
            _ if busy => Behaviour::Diverges,
            0..18 => Behaviour::Fails,
            18..30 => Behaviour::Slow,
            30..38 => Behaviour::NeverStarts,
            38..45 => Behaviour::Hangs,
            45..53 => Behaviour::PostCopy,
            _ => Behaviour::Succeeds,
        };
        emit!(agenda, "VMIM {name} of {} exists", self.vms[vm].id);
        self.vms[vm].vmims.push(Vmim {
            name,
            created: agenda.now,
            stage: Stage::Pending,
            withdrawn: false,
            ended: None,
            held_up,
            behaviour,
            source: None,
            target: None,
        });
        self.changed(Change::Vmims(vm));
        self.fill_slots(agenda);
    }

    pub fn set_quota(&mut self, guest: usize, full: bool, agenda: &mut Agenda) {
        self.guests[guest].quota_full = full;
        for index in 0..self.vms.len() {
            let vm = &mut self.vms[index];
            if !full && vm.guest == guest && vm.vmims.iter().any(|it| it.held_up) {
                vm.vmims.iter_mut().for_each(|it| it.held_up = false);
                self.changed(Change::Vmims(index));
            }
        }
        self.fill_slots(agenda);
    }

    /// Gives the free slots to pending VMIMs: to KubeVirt's own first, and then in no order.
    pub(super) fn fill_slots(&mut self, agenda: &mut Agenda) {
        loop {
            let urgent = self.startable().find(|it| self.vms[it.0].neighbour);
            let Some((vm, index, source)) = urgent.or_else(|| agenda.any(self.startable())) else {
                return;
            };
            let target = self.schedule(vm, agenda);
            let vmim = &mut self.vms[vm].vmims[index];
            (vmim.stage, vmim.source, vmim.target) = (Stage::Scheduling, Some(source), target);
            let delay = match target {
                None => 5 * MINUTE,
                Some(_) if self.faultless => 200,
                Some(_) => agenda.pick(&[200, 5 * SECOND, 25 * SECOND]),
            };
            let next = Event::Advance(vm, vmim.name.clone(), Stage::Scheduling);
            agenda.after(delay / 2..delay, next);
            self.changed(Change::Vmims(vm));
        }
    }

    fn startable(&self) -> impl Iterator<Item = (usize, usize, usize)> {
        self.vms.iter().enumerate().filter_map(|(index, vm)| {
            let pending = vm.vmims.iter().position(|vmim| {
                vmim.stage == Stage::Pending
                    && !vmim.withdrawn
                    && !vmim.held_up
                    && vmim.behaviour != Behaviour::NeverStarts
            })?;
            let source = vm.live().filter(|vmi| vmi.ready)?.host?;
            let free = !vm.vmims.iter().any(Vmim::holds_slot) && !self.slots_are_full(source);
            free.then_some((index, pending, source))
        })
    }

    /// Whether KubeVirt's limits keep a migration from this host Pending.
    pub fn slots_are_full(&self, host: usize) -> bool {
        let infra = self.hosts[host].infra;
        let vms = self.vms.iter().filter(|vm| vm.infra == infra);
        let running = vms
            .flat_map(|vm| &vm.vmims)
            .filter(|vmim| vmim.holds_slot());
        let limits = self.infras[infra].limits;
        running.clone().count() >= limits.per_cluster
            || running.filter(|vmim| vmim.source == Some(host)).count() >= limits.per_host
    }

    pub fn delete_vmim(&mut self, vm: usize, name: &str, agenda: &mut Agenda) {
        let mut vmims = self.vms[vm].vmims.iter_mut();
        let Some(vmim) = vmims.find(|vmim| vmim.name == name && !vmim.withdrawn) else {
            return;
        };
        emit!(agenda, "VMIM {name} is deleted in {:?}", vmim.stage);
        vmim.withdrawn = true;
        let mut delay = 100;
        if vmim.stage == Stage::Running && vmim.behaviour != Behaviour::PostCopy {
            // The handler may finish anyway, and may be slow to hear of the abort.
            vmim.behaviour =
                agenda.pick(&[Behaviour::Fails, Behaviour::Fails, Behaviour::Succeeds]);
            delay = agenda.pick(&[100, 10 * SECOND, 3 * MINUTE]);
        }
        if vmim.stage != Stage::Running || vmim.behaviour != Behaviour::PostCopy {
            agenda.after(10..delay, Event::Advance(vm, name.to_owned(), vmim.stage));
        }
        self.changed(Change::Vmims(vm));
    }

    /// The VM's migration goes into post-copy, or succeeds, at once.
    pub fn hurry(&mut self, vm: usize, post_copy: bool, agenda: &mut Agenda) -> Option<()> {
        let mut vmims = self.vms[vm].vmims.iter_mut();
        let vmim = vmims.find(|it| it.holds_slot() && it.stage != Stage::Moved)?;
        vmim.behaviour = if post_copy {
            Behaviour::PostCopy
        } else {
            Behaviour::Succeeds
        };
        let name = vmim.name.clone();
        self.advance(vm, &name, Stage::Scheduling, agenda);
        self.advance(vm, &name, Stage::Running, agenda);
        Some(())
    }

    pub(super) fn advance(&mut self, vm: usize, name: &str, from: Stage, agenda: &mut Agenda) {
        let it = &self.vms[vm];
        let mut vmims = it.vmims.iter();
        let Some(index) = vmims.position(|vmim| vmim.name == name && vmim.stage == from) else {
            return;
        };
        let Vmim {
            withdrawn,
            behaviour,
            target,
            ..
        } = it.vmims[index];
        let id = it.vmims[index].id();
        let post_copy = it.live().is_some_and(|vmi| vmi.post_copy);
        let timeout = it.migration_timeout;
        let (stage, delay) = match from {
            Stage::Succeeded | Stage::Failed => {
                self.vms[vm].vmims.remove(index);
                return self.changed(Change::Vmims(vm));
            }
            Stage::Moved => (Stage::Succeeded, None),
            _ if !it.is_up() || target.is_none() => (Stage::Failed, None),
            Stage::Pending | Stage::Scheduling if withdrawn => (Stage::Failed, None),
            Stage::Pending | Stage::Scheduling => match behaviour {
                Behaviour::Hangs => (Stage::Running, None),
                Behaviour::Slow => (Stage::Running, Some(1..timeout)),
                Behaviour::Diverges | Behaviour::PostCopy => {
                    (Stage::Running, Some(timeout..timeout + SECOND))
                }
                _ if self.faultless => (Stage::Running, Some(1..10 * SECOND)),
                _ => (Stage::Running, Some(1..30 * SECOND)),
            },
            Stage::Running if matches!(behaviour, Behaviour::Fails | Behaviour::Diverges) => {
                (Stage::Failed, None)
            }
            Stage::Running if behaviour == Behaviour::PostCopy && !post_copy => {
                (Stage::Running, Some(1..agenda.pick(&[MINUTE, 20 * MINUTE])))
            }
            Stage::Running => (Stage::Moved, Some(1..100)),
        };
        emit!(agenda, "VMIM {name} of {} is {stage:?}", it.id);
        match (from, stage) {
            (Stage::Running, Stage::Running) => self.edit_vmi(vm, |vmi| vmi.post_copy = true),
            (_, Stage::Running) => self.edit_vmi(vm, |vmi| {
                (vmi.migration, vmi.migrating) = (Some(id), true);
            }),
            (_, Stage::Moved) => {
                self.edit_vmi(vm, |vmi| vmi.host = target);
                self.clear_mark(vm, agenda);
            }
            (Stage::Running | Stage::Moved, _) => {
                self.edit_vmi(vm, |vmi| (vmi.migrating, vmi.post_copy) = (false, false));
            }
            _ => {}
        }
        let vmim = &mut self.vms[vm].vmims[index];
        vmim.stage = stage;
        let finished = vmim.is_finished();
        vmim.ended = finished.then_some(agenda.now);
        if let Some(delay) = delay.or((finished && withdrawn).then_some(1..60)) {
            agenda.after(delay, Event::Advance(vm, name.to_owned(), stage));
        }
        if finished {
            self.changed(Change::Vmims(vm));
            self.fill_slots(agenda);
            self.reschedule(agenda);
        }
    }
}
