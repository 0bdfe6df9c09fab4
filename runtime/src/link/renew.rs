//! Renews a built-in certificate through the decider. The key stays the same, so each file can be
//! replaced by itself and a crash between two of them leaves a set that works.

use std::time::Duration;

use anyhow::{Context, anyhow};
use decant_proto::v1::{RenewRequest, agent_service_client::AgentServiceClient};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Secret;
use kube::{
    Api, Client,
    api::{Patch, PatchParams},
};
use tonic::transport::Channel;

use super::Dialer;
use crate::{
    backoff::Backoff,
    connect,
    k8s::{self, Key},
    pki::{self, Bundle},
    text,
    tls::Credentials,
};

/// Later than the decider renews the Secrets that it issues, so their holders need not ask.
const RENEW_AT: f64 = 2.0 / 3.0;
const RETRY: Backoff = Backoff::new(Duration::from_millis(500), Duration::from_secs(600));

/// Renews the certificate in use if it is built in and two thirds of its life have passed.
/// Returns the new bundle, which is in use from then on, for the caller to save.
pub async fn renew(channel: Channel, credentials: &Credentials) -> anyhow::Result<Option<Bundle>> {
    if due(credentials).is_none_or(|due| Timestamp::now() < due) {
        return Ok(None);
    }
    let key = credentials.bundle().key;
    let request = RenewRequest {
        csr: pki::signing_request(&key)?,
    };
    let mut decider = AgentServiceClient::new(channel);
    let response = tokio::time::timeout(k8s::CALL_TIMEOUT, decider.renew(request))
        .await
        .context("the decider did not answer")?
        .map_err(|status| anyhow!(connect::describe(&status)))?
        .into_inner();
    let bundle = Bundle {
        cert: response.certificate,
        key,
        ca: response.ca,
    };
    credentials.replace(bundle.clone())?;
    Ok(Some(bundle))
}

fn due(credentials: &Credentials) -> Option<Timestamp> {
    let certificate = credentials.certificate();
    certificate.built_in.then(|| certificate.aged(RENEW_AT))
}

pub(super) struct Renewer {
    pub credentials: Credentials,
    pub secret: Option<(Client, Key)>,
}

impl Renewer {
    pub async fn run(self, dialer: Dialer) {
        let mut backoff = RETRY;
        loop {
            // A certificate from elsewhere may yet be swapped for a built-in one.
            let look_again = Timestamp::now() + Duration::from_secs(3600);
            pki::sleep_until(due(&self.credentials).unwrap_or(look_again).min(look_again)).await;
            match renew(dialer.connection(|_| {}).await.channel, &self.credentials).await {
                Ok(None) => backoff.reset(),
                Ok(Some(bundle)) => {
                    tracing::info!("renewed the certificate");
                    self.save(&bundle).await;
                    // If our clock is far ahead, the new one is due at once.
                    if due(&self.credentials) > Some(Timestamp::now()) {
                        backoff.reset();
                    }
                }
                Err(error) => {
                    tracing::warn!(
                        error = text::chain(error.as_ref()),
                        "cannot renew the certificate"
                    );
                }
            }
            backoff.wait().await;
        }
    }

    async fn save(&self, bundle: &Bundle) {
        let Some((client, key)) = &self.secret else {
            if let Some(Err(error)) = self.credentials.dir().map(|dir| bundle.write_dir(&dir)) {
                tracing::warn!(
                    error = text::chain(error.as_ref()),
                    "the renewed certificate will not survive a restart; set --tls-secret"
                );
            }
            return;
        };
        let api = Api::<Secret>::namespaced(client.clone(), &key.namespace);
        let data = bundle.to_secret(&key.namespace, &key.name).data;
        let patch = Patch::Merge(serde_json::json!({ "data": data }));
        let mut backoff = RETRY;
        while let Err(error) =
            k8s::call(api.patch(&key.name, &PatchParams::default(), &patch)).await
        {
            let error = k8s::describe(&error);
            tracing::warn!(secret = %key, error, "cannot save the renewed certificate");
            if due(&self.credentials) < Some(Timestamp::now()) {
                return;
            }
            backoff.wait().await;
        }
    }
}
