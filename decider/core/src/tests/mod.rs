//! Decisions, by example, on a virtual clock. `tests/sim` hunts for the cases that nobody thought of.

mod bench;
mod budget;
mod cleanup;
mod deadlines;
mod emergency;
mod forecast;
mod hosts;
mod machines;
mod matching;
mod migration;
mod outage;
mod pacing;
mod plan;
mod policy;
mod pools;
mod quorum;
mod roll;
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
    maintenances: Vec<std::sync::Arc<crate::maintenance::Maintenance>>,
    /// How many VMs of a host every survey finds room for on hosts that are done.
    done_hosts_take: usize,
    generations: std::collections::BTreeMap<Target, u64>,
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
