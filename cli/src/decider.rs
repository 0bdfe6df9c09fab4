//! Calls to the decider: which one, with what certificate, for how long, and what a failure means.

use std::time::Duration;

use decant_proto::v1::decider_service_client::DeciderServiceClient;
use decant_runtime::{
    backoff::Backoff,
    connect::{self, Address, Connection, Kind},
    link,
    pki::Certificate,
    tls::Security,
};
use tokio::{sync::Mutex, time::Instant};
use tonic::{Code, Response, Status, transport::Channel};

use crate::{
    args::Global,
    failure::{Failure, Result, note},
    tunnel::Tunnel,
};

pub type Api = DeciderServiceClient<Channel>;

/// A plan waits for the agents' answers.
const CALL_TIMEOUT: Duration = Duration::from_secs(30);
/// Outlasts a change of leader, which takes 12 s at most with the default lease.
pub const FAILOVER: Duration = Duration::from_secs(15);
pub const RETRY: Backoff = Backoff::new(Duration::from_millis(100), Duration::from_secs(2));
/// A page of 500 evacuations with their histories can exceed tonic's default of 4 MiB.
const ANSWER_LIMIT: usize = 64 * 1024 * 1024;

pub struct Decider {
    addresses: Vec<Address>,
    /// For when nothing answers at `addresses`, of which there may be none.
    tunnel: Option<Tunnel>,
    security: Security,
    connection: Mutex<Option<Connection>>,
}

/// A failed attempt to connect.
struct Missed {
    failure: Failure,
    /// A change of leader, or of pods, would look like this.
    may_pass: bool,
}

impl Decider {
    pub fn new(global: &Global) -> Result<Self> {
        let addresses = global.addresses()?;
        let mut transport = global.transport.clone();
        if transport.tls_dir.is_none() && !transport.plaintext {
            transport.tls_dir = global.remembered_tls_dir();
        }
        let is_given = transport.tls_dir.is_some();
        if addresses.is_empty() && !is_given {
            let fix =
                "no decider is known; run `decant enrol operator/NAME` once, or pass --decider";
            return Err(Failure::Usage(fix.into()));
        }
        let usage = |error: anyhow::Error| Failure::Usage(error.to_string());
        let security = transport
            .security()
            .map_err(|error| if is_given { error.into() } else { usage(error) })?;
        if !addresses.is_empty() {
            connect::check(&addresses, &security).map_err(usage)?;
        }
        let mut tunnel = None;
        if is_given && global.lacks_address()? {
            tunnel = Some(Tunnel::new(global.cluster()?, global.decider_namespace()?));
        }
        Ok(Self {
            addresses,
            tunnel,
            security,
            connection: Mutex::default(),
        })
    }

    pub fn certificate(&self) -> Option<Certificate> {
        self.security.certificate()
    }

    /// Makes a call that changes nothing, and repeats it through a change of leader.
    pub async fn ask<Q: Clone, A>(
        &self,
        request: Q,
        call: impl AsyncFn(Api, Q) -> Result<Response<A>, Status>,
    ) -> Result<A> {
        self.connection().await?;
        let (started, mut backoff) = (Instant::now(), RETRY);
        loop {
            match self.once(request.clone(), &call).await {
                Err(Failure::Unreachable(_)) if started.elapsed() < FAILOVER => {
                    backoff.wait().await
                }
                result => return result,
            }
        }
    }

    /// Makes a call that changes something. It is never repeated: a second force skips the drain.
    pub async fn order<Q, A>(
        &self,
        request: Q,
        call: impl AsyncFn(Api, Q) -> Result<Response<A>, Status>,
    ) -> Result<A> {
        self.connection().await?;
        self.once(request, call)
            .await
            .map_err(|failure| match failure {
                Failure::Unreachable(why) => Failure::Unreachable(format!(
                    "{why}; the order may have been stored, so look before you repeat it"
                )),
                other => other,
            })
    }

