//! The infra actuator's view and its tasks. VMIs, VMIMs and hosts come by separate watches, any of
//! which may lag behind the others.

mod attempt;
mod host;

use std::collections::BTreeMap;

use decant_core::{
    EvacuationId, HostName, Input,
    command::{Action, Dispatch, Target, VmCommand},
    view::{
        self, AddressOnRestart, DiskProblem, EvictionStrategy, InfraUpdate, Migration,
        MigrationState, Outcome, Owner, Preflight,
    },
};

use self::attempt::{Call, Memory};
use super::{Link, Peer};
use crate::{
    agenda::{DelayQueue, Ms, SECOND, timestamp},
    check::Promises,
    sim::Sim,
    world::{Address, Change, Naming, Room, Run, Stage, Vmim, VmimId, World},
};

#[derive(Default)]
pub struct Agent {
    pub link: Link,
    /// Of VMs and VMIs, of VMIMs, and of hosts.
    pub watches: [DelayQueue; 3],
    hosts: BTreeMap<HostName, view::Host>,
    vms: BTreeMap<usize, VmState>,
    host_tasks: BTreeMap<usize, host::Task>,
}

/// All about one VM.
#[derive(Default)]
struct VmState {
    seen: Option<Seen>,
    vmims: Vec<Vmim>,
    /// Its way back has been looked at since it was marked.
    checked: bool,
    task: Option<Task>,
    memory: Memory,
    promises: Promises,
    /// An attempt is due, or is waiting for its call.
    busy: bool,
}

pub struct Seen {
    vm: view::Vm,
    /// The VMIM that the VMI's migrationState names.
    migration: Option<VmimId>,
}

#[derive(Clone)]
struct Task {
    generation: u64,
    evacuation: Option<EvacuationId>,
    command: VmCommand,
    reported: Option<Outcome>,
}

pub enum Event {
    Vm(usize, Option<Seen>),
    Vmims(usize, Vec<Vmim>),
    Host(HostName, view::Host),
    AttemptHost(usize),
    /// Sets the mark and the cordon, if the Node is still as it was seen.
    WriteHost(usize, view::Host, Option<view::HostMark>, bool),
    /// Evicts from this host the launcher of this VM.
    Evict(usize, usize),
    Checked(usize),
    Wake(usize),
    Attempt(usize),
    Call(usize, Call),
}

impl Agent {
    pub fn new(world: &World, infra: usize) -> Self {
        let hosts = world.hosts.iter().filter(|host| host.infra == infra);
        let hosts = hosts.filter(|_| world.infras[infra].shows_hosts);
        let state = |vm: usize| VmState {
            seen: see(world, vm),
            vmims: world.vms[vm].vmims.clone(),
            checked: true,
            ..VmState::default()
        };
        let vms = (0..world.vms.len()).filter(|&vm| world.vms[vm].infra == infra);
        Self {
            hosts: hosts.map(|it| (it.id.name.clone(), it.show())).collect(),
            vms: vms.map(|vm| (vm, state(vm))).collect(),
            ..Self::default()
        }
    }

    pub fn drop_commands(&mut self) {
        self.vms.values_mut().for_each(|state| state.task = None);
        self.host_tasks.clear();
    }

    /// Its process dies. Returns when its last call has ended, before which no other starts.
    pub fn forget(&mut self) -> Ms {
        let memories = self.vms.values_mut();
        let memories = memories.map(|state| {
            state.promises = Promises::default();
            std::mem::take(&mut state.memory)
        });
        memories.map(|it| it.in_doubt_until).max().unwrap_or(0)
    }
}

fn because(is: bool) -> Option<String> {
    is.then(|| "so it was made".to_owned())
}

pub fn preflight(world: &World, vm: usize, room: Room) -> Preflight {
    let it = &world.vms[vm];
    let disks = because(it.disks_missing).map(|message| DiskProblem {
        message,
        on_restart: true,
        plan_only: false,
    });
    let finished = it.vmi.iter().any(|vmi| vmi.finished);
    Preflight {
        pinned: because(it.pinned.is_some()),
        no_other_host: None,
        needs_new_machine: because(it.ephemeral || (it.run == Run::Manual && finished)),
        disk_problems: disks.into_iter().collect(),
        room: match room {
            Room::Unchecked => view::Room::default(),
            Room::Fits => view::Room::Fits,
            Room::None => view::Room::None("every host is full".to_owned()),
        },
        cannot_start: because(it.changing_volumes),
        wipes_disk: because(it.ephemeral),
        address: match it.address {
            Address::Kept => AddressOnRestart::Kept,
            Address::Uncertain => AddressOnRestart::Uncertain,
            Address::Changes => AddressOnRestart::Changes,
        },
    }
}

