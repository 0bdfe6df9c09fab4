//! The guest actuator. It holds each node to its command, by writes that are conditional on the
//! version that its watch shows. Its tenant may have made a liar of it.

use std::collections::BTreeMap;

use decant_core::{
    Input, NodeName,
    command::{Action, Dispatch, NodeCommand, NodeIntent, Target},
    record::{Blocker, DrainProgress},
    view::{Cordon, Outcome, Report},
};

use decant_guards::node::{CordonChange, Intent, cordon_change};

use super::{Link, Peer};
use crate::{
    agenda::{DelayQueue, Ms, SECOND, emit, ms},
    sim::Sim,
    world::{Node, World},
};

#[derive(Default)]
pub struct Agent {
    pub link: Link,
    pub watch: DelayQueue,
    tasks: BTreeMap<NodeName, Task>,
    /// For how long it has drained each node, by commands that have ended.
    drained_for: BTreeMap<NodeName, Ms>,
    /// It has at some time been made to lie.
    pub has_lied: bool,
    /// It does nothing, and reports this of every command.
    pub lie: Option<Outcome>,
    nodes: BTreeMap<NodeName, Node>,
}

pub struct Task {
    generation: u64,
    since: Ms,
    command: NodeCommand,
    reported: Option<Report>,
    /// When the pods will have left, and then their volumes.
    drained_at: Option<(Ms, Ms)>,
}

pub enum Event {
    Node(NodeName, Option<Node>),
    Attempt(NodeName),
    /// Sets or lifts the cordon together with its mark, on this version of the Node.
    Cordon(NodeName, u64, Option<Cordon>),
    Notice(NodeName, Option<String>),
}

impl Agent {
    pub fn new(world: &World, guest: usize) -> Self {
        Self {
            nodes: world.guests[guest].nodes.clone(),
            ..Self::default()
        }
    }

    /// For how long it has worked on the node's drain. `None` if it cannot be trusted to have.
    pub fn drain_time(&self, name: &NodeName, now: Ms) -> Option<Ms> {
        let task = self.tasks.get(name);
        let task = task.filter(|it| matches!(it.command.intent, NodeIntent::Drain(..)));
        let earlier = self.drained_for.get(name).copied().unwrap_or(0);
        (!self.has_lied).then(|| earlier + task.map_or(0, |it| now - it.since))
    }

    fn drop_command(&mut self, name: &NodeName, now: Ms) {
        let drained_for = self.drain_time(name, now).unwrap_or(0);
        self.drained_for.insert(name.clone(), drained_for);
        self.tasks.remove(name);
    }

    pub fn drop_commands(&mut self, now: Ms) {
        for name in self.tasks.keys().cloned().collect::<Vec<_>>() {
            self.drop_command(&name, now);
        }
    }
}

/// The next write that makes `node` what `command` asks for.
fn write(name: &NodeName, node: &Node, command: &NodeCommand) -> Option<Event> {
    let intent = match &command.intent {
        NodeIntent::Announce => Intent::Leave,
        NodeIntent::Release => Intent::Release,
        NodeIntent::Adopt(ours) => Intent::Adopt(ours),
        NodeIntent::Drain(ours, _) | NodeIntent::Cordon(ours) => Intent::Cordon(ours),
    };
    let change = cordon_change(intent, node.shown.cordoned, node.shown.cordon.as_ref());
    let cordon = change.map(|change| {
        let signature = match change {
            CordonChange::Cordon(ours) | CordonChange::Sign(ours) => Some(ours.clone()),
            CordonChange::Release => None,
        };
        Event::Cordon(name.clone(), node.version, signature)
    });
    cordon.or_else(|| {
        (node.notice != command.notice).then(|| Event::Notice(name.clone(), command.notice.clone()))
    })
}

impl Sim {
    pub fn watch_node(&mut self, guest: usize, name: NodeName) {
        let node = self.world.guests[guest].nodes.get(&name).cloned();
        let event = (guest, Event::Node(name, node));
        self.guests[guest].watch.send(&mut self.agenda, event);
    }

    pub fn on_guest(&mut self, guest: usize, event: Event) {
        match event {
            Event::Node(name, node) => {
                let nodes = &mut self.guests[guest].nodes;
                let shown = node.as_ref().map(|node| node.shown.clone());
                let old = match node {
                    Some(node) => nodes.insert(name.clone(), node),
                    None => nodes.remove(&name),
                };
                if old.map(|node| node.shown) != shown {
                    let id = self.world.guests[guest].id.clone();
                    let update = Input::GuestUpdate(id, vec![(name.clone(), shown)]);
                    self.send_up(Peer::Guest(guest), update);
                }
                self.attempt_node(guest, name);
            }
            Event::Attempt(name) => self.attempt_node(guest, name),
            Event::Cordon(name, version, mark) => {
                let node = self.world.guests[guest].nodes.get(&name);
                let Some(node) = node.filter(|node| node.version == version) else {
                    return;
                };
                let what = if mark.is_some() { "cordon" } else { "uncordon" };
                emit!(self.agenda, "Decant's {what} of {name} is written");
                self.agenda.count(what);
                self.checker
                    .writing_cordon(&name, node, self.world.guests[guest].forged);
                let (world, now) = (&self.world, self.agenda.now);
                match (world.vm_of(guest, &name), &mark) {
                    (Some(vm), Some(mark)) if !node.shown.cordoned => {
                        self.checker.cordoning(world, vm, &mark.evacuation, now)
                    }
                    (Some(vm), None) => self.checker.uncordoning(world, vm, &name, now),
                    _ => {}
                }
                self.world.edit_node(guest, &name, |node| {
                    node.shown.restart_allowed &= mark.is_none();
                    (node.shown.cordoned, node.shown.cordon) = (mark.is_some(), mark);
                });
            }
            Event::Notice(name, notice) => self.world.edit_node(guest, &name, |node| {
                (node.shown.announced, node.notice) = (notice.is_some(), notice);
            }),
        }
    }

