//! Cluster API replacing a Machine, and what CAPK leaves of an eviction that it began.

use decant_core::machine::{CapkEviction, Machine, Remediation};

use super::{Change, Event, Naming, Vm, World};
use crate::agenda::{Agenda, MINUTE, SECOND, emit, timestamp};

impl World {
    /// Changes the VM's Machine, if it has one.
    pub fn edit_machine(&mut self, vm: usize, edit: impl FnOnce(&mut Machine)) {
        if let Some(machine) = &mut self.vms[vm].machine {
            edit(machine);
            self.changed(Change::Machine(vm));
        }
    }

    /// Its pool makes a new Machine at once.
    pub fn delete_machine(&mut self, vm: usize, agenda: &mut Agenda) {
        let old = self.vms[vm].clone();
        let Some(machine) = old.machine.clone().filter(|machine| !machine.deleting) else {
            return;
        };
        self.edit_machine(vm, |machine| machine.deleting = true);
        agenda.after(100..30 * SECOND, Event::RemoveMachine(vm));

        let index = self.vms.len();
        let name = format!("{}r{index}", old.id.namespace);
        emit!(agenda, "Machine {} gives way to {name}", old.id);
        let mut new = Vm {
            labelled: true,
            node: Some(name.as_str().into()),
            naming: Naming::ProviderId,
            stopped: false,
            removed: false,
            start_requested: true,
            vmi: None,
            vmims: Vec::new(),
            machine: Some(Machine {
                uid: name.clone(),
                created: timestamp(agenda.now),
                remediation: Remediation::Allowed,
                eviction: None,
                ..machine
            }),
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

    /// First the VM goes, then its Node and the Machine.
    pub(super) fn remove_machine(&mut self, vm: usize, agenda: &mut Agenda) {
        self.edit_vm(vm).removed = true;
        self.delete_vmi(vm, agenda);
        let it = &mut self.vms[vm];
        if it.vmi.is_some() {
            return agenda.after(SECOND..MINUTE, Event::RemoveMachine(vm));
        }
        it.machine = None;
        if let (guest, Some(node)) = (it.guest, it.node.take()) {
            self.delete_node(guest, &node);
        }
        self.changed(Change::Machine(vm));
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
