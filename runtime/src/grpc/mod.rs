//! The gRPC server of each service, with reflection and health.
//!
//! One tower layer checks every call against the caller's [`Rule`]s and every message against the
//! limits. Handlers get the caller from [`Peer::of`], to check whom a message may speak for.
//!
//! Connections are served here rather than by tonic, so that one can be ended when its certificate
//! expires or is revoked, or when this replica stops leading.

mod entries;
mod forward;
mod guard;
mod limits;
mod peer;
#[cfg(test)]
mod tests;

use std::{sync::Arc, time::Duration};

use hyper_util::{
    rt::{TokioExecutor, TokioIo, TokioTimer},
    service::TowerToHyperService,
};
use prometheus_client::metrics::{counter::Counter, family::Family};
use tokio::{
    net::{TcpListener, TcpStream},
    sync::{OwnedSemaphorePermit, Semaphore, watch},
};
use tokio_rustls::TlsAcceptor;
use tonic::{Status, service::Routes};
use tower::Layer;

pub use self::peer::Peer;
use self::{
    guard::{Ending, GuardLayer},
    limits::Accounts,
};
use crate::{
    Process,
    backoff::Backoff,
    identity::Role,
    lease::{State, Term},
    pki::{self, Certificate},
    revocation::Revoked,
    text,
    tls::{Io, Security},
};

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
/// Connections that have not finished their handshake. Anyone can open one, and each holds memory.
const MAX_UNIDENTIFIED: usize = 8192;
/// Finds a dead agent, so that its standby can act.
const PING_INTERVAL: Duration = Duration::from_secs(8);
const PING_TIMEOUT: Duration = Duration::from_secs(8);
/// Agents of single guests may number thousands, and pings are all that an idle decider does.
const GUEST_PING_INTERVAL: Duration = Duration::from_secs(60);
/// How long a connection that is being ended gets to hear why.
const FAREWELL: Duration = Duration::from_secs(1);

/// A method (`/decant.v1.AgentService/Link`) or a whole service (`/decant.v1.AgentService/`), and
/// who may call it. The first rule that matches decides; a method without one is refused.
pub type Rule = (&'static str, &'static [Role]);

/// Those who may look.
pub const READERS: &[Role] = &[Role::Operator, Role::Viewer];

