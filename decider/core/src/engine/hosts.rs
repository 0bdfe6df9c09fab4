//! From what the maintenances ask for to one command for each host, and what they mean for its VMs.
//!
//! A mark of ours on a host that no maintenance asks for is removed (invariant 6).

use decant_guards::fault;
use jiff::Timestamp;

use super::Core;
use crate::{
    HostId, HostName, InfraName, VmId,
    command::{Action, Command, HostCommand, HostIntent, Target},
    evacuation::context::Summons,
    index::put,
    maintenance::{HostPhase, Notice},
    view::{Host, Survey},
};

impl Core {
    pub(super) fn set_host(&mut self, infra: &InfraName, name: HostName, host: Option<Host>) {
        let cordoned = host.as_ref().map(|it| (it.cordoned, it.by_taint));
        let old = put(&mut self.fleet.infra_mut(infra).hosts, &name, host);
        let id = HostId {
            infra: infra.clone(),
            name,
        };
        if old.map(|it| (it.cordoned, it.by_taint)) != cordoned {
            self.touch_host(&id);
        }
        self.dirty.hosts.insert(id);
    }

    pub(super) fn touch_host(&mut self, id: &HostId) {
        self.dirty.hosts.insert(id.clone());
        for vm in self.fleet.vms_by_host.get(id) {
            self.dirty.vms.insert(vm.clone());
            let guest = self.fleet.vm(vm).and_then(|it| it.guest.as_ref());
            let node = guest.and_then(|it| {
                Some((
                    it.clone(),
                    self.fleet.synced_guest(it)?.node_of(vm)?.0.clone(),
                ))
            });
            self.dirty.nodes.extend(node);
        }
        let specs: Vec<_> = self
            .cache
            .live_of_host(id)
            .map(|it| it.spec().clone())
            .collect();
        for spec in specs {
            self.dirty.vms.insert(spec.vm());
            self.touch_guest(&spec.guest);
        }
    }

    /// The nodes that are to show a maintenance's notice, which depends on their policy.
    pub(super) fn touch_announced(&mut self) {
        for host in self.maintenances.hosts().cloned().collect::<Vec<_>>() {
            self.touch_host(&host);
        }
    }

    pub(super) fn touch_marked_hosts(&mut self) {
        for (infra, view) in &self.fleet.infras {
            let marked = view.hosts.iter().filter(|(_, host)| host.mark.is_some());
            self.dirty.hosts.extend(marked.map(|(name, _)| HostId {
                infra: infra.clone(),
                name: name.clone(),
            }));
        }
    }

    /// Keeps the survey that answers the command in force.
    pub(super) fn note_survey(&mut self, id: &HostId, generation: u64, survey: Survey) {
        let issued = self
            .outbox
            .get(&Target::Host(id.clone()))
            .filter(|it| it.generation == generation);
        if let Some(Action::Host(HostCommand {
            survey: Some(request),
            ..
        })) = issued.map(|it| &it.command.action)
        {
            self.maintenances
                .surveys
                .insert(id.clone(), (request.clone(), survey.into()));
        }
    }

    pub(super) fn command_host(&mut self, id: HostId, now: Timestamp) {
        if self.maintenances.of_host(&id).next().is_none() {
            self.maintenances.surveys.remove(&id);
            self.maintenances.requests.remove(&id);
        }
        let command = self.host_command(&id, now).map(|command| Command {
            evacuation: None,
            action: Action::Host(command),
        });
        self.outbox.set(Target::Host(id), command);
    }

    fn host_command(&self, id: &HostId, now: Timestamp) -> Option<HostCommand> {
        let known = self.maintenances.synced && self.fleet.infra_presence(&id.infra).synced;
        let host = self.fleet.host(id).filter(|_| known)?;
        let marker = host
            .mark
            .as_ref()
            .and_then(|it| self.maintenances.get(&it.maintenance));
        if marker.is_some_and(|it| it.unreadable.is_some()) {
            return None;
        }
        let has_vms = self.fleet.running_on(id).next().is_some();
        let claims = || {
            self.maintenances
                .of_host(id)
                .filter(|(it, _)| it.unreadable.is_none())
        };
        let intents = claims().filter_map(|(maintenance, status)| {
            let steer = maintenance.spec.not_before.is_none_or(|time| time <= now);
            let pending =
                (status.phase == HostPhase::Pending).then_some(HostIntent::Await { steer });
            Some((status.intent(host, has_vms).or(pending)?, &maintenance.name))
        });
        let stray = host
            .mark
            .as_ref()
            .filter(|_| !fault!("host-never-released"));
        let (intent, maintenance) = intents
            .max()
            .or(stray.map(|it| (HostIntent::Release, &it.maintenance)))?;
        let awaited = claims().any(|(_, it)| it.phase == HostPhase::Pending);
        Some(HostCommand {
            maintenance: maintenance.clone(),
            intent,
            survey: self
                .maintenances
                .requests
                .get(id)
                .filter(|_| awaited)
                .cloned(),
        })
    }

    /// The maintenance that has begun on a host: of several, the one with the earliest deadline.
    pub(super) fn summons(&self, id: &HostId) -> Option<Summons<'_>> {
        let begun = self
            .maintenances
            .of_host(id)
            .filter(|(_, it)| it.phase.is_under_way());
        let (maintenance, status) =
            begun.min_by_key(|(_, it)| it.emergency.map_or(Timestamp::MAX, |it| it.deadline))?;
        Some(Summons {
            maintenance: &maintenance.name,
            reason: &maintenance.spec.reason,
            emergency: status.emergency,
            notice: status.notice.as_ref(),
        })
    }

    /// What the VM's tenant is told of a maintenance that would restart it.
    pub(super) fn advance_notice(&self, id: &VmId) -> Option<String> {
        let vm = self.fleet.vm(id)?;
        let name = vm.vmi.as_ref().filter(|vmi| vmi.is_live())?.host.clone()?;
        let claims = self.maintenances.of_host(&HostId {
            infra: id.infra.clone(),
            name,
        });
        let notices = claims.filter_map(|(maintenance, status)| {
            Some((
                maintenance,
                status.notice.as_ref().filter(|it| it.lists(id))?,
            ))
        });
        let (maintenance, notice): (_, &Notice) =
            notices.min_by_key(|(it, _)| (it.spec.within.is_none(), it.spec.not_before))?;
        Some(notice.text(maintenance, &self.fleet.rules(vm.guest.as_ref()?)))
    }
}
