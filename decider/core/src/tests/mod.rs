//! Decisions, by example, on a virtual clock. `tests/sim` hunts for the cases that nobody thought of.

mod budget;
mod cleanup;
mod deadlines;
mod machines;
mod matching;
mod migration;
mod outage;
mod pacing;
mod plan;
mod policy;
mod pools;
mod quorum;
mod room;
mod store;
mod surge;

use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};

use crate::{
    Core, GuestId, Input, Settings, VmId, Written,
    command::{Action, NodeIntent, Target, VmIntent},
    machine::{Fence, Machine, MachineCommand, MachineId, Remediation},
    policy::{Policy, parse_duration},
    record::{Order, OrderKind, Record, Status},
    view::*,
};

fn span(text: &str) -> SignedDuration {
    parse_duration(text).unwrap()
}

fn policy(name: &str, spec: Value) -> Policy {
    Policy::new(name.to_owned(), serde_json::from_value(spec).unwrap())
}

/// VMs are named `NAMESPACE.NAME` or `NAME`; each namespace has one guest, and each node its VM's name.
fn vm_id(name: &str) -> VmId {
    let namespace = name
        .split_once('.')
        .map_or("tenant", |(namespace, _)| namespace);
    VmId {
        infra: "infra".into(),
        namespace: namespace.into(),
        name: name.into(),
    }
}

fn host_id(name: &str) -> crate::HostId {
    crate::HostId {
        infra: "infra".into(),
        name: name.into(),
    }
}

fn guest_of(name: &str) -> GuestId {
    GuestId {
        namespace: vm_id(name).namespace,
        name: "guest".into(),
    }
}

/// A core with a store that works unless it is told not to. The test plays the agents.
struct Bench {
    core: Core,
    now: Timestamp,
    wake: Option<Timestamp>,
    policy: Policy,
    store_works: bool,
    unanswered: Vec<Record>,
    writes: usize,
    generations: std::collections::BTreeMap<Target, u64>,
}

impl Bench {
    fn new(spec: Value) -> Self {
        Self::with(Settings::default(), spec)
    }

    fn with(settings: Settings, spec: Value) -> Self {
        // A Monday.
        let now = "2026-01-05T12:00:00Z".parse().unwrap();
        let core = Core::new(settings, 1, Vec::new(), now);
        let (unanswered, generations) = Default::default();
        let mut bench = Self {
            core,
            now,
            wake: None,
            policy: policy("test", spec),
            store_works: true,
            unanswered,
            writes: 0,
            generations,
        };
        bench.tell(Input::Policies(vec![bench.policy.clone()]));
        bench.tell(Input::MachinesSynced(true));
        bench.tell(Input::InfraSnapshot("infra".into(), InfraUpdate::default()));
        bench
    }

    fn tell(&mut self, input: Input) {
        self.core.apply(input, self.now);
        self.reconcile();
    }

    fn reconcile(&mut self) {
        loop {
            let output = self.core.reconcile(self.now);
            self.wake = output.wake;
            self.generations.extend(
                output
                    .dispatches
                    .into_iter()
                    .map(|dispatch| (dispatch.target, dispatch.generation)),
            );
            self.unanswered.extend(output.writes);
            if self.unanswered.is_empty() || !self.store_works {
                return;
            }
            for record in std::mem::take(&mut self.unanswered) {
                self.writes += 1;
                self.core
                    .apply(Input::Written(record.id, Written::Stored), self.now);
            }
        }
    }

    /// Lets time pass. The core is reconciled only when it has asked to be.
    fn wait(&mut self, duration: &str) {
        let until = self.now + span(duration);
        while let Some(wake) = self.wake.filter(|wake| *wake <= until) {
            self.now = wake;
            self.reconcile();
        }
        self.now = until;
    }

