//! The server, the client and the link together, over real TLS on loopback.

use std::time::Duration;

use decant_proto::v1::{
    Command, LinkRequest, LinkResponse, RenewRequest, RenewResponse, Standby, Welcome,
    agent_service_client::AgentServiceClient,
    agent_service_server::{AgentService, AgentServiceServer},
    link_response::Message as Down,
};
use jiff::Timestamp;
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Code, Request, Response, Streaming};

use super::{limits::Limits, *};
use crate::{
    connect::{self, Address},
    link::{self, Dialer, Event, Link, Subject},
    pki::{Authority, Bundle},
    tls::Credentials,
};

const RULES: &[Rule] = &[("/decant.v1.AgentService/", &[Role::Guest, Role::Guests])];

/// The decider's end of one stream.
struct Stream {
    up: Streaming<LinkRequest>,
    down: mpsc::Sender<Result<LinkResponse, Status>>,
}

impl Stream {
    async fn send(&self, epoch: u64, message: Down) {
        let now = Some(decant_proto::timestamp(Timestamp::now()));
        let _ = self
            .down
            .send(Ok(LinkResponse {
                epoch,
                now,
                message: Some(message),
            }))
            .await;
    }

    async fn command(&self, epoch: u64, generation: u64) {
        self.send(
            epoch,
            Down::Command(Command {
                generation,
                ..Command::default()
            }),
        )
        .await;
    }
}

struct Scripted {
    streams: mpsc::UnboundedSender<Stream>,
    ca: Authority,
}

#[tonic::async_trait]
impl AgentService for Scripted {
    type LinkStream = ReceiverStream<Result<LinkResponse, Status>>;

    async fn link(
        &self,
        request: Request<Streaming<LinkRequest>>,
    ) -> Result<Response<Self::LinkStream>, Status> {
        let (down, responses) = mpsc::channel(8);
        self.streams
            .send(Stream {
                up: request.into_inner(),
                down,
            })
            .unwrap();
        Ok(Response::new(responses.into()))
    }

    async fn renew(
        &self,
        request: Request<RenewRequest>,
    ) -> Result<Response<RenewResponse>, Status> {
        let peer = Peer::of(&request)?;
        let csr = &request.get_ref().csr;
        let certificate = self.ca.sign(
            csr,
            peer.identity().unwrap(),
            pki::DEFAULT_LIFETIME,
            Timestamp::now(),
        );
        let certificate =
            certificate.map_err(|error| Status::invalid_argument(error.to_string()))?;
        Ok(Response::new(RenewResponse {
            certificate,
            ca: self.ca.trusted(),
        }))
    }
}

struct Rig {
    ca: Authority,
    address: Address,
    streams: mpsc::UnboundedReceiver<Stream>,
    revoked: watch::Sender<Revoked>,
    process: Process,
}

fn new_ca() -> Authority {
    Authority::generate(Timestamp::now()).unwrap()
}

/// A certificate for 90 days, of which `age` have passed.
fn bundle(ca: &Authority, identity: &str, age: Duration) -> Bundle {
    ca.issue(
        &identity.parse().unwrap(),
        &[],
        pki::DEFAULT_LIFETIME,
        Timestamp::now() - age,
    )
    .unwrap()
}

fn tls(bundle: Bundle) -> Security {
    Security::Tls(Credentials::from_bundle(bundle).unwrap())
}

async fn soon<T>(future: impl Future<Output = T>) -> T {
    tokio::time::timeout(Duration::from_secs(60), future)
        .await
        .expect("not within a minute")
}

impl Rig {
    async fn start() -> Self {
        let ca = new_ca();
        Self::serve(tls(bundle(&ca, "decider", Duration::ZERO)), ca, None).await
    }

    async fn serve(
        security: Security,
        ca: Authority,
        state: Option<watch::Receiver<State>>,
    ) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap().to_string().parse().unwrap();
        let (sender, streams) = mpsc::unbounded_channel();
        let routes = Routes::new(AgentServiceServer::new(Scripted {
            streams: sender,
            ca: ca.clone(),
        }));
        let (revoked, process) = (watch::Sender::default(), Process::default());
        let mut server = Server::new(routes, RULES, security).revoking(revoked.subscribe());
        server.leadership = state;
        server.start(listener, &process).await.unwrap();
        Self {
            ca,
            address,
            streams,
            revoked,
            process,
        }
    }

    fn security(&self, identity: &str) -> Security {
        tls(bundle(&self.ca, identity, Duration::ZERO))
    }

    async fn open(&self, security: &Security) -> Result<Caller, String> {
        let connection = connect::open(std::slice::from_ref(&self.address), security).await;
        connection
            .map(|c| Caller(AgentServiceClient::new(c.channel)))
            .map_err(|e| e.to_string())
    }

    async fn caller(&self, identity: &str) -> Caller {
        self.open(&self.security(identity)).await.unwrap()
    }

    async fn assert_refuses(&self, security: &Security, cause: &str) {
        let error = self.open(security).await.err().expect(cause);
        assert!(
            error.contains(cause) && error.contains(&self.address.to_string()),
            "{error}"
        );
    }

    fn dialer(&self, security: &Security) -> Dialer {
        let flags = link::Flags {
            decider: vec![self.address.clone()],
            tls_secret: None,
        };
        let unused = kube::Config::new(format!("http://{}", self.address).parse().unwrap());
        Dialer::start(
            &flags,
            security,
            &crate::k8s::client_from(unused).unwrap(),
            &self.process,
        )
        .unwrap()
    }

    async fn stream(&mut self) -> Stream {
        soon(self.streams.recv()).await.unwrap()
    }

    async fn welcome(&mut self, link: &mut Link, epoch: u64) -> Stream {
        let stream = self.stream().await;
        stream.send(epoch, Down::Welcome(Welcome {})).await;
        assert!(matches!(soon(link.next()).await, Event::Connected(_)));
        stream
    }
}

