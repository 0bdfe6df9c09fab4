//! Keeps the CA in a Secret. Every write is a compare-and-swap, so all who race agree on one CA.

use anyhow::{Context, anyhow};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Secret;
use kube::{Api, Client, api::PostParams};

use super::{Authority, CERT, KEY, authority::Root, secret, secret_text};
use crate::k8s;

pub const CA_SECRET: &str = "decant-ca";
const PREVIOUS_CERT: &str = "previous.crt";
const PREVIOUS_KEY: &str = "previous.key";

/// Reads the CA in the decider's namespace, first making it or its successor if that is due.
pub async fn load_or_create(client: &Client, namespace: &str) -> anyhow::Result<Authority> {
    let api = Api::<Secret>::namespaced(client.clone(), namespace);
    let failed = |error| {
        anyhow!(
            "cannot get or write the Secret {namespace}/{CA_SECRET}: {}",
            k8s::describe(&error)
        )
    };
    loop {
        let now = Timestamp::now();
        let params = PostParams::default();
        let written = match k8s::call(api.get_opt(CA_SECRET)).await.map_err(failed)? {
            None => {
                let secret = to_secret(&Authority::generate(now)?, namespace);
                k8s::call(api.create(&params, &secret)).await
            }
            Some(mut secret) => {
                let authority = ca_of(&secret)?;
                if now < authority.renewal_due() {
                    return Ok(authority);
                }
                secret.data = to_secret(&authority.with_successor(now)?, namespace).data;
                k8s::call(api.replace(CA_SECRET, &params, &secret)).await
            }
        };
        match written {
            Ok(secret) => return ca_of(&secret),
            // Someone else was first: take theirs.
            Err(error) if k8s::code(&error) == Some(409) => {}
            Err(error) => return Err(failed(error)),
        }
    }
}

/// Reads the CA's Secret. A damaged one is never replaced: that would cut off every agent.
pub fn ca_of(secret: &Secret) -> anyhow::Result<Authority> {
    let root = |cert, key| Root::parse(secret_text(secret, cert)?, secret_text(secret, key)?);
    let read = || {
        let has_previous = secret_text(secret, PREVIOUS_CERT).is_ok();
        anyhow::Ok(Authority {
            newest: root(CERT, KEY)?,
            previous: has_previous
                .then(|| root(PREVIOUS_CERT, PREVIOUS_KEY))
                .transpose()?,
        })
    };
    read().with_context(|| {
        format!(
            "the Secret {CA_SECRET} is damaged (restore it, or delete it and enrol everyone again)"
        )
    })
}

fn to_secret(authority: &Authority, namespace: &str) -> Secret {
    let Authority { newest, previous } = authority;
    let mut files = vec![(CERT, &*newest.cert), (KEY, &*newest.key)];
    if let Some(previous) = previous {
        files.extend([
            (PREVIOUS_CERT, &*previous.cert),
            (PREVIOUS_KEY, &*previous.key),
        ]);
    }
    secret(namespace, CA_SECRET, files)
}