    /// A new leader takes over after `outage`. Returns the snapshots that the agents would send it.
    fn fail_over(&mut self, outage: &str) -> Vec<Input> {
        let old = &self.core;
        let infra = InfraUpdate {
            limits: None,
            hosts: old
                .fleet
                .infras
                .values()
                .flat_map(|infra| infra.hosts.clone())
                .map(|(name, host)| (name, Some(host)))
                .collect(),
            vms: old
                .fleet
                .vms
                .clone()
                .into_iter()
                .map(|(id, vm)| (id, Some(Vm::clone(&vm))))
                .collect(),
        };
        let guests = old.fleet.guests.iter().map(|(id, guest)| {
            Input::GuestSnapshot(
                id.clone(),
                guest
                    .nodes
                    .names()
                    .map(|name| (name.clone(), guest.nodes.get(name).cloned()))
                    .collect(),
            )
        });
        let snapshots = [Input::InfraSnapshot("infra".into(), infra)]
            .into_iter()
            .chain(guests)
            .collect();
        self.now += span(outage);
        let epoch = old
            .records()
            .map(|record| record.status.epoch)
            .max()
            .unwrap_or(1)
            + 1;
        self.core = Core::new(
            old.settings.clone(),
            epoch,
            old.records().cloned().collect(),
            self.now,
        );
        self.tell(Input::Policies(vec![self.policy.clone()]));
        snapshots
    }

    /// Running VMs on `host` with Ready nodes.
    fn add(&mut self, host: &str, names: &[&str], shape: impl Fn(&mut Vm)) {
        self.cordon(host, false);
        for name in names {
            let vmi = Vmi {
                uid: format!("{name} 1").into(),
                host: Some(host.into()),
                ready: true,
                addresses: vec![format!("{name} ip")],
                ..Vmi::default()
            };
            let mut vm = Vm {
                guest: Some(guest_of(name)),
                owner: Owner::Active,
                vmi: Some(vmi),
                preflight: Some(Box::new(Preflight {
                    room: Room::Fits,
                    address: AddressOnRestart::Kept,
                    ..Preflight::default()
                })),
                ..Vm::default()
            };
            shape(&mut vm);
            self.set_vm(name, vm);
            if self.core.fleet.synced_guest(&guest_of(name)).is_none() {
                self.tell(Input::GuestSnapshot(guest_of(name), Vec::new()));
            }
            self.node(name, |node| {
                *node = Node {
                    ready: true,
                    boot_id: "1".to_owned(),
                    addresses: vec![format!("{name} ip")],
                    ..Node::default()
                }
            });
        }
    }

    fn set_vm(&mut self, name: &str, vm: Vm) {
        self.tell(Input::InfraUpdate(
            "infra".into(),
            InfraUpdate {
                vms: vec![(vm_id(name), Some(vm))],
                ..InfraUpdate::default()
            },
        ));
    }

    fn vm(&mut self, name: &str, change: impl FnOnce(&mut Vm)) {
        let mut vm = Vm::clone(&self.core.fleet.vms[&vm_id(name)]);
        change(&mut vm);
        self.set_vm(name, vm);
    }

    fn vmi(&mut self, name: &str, change: impl FnOnce(&mut Vmi)) {
        self.vm(name, |vm| change(vm.vmi.as_mut().unwrap()));
    }

    fn node(&mut self, name: &str, change: impl FnOnce(&mut Node)) {
        let mut node = self.core.fleet.guests[&guest_of(name)]
            .nodes
            .get(&name.into())
            .cloned()
            .unwrap_or_default();
        change(&mut node);
        self.tell(Input::GuestUpdate(
            guest_of(name),
            vec![(name.into(), Some(node))],
        ));
    }

    fn preflight(&mut self, name: &str, change: impl FnOnce(&mut Preflight)) {
        self.vm(name, |vm| change(vm.preflight.as_mut().unwrap()));
    }

