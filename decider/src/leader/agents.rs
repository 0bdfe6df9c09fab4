//! The streams of the agents that are connected: who acts, and sending to them.

use std::collections::BTreeMap;

use decant_proto::{
    timestamp,
    v1::{self as pb, link_response::Message},
};
use tokio::sync::{mpsc, oneshot, watch};
use tonic::Status;

use super::{
    Leader, drains,
    roster::{Connected, Replica, Roster, Subject},
};

/// The leader's ends of one open stream.
pub struct Channels {
    /// Tells the stream's reader when this replica acts and, by closing, that it is disconnected.
    pub acts: watch::Sender<bool>,
    /// Boxed, since a channel allocates room for 32 at once.
    pub outbox: mpsc::Sender<Box<pb::LinkResponse>>,
    /// Ends the stream with this status.
    pub end: oneshot::Sender<Status>,
}

/// Tells one stream from the others of its subject.
#[derive(Clone, Debug)]
pub struct StreamId {
    pub subject: Subject,
    number: u64,
}

#[derive(Default)]
pub struct Agents {
    pub roster: Roster,
    /// By the number of the stream.
    channels: BTreeMap<u64, Channels>,
    /// By the number of the stream and the name of the node.
    pub(super) drains: BTreeMap<(u64, String), drains::Sent>,
    questions: BTreeMap<u64, (Subject, oneshot::Sender<pb::answer::Result>)>,
    counter: u64,
}

impl Agents {
    pub fn acts(&self, stream: &StreamId) -> bool {
        let first = self.roster.replicas(&stream.subject).first();
        first.is_some_and(|first| first.number == stream.number)
    }

    /// The replica in `stream`, if it is the one that acts.
    pub fn acting(&mut self, stream: &StreamId) -> Option<&mut Replica> {
        let first = self.roster.0.get_mut(&stream.subject)?.first_mut()?;
        (first.number == stream.number).then_some(&mut first.replica)
    }

    pub fn has_standby(&self, subject: &Subject) -> bool {
        self.roster.replicas(subject).len() > 1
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

    /// The stream that acts for `subject`.
    pub(super) fn first(&self, subject: &Subject) -> Option<(u64, &Channels)> {
        let number = self.roster.replicas(subject).first()?.number;
        Some((number, self.channels.get(&number)?))
    }

    /// Returns the stream's replica and its place in the line, unless it is gone already.
    fn remove(&mut self, stream: &StreamId) -> Option<(usize, Replica, Channels)> {
        let channels = self.channels.remove(&stream.number)?;
        self.drains
            .retain(|(number, _), _| *number != stream.number);
        let replicas = self.roster.0.get_mut(&stream.subject)?;
        let place = replicas.iter().position(|it| it.number == stream.number)?;
        let replica = replicas.remove(place).replica;
        if replicas.is_empty() {
            self.roster.0.remove(&stream.subject);
        }
        Some((place, replica, channels))
    }
}

impl Leader {
    pub fn connect(&mut self, subject: Subject, replica: Replica, channels: Channels) -> StreamId {
        let stream = |number| StreamId {
            subject: subject.clone(),
            number,
        };
        let mut connected = self.agents.roster.replicas(&subject).iter();
        if replica.process != 0
            && let Some(old) = connected.find(|old| old.replica.process == replica.process)
        {
            let why = Status::aborted("the agent has connected anew");
            self.disconnect(&stream(old.number), why);
        }
        self.agents.counter += 1;
        let number = self.agents.counter;
        let acts = self.agents.first(&subject).is_none();
        tracing::info!(%subject, replica = replica.name, acts, "an agent has connected");
        channels.acts.send_replace(acts);
        let greeting = if acts {
            self.welcome()
        } else {
            Message::Standby(pb::Standby {})
        };
        let _ = channels.outbox.try_send(self.stamp(greeting));
        self.agents.channels.insert(number, channels);
        let replicas = self.agents.roster.0.entry(subject.clone()).or_default();
        replicas.push(Connected {
            number,
            since: self.clock.now(),
            replica,
        });
        stream(number)
    }

    /// Ends a stream, unless it has ended. If its replica acted, the next one does now.
    pub fn disconnect(&mut self, stream: &StreamId, why: Status) {
        let Some((place, replica, channels)) = self.agents.remove(stream) else {
            return;
        };
        let subject = &stream.subject;
        tracing::info!(%subject, replica = replica.name, cause = why.message(), "an agent has left");
        let _ = channels.end.send(why);
        if place == 0 {
            if let Some((_, next)) = self.agents.first(subject) {
                next.acts.send_replace(true);
            }
            self.agents
                .questions
                .retain(|_, (asked, _)| asked != subject);
            self.apply(subject.lost());
            self.send(subject, self.welcome());
        }
    }

    /// Sends to the replica that acts, if there is one and this is still the leader.
    pub(super) fn send(&mut self, subject: &Subject, message: Message) {
        let Some((number, channels)) = self.agents.first(subject) else {
            return;
        };
        if self.term.still_leader() && channels.outbox.try_send(self.stamp(message)).is_err() {
            // The core sends each command once, so a dropped one would never be carried out.
            // After a new snapshot it sends them all again.
            let stream = StreamId {
                subject: subject.clone(),
                number,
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

    fn stamp(&self, message: Message) -> Box<pb::LinkResponse> {
        Box::new(pb::LinkResponse {
            epoch: self.term.epoch(),
            now: Some(timestamp(self.clock.now())),
            message: Some(message),
        })
    }

    /// The receiver fails at once if the agent is away.
    pub fn question(
        &mut self,
        subject: Subject,
        question: pb::Question,
    ) -> oneshot::Receiver<pb::answer::Result> {
        let (waiting, answer) = oneshot::channel();
        self.agents
            .questions
            .retain(|_, (_, waiting)| !waiting.is_closed());
        if self.agents.first(&subject).is_some() {
            self.agents.counter += 1;
            let id = self.agents.counter;
            self.send(&subject, Message::Question(pb::Question { id, ..question }));
            self.agents.questions.insert(id, (subject, waiting));
        }
        answer
    }
}
