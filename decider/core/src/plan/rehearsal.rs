//! The make-believe world of a plan: it drains the hosts and obeys the core's commands.

use std::{collections::BTreeMap, sync::Arc};

use jiff::{SignedDuration, Timestamp};

use super::Subject;
use crate::{
    Core, EvacuationId, GuestId, HostName, Input, NodeName, VmId, Written,
    clock::after,
    command::{Action, Commands, Dispatch, NodeIntent, Target, VmIntent},
    machine::{Machine, MachineCommand, MachineId, Remediation},
    matching::find_node,
    record::Record,
    view::{InfraUpdate, Migration, MigrationState, Node, Outcome, Report, Vm},
};

/// How long a thing takes that works at once. It only has to put events in order.
const MOMENT: SignedDuration = SignedDuration::from_millis(1);
/// Beyond the longest window that a policy can set, several times over.
const HORIZON: SignedDuration = SignedDuration::from_hours(5 * 366 * 24);
/// No evacuation needs a tenth of this, so the bound only guards against a fault of ours.
const ROUNDS_PER_EVACUATION: usize = 500;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Pace {
    Likely,
    Slowest,
}

enum Event {
    Marked(VmId),
    MigrationStarts(VmId, String),
    Moves(VmId),
    Returns(VmId),
    Replaced(VmId, Box<(Vm, Machine)>),
    Reported(Target, u64, Report),
}

pub(super) struct Rehearsal {
    core: Core,
    pace: Pace,
    now: Timestamp,
    subjects: BTreeMap<VmId, Subject>,
    events: BTreeMap<(Timestamp, usize), Event>,
    scheduled: usize,
    left: BTreeMap<VmId, Timestamp>,
    evacuations: BTreeMap<VmId, EvacuationId>,
}

impl Rehearsal {
    pub fn run(core: Core, subjects: &[Subject], pace: Pace, now: Timestamp) -> Self {
        let subjects = subjects
            .iter()
            .map(|subject| (subject.vm.clone(), subject.clone()))
            .collect();
        let (events, left, evacuations) = Default::default();
        let mut rehearsal = Self {
            core,
            pace,
            now,
            subjects,
            events,
            scheduled: 0,
            left,
            evacuations,
        };
        rehearsal.set_the_stage();
        let evacuations = rehearsal.subjects.len() + rehearsal.core.ledger.live().count();
        for _ in 0..evacuations * ROUNDS_PER_EVACUATION {
            if !rehearsal.advance(after(now, HORIZON)) {
                break;
            }
        }
        rehearsal
    }

    pub fn left_at(&self, vm: &VmId) -> Option<Timestamp> {
        self.left.get(vm).copied()
    }

    pub fn record(&self, vm: &VmId) -> Option<&Record> {
        self.core.record(self.evacuations.get(vm)?)
    }

    fn set_the_stage(&mut self) {
        let settings = &mut self.core.settings;
        (settings.retention, settings.retention_count) = (HORIZON * 2, usize::MAX);
        // With every migration failing it would always open, and hide the figure that is asked for.
        if self.pace == Pace::Slowest
            && self
                .core
                .infras()
                .iter()
                .all(|infra| !self.core.breaker_is_open(infra))
        {
            self.core.settings.breaker_failures = usize::MAX;
        }
        // Evacuations that are under way are played too, since they hold slots.
        self.core.commands = Commands::default();
        let ids: Vec<_> = self
            .core
            .ledger
            .live()
            .map(|entry| entry.base.id.clone())
            .collect();
        for id in ids {
            self.apply(Input::Written(id, Written::Stored));
        }
        self.core.touch_everything();
        let migrating = self
            .core
            .fleet
            .vms
            .iter()
            .filter(|(_, vm)| vm.unfinished_migrations().next().is_some());
        for id in migrating.map(|(id, _)| id.clone()).collect::<Vec<_>>() {
            if self.pace == Pace::Likely || !self.subjects.contains_key(&id) {
                self.schedule(self.now, Event::Moves(id));
            }
        }
        let started = self.core.active_records().filter(|record| {
            record
                .status
                .restart
                .as_ref()
                .is_some_and(|restart| restart.new_vmi.is_some() && restart.back_at.is_none())
        });
        for record in started
            .filter(|record| !self.subjects.contains_key(&record.spec.vm()))
            .cloned()
            .collect::<Vec<_>>()
        {
            let (id, slowest) = (
                record.spec.vm(),
                record
                    .status
                    .deadline()
                    .filter(|_| self.pace == Pace::Slowest),
            );
            self.take_down(
                &id,
                Some(&record),
                slowest.unwrap_or(self.now),
                Event::Returns(id.clone()),
            );
        }
        for subject in self.subjects.clone().into_values() {
            let hosts = vec![(subject.host.name.clone(), Some(true))];
            self.apply(Input::InfraUpdate(
                subject.host.infra.clone(),
                InfraUpdate {
                    hosts,
                    ..InfraUpdate::default()
                },
            ));
            if self
                .core
                .fleet
                .vms
                .get(&subject.vm)
                .and_then(|vm| vm.vmi.as_ref())
                .is_some_and(|vmi| vmi.terminating)
            {
                self.left.insert(subject.vm.clone(), self.now);
            }
            self.mark(&subject.vm);
        }
    }

