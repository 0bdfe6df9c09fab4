//! Keeps one connection to the leader for all of a process's links, so that a thousand guests cost
//! one handshake and one retry loop.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use tokio::{sync::watch, time::Instant};

use super::{Link, Subject, fence::Epochs, renew::Renewer};
use crate::{
    Process,
    backoff::Backoff,
    connect::{self, Address, Connection},
    http::Condition,
    k8s::Key,
    tls::Security,
};

/// The cap is part of every failover, which may take 2 s more than the lease.
pub(super) const RECONNECT: Backoff =
    Backoff::new(Duration::from_millis(20), Duration::from_secs(1));

/// The flags of an agent.
#[derive(Clone, Debug, clap::Args)]
#[group(id = "link")]
#[command(about = None, long_about = None)]
pub struct Flags {
    /// The decider's address, or several separated by commas
    #[arg(long, env = "DECANT_DECIDER", value_name = "URL", required = true)]
    #[arg(value_delimiter = ',', action = clap::ArgAction::Set)]
    pub decider: Vec<Address>,

    /// The Secret that is mounted as --tls-dir; a renewed certificate is saved there
    #[arg(long, env = "DECANT_TLS_SECRET", value_name = "NAMESPACE/NAME", value_parser = secret_name)]
    pub tls_secret: Option<Key>,
}

fn secret_name(text: &str) -> Result<Key, &'static str> {
    match *text.split('/').collect::<Vec<_>>() {
        [namespace, name] if !namespace.is_empty() && !name.is_empty() => Ok(Key {
            namespace: namespace.into(),
            name: name.into(),
        }),
        _ => Err("expected NAMESPACE/NAME"),
    }
}

#[derive(Clone)]
pub struct Dialer(pub(super) Arc<Shared>);

pub(super) struct Shared {
    /// The connection, or why there is none.
    connection: watch::Sender<Result<Connection, String>>,
    pub epochs: Mutex<Epochs>,
    /// One more reference for each link that the decider has accepted.
    accepted: Arc<()>,
    ready: Condition,
}

impl Dialer {
    /// Adds the readiness condition `decider`, and keeps a built-in certificate renewed.
    /// `client` is used for `--tls-secret` only.
    pub fn start(
        flags: &Flags,
        security: &Security,
        client: &kube::Client,
        process: &Process,
    ) -> anyhow::Result<Self> {
        connect::check(&flags.decider, security)?;
        let dialer = Self(Arc::new(Shared {
            connection: watch::Sender::new(Err("connecting".into())),
            epochs: Mutex::default(),
            accepted: Arc::default(),
            ready: process.readiness.condition("decider"),
        }));
        process.background(dialer.clone().dial(flags.decider.clone(), security.clone()));
        if let Security::Tls(credentials) = security {
            let secret = flags.tls_secret.clone().map(|key| (client.clone(), key));
            process.background(
                Renewer {
                    credentials: credentials.clone(),
                    secret,
                }
                .run(dialer.clone()),
            );
        }
        Ok(dialer)
    }

    /// Opens the stream for one infra cluster or one guest.
    pub fn link(&self, subject: Subject) -> Link {
        Link::open(self.clone(), subject)
    }

    async fn dial(self, addresses: Vec<Address>, security: Security) {
        let mut backoff = RECONNECT;
        loop {
            let started = Instant::now();
            match connect::open(&addresses, &security).await {
                Ok(connection) => {
                    tracing::info!(address = %connection.address, "connected to the decider");
                    // With links, readiness waits until the decider has accepted one.
                    if self.0.connection.receiver_count() == 0 {
                        self.0.ready.ready();
                    }
                    let _ = self.0.connection.send_replace(Ok(connection.clone()));
                    connection.closed.cancelled().await;
                    self.lost(format!(
                        "lost the connection to the decider at {}",
                        connection.address
                    ));
                    backoff.reset();
                }
                Err(error) => self.lost(error.to_string()),
            }
            tokio::time::sleep_until(started + backoff.delay()).await;
        }
    }

    fn lost(&self, why: String) {
        self.0.ready.not_ready(&why);
        if self.0.connection.borrow().as_ref().err() != Some(&why) {
            tracing::warn!("{why}");
            let _ = self.0.connection.send_replace(Err(why));
        }
    }

    /// Waits for a live connection, passing each reason for the wait to `waiting`.
    pub(super) async fn connection(&self, waiting: impl Fn(&str)) -> Connection {
        let mut latest = self.0.connection.subscribe();
        loop {
            match &*latest.borrow_and_update() {
                Ok(connection) if !connection.closed.is_cancelled() => return connection.clone(),
                Ok(_) => {}
                Err(why) => waiting(why),
            }
            // Cannot fail: `self` holds the sender.
            let _ = latest.changed().await;
        }
    }

    /// The process is ready while any link holds the result: one refused guest of many is no outage.
    pub(super) fn link_accepted(&self) -> Arc<()> {
        let accepted = self.0.accepted.clone();
        self.0.ready.ready();
        accepted
    }

    pub(super) fn link_failed(&self, why: &str) {
        if Arc::strong_count(&self.0.accepted) == 1 && self.0.connection.borrow().is_ok() {
            self.0.ready.not_ready(why);
        }
    }
}