struct Caller(AgentServiceClient<tonic::transport::Channel>);

impl Caller {
    async fn idle_stream(&mut self) -> Result<Streaming<LinkResponse>, Status> {
        Ok(self.0.link(futures::stream::pending()).await?.into_inner())
    }
}

#[tokio::test]
async fn each_way_of_failing_to_connect_names_its_cause() {
    let rig = Rig::start().await;
    let foreign = bundle(&new_ca(), "guest/a/b", Duration::ZERO);
    rig.assert_refuses(&tls(foreign.clone()), "not from a CA in ca.crt")
        .await;
    rig.assert_refuses(
        &tls(Bundle {
            ca: rig.ca.trusted(),
            ..foreign
        }),
        "does not trust",
    )
    .await;
    let expired = bundle(&rig.ca, "guest/a/b", pki::DEFAULT_LIFETIME * 2);
    rig.assert_refuses(&tls(expired), "has expired").await;
    rig.assert_refuses(&Security::Plaintext, "use --tls-dir")
        .await;

    let guest = rig.security("guest/a/b");
    let impostor = Rig::serve(rig.security("guest/x/y"), new_ca(), None).await;
    impostor
        .assert_refuses(&guest, "is guest/x/y, not the decider")
        .await;
    let plain = Rig::serve(Security::Plaintext, new_ca(), None).await;
    plain.assert_refuses(&guest, "does not speak TLS").await;
}

#[tokio::test]
async fn a_method_is_refused_unless_a_rule_names_the_callers_role() {
    let rig = Rig::start().await;
    assert!(rig.caller("guest/a/b").await.idle_stream().await.is_ok());
    let refusal = rig
        .caller("viewer/v")
        .await
        .idle_stream()
        .await
        .unwrap_err();
    assert_eq!(
        refusal.message(),
        "viewer/v may not call /decant.v1.AgentService/Link"
    );

    let operator = connect::open(
        std::slice::from_ref(&rig.address),
        &rig.security("operator/o"),
    )
    .await;
    let mut unlisted = decant_proto::v1::decider_service_client::DeciderServiceClient::new(
        operator.unwrap().channel,
    );
    let refusal = unlisted
        .list_agents(Request::new(Default::default()))
        .await
        .unwrap_err();
    assert_eq!(refusal.code(), Code::PermissionDenied);
}

#[tokio::test]
async fn revoking_an_identity_ends_its_stream_at_both_ends_and_no_other() {
    let mut rig = Rig::start().await;
    let mut doomed = rig.caller("guest/a/b").await.idle_stream().await.unwrap();
    let mut ours = rig.stream().await;
    let mut spared = rig.caller("guest/a/c").await.idle_stream().await.unwrap();
    rig.revoked
        .send_modify(|list| list.revoke("guest/a/b".parse().unwrap()));

    assert!(
        soon(doomed.message())
            .await
            .unwrap_err()
            .message()
            .contains("revoked")
    );
    assert!(soon(ours.up.message()).await.is_err());
    rig.assert_refuses(&rig.security("guest/a/b"), "revoked")
        .await;
    rig.stream().await.command(1, 1).await;
    assert!(soon(spared.message()).await.unwrap().is_some());
}

#[tokio::test]
async fn a_stream_ends_when_its_certificate_expires() {
    let rig = Rig::start().await;
    let dying = bundle(
        &rig.ca,
        "guest/a/b",
        pki::DEFAULT_LIFETIME - Duration::from_secs(3),
    );
    let ended = async {
        let mut stream = rig
            .open(&tls(dying))
            .await?
            .idle_stream()
            .await
            .map_err(|s| s.to_string())?;
        stream.message().await.map_err(|status| status.to_string())
    };
    assert!(soon(ended).await.unwrap_err().contains("expired"));
}

