//! The agents that are connected. Of several replicas for one subject, the first acts.

use std::{collections::BTreeMap, fmt};

use decant_core::{GuestId, InfraName, Input};
use decant_proto::{
    timestamp,
    v1::{self as pb, link_response::Message},
};
use jiff::Timestamp;
use tokio::sync::{mpsc, oneshot, watch};
use tonic::Status;

use super::Leader;
use crate::wire::outbound;

/// What an agent speaks for.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Subject {
    Infra(InfraName),
    Guest(GuestId),
}

impl Subject {
    pub fn lost(&self) -> Input {
        match self {
            Self::Infra(infra) => Input::InfraLost(infra.clone()),
            Self::Guest(guest) => Input::GuestLost(guest.clone()),
        }
    }

    pub fn kind(&self) -> pb::AgentKind {
        match self {
            Self::Infra(_) => pb::AgentKind::Infra,
            Self::Guest(_) => pb::AgentKind::Guest,
        }
    }
}

impl fmt::Display for Subject {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Infra(infra) => infra.fmt(f),
            Self::Guest(guest) => guest.fmt(f),
        }
    }
}

/// One open stream.
pub struct Replica {
    pub name: String,
    pub version: String,
    /// 0 if the agent did not say.
    pub process: u64,
    pub certificate_expiry: Option<Timestamp>,
    /// Why its view is incomplete; `None` once it is complete.
    pub partial: Option<String>,
    pub cluster: Option<pb::InfraCluster>,
    /// Tells the stream's reader when this replica acts and, by closing, that it is disconnected.
    pub acts: watch::Sender<bool>,
    pub outbox: mpsc::Sender<pb::LinkResponse>,
    /// Ends the stream with this status.
    pub end: oneshot::Sender<Status>,
}

/// Tells one stream from the others of its subject.
#[derive(Clone, Debug)]
pub struct StreamId {
    pub subject: Subject,
    number: u64,
}

/// A replica with the time it connected, or the lack of one.
type State<'a> = (Subject, pb::AgentState, Option<(Timestamp, &'a Replica)>);

#[derive(Default)]
pub struct Agents {
    streams: BTreeMap<Subject, Vec<(u64, Timestamp, Replica)>>,
    questions: BTreeMap<u64, (Subject, oneshot::Sender<pb::answer::Result>)>,
    counter: u64,
}

impl Agents {
    /// The replica in `stream`, if it is the one that acts.
    pub fn acting(&mut self, stream: &StreamId) -> Option<&mut Replica> {
        let (number, _, replica) = self.streams.get_mut(&stream.subject)?.first_mut()?;
        (*number == stream.number).then_some(replica)
    }

    pub fn has_standby(&self, subject: &Subject) -> bool {
        self.streams
            .get(subject)
            .is_some_and(|replicas| replicas.len() > 1)
    }

    /// Takes an answer, from the agent that was asked alone.
    pub fn answer(&mut self, from: &Subject, answer: pb::Answer) {
        if self
            .questions
            .get(&answer.id)
            .is_some_and(|(asked, _)| asked == from)
            && let (Some((_, waiting)), Some(result)) =
                (self.questions.remove(&answer.id), answer.result)
        {
            let _ = waiting.send(result);
        }
    }

    /// Every replica, and every subject that the core needs and that has none.
    pub fn states(&self, core: &decant_core::Core) -> Vec<State<'_>> {
        let needed = core
            .infras()
            .into_iter()
            .cloned()
            .map(Subject::Infra)
            .chain(core.guests().cloned().map(Subject::Guest));
        let away = needed
            .filter(|subject| !self.streams.contains_key(subject))
            .map(|subject| (subject, pb::AgentState::Away, None));
        let connected = self.streams.iter().flat_map(|(subject, replicas)| {
            replicas
                .iter()
                .enumerate()
                .map(|(place, (_, since, replica))| {
                    let state = match (place, &replica.partial) {
                        (0, None) => pb::AgentState::Synced,
                        (0, Some(_)) => pb::AgentState::Partial,
                        _ => pb::AgentState::Standby,
                    };
                    (subject.clone(), state, Some((*since, replica)))
                })
        });
        let mut states: Vec<_> = connected.chain(away).collect();
        states.sort_by(|a, b| a.0.cmp(&b.0));
        states
    }
}

impl Leader {
    pub fn connect(&mut self, subject: Subject, replica: Replica) -> StreamId {
        let mut connected = self.agents.streams.get(&subject).into_iter().flatten();
        if let Some((number, ..)) =
            connected.find(|(.., old)| old.process == replica.process && old.process != 0)
        {
            let old = StreamId {
                subject: subject.clone(),
                number: *number,
            };
            self.disconnect(&old, Status::aborted("the agent has connected anew"));
        }
        self.agents.counter += 1;
        let stream = StreamId {
            subject: subject.clone(),
            number: self.agents.counter,
        };
        let acts = !self.agents.streams.contains_key(&subject);
        tracing::info!(%subject, replica = replica.name, acts, "an agent has connected");
        replica.acts.send_replace(acts);
        let greeting = if acts {
            self.welcome()
        } else {
            Message::Standby(pb::Standby {})
        };
        let _ = replica.outbox.try_send(self.stamp(greeting));
        self.agents.streams.entry(subject).or_default().push((
            stream.number,
            self.clock.now(),
            replica,
        ));
        stream
    }

