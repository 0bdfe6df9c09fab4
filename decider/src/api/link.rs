//! One agent's stream. It can speak only of the subject that its Hello named and its certificate
//! allows: no later message carries a subject (invariant 8). A snapshot is gathered here, and
//! reaches the core whole or not at all (invariant 11).

use std::{collections::BTreeMap, time::Duration};

use decant_core::{
    HostId, Input, NodeName,
    command::Target,
    view::{InfraUpdate, Node},
};
use decant_proto::v1::{self as pb, hello, link_request::Message};
use decant_runtime::grpc::Peer;
use futures::{FutureExt, StreamExt};
use tokio::{
    sync::{mpsc, oneshot, watch},
    time::{Instant, timeout, timeout_at},
};
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Request, Status, Streaming};

use super::Stream;
use crate::{
    flags,
    leader::{
        Leader, Mailbox,
        agents::{Channels, StreamId},
        roster::{Replica, Subject},
        term_over,
    },
    wire::inbound,
};

/// The most nodes that Kubernetes supports in a cluster.
const NODES_PER_GUEST: usize = 5000;
/// Ten times the fleet that Decant is measured with.
const ITEMS_PER_INFRA: usize = 100_000;
/// Room for a command and a few Events for each VM that can be under way. It is not allocated ahead.
const OUTBOX: usize = 32_768;
const HELLO_WAIT: Duration = Duration::from_secs(10);
/// A replica whose view is incomplete for this long, and that sends nothing, makes way for a standby.
const PARTIAL_WAIT: Duration = Duration::from_secs(10);

pub fn open(
    mailbox: Mailbox,
    request: Request<Streaming<pb::LinkRequest>>,
) -> Result<Stream<pb::LinkResponse>, Status> {
    let peer = Peer::of(&request)?;
    let (outbox, messages) = mpsc::channel(OUTBOX);
    let (end, ended) = oneshot::channel();
    tokio::spawn(serve(mailbox, peer, request.into_inner(), outbox, end));
    let last = ended.map(|why| Err(why.unwrap_or_else(|_| term_over())));
    Ok(ReceiverStream::new(messages)
        .map(|message: Box<_>| Ok(*message))
        .chain(last.into_stream())
        .boxed())
}

async fn serve(
    mailbox: Mailbox,
    peer: Peer,
    mut inbound: Streaming<pb::LinkRequest>,
    outbox: mpsc::Sender<Box<pb::LinkResponse>>,
    end: oneshot::Sender<Status>,
) {
    let (subject, hello) = match greet(&peer, &mut inbound).await {
        Ok(greeted) => greeted,
        Err(refusal) => {
            tracing::warn!(%peer, cause = refusal.message(), "refused an agent");
            return drop(end.send(refusal));
        }
    };
    let (acts, mut acting) = watch::channel(false);
    let replica = Replica {
        name: inbound::name(&hello.replica),
        version: inbound::name(&hello.version),
        process: hello.process,
        certificate_expiry: match &peer {
            Peer::Certified(certificate) => Some(certificate.not_after),
            _ => None,
        },
        partial: Some(String::new()),
        cluster: None,
    };
    let channels = Channels { acts, outbox, end };
    let connect = |leader: &mut Leader| leader.connect(subject, replica, channels);
    let Ok(stream) = mailbox.ask(connect).await else {
        return;
    };
    let mut link = Link {
        mailbox: mailbox.clone(),
        stream: stream.clone(),
        acts: acting.clone(),
        snapshot: Some(Snapshot::default()),
    };
    let read = tokio::select! {
        read = link.read(inbound) => read,
        // Once the leader has ended the call, it no longer counts against the caller's limit of
        // open calls. Reading on would let one caller pile up any number of snapshots.
        () = async { while acting.changed().await.is_ok() {} } => return,
    };
    let why = read
        .err()
        .unwrap_or_else(|| Status::unavailable("the agent ended its stream"));
    let _ = mailbox
        .send(move |leader| leader.disconnect(&stream, why))
        .await;
}

