//! The dry run's clusters: how each event shows in the core's view.

use std::sync::Arc;

use super::{DryRun, Event, MOMENT};
use crate::{
    GuestId, HostName, Input, NodeName, VmId,
    clock::after,
    machine::{MachineId, Remediation},
    view::{InfraUpdate, Migration, MigrationState, Node, Vm},
};

impl DryRun {
    /// Does what a drain's eviction does.
    pub(super) fn mark(&mut self, id: &VmId) {
        let Some(subject) = self.subjects.get(id).cloned() else {
            return;
        };
        self.edit_vm(id, |vm| {
            vm.preflight = Some(Box::new(subject.preflight.unwrap_or_default()));
            if let Some(vmi) = &mut vm.vmi {
                vmi.mark = Some(subject.host.name);
            }
        });
    }

    pub(super) fn on_event(&mut self, event: Event) {
        match event {
            Event::Marked(id) => self.mark(&id),
            Event::Reported(target, generation, report) => {
                self.apply(Input::Report(target, generation, report))
            }
            Event::MigrationStarts(id, name) => {
                // At the slowest it fails at the last moment, which earns it another attempt.
                if let Some(Vm {
                    guest: Some(guest),
                    vmi: Some(vmi),
                    ..
                }) = self.core.fleet.vm(&id)
                {
                    let window = self.core.rules(guest).migration_window(vmi);
                    self.schedule(
                        after(self.now, window - MOMENT * 2),
                        Event::MigrationFails(id.clone(), name.clone()),
                    );
                }
                let migration = Migration {
                    name,
                    state: MigrationState::Started,
                    ..Migration::default()
                };
                self.edit_vm(&id, |vm| vm.migrations = vec![migration]);
            }
            Event::MigrationFails(id, name) => self.edit_vm(&id, |vm| {
                let own = vm.migrations.iter_mut().filter(|it| it.name == name);
                own.for_each(|it| it.state = MigrationState::Failed);
            }),
            Event::Moves(id) => {
                self.left.entry(id.clone()).or_insert(self.now);
                self.edit_vm(&id, |vm| {
                    vm.migrations.clear();
                    if let Some(vmi) = &mut vm.vmi {
                        (vmi.host, vmi.mark, vmi.migrating, vmi.post_copy) =
                            (Some(elsewhere()), None, false, false);
                    }
                });
            }
            Event::Returns(id) => self.boot(&id),
            Event::Removed(id) => {
                if let Some((guest, name, _)) = self.node_of(&id) {
                    self.apply(Input::GuestUpdate(guest, vec![(name, None)]));
                }
                if let Some(gone) = self.core.fleet.vm(&id).and_then(Vm::machine) {
                    self.apply(Input::Machine(gone, None));
                }
                self.set_vm(&id, None);
            }
            Event::Replaced(old, replaced) => {
                let (mut vm, mut machine) = *replaced;
                let name: Arc<str> = format!("{}-next", old.name).into();
                let pools = &self.core.fleet.guests[&machine.guest].pools;
                let newest = machine
                    .pool
                    .as_ref()
                    .and_then(|pool| pools.get(pool).next_back());
                machine.created = after(
                    newest.map_or(machine.created, |(created, _)| {
                        machine.created.max(*created)
                    }),
                    MOMENT,
                );
                machine.remediation = Remediation::Allowed;
                machine.detachment = None;
                let guest = machine.guest.clone();
                if let Some((.., node)) = self.node_of(&old) {
                    let node = Node {
                        cordoned: false,
                        cordon: None,
                        held: false,
                        provider_id: String::new(),
                        instance_id: String::new(),
                        system_uuid: String::new(),
                        hostname: String::new(),
                        announced: false,
                        ..node
                    };
                    self.apply(Input::GuestUpdate(
                        guest.clone(),
                        vec![(name.as_ref().into(), Some(node))],
                    ));
                }

                (vm.capk_machine, vm.node_name) = (Some(name.clone()), Some(name.as_ref().into()));
                self.apply(Input::Machine(
                    MachineId {
                        namespace: guest.namespace,
                        name: name.clone(),
                    },
                    Some(machine),
                ));
                let new = VmId {
                    name,
                    ..old.clone()
                };
                self.set_vm(&new, Some(vm));
                self.boot(&new);
            }
        }
    }

    /// Gives a VM a new VMI on another host, and its node a new boot.
    fn boot(&mut self, id: &VmId) {
        let address = vec![format!("address of {id}")];
        let boot = format!("boot {}", self.scheduled);
        self.edit_vm(id, |vm| {
            let (uid, host, addresses) = (boot.as_str().into(), Some(elsewhere()), address.clone());
            vm.vmi = Some(crate::view::Vmi {
                uid,
                host,
                ready: true,
                addresses,
                ..Default::default()
            });
        });
        if let Some((guest, name, _)) = self.node_of(id) {
            self.edit_node(&guest, &name, |node| {
                (node.ready, node.boot_id, node.addresses) = (true, boot, address)
            });
        }
    }

    fn node_of(&self, id: &VmId) -> Option<(GuestId, NodeName, Node)> {
        let guest = self.core.fleet.vm(id)?.guest.clone()?;
        let (name, node) = self.core.fleet.synced_guest(&guest)?.node_of(id)?;
        Some((guest, name.clone(), node.clone()))
    }

    fn set_vm(&mut self, id: &VmId, vm: Option<Vm>) {
        self.apply(Input::InfraUpdate(
            id.infra.clone(),
            InfraUpdate {
                vms: vec![(id.clone(), vm)],
                ..InfraUpdate::default()
            },
        ));
    }

    pub(super) fn edit_vm(&mut self, id: &VmId, change: impl FnOnce(&mut Vm)) {
        if let Some(mut vm) = self.core.fleet.vm(id).cloned() {
            change(&mut vm);
            self.set_vm(id, Some(vm));
        }
    }

    pub(super) fn edit_node(
        &mut self,
        guest: &GuestId,
        name: &NodeName,
        change: impl FnOnce(&mut Node),
    ) {
        if let Some(mut node) = self
            .core
            .fleet
            .synced_guest(guest)
            .and_then(|guest| guest.nodes.get(name))
            .cloned()
        {
            change(&mut node);
            self.apply(Input::GuestUpdate(
                guest.clone(),
                vec![(name.clone(), Some(node))],
            ));
        }
    }
}

/// No host can have this name.
fn elsewhere() -> HostName {
    "another host".into()
}
