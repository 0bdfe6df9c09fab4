//! Serves one guest: reports its Nodes to the decider, and runs a [`Task`] for each command.
//!
//! Tasks run only while the link is up and the view of the Nodes is complete. A gap in the view
//! pauses them; the end of the link drops their commands.

use std::{collections::BTreeMap, sync::Arc};

use decant_drain::Job;
use decant_proto::v1::{
    Command, GuestUpdate, NodeIntent, Outcome, Question, Report, command::Action,
};
use decant_runtime::{
    http::Condition,
    k8s::{Event, Gap, Severity, Watch},
    link::{self, Dialer, Message, Session, Subject},
    telemetry,
};
use futures::StreamExt;
use kube::Client;
use tokio::sync::{Mutex, watch};
use tokio_util::task::AbortOnDropHandle;
use tracing::{Instrument, field::Empty, info_span};

use crate::{
    cluster::{Cluster, NodeWatch, Nodes},
    metrics::{Counted, GuestState, Metrics},
    node::{Node, Signer},
    questions::Questions,
    service::{Guests, Published},
    task::Task,
};

/// Twice what Kubernetes supports. A tenant's API server could list Nodes without end.
const MOST_NODES: usize = 10_000;

/// What all the guests of this process share.
#[derive(Clone)]
pub struct Agent {
    pub dialer: Dialer,
    pub metrics: Metrics,
    pub guests: Guests,
    pub drain: decant_drain::Settings,
}

struct Guest {
    /// Holds the guest's name.
    signer: Signer,
    agent: Agent,
    cluster: Cluster,
    nodes: watch::Sender<Nodes>,
    published: watch::Sender<Published>,
    counted: Counted,
    session: Option<Session>,
    running: BTreeMap<String, AbortOnDropHandle<()>>,
    /// By node, with the name of the evacuation.
    jobs: BTreeMap<String, (String, Arc<Mutex<Job>>)>,
    questions: Questions,
}

impl Agent {
    /// Serves the guest `name` until the result is dropped. `ready` follows the view of its Nodes.
    pub fn serve(
        self,
        name: String,
        client: Client,
        ready: Option<Condition>,
    ) -> impl Future<Output = ()> {
        let mut link = self.dialer.link(Subject::Guest(name.clone()));
        let watch = Watch::new(client.clone(), "v1", "nodes", None).at_most(MOST_NODES);
        let mut events = ready.into_iter().fold(watch, Watch::reporting).stream();
        let nodes = watch::Sender::default();
        let published = watch::Sender::new(Published {
            link: Some(link.state()),
            partial: Some(Gap::Listing.to_string()),
            nodes: Some(nodes.subscribe()),
            tasks: BTreeMap::new(),
        });
        self.guests.publish(&name, published.subscribe());
        let span = info_span!("guest", guest = name);
        let cluster = Cluster::new(client, self.metrics.clone());
        let mut guest = Guest {
            signer: Signer {
                guest: name,
                installation: String::new(),
            },
            questions: Questions::new(cluster.clone(), self.drain.clone()),
            cluster,
            counted: self.metrics.guest(GuestState::Partial),
            agent: self,
            nodes,
            published,
            session: None,
            running: BTreeMap::new(),
            jobs: BTreeMap::new(),
        };
        let serve = async move {
            loop {
                tokio::select! {
                    // A withdrawal must not queue behind a busy guest's Nodes.
                    biased;
                    event = link.next() => guest.on_link_event(event).await,
                    Some(event) = events.next() => guest.on_watch_event(event).await,
                }
            }
        };
        serve.instrument(span)
    }
}

impl Guest {
    fn partial(&self) -> Option<String> {
        self.published.borrow().partial.clone()
    }

    async fn on_link_event(&mut self, event: link::Event) {
        match event {
            link::Event::Connected(session) => {
                if self.signer.installation != session.installation() {
                    self.signer.installation = session.installation().to_owned();
                    self.nodes.send_modify(|nodes| {
                        for node in nodes.values_mut() {
                            *node = Node::clone(node).seen_by(&self.signer).into();
                        }
                    });
                }
                self.session = Some(session);
                self.send_view().await;
            }
            link::Event::Disconnected => {
                self.session = None;
                self.running.clear();
                self.questions.abort_all();
                // A job outlives the link, but a withdrawal that is sent meanwhile never arrives.
                let nodes = self.nodes.borrow();
                self.jobs.retain(|name, _| nodes.contains_key(name));
                self.published
                    .send_modify(|published| published.tasks.clear());
            }
            link::Event::Command(command) => self.on_command(command).await,
            link::Event::Question(question) => self.on_question(question).await,
            link::Event::NodeEvent(event) => {
                if let Some(node) = self.nodes.borrow().get(&event.node) {
                    self.cluster
                        .emit(node, Severity::Normal, &event.reason, event.message);
                }
            }
            link::Event::VmEvent(_) => {}
        }
    }