    pub(super) fn send_guest_snapshot(&mut self, guest: usize) {
        let agent = &self.guests[guest];
        let nodes = agent.nodes.iter();
        let nodes = nodes.map(|(name, node)| (name.clone(), Some(node.shown.clone())));
        let snapshot = Input::GuestSnapshot(self.world.guests[guest].id.clone(), nodes.collect());
        let commanded: Vec<_> = agent.tasks.keys().cloned().collect();
        self.send_up(Peer::Guest(guest), snapshot);
        for name in commanded {
            self.attempt_node(guest, name);
        }
    }

    pub(super) fn command_node(&mut self, guest: usize, dispatch: Dispatch) {
        let Target::Node(_, name) = dispatch.target else {
            return;
        };
        self.guests[guest].drop_command(&name, self.agenda.now);
        if let Some(Action::Node(command)) = dispatch.command.map(|it| it.action) {
            let task = Task {
                generation: dispatch.generation,
                since: self.agenda.now,
                command,
                reported: None,
                drained_at: None,
            };
            self.guests[guest].tasks.insert(name.clone(), task);
            self.attempt_node(guest, name);
        }
    }

    fn attempt_node(&mut self, guest: usize, name: NodeName) {
        let agent = &self.guests[guest];
        let Some(task) = agent.tasks.get(&name).filter(|_| !agent.link.partial) else {
            return;
        };
        let node = agent.nodes.get(&name);
        let draining = matches!(task.command.intent, NodeIntent::Drain(..));
        let write = node.and_then(|node| write(&name, node, &task.command));
        let (outcome, drain) = match (agent.lie, write, node) {
            (Some(lie), ..) => (lie, None),
            (_, Some(write), _) => {
                if self.call_fails(Peer::Guest(guest)) {
                    let again = (guest, Event::Attempt(name.clone()));
                    self.agenda.after(SECOND..10 * SECOND, again);
                    (Outcome::Retrying, None)
                } else {
                    self.agenda.after(1..50, (guest, write));
                    (Outcome::Working, None)
                }
            }
            (.., None) if draining => (Outcome::Refused, None),
            _ => self.evict(guest, &name).unwrap_or((Outcome::Done, None)),
        };
        let report = Report {
            outcome,
            message: String::new(),
            drain,
        };
        if let Some(task) = self.guests[guest].tasks.get_mut(&name)
            && task.reported.replace(report.clone()).as_ref() != Some(&report)
        {
            let target = Target::Node(self.world.guests[guest].id.clone(), name);
            let input = Input::Report(target, task.generation, report);
            self.send_up(Peer::Guest(guest), input);
        }
    }

    /// How the drain of a cordoned node stands. `None` if nothing is left to do.
    fn evict(&mut self, guest: usize, name: &NodeName) -> Option<(Outcome, Option<DrainProgress>)> {
        let (agenda, task) = (&mut self.agenda, self.guests[guest].tasks.get_mut(name)?);
        let NodeIntent::Drain(_, window) = task.command.intent else {
            return None;
        };
        let node = self.world.guests[guest].nodes.get(name);
        let node = node.filter(|node| node.has_pods)?;
        let mut progress = DrainProgress {
            pods_left: 1,
            ..DrainProgress::default()
        };
        let overridden = window.force.then(|| ms(window.deadline) - 5 * SECOND);
        let wake = if node.blocked && overridden.is_none_or(|from| agenda.now < from) {
            progress.blockers.push(Blocker::default());
            overridden
        } else {
            let (pods_gone, volumes_gone) = *task.drained_at.get_or_insert_with(|| {
                let longest = agenda.pick(&[100, 5 * SECOND, 40 * SECOND]);
                let pods_gone = agenda.within(1..longest);
                (pods_gone, pods_gone + agenda.pick(&[0, 0, 5 * SECOND]))
            });
            if agenda.now >= volumes_gone {
                self.world.drained(guest, name, agenda);
                return None;
            } else if agenda.now >= pods_gone {
                (progress.pods_left, progress.volumes_left) = (0, 1);
                Some(volumes_gone)
            } else {
                Some(pods_gone)
            }
        };
        if let Some(time) = wake {
            agenda.at(time, (guest, Event::Attempt(name.clone())));
        }
        Some((Outcome::Working, Some(progress)))
    }
}