    pub async fn once<Q, A>(
        &self,
        request: Q,
        call: impl AsyncFn(Api, Q) -> Result<Response<A>, Status>,
    ) -> Result<A> {
        let api =
            Api::new(self.connection().await?.channel).max_decoding_message_size(ANSWER_LIMIT);
        let late = |_| Status::deadline_exceeded(format!("no answer in {CALL_TIMEOUT:?}"));
        match tokio::time::timeout(CALL_TIMEOUT, call(api, request))
            .await
            .map_err(late)
            .flatten()
        {
            Ok(response) => Ok(response.into_inner()),
            Err(status) => Err(self.failed(&status).await),
        }
    }

    /// Says what a failed call means, and lets go of a connection that may be at fault.
    pub async fn failed(&self, status: &Status) -> Failure {
        let message = connect::describe(status);
        let is_transport = std::error::Error::source(status).is_some();
        match status.code() {
            Code::NotFound | Code::InvalidArgument => Failure::Name(message),
            Code::Unimplemented => Failure::Error(format!(
                "the decider lacks this call ({message}); use a `decant` of its version"
            )),
            code if is_transport
                || matches!(
                    code,
                    Code::Unavailable | Code::Aborted | Code::Cancelled | Code::DeadlineExceeded
                ) =>
            {
                let address = self
                    .connection
                    .lock()
                    .await
                    .take()
                    .map(|c| format!(" at {}", c.address));
                Failure::Unreachable(format!(
                    "the decider{} is unavailable: {message}",
                    address.unwrap_or_default()
                ))
            }
            _ => Failure::Error(message),
        }
    }

    async fn connection(&self) -> Result<Connection> {
        let mut current = self.connection.lock().await;
        if let Some(connection) = current.as_ref().filter(|c| !c.closed.is_cancelled()) {
            return Ok(connection.clone());
        }
        let connection = self.open().await?;
        if let Err(error) = self.renew(&connection).await {
            note(&format!(
                "cannot renew your certificate: {error:#}; enrol again before it expires"
            ));
        }
        Ok(current.insert(connection).clone())
    }

    /// Waits for pods that are starting, and through a change of leader.
    async fn open(&self) -> Result<Connection> {
        let mut backoff = RETRY;
        let mut deadline = Instant::now() + FAILOVER;
        let mut has_waited = false;
        loop {
            let missed = match self.attempt().await {
                Ok(connection) => return Ok(connection),
                Err(missed) => missed,
            };
            if let (Some(tunnel), Failure::Unreachable(_)) = (&self.tunnel, &missed.failure)
                && tunnel.is_starting().await
            {
                if !std::mem::replace(&mut has_waited, true) {
                    note("waiting for the decider's pods to start");
                }
                deadline = Instant::now() + FAILOVER;
            } else if !missed.may_pass || Instant::now() > deadline {
                return Err(missed.failure);
            }
            backoff.wait().await;
        }
    }

    async fn attempt(&self) -> Result<Connection, Missed> {
        let missed = |error: connect::Error, may_pass: bool| match error.kind {
            Kind::Certificate => Missed {
                failure: Failure::Distrusted(error.to_string()),
                may_pass: false,
            },
            Kind::NoAnswer | Kind::Unavailable => Missed {
                failure: Failure::Unreachable(error.to_string()),
                may_pass: may_pass || error.kind == Kind::Unavailable,
            },
        };
        match (
            connect::open_any(&self.addresses, &self.security).await,
            &self.tunnel,
        ) {
            (Err(error), Some(tunnel)) if error.kind == Kind::NoAnswer => {
                let routes = tunnel.routes().await.map_err(|failure| Missed {
                    failure,
                    may_pass: false,
                })?;
                let opened = connect::open_any(&routes, &self.security).await;
                opened.map_err(|error| missed(error, true))
            }
            (opened, _) => opened.map_err(|error| missed(error, false)),
        }
    }

    async fn renew(&self, connection: &Connection) -> anyhow::Result<()> {
        if let Security::Tls(credentials) = &self.security
            && let Some(dir) = credentials.dir()
            && let Some(bundle) = link::renew(connection.channel.clone(), credentials).await?
        {
            bundle.write_dir(&dir)?;
        }
        Ok(())
    }
}
