//! A Machine that is detached from its MachineSet, and what the set does about it.

use decant_core::machine::Detachment;
use jiff::Timestamp;

use super::{Event, Vm, World};
use crate::agenda::{Agenda, SECOND, emit};

impl Vm {
    pub fn is_in_pool(&self) -> bool {
        let is_out = |it: Detachment| it.complete;
        self.machine
            .as_ref()
            .is_some_and(|it| !it.detached.is_some_and(is_out))
    }
}

impl World {
    pub fn detach(&mut self, vm: usize, newer_than: Timestamp, agenda: &mut Agenda) {
        agenda.count("Machine detached");
        self.edit_machine(vm, |it| {
            let newer_than = it.detached.map_or(newer_than, |it| it.newer_than);
            it.detached = Some(Detachment {
                complete: true,
                newer_than,
            });
            it.succeeded = true;
        });
        agenda.after(100..3 * SECOND, Event::FillPools(self.vms[vm].guest));
    }

    /// The set puts the labels back from a stale cache, before it has made a successor.
    pub fn take_back(&mut self, vm: usize) -> Option<()> {
        let alone = self.in_seat(self.vms[vm].seat).all(|it| it <= vm);
        self.vms[vm].machine.as_ref()?.detached.filter(|_| alone)?;
        self.edit_machine(vm, |it| {
            it.detached.iter_mut().for_each(|it| it.complete = false)
        });
        Some(())
    }

    pub fn put_back(&mut self, vm: usize, surplus: Option<&str>, agenda: &mut Agenda) {
        if self.vms[vm].machine.iter().all(|it| it.detached.is_none()) {
            return;
        }
        agenda.count("Machine put back");
        let guest = self.vms[vm].guest;
        let named = |it: &Vm| it.guest == guest && Some(&*it.id.name) == surplus;
        if let Some(surplus) = self.vms.iter().position(named) {
            self.edit_machine(surplus, |it| it.surplus = true);
        }
        self.edit_machine(vm, |it| {
            it.detached = None;
            it.succeeded = false;
        });
        agenda.after(100..3 * SECOND, Event::TrimPools(guest));
    }

    /// A set knows no seats. If the Machine that it removes is of another seat than the one that is
    /// filled twice, the newer of those two takes that seat over.
    pub(super) fn trim_pools(&mut self, guest: usize, agenda: &mut Agenda) {
        let stays = |it: &Vm| {
            it.guest == guest
                && it.is_in_pool()
                && it.machine.iter().all(|it| !it.deleting && !it.succeeded)
        };
        while !self.guests[guest].paused {
            let is_extra = |&vm: &usize| {
                let it = &self.vms[vm];
                stays(it)
                    && (self.vms[it.seat].retired
                        || self
                            .in_seat(it.seat)
                            .any(|other| other < vm && stays(&self.vms[other])))
            };
            let Some(extra) = (0..self.vms.len()).find(is_extra) else {
                return;
            };
            let is_marked = |it: &Vm| stays(it) && it.machine.iter().any(|it| it.surplus);
            let marked = self
                .vms
                .iter()
                .position(is_marked)
                .filter(|_| !is_marked(&self.vms[extra]));
            let going = marked
                .filter(|&vm| self.vms[vm].seat < extra)
                .unwrap_or(extra);
            (self.vms[extra].seat, self.vms[going].seat) =
                (self.vms[going].seat, self.vms[extra].seat);
            emit!(agenda, "the set removes Machine {}", self.vms[going].id);
            self.edit_machine(going, |it| it.succeeded = true);
            self.delete_machine(going, agenda);
        }
    }
}