    async fn on_watch_event(&mut self, event: Event<Node>) {
        match event {
            Event::Applied(key, node) => self.on_node(key.name, Some(node)).await,
            Event::Deleted(key) | Event::Malformed(key, _) => self.on_node(key.name, None).await,
            Event::Partial(gap) => {
                self.running.clear();
                self.counted = self.agent.metrics.guest(GuestState::Partial);
                self.published
                    .send_modify(|published| published.partial = Some(gap.to_string()));
                self.send_view().await;
            }
            Event::Complete => {
                self.counted = self.agent.metrics.guest(GuestState::Complete);
                self.published
                    .send_modify(|published| published.partial = None);
                self.send_view().await;
                let tasks = self.published.borrow().tasks.clone();
                for (command, _) in tasks.into_values() {
                    self.on_command(command).await;
                }
            }
        }
    }

    async fn send_view(&self) {
        let Some(session) = &self.session else {
            return;
        };
        let _ = match self.partial() {
            Some(reason) => session.partial(&reason).await,
            None => {
                let nodes = self
                    .nodes
                    .borrow()
                    .values()
                    .map(|node| node.seen.clone())
                    .collect();
                session
                    .snapshot([Message::Guest(GuestUpdate {
                        nodes,
                        ..<_>::default()
                    })])
                    .await
            }
        };
    }

    async fn send(&self, message: Message) {
        if let Some(session) = &self.session {
            let _ = session.send(message).await;
        }
    }

    /// The decider is sent a change before the tasks see it. Otherwise "drained" could reach it
    /// while its view still shows the node uncordoned.
    async fn on_node(&mut self, name: String, node: Option<Node>) {
        let earlier = self.nodes.borrow().get(&name).cloned();
        let node = node.map(|node| node.seen_by(&self.signer).following(earlier.as_deref()));
        let seen = node.as_ref().map(|node| &node.seen);
        let differs = earlier.as_ref().map(|node| &node.seen) != seen;
        if differs && self.partial().is_none() {
            let removed_nodes = seen.is_none().then(|| name.clone()).into_iter().collect();
            let nodes = seen.into_iter().cloned().collect();
            self.send(Message::Guest(GuestUpdate {
                nodes,
                removed_nodes,
            }))
            .await;
        }
        if node.is_none() && !self.published.borrow().tasks.contains_key(&name) {
            self.jobs.remove(&name);
        }
        self.nodes.send_modify(|nodes| {
            match node {
                Some(node) => nodes.insert(name, node.into()),
                None => nodes.remove(&name),
            };
        });
    }

    async fn on_command(&mut self, command: Command) {
        let key = command.key.clone();
        self.running.remove(&key);
        let job = self
            .jobs
            .remove(&key)
            .filter(|(evacuation, _)| *evacuation == command.evacuation);
        let Some(action) = command.action.clone() else {
            return self
                .published
                .send_modify(|published| drop(published.tasks.remove(&key)));
        };
        let blank = Report {
            key: key.clone(),
            generation: command.generation,
            ..<_>::default()
        };
        let (report, reported) = watch::channel(blank);
        self.published.send_modify(|published| {
            published
                .tasks
                .insert(key.clone(), (command.clone(), reported));
        });
        let order = match action {
            Action::Node(order) if order.intent() != NodeIntent::Unspecified => order,
            _ => {
                report.send_modify(|report| {
                    report.set_outcome(Outcome::Refused);
                    report.message = "the guest actuator knows no such command; upgrade it".into();
                });
                let refusal = report.borrow().clone();
                return self.send(Message::Report(refusal)).await;
            }
        };
        let Some(session) = self.session.clone() else {
            return;
        };
        let job = (order.intent() == NodeIntent::Drain).then(|| {
            let new = || Mutex::new(Job::new(&order.node, &self.agent.drain, session.now())).into();
            let job = job.map_or_else(new, |(_, job)| job);
            self.jobs
                .insert(key.clone(), (command.evacuation.clone(), Arc::clone(&job)));
            job
        });
        if self.partial().is_some() {
            return;
        }

        let intent = format!("{:?}", order.intent()).to_lowercase();
        let span = info_span!(
            parent: None, "task", otel.name = intent, guest = self.signer.guest, node = order.node,
            evacuation = command.evacuation, trace_id = Empty,
        );
        telemetry::set_parent(&span, &command.traceparent);
        let (closed, nodes) = (
            session.closed(),
            NodeWatch::new(self.nodes.subscribe(), &order.node),
        );
        let task = Task {
            command: order,
            cluster: self.cluster.clone(),
            nodes,
            session,
            job,
            report,
        };
        let run = async move {
            tokio::select! {
                biased;
                () = closed.cancelled() => {}
                () = task.run() => {}
            }
        };
        self.running.insert(
            key,
            AbortOnDropHandle::new(tokio::spawn(run.instrument(span))),
        );
    }

    async fn on_question(&mut self, question: Question) {
        let Some(session) = self.session.clone() else {
            return;
        };
        let nodes = match self.partial() {
            Some(partial) => Err(format!("the view of the guest is incomplete: {partial}")),
            None => Ok(self.nodes.subscribe()),
        };
        self.questions.answer(question, nodes, session).await;
    }
}