async fn greet(
    peer: &Peer,
    inbound: &mut Streaming<pb::LinkRequest>,
) -> Result<(Subject, pb::Hello), Status> {
    let first = timeout(HELLO_WAIT, inbound.message())
        .await
        .unwrap_or(Ok(None))?;
    let Some(Message::Hello(hello)) = first.and_then(|request| request.message) else {
        return Err(Status::invalid_argument("the first message must be Hello"));
    };
    let subject = match &hello.subject {
        Some(hello::Subject::Infra(infra)) => {
            peer.check_infra(infra)?;
            let infra = flags::name(infra).map_err(|fix| {
                Status::invalid_argument(format!("bad name for an infra cluster: {fix}"))
            })?;
            Subject::Infra(infra.into())
        }
        Some(hello::Subject::Guest(guest)) => {
            peer.check_guest(guest)?;
            Subject::Guest(
                inbound::name(guest)
                    .parse()
                    .map_err(|error| Status::invalid_argument(format!("{error}")))?,
            )
        }
        None => {
            return Err(Status::invalid_argument(
                "Hello must name an infra cluster or a guest",
            ));
        }
    };
    Ok((subject, hello))
}

struct Link {
    mailbox: Mailbox,
    stream: StreamId,
    acts: watch::Receiver<bool>,
    /// Present while the agent's view is incomplete.
    snapshot: Option<Snapshot>,
}

#[derive(Default)]
struct Snapshot {
    infra: InfraUpdate,
    nodes: BTreeMap<NodeName, Option<Node>>,
}

impl Link {
    async fn read(&mut self, mut inbound: Streaming<pb::LinkRequest>) -> Result<(), Status> {
        let mut patience = Instant::now() + PARTIAL_WAIT;
        loop {
            let next = if self.snapshot.is_some() {
                timeout_at(patience, inbound.message()).await
            } else {
                Ok(inbound.message().await)
            };
            let Ok(next) = next else {
                patience = Instant::now() + PARTIAL_WAIT;
                self.make_way().await?;
                continue;
            };
            let Some(request) = next? else { return Ok(()) };
            if self.snapshot.is_none() || !matches!(request.message, Some(Message::Partial(_))) {
                patience = Instant::now() + PARTIAL_WAIT;
            }
            // A kind of message from a later release is passed over.
            if let Some(message) = request.message {
                self.take(message).await?;
            }
        }
    }

    async fn make_way(&self) -> Result<(), Status> {
        self.while_acting(|leader, stream| {
            let waited = leader
                .agents
                .acting(stream)
                .is_some_and(|replica| replica.partial.as_ref().is_some_and(|why| !why.is_empty()));
            if waited && leader.agents.has_standby(&stream.subject) {
                leader.disconnect(
                    stream,
                    Status::unavailable("its view stays incomplete, so a standby takes over"),
                );
            }
        })
        .await
    }

