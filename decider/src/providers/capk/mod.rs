//! Cluster API and CAPK on the management cluster: Machines and the fence go up to the core, and
//! its Machine commands are carried out here.
//!
//! All of it is optional. Without the CRDs or the rights there are simply no Machines.

mod commands;
mod fence;
mod machines;
mod objects;
mod watches;

use std::collections::{BTreeMap, VecDeque};

use decant_core::{
    machine::{Machine, MachineCommand, MachineId},
    view::Report,
};
use decant_runtime::{k8s::Gap, lease::Term};
use kube::Client;

use self::{
    commands::Commands,
    fence::Fences,
    machines::Machines,
    watches::{Change, Watches},
};

#[derive(Debug, PartialEq)]
pub enum Event {
    /// The Machines cannot be trusted until the next snapshot. This is also the state at the start.
    Partial(String),
    Snapshot(Vec<(MachineId, Machine)>),
    Update(Vec<(MachineId, Option<Machine>)>),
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
}

/// Works while [`Capk::next`] is awaited. Make one for each term: dropping it ends all its calls.
pub struct Capk {
    watches: Watches,
    machines: Machines,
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
                namespaces = self.fences.next(&self.machines) => {
                    let ids = namespaces.iter().flat_map(|namespace| self.machines.ids_in(namespace));
                    self.update(ids.collect());
                }
                event = self.commands.next(&self.machines) => return event,
            }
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
        Coverage {
            unfenced: self.machines.namespaces().filter_map(unfenced).collect(),
            limitation: self.watches.gaps().find_map(line),
        }
    }

    fn apply(&mut self, change: Change) {
        let (touched, changed) = match change {
            Change::Machine(key, machine) => self.machines.set_machine(key, machine),
            Change::KubevirtMachine(key, machine) => {
                self.machines.set_kubevirt_machine(key, machine)
            }
            Change::Coverage { other_version } => {
                if other_version {
                    self.machines.forget_machines();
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

    fn describe(&self, id: &MachineId) -> Option<Machine> {
        self.machines.describe(id, self.fences.of(&id.namespace))
    }

    fn update(&mut self, ids: Vec<MachineId>) {
        if !ids.is_empty() && self.watches.gaps().next().is_none() {
            let machines = ids.into_iter().map(|id| (id.clone(), self.describe(&id)));
            self.out.push_back(Event::Update(machines.collect()));
        }
    }

    fn resync(&mut self) {
        let absent = self.watches.gaps().any(|(_, gap)| gap.is_absent());
        let event = match self.watches.gaps().next() {
            None => {
                let machine = |id: &MachineId| Some((id.clone(), self.describe(id)?));
                Event::Snapshot(self.machines.ids().filter_map(machine).collect())
            }
            Some(_) if absent => Event::Snapshot(Vec::new()),
            Some((kind, gap)) => Event::Partial(format!("{kind}: {gap}")),
        };
        self.out.push_back(event);
    }
}
