//! Plays the decider for actuators, over real gRPC, so that a test can give exactly the
//! commands that it means to and see every message. An infra cluster's name serves as a guest's.

use std::{collections::BTreeMap, net::SocketAddr, path::Path, time::Duration};

use anyhow::{Context, Result, ensure};
use decant_proto::{
    timestamp,
    v1::{
        agent_service_server::{AgentService, AgentServiceServer},
        link_request::Message as Up,
        link_response::Message as Down,
        *,
    },
};
use futures::{
    StreamExt,
    channel::mpsc::{UnboundedSender, unbounded},
    stream::BoxStream,
};
use jiff::{SignedDuration, Timestamp};
use tokio::{net::TcpListener, sync::watch, time::timeout};
use tokio_util::task::AbortOnDropHandle;
use tonic::{Request, Response, Status, Streaming, transport::server::TcpIncoming};

use super::{INFRA, Launch, Program, chart::Shipped, install::sign_in};
use crate::{kubevirt::Pool, patience};

/// An agent that read its own clock would take every deadline for long past.
const SKEW: SignedDuration = SignedDuration::from_hours(-24);

/// What one agent has said.
#[derive(Clone, Debug, Default)]
pub struct Received {
    /// How many streams it has opened, and how many of those are open.
    pub links: usize,
    pub open: usize,
    pub synced: bool,
    pub partial: String,
    pub nodes: BTreeMap<String, Node>,
    pub hosts: BTreeMap<String, Host>,
    pub updates: usize,
    pub reports: Vec<Report>,
    answers: Vec<Answer>,
    commands: BTreeMap<String, Command>,
    down: Option<UnboundedSender<Down>>,
}

#[derive(Clone, Default)]
struct Guests(watch::Sender<BTreeMap<String, Received>>);

pub struct FakeDecider {
    pub addr: SocketAddr,
    guests: Guests,
    _server: AbortOnDropHandle<Result<(), tonic::transport::Error>>,
}

impl FakeDecider {
    /// The trace, and the span in it, that every command belongs to.
    pub const TRACE: &str = "0af7651916cd43dd8448eb211c80319c";
    pub const SPAN: &str = "b7ad6b7169203331";

    pub const INSTALLATION: &str = "fake";

    pub async fn start() -> Result<Self> {
        let (listener, guests) = (TcpListener::bind("127.0.0.1:0").await?, Guests::default());
        let addr = listener.local_addr()?;
        let server = tonic::transport::Server::builder()
            .add_service(tonic_health::server::health_reporter().1)
            .add_service(AgentServiceServer::new(guests.clone()))
            .serve_with_incoming(TcpIncoming::from(listener).with_nodelay(Some(true)));
        Ok(Self {
            addr,
            guests,
            _server: AbortOnDropHandle::new(tokio::spawn(server)),
        })
    }

    /// A guest actuator that dials this fake. It still needs `--guest` or `--discover`.
    pub fn actuator(&self, kubeconfig: &Path) -> Result<Launch> {
        Ok(
            Launch::new(Program::GuestActuator, &["--plaintext".into()])?
                .flag("--decider", self.addr.to_string())
                .flag("--kubeconfig", kubeconfig),
        )
    }

    /// An infra actuator of `pool` that dials a fake at `via`, with the rights that its chart grants
    /// under `values`. Its ServiceAccount is in the pool's namespace.
    pub async fn infra_actuator(pool: &Pool, values: &str, via: SocketAddr) -> Result<Launch> {
        let (program, namespace) = (Program::InfraActuator, &pool.namespace);
        let shipped = Shipped::with_values("decant-infra", program, namespace, values).await?;
        Ok(Launch::new(program, &["--plaintext".into()])?
            .flag("--decider", via.to_string())
            .flag("--infra", INFRA)
            .flag("--watch-namespace", namespace)
            .flag(
                "--kubeconfig",
                sign_in(&shipped, &pool.infra, namespace).await?,
            ))
    }

    /// A drain window that begins now.
    pub fn window(length: Duration, force: bool) -> DrainWindow {
        let now = Timestamp::now() + SKEW;
        DrainWindow {
            start_time: Some(timestamp(now)),
            deadline: Some(timestamp(now + length)),
            force,
        }
    }

    /// The guests that have ever said Hello.
    pub fn guests(&self) -> Vec<String> {
        self.guests.0.borrow().keys().cloned().collect()
    }

    pub fn received(&self, guest: &str) -> Received {
        self.guests
            .0
            .borrow()
            .get(guest)
            .cloned()
            .unwrap_or_default()
    }

    pub async fn until(&self, guest: &str, check: impl Fn(&Received) -> bool) -> Result<Received> {
        let mut all = self.guests.0.subscribe();
        let passed = all.wait_for(|all| all.get(guest).is_some_and(&check));
        let passed = timeout(patience(), passed).await.is_ok();
        ensure!(
            passed,
            "gave up waiting for {guest}: {:#?}",
            self.received(guest)
        );
        Ok(self.received(guest))
    }

    /// Gives a command for a node, or withdraws it. It is sent again after each snapshot.
    pub fn command(&self, guest: &str, node: &str, command: Option<NodeCommand>) {
        self.send(guest, node, command.map(command::Action::Node));
    }

    /// The same for a host.
    pub fn command_host(&self, host: &str, command: Option<HostCommand>) {
        self.send(INFRA, host, command.map(command::Action::Host));
    }