    /// Does what a drain's eviction does.
    fn mark(&mut self, id: &VmId) {
        let Some(subject) = self.subjects.get(id).cloned() else {
            return;
        };
        self.edit_vm(id, |vm| {
            vm.way_back = Some(Box::new(subject.way_back.unwrap_or_default()));
            if let Some(vmi) = &mut vm.vmi {
                vmi.mark = Some(subject.host.name);
            }
        });
    }

    /// Returns whether there is more to come.
    fn advance(&mut self, horizon: Timestamp) -> bool {
        let output = self.core.settle(self.now);
        let busy = !output.writes.is_empty() || !output.dispatches.is_empty();
        for id in self
            .subjects
            .keys()
            .filter(|id| !self.left.contains_key(id))
        {
            let active = self
                .core
                .ledger
                .of_vm(id)
                .filter(|entry| entry.latest().is_active());
            if let Some(entry) = active.max_by_key(|entry| entry.base.spec.attempt) {
                self.evacuations.insert(id.clone(), entry.base.id.clone());
            }
        }
        for record in output.writes {
            self.apply(Input::Written(record.id, Written::Stored));
        }
        for dispatch in output.dispatches {
            self.obey(dispatch);
        }
        if busy {
            return true;
        }
        let due = self.events.first_key_value().map(|((at, _), _)| *at);
        let Some(next) = due
            .into_iter()
            .chain(output.wake)
            .min()
            .filter(|next| *next < horizon)
        else {
            return false;
        };
        self.now = self.now.max(next);
        while let Some(event) = self
            .events
            .first_entry()
            .filter(|event| event.key().0 <= self.now)
            .map(|event| event.remove())
        {
            self.happen(event);
        }
        true
    }

    fn obey(
        &mut self,
        Dispatch {
            target,
            generation,
            command,
        }: Dispatch,
    ) {
        let Some(command) = command else { return };
        let record = command
            .evacuation
            .and_then(|id| self.core.record(&id).cloned());
        // At the slowest, what does work does so just before its deadline.
        let deadline = record.as_ref().and_then(|record| record.status.deadline());
        let when = deadline
            .filter(|_| self.pace == Pace::Slowest)
            .map_or(self.now, |deadline| after(deadline, -MOMENT * 2));
        let report = |outcome, drain| {
            Event::Reported(
                target.clone(),
                generation,
                Report {
                    outcome,
                    drain,
                    message: String::new(),
                },
            )
        };
        match (&target, command.action) {
            (Target::Vm(id), Action::Vm(command)) => match command.intent {
                VmIntent::Migrate => self.migrate(id, command.migration.unwrap_or_default(), when),
                VmIntent::Withdraw => self.edit_vm(id, |vm| vm.migrations.clear()),
                VmIntent::Confirm => self.schedule(self.now, report(Outcome::Done, None)),
                VmIntent::ClearMark { .. } => {
                    self.edit_vm(id, |vm| vm.vmi.iter_mut().for_each(|vmi| vmi.mark = None));
                    self.schedule(self.now, Event::Marked(id.clone()));
                }
                VmIntent::Restart { .. } => {
                    self.take_down(id, record.as_ref(), when, Event::Returns(id.clone()))
                }
            },
            (Target::Node(guest, name), Action::Node(command)) => {
                if let NodeIntent::Drain(_, window) = command.intent {
                    let preview = record.and_then(|record| {
                        self.subjects.get(&record.spec.vm())?.drain.clone().ok()
                    });
                    if preview
                        .as_ref()
                        .is_some_and(|preview| !preview.blockers.is_empty())
                    {
                        self.schedule(self.now, report(Outcome::Working, preview));
                    } else {
                        self.schedule(when.min(window.deadline), report(Outcome::Done, None));
                    }
                }
                self.edit_node(guest, name, |node| {
                    node.announced = command.notice.is_some();
                    match command.intent {
                        NodeIntent::Announce => {}
                        NodeIntent::Release => (node.cordoned, node.cordon) = (false, None),
                        NodeIntent::Cordon(_) | NodeIntent::Drain(..)
                            if node.cordoned && node.cordon.is_none() => {}
                        NodeIntent::Adopt(cordon)
                        | NodeIntent::Cordon(cordon)
                        | NodeIntent::Drain(cordon, _) => {
                            (node.cordoned, node.cordon) = (true, Some(cordon));
                        }
                    }
                });
            }
            (Target::Machine(id), Action::Machine(command)) => {
                self.change_machine(id, command, record.as_ref(), when)
            }
            _ => {}
        }
    }

