//! Keeps certificates in Secrets, for agents that are installed beside the decider.

use std::{collections::HashSet, str::FromStr, time::Duration};

use anyhow::{anyhow, ensure};
use decant_runtime::{
    backoff::Backoff,
    identity::Identity,
    k8s::{self, Event, Watch},
    lease::Leadership,
    pki::{self, Authority, Bundle},
    revocation::Revoked,
    text,
    tls::Credentials,
};
use futures::StreamExt;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Secret;
use kube::{Api, Client, api::PostParams};
use serde::de::IgnoredAny;
use tokio::sync::watch;

use super::authority::REISSUE_AT;

/// One `--issue SECRET=IDENTITY`.
#[derive(Clone, Debug)]
pub(super) struct Issue {
    secret: String,
    identity: Identity,
}

impl FromStr for Issue {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let in_name = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || "-.".contains(c);
        let (secret, identity) = text
            .split_once('=')
            .filter(|(secret, _)| !secret.is_empty() && secret.chars().all(in_name))
            .ok_or("expected SECRET=IDENTITY, such as decant-infra-tls=infra/main")?;
        if secret == pki::CA_SECRET {
            return Err("that Secret holds the CA; choose another name".into());
        }
        let identity = identity
            .parse::<Identity>()
            .map_err(|error| error.to_string())?;
        Ok(Self {
            secret: secret.to_owned(),
            identity,
        })
    }
}

pub(super) fn check(issues: &[Issue]) -> anyhow::Result<()> {
    let mut seen = HashSet::new();
    issues.iter().try_for_each(|Issue { secret, .. }| {
        ensure!(
            seen.insert(secret),
            "--issue names the Secret {secret} twice; give each identity its own"
        );
        Ok(())
    })
}

pub(super) struct Issuer {
    pub issue: Issue,
    pub client: Client,
    pub namespace: String,
    pub lifetime: Duration,
    pub authority: watch::Receiver<Authority>,
    pub revoked: watch::Receiver<Revoked>,
}

impl Issuer {
    /// Only the leader issues: in a rolling update, replicas with different flags would take turns.
    pub async fn run(mut self, leadership: Leadership) {
        loop {
            let term = leadership.acquired().await;
            tokio::select! {
                () = term.lost() => {}
                () = self.keep() => {}
            }
        }
    }

    async fn keep(&mut self) {
        let watch = Watch::of::<Secret>(self.client.clone(), Some(&self.namespace));
        let mut events = watch
            .named(&self.issue.secret)
            .metadata_only()
            .stream::<IgnoredAny>();
        let mut backoff = Backoff::new(Duration::from_millis(100), Duration::from_secs(60));
        let mut due = Timestamp::now();
        loop {
            tokio::select! {
                event = events.next() => if matches!(event, Some(Event::Partial(_))) {
                    continue;
                },
                Ok(()) = self.authority.changed() => {}
                Ok(()) = self.revoked.changed() => {}
                () = pki::sleep_until(due) => {}
            }
            due = match self.reconcile().await {
                Ok(due) => {
                    backoff.reset();
                    due
                }
                Err(error) => {
                    let (secret, error) = (&self.issue.secret, text::chain(error.as_ref()));
                    tracing::warn!(secret, error, "cannot issue a certificate; retrying");
                    Timestamp::now() + backoff.delay()
                }
            };
        }
    }

    /// Writes the Secret unless what it holds will do, and returns when to look again.
    async fn reconcile(&self) -> anyhow::Result<Timestamp> {
        let Issue {
            secret: name,
            identity,
        } = &self.issue;
        let api = Api::<Secret>::namespaced(self.client.clone(), &self.namespace);
        let failed = |error| anyhow!(k8s::describe(&error));
        let stored = k8s::call(api.get_opt(name)).await.map_err(failed)?;
        let now = Timestamp::now();
        let fresh = self
            .authority
            .borrow()
            .issue(identity, &[], self.lifetime, now)?;
        let held = stored
            .as_ref()
            .and_then(|secret| Bundle::from_secret(secret).ok());
        if let Some(due) = held.and_then(|held| good_until(held, &fresh, &self.revoked.borrow()))
            && now < due
        {
            return Ok(due);
        }
        let (wanted, params) = (
            fresh.to_secret(&self.namespace, name),
            PostParams::default(),
        );
        let written = match stored {
            Some(stored) => {
                k8s::call(api.replace(
                    name,
                    &params,
                    &Secret {
                        data: wanted.data,
                        ..stored
                    },
                ))
                .await
            }
            None => k8s::call(api.create(&params, &wanted)).await,
        };
        written.map_err(failed)?;
        tracing::info!(secret = name, %identity, "issued a certificate");
        Ok(fresh.certificate()?.aged(REISSUE_AT))
    }
}

/// When to replace `held`; `None` if it is unusable or `fresh` would do better already.
fn good_until(held: Bundle, fresh: &Bundle, revoked: &Revoked) -> Option<Timestamp> {
    let same_ca = held.ca == fresh.ca;
    let (held, fresh) = (
        Credentials::from_bundle(held).ok()?.certificate(),
        fresh.certificate().ok()?,
    );
    let readmitted = revoked.refuses(&held) && !revoked.refuses(&fresh);
    (same_ca && held.identity == fresh.identity && !readmitted).then(|| held.aged(REISSUE_AT))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_secret_is_issued_again_only_when_that_helps() {
        let (now, hour) = (Timestamp::now(), Duration::from_secs(3600));
        let (ca, other_ca) = (
            Authority::generate(now).unwrap(),
            Authority::generate(now).unwrap(),
        );
        let issue = |ca: &Authority, name: &str, at| {
            ca.issue(&Identity::Infra(name.into()), &[], hour * 10, at)
                .unwrap()
        };
        let (held, fresh) = (issue(&ca, "a", now - hour), issue(&ca, "a", now));
        let mut revoked = Revoked::default();
        let kept =
            |held: &Bundle, revoked: &Revoked| good_until(held.clone(), &fresh, revoked).is_some();

        assert!(kept(&held, &revoked));
        assert!(!kept(&issue(&ca, "b", now), &revoked));
        assert!(!kept(&issue(&other_ca, "a", now), &revoked));
        assert!(!kept(
            &Bundle {
                key: fresh.key.clone(),
                ..held.clone()
            },
            &revoked
        ));
        revoked.revoke(Identity::Infra("a".into()));
        assert!(kept(&held, &revoked));
        revoked.admit(&fresh.certificate().unwrap());
        assert!(!kept(&held, &revoked));
    }

    #[test]
    fn an_issue_flag_cannot_overwrite_the_ca_or_another_issue() {
        for wrong in [
            "decant-ca=infra/a",
            "a",
            "=infra/a",
            "A/b=infra/a",
            "a=infra",
        ] {
            assert!(wrong.parse::<Issue>().is_err(), "{wrong}");
        }
        assert!(check(&["a=infra/a".parse().unwrap(), "a=infra/b".parse().unwrap()]).is_err());
    }
}