fn see(world: &World, index: usize) -> Option<Seen> {
    let vm = &world.vms[index];
    if vm.vmi.is_none() && (vm.removed || vm.run == Run::Bare) {
        return None;
    }
    let name = |host: usize| world.hosts[host].id.name.clone();

    let view = view::Vm {
        guest: vm.labelled.then(|| world.guests[vm.guest].id.clone()),
        names_guest: vm.labelled,
        eviction_strategy: if vm.neighbour {
            EvictionStrategy::LiveMigrate
        } else {
            EvictionStrategy::External
        },
        trouble: None,
        control_plane: vm.control_plane,
        node_name: vm.node.clone().filter(|_| vm.naming == Naming::Annotation),
        hostname: vm.hostname(),
        firmware_uuid: String::new(),
        deleted: vm.removed,
        capk_machine: vm.machine_id.as_ref().map(|id| id.name.clone()),
        owner: match vm.run {
            Run::Bare => Owner::None,
            _ if vm.is_wanted() => Owner::Active,
            _ => Owner::Stopping,
        },
        vmi: vm.vmi.as_ref().map(|vmi| view::Vmi {
            uid: vmi.uid.clone(),
            host: vmi.host.map(name),
            mark: vmi.mark.map(name),
            descheduled: vmi.descheduled,
            ready: vmi.ready,
            terminating: vmi.terminating,
            finished: vmi.finished,
            not_migratable: because(!vm.is_migratable()),
            migrating: vmi.migrating,
            post_copy: vmi.post_copy,
            memory_bytes: 1 << 30,
            migration_timeout_seconds: (vm.migration_timeout / SECOND).unsigned_abs(),
            hotplug_blocks_migration: vm.migratable && !vm.is_migratable(),
            unschedulable: because(vmi.unschedulable),
            addresses: vmi.host.iter().map(|_| vm.address_of(vmi)).collect(),
        }),
        migrations: Vec::new(),
        preflight: (vm.vmi.as_ref().and_then(|vmi| vmi.mark))
            .map(|_| Box::new(preflight(world, index, vm.room))),
    };
    Some(Seen {
        vm: view,
        migration: vm.vmi.as_ref().and_then(|vmi| vmi.migration.clone()),
    })
}

impl VmState {
    fn vmi(&self) -> Option<&view::Vmi> {
        self.seen.as_ref()?.vm.vmi.as_ref()
    }

    fn describe(&self) -> Option<view::Vm> {
        let seen = self.seen.as_ref()?;
        let migrations = self.vmims.iter().map(|vmim| Migration {
            name: vmim.name.clone(),
            state: match vmim.stage {
                Stage::Succeeded => MigrationState::Succeeded,
                Stage::Failed => MigrationState::Failed,
                _ if seen.migration == Some(vmim.id()) => MigrationState::Started,
                _ => MigrationState::Pending,
            },
            withdrawn: vmim.withdrawn,
            message: String::new(),
            ended: vmim.ended.map(timestamp),
            held_up: because(vmim.held_up && vmim.stage == Stage::Pending),
            has_target: vmim.holds_slot(),
            unschedulable: because(vmim.is_unschedulable()),
        });
        let mut vm = seen.vm.clone();
        vm.migrations = migrations.collect();
        vm.preflight.take_if(|_| !self.checked);
        Some(vm)
    }
}

impl Sim {
    pub fn watch_infra(&mut self, change: &Change) {
        let world = &self.world;
        let (infra, watch, event) = match *change {
            Change::Vm(vm) => (world.vms[vm].infra, 0, Event::Vm(vm, see(world, vm))),
            Change::Vmims(vm) => {
                let it = &world.vms[vm];
                (it.infra, 1, Event::Vmims(vm, it.vmims.clone()))
            }
            Change::Host(host) if world.infras[world.hosts[host].infra].shows_hosts => {
                let it = &world.hosts[host];
                (it.infra, 2, Event::Host(it.id.name.clone(), it.show()))
            }
            _ => return,
        };
        self.infras[infra].watches[watch].send(&mut self.agenda, (infra, event));
    }

