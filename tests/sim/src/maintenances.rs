//! The `HostMaintenance` objects in the API server, and the operator who makes and changes them.

use std::sync::Arc;

use decant_core::{
    Input,
    maintenance::{HostPhase, Maintenance, Spec, Until},
    record::OrderKind,
};

use crate::{
    agenda::{MINUTE, SECOND, emit, timestamp},
    decider::Event,
    faults::Fault,
    sim::Sim,
};

impl Sim {
    fn store_maintenance(&mut self, mut it: Maintenance) {
        it.version = self.agenda.serial().to_string();
        self.checker.storing_maintenance(&it, self.agenda.now);
        self.maintenances.retain(|old| old.name != it.name);
        self.maintenances.push(Arc::new(it));
        self.watch_maintenances();
    }

    fn watch_maintenances(&mut self) {
        let all = self.maintenances.clone();
        self.broadcast(2, || Event::Input(Input::Maintenances(all.clone())));
    }

    pub fn send_maintenance_write(&mut self, term: usize, it: Maintenance) {
        let hosts = it
            .status
            .hosts
            .iter()
            .map(|it| format!("{} {}/{}", it.name, it.phase, it.reason));
        emit!(
            self.agenda,
            "leader {term} writes {}: {}",
            it.name,
            hosts.clone().collect::<Vec<_>>().join(", ")
        );
        let mut latest = self.agenda.pick(&[30, 30, 30, 300]);
        if self.store_fails_until > self.agenda.now && self.agenda.percent(50) {
            let failed = Input::MaintenanceNotWritten(it.name.clone(), it.version.clone());
            self.agenda
                .after(SECOND..15 * SECOND, (term, Event::Input(failed)));
            if self.agenda.percent(50) {
                return;
            }
            latest = 30 * SECOND;
        }
        self.agenda
            .after(1..latest, (term, Event::WriteMaintenance(it.into())));
    }

    pub fn write_maintenance(&mut self, it: Maintenance) {
        if self
            .maintenances
            .iter()
            .any(|old| old.version == it.version)
        {
            self.store_maintenance(it);
        }
    }

    pub fn maintain(&mut self, fault: Fault, vm: usize) -> Option<()> {
        if matches!(fault, Fault::MaintenanceStarted | Fault::EmergencyDeclared) {
            return self.start_maintenance(vm, fault == Fault::EmergencyDeclared);
        }
        if fault == Fault::HostFails {
            let host = self.agenda.rng.usize(..self.world.hosts.len());
            self.world.fail_host(host);
            return Some(());
        }
        let incomplete = self
            .maintenances
            .iter()
            .filter(|it| !it.status.is_complete());
        let mut it = Maintenance::clone(self.agenda.any(incomplete)?);
        match fault {
            Fault::MaintenanceDeleted => {
                self.maintenances.retain(|old| old.name != it.name);
                self.checker.maintenance_deleted(&it.name, self.agenda.now);
                self.watch_maintenances();
            }
            Fault::MaintenancePaused => {
                it.spec.paused ^= true;
                self.store_maintenance(it);
            }
            _ => {
                let host = self.agenda.any(&it.status.hosts)?.name.clone();
                let kind =
                    self.agenda
                        .pick(&[OrderKind::Release, OrderKind::Release, OrderKind::Cancel]);
                let (order, term) = (self.new_order(kind), self.leader()?);
                self.terms[term]
                    .core
                    .as_mut()?
                    .release_host(&it.name, host, order)
                    .ok()?;
                self.reconcile_soon(term);
            }
        }
        Some(())
    }

    fn start_maintenance(&mut self, vm: usize, emergency: bool) -> Option<()> {
        let (world, agenda) = (&self.world, &mut self.agenda);
        let (infra, own) = (world.vms[vm].infra, world.vms[vm].host()?);
        if !world.infras[infra].shows_hosts || self.maintenances.len() >= 2 {
            return None;
        }
        let hosts = world.hosts.iter().enumerate();
        let hosts = hosts.filter(|&(host, it)| {
            it.infra == infra && (host == own || (!emergency && agenda.percent(70)))
        });
        let hosts = hosts.map(|(_, it)| it.id.name.clone()).collect();
        let spec = Spec {
            reason: "a kernel".to_owned(),
            hosts: Some(hosts),
            host_selector: None,
            infra: Some(world.infras[infra].name.clone()),
            max_parallel: Some(agenda.pick(&["1", "1", "2"]).into()),
            not_before: agenda
                .percent(10)
                .then(|| timestamp(agenda.within(0..5 * MINUTE))),
            within: emergency.then(|| agenda.pick(&["1m", "15m"]).into()),
            until: agenda.pick(&[Until::Reboot, Until::Reboot, Until::Reboot, Until::Released]),
            paused: false,
        };
        let name = format!("roll-{}", agenda.serial());
        emit!(agenda, "{name} asks for {spec:?}");
        self.store_maintenance(Maintenance {
            uid: name.clone(),
            name: name.into(),
            spec,
            ..Maintenance::default()
        });
        Some(())
    }

    /// Resumes each, and releases the hosts that wait for that. Returns whether there were any.
    pub fn mend_maintenances(&mut self) -> bool {
        let mut mended = false;
        for it in self.maintenances.clone() {
            if it.spec.paused {
                mended = true;
                let spec = Spec {
                    paused: false,
                    ..it.spec.clone()
                };
                self.store_maintenance(Maintenance {
                    spec,
                    ..Maintenance::clone(&it)
                });
            }
            let empty =
                it.status.hosts.iter().filter(|host| {
                    host.phase == HostPhase::Empty && it.spec.until == Until::Released
                });
            for host in empty {
                let (order, Some(term)) = (self.new_order(OrderKind::Release), self.leader())
                else {
                    continue;
                };
                let core = self.terms[term].core.as_mut();
                mended |= core.is_some_and(|core| {
                    core.release_host(&it.name, host.name.clone(), order)
                        .is_ok()
                });
                self.reconcile_soon(term);
            }
        }
        mended
    }

    pub fn delete_maintenances(&mut self) {
        for it in std::mem::take(&mut self.maintenances) {
            self.checker.maintenance_deleted(&it.name, self.agenda.now);
        }
        self.watch_maintenances();
    }
}
