//! Cluster API and CAPK on the management cluster: Machines and the fence go up to the core, and
//! its Machine commands are carried out here.
//!
//! All of it is optional. Without the CRDs or the rights there are simply no Machines.

mod commands;
mod drain_rules;
mod fence;
mod machines;
mod objects;
mod owners;
mod watches;

use std::collections::{BTreeMap, VecDeque};

use decant_core::{
    GuestId,
    machine::{Machine, MachineCommand, MachineId},
    view::Report,
};
use decant_proto::v1::DrainRule;
use decant_runtime::{k8s::Gap, lease::Term};
use kube::Client;

use self::{
    commands::Commands,
    drain_rules::{DRAIN_RULES, DrainRules},
    fence::Fences,
    machines::{Machines, Pair},
    owners::{Owners, Pools},
    watches::{Change, Watches},
};

#[derive(Debug, PartialEq)]
pub enum Event {
    /// The Machines cannot be trusted until the next snapshot. This is also the state at the start.
    Partial(String),
    Snapshot(Vec<(MachineId, Machine)>),
    Update(Vec<(MachineId, Option<Machine>)>),
    /// How many Machines a guest's pool asks for; `None` once it is gone or cannot be read.
    Pool(GuestId, String, Option<usize>),
    /// [`Capk::drain_rules`] may have changed. A snapshot says so too.
    DrainRules,
    Report {
        machine: MachineId,
        generation: u64,
        report: Report,
    },
}

/// What keeps Decant from acting on CAPK's VMs.
pub struct Coverage {
    /// Each namespace that has CAPK's Machines and no fence, and why.
    pub unfenced: BTreeMap<String, String>,
    /// The CRD or right that is missing, and what that costs.
    pub limitation: Option<String>,
    /// The optional kinds that the decider has no right to read.
    pub forbidden: Vec<String>,
}

/// Works while [`Capk::next`] is awaited. Make one for each term: dropping it ends all its calls.
pub struct Capk {
    watches: Watches,
    machines: Machines,
    owners: Owners,
    /// As they were last told.
    pools: Pools,
    drain_rules: DrainRules,
    fences: Fences,
    commands: Commands,
    out: VecDeque<Event>,
}

impl Capk {
    /// `namespace` is the decider's. It tells our marks from those of another installation.
    pub fn start(client: Client, term: Term, namespace: &str) -> Self {
        Self {
            watches: Watches::new(client.clone()),
            machines: Machines::new(namespace),
            owners: Owners::new(client.clone()),
            pools: Pools::new(),
            drain_rules: DrainRules::new(client.clone()),
            fences: Fences::new(client.clone()),
            commands: Commands::new(client, term),
            out: VecDeque::new(),
        }
    }

    /// Replaces a Machine's command, or withdraws it.
    pub fn command(
        &mut self,
        machine: MachineId,
        generation: u64,
        command: Option<MachineCommand>,
        traceparent: String,
    ) {
        self.commands
            .set(machine.clone(), generation, command, traceparent);
        self.commands.attempt(&machine, &self.machines);
    }

    /// Cancel safe.
    pub async fn next(&mut self) -> Event {
        loop {
            if let Some(event) = self.out.pop_front() {
                return event;
            }
            tokio::select! {
                change = self.watches.next() => self.apply(change),
                change = self.owners.next() => self.owner_changed(change),
                change = self.drain_rules.next() => match change {
                    drain_rules::Change::Coverage => self.resync(),
                    drain_rules::Change::Rule if self.gap().is_none() => return Event::DrainRules,
                    drain_rules::Change::Rule => {}
                },
                namespaces = self.fences.next(&self.machines) => {
                    let ids = namespaces.iter().flat_map(|namespace| self.machines.ids_in(namespace));
                    self.update(ids.collect());
                }
                event = self.commands.next(&self.machines) => return event,
            }
        }
    }

    /// The MachineDrainRules for a Machine of this guest.
    pub fn drain_rules(&self, guest: &GuestId, id: &MachineId) -> Vec<DrainRule> {
        match self.machines.pair(id) {
            Some(Pair { machine, .. }) if *machine.cluster == *guest.name => {
                let cluster = self.owners.cluster_labels(&id.namespace, &machine.cluster);
                self.drain_rules
                    .rules
                    .of(&id.namespace, &machine.labels, cluster)
            }
            _ => Vec::new(),
        }
    }

