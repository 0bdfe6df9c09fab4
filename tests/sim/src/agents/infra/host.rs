//! The infra actuator's host commands. It holds each host to its command, by writes that are
//! conditional on the Node that its watch shows.

use decant_core::{
    Input,
    command::{Action, Dispatch, HostCommand, HostIntent, Target},
    view::{self, HostMark, Outcome, Report, Survey},
};

use super::{Event, preflight};
use crate::{
    agenda::{SECOND, emit},
    agents::Peer,
    sim::Sim,
    world,
};

pub struct Task {
    generation: u64,
    command: HostCommand,
    reported: Option<Outcome>,
    surveyed: bool,
}

/// The mark and the cordon that `intent` asks for.
fn wanted(command: &HostCommand, host: &view::Host, has_vms: bool) -> (Option<HostMark>, bool) {
    let holds = command.intent >= HostIntent::Cordon;
    let ours = host.mark.iter().any(|it| it.cordoned);
    let mark = HostMark {
        maintenance: command.maintenance.clone(),
        cordoned: holds && (ours || !host.cordoned),
        signalled: !has_vms
            && command.intent
                == HostIntent::Signal {
                    boot_id: host.boot_id.clone(),
                },
    };
    let marks = holds || command.intent == HostIntent::Await { steer: true };
    (marks.then_some(mark), holds || (host.cordoned && !ours))
}

impl Sim {
    pub(in crate::agents) fn command_host(&mut self, dispatch: Dispatch) {
        let Target::Host(id) = &dispatch.target else {
            return;
        };
        let Some(host) = self.world.find_host(id) else {
            return;
        };
        let tasks = &mut self.infras[self.world.hosts[host].infra].host_tasks;
        tasks.remove(&host);
        if let Some(Action::Host(command)) = dispatch.command.map(|it| it.action) {
            let generation = dispatch.generation;
            tasks.insert(
                host,
                Task {
                    generation,
                    command,
                    reported: None,
                    surveyed: false,
                },
            );
            self.attempt_host(host);
        }
    }

    pub(super) fn attempt_hosts(&mut self, infra: usize) {
        for host in self.infras[infra]
            .host_tasks
            .keys()
            .copied()
            .collect::<Vec<_>>()
        {
            self.attempt_host(host);
        }
    }

    pub(super) fn attempt_host(&mut self, host: usize) {
        let (infra, id) = (
            self.world.hosts[host].infra,
            self.world.hosts[host].id.clone(),
        );
        let agent = &self.infras[infra];
        let task = agent.host_tasks.get(&host).filter(|_| !agent.link.partial);
        let (Some(task), Some(seen)) = (task, agent.hosts.get(&id.name).cloned()) else {
            return;
        };
        let mut vmis = agent.vms.values().filter_map(|it| it.vmi());
        let has_vms = vmis.any(|vmi| vmi.host.as_ref() == Some(&id.name) && !vmi.finished);
        let (mark, cordoned) = wanted(&task.command, &seen, has_vms);
        let drains = task.command.intent == HostIntent::Drain;
        let outcome = if (&mark, cordoned) == (&seen.mark, seen.cordoned) {
            if drains && has_vms {
                Outcome::Working
            } else {
                Outcome::Done
            }
        } else if self.call_fails(Peer::Infra(infra)) {
            self.agenda
                .after(SECOND..10 * SECOND, (infra, Event::AttemptHost(host)));
            Outcome::Retrying
        } else {
            return self
                .agenda
                .after(1..50, (infra, Event::WriteHost(host, seen, mark, cordoned)));
        };
        if drains && outcome == Outcome::Working {
            let world = &self.world;
            let unmarked = |&vm: &usize| world.vms[vm].live().is_some_and(|it| it.mark.is_none());
            for vm in world.vms_on(host).filter(unmarked) {
                self.agenda
                    .after(1..SECOND, (infra, Event::Evict(host, vm)));
            }
        }
        self.report_host(host, outcome);
    }

    fn report_host(&mut self, host: usize, outcome: Outcome) {
        let (infra, id) = (
            self.world.hosts[host].infra,
            self.world.hosts[host].id.clone(),
        );
        let Some(task) = self.infras[infra].host_tasks.get_mut(&host) else {
            return;
        };
        let (generation, is_news) = (
            task.generation,
            task.reported.replace(outcome) != Some(outcome),
        );
        if let Some(request) = task
            .command
            .survey
            .clone()
            .filter(|_| !std::mem::replace(&mut task.surveyed, true))
        {
            let world = &self.world;
            let is_beside = |&it: &usize| {
                world.hosts[it].infra == infra && request.beside.contains(&world.hosts[it].id.name)
            };
            let leaving: Vec<_> = (0..world.hosts.len())
                .filter(is_beside)
                .chain([host])
                .collect();
            let vms: Vec<_> = leaving.iter().flat_map(|&it| world.vms_on(it)).collect();
            let rooms = world.room_for(&vms, &leaving).into_iter().zip(vms);
            let own = rooms.filter(|&(_, vm)| world.vms[vm].host() == Some(host));
            let survey = Survey {
                preflights: own
                    .map(|(room, vm)| (world.vms[vm].id.clone(), preflight(world, vm, room)))
                    .collect(),
                moves_twice: world
                    .hosts
                    .iter()
                    .all(|it| it.infra != infra || it.mark.is_some()),
            };
            self.send_up(
                Peer::Infra(infra),
                Input::Survey(id.clone(), generation, survey),
            );
        }
        if is_news {
            let report = Report {
                outcome,
                ..Report::default()
            };
            self.send_up(
                Peer::Infra(infra),
                Input::Report(Target::Host(id), generation, report),
            );
        }
    }

    pub(super) fn write_host(
        &mut self,
        host: usize,
        seen: &view::Host,
        mark: Option<HostMark>,
        cordoned: bool,
    ) {
        let it = &self.world.hosts[host];
        if it.show() != *seen {
            // The conflict is retried, whether or not the watch has anything new to show by then.
            return self
                .agenda
                .after(SECOND..2 * SECOND, (it.infra, Event::AttemptHost(host)));
        }
        emit!(
            self.agenda,
            "Decant writes {}: {mark:?}, cordoned: {cordoned}",
            it.id
        );
        self.checker
            .writing_host(&self.world, host, cordoned, self.agenda.now);
        self.world
            .write_host(host, mark, cordoned, &mut self.agenda);
    }

    pub(super) fn evict_launcher(&mut self, host: usize, vm: usize) {
        let task = self.infras[self.world.hosts[host].infra]
            .host_tasks
            .get(&host);
        if task.is_some_and(|it| it.command.intent == HostIntent::Drain)
            && self.world.vms[vm].host() == Some(host)
        {
            self.world
                .handle(world::Event::EvictOnce(vm), &mut self.agenda);
        }
    }
}
