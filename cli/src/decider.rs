//! Calls to the decider: which one, with what certificate, for how long, and what a failure means.

use std::time::Duration;

use decant_proto::v1::decider_service_client::DeciderServiceClient;
use decant_runtime::{
    backoff::Backoff,
    connect::{self, Address, Connection},
    flags, link,
    pki::Certificate,
    tls::Security,
};
use tokio::{sync::Mutex, time::Instant};
use tonic::{Code, Response, Status, transport::Channel};

use crate::{
    args::Global,
    failure::{Failure, Result, note},
    remembered,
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
    security: Security,
    /// The command to add where an error suggests a port-forward.
    hint: String,
    connection: Mutex<Option<Connection>>,
}

impl Decider {
    pub fn new(global: &Global) -> Result<Self> {
        let addresses = global.addresses()?;
        if addresses.is_empty() {
            let fix =
                "no decider is known; run `decant enrol operator/NAME` once, or pass --decider";
            return Err(Failure::Usage(fix.into()));
        }
        let mut transport = global.transport.clone();
        if transport.tls_dir.is_none() && !transport.plaintext {
            transport.tls_dir = global.remembered_tls_dir();
        }
        let is_given = transport.tls_dir.is_some();
        let usage = |error: anyhow::Error| Failure::Usage(error.to_string());
        let security = transport
            .security()
            .map_err(|error| if is_given { error.into() } else { usage(error) })?;
        connect::check(&addresses, &security).map_err(usage)?;
        let hint = match global.decider.is_empty() && addresses == [Self::forwarded()?] {
            true => format!(
                " (`{}`)",
                remembered::port_forward(&global.decider_namespace()?)
            ),
            false => String::new(),
        };
        Ok(Self {
            addresses,
            security,
            hint,
            connection: Mutex::default(),
        })
    }

    /// The near end of [`remembered::port_forward`].
    pub fn forwarded() -> anyhow::Result<Address> {
        format!("localhost:{}", flags::DECIDER_PORT)
            .parse()
            .map_err(anyhow::Error::msg)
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
        let opened = connect::open(&self.addresses, &self.security).await;
        let connection = opened.map_err(|error| {
            let cause = error.to_string();
            let hint = if cause.contains("port-forward") {
                &self.hint
            } else {
                ""
            };
            Failure::Unreachable(cause + hint)
        })?;
        if let Err(error) = self.renew(&connection).await {
            note(&format!(
                "cannot renew your certificate: {error:#}; enrol again before it expires"
            ));
        }
        Ok(current.insert(connection).clone())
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