    pub fn on_infra(&mut self, infra: usize, event: Event) {
        let agent = &mut self.infras[infra];
        let vm = match event {
            Event::Vm(vm, seen) => {
                let state = agent.vms.entry(vm).or_default();
                let marked = |state: &VmState| state.vmi().is_some_and(|vmi| vmi.mark.is_some());
                let was_marked = marked(state);
                state.seen = seen;
                if !was_marked && marked(state) {
                    state.checked = !self.agenda.percent(20);
                    if !state.checked {
                        let checked = (infra, Event::Checked(vm));
                        self.agenda.after(1..3 * SECOND, checked);
                    }
                }
                vm
            }
            Event::Vmims(vm, vmims) => {
                agent.vms.entry(vm).or_default().vmims = vmims;
                vm
            }
            Event::Checked(vm) => {
                self.state(vm).checked = true;
                vm
            }
            Event::Host(name, host) => {
                agent.hosts.insert(name.clone(), host.clone());
                let update = InfraUpdate {
                    hosts: vec![(name, Some(host))],
                    ..InfraUpdate::default()
                };
                self.send_infra_update(infra, update);
                return self.attempt_hosts(infra);
            }
            Event::AttemptHost(host) => return self.attempt_host(host),
            Event::WriteHost(host, seen, mark, cordoned) => {
                return self.write_host(host, &seen, mark, cordoned);
            }
            Event::Evict(host, vm) => return self.evict_launcher(host, vm),
            Event::Wake(vm) => return self.wake_vm(vm),
            Event::Attempt(vm) => return self.attempt(vm),
            Event::Call(vm, call) => return self.call(vm, call),
        };
        let update = InfraUpdate {
            vms: vec![(self.world.vms[vm].id.clone(), self.state(vm).describe())],
            ..InfraUpdate::default()
        };
        self.send_infra_update(infra, update);
        self.wake_vm(vm);
        self.attempt_hosts(infra);
    }

    fn send_infra_update(&mut self, infra: usize, update: InfraUpdate) {
        let name = self.world.infras[infra].name.clone();
        self.send_up(Peer::Infra(infra), Input::InfraUpdate(name, update));
    }

    pub(super) fn send_infra_snapshot(&mut self, infra: usize) {
        let (agent, it) = (&self.infras[infra], &self.world.infras[infra]);
        let hosts = agent.hosts.iter();
        let vms = agent.vms.iter().filter(|(_, state)| state.seen.is_some());
        let update = InfraUpdate {
            limits: Some(it.limits),
            hosts: hosts
                .map(|(name, is)| (name.clone(), Some(is.clone())))
                .collect(),
            vms: (vms.map(|(&vm, state)| (self.world.vms[vm].id.clone(), state.describe())))
                .collect(),
        };
        let vms: Vec<_> = agent.vms.keys().copied().collect();
        let snapshot = Input::InfraSnapshot(it.name.clone(), update);
        self.send_up(Peer::Infra(infra), snapshot);
        vms.into_iter().for_each(|vm| self.wake_vm(vm));
        self.attempt_hosts(infra);
    }

    pub(super) fn command_vm(&mut self, dispatch: Dispatch) {
        let Target::Vm(id) = &dispatch.target else {
            return;
        };
        let Some(vm) = self.world.find_vm(id) else {
            return;
        };
        self.state(vm).task = dispatch.command.and_then(|it| match it.action {
            Action::Vm(command) => Some(Task {
                generation: dispatch.generation,
                evacuation: it.evacuation,
                command,
                reported: None,
            }),
            _ => None,
        });
        self.wake_vm(vm);
    }

    fn state(&mut self, vm: usize) -> &mut VmState {
        let infra = self.world.vms[vm].infra;
        self.infras[infra].vms.entry(vm).or_default()
    }

    fn wake_vm(&mut self, vm: usize) {
        let state = self.state(vm);
        if state.task.is_some() && !std::mem::replace(&mut state.busy, true) {
            let attempt = (self.world.vms[vm].infra, Event::Attempt(vm));
            self.agenda.after(1..30, attempt);
        }
    }
}