pub struct Server {
    routes: Routes,
    rules: &'static [Rule],
    security: Security,
    revoked: watch::Receiver<Revoked>,
    leadership: Option<watch::Receiver<State>>,
    accounts: Accounts,
    refusals: Family<[(&'static str, String); 1], Counter>,
}

impl Server {
    /// `routes` is, for example, `Routes::new(FooServer::new(foo))`.
    pub fn new(routes: Routes, rules: &'static [Rule], security: Security) -> Self {
        Self {
            routes,
            rules,
            security,
            revoked: watch::channel(Revoked::default()).1,
            leadership: None,
            accounts: Accounts::default(),
            refusals: Family::default(),
        }
    }

    /// Refuses revoked certificates, and ends their open calls.
    pub fn revoking(self, revoked: watch::Receiver<Revoked>) -> Self {
        Self { revoked, ..self }
    }

    /// Serves only while this replica leads, and passes connections on to the leader otherwise.
    pub fn when_leading(self, leadership: watch::Receiver<State>) -> Self {
        Self {
            leadership: Some(leadership),
            ..self
        }
    }

    /// Serves in the background until shutdown, which ends open calls with `UNAVAILABLE`.
    pub async fn start(mut self, listener: TcpListener, process: &Process) -> anyhow::Result<()> {
        let (reporter, health) = tonic_health::server::health_reporter();
        let mut services = vec!["grpc.health.v1.Health"];
        services.extend(
            self.rules
                .iter()
                .filter_map(|(path, _)| path.split('/').nth(1)),
        );
        services.sort_unstable();
        services.dedup();
        for service in &services {
            reporter
                .set_service_status(service, tonic_health::ServingStatus::Serving)
                .await;
        }
        let reflection = || {
            let builder = tonic_reflection::server::Builder::configure()
                .register_encoded_file_descriptor_set(decant_proto::DESCRIPTOR)
                .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET);
            services.iter().fold(builder, |builder, service| {
                builder.with_service_name(*service)
            })
        };
        self.routes = std::mem::take(&mut self.routes)
            .add_service(health)
            .add_service(reflection().build_v1()?)
            .add_service(reflection().build_v1alpha()?)
            .prepare();
        let help = "Calls refused or ended for their identity or for a limit";
        process
            .metrics
            .register("grpc_refusals", help, self.refusals.clone());
        if let Security::Tls(credentials) = &self.security {
            crate::tls::export_expiry(credentials, &process.metrics);
        }
        process.spawn(Arc::new(self).accept(listener, process.clone()));
        Ok(())
    }

    async fn accept(self: Arc<Self>, listener: TcpListener, process: Process) {
        let unidentified = Arc::new(Semaphore::new(MAX_UNIDENTIFIED));
        let mut backoff = Backoff::default();
        while let Some(accepted) = process
            .shutdown
            .run_until_cancelled(listener.accept())
            .await
        {
            match accepted {
                Ok((tcp, _)) => {
                    backoff.reset();
                    if let Ok(permit) = unidentified.clone().try_acquire_owned() {
                        process.spawn(self.clone().connection(tcp, permit, process.clone()));
                    }
                }
                Err(error) => {
                    tracing::warn!(%error, "cannot accept a connection");
                    backoff.wait().await;
                }
            }
        }
    }

    async fn connection(
        self: Arc<Self>,
        mut tcp: TcpStream,
        permit: OwnedSemaphorePermit,
        process: Process,
    ) {
        let _ = tcp.set_nodelay(true);
        let arrive = async {
            let duty = match self.leadership.clone() {
                Some(leadership) => forward::route(&mut tcp, leadership, &self.security).await?,
                None => Duty::Always,
            };
            let from = tcp.peer_addr().ok()?;
            match tokio::time::timeout(HANDSHAKE_TIMEOUT, self.handshake(tcp))
                .await
                .ok()?
            {
                Ok((io, peer)) => Some((io, peer, duty)),
                Err(error) => {
                    // The client is told by TLS; anyone may knock, so this must not fill the log.
                    tracing::debug!(%from, error = text::chain(error.as_ref()), "handshake failed");
                    self.count("Handshake");
                    None
                }
            }
        };
        if let Some(Some((io, peer, duty))) = process.shutdown.run_until_cancelled(arrive).await {
            drop(permit);
            self.serve(io, peer, duty, &process).await;
        }
    }

    async fn handshake(&self, tcp: TcpStream) -> anyhow::Result<(Box<dyn Io>, Peer)> {
        let Security::Tls(credentials) = &self.security else {
            return Ok((Box::new(tcp), Peer::Plaintext));
        };
        let tls = TlsAcceptor::from(credentials.current().server.clone())
            .accept(tcp)
            .await?;
        let leaf = tls.get_ref().1.peer_certificates().and_then(<[_]>::first);
        let peer = match Certificate::parse(leaf.map_or(&[], AsRef::as_ref)) {
            Ok(certificate) => Peer::Certified(certificate.into()),
            Err(error) => Peer::Unknown(error.to_string().into()),
        };
        Ok((Box::new(tls), peer))
    }

    async fn serve(self: Arc<Self>, io: Box<dyn Io>, peer: Peer, duty: Duty, process: &Process) {
        let account = self.accounts.of(&peer);
        let permit = account.connection();
        let ending = Ending::default();
        let reason = async {
            if let Err(refusal) = &permit {
                return refusal.clone();
            }
            tokio::select! {
                biased;
                status = self.distrusted(&peer) => status,
                () = process.shutdown.cancelled() => Status::unavailable("the server is shutting down"),
                status = duty.over() => status,
            }
        };
        // Twice the limit, so that a call too many is told so instead of queueing in its client.
        let streams = account.limits.calls * 2;
        let layer = GuardLayer {
            server: self.clone(),
            peer: peer.clone(),
            account: account.clone(),
            ending: ending.clone(),
        };
        let ping_interval = match peer.identity().map(|identity| identity.role()) {
            Some(Role::Guest) => GUEST_PING_INTERVAL,
            _ => PING_INTERVAL,
        };
        let connection = hyper::server::conn::http2::Builder::new(TokioExecutor::new())
            .timer(TokioTimer::new())
            .keep_alive_interval(ping_interval)
            .keep_alive_timeout(PING_TIMEOUT)
            .max_concurrent_streams(streams)
            .max_pending_accept_reset_streams(streams as usize)
            .serve_connection(
                TokioIo::new(io),
                TowerToHyperService::new(layer.layer(self.routes.clone())),
            );
        let mut connection = std::pin::pin!(connection);
        tokio::select! {
            // The reason first: a revoked caller must not get a single call in.
            biased;
            status = reason => ending.end(status),
            _ = &mut connection => return ending.end(Status::cancelled("the connection has ended")),
        }
        // A caller that was refused on arrival has yet to make the call that will tell it why.
        if ending.was_heard() {
            connection.as_mut().graceful_shutdown();
        }
        let _ = tokio::time::timeout(FAREWELL, connection).await;
    }

    /// Waits until the peer's certificate is no longer good.
    async fn distrusted(&self, peer: &Peer) -> Status {
        let certificate = match peer {
            Peer::Plaintext => return std::future::pending().await,
            Peer::Unknown(why) => return Status::unauthenticated(&**why),
            Peer::Certified(certificate) => certificate,
        };
        let mut revoked = self.revoked.clone();
        let revoked = async {
            revoked
                .wait_for(|list| list.refuses(certificate))
                .await
                .map(drop)
        };
        tokio::select! {
            Ok(()) = revoked => {
                Status::permission_denied(format!("this certificate of {peer} has been revoked"))
            }
            () = pki::sleep_until(certificate.not_after) => {
                Status::unauthenticated(format!("this certificate of {peer} has expired"))
            }
        }
    }

    fn count(&self, cause: &str) {
        self.refusals
            .get_or_create(&[("cause", cause.to_owned())])
            .inc();
    }
}

/// For how long this replica answers a connection.
enum Duty {
    Always,
    Term(Term),
    /// Only to say why it cannot.
    Refuse(String),
}

impl Duty {
    async fn over(self) -> Status {
        match self {
            Self::Always => std::future::pending().await,
            Self::Term(term) => {
                term.lost().await;
                Status::unavailable("this replica no longer leads")
            }
            Self::Refuse(why) => Status::unavailable(why),
        }
    }
}
