//! The bench's store of maintenances, and an infra actuator that obeys host commands.

use std::sync::Arc;

use super::*;
use crate::{
    command::{HostCommand, HostIntent},
    maintenance::{HostStatus, Maintenance},
};

impl Bench {
    pub fn start(&mut self, name: &str, mut spec: Value) {
        spec["reason"] = json!("kernel update");
        self.store_maintenance(Maintenance {
            name: name.into(),
            uid: name.to_owned(),
            spec: serde_json::from_value(spec).unwrap(),
            ..Maintenance::default()
        });
        self.play();
    }

    pub fn edit(&mut self, name: &str, change: impl FnOnce(&mut Maintenance)) {
        let mut it = self.maintenance(name).clone();
        change(&mut it);
        self.store_maintenance(it);
        self.play();
    }

    pub fn delete(&mut self, name: &str) {
        self.maintenances.retain(|it| it.name.as_str() != name);
        self.tell(Input::Maintenances(self.maintenances.clone()));
        self.play();
    }

    pub fn store_maintenance(&mut self, mut it: Maintenance) {
        self.writes += 1;
        it.version = self.writes.to_string();
        self.maintenances.retain(|old| old.name != it.name);
        self.maintenances.push(Arc::new(it));
        self.core
            .apply(Input::Maintenances(self.maintenances.clone()), self.now);
    }

    pub fn maintenance(&self, name: &str) -> &Maintenance {
        self.maintenances
            .iter()
            .find(|it| it.name.as_str() == name)
            .unwrap()
    }

    pub fn host_status(&self, name: &str, host: &str) -> &HostStatus {
        self.maintenance(name).status.host(&host.into()).unwrap()
    }

    /// Each host's phase and reason, in the order of their names.
    pub fn roll(&self, name: &str) -> Vec<String> {
        let hosts = self.maintenance(name).status.hosts.iter();
        hosts
            .map(|it| format!("{}/{}", it.phase, it.reason))
            .collect()
    }

    pub fn host_view(&self, name: &str) -> &Host {
        self.core.fleet.host(&host_id(name)).unwrap()
    }

    pub fn host_command(&self, name: &str) -> Option<HostCommand> {
        match &self
            .core
            .outbox
            .get(&Target::Host(host_id(name)))?
            .command
            .action
        {
            Action::Host(command) => Some(command.clone()),
            other => panic!("{other:?}"),
        }
    }

    pub fn reboot(&mut self, name: &str) {
        self.host(name, |it| it.boot_id += "'");
        self.play();
    }

    /// Its VMs go to `to`, as a migration would take them.
    pub fn empty(&mut self, host: &str, to: &str) {
        for name in self.vms_on(host) {
            self.vmi(&name, |vmi| (vmi.host, vmi.mark) = (Some(to.into()), None));
        }
        self.play();
    }

    fn vms_on(&self, host: &str) -> Vec<String> {
        let vms = self.core.fleet.running_on(&host_id(host));
        vms.map(|(id, _)| id.name.to_string()).collect()
    }

    /// Obeys for a few seconds, by which all that follows is stored and shown.
    pub fn play(&mut self) {
        self.reconcile();
        for _ in 0..30 {
            for host in self.core.hosts() {
                self.obey(host.name.as_str());
            }
            self.wait("100ms");
        }
    }

    fn obey(&mut self, name: &str) {
        let (target, Some(command)) = (Target::Host(host_id(name)), self.host_command(name)) else {
            return;
        };
        let generation = self.generations[&target];
        let before = self.host_view(name).clone();
        let holds = command.intent >= HostIntent::Cordon;
        let ours = before.mark.iter().any(|it| it.cordoned);
        let mark = HostMark {
            maintenance: command.maintenance,
            cordoned: holds && (ours || !before.cordoned),
            signalled: command.intent
                == HostIntent::Signal {
                    boot_id: before.boot_id.clone(),
                },
        };
        let marks = holds || command.intent == HostIntent::Await { steer: true };
        let after = Host {
            cordoned: holds || (before.cordoned && !ours),
            mark: marks.then_some(mark),
            ..before.clone()
        };
        if after != before {
            self.host(name, |it| *it = after);
        }
        let vms = self.vms_on(name);
        let answered = self
            .core
            .outbox
            .get(&target)
            .and_then(|it| it.report.clone());
        if command.survey.is_some() && answered.is_none() {
            let moves_twice = vms.len() > self.done_hosts_take;
            let vms = vms.iter().map(|it| vm_id(it));
            let preflights = vms.map(|id| {
                (
                    id.clone(),
                    *self.core.fleet.vms[&id].preflight.clone().unwrap(),
                )
            });
            let survey = Survey {
                preflights: preflights.collect(),
                moves_twice,
            };
            self.tell(Input::Survey(host_id(name), generation, survey));
        }
        let draining = command.intent == HostIntent::Drain && !vms.is_empty();
        for vm in vms.iter().filter(|_| draining) {
            if self.core.fleet.vms[&vm_id(vm)]
                .vmi
                .iter()
                .any(|vmi| vmi.mark.is_none())
            {
                self.vmi(vm, |vmi| vmi.mark = Some(name.into()));
            }
        }
        let outcome = if draining {
            Outcome::Working
        } else {
            Outcome::Done
        };
        if answered.is_none_or(|it| it.outcome != outcome) {
            self.tell(Input::Report(
                target,
                generation,
                Report {
                    outcome,
                    ..Report::default()
                },
            ));
        }
    }
}
