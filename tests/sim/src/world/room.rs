//! What the hosts have room for, and how the infra actuator hands that out.

use super::{Run, Vm, World};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Room {
    Unchecked,
    Fits,
    None,
}

/// The free places on each host.
pub struct Places(Vec<usize>);

impl Places {
    fn find(&self, world: &World, vm: &Vm) -> Option<usize> {
        let own = vm.live().and_then(|vmi| vmi.host);
        (0..self.0.len()).find(|&host| {
            self.0[host] > 0
                && world.hosts[host].infra == vm.infra
                && own != Some(host)
                && vm.pinned.is_none_or(|pinned| pinned == host)
        })
    }

    /// Whether a host other than its own has a place for the VM, or holds one already.
    pub fn fit(&self, world: &World, vm: &Vm) -> bool {
        vm.target().is_some() || self.find(world, vm).is_some()
    }

    fn take(&mut self, world: &World, vm: &Vm) -> bool {
        if vm.target().is_some() {
            return true;
        }
        let host = self.find(world, vm);
        host.inspect(|&host| self.0[host] -= 1).is_some()
    }
}

impl Vm {
    /// It has no place, and it or its successor is about to ask for one.
    pub fn is_on_its_way(&self) -> bool {
        let starts = self.run == Run::Always || self.start_requested || self.restarting;
        let replaced = self
            .machine
            .as_ref()
            .is_some_and(|it| it.deleting && !it.succeeded);
        match self.live() {
            _ if replaced => true,
            Some(vmi) => vmi.host.is_none(),
            None => self.is_wanted() && starts,
        }
    }
}

impl World {
    /// The VMIs on a host, and the target pods of migrations.
    pub fn load(&self, host: usize) -> usize {
        let places = self.vms.iter().flat_map(|vm| [vm.host(), vm.target()]);
        places.filter(|it| *it == Some(host)).count()
    }

    /// What is left on the schedulable hosts, but for `without`, once those on their way are there.
    pub fn places(&self, without: &[usize]) -> Places {
        let mut free: Vec<_> = self
            .hosts
            .iter()
            .map(|it| if it.cordoned { 0 } else { it.capacity })
            .collect();
        without.iter().for_each(|&host| free[host] = 0);
        for host in self
            .vms
            .iter()
            .flat_map(|vm| [vm.host(), vm.target()])
            .flatten()
        {
            free[host] = free[host].saturating_sub(1);
        }
        let mut places = Places(free);
        for vm in self.vms.iter().filter(|vm| vm.is_on_its_way()) {
            places.take(self, vm);
        }
        places
    }

    /// The answer for each of `vms`, which compete in that order.
    pub fn room_for(&self, vms: &[usize], without: &[usize]) -> Vec<Room> {
        let mut places = self.places(without);
        let room = vms.iter().map(|&vm| &self.vms[vm]).map(|vm| {
            if !self.infras[vm.infra].checks_room {
                Room::Unchecked
            } else if vm.is_on_its_way() || places.take(self, vm) {
                Room::Fits
            } else {
                Room::None
            }
        });
        room.collect()
    }

    /// A VM that was promised a place keeps it. The others go by how long they have been marked.
    pub(super) fn hand_out_room(&mut self) {
        let marked_at = |vm: &Vm| Some(vm.live().filter(|vmi| vmi.mark.is_some())?.marked_at);
        let mut marked = Vec::new();
        for (index, vm) in self.vms.iter_mut().enumerate() {
            match marked_at(vm) {
                Some(_) if !vm.neighbour => marked.push(index),
                _ => vm.room = Room::Unchecked,
            }
        }
        if marked.is_empty() {
            return;
        }
        marked.sort_by_key(|&vm| (self.vms[vm].room != Room::Fits, marked_at(&self.vms[vm])));
        for (room, vm) in self.room_for(&marked, &[]).into_iter().zip(marked) {
            if self.vms[vm].room != room {
                self.edit_vm(vm).room = room;
            }
        }
    }

    /// Other workloads take all that is free.
    pub fn fill_hosts(&mut self, infra: usize) {
        for host in 0..self.hosts.len() {
            if self.hosts[host].infra == infra {
                self.set_capacity(host, self.load(host));
            }
        }
    }

    pub fn set_capacity(&mut self, host: usize, capacity: usize) {
        self.hosts[host].capacity = capacity;
        self.changed(super::Change::Host(host));
    }
}