    fn migrate(&mut self, id: &VmId, name: String, when: Timestamp) {
        let way_back = self
            .core
            .fleet
            .vms
            .get(id)
            .and_then(|vm| vm.way_back.as_ref());
        if way_back.is_none_or(|way| way.pinned.is_none() && way.no_other_host.is_none()) {
            let event = if self.pace == Pace::Likely {
                Event::Moves(id.clone())
            } else {
                Event::MigrationStarts(id.clone(), name)
            };
            self.schedule(when, event);
        }
    }

    fn change_machine(
        &mut self,
        id: &MachineId,
        command: MachineCommand,
        record: Option<&Record>,
        when: Timestamp,
    ) {
        let Some(mut machine) = self.core.fleet.machines.get(id).cloned() else {
            return;
        };
        match command {
            MachineCommand::SkipRemediation => machine.remediation = Remediation::SkippedByUs,
            MachineCommand::AllowRemediation => machine.remediation = Remediation::Allowed,
            MachineCommand::ClearEviction => machine.eviction = None,
            MachineCommand::Delete { .. } => {
                let vm =
                    record.and_then(|record| self.core.fleet.vms.get_key_value(&record.spec.vm()));
                if let Some((id, vm)) = vm.map(|(id, vm)| (id.clone(), vm.clone())) {
                    self.take_down(
                        &id,
                        record,
                        when,
                        Event::Replaced(id.clone(), Box::new((vm, machine.clone()))),
                    );
                }
                machine.deleting = true;
            }
        }
        self.apply(Input::Machine(id.clone(), Some(machine)));
    }

    /// Stops a VMI, and has `back` happen unless the VM is known not to come back.
    fn take_down(&mut self, id: &VmId, record: Option<&Record>, when: Timestamp, back: Event) {
        self.left.entry(id.clone()).or_insert(self.now);
        self.edit_vm(id, |vm| {
            vm.migrations.clear();
            vm.vmi = None;
        });
        let stays_down = record.is_some_and(|record| {
            (record.status.pinned && self.core.fleet.is_cordoned(&record.spec.host()) == Some(true))
                || record
                    .status
                    .restart
                    .as_ref()
                    .is_some_and(|restart| restart.overdue)
        });
        if !stays_down {
            self.schedule(when, back);
        }
    }

    fn happen(&mut self, event: Event) {
        match event {
            Event::Marked(id) => self.mark(&id),
            Event::Reported(target, generation, report) => {
                self.apply(Input::Report(target, generation, report))
            }
            Event::MigrationStarts(id, name) => {
                let state = MigrationState::Started;
                self.edit_vm(&id, |vm| {
                    vm.migrations = vec![Migration {
                        name,
                        state,
                        withdrawn: false,
                        message: String::new(),
                        ended: None,
                    }]
                });
            }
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
            Event::Replaced(old, replaced) => {
                let (mut vm, mut machine) = *replaced;
                let name: Arc<str> = format!("{}-next", old.name).into();
                let created = self
                    .core
                    .fleet
                    .machines
                    .values()
                    .map(|machine| machine.created)
                    .max();
                (machine.created, machine.remediation) = (
                    after(created.unwrap_or(self.now), MOMENT),
                    Remediation::Allowed,
                );
                let guest = machine.guest.clone();
                let node = self.node_of(&old).and_then(|(_, name)| {
                    Some((
                        self.core
                            .fleet
                            .guests
                            .get(&guest)?
                            .nodes
                            .get(&name)?
                            .clone(),
                        name,
                    ))
                });
                if let Some((node, old_name)) = node {
                    let node = Node {
                        cordoned: false,
                        cordon: None,
                        held: false,
                        provider_id: String::new(),
                        ..node
                    };
                    self.apply(Input::GuestUpdate(
                        guest.clone(),
                        vec![(old_name, None), (name.as_ref().into(), Some(node))],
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
                self.set_vm(&old, None);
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
        if let Some((guest, name)) = self.node_of(id) {
            self.edit_node(&guest, &name, |node| {
                (node.ready, node.boot_id, node.addresses) = (true, boot, address)
            });
        }
    }

    fn node_of(&self, id: &VmId) -> Option<(GuestId, NodeName)> {
        let vm = self.core.fleet.vms.get(id)?;
        let guest = vm.guest.clone()?;
        let name = find_node(id, vm, &self.core.fleet.synced_guest(&guest)?.nodes)
            .one()?
            .0
            .clone();
        Some((guest, name))
    }

    fn schedule(&mut self, at: Timestamp, event: Event) {
        self.scheduled += 1;
        self.events
            .insert((after(at.max(self.now), MOMENT), self.scheduled), event);
    }

    fn apply(&mut self, input: Input) {
        self.core.apply(input, self.now);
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

    fn edit_vm(&mut self, id: &VmId, change: impl FnOnce(&mut Vm)) {
        if let Some(mut vm) = self.core.fleet.vms.get(id).cloned() {
            change(&mut vm);
            self.set_vm(id, Some(vm));
        }
    }

    fn edit_node(&mut self, guest: &GuestId, name: &NodeName, change: impl FnOnce(&mut Node)) {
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