#[tokio::test]
async fn a_guest_past_a_limit_is_told_which_and_another_guest_is_served() {
    let mut rig = Rig::start().await;
    let mut greedy = rig.caller("guest/a/b").await;
    let csr = "x".repeat(limits::MESSAGE_BYTES);
    let refusal = greedy.0.renew(RenewRequest { csr }).await.unwrap_err();
    assert!(
        refusal.message().contains("bytes is over the limit"),
        "{refusal}"
    );

    let reason = "x".repeat(limits::MESSAGE_BYTES / 2);
    let message = Some(link::Message::Partial(decant_proto::v1::Partial { reason }));
    let flood = futures::stream::repeat(LinkRequest { message });
    let mut answers = rig
        .caller("guest/a/flood")
        .await
        .0
        .link(flood)
        .await
        .unwrap()
        .into_inner();
    let mut ours = rig.stream().await;
    soon(async { while ours.up.message().await.is_ok() {} }).await;
    let refusal = soon(answers.message()).await.unwrap_err();
    assert_eq!(refusal.message(), "over the limit of 500 messages a second");

    let mut open = Vec::new();
    for _ in 0..Limits::GUEST.calls {
        open.push(greedy.idle_stream().await.unwrap());
    }
    let refusal = greedy.idle_stream().await.unwrap_err();
    assert_eq!(
        refusal.message(),
        "guest/a/b is at its limit of 16 open calls"
    );
    assert!(rig.caller("guest/a/c").await.idle_stream().await.is_ok());
}

#[tokio::test]
async fn new_files_are_used_without_a_restart_once_they_fit_together() {
    let (dir, old, new) = (tempfile::tempdir().unwrap(), new_ca(), new_ca());
    bundle(&old, "decider", Duration::ZERO)
        .write_dir(dir.path())
        .unwrap();
    let security = Security::Tls(Credentials::from_dir(dir.path()).unwrap());
    let rig = Rig::serve(security, old, None).await;
    let renewed = bundle(&new, "decider", Duration::ZERO);
    std::fs::write(dir.path().join("tls.key"), &renewed.key).unwrap();
    rig.caller("guest/a/b").await;

    renewed.write_dir(dir.path()).unwrap();
    assert!(
        rig.open(&tls(bundle(&new, "guest/a/b", Duration::ZERO)))
            .await
            .is_ok()
    );
    rig.assert_refuses(&rig.security("guest/a/b"), "not from a CA")
        .await;
}

#[tokio::test]
async fn a_follower_passes_a_caller_on_until_the_leader_changes() {
    let mut leader = Rig::start().await;
    let (state, following) = watch::channel(State::Following(Some(leader.address.clone())));
    let follower = Rig::serve(
        leader.security("decider"),
        leader.ca.clone(),
        Some(following),
    )
    .await;
    let mut stream = follower
        .caller("guest/a/b")
        .await
        .idle_stream()
        .await
        .unwrap();
    let _at_the_leader = leader.stream().await;

    state.send_replace(State::Vacant);
    assert!(soon(stream.message()).await.is_err());
    follower
        .assert_refuses(
            &leader.security("guest/a/b"),
            "no replica of the decider leads",
        )
        .await;
}

#[tokio::test]
async fn a_link_refuses_older_generations_and_epochs_and_drops_what_was_queued() {
    let mut rig = Rig::start().await;
    let mut link = rig
        .dialer(&rig.security("guest/a/b"))
        .link(Subject::Guest("a/b".into()));
    let stream = rig.welcome(&mut link, 5).await;
    for generation in [2, 1, 3] {
        stream.command(5, generation).await;
    }
    for expected in [2, 3] {
        assert!(matches!(soon(link.next()).await, Event::Command(c) if c.generation == expected));
    }

    stream.command(5, 4).await;
    stream.send(5, Down::Standby(Standby {})).await;
    soon(link.state().wait_for(|state| !state.acting))
        .await
        .unwrap();
    assert!(matches!(link.next().await, Event::Disconnected));

    drop(stream);
    let deposed = rig.stream().await;
    deposed.send(4, Down::Welcome(Welcome {})).await;
    soon(
        link.state()
            .wait_for(|state| state.message.contains("epoch 4")),
    )
    .await
    .unwrap();
    assert!(rig.process.readiness.report().1.contains("epoch 4"));
    let _current = rig.welcome(&mut link, 6).await;
    assert!(rig.process.readiness.report().0);
}

#[tokio::test]
async fn a_thousand_links_share_one_connection_and_end_when_dropped() {
    let mut rig = Rig::start().await;
    let dialer = rig.dialer(&rig.security("guests/*/*"));
    let links: Vec<_> = (0..1000)
        .map(|n| dialer.link(Subject::Guest(format!("a/{n}"))))
        .collect();
    let mut streams = Vec::new();
    for _ in &links {
        streams.push(rig.stream().await);
    }
    drop(links);
    for stream in streams {
        soon(stream.down.closed()).await;
    }
}

#[tokio::test]
async fn an_ageing_certificate_renews_itself_and_is_saved() {
    let rig = Rig::start().await;
    let dir = tempfile::tempdir().unwrap();
    let old = bundle(&rig.ca, "guest/a/b", pki::DEFAULT_LIFETIME.mul_f64(0.7));
    old.write_dir(dir.path()).unwrap();
    let _dialer = rig.dialer(&Security::Tls(Credentials::from_dir(dir.path()).unwrap()));
    let saved = || Bundle::read_dir(dir.path()).unwrap();
    soon(async {
        while saved() == old {
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
    })
    .await;
    assert!(saved().certificate().unwrap().not_after > old.certificate().unwrap().not_after);
    assert!(rig.open(&tls(saved())).await.is_ok());
}