    async fn take(&mut self, message: Message) -> Result<(), Status> {
        match (message, &self.stream.subject) {
            (Message::Hello(_), _) => Err(Status::invalid_argument("Hello comes only once")),
            _ if !*self.acts.borrow() => Ok(()),
            (Message::Partial(partial), _) => {
                self.snapshot = Some(Snapshot::default());
                self.set_partial(
                    Some(inbound::message(&partial.reason)),
                    self.stream.subject.lost(),
                )
                .await
            }
            (Message::Infra(mut update), Subject::Infra(infra)) => {
                if let Some(cluster) = update.cluster.take().map(inbound::cluster) {
                    update.cluster = Some(cluster.clone());
                    self.while_acting(move |leader, stream| {
                        leader
                            .agents
                            .acting(stream)
                            .into_iter()
                            .for_each(|replica| replica.cluster = Some(cluster.clone()))
                    })
                    .await?;
                }
                let update = inbound::infra_update(infra, update);
                let Some(Snapshot { infra: all, .. }) = &mut self.snapshot else {
                    return self.apply(Input::InfraUpdate(infra.clone(), update)).await;
                };
                all.limits = update.limits.or(all.limits);
                all.hosts.extend(update.hosts);
                all.vms.extend(update.vms);
                within(
                    all.hosts.len() + all.vms.len(),
                    ITEMS_PER_INFRA,
                    "an infra cluster",
                    "hosts and VMs",
                )
            }
            (Message::Guest(update), Subject::Guest(guest)) => {
                let fits = |nodes| within(nodes, NODES_PER_GUEST, "a guest", "nodes");
                // Entries may repeat a name, and each costs the leader time all the same.
                fits(update.nodes.len().max(update.removed_nodes.len()))?;
                let (update, guest) = (inbound::guest_update(&update), guest.clone());
                if let Some(snapshot) = &mut self.snapshot {
                    snapshot.nodes.extend(update);
                    return fits(snapshot.nodes.len());
                }
                self.while_acting(move |leader, stream| {
                    leader.apply(Input::GuestUpdate(guest.clone(), update));
                    if let Err(refusal) = fits(leader.core.node_count(&guest)) {
                        leader.disconnect(stream, refusal);
                    }
                })
                .await
            }
            (Message::Synced(_), subject) => {
                let snapshot = self
                    .snapshot
                    .take()
                    .ok_or_else(|| Status::invalid_argument("Synced must follow Partial"))?;
                let input = match subject.clone() {
                    Subject::Infra(infra) => Input::InfraSnapshot(infra, snapshot.infra),
                    Subject::Guest(guest) => {
                        Input::GuestSnapshot(guest, snapshot.nodes.into_iter().collect())
                    }
                };
                self.set_partial(None, input).await
            }
            (Message::Report(report), subject) => {
                let target = match subject {
                    Subject::Infra(infra) => match report.key.split_once('/') {
                        Some((namespace, name)) => {
                            Target::Vm(inbound::vm_id(infra, namespace, name))
                        }
                        None => Target::Host(HostId {
                            infra: infra.clone(),
                            name: inbound::name(&report.key).into(),
                        }),
                    },
                    Subject::Guest(guest) => {
                        Target::Node(guest.clone(), inbound::name(&report.key).into())
                    }
                };
                if let (Target::Host(host), Some(survey)) = (&target, &report.survey) {
                    let survey = inbound::survey(&host.infra, survey);
                    self.apply(Input::Survey(host.clone(), report.generation, survey))
                        .await?;
                }
                self.apply(Input::Report(
                    target,
                    report.generation,
                    inbound::report(&report),
                ))
                .await
            }
            (Message::Answer(answer), _) => {
                self.while_acting(|leader, stream| leader.agents.answer(&stream.subject, answer))
                    .await
            }
            (Message::Infra(_), subject) => Err(Status::permission_denied(format!(
                "the agent of guest {subject} may not speak of an infra cluster"
            ))),
            (Message::Guest(_), subject) => Err(Status::permission_denied(format!(
                "the actuator of infra cluster {subject} may not speak of a guest"
            ))),
        }
    }

    async fn set_partial(&self, partial: Option<String>, input: Input) -> Result<(), Status> {
        self.while_acting(move |leader, stream| {
            if let Some(replica) = leader.agents.acting(stream) {
                replica.partial = partial;
            }
            leader.apply(input);
        })
        .await
    }

    async fn apply(&self, input: Input) -> Result<(), Status> {
        self.while_acting(|leader, _| leader.apply(input)).await
    }

    /// Runs `job` only if this stream's replica acts. That is checked again in the leader's task,
    /// since the stream can be disconnected while the job is queued.
    async fn while_acting(
        &self,
        job: impl FnOnce(&mut Leader, &StreamId) + Send + 'static,
    ) -> Result<(), Status> {
        if !*self.acts.borrow() {
            return Ok(());
        }
        let stream = self.stream.clone();
        let job = move |leader: &mut Leader| {
            if leader.agents.acts(&stream) {
                job(leader, &stream);
            }
        };
        match self.stream.subject {
            Subject::Infra(_) => self.mailbox.send(job).await,
            // One job at a time, so that no guest can fill the queue ahead of the others.
            Subject::Guest(_) => self.mailbox.ask(job).await,
        }
    }
}

fn within(count: usize, limit: usize, whole: &str, parts: &str) -> Result<(), Status> {
    if count > limit {
        return Err(Status::resource_exhausted(format!(
            "{whole} may have {limit} {parts} at most"
        )));
    }
    Ok(())
}