    /// Gives each VM a Machine of the pool, which asks for as many as it then has.
    fn pool(&mut self, pool: &str, names: &[&str], shape: impl Fn(&mut Machine)) {
        for name in names {
            self.vm(name, |vm| vm.capk_machine = Some((*name).into()));
            let mut machine = Machine {
                uid: name.to_string(),
                guest: guest_of(name),
                pool: Some(pool.to_owned()),
                created: self.now,
                remediation: Remediation::SkippedByUs,
                fence: Fence::InForce,
                ..Machine::default()
            };
            shape(&mut machine);
            self.tell(Input::Machine(machine_of(name), Some(machine)));
        }
        let guest = guest_of(names[0]);
        let replicas = self.core.fleet.guests[&guest]
            .pools
            .get(&pool.to_owned())
            .count();
        self.tell(Input::Pool(guest, pool.to_owned(), Some(replicas)));
    }

    fn machine(&mut self, name: &str, change: impl FnOnce(&mut Machine)) {
        let mut machine = Machine::clone(&self.core.fleet.machines[&machine_of(name)]);
        change(&mut machine);
        self.tell(Input::Machine(machine_of(name), Some(machine)));
    }

    /// The VM, its Node and its Machine go.
    fn remove(&mut self, name: &str) {
        self.tell(Input::Machine(machine_of(name), None));
        self.tell(Input::GuestUpdate(
            guest_of(name),
            vec![(name.into(), None)],
        ));
        let vms = vec![(vm_id(name), None)];
        self.tell(Input::InfraUpdate(
            "infra".into(),
            InfraUpdate {
                vms,
                ..InfraUpdate::default()
            },
        ));
    }

    /// The infra actuator has done what it was told.
    fn confirm(&mut self, name: &str) {
        let target = Target::Vm(vm_id(name));
        let report = Report {
            outcome: Outcome::Done,
            ..Report::default()
        };
        self.tell(Input::Report(
            target.clone(),
            self.generations[&target],
            report,
        ));
    }

    /// The state, once what is only shown has been stored too.
    fn shown(&mut self, name: &str) -> String {
        self.wait("1s");
        self.state(name)
    }

    fn cordon(&mut self, host: &str, cordoned: bool) {
        self.host(host, |it| it.cordoned = cordoned);
    }

    fn host(&mut self, name: &str, change: impl FnOnce(&mut Host)) {
        let known = self.core.fleet.host(&host_id(name)).cloned();
        let mut host = known.unwrap_or(Host {
            boot_id: "1".to_owned(),
            memory_bytes: 64 << 30,
            ..Host::default()
        });
        change(&mut host);
        self.tell(Input::InfraUpdate(
            "infra".into(),
            InfraUpdate {
                hosts: vec![(name.into(), Some(host))],
                ..InfraUpdate::default()
            },
        ));
    }

    /// Cordons the VMs' hosts and marks them, a moment apart.
    fn mark(&mut self, names: &[&str]) {
        for name in names {
            let host = self.core.fleet.vms[&vm_id(name)]
                .vmi
                .as_ref()
                .unwrap()
                .host
                .clone()
                .unwrap();
            self.cordon(host.as_str(), true);
            self.vmi(name, |vmi| vmi.mark = Some(host));
            self.wait("1ms");
        }
    }

    /// Our VMIM comes to `state`.
    fn migration(&mut self, name: &str, state: MigrationState) {
        let own = self.status(name).migration.clone().unwrap();
        self.vm(name, |vm| {
            vm.migrations = vec![vmim(&own, state)];
            let vmi = vm.vmi.as_mut().unwrap();
            vmi.migrating = state == MigrationState::Started;
            if state == MigrationState::Succeeded {
                (vmi.host, vmi.mark) = (Some("other".into()), None);
            }
        });
    }

    fn cordoned_for_drain(&mut self, name: &str) {
        let Some(NodeIntent::Drain(cordon, _)) = self.node_intent(name) else {
            panic!("{name} is {}", self.state(name))
        };
        self.node(name, |node| {
            (node.cordoned, node.cordon) = (true, Some(cordon))
        });
    }

    fn drained(&mut self, name: &str) {
        self.cordoned_for_drain(name);
        let target = Target::Node(guest_of(name), name.into());
        let report = Report {
            outcome: Outcome::Done,
            ..Report::default()
        };
        self.tell(Input::Report(
            target.clone(),
            self.generations[&target],
            report,
        ));
    }

