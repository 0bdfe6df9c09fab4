//! The built-in CA as each replica uses it: for its own certificate, and for the Renew call.

use std::time::Duration;

use decant_proto::v1::{RenewRequest, RenewResponse};
use decant_runtime::{
    Process,
    backoff::Backoff,
    grpc::Peer,
    identity::Identity,
    k8s::{Event, Watch},
    pki::{self, Authority},
    text,
    tls::Credentials,
};
use futures::StreamExt;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Secret;
use kube::Client;
use serde::de::IgnoredAny;
use tokio::sync::watch;
use tonic::{Request, Response, Status};

use super::Flags;

/// The share of its life after which the decider replaces a certificate that it keeps.
pub(super) const REISSUE_AT: f64 = 0.5;

/// Follows the CA's Secret, and keeps this replica's certificate fresh.
pub(super) struct Keeper {
    client: Client,
    namespace: String,
    dns_names: Vec<String>,
    lifetime: Duration,
}

impl Keeper {
    pub fn new(client: Client, namespace: &str, flags: &Flags) -> Self {
        Self {
            client,
            namespace: namespace.to_owned(),
            dns_names: flags.dns_name.clone(),
            lifetime: flags.certificate_lifetime,
        }
    }

    /// Returns once there is a CA, and goes on in the background.
    pub async fn start(self, process: &Process) -> (Credentials, watch::Receiver<Authority>) {
        let ready = process.readiness.condition("ca");
        let (first, credentials) = self.load(|error| ready.not_ready(error)).await;
        // For good: a replica serves from memory if the Secret is damaged later.
        ready.ready();
        let (sender, receiver) = watch::channel(first);
        let own = credentials.clone();
        process.background(async move {
            // Side by side, so that the certificate stays valid while the API server is away.
            tokio::join!(self.follow(&sender), self.reissue(sender.subscribe(), &own));
        });
        (credentials, receiver)
    }

    async fn load(&self, failed: impl Fn(&str)) -> (Authority, Credentials) {
        let mut backoff = Backoff::default();
        let mut reported = String::new();
        loop {
            let loaded = pki::load_or_create(&self.client, &self.namespace)
                .await
                .and_then(|ca| {
                    let credentials = Credentials::from_bundle(self.issue(&ca)?)?;
                    Ok((ca, credentials))
                });
            let error = match loaded {
                Ok(loaded) => return loaded,
                Err(error) => text::chain(error.as_ref()),
            };
            if error != reported {
                tracing::warn!(error, "cannot load the CA; retrying");
                failed(&error);
                reported = error;
            }
            backoff.wait().await;
        }
    }

    fn issue(&self, ca: &Authority) -> anyhow::Result<pki::Bundle> {
        ca.issue(
            &Identity::Decider,
            &self.dns_names,
            self.lifetime,
            Timestamp::now(),
        )
    }

    async fn follow(&self, authority: &watch::Sender<Authority>) {
        let watch = Watch::of::<Secret>(self.client.clone(), Some(&self.namespace));
        let mut events = watch
            .named(pki::CA_SECRET)
            .metadata_only()
            .stream::<IgnoredAny>();
        loop {
            let due = authority.borrow().renewal_due();
            tokio::select! {
                event = events.next() => if matches!(event, Some(Event::Partial(_))) {
                    continue;
                },
                () = pki::sleep_until(due) => {}
            }
            let (current, _) = self.load(|_| {}).await;
            if current != *authority.borrow() {
                tracing::info!("the CA has changed");
                authority.send_replace(current);
            }
        }
    }

    async fn reissue(&self, mut authority: watch::Receiver<Authority>, own: &Credentials) {
        let mut backoff = Backoff::default();
        loop {
            tokio::select! {
                _ = authority.changed() => {}
                () = pki::sleep_until(own.certificate().aged(REISSUE_AT)) => {}
            }
            let issued = self.issue(&authority.borrow_and_update());
            if let Err(error) = issued.and_then(|bundle| own.replace(bundle)) {
                tracing::error!(
                    error = text::chain(error.as_ref()),
                    "cannot renew our certificate"
                );
                backoff.wait().await;
            }
        }
    }
}

/// Answers the Renew call.
#[derive(Clone)]
pub struct Renewer(pub(super) Option<watch::Receiver<Authority>>);

impl Renewer {
    /// The new certificate has the identity and the lifetime of the one that the caller showed.
    pub fn renew(&self, request: Request<RenewRequest>) -> Result<Response<RenewResponse>, Status> {
        let (authority, shown) = match (&self.0, Peer::of(&request)?) {
            (Some(authority), Peer::Certified(shown)) if shown.built_in => {
                (authority.borrow(), shown)
            }
            _ => {
                return Err(Status::failed_precondition(
                    "only a decider that uses the built-in CA renews certificates, and only that CA's",
                ));
            }
        };
        let lifetime = shown
            .not_after
            .duration_since(shown.aged(0.0))
            .unsigned_abs();
        let certificate = authority
            .sign(
                &request.get_ref().csr,
                &shown.identity,
                lifetime,
                Timestamp::now(),
            )
            .map_err(|error| Status::invalid_argument(text::chain(error.as_ref())))?;
        tracing::info!(identity = %shown.identity, "renewed a certificate");
        Ok(Response::new(RenewResponse {
            certificate,
            ca: authority.trusted(),
        }))
    }
}