    /// Ends a stream, unless it has ended. If its replica acted, the next one does now.
    pub fn disconnect(&mut self, StreamId { subject, number }: &StreamId, why: Status) {
        let Some(replicas) = self.agents.streams.get_mut(subject) else {
            return;
        };
        let Some(place) = replicas
            .iter()
            .position(|(connected, ..)| connected == number)
        else {
            return;
        };
        let (.., replica) = replicas.remove(place);
        if let Some((.., first)) = replicas.first() {
            first.acts.send_replace(true);
        } else {
            self.agents.streams.remove(subject);
        }
        tracing::info!(%subject, replica = replica.name, cause = why.message(), "an agent has left");
        let _ = replica.end.send(why);
        if place == 0 {
            self.apply(subject.lost());
            self.send(subject, self.welcome());
        }
    }

    /// Sends to the replica that acts, if there is one and this is still the leader.
    pub(super) fn send(&mut self, subject: &Subject, message: Message) {
        let Some((number, _, replica)) = self
            .agents
            .streams
            .get(subject)
            .and_then(|replicas| replicas.first())
        else {
            return;
        };
        if self.term.still_leader() && replica.outbox.try_send(self.stamp(message)).is_err() {
            // The core sends each command once, so a dropped one would never be carried out.
            // After a new snapshot it sends them all again.
            let stream = StreamId {
                subject: subject.clone(),
                number: *number,
            };
            self.disconnect(
                &stream,
                Status::resource_exhausted("the agent does not read its commands"),
            );
        }
    }

    fn welcome(&self) -> Message {
        Message::Welcome(pb::Welcome {
            installation: self.installation.clone(),
        })
    }

    fn stamp(&self, message: Message) -> pb::LinkResponse {
        pb::LinkResponse {
            epoch: self.term.epoch(),
            now: Some(timestamp(self.clock.now())),
            message: Some(message),
        }
    }

    /// The receiver fails at once if the agent is away.
    pub fn question(
        &mut self,
        subject: Subject,
        about: pb::question::Subject,
        leaving: Vec<String>,
    ) -> oneshot::Receiver<pb::answer::Result> {
        let (waiting, answer) = oneshot::channel();
        self.agents
            .questions
            .retain(|_, (_, waiting)| !waiting.is_closed());
        if self.agents.streams.contains_key(&subject) {
            self.agents.counter += 1;
            let id = self.agents.counter;
            self.send(
                &subject,
                Message::Question(pb::Question {
                    id,
                    subject: Some(about),
                    leaving,
                    ..<_>::default()
                }),
            );
            self.agents.questions.insert(id, (subject, waiting));
        }
        answer
    }

    pub fn list_agents(&self) -> Vec<pb::Agent> {
        let core = &self.core;
        let agents = self
            .agents
            .states(core)
            .into_iter()
            .map(|(subject, state, connected)| {
                let (since, objects, infra) = match &subject {
                    Subject::Infra(infra) => {
                        (core.infra_since(infra), core.vm_count(infra), Some(infra))
                    }
                    Subject::Guest(guest) => {
                        (core.guest_since(guest), core.node_count(guest), None)
                    }
                };
                let since = connected
                    .filter(|_| state == pb::AgentState::Standby)
                    .map_or(since, |(since, _)| since);
                let replica = connected.map(|(_, replica)| replica);
                pb::Agent {
                    kind: subject.kind().into(),
                    name: subject.to_string(),
                    state: state.into(),
                    since: Some(timestamp(since)),
                    replica: replica
                        .map(|replica| replica.name.clone())
                        .unwrap_or_default(),
                    version: replica
                        .map(|replica| replica.version.clone())
                        .unwrap_or_default(),
                    message: replica
                        .and_then(|replica| replica.partial.clone())
                        .unwrap_or_default(),
                    objects: if state == pb::AgentState::Standby {
                        0
                    } else {
                        outbound::count(objects)
                    },
                    certificate_expiry: replica
                        .and_then(|replica| replica.certificate_expiry)
                        .map(timestamp),
                    cluster: replica.and_then(|replica| replica.cluster.clone()),
                    pause: infra
                        .and_then(|infra| core.pause(infra))
                        .map(outbound::order),
                    breaker_open: infra.is_some_and(|infra| core.breaker_is_open(infra)),
                }
            });
        agents.collect()
    }
}