    fn new_vmi(&mut self, name: &str) {
        self.vmi(name, |vmi| {
            (vmi.uid, vmi.host, vmi.mark) =
                (format!("{}'", vmi.uid).into(), Some("other".into()), None)
        });
    }

    fn rejoins(&mut self, name: &str) {
        self.node(name, |node| {
            (node.ready, node.boot_id) = (true, "2".to_owned())
        });
        assert_eq!(self.node_intent(name), Some(NodeIntent::Release));
        self.node(name, |node| (node.cordoned, node.cordon) = (false, None));
    }

    fn restart(&mut self, name: &str) {
        self.drained(name);
        self.new_vmi(name);
        self.rejoins(name);
    }

    fn order(&mut self, name: &str, action: OrderKind) -> Result<OrderKind, crate::OrderRefused> {
        let order = Order {
            action,
            by: "operator".to_owned(),
            reason: "test".to_owned(),
            at: self.now,
        };
        let result = self.core.order(&self.record(name).id.clone(), order);
        self.reconcile();
        result
    }

    fn record(&self, name: &str) -> &Record {
        self.core
            .records()
            .filter(|record| record.spec.vm() == vm_id(name))
            .max_by_key(|record| record.spec.attempt)
            .unwrap()
    }

    fn status(&self, name: &str) -> &Status {
        &self.record(name).status
    }

    fn state(&self, name: &str) -> String {
        format!("{}/{}", self.status(name).phase, self.status(name).reason)
    }

    fn vm_intent(&self, name: &str) -> Option<VmIntent> {
        match &self
            .core
            .outbox
            .get(&Target::Vm(vm_id(name)))?
            .command
            .action
        {
            Action::Vm(command) => Some(command.intent.clone()),
            other => panic!("{other:?}"),
        }
    }

    fn node_intent(&self, name: &str) -> Option<NodeIntent> {
        match &self
            .core
            .outbox
            .get(&Target::Node(guest_of(name), name.into()))?
            .command
            .action
        {
            Action::Node(command) => Some(command.intent.clone()),
            other => panic!("{other:?}"),
        }
    }
}

const RESTART: Option<VmIntent> = Some(VmIntent::Restart { forced: false });

fn marked(spec: Value, shape: fn(&mut Vm)) -> Bench {
    let mut b = Bench::new(spec);
    b.add("h", &["a"], shape);
    b.mark(&["a"]);
    b
}

fn machine_of(name: &str) -> MachineId {
    MachineId {
        namespace: vm_id(name).namespace,
        name: name.into(),
    }
}

fn machine_command(b: &Bench, name: &str) -> Option<MachineCommand> {
    match &b
        .core
        .outbox
        .get(&Target::Machine(machine_of(name)))?
        .command
        .action
    {
        Action::Machine(command) => Some(command.clone()),
        other => panic!("{other:?}"),
    }
}

fn forces_pods(b: &Bench, name: &str) -> bool {
    matches!(b.node_intent(name), Some(NodeIntent::Drain(_, window)) if window.force)
}

fn vmim(name: &str, state: MigrationState) -> Migration {
    Migration {
        name: name.to_owned(),
        state,
        ..Migration::default()
    }
}

fn migratable(_: &mut Vm) {}

fn stuck(vm: &mut Vm) {
    vm.vmi.as_mut().unwrap().not_migratable = Some("DisksNotLiveMigratable".to_owned());
}

fn member(vm: &mut Vm) {
    stuck(vm);
    vm.control_plane = true;
}

fn pinned(vm: &mut Vm) {
    stuck(vm);
    vm.preflight.as_mut().unwrap().pinned = Some("a local volume".to_owned());
}

/// Windows so long that none runs out unless the test is about it.
fn patient() -> Value {
    json!({"submission": "30d", "migration": "30d", "drain": "30d", "return": "30d"})
}