    fn send(&self, guest: &str, node: &str, action: Option<command::Action>) {
        self.guests.change(guest, |received| {
            let command = Command {
                key: node.into(),
                generation: received
                    .commands
                    .get(node)
                    .map_or(1, |last| last.generation + 1),
                evacuation: "evacuation".into(),
                traceparent: format!("00-{}-{}-01", Self::TRACE, Self::SPAN),
                action,
            };
            received.send(Down::Command(command.clone()));
            received.commands.insert(node.into(), command);
        });
    }

    /// Waits until the latest report on a node's current command passes `check`.
    pub async fn report(
        &self,
        guest: &str,
        node: &str,
        check: impl Fn(&Report) -> bool,
    ) -> Result<Report> {
        let found = std::sync::OnceLock::new();
        self.until(guest, |received| {
            let generation = received
                .commands
                .get(node)
                .map(|command| command.generation);
            let latest = received.reports.iter().rfind(|report| report.key == node);
            let passing = latest.filter(|r| Some(r.generation) == generation && check(r));
            passing.map(|r| found.get_or_init(|| r.clone())).is_some()
        })
        .await?;
        found.into_inner().context("no report")
    }

    /// Asks what a drain of a node would meet. The agent has then seen every earlier command.
    pub async fn ask(&self, guest: &str, node: &str) -> Result<answer::Result> {
        self.question(guest, question::Subject::Drain(node.into()), &[])
            .await
    }

    /// The same for a host, while the hosts `leaving` are drained too.
    pub async fn ask_host(&self, host: &str, leaving: &[String]) -> Result<answer::Result> {
        self.question(INFRA, question::Subject::Survey(host.into()), leaving)
            .await
    }

    async fn question(
        &self,
        guest: &str,
        subject: question::Subject,
        leaving: &[String],
    ) -> Result<answer::Result> {
        let id = fastrand::u64(..);
        let question = Down::Question(Question {
            id,
            subject: Some(subject),
            leaving: leaving.to_vec(),
            ..Question::default()
        });
        self.guests
            .change(guest, |received| received.send(question));
        let find = |got: &Received| got.answers.iter().find(|a| a.id == id)?.result.clone();
        find(&self.until(guest, |got| find(got).is_some()).await?).context("no answer")
    }
}

impl Guests {
    fn change(&self, guest: &str, change: impl FnOnce(&mut Received)) {
        self.0
            .send_modify(|all| change(all.entry(guest.into()).or_default()));
    }
}

impl Received {
    fn send(&self, message: Down) {
        self.down
            .iter()
            .for_each(|down| drop(down.unbounded_send(message.clone())));
    }

    fn on_message(&mut self, message: Up) {
        match message {
            Up::Partial(Partial { reason }) => {
                self.synced = false;
                self.partial = reason;
                self.nodes.clear();
                self.hosts.clear();
            }
            Up::Guest(update) => {
                self.updates += 1;
                self.nodes
                    .retain(|name, _| !update.removed_nodes.contains(name));
                self.nodes.extend(
                    update
                        .nodes
                        .into_iter()
                        .map(|node| (node.name.clone(), node)),
                );
            }
            Up::Synced(_) => {
                self.synced = true;
                self.commands
                    .values()
                    .for_each(|c| self.send(Down::Command(c.clone())));
            }
            Up::Report(report) => self.reports.push(report),
            Up::Answer(answer) => self.answers.push(answer),
            Up::Infra(update) => {
                self.hosts
                    .retain(|name, _| !update.removed_hosts.contains(name));
                self.hosts.extend(
                    update
                        .hosts
                        .into_iter()
                        .map(|host| (host.name.clone(), host)),
                );
            }
            Up::Hello(_) => panic!("an agent sent a second {message:?}"),
        }
    }
}

#[tonic::async_trait]
impl AgentService for Guests {
    type LinkStream = BoxStream<'static, Result<LinkResponse, Status>>;

    async fn link(
        &self,
        request: Request<Streaming<LinkRequest>>,
    ) -> Result<Response<Self::LinkStream>, Status> {
        let mut up = request.into_inner();
        let Some(Up::Hello(Hello {
            subject: Some(hello::Subject::Guest(guest) | hello::Subject::Infra(guest)),
            ..
        })) = up.message().await?.and_then(|request| request.message)
        else {
            return Err(Status::invalid_argument("expected a Hello"));
        };
        let (down, responses) = unbounded();
        self.change(&guest, |received| {
            received.links += 1;
            received.open += 1;
            received.synced = false;
            received.down = Some(down);
            received.send(Down::Welcome(Welcome {
                installation: FakeDecider::INSTALLATION.into(),
            }));
        });
        let guests = self.clone();
        tokio::spawn(async move {
            while let Ok(Some(LinkRequest {
                message: Some(message),
            })) = up.message().await
            {
                guests.change(&guest, |received| received.on_message(message));
            }
            guests.change(&guest, |received| received.open -= 1);
        });
        let responses = responses.map(|message| {
            let now = Some(timestamp(Timestamp::now() + SKEW));
            Ok(LinkResponse {
                epoch: 1,
                now,
                message: Some(message),
            })
        });
        Ok(Response::new(responses.boxed()))
    }

    async fn renew(&self, _: Request<RenewRequest>) -> Result<Response<RenewResponse>, Status> {
        Err(Status::unimplemented("the fake speaks plaintext"))
    }
}
