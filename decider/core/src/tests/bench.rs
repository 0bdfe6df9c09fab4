//! Drives a core: its clock, its store, and what its agents would tell it.

use super::*;

impl Bench {
    pub fn new(spec: Value) -> Self {
        Self::with(Settings::default(), spec)
    }

    pub fn with(settings: Settings, spec: Value) -> Self {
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
            maintenances: Vec::new(),
            done_hosts_take: usize::MAX,
            generations,
        };
        bench.tell(Input::Policies(vec![bench.policy.clone()]));
        bench.tell(Input::MachinesSynced(true));
        bench.tell(Input::Maintenances(Vec::new()));
        bench.tell(Input::InfraSnapshot("infra".into(), InfraUpdate::default()));
        bench
    }

    pub fn tell(&mut self, input: Input) {
        self.core.apply(input, self.now);
        self.reconcile();
    }

    pub fn reconcile(&mut self) {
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
            if (self.unanswered.is_empty() && output.maintenance_writes.is_empty())
                || !self.store_works
            {
                return;
            }
            for maintenance in output.maintenance_writes {
                self.store_maintenance(maintenance);
            }
            for record in std::mem::take(&mut self.unanswered) {
                self.writes += 1;
                self.core
                    .apply(Input::Written(record.id, Written::Stored), self.now);
            }
        }
    }

    /// Lets time pass. The core is reconciled only when it has asked to be.
    pub fn wait(&mut self, duration: &str) {
        let until = self.now + span(duration);
        while let Some(wake) = self.wake.filter(|wake| *wake <= until) {
            self.now = wake;
            self.reconcile();
        }
        self.now = until;
    }

    /// A new leader takes over after `outage`. Returns the snapshots that the agents would send it.
    pub fn fail_over(&mut self, outage: &str) -> Vec<Input> {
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
        self.tell(Input::Maintenances(self.maintenances.clone()));
        snapshots
    }

    /// Running VMs on `host` with Ready nodes.
    pub fn add(&mut self, host: &str, names: &[&str], shape: impl Fn(&mut Vm)) {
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

    pub fn set_vm(&mut self, name: &str, vm: Vm) {
        self.tell(Input::InfraUpdate(
            "infra".into(),
            InfraUpdate {
                vms: vec![(vm_id(name), Some(vm))],
                ..InfraUpdate::default()
            },
        ));
    }

    pub fn vm(&mut self, name: &str, change: impl FnOnce(&mut Vm)) {
        let mut vm = Vm::clone(&self.core.fleet.vms[&vm_id(name)]);
        change(&mut vm);
        self.set_vm(name, vm);
    }

    pub fn vmi(&mut self, name: &str, change: impl FnOnce(&mut Vmi)) {
        self.vm(name, |vm| change(vm.vmi.as_mut().unwrap()));
    }

    pub fn node(&mut self, name: &str, change: impl FnOnce(&mut Node)) {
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

    pub fn preflight(&mut self, name: &str, change: impl FnOnce(&mut Preflight)) {
        self.vm(name, |vm| change(vm.preflight.as_mut().unwrap()));
    }

    /// Gives each VM a Machine of the pool, which asks for as many as it then has.
    pub fn pool(&mut self, pool: &str, names: &[&str], shape: impl Fn(&mut Machine)) {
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

    pub fn machine(&mut self, name: &str, change: impl FnOnce(&mut Machine)) {
        let mut machine = Machine::clone(&self.core.fleet.machines[&machine_of(name)]);
        change(&mut machine);
        self.tell(Input::Machine(machine_of(name), Some(machine)));
    }

    /// The VM, its Node and its Machine go.
    pub fn remove(&mut self, name: &str) {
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
    pub fn confirm(&mut self, name: &str) {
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
    pub fn shown(&mut self, name: &str) -> String {
        self.wait("1s");
        self.state(name)
    }

    pub fn cordon(&mut self, host: &str, cordoned: bool) {
        self.host(host, |it| it.cordoned = cordoned);
    }

    pub fn host(&mut self, name: &str, change: impl FnOnce(&mut Host)) {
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
    pub fn mark(&mut self, names: &[&str]) {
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
    pub fn migration(&mut self, name: &str, state: MigrationState) {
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

    pub fn cordoned_for_drain(&mut self, name: &str) {
        let Some(NodeIntent::Drain(cordon, _)) = self.node_intent(name) else {
            panic!("{name} is {}", self.state(name))
        };
        self.node(name, |node| {
            (node.cordoned, node.cordon) = (true, Some(cordon))
        });
    }

    pub fn drained(&mut self, name: &str) {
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

    pub fn new_vmi(&mut self, name: &str) {
        self.vmi(name, |vmi| {
            (vmi.uid, vmi.host, vmi.mark) =
                (format!("{}'", vmi.uid).into(), Some("other".into()), None)
        });
    }

    pub fn rejoins(&mut self, name: &str) {
        self.node(name, |node| {
            (node.ready, node.boot_id) = (true, "2".to_owned())
        });
        assert_eq!(self.node_intent(name), Some(NodeIntent::Release));
        self.node(name, |node| (node.cordoned, node.cordon) = (false, None));
    }

    pub fn restart(&mut self, name: &str) {
        self.drained(name);
        self.new_vmi(name);
        self.rejoins(name);
    }

    pub fn order(
        &mut self,
        name: &str,
        action: OrderKind,
    ) -> Result<OrderKind, crate::OrderRefused> {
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

    pub fn record(&self, name: &str) -> &Record {
        self.core
            .records()
            .filter(|record| record.spec.vm() == vm_id(name))
            .max_by_key(|record| record.spec.attempt)
            .unwrap()
    }

    pub fn status(&self, name: &str) -> &Status {
        &self.record(name).status
    }

    pub fn state(&self, name: &str) -> String {
        format!("{}/{}", self.status(name).phase, self.status(name).reason)
    }

    pub fn vm_intent(&self, name: &str) -> Option<VmIntent> {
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

    pub fn node_intent(&self, name: &str) -> Option<NodeIntent> {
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