    pub fn coverage(&self) -> Coverage {
        let unfenced = |namespace: &str| {
            let why = self.fences.explain(namespace).err()?;
            Some((namespace.to_owned(), why))
        };
        let cost = "VMs with CAPK's labels count as unfenced, and no Machine is replaced";
        let line = |(kind, gap): (&str, &Gap)| match gap {
            Gap::NotInstalled => Some(format!("{kind} are not installed: {cost}")),
            Gap::Forbidden(_) => Some(format!("no right to list and watch {kind}: {cost}")),
            Gap::Listing | Gap::Unreachable(_) => None,
        };
        let forbidden = self
            .optional_gaps()
            .filter(|(_, gap)| matches!(gap, Gap::Forbidden(_)));
        Coverage {
            unfenced: self.machines.namespaces().filter_map(unfenced).collect(),
            limitation: self.watches.gaps().find_map(line),
            forbidden: forbidden.map(|(kind, _)| kind).collect(),
        }
    }

    fn apply(&mut self, change: Change) {
        let (touched, changed) = match change {
            Change::Machine(key, machine) => {
                let of_capk = machine.as_ref().filter(|it| it.kubevirt_machine.is_some());
                if of_capk.is_some_and(|it| self.owners.watch_control_plane(it)) {
                    self.resync();
                }
                self.machines.set_machine(key, machine)
            }
            Change::KubevirtMachine(key, machine) => {
                self.machines.set_kubevirt_machine(key, machine)
            }
            Change::Coverage { other_version } => {
                if other_version {
                    self.machines.forget_machines();
                    self.owners.clear();
                }
                if let Some(api_version) = self.watches.served() {
                    self.owners.watch_core(api_version);
                    self.drain_rules.watch(api_version);
                }
                return self.resync();
            }
        };
        for id in &touched {
            self.fences.cover(&id.namespace, &self.machines);
            self.commands.attempt(id, &self.machines);
        }
        if changed {
            self.update(touched);
        }
    }

    fn owner_changed(&mut self, change: owners::Change) {
        match change {
            owners::Change::Coverage => self.resync(),
            owners::Change::Object { namespace } if self.gap().is_none() => {
                self.update_pools();
                self.update(self.machines.ids_in(&namespace).collect());
            }
            owners::Change::Object { .. } => {}
        }
    }

    fn optional_gaps(&self) -> impl Iterator<Item = (String, &Gap)> {
        let of_rules = self
            .drain_rules
            .gap
            .iter()
            .map(|gap| (DRAIN_RULES.to_owned(), gap));
        self.owners.gaps().chain(of_rules)
    }

    /// Why the view is partial, if it is. Optional kinds that may not be read are done without.
    fn gap(&self) -> Option<String> {
        let own = self
            .watches
            .gaps()
            .map(|(kind, gap)| (kind.to_owned(), gap));
        let optional = self.optional_gaps().filter(|(_, gap)| !gap.is_absent());
        let (kind, gap) = own.chain(optional).next()?;
        Some(format!("{kind}: {gap}"))
    }

    fn describe(&self, id: &MachineId) -> Option<Machine> {
        Some(Machine {
            fence: self.fences.of(&id.namespace),
            paused: self
                .owners
                .is_paused(&id.namespace, self.machines.pair(id)?.machine),
            ..self.machines.describe(id)?
        })
    }

    fn update(&mut self, ids: Vec<MachineId>) {
        if !ids.is_empty() && self.gap().is_none() {
            let machines = ids.into_iter().map(|id| (id.clone(), self.describe(&id)));
            self.out.push_back(Event::Update(machines.collect()));
        }
    }

    fn update_pools(&mut self) {
        let before = std::mem::replace(&mut self.pools, self.owners.pools());
        let gone = before.keys().filter(|pool| !self.pools.contains_key(pool));
        let changed = self
            .pools
            .keys()
            .filter(|pool| before.get(pool) != self.pools.get(pool));
        for pool in gone.chain(changed) {
            let (guest, name) = pool.clone();
            self.out
                .push_back(Event::Pool(guest, name, self.pools.get(pool).copied()));
        }
    }

    fn resync(&mut self) {
        let absent = self.watches.gaps().any(|(_, gap)| gap.is_absent());
        let event = match self.gap() {
            None => {
                self.update_pools();
                let machine = |id: &MachineId| Some((id.clone(), self.describe(id)?));
                Event::Snapshot(self.machines.ids().filter_map(machine).collect())
            }
            Some(_) if absent => Event::Snapshot(Vec::new()),
            Some(cause) => Event::Partial(cause),
        };
        self.out.push_back(event);
    }
}
