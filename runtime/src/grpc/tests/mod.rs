//! The server, the client and the link together, over real TLS on loopback.

mod links;
mod server;

use std::time::Duration;

use decant_proto::v1::{
    Command, LinkRequest, LinkResponse, RenewRequest, RenewResponse, Welcome,
    agent_service_client::AgentServiceClient,
    agent_service_server::{AgentService, AgentServiceServer},
    link_response::Message as Down,
};
use jiff::Timestamp;
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Request, Response, Streaming};

use super::*;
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
        stream.send(epoch, Down::Welcome(Welcome::default())).await;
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
